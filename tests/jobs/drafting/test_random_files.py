import csv
import random

import numpy as np
import pytest
from reading import read

from torchtpuemb.cli import main
from torchtpuemb.jobs.job import checks, spec

NAMES = ["a", "user_id", "time", "date", "x:float", "tags:token_seq", "", "Größe", "a b", '"q"', "#", "=1+1"]
CELLS = [
    *(
        "",
        " ",
        "NA",
        "None",
        "?",
        "-",
        "inf",
        "nan",
        "0",
        "1",
        "-1",
        "+1",
        "007",
        "1.0",
        "1.10",
        "1e400",
        "1e38",
    ),
    *(
        "1,5",
        "1,234",
        "1.234",
        "1.234,5",
        "1 234",
        "$5",
        "5 €",
        "(3)",
        "12%",
        "5.",
        ".",
        "1e5",
        "1.2E+18",
        "٣",
    ),
    *(
        "2024-02-30",
        "2024-01-02",
        "2024-01-02T03:04:05Z",
        "13/01/2024",
        "1/2/24",
        "12:30",
        "1700000000",
        "45000",
    ),
    *("a|b", "|", "1^2", "a b", "1,2,3", "[]", "[1, 2]", '"', "'", "é", "yes", "no", "Total", "9" * 30),
]


@pytest.mark.parametrize("seed", range(60))
def test_init_refuses_a_file_in_a_line_or_drafts_a_job_that_reads_it(tmp_path, capsys, seed):
    chance, path, out = random.Random(seed), tmp_path / "a.csv", tmp_path / "job.pbtxt"
    names = ["y", *chance.sample(NAMES, chance.randint(1, 5))]
    pools = [
        chance.sample(CELLS, chance.randint(1, 4)) + ["0", "1", "2.5"][: chance.randrange(4)] for _ in names
    ]
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = ([chance.choice(pool) for pool in pools] for _ in range(chance.choice([1, 3, 40])))
        csv.writer(file, delimiter=chance.choice(",;\t")).writerows([names, *rows])
    if main(["init", str(path), "--label", "y", "--out", str(out)]):
        assert str(path) in capsys.readouterr().err
    else:
        job = checks.read_job(out)
        assert np.isfinite([row[: 1 + spec.numeric_width(job)] for row in read(job, path)]).all()
