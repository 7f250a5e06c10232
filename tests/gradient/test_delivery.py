"""A table's gradient reaches `grad` as a dense layer's does, whoever else sees or changes it."""

import pytest
import torch
from distributed import launch
from support import Twins, assert_close
from torch import nn
from torch.autograd.graph import get_gradient_edge

import torchtpuemb as te


def test_the_gradient_shares_no_memory_with_a_dense_layers_or_the_callers(device):
    table = te.Embedding(9, 2, device=device)
    position = nn.Parameter(torch.zeros(1, 2, device=device))
    upstream = torch.ones(1, 1, 2, device=device)
    (table(torch.tensor([[1]])) + position[None]).backward(upstream)
    position.grad.data.mul_(5), upstream.mul_(7)
    assert table.weight.grad[1].tolist() == [1, 1]


@pytest.mark.parametrize("examples", [8, 2**18], ids=["small", "large"])
def test_the_callers_gradient_may_be_overwritten_unseen_by_torch(examples):
    table, upstream = te.Embedding.from_pretrained(torch.zeros(2, 2), freeze=False), torch.empty(examples, 2)
    alias = torch.from_dlpack(upstream)
    for value in (1, 2):
        alias.fill_(value)
        table(torch.ones(examples, dtype=torch.int64)).backward(upstream)
    alias.fill_(7)
    te.optim.SGD(table.parameters(), lr=1).step()
    assert table.weight.tolist() == [[0, 0], [-3 * examples] * 2]


def moved_by_a_sign(place):
    table = te.Embedding.from_pretrained(torch.ones(4, 8), freeze=False, shard_over=place.shard_over)
    (table(torch.arange(4)).sgn() @ torch.ones(8)).sum().backward()
    te.optim.SGD(table.parameters(), lr=1).step()
    return bool((table(torch.arange(4)) != 1).any())


def test_a_gradient_without_memory_is_zero():
    assert [launch.run_here(moved_by_a_sign), *launch.run("ranks", 2, moved_by_a_sign)] == [False] * 3


def test_a_table_that_is_frozen_after_the_lookup_gets_no_gradient(device):
    table = te.Embedding(3, 2, device=device)
    loss = table(torch.tensor([1])).sum()
    table.requires_grad_(False)
    loss.backward()
    assert table.weight.grad is None


def test_a_hook_on_the_tables_autograd_node_can_change_the_gradient(device):
    table = te.Embedding(3, 1, device=device)
    loss = table(torch.tensor([1])).sum()
    get_gradient_edge(table.weight).node.register_prehook(lambda gradients: (gradients[0] * 3,))
    loss.backward()
    assert table.weight.grad.flatten().tolist() == [0, 3, 0]


def test_a_step_may_be_taken_in_inference_mode(device):
    table = te.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, device=device)
    optimizer = te.optim.SGD(table.parameters(), lr=1)
    for _ in range(2):
        table(torch.tensor([1])).sum().backward()
        with torch.inference_mode():
            optimizer.step(), optimizer.zero_grad()
    assert table.weight.flatten().tolist() == [0, -2, 0]


def test_autograd_grad_leaves_the_table_alone(device):
    twins = Twins(device)
    ours, plain = twins.losses(twins.batch())
    assert_close(
        torch.autograd.grad(ours, twins.weights[1])[0], torch.autograd.grad(plain, twins.plain[1])[0]
    )
    assert all(weight.grad is None for weight in twins.weights)


def test_backward_with_inputs_fills_only_their_grads(device):
    twins = Twins(device)
    for loss, weights in zip(twins.losses(twins.batch()), (twins.weights, twins.plain), strict=True):
        loss.backward(inputs=[weights[1]])
    assert [weight.grad is None for weight in twins.weights] == [True, False, True]
    assert_close(twins.weights[1].grad.clone(), twins.plain[1].grad)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_detection_keeps_the_gradient_sparse(device, monkeypatch):
    twins = Twins(device)
    with torch.autograd.detect_anomaly(), monkeypatch.context() as patch:
        patch.setattr(te.RowGradient, "read", lambda self: pytest.fail("made dense"))
        twins.backward(), twins.backward()
    twins.assert_sparse()
    twins.assert_same_gradients()


def test_a_hook_after_accumulation_sees_the_gradient(device):
    twins, seen = Twins(device), []
    twins.weights[0].register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
    twins.backward()
    assert len(seen) == 1
    assert_close(seen[0], twins.plain[0].grad)


def test_a_computed_table_passes_its_gradient_on():
    table, source = te.Embedding(3, 1), torch.ones(3, 1, requires_grad=True)
    torch.func.functional_call(table, {"weight": source * 2}, torch.tensor([1, 1])).sum().backward()
    assert source.grad.flatten().tolist() == [0, 4, 0]


def test_a_gradient_hook_can_change_the_gradient(device):
    twins = Twins(device)
    for weights in (twins.weights, twins.plain):
        weights[0].register_hook(lambda gradient: gradient * 3)
        weights[1].register_hook(lambda gradient: None)
    twins.backward()
    twins.assert_sparse()
    twins.assert_same_gradients()
