"""Settings and tensors in the less usual forms that `torch.optim` accepts."""

import pytest
import torch
from support import assert_close

import torchtpuemb as te


@pytest.mark.parametrize("kind", [te.optim.Adagrad, te.optim.RowWiseAdagrad])
def test_eps_is_added_outside_the_root(device, kind):
    table = te.Embedding.from_pretrained(torch.zeros(1, 1), freeze=False, device=device)
    (3 * table(torch.tensor([0]))).sum().backward()
    kind(table.parameters(), lr=1, eps=2).step()
    assert table.weight.item() == pytest.approx(-3 / (3 + 2))


def test_a_setting_that_is_changed_in_place_acts_from_the_next_step():
    weight = torch.zeros(1, requires_grad=True)
    weight.grad, optimizer = torch.ones(1), te.optim.SGD([weight])
    optimizer.param_groups[0]["lr"] = rate = torch.tensor(1.0)
    optimizer.step()
    rate.fill_(10)
    optimizer.step()
    assert weight.item() == -11


@pytest.mark.parametrize("transposed", ["weight", "gradient"])
def test_a_gradient_may_be_laid_out_unlike_its_parameter(transposed):
    values = {name: torch.randn(3, 5) for name in ("weight", "gradient")}
    values[transposed] = values[transposed].T.contiguous().T
    expected, weight = values["weight"] - values["gradient"], values["weight"].requires_grad_()
    weight.grad = values["gradient"]
    te.optim.SGD([weight], lr=1).step()
    assert_close(weight, expected)


def test_a_dense_gradient_may_have_no_memory_or_be_a_negated_view():
    weight = torch.ones(1, requires_grad=True)
    optimizer = te.optim.SGD([weight], lr=1)
    (weight.sgn() @ torch.ones(1)).backward()
    optimizer.step()
    assert weight.item() == 1
    weight.grad = torch.tensor([2j]).conj().imag
    optimizer.step()
    assert weight.item() == 3
