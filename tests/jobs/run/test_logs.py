import csv
import importlib.util

import pytest
from small_job import JOB, act_at_call

from torchtpuemb.cli import main
from torchtpuemb.jobs.run import logs, module, monitor


@pytest.fixture(autouse=True)
def _short_rows(monkeypatch):
    monkeypatch.setattr(logs, "_STEPS_IN_ROW", 2)


def rows_of(run):
    rows = csv.DictReader((run / "metrics.csv").read_text().splitlines())
    return [{name: float(value) for name, value in row.items() if value} for row in rows]


def test_the_log_has_the_loss_every_few_steps_and_the_scores_of_each_epoch(
    train, job, data, tmp_path, monkeypatch
):
    seen, row_losses = [], module.row_losses
    monkeypatch.setattr(module, "row_losses", lambda *given: seen.append(row_losses(*given)) or seen[-1])
    monkeypatch.setenv("SLURM_PROCID", "3")
    metrics = train(job, "--data", data, out=tmp_path / "run")
    rows = rows_of(tmp_path / "run")
    assert [(row["step"], row["epoch"], "auc" in row) for row in rows] == [
        *[(2, 1, False), (4, 1, False), (5, 1, True)],
        *[(7, 2, False), (9, 2, False), (10, 2, True)],
    ]
    assert rows[1]["training_loss"] == pytest.approx((seen[2] + seen[3]).mean().item() / 2)
    assert rows[2]["training_loss"] == pytest.approx(seen[4][:22].mean().item())
    assert (rows[-1]["auc"], rows[-1]["log_loss"]) == (metrics["auc"], metrics["log_loss"])


@pytest.fixture
def resumed(train, job, data, tmp_path, monkeypatch):
    """A run that has logged steps which a crash then lost, and was resumed."""
    job.write_text(JOB.replace("epochs: 2", "epochs: 1"))
    train(job, "--data", data, out=(run := tmp_path / "resumed"))
    job.write_text(JOB.replace("epochs: 2", "epochs: 3"))
    monkeypatch.setattr(monitor, "_LOG_SECONDS", 0)
    act_at_call(monkeypatch, module, "row_losses", 7, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(job, "--data", data, "--resume", out=run)
    assert rows_of(run)[-1]["step"] == 10
    train(job, "--data", data, "--resume", out=run)
    return run


def test_a_resumed_run_has_each_row_once(train, job, data, tmp_path, resumed):
    train(job, "--data", data, out=tmp_path / "whole")
    assert rows_of(resumed) == rows_of(tmp_path / "whole")


@pytest.mark.skipif(not importlib.util.find_spec("tensorboard"), reason="needs tensorboard")
def test_tensorboard_reads_what_the_csv_has(resumed):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(resumed / "tensorboard"), purge_orphaned_data=False).Reload()
    for name in ("training_loss", "auc"):
        expected = [(row["step"], pytest.approx(row[name])) for row in rows_of(resumed) if name in row]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected


def test_a_log_is_replaced_only_with_its_run(train, job, data, tmp_path, monkeypatch, capsys):
    (run := tmp_path / "run").mkdir()
    (run / "metrics.csv").write_text("mine")
    words = ["train", str(job), "--data", str(data), "--out", str(run), "--device", "cpu"]
    assert main(words) == 2
    assert "metrics.csv exists already" in capsys.readouterr().err
    assert main([*words, "--overwrite"]) == 0
    before = rows_of(run)
    monkeypatch.setattr(monitor, "_LOG_SECONDS", 0)
    act_at_call(monkeypatch, module, "row_losses", 7, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main([*words, "--overwrite"])
    assert rows_of(run) == before


def test_a_run_that_crashed_before_its_first_save_is_simply_started_again(
    train, job, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(monitor, "_LOG_SECONDS", 0)
    act_at_call(monkeypatch, module, "row_losses", 7, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(job, "--data", data, out=tmp_path / "run")
    assert len(rows_of(tmp_path / "run")) == 3
    train(job, "--data", data, out=tmp_path / "run")
    assert len(rows_of(tmp_path / "run")) == 6
