"""A CPU training step on a keyed table with a million resident keys, beside a plain table's."""

import numpy as np
import torch
from harness import Workload, check_equal, heading, race, show, verdict

import torchtpuemb as te

ROWS = 1_000_000
WORKLOADS = {
    "one id": Workload([ROWS], 64, 4096, 1),
    "multihot": Workload([ROWS], 64, 2048, 20),
    "uniform": Workload([ROWS], 64, 4096, 8, exponent=0),
}
POLICIES = {
    "no eviction": {},
    "lru": {"evict": "lru"},
    "lfu, admit_after=2": {"evict": "lfu", "admit_after": 2},
}
RANDOM = torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63, 2 * ROWS))
PATTERNS = {
    "random": RANDOM[:ROWS],
    "steps of 1": torch.arange(ROWS),
    "steps of 1,000,003": torch.arange(ROWS) * 1_000_003,
    "high bits only": torch.arange(ROWS) << 44,
}


class Trainer:
    """It starts from `values`. Row `i` of them has the key `keys[i]`, if the table is keyed."""

    def __init__(self, values, keys=None, **policy):
        table = (te.Table if keys is None else te.KeyedTable)("t", *values.shape, "sum", **policy)
        self.embeddings, self.keys = te.EmbeddingCollection([table]), keys
        state = {"parameters": values} | ({} if keys is None else {"keys": keys})
        te.load(self.embeddings, None, state, table_name="t")
        self.optimizer = te.optim.Adagrad(self.embeddings.parameters(), 0.01, eps=1e-3)

    def step(self, ids, upstream):
        self.embeddings({"t": ids})["t"].backward(upstream)
        self.optimizer.step()
        self.optimizer.zero_grad()


def measure(workload, trainers, batches=88):
    """Each contender's ids are made beforehand."""
    upstream = torch.randn(workload.batch_size, workload.dim) / 10
    inputs = [
        {name: ids if trainer.keys is None else trainer.keys[ids] for name, trainer in trainers.items()}
        for (ids,) in workload.batches(batches)
    ]
    steps = {name: lambda batch, name=name: trainers[name].step(batch[name], upstream) for name in trainers}
    return race(steps, inputs)


def resident(values):
    heading("Adagrad step, every key resident (ms)", "workload", "plain", *POLICIES, "worst ratio")
    trainers = {"plain": Trainer(values)}
    trainers |= {name: Trainer(values, PATTERNS["random"], **policy) for name, policy in POLICIES.items()}
    ratios = []
    for name, workload in WORKLOADS.items():
        times = measure(workload, trainers)
        ratios.append(max(times[policy] for policy in POLICIES) / times["plain"])
        show(name, *times.values(), ratios[-1])
    plain, *keyed = (trainer.embeddings for trainer in trainers.values())
    for embeddings in keyed:
        check_equal(embeddings.tables["t"].weight, plain.tables["t"].weight)
    sizes = [embeddings.describe().keyed[0].bytes / ROWS for embeddings in keyed]
    show("bytes of map a row", "-", *sizes, "-")
    verdict("a step, over a plain table's", max(ratios), at_most=1.5)
    verdict("bytes of map a row", max(sizes), at_most=48)


def patterns(values):
    heading("Adagrad step, uniform workload, by the pattern of the keys (ms)", *PATTERNS)
    trainers = {name: Trainer(values, keys) for name, keys in PATTERNS.items()}
    show(*measure(WORKLOADS["uniform"], trainers).values())


def churn(values):
    heading("Adagrad step of 4,096 ids on a full table (ms)", "new keys a step", "lru", "lfu")
    upstream = torch.randn(4096, values.shape[1]) / 10
    for count in (41, 410, 4096):
        trainers = {evict: Trainer(values, RANDOM[:ROWS], evict=evict) for evict in ("lru", "lfu")}
        batches = [
            torch.cat([new, RANDOM[ids[count:, 0]]])
            for new, (ids,) in zip(RANDOM[ROWS:].split(count), WORKLOADS["one id"].batches(48), strict=False)
        ]
        steps = {name: lambda ids, t=trainer: t.step(ids, upstream) for name, trainer in trainers.items()}
        show(count, *race(steps, batches).values())


if __name__ == "__main__":
    starting_values = torch.randn(ROWS, 64) / 8
    for benchmark in (resident, patterns, churn):
        benchmark(starting_values)
