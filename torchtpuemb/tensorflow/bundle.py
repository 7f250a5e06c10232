"""Read the variables of a TensorFlow checkpoint, without TensorFlow.

A checkpoint (a "bundle") is `<prefix>.index` and `<prefix>.data-SSSSS-of-NNNNN`. The index says where in
the data files each variable lies, either whole or as slices that were saved by several hosts. A SavedModel
has one in its folder.
"""

import contextlib
import io
import itertools
import math
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError, Message

from torchtpuemb._paths import AnyPath, PathOrUrl, as_path, reaching
from torchtpuemb.proto.tensorflow_bundle_pb2 import BundleEntry, BundleHeader
from torchtpuemb.tensorflow.leveldb_table import masked, read_table, read_varint

BLOCK_BYTES = 16 * 2**20

_FORMAT_VERSION = 1
_MAX_RANK = 32
_NUMPY_DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    8: "complex64",
    9: "int64",
    10: "bool",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
}
_DTYPES = {**_NUMPY_DTYPES, 7: "string", 14: "bfloat16", 21: "variant"}


@dataclass(frozen=True)
class Variable:
    """What the index says of one variable. `dtype` is a name such as "float32" or "string"."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class _Slice:
    """A box of a variable, with one range for each axis, and the entry that locates its bytes."""

    extents: tuple[range, ...]
    entry: BundleEntry

    @property
    def rows(self) -> range:
        return self.extents[0]


class Bundle:
    """A TensorFlow checkpoint. It holds no open file, so it needs no closing.

    It is opened by its prefix, its index or a SavedModel's folder. That reads the index and checks that the
    data files are present and long enough. Damage, found then or later, raises ValueError.

    Attributes:
        variables: Every variable, by its key.
    """

    def __init__(self, path: PathOrUrl) -> None:
        if (prefix := find_prefix(path := as_path(path))) is None:
            raise FileNotFoundError(f"{path}.index does not exist; {_advice_on_prefix(path)}")
        self.prefix, index = prefix, _with_ending(prefix, ".index")
        with reaching(index):
            content = index.read_bytes()
        with self._reading(index.name):
            records = read_table(io.BytesIO(content))
            self._num_shards = _parse_header(records.pop(b"", None)).num_shards
            self._entries = {key: BundleEntry.FromString(value) for key, value in records.items()}
            # The keys of slices start with a zero byte.
            names = [key.decode() for key in self._entries if not key.startswith(b"\0")]
            self.variables = {name: _describe(name, self._entries[name.encode()]) for name in names}
        with self._reading("the data files"):
            self._check_data_files()

    def blocks(self, name: str, block_bytes: int = BLOCK_BYTES) -> Iterator[tuple[int, np.ndarray]]:
        """Yield `(first row, rows)` in row order, each a new array of at most `block_bytes`, or one row.

        A checksum covers a whole slice, so damage may come to light only after some of the slice's blocks
        were yielded. Call `verify` first if they overwrite something. A scalar counts as one row.
        """
        variable = self._variable(name)
        with self._reading(f"variable {name!r}"):
            if variable.dtype not in _NUMPY_DTYPES.values():
                raise ValueError(f"its type is {variable.dtype}; only NumPy's numeric types are supported")
            dtype = np.dtype(variable.dtype).newbyteorder("<")
            shape = variable.shape or (1,)
            slices = self._slices(variable, dtype.itemsize)
            _check_tiling(slices, shape)
            if not slices:
                return
            rows_per_block = max(1, block_bytes // (math.prod(shape[1:]) * dtype.itemsize))
            checksums = [0] * len(slices)
            for rows, members in _row_blocks(slices, rows_per_block):
                block = np.empty((len(rows), *shape[1:]), dtype)
                for member in members:
                    content, checksums[member] = self._read_rows(slices[member], rows, checksums[member])
                    columns = [slice(extent.start, extent.stop) for extent in slices[member].extents[1:]]
                    target = block[:, *columns]
                    target[...] = np.frombuffer(content, dtype).reshape(target.shape)
                yield rows.start, block

    def verify(self, name: str, block_bytes: int = BLOCK_BYTES) -> None:
        """Raise whatever reading the variable would raise, without keeping its values."""
        if self._variable(name).dtype == "string":
            self.read_string(name)
        else:
            for _ in self.blocks(name, block_bytes):
                pass

    def read(self, name: str) -> np.ndarray:
        """A whole numeric variable. For one as large as a table, prefer `blocks`."""
        variable = self._variable(name)
        blocks = [block for _, block in self.blocks(name)] or [np.empty(0, variable.dtype)]
        with self._reading(f"variable {name!r}"):
            return np.concatenate(blocks).reshape(variable.shape)

    def read_string(self, name: str) -> bytes:
        """The value of a scalar string variable."""
        variable, entry = self._variable(name), self._entries[name.encode()]
        with self._reading(f"variable {name!r}"):
            if variable.dtype != "string" or variable.shape:
                raise ValueError(f"it is {variable.dtype} of shape {variable.shape}, not one string")
            stream = io.BytesIO(self._read_bytes(entry, 0, entry.size))
            length, length_checksum, value = read_varint(stream), stream.read(4), stream.read()
            if length != len(value):
                raise ValueError(f"it claims {length} bytes but has {len(value)}; restore it from a copy")
            # The length is stored as a varint but summed at a fixed width.
            crc = google_crc32c.value(length.to_bytes(4 if length < 2**32 else 8, "little") + length_checksum)
            self._check_crc(entry, google_crc32c.extend(crc, value))
            return value

    def read_message[MessageT: Message](self, name: str, message_type: type[MessageT]) -> MessageT:
        """The proto that is stored in the string variable `name`."""
        content = self.read_string(name)
        with self._reading(f"variable {name!r}"):
            return message_type.FromString(content)

    @contextlib.contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, DecodeError) as error:
            raise ValueError(f"TensorFlow checkpoint {self.prefix}: cannot read {part}: {error}") from None

    def _variable(self, name: str) -> Variable:
        if name not in self.variables:
            raise ValueError(f"TensorFlow checkpoint {self.prefix} has no variable {name!r}")
        return self.variables[name]

    def _data_file(self, shard_id: int) -> AnyPath:
        # Only numbers come from the index, so it cannot name a file outside the checkpoint.
        return _with_ending(self.prefix, f".data-{shard_id:05}-of-{self._num_shards:05}")

    def _check_data_files(self) -> None:
        """Entries lie apart, inside their files. No read can then ask for more than the files hold."""
        spans = sorted(
            (entry.shard_id, entry.offset, entry.size) for entry in self._entries.values() if entry.size
        )
        for shard_id, shard_spans in itertools.groupby(spans, key=lambda span: span[0]):
            if not 0 <= shard_id < self._num_shards:
                raise ValueError(f"the index refers to data file {shard_id} of {self._num_shards}")
            path, end = self._data_file(shard_id), 0
            if (length := _file_size(path)) is None:
                raise ValueError(f"{path.name} is missing; copy every file that starts with the prefix")
            for _, offset, size in shard_spans:
                if offset < end or size < 0:
                    raise ValueError(f"the index misplaces {size} bytes at byte {offset} of {path.name}")
                end = offset + size
            if length < end:
                raise ValueError(f"{path.name} is cut short, at {length} of {end} bytes; copy it again")

    def _slices(self, variable: Variable, itemsize: int) -> list[_Slice]:
        """The slices that hold any values, in order of their first rows."""
        whole = self._entries[variable.name.encode()]
        slices = [self._find_slice(variable, description) for description in whole.slices]
        slices = slices or [_Slice(tuple(map(range, variable.shape or (1,))), whole)]
        for part in slices:
            shape = tuple(map(len, part.extents))
            if part.entry.dtype != whole.dtype or (_shape(part.entry) or (1,)) != shape:
                raise ValueError(f"its slice {_show(part.extents)} is stored with another type or shape")
            if part.entry.size != math.prod(shape) * itemsize:
                raise ValueError(f"{part.entry.size} bytes cannot hold {variable.dtype} of shape {shape}")
        return sorted((part for part in slices if part.entry.size), key=lambda part: part.rows.start)

    def _find_slice(self, variable: Variable, description: BundleEntry.Slice) -> _Slice:
        if len(description.extent) != len(variable.shape):
            raise ValueError(f"a slice has {len(description.extent)} axes, but its shape is {variable.shape}")
        rank = len(variable.shape)
        key = b"\0" + variable.name.encode() + b"\0\1" + (bytes([1, rank]) if rank else b"\0")
        extents = []
        for extent, size in zip(description.extent, variable.shape, strict=True):
            start, bounded = extent.start, extent.HasField("length")
            stop = start + extent.length if bounded else size
            if not 0 <= start <= stop <= size:
                raise ValueError(f"a slice spans {start}:{stop} on an axis of size {size}")
            key += _key_number(start) + (_key_number(extent.length) if bounded else b"\x7f")
            extents.append(range(start, stop))
        if key not in self._entries:
            raise ValueError(f"its slice {_show(tuple(extents))} is missing from the index")
        return _Slice(tuple(extents) or (range(1),), self._entries[key])

    def _read_rows(self, part: _Slice, rows: range, crc: int) -> tuple[bytes, int]:
        """Read a slice's next rows and extend its checksum, which is checked along with its last row."""
        row_bytes = part.entry.size // len(part.rows)
        skipped_rows = rows.start - part.rows.start
        content = self._read_bytes(part.entry, skipped_rows * row_bytes, len(rows) * row_bytes)
        crc = google_crc32c.extend(crc, content)
        if rows.stop == part.rows.stop:
            self._check_crc(part.entry, crc)
        return content, crc

    def _read_bytes(self, entry: BundleEntry, start: int, size: int) -> bytes:
        if size == 0:
            return b""
        path, start = self._data_file(entry.shard_id), entry.offset + start
        if isinstance(path, Path):
            with path.open("rb") as file:
                file.seek(start)
                content = file.read(size)
        else:
            with reaching(path):
                content = path.fs.cat_file(path.path, start=start, end=start + size)
        if len(content) < size:
            raise ValueError(f"{path.name} became shorter while it was being read")
        return content

    def _check_crc(self, entry: BundleEntry, crc: int) -> None:
        if masked(crc) != entry.crc32c:
            name = self._data_file(entry.shard_id).name
            raise ValueError(f"its bytes in {name} fail their checksum; restore that file from a copy")


