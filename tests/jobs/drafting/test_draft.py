import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

from torchtpuemb import proto
from torchtpuemb.cli import main
from torchtpuemb.jobs.job import building, checks, spec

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
    job = checks.read_job(tmp_path / "job.pbtxt")
    assert spec.input_columns(job) == ["income", "shop_id", "colour", "tags"]
    assert job.numeric[0].log
    metrics = train(tmp_path / "job.pbtxt", "--data", file)
    assert metrics["scored_on"] == "held-out rows"
    assert metrics["auc"] > 0.97


def test_a_label_of_numbers_is_a_quantity_unless_said_otherwise(flowers):
    assert init(flowers, "--label", "kind") == 0
    assert checks.read_job(flowers.with_name("job.pbtxt")).label.regression
    assert init(flowers, "--label", "kind", "--classes") == 2  # the draft may have been edited by now
    assert init(flowers, "--label", "kind", "--classes", "--overwrite") == 0
    assert checks.read_job(flowers.with_name("job.pbtxt")).label.classes == ["0", "1", "2"]


def test_a_create_message_becomes_the_network_and_solver_that_it_describes(flowers, tmp_path, train):
    proto.write(tmp_path / "create.pb", proto.Cmd(**CREATE))
    assert init(flowers, "--label", "kind", "--from-cmd", tmp_path / "create.pb") == 0
    job = checks.read_job(tmp_path / "job.pbtxt")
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
        ({"sizes": [2, 16, 8, 2]}, "2 classes, but the file has 3"),
        ({"types": ["data", "loss"]}, "one entry for each layer"),
    ],
)
def test_a_create_message_that_cannot_be_honoured_is_refused(flowers, tmp_path, capsys, change, message):
    proto.write(tmp_path / "create.pb", proto.Cmd(**CREATE | change))
    assert init(flowers, "--label", "kind", "--from-cmd", tmp_path / "create.pb") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "job.pbtxt").exists()


def drafted(tmp_path, columns, *arguments):
    """The job that `init` drafts for these columns, with the label y, and the notes at its top."""
    pyarrow.csv.write_csv(pa.table(columns), tmp_path / "log.csv")
    assert init(tmp_path / "log.csv", "--label", "y", "--overwrite", *arguments) == 0
    return checks.read_job(tmp_path / "job.pbtxt"), (tmp_path / "job.pbtxt").read_text()


def test_a_draft_does_not_learn_the_rare_ids_of_a_small_file_by_heart(tmp_path, train):
    random = np.random.default_rng(0)
    x = random.normal(size=1500)
    noise = {f"{number}_id": random.integers(1500, size=1500) for number in range(6)}
    drafted(tmp_path, {"y": random.random(1500) < 1 / (1 + np.exp(-1.5 * x)), "x": x, **noise})
    assert train(tmp_path / "job.pbtxt", "--data", tmp_path / "log.csv")["log_loss"] < 0.65  # a coin has 0.69


def test_integers_that_repeat_are_ids_too_and_row_numbers_are_left_out(tmp_path):
    rows = np.arange(100)
    job, _ = drafted(tmp_path, {"y": rows % 2, "n": rows, "Unnamed: 0": rows * 3, "user": rows % 40})
    assert spec.input_columns(job) == ["user"]
    assert [feature.name for feature in spec.features(job)] == ["user"]


@pytest.mark.parametrize("stray", ["approx. 5", "1.2.3", "inf"])
def test_a_stray_text_among_numbers_is_pointed_out_and_does_not_make_them_ids(tmp_path, capsys, stray):
    numbers = ["1.5", "2.5", stray, "1.5", "4"]
    job, notes = drafted(tmp_path, {"y": [0, 1, 0, 1, 0], "price": numbers})
    assert f"row 4, column 'price': {stray!r} is not a number" in notes
    assert (spec.numeric_columns(job), spec.features(job)) == (["price"], [])
    job, notes = drafted(tmp_path, {"y": [0, 1, 0, 1, 0], "price": numbers}, "--missing", stray)
    assert (spec.numeric_columns(job), spec.features(job), "row 4" in notes) == (["price"], [], False)
    assert init(tmp_path / "log.csv", "--label", "price", "--overwrite") == 2
    assert f"row 4, column 'price': {stray!r} is " in capsys.readouterr().err


def test_labels_that_differ_in_letter_case_are_one_class(tmp_path):
    job, notes = drafted(tmp_path, {"y": ["Yes", "no", "yes", "NO"], "x": [0.5, 1, 2, 3]})
    assert job.label.classes == ["no", "Yes"]
    assert "the probability of 'Yes'" in notes


def test_every_layout_that_an_error_advises_can_be_given_to_init(tmp_path):
    (file := tmp_path / "log.csv").write_text('Title\ny;x;size\n# note\n0;0.5;"5\n1;2;"5\n1;2;6\n')
    layout = "--skip-rows", 1, "--comment", "#", "--quotes", "literal", "--separator", ";"
    assert init(file, "--label", "y", *layout) == 0
    assert spec.input_columns(checks.read_job(tmp_path / "job.pbtxt")) == ["x", "size"]


def test_a_parquet_map_of_texts_is_left_out(tmp_path):
    pairs = pa.array([[("a", "b")], [("a", "c")]], pa.map_(pa.string(), pa.string()))
    pyarrow.parquet.write_table(pa.table({"y": [0, 1], "x": [0.5, 1], "m": pairs}), tmp_path / "a.parquet")
    assert init(tmp_path / "a.parquet", "--label", "y") == 0
    assert spec.input_columns(checks.read_job(tmp_path / "job.pbtxt")) == ["x"]
