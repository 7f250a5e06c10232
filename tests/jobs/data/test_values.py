import datetime
import json
import math
import random

import numpy as np
import pyarrow as pa
import pytest
from reading import make_job, read, row_of, write

from torchtpuemb.jobs.data import numbers
from torchtpuemb.jobs.data.column import Column
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.proto.job_pb2 import Job


def parsed(texts, **spelling):
    layout = Job.Input(spellings={"x": Job.Input.Spelling(**spelling)})
    return numbers.numbers(Column("x", pa.array(texts), layout, lambda index: f"row {index}")).tolist()


@pytest.mark.parametrize(("group", "mark"), [(",", "."), (".", ","), ("\xa0", ","), ("'", "."), ("", ",")])
@pytest.mark.parametrize(
    ("form", "unit"), [("{}", ""), ("${}", "$"), ("{} m²", "m2"), ("EUR {}", "EUR"), ("{}%", "%")]
)
def test_random_amounts_read_as_python_formatted_them(group, mark, form, unit):
    chance = random.Random(0)
    values = [round(chance.gauss(0, 10 ** chance.randrange(9)), 2) for _ in range(200)]
    texts = [form.format(f"{value:,.2f}".translate({44: group, 46: mark})) for value in values]
    assert numbers.shown_decimal_mark(pa.array(texts)) == mark
    assert parsed(texts, unit=unit, decimal_comma=mark == ",") == values


def test_the_rarer_spellings_of_numbers():
    texts = [
        "(1,200.5)",
        "\N{MINUS SIGN}3",
        "+4",
        "12,34,567",
        "\uff11\uff12",
        "1.5E+3",
        ".5",
        "#DIV/0!",
        None,
    ]
    assert parsed(texts) == pytest.approx(
        [-1200.5, -3, 4, 1234567, 12, 1500, 0.5, math.nan, math.nan], nan_ok=True
    )


@pytest.mark.parametrize("text", ["12,5", "0,123", "1,2345", "1.2.3", "5 g", "1 2", "-", "2024-01-02"])
def test_what_is_not_surely_a_number_is_an_error(text):
    with pytest.raises(JobError, match="row 1, column 'x'"):
        parsed(["1 kg", text], unit="kg")


@pytest.mark.parametrize("texts", [["1,234", "987"], ["12.500"], ["7"]])
def test_three_digits_after_a_mark_show_nothing(texts):
    assert numbers.shown_decimal_mark(pa.array(texts)) is None


TIMES = """label { column: "y" } perceptron {} embedding { columns: "t" ids: HOUR dim: 1 }
embedding { columns: "t" ids: WEEKDAY dim: 1 } embedding { columns: "t" ids: MONTH dim: 1 }"""
ZONE = datetime.timezone(datetime.timedelta(hours=9))
WRITERS = {
    "": lambda time: time.replace(tzinfo=ZONE),
    "iso": lambda time: time.replace(tzinfo=ZONE, microsecond=5000).isoformat(),
    "%d.%m.%Y %H:%M": lambda time: time.strftime("%d.%m.%Y %H:%M"),
    "%m/%d/%Y %I:%M:%S %p": lambda time: time.strftime("%m/%d/%Y %I:%M:%S %p"),
    "%Y%m%d%H": lambda time: int(time.strftime("%Y%m%d%H")),
    "%d %b %Y": lambda time: str(time),  # ISO 8601 is always read
    "seconds": lambda time: str(int(time.replace(tzinfo=datetime.UTC).timestamp())),
    "milliseconds": lambda time: 1000 * int(time.replace(tzinfo=datetime.UTC).timestamp()),
}


@pytest.mark.parametrize("form", WRITERS)
def test_random_times_give_the_hour_weekday_and_month_of_their_own_clock(tmp_path, form):
    chance = random.Random(0)
    times = [
        datetime.datetime(1960, 1, 1) + datetime.timedelta(seconds=chance.randrange(3 * 10**9))
        for _ in range(99)
    ]
    path = write(tmp_path / "a.parquet", {"y": [0] * 100, "t": [*map(WRITERS[form], times), None]})
    job = make_job(f'input {{ spellings {{ key: "t" value {{ time_format: "{form}" }} }} }}', TIMES)
    assert read(job, path) == [*((0, t.hour, t.weekday(), t.month - 1) for t in times), (0, 24, 7, 12)]


@pytest.mark.parametrize("text", ["2023-02-29", "yesterday", "01/02/2024"])
def test_what_is_not_a_time_is_an_error(tmp_path, text):
    with pytest.raises(JobError, match=f"row 3, column 't': '{text}' is not a time"):
        read(make_job(base=TIMES), write(tmp_path / "a.csv", f"y,t\n0,2024-02-29\n0,{text}\n0,2024-03-01\n"))


