"""Use a trained run: score it on other files, or write its predictions for them."""

import itertools
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import torch

from torchtpuemb._paths import AnyPath
from torchtpuemb.jobs.data import sniffing
from torchtpuemb.jobs.data.chunk import Source, folded
from torchtpuemb.jobs.data.dataset import Dataset, deal_files, require_same_inputs
from torchtpuemb.jobs.data.kept import KeptColumns
from torchtpuemb.jobs.data.paths import data_files
from torchtpuemb.jobs.data.shuffling import regrouped
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.job import building, spec
from torchtpuemb.jobs.peers import Peers
from torchtpuemb.jobs.run import placement, prediction_file
from torchtpuemb.jobs.run.folder import Run
from torchtpuemb.jobs.run.metrics import Scorer
from torchtpuemb.jobs.run.module import JobModule
from torchtpuemb.jobs.run.outputs import column_names, predictions
from torchtpuemb.jobs.run.placement import Place
from torchtpuemb.proto.job_pb2 import Job

_PART_ROWS = 8192


def evaluate(run: Run, job: Job, paths: Sequence[AnyPath], given: Collection[str] = ()) -> dict[str, Any]:
    """The run's metrics on all the rows.

    `job` is the run's, with the device to use now. Each file's layout is found, but for the fields of the
    job's input that are `given`.
    """
    data = _dataset(job, paths, given, Peers(), labelled=True)
    return placement.call_placed(job, partial(_evaluate, run, data))


def predict(
    run: Run,
    job: Job,
    paths: Sequence[AnyPath],
    out: Path | None,
    given: Collection[str] = (),
    keep: Sequence[str] = (),
) -> int:
    """Write one row to `out` for each row of the files, in order, and return their number.

    A row starts with the columns to `keep`. Of the ranks of a launch, only the first has an `out`.
    """
    written = set(map(folded, column_names(job.label)))
    if clashes := [name for name in keep if folded(name) in written]:
        raise JobError(f"--keep {clashes[0]}: the output has a column of that name already; rename yours")
    data = _dataset(job, paths, given, peers := Peers(), labelled=False)
    kept = KeptColumns(data.share(peers.rank).sources, keep, data.featurizer.columns, peers) if keep else None
    return placement.call_placed(job, partial(_predict, run, data, kept, out))


def _dataset(
    job: Job, names: Sequence[AnyPath], given: Collection[str], peers: Peers, labelled: bool
) -> Dataset:
    with peers.together():
        paths = data_files(names)
    require_same_inputs(job, [paths], peers)
    deal, layouts = deal_files(paths, job.input, peers), [job.input] * len(paths)
    with peers.counting(lambda _: None) as progress:
        for extent in deal.shares[peers.rank]:
            layouts[extent.file] = _layout(paths[extent.file], job, given, labelled)
            progress(0)
    data = Dataset(job, paths, labelled=labelled, layouts=layouts, deal=deal)
    data.check(peers)
    return data


def _layout(path: AnyPath, job: Job, given: Collection[str], labelled: bool) -> Job.Input:
    columns = spec.label_columns(job) * labelled + spec.input_columns(job)
    layout = sniffing.find_layout(path, job.input, given, columns)
    source = Source.of(path, layout, job, labelled)
    if "summary_row" not in given and (word := sniffing.find_summary_row(source)):
        layout.summary_row = word
        print(f"{path}: the row {word!r} is not data; if it is, pass --summary-row ''", file=sys.stderr)
    numeric = spec.number_columns(job) + [job.label.column] * (labelled and job.label.regression)
    numeric += [job.label.weight_column] if labelled and job.label.weight_column else []
    if numeric and "decimal_comma" not in given:
        sniffing.adapt_decimal_marks(source, columns, numeric)
    return layout


def restored(run: Run, job: Job, place: Place) -> JobModule:
    module = JobModule(building.with_blank_tables(job), place)
    run.load(module.model, place.peers)
    if notice := run.unfinished_notice():
        place.say(notice)
    return module


def _evaluate(run: Run, data: Dataset, place: Place) -> dict[str, Any]:
    scorer = Scorer(data.job.label)
    for part in restored(run, data.job, place).weighted_outputs(data, "scoring"):
        scorer.add(*part)
    return scorer.metrics() | {"scored_rows": scorer.rows}


def _predict(run: Run, data: Dataset, kept: KeptColumns | None, out: Path | None, place: Place) -> int:
    label, peers, is_dealt = data.job.label, place.peers, len(data.deal.shares) > 1
    batches = restored(run, data.job, place).outputs_by_rank(data, "predicting")
    kind = pa.float64() if spec.has_label_scale(label) else pa.float32()
    schema = pa.schema([(name, kind) for name in column_names(label)])
    outputs = (part.outputs for found in batches for part in ([found[peers.rank]] if is_dealt else found))
    columns = (predictions(label, torch.from_numpy(values)).T.numpy() for values in outputs)
    parts = regrouped((pa.record_batch(list(values), schema) for values in columns), _PART_ROWS)
    with peers.together(), ExitStack() as spool:
        if is_dealt:  # all shares are predicted at once, and written one after another
            parts = _spooled(parts, schema, spool.enter_context(tempfile.TemporaryFile()))
        if kept and (is_dealt or peers.rank == 0):
            parts = _beside(kept, parts)
        if is_dealt:
            parts = peers.in_turn(parts)
        if out is None or peers.rank:
            return sum(map(len, parts))
        return prediction_file.write(out, pa.schema([*(kept.schema if kept else ()), *schema]), parts)


def _spooled(parts: Iterator[pa.RecordBatch], schema: pa.Schema, file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    """The same parts, all of which have been made by the time that this returns."""
    with pa.ipc.new_stream(file, schema) as writer:
        for part in parts:
            writer.write_batch(part)
    file.seek(0)
    return iter(pa.ipc.open_stream(file))


def _beside(kept: KeptColumns, predicted: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for left, right in itertools.zip_longest(regrouped(kept.batches(), _PART_ROWS), predicted):
        if left is None or right is None or len(left) != len(right):
            raise JobError(
                "the files gave other rows for --keep than for the model; did one change meanwhile?"
            )
        yield pa.record_batch([*left.columns, *right.columns], [*left.column_names, *right.column_names])
