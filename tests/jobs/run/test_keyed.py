import csv
import signal

import pytest
import torch
from small_job import act_at_call, restored

import torchtpuemb as te
from torchtpuemb.cli import main
from torchtpuemb.jobs.run import module

# Each user always gives one label, so only a table without collisions can tell them all apart.
USERS = [str(2**64 - 1 - 2**40 * number) for number in range(64)]
JOB = """
label { column: "y" }
numeric { columns: "x" }
embedding { columns: "user" wide: true ids: KEYED rows: 64 }
wide_and_deep {}
table_optimizer { adagrad { initial_accumulator: 1e-6 } learning_rate { constant: 1 } }
batch_size: 16 epochs: 3
"""


def write_rows(path, users):
    path.write_text("y,x,user\n" + "".join(f"{row % 2},0,{user}\n" for row, user in enumerate(users)))
    return path


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "data.csv", USERS)


@pytest.mark.parametrize(
    ("device", "shards"), [("cpu", 1), ("cpu", 2), pytest.param("xla", 2, marks=pytest.mark.xla)]
)
@pytest.mark.slow
def test_each_value_has_a_row_of_its_own_and_strangers_have_none(train, job, data, tmp_path, device, shards):
    job.write_text(JOB)
    metrics = train(job, "--data", data, "--shards", shards, device=device, out=(run := tmp_path / "run"))
    assert (metrics["accuracy"], metrics["zero_wide_weights"]) == (1, 0)

    rows, out = write_rows(tmp_path / "new.csv", [USERS[0], "stranger", USERS[1]]), tmp_path / "out.csv"
    assert main(["predict", str(run), "--data", str(rows), "--out", str(out), "--device", "cpu"]) == 0
    low, stranger, high = (float(row["probability"]) for row in csv.DictReader(out.read_text().splitlines()))
    assert low < 0.4 and high > 0.6
    assert stranger == pytest.approx(restored(run).mlp(torch.zeros(1, 1)).sigmoid().item(), abs=1e-6)


def test_only_values_seen_often_enough_in_training_are_admitted(train, job, data, tmp_path):
    job.write_text(JOB.replace("epochs: 3", "").replace("rows: 64", "rows: 64 admit_after: 2"))
    seen = write_rows(tmp_path / "seen.csv", USERS[:27] + USERS[:5])
    train(job, "--data", seen, "--test", data, data, out=tmp_path / "run")
    keys = te.retrieve(restored(tmp_path / "run"), table_name="wide:user")["keys"]
    assert sorted(keys.tolist()) == sorted(te.hash_ids(USERS[:5]).tolist())


def test_a_full_table_is_a_one_line_error(job, data, tmp_path, capsys):
    job.write_text(JOB.replace("rows: 64", "rows: 40"))
    assert main(["train", str(job), "--data", str(data), "--out", str(tmp_path / "run")]) == 2
    assert "'wide:user' is full" in capsys.readouterr().err.splitlines()[-1]


def test_a_table_that_evicts_resumes_to_the_same_result(train, job, data, tmp_path, monkeypatch):
    job.write_text(JOB.replace("rows: 64", 'rows: 40 evict: "lru"'))
    whole = train(job, "--data", data)
    act_at_call(monkeypatch, module, "row_losses", 6, lambda: signal.raise_signal(signal.SIGTERM))
    out = tmp_path / "broken"
    assert main(["train", str(job), "--data", str(data), "--out", str(out), "--device", "cpu"]) == 143
    assert train(job, "--data", data, "--resume", out=out)["log_loss"] == whole["log_loss"]
