"""`train --from`."""

import json
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from reading import make_job
from small_job import HEADER, JOB, LINES, act_at_call, restored

import torchtpuemb as te
from torchtpuemb.cli import main
from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.job import checks, inheriting
from torchtpuemb.jobs.run import module, placement, warm_start
from torchtpuemb.jobs.run.folder import Run

ROWS = 96
LABEL = 'label { column: "y" } batch_size: 32 dense_optimizer { learning_rate: 0.05 } '
# Both days' inputs. The second has gained some in front, between and behind, and has another order.
BEFORE = """
numeric { columns: ["a", "b"] center: 1 scale: 2 }
embedding { columns: ["user", "item"] rows: 7 dim: 4 }
embedding { columns: "shop" ids: KEYED rows: 20 dim: 4 }
"""
AFTER = """
numeric { columns: ["b", "c", "a"] log: true center: -3 } seed: 9
embedding { columns: "SHOP" ids: KEYED rows: 50 dim: 4 }
embedding { columns: "city" rows: 5 dim: 4 }
embedding { columns: "item" shared_table: "items" rows: 21 dim: 4 }
embedding { columns: "seen" shared_table: "items" }
embedding { columns: "user" rows: 3 dim: 4 }
"""
WIDE = 'embedding { columns: "user" wide: true rows: 7 } '
MORE_WIDE = 'embedding { columns: "city" wide: true rows: 9 initializer { random_normal { stddev: 1 } } } '
LAYER = "layers { size: 6 activation: TANH }"
DLRM = "dlrm { bottom { size: 4 activation: TANH } top { size: 6 activation: TANH } }"
FACTORS = 'embedding { columns: ["user", "item"] rows: 7 dim: 4 } matrix_factorization {} '


def write_day(path, seed, **changed):
    random = np.random.default_rng(seed)
    columns = {name: random.normal(seed, 1 + seed, ROWS).round(3) for name in "abc"}
    for name in ("user", "item", "shop", "city", "seen"):
        columns[name] = [f"v{value}" for value in random.integers(12, size=ROWS)]
    pyarrow.csv.write_csv(pa.table({"y": (columns["a"] > seed).astype(int), **columns, **changed}), path)
    return path


@pytest.fixture
def day(tmp_path):
    return write_day(tmp_path / "day.csv", 0)


def started(job, earlier, data):
    """The module that would train `job`, before its first step, and the report."""
    then = Run(earlier).job()
    own, notes = inheriting.inherited(checks.read_job(job), then)
    found = module.TrainingModule(own, placement.on_one_device("cpu"), Dataset(own, [data]), then)
    return found, "\n".join([*warm_start.carry_over(Run(earlier), found), *notes])


def probabilities(found):
    return (
        torch.cat([outputs for outputs, *_ in found.weighted_outputs(found.data, "")])
        .sigmoid()
        .ravel()
        .numpy()
    )


