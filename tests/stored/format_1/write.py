"""Wrote the files beside it, with commit ca46169 installed. They stand for users' files: never replace them.

`expected/NAME.safetensors` has the values that were saved as NAME, and those after more training.
"""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from model import STEPS_AFTER, STEPS_BEFORE, Model, Module, fit, optimize, train, values
from safetensors.torch import save_file

import torchtpuemb as te
from torchtpuemb.lightning import ProcessGroupStrategy

BEFORE, AFTER = range(STEPS_BEFORE), range(STEPS_BEFORE, STEPS_BEFORE + STEPS_AFTER)


def expect(name, saved, continued):
    if not dist.is_initialized() or dist.get_rank() == 0:
        stages = {"saved": saved, "continued": continued}
        flat = {f"{stage}:{key}": value for stage, found in stages.items() for key, value in found.items()}
        save_file(flat, f"expected/{name}.safetensors")


def in_one_process(name, keyed):
    torch.manual_seed(1)
    model = Model(keyed)
    optimizer, schedule = optimize(model)
    train(model, optimizer, schedule, BEFORE)
    te.checkpoint.save(name, model, optimizer, extra={"schedule": schedule})
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    torch.save({key: part.state_dict() for key, part in parts.items()}, f"{name}_state_dicts.pt")
    if keyed:
        torch.save(model, "module.pt")
        torch.save({"model": model, "optimizer": optimizer, "step": STEPS_BEFORE}, "module_and_optimizer.pt")
    saved = values(model, optimizer)
    train(model, optimizer, schedule, AFTER)
    expect(name, saved, values(model, optimizer))


def on_xla():
    """There, tables of one width share a buffer, and are pickled with it."""
    torch.manual_seed(2)
    model = Model(True, device=te.xla_device())
    optimizer, schedule = optimize(model)
    train(model, optimizer, schedule, BEFORE)
    torch.save({"model": model, "optimizer": optimizer}, "module_on_xla.pt")
    saved = values(model, optimizer)
    train(model, optimizer, schedule, AFTER)
    expect("xla", saved, values(model, optimizer))


def with_lightning(name, options=dict, sharded=False):
    runs = []
    for steps in (AFTER.start, AFTER.stop):
        torch.manual_seed(3)
        trainer = fit(module := Module(True, sharded), steps, **options())
        runs.append(values(module.model, trainer.optimizers[0]))
        if steps == AFTER.start:
            trainer.save_checkpoint(f"{name}.ckpt")
    expect(name, *runs)


def as_a_rank(rank, store):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=2)
    torch.manual_seed(4)
    model = Model(True, shard_over=dist.group.WORLD)
    wrapped, share = te.distributed_data_parallel(model), slice(4 * rank, 4 * rank + 4)
    optimizer, schedule = optimize(model)
    train(wrapped, optimizer, schedule, BEFORE, share)
    te.checkpoint.save("two_ranks", wrapped, optimizer, extra={"schedule": schedule})
    saved = values(model, optimizer)
    train(wrapped, optimizer, schedule, AFTER, share)
    expect("two_ranks", saved, values(model, optimizer))

    def options():
        return {"strategy": ProcessGroupStrategy(cluster_environment=LightningEnvironment()), "devices": 2}

    with_lightning("lightning_folder", options, sharded=True)


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    Path("expected").mkdir()
    te.xla_device()
    in_one_process("plain", keyed=False)
    in_one_process("keyed", keyed=True)
    on_xla()
    with_lightning("lightning_file")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(as_a_rank, (folder,), 2)
