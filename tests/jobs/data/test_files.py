import bz2
import csv
import gzip
import io
import math
import random

import pyarrow as pa
import pytest
from reading import CLEAN, HEADER, ROWS, columns_of, make_job, read, row_of, write

from torchtpuemb.jobs.data.formats import delimited, streams
from torchtpuemb.jobs.data.paths import data_files
from torchtpuemb.jobs.errors import JobError

EXPECTED = [
    (1, pytest.approx(math.log(4)), row_of("18446744073709551615"), row_of("Zürich"), [1, 2]),
    (0, 0, row_of("7"), row_of(""), []),
    (1, pytest.approx(-math.log(1.5)), row_of("8"), row_of("New York"), [9]),
]
TYPED = {
    "Click": [True, False, True],
    "price": [3.0, math.nan, -0.5],
    "user": pa.array([2**64 - 1, 7, 8], pa.uint64()),
    "city": pa.array(["Zürich", None, " New York"]).dictionary_encode(),
    "tags": [[1, 2], None, [9, None]],
}
SAME_ROWS = {
    "clean.csv": (CLEAN, ""),
    "tabs.tsv": (CLEAN.replace(",", "\t"), ""),
    "tabs.tsv.gz": (gzip.compress(CLEAN.replace(",", "\t").encode()), ""),
    "packed.csv.bz2": (bz2.compress(CLEAN.encode()), ""),
    "crlf.csv": (CLEAN.replace("\n", "\r\n"), ""),
    "no_last_newline.csv": (CLEAN.rstrip(), ""),
    "bom.csv": ("\ufeff" + CLEAN.replace("click", '"click"'), ""),
    "blank_lines.csv": ("\n" + CLEAN.replace("\n", "\n\n  \n,,,,\n"), ""),
    "spaces.csv": (CLEAN.replace(",", ", ").replace("|", " | "), ""),
    "capitals.csv": (HEADER.upper() + "".join(ROWS), ""),
    "quoted.csv": ("".join('"' + row.replace(",", '","') + '"\n' for row in CLEAN.splitlines()), ""),
    "spaced_quotes.csv": ("".join('"' + row.replace(",", '", "') + '"\n' for row in CLEAN.splitlines()), ""),
    "other_columns.csv": ("".join(f"x,{row}" for row in [HEADER, *ROWS]), ""),
    "words.csv": (CLEAN.replace("\n1,", "\nTRUE,").replace("\n0,,", "\n0.0,NA,"), ""),
    "pandas.csv": (CLEAN.replace(",7,", ",7.0,").replace("|2", "|2.0"), ""),
    "missing.csv": (CLEAN.replace("0,,7,,", "0, -,7,-,-"), 'missing: "-"'),
    "semicolons.csv": (CLEAN.replace(",", ";").replace("|", ","), 'separator: ";" bag_separator: ","'),
    "latin.csv": (CLEAN.encode("latin-1"), 'encoding: "latin-1"'),
    "utf16.csv": (CLEAN.encode("utf-16"), 'encoding: "utf-16"'),
    "title.csv": ("Clicks\n1,2,3,4,5\n" + CLEAN, "skip_rows: 2"),
    "comments.csv": ("# a\n" + CLEAN + "# b\n# c,1,2,3,4\n", 'comment: "#"'),
    "headless.csv": ("\ufeff" + "".join(ROWS), 'columns: ["click", "price", "user", "city", "tags"]'),
    "header_as_well.csv": (CLEAN, 'columns: ["Click", "price", "user", "city", "tags"]'),
    "notes.csv": ("".join(f'"a\nb",{row}' for row in [HEADER, *ROWS]), "quotes: MULTILINE"),
    "inches.csv": ("".join(f'"5,{row}' for row in [HEADER, *ROWS]), "quotes: LITERAL"),
    "colons.dat": (CLEAN.replace(",", "::"), 'separator: "::"'),
    "mac.csv": (CLEAN.replace("\n", "\r"), ""),
    "gzip_without_a_suffix": (gzip.compress(CLEAN.encode()), ""),
    "packed.csv.zst": (pa.compress(CLEAN.encode(), "zstd", asbytes=True), ""),
    "joined.csv": (HEADER + ROWS[0] + "\ufeff" + HEADER + ROWS[1] + HEADER.upper() + ROWS[2], ""),
    "total.csv": (CLEAN + "Total,2.5,,,\n,Total,1,,\nTotal,3\n", 'summary_row: "Total"'),
    "decimal_commas.csv": (CLEAN.replace(",", ";").replace(".", ","), 'separator: ";" decimal_comma: true'),
    "euros.csv": (CLEAN.replace("-0.5", "-€0.50"), 'spellings { key: "price" value { unit: "€" } }'),
    "brackets.csv": (
        CLEAN.replace("1|2", "\"['1', '2']\"").replace(",9", ",[9]"),
        'spellings { key: "tags" value { bag_separator: "," } }',
    ),
    "reordered.csv": (
        "".join(",".join(row.split(",")[::-1]) + "\n" for row in CLEAN.splitlines()),
        'columns: ["click", "price", "user", "city", "tags"]',
    ),
    "rows.jsonl": (
        '{"click": true, "price": 3, "user": 18446744073709551615, "city": "Zürich", "tags": [1, 2]}\n\n'
        '{"click": 0, "user": "7", "city": null}\r\n'
        '{"city": "New York", "click": 1, "price": -5e-1, "user": 8, "tags": 9}',
        "",
    ),
    "typed.parquet": (TYPED, ""),
    "missing.parquet": (TYPED | {"price": [3, -99, -0.5], "tags": [[1, 2], [-99], [9]]}, 'missing: "-99"'),
    "text_bags.parquet": (TYPED | {"tags": ["1|2", "", "9"]}, ""),
}


