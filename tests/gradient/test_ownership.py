"""The CPU keeps the outputs' gradient without a copy only if nothing else can write to it."""

import functools
import weakref

import numpy as np
import pytest
import torch

import torchtpuemb as te
from torchtpuemb.gradient import ownership

# For a fresh tensor: what autograd is given, and what its maker keeps in order to write to it later.
HOLDERS = {
    "itself": lambda fresh: (fresh, fresh),
    "a view": lambda fresh: (fresh, fresh[:]),
    "its base": lambda fresh: (fresh[:], fresh),
    "detached": lambda fresh: (fresh.detach(), fresh),
    "data": lambda fresh: (fresh, fresh.data),
    "numpy": lambda fresh: (fresh, fresh.numpy()),
    "from numpy": lambda fresh: (torch.from_numpy(array := fresh.numpy().copy()), array),
    "dlpack": lambda fresh: (fresh, np.from_dlpack(fresh)),
    "from dlpack": lambda fresh: (torch.from_dlpack(fresh), fresh),
    "a buffer": lambda fresh: (
        torch.frombuffer(array := fresh.numpy().copy(), dtype=fresh.dtype).view(4, 2),
        array,
    ),
    "its storage": lambda fresh: (fresh, fresh.untyped_storage()),
    "its storage weakly": lambda fresh: (fresh, weakref.ref(fresh.untyped_storage())),
    "weakly": lambda fresh: (fresh, weakref.ref(fresh)),
}
BETWEEN = {"nothing": lambda out: out, "a view": lambda out: out.view(2, 4).view(4, 2)}


@pytest.fixture(autouse=True)
def _however_small(monkeypatch):
    monkeypatch.setattr("torchtpuemb.lookup.tracking._WORTH_KEEPING", 0)


def overwrite(held):
    held = held() if isinstance(held, weakref.ref) else held
    if isinstance(held, np.ndarray):
        held[:] = 7
    elif held is not None:
        held.fill_(7)


def table_and_output():
    table = te.Embedding.from_pretrained(torch.zeros(4, 2), freeze=False)
    return table, table(torch.arange(4))


def after_a_step(table):
    te.optim.SGD(table.parameters(), lr=1).step()
    return table.weight.flatten().tolist()


def backward_from(output, make_gradient):
    class Layer(torch.autograd.Function):
        forward = staticmethod(lambda context, vectors: vectors.sum())
        backward = staticmethod(lambda context, _: make_gradient())

    Layer.apply(output).backward()


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_a_gradient_that_nothing_else_holds_is_not_copied(between):
    def make_gradient():
        addresses.append((fresh := torch.ones(4, 2)).data_ptr())
        return fresh

    (table, output), addresses = table_and_output(), []
    backward_from(between(output), make_gradient)
    assert [block.data_ptr() for block in table.weight.grad.value.sparse.joined()[1]] == addresses
    assert after_a_step(table) == [-1] * 8


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_layer_may_write_to_what_it_has_kept_of_its_gradient(hold, between):
    def make_gradient():
        given, held = hold(torch.ones(4, 2))
        kept.append(held)
        return given

    (table, output), kept = table_and_output(), []
    backward_from(between(output), make_gradient)
    overwrite(kept[0])
    assert after_a_step(table) == [-1] * 8


@pytest.mark.parametrize("watcher", ["tensor hook", "prehook", "node hook", "retained", "sibling", "grad"])
def test_whatever_saw_the_gradient_may_write_to_it(watcher):
    (table, output), seen, bias = table_and_output(), [], torch.zeros(4, 2, requires_grad=True)
    match watcher:
        case "tensor hook":
            output.register_hook(seen.append)
        case "prehook":
            output.grad_fn.register_prehook(seen.extend)
        case "node hook":
            output.grad_fn.register_hook(lambda _, gradients: seen.extend(gradients))
        case "retained":
            output.retain_grad()
    loss = ((output + bias if watcher == "sibling" else output) * torch.ones(4, 2)).sum()
    if watcher == "grad":
        table.weight.grad, *seen = torch.autograd.grad(loss, [table.weight, output])
    else:
        loss.backward()
    (gradient,) = seen or [output.grad if watcher == "retained" else bias.grad]
    gradient.fill_(7)
    assert after_a_step(table) == [-1] * 8


@pytest.mark.parametrize("first", ["compile", "vmap"])
def test_the_first_backward_pass_may_be_inside_a_compiled_or_transformed_function(first, monkeypatch):
    monkeypatch.setattr(ownership, "_counts_when_alone", set())
    table, output = table_and_output()
    loss = output.square().sum()
    wrap = functools.partial(torch.compile, backend="eager") if first == "compile" else torch.vmap
    wrap(lambda x: (torch.autograd.grad(loss, table.weight), x + 1)[1])(torch.ones(2))
    test_a_gradient_that_nothing_else_holds_is_not_copied(BETWEEN["nothing"])
