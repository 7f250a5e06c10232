"""`XLAMeshStrategy` on the two hosts of `hosts_double`, beside a loop in plain PyTorch."""

import csv

import lightning
import pytest
import torch
from distributed import launch
from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchmetrics import MeanSquaredError

import torchtpuemb as te
from torchtpuemb.distributed.team import Team
from torchtpuemb.lightning import PlanAhead, TableMonitor, XLAMeshStrategy
from torchtpuemb.lightning._in_step import InStep, _emptied

pytestmark = [pytest.mark.xla, pytest.mark.slow]

ROWS, EXAMPLES, BATCH = 30, 17, 4  # the last batch has one example on the first host, and none on the second
_random = torch.Generator().manual_seed(0)
IDS = torch.randint(ROWS, (EXAMPLES, 2), generator=_random)
DENSE, LABELS = torch.randn(2, EXAMPLES, 1, generator=_random)


class Regression(lightning.LightningModule):
    def __init__(self, mesh=None, seed=0):
        super().__init__()
        torch.manual_seed(0)
        self.embeddings = te.EmbeddingCollection([te.Table("item", ROWS, 4)], shard_over=mesh)
        torch.manual_seed(seed)
        self.head, self.error = nn.Linear(5, 1), MeanSquaredError()

    def predict_step(self, batch):
        ids = {"item": batch[0]} if isinstance(batch[0], torch.Tensor) else batch[0]
        return self.head(torch.cat([self.embeddings(ids).concat(), batch[1]], 1))

    def training_step(self, batch):
        self.log(
            "training loss", loss := nn.functional.mse_loss(self.predict_step(batch), batch[2]), prog_bar=True
        )
        return loss

    def validation_step(self, batch):
        self.error(predictions := self.predict_step(batch), batch[2])
        self.log("error", self.error)
        squares = (predictions - batch[2]).square().sum()
        self.log("squares", squares, reduce_fx="sum", sync_dist=True, batch_size=len(predictions))

    def configure_optimizers(self):
        return te.optim.Adagrad(self.parameters(), lr=0.1, initial_accumulator_value=0.1)


def by_hand(batches):
    """The predictions after training on the examples of each batch."""
    start = Regression()
    table = nn.Parameter(start.embeddings.tables["item"].weight.detach().clone())
    optimizer = torch.optim.Adagrad([table, *start.head.parameters()], lr=0.1, initial_accumulator_value=0.1)

    def model(chosen):
        return start.head(torch.cat([table[IDS[chosen]].mean(1), DENSE[chosen]], 1))

    for chosen in batches:
        nn.functional.mse_loss(model(chosen), LABELS[chosen]).backward()
        optimizer.step(), optimizer.zero_grad()
    return model(slice(None)).detach()


def start(place, epochs, **options):
    strategy = XLAMeshStrategy()
    defaults = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(strategy=strategy, max_epochs=epochs, **defaults | options)
    return trainer, Regression(strategy.mesh, seed=place.rank)  # the first host's dense layer must win


def fit_and_resume(place, folder):
    loader = DataLoader(TensorDataset(IDS, DENSE, LABELS), BATCH)
    saver = ModelCheckpoint(folder, monitor="error")
    options = {"logger": CSVLogger(folder), "log_every_n_steps": 1, "enable_checkpointing": True}
    trainer, module = start(place, 1, callbacks=[saver, TableMonitor()], **options)
    trainer.fit(module, loader, loader)
    trainer, module = start(place, 2)
    trainer.fit(module, loader, loader, ckpt_path=saver.best_model_path)
    metrics = {name: trainer.callback_metrics[name].item() for name in ("error", "squares")}
    ranks = trainer.global_rank, trainer.world_size, trainer.is_global_zero
    return ranks, metrics, torch.cat(trainer.predict(module, loader))


def test_hosts_train_log_save_resume_and_predict_as_one_process_does(tmp_path):
    orders = [torch.randperm(EXAMPLES, generator=torch.Generator().manual_seed(epoch)) for epoch in (0, 1)]
    batches = [batch for order in orders for batch in order.split(2 * BATCH)]
    squares = (by_hand(batches) - LABELS).square().sum().item()
    for rank, (ranks, metrics, predictions) in enumerate(launch.run("hosts", 2, fit_and_resume, tmp_path)):
        assert ranks == (rank, 2, rank == 0)
        assert metrics == pytest.approx({"error": squares / EXAMPLES, "squares": squares}, rel=1e-4)
        torch.testing.assert_close(predictions, by_hand(batches)[rank::2])

    (log,) = tmp_path.rglob("metrics.csv")
    losses = [loss for row in csv.DictReader(log.read_text().splitlines()) if (loss := row["training loss"])]
    first = (by_hand([]) - LABELS)[batches[0]].square().mean().item()
    assert len(losses) == 3 and float(losses[0]) == pytest.approx(first, rel=1e-4)
    (checkpoint,) = tmp_path.glob("*.ckpt")
    te.checkpoint.load(checkpoint, module := Regression())
    torch.testing.assert_close(module.predict_step((IDS, DENSE)), by_hand(batches[:3]))


