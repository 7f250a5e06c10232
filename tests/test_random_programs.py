"""Random sequences of operations give what a plain dense model gives, on every back end."""

import contextlib
import copy
import io
import random

import pytest
import torch
from support import assert_close, dense_lookup, host, random_bags
from torch import nn

import torchtpuemb as te

IDS = 12  # of each table. Each of a keyed table's ids stands for a key.
TABLES = [
    te.Table("a", IDS, 3, "sum"),
    te.KeyedTable("k", IDS, 3, "mean"),
    te.Table("b", IDS, 3, "sqrtn"),
    te.KeyedTable("wide", IDS, 5, "sum", evict="lru"),
]
KEYS = torch.arange(IDS) * -(2**58) + 7
RATE, MOMENTUM = 0.1, 0.5


def given(table, bags):
    return (
        te.Bags(KEYS[bags.values], bags.offsets, bags.weights) if isinstance(table, te.KeyedTable) else bags
    )


class Reference:
    """Dense tensors by id, with lazy momentum. An id of a keyed table reads zeros until it is admitted."""

    def __init__(self, model):
        twin = copy.deepcopy(model)
        out = twin({t.name: given(t, te.Bags(torch.arange(IDS), torch.arange(IDS + 1))) for t in TABLES})
        self.weights = {
            name: nn.Parameter(host(rows).as_subclass(torch.Tensor)) for name, rows in out.items()
        }
        self.momenta = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        self.has_row = {t.name: torch.full((IDS,), isinstance(t, te.Table)) for t in TABLES}
        self.touched = {name: torch.zeros(IDS, dtype=torch.bool) for name in self.weights}

    def look_up(self, table, bags, training):
        weight, has_row = self.weights[table.name], self.has_row[table.name]
        if training and weight.requires_grad:
            has_row[bags.values] = True
        read = torch.zeros(IDS, dtype=torch.bool).index_fill(0, bags.values, True) & has_row
        rows = weight * has_row[:, None].clone()
        if rows.requires_grad:
            rows.register_hook(lambda _: (self.touched[table.name].logical_or_(read), None)[1])
        return dense_lookup(rows, bags, table.combiner)

    @torch.no_grad()
    def step(self):
        for name, weight in self.weights.items():
            if weight.grad is not None:
                rows, momenta = self.touched[name], self.momenta[name]
                momenta[rows] = MOMENTUM * momenta[rows] + weight.grad[rows]
                weight[rows] -= RATE * momenta[rows]

    def zero_grad(self):
        for name, weight in self.weights.items():
            weight.grad = None
            self.touched[name].zero_()


class Program:
    """Our model and the reference, and the operations that are applied to both."""

    def __init__(self, device, chance, folder):
        self.device, self.chance, self.folder = device, chance, folder
        self.model, self.optimizer = self.build()
        self.reference, self.losses = Reference(self.model), []

    def build(self):
        model = te.EmbeddingCollection(TABLES, device=self.device)
        return model, te.optim.Momentum(model.parameters(), lr=RATE, momentum=MOMENTUM)

    def look_up(self):
        tables = [table for table in TABLES if self.chance.random() < 0.8] or TABLES
        bags = {table.name: random_bags(IDS, 3, 2, weighted=table.name == "b") for table in tables}
        batch = {table.name: given(table, bags[table.name]) for table in tables}
        with self.chance.choice([torch.no_grad, *[contextlib.nullcontext] * 4])():
            out = self.model(self.model.preparer()(batch) if self.chance.random() < 0.3 else batch)
            plain = [self.reference.look_up(t, bags[t.name], self.model.training) for t in tables]
        with self.chance.choice([torch.no_grad, contextlib.nullcontext])():
            assert_close(torch.cat(list(out.values()), 1), torch.cat(plain, 1))
        losses = [sum((vectors + 1).sin().sum() for vectors in own) for own in (out.values(), plain)]
        if losses[1].requires_grad:
            self.losses.append(losses)

    def backward(self):
        for loss in self.chance.choice(self.losses) if self.losses else ():
            loss.backward(retain_graph=True)

    def clip(self):
        clip, limit = self.chance.choice([(nn.utils.clip_grad_norm_, 1.0), (nn.utils.clip_grad_value_, 0.4)])
        if any(weight.grad is not None for weight in self.reference.weights.values()):
            clip(list(self.model.parameters()), limit), clip(list(self.reference.weights.values()), limit)

    def read_a_gradient_densely(self):
        name = self.chance.choice("ab")
        if (plain := self.reference.weights[name].grad) is not None:
            assert_close(self.model.tables[name].weight.grad, plain)

    def step(self):
        self.optimizer.step(), self.reference.step()
        self.losses.clear()
        if self.chance.random() < 0.8:
            self.zero_grad()

    def zero_grad(self):
        self.optimizer.zero_grad(set_to_none=self.chance.random() < 0.7), self.reference.zero_grad()

    def switch_mode(self):
        self.model.train(self.chance.random() < 0.7)

    def freeze(self):
        name, trains = self.chance.choice(TABLES).name, self.chance.random() < 0.6
        self.losses.clear(), self.zero_grad()
        self.model.tables[name].requires_grad_(trains), self.reference.weights[name].requires_grad_(trains)

    def copy(self):
        self.losses.clear(), self.zero_grad()
        self.model, self.optimizer = copy.deepcopy((self.model, self.optimizer))

    def load(self):
        self.losses.clear(), self.zero_grad()
        model, optimizer = fresh = self.build()
        if self.chance.random() < 0.5:
            te.checkpoint.save(self.folder, self.model, self.optimizer)
            te.checkpoint.load(self.folder, *fresh)
        else:
            torch.save([self.model.state_dict(), self.optimizer.state_dict()], file := io.BytesIO())
            pairs = list(zip(fresh, torch.load(io.BytesIO(file.getvalue())), strict=True))
            for target, saved in self.chance.sample(pairs, 2):
                target.load_state_dict(saved)
        for name, table in model.train(self.model.training).tables.items():
            table.requires_grad_(self.reference.weights[name].requires_grad)
        self.model, self.optimizer = model, optimizer

    def build_another_optimizer(self):
        self.other = self.chance.choice([te.optim.Adam, te.optim.FrequencyEstimator])(self.model.parameters())

    def check(self):
        for table in TABLES:
            state = te.retrieve(self.model, self.optimizer, table_name=table.name)
            ids = (
                [KEYS.tolist().index(key) for key in state["keys"].tolist()]
                if "keys" in state
                else range(IDS)
            )
            assert sorted(ids) == self.reference.has_row[table.name].nonzero().flatten().tolist()
            assert_close(state["parameters"], self.reference.weights[table.name][list(ids)])
            assert_close(state["momenta"], self.reference.momenta[table.name][list(ids)])


WEIGHTS = {
    **{"look_up": 8, "backward": 8, "step": 4, "clip": 2, "zero_grad": 1, "read_a_gradient_densely": 1},
    **{"switch_mode": 1, "freeze": 1, "copy": 1, "load": 1, "build_another_optimizer": 1},
}


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_gives_what_a_dense_model_gives(seed, device, tmp_path):
    if device.type == "xla" and seed >= 2:
        pytest.skip("each new sequence is compiled, which is slow")
    chance = random.Random(seed)
    torch.manual_seed(seed)
    program = Program(device, chance, tmp_path)
    for name in ["look_up", "backward", "step"] * 2 + chance.choices(
        list(WEIGHTS), list(WEIGHTS.values()), k=70
    ):
        getattr(program, name)()
    assert any(momenta.any() for momenta in program.reference.momenta.values())
    program.check()
