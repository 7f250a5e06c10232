import datetime
import decimal
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from reading import drafted, read, refusal, write

from torchtpuemb.jobs.job import spec

ROWS = 600
chance = random.Random()
pick, below = chance.choice, chance.randrange


def several(separator, item, most=6):
    return separator.join(item() for _ in range(1 + below(most)))


def moment():
    return datetime.datetime(2024, 1, 1) + datetime.timedelta(seconds=below(60 * 86400))


TIME = {"number", "hour", "weekday"}
# A column's name: how to make the value of row n, and what the model must get.
TEXTS = {
    "price": (lambda n: f"{below(900)}.50 EUR", {"number"}),
    "salary": (lambda n: f"${below(20, 90) * 1000:,}", {"number"}),
    "score": (lambda n: "NA" if n % 3 else f"{below(100)},5", {"number"}),
    "amount": (lambda n: below(10**5) if n else 5 * 10**9, {"number"}),
    "revenue": (lambda n: below(10**12), {"number"}),
    "visits": (lambda n: f"{below(5000):,}".replace(",", "."), {"number"}),
    "age": (lambda n: below(18, 80), {"number", "id"}),
    "age:float": (lambda n: below(18, 80), {"number"}),
    "shop_id": (lambda n: pick(["1.1", "1.10", "2.3"]), {"id"}),
    "user_id:token": (lambda n: below(50), {"id"}),
    "movieId": (lambda n: below(50), {"id"}),
    "agent": (lambda n: f"{below(30):03}", {"id"}),
    "device": (lambda n: 2**63 + below(50) * 10**15 + 1, {"id"}),
    "hex": (lambda n: pick(["7e0ccccf"] * 30 + ["12345678", "87654321", "55555555", "6f6d9be8"]), {"id"}),
    "os": (lambda n: f"{below(8, 13)}.{below(1, 5)}.{below(1, 13)}", {"id"}),
    "room": (lambda n: f"R{below(50)}", {"id"}),
    "ip": (lambda n: f"10.0.{below(5)}.{below(9)}", {"id"}),
    "city": (lambda n: pick(["New York", "San José", "Oslo", "Washington, D.C."]), {"id"}),
    "carets": (lambda n: several("^", lambda: str(below(200))), {"bag"}),
    "bars": (lambda n: several("|", lambda: pick("abc")), {"bag"}),
    "spaces": (lambda n: several(" ", lambda: str(below(2000))), {"bag"}),
    "commas": (lambda n: several(",", lambda: str(below(50))), {"bag"}),
    "three digits": (lambda n: several(",", lambda: str(below(100, 130))), {"bag"}),
    "genres": (lambda n: several(", ", lambda: pick(["Drama", "Science Fiction", "War"]), 3), {"bag"}),
    "pandas": (lambda n: str([pick("abc") for _ in range(below(3))]), {"bag"}),
    "class:token_seq": (lambda n: pick(["a b", "c"]), {"bag"}),
    "seen": (lambda n: f"{moment().isoformat()}Z", TIME),
    "when": (lambda n: moment().strftime("%m/%d/%Y %I:%M %p"), TIME),
    "timestamp": (lambda n: int(moment().timestamp()), TIME),
    "created_at": (lambda n: int(moment().timestamp() * 1000), TIME),
    "hour": (lambda n: moment().strftime("%y%m%d%H"), TIME),
    "born": (
        lambda n: f"{below(1, 29)} {pick(['Jan', 'Jul'])} {below(1950, 2000)}",
        {"number", "weekday", "month"},
    ),
    "wait_time": (lambda n: below(10**6) / 7, {"number"}),
    "crowns": (lambda n: f"kr {below(3000)}", {"number"}),
    "area": (lambda n: f"{below(3000):,} sq ft", {"number"}),
    "zipcode": (lambda n: below(10_000, 11_000), {"id"}),
    "eventtime": (lambda n: int(moment().timestamp()), TIME),
    "last five": (lambda n: " ".join(str(below(5000)) for _ in range(5)), {"bag"}),
    "rare carets": (lambda n: "1^2^3" if n % 50 == 0 else below(50), {"bag"}),
    "embedding": (lambda n: str([chance.random(), 100 * chance.random()]), {"number"}),
    "v:float_seq": (lambda n: f"{chance.random()} {chance.random()}" if n % 9 else "", {"number"}),
    "line": (lambda n: n + 1, set()),
    "shuffled": (lambda n: n * 7 % ROWS, set()),
    "Unnamed: 0": (lambda n: n * n, set()),
    "uuid": (lambda n: f"{below(2**64):x}-", set()),
    "blank": (lambda n: "", set()),
}
TYPED = {
    "stamp": (lambda n: moment(), TIME),
    "date": (lambda n: moment().date(), {"number", "weekday"}),
    "event_time": (lambda n: moment().timestamp() * 1000 if n % 9 else 0.0, TIME),
    "half": (lambda n: np.float16([chance.random(), chance.random()]), {"number"}),
    "decimal": (lambda n: decimal.Decimal(below(9999)) / 100, {"number"}),
    "bytes": (lambda n: bytes([255, below(9)]), {"id"}),
    "nested": (lambda n: [[below(9)], [1, 2]], set()),
    "vector": (lambda n: [chance.random(), 1e6 * chance.random()], {"number"}),
    "ragged": (lambda n: [chance.random()] * below(4), set()),
    "list": (lambda n: [below(9), below(9)], {"bag"}),
    "list of one": (lambda n: [chance.random()] * below(2), {"number"}),
    "struct": (lambda n: {"a": below(9)}, set()),
    "quantized": (lambda n: np.int8([below(-99, 99), below(99)]), {"number"}),
    "one hot": (lambda n: [n % 2, 1 - n % 2], {"number"}),
    "duration": (lambda n: datetime.timedelta(seconds=below(9999) / 7) if n % 9 else None, {"number"}),
    "clock": (lambda n: moment().time(), {"number", "hour"}),
    "ratio": (lambda n: chance.random() if n else np.inf, {"number"}),
    "ratios": (lambda n: [chance.random(), chance.random() if n else -np.inf], {"number"}),
    "flag": (lambda n: n % 3 == 0, {"number", "id"}),
}


