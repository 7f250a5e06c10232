import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
AS_3_12 = "import sys; sys.version_info, sys.version = (3, 12), '3.12'; exec(sys.argv[2])"


@pytest.mark.parametrize(
    ("environment", "variable"),
    [(".venv", "XLA_PYTHON"), (".venv-latest", "LATEST_PYTHON"), (".venv-bench", "BENCH_PYTHON")],
)
def test_an_old_python_is_named_as_the_cause(environment, variable, tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "old.py").write_text(AS_3_12)
    words = ["make", f"{environment}/ready", f"{variable}={sys.executable} old.py"]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode
    assert "needs Python 3.13 or newer, not 3.12" in result.stderr
    assert not (tmp_path / environment).exists()
