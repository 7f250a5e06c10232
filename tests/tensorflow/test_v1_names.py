"""The keys of TensorFlow's v1 API."""

import pytest

from torchtpuemb.tensorflow.v1_names import v1_keys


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
