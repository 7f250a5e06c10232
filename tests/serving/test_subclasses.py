"""Subclasses with a `forward` of their own are exported and planned ahead."""

import copy
import operator
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from support import assert_close, assert_same_bits, random_bags
from torch import nn
from torch.nn import functional

import torchtpuemb as te
from torchtpuemb.lookup import preparing


class Hashed(te.EmbeddingCollection):
    """Hashing twice would give other ids."""

    def __init__(self, device=None):
        start = lambda ids: torch.randn(len(ids), 16)  # noqa: E731  (which cannot be pickled)
        tables = [te.Table("a", 50, 16, initializer=start), te.Table("b", 50, 16)]
        super().__init__(tables, device=device)
        self.register_buffer("factor", torch.tensor(31))

    def forward(self, batch):
        batch = dict(batch)
        for name in batch:
            batch[name] = (batch[name] * self.factor + 7) % 50
        return super().forward(batch)


class QuotientAndRemainder(te.EmbeddingCollection):
    def __init__(self, device=None):
        super().__init__([te.Table("quotient", 50, 16), te.Table("remainder", 20, 16)], device=device)
        self.mix, self.dropout = nn.Linear(16, 3).to(device), nn.Dropout(0.0)

    def forward(self, ids):
        first = self.dropout(super().forward({"quotient": ids // 20})["quotient"])
        second = te.EmbeddingCollection.forward(
            self, {"remainder": ids % len(self.tables["remainder"].weight)}
        )
        return self.mix(first * second["remainder"] * second.mask("remainder")[:, None])


class TwoHashes(te.EmbeddingBag):
    def __init__(self, device=None):
        super().__init__(50, 16, mode="sum", device=device)
        self.rows, self.second = 50, te.Embedding(7, 16, device=device)

    def forward(self, ids, scale=1.0):
        return (super().forward(ids % self.rows) + self.second(ids % 7).sum(1)) * scale


class Scaled:
    def forward(self, ids):
        return super().forward(ids % self.weight.shape[0]) * self.embedding_dim**0.5


class Words(Scaled, te.Embedding):
    def __init__(self, device=None):
        super().__init__(50, 16, padding_idx=0, max_norm=3.0, device=device)

    def scores(self, queries):
        return functional.linear(queries, self.weight) + queries @ self.weight.T + (self.weight @ queries.T).T


KINDS = [Hashed, QuotientAndRemainder, TwoHashes, Words]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


def batch_for(kind, size=6):
    ids = torch.randint(1000, (size, 3))
    return {"a": ids, "b": ids[:, 0]} if kind is Hashed else ids


def vectors(output):
    return output if isinstance(output, torch.Tensor) else torch.cat(list(output.values()), 1)


@each_kind
def test_a_subclass_is_exported_from_any_device(kind, device):
    model, batch = kind(device), batch_for(kind)
    assert_close(vectors(te.export(model)(batch)), vectors(model(batch)))


@each_kind
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_subclass_becomes_a_program(kind, quantize):
    model, batch = kind(), batch_for(kind, 1)
    served, rows = te.export(model, quantize=quantize), {0: torch.export.Dim.DYNAMIC}
    sizes = [{"a": rows, "b": rows} if kind is Hashed else rows]
    program = torch.export.export(served, (batch_for(kind),), dynamic_shapes=sizes).module()
    assert_close(vectors(program(batch)), vectors(model(batch)), atol=0.06 if quantize else 1e-5)
    twin = te.export(kind(), quantize=quantize)
    twin.load_state_dict(served.state_dict())
    for other in twin.float(), copy.deepcopy(served), pickle.loads(pickle.dumps(served)):
        assert_close(vectors(other(batch)), vectors(program(batch)))
    assert isinstance(served, kind)
    with pytest.raises(ValueError, match="no tables of this library"):
        te.export(served)


@pytest.mark.parametrize("quantize", [None, "int8", "float16"])
def test_a_method_of_a_subclass_reads_the_weight(quantize):
    model, queries = Words(), torch.randn(2, 16)
    model(torch.arange(50))  # which renormalizes every row
    served = te.export(model, quantize=quantize)
    assert_close(served.scores(queries), 3 * queries @ model.weight.T, atol=0.1 if quantize else 1e-4)
    assert_close(served.weight[torch.tensor([-1, 3])], model.weight[[49, 3]], atol=0.01)


def test_a_subclass_that_only_builds_is_served_by_torchs_bag():
    class Small(te.EmbeddingBag):
        def __init__(self):
            super().__init__(5, 4)

        def reset_parameters(self):
            nn.init.ones_(self.weight)

    assert type(te.export(Small())) is nn.EmbeddingBag


@pytest.fixture
def plannings(monkeypatch):
    """The batches that have been planned."""
    seen, read_batch = [], preparing.read_batch
    monkeypatch.setattr(preparing, "read_batch", lambda *given: seen.append(given[0]) or read_batch(*given))
    return seen


@each_kind
def test_a_subclass_trains_the_same_from_plans_that_were_made_ahead(kind, device, plannings):
    torch.manual_seed(1)
    model, batch = kind(device), batch_for(kind)
    torch.manual_seed(1)
    twin = kind(device)
    prepared = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model.preparer(rehearse=True)))(batch)))
    plannings.clear()
    found = vectors(model(prepared))
    assert all(list(planned) == ["padding"] for planned in plannings)
    expected = vectors(twin(batch))
    assert_close(found, expected)
    (found.square().sum() + expected.square().sum()).backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(ours.grad.clone(), theirs.grad.clone())


