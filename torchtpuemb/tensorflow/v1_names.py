"""The keys under which TensorFlow's v1 embedding API saves tables and slots, with no object graph."""

import itertools
from collections.abc import Collection, Sequence

STEP = "global_step"

# By the algorithm's field in OptimizationParameters, in the order of the Load op's slots.
_V1_SLOTS = {
    "stochastic_gradient_descent": (),
    "momentum": ("Momentum",),
    "adagrad": ("Adagrad",),
    "proximal_adagrad": ("ProximalAdagrad",),
    "adagrad_momentum": ("AdagradMomentum/Accumulator", "AdagradMomentum/Momentum"),
    "adam": ("Adam/m", "Adam/v"),
    "rms_prop": ("RMSProp/ms", "RMSProp/mom"),
    "ftrl": ("Ftrl", "Ftrl_1"),
    "proximal_yogi": ("ProximalYogi", "ProximalYogi_1"),
    "frequency_estimator": ("FrequencyEstimator",),
}


def v1_keys(
    table: str, algorithm: str | None = None, slots: Sequence[str] = (), *, prefix: str = ""
) -> dict[str, str]:
    """The default keys of the v1 API, in the variable scope `prefix`: of "parameters", then of the slots.

    `algorithm` is the name of a field of OptimizationParameters, and is needed only along with `slots`.
    """
    keys = {"parameters": _under(prefix, table)}
    if not slots:
        return keys
    if algorithm not in _V1_SLOTS:
        raise ValueError(
            f"table {table!r}: TensorFlow's v1 API saves no slots for {algorithm}, only for "
            f"{', '.join(_V1_SLOTS)}; import the weights alone"
        )
    names = _V1_SLOTS[algorithm]
    if len(slots) != len(names):
        raise ValueError(f"table {table!r}: {algorithm} has {len(names)} slots, but {list(slots)} were named")
    return keys | {slot: _under(prefix, f"{table}/{name}") for slot, name in zip(slots, names, strict=True)}


def v1_prefixes(keys: Collection[str], tables: Sequence[str]) -> list[str]:
    """Every variable scope in which `keys` has the weights of all of `tables`, named as by `v1_keys`."""
    scopes = {key.removesuffix(tables[0]).rstrip("/") for key in keys if key.endswith(tables[0])}
    return sorted(scope for scope in scopes if all(_under(scope, table) in keys for table in tables))


def table_and_state(key: str, keys: Collection[str]) -> tuple[str, str]:
    """What a variable seems to be, from the names alone: its table with its scope, and its slot."""
    for slot in itertools.chain(*_V1_SLOTS.values()):
        if key.endswith(f"/{slot}") and (table := key.removesuffix(f"/{slot}")) in keys:
            return table, slot
    return key, "parameters"


def _under(prefix: str, key: str) -> str:
    return f"{prefix.rstrip('/')}/{key}" if prefix else key
