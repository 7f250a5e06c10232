"""Building an optimizer changes nothing for another, and a model keeps the lookups of its training."""

import copy
import functools
import io

import pytest
import torch
from support import assert_close, assert_same_bits, host
from torch import nn

import torchtpuemb as te

IDS = torch.tensor([[1, 1, 2], [3, 1, 0]])
LEVELS = (-1.0, 1.0, 5)
KINDS = {
    "plain": functools.partial(te.optim.Adagrad, lr=0.5),
    "quantizing": functools.partial(te.optim.Adagrad, lr=0.5, simulated_quantization=LEVELS),
    "one by one": functools.partial(te.optim.Adagrad, lr=0.5, gradient_accumulation_status="DISABLED"),
    "counting": te.optim.FrequencyEstimator,
}


def step(bag, optimizer):
    out = bag(IDS)
    (out.sin() + torch.ones((), requires_grad=True)).sum().backward()
    optimizer.step(), optimizer.zero_grad()
    return host(out)


def build(device="cpu"):
    torch.manual_seed(0)
    return te.EmbeddingBag(5, 3, mode="sum", device=device)


@pytest.mark.parametrize("is_kept", [True, False], ids=["kept", "dropped"])
@pytest.mark.parametrize("other", KINDS)
@pytest.mark.parametrize("kind", KINDS)
def test_an_optimizer_that_is_only_built_changes_nothing(kind, other, is_kept, device):
    def train(builds_others):
        bag, others, outputs = build(device), [], []
        optimizer = KINDS[kind](bag.parameters())
        for _ in range(2):
            if builds_others:
                others.append(KINDS[other](bag.parameters()))
                others = others if is_kept else []
            outputs.append(step(bag, optimizer))
        return [*outputs, bag.weight, bag(IDS)]

    for found, expected in zip(train(True), train(False), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("is_kept", [True, False], ids=["kept", "dropped"])
@pytest.mark.parametrize("later", ["plain", "one by one", "counting"])
@pytest.mark.parametrize("earlier", ["plain", "one by one", "counting"])
def test_a_later_optimizer_trains_from_its_first_step(earlier, later, is_kept):
    bag = build()
    step(bag, optimizer := KINDS[earlier](bag.parameters()))
    twin = te.EmbeddingBag.from_pretrained(host(bag.weight), False, mode="sum")
    _kept = optimizer if is_kept else None
    optimizer = KINDS[later](bag.parameters())
    step(bag, optimizer), step(twin, KINDS[later](twin.parameters()))
    assert_close(bag.weight, twin.weight)


def is_quantized(bag):
    rows, found = host(bag.weight), host(bag(torch.arange(5)[:, None]))
    assert torch.equal(found, rows) or torch.equal(found, (2 * rows.clamp(-1, 1)).round() / 2)
    return not torch.equal(found, rows)


def test_quantization_is_that_of_the_optimizer_that_stepped_last():
    bag = build()
    plain, quantizing = (KINDS[kind](bag.parameters()) for kind in ("plain", "quantizing"))
    seen = [is_quantized(bag)]
    for optimizer in (quantizing, plain, quantizing):
        step(bag, optimizer)
        seen.append(is_quantized(bag))
    del plain, quantizing, optimizer
    assert [*seen, is_quantized(bag)] == [False, True, False, True, True]


def through_a_state_dict(bag, optimizer, folder):
    torch.save(bag.state_dict(), file := io.BytesIO())
    (fresh := build()).load_state_dict(dict(torch.load(io.BytesIO(file.getvalue()))))
    return fresh


def through_a_checkpoint(bag, optimizer, folder):
    te.checkpoint.save(folder, nn.Sequential(bag))
    te.checkpoint.load(folder, nn.Sequential(fresh := build()))
    return fresh


@pytest.mark.parametrize(
    "reopen",
    [through_a_state_dict, through_a_checkpoint, lambda bag, *_: copy.deepcopy(bag).double().float()],
)
def test_quantization_outlives_its_optimizer(reopen, tmp_path):
    bag = build()
    step(bag, optimizer := KINDS["quantizing"](bag.parameters()))
    fresh = reopen(bag, optimizer, tmp_path)
    unused = KINDS["plain"](fresh.parameters())
    assert is_quantized(fresh)
    assert_same_bits(fresh(IDS), bag(IDS)), assert_same_bits(te.export(fresh)(IDS), bag(IDS))
    step(fresh, unused)
    assert not is_quantized(fresh)


def test_an_older_checkpoint_has_its_quantization_in_the_optimizer(tmp_path, monkeypatch):
    bag = build()
    step(bag, optimizer := KINDS["quantizing"](bag.parameters()))
    with monkeypatch.context() as patch:
        patch.setattr(te.EmbeddingBag, "_save_to_state_dict", nn.Module._save_to_state_dict)
        te.checkpoint.save(tmp_path, bag, optimizer)
    te.checkpoint.load(tmp_path, fresh := build())
    assert is_quantized(fresh)


def test_loading_rows_that_were_trained_without_quantization_ends_it(tmp_path):
    te.checkpoint.save(tmp_path, build())
    for load in (
        lambda bag: te.checkpoint.load(tmp_path, bag),
        lambda bag: bag.load_state_dict(build().state_dict()),
    ):
        step(bag := build(), KINDS["quantizing"](bag.parameters()))
        load(bag)
        assert not is_quantized(bag) and list(bag.state_dict()) == ["weight"]


def test_torchs_optimizer_is_told_that_a_table_whose_lookups_are_counted_gets_no_gradient():
    bag = build()
    stock, _counting = torch.optim.SGD(bag.parameters()), KINDS["counting"](bag.parameters())
    with pytest.raises(RuntimeError, match="gets no gradient"):
        step(bag, stock)
