"""The kernel cache is only a cache: whatever happens to it, kernels give the right results."""

import ctypes
import errno
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from torchtpuemb import _jit

INTEGERS, FLOATS = np.array([3]), np.array([1.25])


def doubled(values):
    return 2 * values[0]


def tripled(value):
    return 3 * value


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def cache_hits():
    """Compile as a new process would, check the results, and count those that came from the disk."""
    kernel, function = _jit.kernel(doubled), _jit.c_function(tripled, numba.int64(numba.int64))
    assert (kernel(INTEGERS), kernel(FLOATS)) == (6, 2.5)
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(function.address)(5) == 15
    return len(kernel.stats.cache_hits) + function.cache_hits


def files_in(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "damage",
    [
        lambda contents: [b""] * 3,
        lambda contents: [content[:-100] for content in contents],
        lambda contents: [content[:1000] + bytes(500) + content[1500:] for content in contents],
        lambda contents: contents[1:] + contents[:1],
    ],
    ids=["emptied", "cut short", "zeroed inside", "mixed up"],
)
def test_damaged_files_are_compiled_again_and_replaced(damage, cache):
    assert cache_hits() == 0
    files = files_in(cache)
    for path, content in zip(files, damage([path.read_bytes() for path in files]), strict=True):
        path.write_bytes(content)
    assert (cache_hits(), cache_hits()) == (0, 3)


def test_a_full_disk_costs_only_a_compilation_and_leaves_no_file(cache, monkeypatch):
    def write_a_part(path, content):
        path.write_text("part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_a_part)
    assert cache_hits() == 0
    assert not files_in(cache)


def test_a_cache_folder_that_can_no_longer_be_used_costs_only_a_compilation(cache):
    kernel = _jit.kernel(doubled)
    shutil.rmtree(cache)
    cache.write_text("not a folder")
    assert kernel(INTEGERS) == 6


def test_a_signature_that_another_process_saves_meanwhile_is_kept_apart(monkeypatch):
    def replace_after_the_other(source, target):
        monkeypatch.setattr(os, "replace", replace)
        assert _jit.kernel(doubled)(FLOATS) == 2.5
        replace(source, target)

    replace = os.replace
    monkeypatch.setattr(os, "replace", replace_after_the_other)
    assert _jit.kernel(doubled)(INTEGERS) == 6
    assert cache_hits() == 2


def test_the_code_of_an_earlier_source_is_not_used(tmp_path):
    for factor in (2, 30):
        (source := tmp_path / "kernels.py").write_text(f"def scaled(value):\n    return {factor} * value\n")
        spec = importlib.util.spec_from_file_location("kernels", source)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        assert _jit.kernel(module.scaled)(1) == factor


def test_nor_is_that_of_an_earlier_source_of_a_kernel_that_it_calls(tmp_path):
    (package := tmp_path / "kernels").mkdir()
    kernel = "from torchtpuemb._jit import kernel\n{}\n@kernel\ndef {}(value):\n    return {}\n"
    (package / "outer.py").write_text(
        kernel.format("from kernels.inner import inner", "outer", "inner(value)")
    )
    for factor in (2, 30):
        (package / "inner.py").write_text(kernel.format("", "inner", f"{factor} * value"))
        script = (
            f"import sys; sys.path.append({str(tmp_path)!r}); from kernels.outer import *; print(outer(1))"
        )
        assert int(subprocess.check_output([sys.executable, "-c", script])) == factor
