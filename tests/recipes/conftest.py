import sys
from pathlib import Path
from unittest import mock

import pytest

# The recipes are scripts, which import each other by their bare names.
sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[2] / "recipes")]
import generate_data


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """The folder that generate_data.py has written."""
    folder = tmp_path_factory.mktemp("generated")
    with mock.patch.object(sys, "argv", ["generate_data.py", str(folder)]):
        generate_data.main()
    return folder


@pytest.fixture
def run_recipe(monkeypatch, capsys):
    """Run a recipe's `main` with these arguments, and return the number that ends each of its last lines."""

    def run(recipe, *arguments, lines=1):
        monkeypatch.setattr(sys, "argv", [recipe.__file__, *map(str, arguments)])
        recipe.main()
        return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-lines:]]

    return run
