"""What a script needs to write a module of the package. Import it before `torchtpuemb`."""

import argparse
import subprocess
import sys
import types
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "torchtpuemb"

# Importing the package would import the very file that is being written.
sys.modules["torchtpuemb"] = types.ModuleType("torchtpuemb")
sys.modules["torchtpuemb"].__path__ = [str(PACKAGE)]


def formatted(source, target):
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(target)]
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout


def write_or_check(target, source, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        target.write_text(source)
    elif target.read_text() != source:
        sys.exit(f"{target.name} is stale; run `make generate`")
