import re
import subprocess
import sys
from pathlib import Path

import torchtpuemb

PACKAGE = Path(torchtpuemb.__file__).parent


def test_importing_the_package_leaves_the_heavy_libraries_out():
    code = "import sys, torchtpuemb; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "torchtpuemb" in loaded
    assert not {"torch_xla", "lightning", "pyarrow", "matplotlib", "tensorflow"} & set(loaded)


def test_one_module_imports_torch_xla():
    importers = [
        path.name
        for path in PACKAGE.rglob("*.py")
        if re.search(r"^\s*(from|import) torch_xla", path.read_text(), re.MULTILINE)
    ]
    assert importers == ["_xla.py"]