def fit_on_shares(place, shares):
    trainer, module = start(place, 1)
    prepare = module.embeddings.preparer()

    def loader():
        return PlanAhead(
            iter(shares[place.rank]), lambda own: (prepare({"item": IDS[own]}), DENSE[own], LABELS[own])
        )

    trainer.fit(module, loader())
    return torch.cat(trainer.predict(module, loader()))


def test_a_host_without_batches_keeps_in_step_with_a_stream_of_prepared_ones():
    batches = [[0, 1, 2, 3], [4, 5, 6, 7]]
    first, second = launch.run("hosts", 2, fit_on_shares, [[], batches])
    assert first.shape == (0, 1)
    torch.testing.assert_close(second, by_hand(batches)[:8])


class Echo(Regression):
    def predict_step(self, batch):
        return batch["row"], torch.arange(4, device=self.device)


def cut_by_guessing(place):
    """Tensors whose lengths are equal by chance."""
    trainer, module = start(place, 1)
    module = Echo(trainer.strategy.mesh)
    batches = [{"row": torch.arange(size) + 10 * place.rank} for size in (2, 1)]
    rows, constant = trainer.predict(module, iter(batches))[1]
    with pytest.raises(ValueError, match=r"as \(4, 4\) to one part of the batch and as \(5, 3\)"):
        trainer.predict(module, iter([{"row": torch.arange(4), "flat": torch.ones(5 - 2 * place.rank)}]))

    bag = te.EmbeddingBag.from_pretrained(torch.arange(9.0)[:, None], mode="sum", shard_over=place.shard_over)
    own = [([1, 2, 3, 4, 5], [0, 1, 2, 3]), ([6, 7, 8], [0, 1, 2, 2])][place.rank]
    values, offsets = te.global_batch([torch.tensor(one) for one in own], place.shard_over)
    with pytest.raises(ValueError, match="computed on the mesh"):
        bag(values % 9, offsets)
    return rows.tolist(), constant.tolist(), bag(values, offsets).cpu().flatten().tolist()


def test_no_hosts_rows_are_told_from_a_length_that_two_tensors_share():
    for rank, found in enumerate(launch.run("hosts", 2, cut_by_guessing)):
        assert found == ([10 * rank], [0, 1, 2, 3], [1, 2, 3, 9, 6, 7, 0, 8])


class Boxed:
    def to(self, device):
        return self


def pass_messages(place):
    strategy = XLAMeshStrategy()
    with pytest.raises(TypeError, match="a Boxed in a batch cannot be joined"):
        strategy.batch_to_device([Boxed()])
    with pytest.raises(ValueError, match="each has given another"):
        strategy.all_gather(torch.tensor([place.rank]).to(strategy.root_device))
    assert strategy.reduce(torch.tensor(3.0).to(strategy.root_device), reduce_op="sum").item() == 3
    return [
        strategy.broadcast(f"from {place.rank}", 1),
        strategy.reduce(place.rank),
        strategy.reduce(torch.tensor([place.rank, 5]), reduce_op=torch.distributed.ReduceOp.SUM).tolist(),
        strategy.all_gather(torch.tensor(place.rank)).tolist(),
        [strategy.reduce_boolean_decision(place.rank == 1, all=is_all) for is_all in (True, False)],
    ]


def test_hosts_pass_messages_as_lightnings_ranks_do():
    assert launch.run("hosts", 2, pass_messages) == [["from 1", 0.5, [1, 10], [0, 1], [False, True]]] * 2


def test_an_empty_batch_has_no_strings_or_numbers_either():
    examples = [{"user": f"u{n}", "pair": ("a", "b"), "y": float(n)} for n in range(2)]
    batch = default_collate(examples) | {"ids": [[1, 2], [3]], "name": "train"}
    emptied = _emptied(batch)
    assert emptied.pop("y").shape == (0,)
    assert emptied == {"user": [], "pair": [(), ()], "ids": [], "name": "train"}


class Stateful(DataLoader):
    def state_dict(self):
        return {"position": 3}

    def load_state_dict(self, state):
        pass


def test_lightning_still_saves_a_loaders_state_and_seeds_its_workers(monkeypatch):
    monkeypatch.setenv("PL_SEED_WORKERS", "1")
    wrapped = InStep(loader := Stateful(range(4)), Team())
    _auto_add_worker_init_fn(wrapped, rank=0)
    assert loader.worker_init_fn is not None
    assert CombinedLoader([wrapped, InStep([], Team())])._state_dicts() == [{"position": 3}]