def table_of(kinds, seed=0):
    chance.seed(seed)
    return {"y": [n % 2 for n in range(ROWS)]} | {
        name: list(map(make, range(ROWS))) for name, (make, _) in kinds.items()
    }


def as_csv(path, columns):
    pyarrow.csv.write_csv(pa.table({name: list(map(str, values)) for name, values in columns.items()}), path)
    return path


def uses(job, column):
    features = (feature for feature in spec.features(job) if feature.columns == (column,))
    found = {"bag" if f.block.bags else "id" if f.name == column else f.name.split(":")[0] for f in features}
    return found | ({"number"} if column in spec.numeric_columns(job) else set())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kinds", [TEXTS, TYPED], ids=["text", "Parquet"])
def test_each_column_is_taken_for_what_it_is(tmp_path, kinds, seed):
    columns = table_of(kinds, seed)
    path = as_csv(tmp_path / "a.csv", columns) if kinds is TEXTS else write(tmp_path / "a.parquet", columns)
    job, notes = drafted(path)
    assert {name: uses(job, name) for name in kinds} == {name: use for name, (_, use) in kinds.items()}
    assert len(notes.splitlines()) <= 8
    scaled = np.array([row[1 : 1 + spec.numeric_width(job)] for row in read(job, path)])
    assert scaled.std(0).min() > 0.5 and scaled.std(0).max() < 1.2


def test_amounts_keep_their_values_and_ids_their_spellings(tmp_path):
    names = ["price", "salary", "score", "visits", "shop_id"]
    columns = table_of({name: TEXTS[name] for name in names})
    job, _ = drafted(path := as_csv(tmp_path / "a.csv", columns))
    centers = {block.columns[0]: block.center for block in job.numeric}
    assert centers == pytest.approx({"price": 450, "salary": 54_500, "score": 50, "visits": 2500}, rel=0.1)
    assert len({row[-1] for row in read(job, path)}) == 3


