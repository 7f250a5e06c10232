"""`te.retrieval` on the CPU, beside FAISS's exact index and the dense matrix of scores.

python benchmarks/retrieval.py
"""

import time

import faiss
import torch
from harness import check_equal, heading, show, verdict
from torch.nn.functional import cross_entropy

import torchtpuemb as te

TARGET = (1_000_000, 64, 512, 100)  # rows, width, queries, k
SHAPES = [
    TARGET,
    (1_000_000, 64, 512, 10),
    (1_000_000, 64, 1, 10),
    (1_000_000, 64, 20, 100),
    (100_000, 64, 256, 5_000),
    (100_000, 300, 128, 100),
    (200_000, 8, 1_000, 20),
    (2_000, 32, 1_000, 50),
    (2_000, 32, 1, 10),
]


def fastest(calls, seconds=2.0):
    """Each call's least milliseconds. They take turns, at least twice."""
    best, stop, rounds = dict.fromkeys(calls, float("inf")), time.perf_counter() + seconds, 0
    while rounds < 2 or time.perf_counter() < stop:
        for name, call in calls.items():
            for _ in range(1 + 4 * (best[name] < 20)):  # another library's threads may still be spinning
                start = time.perf_counter()
                call()
                best[name] = min(best[name], 1000 * (time.perf_counter() - start))
        rounds += 1
    return best


def time_top_k(rows, dim, count, k):
    table, queries = te.Embedding(rows, dim), torch.randn(count, dim)
    weight, index = table.weight.detach(), faiss.IndexFlatIP(dim)
    index.add(weight.numpy())
    calls = {
        "ours": lambda: te.retrieval.top_k(table, queries, k),
        "faiss": lambda: index.search(queries.numpy(), k),
        "dense": lambda: (queries @ weight.T).topk(k),
    }
    check_equal(calls["ours"]()[0], torch.from_numpy(calls["faiss"]()[0]))
    return fastest(calls)


def time_softmax(rows, dim, count):
    table, queries = te.Embedding(rows, dim), (torch.randn(count, dim) / dim**0.5).requires_grad_()
    weight, targets = table.weight.detach().requires_grad_(), torch.randint(rows, (count,))

    def ours(**options):
        loss = te.retrieval.softmax_loss(table, queries, targets, **options)
        return torch.autograd.grad(loss, [queries, table.weight])

    def dense():
        return torch.autograd.grad(cross_entropy(queries @ weight.T, targets), [queries, weight])

    check_equal(ours()[0] * count, dense()[0] * count)
    return fastest({"full": ours, "sampled": lambda: ours(negatives=1024), "dense": dense})


def main():
    torch.manual_seed(0)
    faiss.omp_set_num_threads(torch.get_num_threads())
    heading("top_k, ms", "Rows", "Width", "Queries", "k", "Ours", "FAISS", "Dense topk")
    times = {}
    for shape in SHAPES:
        times[shape] = time_top_k(*shape)
        show(*shape, *(f"{time:,.2f}" for time in times[shape].values()))
    heading("Loss and gradients, ms", "Rows", "Width", "Queries", "Full", "1,024 negatives", "Dense")
    for shape in [(200_000, 64, 256), (10_000, 64, 4_096), (2_000, 32, 128)]:
        show(*shape, *(f"{time:,.2f}" for time in time_softmax(*shape).values()))
    print()
    verdict("top_k, times as fast as FAISS", times[TARGET]["faiss"] / times[TARGET]["ours"], at_least=1)
    verdict("top_k, times as fast as dense", times[TARGET]["dense"] / times[TARGET]["ours"], at_least=4)


if __name__ == "__main__":
    main()
