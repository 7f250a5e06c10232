"""Featurized columns as the tensors that a model takes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from torchtpuemb.bags import Bags
from torchtpuemb.jobs.job.spec import FeatureSpec


def as_tensor(column: pa.Array | np.ndarray, dtype: type = np.int64) -> Tensor:
    if isinstance(column, np.ndarray) and column.flags.writeable:
        return torch.from_numpy(np.ascontiguousarray(column, dtype))
    return torch.from_numpy(np.array(column, dtype))  # a copy: Arrow's memory is read-only


def as_bags(column: pa.LargeListArray) -> Bags:
    offsets, items = column.offsets.to_numpy(), column.flatten()
    ids, weights = items.flatten() if pa.types.is_struct(items.type) else (items, None)
    starts = torch.from_numpy(offsets - offsets[0])
    return Bags(as_tensor(ids), starts, None if weights is None else as_tensor(weights, np.float32))


def as_ids(features: Sequence[FeatureSpec], columns: Iterable[pa.Array | np.ndarray]) -> dict[str, Any]:
    return {
        feature.name: as_bags(column) if type(column) is pa.LargeListArray else as_tensor(column)
        for feature, column in zip(features, columns, strict=True)
    }
