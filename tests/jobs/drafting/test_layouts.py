"""The same table, saved in the ways that people save it, gives the same job and the same rows."""

import csv
import datetime
import gzip
import io
import json
import random
import unicodedata

import pytest
from reading import drafted, read, refusal, write

from torchtpuemb.jobs.data.sniffing import find_layout
from torchtpuemb.jobs.drafting import sample
from torchtpuemb.jobs.job import spec
from torchtpuemb.proto.job_pb2 import Job

_chance = random.Random(0)
NAMES = ["click", "city", "price", "size", "day"]
ROWS = [
    [
        _chance.randrange(2),
        _chance.choice(["Zürich", "São Paulo", "Köln", "Oslo"]),
        round(_chance.uniform(0, 3000), 2),
        round(_chance.uniform(1, 9), 3),
        f"2024-{_chance.randint(1, 12):02}-{_chance.randint(1, 28):02}",
    ]
    for _ in range(80)
]


def saved(separator=",", cell=str, above="", below="", encoding="utf-8", **options):
    writer = csv.writer(text := io.StringIO(), delimiter=separator, **options)
    writer.writerows([NAMES, *([cell(value) for value in row] for row in ROWS)])
    return (above + text.getvalue() + below).encode(encoding)


def european(value):
    return f"{value:,}".translate({44: ".", 46: ","}) if isinstance(value, float) else value


def dated(form):
    return lambda value: form.format(*value.split("-")) if str(value).startswith("2024-") else value


def serial(value):
    is_date = str(value).startswith("2024-")
    return (datetime.date.fromisoformat(value) - datetime.date(1899, 12, 30)).days if is_date else value


