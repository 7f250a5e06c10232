import pytest
import torch
from support import assert_close, assert_same_bits, golden_arrays, golden_cases

import torchtpuemb as te

CASES = golden_cases("optimizers")
by_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


def build(case, arrays, parameter):
    parameters = te.proto.OptimizationParameters.FromString(arrays["proto"].numpy().tobytes())
    is_dynamic = parameters.learning_rate.HasField("dynamic") and case["algorithm"] != "frequency_estimator"
    optimizer = te.optim.from_proto([parameter], parameters, lr=1.0 if is_dynamic else None)
    states = {"parameters": parameter, **optimizer.slots(parameter)}
    assert list(states) == case["states"]
    with torch.no_grad():
        for name, state in states.items():
            state.copy_(arrays[f"init_{name}"])
    return optimizer, states


def set_inputs(case, arrays, optimizer, step):
    if case["algorithm"] == "frequency_estimator":
        optimizer.set_step(int(arrays["learning_rates"][step]) - 1)
        return
    optimizer.param_groups[0]["lr"] = arrays["learning_rates"][step].item()
    if "step_counters" in arrays:
        optimizer.set_step(max(int(arrays["step_counters"][step]), 1) - 1)


def check_table(case, device, dtype):
    arrays = golden_arrays("optimizers", case)
    table = te.Embedding(*arrays["init_parameters"].shape, device=device, dtype=dtype)
    optimizer, states = build(case, arrays, table.weight)
    for step, (ids, gradients) in enumerate(zip(arrays["ids"], arrays["grads"], strict=True)):
        set_inputs(case, arrays, optimizer, step)
        table(ids).backward(gradients.to(dtype).to(device))
        optimizer.step()
        optimizer.zero_grad()
        for name, state in states.items():
            assert_close(state, arrays[f"want_{name}"][step])
    if "non_lazy" not in case["name"]:
        for name, state in states.items():
            assert_same_bits(state[-1], arrays[f"init_{name}"][-1].to(dtype))


@by_case
def test_a_table_follows_tensorflow(case, device):
    check_table(case, device, torch.float32)


@pytest.mark.parametrize(
    "case", {case["algorithm"]: case for case in CASES}.values(), ids=lambda case: case["name"]
)
def test_a_float64_table_follows_tensorflow(case, device):
    check_table(case, device, torch.float64)


@pytest.mark.parametrize(
    "case",
    {case["algorithm"]: case for case in CASES if "no_accumulation" not in case["name"]}.values(),
    ids=lambda case: case["name"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_dense_parameter_follows_tensorflow_in_the_rows_that_were_looked_up(case, dtype, device):
    arrays = golden_arrays("optimizers", case)
    parameter = torch.nn.Parameter(torch.empty(arrays["init_parameters"].shape, dtype=dtype, device=device))
    optimizer, states = build(case, arrays, parameter)
    ids = arrays["ids"][0].long()
    set_inputs(case, arrays, optimizer, 0)
    parameter.grad = torch.zeros(parameter.shape).index_add(0, ids, arrays["grads"][0]).to(dtype).to(device)
    optimizer.step()
    for name, state in states.items():
        assert_close(state.cpu()[ids], arrays[f"want_{name}"][0][ids])


@by_case
def test_the_proto_comes_back_unchanged(case):
    arrays = golden_arrays("optimizers", case)
    optimizer, _ = build(case, arrays, torch.nn.Parameter(arrays["init_parameters"].clone()))
    assert optimizer.to_proto() == te.proto.OptimizationParameters.FromString(
        arrays["proto"].numpy().tobytes()
    )
