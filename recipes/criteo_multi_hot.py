"""DLRM-DCNv2 in the shape of MLPerf's benchmark: 13 numbers and 26 bags, with 214 ids in each example.

    python recipes/criteo_multi_hot.py multi_hot --device xla --shards 4  # scaled down, over a mesh
    python recipes/criteo_multi_hot.py multi_hot --device xla --full-size

The data is Criteo AI Lab's 1TB Click Logs, as the scripts of MLCommons turn it into bags (mlcommons/training,
recommendation_v2/torchrec_dlrm). The folder holds day_N_dense.npy, day_N_sparse_multi_hot.npz and
day_N_labels.npy for each day. The last day is for the test, and the others are trained on once, in order.
To try the recipe with no download, give it the multi_hot folder that generate_data.py writes.

At full size the tables take 105 GB, and Adagrad's accumulators as much again.
"""

import argparse
import zipfile
from pathlib import Path
from typing import NamedTuple

import lightning
import numpy as np
import torch
from torchmetrics.functional.classification import binary_auroc

import torchtpuemb as te
from torchtpuemb.lightning import PlanAhead, XLAMeshStrategy
from torchtpuemb.models import DCNv2

NUMBERS = 13
ROWS = (
    40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956, 405_282, 10,
    2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973, 108, 36,
)  # fmt: skip
BAG_SIZES = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)


class Size(NamedTuple):
    """What differs between MLPerf's model and the one that is scaled down."""

    most_rows: int  # a larger table is cut to this, and its ids wrap around
    dim: int
    bottom: tuple[int, ...]
    rank: int
    top: tuple[int, ...]
    batch: int
    learning_rate: float


FULL = Size(max(ROWS), 128, (512, 256, 128), 512, (1024, 1024, 512, 256), 65_536, 0.005)
SMALL = Size(10_000, 8, (32, 8), 16, (64, 32), 256, 0.02)


class Clicks(lightning.LightningModule):
    """Predicts a click from the numbers and the bags. The tables are spread over `mesh`, if there is one."""

    def __init__(self, days, size, mesh=None):
        super().__init__()
        self.days, self.size = days, size
        self.rows = [min(rows, size.most_rows) for rows in ROWS]
        tables = [
            te.Table(f"C{number}", rows, size.dim, "sum", initializer=te.init.RandomNormal(stddev=0.01))
            for number, rows in enumerate(self.rows, 1)
        ]
        embeddings = te.EmbeddingCollection(tables, shard_over=mesh)
        self.model = DCNv2(embeddings, NUMBERS, size.top, cross_layers=3, rank=size.rank, bottom=size.bottom)

    def configure_optimizers(self):
        return te.optim.Adagrad(self.parameters(), lr=self.size.learning_rate, eps=1e-8)

    def training_step(self, batch):
        numbers, ids, clicks = batch
        return torch.nn.functional.binary_cross_entropy_with_logits(self.model(numbers, ids)[:, 0], clicks)

    def predict_step(self, batch):
        numbers, ids, clicks = batch
        return self.model(numbers, ids)[:, 0].sigmoid(), clicks

    def planned(self, batches):
        """The batches with their lookups planned, in a thread, while the device runs the step before."""
        prepare = self.model.embeddings.preparer()

        def plan(batch):
            numbers, bags, clicks = batch
            tables = zip(self.model.embeddings.tables, bags, self.rows, strict=True)
            return numbers, prepare({name: ids % rows for name, ids, rows in tables}), clicks

        return PlanAhead(batches, plan)

    def train_dataloader(self):
        # These can be read once, which is MLPerf's one epoch.
        # A day's last, smaller batch would make XLA compile again, so it is left out.
        batches = (batch for day in self.days[:-1] for batch in read_day(day, self.size.batch))
        return self.planned(batch for batch in batches if len(batch[0]) == self.size.batch)

    def predict_dataloader(self):
        return self.planned(read_day(self.days[-1], self.size.batch))


def find_days(folder):
    """The start of each day's file names, such as `folder/day_0`, in order."""
    days = [str(path).removesuffix("_labels.npy") for path in Path(folder).glob("day_*_labels.npy")]
    return sorted(days, key=lambda day: int(day.rpartition("_")[2]))


def read_day(day, batch_size):
    """Batches of numbers, bags and clicks. A real day has some 150 GB, so it is read as it is needed."""
    numbers, clicks = (np.load(f"{day}_{part}.npy", mmap_mode="r") for part in ("dense", "labels"))
    with zipfile.ZipFile(f"{day}_sparse_multi_hot.npz") as archive:
        tables = [read_bags(archive, f"{number}.npy", batch_size) for number in range(len(ROWS))]
        for start, *bags in zip(range(0, len(clicks), batch_size), *tables, strict=True):
            examples = slice(start, start + batch_size)
            yield (
                torch.tensor(numbers[examples], dtype=torch.float32),
                bags,
                torch.tensor(clicks[examples], dtype=torch.float32).flatten(),
            )


def read_bags(archive, name, batch_size):
    """One table's `[batch_size, bag size]` arrays of ids. NumPy cannot map an array inside a .npz file."""
    with archive.open(name) as file:
        np.lib.format.read_magic(file)
        (_, bag_size), is_by_column, dtype = np.lib.format.read_array_header_1_0(file)
        if is_by_column:
            raise ValueError(f"{archive.filename}: {name} is in Fortran order; save it in C order")
        while block := file.read(batch_size * bag_size * dtype.itemsize):
            yield np.frombuffer(block, dtype).reshape(-1, bag_size)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder")
    parser.add_argument("--device", choices=["cpu", "xla"], default="cpu")
    parser.add_argument("--shards", type=int, help="default: all of XLA's devices")
    parser.add_argument("--full-size", action="store_true", help="MLPerf's tables, layers and batch")
    arguments = parser.parse_args()
    days = find_days(arguments.folder)
    if len(days) < 2:
        parser.error(f"{arguments.folder} needs day_N_labels.npy for two days or more, but has {len(days)}")
    if arguments.shards and arguments.device != "xla":
        parser.error("--shards needs --device xla")

    torch.manual_seed(0)
    is_xla = arguments.device == "xla"
    where = {"strategy": XLAMeshStrategy(arguments.shards)} if is_xla else {"accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, **where)
    module = Clicks(days, FULL if arguments.full_size else SMALL, trainer.strategy.mesh if is_xla else None)
    trainer.fit(module)
    print(module.model.embeddings.describe())

    chances, clicks = map(torch.cat, zip(*trainer.predict(module), strict=True))
    print(f"AUC on the last day: {binary_auroc(chances, clicks.long()):.4f}")


if __name__ == "__main__":
    main()
