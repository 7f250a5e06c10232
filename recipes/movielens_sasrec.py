"""SASRec (Kang and McAuley, 2018) on MovieLens 100K: a transformer that predicts a user's next film.

    python recipes/movielens_sasrec.py u.data
    python recipes/movielens_sasrec.py u.data --shards 2               # over two processes
    python recipes/movielens_sasrec.py u.data --shards 4 --device xla  # over a mesh

GroupLens, at the University of Minnesota, publishes u.data in ml-100k.zip (Harper and Konstan, 2015).
To try the recipe with no download, give it the movielens/u.data that generate_data.py writes.

One table holds the films. It embeds the history, and the softmax scores every film against it, so the input
and the output are tied. `te.retrieval` does the scoring on the shards that hold the rows.

The protocol is leave-one-out. Each user's last film is for the test, the one before it for validation, and
the rest for training. Recall@10 is the share of users whose held-out film is among the best 10 of all the
films that they had not rated before it.
"""

import argparse

import lightning
import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import torchtpuemb as te
from torchtpuemb.lightning import PlanAhead, ProcessGroupStrategy, XLAMeshStrategy

PADDING = 0  # no film has this id
LENGTH, DIM, HEADS, LAYERS, DROPOUT = 50, 64, 2, 2, 0.2
BATCH, EPOCHS, LEARNING_RATE, TOP = 32, 15, 0.004, 10