@pytest.mark.parametrize("name", SAME_ROWS)
@pytest.mark.parametrize("block", [3, 1 << 20])
def test_a_messy_file_reads_as_the_clean_one(tmp_path, small_blocks, block, name):
    small_blocks(block)
    content, layout = SAME_ROWS[name]
    assert read(make_job(f"input {{ {layout} }}"), write(tmp_path / name, content)) == EXPECTED


def test_files_of_different_formats_are_read_in_turn(tmp_path):
    paths = [write(tmp_path / "a.csv", CLEAN), write(tmp_path / "b.csv", HEADER)]
    assert read(make_job("batch_size: 4"), *paths, write(tmp_path / "c.parquet", TYPED)) == EXPECTED * 2


def test_integer_ids_that_pandas_turned_into_floats_hash_as_integers(tmp_path):
    rows = read(make_job(), write(tmp_path / "a.parquet", TYPED | {"user": [1e15, math.nan, 8.0]}))
    assert [row[2] for row in rows] == [row_of(10**15), row_of(""), row_of(8)]


def test_buckets_crosses_classes_and_scaling_mean_what_the_proto_says(tmp_path):
    job = """
    label { column: "y" classes: ["low", "mid", "high"] aliases { key: "high." value: "high" } }
    numeric { columns: "a" center: 10 scale: 5 }
    embedding { columns: "a" ids: BUCKETS boundaries: [5, 20] dim: 1 }
    embedding { columns: "b" ids: POWERS_OF_TWO dim: 1 }
    embedding { columns: "c" ids: ROW_NUMBERS rows: 3 dim: 1 }
    embedding { crosses { columns: ["b", "c"] } rows: 1000 dim: 1 }
    perceptron {}
    """
    path = write(tmp_path / "a.csv", "y,a,b,c\nlow,0,-1,0\nMid,5,0,2\nhigh,20,7,\nhigh.,,8,1\n")
    assert read(make_job(base=job), path) == [
        (0, -2, 0, 0, 0, row_of("-1", "0")),
        (1, -1, 1, 1, 2, row_of("0", "2")),
        (2, 2, 2, 4, -1, row_of("7", "")),
        (2, 0, 3, 5, 1, row_of("8", "1")),
    ]


