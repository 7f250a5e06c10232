"""A table's gradient takes shortcuts on its way to `grad`. None of them shows."""

import pytest
import torch
from support import Twins, assert_close
from torch import nn

import torchtpuemb as te


def test_the_gradient_shares_no_memory_with_a_dense_layers_or_the_callers(device):
    table = te.Embedding(9, 2, device=device)
    position = nn.Parameter(torch.zeros(1, 2, device=device))
    upstream = torch.ones(1, 1, 2, device=device)
    (table(torch.tensor([[1]])) + position[None]).backward(upstream)
    position.grad.data.mul_(5), upstream.mul_(7)
    assert table.weight.grad[1].tolist() == [1, 1]


@pytest.mark.parametrize("memory", ["plain", "seen by numpy", "from numpy", "shared", "a slice"])
def test_the_callers_gradient_may_be_overwritten_before_the_step(memory):
    table = te.Embedding.from_pretrained(torch.zeros(9, 2), freeze=False)
    upstream = owner = torch.ones(1, 2)
    if memory == "seen by numpy":
        owner = upstream.numpy()
    elif memory == "from numpy":
        upstream = torch.from_numpy(owner := upstream.numpy().copy())
    elif memory == "shared":
        upstream.share_memory_()
    elif memory == "a slice":
        upstream = (owner := torch.tensor([[5.0, 5, 5], [5, 1, 1]]))[1:, 1:]
    table(torch.tensor([1])).backward(upstream)
    owner[...] = 7
    te.optim.SGD(table.parameters(), lr=1).step()
    assert table.weight[1].tolist() == [-1, -1]
    assert upstream.tolist() == [[7, 7]]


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
