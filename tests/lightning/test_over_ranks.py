"""Fabric and `WeightAveraging`, with tables that are sharded over processes."""

import contextlib

import over_ranks
import pytest
import torch
from distributed.launch import Cluster, run_here

pytestmark = pytest.mark.slow


def test_fabric_trains_as_one_process_does_and_resumes_on_other_ranks(tmp_path):
    with contextlib.closing(Cluster("ranks", 2)) as two, contextlib.closing(Cluster("ranks", 3)) as three:
        two.run(over_ranks.with_fabric, None, 2, tmp_path)
        found = three.run(over_ranks.with_fabric, tmp_path, 4, None)
    torch.testing.assert_close(found, [run_here(over_ranks.with_fabric, None, 4, None)] * 3)


def test_an_average_is_saved_tested_and_resumed(tmp_path):
    with contextlib.closing(Cluster("ranks", 2)) as ranks:
        assert ranks.run(over_ranks.with_averaging, tmp_path) == [([-1.5], 2, [-3], [-1.5])] * 2