LAYOUTS = {
    "semicolons": saved(";"),
    "tabs": saved("\t"),
    "bars": saved("|"),
    "two colons": saved("\t").replace(b"\t", b"::"),
    "all quoted": saved(";", quoting=csv.QUOTE_ALL),
    "decimal commas": saved(";", european),
    "quoted decimal commas": saved(",", european),
    "thousands": saved(",", lambda value: f"{value:,}" if isinstance(value, float) else value),
    "units": saved(";", lambda value: f"{european(value)} €" if isinstance(value, float) else value),
    "a title": saved(";", above="Report, May 2024\n\n"),
    "a title that names the label": saved(above="Target,click,,,\nclick\n"),
    "Excel's hint": saved(";", above="sep=;\n"),
    "a total": saved(below="Total,,99999.5,,\n"),
    "a total further right": saved(below=",Sum:,99999.5,,\n"),
    "blank rows": saved(above="\n", below="\n  \n,,,,\n"),
    "a repeated header": saved(below=",".join(NAMES)),
    "UTF-16": saved("\t", encoding="utf-16"),
    "UTF-16 without a mark": saved(encoding="utf-16-be"),
    "UTF-8 with a mark": saved(encoding="utf-8-sig"),
    "Windows-1252": saved(";", european, "Größen in €\n", encoding="cp1252"),
    "gzip": gzip.compress(saved(";", encoding="utf-16")),
    "day first": saved(cell=dated("{2}.{1}.{0}")),
    "month first": saved(cell=dated("{1}/{2}/{0}")),
    "a spreadsheet's serial days": saved(cell=serial),
    "accents apart, as on a Mac": unicodedata.normalize("NFD", saved().decode()).encode(),
    "a separator after each row": saved().replace(b"\r\n", b",\n").replace(b"day,", b"day"),
    "R's row names": b"".join(b"r%d," % n * bool(n) + row for n, row in enumerate(saved().splitlines(True))),
    "JSON Lines": "".join(json.dumps(dict(zip(NAMES, row, strict=True))) + "\n" for row in ROWS).encode(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_found_and_written_into_the_job(tmp_path, layout):
    clean, other = write(tmp_path / "clean.csv", saved()), write(tmp_path / "other.txt", LAYOUTS[layout])
    (expected, _), (job, _) = drafted(clean, "click"), drafted(other, "click")
    assert spec.input_columns(expected) == ["price", "size", "day", "city"]
    assert read(job, other) == read(expected, clean)
    job.input.CopyFrom(expected.input)
    assert job == expected


def test_a_draft_for_commas_also_reads_a_tsv_file(tmp_path):
    job, _ = drafted(path := write(tmp_path / "a.csv", saved()), "click")
    assert read(job, write(tmp_path / "b.tsv", saved("\t"))) == read(job, path)


def test_spaces_separate_named_columns(tmp_path):
    path = write(tmp_path / "a.txt", "u1 3.5\nu2 1\nu1 2\n")
    assert drafted(path, "y", "--columns", "user", "y")[0].input.separator == " "


@pytest.mark.parametrize("separator", ";\t")
def test_the_separator_of_very_long_rows_is_found(tmp_path, separator):
    rows = [["y", *(f"{n}".zfill(200) for n in range(300))]]
    rows += [[str(row % 2), *(f"{n},{'5' * (150 + row)}" for n in range(300))] for row in range(6)]
    path = write(tmp_path / "a.csv", "".join(separator.join(row) + "\n" for row in rows))
    assert find_layout(path, Job.Input(), (), ["y"]).separator == separator


def test_an_old_encoding_is_found_however_late_it_shows(tmp_path, small_blocks):
    small_blocks(100)
    (folder := tmp_path / "days").mkdir()
    write(folder / "1.csv", "y,city\n" + "0,Oslo\n1,Bern\n" * 50)
    write(folder / "2.csv", ("y,city\n" + "0,Oslo\n1,Bern\n" * 50 + "1,Köln\n").encode("cp1252"))
    job, notes = drafted(folder)
    assert (job.input.encoding, "Windows-1252" in notes) == ("cp1252", True)


def test_movielens_needs_only_the_names_of_its_columns(tmp_path):
    path = write(
        tmp_path / "ratings.dat",
        "".join(f"{n % 9}::{n % 7:07}::{n % 5}::{97830 + n}0760\n" for n in range(99)),
    )
    assert "--columns" in refusal(path, "rating")
    job, _ = drafted(path, "rating", "--columns", "user", "film", "rating", "time")
    assert (job.input.separator, job.input.spellings["time"].time_format) == ("::", "seconds")
    assert spec.numeric_columns(job) == ["user", "time"]


@pytest.mark.parametrize(
    ("line", "inputs"), [("{y} {n}:1 20:0.5", ["features"]), ("{y} 0:{n}:1 3:{n}:2", ["field_0", "field_3"])]
)
def test_sparse_rows_are_known_by_their_looks(tmp_path, line, inputs):
    path = write(
        tmp_path / "train", "".join(line.format(y=["-1", "+1"][n % 2], n=n % 6) + "\n" for n in range(60))
    )
    job, _ = drafted(path, "label")
    assert (spec.input_columns(job), job.label.classes, len(read(job, path))) == (inputs, ["-1", "+1"], 60)


def test_an_ambiguous_date_is_refused_until_its_order_is_given(tmp_path):
    path = write(tmp_path / "a.csv", "y,day\n0,01/01/2024\n1,01/02/2024\n0,03/02/2024\n")
    assert "row 3, column 'day': '01/02/2024' may have the day or the month first" in refusal(path)
    for order, form in (("day-first", "%d/%m/%Y"), ("month-first", "%m/%d/%Y")):
        assert drafted(path, "y", "--dates", order)[0].input.spellings["day"].time_format == form


def test_an_ambiguous_comma_is_refused_until_its_meaning_is_given(tmp_path):
    path = write(tmp_path / "a.csv", "y;x\n0;1,250\n1;3,750\n")
    assert "row 2, column 'x': '1,250' may have a decimal comma or not" in refusal(path)
    for mark, center in ((",", 2.5), (".", 2500)):
        assert drafted(path, "y", "--decimal", mark)[0].numeric[0].center == center


def test_a_malformed_row_is_named_and_does_not_spoil_the_layout(tmp_path):
    path = write(tmp_path / "a.csv", saved(";", below="1;Oslo\n"))
    assert "row 82, column 'price': expected 5 values separated by ';'" in refusal(path, "click")


def test_a_sorted_file_is_sampled_from_end_to_end(tmp_path, monkeypatch, small_blocks):
    small_blocks(2000)
    monkeypatch.setattr(sample, "_ROWS", 1000)
    classes = ["a"] * 15_000 + ["rare", "NA"] + ["z"] * 5000
    path = write(tmp_path / "a.csv", "y,n,x\n" + "".join(f"{y},{n},{n / 7}\n" for n, y in enumerate(classes)))
    job, notes = drafted(path)
    assert "1,005 of the 20,002 rows" in notes
    assert (job.label.classes, job.label.drop_missing, spec.input_columns(job)) == (
        ["a", "rare", "z"],
        True,
        ["x"],
    )
    assert job.numeric[0].center == pytest.approx(10_000 / 7, rel=0.06)
