import gc
import weakref

import pytest
import torch
from distributed.launch import Place
from retrieval import cases
from support import assert_close, host
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import torchtpuemb as te
from torchtpuemb.keys.map import TableFull
from torchtpuemb.optim._generated import CLASSES
from torchtpuemb.retrieval import Frequencies, softmax_loss


def twins(rows=20, dim=4, **options):
    table = te.Embedding(rows, dim, **options)
    return table, host(table.weight).requires_grad_()


@cases.each_storage
def test_the_loss_and_both_gradients_are_those_of_cross_entropy(device, storage):
    cases.training_is_that_of_cross_entropy(Place(device=device), storage)


@pytest.mark.parametrize("device", ["cpu", "eager"], indirect=True)  # and a mesh, in test_sharded.py
def test_gradients_accumulate_and_are_clipped(device):
    cases.training_is_that_of_cross_entropy(Place(device=device), "plain", steps=2, batches=2, clip=0.1)


OPTIMIZERS = {name: kind for name, kind in CLASSES.items() if name != "frequency_estimator"} | {
    "torch's AdamW": torch.optim.AdamW,
    "torch's SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("device", ["eager"], indirect=True)
def test_every_optimizer_steps_as_after_a_tied_layer(name, device):
    table, plain = twins()
    optimizers = [OPTIMIZERS[name]([weight]) for weight in (table.weight, plain)]
    for _ in range(3):
        ids, targets = torch.randint(20, (2, 5))
        softmax_loss(table, table(ids), targets).backward()
        cross_entropy(plain[ids] @ plain.T, targets).backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    assert_close(table.weight, plain)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_sequences_ignored_targets_and_reductions_in_float64(reduction):
    table, plain = twins(dtype=torch.float64, padding_idx=0)
    queries, targets = (30 * torch.randn(3, 5, 4).double()).requires_grad_(), torch.randint(3, (3, 5))
    options = {"ignore_index": 0, "reduction": reduction}
    ours = softmax_loss(table, queries, targets, **options)
    theirs = cross_entropy((queries @ plain.T).transpose(1, 2), targets, **options)
    factors = torch.randn_like(theirs)
    found = ours, *torch.autograd.grad(ours, [queries, table.weight], factors)
    expected = theirs, *torch.autograd.grad(theirs, [queries, plain], factors)
    for one, other in zip(found, expected, strict=True):
        assert_close(one, other, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("negatives", [None, 4])
@pytest.mark.parametrize(("rows", "targets"), [(1, [0, 0]), (5, [-1, -1]), (5, [])])
def test_with_nothing_to_learn_the_loss_and_the_gradients_are_zero(rows, targets, negatives):
    table, queries = te.Embedding(rows, 4), torch.randn(len(targets), 4, requires_grad=True)
    (loss := softmax_loss(table, queries, targets, negatives=negatives, ignore_index=-1)).backward()
    assert loss == 0 and not queries.grad.any() and table.weight.grad.norm() == 0


@pytest.mark.parametrize("way", ["frozen", "sparse", "autocast", "checkpoint", "quantized", "half model"])
def test_other_ways_to_use_the_table_change_nothing(way):
    table, plain = twins(sparse=way == "sparse")
    queries, targets = torch.randn(5, 4, requires_grad=True), torch.randint(20, (5,))
    table.requires_grad_(way != "frozen").to(torch.bfloat16 if way == "half model" else torch.float32)
    _kept = way == "quantized" and te.optim.SGD(table.parameters(), simulated_quantization=(-1, 1, 4))
    with torch.autocast("cpu", enabled=way == "autocast"):
        if way == "checkpoint":
            loss = checkpoint(softmax_loss, table, queries, targets, use_reentrant=False)
        else:
            loss = softmax_loss(table, queries, targets)
    loss.backward()
    expected = cross_entropy(queries @ plain.T, targets)
    of_queries, of_table = torch.autograd.grad(expected, [queries, plain])
    assert_close(loss, expected)
    assert_close(queries.grad, of_queries)
    if way == "frozen":
        assert table.weight.grad is None
    else:
        assert table.weight.grad.is_sparse == (way == "sparse")
        assert_close(table.weight.grad, of_table)


def test_targets_are_admitted_in_training_and_read_as_zeros_without_a_row():
    model, queries = te.EmbeddingCollection([te.KeyedTable("t", 9, 4, admit_after=2)]), torch.randn(3, 4)
    assert (
        softmax_loss(model.eval(), queries, [7, 7, 8])
        == softmax_loss(model, queries, [7, 7, 8], negatives=2)
        == 0
    )
    losses = softmax_loss(model.train(), queries, [7, 7, 8], reduction="none")
    (row,) = te.retrieve(model, None, table_name="t")["parameters"]
    assert_close(losses, torch.tensor([0, 0, torch.log1p((queries[2] @ row).exp())]))


def test_no_key_takes_a_row_whose_gradient_is_on_its_way():
    model = te.EmbeddingCollection([te.KeyedTable("t", 3, 4, evict="lru")])
    optimizer = te.optim.SGD(model.parameters())
    for targets in ([1, 2], [3, 4], [5, 6]):  # each step may evict
        optimizer.step(), optimizer.zero_grad()
        softmax_loss(model, torch.randn(2, 4), targets).backward()
    with pytest.raises(TableFull):
        model({"t": [7]})


def test_a_backward_pass_that_would_be_wrong_raises(device):
    table = te.Embedding(20, 4, device=device)
    queries = torch.randn(2, 4).to(device).requires_grad_()
    loss = softmax_loss(table, queries, [1, 2])
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(loss, queries, create_graph=True)
    loss.backward(retain_graph=True)
    te.optim.SGD(table.parameters()).step()
    with pytest.raises(RuntimeError, match="has changed between"):
        loss.backward()


def test_new_keys_may_come_before_the_backward_pass_but_hide_no_step(device):
    model = te.EmbeddingCollection([te.KeyedTable("a", 50, 4)], device=device)
    model({"a": torch.arange(10)})
    loss = softmax_loss(model, torch.ones(2, 4).to(device), [1, 2])
    model({"a": torch.arange(20)})
    loss.backward(retain_graph=True)
    te.optim.SGD(model.parameters()).step()
    model({"a": torch.arange(30)})
    with pytest.raises(RuntimeError, match="has changed between"):
        loss.backward()


def test_frequencies_take_a_reversed_array():
    assert (
        te.retrieval.Frequencies(torch.arange(3.0).numpy()[::-1]).checksum
        == te.retrieval.Frequencies([2, 1, 0]).checksum
    )


def test_a_table_is_freed_with_its_model():
    table = te.Embedding(20, 4)
    softmax_loss(table, torch.randn(2, 4), [1, 2]).backward()
    weight = weakref.ref(table.weight)
    del table
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("counts", [None, torch.arange(1.0, 21)], ids=["uniform", "skewed"])
def test_the_sampled_loss_and_its_gradients_tend_to_the_full_ones(counts):
    table, plain = twins()
    queries, targets = torch.randn(6, 4, requires_grad=True), torch.randint(20, (6,))
    frequencies = None if counts is None else Frequencies(counts)
    ours = softmax_loss(table, queries, targets, negatives=200_000, frequencies=frequencies)
    theirs = cross_entropy(queries @ plain.T, targets)
    found = ours, *torch.autograd.grad(ours, [queries, table.weight])
    for one, other in zip(found, (theirs, *torch.autograd.grad(theirs, [queries, plain])), strict=True):
        assert_close(one, other, rtol=0, atol=0.01)


def test_draws_that_are_certain_give_the_softmax_of_those_rows(device):
    """Row 3 is drawn five times, which the correction makes once. For the last query it is a hit."""
    (table, plain), queries = twins(device=device), torch.randn(2, 4)
    options = {"negatives": 5, "frequencies": Frequencies([2], ids=[3]), "reduction": "none"}
    expected = cross_entropy(plain[[7, 3]] @ queries[0], torch.tensor(0))
    assert_close(
        softmax_loss(table, queries.to(device), [7, 3], **options), torch.tensor([expected.item(), 0])
    )


def test_a_drawn_key_without_a_row_is_neither_scored_nor_admitted():
    model = te.EmbeddingCollection([te.KeyedTable("t", 9, 4)])
    assert (
        softmax_loss(model, torch.randn(1, 4), [7], negatives=3, frequencies=Frequencies([1], ids=[8])) == 0
    )
    assert len(te.retrieve(model, None, table_name="t")["parameters"]) == 1


def test_a_sample_touches_only_its_rows_and_follows_torchs_seed():
    table, queries = te.Embedding(100_000, 4), torch.randn(2, 4)

    def touched():
        (gradient,) = torch.autograd.grad(softmax_loss(table, queries, [1, 2], negatives=10), table.weight)
        return set(gradient.to_sparse().indices()[0].tolist())

    torch.manual_seed(1)
    first, second = touched(), touched()
    torch.manual_seed(1)
    assert len(first) == 12 and first & second == {1, 2} and touched() == first


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"targets": [1]}, ValueError, r"targets must be \[2\]"),
        ({"targets": [1, -100]}, IndexError, "'targets': id -100"),
        ({"targets": torch.ones(2)}, TypeError, "must be integers"),
        ({"negatives": 0}, ValueError, "negatives must be"),
        ({"reduction": "max"}, ValueError, "reduction must be"),
        ({"frequencies": Frequencies([1] * 5)}, ValueError, "give negatives="),
        ({"frequencies": [1] * 5, "negatives": 2}, TypeError, "te.retrieval.Frequencies"),
        ({"frequencies": Frequencies([1] * 4), "negatives": 2}, ValueError, r"ids 0\.\.3"),
        ({"frequencies": Frequencies([1], ids=[5]), "negatives": 2}, ValueError, r"ids 5\.\.5"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        softmax_loss(te.Embedding(5, 2), torch.ones(2, 2), **{"targets": [1, 2]} | change)


@pytest.mark.parametrize("arguments", [([0, 0],), ([1, -1],), ([[1]],), ([1, 1], [3, 3]), ([1], [3, 4])])
def test_frequencies_are_checked(arguments):
    with pytest.raises(ValueError, match="Frequencies: "):
        Frequencies(*arguments)
