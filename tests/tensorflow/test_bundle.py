"""The checkpoint reader, against TensorFlow's own files and against larger and damaged ones built here."""

import contextlib
import json
import random
import shutil
import struct
import tracemalloc
from pathlib import Path

import google_crc32c
import numpy as np
import pytest

from torchtpuemb.proto.tensorflow_bundle_pb2 import BundleEntry, BundleHeader, SparseCoreTableLayouts
from torchtpuemb.tensorflow.bundle import Bundle, Variable
from torchtpuemb.tensorflow.leveldb_table import read_table

GOLDEN = Path(__file__).parents[1] / "golden/checkpoint"
CASES = json.loads((GOLDEN / "index.json").read_text())
OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
DATA = "ckpt.data-00000-of-00001"
# Spelt out, so that the reader's encoding of slice keys is not checked against itself.
KEY_NUMBERS = {None: "7f", 64: "c040", 8128: "dfc0", 8192: "e02000"} | {n: f"{128 + n:x}" for n in range(64)}


def checksum(content):
    crc = google_crc32c.value(content)
    return (crc // 2**15 + crc % 2**15 * 2**17 + 0xA282EAD8) % 2**32


def varint(value):
    return bytes([value]) if value < 128 else bytes([128 + value % 128]) + varint(value // 128)


def block(records):
    entries = (b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in records)
    return b"".join(entries) + struct.pack("<II", 0, 1)


def write_index(prefix, records, damage=lambda content: content):
    """Write three records to a block. `damage` acts before the checksum is taken, and so passes it."""
    content = bytearray()

    def append(records):
        body = damage(block(records))
        handle = varint(len(content)) + varint(len(body))
        content.extend(body + b"\0" + struct.pack("<I", checksum(body + b"\0")))
        return handle

    ordered = sorted(records.items())
    groups = [ordered[start : start + 3] for start in range(0, len(ordered), 3)]
    handles = [(group[-1][0], append(group)) for group in groups]
    footer = (append([]) + append(handles)).ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")
    Path(f"{prefix}.index").write_bytes(content + footer)


def entry(shape, dtype=1, **fields):
    dims = [{"size": size} for size in shape]
    return BundleEntry(dtype=dtype, shape={"dim": dims}, **fields).SerializeToString()


def write_sliced(prefix, table, boxes):
    """Save `table` as "t", with each box of (start, length) pairs in a data file of its own."""
    records = {b"": BundleHeader(num_shards=len(boxes)).SerializeToString()}
    for shard_id, box in enumerate(boxes):
        part = table[tuple(slice(start, None if size is None else start + size) for start, size in box)]
        Path(f"{prefix}.data-{shard_id:05}-of-{len(boxes):05}").write_bytes(part.tobytes())
        key = b"\0t\0\1\1\2" + bytes.fromhex("".join(KEY_NUMBERS[n] for extent in box for n in extent))
        records[key] = entry(part.shape, shard_id=shard_id, size=part.nbytes, crc32c=checksum(part.tobytes()))
    slices = [{"extent": [{"start": start, "length": size} for start, size in box]} for box in boxes]
    records[b"t"] = entry(table.shape, slices=slices)
    write_index(prefix, records)


def write_whole(prefix, content, shape, *, dtype=1, summed=None, header=None):
    Path(f"{prefix}.data-00000-of-00001").write_bytes(content)
    record = entry(shape, dtype, size=len(content), crc32c=checksum(summed or content))
    write_index(prefix, {b"": BundleHeader(num_shards=1, **header or {}).SerializeToString(), b"t": record})


def random_table(rows, dim):
    return np.random.default_rng(0).standard_normal((rows, dim), dtype=np.float32)


def read_everything(prefix):
    bundle = Bundle(prefix)
    return {
        name: bundle.read_string(name) if variable.dtype == "string" else bundle.read(name).tobytes()
        for name, variable in bundle.variables.items()
    }


@contextlib.contextmanager
def allocating_at_most(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "ckpt"


@pytest.fixture
def sharded(prefix):
    """A copy of a real checkpoint, to be damaged."""
    for name in ["ckpt.index", DATA]:
        shutil.copyfile(GOLDEN / "sharded" / name, prefix.with_name(name))
    return prefix


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_real_checkpoints_read_exactly(case):
    bundle, expected = Bundle(GOLDEN / case["name"] / "ckpt"), np.load(GOLDEN / case["name"] / "expected.npz")
    assert list(bundle.variables) == case["all_keys"]
    for variable in case["variables"]:
        key, want = variable["key"], expected[variable["array"]]
        assert bundle.variables[key] == Variable(key, "float32", want.shape)
        np.testing.assert_array_equal(bundle.read(key), want, strict=True)
        single_rows = [(row, values.tolist()) for row, values in bundle.blocks(key, block_bytes=1)]
        assert single_rows == [(row, [values]) for row, values in enumerate(want.tolist())]
        assert key.encode() in bundle.read_string(OBJECT_GRAPH)
    for key in bundle.variables:
        bundle.verify(key)


@pytest.mark.parametrize(
    "boxes",
    [
        [[(8192, 3), (0, None)], [(0, 64), (0, 5)], [(64, 8128), (0, None)], [(64, 0), (0, 5)]],
        [[(0, None), (0, 2)], [(0, None), (2, 3)]],
        [[(0, None), (0, 2)], [(0, 8192), (2, 3)], [(8192, 3), (2, 3)]],
    ],
    ids=["rows", "columns", "both"],
)
def test_slices_from_many_files_stream_in_order_and_in_bounded_blocks(boxes, prefix):
    table, next_row = random_table(8195, 5), 0
    write_sliced(prefix, table, boxes)
    for row, values in Bundle(prefix).blocks("t", block_bytes=1010):
        assert row == next_row
        assert values.nbytes <= 1010
        assert values.flags.writeable
        next_row += len(values)
        np.testing.assert_array_equal(values, table[row:next_row])
    assert next_row == len(table)


@pytest.mark.parametrize(
    ("rows", "error"),
    [
        ([(0, 3), (4, 4)], "hold 14 of its 16 values"),
        ([(0, 5), (4, 3)], "overlaps"),
        ([(0, 4), (0, 4)], "overlaps"),
        ([(0, 4), (4, 5)], "spans 4:9"),
    ],
)
def test_slices_must_tile_the_variable(rows, error, prefix):
    write_sliced(prefix, random_table(8, 2), [[extent, (0, None)] for extent in rows])
    with pytest.raises(ValueError, match=error):
        next(Bundle(prefix).blocks("t"))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(np.array(7, np.int64), 9), (np.zeros((0, 4), np.float32), 1), (np.arange(24.0).reshape(2, 3, 4), 2)],
)
def test_scalars_empty_variables_and_other_types_read(value, dtype, prefix):
    write_whole(prefix, value.tobytes(), value.shape, dtype=dtype)
    np.testing.assert_array_equal(Bundle(prefix).read("t"), value, strict=True)


def test_an_unsupported_type_is_listed_but_not_read(prefix):
    write_whole(prefix, bytes(4), [2], dtype=14)
    assert Bundle(prefix).variables["t"].dtype == "bfloat16"
    with pytest.raises(ValueError, match=r"variable 't'.*bfloat16"):
        Bundle(prefix).read("t")


def test_sparse_core_layouts_read(prefix):
    layouts = b"\x0a\x08\x0a\x04user\x18\x04"
    length = struct.pack("<I", len(layouts))
    rest = struct.pack("<I", checksum(length)) + layouts
    write_whole(prefix, varint(len(layouts)) + rest, [], dtype=7, summed=length + rest)
    (layout,) = Bundle(prefix).read_message("t", SparseCoreTableLayouts).tables
    assert (layout.table_name, layout.num_sparse_cores) == ("user", 4)


def test_verifying_keeps_only_a_block_or_two(prefix):
    write_whole(prefix, bytes(2**23), [2**15, 64])
    with allocating_at_most(2**19):
        Bundle(prefix).verify("t", block_bytes=2**16)


@pytest.mark.parametrize(
    ("header", "error"), [({"endianness": 1}, "big-endian"), ({"version": {"min_consumer": 2}}, "format 2")]
)
def test_a_format_that_would_be_misread_is_refused(header, error, prefix):
    write_whole(prefix, bytes(4), [1], header=header)
    with pytest.raises(ValueError, match=error):
        Bundle(prefix)


def test_a_wrong_prefix_is_answered_with_the_right_one(sharded):
    for wrong in [sharded.parent, sharded.with_name(DATA)]:
        with pytest.raises(FileNotFoundError) as caught:
            Bundle(wrong)
        assert str(caught.value).endswith(f"such as {sharded}")


def test_a_missing_variable_or_data_file_is_named(sharded):
    with pytest.raises(ValueError, match="no variable 'genre'"):
        Bundle(sharded).verify("genre")
    sharded.with_name(DATA).unlink()
    with pytest.raises(ValueError, match=f"{DATA} is missing"):
        Bundle(sharded)


@pytest.mark.parametrize("name", ["ckpt.index", DATA])
def test_a_truncated_file_is_refused_on_opening(name, sharded):
    path = sharded.with_name(name)
    clean = path.read_bytes()
    for length in [*range(0, len(clean), 23), len(clean) - 1]:
        path.write_bytes(clean[:length])
        with pytest.raises(ValueError, match="cut short"):
            Bundle(sharded)


@pytest.mark.parametrize("name", ["ckpt.index", DATA])
def test_a_flipped_bit_is_never_misread(name, sharded):
    path, generator = sharded.with_name(name), random.Random(0)
    clean, want = path.read_bytes(), read_everything(sharded)
    for position in generator.sample(range(len(clean)), 150):
        damaged = bytearray(clean)
        damaged[position] ^= 1 << generator.randrange(8)
        path.write_bytes(damaged)
        try:
            got = read_everything(sharded)
        except ValueError as error:
            assert str(sharded) in str(error)
        else:
            assert name != DATA  # Only the index has bytes that mean nothing.
            assert got == want


def lie_in_an_entry(prefix, records, generator):
    key = generator.choice(sorted(records)[1:])
    record = BundleEntry.FromString(records[key])
    fields = [(record, name) for name in ["dtype", "shard_id", "offset", "size"]]
    fields += [(dim, "size") for dim in record.shape.dim]
    for part in record.slices:
        fields += [(extent, name) for extent in part.extent for name in ["start", "length"]]
    for message, name in generator.sample(fields, generator.randint(1, 2)):
        large = [] if name in ["dtype", "shard_id"] else [2**40, 2**63 - 1, -(2**63)]
        setattr(message, name, generator.choice([-1, 0, 1, 7, 2**28, 2**31 - 1, *large]))
    write_index(prefix, {**records, key: record.SerializeToString()})


def lie_in_a_block(prefix, records, generator):
    def damage(content):
        if generator.random() < 0.8:
            return content
        start = generator.randrange(len(content))
        lie = generator.choice([varint(2**28), varint(2**62), b"\xff" * 12, b"../", generator.randbytes(1)])
        return content[:start] + lie + content[start + generator.choice([1, len(lie)]) :]

    write_index(prefix, records, damage)


@pytest.mark.parametrize("lie", [lie_in_an_entry, lie_in_a_block])
def test_an_index_that_lies_costs_little_and_opens_nothing_else(lie, sharded, monkeypatch):
    with sharded.with_name("ckpt.index").open("rb") as file:
        records = read_table(file)
    read_everything(sharded)  # Lazy imports would count as allocation.
    opened, real_open, refusals = set(), Path.open, 0

    def recording_open(path, *arguments, **options):
        opened.add(path)
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", recording_open)
    for seed in range(200):
        lie(sharded, records, random.Random(seed))
        with allocating_at_most(2**20):
            try:
                read_everything(sharded)
            except ValueError as error:
                assert str(sharded) in str(error), seed
                refusals += 1
    assert refusals > 100
    assert opened == {sharded.with_name("ckpt.index"), sharded.with_name(DATA)}


def test_a_huge_shape_with_few_bytes_allocates_nothing(prefix):
    write_whole(prefix, bytes(16), [2**20, 2**20])
    with allocating_at_most(2**20), pytest.raises(ValueError, match="16 bytes cannot hold"):
        Bundle(prefix).read("t")
