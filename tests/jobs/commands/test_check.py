"""`torchtpuemb check` passes on a device that works, and fails on one that does not."""

import os
import subprocess
import sys

import pytest
import torch

from torchtpuemb.cli import main
from torchtpuemb.jobs.run import checking

QUICKLY = """
import sys
from torchtpuemb.cli import main
from torchtpuemb.jobs.run import checking
checking._OPTIMIZERS, checking._TIMED_ROWS, checking._TIMED_IDS = checking._OPTIMIZERS[:1], (100,), (8, 2)
{fault}
sys.exit(main(["check", "--device", "xla", "--shards", "{shards}"]))
"""
COPYING_GATHER = """
from torchtpuemb.backends.xla.backend import XlaBackend
gather = XlaBackend.gather
XlaBackend.gather = lambda self, buffer, *rest, **named: gather(self, buffer.tanh(), *rest, **named)
checking._OPTIMIZERS = ()
"""


def check_xla(shards, fault=""):
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    script = QUICKLY.format(shards=shards, fault=fault)
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)


@pytest.mark.xla
@pytest.mark.slow
def test_a_mesh_passes_in_a_tpus_layout_and_nothing_but_the_report_is_printed():
    done = check_xla(shards=2)
    assert (done.returncode, done.stderr) == (0, "")
    for line in ("torch-xla 2.9", "2 shards", ",128]", "Table-sized operations: none", "0 in the next four"):
        assert line in done.stdout


@pytest.mark.xla
@pytest.mark.slow
def test_a_step_that_copies_a_table_fails():
    done = check_xla(shards=1, fault=COPYING_GATHER)
    assert done.returncode == 1
    assert "a step copies a whole table" in done.stderr


@pytest.mark.parametrize("error", [0.0, 0.001, float("nan")])
def test_a_wrong_result_fails_and_is_named(monkeypatch, capsys, error):
    trained = checking._trained

    def spoilt(kind, device, shard_over):
        results = trained(kind, device, shard_over)
        if isinstance(device, torch.device):  # the reference is asked for by name
            results["Adam"][2][5, 0] += error
        return results

    monkeypatch.setattr(checking, "_trained", spoilt)
    monkeypatch.setattr(checking, "_OPTIMIZERS", (checking.te.optim.Adam,))
    monkeypatch.setattr(checking, "_TIMED_ROWS", (100,))
    assert main(["check", "--device", "cpu"]) == int(error != 0)
    assert ("Adam is wrong at width 64" in capsys.readouterr().err) == (error != 0)
