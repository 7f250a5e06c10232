"""Where each of a model's tables, with its slots and step count, lies in a TensorFlow checkpoint."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchtpuemb.proto.tensorflow_bundle_pb2 import SparseCoreTableLayout, SparseCoreTableLayouts
from torchtpuemb.tensorflow import keras, v1_names
from torchtpuemb.tensorflow.bundle import Bundle
from torchtpuemb.tensorflow.naming import Naming
from torchtpuemb.tensorflow.objects import Node, ObjectGraph, several_scopes
from torchtpuemb.transfer.catalog import WEIGHTS, TableState, dtype_name
from torchtpuemb.transfer.shards import ids_of_mod_shards, strategy_of


class Source(NamedTuple):
    """Where a table is in the checkpoint."""

    keys: dict[str, str]  # of "parameters" and of each slot
    step_key: str | None
    factors: dict[str, float]  # that turn the values of some slots into ours
    rows: int = 0
    width: int | None = None  # of its variables, if they are padded
    ids_at: Callable[[np.ndarray], np.ndarray] = np.asarray  # the id in each row of its variables, or -1
    batches_key: str | None = None  # in place of `step_key`, if several batches made a step


def find_sources(graph: ObjectGraph, states: list[TableState], scope: str | None) -> list[Source]:
    """The source of each table. Their variables are there, with the right types and shapes."""
    sources = _sources(graph, states, scope)
    for state, source in zip(states, sources, strict=True):
        _check_variables(graph.bundle, state, source)
    return sources


def _sources(graph: ObjectGraph, states: list[TableState], scope: str | None) -> list[Source]:
    bundle, names, trained = graph.bundle, [state.table.name for state in states], _Trained(graph)
    if layout_keys := graph.sparse_core_layouts():
        scope = _choose_scope(bundle, list(layout_keys), scope)
        saved = bundle.read_message(layout_keys[scope], SparseCoreTableLayouts)
        layouts = {layout.table_name: layout for layout in saved.tables}
        return [_stacked_source(trained, state, layouts, scope) for state in states]
    if scopes := v1_names.v1_prefixes(v1_keys := graph.v1_keys(), names):
        return [_v1_source(bundle, state, _choose_scope(bundle, scopes, scope)) for state in states]
    tables = Naming(graph, scope).find(names)
    if len(tables) == len(set(names)):
        return [trained.source(state, tables[state.table.name]) for state in states]
    absent = [n for n in names if n not in tables and not v1_names.v1_prefixes(v1_keys, [n])]
    problem = f"has no table {absent[0]!r}" if absent else f"has no one scope with all of {names}"
    raise ValueError(
        f"TensorFlow checkpoint {bundle.prefix} {problem}; list it with `torchtpuemb inspect`, then rename "
        "tables with names= or import into a part of the model"
    )


def _choose_scope(bundle: Bundle, scopes: list[str], wanted: str | None) -> str:
    fitting = scopes if wanted is None else [scope for scope in scopes if scope == wanted.rstrip("/")]
    if len(fitting) != 1:
        raise several_scopes(bundle, scopes)
    return fitting[0]


class _Trained:
    """What training has left beside the tables of an object graph."""

    def __init__(self, graph: ObjectGraph) -> None:
        self.graph, self._bundle = graph, graph.bundle
        self._own_slots, self._optimizers = graph.own_slots(), keras.optimizers_of(graph)

    def source(self, state: TableState, table: Node) -> Source:
        """With a Keras optimizer's slots if it has them: the embedding object's were then never updated."""
        source = Source({WEIGHTS: table.key}, None, {}, _saved_rows(self._bundle, state, table.key))
        if not state.owner:
            return source
        trainers = [optimizer for optimizer in self._optimizers if table in optimizer.slots]
        fitting = [
            (o, slots) for o in trainers if _are_enough(state, slots := o.slots_for(table, state.algorithm))
        ]
        if len(fitting) == 1:
            optimizer, slots = fitting[0]
            source = source._replace(factors=self._factors(state, optimizer))
            if optimizer.accumulates:
                source = source._replace(batches_key=optimizer.step.key)
            else:
                source = source._replace(step_key=optimizer.step.key)
        elif _are_enough(state, slots := self._own_slots.get(table, {})):
            source = source._replace(step_key=self._shared_step())
        elif fitting:
            raise ValueError(
                f"{state.table} has the slots of {len(fitting)} optimizers; import the weights alone"
            )
        else:
            lacking = next(name for name in _slots(state) if name not in slots)
            saved = [*slots, *(name for optimizer in trainers for name in optimizer.slots[table])]
            raise ValueError(
                f"{state.table}: TensorFlow checkpoint {self._bundle.prefix} has no "
                f"{lacking} of {state.algorithm} (its slots are {saved}); "
                "use the optimizer that it was trained with, or import the weights alone"
            )
        return source._replace(keys=source.keys | {n: slots[n].key for n in _slots(state) if n in slots})

    def _shared_step(self) -> str | None:
        """An embedding object keeps no count, but steps along with the optimizers of the dense layers."""
        keys = {int(self._bundle.read(o.step.key)): o.step.key for o in self._optimizers}
        keys.pop(0, None)
        return keys.popitem()[1] if len(keys) == 1 else None

    def _factors(self, state: TableState, optimizer: keras.KerasOptimizer) -> dict[str, float]:
        """Keras's momentum sums steps where ours sums gradients, and its FTRL has only one form."""
        if state.algorithm != "momentum" and not state.settings.get("multiply_linear_by_lr"):
            return {}
        rate = float(self._bundle.read(optimizer.learning_rate.key)) if optimizer.learning_rate else 0
        if not rate > 0:
            raise ValueError(
                f"{state.table}: Keras's slots for {state.algorithm} depend on the learning rate, which "
                f"{self._bundle.prefix} does not hold; import the weights alone"
            )
        return {"momenta": -1 / rate} if state.algorithm == "momentum" else {"linears": rate}


