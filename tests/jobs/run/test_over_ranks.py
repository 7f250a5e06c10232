import json
import re
import shutil
from itertools import chain

import numpy as np
import pyarrow.csv
import pytest
import torch
from on_ranks import on, write_files
from small_job import HEADER, JOB, LINES, ROWS, X, restored

pytestmark = pytest.mark.slow

STATEFUL = (
    JOB.replace("shuffle_rows: 0", "shuffle_rows: 16 holdout: 0.3")
    .replace("stochastic_gradient_descent {}", "adagrad {}")
    .replace("solver: SGD learning_rate: 0.2", "solver: ADAM learning_rate: 0.01")
)
KEYED = STATEFUL.replace("ids: ROW_NUMBERS rows: 20", "ids: KEYED admit_after: 3 rows: 200")
RANKS_AND_HOSTS = ["ranks", pytest.param("hosts", marks=pytest.mark.xla)]


@pytest.fixture
def files(tmp_path):
    return write_files(tmp_path / "files")


@pytest.fixture
def training(job, files, tmp_path):
    return lambda out, *more: ("train", job, "--data", files, "--out", tmp_path / out, *more)


def metrics(run):
    found = json.loads((run / "metrics.json").read_text())
    return {name: value for name, value in found.items() if name not in ("device", "seconds", "scored_on")}


def assert_same_runs(one, other, **tolerances):
    torch.testing.assert_close(restored(one).state_dict(), restored(other).state_dict(), **tolerances)
    assert metrics(one) == pytest.approx(metrics(other), rel=tolerances.get("rtol", 1e-4), abs=0)


def batches(*commands):
    """The global batches of commands that continued one another."""
    return [
        sorted(chain(*parts)) for ranks in commands for parts in zip(*(r.trained for r in ranks), strict=True)
    ]


def test_each_row_is_parsed_by_one_rank_and_trained_once_in_each_epoch(training):
    outcomes = on(3, *training("run"))
    assert sum(len(outcome.parsed) for outcome in outcomes) == ROWS
    assert all(outcome.parsed for outcome in outcomes)
    steps = batches(outcomes)
    assert list(map(len, steps)) == [32, 32, 32, 32, 22] * 2
    for epoch in (steps[:5], steps[5:]):
        assert sorted(chain(*epoch)) == sorted(X.astype(np.float32))
    assert [bool(outcome.errors) for outcome in outcomes] == [True, False, False]


@pytest.mark.parametrize("kind", RANKS_AND_HOSTS)
def test_uneven_shares_give_the_mean_over_the_global_batch(job, training, tmp_path, kind):
    text = JOB.replace("batch_size: 32", "batch_size: 200 holdout: 0.3")
    job.write_text(text.replace('column: "y"', 'column: "price" regression: true weight_column: "weight"'))
    on(1, *training("alone"))
    on(2, *training("shared"), kind=kind)
    assert_same_runs(tmp_path / "shared", tmp_path / "alone")


MODELS = {
    "perceptron": "perceptron { layers { size: 8 } }",
    "dlrm": "dlrm { bottom { size: 4 } top { size: 4 } }",
    "dcn_v2": "dcn_v2 { layers { size: 4 } }",
    "wide_and_deep": "wide_and_deep { layers { size: 4 } } "
    'embedding { columns: "x" ids: BUCKETS boundaries: [-1, 0, 2, 50] wide: true }',
}


@pytest.mark.parametrize(
    ("model", "kind"),
    [*((model, "ranks") for model in MODELS), pytest.param("perceptron", "hosts", marks=pytest.mark.xla)],
)
def test_a_rank_without_rows_changes_nothing(job, data, tmp_path, model, kind):
    job.write_text(JOB.replace("perceptron { layers { size: 8 activation: TANH } }", MODELS[model]))
    on(1, "train", job, "--data", data, "--out", tmp_path / "alone")
    outcomes = on(2, "train", job, "--data", data, "--out", tmp_path / "shared", kind=kind)
    assert sorted(len(outcome.parsed) for outcome in outcomes) == [0, ROWS]
    assert "1 of 2 ranks have no rows" in outcomes[0].errors
    assert_same_runs(tmp_path / "shared", tmp_path / "alone")


