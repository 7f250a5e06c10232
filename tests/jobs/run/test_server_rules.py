"""The code in docs/predictor.md, which uses only the rules of that page, against `predict`."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from every_column import INPUTS, command, draw, trained, written
from google.protobuf import text_format

import torchtpuemb as te
from torchtpuemb.jobs.data.column import NO_VALUE
from torchtpuemb.proto.job_pb2 import Job

PAGE = Path(__file__).parents[3] / "docs" / "predictor.md"
MORE_INPUTS = """
embedding { columns: "shop" crosses { columns: ["shop", "city"] } wide: true rows: 53 }
embedding { columns: "kinds" bags: true ids: ROW_NUMBERS rows: 9 dim: 4 }
embedding { columns: "first" shared_table: "both" rows: 101 dim: 4 }
embedding { columns: "second" shared_table: "both" }
embedding { columns: ["clock", "logged", "millis", "serial", "iso"] ids: HOUR dim: 4 }
numeric { columns: ["logged", "millis", "serial"] center: 1.71e9 scale: 1e7 }
numeric { columns: "clock" center: -2.209e9 scale: 1e5 }
numeric { columns: "rupees" log: true }
"""
MORE_SPELLINGS = """
spellings { key: "clock" value { time_format: "%I:%M %p" } }
spellings { key: "logged" value { time_format: "%d %b %Y %H:%M:%S" missing: "never" } }
spellings { key: "millis" value { time_format: "milliseconds" } }
spellings { key: "serial" value { time_format: "serial" } }
spellings { key: "rupees" value { unit: "Rs." missing: "free" } }
"""
IDS = [" a", "a\xa0", "\u3000a\u200b", "A", "e\u0301", "é", " ? ", "NA", ""]
IDS += ["7.50", "07.0", "-0.0", "+7.0", "\N{ARABIC-INDIC DIGIT SEVEN}.0"]
TEXTS = {
    "kinds": ["1|2.0", " 3 | NA|?|8", "", "null"],
    "first": IDS,
    "second": IDS,
    "clock": ["01:45 PM", "12:05 AM", "NaT"],
    "logged": ["Wed, 31 Jan 2024 12:45:01 GMT", "02 Jun 2024 23:05:00", "2024-03-01", "never"],
    "millis": ["1706705100123", "1717369500000.0", "2024-03-01 07:00", "#N/A"],
    "serial": ["45322.53125", "45400", ""],
    "iso": ["2024-01-31T12:45:00.25+09:00", "2024-06-02 23:05Z", "1969-12-31 23:59:59", "?"],
    "rupees": [
        "Rs.5",
        "Rs. 1,20,000.5",
        "Rs. (12)",
        "12-",
        "\N{MINUS SIGN}3",
        "Rs. -",
        "1'000",
        "1e-3",
        ".5",
        "free",
    ],
}


@pytest.fixture
def page(monkeypatch):
    """`hash_ids` of bytes stands in for the xxhash package; test_hashing.py pins it to XXH64."""

    def xxh64(content, seed):
        return te.hash_ids([content], seed=seed).item() % 2**64

    monkeypatch.setitem(sys.modules, "xxhash", SimpleNamespace(xxh64_intdigest=xxh64))
    (code,) = re.findall(r"^```python server\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    assert "torchtpuemb" not in code
    exec(code, names := {})
    return SimpleNamespace(**names)


def test_the_page_lists_every_text_that_means_no_value(page):
    assert {None, *NO_VALUE} == page.NO_VALUE


def test_a_server_that_follows_the_page_gives_what_predict_writes(page, tmp_path):
    random = np.random.default_rng(0)
    more = {name: [texts[n] for n in random.integers(len(texts), size=300)] for name, texts in TEXTS.items()}
    inputs = INPUTS.replace("perceptron", "wide_and_deep").replace("input {", "input {" + MORE_SPELLINGS)
    run = trained(tmp_path, inputs=MORE_INPUTS + inputs, more=more)
    command("export", run, "--out", tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2", extra_files=(files := {"job.pbtxt": ""})).module()

    texts, values = draw(300)
    columns = {
        name: [v if isinstance(v, str) else t for t, v in zip(texts[name], values[name], strict=True)]
        for name in texts
    }
    columns |= more
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    pairs = [[("t1", 2.5), (" t1", -30.0), ("?", 4.0), ("7.0", None)][: n % 5] for n in range(300)]
    weighted = [row | {"tags": own} for row, own in zip(rows, pairs, strict=True)]
    as_json = [row | {"tags": [{"id": i, "weight": w} for i, w in row["tags"]]} for row in weighted]
    for given, stored in ((rows, rows), (weighted, as_json)):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, stored)))
        found = program(*page.inputs(text_format.Parse(files["job.pbtxt"], Job()), given)).detach()
        np.testing.assert_allclose(
            found[:, 0], written(run, tmp_path / "rows.jsonl")["probability"], rtol=1e-5
        )
