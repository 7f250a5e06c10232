"""`Predictor` against what the `predict` command writes for the same rows in a file."""

import datetime
import decimal
import json
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from every_column import CHOICES, command, draw, trained, write_csv, written
from torch import nn

from torchtpuemb._paths import as_path
from torchtpuemb.jobs import Predictor
from torchtpuemb.jobs.run import exporting
from torchtpuemb.jobs.run import predictor as predictor_module
from torchtpuemb.jobs.run.stored import StoredRun

ROOT = Path(__file__).parents[3]
STORED = ROOT / "tests" / "stored"
SMALL = 'numeric { columns: "price" log: true } embedding { columns: "city" rows: 9 dim: 2 } perceptron {}'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("every"))


@pytest.fixture(scope="module")
def exported(run):
    command("export", run, "--out", run.with_name("model.pt2"))
    return run.with_name("model.pt2")


@pytest.fixture(scope="module")
def predictor(run):
    return Predictor(run)


def check_same(found, expected, rows=slice(None)):
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values[rows], rtol=2e-6, atol=2e-7, strict=True)


def typed_table():
    """Arrow's own types, in several pieces."""
    noon, night = datetime.datetime(2024, 1, 31, 12, 45), datetime.datetime(2024, 6, 2, 23, 5)
    table = pa.table(
        {
            "price": pa.array([decimal.Decimal("3.50"), None, decimal.Decimal("-2")]),
            "count": pa.array([7, None, 200], pa.uint8()),
            "cost": pa.array([1.125, float("nan"), None], pa.float32()),
            "when": pa.array([noon, None, night], pa.timestamp("us", "Asia/Tokyo")),
            "stamp": [20240131124500.0, None, 20240602230500.0],
            "vector": pa.array([[0.5, 1.5], [0, 0], [1, -2]], pa.list_(pa.float32(), 2)),
            "CITY ": pa.array(["Zürich", None, " 7.0"]).dictionary_encode(),
            "shop": [12.0, float("nan"), -3.0],
            "user": pa.array([2**64 - 1, 5, 2**63 + 1], pa.uint64()),
            "kind": [8.0, float("nan"), None],
            "tags": pa.array([{"t1": 2.5, "t2": -4}, None, {}], pa.map_(pa.string(), pa.float64())),
            "words": pa.array([["a", None], [], None], pa.large_list(pa.large_string())),
            "unused": [{"a": 1}] * 3,
        }
    )
    return pa.concat_tables([table, table[::-1]])


def test_values_of_any_types_give_what_their_texts_do_in_a_file(run, predictor, tmp_path):
    draws = [draw(count, seed) for seed, count in enumerate([300, *[1, 2, 3, 9] * 25])]
    texts = {name: [text for own, _ in draws for text in own[name]] for name in CHOICES}
    expected, start = written(run, write_csv(tmp_path / "rows.csv", texts)), 0
    assert len(np.unique(expected["probability"])) > 600
    check_same(predictor.predict(texts), expected)
    for _, values in draws:
        check_same(predictor.predict(values), expected, slice(start, start := start + len(values["city"])))


def test_an_arrow_table_gives_what_its_parquet_file_does(run, predictor, tmp_path):
    pq.write_table(table := typed_table(), tmp_path / "rows.parquet")
    expected = written(run, tmp_path / "rows.parquet")
    for rows in (table, table.combine_chunks().to_batches()[0], table.to_pydict()):
        check_same(predictor.predict(rows), expected)
    check_same(predictor.predict(dict(zip(table.column_names, table.columns, strict=True))), expected)
    for row in range(len(table)):
        check_same(predictor.predict(table[row : row + 1]), expected, slice(row, row + 1))


def test_a_dataframe_gives_what_its_file_does(run, predictor, tmp_path):
    pandas = pytest.importorskip("pandas")
    pq.write_table(table := typed_table(), tmp_path / "rows.parquet")
    plain, (texts, values) = table.to_pandas(), draw(12)
    mixed = pandas.DataFrame({name: pandas.Series(own, dtype=object) for name, own in values.items()})
    of_text = written(run, write_csv(tmp_path / "rows.csv", texts))
    of_table = written(run, tmp_path / "rows.parquet")
    for frame, expected in [
        (plain, of_table),
        (plain.convert_dtypes(), of_table),
        (plain.astype(object).where(plain.notna(), pandas.NA), of_table),
        (table.to_pandas(types_mapper=pandas.ArrowDtype), of_table),
        (mixed.set_index(np.arange(12)[::-1]), of_text),
        (mixed.astype({"city": "category", "user": "category"}), of_text),
        (pandas.read_csv(tmp_path / "rows.csv", dtype=str, keep_default_na=False), of_text),
    ]:
        check_same(predictor.predict(frame), expected)
        for row in range(len(frame)):
            check_same(predictor.predict(frame.iloc[row : row + 1]), expected, slice(row, row + 1))


