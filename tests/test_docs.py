"""Every example in the README and the docs runs as written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from torchtpuemb.backends.xla import xla

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page, *kinds):
    """A Python fence may say `xla` (needs torch_xla), `torchrun` (a script of its own) or `notest`.

    A shell fence that says `tested` runs in its turn among the plain Python ones.
    """
    found = []
    for fence, code in re.findall(
        r"^```(python.*?|sh tested)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL
    ):
        if fence == "sh tested":
            fence, code = (
                "python",
                f"import subprocess\nsubprocess.run(['sh', '-ec', {code!r}], check=True)\n",
            )
        if fence.removeprefix("python").strip() in kinds:
            found.append(code)
    return found


def run(folder, code, *launcher):
    (folder / "example.py").write_text(code)
    commands = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PATH": commands}
    result = subprocess.run(
        [sys.executable, *launcher, "example.py"],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.xla] * (not examples(page, "")))
        for page in PAGES
        if examples(page, "", "xla")
    ],
)
def test_a_pages_examples_run_in_order(page, tmp_path):
    run(tmp_path, "\n".join(examples(page, "", *["xla"] * xla.is_installed())))


@pytest.mark.parametrize(
    "code", [code for page in PAGES for code in examples(page, "torchrun")], ids=lambda _: "script"
)
def test_scripts_run_under_torchrun(code, tmp_path):
    endpoint = [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--rdzv-conf=is_host=1",
        "--local-addr=127.0.0.1",
    ]
    run(tmp_path, code, "-m", "torch.distributed.run", "--nproc-per-node=2", *endpoint)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