def predicted(run, data):
    out = data.with_name("out.csv")
    assert main(["predict", str(run), "--data", str(data), "--out", str(out), "--overwrite"]) == 0
    return pyarrow.csv.read_csv(out)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param(
            f"{BEFORE} perceptron {{ {LAYER} }}", f"{AFTER} perceptron {{ {LAYER} }}", id="perceptron"
        ),
        pytest.param(
            f"{BEFORE} {WIDE} wide_and_deep {{ {LAYER} }}",
            f"{MORE_WIDE} {WIDE.replace('7', '14')} {AFTER} wide_and_deep {{ {LAYER} }}",
            id="wide and deep",
        ),
        pytest.param(f"{BEFORE} {DLRM}", f"{AFTER} {DLRM}", id="DLRM"),
        pytest.param(
            FACTORS.replace("matrix_factorization {}", "dlrm { top { size: 6 activation: TANH } }"),
            f"{AFTER} {DLRM}",
            id="DLRM gains numbers",
        ),
        pytest.param(f"{BEFORE} dcn_v2 {{ {LAYER} }}", f"{AFTER} dcn_v2 {{ {LAYER} rank: 2 }}", id="DCN"),
        pytest.param(
            f"{BEFORE} dcn_v2 {{ rank: 3 }}", f"{AFTER} dcn_v2 {{ rank: 3 cross_layers: 3 }}", id="low rank"
        ),
        pytest.param(FACTORS + WIDE, MORE_WIDE + FACTORS.replace("7", "14") + WIDE, id="factors"),
        pytest.param(
            f'numeric {{ columns: "a" }} perceptron {{ {LAYER} }}',
            f"{AFTER} dcn_v2 {{ {LAYER} }}",
            id="a draft gains its first table",
        ),
        pytest.param(
            f"{BEFORE} perceptron {{ {LAYER} }}",
            f"{AFTER} {MORE_WIDE} wide_and_deep {{ {LAYER} }}",
            id="a perceptron gains a wide part",
        ),
    ],
)
def test_a_grown_model_predicts_what_the_earlier_one_did_and_trains_on(
    train, job, day, tmp_path, before, after
):
    job.write_text(LABEL + before)
    first = train(job, "--data", day, out=tmp_path / "first")
    expected = predicted(tmp_path / "first", day)[0].to_numpy()
    job.write_text(LABEL.replace("0.05", "0.005") + after)
    grown, _ = started(job, tmp_path / "first", day)
    assert expected.std() > 1e-3
    np.testing.assert_allclose(probabilities(grown), expected, atol=1e-6)
    assert train(job, "--data", day, "--from", tmp_path / "first")["log_loss"] < first["log_loss"]


@pytest.mark.parametrize(("device", "shards"), [("cpu", 2), pytest.param("xla", 2, marks=pytest.mark.xla)])
@pytest.mark.slow
def test_shards_start_from_a_run_as_one_device_does(train, job, day, tmp_path, device, shards):
    job.write_text(f"{LABEL} {BEFORE} {WIDE} wide_and_deep {{ {LAYER} }}")
    train(job, "--data", day, out=tmp_path / "first")
    label = LABEL.replace('"y"', '"y" weight_column: "w"') + "early_stopping {} epochs: 2"
    job.write_text(f"{label} {AFTER} {WIDE} {MORE_WIDE} wide_and_deep {{ {LAYER} }}")
    second = write_day(tmp_path / "second.csv", 1, w=np.arange(ROWS) % 3)
    words = (job, "--data", second, "--test", second, "--from", tmp_path / "first")
    alone, sharded = train(*words), train(*words, "--shards", shards, device=device)
    assert sharded["log_loss"] == pytest.approx(alone["log_loss"], rel=1e-4)
    assert sharded["best_epoch"] == alone["best_epoch"] > 0


def test_days_that_follow_each_other_are_one_long_run(train, job, data, tmp_path):
    """So the slots, the dense optimizer's state, dropout and the dynamic rates all go on."""
    text = (
        JOB.replace("stochastic_gradient_descent {}", "adam { beta1: 0.9 beta2: 0.99 epsilon: 1e-8 }")
        .replace("constant: 0.5", "dynamic { tag: 0 }")
        .replace("solver: SGD learning_rate: 0.2", "learning_rate: 0.01")
        .replace("activation: TANH", "dropout: 0.3")
    ) + "dynamic_rate { points: [{ rate: 0.1 }, { step: 14 rate: 0.01 }] }"
    job.write_text(text.replace("epochs: 2", "epochs: 3"))
    train(job, "--data", data, out=tmp_path / "whole")
    job.write_text(text.replace("epochs: 2", "epochs: 1"))
    for number in range(3):
        earlier = ["--from", tmp_path / f"day{number - 1}"] * bool(number)
        train(job, "--data", data, *earlier, out=tmp_path / f"day{number}")
    whole, daily = (restored(tmp_path / name).state_dict() for name in ("whole", "day2"))
    torch.testing.assert_close(daily, whole, rtol=0, atol=0)