def find_prefix(path: AnyPath) -> AnyPath | None:
    """The prefix of the checkpoint that `path` stands for, if there is one."""
    prefixes = [
        path,
        path / "variables" / "variables",
        *[path.parent / path.stem] * (path.suffix == ".index"),
    ]
    return next((p for p in prefixes if _file_size(_with_ending(p, ".index")) is not None), None)


def _with_ending(prefix: AnyPath, ending: str) -> AnyPath:
    return prefix.parent / (prefix.name + ending)


def _file_size(path: AnyPath) -> int | None:
    """None if there is no such file. A store's `is_file` would say so of any failure."""
    try:
        with reaching(path):
            status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _advice_on_prefix(path: AnyPath) -> str:
    if path.suffix in (".h5", ".keras"):
        return "Keras's own formats are not read, so load the model and save it with tf.train.Checkpoint"
    with reaching(path):
        directory = path if path.is_dir() else path.parent
        prefixes = sorted(str(index.with_suffix("")) for index in directory.glob("*.index"))
    found = f", such as {', '.join(prefixes[-3:])}" if prefixes else ""
    return f"give a SavedModel's folder, or a TensorFlow checkpoint's .index file without that suffix{found}"


def _parse_header(record: bytes | None) -> BundleHeader:
    if record is None:
        raise ValueError("it has no header")
    header = BundleHeader.FromString(record)
    if header.endianness != 0:
        raise ValueError("it was written on a big-endian machine, which is not supported")
    if header.version.min_consumer > _FORMAT_VERSION:
        raise ValueError(f"it needs a reader of format {header.version.min_consumer}, not {_FORMAT_VERSION}")
    return header


