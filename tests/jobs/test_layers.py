import re
from pathlib import Path

from torchtpuemb import jobs

PACKAGES = ["job", "data", "drafting", "run", "commands"]


def test_each_package_imports_only_those_before_it():
    root = Path(jobs.__file__).parent
    assert sorted(path.parent.name for path in root.glob("*/__init__.py")) == sorted(PACKAGES)
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:  # which is the public face
        own = path.relative_to(root).parts[0]
        later = PACKAGES[PACKAGES.index(own) + 1 :] if own in PACKAGES else PACKAGES
        assert not set(re.findall(r"torchtpuemb\.jobs(?:\.| import )(\w+)", path.read_text())) & set(later), (
            path
        )
