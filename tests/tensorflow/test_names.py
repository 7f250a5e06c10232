"""Checkpoint keys, against the ones that TensorFlow wrote."""

import json
from pathlib import Path

import pytest

from torchtpuemb.tensorflow.names import object_keys, object_prefixes, sparse_core_layout_keys, v1_keys

CASES = json.loads((Path(__file__).parents[1] / "golden/checkpoint/index.json").read_text())
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_object_keys_are_those_of_real_checkpoints(case):
    tables = {variable["table"] for variable in case["variables"]}
    assert object_prefixes(case["all_keys"], tables) == ["embedding"]
    assert sparse_core_layout_keys(case["all_keys"]) == []
    for table in tables:
        want = {entry["state"]: entry["key"] for entry in case["variables"] if entry["table"] == table}
        assert object_keys(table, sorted(want.keys() - {"parameters"}), prefix="embedding") == want


@pytest.mark.parametrize(("prefix", "start"), [("", ""), ("model/layer-0", "model/layer-0/"), ("m/", "m/")])
@pytest.mark.parametrize(("table", "escaped"), [("type", "type"), ("a.b/c", "a..b.Sc"), ("a.S", "a..S")])
def test_any_table_is_found_under_any_prefix(prefix, start, table, escaped):
    key = start + escaped + VALUE
    assert object_keys(table, prefix=prefix) == {"parameters": key}
    assert object_prefixes([key, f"dense/kernel{VALUE}"], [table]) == [start.rstrip("/")]


def test_a_prefix_must_hold_every_table():
    keys = [name + VALUE for name in ["new/user", "new/video", "old/user", "old/video", "dense/user"]]
    assert object_prefixes(keys, ["user", "video"]) == ["new", "old"]
    assert object_prefixes([*keys, "genre"], ["genre"]) == []


@pytest.mark.parametrize(
    ("algorithm", "want"),
    [
        ("stochastic_gradient_descent", {}),
        ("adagrad", {"accumulators": "a.b/c/Adagrad"}),
        ("adam", {"momenta": "a.b/c/Adam/m", "velocities": "a.b/c/Adam/v"}),
        ("ftrl", {"accumulators": "a.b/c/Ftrl", "linears": "a.b/c/Ftrl_1"}),
        ("proximal_yogi", {"v": "a.b/c/ProximalYogi", "m": "a.b/c/ProximalYogi_1"}),
    ],
)
def test_v1_keys_are_not_escaped(algorithm, want):
    assert v1_keys("a.b/c", algorithm, list(want)) == {"parameters": "a.b/c", **want}


def test_v1_weights_need_no_algorithm():
    assert v1_keys("user", prefix="tower") == {"parameters": "tower/user"}


def test_slots_that_v1_never_saved_are_refused():
    with pytest.raises(ValueError, match=r"table 'user'.*lion"):
        v1_keys("user", "lion", ["momenta"])
    with pytest.raises(ValueError, match="adam has 2 slots"):
        v1_keys("user", "adam", ["momenta"])


def test_sparse_core_layouts_are_found_under_any_prefix():
    layouts = ["_sparse_core_table_layouts", f"model/embedding/_sparse_core_table_layouts{VALUE}"]
    assert sparse_core_layout_keys([f"model/embedding/user{VALUE}", *layouts]) == layouts