@pytest.mark.parametrize("form", ["{:.5E}", "{:.15g}", "{:.0f}"])
def test_ids_that_a_spreadsheet_rounded_draw_a_note(tmp_path, form):
    ids = [1234500000000000000 + 10**13 * (n % 40) + 1 for n in range(100)]
    texts = [form.format(i) if "f" not in form else str(i // 10**4 * 10**4) for i in ids]
    assert (
        "'item_id' is rounded" in drafted(as_csv(tmp_path / "a.csv", {"y": [0, 1] * 50, "item_id": texts}))[1]
    )
    assert "rounded" not in drafted(as_csv(tmp_path / "a.csv", {"y": [0, 1] * 50, "item_id": ids}))[1]


def test_rounded_ids_are_noticed_beside_whole_ones_and_with_a_decimal_comma(tmp_path):
    path = write(tmp_path / "a.csv", "y;item_id\n" + "0;17\n1;23\n0;1,23457E+15\n" * 9)
    assert "'item_id' is rounded" in drafted(path)[1]


def values_of(path):
    """The first numeric input of a draft, before it is scaled."""
    job, _ = drafted(path)
    block = job.numeric[0]
    job.numeric[0].CopyFrom(type(block)(columns=block.columns, width=block.width))
    return [number for row in read(job, path) for number in row[1 : 1 + (block.width or 1)]]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["$ 1,200.50", "$ (3.00)", "$   -", "$  7.25"], [1200.5, -3, 0, 7.25]),
        (["1200.50", "3.00-", "0.00", "7.25"], [1200.5, -3, 0, 7.25]),
        (["Rs. 1,20,000", "Rs. 3", "Rs. 1,500", "Rs. 7"], [120_000, 3, 1500, 7]),
        (["2 years", "1 year", "12 years", "5 years"], [2, 1, 12, 5]),
        (["[0.5, 1]", "[ 2.  -3.5]", "[1e-1,4]", "[7, 8]"], [0.5, 1, 2, -3.5, 0.1, 4, 7, 8]),
    ],
)
def test_amounts_and_vectors_are_read_as_written(tmp_path, texts, expected):
    assert values_of(as_csv(tmp_path / "a.csv", {"y": [0, 1, 0, 1], "x": texts})) == pytest.approx(expected)


def test_a_vector_keeps_its_decimal_points_beside_decimal_commas(tmp_path):
    path = write(tmp_path / "a.csv", "y;v;x\n0;[1.125, 2];0,5\n1;[3, 4.375];1,5\n")
    assert values_of(path) == [1.125, 2, 3, 4.375]


def test_parquets_tensors_and_structs_are_inputs(tmp_path):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[0.5, 1], [2, 3]]))
    assert values_of(write(tmp_path / "a.parquet", {"y": [0, 1], "x": tensors})) == [0.5, 1, 2, 3]
    nested = [{"size": {"width": 0.5}}, None, {"size": {"width": 2}}]
    assert values_of(path := write(tmp_path / "a.parquet", {"y": [0, 1, 0], "item": nested})) == [0.5, 0, 2]
    assert spec.input_columns(drafted(path)[0]) == ["item.size.width"]


@pytest.mark.parametrize(
    "form",
    [
        "%a, %d %b %Y %H:%M:%S GMT",
        "%d/%b/%Y:%H:%M:%S +0100",
        "%a %b %e %H:%M:%S %Y",
        "%a %b %d %H:%M:%S +0000 %Y",
        "%m/%d/%Y, %I:%M:%S %p",
        "%A, %B %d, %Y %H:%M",
        "%Y%m%dT%H%M%SZ",
        "%Y-%m-%d %H:%M:%S PST",
        "%Y年%m月%d日 %H:%M",
    ],
)
def test_the_times_of_logs_and_exports_give_their_hour_and_weekday(tmp_path, form):
    chance.seed(0)
    moments = [moment() for _ in range(40)]
    job, _ = drafted(
        path := as_csv(tmp_path / "a.csv", {"y": [0, 1] * 20, "x": [m.strftime(form) for m in moments]})
    )
    assert [row[2:] for row in read(job, path)] == [(m.hour, m.weekday()) for m in moments]


