import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torchtpuemb.jobs.job import building, checks

RECIPES = Path(__file__).parents[3] / "recipes"


def every_fifth_held_out(folder, rows, header=()):
    kept = [row for number, row in enumerate(rows, 1) if number % 5]
    for name, part in (("train.txt", kept), ("test.txt", rows[4::5])):
        (folder / name).write_text("".join(f"{row}\n" for row in [*header, *part]))
    return "--data", folder / "train.txt", "--test", folder / "test.txt"


@pytest.fixture(scope="module")
def criteo(real_data, tmp_path_factory):
    """The arguments for the four samples joined as raw TSV."""
    rows = []
    for name in ("sample-a.tsv", "sample-b.tsv", "train_sample_4K.csv", "train.tiny.csv"):
        lines = (real_data / "criteo" / name).read_text().splitlines()
        rows += lines if name.endswith(".tsv") else ["\t".join(line.split(",")[1:]) for line in lines[1:]]
    return every_fifth_held_out(tmp_path_factory.mktemp("criteo"), rows)


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.pbtxt")), ids=lambda path: path.stem)
def test_a_recipe_builds_without_its_data(recipe):
    job = checks.read_job(recipe)
    model = building.build_model(job, torch.device("cpu"))
    trained = [p for group in building.build_optimizer(job, model).param_groups for p in group["params"]]
    assert len(trained) == len(list(model.parameters()))


def test_the_job_in_the_docs_builds(tmp_path):
    page = (RECIPES.parent / "docs" / "jobs.md").read_text()
    blocks = [part.split("```")[0] for part in page.split("```textproto")[1:]]
    (tmp_path / "job.pbtxt").write_text("".join(blocks))
    model = building.build_model(checks.read_job(tmp_path / "job.pbtxt"), torch.device("cpu"))
    assert (len(model.embeddings.features), len(model.embeddings.tables)) == (5, 4)


@pytest.mark.slow
def test_dlrm_learns_the_criteo_sample_in_one_epoch(train, criteo):
    assert checks.read_job(RECIPES / "criteo_dlrm.pbtxt").epochs == 1
    metrics = train(RECIPES / "criteo_dlrm.pbtxt", *criteo)
    assert (metrics["training_rows"], metrics["scored_rows"]) == (13267, 3316)
    assert metrics["auc"] >= 0.74


@pytest.mark.slow
def test_dlrm_learns_the_same_in_half_precision_on_the_host(train, criteo, tmp_path):
    recipe = RECIPES / "criteo_dlrm.pbtxt"
    stored = 'embedding { storage_dtype: "bfloat16" on_host: true'
    (job := tmp_path / "half.pbtxt").write_text(recipe.read_text().replace("embedding {", stored))
    tables = building.build_model(checks.read_job(job), torch.device("cpu")).embeddings.describe().tables
    assert {(table.storage_dtype, table.on_host) for table in tables} == {(torch.bfloat16, True)}
    assert train(job, *criteo)["auc"] == pytest.approx(train(recipe, *criteo)["auc"], abs=0.002)


@pytest.mark.xla
@pytest.mark.slow
def test_dlrm_learns_the_same_on_xla(train, criteo):
    cpu, xla = (train(RECIPES / "criteo_dlrm.pbtxt", *criteo, device=device) for device in ("cpu", "xla"))
    assert xla["auc"] >= 0.74
    assert xla["auc"] == pytest.approx(cpu["auc"], abs=0.005)


@pytest.mark.slow
def test_the_better_criteo_recipe_reaches_an_auc_of_three_quarters(train, criteo):
    assert any(train(RECIPES / f"criteo_{name}.pbtxt", *criteo)["auc"] >= 0.75 for name in ("dcn_v2", "dlrm"))


@pytest.mark.slow
def test_keyed_tables_learn_avazu(train, real_data, tmp_path):
    header, *rows = (real_data / "avazu/avazu_1w.txt").read_text().splitlines()
    rows = [row.partition(",")[2] for row in rows]  # the sample's rows start with a number that has no name
    metrics = train(RECIPES / "avazu_keyed.pbtxt", *every_fifth_held_out(tmp_path, rows, [header]))
    assert (metrics["training_rows"], metrics["scored_rows"]) == (8000, 2000)
    assert metrics["auc"] >= 0.71


@pytest.mark.slow
def test_wide_and_deep_learns_adult_with_a_sparse_wide_part(train, real_data):
    files = "--data", real_data / "adult/adult.data", "--test", real_data / "adult/adult.test"
    metrics = train(RECIPES / "adult_wide_and_deep.pbtxt", *files)
    assert (metrics["training_rows"], metrics["scored_rows"]) == (32561, 16281)
    assert metrics["accuracy"] >= 0.855
    assert 0.1 < metrics["zero_wide_weights"] < 1


@pytest.mark.slow
def test_matrix_factorization_learns_movielens(train, real_data):
    files = "--data", real_data / "movielens-100k/u1.base", "--test", real_data / "movielens-100k/u1.test"
    assert train(RECIPES / "movielens_mf.pbtxt", *files)["rmse"] <= 0.945


@pytest.mark.slow
def test_two_towers_retrieve_better_than_the_most_popular_films(real_data):
    folder = real_data / "movielens-100k"
    script = [sys.executable, RECIPES / "movielens_two_tower.py", folder / "u1.base", folder / "u1.test"]
    lines = subprocess.check_output(script, text=True).splitlines()
    ours, most_popular = (float(line.split()[-1]) for line in lines[-2:])
    assert ours > most_popular > 0
