import doctest
import random

import numpy as np
import pyarrow as pa
import pytest
import torch

from torchtpuemb import hashing
from torchtpuemb.hashing import hash_ids

# From the reference C implementation of XXH64. The lengths reach every branch of the algorithm.
KNOWN = {
    "": 0xEF46DB3751D8E999,
    "a": 0xD24EC4F1A98C6E5B,
    "abcd": 0xDE0327B0D25D92CC,
    "68fd1e64": 0x5D3CCD85C9C22FE4,
    "naïve 東京": 0x8D2B80C560610B4E,
    "0123456789abcdef" * 2: 0x642A94958E71E6C5,
    "The quick brown fox jumps over the lazy dog" * 2 + "!": 0x89112E06DCD5A0B0,
    "-1": 0x3D62C7C8A7A6E2D8,
    "18446744073709551615": 0x8D1F8F6D8DFA7C47,
}


def unsigned(keys):
    return keys.numpy().view(np.uint64).tolist()


def test_keys_are_the_pinned_xxh64_values():
    assert unsigned(hash_ids(list(KNOWN))) == list(KNOWN.values())
    assert unsigned(hash_ids(["green"], [42], seed=7)) == [0x98E074E3DE2F32CF]


def test_ids_are_the_unsigned_hash_modulo_the_rows():
    assert hash_ids(list(KNOWN), rows=1009).tolist() == [value % 1009 for value in KNOWN.values()]


def test_every_length_and_seed_agrees_with_the_xxhash_package():
    xxhash = pytest.importorskip("xxhash")
    values = [random.Random(size).randbytes(size) for size in range(200)]
    for seed in (0, 1, 2**64 - 1):
        assert unsigned(hash_ids(values, seed=seed)) == [xxhash.xxh64_intdigest(v, seed) for v in values]


@pytest.mark.parametrize(
    ("column", "texts"),
    [
        ([-1, 2**64 - 1, "a", None], ["-1", "18446744073709551615", "a", ""]),
        (np.array([2**64 - 1], np.uint64), ["18446744073709551615"]),
        (torch.tensor([-1], dtype=torch.int8), ["-1"]),
        (np.array(["a", "abcd"]), ["a", "abcd"]),
        (np.array(["a", np.nan], dtype=object), ["a", ""]),
        ([b"a", b"abcd"], ["a", "abcd"]),
        (pa.array(["x", "a", None, "abcd"])[1:], ["a", "", "abcd"]),
        (pa.array(["x", "a"], pa.large_string())[1:], ["a"]),
        (pa.chunked_array([["a"], ["abcd"]]), ["a", "abcd"]),
        (pa.array(["a", None, "a"]).dictionary_encode(), ["a", "", "a"]),
        (pa.array([-1, None]), ["-1", ""]),
        ([None], [""]),
        ([], []),
    ],
)
def test_a_value_has_one_key_whatever_holds_it(column, texts):
    assert unsigned(hash_ids(column)) == [KNOWN[text] for text in texts]


def test_a_cross_broadcasts_and_tells_its_columns_apart():
    crossed = hash_ids([["ab"], ["a"]], ["c", "bc", "ab"])
    assert crossed.shape == (2, 3)
    assert crossed.unique().numel() == 6
    assert crossed[1, 2] == hash_ids("a", "ab") != hash_ids("ab", "a")


@pytest.mark.parametrize("column", [[0.5], torch.ones(2), [["a"], ["b", "c"]], pa.array([["a"]])])
def test_floats_and_ragged_lists_are_refused(column):
    with pytest.raises(TypeError, match="strings, bytes and integers"):
        hash_ids(column)


@pytest.mark.parametrize("option", [{"rows": 0}, {"seed": -1}])
def test_options_out_of_range_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        hash_ids(["a"], **option)


def test_forked_workers_can_hash_after_their_parent_did():
    hash_ids(["a"])
    loader = torch.utils.data.DataLoader(
        list(KNOWN), batch_size=len(KNOWN), collate_fn=hash_ids, num_workers=1, multiprocessing_context="fork"
    )
    assert unsigned(next(iter(loader))) == list(KNOWN.values())


def test_the_documented_examples_hold():
    assert doctest.testmod(hashing) == (0, 2)


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary()])
def test_a_null_is_empty_in_any_slice_whatever_bytes_it_spans(kind):
    texts, is_null = [f"text {n}" for n in range(30)], np.arange(30) % 3 == 1
    _, *buffers = pa.array(texts, kind).buffers()
    values = pa.Array.from_buffers(kind, 30, [pa.array(~is_null).buffers()[1], *buffers])
    expected = hash_ids(np.where(is_null, "", texts).tolist())
    for start in range(20):
        assert torch.equal(hash_ids(values[start : start + 10]), expected[start : start + 10])
