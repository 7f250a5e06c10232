"""Keeping a change whole when there are other threads, or Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import torch

_SIGNALS = [number for number in map(int, signal.valid_signals()) if number < 32]  # not the real-time ones


class Lock(type(threading.RLock())):  # type: ignore[misc]
    """A reentrant lock whose owner can be copied and pickled. The copy has a new one."""

    def __reduce__(self) -> Any:
        return Lock, ()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Inside, signals wait: a handler that raises, as that of Ctrl-C does, runs only after the block."""
    if threading.current_thread() is not threading.main_thread():  # which alone runs handlers
        yield
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    arrived: list[tuple[int, Any]] = []
    is_inside = True

    def defer(number: int, frame: Any) -> None:
        # One that comes while the handlers are being swapped may leave this one in place.
        arrived.append((number, frame)) if is_inside else handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        try:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        finally:
            is_inside = False
        for number, frame in arrived:
            handlers[number](number, frame)


torch.serialization.add_safe_globals([Lock])
