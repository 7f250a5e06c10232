"""Made-up data in the format of each recipe's real data, to try the recipes with no download.

    python recipes/generate_data.py runs/data

Every value has a hidden effect on the label, and every user a hidden taste, so there is something to learn.
A score on this data says nothing about the score on the real data.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from criteo_multi_hot import BAG_SIZES, NUMBERS, ROWS

AVAZU_COLUMNS = (
    "C1", "banner_pos", "site_id", "site_domain", "site_category", "app_id", "app_domain", "app_category",
    "device_id", "device_ip", "device_model", "device_type", "device_conn_type",
    "C14", "C15", "C16", "C17", "C18", "C19", "C20", "C21",
)  # fmt: skip
ADULT_COLUMNS = {  # the numbers that a column may hold, or how many categories it has
    "age": range(17, 91), "workclass": 8, "fnlwgt": range(20_000, 500_000), "education": 16,
    "education-num": range(1, 17), "marital-status": 7, "occupation": 14, "relationship": 6, "race": 5,
    "sex": 2, "capital-gain": range(0, 20_000, 500), "capital-loss": range(0, 4_000, 100),
    "hours-per-week": range(20, 80), "native-country": 41,
}  # fmt: skip


def labelled_examples(random, count, sizes):
    """`[count]` labels of 0 or 1, and `[count, columns]` values, each below its column's entry in `sizes`.

    A few values are common and most are rare. The chance of a 1 follows the sum of the values' effects.
    """
    values = (random.zipf(1.3, (count, len(sizes))) - 1) % sizes
    effects = random.normal(size=(1000, len(sizes)))  # rare values share theirs
    logits = np.take_along_axis(effects, values % len(effects), 0).sum(1)
    logits = 3 * (logits - logits.mean()) / logits.std() - 1.5
    return (random.logistic(size=count) < logits).astype(np.int32), values


def ratings(random, users=300, films=400, genres=8, per_user=50):
    """Rows of user, film, stars and time, shuffled. Ids start at 1.

    Users pick popular films and those of the genres that they like, and stay with one genre for a while.
    """
    genre, quality = random.integers(genres, size=films), random.normal(size=films)
    rows = []
    for user in range(users):
        liking = random.normal(size=genres)[genre]
        appeal, latest_genre = np.exp(liking + 0.5 * quality), None
        for time in range(per_user):
            chances = appeal * np.where(genre == latest_genre, 20, 1)
            film = random.choice(films, p=chances / chances.sum())
            appeal[film], latest_genre = 0, genre[film]  # nobody rates a film twice
            stars = round(2.8 + 0.6 * liking[film] + 0.5 * quality[film] + random.normal(scale=0.4))
            rows.append((user + 1, film + 1, min(max(stars, 1), 5), time))
    return random.permutation(rows)


def write_movielens(folder, random):
    rows = ratings(random)
    fifth = len(rows) // 5
    for name, part in (("u.data", rows), ("u1.base", rows[fifth:]), ("u1.test", rows[:fifth])):
        np.savetxt(folder / name, part, "%d", "\t")


def write_criteo(folder, random):
    clicks, values = labelled_examples(random, 10_000, [10_000] * NUMBERS + list(ROWS))
    formats = ["%d"] * (1 + NUMBERS) + ["%08x"] * len(ROWS)
    np.savetxt(folder / "train.txt", np.column_stack([clicks, values]), formats, "\t")


def write_multi_hot(folder, random):
    clicks, values = labelled_examples(random, 16_000, [10_000] * NUMBERS + list(ROWS))
    for day, examples in enumerate(np.split(np.arange(len(clicks)), 4)):
        numbers, categories = values[examples, :NUMBERS], values[examples, NUMBERS:]
        # As in MLPerf's data, a category stands for a fixed bag that starts with its own id.
        bags = {
            str(table): ((categories[:, table, None] + 7919 * np.arange(size)) % rows).astype(np.int32)
            for table, (rows, size) in enumerate(zip(ROWS, BAG_SIZES, strict=True))
        }
        np.save(folder / f"day_{day}_dense.npy", np.log(numbers + 3, dtype=np.float32))
        np.savez(folder / f"day_{day}_sparse_multi_hot.npz", **bags)
        np.save(folder / f"day_{day}_labels.npy", clicks[examples, None])


def write_avazu(folder, random):
    clicks, values = labelled_examples(random, 6_000, [5_000] * len(AVAZU_COLUMNS))
    rows = np.column_stack([np.arange(len(clicks)), clicks, np.full(len(clicks), 14102100), values])
    header = ",".join(["id", "click", "hour", *AVAZU_COLUMNS])
    with gzip.open(folder / "train.gz", "wt") as file:
        np.savetxt(file, rows, "%d", ",", header=header, comments="")


def write_adult(folder, random):
    choices = [
        kind if isinstance(kind, range) else [f"{name}-{number}" for number in range(kind)]
        for name, kind in ADULT_COLUMNS.items()
    ]
    labels, values = labelled_examples(random, 8_000, [len(column) for column in choices])
    lines = [
        ", ".join([*(str(column[value]) for column, value in zip(choices, row, strict=True)), income])
        for row, income in zip(values, np.where(labels, ">50K", "<=50K"), strict=True)
    ]
    (folder / "adult.data").write_text("".join(f"{line}\n" for line in lines[2_000:]))
    (folder / "adult.test").write_text("".join(f"{line}.\n" for line in lines[:2_000]))


WRITERS = {
    "adult": write_adult,
    "avazu": write_avazu,
    "criteo": write_criteo,
    "movielens": write_movielens,
    "multi_hot": write_multi_hot,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help=f"it gets the folders {', '.join(WRITERS)}")
    folder = parser.parse_args().folder
    # The files have the names of the real ones, which must not be lost.
    if taken := [folder / name for name in WRITERS if (folder / name).exists()]:
        parser.error(f"{taken[0]} exists already; give a new folder")
    for name, write in WRITERS.items():
        (folder / name).mkdir(parents=True)
        write(folder / name, np.random.default_rng(0))
        print(f"{folder / name}: {' '.join(sorted(path.name for path in (folder / name).iterdir()))}")


if __name__ == "__main__":
    main()
