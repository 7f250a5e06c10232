"""Checkpoints and the end of a run, on a device that is not the CPU. The answers come from the CPU."""

import on_lazy
import pytest
import torch
from distributed.launch import Cluster


def on_the_lazy_device(ranks):
    cluster = Cluster("ranks", ranks)
    cluster.run(on_lazy.start)
    yield cluster
    cluster.close()


@pytest.fixture(scope="module")
def lazy():
    yield from on_the_lazy_device(1)


@pytest.fixture
def lazy_ranks():
    yield from on_the_lazy_device(2)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize(("first", "second"), [("cpu", "lazy"), ("lazy", "cpu")])
def test_training_continues_from_the_checkpoint_of_another_device(lazy, keyed, first, second, tmp_path):
    torch.testing.assert_close(*lazy.run(on_lazy.through_a_checkpoint, tmp_path, keyed, first, second)[0])


def test_an_optimizer_from_before_a_move_is_refused_and_the_last_checkpoint_stays(lazy, tmp_path):
    torch.testing.assert_close(*lazy.run(on_lazy.save_after_a_move, tmp_path)[0], rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "device"), [("ours", "lazy"), ("stock", "cpu")])
def test_what_is_saved_after_fit_continues_the_run(lazy, kind, device, tmp_path):
    ((devices, resumed, unbroken),) = lazy.run(on_lazy.save_after_fit, tmp_path, kind)
    assert devices == {device}
    torch.testing.assert_close(resumed, [unbroken] * 2)


@pytest.mark.parametrize("kind", on_lazy.STRATEGIES)
def test_what_is_saved_after_an_error_holds_the_steps_before_it(lazy, kind, tmp_path):
    torch.testing.assert_close(*lazy.run(on_lazy.save_after_an_error, tmp_path, kind)[0])


def test_ranks_can_save_their_shards_after_the_teardown(lazy_ranks, tmp_path):
    for loaded, saved in lazy_ranks.run(on_lazy.save_after_the_teardown_of_ranks, tmp_path):
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