def _slots(state: TableState) -> list[str]:
    return list(state.widths)[1:]


def _are_enough(state: TableState, slots: dict[str, Node]) -> bool:
    """Keras's RMSprop has no slot for a momentum of 0, and ours does not read it then."""
    return all(name in slots or (name == "mom" and not state.settings["momentum"]) for name in _slots(state))


def _saved_rows(bundle: Bundle, state: TableState, key: str) -> int:
    """How many rows to expect. TensorFlow's config has a row for each host, but it saves only real ones."""
    rows, config, shape = len(state.weight), state.table.config, bundle.variables[key].shape
    was_raised = config is not None and rows == config.num_hosts and shape and 0 < shape[0] < rows
    return shape[0] if was_raised else rows


def _v1_source(bundle: Bundle, state: TableState, scope: str) -> Source:
    if (config := state.table.config) is None:
        raise ValueError(
            f"{state.table} has a v1 name in {bundle.prefix}, and only the job's config says what order its "
            "rows are in; give config="
        )
    keys = v1_names.v1_keys(state.table.name, state.algorithm, _slots(state), prefix=scope)
    rows, step = _saved_rows(bundle, state, keys[WEIGHTS]), bundle.variables.get(v1_names.STEP)
    is_counted = state.owner and step and not step.shape and step.dtype.startswith("int")
    source = Source(keys, v1_names.STEP if is_counted else None, {}, rows)
    if strategy_of(config) == "div":
        return source
    if config.num_hosts < 1:
        raise ValueError(
            f"{state.table}: undoing MOD order needs the config's num_hosts, which is {config.num_hosts}"
        )
    return source._replace(ids_at=lambda positions: ids_of_mod_shards(positions, rows, config.num_hosts))


def _stacked_source(
    trained: _Trained, state: TableState, layouts: dict[str, SparseCoreTableLayout], scope: str
) -> Source:
    if (layout := layouts.get(state.table.name)) is None:
        raise ValueError(
            f"{state.table} is not in the SparseCore checkpoint, whose tables are {list(layouts)}"
        )
    rows, dim = state.weight.shape
    if list(layout.unsharded_shape) != [rows, dim]:
        raise ValueError(f"{state.table} is {[rows, dim]}, but was saved as {list(layout.unsharded_shape)}")
    cores, core_rows = layout.num_sparse_cores, layout.total_rows_per_sparse_core_shard
    offset, padded = layout.sparse_core_shard_row_offset, layout.unsharded_padded_shape
    if (
        cores < 1
        or len(padded) != 2
        or padded[1] < dim
        or not 0 <= offset <= core_rows - math.ceil(rows / cores)
    ):
        raise ValueError(f"{state.table} does not fit in the SparseCore stack that its layout describes")

    def ids_at(positions: np.ndarray) -> np.ndarray:
        core, row = np.divmod(positions, core_rows)
        ids = (row - offset) * cores + (core - layout.sparse_core_shard_rotation % cores) % cores
        return np.where((ids >= 0) & (ids < rows), ids, -1)

    owner = trained.graph.root.at(scope)
    if not (owner and (stack := owner.children.get(layout.stacked_table_name)) and stack.key):
        raise ValueError(
            f"{state.table}: the checkpoint lacks its SparseCore stack {layout.stacked_table_name!r}"
        )
    return trained.source(state, stack)._replace(rows=cores * core_rows, width=padded[1], ids_at=ids_at)


def _check_variables(bundle: Bundle, state: TableState, source: Source) -> None:
    dtype = dtype_name(state.weight.dtype)
    for name, key in source.keys.items():
        if (variable := bundle.variables.get(key)) is None:
            raise ValueError(
                f"{state.table}: TensorFlow checkpoint {bundle.prefix} has no {name} ({key!r}); use the "
                "optimizer that it was trained with, or import the weights alone"
            )
        shape = (source.rows, source.width or state.widths[name])
        if (variable.dtype, variable.shape) != (dtype, shape) or state.widths[name] != state.weight.shape[1]:
            raise ValueError(
                f"{state.table}: its {name} must be {dtype} {[source.rows, state.widths[name]]}, but "
                f"{key!r} is {variable.dtype} {list(variable.shape)}"
            )
