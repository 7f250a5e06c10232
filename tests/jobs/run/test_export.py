import json
import subprocess
import sys

import numpy as np
import pyarrow.csv
import pytest
import torch
from jobs.job.test_recipes import RECIPES, criteo  # noqa: F401
from serving.full_disk import room_for
from small_job import JOB, TAGS, TYPES, X

import torchtpuemb as te
from torchtpuemb.cli import main
from torchtpuemb.jobs import Predictor
from torchtpuemb.jobs.job import checks

NUMBERS = 'label { column: "y" } numeric { columns: "x" } '
TYPE = 'embedding { columns: "type" ids: ROW_NUMBERS rows: 20 dim: 4 } '
BAGS = 'embedding { columns: "tags.all" bags: true ids: ROW_NUMBERS rows: 5 dim: 4 } '
WIDE = 'embedding { columns: "type" wide: true ids: ROW_NUMBERS rows: 20 } '
JOBS = {
    "numbers alone": (NUMBERS + "perceptron { layers { size: 4 dropout: 0.5 } }", []),
    "dlrm": (NUMBERS + TYPE + BAGS + "dlrm { bottom { size: 4 } }", ["type", "tags.all"]),
    "dcn_v2": (NUMBERS.replace('"y"', '"y" classes: ["0", "1", "2"]') + TYPE + "dcn_v2 {}", ["type"]),
    "wide_and_deep": (NUMBERS + BAGS + WIDE + "wide_and_deep {}", ["tags.all", "wide:type"]),
    "matrix_factorization": (
        'label { column: "y" regression: true }' + TYPE + BAGS + WIDE + "matrix_factorization {}",
        ["type", "tags.all", "wide:type"],
    ),
}


def inputs(names, rows, numbers=1):
    bags = te.Bags.from_lists(TAGS[rows])
    types = torch.tensor(TYPES[rows])
    ids = {name: (bags.values, bags.offsets) if "tags" in name else types for name in names}
    return torch.tensor(X[rows, None][:, :numbers], dtype=torch.float32), ids


@pytest.fixture
def exported(train, job, data, tmp_path):
    """Train a job, and return its program's file and what `predict` writes."""

    def run(text, rows=data, training=data):
        job.write_text(text)
        train(job, "--data", training, out=(folder := tmp_path / "run"))
        assert main(["export", str(folder), "--out", str(tmp_path / "model.pt2")]) == 0
        assert main(["predict", str(folder), "--data", str(rows), "--out", str(tmp_path / "out.csv")]) == 0
        columns = pyarrow.csv.read_csv(tmp_path / "out.csv").to_pydict().values()
        return tmp_path / "model.pt2", torch.tensor(list(columns)).T

    return run


@pytest.mark.parametrize("model", JOBS)
def test_the_program_gives_what_predict_does_at_any_batch_size(exported, model):
    text, names = JOBS[model]
    path, predicted = exported(text)
    program, without_tags = torch.export.load(path).module(), TAGS.index([])
    for rows in (slice(None), slice(7, 9), slice(without_tags, without_tags + 1)):
        torch.testing.assert_close(program(*inputs(names, rows, int("numeric" in text))), predicted[rows])


def test_a_keyed_table_is_exported_with_its_keys(exported, tmp_path):
    (tmp_path / "new.csv").write_text("type\n7\nstranger\n12\n")
    text = 'label { column: "y" } embedding { columns: "type" ids: KEYED rows: 99 dim: 4 } perceptron {}'
    path, predicted = exported(text, tmp_path / "new.csv")
    keys = {"type": te.hash_ids([7, "stranger", 12])}
    torch.testing.assert_close(torch.export.load(path).module()(torch.zeros(3, 0), keys), predicted)


def test_weights_vectors_and_a_scaled_label_are_exported(exported, data):
    data.write_text(json.dumps({"label": 5e6, "v": [1.0, 2.0], "tags": [{"id": 3, "weight": 0.5}]}) + "\n")
    data = data.rename(data.with_suffix(".jsonl"))
    text = """label { column: "label" regression: true center: 5e6 scale: 100 }
    numeric { columns: "v" width: 2 }
    embedding { columns: "tags" bags: true weights: AS_GIVEN combiner: "sum" ids: ROW_NUMBERS rows: 5 dim: 4 }
    perceptron {}"""
    path, predicted = exported(text, data, data)
    bags = torch.tensor([3]), torch.tensor([0, 1]), torch.tensor([0.5])
    found = torch.export.load(path).module()(torch.tensor([[1.0, 2.0]]), {"tags": bags})
    assert found.item() == pytest.approx(predicted.item(), abs=0.5)
    assert 1 < abs(found.item() - 5e6) < 1000


SERVER = """
import sys
sys.modules["torchtpuemb"] = None  # importing it is now an error
import torch
files = {"job.pbtxt": ""}
program = torch.export.load(sys.argv[1], extra_files=files).module()
assert "tags.all" in files["job.pbtxt"]
print(program(*torch.load(sys.argv[2])).tolist())
"""


def test_the_program_runs_without_this_library(exported, tmp_path):
    path, predicted = exported(JOB)
    torch.save(inputs(["type", "tags.all"], slice(5)), tmp_path / "inputs.pt")
    printed = subprocess.check_output([sys.executable, "-c", SERVER, path, tmp_path / "inputs.pt"])
    torch.testing.assert_close(torch.tensor(json.loads(printed)), predicted[:5])


def test_quantize_makes_the_file_smaller_and_moves_predictions_little(exported, tmp_path):
    text, names = JOBS["dlrm"]
    path, predicted = exported(text.replace("rows: 20", "rows: 20000").replace(": 4", ": 64"))
    small = tmp_path / "small.pt2"
    assert main(["export", str(tmp_path / "run"), "--out", str(small), "--quantize", "int4"]) == 0
    assert small.stat().st_size < 0.17 * path.stat().st_size
    program = torch.export.load(small).module()
    for rows in (slice(None), slice(7, 8)):
        torch.testing.assert_close(program(*inputs(names, rows)), predicted[rows], rtol=0, atol=0.02)


def test_a_full_disk_is_an_error_and_leaves_nothing(train, job, data, tmp_path, capsys):
    train(job, "--data", data, out=tmp_path / "run")
    with room_for(4000):
        assert main(["export", str(tmp_path / "run"), "--out", str(out := tmp_path / "new/model.pt2")]) == 2
    assert f"cannot write {out}: File too large" in capsys.readouterr().err
    assert list(out.parent.iterdir()) == []


@pytest.mark.slow
def test_int8_keeps_the_auc_of_the_criteo_recipe(train, criteo, tmp_path):  # noqa: F811
    trained = train(RECIPES / "criteo_dlrm.pbtxt", *criteo, out=tmp_path / "run")
    assert (
        main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "model.pt2"), "--quantize", "int8"])
        == 0
    )
    assert (tmp_path / "model.pt2").stat().st_size < 26 * 100_000 * 25
    lines = [line.split("\t") for line in criteo[-1].read_text().splitlines()]
    names = checks.read_job(RECIPES / "criteo_dlrm.pbtxt").input.columns
    columns = dict(zip(names, map(list, zip(*lines, strict=True)), strict=True))
    is_click = np.array(columns.pop("label")) == "1"
    scores = Predictor(tmp_path / "model.pt2").predict(columns)["probability"]
    auc = (scores[is_click, None] > scores[~is_click]).mean()
    assert auc == pytest.approx(trained["auc"], abs=0.001)
