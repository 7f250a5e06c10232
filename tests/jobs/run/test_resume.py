import json
import os
import re
import signal
import subprocess
import sys

import pytest
import torch
from small_job import JOB, act_at_call, restored

from torchtpuemb.cli import main
from torchtpuemb.jobs.run import module
from torchtpuemb.jobs.run.metrics import Scorer

# Everything that has to be picked up again: the shuffle, dropout, slots, step counts and a schedule.
STATEFUL = (
    JOB.replace("shuffle_rows: 0", "shuffle_rows: 64 holdout: 0.3")
    .replace("activation: TANH", "dropout: 0.3")
    .replace("stochastic_gradient_descent {}", "adagrad {}")
    .replace("constant: 0.5", "dynamic { tag: 0 }")
    .replace("solver: SGD learning_rate: 0.2", "solver: ADAM learning_rate: 0.01")
) + "dynamic_rate { points: [{ rate: 0.5 }, { step: 9 rate: 0.1 }] }"


def command(job, data, out, *more, device="cpu"):
    return [str(word) for word in ("train", job, "--data", data, "--out", out, "--device", device, *more)]


def outcome(run):
    """The weights and the metrics that a run ended with."""
    metrics = json.loads((run / "metrics.json").read_text())
    return restored(run).state_dict(), {name: metrics[name] for name in ("auc", "log_loss", "training_rows")}


@pytest.mark.parametrize(
    ("owner", "method", "call", "number", "device"),
    [
        pytest.param(module, "row_losses", 2, signal.SIGINT, "cpu", id="Ctrl-C in the first epoch"),
        pytest.param(module, "row_losses", 4, signal.SIGTERM, "cpu", id="in the last step of an epoch"),
        pytest.param(module, "row_losses", 6, signal.SIGTERM, "cpu", id="in the second epoch"),
        pytest.param(Scorer, "add", 3, signal.SIGTERM, "cpu", id="in the last scoring"),
        pytest.param(module, "row_losses", 6, signal.SIGTERM, "xla", id="on XLA", marks=pytest.mark.xla),
    ],
)
def test_a_stopped_run_continues_to_the_same_bits(
    job, data, tmp_path, monkeypatch, capsys, owner, method, call, number, device
):
    job.write_text(STATEFUL)
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert main(command(job, data, whole, device=device)) == 0
    act_at_call(monkeypatch, owner, method, call, lambda: signal.raise_signal(number))
    assert main(command(job, data, broken, device=device)) == 128 + number
    assert re.search(f"stopped by {number.name}; .*--resume", capsys.readouterr().err.splitlines()[-1])
    assert not (broken / "metrics.json").exists()
    assert main(command(job, data, broken, "--resume", device=device)) == 0
    torch.testing.assert_close(outcome(broken), outcome(whole), rtol=0, atol=0)


def test_a_crash_loses_only_the_steps_since_a_timed_checkpoint(job, data, tmp_path, monkeypatch, capsys):
    job.write_text(STATEFUL + "checkpoint_minutes: 1e-9")
    assert main(command(job, data, tmp_path / "whole")) == 0
    act_at_call(monkeypatch, module, "row_losses", 7, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(command(job, data, tmp_path / "broken"))
    assert main(command(job, data, tmp_path / "broken", "--resume")) == 0
    assert "from step 6" in capsys.readouterr().err
    torch.testing.assert_close(outcome(tmp_path / "broken"), outcome(tmp_path / "whole"), rtol=0, atol=0)


def test_a_finished_run_stays_as_it_is_or_goes_on_for_more_epochs(job, data, tmp_path):
    job.write_text(STATEFUL)
    assert main(command(job, data, tmp_path / "whole")) == 0
    job.write_text(STATEFUL.replace("epochs: 2", "epochs: 1"))
    assert main(command(job, data, tmp_path / "longer")) == 0
    job.write_text(STATEFUL)
    for _ in range(2):
        assert main(command(job, data, tmp_path / "longer", "--resume")) == 0
        torch.testing.assert_close(outcome(tmp_path / "longer"), outcome(tmp_path / "whole"), rtol=0, atol=0)


def test_a_run_is_not_resumed_with_another_job_or_other_rows(job, data, tmp_path, capsys):
    def refusal(*more):
        assert main(command(job, data, tmp_path / "run", "--resume", *more)) == 2
        return capsys.readouterr().err

    assert main(command(job, data, tmp_path / "run")) == 0
    job.write_text(JOB.replace("seed: 3", "seed: 4"))
    assert "the job's seed" in refusal()
    job.write_text(JOB.replace("epochs: 2", "epochs: 1"))
    assert "has reached epoch 2" in refusal()
    job.write_text(JOB)
    assert "the same --data and --test" in refusal("--test", data, data)
    data.write_text(data.read_text() + "1,0,0,0\n")
    assert "the same --data and --test" in refusal()


def test_ctrl_c_over_two_processes_leaves_a_checkpoint_that_one_process_continues(job, data, tmp_path):
    text = STATEFUL.replace("dropout: 0.3", "activation: TANH")  # each rank draws its own dropout
    job.write_text(text.replace("epochs: 2", "epochs: 100000"))
    words = [sys.executable, "-m", "torchtpuemb", *command(job, data, tmp_path / "broken", "--shards", 2)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        next(line for line in process.stderr if "epoch 2/" in line)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        errors = process.stderr.read()
    assert process.returncode == 128 + signal.SIGINT
    assert "Traceback" not in errors
    (steps,) = re.findall(r"stopped by SIGINT; step (\d+) is saved", errors)

    job.write_text(text.replace("epochs: 2", f"epochs: {int(steps) // 4 + 2}"))
    assert main(command(job, data, tmp_path / "broken", "--resume")) == 0
    assert main(command(job, data, tmp_path / "whole")) == 0
    torch.testing.assert_close(outcome(tmp_path / "broken"), outcome(tmp_path / "whole"))
