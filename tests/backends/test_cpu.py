import gc
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from support import assert_close, assert_same_bits, dense_lookup, host, random_bags
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor

import torchtpuemb as te

AT_THREAD_COUNTS = """
import hashlib, torch, torchtpuemb as te
for threads in (1, 2, 3, 7):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    embeddings = te.EmbeddingCollection([te.Table("a", 3000, 17), te.Table("b", 9, 17, "sqrtn")])
    dense = torch.nn.Parameter(torch.ones(300_001))
    optimizer = te.optim.Adam([*embeddings.parameters(), dense])
    digest = hashlib.sha256()
    for step in range(2):
        out = embeddings({"a": torch.randint(3000, (2000, 30)), "b": torch.randint(9, (2000, 3))}).concat()
        out.backward(torch.randn(out.shape))
        dense.grad = torch.randn(dense.shape)
        optimizer.step(), optimizer.zero_grad()
        for tensor in (out, dense, *embeddings.parameters()):
            digest.update(tensor.detach().numpy().tobytes())
    print(torch.get_num_threads(), digest.hexdigest())
"""


def test_the_bits_do_not_depend_on_the_number_of_threads():
    environment = {**os.environ, "NUMBA_NUM_THREADS": "8"}
    result = subprocess.run(
        [sys.executable, "-c", AT_THREAD_COUNTS], env=environment, capture_output=True, text=True, check=True
    )
    threads, digests = zip(*map(str.split, result.stdout.splitlines()), strict=True)
    assert threads == ("1", "2", "3", "7")
    assert len(set(digests)) == 1


@pytest.mark.parametrize("dim", [1, 7, 16, 33, 128, 150, 1024])
def test_kernels_stay_inside_their_rows_at_any_width(dim):
    memory = torch.full((52, dim), torch.nan)
    memory[1:-1] = torch.randn(50, dim)
    plain = memory[1:-1].clone().requires_grad_()
    bag = te.EmbeddingBag.from_pretrained(memory[1:-1], freeze=False, mode="sum")
    bags, upstream = random_bags(50, 600, longest=20), torch.randn(600, dim + 3)[:, 2:-1]
    out, expected = bag(bags), dense_lookup(plain, bags, "sum")
    out.backward(upstream), expected.backward(upstream)
    te.optim.SGD(bag.parameters(), 0.01).step()
    assert_close(out, expected)
    assert_close(memory[1:-1], plain - 0.01 * plain.grad)
    assert memory[[0, -1]].isnan().all()


def test_an_update_is_seen_by_autograds_check_for_changed_tensors():
    table = te.Embedding(4, 2)
    stale = table.weight.square().sum()
    table(torch.tensor([1])).sum().backward()
    te.optim.SGD(table.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    # Torch starts its threads even for tiny scatters, which crawls on a busy machine.
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def live_tensors():
    return {id(found): found for found in gc.get_objects() if type(found) is torch.Tensor}


def memory_in_use(of_other_tests):
    """It leaves out the tensors of other tests, of which some have no type and so no size."""
    sys._clear_type_cache()  # it holds on to a few thousand attribute names
    gc.collect()
    tensors = sum(
        t.numel() * t.element_size() for key, t in live_tensors().items() if key not in of_other_tests
    )
    return tracemalloc.get_traced_memory()[0] + tensors


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("device", ["cpu", "eager"], indirect=True)
@pytest.mark.parametrize("accumulate", [False, True], ids=["stepping", "accumulating"])
@pytest.mark.slow
def test_memory_is_flat_over_five_thousand_batches(accumulate, device):
    of_other_tests = live_tensors()
    embeddings = te.EmbeddingCollection([te.Table("a", 100, 16), te.Table("b", 100, 16)])
    optimizer, before = te.optim.Adagrad(embeddings.parameters()), host(embeddings.tables["a"].weight)
    batches = [{name: random_bags(100, 8) for name in "ab"} for _ in range(50)]

    def run(rounds):
        for batch in batches * rounds:
            embeddings(batch).concat().sum().backward()
            if not accumulate:
                optimizer.step(), optimizer.zero_grad()

    run(2)
    tracemalloc.start()
    try:
        start = memory_in_use(of_other_tests)
        run(100)
        assert memory_in_use(of_other_tests) - start < 150_000  # 30 bytes a batch
    finally:
        tracemalloc.stop()
    if accumulate:
        assert_same_bits(embeddings.tables["a"].weight, before)


def test_ids_and_weights_may_be_wrappers_without_memory_of_their_own():
    bag = te.EmbeddingBag.from_pretrained(torch.arange(4.0)[:, None], mode="sum")
    ids, weights = torch.tensor([[1, 2]]), torch.tensor([[2, 3]], dtype=torch.float64)
    assert bag(AsyncCollectiveTensor(ids), None, AsyncCollectiveTensor(weights)).item() == 1 * 2 + 2 * 3


def test_a_table_without_memory_of_its_own_is_refused():
    table = te.Embedding(4, 1)
    table.weight = torch.nn.Parameter(TwoTensor(torch.ones(4, 1), torch.ones(4, 1)))
    with pytest.raises(TypeError, match="plain tensor, not a TwoTensor"):
        table(torch.tensor([1]))


def test_a_step_with_26_tables_makes_at_most_250_calls_in_the_library():
    model = te.EmbeddingCollection([te.Table(str(number), 10, 4) for number in range(26)])
    optimizer, calls = te.optim.Adagrad(model.parameters()), []
    batch, package = dict.fromkeys(model.tables, torch.arange(8)), str(Path(te.__file__).parent)

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            calls.append(frame.f_code.co_name)

    for profile in (None, None, count):
        sys.setprofile(profile)
        try:
            model(batch).concat().square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
        finally:
            sys.setprofile(None)
    assert 26 < len(calls) <= 250
