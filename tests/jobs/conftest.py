import json
import subprocess
import sys

import pytest

from torchtpuemb.cli import main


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
