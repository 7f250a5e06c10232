"""Saving only the rows that differ from the checkpoint that is there already.

Nothing watches a table while it trains: a write through `.data` or NumPy leaves no trace to watch for. A
save compares each row's fingerprint with that of the saved row, so it finds every change, in any process.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.checkpoint import directory as files
from torchtpuemb.checkpoint.reader import Reader, Stored
from torchtpuemb.checkpoint.tensor_file import Stream
from torchtpuemb.distributed.team import Team
from torchtpuemb.keys.tensors import MapTensor
from torchtpuemb.storage.span import Span
from torchtpuemb.storage.view import span_of

# A narrower row is compared with its saved values: its fingerprint would add over an eighth to it.
_NARROWEST_WITH_FINGERPRINT = 64  # bytes
_COMPARED_AT_ONCE = 1 << 19  # rows
# Beyond any of these a chain is folded into a full save. A load holds every file open.
_MOST_SAVES, _MOST_FILES, _MOST_GROWTH = 32, 512, 1.5

Changed = list[np.ndarray]  # the ids of this process's changed rows, in ascending chunks


def span_to_compare(tensor: Tensor) -> Span:
    """The rows of a weight or a slot. Each number of a key map is a row."""
    return span_of(tensor.read()[:, None] if isinstance(tensor, MapTensor) else tensor.detach())


def add_fingerprints(manifest: files.Manifest, streams: dict[str, Stream], spans: Mapping[str, Span]) -> None:
    """Make the `streams` of a full save ready for incremental ones."""
    for name, span in spans.items():
        if span.stack.dim * span.stack.storage_dtype.itemsize >= _NARROWEST_WITH_FINGERPRINT:
            key = manifest["tensors"][name]["fingerprints"] = f"fingerprints/{name}"
            if name in streams:
                blocks = _fingerprints(span, span.local_ids(_COMPARED_AT_ONCE))
                streams[key] = Stream(torch.int64, streams[name].shape[:1], blocks)


def keep_only_changes(
    base: Reader, manifest: files.Manifest, streams: dict[str, Stream], spans: Mapping[str, Span], team: Team
) -> None:
    """Turn a full save into one that builds on `base`, unless that would make the chain costly."""
    described, changes = manifest["tensors"], {}
    with team.together():
        for name, span in spans.items():
            if name in streams and (stored := base.tensors.get(name)):
                if (stored.dtype, list(stored.shape)) == (streams[name].dtype, described[name]["shape"]):
                    changes[name] = _changed(span, stored, streams[name].shape[0])
                else:
                    changes[name] = None
    # The ranks must agree on each tensor that is spread over them.
    of_ranks = team.gather({name: changed is not None for name, changed in changes.items()})
    names = [name for name in of_ranks[0] if all(theirs.get(name, True) for theirs in of_ranks)]
    entries = {name: described[name] | {"changed": f"changed/{name}"} for name in names if name in described}
    reduced = dict(streams)
    for name, entry in entries.items():
        if (changed := changes.get(name)) is not None:
            reduced |= _streams_of_rows(name, entry, spans[name], changed)
    in_use = {entry["ids"] for name, entry in described.items() if "ids" in entry and name not in entries}
    for ids in {entry["ids"] for entry in entries.values() if "ids" in entry} - in_use:
        del reduced[ids]

    earlier = [
        {"files": save["files"], "tensors": needed}
        for save in files.saves_of(base.manifest)
        if (needed := {name: save["tensors"][name] for name in names if name in save["tensors"]})
    ]
    kept = [entry["bytes"] for save in earlier for entry in save["files"].values()]
    sizes = team.gather([sum(stream.size for stream in each.values()) for each in (streams, reduced)])
    full_bytes, own_bytes = map(sum, zip(*sizes, strict=True))
    is_costly = len(earlier) >= _MOST_SAVES or len(kept) + team.size > _MOST_FILES
    if not (is_costly or sum(kept) + own_bytes > max(_MOST_GROWTH * full_bytes, full_bytes + (1 << 20))):
        described |= entries
        manifest["earlier"] = earlier
        streams.clear()
        streams |= reduced


def _changed(span: Span, stored: Stored, count: int) -> Changed | None:
    """None if so many of this process's `count` rows have changed that all are better written."""
    saved, changed = stored.fingerprints(), []
    room = count * stored.row_bytes * 3 // (4 * (stored.row_bytes + 8))
    for ids in span.local_ids(_COMPARED_AT_ONCE):
        if room < 0 and span.stack.exchange.hosts_in_whole == 1:  # else all must go on to run one program
            break
        saved(ids, then := torch.empty(len(ids), dtype=torch.int64, device="cpu"))
        differing = ids[span.fingerprints(ids) != then.numpy()]
        if (room := room - len(differing)) >= 0:
            changed.append(differing)
    return changed if room >= 0 else None


def _streams_of_rows(name: str, entry: dict[str, Any], span: Span, changed: Changed) -> dict[str, Stream]:
    count, dtype = sum(map(len, changed)), span.stack.storage_dtype
    rows = (span.read(chunk).to(dtype) for ids in changed for chunk in span.in_chunks(ids))
    streams = {
        name: Stream(dtype, (count, *entry["shape"][1:]), rows),
        entry["changed"]: Stream(torch.int64, (count,), map(torch.from_numpy, changed)),
    }
    if "fingerprints" in entry:
        streams[entry["fingerprints"]] = Stream(torch.int64, (count,), _fingerprints(span, iter(changed)))
    return streams


def _fingerprints(span: Span, chunks: Iterator[np.ndarray]) -> Iterator[Tensor]:
    return (torch.from_numpy(span.fingerprints(ids)) for ids in chunks)
