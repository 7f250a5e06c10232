"""Planning ahead for any `forward`: it is run on a copy of the module that has no rows."""

import contextlib
import copy
import dataclasses
import itertools
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, is_lazy
from torch.overrides import TorchFunctionMode

from torchtpuemb import _torch
from torchtpuemb.bags import Bags
from torchtpuemb.distributed.exchange import UNSHARDED
from torchtpuemb.lookup.cohort import Cohorts
from torchtpuemb.lookup.output import Column, Embeddings
from torchtpuemb.lookup.preparing import Prepared, Preparer
from torchtpuemb.lookup.rehearsed import Rehearsed
from torchtpuemb.nn.copying import stand_ins
from torchtpuemb.nn.holder import Holder
from torchtpuemb.plan import inputs

_RANDOM = re.compile(r"rand|bernoulli|multinomial|normal_?$|uniform|poisson|exponential_|geometric_|dropout")

_planned: ContextVar[list[Prepared]] = ContextVar("planned")  # by the rehearsal that is running


class Rehearsal:
    """A function of a module's arguments that plans the lookups that they lead to. It can be pickled.

    Args:
        cohorts: Those of each of our modules within `module`, itself included.
    """

    def __init__(self, module: nn.Module, cohorts: Mapping[nn.Module, Cohorts]) -> None:
        memo = _without_weights(module)
        memo |= stand_ins(module, memo)
        self._copy, self._own_lookup = copy.deepcopy(module, memo), _PlanOnly(cohorts[module])
        for inner, own in cohorts.items():
            memo[id(inner)]._look_up = _PlanOnly(own)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        for path, module in self._copy.named_modules(prefix=type(self._copy).__name__):
            for name in sorted(vars(module).keys() - {"_modules"}):
                try:
                    pickle.dumps(vars(module)[name])
                except Exception as error:
                    raise pickle.PicklingError(
                        f"this preparer holds a copy of {path}.{name}, which cannot be pickled ({error}); "
                        "use it in a thread or a forked worker, or set that attribute after making it"
                    ) from error
        return vars(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Rehearsed:
        # A loader may fill its buffers again, and `forward` may change its arguments.
        kept, spare = _copied((args, kwargs)), _copied((args, kwargs))
        lookups: list[Prepared] = []
        token = _planned.set(lookups)
        # What goes wrong here is left to the real call. It may only be that the copy has no values.
        with torch.no_grad(), contextlib.suppress(Exception):
            try:
                with _NoRandomNumbers():
                    self._copy.forward(*spare[0], **spare[1])
            except TypeError:
                if not lookups:  # `forward` takes more than the batch, which it may pass on as it is
                    self._own_lookup(lambda: args[0])
        _planned.reset(token)
        return Rehearsed(kept[0], kept[1], lookups)


class _PlanOnly:
    """In place of a module's `_look_up`: it plans, and gives vectors on the meta device."""

    def __init__(self, cohorts: Cohorts) -> None:
        self._preparer: Preparer = cohorts.preparer
        self._combined = cohorts.combined_features
        in_order = sorted(
            ((bound, cohort) for cohort in cohorts for bound in cohort.spec.features),
            key=lambda pair: pair[0].order,
        )
        self._outputs = [
            (bound.feature, one.space.dim, one.half or one.space.dtype) for bound, one in in_order
        ]

    def __call__(self, read_batch: Callable[[], Any]) -> Embeddings:
        _planned.get().append(prepared := self._preparer(read_batch()))
        vectors = {}
        for feature, dim, dtype in self._outputs:
            if feature.name in prepared.batch:
                shape = inputs.read(feature, prepared.batch[feature.name]).shape
                shape += (feature.max_sequence_length,) if feature.max_sequence_length else ()
                vectors[feature.name] = torch.empty(*shape, dim, dtype=dtype, device="meta")
        columns = {name: Column(number, 0, 1) for number, name in enumerate(vectors)}
        return Embeddings(
            self._combined, list(vectors.values()), columns, lambda name: vectors[name][..., 0] > 0
        )


class _NoRandomNumbers(TorchFunctionMode):
    """Ends a rehearsal before it draws from the generator of the real calls, which would draw other ids."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if _RANDOM.search(getattr(function, "__name__", "")) and not (
            args and getattr(args[0], "is_meta", False)
        ):
            raise RuntimeError("a rehearsal draws no random numbers")
        return function(*args, **kwargs or {})


def _copied(given: Any) -> Any:
    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Bags):
            return Bags(*map(copied, (leaf.values, leaf.offsets, leaf.weights)))
        if isinstance(leaf, Tensor):
            return leaf.clone()
        return leaf if isinstance(leaf, Prepared) else copy.deepcopy(leaf)

    return _torch.tree_map_only(object, copied, given)


def _without_weights(module: nn.Module) -> dict[int, Any]:
    """A memo by which `deepcopy` leaves out what is trained, the hooks, and all that is tied to a device."""
    memo: dict[int, Any] = {}
    for tensor in module.buffers():
        memo[id(tensor)] = UninitializedBuffer() if is_lazy(tensor) else tensor.detach().to("cpu", copy=True)
    for tensor in itertools.filterfalse(is_lazy, module.parameters()):
        if tensor.is_floating_point():
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        else:
            values = tensor.detach().to("cpu", copy=True)
        memo[id(tensor)] = nn.Parameter(values, requires_grad=False)
    for inner in module.modules():
        own = vars(inner)
        memo |= {id(own[name]): OrderedDict() for name in vars(nn.Module()) if name.endswith("hooks")}
        if "_exchange" in own:
            memo[id(own["_exchange"])] = UNSHARDED
        if isinstance(inner, Holder):
            memo |= {id(own[name]): None for name in ("_table", "_outputs", "_awaited") if own.get(name)}
            if config := own.get("config"):
                memo[id(config)] = dataclasses.replace(config, initializer=None)
    return memo
