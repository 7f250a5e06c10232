"""The policy of a keyed table, written as plainly as possible."""

from collections import Counter

EDGE_KEYS = [0, -1, 2**63 - 1, -(2**63)]


class Policy:
    def __init__(self, table):
        self.table, self.rows, self.last, self.uses = table, {}, {}, Counter()
        self.waiting, self.arrivals = {}, 0  # for each key, when it began to wait and its count
        self.clock = self.admissions = self.evictions = self.misses = 0

    def look_up(self, keys, held=()):
        """The keys that are admitted."""
        self.clock += 1
        counts = Counter(keys)
        missing = sorted(counts.keys() - self.rows.keys())
        admitted = [key for key in missing if self._count(key) + counts[key] >= self.table.admit_after]
        for key in missing:
            if key in admitted:
                self.waiting.pop(key, None)
                self.rows[key], self.uses[key] = self._free_row({*keys, *held}), 0
                self.admissions += 1
            else:
                self._wait(key, counts[key])
        window = self.table.admission_window or 4096
        self.waiting = {
            key: entry for key, entry in self.waiting.items() if self.arrivals - entry[0] < window
        }
        for key in counts.keys() & self.rows.keys():
            self.last[key] = self.clock
            self.uses[key] += counts[key]
        return admitted

    def _count(self, key):
        return self.waiting[key][1] if key in self.waiting else 0

    def _wait(self, key, count):
        if key not in self.waiting:
            self.arrivals += 1
            self.waiting[key] = [self.arrivals, 0]
        self.waiting[key][1] += count
        self.misses += count

    def _free_row(self, kept):
        if len(self.rows) < self.table.capacity:
            return len(self.rows)
        self.evictions += 1
        by_count = self.table.evict == "lfu"
        victim = min(
            self.rows.keys() - kept, key=lambda k: (self.uses[k] * by_count, self.last[k], self.rows[k])
        )
        return self.rows.pop(victim)

    def keys(self):
        return sorted(self.rows, key=self.rows.get)
