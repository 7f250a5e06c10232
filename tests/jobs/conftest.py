import json
import subprocess
import sys
from pathlib import Path

import pytest

from torchtpuemb.cli import main
from torchtpuemb.jobs.data.formats import streams

sys.path.append(str(Path(__file__).parent))
from small_job import HEADER, JOB, LINES


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.pbtxt").write_text(JOB)
    return tmp_path / "job.pbtxt"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data.csv").write_text("\n".join([HEADER, *LINES, ""]))
    return tmp_path / "data.csv"


@pytest.fixture
def train(tmp_path):
    """Run `torchtpuemb train` and return its metrics. XLA gets a process of its own."""
    folders = (tmp_path / f"run{number}" for number in range(100))

    def run(job, *arguments, device="cpu", out=None):
        out = out or next(folders)
        command = [str(word) for word in ("train", job, *arguments, "--device", device, "--out", out)]
        if device == "xla":
            subprocess.run([sys.executable, "-m", "torchtpuemb", *command], check=True)
        else:
            assert main(command) == 0
        return json.loads((out / "metrics.json").read_text())

    return run


@pytest.fixture
def small_blocks(monkeypatch):
    """Have files read in blocks of about so many bytes."""

    def set_size(size):
        monkeypatch.setattr(streams, "BLOCK_BYTES", size)
        monkeypatch.setattr(streams, "BLOCK_ROWS", 1)

    return set_size
