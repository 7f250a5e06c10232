"""Two-tower retrieval on MovieLens 100K, which GroupLens publishes as ml-100k.zip.

    python recipes/movielens_two_tower.py u1.base u1.test

To try it with no download, use the movielens/u1.base and movielens/u1.test that generate_data.py writes.

A user is the bag of films that they have rated. The other films of a batch serve as negatives, and a
FrequencyEstimator table corrects for how often each film turns up as one.
"""

import argparse

import lightning
import numpy as np
import torch

import torchtpuemb as te
from torchtpuemb.lightning import PlanAhead, XLADeviceStrategy
from torchtpuemb.models import TwoTower

USERS, FILMS = 944, 1683  # ids start at 1
DIM, HISTORY, BATCH, EPOCHS, TOP = 32, 32, 256, 4, 50


class Retrieval(lightning.LightningModule):
    def __init__(self, device):
        super().__init__()
        estimator = te.proto.OptimizationParameters(
            frequency_estimator={
                "tau": 0.1,
                "max_delta": 100,
                "outlier_threshold": 100,
                "weight_exponent": 1,
            },
            learning_rate={"constant": 1},  # every proto has one, though this rule ignores it
        )
        tables = [te.Table("film", FILMS, DIM), te.Table("gap", FILMS, 1, optimizer=estimator)]
        features = [te.Feature("history", "film"), te.Feature("film", "film"), te.Feature("gap", "gap")]
        embeddings = te.EmbeddingCollection(tables, features, device=device)
        self.towers = TwoTower(embeddings, query=["history"], candidate=["film"], dim=DIM, temperature=0.1)

    def training_step(self, batch):
        ids, films = batch
        looked_up = self.towers.embeddings(ids)
        # A gap is the mean number of steps between two batches that hold the film.
        return self.towers.loss(
            self.towers.scores(looked_up), films, probabilities=1 / looked_up["gap"][:, 0]
        )

    def predict_step(self, histories):
        looked_up = self.towers.embeddings({"history": histories, "film": torch.arange(FILMS)})
        return unseen_best(self.towers.queries(looked_up), self.towers.candidates(looked_up), histories)

    def configure_optimizers(self):
        return te.optim.for_model(
            self,
            dense=lambda parameters: torch.optim.Adam(parameters, lr=0.003),
            tables=lambda parameters: te.optim.Adagrad(parameters, lr=0.1),
        )


def read_rated(path):
    """Whether each user has rated each film."""
    users, films = np.loadtxt(path, dtype=np.int64, usecols=(0, 1), unpack=True)
    rated = torch.zeros(USERS, FILMS, dtype=torch.bool)
    rated[users, films] = True
    return rated


def training_batches(rated, prepare):
    users, films = rated.nonzero().T  # sorted by user
    counts = rated.sum(1)
    starts = counts.cumsum(0) - counts

    def with_history(rows):
        # Draw from the user's other films: a history that held the answer would teach nothing.
        start, count = starts[users[rows], None], counts[users[rows], None]
        steps = 1 + (torch.rand(len(rows), HISTORY) * (count - 1)).long()
        history = films[start + (rows[:, None] - start + steps) % count]
        return prepare({"history": history, "film": films[rows], "gap": films[rows]}), films[rows]

    rows = torch.utils.data.DataLoader(range(len(users)), BATCH, shuffle=True, drop_last=True)
    return PlanAhead(rows, with_history)


def unseen_best(users, films, histories):
    """The films whose vectors suit each user's best, of those that are not in the history."""
    catalogue = te.Embedding.from_pretrained(films, padding_idx=0)
    return te.retrieval.top_k(catalogue, users, TOP, exclude=histories)[1].cpu()


def recall(best, wanted):
    """The mean share of a user's wanted films that are among the best."""
    return (wanted.gather(1, best).sum(1) / wanted.sum(1)).nanmean().item()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train")
    parser.add_argument("test", nargs="?", help="default: a random fifth of the training ratings")
    parser.add_argument("--device", choices=["cpu", "xla"], default="cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    rated = read_rated(arguments.train)
    wanted = read_rated(arguments.test) if arguments.test else rated & (torch.rand(rated.shape) < 0.2)
    known = rated & ~wanted

    where = {"strategy": XLADeviceStrategy()} if arguments.device == "xla" else {"accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=EPOCHS, logger=False, enable_checkpointing=False, **where)
    module = Retrieval(trainer.strategy.root_device)
    trainer.fit(module, training_batches(known, module.towers.embeddings.preparer()))

    histories = te.Bags.from_lists([row.nonzero()[:, 0].tolist() for row in known])
    (best,) = trainer.predict(module, iter([histories]))
    popular = unseen_best(torch.ones(USERS, 1), known.sum(0).float()[:, None], histories)
    print(f"recall@{TOP}, two towers:   {recall(best, wanted):.4f}")
    print(f"recall@{TOP}, most popular: {recall(popular, wanted):.4f}")


if __name__ == "__main__":
    main()
