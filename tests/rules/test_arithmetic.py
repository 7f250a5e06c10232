"""Arithmetic is what the user wrote: in a rule, in a step count, and on a gradient."""

import itertools

import pytest
import torch
from support import Twins, host

import torchtpuemb as te

# Each is a function of two tensors. They are checked at every pair of `VALUES`.
EXPRESSIONS = {
    "operators": lambda a, b: [a + b, a - b, a * b, a / b, -a, 2 - a, 3 / a, abs(a)],
    "powers": lambda a, b: [*(abs(a) ** power for power in (0, 0.25, 0.5, 1, 2, -0.5, -1, -2, 1.5)), 1.5**a],
    "roots": lambda a, b: [a.sqrt(), a.rsqrt(), a.reciprocal(), a.square(), abs(a).pow(b.clamp(-2, 2))],
    "curves": lambda a, b: [a.exp(), a.log(), a.tanh(), a.sigmoid(), a.floor(), a.sign()],
    "bounds": lambda a, b: [a.clamp(-1, 1e-9), a.clamp(min=b), torch.maximum(a, b), torch.minimum(a, b)],
    "lerp": lambda a, b: [a.lerp(b, weight) for weight in (0.0, 0.25, 0.75, 1.0)],
    "comparisons": lambda a, b: [a < b, a <= b, a > b, a >= b, a == b, a != b],
    "masks": lambda a, b: [
        *((a > 0) + (b > 0), (a > 0) * (b > 0), ~((a > 0) * (b > 0)), (a > 0) == (b > 0), (a > 0) * 2 + 1),
        *(torch.logical_and(a, b), torch.logical_not(a), torch.where(torch.where(a > 0, b > 0, b < 0), a, b)),
    ],
    "rows": lambda a, b: [
        *(a / torch.ones_like(a).sum(-1, keepdim=True), (a**0).sum(-1, keepdim=True) * b),
        *((torch.zeros_like(a) + 2).sum(-1, keepdim=True) * b, (a > b).sum(-1, keepdim=True) * b),
        *(abs(a).mean(-1, keepdim=True), a.amax(-1, keepdim=True), torch.ones_like(a.amax(-1, keepdim=True))),
    ],
}
VALUES = [0.0, *(sign * size for size in (1e-15, 1e-8, 1e-4, 0.3, 1.0, 30.0, 1e8, 1e15) for sign in (1, -1))]


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_each_operation_of_a_rule_is_torchs_at_tiny_and_huge_values(name, device):
    a, b = torch.tensor(list(itertools.product(VALUES, VALUES))).T.reshape(2, -1, len(VALUES))
    a, b = a.T.contiguous(), b.T.contiguous()
    expected = EXPRESSIONS[name](a, b)
    names = [f"slot{number}" for number in range(len(expected))]
    namespace = {"expression": EXPRESSIONS[name]}
    exec(f"def rule(a, b, {', '.join(names)}): return a, *expression(a, b)", namespace)
    rule = te.optim.rule(dict.fromkeys(names, 0.0))(namespace["rule"])
    slots = {slot: torch.zeros_like(a).to(device) for slot in names}
    _, found = te.optim.apply(rule, a.to(device), (torch.arange(len(a)), b.to(device)), slots)
    for number, (ours, theirs) in enumerate(zip(found.values(), expected, strict=True)):
        wanted = theirs.float().expand_as(a)
        torch.testing.assert_close(
            host(ours), wanted, rtol=1e-5, atol=0, equal_nan=True, msg=f"{number}: {{}}".format
        )


@pytest.mark.parametrize("start", [0, 2**24 - 10, 2**25 - 10, 3 * 10**8, 10**12])
def test_the_frequency_estimator_measures_gaps_exactly_at_any_step(start, device):
    table = te.Embedding.from_pretrained(torch.full((3, 1), 50.0), freeze=False, device=device)
    optimizer = te.optim.FrequencyEstimator(table.parameters(), tau=0.5, max_delta=50.0)
    optimizer.set_step(start)
    expected, last = [50.0] * 3, [0] * 3
    for step in range(start + 1, start + 25):
        hit = [row for row, period in enumerate((1, 3, 7)) if step % period == 0]
        table(torch.tensor(hit))
        optimizer.step()
        for row in hit:
            expected[row], last[row] = (expected[row] + min(step - last[row], 50)) / 2, step
    assert host(table.weight).flatten().tolist() == pytest.approx(expected, rel=1e-6)


CHANGES = {
    "in place": lambda factor, value: factor.fill_(value),
    "through data": lambda factor, value: factor.data.fill_(value),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("scale", ["mul_", "div_"])
def test_each_gradient_is_scaled_by_what_the_factor_is_at_the_time(change, scale, device):
    twins = Twins(device)
    twins.backward()
    for weights, own_device in ((twins.weights, device), (twins.plain, "cpu")):
        factor = torch.tensor(3.0).to(own_device)
        for number, weight in enumerate([*weights, weights[0]]):
            getattr(weight.grad, scale)(factor)
            CHANGES[change](factor, 5.0 + number)
    twins.assert_sparse(), twins.assert_same_gradients()
    te.optim.SGD(twins.weights, lr=0.1).step(), torch.optim.SGD(twins.plain, lr=0.1).step()
    twins.assert_same_weights()