def test_vectors_are_scaled_by_position_and_cut_off_at_the_limit(tmp_path):
    job = """label { column: "y" } perceptron {}
    numeric { columns: "v" width: 2 centers: [1, 10] scales: [2, 5] limit: 3 }"""
    vectors = pa.array([[3, 0], [0, 0], [1e9, np.nan]], pa.list_(pa.float32(), 2))
    path = write(tmp_path / "a.parquet", {"y": [0, 0, 0], "v": vectors})
    assert read(make_job(base=job), path) == [(0, 1, -2), (0, -0.5, -2), (0, 3, 0)]
    assert read(make_job(base=job), write(path, {"y": [0, 1], "v": [None, [1.0, 15]]})) == [
        (0, 0, 0),
        (1, 0, 1),
    ]
    with pytest.raises(JobError, match=r"row 2, column 'v': .* is not a list of 2 numbers"):
        read(make_job(base=job), write(path, {"y": [0, 0], "v": [[1.0, 2], [1.0, 2, 3]]}))


def bags_job(embedding, layout=""):
    text = f'embedding {{ columns: "tags" bags: true rows: 1000 dim: 2 {embedding} }} input {{ {layout} }}'
    return make_job(text, 'label { column: "y" } perceptron {}')


def test_a_text_for_no_value_is_left_out_of_a_bag_of_row_numbers(tmp_path):
    path = write(tmp_path / "a.csv", "y,tags\n1,3|NA|4\n0,null\n1,5\n")
    assert read(bags_job("ids: ROW_NUMBERS"), path) == [(1, [3, 4]), (0, []), (1, [5])]


def test_separated_text_is_split_also_beside_lists_in_json(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"y": 1, "tags": "a|b"}\n{"y": 1, "tags": ["a", "b"]}\n')
    assert read(bags_job(""), path) == [(1, [row_of("a"), row_of("b")])] * 2


@pytest.mark.parametrize("other", ["2", '"x"'], ids=["read by Arrow", "read by Python"])
@pytest.mark.parametrize("name", ["a", 7, 2**64 - 1])
def test_a_json_value_means_the_same_whatever_another_key_holds(tmp_path, other, name):
    job = make_job(
        'embedding { columns: "tags" bags: true weights: AS_GIVEN rows: 1000 dim: 2 }',
        'label { column: "y" } numeric { columns: "x" } perceptron {}',
    )
    path = write(
        tmp_path / "a.jsonl",
        f'{{"y": true, "x": true, "tags": [{{"weight": 2, "id": {json.dumps(name)}}}, null], "unused": 1}}\n'
        f'{{"y": false, "x": false, "tags": [], "unused": {other}}}\n',
    )
    assert read(job, path) == [(1, 1, [{"id": row_of(str(name)), "weight": 2}]), (0, 0, [])]


def test_a_json_id_beside_weighted_ones_has_the_weight_one(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"y": 1, "tags": ["a", {"id": "b", "weight": 2}]}\n')
    expected = [{"id": row_of("a"), "weight": 1}, {"id": row_of("b"), "weight": 2}]
    assert read(bags_job("weights: AS_GIVEN"), path) == [(1, expected)]


def test_columns_that_are_read_together_keep_their_own_spellings(tmp_path):
    job = make_job(
        'input { spellings { key: "b" value { decimal_comma: true } } } numeric { columns: ["a", "b"] }',
        'label { column: "y" } perceptron {}',
    )
    path = write(tmp_path / "a.parquet", {"y": [1], "a": ["1,500"], "b": ["1,500"]})
    assert read(job, path) == [(1, 1500, 1.5)]


def test_weighted_ids_are_cleaned_as_others_are(tmp_path):
    tags = pa.array([{" a ": 2.0, "?": 3.0, "": 4.0, "7.0": 5.0}], pa.map_(pa.string(), pa.float64()))
    job = bags_job("weights: AS_GIVEN", 'missing: "?"')
    expected = [{"id": row_of("a"), "weight": 2}, {"id": row_of(7), "weight": 5}]
    assert read(job, write(tmp_path / "a.parquet", {"y": [1], "tags": tags})) == [(1, expected)]


def test_a_long_integer_that_pandas_made_a_float_is_still_a_missing_value(tmp_path):
    job = make_job(
        'input { missing: "99999999999" }', 'label { column: "y" } numeric { columns: "x" } perceptron {}'
    )
    path = write(tmp_path / "a.parquet", {"y": [1, 1, 1], "x": [99999999999.0, None, 2.5]})
    assert read(job, path) == [(1, 0), (1, 0), (1, 2.5)]
