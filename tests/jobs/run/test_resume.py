import json
import os
import re
import signal
import subprocess
import sys

import pytest
import torch
from small_job import HEADER, JOB, LINES, act_at_call, restored

import torchtpuemb as te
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


@pytest.mark.slow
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


UNSHUFFLED = STATEFUL.replace("shuffle_rows: 64 holdout: 0.3", "shuffle_rows: 0")


def spoil(path, line, text):
    path.write_text("\n".join([HEADER, *LINES[:line], text, *LINES[line + 1 :], ""]))


@pytest.mark.parametrize("spoilt", ["--data", "--test"])
def test_a_bad_row_is_found_before_training(job, data, tmp_path, small_blocks, capsys, spoilt):
    small_blocks(100)
    job.write_text(STATEFUL)
    spoil(bad := tmp_path / "bad.csv", 149, "1,12 kg,1,1")
    assert main(command(job, data, tmp_path / "run", spoilt, bad)) == 2
    errors = capsys.readouterr().err
    assert ("bad.csv, row 151, column 'x'" in errors, "epoch 1" in errors) == (True, False)


@pytest.mark.parametrize(
    ("mending", "device"), [("row", "cpu"), ("job", "cpu"), pytest.param("row", "xla", marks=pytest.mark.xla)]
)
def test_training_up_to_a_bad_row_is_saved_and_continues_once_it_is_mended(
    job, data, tmp_path, small_blocks, capsys, mending, device
):
    small_blocks(100)
    job.write_text(UNSHUFFLED)
    spoil(data, 140, "1,,1,1")
    assert main(command(job, data, tmp_path / "whole", device=device)) == 0
    spoil(data, 140, "1,unknown,1,1")
    assert main(command(job, data, tmp_path / "broken", device=device)) == 2
    assert re.search(r"row 142, column 'x'.* Step [34] is saved.*--resume", capsys.readouterr().err)
    if mending == "row":
        spoil(data, 140, "1,,1,1")
    else:
        job.write_text(UNSHUFFLED + 'input { missing: "unknown" }')
    assert main(command(job, data, tmp_path / "broken", "--resume", "--data", data, device=device)) == 2
    assert main(command(job, data, tmp_path / "broken", "--resume", device=device)) == 0
    torch.testing.assert_close(outcome(tmp_path / "broken"), outcome(tmp_path / "whole"), rtol=0, atol=0)


def test_a_test_file_that_goes_bad_while_training_costs_no_step(job, data, tmp_path, monkeypatch, capsys):
    job.write_text(STATEFUL)
    spoil(test := tmp_path / "test.csv", 0, LINES[0])
    assert main(command(job, data, tmp_path / "whole", "--test", test)) == 0
    act_at_call(monkeypatch, module, "row_losses", 2, lambda: spoil(test, 99, "Total,1,1,1"))
    assert main(command(job, data, tmp_path / "broken", "--test", test)) == 2
    assert "Step 5 is saved" in capsys.readouterr().err
    spoil(test, 0, LINES[0])
    assert main(command(job, data, tmp_path / "broken", "--test", test, "--resume")) == 0
    torch.testing.assert_close(outcome(tmp_path / "broken"), outcome(tmp_path / "whole"), rtol=0, atol=0)


def test_a_resumed_run_that_finds_a_bad_test_row_can_be_mended(job, data, tmp_path, small_blocks, capsys):
    small_blocks(100)
    spoil(test := tmp_path / "test.csv", 149, "1,1,1,1")
    words = command(job, data, tmp_path / "run", "--test", test)
    assert main(words) == 0
    job.write_text(JOB.replace("epochs: 2", "epochs: 3"))
    spoil(test, 149, "1,x,1,1")
    assert main([*words, "--resume"]) == 2
    spoil(test, 149, "1,1.5,1,1")
    assert main([*words, "--resume"]) == 0
    assert "from step 10" in capsys.readouterr().err


@pytest.mark.parametrize("wild", ["1e15", "1e30"])
def test_a_diverging_step_never_replaces_the_checkpoint(job, data, tmp_path, capsys, wild):
    job.write_text(
        'label { column: "y" regression: true } numeric { columns: "x" } perceptron { layers { size: 8 } } '
        "dense_optimizer { solver: SGD } batch_size: 32 shuffle_rows: 0 checkpoint_minutes: 1e-9"
    )
    spoil(data, 70, f"1,{wild},1,1")
    assert main(command(job, data, tmp_path / "run")) == 2
    assert "lower the learning rates" in capsys.readouterr().err
    assert max(weight.abs().max() for weight in restored(tmp_path / "run").parameters()) < 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=pytest.mark.xla)])
def test_a_table_with_a_row_that_is_not_finite_is_never_saved(
    job, data, tmp_path, monkeypatch, capsys, device
):
    def spoil_an_unused_row(self):
        state = te.retrieve(self.model, table_name="type")
        state["parameters"][25] = torch.nan
        te.load(self.model, None, state, table_name="type")

    job.write_text(JOB.replace("rows: 20", "rows: 30"))
    assert main(command(job, data, tmp_path / "run")) == 0
    before = restored(tmp_path / "run").state_dict()
    monkeypatch.setattr("torchtpuemb.storage.span._CHUNK_BYTES", 160)
    monkeypatch.setattr(module.TrainingModule, "on_train_start", spoil_an_unused_row)
    assert main(command(job, data, tmp_path / "run", "--overwrite", device=device)) == 2
    assert "the weights overflowed" in capsys.readouterr().err
    torch.testing.assert_close(restored(tmp_path / "run").state_dict(), before, rtol=0, atol=0)
