"""Nested state as JSON and named tensors, so that reading it needs no pickle.

None, booleans, numbers, strings and lists stand for themselves. Anything else is `{kind: content}`.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch

_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered_dict": OrderedDict, "dict": Mapping}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set}


class Encoder:
    """Turns nested state into JSON, and collects the tensors in it by name."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}

    def name(self, tensor: Tensor, path: str) -> str:
        """The name that `tensor` is stored under. One that appears twice, like a tied weight, has one."""
        if id(tensor) not in self._names:
            while path in self.tensors:
                path += "'"
            self._names[id(tensor)], self.tensors[path] = path, tensor
        return self._names[id(tensor)]

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            if not value.is_sparse:
                return {"tensor": self.name(value, path)}
            return {"sparse": self.encode([*_torch.indices_and_values(value), list(value.shape)], path)}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: self.encode(torch.from_numpy(np.array(value)), path)}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, list):
            return [self.encode(item, f"{path}/{number}") for number, item in enumerate(value)]
        for kind, container in _COLLECTIONS.items():
            if isinstance(value, container):
                # Equal sets must be stored alike in every process.
                return {kind: self.encode(sorted(value, key=repr) if kind == "set" else list(value), path)}
        for kind, container in _MAPPINGS.items():
            if isinstance(value, container):
                return {
                    kind: [[self.encode(k, path), self.encode(v, f"{path}/{k}")] for k, v in value.items()]
                }
        raise TypeError(
            f"cannot save {path}, a {type(value).__name__}, without pickle; keep state in tensors, arrays, "
            "numbers, strings, bytes, and lists, tuples, sets or dicts of them"
        )


def decode(encoded: Any, read: Callable[[str], Any]) -> Any:
    """The inverse of `Encoder.encode`. `read` gives the tensor of a name."""
    if isinstance(encoded, list):
        return [decode(item, read) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    builders: dict[str, Callable[[Any], Any]] = {
        "tensor": read,
        "sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
        "array": Tensor.numpy,
        "scalar": lambda tensor: tensor.numpy()[()],
        "float": float,
        "bytes": bytes.fromhex,
        "counter": lambda items: Counter(dict(items)),
        "ordered_dict": OrderedDict,
        "dict": dict,
        **_COLLECTIONS,
    }
    return builders[kind](decode(content, read))


def entries(encoded: Any) -> dict[Any, Any]:
    """An encoded mapping with its keys decoded, and its values left as they are."""
    (items,) = encoded.values()
    return {decode(key, str): value for key, value in items}


def tensor_name(encoded: Any) -> str | None:
    return encoded.get("tensor") if isinstance(encoded, dict) else None


def tensor_names(encoded: Any) -> list[str]:
    """The names of all tensors in an encoded value."""
    if name := tensor_name(encoded):
        return [name]
    parts = encoded.values() if isinstance(encoded, dict) else encoded if isinstance(encoded, list) else ()
    return [name for part in parts for name in tensor_names(part)]
