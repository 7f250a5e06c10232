"""Counts of the keys that have been seen too rarely to get a row."""

import numpy as np

from torchtpuemb.keys.index import ABSENT, Index

_OLDEST = 1 << 16  # added to the saved count of the oldest place, unless that is the first


class WaitingKeys:
    """A ring of exact counts. A sketch would hold more keys, but would admit some too early."""

    def __init__(self, size: int) -> None:
        self._index, self._counts = Index(size), np.zeros(size, np.uint16)  # 0 where no key is
        self._oldest = 0

    @property
    def nbytes(self) -> int:
        return self._index.nbytes + self._counts.nbytes

    def __len__(self) -> int:
        return int(np.count_nonzero(self._counts))

    def counts(self, keys: np.ndarray) -> np.ndarray:
        places = self._index.find(keys)
        return np.where(places == ABSENT, 0, self._counts[places])

    def record(self, keys: np.ndarray, counts: np.ndarray) -> None:
        """Set the counts of distinct keys, or with 0 forget them. New keys displace the oldest."""
        places = self._index.find(keys)
        is_known = places != ABSENT
        self._counts[places[is_known]] = counts[is_known]
        self._index.remove(places[is_known & (counts == 0)])
        is_new = ~is_known & (counts > 0)
        self.append(keys[is_new], counts[is_new])

    def append(self, keys: np.ndarray, counts: np.ndarray) -> None:
        """Give absent keys the next places. A count of 0 leaves its place empty."""
        size = len(self._counts)
        keys, counts = keys[-size:], counts[-size:]
        places = (self._oldest + np.arange(len(keys))) % size
        self._index.remove(places[self._counts[places] > 0])
        self._index.add(keys[counts > 0], places[counts > 0])
        self._counts[places] = counts
        self._oldest = (self._oldest + len(keys)) % size

    def saved(self) -> tuple[np.ndarray, np.ndarray]:
        """The key and the count of every place. They keep their places, so little changes between saves."""
        keys, taken = np.zeros(len(self._counts), np.int64), np.flatnonzero(self._counts)
        keys[taken], counts = self._index.keys(taken), self._counts.astype(np.int64)
        counts[self._oldest] += _OLDEST * (self._oldest > 0)
        return keys, counts

    def restore(self, keys: np.ndarray, counts: np.ndarray) -> None:
        """Fill a new ring from what one of any size has `saved`."""
        oldest = int(np.argmax(counts >= _OLDEST)) if len(counts) else 0
        self._oldest = oldest % len(self._counts)
        self.append(np.roll(keys, -oldest), np.roll(counts, -oldest) % _OLDEST)
