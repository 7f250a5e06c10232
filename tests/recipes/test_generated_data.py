"""The commands of recipes/README.md, on the data that generate_data.py writes."""

import json
import re
from pathlib import Path

import generate_data
import movielens_two_tower
import numpy as np
import pytest

from torchtpuemb.cli import main

RECIPES = Path(generate_data.__file__).parent
README = (RECIPES / "README.md").read_text()


def train_as_the_readme_says(name, generated, out):
    (command,) = re.findall(rf"^torchtpuemb (train recipes/{name}.pbtxt .*runs/data/.*) --out", README, re.M)
    places = {"recipes/": f"{RECIPES}/", "runs/data/": f"{generated}/"}
    words = [
        re.sub("^(recipes|runs/data)/", lambda found: places[found[0]], word) for word in command.split()
    ]
    assert main([*words, "--device", "cpu", "--out", str(out)]) == 0
    return json.loads((out / "metrics.json").read_text())


def test_the_readme_has_two_commands_for_each_recipe():
    names = {path.name for path in RECIPES.iterdir() if path.suffix in (".py", ".pbtxt")}
    for name in names - {"generate_data.py"}:
        commands = [line for line in README.splitlines() if f" recipes/{name} " in line]
        assert {"runs/data/" in command for command in commands} == {True, False}, name


@pytest.mark.parametrize("name", ["adult_wide_and_deep", "avazu_keyed", "criteo_dcn_v2", "criteo_dlrm"])
@pytest.mark.slow
def test_a_job_ranks_clicks_better_than_chance(name, generated, tmp_path):
    assert train_as_the_readme_says(name, generated, tmp_path / "run")["auc"] > 0.7


@pytest.mark.slow
def test_matrix_factorization_beats_the_best_constant(generated, tmp_path):
    stars = np.loadtxt(generated / "movielens/u1.test", usecols=2)
    assert train_as_the_readme_says("movielens_mf", generated, tmp_path / "run")["rmse"] < 0.9 * stars.std()


@pytest.mark.slow
def test_two_towers_beat_the_most_popular_films(run_recipe, generated):
    files = generated / "movielens/u1.base", generated / "movielens/u1.test"
    ours, most_popular = run_recipe(movielens_two_tower, *files, lines=2)
    assert ours > most_popular > 0


def test_real_data_is_never_written_over(run_recipe, tmp_path, capsys):
    (tmp_path / "movielens").mkdir()
    with pytest.raises(SystemExit):
        run_recipe(generate_data, tmp_path)
    assert "exists already" in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["movielens"]
