"""`convert` reads a pickle without running it, and says what it cannot read. tests/stored has what it can."""

import os
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import GOLDEN

from torchtpuemb._paths import as_path
from torchtpuemb.checkpoint import pickles
from torchtpuemb.cli import main

STORED = Path(__file__).parents[1] / "stored" / "format_1"


def convert(file, folder, *options):
    return main(["convert", str(file), "--out", str(folder / "out"), *options])


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_call_in_the_file_is_not_made(tmp_path, capsys):
    torch.save({"call": MakesAFolder(tmp_path / "made")}, tmp_path / "model.pt")
    assert convert(tmp_path / "model.pt", tmp_path) == 2
    assert "no whole module" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["model.pt"]


def test_no_class_that_the_file_names_is_needed_or_imported(tmp_path, monkeypatch, capsys):
    (tmp_path / "model.py").write_text("raise SystemExit('the module of the pickled class was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith("torchtpuemb.")]:
        monkeypatch.setitem(sys.modules, name, None)  # importing it now fails
    assert convert(STORED / "module_and_optimizer.pt", tmp_path) == 0
    said = capsys.readouterr()
    assert said.out.startswith("Wrote item.id, user, words, tags, the optimizer to")
    assert said.err == "not converted: step\n"


def test_inspect_lists_a_converted_module_as_it_lists_its_checkpoint(tmp_path, capsys):
    convert(STORED / "module_and_optimizer.pt", tmp_path)
    listings = []
    for folder in (tmp_path / "out", STORED / "keyed"):
        assert main(["inspect", str(folder), "--verify"]) == 0
        listings.append(capsys.readouterr().out.partition("\n\n")[2])
    assert listings[0] == listings[1] != ""


def test_a_pickle_in_a_bucket_converts_to_the_same_tensors(bucket, tmp_path):
    (source := as_path(f"{bucket}/model.pt")).write_bytes((STORED / "module.pt").read_bytes())
    assert convert(STORED / "module.pt", tmp_path) == convert(source, source.parent) == 0
    local, remote = (next((folder / "out").glob("*.safetensors")) for folder in (tmp_path, source.parent))
    assert remote.read_bytes() == local.read_bytes()


def with_a_bit_flipped_in_a_tensor(content):
    with zipfile.ZipFile(STORED / "module.pt") as archive:
        tensor = archive.read("module/data/1")
    return content.replace(tensor, bytes([tensor[0] ^ 1]) + tensor[1:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: b"", "damaged"),
        (lambda content: content[:-200], "damaged"),
        (with_a_bit_flipped_in_a_tensor, "CRC"),
        (lambda content: b"label,item\n1,7\n", "cannot convert"),
        (lambda content: (STORED / "keyed_state_dicts.pt").read_bytes(), "a state_dict needs no converting"),
        (lambda content: pickle.dumps(torch.nn.Embedding(2, 2)), "no whole module with tables"),
    ],
)
def test_another_kind_of_file_is_refused_in_one_line(change, message, tmp_path, capsys):
    (tmp_path / "model.pt").write_bytes(change((STORED / "module.pt").read_bytes()))
    assert convert(tmp_path / "model.pt", tmp_path) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "call", [[GOLDEN / "checkpoint/sharded/ckpt"], [STORED / "module.pt", "--step", "3"]]
)
def test_what_belongs_to_tensorflow_needs_its_config(call, tmp_path, capsys):
    assert convert(call[0], tmp_path, *call[1:]) == 2
    assert "needs --config" in capsys.readouterr().err


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("writer", ["torch", "pickle"])
def test_tensors_and_arrays_are_read_as_they_were_written(writer, protocol, tmp_path):
    rows, marked = torch.arange(12.0).view(3, 4), torch.ones(2)
    marked.note = "an attribute"
    written = [rows.T[1:], rows.bfloat16(), rows > 3, rows.to_sparse(), torch.empty(0, 2), marked]
    written += [np.arange(6).reshape(2, 3).T, np.float32(0.5), *[rows.to(torch.uint16)] * (writer == "torch")]
    with (tmp_path / "file").open("wb") as file:
        if writer == "torch":
            torch.save(written, file, pickle_protocol=protocol)
        else:
            pickle.dump(written, file, protocol)
    torch.testing.assert_close(pickles.plain(pickles.read(tmp_path / "file")), written, rtol=0, atol=0)
