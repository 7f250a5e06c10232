import json
import re

import numpy as np
import pytest
from reading import drafted, read, refusal
from small_job import HEADER, JOB, LINES, ROWS

import torchtpuemb as te
from torchtpuemb.cli import main
from torchtpuemb.jobs.job import spec
from torchtpuemb.proto.job_pb2 import Job

COUNTS = np.random.default_rng(1).integers(4, size=ROWS)
WEIGHTED = JOB.replace('column: "y"', 'column: "y" weight_column: "w"')


def weighted(path, weights=COUNTS):
    path.write_text(
        f"w,{HEADER}\n" + "".join(f"{w},{line}\n" for w, line in zip(weights, LINES, strict=True))
    )
    return path


@pytest.mark.parametrize("kind", ["", "regression: true", 'classes: ["0", "1", "2"]'])
def test_a_weight_counts_as_so_many_copies_of_its_row(train, job, data, tmp_path, capsys, kind):
    def write_job(text):  # an epoch is one step
        job.write_text(text.replace('"y"', f'"y" {kind}').replace("batch_size: 32", "batch_size: 256"))

    copies = tmp_path / "copies.csv"
    copies.write_text("\n".join([HEADER, *np.repeat(LINES, COUNTS), ""]))
    write_job(JOB)
    expected = train(job, "--data", copies, out=tmp_path / "plain")
    write_job(WEIGHTED)
    run, rows = tmp_path / "run", weighted(tmp_path / "weighted.csv")
    found = train(job, "--data", rows, out=run)
    capsys.readouterr()
    assert main(["evaluate", str(run), "--data", str(rows)]) == 0
    evaluated = json.loads(capsys.readouterr().out)
    assert evaluated.pop("scored_rows") == found["scored_rows"] == ROWS
    for name in evaluated:
        assert found[name] == evaluated[name] == pytest.approx(expected[name], rel=1e-5)
    logs = [
        np.genfromtxt(own / "metrics.csv", delimiter=",", skip_header=1) for own in (run, tmp_path / "plain")
    ]
    np.testing.assert_allclose(*logs, rtol=1e-5)

    assert main(["predict", str(run), "--data", str(data), "--out", str(tmp_path / "out.csv")]) == 0
    assert len((tmp_path / "out.csv").read_text().splitlines()) == ROWS + 1
    assert main(["evaluate", str(run), "--data", str(data)]) == 2
    assert "no column 'w'" in capsys.readouterr().err


@pytest.mark.parametrize("weight", ["-1", "", "nan", "inf", "1e39", "heavy"])
def test_a_bad_weight_is_an_error_that_names_its_row(job, tmp_path, capsys, weight):
    job.write_text(WEIGHTED)
    data = weighted(tmp_path / "a.csv", [*COUNTS[:40], weight, *COUNTS[41:]])
    assert main(["train", str(job), "--data", str(data), "--out", str(tmp_path / "run")]) == 2
    assert "a.csv, row 42, column 'w'" in capsys.readouterr().err


def test_whole_batches_may_have_no_weight_but_not_all_rows(train, job, tmp_path, capsys):
    job.write_text(WEIGHTED)
    some, none = (
        weighted(tmp_path / "some.csv", np.arange(ROWS) // 64),
        weighted(tmp_path / "none.csv", COUNTS * 0),
    )
    assert train(job, "--data", some)["auc"] > 0.5
    for data, test, action in ((none, some, "train on"), (some, none, "score")):
        assert (
            main(
                ["train", str(job), "--data", str(data), "--test", str(test), "--out", str(tmp_path / action)]
            )
            == 2
        )
        assert re.search(f"every row to {action} has 0 in 'w'", capsys.readouterr().err)


def test_a_draft_weighs_its_rows_and_predicts_for_files_without_a_header_or_weights(tmp_path, capsys):
    def run(command, *arguments):
        return main([command, *map(str, arguments)])

    def without(*names):
        kept = [[value for name, value in zip("waby", row, strict=True) if name not in names] for row in rows]
        (path := tmp_path / f"rows{''.join(names)}.csv").write_text(
            "".join(",".join(row) + "\n" for row in kept)
        )
        return path

    def predict(*names, options=()):
        out = tmp_path / "out.csv"
        code = run(
            "predict", tmp_path / "run", "--data", without(*names), "--out", out, "--overwrite", *options
        )
        return code or out.read_text()

    rows = [[str(1 + n % 3), f"a{n % 4}", str(n % 7 / 2), str(n % 2)] for n in range(200)]
    job = tmp_path / "job.pbtxt"
    assert run("init", without(), "--label", "y", "--weight", "w", "--columns", *"waby", "--out", job) == 0
    drafted = te.proto.read(job, Job)
    assert (drafted.label.weight_column, spec.input_columns(drafted)) == ("w", ["b", "a"])
    assert run("train", job, "--data", without(), "--out", tmp_path / "run") == 0
    assert predict() == predict("w", "y") == predict("w", options=["--columns", *"aby"]) != 2
    assert predict("w") == 2 and "may be 'y' or 'w'" in capsys.readouterr().err


@pytest.mark.parametrize(("spelling", "total"), [("{},5", ""), ("{},5 h", "Total;75;\n"), ("$ {}.50", "")])
def test_a_draft_finds_how_the_weights_are_spelt(tmp_path, spelling, total):
    lines = "".join(f"{spelling.format(count)};{n % 2};a{n % 5}\n" for n, count in enumerate(COUNTS))
    (path := tmp_path / "rows.csv").write_text(f"Time;y;x\n{lines}{total}")
    job, _ = drafted(path, "y", "--weight", "time")
    assert spec.input_columns(job) == ["x"]
    assert [weight for _, weight, _ in read(job, path)] == list(COUNTS + 0.5)


def test_init_names_a_bad_weight(tmp_path):
    rows = weighted(tmp_path / "a.csv", [*COUNTS[:40], "heavy", *COUNTS[41:]])
    assert "a.csv, row 42, column 'w'" in refusal(rows, "y", "--weight", "w")
