"""The keys under which TensorFlow's embedding APIs save tables and slots.

Each result maps "parameters" and then the slots, named and ordered as in the Load op, to checkpoint keys.
"""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence

_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_SPARSE_CORE_LAYOUTS = "_sparse_core_table_layouts"

BOOKKEEPING = ("_CHECKPOINTABLE_OBJECT_GRAPH", f"save_counter{_VALUE_SUFFIX}")  # of `tf.train.Checkpoint`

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


def object_keys(table: str, slots: Sequence[str] = (), *, prefix: str) -> dict[str, str]:
    """The keys that the mid-level API and TPUEmbeddingForServing use.

    `prefix` is the attribute path from the `tf.train.Checkpoint` to the embedding object, such as
    "model/embedding". It is empty if that object is the checkpoint's root.
    """
    variables = {"parameters": table} | {slot: f"{table}/{slot}" for slot in slots}
    return {state: _under(prefix, _object_key(variable)) for state, variable in variables.items()}


def object_prefixes(keys: Collection[str], tables: Iterable[str]) -> list[str]:
    """Every prefix under which `keys` has the weights of all of `tables`, named as by `object_keys`.

    A checkpoint of two embedding objects may give several, and one with v1 names gives none.
    """
    present = set(keys)
    wanted = [_object_key(table) for table in tables]
    prefixes = {
        key.removesuffix(_VALUE_SUFFIX).rpartition("/")[0] for key in present if key.endswith(_VALUE_SUFFIX)
    }
    return sorted(prefix for prefix in prefixes if all(_under(prefix, key) in present for key in wanted))


def v1_keys(
    table: str, algorithm: str | None = None, slots: Sequence[str] = (), *, prefix: str = ""
) -> dict[str, str]:
    """The default keys of the v1 API, in the variable scope `prefix`.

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
    if key.endswith(_VALUE_SUFFIX):
        scope, _, escaped = key.removesuffix(_VALUE_SUFFIX).rpartition("/")
        name = re.sub(r"\.([.S])", lambda match: "." if match[1] == "." else "/", escaped)
        table, _, slot = name.rpartition("/")
        is_slot = _under(scope, _object_key(table)) in keys
        return (_under(scope, table), slot) if is_slot else (_under(scope, name), "parameters")
    for slot in itertools.chain(*_V1_SLOTS.values()):
        if key.endswith(f"/{slot}") and (table := key.removesuffix(f"/{slot}")) in keys:
            return table, slot
    return key, "parameters"


def sparse_core_prefix(layout_key: str) -> str:
    return layout_key.partition(_SPARSE_CORE_LAYOUTS)[0].rstrip("/")


def sparse_core_layout_keys(keys: Iterable[str]) -> list[str]:
    """The keys of SparseCore layouts. If there are any, tables are stacked and not in id order."""
    return [key for key in keys if _SPARSE_CORE_LAYOUTS in key.split("/")]


def _object_key(variable: str) -> str:
    return variable.replace(".", "..").replace("/", ".S") + _VALUE_SUFFIX


def _under(prefix: str, key: str) -> str:
    return f"{prefix.rstrip('/')}/{key}" if prefix else key
