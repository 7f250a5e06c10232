import json

import pytest
import torch
from support import GOLDEN, assert_close, golden_arrays, golden_cases

import torchtpuemb as te

# TensorFlow's sparse input drops negative ids and weights; we follow its ragged rules, which do not.
CASES = [
    case
    for case in golden_cases("lookup")
    if not case["name"].endswith(
        ("sparse_negative_ids", "mean_sparse_signed_weights", "sqrtn_sparse_signed_weights")
    )
]


def table_of(name, described, weight):
    optimizer = None
    if quantization := described.get("quantization"):
        limits = {end: {"value": quantization[end]} for end in ("lower", "upper")}
        optimizer = te.proto.OptimizationParameters(
            adagrad={},
            learning_rate={"constant": 0.1},
            simulated_quantization={
                "enabled": True,
                "num_buckets": quantization["num_buckets"],
                "clipping_limits": limits,
            },
        )
    return te.Table(name, *weight.shape, described["combiner"], optimizer=optimizer)


def feature_of(name, described):
    if length := described.get("max_sequence_length"):
        return te.Feature(name, described["table"], max_sequence_length=length, keep="first")
    shape = described.get("output_shape") or described.get("batch_shape") or [1]
    return te.Feature(
        name, described["table"], combine=described["kind"] != "dense", bags_per_example=tuple(shape[1:])
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_outputs_and_gradients_follow_tensorflow(case, device):
    arrays = golden_arrays("lookup", case)
    embeddings = te.EmbeddingCollection(
        [table_of(name, table, arrays[f"table_{name}"]) for name, table in case["tables"].items()],
        [feature_of(name, feature) for name, feature in case["features"].items()],
        device=device,
    )
    embeddings.load_state_dict({f"tables.{name}.weight": arrays[f"table_{name}"] for name in case["tables"]})
    parts = ("ids", "row_splits", "weights")
    out = embeddings(
        {name: te.Bags(*(arrays.get(f"{name}_{part}") for part in parts)) for name in case["features"]}
    )
    sum((out[name] * arrays[f"{name}_upstream"].to(device)).sum() for name in out).backward()
    for name in case["features"]:
        assert_close(out[name], arrays[f"{name}_output"])
    for name in case["tables"]:
        assert_close(embeddings.tables[name].weight.grad, arrays[f"grad_{name}"])


ERRORS = [
    case for case in json.loads((GOLDEN / "lookup" / "errors.json").read_text()) if case["kind"] == "ragged"
]


@pytest.mark.parametrize("case", [case for case in ERRORS if case["raises"]])
def test_what_tensorflow_refuses_is_refused(case):
    feature = te.Feature("f", "t", max_sequence_length=case["max_sequence_length"] or None)
    embeddings = te.EmbeddingCollection([te.Table("t", case["rows"], 2)], [feature])
    weights = torch.ones(2) if case["weighted"] else None
    with pytest.raises(
        {"InvalidArgumentError": IndexError, "ValueError": ValueError}[case["raises"]], match="'f'"
    ):
        embeddings({"f": te.Bags(torch.tensor(case["ids"]), torch.tensor([0, 2]), weights)})
