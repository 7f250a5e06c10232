"""What one host of a large mesh does and sends for a step, in the shape of MLPerf's DLRM-DCNv2.

One process routes every host's batch in turn, and then does the first host's work on what it would receive.
It needs no XLA, and counts one thread's processor time. Nothing is sent, so no network is measured.
"""

import argparse
import time

import numpy as np
import torch
from harness import draw_ids
from host import BAG_SIZES, ROWS

import torchtpuemb as te
from torchtpuemb.distributed import team
from torchtpuemb.distributed.exchange import Exchange
from torchtpuemb.keys.index import NOTHING
from torchtpuemb.keys.map import KeyMap
from torchtpuemb.plan import route
from torchtpuemb.plan.capacity import Sizing
from torchtpuemb.plan.lining_up import UnsizedLineup
from torchtpuemb.plan.partition import Partition
from torchtpuemb.plan.planner import BoundFeature, NumberTypes, plan_tensors

CHIPS_PER_HOST, EXAMPLES_PER_CHIP, ROW_BYTES = 4, 2048, 128 * 4
EXAMPLES = CHIPS_PER_HOST * EXAMPLES_PER_CHIP
FEATURES = tuple(BoundFeature(te.Feature(str(k), str(k)), k, rows, "sum") for k, rows in enumerate(ROWS))


class FirstHost(Exchange):
    def __init__(self, chips):
        self.shards, self.local_shards = chips, range(CHIPS_PER_HOST)
        self._shards_of_ranks = np.arange(chips).reshape(-1, CHIPS_PER_HOST).tolist()


def timed(function, turns=5):
    """The result, and the fewest milliseconds of this thread that it took."""
    times = []
    for _ in range(turns):
        start = time.thread_time()
        result = function()
        times.append(1000 * (time.thread_time() - start))
    return result, min(times)


def plain_tables(by_table, chips):
    exchange, hosts = FirstHost(chips), chips // CHIPS_PER_HOST
    sizing = Sizing(Partition(ROWS, chips), CHIPS_PER_HOST, 4, True, list)

    def routes_of(batch):
        plan = plan_tensors(FEATURES, batch, NumberTypes(np.int32, np.float32))
        return route.routes_of(plan, sizing, keep_repeats=False)

    def messages_of(routes):
        return list(map(team._pack, exchange.messages_of([one.requests for one in routes])))

    received, most = [], 0
    for host in reversed(range(hosts)):
        batch = [torch.from_numpy(ids[host]).long() for ids in by_table]
        routes = routes_of(batch)
        received.insert(0, messages_of(routes)[0])
        most = max(most, *(request.bags for one in routes for request in one.requests))
    rooms = [*sizing.fit("replies", [most])] * chips

    def line_up():
        requests = exchange.requests_in(list(map(team._unpack, received)))
        answers = [route.answer(row, rooms) for row in requests]
        answering = UnsizedLineup(answers, sizing, of_replies=False, training=True)
        combines = [route.combine(one, rooms) for one in routes]
        combining = UnsizedLineup(combines, sizing, of_replies=True, training=True)
        return answering.distinct_rows, [answering.sized(0, answering.distinct_rows), combining.sized(0, 0)]

    sent, packing = timed(lambda: messages_of(routes))
    (rows, lineups), lining_up = timed(line_up)
    asked = np.mean([sum(request.bags for request in one.requests) for one in routes])
    return {
        "Ids that a host sends to the others, MB": sum(message.nbytes for message in sent[1:]) / 1e6,
        "Indices that a host sends to its chips, MB": sum(lineup.indices.nbytes for lineup in lineups) / 1e6,
        "Rows that a chip sends, both ways, MB": 2 * sum(rooms[1:]) * ROW_BYTES / 1e6,
        "Padding among those, %": 100 * (1 - asked / sum(rooms)),
        "Distinct rows that the busiest chip updates, thousands": rows / 1e3,
        "Host time that a preparer can take, ms": timed(lambda: routes_of(batch))[1],
        "Host time on the main thread, ms": packing + lining_up,
    }


def keyed_tables(by_table, chips):
    """With `evict="lru"` every host is told each id of every other. All keys have their rows already."""
    hosts, milliseconds = chips // CHIPS_PER_HOST, 0
    for rows, ids in zip(ROWS, by_table, strict=True):
        key_map, found = KeyMap(te.KeyedTable("t", rows, 1, evict="lru"), 0), ids[:hosts].astype(np.int64)

        def follow(key_map=key_map, found=found):
            key_map.apply(key_map.decide(np.concatenate(list(found), axis=None), NOTHING, ()))

        milliseconds += timed(follow, turns=2)[1]
    return {
        "With eviction: more ids that a host sends, MB": (hosts - 1) * EXAMPLES * sum(BAG_SIZES) * 8 / 1e6,
        "With eviction: more host time, ms": milliseconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", type=int, nargs="+", default=[8, 64, 256])
    all_chips, generator = parser.parse_args().chips, np.random.default_rng(0)
    torch.set_num_threads(1)
    hosts = max(all_chips) // CHIPS_PER_HOST
    by_table = [
        draw_ids(generator, rows, (hosts, EXAMPLES, size), 1.05).astype(np.int32)
        for rows, size in zip(ROWS, BAG_SIZES, strict=True)
    ]
    columns = [plain_tables(by_table, chips) | keyed_tables(by_table, chips) for chips in all_chips]
    print("| For each step |", " | ".join(f"{chips} chips" for chips in all_chips), "|")
    for name in columns[0]:
        print(f"| {name} |", " | ".join(f"{column[name]:,.1f}" for column in columns), "|")
    for evict in (None, "lru"):
        size = KeyMap(te.KeyedTable("t", 10_000_000, 1, evict=evict), 0).nbytes / 10_000_000
        print(f"A key map with evict={evict} has {size:.1f} bytes for each row of capacity, on every host")


if __name__ == "__main__":
    main()
