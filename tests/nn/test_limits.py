"""Sizes past the documented limits are refused before any memory is spent on them."""

import pytest
import torch

import torchtpuemb as te


@pytest.mark.parametrize(("rows", "dim", "limit"), [(2**40 + 1, 1, 2**40), (1, 2**16 + 1, 2**16)])
def test_a_table_past_a_limit_is_refused(rows, dim, limit):
    for declare in (lambda: te.Table("a", rows, dim), lambda: te.EmbeddingBag(rows, dim)):
        with pytest.raises(ValueError, match=f"{limit:,}"):
            declare()


def test_the_widest_table_trains():
    table = te.Embedding.from_pretrained(torch.zeros(2, 2**16), freeze=False)
    table(torch.tensor([1, 1])).sum().backward()
    te.optim.SGD(table.parameters(), lr=1).step()
    assert table.weight.mean(1).tolist() == [0, -2]


def test_too_many_ids_are_refused():
    with pytest.raises(ValueError, match="1,099,511,627,776 ids in one call; the limit is 2,147,483,646"):
        te.Embedding(2, 1)(torch.zeros(1, dtype=torch.int32).expand(2**40))


def test_too_many_places_of_sequences_are_refused():
    feature = te.Feature("history", "items", max_sequence_length=2**16)
    embeddings = te.EmbeddingCollection([te.Table("items", 2, 1)], [feature])
    with pytest.raises(ValueError, match=r"0 ids in 68,719,476,736 bags in one call.*2,147,483,646"):
        embeddings({"history": torch.zeros(2**20, 0, dtype=torch.int64)})
