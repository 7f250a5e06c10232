import json
import subprocess
import sys

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from small_job import HEADER, JOB, LINES, ROWS, TAGS, TYPES, X, Y, restored

from torchtpuemb.cli import main

UNLABELLED = [line.partition(",")[2] for line in LINES]


def call(*words):
    return main([str(word) for word in words])


@pytest.fixture
def run(train, job, data, tmp_path):
    # Neither the shuffle, the holdout nor dropout may reach a prediction.
    job.write_text(JOB.replace("shuffle_rows: 0", "holdout: 0.2").replace("TANH", "TANH dropout: 0.2"))
    train(job, "--data", data, out=tmp_path / "run")
    return tmp_path / "run"


def logits_by_hand(run, rows=None):
    types, tags, w1, b1, w2, b2 = (value.numpy() for value in restored(run).state_dict().values())
    inputs = [
        [x, *types[kind] * (kind >= 0), *tags[bag].sum(0) / max(len(bag), 1)]
        for x, kind, bag in rows or zip(X, TYPES, TAGS, strict=True)
    ]
    return np.tanh(np.array(inputs) @ w1.T + b1) @ w2.T + b2


def chances_by_hand(run, rows=None):
    return 1 / (1 + np.exp(-logits_by_hand(run, rows)[:, 0]))


def predicted(run, *arguments, name="out.csv"):
    out = run.parent / name
    assert call("predict", run, "--device", "cpu", "--out", out, "--overwrite", "--data", *arguments) == 0
    return (pyarrow.csv.read_csv if name.endswith(".csv") else pyarrow.parquet.read_table)(out).to_pydict()