@pytest.mark.parametrize("kind", RANKS_AND_HOSTS)
def test_sigterm_on_one_rank_stops_all_and_the_same_command_ends_on_the_same_bits(
    job, training, tmp_path, kind
):
    job.write_text(KEYED.replace("activation: TANH", "dropout: 0.3"))
    on(2, *training("whole"), kind=kind)
    words = training("broken", "--start-or-resume")
    assert "step 2 is saved" in on(2, *words, stop=(1, 2), status=143, kind=kind)[0].errors
    assert "step 4 is saved" in on(2, *words, stop=(0, 2), status=143, kind=kind)[0].errors
    on(2, *words, kind=kind)
    assert_same_runs(tmp_path / "broken", tmp_path / "whole", rtol=0, atol=0)


@pytest.mark.xla
def test_hosts_count_the_keys_that_ranks_do(job, training, tmp_path, files):
    job.write_text(KEYED)
    on(2, *training("ranks"))
    on(2, *training("hosts"), kind="hosts")
    assert metrics(tmp_path / "hosts") == pytest.approx(metrics(tmp_path / "ranks"), rel=1e-4)


@pytest.mark.parametrize("counts", [(3, 2, 1), (2, 3, 2), (1, 3, 2)], ids=str)
def test_other_numbers_of_ranks_finish_an_epoch_as_it_began(job, training, tmp_path, counts):
    job.write_text(STATEFUL.replace("batch_size: 32", "batch_size: 20"))
    whole = batches(on(counts[0], *training("whole")))
    words = training("broken", "--start-or-resume")
    stopped = [on(ranks, *words, stop=(0, 2), status=143) for ranks in counts[:2]]
    steps, epoch = batches(*stopped, last := on(counts[2], *words)), len(whole) // 2
    assert steps[:epoch] == whole[:epoch]
    assert sorted(chain(*steps[epoch:])) == sorted(chain(*whole[epoch:]))
    assert all(outcome.trained[-2] for outcome in last)
    assert metrics(tmp_path / "broken")["scored_rows"] == ROWS - sum(map(len, whole[:epoch]))


@pytest.mark.parametrize("kind", RANKS_AND_HOSTS)
@pytest.mark.parametrize("model", ["numbers alone", "wide_and_deep"])
def test_a_warm_start_with_early_stopping_is_that_of_one_process(job, training, tmp_path, model, kind):
    text = JOB.replace("batch_size: 32", "batch_size: 200 holdout: 0.3 early_stopping {}")
    if model in MODELS:
        job.write_text(re.sub("perceptron.*", MODELS[model], text))
    else:
        job.write_text(re.sub("(embedding|table_optimizer).*", "", text))
    on(1, *training("first"))
    on(1, *training("alone", "--from", tmp_path / "first"))
    on(2, *training("shared", "--from", tmp_path / "first"), kind=kind)
    assert_same_runs(tmp_path / "shared", tmp_path / "alone")


def test_early_stopping_and_a_warm_start_work_in_a_bucket(job, training, files, tmp_path, bucket):
    job.write_text(STATEFUL.replace("epochs: 2", "epochs: 3 early_stopping {}"))
    on(2, "train", job, "--data", files, "--out", f"{bucket}/first")
    on(2, *training("second", "--from", f"{bucket}/first"))
    (scores,) = on(1, "evaluate", f"{bucket}/first", "--data", files)
    assert json.loads(scores.output)["scored_rows"] == ROWS
    log = pyarrow.csv.read_csv(tmp_path / "second" / "metrics.csv")
    assert log["epoch"].to_pylist() == list(range(metrics(tmp_path / "second")["epochs"] + 1))
    assert log["step"][0].as_py() > 0


