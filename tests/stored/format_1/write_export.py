"""Wrote export_state_dict.pt beside it, with commit ca46169 installed. Never replace that file."""

from pathlib import Path

import torch

import torchtpuemb as te


def exported(seed):
    """A served model, and the vectors that it gives."""
    torch.manual_seed(seed)
    tables = [te.Table("unread", 3, 2), te.Table("item.id", 5, 2), te.KeyedTable("user", 8, 2)]
    features = [te.Feature("item", "item.id"), te.Feature("user", "user")]
    model = torch.nn.ModuleDict({"tables": te.EmbeddingCollection(tables, features)})
    model.update({mode: te.EmbeddingBag(5, 2, mode=mode) for mode in ("sum", "sqrtn", "max")})
    model.tables({"user": torch.tensor([2**40, 7, seed - 9])})
    return te.export(model)


def vectors(served):
    ids = torch.tensor([[1, 4], [2, 2]])
    out = served.tables({"item": ids, "user": torch.tensor([2**40, -9, 5])})
    return [out["item"], out["user"], *(served[mode](ids) for mode in ("sum", "sqrtn", "max"))]


if __name__ == "__main__":
    served = exported(0)
    torch.save((served.state_dict(), vectors(served)), Path(__file__).with_name("export_state_dict.pt"))