def test_state_moves_with_its_weights_and_the_rates_are_the_new_jobs(train, job, day, tmp_path):
    job.write_text(f"{LABEL} {BEFORE} perceptron {{}}")
    train(job, "--data", day, out=tmp_path / "first")
    old, _ = started(job, tmp_path / "first", day)
    rates = "table_optimizer { adagrad {} learning_rate { constant: 0.7 } }"
    job.write_text(f"{LABEL.replace('0.05', '0.002')} {AFTER} perceptron {{}} {rates}")
    new, report = started(job, tmp_path / "first", day)
    assert [group["lr"] for group in new.optimizer.param_groups] == [0.002, 0.7]

    then, now = (one.optimizer.state[one.model.mlp[0].weight] for one in (old, new))
    assert now["step"] == 3
    for name in ("exp_avg", "exp_avg_sq"):
        a, b, user, item, shop = then[name][0].split([1, 1, 4, 4, 4])
        zeros = torch.zeros(4)
        assert now[name][0].equal(torch.cat([b, zeros[:1], a, shop, zeros, item, zeros, user]))
        assert item.all()
    before = te.retrieve(old.model, old.optimizer, table_name="item")
    after = te.retrieve(new.model, new.optimizer, table_name="shared:items")
    torch.testing.assert_close(
        after, {name: rows.repeat(3, 1) for name, rows in before.items()}, rtol=0, atol=0
    )
    for told in ("3 of 4 tables", "new numbers: 'c'", "new features: 'city', 'seen'", "from 7 to 21 rows"):
        assert told in report


def test_other_algorithms_start_afresh_and_inputs_may_go(train, job, day, tmp_path, capsys):
    job.write_text(f"{LABEL} {BEFORE} perceptron {{}}")
    train(job, "--data", day, out=tmp_path / "first")
    job.write_text(
        'label { column: "y" } numeric { columns: "a" } embedding { columns: "item" rows: 14 dim: 4 } '
        "perceptron {} dense_optimizer { solver: RMSPROP momentum: 0.5 } "
        "table_optimizer { adam { beta1: 0.9 beta2: 0.99 epsilon: 1e-8 } learning_rate { constant: 0.1 } }"
    )
    train(job, "--data", day, "--from", tmp_path / "first")
    told = capsys.readouterr().err
    for line in (
        "gone: 'b'",
        "gone: 'user', 'shop'",
        "item.*of the rule adagrad, not of the rule adam",
        "dense optimizer is another",
    ):
        assert re.search(line, told)


@pytest.mark.parametrize("kind", ["quantity", "classes"])
def test_a_fresh_draft_keeps_the_earlier_scaling_and_classes(train, job, tmp_path, kind):
    def labels(day):
        if kind == "quantity":
            return np.linspace(1e3, 5e3, ROWS) * (1 + 9 * day)
        return np.resize([["cat", "dog", "eel"], ["EEL", "Dog"]][day], ROWS)

    days = [write_day(tmp_path / f"{day}.csv", 3 * day, y=labels(day)) for day in range(2)]
    assert main(["init", str(days[0]), "--label", "y", "--out", str(job), "--overwrite"]) == 0
    job.write_text(re.sub(r"early_stopping \{[^}]*\}|epochs: \d+", "", job.read_text()))
    train(job, "--data", days[0], out=tmp_path / "first")
    assert main(["init", str(days[1]), "--label", "y", "--out", str(job), "--overwrite"]) == 0
    frozen = "table_optimizer { adagrad {} learning_rate { constant: 0 } }"
    text = re.sub(r"early_stopping \{[^}]*\}|epochs: \d+", "", job.read_text())
    job.write_text(text.replace("learning_rate: 0.003", "learning_rate: 0") + frozen)
    train(job, "--data", days[1], "--from", tmp_path / "first", out=tmp_path / "second")
    assert predicted(tmp_path / "second", days[1]).equals(predicted(tmp_path / "first", days[1]))


def test_a_label_without_a_scale_is_not_measured_again(train, job, day, tmp_path):
    job.write_text('label { column: "y" regression: true } numeric { columns: "a" } perceptron {}')
    train(job, "--data", day, out=tmp_path / "first")
    larger = write_day(tmp_path / "larger.csv", 1, y=np.arange(ROWS) * 1e3)
    train(job, "--data", larger, "--from", tmp_path / "first", out=tmp_path / "second")
    assert Run(tmp_path / "second").job().label == Run(tmp_path / "first").job().label


