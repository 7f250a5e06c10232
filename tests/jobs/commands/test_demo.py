import os
import re
import subprocess
import sys

import pytest

from torchtpuemb.cli import main


def demo_aucs(output):
    return [float(number) for number in re.findall(r"0\.\d{4}", output.splitlines()[-1])]


def test_the_demo_finds_most_of_the_planted_structure(capsys):
    assert main(["demo", "--device", "cpu", "--rows", "300000"]) == 0
    reached, best = demo_aucs(capsys.readouterr().out)
    assert best - 0.08 < reached < best


# The hook raises before a connection or a name lookup is attempted. It also prints, because Lightning
# swallows an error from its question about the TPU.
OFFLINE = """
import sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo",
                 "socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo"):
        print("NETWORK", event, flush=True)
        raise RuntimeError(event)

sys.addaudithook(refuse)
from torchtpuemb.cli import main
status = main(["demo", "--device", "xla", "--rows", "2000"])

import socket
try:
    socket.getaddrinfo("127.0.0.1", 0)
except RuntimeError:
    sys.exit(status)
"""


@pytest.mark.xla
@pytest.mark.slow
def test_nothing_asks_the_network_about_a_tpu_that_is_not_there():
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("TPU_", "PJRT_"))}
    result = subprocess.run([sys.executable, "-c", OFFLINE], env=bare, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    *output, own_probe = result.stdout.splitlines()
    assert own_probe == "NETWORK socket.getaddrinfo"
    assert "NETWORK" not in "".join(output)
    assert output[-1].startswith("AUC")
