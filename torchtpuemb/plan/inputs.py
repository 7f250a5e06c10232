"""Reading a feature's ids, however they are given."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtpuemb.bags import Bags, tensor_of_ids
from torchtpuemb.config import Feature

MAX_IDS = 2**31 - 2  # devices count them in 32 bits
_HOST = torch.device("cpu")

Fetch = Callable[[Tensor], Tensor]


class Input(NamedTuple):
    """One feature's ids in a call, whichever way they were given."""

    values: Tensor  # int64, contiguous, on the host
    offsets: Tensor | None  # the same; None if all bags have `bag_size` ids
    weights: Tensor | None  # as they were given
    shape: tuple[int, ...]  # of the bags
    bag_size: int


def by_feature(batch: Any) -> Any:
    """A mapping from features to ids, also for TorchRec's `KeyedJaggedTensor`."""
    return batch.to_dict() if hasattr(batch, "offset_per_key") else batch


def as_bags(given: Any) -> Bags:
    if isinstance(given, Bags):
        return given
    if hasattr(given, "weights_or_none"):  # TorchRec's JaggedTensor
        return Bags(given.values(), given.offsets(), given.weights_or_none())
    if isinstance(given, Tensor) and given.is_nested:
        if given.layout is not torch.jagged:
            raise TypeError("a nested tensor of ids must be made with layout=torch.jagged")
        given = given.contiguous()
        return Bags(given.values(), given.offsets())
    return Bags(given)


def given_once(role: str, in_bags: Any, as_argument: Any) -> Any:
    """A lone table's offsets or weights, which come with the ids or as an argument of `forward`."""
    if in_bags is not None and as_argument is not None:
        raise ValueError(f"feature 'input': {role} were given twice, in the bags and as an argument")
    return in_bags if as_argument is None else as_argument


def read(feature: Feature, given: Any, fetch: Fetch = Tensor.cpu) -> Input:
    """A feature's input, with its ids on the host. `fetch` brings a tensor there."""
    bags = as_bags(given)
    values = _integers(feature, "ids", bags.values, fetch)
    offsets = None if bags.offsets is None else _integers(feature, "offsets", bags.offsets, fetch)
    weights = None if bags.weights is None else _weights(feature, bags.weights, values, fetch)
    if offsets is not None:
        _check_ragged(feature, values, offsets)
        return Input(values, offsets, weights, _folded(feature, (offsets.numel() - 1,)), 0)
    if feature.combine and not values.dim():
        raise ValueError(
            f"feature {feature.name!r}: the ids have no batch axis; one example is [{values.item()}]"
        )
    return Input(values, None, weights, *bags_in(feature, values.shape))


def bags_in(feature: Feature, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """The shape of the bags in a tensor of ids, and their size."""
    if len(shape) == 1 or not feature.combine:
        return _folded(feature, shape), 1
    return _folded(feature, shape[:-1]), shape[-1]


def is_ready(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a kernel can read a plain, contiguous tensor of ids as it is."""
    return bool(shape) and dtype is torch.int64 and device == _HOST


def _integers(feature: Feature, role: str, given: Any, fetch: Fetch) -> Tensor:
    if type(given) is not Tensor:
        given = _as_tensor(feature, role, given)
    if given.numel() > MAX_IDS:
        raise ValueError(
            f"feature {feature.name!r}: {given.numel():,} {role} in one call; the limit is {MAX_IDS:,}"
        )
    if given.device != _HOST:
        if given.is_meta:
            raise ValueError(
                f"feature {feature.name!r}: the {role} are on the meta device, but the table is not"
            )
        given = fetch(given)
    if type(given) is Tensor and given.dtype is torch.int64:
        return given.contiguous()
    if given.numel() and (given.is_floating_point() or given.is_complex() or given.dtype is torch.bool):
        first = given.flatten()[0].item()
        raise TypeError(
            f"feature {feature.name!r}: {role} must be integers, not {given.dtype} such as {first}"
        )
    return _plain_copy(given)


def _plain_copy(given: Tensor) -> Tensor:
    """A copy for kernels, which read by address. A subclass, such as a collective's result, may have none."""
    return torch.empty(given.shape, dtype=torch.int64, device="cpu").copy_(given.detach().cpu())


def _as_tensor(feature: Feature, role: str, given: Any) -> Tensor:
    if isinstance(given, Tensor):
        return given
    try:
        if role == "ids" and isinstance(given, list | tuple):
            return tensor_of_ids(given)
        # torch takes neither negative strides nor, without a warning, read-only arrays.
        return torch.as_tensor(given.copy() if hasattr(given, "strides") else given, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"feature {feature.name!r}: cannot read {role} from {given!r:.60} ({error}); "
            "use te.Bags.from_lists for lists of different lengths, and te.hash_ids for strings"
        ) from None


def _weights(feature: Feature, given: Any, values: Tensor, fetch: Fetch) -> Tensor:
    if not feature.is_combined:
        raise ValueError(f"feature {feature.name!r} is not combined, so it takes no weights")
    weights = _as_tensor(feature, "weights", given)
    if weights.shape != values.shape:
        raise ValueError(
            f"feature {feature.name!r}: weights of shape {list(weights.shape)} "
            f"for ids of shape {list(values.shape)}"
        )
    return weights if weights.requires_grad else fetch(weights)


def _check_ragged(feature: Feature, values: Tensor, offsets: Tensor) -> None:
    if not feature.combine:
        raise ValueError(
            f"feature {feature.name!r} has combine=False, so it takes a tensor; "
            "bags need a max_sequence_length"
        )
    if values.dim() != 1 or offsets.dim() != 1 or not offsets.numel():
        raise ValueError(
            f"feature {feature.name!r}: bags need ids of shape [N] and offsets of shape [B + 1], "
            f"not {list(values.shape)} and {list(offsets.shape)}"
        )


def _folded(feature: Feature, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not feature.bags_per_example:
        return shape
    examples, left_over = divmod(math.prod(shape), math.prod(feature.bags_per_example))
    if left_over:
        raise ValueError(
            f"feature {feature.name!r}: {math.prod(shape)} bags do not fold "
            f"into examples of {feature.bags_per_example}"
        )
    return (examples, *feature.bags_per_example)