def test_numbers_in_several_units_are_not_mixed_up(tmp_path):
    columns = table_of({"weight": (lambda n: f"{below(40)} {pick(['kg', 'g'])}", None)})
    job, notes = drafted(as_csv(tmp_path / "a.csv", columns))
    assert (uses(job, "weight"), "'weight' is like numbers, but not read so" in notes) == ({"id"}, True)


@pytest.mark.parametrize("wild", [[1e15], [-1e12], [999999999] * 30, [1e9, -1e30]])
@pytest.mark.parametrize("rows", [50, 2000])
def test_wild_values_do_not_erase_a_column(tmp_path, wild, rows):
    values = np.random.default_rng(0).normal(40, 10, rows)
    path = as_csv(tmp_path / "a.csv", {"y": np.arange(rows + len(wild)) % 2, "x": [*values, *wild]})
    scaled = np.array([row[1] for row in read(drafted(path)[0], path)])
    np.testing.assert_allclose(scaled[:rows], (values - values.mean()) / values.std(), atol=0.02)
    assert set(np.abs(scaled[rows:])) == {10}


def test_json_columns_keep_their_kinds_although_their_types_change(tmp_path, small_blocks):
    small_blocks(300)
    rows = [
        {"y": n % 2, "user": 2**64 - 1 - n % 5 if n > 50 else n % 5, "v": [n // 30 / 2, 1 + n % 2]}
        for n in range(90)
    ]
    path = write(tmp_path / "a.jsonl", "".join(json.dumps(row).replace(".0", "") + "\n" for row in rows))
    job, _ = drafted(path)
    assert (job.numeric[-1].width, len({row[-1] for row in read(job, path)})) == (2, 10)


def test_a_placeholder_among_dates_counts_as_missing(tmp_path):
    columns = table_of({"paid": (lambda n: moment().date() if n % 3 else "0000-00-00", None)})
    job, notes = drafted(as_csv(tmp_path / "a.csv", columns))
    assert (uses(job, "paid"), "row 2, column 'paid'" in notes) == ({"number", "weekday"}, True)


def test_a_wide_file_gets_a_model_and_a_buffer_that_grow_only_with_its_width(tmp_path):
    vectors = list(np.random.default_rng(0).normal(size=(40, 2000)))
    job, _ = drafted(write(tmp_path / "a.parquet", {"y": [0, 1] * 20, "v": vectors, "id": ["a", "b"] * 20}))
    assert (spec.numeric_width(job), job.dcn_v2.rank) == (2000, 128)


def classes_for(tmp_path, labels, name="y"):
    path = as_csv(tmp_path / "a.csv", {name: labels, "x": np.arange(len(labels)) / 7})
    job, _ = drafted(path, name)
    return list(job.label.classes), [int(row[0]) for row in read(job, path)]


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        ("-1", "+1"),
        ("no", "yes"),
        ("N", "Y"),
        ("not clicked", "clicked"),
        ("viewed", "clicked"),
        ("no_click", "click"),
        ("unsubscribed", "subscribed"),
        ("stayed", "Churn"),
        ("ham", "spam"),
        ("nein", "ja"),
        ("2", "10"),
        ("0,0", "1,0"),
        ("inactive", "active"),
        ("dislike", "like"),
        ("unpaid", "paid"),
        ("rejected", "approved"),
        ("<=50K", ">50K"),
        ("FALSCH", "WAHR"),
    ],
)
def test_the_positive_class_is_the_one_that_people_mean(tmp_path, negative, positive):
    for labels in ([0, 1, 1], [1, 0, 0]):
        texts = [(negative, positive)[label] for label in labels]
        assert classes_for(tmp_path, texts, "churn") == ([negative, positive], labels)


