"""Rules that users write, and the functional form."""

import pickle

import pytest
import torch
from support import assert_close, assert_same_bits, host

import torchtpuemb as te


@te.optim.rule({"trace": 0.5, "size": te.optim.Slot(1.0, per_row=True), "previous": 0.0})
def everything(
    weight,
    gradient,
    trace,
    size,
    previous,
    *,
    step,
    lr=0.1,
    decay=0.9,
    power: te.optim.Fixed = 1.5,
    cautious=True,
):
    trace = torch.lerp(trace, gradient.abs() ** power, 1 - decay)
    size = torch.maximum(decay * size, gradient.abs().amax(-1, keepdim=True)) + weight.square().sum(
        1, keepdim=True
    )
    change = torch.tanh(gradient) * torch.rsqrt(trace + 1) / size + torch.log(1 + torch.exp(-trace)).floor()
    if cautious:
        change = change * ((gradient * previous >= 0) | ~(weight < 0.3) & (trace != 7))
    change = torch.where(change > 0.2, 0.2, torch.clamp(change, min=-0.3)) + 0.1 * torch.sign(weight)
    return weight - lr / step * change, trace, size, gradient


@pytest.mark.parametrize("dim", [3, 48, 150])
def test_a_custom_rule_does_on_every_back_end_what_it_does_on_tensors(device, dim):
    table = te.Embedding(6, dim, device=device)
    optimizer = te.optim.RuleOptimizer(table.parameters(), pickle.loads(pickle.dumps(everything)), decay=0.8)
    expected = [host(table.weight), torch.full((6, dim), 0.5), torch.ones(6, 1), torch.zeros(6, dim)]
    for step in (1, 2, 3):
        ids, gradient = torch.randperm(6)[:4], torch.randn(4, dim)
        table(ids).backward(gradient.to(device))
        optimizer.step(), optimizer.zero_grad()
        weight, *slots = (state[ids] for state in expected)
        for state, new in zip(
            expected, everything.function(weight, gradient, *slots, step=step, decay=0.8), strict=True
        ):
            state[ids] = new
    for actual, wanted in zip([table.weight, *optimizer.slots(table.weight).values()], expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda weight, gradient, *, lr=1.0: weight if lr > 0 else gradient, "cannot branch"),
        (lambda weight, gradient: weight.sub_(gradient), "cannot use 'sub_'; it can use abs"),
        (lambda weight, gradient: weight - gradient.mean(), "one row at a time"),
        (lambda weight, gradient: (weight, gradient), r"must return \(weight\)"),
        (lambda weight, gradient, momenta: weight, r"must take \(weight, gradient, \*"),
    ],
)
def test_a_rule_that_cannot_run_says_why_and_changes_nothing(function, message):
    weight = torch.ones(2)
    with pytest.raises((TypeError, AttributeError), match=message):
        te.optim.apply(te.optim.rule()(function), weight, torch.ones(2))
    assert weight.tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_the_functional_rms_prop_is_angels_expression(device, dtype, sparse, inplace):
    gradient, mean_square = torch.randn(10, dtype=dtype), torch.rand(10, dtype=dtype)
    ids = torch.tensor([7, 2, 3]) if sparse else torch.arange(10)
    new_mean_square, delta = mean_square.clone(), torch.zeros_like(gradient)
    new_mean_square[ids] = 0.7 * mean_square[ids] + 0.3 * gradient[ids] ** 2
    delta[ids] = -0.1 * gradient[ids] / (new_mean_square[ids] + 1e-8).sqrt()

    zeros = torch.zeros(10, dtype=dtype, device=device)
    slots = {"ms": mean_square.clone().to(device), "mom": zeros.clone()}
    given = (ids, gradient[ids].to(device)) if sparse else gradient.to(device)
    change, new_slots = te.optim.apply(
        te.optim.RmsProp, zeros, given, slots, inplace=inplace, lr=0.1, rho=0.7
    )
    assert_close(change, delta), assert_close(new_slots["ms"], new_mean_square)
    (
        assert_close(zeros, delta * inplace),
        assert_close(slots["ms"], new_mean_square if inplace else mean_square),
    )


@pytest.mark.parametrize(
    ("gradient", "slots", "message"),
    [
        ((torch.tensor([3]), torch.ones(1, 2)), {"momenta": torch.zeros(3, 2)}, "id 3 is outside"),
        ((torch.tensor([0, 1]), torch.ones(1, 2)), {"momenta": torch.zeros(3, 2)}, "2 ids need 2 rows"),
        (torch.ones(2, 2), {"momenta": torch.zeros(3, 2)}, "must be like the weight"),
        (torch.ones(3, 2), {"momenta": torch.zeros(2, 2)}, "needs the slots"),
    ],
)
def test_the_functional_form_checks_its_tensors(gradient, slots, message):
    weight = torch.ones(3, 2)
    with pytest.raises((IndexError, ValueError), match=message):
        te.optim.apply(te.optim.Momentum, weight, gradient, slots)
    assert_same_bits(weight, torch.ones(3, 2))
