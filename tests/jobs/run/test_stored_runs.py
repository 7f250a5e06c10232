"""Runs that each format's commit wrote, against the predictions that it made from them."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest
import torch
from on_ranks import on

import torchtpuemb as te
from torchtpuemb.cli import main

STORED = Path(__file__).parents[2] / "stored" / "format_1" / "jobs"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def train(job, *more):
    assert main(["train", job, "--data", "sales.csv", "--device", "cpu", *more]) == 0


def check_predictions(run, expected):
    assert main(["predict", run, "--data", "sales.csv", "--device", "cpu", "--out", "new.csv"]) == 0
    found, stored = pyarrow.csv.read_csv("new.csv"), pyarrow.csv.read_csv(expected)
    assert found.column_names == stored.column_names
    np.testing.assert_allclose(found[0], stored[0], rtol=1e-4)


@pytest.mark.parametrize("run", ["classifier", "regression", "stopped"])
def test_a_stored_run_predicts_what_it_did(run):
    check_predictions(run, f"{run}.csv")


def test_a_stored_run_resumes_to_the_result_of_an_unbroken_one():
    train("stopped.pbtxt", "--out", "stopped", "--resume")
    check_predictions("stopped", "unbroken.csv")


@pytest.mark.slow
def test_the_ranks_of_a_launch_finish_a_stored_run():
    job, data, run = (Path(name).resolve() for name in ("stopped.pbtxt", "sales.csv", "stopped"))
    assert "2 shards, from step" in on(2, "train", job, "--data", data, "--out", run, "--resume")[0].errors
    train("stopped.pbtxt", "--out", "unbroken")
    found, expected = (json.loads(Path(name, "metrics.json").read_text()) for name in (run, "unbroken"))
    assert all(found[name] == expected[name] for name in ("training_rows", "scored_rows"))


def test_a_run_of_format_2_predicts_what_it_did_and_resumes():
    shutil.copytree(STORED.parents[1] / "format_2" / "jobs", "second")
    check_predictions("second/stopped", "second/stopped.csv")
    os.remove("new.csv")
    train("second/job.pbtxt", "--out", "second/stopped", "--resume")
    check_predictions("second/stopped", "second/unbroken.csv")


def test_a_stored_job_trains_the_same_model():
    train("classifier/job.pbtxt", "--out", "again")
    check_predictions("again", "classifier.csv")


def test_a_stored_run_is_exported():
    assert main(["export", "regression", "--out", "model.pt2"]) == 0
    program = torch.export.load("model.pt2").module()
    price, city = Path("sales.csv").read_text(encoding="utf-8").splitlines()[2].split(";")[2:5:2]
    ids = {"city": te.hash_ids([{"?": "", "7.0": "7"}.get(city, city)], rows=50)}
    first = program(torch.tensor([[(float(price) - 30) / 30]]), ids).item()
    assert first == pytest.approx(pyarrow.csv.read_csv("regression.csv")[0][0].as_py(), rel=1e-4)


def test_a_stored_regression_trains_on_in_its_own_units():
    Path("longer.pbtxt").write_text(Path("regression.pbtxt").read_text().replace("epochs: 3", "epochs: 4"))
    before = json.loads(Path("regression/metrics.json").read_text())["rmse"]
    train("longer.pbtxt", "--out", "regression", "--resume")
    assert json.loads(Path("regression/metrics.json").read_text())["rmse"] < before
