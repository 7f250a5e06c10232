"""Every Load and Retrieve op."""

import inspect
import json

import pytest
import torch
from support import GOLDEN, assert_same_bits
from training import (
    build,
    flat,
    train,
)

import torchtpuemb as te


def test_ops_take_tensorflows_tensors():
    ours = {name.replace("_", ""): getattr(te.ops, name) for name in te.ops.__all__}
    for release in json.loads((GOLDEN / "ops.json").read_text()).values():
        for name, op in release.items():
            arguments = list(inspect.signature(ours[name.lower()]).parameters)[2:]
            assert arguments[: len(op["inputs"])] == op["inputs"]
            assert {attribute["name"] for attribute in op["attrs"]} - {"NumTables"} <= set(arguments)


def test_ops_move_tables_and_slots(device):
    source, (one, each) = build("ftrl"), [build("ftrl", device=device)[:2] for _ in range(2)]
    train(*source, range(2))
    for shard in range(3):
        lists = te.ops.retrieve_all_tpu_embedding_parameters(*source[:2], 2, "", 3, shard)
        te.ops.load_all_tpu_embedding_parameters(*one, *lists, "", 3, shard)
        for table in range(2):
            state = te.ops.retrieve_tpu_embedding_ftrl_parameters(*source[:2], 3, shard, table)
            te.ops.load_tpu_embedding_ftrl_parameters(*each, *(t.numpy() for t in state), 3, shard, table)
    for target in (one, each):
        assert_same_bits(flat(*target), flat(*source[:2]))


OPS = [
    name.removeprefix("load_tpu_embedding_") for name in dir(te.ops) if name.startswith("load_tpu_embedding_")
]


@pytest.mark.parametrize("op", OPS)
def test_each_op_retrieves_what_its_partner_loaded(op):
    model, optimizer, _ = build(op.split("_parameters")[0])
    load, retrieve = (getattr(te.ops, f"{verb}_tpu_embedding_{op}") for verb in ("load", "retrieve"))
    optimizer.set_step(7)  # the ops have no argument for it

    def retrieved():
        result = retrieve(model, optimizer, 5, 3, table_id=0)
        return {"parameters": result} if isinstance(result, torch.Tensor) else result._asdict()

    tensors = {name: torch.rand(2, 4) for name in retrieved()}
    if "gradient_accumulators" in tensors:  # scratch space, which is idle between steps
        tensors["gradient_accumulators"] = torch.ones(2, 4, dtype=torch.int32).view(torch.float32)
    load(model, optimizer, *tensors.values(), 5, 3, table_name="a.b/c")

    weight = model.tables["a.b/c"].weight
    for name, state in {"parameters": weight, **optimizer.slots(weight)}.items():
        assert_same_bits(state[9:11], tensors[name])
    for name, tensor in retrieved().items():
        assert_same_bits(tensor, tensors[name])


def test_the_op_of_another_algorithm_is_refused():
    with pytest.raises(ValueError, match=r"'type'.*adam"):
        te.ops.retrieve_tpu_embedding_ftrl_parameters(*build("adam")[:2], 1, 0, table_name="type")
