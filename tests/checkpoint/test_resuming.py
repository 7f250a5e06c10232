"""What a checkpoint holds, against uninterrupted training."""

import numpy as np
import pytest
import torch
from distributed.launch import Place, run, run_here
from safetensors.torch import load_file
from support import GOLDEN, assert_close, assert_same_bits
from torch import nn
from training import (
    save_under_ddp,
    stint,
    with_a_head,
)

import torchtpuemb as te
from torchtpuemb.optim._generated import CLASSES


@pytest.mark.parametrize("rule", CLASSES)
def test_training_resumes_bit_for_bit_in_a_new_process(rule, tmp_path):
    run_here(stint, None, range(10), tmp_path, rule)
    (resumed,) = run("ranks", 1, stint, tmp_path, range(10, 20), None, rule)
    assert_same_bits(resumed, run_here(stint, None, range(20), None, rule))


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        (("ranks", 3), ("ranks", 2)),
        pytest.param(("mesh", 4), ("mesh", 8), marks=pytest.mark.xla),
        pytest.param(("mesh, tiled", 4), ("mesh", 4), marks=pytest.mark.xla),
    ],
)
def test_a_checkpoint_resumes_on_any_shards(saver, loader, tmp_path):
    saved = run(*saver, stint, None, range(4), tmp_path)[0]
    assert_same_bits(run_here(stint, tmp_path, (), None), saved)
    for cluster in (loader, ("ranks", 3)):
        for resumed in run(*cluster, stint, tmp_path, range(4, 6), None):
            assert_close(resumed, run_here(stint, None, range(6), None))


def test_the_first_format_still_opens():
    expected = run_here(stint, None, range(4), None)
    assert_close(run_here(stint, GOLDEN / "version_1", range(2, 4), None), expected)


class Net(nn.Module):
    def __init__(self, size, device):
        super().__init__()
        self.table, self.head = te.Embedding(5, 3, device=device), nn.Linear(3, 5, device=device)
        self.norm, self.seen = nn.BatchNorm1d(3, device=device), torch.arange(size)
        self.head.weight = self.table.weight

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def test_a_whole_model_survives_wrappers_ties_and_extra_state(device, tmp_path):
    models = Net(4, device), Net(0, device)
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    models[0].head(models[0].norm(models[0].table(torch.tensor([1, 2])))).square().sum().backward()
    optimizers[0].step()
    te.checkpoint.save(tmp_path, torch.compile(models[0]), optimizers[0])
    te.checkpoint.load(tmp_path, models[1], optimizers[1])
    for states in ([m.state_dict() for m in models], [o.state_dict()["state"] for o in optimizers]):
        torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)


def test_a_model_saved_under_ddp_loads_without_it(tmp_path):
    expected = run("ranks", 2, save_under_ddp, tmp_path)[1]
    model = with_a_head(Place())
    for parameter in model.parameters():
        parameter.data.zero_()
    te.checkpoint.load(tmp_path, model)
    assert_close(model(torch.tensor([[1, 12]])), expected)


def test_settings_that_are_numpy_numbers_or_tensors_come_back(tmp_path):
    model = te.Embedding(3, 2)
    te.checkpoint.save(
        tmp_path, model, te.optim.Adam(model.parameters(), betas=(np.float64(0.5), torch.tensor(0.25)))
    )
    te.checkpoint.load(tmp_path, model, optimizer := te.optim.Adam(model.parameters()))
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.25)


def test_a_torch_optimizers_sparse_state_is_saved_and_its_kind_checked(tmp_path):
    model = te.Embedding(3, 2, sparse=True)
    saved, loaded = (torch.optim.SGD(model.parameters(), momentum=0.9) for _ in range(2))
    model(torch.tensor([1])).sum().backward()
    saved.step()
    te.checkpoint.save(tmp_path, model, saved, extra={"second": saved})
    te.checkpoint.load(tmp_path, model, loaded)
    assert loaded.state[model.weight]["momentum_buffer"].to_dense().tolist() == [[0, 0], [1, 1], [0, 0]]
    with pytest.raises(ValueError, match=r"under SGD in group 0 where this one .* under Adam"):
        te.checkpoint.load(tmp_path, model, extra={"second": torch.optim.Adam(model.parameters())})


def test_lookups_from_before_a_load_are_not_counted_after_it(tmp_path):
    table = te.Embedding.from_pretrained(torch.full((3, 1), 9.0))
    optimizer = te.optim.FrequencyEstimator(table.parameters())
    te.checkpoint.save(tmp_path, table, optimizer)
    table(torch.tensor([2]))
    te.checkpoint.load(tmp_path, table, optimizer)
    optimizer.step()
    assert table.weight.tolist() == [[9]] * 3


def test_the_safetensors_library_reads_a_checkpoints_file(tmp_path):
    model = Net(4, "cpu")
    te.checkpoint.save(tmp_path, model)
    stored = load_file(next(tmp_path.glob("*.safetensors")))
    assert_same_bits(stored["model/table.weight"], model.table.weight)
    assert_same_bits(stored["model/_extra_state/seen"], torch.arange(4))
