"""What happens to keys between a lookup and `step()`."""

import pytest
import torch
from keys.programs import assert_same_state, keyed_state
from support import assert_same_bits, host
from torch.utils.checkpoint import checkpoint

import torchtpuemb as te


class Trainer:
    def __init__(self, capacity=2, evict="lru", device="cpu", optimizer=te.optim.SGD, **options):
        torch.manual_seed(0)
        table = te.KeyedTable("t", capacity, 2, evict=evict, **options)
        self.embeddings = te.EmbeddingCollection([table], device=device)
        self.optimizer = optimizer(self.embeddings.parameters(), lr=1.0)

    def loss(self, *keys):
        return self.embeddings({"t": list(keys)})["t"].sin().sum()

    def keys(self):
        return sorted(self.embeddings.tables["t"].keys().tolist())


@pytest.mark.parametrize("evict", ["lru", "lfu"])
@pytest.mark.parametrize("backward_first", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_a_row_that_waits_for_a_step_is_not_evicted(evict, backward_first, training, device):
    trainer = Trainer(evict=evict, device=device)
    trainer.loss(1)
    trainer.embeddings.train(training)
    loss = trainer.loss(1)
    trainer.embeddings.train()
    if backward_first:
        loss.backward()
        del loss
    with torch.no_grad():
        trainer.loss(2, 2, 2), trainer.loss(3)
    assert trainer.keys() == [1, 3]


def test_a_long_accumulation_holds_all_its_rows_until_the_step():
    trainer = Trainer(30)
    for key in range(30):
        trainer.loss(key, 0).backward()
    with pytest.raises(RuntimeError, match="one step needs rows for 31 distinct keys"):
        trainer.loss(30)
    trainer.optimizer.step()
    trainer.loss(*range(30, 60))  # before `zero_grad()`, as in Lightning
    assert trainer.keys() == list(range(30, 60))


def test_a_step_does_not_release_a_lookup_whose_backward_pass_is_yet_to_come():
    trainer = Trainer()
    early, late = trainer.loss(1), trainer.loss(2)
    late.backward()
    trainer.optimizer.step()
    trainer.loss(3)
    assert trainer.keys() == [1, 3]
    early.backward()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_dropped_gradient_or_graph_releases_its_rows(set_to_none):
    trainer = Trainer()
    trainer.loss(1, 2)
    loss = trainer.loss(3, 4)
    loss.backward()
    trainer.optimizer.zero_grad(set_to_none)
    trainer.loss(5, 6)
    assert trainer.keys() == [5, 6]


def test_hits_that_wait_for_a_step_hold_their_rows():
    trainer = Trainer(optimizer=te.optim.FrequencyEstimator)
    with torch.no_grad():
        trainer.loss(1, 2)
        with pytest.raises(RuntimeError, match="one step"):
            trainer.loss(3)
        trainer.optimizer.step()
        trainer.loss(3, 4)
    assert trainer.keys() == [3, 4]


def test_a_retained_graph_cannot_train_the_keys_that_took_its_rows():
    trainer = Trainer()
    loss = trainer.loss(1, 2)
    for _ in range(2):
        loss.backward(retain_graph=True)
        trainer.optimizer.step(), trainer.optimizer.zero_grad()
    trainer.loss(3)
    with pytest.raises(RuntimeError, match="look the keys up again"):
        loss.backward()


@pytest.mark.parametrize(
    ("evict", "message"), [(None, "'b' is full.*evict="), ("lfu", "'b': one step.*5 distinct")]
)
def test_too_many_keys_raise_and_change_no_table(evict, message, device):
    tables = [te.KeyedTable("a", 9, 2), te.KeyedTable("b", 4, 2, evict=evict, admit_after=2)]
    embeddings = te.EmbeddingCollection(tables, device=device)
    embeddings({"a": [1], "b": [1, 1, 2, 2, 3]})
    before = {name: host(value) for name, value in embeddings.state_dict().items()}
    with pytest.raises(RuntimeError, match=message):
        embeddings({"a": [2], "b": [1, 2, 3, 4, 4, 5, 5, 6]})
    assert_same_state(embeddings.state_dict(), before, assert_same_bits)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("options", [{"admit_after": 2}, {"evict": "lfu"}, {"evict": None, "capacity": 9}])
def test_a_recomputed_forward_pass_counts_once_and_reads_what_it_read(reentrant, options):
    def train(call):
        trainer, scale = Trainer(**{"capacity": 4, **options}), torch.ones((), requires_grad=True)

        def loss(keys):
            return call(lambda scale: (scale * trainer.embeddings({"t": keys})["t"] + 1).sin().sum(), scale)

        for first, second in [([1, 2], [1, 2]), ([1, 3], [4, 3]), ([5, 6, 6], [7, 5]), ([4], [8])]:
            (loss(first) + 2 * loss(second)).backward()
            trainer.optimizer.step(), trainer.optimizer.zero_grad()
        state = keyed_state(trainer.embeddings, trainer.optimizer)
        return {**state, **trainer.embeddings.state_dict(), "scale": scale.grad}

    recomputed = train(lambda function, scale: checkpoint(function, scale, use_reentrant=reentrant))
    assert_same_state(recomputed, train(lambda function, scale: function(scale)))


def test_a_lookup_that_will_be_recomputed_holds_its_rows():
    trainer = Trainer()
    loss = checkpoint(
        lambda x: x * trainer.loss(1, 2), torch.ones((), requires_grad=True), use_reentrant=True
    )
    for _ in range(2):
        with pytest.raises(RuntimeError, match="one step"):
            trainer.loss(3)
        if loss is not None:
            loss = loss.backward()
