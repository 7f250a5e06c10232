"""Loaders that give every host of a mesh the same number of batches, however many examples each has."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from torch.utils.data import DistributedSampler

from torchtpuemb.backends.xla.batches import map_leaves
from torchtpuemb.bags import Bags
from torchtpuemb.distributed.team import Team
from torchtpuemb.lookup.preparing import Prepared
from torchtpuemb.plan.inputs import as_bags

_END = object()


class InStep:
    """This host's `batches`, and then empty ones until no host has any left. Every host must make one."""

    def __init__(self, batches: Iterable[Any], team: Team) -> None:
        self.batches, self._team = batches, team
        self._lengths = team.gather(sized_len(batches))
        for name in ("state_dict", "load_state_dict"):  # which Lightning would not find by `__getattr__`
            if hasattr(batches, name):
                setattr(self, name, getattr(batches, name))

    def __len__(self) -> int:
        if None in self._lengths:
            raise TypeError("the number of batches is not known")
        return max(self._lengths)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("batches"), name)  # Lightning looks for its sampler

    @property
    def worker_init_fn(self) -> Any:
        """Lightning sets it to seed the workers."""
        return self.batches.worker_init_fn  # type: ignore[attr-defined]

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:
        self.batches.worker_init_fn = function  # type: ignore[attr-defined]

    def __iter__(self) -> Iterator[Any]:
        return self._padded(iter(self.batches))

    def _padded(self, batches: Iterator[Any]) -> Iterator[Any]:
        latest = _END
        while True:
            batch = next(batches, _END)
            any_has_one, any_had_none = self._team.largest([batch is not _END, batch is latest is _END])
            if not any_has_one:
                return
            if any_had_none:  # it has to be told what a batch is like
                forms = self._team.gather([] if batch is _END else [_emptied(batch)])
                latest = next(form for form in forms if form)[0]
            latest = _emptied(latest) if batch is _END else batch
            yield latest


class _ByContent(type):
    def __instancecheck__(cls, value: Any) -> bool:
        # The default collate makes a tuple of strings for each field, and a list of those fields.
        kinds = (list,) if type(value) is list else ()
        return type(value) in (list, tuple) and all(
            isinstance(item, str | bytes | int | float | None)
            or (isinstance(item, kinds) and isinstance(item, cls))
            for item in value
        )


class _PlainColumn(metaclass=_ByContent):
    """A list or a tuple that has, for each example, a string, a number or a list of those."""


def _emptied(batch: Any) -> Any:
    """A batch of the same structure that has no examples."""
    return map_leaves(batch, (Tensor, np.ndarray, Bags, Prepared, _PlainColumn), _no_examples)


def _no_examples(part: Any) -> Any:
    if isinstance(part, Prepared):
        return _emptied(part.batch)
    if isinstance(part, Bags) or getattr(part, "is_nested", False):
        bags = as_bags(part)
        offsets = None if bags.offsets is None else np.zeros(1, np.int64)
        return Bags(_no_examples(bags.values), offsets, _no_examples(bags.weights))
    if isinstance(part, list | tuple):
        return part[:0]
    if part is None or not np.ndim(part):
        return part
    return part[:0].clone() if isinstance(part, Tensor) else np.asarray(part)[:0]


def stop_repeating(loader: Any) -> None:
    """Keep a loader's `DistributedSampler` from repeating examples to make the hosts' shares equal."""
    for holder in (loader, getattr(loader, "batch_sampler", None)):
        sampler = getattr(holder, "sampler", None)
        if isinstance(sampler, DistributedSampler) and not sampler.drop_last:
            sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
            sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
