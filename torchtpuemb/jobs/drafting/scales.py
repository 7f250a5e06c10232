"""The center and scale that bring numbers near 1, whatever a few wild values are."""

import numpy as np

from torchtpuemb.jobs.data.numbers import signed_log
from torchtpuemb.proto.job_pb2 import Job

_LIMIT = 10  # deviations
_WILD_INPUT, _WILD_LABEL = 30, 1000  # times as far out as most values. A label's long tail must be learnt.


def draft_numeric(column: str, numbers: np.ndarray) -> Job.Numeric:
    """A block that gives the column mean 0 and deviation 1, after a logarithm if it has a long tail."""
    numbers = numbers[~np.isnan(numbers)]
    if not len(numbers):
        return Job.Numeric(columns=[column])
    numbers = numbers[~_is_wild(numbers, _WILD_INPUT)]
    has_tail = bool(np.mean((numbers - numbers.mean()) ** 3) > 2 * numbers.std() ** 3 > 0)
    center, scale = _center_and_scale(signed_log(numbers) if has_tail else numbers)
    return Job.Numeric(columns=[column], log=has_tail, center=center, scale=scale, limit=_LIMIT)


def draft_vector(column: str, vectors: np.ndarray) -> Job.Numeric:
    """A block that gives each position of the `[rows, width]` vectors mean 0 and deviation 1."""
    block = Job.Numeric(columns=[column], width=vectors.shape[1], limit=_LIMIT)
    for numbers in vectors.T:
        numbers = numbers[~np.isnan(numbers)]
        center, scale = (
            _center_and_scale(numbers[~_is_wild(numbers, _WILD_INPUT)]) if len(numbers) else (0, 1)
        )
        block.centers.append(center)
        block.scales.append(scale)
    return block


def draft_trend(column: str, seconds: np.ndarray) -> Job.Numeric:
    """A block for times. Those of the future read as the latest that training saw."""
    block = draft_numeric(column, seconds)
    latest = np.nanmax(seconds)
    reach = ((signed_log(latest) if block.log else latest) - block.center) / block.scale
    block.limit = float(np.clip(round(reach, 2), 1, _LIMIT))
    return block


def scale_label(label: Job.Label, quantities: np.ndarray) -> int | None:
    """Set the label's center and scale. If a value is wild, set a limit too, and return its index."""
    present = np.flatnonzero(~np.isnan(quantities))
    is_wild = _is_wild(quantities[present], _WILD_LABEL)
    tame = quantities[present[~is_wild]]
    label.center, label.scale = _center_and_scale(tame)
    if not is_wild.any():
        return None
    label.limit = float(np.ceil(np.abs(tame - label.center).max() / label.scale))
    return int(present[is_wild.argmax()])


def _is_wild(numbers: np.ndarray, times: float) -> np.ndarray:
    """Each value counts once, so that neither many zeros nor many of 999999999 set the measure."""
    distinct = np.unique(numbers)
    if len(distinct) < 3:
        return np.zeros(len(numbers), bool)
    middle = distinct[(len(distinct) - 1) // 2]
    usual = np.sort(np.abs(distinct - middle))[int(0.9 * (len(distinct) - 1))]
    return np.abs(numbers - middle) > times * usual


def _center_and_scale(numbers: np.ndarray) -> tuple[float, float]:
    """The mean and the deviation, without digits that do not matter."""
    scale = (float(f"{numbers.std():.3g}") if np.ptp(numbers) else 0) or 1
    return round(float(numbers.mean()), 2 - int(np.floor(np.log10(scale)))), scale