@pytest.mark.parametrize(("ranks", "kind"), [(3, "ranks"), pytest.param(2, "hosts", marks=pytest.mark.xla)])
def test_scores_and_predictions_are_those_of_one_process(training, files, tmp_path, ranks, kind):
    on(1, *training("run"))
    found = []
    for count, where in ((1, "ranks"), (ranks, kind)):
        out, inputs = tmp_path / f"{count}.csv", (tmp_path / "run", "--data", files)
        scores = json.loads(on(count, "evaluate", *inputs, kind=where)[0].output)
        outcomes = on(count, "predict", *inputs, "--out", out, "--keep", "x", kind=where)
        assert sum(len(outcome.parsed) for outcome in outcomes) == ROWS
        assert f"Wrote {ROWS} rows" in outcomes[0].output
        table = pyarrow.csv.read_csv(out)
        assert table["x"].to_pylist() == X.tolist()
        found.append([*scores.values(), *table["probability"].to_pylist()])
    assert found[1] == pytest.approx(found[0], rel=1e-5)


def test_a_bad_row_on_one_rank_is_saved_by_all_and_can_be_mended(job, tmp_path):
    job.write_text(JOB.replace("batch_size: 32 epochs: 2", "batch_size: 4096"))
    (folder := tmp_path / "many").mkdir()
    rows = [f"{line},{'padding' * 30}" for line in LINES * 80]  # more than one block
    for name, last in (("a", LINES[0]), ("b", "1,12 kg,1,1")):
        (folder / f"{name}.csv").write_text("\n".join([f"{HEADER},more", *rows, f"{last},"]))
    words = "train", job, "--data", folder, "--out", tmp_path / "run", "--start-or-resume"
    broken = on(2, *words, status=2)
    assert all("b.csv, row 12002, column 'x'" in o.errors and "is saved" in o.errors for o in broken)
    (folder / "b.csv").write_text((folder / "b.csv").read_text().replace("12 kg", "12"))
    on(2, *words)
    assert metrics(tmp_path / "run")["training_rows"] == 2 * 12001


def test_a_mistake_that_one_rank_finds_is_the_error_of_all(job, training, files, tmp_path):
    def refusal(*words):
        (error,) = {outcome.errors.splitlines()[-1] for outcome in on(2, *words, status=2)}
        return error

    assert "not the same folder for rank 1" in refusal(*training("run{rank}"))
    assert "each of the 2 ranks is one" in refusal(*training("run", "--shards", 4))
    for rank in range(2):
        shutil.copytree(files, tmp_path / f"copy{rank}")
    on(2, *(words := ("train", job, "--data", tmp_path / "copy{rank}", "--out", tmp_path / "run")))
    assert "already holds a run" in refusal(*words)
    (tmp_path / "copy1" / "a.csv").unlink()
    assert "find other files" in refusal(*words, "--overwrite")
    predicting = "predict", tmp_path / "run", "--data", files, "--out"
    assert "must end in .csv" in refusal(*predicting, tmp_path / "out.txt")
    assert "no column 'z'" in refusal(*predicting, tmp_path / "out.csv", "--keep", "z")
    (files / "d.csv").write_text(f"{HEADER}\n1,12 kg,1,1\n")
    assert "d.csv, row 2" in refusal(*training("other"))


def test_a_column_need_only_occur_in_some_share(job, tmp_path):
    (folder := tmp_path / "lines").mkdir()
    (folder / "a.jsonl").write_text('{"y": 0, "x": 1, "type": 3}\n')
    (folder / "b.jsonl").write_text('{"y": 1, "x": 1, "more": 3}\n')
    words = "train", job, "--data", folder, "--out", tmp_path / "run"
    assert "no row has a column 'tags.all'" in on(2, *words, status=2)[0].errors
    (folder / "b.jsonl").write_text('{"y": 1, "x": 1, "tags.all": [3]}\n')
    on(2, *words)
