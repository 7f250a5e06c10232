"""Models that are served without the library."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support import assert_close, host, random_bags
from torch import nn
from torch.nn.utils import prune

import torchtpuemb as te


def test_an_exported_program_gives_the_same_vectors():
    features = [
        te.Feature("bag", "t"),
        te.Feature("last", "t", max_sequence_length=2, keep="last", padding_id=1),
    ]
    model = te.EmbeddingCollection([te.Table("t", 5, 3, "sqrtn")], features)
    bags = random_bags(5, 9, weighted=True)
    plain = {"bag": (bags.values, bags.offsets, bags.weights), "last": (bags.values, bags.offsets)}
    served = torch.export.export(te.export(model), (plain,)).module()(plain)
    for name, vectors in model({name: te.Bags(*parts) for name, parts in plain.items()}).items():
        assert_close(served[name], host(vectors))


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        features = [
            te.Feature("bag", "t", padding_id=3),
            te.Feature("history", "t", max_sequence_length=2, keep="last"),
        ]
        self.embeddings = te.EmbeddingCollection(
            [te.Table("t", 20, 3, "sqrtn"), te.Table("u", 5, 3)], features, device=device
        )
        self.bags = nn.ModuleList(
            te.EmbeddingBag(20, 3, mode=mode, padding_idx=1, device=device) for mode in ("sqrtn", "max")
        )
        self.words = te.Embedding(20, 3, max_norm=1.0, device=device)
        self.head = nn.Linear(15, 1).to(device)

    def forward(self, values, offsets, weights, pairs):
        out = self.embeddings({"bag": te.Bags(values, offsets, weights), "history": te.Bags(values, offsets)})
        history = (out["history"] * out.mask("history")[..., None]).sum(1)
        bags = [bag(values, offsets[:-1]) for bag in self.bags]
        return self.head(torch.cat([out.concat(), history, *bags, self.words(pairs).sum(1)], 1))


def inputs(size):
    bags = random_bags(20, size, weighted=True)
    return bags.values, bags.offsets, bags.weights, torch.randint(20, (size, 2))


def test_an_exported_model_gives_the_same_scores(device):
    model, batch = Model(device), inputs(40)
    assert_close(te.export(model)(*batch), model(*batch))


SERVE = """
import sys, torch
sys.modules["torchtpuemb"] = None  # importing it now fails
torch.save(torch.export.load("model.pt2").module()(*torch.load("inputs.pt")), "scores.pt")
"""


@pytest.mark.filterwarnings("ignore")
def test_an_exported_program_runs_on_other_sizes_without_the_library(tmp_path):
    model, batch = Model("cpu"), inputs(11)
    open_sizes = [{0: torch.export.Dim.DYNAMIC}] * 4
    torch.export.save(
        torch.export.export(te.export(model), inputs(6), dynamic_shapes=open_sizes), tmp_path / "model.pt2"
    )
    torch.save(batch, tmp_path / "inputs.pt")
    subprocess.run([sys.executable, "-c", SERVE], cwd=tmp_path, check=True, capture_output=True)
    assert_close(torch.load(tmp_path / "scores.pt"), model(*batch))


def test_parametrized_tables_are_exported_as_they_are_looked_up_and_refuse_a_load():
    model = te.EmbeddingCollection([te.Table(name, 6, 4) for name in "uv"])
    for table in model.tables.values():
        nn.utils.parametrize.register_parametrization(table, "weight", nn.Tanh())
    batch, served = dict.fromkeys("uv", torch.tensor([1, 4])), te.export(model)
    for name in "uv":
        assert_close(served(batch)[name], model.tables[name].parametrizations.weight.original[[1, 4]].tanh())
    with pytest.raises(ValueError, match="parametrization"):
        te.load(model, None, {"parameters": torch.zeros(6, 4)}, table_name="u")


def test_a_pruned_table_is_exported_once_the_pruning_is_permanent():
    table, ids = prune.l1_unstructured(te.Embedding(6, 4), "weight", 0.5), torch.arange(6)
    with pytest.raises(ValueError, match=r"prune\.remove"):
        te.export(table)
    expected = table(ids)
    assert_close(te.export(prune.remove(table, "weight"))(ids), expected)


def test_a_lightning_module_is_exported():
    class Clicks(pytest.importorskip("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.embeddings = te.EmbeddingCollection([te.Table("item", 20, 4)])

        def forward(self, ids):
            return self.embeddings(ids).concat() @ self.embeddings.tables["item"].weight.T

    module, sizes = Clicks(), [{"item": {0: torch.export.Dim("batch")}}]
    program = torch.export.export(te.export(module), ({"item": torch.arange(3)},), dynamic_shapes=sizes)
    for ids in torch.tensor([7]), torch.arange(20):
        assert_close(program.module()({"item": ids}), module({"item": ids}))


@pytest.mark.parametrize(
    "given",
    [
        [[5, 7], [0, 2]],
        ((5, 7), (0, 2)),
        [3, 1, 2],
        np.array([[5, 7], [0, 2]], np.int32),
        te.Bags(np.array([1, 4]), np.array([0, 0, 2]), np.array([0.5, 2])),
        te.Bags([1, 4], [0, 0, 2], [0.5, 2]),
    ],
)
def test_an_export_takes_lists_and_arrays_as_its_model_does(given):
    model = te.EmbeddingCollection([te.Table("t", 9, 4)])
    torch.testing.assert_close(te.export(model)({"t": given})["t"], model({"t": given})["t"])