def test_one_row_of_a_dataframe_of_numbers_keeps_its_long_id(predictor):
    pandas = pytest.importorskip("pandas")
    row = {name: [float("nan")] for name in CHOICES} | {"user": [2**53 + 1]}
    check_same(predictor.predict(pandas.DataFrame(row)), predictor.predict(row))
    assert predictor.predict(row) != predictor.predict(row | {"user": [2**53]})


def test_arrays_tensors_and_their_items_are_read_as_lists_are(predictor):
    rows = {name: [None, None] for name in CHOICES}
    days = np.array(["2024-03-01", "NaT"], "datetime64[D]")
    for name, values, same in [
        ("vector", np.array([[0.5, 1.5], [1, -2]], np.float32), [[0.5, 1.5], [1, -2]]),
        ("vector", torch.tensor([[0.5, 1.5], [1, -2]], requires_grad=True), [[0.5, 1.5], [1, -2]]),
        ("user", np.array([2**64 - 1, 5], np.uint64), [2**64 - 1, 5]),
        ("city", np.array(["Zürich", "NA"]), ["Zürich", "NA"]),
        ("kind", torch.tensor([8, 0]), [8, 0]),
        ("kind", range(2), [0, 1]),
        ("price", np.ma.array([3.5, 1], mask=[False, True]), [3.5, None]),
        ("price", (decimal.Decimal("3.5"), decimal.Decimal("NaN")), [3.5, None]),
        ("price", (datetime.timedelta(seconds=3.5), "2"), [3.5, 2]),
        ("tags", np.array([[4, 9], [9, 9]]), ["4|9", "9|9"]),
        *(("when", days.astype(f"M8[{unit}]"), ["2024-03-01", None]) for unit in ("D", "h", "ns")),
    ]:
        for given in (values, list(values)):
            check_same(predictor.predict(rows | {name: given}), predictor.predict(rows | {name: same}))


@pytest.mark.parametrize(
    ("label", "labels"),
    [
        ('classes: ["no", "yes"]', ("no", "yes")),
        ('classes: ["a", "b", "c"]', ("a", "b", "c")),
        ("regression: true", ("1", "2.5")),
        ("regression: true", ("5000000", "5000100")),
    ],
)
def test_every_kind_of_label_has_the_columns_and_types_that_predict_writes(tmp_path, label, labels):
    run = trained(tmp_path, f'label {{ column: "y" {label} }}', labels, SMALL)
    (texts, values), predictor = draw(20), Predictor(str(run))
    expected = written(run, write_csv(tmp_path / "rows.csv", texts))
    check_same(predictor.predict(values), expected)
    check_same(predictor.predict({"price": [], "city": []}), expected, slice(0))
    assert predictor.columns == ["price", "city"]


def test_fields_of_structs_and_keys_of_dicts_are_columns(tmp_path):
    (tmp_path / "job.pbtxt").write_text('label { column: "y" }' + SMALL.replace('"price', '"a.b.price'))
    rows = [{"y": 0, "city": "x", "a": {"b": {"price": 3.5}}}, {"y": 1, "city": "y", "a": None}]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command("train", tmp_path / "job.pbtxt", "--data", data, "--out", tmp_path / "run", "--device", "cpu")
    expected, predictor = written(tmp_path / "run", data), Predictor(tmp_path / "run")
    check_same(predictor.predict(table := pa.Table.from_pylist(rows)), expected)
    check_same(predictor.predict(table.to_pydict()), expected)
    check_same(predictor.predict(table[1:].to_pydict()), expected, slice(1, 2))
    with pytest.raises(ValueError, match=r"no column 'a\.b\.price'"):
        predictor.predict({"city": ["x"], "a": [3.5]})


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("count", "many", "'many' is not a number"),
        ("count", float("inf"), "inf"),
        ("cost", "3 kg", "'3 kg' is not a number"),
        ("shop", 1.5, "1.5 is a float that holds no exact id"),
        ("user", 2.0**60, "is a float that holds no exact id"),
        ("user", np.float32(2**25), "is a float that holds no exact id"),
        ("user", object(), "is not a text, number"),
        ("city", "\ud800", "is not a text, number"),
        ("city", ["a", "b"], "is a list"),
        ("kind", 9, "is not a row number"),
        ("when", "soon", "'soon' is not a time"),
        ("vector", [1, 2, 3], "is not a list of 2 numbers"),
        ("vector", [[1], [2]], "is inside a list"),
        ("tags", [3, 1.5], "1.5 is a float"),
        ("tags", {"t1": "heavy"}, "'heavy' is not a number"),
        ("words", {"a": 2}, "has a weight"),
    ],
)
def test_a_bad_value_is_named_with_its_row_and_column(predictor, monkeypatch, name, value, problem):
    monkeypatch.setattr(predictor_module, "_ROWS_AT_ONCE", 1)
    texts, mixed = draw(40)
    for rows in (texts, mixed, {name: [None] * 40 for name in CHOICES}):
        rows[name][35] = value
        with pytest.raises(
            ValueError, match=rf"^row 36 \(index 35\), column '{name}': .*{re.escape(problem)}"
        ):
            predictor.predict(rows)