def _shape(entry: BundleEntry) -> tuple[int, ...]:
    return tuple(dim.size for dim in entry.shape.dim)


def _describe(name: str, entry: BundleEntry) -> Variable:
    shape = _shape(entry)
    if len(shape) > _MAX_RANK or any(size < 0 for size in shape):
        raise ValueError(f"variable {name!r} has the impossible shape {shape[:_MAX_RANK]}")
    return Variable(name, _DTYPES.get(entry.dtype, f"TensorFlow type {entry.dtype}"), shape)


def _key_number(value: int) -> bytes:
    """The encoding that sorts as numbers do: n one bits, a zero bit, then the value in 7n - 1 bits."""
    size = value.bit_length() // 7 + 1
    return ((2**size - 1) << 7 * size | value).to_bytes(size, "big")


def _show(extents: tuple[range, ...]) -> str:
    return f"[{', '.join(f'{extent.start}:{extent.stop}' for extent in extents)}]"


def _check_tiling(slices: list[_Slice], shape: tuple[int, ...]) -> None:
    """Boxes inside a variable tile it if none overlap and their volumes add up to its own."""
    starts = np.array([[extent.start for extent in part.extents] for part in slices])
    stops = np.array([[extent.stop for extent in part.extents] for part in slices])
    for position, part in enumerate(slices):
        # Slices are in row order, so only the next few can share rows with this one.
        others = slice(position + 1, np.searchsorted(starts[:, 0], part.rows.stop))
        if ((starts[others] < stops[position]) & (starts[position] < stops[others])).all(axis=1).any():
            raise ValueError(f"its slice {_show(part.extents)} overlaps another")
    covered = sum(math.prod(map(len, part.extents)) for part in slices)
    if covered != math.prod(shape):
        raise ValueError(
            f"its slices hold {covered} of its {math.prod(shape)} values; check that all hosts saved theirs"
        )


def _row_blocks(slices: list[_Slice], rows_per_block: int) -> Iterator[tuple[range, list[int]]]:
    """Runs of rows that cross no slice's edge, each with the positions of the slices that fill it."""
    starts = np.array([part.rows.start for part in slices])
    stops = np.array([part.rows.stop for part in slices])
    for top, bottom in itertools.pairwise(np.union1d(starts, stops).tolist()):
        members = np.flatnonzero((starts <= top) & (top < stops)).tolist()
        for start in range(top, bottom, rows_per_block):
            yield range(start, min(start + rows_per_block, bottom)), members
