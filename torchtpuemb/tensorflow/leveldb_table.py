"""Read an uncompressed LevelDB table, the format of a TensorFlow checkpoint's index.

Every length comes from the file, so each is compared with the bytes that are really there before use.
"""

import io
from collections.abc import Iterator
from typing import BinaryIO

import google_crc32c

_FOOTER_BYTES = 48
_MAGIC = bytes.fromhex("57fb808b247547db")
_TRAILER_BYTES = 5  # A compression byte and a checksum follow each block.
# Keys share prefixes, but writers store a whole key every 16 entries, which bounds their expansion.
_MAX_KEY_EXPANSION = 64


def read_table(file: BinaryIO) -> dict[bytes, bytes]:
    """All keys and values, in key order. Raises ValueError if the table is damaged."""
    footer_offset = file.seek(0, io.SEEK_END) - _FOOTER_BYTES
    file.seek(max(footer_offset, 0))
    footer = file.read(_FOOTER_BYTES)
    if footer_offset < 0 or not footer.endswith(_MAGIC):
        raise ValueError("it does not end as an index does, so it is cut short or another kind of file")
    handles = io.BytesIO(footer)
    _read_handle(handles)  # The metadata block, which checkpoints leave empty.
    index_offset, index_size = _read_handle(handles)

    table: dict[bytes, bytes] = {}
    previous_key, previous_end = None, 0
    for _, handle in _entries(_read_block(file, index_offset, index_size, limit=footer_offset)):
        offset, size = _read_handle(io.BytesIO(handle))
        if offset < previous_end:
            raise ValueError(f"the block at byte {offset} overlaps the one before it")
        previous_end = offset + size + _TRAILER_BYTES
        for key, value in _entries(_read_block(file, offset, size, limit=index_offset)):
            if previous_key is not None and key <= previous_key:
                raise ValueError(f"the keys of the block at byte {offset} are out of order")
            table[key], previous_key = value, key
    return table


def masked(crc: int) -> int:
    """A CRC-32C in the form in which it is stored."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("a stored length has no end")


def _read_handle(stream: BinaryIO) -> tuple[int, int]:
    """A block's offset and size."""
    return read_varint(stream), read_varint(stream)


def _read_block(file: BinaryIO, offset: int, size: int, *, limit: int) -> bytes:
    if offset + size + _TRAILER_BYTES > limit:
        raise ValueError(f"a block of {size} bytes at byte {offset} does not fit in the file")
    file.seek(offset)
    block, compression, checksum = file.read(size), file.read(1), file.read(4)
    if masked(google_crc32c.value(block + compression)) != int.from_bytes(checksum, "little"):
        raise ValueError(f"the block at byte {offset} fails its checksum")
    if compression != b"\0":
        raise ValueError(f"the block at byte {offset} is compressed, which is not supported")
    return block


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    restart_count = int.from_bytes(block[-4:], "little")
    end = len(block) - 4 * (restart_count + 1)
    if end < 0:
        raise ValueError(f"a block of {len(block)} bytes claims {restart_count} restart points")
    stream = io.BytesIO(block[:end])
    key, key_budget = b"", _MAX_KEY_EXPANSION * len(block)
    while stream.tell() < end:
        shared, unshared, value_size = (read_varint(stream) for _ in range(3))
        key_budget -= shared + unshared
        if shared > len(key) or unshared + value_size > end - stream.tell() or key_budget < 0:
            raise ValueError("an entry does not fit in its block")
        key = key[:shared] + stream.read(unshared)
        yield key, stream.read(value_size)