WRONG = {
    "short.csv": (CLEAN + "\n1,2,3\n", "row 6, column 'city': expected 5 values .* found 3"),
    "long.csv": (CLEAN + "1,2,3,4,5,6\n", "row 5, after column 'tags': expected 5 values .* found 6"),
    "label.csv": (CLEAN + "\n \n2,1,1,a,1\n", "row 7, column 'click': '2' is not one of the labels"),
    "no_label.csv": (CLEAN + ",1,1,a,1\n", "row 5, column 'click': a missing value is not a label"),
    "number.csv": (CLEAN + "1,NA,1,a,1\n1,1 kg,1,a,1\n" + ROWS[0], "row 6, column 'price': '1 kg' is not a"),
    "infinity.csv": (CLEAN + "1,inf,1,a,1\n", "row 5, column 'price': 'inf' is too large"),
    "large_id.csv": (CLEAN + "1,1,1,a,3|10\n", "row 5, column 'tags': '10' is not a row number from 0 to 9"),
    "negative_id.csv": (CLEAN + "1,1,1,a,-1\n", "row 5, column 'tags': '-1' is not a row number"),
    "column.csv": (CLEAN.replace("city", "town"), "no column 'city' among .*'town'.*row 1"),
    "twice.csv": (CLEAN.replace("tags", "user"), "2 columns are named 'user'"),
    "semicolons.csv": (CLEAN.replace(",", ";"), "no column 'click' .*set separator"),
    "stray_quotes.csv": (CLEAN + '1,1,1,"a,1\n0,1,1,b",1\n', "row 5, column 'city': a quote is not closed"),
    "latin.csv": (CLEAN.encode("latin-1"), "name its encoding"),
    "late_latin.csv": ((HEADER + ROWS[1] * 9000 + ROWS[0]).encode("latin-1"), "9002.*name its encoding"),
    "empty.csv": ("\n", "the file is empty"),
    "cut.csv.gz": (gzip.compress(CLEAN.encode())[:-12], "cannot be read"),
    "utf16.csv": (CLEAN.encode("utf-16"), "row 1: .*name its encoding"),
    "utf16_bare.csv": (CLEAN.encode("utf-16-le")[:60], "row 1: .*looks like UTF-16"),
    "open_quote.csv": (CLEAN + '1,"1,1,a,1\n' + ROWS[0], "row 5: a quote is not closed"),
    "unit.csv": (CLEAN + "1,$5,1,a,1\n", "row 5, column 'price': '.5' is not a number"),
    "grouping.csv": (CLEAN + '1,"12,5",1,a,1\n', "row 5, column 'price': '12,5' is not a number"),
    "text.parquet": (CLEAN, "cannot be read"),
    "label.parquet": (TYPED | {"Click": [0, 1, 2]}, "row 3, column 'click': 2 is not one of the labels"),
    "rounded.parquet": (TYPED | {"user": [1.0, 1e19, 2.0]}, "row 2, column 'user': 1e.19 is a float"),
    "list.parquet": (TYPED | {"user": [[1], [2, 4], [3]]}, "row 2, column 'user': .* bags: true"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_file_is_an_error_that_says_where(tmp_path, name):
    content, message = WRONG[name]
    with pytest.raises(JobError, match=f"{name}.*{message}"):
        read(make_job(), write(tmp_path / name, content))


def test_rows_are_numbered_correctly_far_into_a_file(tmp_path, small_blocks):
    small_blocks(256)
    lines = [HEADER, *[ROWS[0], " \n", "\n", ROWS[1]] * 200, "1,x,1,a,1\n"]
    with pytest.raises(JobError, match=f"row {len(lines)}, column 'price'"):
        read(make_job(), write(tmp_path / "a.csv", "".join(lines).replace("\n", "\r\n")))


def test_a_row_of_nothing_but_missing_texts_is_not_dropped_as_blank(tmp_path):
    path = write(tmp_path / "a.csv", CLEAN + "?,?,?,?,?\n")
    with pytest.raises(JobError, match="row 5, column 'click': a missing value"):
        read(make_job('input { missing: "?" }'), path)


def test_rows_without_a_label_are_left_out_if_the_job_says_so(tmp_path):
    path = write(tmp_path / "a.csv", HEADER + ",EUR,,,\n" + "".join(ROWS) + "NA,1,1,a,1\n")
    assert read(make_job("label { drop_missing: true }"), path) == EXPECTED
    assert (
        len(
            read(
                make_job("label { drop_missing: true }"), write(path, CLEAN + "NA,1,1,a,1\n"), labelled=False
            )
        )
        == 4
    )


@pytest.mark.parametrize("seed", range(20))
def test_random_text_reads_as_pythons_csv_module_wrote_it(tmp_path, small_blocks, seed):
    chance = random.Random(seed)
    small_blocks(chance.choice([1, 17, 300]))
    separator, ending = chance.choice(",;\t|"), chance.choice(["\n", "\r\n"])
    cell = lambda: "a" + "".join(chance.choices(",;\t|\"\n é'", k=chance.randrange(5))) + "z"  # noqa: E731
    rows = [[cell() for _ in range(3)] for _ in range(40)]
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=ending).writerows(
        [list("pqr"), *rows]
    )
    path = write(tmp_path / "a.txt", text.getvalue())
    found = columns_of(path, separator=separator, quotes="MULTILINE")
    assert list(map(list, zip(*found.values(), strict=True))) == rows


def test_a_row_of_several_megabytes_is_read(tmp_path):
    rows = read(make_job(), write(tmp_path / "a.csv", CLEAN + "1,1,1,a," + "|".join("7" * 1_500_000) + "\n"))
    assert (rows[:3], rows[3][-1]) == (EXPECTED, [7] * 1_500_000)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.libsvm"])
def test_a_row_past_the_limit_is_refused_by_its_number(tmp_path, monkeypatch, small_blocks, name):
    small_blocks(1000)
    monkeypatch.setattr(streams, "LONGEST_ROW", 1 << 20)
    line = {"a.csv": "1\n", "a.jsonl": '{"a": 1}\n', "a.libsvm": "1 1:1\n"}[name]
    with pytest.raises(JobError, match="row 701: it is longer than the limit of 1 MiB"):
        columns_of(write(tmp_path / name, line * 700 + "1" * (2**20 + 1) + "\n" + line))


def test_columns_past_the_limit_are_refused(tmp_path):
    with pytest.raises(JobError, match="row 1: it has more than the limit of 100,000 columns"):
        columns_of(write(tmp_path / "a.csv", "a," * delimited.MOST_COLUMNS + "a\n"))


def test_folders_and_patterns_stand_for_their_data_files_in_order(tmp_path):
    names = ["a[1].csv", "day=1/part-0", "day=1/part-1", "day=2/part-0"]
    for name in [*names, "day=1/_SUCCESS", "day=1/.part-0.crc", "_temporary/part-9", "README.md"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(CLEAN)
    (tmp_path / "part-without-rows").touch()

    def found(name):
        return [path.relative_to(tmp_path).as_posix() for path in data_files([tmp_path / name])]

    assert found("") == names
    assert found("day=*") == found("day=*/*") == names[1:]
    assert found("a[1].csv") == found("**/*.csv") == names[:1]
    with pytest.raises(JobError, match="no file matches"):
        found("*.parquet")
    (tmp_path / "empty").mkdir()
    with pytest.raises(JobError, match="no files in this folder"):
        found("empty")
