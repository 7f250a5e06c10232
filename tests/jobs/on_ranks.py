"""Commands on the ranks of a process group that is there already, and files for them to share."""

import contextlib
import gc
import io
import os
import signal
from typing import NamedTuple

import pyarrow.csv
import pyarrow.parquet
import pytest
from distributed import launch
from small_job import HEADER, LINES, X, act_at_call

from torchtpuemb.cli import main
from torchtpuemb.jobs.data.featurizer import Featurizer
from torchtpuemb.jobs.run import module


class Outcome(NamedTuple):
    status: int
    output: str
    errors: str
    parsed: set  # the file and number of each row
    trained: list  # for each step, the first number of this rank's rows


def write_files(folder):
    """The small job's rows, with two more columns: 20 and 40 as text, and 90 in row groups of 15."""
    folder.mkdir()
    rows = [f"{line},{number % 4},{500 + 100 * X[number]:.1f}" for number, line in enumerate(LINES)]
    for name, lines in {"a": rows[:20], "b": rows[20:60], "c": rows[60:]}.items():
        (folder / f"{name}.csv").write_text("\n".join([f"{HEADER},weight,price", *lines, ""]))
    table = pyarrow.csv.read_csv(folder / "c.csv")
    pyarrow.parquet.write_table(table, folder / "c.parquet", row_group_size=15)
    (folder / "c.csv").unlink()
    return folder


def command(place, words, stop, variables):
    """`stop` is a rank, and the step in which it gets SIGTERM. A word may have `{rank}` in it."""
    parsed, trained, featurize, step = set(), [], Featurizer.__call__, module.TrainingModule.training_step

    def noting_rows(self, chunk):
        parsed.update((chunk.source.path.name, int(row)) for row in chunk.row_numbers)
        return featurize(self, chunk)

    def noting_steps(self, batch):
        trained.append(batch.numeric[: batch.rows, 0].tolist() if batch.numeric.is_cpu else [])
        return step(self, batch)

    gc.collect()  # XLA would run what an earlier command has left pending, on the hosts that still have it
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.setattr(Featurizer, "__call__", noting_rows)
        patch.setattr(module.TrainingModule, "training_step", noting_steps)
        if stop and stop[0] == place.rank:
            act_at_call(patch, module, "row_losses", stop[1], lambda: signal.raise_signal(signal.SIGTERM))
        status = main([str(word).replace("{rank}", str(place.rank)) for word in words])
    return Outcome(status, output.getvalue(), errors.getvalue(), parsed, trained)


def on(ranks, *words, stop=None, status=0, kind="ranks"):
    """What each rank made of a command. One rank is this process."""
    words = [*words, "--device", "xla" if kind == "hosts" else "cpu"]
    # The processes may be older than the tests' S3 server.
    variables = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "no_"))}
    if ranks == 1:
        outcomes = [launch.run_here(command, words, stop, variables)]
    else:
        outcomes = launch.run(kind, ranks, command, words, stop, variables)
    assert [outcome.status for outcome in outcomes] == [status] * ranks, [o.errors for o in outcomes]
    return outcomes
