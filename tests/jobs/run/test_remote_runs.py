"""Runs whose folder and job file are in a bucket."""

import json
import time

import pytest
import torch
from small_job import JOB, act_at_call, restored

from torchtpuemb._paths import as_path
from torchtpuemb.cli import main
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.run import claims, module
from torchtpuemb.jobs.run.folder import Run

LARGE = JOB.replace("rows: 20", "rows: 200000")  # 3.2 MB, of which few rows are trained
EVERY_STEP = "checkpoint_minutes: 1e-9"


def command(job, data, out, *more):
    return [str(word) for word in ("train", job, "--data", data, "--out", out, "--device", "cpu", *more)]


def names_in(folder):
    return sorted(path.name for path in as_path(folder).iterdir() if path.name != "tensorboard")


def test_a_run_in_a_bucket_is_a_local_one_and_the_next_starts_from_it(
    job, data, tmp_path, bucket, monkeypatch
):
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    text = JOB + "holdout: 0.3 early_stopping {}"
    for root in (bucket, tmp_path):
        as_path(f"{root}/job.pbtxt").write_text(text)
        assert main(command(f"{root}/job.pbtxt", data, f"{root}/first")) == 0
        assert main(command(f"{root}/job.pbtxt", data, f"{root}/second", "--from", f"{root}/first")) == 0
    remote, local = as_path(f"{bucket}/second"), tmp_path / "second"
    torch.testing.assert_close(restored(remote).state_dict(), restored(local).state_dict(), rtol=0, atol=0)
    assert names_in(remote) == names_in(local)
    for name in ("metrics.csv", "job.pbtxt", "curves.png"):
        assert (remote / name).read_bytes() == (local / name).read_bytes()
    assert main(command(job, data, remote)) == 2
    assert not list(empty.iterdir())


def test_periodic_saves_send_what_changed(job, data, bucket, s3_server):
    job.write_text(LARGE.replace("epochs: 2", EVERY_STEP))
    assert main(command(job, data, f"{bucket}/run")) == 0
    assert 3.2e6 < s3_server.sent < 2 * 3.2e6  # 11 saves


@pytest.mark.parametrize("cut_after", [3000, 9000])
def test_a_run_whose_connection_is_cut_in_a_save_is_resumed(
    job, data, tmp_path, bucket, s3_server, monkeypatch, capsys, cut_after
):
    def cut():
        s3_server.cut_at = s3_server.sent + cut_after

    assert main(command(job, data, tmp_path / "whole")) == 0
    job.write_text(JOB + EVERY_STEP)
    act_at_call(monkeypatch, module, "row_losses", 3, cut)
    run = f"{bucket}/run"
    assert main(command(job, data, run)) == 2
    assert run in capsys.readouterr().err.splitlines()[-1]
    s3_server.reset()
    assert names_in(run)[0].endswith(".claim")  # as a machine leaves it that is taken away

    job.write_text(JOB)
    assert main(command(job, data, run, "--resume")) == 0
    assert "from step 2" in capsys.readouterr().err
    expected = restored(tmp_path / "whole").state_dict()
    torch.testing.assert_close(restored(as_path(run)).state_dict(), expected, rtol=0, atol=0)
    assert as_path(f"{run}/metrics.csv").read_bytes() == (tmp_path / "whole/metrics.csv").read_bytes()
    assert names_in(run) == names_in(tmp_path / "whole")


def test_a_command_that_has_been_taken_over_saves_nothing_more(job, data, bucket, monkeypatch, capsys):
    run = f"{bucket}/run"
    other = job.with_name("other.pbtxt")
    other.write_text(JOB.replace("seed: 3", "seed: 4"))

    def start_another():
        assert main(command(other, data, run)) == 2
        assert "another command is training into" in capsys.readouterr().err
        assert main(command(other, data, run, "--overwrite")) == 0

    act_at_call(monkeypatch, module, "row_losses", 2, start_another)
    assert main(command(job, data, run)) == 2
    assert "another command has taken over" in capsys.readouterr().err
    assert Run(as_path(run)).job().seed == 4
    assert json.loads(as_path(f"{run}/metrics.json").read_text())["training_rows"]


def test_a_claim_lasts_while_its_command_lives_and_then_lapses(monkeypatch, tmp_path):
    folder = as_path(f"memory://{tmp_path.name}/run")
    monkeypatch.setattr(claims, "_RENEWAL_SECONDS", 0.01)
    with claims.Claim(folder).held(takes_over=False):
        (path,) = folder.iterdir()
        path.write_text("0")
        deadline = time.monotonic() + 30
        while path.read_text() in ("", "0") and time.monotonic() < deadline:
            time.sleep(0.01)
        with pytest.raises(JobError, match="another command"), claims.Claim(folder).held(takes_over=False):
            pass
    path.write_text(repr(time.time() - 121))
    with claims.Claim(folder).held(takes_over=False):
        assert not path.exists()


def test_a_folder_that_cannot_be_used_is_reported_before_training(job, data, bucket, capsys):
    for out, message in ((f"{bucket}-absent/run", "-absent"), ("nowhere://a/run", "not a URL")):
        try:
            assert main(command(job, data, out)) == 2
        except SystemExit as exit:
            assert exit.code == 2
        errors = capsys.readouterr().err
        assert (message in errors, "Training" in errors) == (True, False)
    assert main(command(job, data, f"{bucket}/run", "--from", f"{bucket}/absent")) == 2
    assert "absent holds no checkpoint" in capsys.readouterr().err
    assert not as_path(f"{bucket}-absent").exists()
