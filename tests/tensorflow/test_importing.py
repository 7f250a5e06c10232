"""TensorFlow's checkpoints, and its layouts that are not in id order."""

import json

import numpy as np
import pytest
import torch
from google.protobuf import text_format
from support import GOLDEN, assert_same_bits, golden_cases
from tensorflow.test_bundle import checksum, entry, varint, write_index
from training import (
    flat,
)

import torchtpuemb as te
from torchtpuemb.proto.tensorflow_bundle_pb2 import (
    BundleHeader,
    SparseCoreTableLayout,
    SparseCoreTableLayouts,
)


@pytest.mark.parametrize("case", golden_cases("checkpoint"), ids=lambda case: case["name"])
def test_tensorflows_checkpoints_import_exactly(case, device):
    folder = GOLDEN / "checkpoint" / case["name"]
    arrays, weights = (
        np.load(folder / "expected.npz"),
        [v for v in case["variables"] if v["state"] == "parameters"],
    )
    model = te.EmbeddingCollection(
        [te.Table(v["table"], *arrays[v["array"]].shape) for v in weights], device=device
    )
    classes = {"FTRL": te.optim.Ftrl, "Adam": te.optim.Adam, "Adagrad": te.optim.Adagrad, "SGD": te.optim.SGD}
    optimizer = te.optim.Combined(
        [classes[v["optimizer"]]([model.tables[v["table"]].weight]) for v in weights]
    )
    assert not te.checkpoint.import_tensorflow(folder / "ckpt", model, optimizer, step=5).unused
    states = te.retrieve_all(model, optimizer)
    for v in case["variables"]:
        assert_same_bits(states[v["table"]][v["state"]], torch.from_numpy(arrays[v["array"]]))


def write_bundle(prefix, variables):
    records, data = {b"": BundleHeader(num_shards=1).SerializeToString()}, b""
    for key, value in variables.items():
        if isinstance(value, bytes):
            shape, dtype, content = (), 7, varint(len(value)) + b"....%b" % value
            summed = len(value).to_bytes(4, "little") + b"....%b" % value
        else:
            shape, dtype, content, summed = (
                value.shape,
                {"f": 1, "i": 9}[value.dtype.kind],
                value.tobytes(),
                value.tobytes(),
            )
        records[key.encode()] = entry(
            shape, dtype, offset=len(data), size=len(content), crc32c=checksum(summed)
        )
        data += content
    prefix.with_suffix(".data-00000-of-00001").write_bytes(data)
    write_index(prefix, records)


def test_v1_names_need_the_config_and_mod_order_is_undone(tmp_path):
    rows = np.float32([0, 5, 10, 1, 6, 11, 2, 7, 12, 3, 8, 4, 9])[:, None]
    write_bundle(tmp_path / "ckpt", {"job/t": rows, "job/t/Adagrad": rows, "dense": rows})
    model = te.EmbeddingCollection([te.Table("t", 13, 1)])
    optimizer, config = te.optim.Adagrad(model.parameters()), model.to_proto(batch_size=1)
    config.num_hosts, config.sharding_strategy = 5, config.MOD
    with pytest.raises(ValueError, match="give config="):
        te.checkpoint.import_tensorflow(tmp_path / "ckpt", model, optimizer)
    with pytest.warns(UserWarning, match="dense"):
        te.checkpoint.import_tensorflow(tmp_path / "ckpt", model, optimizer, config=config)
    assert flat(model, optimizer).tolist() == [*range(13)] * 2


def test_v1s_global_step_comes_along(tmp_path):
    rows = np.ones((3, 1), np.float32)
    write_bundle(
        tmp_path / "ckpt", {"t": rows, "t/Adam/m": rows, "t/Adam/v": rows, "global_step": np.int64(7)}
    )
    model = te.EmbeddingCollection([te.Table("t", 3, 1)])
    optimizer, config = te.optim.Adam(model.parameters()), model.to_proto(batch_size=1)
    assert not te.checkpoint.import_tensorflow(tmp_path / "ckpt", model, optimizer, config=config).unused
    assert optimizer.state[model.tables["t"].weight]["step"] == 7


def test_a_sparse_core_stack_is_taken_apart(tmp_path):
    cases = json.loads((GOLDEN / "shards.json").read_text())["sparsecore"]
    layouts = [text_format.Parse(case["layout"], SparseCoreTableLayout()) for case in cases]
    stack = torch.randn(128, 8)
    variables = {
        "e/a_b_c/.ATTRIBUTES/VARIABLE_VALUE": stack.numpy(),
        "e/_sparse_core_table_layouts/.ATTRIBUTES/VARIABLE_VALUE": SparseCoreTableLayouts(
            tables=layouts
        ).SerializeToString(),
    }
    write_bundle(tmp_path / "ckpt", variables)
    model = te.EmbeddingCollection([te.Table(one.table_name, *one.unsharded_shape) for one in layouts])
    te.checkpoint.import_tensorflow(tmp_path / "ckpt", model)
    for case, table in zip(cases, model.tables.values(), strict=True):
        assert_same_bits(table.weight, stack[case["stacked_row"], : table.config.dim])


def two_tables(prefix, second, **storage):
    values = {"a": np.ones((3, 2), np.float32), "b": np.full((3, 2), second, np.float32)}
    write_bundle(prefix, {f"{name}/.ATTRIBUTES/VARIABLE_VALUE": values[name] for name in values})
    return te.EmbeddingCollection([te.Table(name, 3, 2, **storage) for name in values])


def test_values_that_float16_cannot_hold_are_refused_before_any_table_changes(tmp_path):
    model = two_tables(tmp_path / "ckpt", 1e6, storage_dtype=torch.float16)
    before = te.retrieve_all(model)
    with pytest.raises(ValueError, match=r"table 'b': .* 1e\+06, but float16 ends"):
        te.checkpoint.import_tensorflow(tmp_path / "ckpt", model)
    torch.testing.assert_close(te.retrieve_all(model), before, rtol=0, atol=0)
    two_tables(tmp_path / "ckpt", 65504)
    te.checkpoint.import_tensorflow(tmp_path / "ckpt", model)
    assert te.retrieve(model, table_name="b")["parameters"].unique().tolist() == [65504]


def test_a_parametrized_table_is_refused_before_any_table_changes(tmp_path):
    model = two_tables(tmp_path / "ckpt", 2)
    torch.nn.utils.parametrize.register_parametrization(model.tables["b"], "weight", torch.nn.Tanh())
    before = model.tables["a"].weight.detach().clone()
    with pytest.raises(ValueError, match="table 'b' is computed by a parametrization"):
        te.checkpoint.import_tensorflow(tmp_path / "ckpt", model)
    assert_same_bits(model.tables["a"].weight, before)