MEANINGS = """
input { spellings { key: "a" value { unit: "kg" } } compose_accents: true }
label { column: "y" classes: ["no", "yes"] }
numeric { columns: "a" }
embedding { columns: "user" rows: 100 dim: 4 }
embedding { columns: "item" rows: 50 dim: 4 }
embedding { columns: "b" ids: BUCKETS boundaries: [1, 2] dim: 4 }
embedding { columns: "seen" bags: true weights: LOG combiner: "sum" rows: 10 dim: 4 }
dcn_v2 { layers { size: 6 } }
"""


def inherited(job, *changes):
    job.write_text(text := MEANINGS)
    earlier = checks.read_job(job)
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    job.write_text(text)
    return inheriting.inherited(checks.read_job(job), earlier), earlier


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rows: 100", "rows: 250", "'user'.*use rows: 200 or 300"),
        ("rows: 100", "rows: 100 ids: KEYED", "'user': it had ids: HASHED"),
        ("rows: 100 dim: 4", "rows: 100 dim: 8", "it had dim: 4"),
        ("[1, 2]", "[1, 3]", r"it had boundaries: \[1.0, 2.0\]"),
        ('"sum"', '"mean"', "its combiner was 'sum'"),
        ("weights: LOG", "", "its ids had weights"),
        ('"kg"', '"lb"', "was in kg"),
        ('columns: "a"', 'columns: "a" width: 2', "had a width of 0"),
        ('"yes"', '"yes", "maybe"', "the class 'maybe'"),
        ('classes: ["no", "yes"]', "regression: true", "the label was a class"),
        ("size: 6", "size: 6 activation: TANH", r"had layers: \[\{ size: 6 \}\]"),
        ("dcn_v2 {", "dcn_v2 { cross_layers: 1", "had 2 cross layers"),
        ("dcn_v2", "perceptron", "the model was dcn_v2"),
        (
            'dim: 4 }\nembedding { columns: "item" rows: 50',
            'columns: "item" shared_table: "one"',
            "'item' shared",
        ),
    ],
)
def test_a_change_that_would_give_weights_another_meaning_is_refused(job, old, new, message):
    with pytest.raises(ValueError, match=message):
        inherited(job, (old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"no", "yes"', '"yes", "no"'),
        (" compose_accents: true", ""),
        ('columns: "a"', 'columns: "a" log: true limit: 3'),
        ("rows: 100", "rows: 30"),
        ("weights: LOG", "weights: AS_GIVEN"),
        ('bags: true weights: LOG combiner: "sum"', ""),
        ("dcn_v2 {", "dcn_v2 { rank: 2"),
    ],
)
def test_what_a_draft_decides_anew_follows_the_earlier_job_and_is_told(job, old, new):
    (found, notes), earlier = inherited(job, (old, new))
    assert (found, len(notes)) == (earlier, 1)


def test_a_column_that_is_a_number_twice_keeps_its_own_scaling(job):
    gained = 'numeric { columns: "a" log: true } numeric { columns: "a" center: 5 }'
    (found, _), earlier = inherited(job, ('numeric { columns: "a" }', gained))
    assert inheriting.earlier_numbers(found, earlier) == {1: 0}
    assert [(block.log, block.center) for block in found.numeric] == [(True, 0), (False, 0)]


