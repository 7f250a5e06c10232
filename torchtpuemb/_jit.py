"""What the Numba kernels share: how they are compiled and cached, and access to memory by address."""

import contextlib
import functools
import hashlib
import inspect
import pickle
import secrets
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, serialize
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


class _CacheFiles:
    """A function's machine code on disk, in one checksummed file for each signature.

    Numba's own files are numbered by an index. Processes that compile at once can take the same number, and
    then run each other's code.
    """

    def __init__(self, stem: Path, source_stamp: Any) -> None:
        self._stem, self._source_stamp = stem, source_stamp

    def _path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr((numba.__version__, key)).encode()).hexdigest()
        return Path(f"{self._stem}.{digest[:24]}.nbc")

    def _checksum(self, key: Any, content: bytes) -> bytes:
        """It also fails for code that was compiled from another source or for another signature."""
        return hashlib.sha256(repr((self._source_stamp, key)).encode() + content).digest()

    def load(self, key: Any) -> Any:
        with contextlib.suppress(OSError), self._path(key).open("rb") as file:
            checksum, content = file.read(hashlib.sha256().digest_size), file.read()
            if checksum == self._checksum(key, content):
                return pickle.loads(content)
        return None

    def save(self, key: Any, code: Any) -> None:
        content, partial = serialize.dumps(code), Path(f"{self._stem}.{secrets.token_hex(8)}.partial")
        try:
            partial.write_bytes(self._checksum(key, content) + content)
            partial.replace(self._path(key))
        finally:
            partial.unlink(missing_ok=True)


def _imported_code(namespace: Mapping[str, Any]) -> set[str]:
    """Checksums of the modules whose compiled functions a module can call, which Numba does not watch."""
    compiled = [one for one in namespace.values() if type(one).__module__.startswith("numba.core.")]
    package = namespace["__name__"].partition(".")[0]
    modules = {one.__module__ for one in compiled if one.__module__.startswith(f"{package}.")}
    return set().union(*map(_checksums, modules - {namespace["__name__"]}))


@functools.cache
def _checksums(name: str) -> set[str]:
    module = sys.modules[name]
    return {
        hashlib.sha256(Path(inspect.getfile(module)).read_bytes()).hexdigest(),
        *_imported_code(vars(module)),
    }


class _Cache(FunctionCache):
    """A kernel cache whose failures cost only a compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stem = Path(self.cache_path, self._impl.filename_base)
        stamps = self._impl.locator.get_source_stamp(), sorted(_imported_code(function.__globals__))
        self._cache_file = _CacheFiles(stem, stamps)

    def save_overload(self, signature: Any, code: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, code)


def _cached(compiled: Any, function: Callable[..., Any]) -> Any:
    with contextlib.suppress(RuntimeError):  # no cache folder can be written
        compiled._cache = _Cache(function)
    return compiled


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, and keep the result on disk if that is possible."""
    return _cached(numba.njit(function, **_OPTIONS, nogil=True, **options), function)


def c_function(function: Callable[..., Any], signature: Any) -> Any:
    """Compile now, with a kernel's cache. The result's `address` is good for as long as it lives."""
    compiled = CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    _cached(compiled, function).compile()
    return compiled


def inline(function: Callable[..., Any]) -> Any:
    return numba.njit(function, **_OPTIONS, forceinline=True)


@intrinsic
def pointer(_typing: Any, address: Any) -> Any:
    """The `void *` at an integer address, for `numba.carray`."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())

    return types.voidptr(types.int64), emit


def emit_prefetch(builder: Any, address: Any) -> None:
    """Ask for the cache line at an integer address, which need not be valid."""
    byte_pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, byte_pointer), int32(0), int32(3), int32(1)])


@intrinsic
def prefetch(_typing: Any, address: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, arguments[0])

    return types.void(types.int64), emit


@inline
def last_at_most(ascending: np.ndarray, value: int, low: int, high: int) -> int:
    """The last position from `low` up to `high` whose entry is at most `value`, as that at `low` must be."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if ascending[middle] <= value else (low, middle)
    return low


@inline
def copy_values(source: np.ndarray, target: np.ndarray) -> int:
    """Copy to the start of `target`, and return the count. Numba's assignment of slices is much slower."""
    for k in range(len(source)):
        target[k] = source[k]
    return len(source)


@inline
def scramble(value: Any) -> Any:
    """SplitMix64's finalizer: each bit of the result depends on every bit of `value`."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
