"""No key ever gets another key's rows, slots or gradient, whatever is loaded or copied."""

import copy

import pytest
import torch
from support import assert_same_bits
from torch import nn

import torchtpuemb as te


def build(dim=2, device=None):
    model = te.EmbeddingCollection([te.KeyedTable("u", 2, dim, evict="lru")], device=device)
    return model, te.optim.Adagrad(model.parameters(), lr=1.0)


def step(model, optimizer, keys):
    model({"u": keys})["u"].sum().backward()
    optimizer.step(), optimizer.zero_grad()


def state_of(model, optimizer=None):
    return {name: tensor.tolist() for name, tensor in te.retrieve(model, optimizer, table_name="u").items()}


@pytest.mark.parametrize(
    "order", ["model alone", "model first", "optimizer first", "checkpoint", "checkpoint alone"]
)
def test_rolling_back_leaves_nothing_of_later_keys(order, device, tmp_path):
    model, optimizer = build(device=device)
    step(model, optimizer, [1, 2])
    expected, saved = state_of(model, optimizer), copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    te.checkpoint.save(tmp_path, model, optimizer)
    for _ in range(3):
        step(model, optimizer, [8, 9])
    model({"u": [8, 9]})["u"].sum().backward()

    if order.startswith("checkpoint"):
        te.checkpoint.load(tmp_path, model, None if order.endswith("alone") else optimizer)
    for which in {"model alone": [0], "model first": [0, 1], "optimizer first": [1, 0]}.get(order, []):
        (model, optimizer)[which].load_state_dict(saved[which])
    optimizer.step()
    assert state_of(model, optimizer) == expected | (
        {"accumulators": [[0, 0]] * 2} if order.endswith("alone") else {}
    )


def test_rows_that_do_not_fit_do_not_bring_their_keys():
    (model, optimizer), wider = build(), build(dim=3)
    step(model, optimizer, [1, 2]), step(*wider, [8, 9])
    before = state_of(model, optimizer)
    with pytest.raises(RuntimeError, match="keyed table 'u' needs both"):
        model.load_state_dict(wider[0].state_dict())
    assert state_of(model, optimizer) == before


class Vocabulary(nn.Module):
    def __init__(self, version):
        super().__init__()
        self.version = version

    def get_extra_state(self):
        return self.version

    def set_extra_state(self, version):
        if version != self.version:
            raise ValueError("another vocabulary")


def test_a_module_that_refuses_a_checkpoint_leaves_the_others_as_they_were(tmp_path):
    saved, model = (nn.Sequential(build()[0], nn.Linear(2, 2), Vocabulary(version)) for version in (1, 2))
    saved[0]({"u": [8, 9]}), model[0]({"u": [1, 2]})
    te.checkpoint.save(tmp_path, saved)
    before, dense = state_of(model), model[1].weight.detach().clone()
    with pytest.raises(ValueError, match="another vocabulary"):
        te.checkpoint.load(tmp_path, model)
    assert state_of(model) == before
    assert_same_bits(model[1].weight, dense)


def test_an_optimizer_copied_before_its_model_still_restarts_slots():
    model, optimizer = build()
    step(model, optimizer, [1, 2])
    twin_optimizer, twin = copy.deepcopy([optimizer, model])
    step(twin, twin_optimizer, [8, 9])
    assert torch.tensor(state_of(twin, twin_optimizer)["accumulators"]).eq(1).all()
