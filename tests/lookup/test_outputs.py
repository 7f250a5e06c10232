"""A collection's outputs are the same tensors however, and in whichever mode, they are first read."""

import contextlib

import pytest
import torch
from support import Twins, assert_close
from torch import nn

import torchtpuemb as te
from torchtpuemb.models import TwoTower

READS = {
    "name": lambda out: out["a"],
    "get": lambda out: out.get("b"),
    "values": lambda out: torch.cat(list(out.values()), 1),
    "items": lambda out: torch.cat([vectors for name, vectors in out.items() if name != "a"], 1),
    "dict": lambda out: {**out}["b"],
    "concat": lambda out: out.concat(),
    "mask": lambda out: out["b"] * out.mask("b")[:, None],
    "contains": lambda out: out["a"] * ("a" in out) * len(out),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
@pytest.mark.parametrize("read", READS)
def test_a_first_look_without_grad_changes_no_gradient(mode, read, device):
    if mode is torch.inference_mode and device.type != "cpu":
        pytest.skip("a device that records operations cannot use its tensors in inference mode")
    twins = Twins(device)
    out = twins.ours(batch := twins.batch())
    with mode():
        READS[read](out)
    sum((vectors - 1).square().sum() for vectors in out.values()).backward()
    twins.losses(batch)[1].backward()
    twins.assert_same_gradients()


def test_a_first_look_under_a_transform_changes_no_gradient():
    twins = Twins("cpu")
    out = twins.ours(batch := twins.batch())
    torch.func.grad(lambda x: (x * out["a"]).sum())(torch.ones(()))
    sum((vectors - 1).square().sum() for vectors in out.values()).backward()
    twins.losses(batch)[1].backward()
    twins.assert_same_gradients()


def test_what_was_looked_up_in_inference_mode_can_be_read_outside_it():
    twins = Twins("cpu")
    with torch.inference_mode():
        out = twins.ours(batch := twins.batch())
    assert_close(out["b"], twins.ours(batch)["b"])


def assert_compiles(model, call):
    torch.compiler.reset()
    results = []
    for function in (call, torch.compile(call, backend="aot_eager")):
        model.zero_grad()
        (result := function()).square().sum().backward()
        results.append([result, *(p.grad.clone() for p in model.parameters() if p.grad is not None)])
    for eager, compiled in zip(*results, strict=True):
        assert_close(compiled, eager)


@pytest.mark.filterwarnings("ignore:.*grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("read", READS)
def test_every_read_compiles(read):
    twins = Twins("cpu")
    batch = twins.batch()
    assert_compiles(twins.ours, lambda: READS[read](twins.ours(batch)).tanh())


@pytest.mark.filterwarnings("ignore:.*grad attribute of a Tensor that is not a leaf")
def test_our_models_and_lone_tables_compile():
    tables = te.EmbeddingCollection([te.Table("user", 9, 4), te.KeyedTable("item", 9, 4)])
    model = nn.ModuleList(
        [
            TwoTower(tables, ["user"], ["item"], dim=3),
            te.Embedding(5, 3, padding_idx=0),
            te.EmbeddingBag(5, 3),
        ]
    )
    ids, offsets = torch.tensor([1, 0, 4]), torch.arange(3)
    assert_compiles(
        model, lambda: model[0]({"user": ids, "item": ids}) + model[1](ids) + model[2](ids, offsets)
    )


@pytest.mark.parametrize("learned", [False, True])
def test_a_prepared_batch_does_not_depend_on_the_buffers_that_it_was_made_from(learned):
    model = te.EmbeddingCollection([te.Table("a", 10, 4), te.Table("b", 10, 4)])

    def batch():
        weights = torch.tensor([1.0, 2.0, 3.0], requires_grad=learned)
        return {"a": te.Bags(torch.tensor([1, 2, 3]), torch.tensor([0, 1, 3]).numpy(), weights), "b": [4, 5]}

    prepared = model.preparer()(buffers := batch())
    buffers["a"].values.fill_(9), buffers["a"].offsets.fill(0), buffers["a"].weights.data.fill_(7)
    buffers["b"][0] = 0
    for _ in ("as it was prepared", "and planned again"):
        assert_close(model(prepared).concat(), model(batch()).concat())
        model.tables["b"].double()
