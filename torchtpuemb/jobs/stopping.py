"""Ctrl-C and SIGTERM as requests to stop at the next step."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(BaseException):
    """Work ended early because of a signal. Its arguments are that signal's number, and what to do now."""


@contextmanager
def handling_signals(handler: Any, numbers: Sequence[int] = SIGNALS) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def stop_at_once(number: int, _frame: Any) -> NoReturn:
    """A signal handler for work that has nothing to save. Unlike the default one, it lets clean-up run."""
    raise Stopped(number, "the command did not finish")


class StopRequest:
    """A signal handler that only takes note. A second Ctrl-C is for those who will not wait."""

    number = 0
    _interrupted = False

    def __call__(self, number: int, _frame: Any) -> None:
        if number == signal.SIGINT and self._interrupted:
            raise KeyboardInterrupt
        self._interrupted |= number == signal.SIGINT
        self.number = self.number or number
