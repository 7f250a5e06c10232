"""Writing a checkpoint."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtpuemb._paths import AnyPath, PathOrUrl, as_path
from torchtpuemb.backends import backend_of
from torchtpuemb.checkpoint import contents, increments, tensor_file
from torchtpuemb.checkpoint import directory as files
from torchtpuemb.checkpoint.committing import PendingSave
from torchtpuemb.checkpoint.contents import Stateful
from torchtpuemb.checkpoint.reader import Reader
from torchtpuemb.checkpoint.tensor_file import Stream
from torchtpuemb.checkpoint.tree import Encoder, tensor_names
from torchtpuemb.distributed import dtensors
from torchtpuemb.distributed.team import Team
from torchtpuemb.keys.tensors import MapTensor
from torchtpuemb.storage.proxy import Proxy
from torchtpuemb.storage.runtime import fetch
from torchtpuemb.storage.span import Span
from torchtpuemb.storage.stack import TABLE_DTYPES
from torchtpuemb.storage.view import exchange_of, span_of, storage_dtype_of
from torchtpuemb.transfer import catalog
from torchtpuemb.transfer.progress import progress_bar


def save(
    directory: PathOrUrl,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Stateful] | None = None,
    incremental: bool = False,
) -> None:
    """Write a checkpoint that loads onto any device and any number of shards.

    It replaces the checkpoint in `directory`, which may be a URL, in one step, and leaves other files there
    alone. If tables are sharded over processes, every rank must call it with a directory that all share.
    Each then writes its own rows and its own `extra`, and the first writes the rest.

    Args:
        extra: More objects with `state_dict` and `load_state_dict`, such as schedulers, by name.
        incremental: Write only the rows, slots and keys that differ from the checkpoint that is there. It is
            a full save if there is none, or once the saves that it would build on have grown costly.
    """
    extra, encoder = extra or {}, Encoder()
    team = contents.team_of(model, extra)
    with team.together():
        path = as_path(directory)
        contents.check_arguments(optimizer, extra)
        manifest = _describe(encoder, model, optimizer, extra)
        manifest["tensors"], streams = streams_of(encoder.tensors, team)
    manifest["extra"], own_streams = _extras_by_rank(manifest, encoder.tensors, extra, team)
    spans = _spans(manifest, {k: v for k, v in encoder.tensors.items() if k not in own_streams}, team)
    streams |= own_streams
    increments.add_fingerprints(manifest, streams, spans)
    write(path, manifest, streams, team, spans if incremental else None)


def write(
    path: AnyPath,
    manifest: files.Manifest,
    streams: dict[str, Stream],
    team: Team,
    to_compare: Mapping[str, Span] | None = None,
) -> None:
    """Write each rank's `streams`, and then the first's `manifest`, which makes them the checkpoint.

    Args:
        to_compare: The tensors of which only the changed rows need be written.
    """
    with contextlib.ExitStack() as held:
        start: tuple[str, files.Manifest | None] | None = None
        with team.together():
            if team.rank == 0:
                pending = held.enter_context(PendingSave.of(path))
                start = pending.token, None if to_compare is None else _if_whole(path, pending.previous)
        token, previous = team.gather(start)[0]
        if previous:
            with team.together():
                base = held.enter_context(contextlib.closing(Reader(path, previous)))
            manifest, streams = increments.only_changes(base, manifest, streams, to_compare or {}, team)
        name, size = files.data_file(token, team.rank), sum(stream.size for stream in streams.values())
        with team.together(), progress_bar("Saving", size, team.rank) as bar:
            written = tensor_file.write(path / name, streams, bar.update)
        manifest["files"] = dict(team.gather((name, written)))
        with team.together():
            if team.rank == 0:
                files.open_files(path, manifest)  # fails if the ranks do not share the directory
                pending.commit(manifest)
                held.close()


def _if_whole(path: AnyPath, manifest: files.Manifest | None) -> files.Manifest | None:
    """`manifest`, unless one of its files is missing or unreadable, which only a full save mends."""
    if manifest is None:
        return None
    try:
        for stored in Reader(path, manifest).tensors.values():
            for fragment in stored.fragments if stored.shape else ():
                fragment.file.rows(stored.name)  # which reads the header
    except (FileNotFoundError, ValueError, KeyError):
        return None
    return manifest


def _spans(manifest: files.Manifest, tensors: Mapping[str, Tensor], team: Team) -> dict[str, Span]:
    """The tables, slots and key maps among `tensors`."""
    listed = {name for table in manifest["tables"] for name in table["tensors"].values()}
    return {
        name: increments.span_to_compare(tensor)
        for name, tensor in tensors.items()
        if (
            (name in listed and tensor.dtype in TABLE_DTYPES)
            or contents.is_table(tensor)
            or isinstance(tensor, MapTensor)
        )
        and not _is_read_by_all(tensor, team)
    }


def _is_read_by_all(tensor: Tensor, team: Team) -> bool:
    """Whether reading `tensor` takes every rank, though only the first writes it."""
    is_own = exchange_of(tensor).spans_processes
    return dtensors.is_dtensor(tensor) or (
        not is_own and backend_of(tensor.device).fixed_shapes and team.size > 1
    )


def _describe(
    encoder: Encoder, model: nn.Module, optimizer: Optimizer | None, extra: Mapping[str, Stateful]
) -> files.Manifest:
    manifest: files.Manifest = {
        "model": encoder.encode(contents.module_state(model), "model"),
        "optimizer": None,
        "extra": {},
        "tables": [],
    }
    if optimizer is not None:
        manifest["optimizer"] = {
            "parameters": contents.trained(model, optimizer),
            "state": encoder.encode(optimizer.state_dict(), "optimizer"),
        }
    for name, value in extra.items():
        state = contents.module_state(value) if isinstance(value, nn.Module) else value.state_dict()
        manifest["extra"][name] = {
            "class": type(value).__name__,
            "state": encoder.encode(state, f"extra/{name}"),
        }
        if isinstance(value, Optimizer):
            manifest["extra"][name]["parameters"] = contents.trained(model, value)
    for table in catalog.tables_of(model):
        state = optimizer.state.get(table.weight, {}) if optimizer else {}
        slots = {
            slot: value
            for slot, value in state.items()
            if isinstance(value, Tensor) and value.dim() == 2 and not value.is_sparse
        }
        tensors = {catalog.WEIGHTS: table.weight, **slots}
        names = {key: encoder.name(value, f"tables/{table.name}/{key}") for key, value in tensors.items()}
        manifest["tables"].append({"name": table.name, "tensors": names})
    return manifest


def _extras_by_rank(
    manifest: files.Manifest, tensors: Mapping[str, Tensor], extra: Mapping[str, Stateful], team: Team
) -> tuple[dict[str, Any], dict[str, Stream]]:
    """What the manifest says of each extra, and this rank's tensors of those that differ between ranks."""
    if team.size == 1:
        return manifest["extra"], {}
    own, streams = {}, {}
    with team.together():
        for name, saved in manifest["extra"].items():
            value = extra[name]
            if isinstance(value, nn.Module) and catalog.tables_of(value):
                continue  # like the model, whose dense layers are the first rank's
            held = [key for key in tensor_names(saved["state"]) if "ids" not in manifest["tensors"][key]]
            streams[name] = {
                key: Stream(
                    storage_dtype_of(tensors[key]), tuple(tensors[key].shape), list(_chunks(tensors[key]))
                )
                for key in held
            }
            checksums = [zlib.crc32(part.data) for s in streams[name].values() for part in s.contents()]
            own[name] = saved | {
                "tensors": {key: manifest["tensors"][key] for key in held},
                "crc32": checksums,
            }
    extras, of_ranks = dict(manifest["extra"]), team.gather(own)
    own_streams: dict[str, Stream] = {}
    for name in dict.fromkeys(name for theirs in of_ranks for name in theirs):
        ranks = [theirs.get(name) for theirs in of_ranks]
        if any(saved not in (None, ranks[0]) for saved in ranks):
            extras[name] = extras.get(name, {}) | {"ranks": ranks}
            own_streams |= streams.get(name, {})
    return extras, own_streams


