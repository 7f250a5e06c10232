import importlib
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # hides XLA's deprecation notices
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # tests start more processes than there are cores

import pytest
import torch

import torchtpuemb as te
from torchtpuemb import _xla
from torchtpuemb.engines import choice

# "eager" is the engine of XLA and CUDA, run on CPU tensors: what CUDA does, without a GPU.
DEVICES = [
    "cpu",
    "eager",
    pytest.param("xla", marks=pytest.mark.xla),
    *[pytest.param("cuda", marks=pytest.mark.cuda)] * torch.cuda.is_available(),
]


def pytest_addoption(parser):
    parser.addoption("--require-xla", action="store_true", help="fail, not skip, without torch_xla")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--require-xla") and not _xla.is_installed():
        raise pytest.UsageError("--require-xla was given, but torch_xla is not installed")
    for item in items:
        if item.get_closest_marker("xla") and not _xla.is_installed():
            item.add_marker(pytest.mark.skip(reason="torch_xla is not installed"))
        elif item.get_closest_marker("xla") and "float64" in item.name and _xla.is_tpu():
            item.add_marker(pytest.mark.skip(reason="a TPU only emulates float64"))


@pytest.fixture(scope="session", autouse=True)
def _start_xla():
    if _xla.is_installed():
        te.xla_device()  # autograd must see the device before its first backward()
        if _xla.is_tpu():  # or the dense references would round to bfloat16
            importlib.import_module("torch_xla.backends").set_mat_mul_precision("highest")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """Each engine on each device that there is."""
    if request.param == "eager":
        monkeypatch.setattr(choice, "is_fused", lambda device: False)
        return torch.device("cpu")
    return te.xla_device() if request.param == "xla" else torch.empty(0, device=request.param).device


@pytest.fixture(scope="session")
def real_data():
    """The folder of real click logs and ratings, which cannot be shipped with the project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"no real data in {folder}")
    return folder
