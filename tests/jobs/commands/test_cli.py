import os
import subprocess
import sys

from torchtpuemb.cli import main


def test_output_that_nobody_reads_any_more_is_no_error(data, tmp_path, monkeypatch, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["init", str(data), "--label", "y", "--out", str(tmp_path / "draft.pbtxt")]) == 141
    assert capsys.readouterr().err == ""


def test_help_and_the_library_load_none_of_the_heavy_imports():
    code = "import sys, torchtpuemb.cli; print(*{'lightning', 'pyarrow', 'torch_xla'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
