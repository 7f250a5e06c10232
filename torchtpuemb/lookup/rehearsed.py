"""The arguments of a `forward`, with plans for the lookups that it made in a rehearsal.

The real call runs `forward` again. A lookup takes a plan only if it is given the very ids that were planned,
so the result is right whatever `forward` does.
"""

import functools
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.backends import HOST
from torchtpuemb.lookup.preparing import Prepared
from torchtpuemb.plan import inputs


class Rehearsed(Prepared):
    """What a module's `forward` takes in place of the arguments that were rehearsed."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], lookups: Sequence[Prepared]) -> None:
        batch: Any = args[0] if len(args) == 1 and not kwargs else Arguments(args, kwargs)
        super().__init__(batch, [], description="")
        self.lookups = lookups


class Arguments(NamedTuple):
    """Those of a `forward` that takes more than a batch."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Call(threading.local):
    lookups: Sequence[Prepared] = ()  # planned for the `forward` that is running in this thread


_call = _Call()


def takes_rehearsed[Forward: Callable[..., Any]](forward: Forward) -> Forward:
    """Let a `forward` be given a `Rehearsed`, and see the arguments that it stands for."""
    is_ours = forward.__module__.startswith("torchtpuemb.")

    @functools.wraps(forward)
    def unpacking(module: Any, *args: Any, **kwargs: Any) -> Any:
        run = None
        for given in (*args, *kwargs.values()):
            if type(given) is Rehearsed or type(given) is Arguments:  # a finished rank's batch is the latter
                return _replay(forward, module, args, kwargs)
            if type(given) is Prepared and not is_ours:
                run = _pass_on
        return run(forward, module, args, kwargs) if run else forward(module, *args, **kwargs)

    return unpacking  # type: ignore[return-value]


def _pass_on(forward: Callable[..., Any], module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a subclass's `forward` on a `Prepared`, and say what to do if it takes that for ids."""
    try:
        return forward(module, *args, **kwargs)
    except (TypeError, AttributeError) as error:
        if not re.search(r"\bPrepared\b", str(error)) or "rehearse=" in str(error):
            raise
        raise (AttributeError if isinstance(error, AttributeError) else TypeError)(
            f"{type(module).__name__}.forward computes on a prepared batch, which it can only pass on "
            f"({error}); plan it with preparer(rehearse=True)"
        ) from error


def _replay(forward: Callable[..., Any], module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    earlier = _call.lookups
    lookups = list(earlier)

    def unpacked(given: Any) -> Any:
        if type(given) is not Rehearsed:
            return given
        lookups.extend(given.lookups)
        return given.batch

    positional: list[Any] = []
    named = {name: unpacked(given) for name, given in kwargs.items()}
    for given in map(unpacked, args):
        positional += given.args if type(given) is Arguments else [given]
        named |= given.kwargs if type(given) is Arguments else {}
    _call.lookups = lookups
    try:
        return forward(module, *positional, **named)
    finally:
        _call.lookups = earlier


def as_planned(read_batch: Callable[[], Any], description: str) -> Callable[[], Any]:
    """`read_batch`, but it gives the plans that a rehearsal has made for the same ids, if there are any."""
    if not (lookups := _call.lookups):
        return read_batch

    def read() -> Any:
        batch = read_batch()
        same = (one for one in lookups if one.description == description and _is_same(one.batch, batch))
        return next(same, batch)

    return read


def _is_same(planned: Mapping[str, Any], batch: Any) -> bool:
    if not isinstance(batch, Mapping) or planned.keys() != batch.keys():
        return False
    return all(
        _is_equal(getattr(ours, part), getattr(theirs, part))
        for name, ours in planned.items()
        for theirs in [inputs.as_bags(batch[name])]
        for part in ("values", "offsets", "weights")
    )


def _is_equal(planned: Any, given: Any) -> bool:
    if type(given) is Tensor:
        if given.requires_grad or given.device != HOST.device or given.dtype is torch.bfloat16:
            return False
        given = given.numpy()
    if isinstance(planned, np.ndarray) and isinstance(given, np.ndarray):
        return np.array_equal(planned, given)
    return type(planned) is type(given) and isinstance(given, list | tuple | None) and planned == given
