"""What the Numba kernels share: how they are compiled, and access to memory by address."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, and keep the result on disk if any cache folder can be written."""
    compiled = numba.njit(function, **_OPTIONS, nogil=True, **options)
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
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
def scramble(value: Any) -> Any:
    """SplitMix64's finalizer: each bit of the result depends on every bit of `value`."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
