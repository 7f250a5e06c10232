"""Every example in the README and the docs runs as written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import GOLDEN

from torchtpuemb.backends.xla import xla

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
READERS_FILES = {  # what a page takes its reader to have, by the name that it uses
    "tensorflow.md": {"tf_run": GOLDEN / "tfrs/after_fit", "saved_model": GOLDEN / "tfrs/saved_model"}
}


def examples(page, *kinds):
    """A Python fence may say `xla` (needs torch_xla) or `torchrun` (a script of its own).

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
@pytest.mark.slow
def test_a_pages_examples_run_in_order(page, tmp_path):
    for name, folder in READERS_FILES.get(page.name, {}).items():
        shutil.copytree(folder, tmp_path / name)
    run(tmp_path, "\n".join(examples(page, "", *["xla"] * xla.is_installed())))


@pytest.mark.parametrize(
    "code", [pytest.param(code, id=page.name) for page in PAGES for code in examples(page, "torchrun")]
)
@pytest.mark.slow
def test_scripts_run_under_torchrun(code, tmp_path):
    endpoint = [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--rdzv-conf=is_host=1",
        "--local-addr=127.0.0.1",
    ]
    run(tmp_path, code, "-m", "torch.distributed.run", "--nproc-per-node=2", *endpoint)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_is_left_out(page):
    kinds = set(re.findall(r"^```python *(.*)", page.read_text(), re.MULTILINE))
    assert kinds <= {"", "xla", "torchrun", "server"}  # jobs/run/test_server_rules.py runs the last


def sections(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", ROOT / "recipes" / "README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_to_files_and_sections(page):
    for path, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not section or section in sections(target), f"{path}#{section}"
