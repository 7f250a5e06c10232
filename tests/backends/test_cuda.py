"""What is particular to a GPU. The contract itself runs there through the `device` fixture."""

import contextlib
import copy
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from stored.format_1.model import Model, Module, optimize, train, values
from support import Twins

import torchtpuemb as te
from torchtpuemb.backends.tensor.backend import CudaBackend


def on_a_gpu(test):
    return pytest.mark.cuda(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")(test))


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_batch_is_sent_from_pinned_memory_without_blocking():
    gpu, batch = torch.device("cuda", 0), Mock(is_cpu=True)
    CudaBackend(gpu).send(batch)
    batch.pin_memory.return_value.to.assert_called_once_with(gpu, non_blocking=True)


@on_a_gpu
def test_a_blocking_copy_counts_as_waiting():
    with no_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        torch.ones(3).cuda()


@on_a_gpu
@pytest.mark.parametrize("kind", [te.optim.SGD, te.optim.Adam, te.optim.RowWiseAdagrad])
@pytest.mark.parametrize("extra", ["nothing", "clipping", "accumulation", "tied"])
def test_a_step_does_not_wait_for_the_gpu(kind, extra):
    twins = Twins("cuda")
    optimizer = kind(twins.weights, lr=0.1)
    for guard in (contextlib.nullcontext, no_waiting, no_waiting):  # the first step makes the slots
        optimizer.param_groups[0]["lr"] /= 2
        with guard():
            for _ in range(1 + (extra == "accumulation")):
                out = twins.ours(twins.batch())
                (out["a"] @ twins.weights[0].T if extra == "tied" else out.concat()).square().sum().backward()
            if extra == "clipping":
                torch.nn.utils.clip_grad_norm_(twins.weights, 0.1)
            optimizer.step()
            optimizer.zero_grad()
    assert not torch.equal(twins.weights[0].cpu(), twins.plain[0])


@on_a_gpu
def test_a_keyed_tables_step_does_not_wait_for_the_gpu():
    model = te.EmbeddingCollection([te.KeyedTable("user", 64, 4, evict="lru")], device="cuda")
    optimizer = te.optim.Adagrad(model.parameters())
    for step in range(8):  # which evicts
        with no_waiting() if step else contextlib.nullcontext():
            model({"user": torch.arange(20) + 1000 * step})["user"].sum().backward()
            optimizer.step()
            optimizer.zero_grad()


@on_a_gpu
@pytest.mark.parametrize("keyed", [False, True])
def test_a_run_on_the_gpu_continues_on_the_cpu(keyed, tmp_path):
    unbroken = Model(keyed)
    model = copy.deepcopy(unbroken).cuda()
    train(model, *(first := optimize(model)), range(2))
    te.checkpoint.save(tmp_path, model, first[0], extra={"schedule": first[1]})
    optimizer, schedule = optimize(model := Model(keyed))
    te.checkpoint.load(tmp_path, model, optimizer, extra={"schedule": schedule})
    train(model, optimizer, schedule, range(2, 4))
    train(unbroken, *(expected := optimize(unbroken)), range(4))
    torch.testing.assert_close(values(model, optimizer), values(unbroken, expected[0]))


@on_a_gpu
def test_what_lightning_saves_after_fit_on_a_gpu_continues_the_run(tmp_path):
    def fit(accelerator, epochs, checkpoint=None):
        torch.manual_seed(0)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer, module = Trainer(accelerator=accelerator, max_epochs=epochs, **quiet), Module(keyed=True)
        module.configure_model()
        trainer.fit(module, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{accelerator}{epochs}.ckpt")
        return values(module.model, trainer.optimizers[0])

    fit("cuda", 2)
    torch.testing.assert_close(fit("cuda", 4, tmp_path / "cuda2.ckpt"), fit("cpu", 4))


@on_a_gpu
def test_a_group_of_one_nccl_rank_trains_and_saves(tmp_path, monkeypatch):
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    expected = Model(keyed=True)
    te.checkpoint.save(tmp_path / "start", expected)
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model = Model(keyed=True, device="cuda", shard_over=dist.group.WORLD).cuda()
        te.checkpoint.load(tmp_path / "start", model)
        train(model, *(ours := optimize(model)), range(3))
        te.checkpoint.save(tmp_path / "end", model, ours[0])
    finally:
        dist.destroy_process_group()
    te.checkpoint.load(tmp_path / "end", model := Model(keyed=True), optimizer := optimize(model)[0])
    train(expected, *(theirs := optimize(expected)), range(3))
    torch.testing.assert_close(values(model, optimizer), values(expected, theirs[0]))
