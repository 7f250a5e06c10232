"""Files that are awkward in one way train, without options, as well as easy ones."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from reading import drafted, write

from torchtpuemb.cli import main

NOISE = 0.1
random = np.random.default_rng(0)
X = random.normal(size=3000).round(3)
Y = X + NOISE * random.normal(size=len(X))
BY_HAND = """label { column: "y" regression: true } numeric { columns: "x" } perceptron {}
dense_optimizer { learning_rate: 0.05 } batch_size: 64 epochs: 2"""


def as_csv(path, **columns):
    pyarrow.csv.write_csv(pa.table(columns), path)
    return path


@pytest.mark.parametrize(
    ("center", "scale", "is_drafted"),
    [(300_000, 50_000, True), (3e-4, 5e-5, True), (1.7e9, 10, False), (3e-4, 5e-5, False)],
)
def test_a_quantity_of_any_size_is_learnt_and_given_in_its_own_units(
    train, job, tmp_path, capsys, center, scale, is_drafted
):
    labels = center + scale * Y
    data, run, out = as_csv(tmp_path / "a.csv", y=labels, x=X), tmp_path / "run", tmp_path / "out.csv"
    drafted(data) if is_drafted else job.write_text(BY_HAND)
    assert train(job, "--data", data, out=run)["rmse"] == pytest.approx(scale * NOISE, rel=0.25)
    assert "rmse 0.0000" not in capsys.readouterr().out
    assert main(["evaluate", str(run), "--data", str(data)]) == 0
    rmse = json.loads(capsys.readouterr().out)["rmse"]
    assert main(["predict", str(run), "--data", str(data), "--out", str(out)]) == 0
    errors = pyarrow.csv.read_csv(out)["prediction"].to_numpy() - labels
    assert rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert train(job, "--data", data, "--resume", out=run)["rmse"] == pytest.approx(scale * NOISE, rel=0.25)


def test_a_total_row_that_the_job_does_not_know_is_neither_scored_nor_predicted(train, job, tmp_path, capsys):
    shops, run, out = ["a", "b"] * 50, tmp_path / "run", tmp_path / "out.csv"
    drafted(data := as_csv(tmp_path / "a.csv", shop=shops, y=Y[:100], x=X[:100]))
    rmse = train(job, "--data", data, "--test", data, out=run)["rmse"]
    other = as_csv(tmp_path / "b.csv", shop=[*shops, "Total"], y=[*Y[:100], 500], x=[*X[:100], 500])
    capsys.readouterr()
    assert main(["evaluate", str(run), "--data", str(other)]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out) == {"rmse": pytest.approx(rmse), "scored_rows": 100}
    assert "the row 'Total' is not data" in printed.err
    for options, rows in (([], 100), (["--summary-row", ""], 101)):
        assert (
            main(["predict", str(run), "--data", str(other), "--out", str(out), "--overwrite", *options]) == 0
        )
        assert len(pyarrow.csv.read_csv(out)) == rows


def test_a_wild_label_and_a_wild_input_do_not_spoil_the_model(train, job, tmp_path):
    data = as_csv(tmp_path / "a.csv", y=[1e9, 0, *Y[2:]], x=[0, 1e12, *X[2:]])
    assert "row 2, column 'y'" in drafted(data)[1]
    assert train(job, "--data", data, "--test", as_csv(tmp_path / "b.csv", y=Y, x=X))["rmse"] < 2 * NOISE


def test_a_file_sorted_by_label_or_by_id_trains_as_a_shuffled_one(train, job, tmp_path):
    random = np.random.default_rng(0)
    item = random.integers(100, size=60_000)
    click = (random.random(len(item)) < 0.05 + 0.005 * item).astype(int)
    job.write_text(
        'label { column: "y" } embedding { columns: "item" ids: ROW_NUMBERS rows: 100 dim: 4 } perceptron {} '
        "dense_optimizer { learning_rate: 0.02 } batch_size: 500 shuffle_rows: 4000"
    )
    shuffled, *ordered = (
        train(job, "--data", as_csv(tmp_path / "a.csv", y=click[order], item=item[order]))["log_loss"]
        for order in (np.arange(len(item)), click.argsort(), item.argsort())
    )
    assert ordered == pytest.approx([shuffled] * 2, abs=0.005)


def test_the_hour_and_weekday_of_a_time_are_learnt(train, job, tmp_path):
    hours = np.random.default_rng(0).integers(24 * 70, size=4000)
    times = np.datetime64("2024-01-01T00:10") + hours.astype("timedelta64[h]")  # from a Monday
    is_at_work = (hours // 24 % 7 < 5) & (hours % 24 >= 9) & (hours % 24 < 17)
    drafted(data := as_csv(tmp_path / "a.csv", y=is_at_work, seen=times.astype(str)))
    assert train(job, "--data", data)["auc"] > 0.99


def test_a_libsvm_file_with_ids_and_dense_values_is_learnt(train, job, tmp_path):
    ids = np.random.default_rng(0).integers(10, 40, len(X))
    labels = np.where(X + 2 * (ids % 2) > 1, "+1", "-1")
    lines = (f"{y} 1:{5e4 + 1e3 * x} {i}:1\n" for y, x, i in zip(labels, X, ids, strict=True))
    drafted(data := write(tmp_path / "a", "".join(lines)), "label")
    assert train(job, "--data", data)["auc"] > 0.98


def test_training_refuses_a_file_in_another_encoding_than_the_jobs(job, tmp_path, capsys):
    text = "y,city\n" + "0,Köln\n1,Oslo\n" * 20
    drafted(data := write(tmp_path / "a.csv", text.encode("cp1252")))
    test = write(tmp_path / "b.csv", text)
    assert (
        main(["train", str(job), "--data", str(data), "--test", str(test), "--out", str(tmp_path / "r")]) == 2
    )
    assert "b.csv: this is UTF-8, but input.encoding is cp1252" in capsys.readouterr().err
