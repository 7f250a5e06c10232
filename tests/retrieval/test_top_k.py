import random

import numpy as np
import pytest
import torch
from distributed.launch import Place
from retrieval import cases
from retrieval.cases import Setup, assert_top_k

import torchtpuemb as te
from torchtpuemb.backends.cpu import scan
from torchtpuemb.backends.scan import Scan
from torchtpuemb.retrieval import top_k


@cases.each_storage
def test_the_best_rows_are_those_of_a_sort(device, storage):
    cases.top_k_is_that_of_a_sort(Place(device=device), storage)


def test_places_that_no_row_is_left_for_are_marked(device):
    cases.top_k_of_fewer_rows_than_shards(Place(device=device))


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("device", ["cpu", "eager"], indirect=True)
def test_any_shape_on_any_number_of_threads(seed, device, monkeypatch):
    choose = random.Random(seed).choice
    monkeypatch.setattr(scan, "threads_for", lambda _: choose([1, 2, 3, 4]))
    monkeypatch.setattr(scan, "_HAS_WIDE_REGISTERS", choose([False, True]))
    monkeypatch.setattr(scan, "_COPIED_ELEMENTS", 500)
    monkeypatch.setattr(Scan, "slab_elements", choose([1, 1 << 20]))
    rows, dim, count = choose([1, 5, 97, 700]), choose([1, 3, 17, 70]), choose([1, 2, 17, 65, 130])
    dtype, storage = choose([(torch.float32, None), (torch.float64, None), (torch.float32, torch.float16)])
    values, queries = (torch.randint(-9, 10, (length, dim)).to(dtype) for length in (rows, count))
    values = choose([values, values.sort(0).values, values * 0])  # each row may beat or equal the last
    excluded = [torch.randint(rows, (choose([0, 1, 40]),)).tolist() for _ in range(count)]
    setup = Setup(Place(), values, storage_dtype=storage)
    assert_top_k(setup, queries, values, choose([1, 7, 100]), excluded)


@pytest.mark.parametrize("count", [1, 20, 100])
def test_equal_rows_get_equal_scores_wherever_they_lie(count):
    values, queries = torch.randn(1, 37).repeat(1000, 1), torch.randn(count, 37)
    table = te.Embedding.from_pretrained(values)
    scores, ids = top_k(table, queries, 1000)
    assert torch.equal(ids, torch.arange(1000).expand(count, -1))
    torch.testing.assert_close(scores, queries @ values.T, rtol=1e-5, atol=1e-5)


def test_autocast_and_half_precision_queries_leave_the_scores_in_float32(device):
    table, queries = te.Embedding(50, 8, device=device), torch.randn(3, 8).bfloat16().to(device)
    expected = (queries.cpu().float() @ table.weight.detach().cpu().T).topk(5)
    with torch.autocast(device.type, torch.bfloat16):
        scores, ids = top_k(table, queries, 5)
    torch.testing.assert_close((scores.cpu(), ids.cpu()), tuple(expected))


def test_the_padding_row_is_never_returned():
    def collection(*padding_ids):
        features = [te.Feature(str(k), "t", padding_id=one) for k, one in enumerate(padding_ids)]
        return te.EmbeddingCollection([te.Table("t", 3, 2)], features)

    def found(model, **options):
        return set(top_k(model, torch.ones(1, 2), 3, **options)[1][0].tolist())

    assert found(te.Embedding(3, 2, padding_idx=1)) == {0, 2, -1}
    assert found(te.EmbeddingBag(3, 2, padding_idx=-1)) == {0, 1, -1}
    assert found(collection(0, 0), exclude=[[0, -1]]) == {1, 2, -1}
    assert found(collection(0, None)) == {0, 1, 2}  # one feature has 0 as a real id
    assert found(collection(-7), exclude=[[-7, 2]]) == {0, 1, -1}


def test_exclude_takes_every_form_of_bags_and_an_earlier_result():
    table, queries = te.Embedding.from_pretrained(torch.arange(4.0)[:, None]), torch.ones(2, 1)
    ids = torch.tensor([[3], [2]])
    nested = torch.nested.nested_tensor(list(ids), layout=torch.jagged)
    for form in (ids, ids[:, 0], ids.numpy(), [3, 2], te.Bags.from_lists([[3], [2]], [[0.0], [1.0]]), nested):
        assert top_k(table, queries, 2, exclude=form)[1].tolist() == [[2, 1], [3, 1]]
    for ragged in ([torch.tensor([3, 0]), np.array([2])], (torch.tensor([3]), [2, 0]), list(ids[:, 0])):
        assert top_k(table, queries, 2, exclude=ragged)[1].tolist() == [[2, 1], [3, 1]]
    rest = top_k(table, queries, 2, exclude=top_k(table, queries, 4, exclude=ids)[1])
    assert rest[1].tolist() == [[3, -1], [2, -1]]


def test_a_keyed_table_gives_only_its_present_keys_and_admits_none():
    model, queries = te.EmbeddingCollection([te.KeyedTable("t", 2, 4, evict="lru")]), torch.ones(1, 4)
    assert top_k(model, queries, 2)[1].tolist() == [[-1, -1]]
    with torch.no_grad():
        for key in (10, 20, 2**64 - 5):
            model({"t": [key]})
    assert set(top_k(model, queries, 3, exclude=[[10, 777]])[1][0].tolist()) == {20, -5, -1}


def test_a_table_that_is_strided_replaced_or_moved_is_read_as_it_is_now():
    table, queries = te.Embedding(30, 4), torch.randn(2, 4)
    top_k(table, queries, 3)
    table.weight = torch.nn.Parameter(torch.randn(4, 30).T)
    for dtype in (torch.float32, torch.float64):
        expected = (queries.to(dtype) @ table.to(dtype).weight.T).topk(3)
        with torch.inference_mode():
            torch.testing.assert_close(top_k(table, queries, 3), tuple(expected))


def test_no_queries_give_no_results(device):
    scores, ids = top_k(te.Embedding(5, 2, device=device), torch.ones(0, 2).to(device), 3, exclude=[])
    assert scores.shape == ids.shape == (0, 3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"table_name": None}, ValueError, "give table_name="),
        ({"table_name": "x"}, ValueError, "no table 'x'"),
        ({"model": torch.nn.Embedding(3, 2)}, ValueError, "te.convert"),
        ({"model": te.Embedding(3, 2, device="meta"), "table_name": None}, ValueError, "meta device"),
        ({"k": 0}, ValueError, "k must be a whole number"),
        ({"queries": torch.ones(2, 3)}, ValueError, r"must be \[B, 2\], not \[2, 3\]"),
        ({"queries": torch.ones(1, 2, 2)}, ValueError, r"must be \[B, 2\]"),
        ({"queries": torch.ones(2, 2).long()}, TypeError, "tensor of floats"),
        ({"queries": torch.ones(2, 2, device="meta")}, ValueError, "queries are on meta"),
        ({"exclude": [[1]]}, ValueError, "each of the 2 queries"),
        ({"exclude": [[1], [5]]}, IndexError, "'exclude': id 5"),
        ({"exclude": te.Bags(torch.tensor([1]), torch.tensor([0, 2, 1]))}, ValueError, "offsets"),
    ],
)
def test_bad_input_is_named(change, error, message):
    model = te.EmbeddingCollection([te.Table("a", 5, 2), te.Table("b", 5, 2)])
    with pytest.raises(error, match=message):
        top_k(**{"model": model, "queries": torch.ones(2, 2), "k": 1, "table_name": "a"} | change)