def test_of_two_words_that_do_not_tell_the_rarer_is_the_positive(tmp_path):
    assert classes_for(tmp_path, ["genuine", "fraud", "genuine"]) == (["genuine", "fraud"], [0, 1, 0])


def test_two_spellings_of_a_number_are_one_class(tmp_path):
    assert classes_for(tmp_path, ["+1", "-1", "1", "1.0"]) == (["-1", "+1"], [1, 0, 1, 1])


@pytest.mark.parametrize(
    "stray", ["", "NA", "?", "None", "nan", "Total", "NAN", "Null", "n.a.", "-", "unknown"]
)
@pytest.mark.parametrize("classes", [["no", "yes"], ["0", "1"]])
def test_a_missing_label_or_a_total_is_no_class(tmp_path, classes, stray):
    assert classes_for(tmp_path, [*classes, *classes, stray]) == (
        classes * (classes[0] == "no"),
        [0, 1, 0, 1],
    )


def test_a_placeholder_is_no_quantity_but_a_minus_may_be_a_class(tmp_path):
    assert classes_for(tmp_path, ["+", "-", "+"]) == (["-", "+"], [1, 0, 1])
    path = as_csv(tmp_path / "a.csv", {"y": ["1", "-", "2", "Unknown", "3"], "x": np.arange(5) / 7})
    job, _ = drafted(path)
    assert [row[0] * job.label.scale + job.label.center for row in read(job, path)] == pytest.approx(
        [1, 2, 3]
    )


SHOPS = "".join(f"{'abc'[n % 3]},{n / 8},{n % 2}\n" for n in range(20))


@pytest.mark.parametrize(
    "rows",
    [
        f"{SHOPS}{SHOPS}TOTAL (40 rows),47.5,20\n",
        f"{SHOPS}{SHOPS}Gesamtergebnis,47.5,20\n",
        f"{SHOPS}{SHOPS}Average,1.2,0.5\n",
        f"Total,47.5,20\n{SHOPS}{SHOPS}",
        f"{SHOPS}Subtotal,23.75,10\n" * 2,
    ],
    ids=["remark", "any language", "average", "at the top", "several"],
)
def test_a_summary_row_does_not_make_a_quantity_of_two_classes(tmp_path, rows):
    job, _ = drafted(path := write(tmp_path / "a.csv", f"shop,x,y\n{rows}"))
    assert (job.label.regression, [row[0] for row in read(job, path)]) == (False, [0, 1] * 20)


@pytest.mark.parametrize("below", [",23.75,10", "Total,23.75,10\nAverage,1.2,0.5"])
def test_a_summary_row_that_a_job_cannot_name_is_refused(tmp_path, below):
    assert "row 22, column 'y': '10'" in refusal(write(tmp_path / "a.csv", f"shop,x,y\n{SHOPS}{below}"))


def test_an_id_may_be_spelt_as_a_summary_is(tmp_path):
    job, _ = drafted(path := write(tmp_path / "a.csv", f"shop,x,y\ntotal,1,1\naverage,2,0\n{SHOPS}"))
    assert len(read(job, path)) == 22
    for last in ("Total Recall,1,0\n", "Average,1,0\nAverage,2,1\n"):
        job, _ = drafted(path := write(tmp_path / "a.csv", f"shop,x,y\n{SHOPS}{last}"))
        assert len(read(job, path)) == 20 + last.count("\n")


def test_none_and_total_may_be_classes(tmp_path):
    assert classes_for(tmp_path, ["Mild", "None", "Severe"])[0] == ["Mild", "None", "Severe"]
    assert classes_for(tmp_path, ["Partial", "Total", "Partial", "Partial", "Total"])[0] == [
        "Partial",
        "Total",
    ]


def test_a_label_with_one_value_is_refused(tmp_path):
    assert "has only one value" in refusal(as_csv(tmp_path / "a.csv", {"y": [0, 0], "x": [0.5, 1]}))
