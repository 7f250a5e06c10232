"""What each row and column of a model's dense weights stands for, and so its place in a changed model."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtpuemb.jobs.job import inheriting, spec
from torchtpuemb.proto.job_pb2 import Job

Units = Sequence[Hashable]  # a name for each input or output of a layer


class _Wired(NamedTuple):
    """A dense weight or bias."""

    parameter: Tensor
    outputs: Units
    inputs: Units  # a bias has one


class Move(NamedTuple):
    """Where the values of an earlier model's parameter belong in one of the new model's."""

    source: Tensor
    target: Tensor
    rows: tuple[Tensor, Tensor]  # in the source, and in the target
    columns: tuple[Tensor, Tensor]

    def apply(self, old: Tensor, new: Tensor) -> Tensor:
        """`new` with the values of `old`, on the host. Earlier outputs get nothing from new inputs."""
        old, result = (
            old.detach().cpu().reshape(len(old), -1),
            new.detach().cpu().reshape(len(new), -1).clone(),
        )
        result[self.rows[1]] = 0
        result[self.rows[1][:, None], self.columns[1]] = old[self.rows[0][:, None], self.columns[0]]
        return result.view(new.shape)


def moves(earlier: Job, old: nn.Module, job: Job, new: nn.Module) -> list[Move]:
    """How to make the dense layers of the job's model compute what those of the earlier one did."""
    features = {name: then.name for name, then in inheriting.earlier_features(job, earlier).items()}
    numbers = inheriting.earlier_numbers(job, earlier)
    sources = _weights(
        earlier, old, {name: name for name in features.values()}, {n: n for n in numbers.values()}
    )
    return [
        Move(
            then.parameter,
            now.parameter,
            _shared(then.outputs, now.outputs),
            _shared(then.inputs, now.inputs),
        )
        for role, now in _weights(job, new, features, numbers).items()
        if (then := sources.get(role))
    ]


def added_crosses(earlier: Job, job: Job, new: Any) -> Iterator[nn.Parameter]:
    """What must be zero for the cross layers that the model has gained to pass their input on as it is."""
    if job.HasField("dcn_v2"):
        for cross in new.crosses[spec.cross_layers(earlier) if earlier.HasField("dcn_v2") else 0 :]:
            yield from _linear_layers(cross)[-1].parameters()


def _shared(then: Units, now: Units) -> tuple[Tensor, Tensor]:
    """The positions in each of the units that both have."""
    positions = {unit: position for position, unit in enumerate(then)}
    pairs = [(positions[unit], position) for position, unit in enumerate(now) if unit in positions]
    sources, targets = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T
    return sources, targets


def _weights(
    job: Job, model: Any, features: Mapping[str, str], numbers: Mapping[int, int]
) -> dict[Hashable, _Wired]:
    """The model's dense parameters by their role.

    Args:
        features, numbers: What the inputs that both models have are called in the earlier one.
    """
    numeric = [
        (numbers.get(position, object()), place)
        for position, (_, block) in enumerate(spec.numbers(job))
        for place in range(block.width or 1)
    ]
    dims = {features.get(f.name, object()): f.table_block.dim for f in spec.features(job) if not f.block.wide}
    inputs = [*numeric, *((name, place) for name, dim in dims.items() for place in range(dim))]
    match job.WhichOneof("model"):
        case "matrix_factorization":
            return {"mean": _Wired(model.mean, range(1), range(1))}
        case "dlrm":
            vectors = [*[None] * bool(numeric), *dims]
            pairs = list(map(frozenset, itertools.combinations(vectors, 2)))
            bottom = _chain("bottom", model.bottom, numeric) if numeric else {}
            return bottom | _chain("top", model.top, [*range(model.dim * bool(numeric)), *pairs])
    found = _chain("mlp", model.mlp, inputs)
    for number, cross in enumerate(getattr(model, "crosses", ())):
        found |= _chain(f"cross {number}", cross, inputs, inputs)
    return found


def _chain(role: str, module: nn.Module, inputs: Units, outputs: Units = ()) -> dict[Hashable, _Wired]:
    """The parameters of layers that feed each other. Units that have no name keep their position."""
    found: dict[Hashable, _Wired] = {}
    for number, layer in enumerate(layers := _linear_layers(module)):
        own = outputs if outputs and layer is layers[-1] else range(layer.out_features)
        found[role, number, "weight"] = _Wired(layer.weight, own, inputs)
        if layer.bias is not None:
            found[role, number, "bias"] = _Wired(layer.bias, own, range(1))
        inputs = own
    return found


def _linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
