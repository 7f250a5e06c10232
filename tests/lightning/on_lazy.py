"""Run by test_devices.py, on torch's `lazy` device: it takes a GPU's path, and cannot be beside torch_xla."""

import sys
from unittest import mock

import lightning.fabric.accelerators.xla
import pytest
import torch
import torch.distributed as dist
from counting import over_the_group, trainer_of
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import SingleDeviceStrategy
from stored.format_1.model import Model, Module, optimize, train, values

import torchtpuemb as te
from torchtpuemb.lightning import OneDeviceStrategy

STRATEGIES = {"ours": OneDeviceStrategy, "stock": SingleDeviceStrategy}


def start(_place):
    sys.modules["torch_xla"] = None
    lightning.fabric.accelerators.xla._XLA_AVAILABLE = False
    from torch._lazy import ts_backend

    ts_backend.init()


class AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


def trained(model, steps):
    optimizer, schedule = optimize(model)
    train(model, optimizer, schedule, steps)
    return optimizer, schedule


def through_a_checkpoint(_place, folder, keyed, first, second):
    """The values after two steps on each of two devices, and after four on the CPU."""
    torch.manual_seed(0)
    model = Model(keyed).to(first)
    optimizer, schedule = trained(model, range(2))
    te.checkpoint.save(folder, model, optimizer, extra={"schedule": schedule})
    saved, model = values(model, optimizer), Model(keyed).to(second)
    optimizer, schedule = optimize(model)
    te.checkpoint.load(folder, model, optimizer, extra={"schedule": schedule})
    torch.testing.assert_close(values(model, optimizer), saved, rtol=0, atol=0)
    train(model, optimizer, schedule, range(2, 4))
    torch.manual_seed(0)
    return values(model, optimizer), values(unbroken := Model(keyed), trained(unbroken, range(4))[0])


def save_after_a_move(_place, folder):
    model = Model(keyed=False).to("lazy")
    optimizer, _ = trained(model, range(1))
    te.checkpoint.save(folder, model, optimizer)
    saved = values(model, optimizer)
    model.cpu()
    for arguments in ({"optimizer": optimizer}, {"extra": {"second": optimizer}}):
        with pytest.raises(RuntimeError, match="was moved after this optimizer was built"):
            te.checkpoint.save(folder, model, **arguments)
    te.checkpoint.load(folder, model, optimizer := optimize(model)[0])
    return values(model, optimizer), saved


def fit_on(device, kind, steps, ckpt_path=None, **options):
    torch.manual_seed(0)
    trainer = trainer_of(STRATEGIES[kind](device, AnyDevice()), max_epochs=steps, **options)
    module = Module(keyed=True)
    module.configure_model()  # here, so that every run starts from the CPU's random numbers
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer, module


def state_of(trainer, module):
    return values(module.model, trainer.optimizers[0])


def save_after_fit(_place, folder, kind):
    """Where the module ends, then the values of runs that continue from its saves, and of an unbroken one."""
    trainer, module = fit_on("lazy", kind, 2)
    trainer.save_checkpoint(folder / "file.ckpt")
    te.checkpoint.save(folder / "ours", module.model, trainer.optimizers[0])
    loaded = Model(keyed=True)
    te.checkpoint.load(folder / "ours", loaded, optimizer := optimize(loaded)[0])
    torch.testing.assert_close(values(loaded, optimizer), state_of(*fit_on("cpu", kind, 2)))
    resumed = [state_of(*fit_on(device, kind, 4, folder / "file.ckpt")) for device in ("cpu", "lazy")]
    return {p.device.type for p in module.parameters()}, resumed, state_of(*fit_on("cpu", kind, 4))


def save_after_an_error(_place, folder, kind):
    def fail(trainer, *_):
        trainers.append(trainer)
        if trainer.global_step == 2:
            raise ArithmeticError

    trainers = []
    with pytest.raises(ArithmeticError):
        fit_on("lazy", kind, 4, callbacks=[LambdaCallback(on_train_epoch_start=fail)])
    trainers[-1].save_checkpoint(folder / "file.ckpt")
    return state_of(*fit_on("cpu", kind, 2, folder / "file.ckpt")), state_of(*fit_on("cpu", kind, 2))


def save_after_the_teardown_of_ranks(_place, folder):
    """gloo cannot send lazy tensors, so the ranks load what they would have trained, and take no step."""
    torch.manual_seed(0)
    source = Model(keyed=True)
    saved = values(source, optimizer := trained(source, range(2))[0])
    te.checkpoint.save(own := folder / str(dist.get_rank()), source, optimizer)

    module = Module(keyed=True)
    module.model = Model(keyed=True, device="lazy", shard_over=dist.group.WORLD)
    strategy = over_the_group(accelerator=AnyDevice())
    module.trainer = mock.Mock()
    strategy.connect(module)
    strategy.optimizers = [optimizer := optimize(module.model)[0]]
    dist.barrier()
    te.checkpoint.load(own.with_name("0"), module.model, optimizer)
    strategy.teardown()
    te.checkpoint.save(folder / "last", module.model, optimizer)

    loaded = Model(keyed=True)
    te.checkpoint.load(folder / "last", loaded, optimizer := optimize(loaded)[0])
    return values(loaded, optimizer), saved
