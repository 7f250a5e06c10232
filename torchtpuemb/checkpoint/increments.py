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
_NEGLIGIBLE_BYTES = 1 << 20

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


def only_changes(
    base: Reader, manifest: files.Manifest, streams: dict[str, Stream], spans: Mapping[str, Span], team: Team
) -> tuple[files.Manifest, dict[str, Stream]]:
    """A full save as one that builds on `base`, or as it is if that would make the chain costly."""
    with team.together():
        changes = {
            name: _changed(span, base.tensors.get(name), streams[name])
            for name, span in spans.items()
            if name in streams
        }
    # A tensor builds on `base` only if it can in every rank that writes some of it.
    verdicts = team.gather({name: changed is not None for name, changed in changes.items()})
    chained = [name for name in verdicts[0] if all(theirs.get(name, True) for theirs in verdicts)]

    tensors, reduced = dict(manifest["tensors"]), dict(streams)
    for name in chained:
        if (changed := changes.get(name)) is not None:
            tensors[name] = tensors[name] | {"changed": f"changed/{name}"}
            reduced |= _streams_of_rows(name, tensors[name], spans[name], changed)
    all_ids = {entry["ids"] for entry in tensors.values() if "ids" in entry}
    for unused in all_ids - {entry.get("ids") for entry in tensors.values() if "changed" not in entry}:
        del reduced[unused]
    earlier = [
        {"files": save["files"], "tensors": needed}
        for save in files.saves_of(base.manifest)
        if (needed := {name: save["tensors"][name] for name in chained if name in save["tensors"]})
    ]
    if _is_costly(earlier, reduced, streams, team):
        return manifest, streams
    return manifest | {"tensors": tensors, "earlier": earlier}, reduced


def _is_costly(
    earlier: list[files.Manifest], reduced: Mapping[str, Stream], full: Mapping[str, Stream], team: Team
) -> bool:
    """Whether a chain of the `earlier` saves and a `reduced` one is better replaced by the `full` one."""
    kept = [entry["bytes"] for save in earlier for entry in save["files"].values()]
    sizes = team.gather([sum(stream.size for stream in each.values()) for each in (reduced, full)])
    added, replacement = map(sum, zip(*sizes, strict=True))
    is_large = sum(kept) + added > max(_MOST_GROWTH * replacement, replacement + _NEGLIGIBLE_BYTES)
    return is_large or len(earlier) >= _MOST_SAVES or len(kept) + team.size > _MOST_FILES


def _changed(span: Span, stored: Stored | None, whole: Stream) -> Changed | None:
    """None if this process's rows are better written `whole`: the tensor is another, or most have changed."""
    if stored is None or (stored.dtype, stored.shape) != (whole.dtype, (span.length, *whole.shape[1:])):
        return None
    saved, changed, count = stored.fingerprints(), [], whole.shape[0]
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
