"""Short fits of the recipes, whose results can be compared between devices and numbers of shards.

A mesh and Lightning's ranks each need new processes, so `in_new_process` runs this file as a script.
"""

import os
import subprocess
import sys
from pathlib import Path

import criteo_multi_hot
import lightning
import movielens_sasrec
import torch

from torchtpuemb.backends.xla import xla
from torchtpuemb.lightning import XLAMeshStrategy
from torchtpuemb.storage.runtime import fetch


class Watcher(lightning.Callback):
    """Notes the loss of each step, and on XLA how many programs have been compiled by its end."""

    def __init__(self):
        self.losses, self.compiles = [], []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        loss = fetch(outputs["loss"]).clone()  # `item()` on XLA would be counted among the fallbacks
        self.losses.append(trainer.strategy.reduce(loss, reduce_op="mean").item())
        if module.device.type == "xla":
            self.compiles.append(xla.compiles())

    def results(self, embeddings):
        return {
            "losses": self.losses,
            "compiles": self.compiles,
            "fallbacks": xla.fallbacks() if self.compiles else [],
            "rows a shard": {table.name: table.shard_rows for table in embeddings.describe().tables},
        }


def sasrec(data, device="cpu", shards=1):
    torch.manual_seed(0)
    timelines, times = movielens_sasrec.read_timelines(Path(data, "movielens", "u.data"))
    watcher = Watcher()
    trainer = movielens_sasrec.make_trainer(device, shards, max_epochs=2, callbacks=[watcher])
    module = movielens_sasrec.NextFilm(timelines[:257], times[:257], dropout=0)  # the last batch has one user
    trainer.fit(module)
    (test,) = trainer.test(module, verbose=False)
    return watcher.results(module.model.embeddings) | test


def multi_hot(data, device="cpu", shards=1):
    torch.manual_seed(0)
    watcher = Watcher()
    where = {"strategy": XLAMeshStrategy(shards)} if device == "xla" else {"accelerator": "cpu"}
    trainer = lightning.Trainer(
        max_epochs=1, logger=False, enable_checkpointing=False, callbacks=[watcher], **where
    )
    days = criteo_multi_hot.find_days(Path(data, "multi_hot"))
    module = criteo_multi_hot.Clicks(days, criteo_multi_hot.SMALL, getattr(trainer.strategy, "mesh", None))
    trainer.fit(module)
    results = watcher.results(module.model.embeddings)
    return results | {"chances": torch.cat([chances for chances, _ in trainer.predict(module)])}


def in_new_process(fit, data, device, shards, folder):
    """What `fit(data, device, shards)` returns on the first rank."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PJRT_DEVICE": "CPU",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, __file__, fit.__name__, data, device, str(shards)]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=900)
    return torch.load(folder / "results.pt")


if __name__ == "__main__":
    name, data, device, shards = sys.argv[1:]
    results = globals()[name](data, device, int(shards))
    if os.environ.get("LOCAL_RANK", "0") == "0":
        torch.save(results, "results.pt")
