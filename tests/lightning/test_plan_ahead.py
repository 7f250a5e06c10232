import itertools
import threading

import pytest

from torchtpuemb.lightning import PlanAhead


def test_batches_are_prepared_in_order_at_every_pass():
    loader = PlanAhead(range(50), str)
    assert list(loader) == list(loader) == [str(n) for n in range(50)]
    assert len(loader) == 50


def test_the_next_batches_are_prepared_while_the_first_is_in_use_and_no_more():
    prepared, third = [], threading.Event()

    def prepare(batch):
        prepared.append(batch)
        if batch == 2:
            third.set()

    batches = iter(PlanAhead(itertools.count(), prepare, depth=2))
    next(batches)
    assert third.wait(10)
    batches.close()
    assert prepared == [0, 1, 2]
    assert not any(thread.name == "torchtpuemb-plan-ahead" for thread in threading.enumerate())


def test_several_batches_are_prepared_at_once_and_keep_their_order():
    done = [threading.Event() for _ in range(9)]

    def prepare(batch):  # of each three, the last has to finish first
        assert batch % 3 == 2 or done[batch + 1].wait(10)
        done[batch].set()
        return batch

    assert list(PlanAhead((n for n in range(9)), prepare, threads=3)) == list(range(9))
    assert not any(thread.name == "torchtpuemb-plan-ahead" for thread in threading.enumerate())


@pytest.mark.parametrize("threads", [1, 3])
def test_an_error_comes_at_the_batch_that_caused_it(threads):
    batches = iter(PlanAhead([1, 2, 0, 4], lambda n: 2 // n, depth=4, threads=threads))
    assert [next(batches), next(batches)] == [2, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)