def write(path, *lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_predict_writes_a_row_for_each_row_in_order_with_or_without_a_label(run, tmp_path, name):
    first = write(tmp_path / "a.csv", "x,type,tags.all", *UNLABELLED[:41])
    empty = write(tmp_path / "b.csv", HEADER)
    second = write(tmp_path / "c.csv", HEADER, *(f"unknown,{line}" for line in UNLABELLED[41:]))
    expected = {"probability": pytest.approx(chances_by_hand(run), abs=1e-5)}
    assert predicted(run, first, empty, second, name=name) == expected
    assert predicted(run, empty, name=name) == {"probability": []}


def test_a_row_of_missing_values_gets_a_prediction_and_a_blank_line_does_not(run, tmp_path):
    rows = write(tmp_path / "a.csv", "x,type,tags.all", "", ",,", "1,2,3", "  ", " , ,", "")
    missing = (0, -1, [])
    expected = chances_by_hand(run, [missing, (1, 2, [3]), missing])
    assert predicted(run, rows)["probability"] == pytest.approx(expected, abs=1e-5)


def test_a_file_without_a_header_may_lack_the_label_or_be_laid_out_otherwise(train, job, data, tmp_path):
    job.write_text(JOB + 'input { columns: ["y", "x", "type", "tags.all"] }')
    train(job, "--data", data, out=(run := tmp_path / "run"))
    expected = pytest.approx(chances_by_hand(run), abs=1e-5)
    for lines in (LINES, UNLABELLED):
        assert predicted(run, write(tmp_path / "a.csv", *lines))["probability"] == expected
    backwards = write(tmp_path / "a.csv", *(";".join(line.split(",")[::-1]) for line in UNLABELLED))
    layout = "--separator", ";", "--columns", "tags.all", "type", "x"
    assert predicted(run, backwards, *layout)["probability"] == expected


def in_layout(lines, separator, above="", decimal=".", encoding="utf-8"):
    header, *rows = (line.replace(",", separator) for line in lines)
    return "\n".join([above + header, *(row.replace(".", decimal) for row in rows)]).encode(encoding)


BACKWARDS = [",".join(line.split(",")[:0:-1]) for line in [HEADER, *LINES]]
OTHER_FILES = [
    in_layout(BACKWARDS, ","),
    in_layout(BACKWARDS, "\t", "New rows, by type\nx\n\n", ",", "utf-16"),
    in_layout([HEADER, *LINES], ";", "Für x\n", ".", "cp1252"),
    "".join(
        json.dumps({"x": x, "type": int(kind) if kind >= 0 else None, "tags.all": tags}) + "\n"
        for x, kind, tags in zip(X, TYPES, TAGS, strict=True)
    ).encode(),
]


@pytest.mark.parametrize("has_header", [True, False])
def test_predict_finds_each_files_own_layout(train, job, data, tmp_path, has_header):
    columns = "" if has_header else 'columns: ["y", "x", "type", "tags.all"]'
    job.write_text(
        JOB + f'input {{ separator: ";" skip_rows: 1 decimal_comma: true encoding: "cp1252" {columns} }}'
    )
    lines = [HEADER] * has_header + LINES
    data.write_text(
        "Title\n" + "\n".join(lines).replace(",", ";").replace(".", ",").replace("tags,", "tags.")
    )
    train(job, "--data", data, out=(run := tmp_path / "run"))
    (folder := tmp_path / "new").mkdir()
    files = [data.read_bytes(), *OTHER_FILES, *["\n".join(UNLABELLED).encode()] * (not has_header)]
    for number, content in enumerate(files):
        (folder / f"part-{number}").write_bytes(content)
    expected = np.tile(chances_by_hand(run), len(files))
    assert predicted(run, folder)["probability"] == pytest.approx(expected, abs=1e-5)


def test_predict_takes_no_header_for_a_row_and_no_row_for_a_title(train, job, data, tmp_path, capsys):
    names = 'columns: ["user", "item"]'
    job.write_text(
        f'input {{ columns: "y" {names} skip_rows: 1 }} label {{ column: "y" }} perceptron {{}}'
        f"embedding {{ {names} rows: 99 dim: 2 }}"
    )
    train(job, "--data", write(data, "A,B,C", "0,u1,i1", "1,u2,i2"), out=(run := tmp_path / "run"))
    expected = predicted(run, data)
    assert len(expected["probability"]) == 2
    assert predicted(run, write(data, "item,user", "i1,u1", "i2,u2")) == expected
    assert predicted(run, write(data, "0,u1,i1", "1,u2,i2")) == expected
    joined = write(data, "0,u1,i1", "y,user,item", "1,u2,i2")
    assert predicted(run, joined, "--skip-rows", 0) == expected
    for lines, message in [
        (["u1,i1", "u2,i2"], "--skip-rows 0"),
        (["x", "item,shop", "i1,s"], "no column 'user'"),
    ]:
        assert call("predict", run, "--data", write(data, *lines), "--out", tmp_path / "no.csv") == 2
        assert message in capsys.readouterr().err
    assert predicted(run, write(data, "u1,i1", "u2,i2"), "--skip-rows", 0) == expected


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_an_output_that_is_not_finite_is_an_error_that_names_the_row(
    train, job, data, tmp_path, capsys, command
):
    job.write_text(JOB.replace("perceptron { layers { size: 8 activation: TANH } }", "dcn_v2 {}"))
    train(job, "--data", data, out=(run := tmp_path / "run"))
    capsys.readouterr()
    out = ["--out", tmp_path / "out.csv"] * (command == "predict")
    assert call(command, run, "--data", write(data, HEADER, *LINES[:40], "1,1e30,1,1"), *out) == 2
    printed, errors = capsys.readouterr()
    assert (printed, "data row 41 is not finite" in errors, (tmp_path / "out.csv").exists()) == (
        "",
        True,
        False,
    )


def test_quantities_and_several_classes_have_their_own_columns(train, job, data, tmp_path):
    job.write_text(JOB.replace('column: "y"', 'column: "y" regression: true'))
    train(job, "--data", data, out=(run := tmp_path / "quantity"))
    assert predicted(run, data) == {"prediction": pytest.approx(logits_by_hand(run)[:, 0], abs=1e-5)}

    job.write_text(JOB.replace('column: "y"', 'column: "y" classes: ["1", "=2+2", "0"]'))
    train(job, "--data", data, out=(run := tmp_path / "classes"))
    columns, odds = predicted(run, data), np.exp(logits_by_hand(run))
    assert list(columns) == ["probability_1", "probability_=2+2", "probability_0"]
    np.testing.assert_allclose(list(columns.values()), odds.T / odds.sum(1), atol=1e-5)


@pytest.mark.parametrize(("device", "shards"), [("cpu", 2), pytest.param("xla", 3, marks=pytest.mark.xla)])
@pytest.mark.slow
def test_a_run_predicts_the_same_on_other_shards(run, data, tmp_path, device, shards):
    where = ["--device", device, "--shards", str(shards), "--out", tmp_path / "out.csv", "--keep", "x"]
    subprocess.run([sys.executable, "-m", "torchtpuemb", "predict", run, "--data", data, *where], check=True)
    found = pyarrow.csv.read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(found["probability"], chances_by_hand(run), atol=1e-5)
    np.testing.assert_array_equal(found["x"], X)


def test_predictions_replace_a_file_only_when_asked_and_only_when_complete(run, data, tmp_path, capsys):
    out = write(tmp_path / "out.csv", "mine")
    assert call("predict", run, "--data", data, "--out", out) == 2
    assert "--overwrite" in capsys.readouterr().err
    late_mistake = write(tmp_path / "bad.csv", HEADER, *LINES * 1200, "1,2,99,3")
    before = set(tmp_path.iterdir())
    assert call("predict", run, "--data", late_mistake, "--out", out, "--overwrite") == 2
    assert f"row {ROWS * 1200 + 2}, column 'type'" in capsys.readouterr().err
    assert (out.read_text(), set(tmp_path.iterdir())) == ("mine\n", before)


def test_evaluate_scores_every_row_of_the_files(run, data, capsys):
    capsys.readouterr()
    assert call("evaluate", run, "--data", data) == 0
    chances = chances_by_hand(run)
    assert json.loads(capsys.readouterr().out) == pytest.approx(
        {
            "auc": (chances[Y == 1, None] > chances[Y == 0]).mean(),
            "log_loss": -np.log(np.where(Y, chances, 1 - chances)).mean(),
            "accuracy": ((chances > 0.5) == Y).mean(),
            "scored_rows": ROWS,
        },
        rel=1e-5,
    )


@pytest.mark.slow
def test_evaluating_over_processes_prints_nothing_but_the_same_json(run, data, capfd):
    printed = []
    for shards in (1, 2):
        capfd.readouterr()
        assert call("evaluate", run, "--data", data, "--device", "cpu", "--shards", shards) == 0
        printed.append(json.loads(capfd.readouterr().out))
    assert printed[1] == pytest.approx(printed[0])


def test_a_folder_without_a_sound_checkpoint_is_a_one_line_error(run, data, tmp_path, capsys):
    assert call("evaluate", tmp_path, "--data", data) == 2
    assert "holds no checkpoint" in capsys.readouterr().err
    (tensors,) = run.glob("checkpoint/*.safetensors")
    tensors.write_bytes(tensors.read_bytes()[:-1])
    assert call("evaluate", run, "--data", data) == 2
    assert tensors.name in capsys.readouterr().err.splitlines()[-1]
