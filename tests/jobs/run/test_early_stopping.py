import contextlib
import json
import signal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from small_job import act_at_call, restored

import torchtpuemb as te
from torchtpuemb.cli import main
from torchtpuemb.jobs.job import building, checks
from torchtpuemb.jobs.run import module
from torchtpuemb.jobs.run.folder import Run

# x is learnt slowly, and each row's own id fast, so the test loss falls and then rises.
JOB = """
label { column: "y" } numeric { columns: "x" } embedding { columns: "id" ids: KEYED rows: 200 wide: true }
wide_and_deep {} dense_optimizer { solver: SGD learning_rate: 0.5 momentum: 0.5 } batch_size: 32 seed: 1
table_optimizer { adagrad { initial_accumulator: 1e-6 } learning_rate { constant: 0.15 } }
"""
STOPPING = JOB + "epochs: 20 early_stopping { patience: 2 }"
STEPS = 4  # of an epoch


def write(path, **columns):
    pyarrow.csv.write_csv(pa.table(columns), path)
    return path


@pytest.fixture
def files(tmp_path):
    random, words = np.random.default_rng(0), []
    for name in ("data", "test"):
        x = random.normal(size=32 * STEPS)
        y = (random.random(len(x)) < 1 / (1 + np.exp(-2 * x))).astype(int)
        words += [f"--{name}", str(write(tmp_path / f"{name}.csv", y=y, x=x, id=np.arange(len(x))))]
    return words


def predicted(run, data):
    out = run.with_name("out.csv")
    assert main(["predict", str(run), "--data", str(data), "--out", str(out), "--overwrite"]) == 0
    return pyarrow.csv.read_csv(out)


def test_every_command_uses_the_best_epoch(train, job, files, tmp_path, capsys):
    run, plain, test = tmp_path / "run", tmp_path / "plain", files[-1]
    job.write_text(STOPPING)
    metrics = train(job, *files, out=run)
    losses = pyarrow.csv.read_csv(run / "metrics.csv")["log_loss"].to_numpy()
    best = losses.argmin() + 1
    assert (metrics["best_epoch"], metrics["epochs"], len(losses)) == (best, best + 2, best + 2)
    assert best > 1 and not metrics["is_constant"]

    job.write_text(f"{JOB} epochs: {best}")
    expected = train(job, *files, out=plain)
    assert {name: metrics[name] for name in expected} | {"seconds": expected["seconds"]} == expected
    assert predicted(run, test).equals(predicted(plain, test))
    capsys.readouterr()
    assert main(["evaluate", str(run), "--data", test]) == 0
    assert json.loads(capsys.readouterr().out)["log_loss"] == metrics["log_loss"]
    assert main(["export", str(run), "--out", str(tmp_path / "model.pt2")]) == 0
    rows = pyarrow.csv.read_csv(test)
    inputs = torch.tensor(rows["x"].to_pylist())[:, None], {"wide:id": te.hash_ids(rows["id"].to_pylist())}
    exported = torch.export.load(tmp_path / "model.pt2").module()(*inputs)
    np.testing.assert_allclose(exported.detach().ravel(), predicted(plain, test)[0], rtol=1e-5)
    assert train(job, *files, "--from", run)["log_loss"] == train(job, *files, "--from", plain)["log_loss"]

    train(job, *files, "--overwrite", out=run)
    assert not (run / "best").exists()


def test_a_users_file_beside_an_outdated_best_model_stays(train, job, files, tmp_path):
    job.write_text(STOPPING)
    train(job, *files, out=(run := tmp_path / "run"))
    (notes := run / "best" / "torchtpuemb-notes.txt").write_text("mine")
    job.write_text(JOB)
    train(job, *files, "--overwrite", out=run)
    assert list(notes.parent.iterdir()) == [notes]


