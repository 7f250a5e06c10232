"""The checks of `torchtpuemb check`: right results, programs that leave tables in place, and step times."""

import platform
import statistics
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

import torchtpuemb as te
from torchtpuemb.backends import backend_of
from torchtpuemb.backends.inspection import Inspection
from torchtpuemb.jobs.run.placement import Place
from torchtpuemb.nn.report import as_text
from torchtpuemb.storage.view import span_of

_WIDTHS = (1, 16, 64, 128)
_OPTIMIZERS = (te.optim.SGD, te.optim.Adagrad, te.optim.RowWiseAdagrad, te.optim.Adam, te.optim.Ftrl)
_PACKAGES = ("torchtpuemb", "torch", "torch-xla", "libtpu", "numba", "numpy")
_TOLERANCE = 1e-4
_TIMED_ROWS, _TIMED_DIM, _TIMED_IDS = (100_000, 2_000_000), 64, (2048, 20)


def check(inspection: Inspection, place: Place) -> list[str]:
    """Print the report, and return what is wrong. Every rank runs it, on the same batches."""

    def show(text: str) -> None:
        if place.rank == 0:
            print(text, flush=True)

    installed = {found.name.lower().replace("_", "-"): found.version for found in metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in _PACKAGES if name in installed]
    show(", ".join([*versions, f"Python {platform.python_version()}", platform.platform()]))
    shards = place.shards
    show(f"Device: {inspection.start(place.device)}; {shards} shard{'s' * (shards > 1)}")

    faults = _check_results(place, show)
    if inspection.table_elements:
        faults += _check_programs(inspection, place, shards, show)
    _time_steps(place, show)
    return faults


def _check_results(place: Place, show: Callable[[str], None]) -> list[str]:
    grid, faults = [["largest difference from the CPU", *(f"width {dim}" for dim in _WIDTHS)]], []
    for kind in _OPTIMIZERS:
        ours, expected = _trained(kind, place.device, place.shard_over), _trained(kind, "cpu", None)
        for what in list(ours)[kind is not _OPTIMIZERS[0] :]:  # one line of lookups is enough
            gaps = [float((a - b).abs().max()) for a, b in zip(ours[what], expected[what], strict=True)]
            grid.append([what, *(f"{gap:.0e} {'ok' if gap <= _TOLERANCE else 'WRONG'}" for gap in gaps)])
            faults += [
                f"{what} is wrong at width {d}"
                for d, gap in zip(_WIDTHS, gaps, strict=True)
                if not gap <= _TOLERANCE
            ]
    show("\n" + as_text(grid))
    return faults


def _collection(rows: Callable[[int], int], **placement: Any) -> te.EmbeddingCollection:
    """A table of each width, with a feature whose bags have one size and a feature of ragged bags."""
    tables = [te.Table(str(dim), rows(dim), dim) for dim in _WIDTHS]
    features = [
        te.Feature(f"{kind} {table.name}", table.name) for table in tables for kind in ("fixed", "ragged")
    ]
    return te.EmbeddingCollection(tables, features, **placement)


def _step(model: te.EmbeddingCollection, optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Train on a random batch, and return each table's outputs."""
    batch: dict[str, Any] = {}
    offsets = torch.arange(65).remainder(7).cumsum(0)
    for name, table in model.tables.items():
        count = int(offsets[-1])
        batch[f"fixed {name}"] = torch.randint(table.config.rows, (64, 3))
        batch[f"ragged {name}"] = te.Bags(
            torch.randint(table.config.rows, (count,)), offsets, torch.rand(count) + 1
        )
    out = model(batch)
    outputs = [torch.cat([out[f"fixed {name}"], out[f"ragged {name}"]], 1).detach() for name in model.tables]
    (out.concat() - 3).square().sum().backward()  # no gradient is near 0, where Adam would magnify rounding
    optimizer.step()
    optimizer.zero_grad()
    return outputs


def _trained(kind: Any, device: Any, shard_over: Any) -> dict[str, Sequence[Tensor]]:
    """For each width: the first lookup's result, and the rows after two steps."""
    torch.manual_seed(0)
    model = _collection(lambda dim: 1000, device=device, shard_over=shard_over)
    optimizer = kind(model.parameters(), lr=0.01)
    outputs = [backend_of(vectors.device).fetch(vectors) for vectors in _step(model, optimizer)]
    _step(model, optimizer)
    return {
        "lookups": outputs,
        kind.__name__: [state["parameters"] for state in te.retrieve_all(model).values()],
    }


def _check_programs(
    inspection: Inspection, place: Place, shards: int, show: Callable[[str], None]
) -> list[str]:
    elements, backend = inspection.table_elements, backend_of(place.device)
    model = _collection(lambda dim: shards * elements // dim, device="meta", shard_over=place.shard_over)
    optimizer = te.optim.Adagrad(model.to_empty(device=place.device).parameters())
    for weight in model.parameters():
        optimizer.slots(weight)
    counts = []

    def train() -> None:
        for _ in range(6):
            counts.append(backend.compiles())
            _step(model, optimizer)
        counts.append(backend.compiles())

    found = inspection.findings(train, elements)
    grid = [["table", "rows in a line", "each shard's buffer"]]
    for table in model.tables.values():
        stack = span_of(table.weight).stack
        lines = stack.shard_bytes // (stack.layout.width * stack.dtype.itemsize)
        grid.append(
            [str(list(table.weight.shape)), str(stack.layout.per_line), str([lines, stack.layout.width])]
        )
    show("\n" + as_text(grid))
    show(f"\nTables and slots in the compiled programs: {' '.join(found.layouts) or 'none'}")
    show(f"Table-sized operations: {len(found.oversized) or 'none'}")
    for text in found.oversized:
        show(f"  {text[:200]}")
    show(f"Fallbacks to the CPU: {', '.join(found.fallbacks) or 'none'}")
    show(
        f"Compiles: {counts[2] - counts[0]} in the first two steps, {counts[-1] - counts[2]} in the next four"
    )
    if not found.layouts:
        return ["the compiled programs could not be read; is a compilation cache in use?"]
    return ["a step copies a whole table"] * bool(found.oversized)


def _time_steps(place: Place, show: Callable[[str], None]) -> None:
    grid, backend = (
        [[f"Adagrad step, width {_TIMED_DIM}", "host, ms", "then the device, ms"]],
        backend_of(place.device),
    )
    for rows in _TIMED_ROWS:
        bag = te.EmbeddingBag(rows, _TIMED_DIM, device=place.device, shard_over=place.shard_over)
        optimizer, times = te.optim.Adagrad(bag.parameters()), []
        for ids in torch.randint(rows, (13, *_TIMED_IDS)):
            start = time.perf_counter()
            bag(ids).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            launched = time.perf_counter()
            backend.wait()
            times.append((launched - start, time.perf_counter() - launched))
        medians = [statistics.median(part) for part in zip(*times[3:], strict=True)]  # the first ones compile
        grid.append([f"{rows:,} rows", *(f"{1000 * seconds:.1f}" for seconds in medians)])
    show("\n" + as_text(grid))
