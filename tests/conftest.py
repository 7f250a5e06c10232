import importlib
import os
import re
import signal
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # hides XLA's deprecation notices
os.environ.setdefault("XLA_COMPILATION_CACHE_SIZE", "512")  # more programs exceed Linux's vm.max_map_count
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # tests start more processes than there are cores
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # no client may look for a cloud's credentials
if os.environ.get("PJRT_DEVICE") == "CPU":
    # Compiling is most of a tiny program's time. The tests that read compiled programs set other flags.
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
        "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false",
    )

import pytest
import torch
from buckets import bucket, s3_server  # noqa: F401
from support import tensor_backend_on_the_cpu

import torchtpuemb as te
from torchtpuemb.backends.xla import xla

# "eager" is the back end of XLA and CUDA, run on CPU tensors: what CUDA does, without a GPU. Torch's "lazy"
# device takes a GPU's path too, and is not the CPU; it cannot share a process with torch_xla.
DEVICES = [
    "cpu",
    "eager",
    pytest.param("xla", marks=pytest.mark.xla),
    pytest.param("xla tiled", marks=pytest.mark.xla),
    *["lazy"] * (not xla.is_installed()),
    *[pytest.param("cuda", marks=pytest.mark.cuda)] * torch.cuda.is_available(),
]
LAZY_LACKS = {
    r"pickle|-state_dict|saved_state_resumes|torch_save|random_program": "cannot pickle its tensors",
    r"'sparse': True": "has no sparse tensors",
    r"in_inference_mode\[": "has no inference mode",
    r"autocast": "has no autocast",
    r"lookup first": "cannot add its tensors to a wrapper in place",
    r"survives_wrappers": "draws a dense layer's random weights again each time that they are read",
}


def pytest_addoption(parser):
    parser.addoption("--require-xla", action="store_true", help="fail, not skip, without torch_xla")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--require-xla") and not xla.is_installed():
        raise pytest.UsageError("--require-xla was given, but torch_xla is not installed")
    for item in items:
        for name, lack in LAZY_LACKS.items():
            if re.search(r"\[(.*-)?lazy\b", item.name) and re.search(name, item.name):
                item.add_marker(pytest.mark.skip(reason=f"torch's lazy device {lack}"))
        if item.get_closest_marker("xla") and not xla.is_installed():
            item.add_marker(pytest.mark.skip(reason="torch_xla is not installed"))
        elif item.get_closest_marker("xla") and "float64" in item.name and xla.is_tpu():
            item.add_marker(pytest.mark.skip(reason="a TPU only emulates float64"))


@pytest.fixture(scope="session", autouse=True)
def _start_devices():
    if xla.is_installed():
        te.xla_device()  # autograd must see the device before its first backward()
        if xla.is_tpu():  # or the dense references would round to bfloat16
            importlib.import_module("torch_xla.backends").set_mat_mul_precision("highest")
    else:
        importlib.import_module("torch._lazy.ts_backend").init()


@pytest.fixture(scope="session", autouse=True)
def _heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start ignoring it


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """Each back end on each device that there is."""
    if request.param == "lazy":  # whose `split` gives CPU tensors
        monkeypatch.setattr(torch.Tensor, "split", lambda x, n, dim=0: x.tensor_split(x.shape[dim] // n, dim))
    if request.param == "eager":
        with tensor_backend_on_the_cpu():
            yield torch.device("cpu")
    elif request.param.startswith("xla"):
        monkeypatch.setattr(xla, "_wants_tpu_layout", False)  # and so again afterwards
        yield te.xla_device(tpu_layout=request.param == "xla tiled" or None)
    else:
        yield torch.empty(0, device=request.param).device


@pytest.fixture(scope="session")
def real_data():
    """The folder of real click logs and ratings, which cannot be shipped with the project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"no real data in {folder}")
    return folder
