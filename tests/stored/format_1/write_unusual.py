"""Wrote unusual.pkl, and the state_dicts of what is in it, with commit ca46169 installed."""

import pickle
from pathlib import Path

import torch
from model import unusual

torch.manual_seed(5)
parts = unusual()
model, ids = parts["model"], torch.tensor([2, 0, 1])
vectors = model.tables({"keys": ids * -(2**40)})["keys"] + model.words(ids)
model.head(model.norm(vectors)).square().sum().backward()
parts["optimizer"].step()
parts["optimizer"].zero_grad()

here = Path(__file__).parent
torch.save({name: part.state_dict() for name, part in parts.items()}, here / "unusual_state_dicts.pt")
(here / "unusual.pkl").write_bytes(pickle.dumps(parts | {"model": torch.compile(model, backend="eager")}))
