import importlib.util
import os
from pathlib import Path

import pytest

# Set before torch_xla is imported: the tests run on XLA's CPU device unless told otherwise.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

HAS_XLA = importlib.util.find_spec("torch_xla") is not None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("xla") and not HAS_XLA:
            item.add_marker(pytest.mark.skip(reason="torch_xla is not installed"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real click logs and ratings, which cannot be shipped with the project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"no real data in {folder}")
    return folder