def test_a_run_that_is_cut_off_anywhere_ends_as_an_unbroken_one(train, job, files, tmp_path, monkeypatch):
    job.write_text(STOPPING)
    whole = train(job, *files, out=tmp_path / "whole")
    best = whole["best_epoch"]
    cuts = {
        "before the best is copied": (Run, "save_best", best, lambda: 1 / 0),
        "after it is copied": (module, "row_losses", STEPS * best + 1, lambda: 1 / 0),
        "in a worse epoch": (
            module,
            "row_losses",
            STEPS * best + 6,
            lambda: signal.raise_signal(signal.SIGTERM),
        ),
    }
    for name, cut in cuts.items():
        run = tmp_path / name
        with monkeypatch.context() as patch:
            act_at_call(patch, *cut)
            with contextlib.suppress(ZeroDivisionError):
                assert main(["train", str(job), *files, "--out", str(run), "--device", "cpu"]) == 143
        assert not (run / "metrics.json").exists()
        assert predicted(run, files[-1]).equals(predicted(tmp_path / "whole", files[-1]))
        for _ in range(2):  # a run that has stopped early stays as it is
            assert train(job, *files, "--resume", out=run) | {"seconds": whole["seconds"]} == whole
        assert predicted(run, files[-1]).equals(predicted(tmp_path / "whole", files[-1]))
        expected = restored(tmp_path / "whole").state_dict()
        torch.testing.assert_close(restored(run).state_dict(), expected, rtol=0, atol=0)
        assert (run / "metrics.csv").read_text() == (tmp_path / "whole/metrics.csv").read_text()


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_a_draft_on_noise_predicts_a_constant(train, job, tmp_path, classes):
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=(2, 500)) if classes else random.normal(300, 50, (2, 500)).round(2)
    data, test = (
        write(
            tmp_path / f"{number}.csv",
            y=[f"c{label}" for label in own] if classes else own,
            user_id=random.integers(100, size=500),
            **{f"x{column}": random.normal(size=500) for column in range(8)},
        )
        for number, own in enumerate(labels)
    )
    assert main(["init", str(data), "--label", "y", "--out", str(job), "--overwrite"]) == 0
    metrics = train(job, "--data", data, "--test", test, out=tmp_path / "run")
    assert metrics["is_constant"]
    found = np.array(predicted(tmp_path / "run", test).columns).T
    if classes:
        shares = np.bincount(labels[0]) / 500
        assert metrics["log_loss"] == pytest.approx(-np.log(shares[labels[1]]).mean(), rel=1e-6)
        written = [int(name[1]) for name in checks.read_job(job).label.classes][classes == 2 :]
        np.testing.assert_allclose(found, np.tile(shares[written], (500, 1)), rtol=1e-5)
    else:
        assert metrics["rmse"] == pytest.approx(
            np.sqrt(np.mean((labels[1] - labels[0].mean()) ** 2)), rel=1e-6
        )
        np.testing.assert_allclose(found, labels[0].mean(), rtol=1e-6)


@pytest.mark.parametrize("model", ["wide_and_deep", "matrix_factorization", "dlrm", "dcn_v2"])
def test_every_kind_of_model_can_be_a_constant(job, model):
    wide = 'embedding { columns: "a" wide: true rows: 5 initializer { random_normal { stddev: 1 } } }'
    job.write_text(
        f'label {{ column: "y" }} embedding {{ columns: ["a", "b"] rows: 5 dim: 4 '
        f"storage_dtype: 'bfloat16' }} {model} {{}} {wide * (model[0] != 'd')}"
    )
    built = building.build_model(own := checks.read_job(job), torch.device("cpu"))
    building.make_constant(own, built, [0.25])
    ids = dict.fromkeys(built.embeddings.features, torch.arange(5))
    assert built(torch.empty(5, 0), ids).tolist() == [[0.25]] * 5


@pytest.mark.parametrize(("patience", "message"), [(0, "at least 1"), (1, "give a holdout or --test")])
def test_early_stopping_needs_patience_and_unseen_rows(job, files, tmp_path, capsys, patience, message):
    job.write_text(f"{JOB} early_stopping {{ patience: {patience} }}")
    assert main(["train", str(job), *files[:2], "--out", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err


def test_a_run_that_saves_a_worse_epoch_while_it_is_opened_gives_its_best(job, files, tmp_path, monkeypatch):
    run, test = tmp_path / "run", files[-1]
    words = ["train", str(job), *files, "--out", str(run), "--device", "cpu"]
    job.write_text(STOPPING.replace("epochs: 20", "epochs: 1"))
    assert main(words) == 0
    job.write_text(STOPPING)
    with monkeypatch.context() as patch:
        act_at_call(patch, te.checkpoint, "load", 1, lambda: main([*words, "--resume"]))
        meanwhile = predicted(run, test)
    metrics = json.loads((run / "metrics.json").read_text())
    assert 1 < metrics["best_epoch"] < metrics["epochs"]
    assert meanwhile.equals(predicted(run, test))
