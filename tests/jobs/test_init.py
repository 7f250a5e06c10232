import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

from torchtpuemb import proto
from torchtpuemb.cli import main
from torchtpuemb.jobs import building, spec

ROWS = 4000
CREATE = {
    "input_shape": [64, 1, 1, 2],
    "solver_type": "Nesterov",
    "learning_rate": 0.05,
    "momentum": 0.8,
    "random_seed": 7,
    "sizes": [2, 16, 8, 3],
    "types": ["data", "relu", "tanh", "loss"],
    "dropout_ratios": [0.01, 0.1, 0, 0],
}


def init(file, *arguments):
    return main([str(word) for word in ("init", file, "--out", file.with_name("job.pbtxt"), *arguments)])


@pytest.fixture
def flowers(tmp_path):
    random = np.random.default_rng(0)
    kind = random.integers(3, size=ROWS)
    columns = {"a": random.normal(500 + 100 * kind, 15), "b": random.normal(size=ROWS), "kind": kind}
    pyarrow.csv.write_csv(pa.table(columns), tmp_path / "flowers.csv")
    return tmp_path / "flowers.csv"


def test_two_commands_give_a_model_that_uses_each_kind_of_column(tmp_path, train, capsys):
    random = np.random.default_rng(0)
    shop, colour, tag = random.integers(30, size=(3, ROWS))
    income = random.lognormal(10, 1.5, ROWS)
    # Any three of the four terms give an AUC of about 0.92.
    score = shop % 2 + colour % 2 + tag % 2 + np.log(income) / 3 - 4.83
    columns = {
        "row": [f"r{row}" for row in range(ROWS)],
        "shop_id": shop,
        "colour": [f"c{value}" for value in colour],
        "tags": [[f"t{value}", "common"] for value in tag],
        "income": income,
        "version": ["1"] * ROWS,
        "Bought": np.where(score > 0, "yes", "no"),
    }
    pyarrow.parquet.write_table(pa.table(columns), file := tmp_path / "log.parquet")
    assert init(file, "--label", "bought") == 0
    assert "'row' is left out" in capsys.readouterr().out
    job = spec.read_job(tmp_path / "job.pbtxt")
    assert spec.input_columns(job) == ["income", "shop_id", "colour", "tags"]
    assert job.numeric[0].log
    metrics = train(tmp_path / "job.pbtxt", "--data", file)
    assert metrics["scored_on"] == "held-out rows"
    assert metrics["auc"] > 0.97


def test_a_label_of_numbers_is_a_quantity_unless_said_otherwise(flowers):
    assert init(flowers, "--label", "kind") == 0
    assert spec.read_job(flowers.with_name("job.pbtxt")).label.regression
    assert init(flowers, "--label", "kind", "--classes") == 2  # the draft may have been edited by now
    assert init(flowers, "--label", "kind", "--classes", "--overwrite") == 0
    assert spec.read_job(flowers.with_name("job.pbtxt")).label.classes == ["0", "1", "2"]


def test_a_create_message_becomes_the_network_and_solver_that_it_describes(flowers, tmp_path, train):
    proto.write(tmp_path / "create.pb", proto.Cmd(**CREATE))
    assert init(flowers, "--label", "kind", "--from-cmd", tmp_path / "create.pb") == 0
    job = spec.read_job(tmp_path / "job.pbtxt")
    assert (job.batch_size, job.seed, job.device) == (64, 7, "cpu")
    model = building.build_model(job, torch.device("cpu"))
    assert [tuple(weight.shape) for weight in model.parameters()][::2] == [(16, 2), (8, 16), (3, 8)]
    assert [layer.p for layer in model.modules() if isinstance(layer, torch.nn.Dropout)] == [0.01, 0.1, 0]
    assert [type(layer) for layer in list(model.mlp)[1::3]] == [torch.nn.ReLU, torch.nn.Tanh]
    (group,) = building.build_optimizer(job, model).param_groups
    assert (group["lr"], group["momentum"], group["nesterov"]) == (0.05, 0.8, True)
    assert train(tmp_path / "job.pbtxt", "--data", flowers)["accuracy"] > 0.95


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "Train"}, "only a Create message"),
        ({"graph": "lenet"}, "'lenet' cannot be built"),
        ({"solver_type": "LBFGS"}, "'LBFGS' is not one of"),
        ({"sizes": [5, 16, 8, 3]}, "5 inputs, but the file has 2"),
        ({"sizes": [2, 16, 8, 2]}, "2 classes, but the file's first rows have 3"),
        ({"types": ["data", "loss"]}, "one entry for each layer"),
    ],
)
def test_a_create_message_that_cannot_be_honoured_is_refused(flowers, tmp_path, capsys, change, message):
    proto.write(tmp_path / "create.pb", proto.Cmd(**CREATE | change))
    assert init(flowers, "--label", "kind", "--from-cmd", tmp_path / "create.pb") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "job.pbtxt").exists()