def streams_of(tensors: Mapping[str, Tensor], team: Team) -> tuple[dict[str, Any], dict[str, Stream]]:
    """What the manifest says of each tensor, and what this process writes."""
    described: dict[str, Any] = {}
    streams: dict[str, Stream] = {}
    for device in {tensor.device for tensor in tensors.values()}:
        backend_of(device).wait()
    for name, tensor in tensors.items():
        catalog.check_has_values(name, tensor)
        shape, dtype = tuple(tensor.shape), storage_dtype_of(tensor)
        described[name] = {"dtype": catalog.dtype_name(dtype), "shape": list(shape)}
        if dtensors.is_dtensor(tensor) and (own := dtensors.own_rows(tensor)):
            ids = described[name]["ids"] = f"ids/{name}"
            streams[ids] = Stream(torch.int64, tuple(own[0].shape), own[:1])
            streams[name] = Stream(dtype, tuple(own[1].shape), _chunks(own[1]))
        elif exchange_of(tensor).spans_processes:
            # The ids are written out, so that the format does not depend on how rows are dealt.
            ids = described[name]["ids"] = f"ids/{shape[0]}"
            if ids not in streams:
                count = sum(map(len, span_of(tensor).local_ids()))
                streams[ids] = Stream(
                    torch.int64, (count,), map(torch.from_numpy, span_of(tensor).local_ids())
                )
            streams[name] = Stream(dtype, (*streams[ids].shape, shape[1]), _chunks(tensor))
        else:
            chunks = list(_chunks(tensor)) if _is_read_by_all(tensor, team) else _chunks(tensor)
            if team.rank == 0:
                streams[name] = Stream(dtype, shape, chunks)
    return described, streams


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    if contents.is_table(tensor):
        yield from span_of(tensor).local_chunks()
    elif dtensors.is_dtensor(tensor):
        yield fetch(tensor.full_tensor().detach())  # type: ignore[attr-defined]
    else:
        yield fetch((tensor.read() if isinstance(tensor, Proxy) else tensor).detach())
