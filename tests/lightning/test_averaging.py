"""Lightning's averaging callbacks and hyperparameters, with our tables."""

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from support import assert_close

import torchtpuemb as te


class Module(lightning.LightningModule):
    """Each epoch brings a new key, which takes an earlier one's row. It remembers each step's rows."""

    def __init__(self, tables):
        super().__init__()
        self.save_hyperparameters()
        self.tables, self.seen = te.EmbeddingCollection(tables), []

    def training_step(self, _):
        return self.tables({"u": [100, self.current_epoch]})["u"].sin().sum()

    def on_train_epoch_end(self):
        self.seen.append(rows_by_key(self))

    def configure_optimizers(self):
        return te.optim.SGD(self.parameters(), lr=0.5)


def rows_by_key(module):
    state = te.retrieve(module, table_name="u")
    return dict(zip(state["keys"].tolist(), state["parameters"], strict=True))


def fit(folder, *given):
    module = Module([te.KeyedTable("u", 3, 2, evict="lru", initializer=te.init.HeNormal())])
    options = {"enable_progress_bar": False, "enable_model_summary": False, "default_root_dir": folder}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=5, callbacks=list(given), logger=CSVLogger(folder), **options
    )
    trainer.fit(module, torch.utils.data.DataLoader([0]))
    return module, trainer


@pytest.mark.parametrize(
    ("callback", "epochs"),
    [
        (callbacks.WeightAveraging, 5),
        # It averages at the start of each epoch, so the last is left out.
        (lambda: callbacks.StochasticWeightAveraging(0.5, swa_epoch_start=2, device=None), 4),
    ],
)
def test_each_key_ends_at_its_own_average(callback, epochs, tmp_path):
    module, _ = fit(tmp_path, callback())
    expected = {}
    for count, rows in enumerate(module.seen[:epochs], 1):
        expected = {key: expected.get(key, row).lerp(row, 1 / count) for key, row in rows.items()}
    found = rows_by_key(module)
    assert sorted(found) == sorted(expected) == [epochs - 2, epochs - 1, 100]
    for key, row in expected.items():
        assert_close(found[key], row)


def test_a_module_that_saves_our_configs_as_hyperparameters_loads_by_default(tmp_path):
    module, trainer = fit(tmp_path)
    loaded = Module.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert loaded.hparams.tables == module.hparams.tables
    torch.testing.assert_close(rows_by_key(loaded), rows_by_key(module))