def test_rows_of_the_wrong_shape_are_refused(predictor):
    rows = draw(2)[0]
    for wrong, problem in [
        ({name: rows[name] for name in list(rows)[1:]}, "there is no column 'price' among 'count'"),
        (rows | {"city": ["a"]}, "column 'city' has 1 values, but 'price' has 2"),
        (rows | {"city": "ab"}, "column 'city' must be a list"),
        (rows | {"city": {"a", "b"}}, "column 'city' must be a list"),
        (rows | {"price": np.float64(3)}, "column 'price' must be a list"),
        (pa.table(rows).append_column("city", [["a", "b"]]), "2 columns are named 'city'"),
    ]:
        with pytest.raises(ValueError, match=problem):
            predictor.predict(wrong)
    with pytest.raises(TypeError, match="expected a dict of lists"):
        predictor.predict([rows])


def test_an_output_that_is_not_finite_is_an_error(tmp_path):
    inputs = 'numeric { columns: "kind" } embedding { columns: "city" rows: 9 dim: 2 } dcn_v2 {}'
    with pytest.raises(ValueError, match=r"output for row 2 \(index 1\) is not finite"):
        Predictor(trained(tmp_path, inputs=inputs)).predict({"kind": [1, 3e38], "city": ["a", "b"]})


@pytest.mark.parametrize("logit", [-math.inf, math.inf])
def test_an_infinite_logit_is_no_certainty_in_a_run_or_in_its_export(tmp_path, logit):
    run = trained(
        tmp_path, inputs='numeric { columns: "kind" } embedding { columns: "city" rows: 9 dim: 2 } dcn_v2 {}'
    )
    job, model = StoredRun(run).on_cpu()
    nn.init.constant_([*model.parameters()][-1], logit)  # the last bias
    assert model(torch.ones(1, 1), {"city": torch.tensor([1])}).item() == logit
    exporting.export(job, model, tmp_path / "model.pt2")
    with pytest.raises(ValueError, match=r"output for row 1 \(index 0\) is not finite"):
        Predictor(tmp_path / "model.pt2").predict({"kind": [1], "city": ["a"]})


def test_an_exported_file_gives_what_its_run_does_also_from_a_url(run, exported, tmp_path):
    texts, values = draw(50)
    expected = written(run, write_csv(tmp_path / "rows.csv", texts))
    url = f"memory://{tmp_path.name}"
    as_path(url).fs.put(str(run.parent), as_path(url).path, recursive=True)
    for predictor in map(Predictor, (exported, f"{url}/model.pt2", f"{url}/run")):
        check_same(predictor.predict(values), expected)
        check_same(predictor.predict({name: own[:1] for name, own in values.items()}), expected, slice(1))


def test_what_is_no_run_or_export_is_refused(exported, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(exported.read_bytes()[:2000])
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), tmp_path / "other.pt2")
    for name, problem in [
        ("", "holds no checkpoint"),
        ("absent.pt2", "No such file"),
        ("cut.pt2", "is not a whole file from `torchtpuemb export`"),
        ("other.pt2", "it has no job.pbtxt"),
    ]:
        with pytest.raises(ValueError, match=problem):
            Predictor(tmp_path / name)


