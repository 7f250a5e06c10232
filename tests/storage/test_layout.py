"""A TPU's layout: whole tiles, little padding, and nothing that a user can see."""

import numpy as np
import pytest
import torch
from support import assert_same_bits, host

import torchtpuemb as te
from torchtpuemb.backends.xla import xla
from torchtpuemb.storage.layout import Layout
from torchtpuemb.storage.view import span_of


@pytest.fixture
def tiled(monkeypatch):
    monkeypatch.setattr(xla, "_wants_tpu_layout", False)  # and so again afterwards
    return te.xla_device(tpu_layout=True)


@pytest.mark.parametrize("dim", range(1, 65))
def test_padding_adds_under_half_to_a_large_narrow_table(dim):
    bag = te.EmbeddingBag(1_000_003, dim, device="meta")
    plain, padded = (bag.describe(tpu_layout=tiled).tables[0].bytes for tiled in (False, True))
    assert plain == 1_000_003 * dim * 4
    assert plain < padded < 1.5 * plain


def test_a_rows_leader_is_the_first_of_the_rows_in_its_line():
    rows = np.random.default_rng(0).permutation(300)[:100]
    lines = [row // 8 for row in rows]
    assert Layout.tiled(16).leaders(rows).tolist() == [lines.index(line) for line in lines]


@pytest.mark.xla
def test_tables_and_slots_are_whole_tiles_of_different_sizes_and_describe_gives_their_bytes(tiled):
    bags = [te.EmbeddingBag(3000, dim, device=tiled) for dim in (1, 1, 3, 64, 64, 128, 130)]
    sizes = []
    for kind, bag in zip([te.optim.RowWiseAdagrad, te.optim.Adam] * 4, bags, strict=False):
        optimizer = kind(bag.parameters())
        buffers = [span_of(one).stack._buffer for one in (bag.weight, *optimizer.slots(bag.weight).values())]
        assert all(lines % 8 == width % 128 == 0 for lines, width in (buffer.shape for buffer in buffers))
        (report,) = bag.describe().tables
        assert report.bytes == sum(buffer.nbytes for buffer in buffers)
        sizes += [(buffer.nbytes, buffer) for buffer in buffers]  # which keeps them alive
    assert len({size for size, _ in sizes}) == len(sizes)


@pytest.mark.xla
@pytest.mark.parametrize("dim", [1, 3, 16, 50])
def test_rows_that_share_a_line_with_an_updated_one_keep_every_bit(tiled, dim):
    odd = torch.tensor([-0.0, float("inf"), float("nan"), 1e-42, -3e38])  # each is spoilt by some arithmetic
    start = odd[torch.randint(5, (300, dim))]
    ids = torch.tensor([0, 1, 7, 130, 299])
    start[ids] = 1.0
    table = te.Embedding.from_pretrained(start.clone(), freeze=False).to(tiled)
    table(ids).sum().backward()
    te.optim.SGD(table.parameters(), lr=0.25).step()
    start[ids] = 0.75
    assert_same_bits(host(table.weight).view(torch.int32), start.view(torch.int32))
