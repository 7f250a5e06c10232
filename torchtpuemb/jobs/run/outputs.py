"""From a model's outputs to the columns that `predict` writes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.jobs.errors import DataError
from torchtpuemb.jobs.job import spec
from torchtpuemb.proto.job_pb2 import Job


def column_names(label: Job.Label) -> list[str]:
    if len(label.classes) > 2:
        return [f"probability_{name}" for name in label.classes]
    return ["prediction" if label.regression else "probability"]


def predictions(label: Job.Label, outputs: Tensor) -> Tensor:
    """The `[B, columns]` that `predict` writes, from the model's outputs."""
    if label.regression:
        center, scale = spec.label_scale(label)
        return center + scale * outputs.double() if spec.has_label_scale(label) else outputs
    outputs = outputs.nan_to_num(np.nan, np.nan, np.nan)  # or an infinity would pass for 0 or 1
    return torch.sigmoid(outputs) if outputs.shape[1] == 1 else torch.softmax(outputs, 1)


def require_finite(outputs: np.ndarray, describe_row: Callable[[int], str], first_row: int = 0) -> None:
    if not (is_finite := np.isfinite(outputs).all(1)).all():
        raise DataError(
            f"the model's output for {describe_row(first_row + int(is_finite.argmin()))} is not finite; "
            "either that row has a wild number, or training diverged and needs lower rates"
        )
