import gc
import os
import re

import pytest
import torch
from small_job import JOB, ROWS, TAGS, TYPES, X, Y

import torchtpuemb as te
from torchtpuemb import proto
from torchtpuemb.backends.xla import xla
from torchtpuemb.cli import main
from torchtpuemb.jobs.job import building, checks
from torchtpuemb.jobs.run import placement, training
from torchtpuemb.jobs.run.folder import Run
from torchtpuemb.proto.job_pb2 import Job


def plain_pytorch_log_loss(job, table_rates=(0.5,) * 10):
    """Train JOB's model from the same start with nothing but torch."""
    start = building.build_model(checks.read_job(job), torch.device("cpu")).state_dict()
    types, tags, w1, b1, w2, b2 = (value.clone().requires_grad_() for value in start.values())
    optimizer = torch.optim.SGD(
        [{"params": [types, tags], "lr": 0.5}, {"params": [w1, b1, w2, b2], "lr": 0.2, "momentum": 0.5}]
    )

    def loss(row):
        kind = types[TYPES[row]] * float(TYPES[row] >= 0)
        x = torch.cat([torch.tensor([X[row]]).float(), kind, tags[TAGS[row]].sum(0) / max(len(TAGS[row]), 1)])
        logit = w2 @ (w1 @ x + b1).tanh() + b2
        return -(logit if Y[row] else -logit).sigmoid().log()

    for rows, rate in zip(torch.arange(ROWS).split(32) * 2, table_rates, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (sum(map(loss, rows.tolist())) / 32).backward()
        optimizer.step()
    return sum(map(loss, range(ROWS))).item() / ROWS


@pytest.mark.parametrize(
    ("device", "shards"),
    [
        ("cpu", 1),
        ("cpu", 2),
        pytest.param("xla", 1, marks=pytest.mark.xla),
        pytest.param("xla", 4, marks=pytest.mark.xla),
    ],
)
def test_a_job_trains_as_a_plain_pytorch_loop_does(train, job, data, device, shards):
    metrics = train(job, "--data", data, "--shards", shards, device=device)
    assert metrics["log_loss"] == pytest.approx(plain_pytorch_log_loss(job), rel=1e-4)
    assert (metrics["scored_on"], metrics["scored_rows"], metrics["training_rows"]) == (
        "training rows",
        ROWS,
        ROWS,
    )


def test_a_dynamic_rate_runs_in_straight_lines_between_its_points(train, job, data):
    points = "points: [{ step: 1 rate: 1 }, { step: 3 rate: 5 }, { step: 7 rate: 1 }]"
    job.write_text(JOB.replace("constant: 0.5", "dynamic { tag: 4 }") + f"dynamic_rate {{ tag: 4 {points} }}")
    expected = plain_pytorch_log_loss(job, [1, 1, 3, 5, 4, 3, 2, 1, 1, 1])
    assert train(job, "--data", data)["log_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.xla
@pytest.mark.parametrize("label", ["", "regression: true", 'classes: ["0", "1", "2"]'])
def test_a_job_on_xla_has_no_fallbacks_and_more_epochs_cost_no_more_compiles(job, data, tmp_path, label):
    from torch_xla.debug import metrics

    text = JOB.replace('column: "y"', f'column: "y" {label}').replace("solver: SGD", "solver: ADAM")
    compiles = []
    for epochs in (2, 6):
        metrics.clear_counters()
        job.write_text(text.replace("epochs: 2", f"epochs: {epochs}"))
        gc.collect()  # a table that is still alive would make the next one take another size
        before = xla.compiles()
        training.train(checks.read_job(job, Job(device="xla")), [data], [], tmp_path / f"{epochs} epochs")
        compiles.append(xla.compiles() - before)
    assert compiles[1] <= compiles[0]
    assert [name for name in metrics.counter_names() if name.startswith("aten::")] == []


def test_a_run_holds_a_plot_its_weights_and_a_job_that_repeats_it(train, job, data, tmp_path):
    job.write_text(JOB.replace("shuffle_rows: 0", "holdout: 0.3"))
    run = tmp_path / "first"
    first = train(job, "--data", data, out=run)
    assert first["scored_rows"] + first["training_rows"] == ROWS
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")
    model = building.build_model(proto.read(run / "job.pbtxt", Job), torch.device("cpu"))
    start = model.embeddings.tables["type"].weight.detach().clone()
    te.checkpoint.load(run / "checkpoint", model)
    assert not model.embeddings.tables["type"].weight.equal(start)
    assert train(run / "job.pbtxt", "--data", data)["log_loss"] == first["log_loss"]


def test_a_run_is_overwritten_only_when_asked(train, job, data, tmp_path, capsys):
    run = tmp_path / "run"
    run.mkdir()
    (run / "metrics.json").write_text("earlier")
    (run / "notes.txt").write_text("mine")
    assert main(["train", str(job), "--data", str(data), "--out", str(run)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert (run / "metrics.json").read_text() == "earlier"
    assert train(job, "--data", data, "--overwrite", out=run)["auc"] > 0.5
    assert (run / "notes.txt").read_text() == "mine"


def test_a_folder_that_is_being_trained_into_is_refused(job, data, tmp_path, capsys):
    with Run(tmp_path / "run").claimed():
        assert main(["train", str(job), "--data", str(data), "--out", str(tmp_path / "run")]) == 2
    assert "another command is training into" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "arguments", "message"),
    [
        ("", "", ["--test", "nowhere.csv"], "nowhere.csv: no such file"),
        ("", "", ["--shards", "-1"], "--shards must be"),
        ("", "", ["--shards", "3"], "does not divide over 3 shards"),
        ("", "", ["--resume"], "holds no checkpoint"),
        ("perceptron { layers", "dlrm { bottom", ["--shards", "2"], "last bottom layer"),
        ("batch_size", "batchsize", [], "job.pbtxt.*batchsize"),
        ("rows: 20", "rows: 9", [], r"data.csv, row \d+, column 'type'"),
        ("perceptron { layers", "dlrm { bottom", [], "last bottom layer"),
        ("bags: true", 'bags: true combiner: "most"', [], "most"),
        ("constant: 0.5", "dynamic {}", [], r"tags \[0\], but dynamic_rate has \[\]"),
        ("learning_rate { constant: 0.5 }", "", [], "needs learning_rate"),
        ("rows: 20", "rows: 1000000000000", [], r"need 16,000,0[\d,]+ bytes.*use fewer rows"),
        ("size: 8", "size: 1000000 } layers { size: 1000000", [], r"dense layers need 4,000,[\d,]+ bytes"),
        ("constant: 0.5", "constant: -1", [], "-1"),
        ("learning_rate: 0.2", "learning_rate: 1e38", [], "the loss became"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_run(job, data, tmp_path, capsys, old, new, arguments, message):
    job.write_text(JOB.replace(old, new))
    run = tmp_path / "run"
    assert (
        main(["train", str(job), "--data", str(data), "--out", str(run), "--device", "cpu", *arguments]) == 2
    )
    assert re.match(f"torchtpuemb: error: .*{message}", capsys.readouterr().err.splitlines()[-1])
    assert not list(run.glob("*"))


@pytest.mark.xla
def test_a_run_on_xlas_cpu_device_says_so_although_a_tpu_is_attached(monkeypatch):
    device = xla.device()
    monkeypatch.setattr(xla, "has_tpu", lambda: True)
    assert placement.describe(device, 1) == (
        "TPU" if os.environ["PJRT_DEVICE"] == "TPU" else "XLA's CPU device"
    )
