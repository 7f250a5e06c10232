"""Turning a whole module that commit ca46169 pickled into a checkpoint of format 1.

The names of classes and attributes here are those of that commit, whatever they are today.
"""

import pickle
import zipfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchtpuemb._paths import PathOrUrl, as_path
from torchtpuemb.checkpoint import directory as files
from torchtpuemb.checkpoint import pickles, saving
from torchtpuemb.checkpoint.pickles import Pickled, entries, plain
from torchtpuemb.checkpoint.tree import Encoder
from torchtpuemb.distributed.team import Team
from torchtpuemb.nn.holder import QUANTIZATION
from torchtpuemb.transfer.catalog import WEIGHTS

# What a pickle that is damaged, or holds something else, leads to.
_UNREADABLE = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, EOFError, LookupError, AttributeError, TypeError),
    *(ValueError, RuntimeError, OverflowError),
)


def convert_pickle(
    file: PathOrUrl, directory: PathOrUrl, *, weights_only: bool = False
) -> tuple[list[str], list[str]]:
    """Write the module in `file` as a checkpoint. None of the file's code runs, and nothing is imported.

    The file may also hold a dict, list or tuple. Its first module with tables is then the model, and the
    first optimizer of those tables is the optimizer. Other modules and optimizers become extras.

    Returns:
        What was written, and the names of what else the file holds.
    """
    file, directory, encoder, team = as_path(file), as_path(directory), Encoder(), Team()
    try:
        manifest, unused = _describe(encoder, _parts(pickles.read(file)), weights_only)
    except _UNREADABLE as error:
        reason = error if type(error) is ValueError else f"it is damaged or of another kind ({error!r})"
        raise ValueError(f"cannot convert {file} as a pickled module: {reason}") from error
    manifest["tensors"], streams = saving.streams_of(encoder.tensors, team)
    saving.write(directory, manifest, streams, team)
    written = [table["name"] or "the table" for table in manifest["tables"]]
    written += ["the optimizer"] * bool(manifest["optimizer"]) + [f"extra {n!r}" for n in manifest["extra"]]
    return written, unused


def _parts(content: Any) -> dict[str, Any]:
    """The things in the file, by name."""
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, dict | Pickled) or _has(_unwrapped(content), "_modules"):
        content = {"model": content}
    return {str(name): _unwrapped(part) for name, part in entries(content).items()}


def _unwrapped(part: Any) -> Any:
    """The user's module, if `part` is what `torch.compile` or DDP made of it."""
    match part:
        case Pickled(name="OptimizedModule"):
            return _unwrapped(part.arguments[0])
        case Pickled(name="DistributedDataParallel"):
            return _unwrapped(entries(part.state["_modules"])["module"])
    return part


def _has(part: Any, attribute: str) -> bool:
    return isinstance(part, Pickled) and isinstance(part.state, dict) and attribute in part.state


def _describe(
    encoder: Encoder, parts: dict[str, Any], weights_only: bool
) -> tuple[files.Manifest, list[str]]:
    """The manifest, and the names of the parts that it leaves out."""
    modules = {name: part for name, part in parts.items() if _has(part, "_modules")}
    optimizers = {
        name: part for name, part in parts.items() if _has(part, "param_groups") and not weights_only
    }
    unused = [name for name in parts if name not in modules | optimizers]
    if (first := next((name for name, module in modules.items() if _tables(module)), None)) is None:
        raise ValueError(
            "it holds no whole module with tables of torchtpuemb; a state_dict needs no converting, and "
            "opens with torch.load"
        )
    model = modules.pop(first)
    tables, optimizer = _tables(model), None
    for name, candidate in optimizers.items():
        if any(
            weight in group["params"] for _, weight in tables for group in candidate.state["param_groups"]
        ):
            optimizer = optimizers.pop(name)
            break

    manifest: files.Manifest = {"model": encoder.encode(_module_state(model), "model"), "optimizer": None}
    if optimizer is not None:
        state = encoder.encode(_optimizer_state(optimizer), "optimizer")
        manifest["optimizer"] = {"parameters": _trained(model, optimizer), "state": state}
    manifest["extra"] = {
        name: {"class": part.name, "state": encoder.encode(state_of(part), f"extra/{name}")}
        for others, state_of in ((modules, _module_state), (optimizers, _optimizer_state))
        for name, part in others.items()
    }
    manifest["tables"] = []
    for name, weight in tables:
        kept = plain(entries(optimizer.state["state"]).get(weight, {})) if optimizer else {}
        slots = {slot: value for slot, value in kept.items() if _is_matrix(value)}
        names = {key: encoder.name(value, key) for key, value in {WEIGHTS: weight.value, **slots}.items()}
        manifest["tables"].append({"name": name, "tensors": names})
    return manifest, unused


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 2 and not value.is_sparse


def _submodules(module: Pickled, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each module's prefix in a `state_dict`, as if nothing wrapped it, and its attributes."""
    yield prefix, module.state
    for name, child in entries(module.state["_modules"]).items():
        if child is not None:
            yield from _submodules(_unwrapped(child), f"{prefix}{name}.")


def _tables(model: Pickled) -> list[tuple[str, Pickled]]:
    """The name and the weight of each table."""
    return [
        (own["config"].state["name"] if "config" in own else prefix[:-1], weight)
        for prefix, own in _submodules(model)
        if "_traits" in own and (weight := entries(own["_parameters"]).get("weight"))
    ]


def _module_state(module: Pickled) -> dict[str, Tensor]:
    """What its `state_dict` would be."""
    state = {}
    for prefix, own in _submodules(module):
        skipped = plain(own["_non_persistent_buffers_set"])
        for name, tensor in (entries(own["_parameters"]) | entries(own["_buffers"])).items():
            if tensor is not None and name not in skipped:
                state[prefix + name] = plain(tensor)
        if "_traits" in own and (levels := own["_traits"].state["lookup_rules"].arguments[0]):
            state[prefix + QUANTIZATION] = torch.tensor(plain(levels), dtype=torch.float64, device="cpu")
        if "_traits" in own and "_keys" in own:
            _, key_map = own["_keys"].state["map"].arguments
            state[f"{prefix}_extra_state"] = torch.from_numpy(plain(key_map))
    return state


def _optimizer_state(optimizer: Pickled) -> dict[str, Any]:
    """What its `state_dict` would be."""
    groups = optimizer.state["param_groups"]
    numbers = {weight: n for n, weight in enumerate(weight for group in groups for weight in group["params"])}
    return {
        "state": {numbers[weight]: plain(own) for weight, own in entries(optimizer.state["state"]).items()},
        "param_groups": [
            plain(group | {"params": [numbers[w] for w in group["params"]]}) for group in groups
        ],
    }


def _algorithms(optimizer: Pickled) -> list[str]:
    """That of each param group."""
    if optimizer.name == "Combined":
        return [name for member in optimizer.state["optimizers"] for name in _algorithms(member)]
    groups = optimizer.state["param_groups"]
    return [group["algorithm"] if "rule" in optimizer.state else optimizer.name for group in groups]


def _trained(model: Pickled, optimizer: Pickled) -> list[dict[str, Any]]:
    """What `contents.trained` would give."""
    names = {
        id(tensor): name for name, tensor in reversed(_module_state(model).items())
    }  # a tie has its first
    algorithms = _algorithms(optimizer)
    return [
        {"name": names.get(id(weight)), "shape": list(weight.shape), "group": n, "algorithm": algorithms[n]}
        for n, group in enumerate(optimizer.state["param_groups"])
        for weight in plain(group["params"])
    ]