def test_a_preparer_holds_no_rows():
    large = te.EmbeddingBag(100_000, 16)
    assert len(pickle.dumps(large.preparer())) < 20_000


def test_a_plan_for_other_ids_is_not_used():
    model, batch = Hashed(), batch_for(Hashed)
    prepared = model.preparer(rehearse=True)(batch)
    model.factor += 2
    expected = model(batch).concat()
    batch["a"].zero_()  # as a loader fills its buffer again
    assert_same_bits(model(prepared).concat(), expected)
    assert_same_bits(model.forward(batch=prepared).concat(), expected)


def test_a_rehearsal_leaves_no_trace():
    class Busy(te.EmbeddingBag):
        def forward(self, ids):
            self.seen.append(len(ids))
            ids += 1
            return super().forward(ids) + super().forward(ids * (torch.rand(ids.shape) < 0.5))

    model, ids, hooked = Busy(9, 4), torch.randint(8, (5, 3)), []
    model.seen = []
    model.register_forward_hook(lambda *_: hooked.append(1))
    torch.manual_seed(3)
    found = model(model.preparer(rehearse=True)(ids))
    assert (model.seen, hooked) == ([5], [1])
    torch.manual_seed(3)
    assert_same_bits(found, model(ids))


def test_any_arguments_are_planned_ahead(plannings):
    class WithNumbers(te.EmbeddingCollection):
        def forward(self, numbers, batch):
            return super().forward(batch).concat() * numbers

    bag, model = te.EmbeddingBag(9, 4), WithNumbers([te.Table("t", 9, 4)])
    bags, numbers = random_bags(9, 5, weighted=True), torch.rand(5, 1)
    expected = bag(bags), model(numbers, {"t": bags})
    first = bag.preparer()(bags.values, bags.offsets[:-1], per_sample_weights=bags.weights)
    second, third = (
        model.preparer(rehearse=True)({"t": bags}),
        model.preparer(rehearse=True)(numbers, {"t": bags}),
    )
    plannings.clear()
    assert_same_bits(bag(first), expected[0])
    assert_same_bits(model(numbers, second), expected[1])
    assert_same_bits(model(third), expected[1])
    assert not plannings


def test_weights_that_are_learned_get_their_gradient():
    bag, ids, weights = te.EmbeddingBag(9, 4, mode="sum"), torch.tensor([[1, 2]]), torch.ones(1, 2)
    bag(bag.preparer()(ids, None, weights.requires_grad_())).sum().backward()
    assert_close(weights.grad, bag.weight[ids].sum(2))


def test_a_bad_id_is_raised_by_the_lookup():
    model = QuotientAndRemainder()
    prepared = model.preparer(rehearse=True)(torch.tensor([5000]))
    with pytest.raises(IndexError, match="id 250 is outside table 'quotient'"):
        model(prepared)


def test_a_subclass_may_write_its_own_preparer():
    class Shifted(te.EmbeddingCollection):
        def forward(self, batch):
            return super().forward({"t": batch["t"] + 1} if isinstance(batch, dict) else batch)

        def preparer(self):
            prepare = super().preparer()
            return lambda batch: prepare({"t": batch["t"] + 1})

    model = Shifted([te.Table("t", 9, 4)])
    assert_same_bits(model(model.preparer()({"t": torch.tensor([3])}))["t"], model.tables["t"].weight[4:5])


def test_threads_and_workers_plan_a_subclass(plannings):
    plan_ahead = pytest.importorskip("torchtpuemb.lightning").PlanAhead
    model, batches = QuotientAndRemainder(), [batch_for(QuotientAndRemainder, 4 + n) for n in range(8)]
    expected, options = list(map(model, batches)), {"batch_size": None, "num_workers": 1}
    workers = torch.utils.data.DataLoader(
        batches, collate_fn=model.preparer(rehearse=True), multiprocessing_context="fork", **options
    )
    for loader in plan_ahead(batches, model.preparer(rehearse=True), threads=3), workers:
        prepared = list(loader)
        plannings.clear()
        assert_close(torch.cat(list(map(model, prepared))), torch.cat(expected))
        assert not plannings


