"""A generated click log whose true click probabilities are known."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

_USERS, _ITEMS, _TOPICS, _TASTES = 20_000, 5_000, 200, 4
_ROWS_AT_ONCE = 250_000


class ClickLog:
    """Users with 64-bit ids are shown items, on pages about 0 to 5 topics, at some position and price.

    Each user, item and topic has a hidden bias, and users and items have hidden tastes whose dot product
    matters as much, so a model has to learn interactions. Users and items follow power laws.
    """

    def __init__(self, seed: int = 0) -> None:
        self._random = random = np.random.default_rng(seed)
        self._user_ids = random.integers(2**64, size=_USERS, dtype=np.uint64)
        self._user_bias, self._item_bias, self._topic_bias = (
            random.normal(0, 0.7, count) for count in (_USERS, _ITEMS, _TOPICS)
        )
        self._user_taste, self._item_taste = (
            random.normal(0, 0.8, (count, _TASTES)) for count in (_USERS, _ITEMS)
        )

    def write(self, path: Path, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Write new rows as Parquet, and return their true logits and their clicks."""
        logits, clicks = [], []
        with pyarrow.parquet.ParquetWriter(path, self._draw(0)[0].schema) as writer:
            for start in range(0, rows, _ROWS_AT_ONCE):
                table, logit = self._draw(min(_ROWS_AT_ONCE, rows - start))
                writer.write_table(table)
                logits.append(logit)
                clicks.append(table["click"].to_numpy())
        return np.concatenate(logits), np.concatenate(clicks)

    def _draw(self, rows: int) -> tuple[pa.Table, np.ndarray]:
        random = self._random
        user, item = self._popular(_USERS, rows), self._popular(_ITEMS, rows)
        lengths = random.integers(6, size=rows)
        topics = random.integers(_TOPICS, size=lengths.sum())
        position, price = random.integers(1, 11, rows), random.lognormal(3, 1, rows).round(2)
        topic_sums = np.bincount(np.repeat(np.arange(rows), lengths), self._topic_bias[topics], rows)
        logit = (
            self._user_bias[user]
            + self._item_bias[item]
            + (self._user_taste[user] * self._item_taste[item]).sum(1)
            + topic_sums / np.maximum(lengths, 1)
            - 0.5 * np.log(position)
            - 0.2 * np.log1p(price)
        )
        columns = {
            "click": (random.logistic(size=rows) < logit).astype(np.int8),
            "user": self._user_ids[user],
            "item": item,
            "topics": pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), topics),
            "position": position,
            "price": price,
        }
        return pa.table(columns), logit

    def _popular(self, count: int, rows: int) -> np.ndarray:
        shares = np.arange(1, count + 1) ** -1.05
        return self._random.choice(count, rows, p=shares / shares.sum())
