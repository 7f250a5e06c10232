"""What a collection returns."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.config import Feature
from torchtpuemb.engines.exchange import Exchange
from torchtpuemb.nn.requests import Request
from torchtpuemb.plan.plan import BAGS, BLOCK, COLUMN, FIRST_BAG


class _Place(NamedTuple):
    request: int
    segment: int
    block: int
    column: int


class Embeddings(Mapping[str, Tensor]):
    """The vectors of each feature that was given, by name and in declared order."""

    def __init__(
        self,
        features: Mapping[str, Feature],
        exchange: Exchange,
        requests: Sequence[Request],
        blocks: Sequence[Sequence[Tensor]],
    ) -> None:
        self._features, self._exchange, self._requests, self._blocks = features, exchange, requests, blocks
        self._found: dict[str, _Place] | None = None
        self._columns: dict[tuple[int, int], Sequence[Tensor]] = {}

    @property
    def _places(self) -> dict[str, _Place]:
        if self._found is None:
            places = {
                source.feature.name: _Place(number, position, segment[BLOCK], segment[COLUMN])
                for number, request in enumerate(self._requests)
                for position, (source, segment) in enumerate(
                    zip(request.sources, request.plan.segments.tolist(), strict=True)
                )
            }
            self._found = {name: places[name] for name in self._features if name in places}
        return self._found

    def _place(self, name: str) -> _Place:
        if name not in self._places:
            raise KeyError(f"feature {name!r} was not looked up; this call had {list(self._places)}")
        return self._places[name]

    def _width(self, place: _Place) -> int:
        return self._requests[place.request].plan.blocks[place.block].columns

    def __getitem__(self, name: str) -> Tensor:
        place = self._place(name)
        block, key = self._blocks[place.request][place.block], (place.request, place.block)
        if self._width(place) == 1:
            return block
        # Cut all at once: the gradient of each lone slice would be a whole block.
        if key not in self._columns:
            self._columns[key] = block.split(block.shape[1] // self._width(place), dim=1)
        return self._columns[key][place.column]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def concat(self) -> Tensor:
        """`[B, sum of dims]`: the combined features side by side. No copy is made if they have one width."""
        if len(self._requests) == 1 and len(self._blocks[0]) == 1:
            sources, block = self._requests[0].sources, self._blocks[0][0]
            if len(sources) == len(self._features) and sources[0].feature.is_combined and block.dim() == 2:
                return block

        names = [name for name, feature in self._features.items() if feature.is_combined]
        if missing := [name for name in names if name not in self._places]:
            raise KeyError(f"concat() needs every combined feature, but {missing} were not looked up")
        if not names:
            raise ValueError("concat() needs a combined feature, and this collection has none")
        parts = []
        for (request, block_number), run in itertools.groupby(names, lambda name: self._places[name][::2]):
            run_names = list(run)
            if len(run_names) == self._width(self._places[run_names[0]]):
                parts.append(self._blocks[request][block_number].flatten(1))
            else:
                parts += [self[name] for name in run_names]
        if len({len(part) for part in parts}) > 1:
            raise ValueError(
                f"concat() needs one batch size, not { {name: len(self[name]) for name in names} }"
            )
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def mask(self, name: str) -> Tensor:
        """True where a feature's vector comes from at least one id: the real places of a sequence."""
        place = self._place(name)
        plan = self._requests[place.request].plan
        first, count = plan.segments[place.segment, [FIRST_BAG, BAGS]]
        is_real = np.diff(plan.offsets[first : first + count + 1]) > 0
        device = self._blocks[place.request][place.block].device
        return self._exchange.for_outputs(
            torch.from_numpy(is_real.reshape(plan.blocks[place.block].shape))
        ).to(device)

    def __repr__(self) -> str:
        return f"Embeddings({ {name: list(vectors.shape) for name, vectors in self.items()} })"