def test_a_subclass_that_tells_a_prepared_batch_from_ids_shifts_them_once():
    class Shifted(te.EmbeddingCollection):
        def forward(self, batch):
            return super().forward({"t": batch["t"] + 1} if isinstance(batch, dict) else batch)

    model = Shifted([te.Table("t", 9, 4)])
    prepared = model.preparer()(batch={"t": torch.tensor([4])})
    assert_same_bits(model(prepared)["t"], model.tables["t"].weight[4:5])


class PassesOn(te.EmbeddingCollection):
    def __init__(self):
        super().__init__([te.Table("t", 9, 16)])

    def forward(self, batch):
        return super().forward(batch).concat()


BATCH = {"t": torch.tensor([1, 2, 3])}
AWKWARD = {
    "computed tensor": lambda model: model(BATCH).square().sum(),
    "lock": lambda model: threading.Lock(),
    "nested": lambda model: {"locks": [threading.Lock()], "losses": [model(BATCH).sum()]},
    "python module": lambda model: np,
    "lambda": lambda model: lambda x: x,
    "lazy layer": lambda model: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()),
    "weight norm": lambda model: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
}


@pytest.mark.parametrize("attribute", AWKWARD)
def test_a_subclass_is_planned_ahead_whatever_it_holds(attribute, plannings):
    model = PassesOn()
    model.extra = AWKWARD[attribute](model)
    for prepare in pickle.loads(pickle.dumps(model.preparer())), model.preparer(rehearse=True):
        prepared = prepare(BATCH)
        plannings.clear()
        assert_same_bits(model(prepared), model.tables["t"].weight[1:4])
        assert not plannings


@pytest.mark.parametrize("attribute", [name for name in AWKWARD if name != "lazy layer"])
def test_a_model_is_exported_whatever_it_holds(attribute):
    model = nn.Sequential(inner := PassesOn())
    model.extra, inner.extra = AWKWARD[attribute](inner), AWKWARD[attribute](inner)
    assert_same_bits(te.export(model)[0](BATCH), inner.tables["t"].weight[1:4])


def test_an_export_shares_only_what_cannot_be_copied():
    model = PassesOn()
    model.extra = {"lock": threading.Lock(), "seen": [], "loss": model(BATCH).sum()}
    copied = te.export(model).extra
    assert copied["lock"] is model.extra["lock"]
    assert copied["seen"] is not model.extra["seen"]
    assert (copied["loss"].requires_grad, copied["loss"].item()) == (False, model.extra["loss"].item())


@pytest.mark.parametrize("attribute", ["lock", "lambda"])
def test_a_rehearsal_names_what_cannot_be_pickled(attribute):
    model = PassesOn()
    model.extra = AWKWARD[attribute](model)
    with pytest.raises(pickle.PicklingError, match=r"PassesOn\.extra, which cannot be pickled"):
        pickle.dumps(model.preparer(rehearse=True))


def test_planning_ahead_draws_no_random_numbers():
    class Noisy(PassesOn):
        def forward(self, batch):
            return super().forward(batch) * np.random.rand() * random.random()

    model, found = Noisy(), []
    for prepare in dict, model.preparer():
        np.random.seed(0)
        random.seed(0)
        found.append(model(prepare(BATCH)))
    assert_same_bits(*found)


@pytest.mark.parametrize(
    "compute", [dict, len, torch.abs, lambda b: b["t"], lambda b: b.items(), lambda b: b % 9]
)
def test_computing_on_a_prepared_batch_says_to_rehearse(compute):
    class Computes(PassesOn):
        def forward(self, batch):
            return super().forward(compute(batch))

    model = Computes()
    with pytest.raises((TypeError, AttributeError), match=r"Computes\.forward .*preparer\(rehearse=True\)"):
        model(model.preparer()(BATCH))


@pytest.mark.parametrize("kind", [QuotientAndRemainder, TwoHashes, Words])
def test_a_forward_that_takes_other_arguments_says_to_rehearse(kind):
    with pytest.raises(TypeError, match=r"preparer\(rehearse=True\)"):
        kind().preparer()(batch_for(kind))


@pytest.mark.parametrize("quantize", ["int8", "int4", "float16"])
def test_a_quantized_weight_takes_the_operators_of_a_tensor(quantize):
    weight = te.export(te.Embedding(9, 16, padding_idx=0), quantize=quantize).weight
    values = weight[torch.arange(9)]
    for binary in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
        assert torch.equal(binary(weight, 0), binary(values, 0))
        assert torch.equal(binary(values.flip(0), weight), binary(values.flip(0), values))
        assert torch.equal(binary(weight, weight), binary(values, values))
    for unary in (operator.neg, operator.pos, abs, lambda w: w % 2, lambda w: w // 2, np.asarray):
        torch.testing.assert_close(unary(weight), unary(values), atol=0, rtol=0)
    with pytest.raises(RuntimeError, match="ambiguous"):
        bool(weight)
