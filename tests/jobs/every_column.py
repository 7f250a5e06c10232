"""A job with every kind of column, and awkward rows for it: as Python's values, and as text."""

import csv
import datetime
import random

import pyarrow.parquet as pq

from torchtpuemb.cli import main

INPUTS = """
input {
  missing: "?" compose_accents: true
  spellings { key: "cost" value { unit: "€" decimal_comma: true } }
  spellings { key: "when" value { time_format: "%d/%m/%Y %H:%M" } }
  spellings { key: "stamp" value { time_format: "%Y%m%d%H%M%S" } }
  spellings { key: "words" value { bag_separator: "," } }
}
numeric { columns: ["price", "count"] log: true center: 1 scale: 2 limit: 1.5 }
numeric { columns: "cost" scale: 1000 }
numeric { columns: "when" center: 1.71e9 scale: 1e7 }
numeric { columns: "vector" width: 2 centers: [1, 0] scales: [2, 3] }
numeric { columns: "tags" weight_of: "t1" }
embedding { columns: ["city", "shop"] crosses { columns: ["city", "user"] } rows: 97 dim: 4 }
embedding { columns: "user" ids: KEYED rows: 99 dim: 4 }
embedding { columns: "kind" ids: ROW_NUMBERS rows: 9 dim: 4 }
embedding { columns: "price" ids: BUCKETS boundaries: [1, 3.5] dim: 4 }
embedding { columns: "count" ids: POWERS_OF_TWO dim: 4 }
embedding { columns: ["when", "stamp"] ids: HOUR dim: 4 }
embedding { columns: "when" ids: WEEKDAY dim: 4 }
embedding { columns: "when" ids: MONTH dim: 4 }
embedding { columns: "tags" bags: true weights: LOG combiner: "sum" rows: 31 dim: 4 }
embedding { columns: "words" bags: true rows: 31 dim: 4 }
perceptron { layers { size: 8 activation: TANH dropout: 0.1 } }
batch_size: 32
"""
_NOON, _NIGHT = datetime.datetime(2024, 1, 31, 12, 45), datetime.datetime(2024, 6, 2, 23, 5)
_TOKYO = datetime.timezone(datetime.timedelta(hours=9))
_MISSING = [None, float("nan"), "?", ""]
# Each text of a file, with Python's values that mean the same.
CHOICES = {
    "price": {"3.5": [3.5, " 3.5"], "-2": [-2, -2.0], "1,200": [1200], "1": [True], "NA": _MISSING},
    "count": {"0": [0], "7": [7, 7.0], "4096": [4096], str(2**64 + 5): [2**64 + 5], "": _MISSING},
    "cost": {"1.250,5 €": [1250.5], "1,125": [1.125], "(12)": [-12], "": _MISSING},
    "when": {
        "31/01/2024 12:45": [_NOON, _NOON.replace(tzinfo=_TOKYO), "2024-01-31T12:45:00.5+01:00"],
        "02/06/2024 23:05": [_NIGHT, _NIGHT.replace(tzinfo=datetime.UTC)],
        "2024-03-01": [datetime.date(2024, 3, 1)],
        "": _MISSING,
    },
    "stamp": {"20240131124500": [20240131124500, 20240131124500.0, _NOON], "": _MISSING},
    "vector": {"[0.5, 1.5]": [[0.5, 1.5], (0.5, 1.5)], "1 -2": [[1, -2]], "": [None, []]},
    "city": {
        "Zürich": ["Zu\u0308rich", " Zürich\t"],
        "NA": [],
        "7": [7, 7.0, "7.00"],
        "true": [True],
        "": _MISSING,
    },
    "shop": {
        "007": [],
        "12": [12, 12.0],
        "-3": [-3, "-3.0"],
        "2024-03-01": [datetime.date(2024, 3, 1)],
        "": _MISSING,
    },
    "user": {
        **{str(n): [n] for n in (5, 2**53 + 1, 2**63 + 1, 2**64 - 1, -(2**63))},
        "ann": [b"ann"],
        "": _MISSING,
    },
    "kind": {"0": [0, 0.0], "8": [8, 8.0, "8.0"], "NA": _MISSING},
    "tags": {
        "t1|t2": [["t1", "t2"], ("t1", None, " t2"), {"t1": 1, "t2": 1.0}, "t1 | ?|t2"],
        "4|t1|t1": [[4, "t1", "t1"], [(4.0, 1), {"id": "t1", "weight": 1}, "t1"]],
        "9": [9, [9], [9.0]],
        "": [None, [], {}],
    },
    "words": {"['a', 'b']": [["a", "b"], "a,b", ["a,b"]], "3": [3, [3]], "": [None, "[]", []]},
}


def draw(count, seed=0):
    """The same rows as texts and as values. A third of the columns keep to values of one type."""
    chance = random.Random(seed)
    texts, values = {}, {}
    for name, choices in CHOICES.items():
        pairs = [(text, value) for text, others in choices.items() for value in [text, *others]]
        if seed and chance.random() < 1 / 3:
            kinds = (type(chance.choice(pairs)[1]), type(None))
            pairs = [pair for pair in pairs if type(pair[1]) in kinds]
        texts[name], values[name] = map(list, zip(*chance.choices(pairs, k=count), strict=True))
    return texts, values


def write_csv(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def command(*words):
    assert main(list(map(str, words))) == 0


def trained(folder, label='label { column: "y" }', labels=("0", "1"), inputs=INPUTS, more=None):
    folder.mkdir(exist_ok=True)
    (folder / "job.pbtxt").write_text(label + inputs, encoding="utf-8")
    columns = draw(96)[0] | {"y": labels * 96} | (more or {})
    data = write_csv(folder / "train.csv", {name: texts[:96] for name, texts in columns.items()})
    command("train", folder / "job.pbtxt", "--data", data, "--out", folder / "run", "--device", "cpu")
    return folder / "run"


def written(run, data):
    """What the `predict` command writes for a file."""
    out = data.with_name("predicted.parquet")
    command("predict", run, "--data", data, "--out", out, "--device", "cpu", "--overwrite")
    table = pq.read_table(out)
    return {name: table[name].to_numpy() for name in table.column_names}