def test_a_started_run_resumes_without_the_earlier_one(train, job, day, tmp_path, monkeypatch, capsys):
    job.write_text(f"{LABEL} {BEFORE} dcn_v2 {{ {LAYER} }}")
    train(job, "--data", day, out=tmp_path / "first")
    words = ["train", str(job), "--data", str(day), "--from", str(tmp_path / "first"), "--device", "cpu"]
    assert main([*words, "--out", str(tmp_path / "first"), "--resume"]) == 2
    assert "was not started --from" in capsys.readouterr().err

    job.write_text(f"{LABEL} {AFTER} dcn_v2 {{ {LAYER} }} epochs: 2")
    assert main([*words, "--out", str(tmp_path / "whole")]) == 0
    act_at_call(monkeypatch, module, "row_losses", 4, lambda: signal.raise_signal(signal.SIGTERM))
    assert main([*words, "--out", str(tmp_path / "broken")]) == 143
    shutil.rmtree(tmp_path / "first")
    assert main([*words, "--out", str(tmp_path / "broken"), "--resume"]) == 0
    whole, broken = (restored(tmp_path / name).state_dict() for name in ("whole", "broken"))
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)
    train(tmp_path / "broken/job.pbtxt", "--data", day, "--resume", out=tmp_path / "broken")


def test_a_day_that_makes_the_model_worse_keeps_the_earlier_one(train, job, data, tmp_path):
    first = train(job, "--data", data, out=tmp_path / "first")
    flipped = tmp_path / "flipped.csv"
    flipped.write_text("\n".join([HEADER, *(f"{1 - int(line[0])}{line[1:]}" for line in LINES), ""]))
    job.write_text(JOB + "early_stopping {}")
    second = train(
        job, "--data", flipped, "--test", data, "--from", tmp_path / "first", out=tmp_path / "second"
    )
    assert (second["log_loss"], second["best_epoch"], second["epochs"]) == (first["log_loss"], 0, 1)
    assert predicted(tmp_path / "second", data).equals(predicted(tmp_path / "first", data))


def test_a_run_of_format_1_is_started_from(job, tmp_path):
    stored = Path(__file__).parents[2] / "stored/format_1/jobs"
    text = (stored / "classifier.pbtxt").read_text().replace("rows: 50", "rows: 150").replace("center: 3", "")
    job.write_text(text + 'embedding { crosses { columns: ["user", "city"] } rows: 9 dim: 2 }')
    grown, _ = started(job, stored / "classifier", stored / "sales.csv")
    expected = pyarrow.csv.read_csv(stored / "classifier.csv")[0]
    np.testing.assert_allclose(probabilities(grown), expected, rtol=1e-4)
    rows = json.loads((stored / "classifier/metrics.json").read_text())["training_rows"]
    assert grown.history.earlier_steps == 3 * -(-rows // 16)


def test_a_moving_window_of_files_keeps_each_files_held_out_rows(train, job, tmp_path, monkeypatch):
    days = [write_day(tmp_path / f"day, ({number}).csv", number) for number in range(4)]
    job.write_text(f'{LABEL} numeric {{ columns: "a" }} perceptron {{}} holdout: 0.3')
    held_out, save = [], Run.save

    def note_holdout(run, module, scoring, to_mend):
        held_out.append({x for rows, _ in scoring.batches() for x in rows["numeric"].flatten().to_pylist()})
        save(run, module, scoring, to_mend)

    monkeypatch.setattr(Run, "save", note_holdout)
    train(job, "--data", *days[:2], out=tmp_path / "first")
    train(job, "--data", *days[1:3], "--from", tmp_path / "first", out=tmp_path / "second")
    train(job, "--data", days[3], *days[1:3], "--from", tmp_path / "second", out=tmp_path / "third")
    job.write_text(job.read_text() + " epochs: 2")
    train(job, "--data", *days[1:3], "--resume", out=tmp_path / "second")
    first, second, third, resumed = held_out
    values = [set(pyarrow.csv.read_csv(day)["a"].to_numpy().astype(np.float32).tolist()) for day in days]
    only_of_day_1 = values[1] - values[0] - values[2] - values[3]
    assert first & only_of_day_1 == second & only_of_day_1 == third & only_of_day_1 != set()
    assert second == resumed < third


def test_a_draft_that_sees_too_few_lists_still_splits_them_as_before():
    bags = 'embedding { columns: "seen" bags: true rows: 7 dim: 4 } perceptron {}'
    earlier = make_job('input { spellings { key: "seen" value { bag_separator: "," } } }', LABEL + bags)
    job, _ = inheriting.inherited(make_job(base=LABEL + bags.replace("bags: true", "")), earlier)
    assert job == earlier