class SASRec(nn.Module):
    """A causal transformer over a user's films. Its output at each place is a query for the next film."""

    def __init__(self, films, dropout, shard_over=None):
        super().__init__()
        self.embeddings = te.EmbeddingCollection(
            [te.Table("film", films, DIM, initializer=te.init.RandomNormal(stddev=0.02))],
            [te.Feature("history", "film", max_sequence_length=LENGTH, padding_id=PADDING)],
            shard_over=shard_over,
        )
        self.places = nn.Parameter(0.02 * torch.randn(LENGTH, DIM))
        self.entry = nn.Sequential(nn.LayerNorm(DIM), nn.Dropout(dropout))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(DIM, HEADS, 2 * DIM, dropout, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.exit = nn.LayerNorm(DIM)
        self.register_buffer("future", nn.Transformer.generate_square_subsequent_mask(LENGTH), False)

    def forward(self, ids):
        """From histories to `[B, LENGTH, DIM]` queries. Padding comes last, so no film attends to it."""
        hidden = self.entry(self.embeddings(ids)["history"] + self.places)
        for layer in self.layers:
            hidden = layer(hidden, self.future, is_causal=True)
        return self.exit(hidden)


class NextFilm(lightning.LightningModule):
    """Trains and scores SASRec on each user's films in order, `timelines`, which were rated at `times`."""

    def __init__(self, timelines, times, dropout=DROPOUT):
        super().__init__()
        self.timelines, self.times, self.dropout, self.model = timelines, times, dropout, None

    def configure_model(self):
        # The process group exists only by now. Lightning calls this again for the test.
        if self.model is None:
            strategy = self.trainer.strategy
            group = torch.distributed.group.WORLD if isinstance(strategy, ProcessGroupStrategy) else None
            films = int(torch.cat(self.timelines).max()) + 1
            with torch.device("cpu"):  # so that a seed gives the same dense layers on every device
                self.model = SASRec(films, self.dropout, shard_over=getattr(strategy, "mesh", group))

    def configure_optimizers(self):
        optimizer = te.optim.Adam(self.parameters(), lr=LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
        return [optimizer], [schedule]

    def training_step(self, batch):
        ids, next_films = batch
        losses = te.retrieval.softmax_loss(
            self.model, self.model(ids), next_films, ignore_index=PADDING, reduction="none"
        )
        # A mean over all places, padding too, weighs a film the same whichever process has it.
        return losses.mean()

    def validation_step(self, batch):
        ids, is_latest, seen, wanted = batch
        queries = (self.model(ids) * is_latest[:, :, None]).sum(1)
        _, best = te.retrieval.top_k(self.model, queries, TOP, exclude=seen)
        share = (best == wanted[:, None]).sum() / len(self.timelines)
        self.log("recall", share, prog_bar=True, reduce_fx="sum", sync_dist=True, batch_size=1)

    test_step = validation_step

    def train_dataloader(self):
        windows = training_windows(self.timelines)
        times = training_windows(self.times).double().masked_fill(windows == PADDING, torch.inf)
        prepare = self.model.embeddings.preparer()
        random = torch.Generator().manual_seed(torch.initial_seed())  # so all processes shuffle alike

        def with_next_films(rows):
            # Films that were rated in the same second have no true order, so none should be memorized.
            order = (times[rows] + torch.rand(len(rows), LENGTH + 1, generator=random) / 2).argsort(1)
            films = self.own_share(windows[rows].gather(1, order))
            return prepare({"history": films[:, :-1]}), films[:, 1:]

        # A last, smaller batch would make XLA compile again.
        rows = DataLoader(range(len(windows)), BATCH, shuffle=True, drop_last=True, generator=random)
        return PlanAhead(rows, with_next_films)

    def val_dataloader(self):
        return self.held_out_batches(place=-2)

    def test_dataloader(self):
        return self.held_out_batches(place=-1)

    def held_out_batches(self, place):
        """Batches that ask for the film at `place` of each timeline, given the films before it."""
        seen = [timeline[:place] for timeline in self.timelines]
        wanted = torch.stack([timeline[place] for timeline in self.timelines])
        histories = padded([films[-LENGTH:] for films in seen], LENGTH)
        is_latest = torch.arange(1, LENGTH + 1) == (histories != PADDING).sum(1, keepdim=True)
        prepare = self.model.embeddings.preparer()

        def with_wanted_films(users):
            users = self.own_share(users)
            excluded = te.Bags.from_lists([seen[user].tolist() for user in users])
            return prepare({"history": histories[users]}), is_latest[users], excluded, wanted[users]

        return PlanAhead(torch.arange(len(seen)).split(256), with_wanted_films)

    def own_share(self, rows):
        """This process's part of a batch. So all get as many batches, and no user is scored twice."""
        return rows[self.global_rank :: self.trainer.world_size]


def read_timelines(path):
    """Each user's films, and their times. Within a second they keep the file's order."""
    users, films, times = np.loadtxt(path, dtype=np.int64, usecols=(0, 1, 3), unpack=True)
    if films.min() <= PADDING:
        raise ValueError(f"{path}: film ids must start at 1, but one is {films.min()}")
    order, counts = np.lexsort((times, users)), np.unique(users, return_counts=True)[1].tolist()
    by_user = (torch.from_numpy(column[order]).split(counts) for column in (films, times))
    # A user needs two films to train on, and two to hold out.
    return [[part for part in column if len(part) >= 4] for column in by_user]


def training_windows(timelines):
    """All but each timeline's last two, in rows of `LENGTH + 1`. An overlap of one loses no target."""
    windows = [
        timeline[max(0, end - LENGTH - 1) : end]
        for timeline in timelines
        for end in range(len(timeline) - 2, 1, -LENGTH)
    ]
    return padded(windows, LENGTH + 1)


def padded(rows, length):
    joined = pad_sequence(rows, batch_first=True, padding_value=PADDING)
    return nn.functional.pad(joined, (0, length - joined.shape[1]), value=PADDING)


def recall_of_most_popular(timelines):
    """The test's recall if every user is offered the most rated films that they have not rated."""
    counts = torch.cat([timeline[:-2] for timeline in timelines]).bincount()
    catalogue = te.Embedding.from_pretrained(counts.float()[:, None], padding_idx=PADDING)
    seen = [[film for film in timeline[:-1].tolist() if film < len(counts)] for timeline in timelines]
    _, best = te.retrieval.top_k(catalogue, torch.ones(len(timelines), 1), TOP, exclude=seen)
    wanted = torch.stack([timeline[-1] for timeline in timelines])
    return (best == wanted[:, None]).sum().item() / len(timelines)


def make_trainer(device, shards, **options):
    if device == "xla":
        options |= {"strategy": XLAMeshStrategy(shards)}
    elif shards and shards > 1:
        options |= {"strategy": ProcessGroupStrategy(), "accelerator": "cpu", "devices": shards}
    else:
        options |= {"accelerator": "cpu"}
    return lightning.Trainer(
        logger=False,
        enable_checkpointing=False,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,  # `own_share` deals out the batches
        **options,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ratings", help="lines of user, film, rating and time")
    parser.add_argument("--device", choices=["cpu", "xla"], default="cpu")
    parser.add_argument("--shards", type=int, help="default: one process, or all of XLA's devices")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    torch.manual_seed(arguments.seed)
    timelines, times = read_timelines(arguments.ratings)
    trainer = make_trainer(arguments.device, arguments.shards, max_epochs=arguments.epochs)
    module = NextFilm(timelines, times)
    trainer.fit(module)
    (validation,) = trainer.validate(module, verbose=False)
    (test,) = trainer.test(module, verbose=False)
    if trainer.is_global_zero:
        print(f"validation recall@{TOP}, SASRec: {validation['recall']:.4f}")
        print(f"test recall@{TOP}, SASRec:       {test['recall']:.4f}")
        print(f"test recall@{TOP}, most popular: {recall_of_most_popular(timelines):.4f}")


if __name__ == "__main__":
    main()