def stored_rows(folder):
    options = pyarrow.csv.ReadOptions(skip_rows=1), pyarrow.csv.ParseOptions(delimiter=";")
    as_text = pyarrow.csv.ConvertOptions(column_types={"user": pa.string()})
    return pyarrow.csv.read_csv(folder / "sales.csv", *options, as_text)


@pytest.mark.parametrize("name", ["classifier", "regression", "classifier.pt2"])
def test_runs_and_exports_of_format_1_predict_what_they_did(name):
    """Commit ca46169 exported the file. Only the folders in its stack traces were taken out."""
    folder = STORED / "format_1" / "jobs"
    expected = pyarrow.csv.read_csv((folder / name).with_suffix(".csv"))
    found = Predictor(folder / name).predict(stored_rows(folder))
    assert list(found) == expected.column_names
    np.testing.assert_allclose(*found.values(), expected[0], rtol=1e-4)


def test_an_unfinished_run_gives_its_best_epoch_with_a_warning():
    with pytest.warns(UserWarning, match="has not finished training; this is its best epoch"):
        predictor = Predictor(STORED / "format_2" / "jobs" / "stopped")
    found = predictor.predict(stored_rows(STORED / "format_1" / "jobs"))
    expected = pyarrow.csv.read_csv(STORED / "format_2" / "jobs" / "stopped.csv")
    np.testing.assert_allclose(*found.values(), expected[0], rtol=1e-4)


def test_a_run_that_kept_a_constant_predicts_it(tmp_path):
    settings = "early_stopping {} holdout: 0.3 dense_optimizer { learning_rate: 30 }"
    run = trained(tmp_path, inputs=SMALL + settings)
    texts, values = draw(9)
    expected = written(run, write_csv(tmp_path / "rows.csv", texts))
    assert len(np.unique(expected["probability"])) == 1
    check_same(Predictor(run).predict(values), expected)


def test_threads_share_a_predictor_and_strangers_change_nothing(run, exported):
    requests = [draw(count, seed)[1] for seed, count in enumerate([1, 40, 2, 300] * 4)]
    for number, rows in enumerate(requests):
        rows["user"][0] = f"stranger {number}"
    with ThreadPoolExecutor(4) as threads:
        *predictors, alone = threads.map(Predictor, [exported, exported, run, run])
        expected = list(map(alone.predict, requests))
        for predictor in predictors[1:]:
            for found, own in zip(threads.map(predictor.predict, requests * 2), expected * 2, strict=True):
                check_same(found, own)
    # More strangers than the table has rows, who all read as zeros.
    crowd = {name: [None] * 500 for name in CHOICES} | {"user": list(range(1000, 1500))}
    assert len(np.unique(alone.predict(crowd)["probability"].round(6))) <= 97  # the rows of the cross
    check_same(alone.predict(requests[3]), expected[3])


def test_the_callers_state_of_torch_neither_changes_nor_matters(run, predictor):
    rows, before = draw(3)[1], torch.get_rng_state()
    expected = predictor.predict(rows)
    with torch.inference_mode():
        check_same((made_inside := Predictor(run)).predict(rows), expected)
    with torch.autocast("cpu"):
        check_same(made_inside.predict(rows), expected)
    assert torch.equal(before, torch.get_rng_state())


def test_a_default_type_of_float64_changes_no_prediction(run, exported, predictor):
    rows = draw(3)[1]
    expected = predictor.predict(rows)
    torch.set_default_dtype(torch.float64)
    try:
        for path in run, exported:
            check_same(Predictor(path).predict(rows), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_column_may_be_a_bfloat16_tensor(predictor):
    rows, prices = draw(2)[1], [3.5, -0.25]
    found = predictor.predict({**rows, "price": torch.tensor(prices, dtype=torch.bfloat16)})
    check_same(found, predictor.predict({**rows, "price": prices}))


SERVER = """
import json, sys
from torchtpuemb.jobs import Predictor
for path in sys.argv[2:]:
    print(Predictor(path).predict(json.loads(sys.argv[1]))["probability"].item())
print(*{"lightning", "pytorch_lightning", "torch_xla", "_XLAC", "matplotlib", "duckdb"} & sys.modules.keys())
"""


def test_a_fresh_process_imports_neither_lightning_nor_torch_xla(run, exported, predictor):
    row = draw(1)[0]
    printed = subprocess.check_output(
        [sys.executable, "-c", SERVER, json.dumps(row), run, exported], text=True
    )
    *found, imported = printed.splitlines()
    assert imported == ""
    assert list(map(float, found)) == pytest.approx([predictor.predict(row)["probability"].item()] * 2)
