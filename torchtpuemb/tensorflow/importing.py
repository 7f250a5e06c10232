"""Tables and slots from a TensorFlow checkpoint."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from torchtpuemb.proto import TPUEmbeddingConfiguration
from torchtpuemb.proto.tensorflow_bundle_pb2 import SparseCoreTableLayout
from torchtpuemb.storage.view import span_of, team_of
from torchtpuemb.tensorflow import names as tensorflow_names
from torchtpuemb.tensorflow.bundle import Bundle
from torchtpuemb.transfer import catalog
from torchtpuemb.transfer.catalog import TableState
from torchtpuemb.transfer.progress import progress_bar
from torchtpuemb.transfer.shards import ids_of_mod_shards, strategy_of


class Imported(NamedTuple):
    """Which of a TensorFlow checkpoint's variables were read, and which were not."""

    keys: dict[str, dict[str, str]]  # the variable that was read, by table and then "parameters" or slot
    unused: list[str]  # the checkpoint's other variables


class _Source(NamedTuple):
    """Where a table is in the checkpoint."""

    keys: dict[str, str]
    ids_at: Callable[[np.ndarray], np.ndarray]  # the id in each row of its variables, or -1
    rows: int
    width: int | None = None  # of its variables, if they are padded


def import_tensorflow(
    prefix: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    config: TPUEmbeddingConfiguration | bytes | None = None,
    scope: str | None = None,
    names: Mapping[str, str] | None = None,
    step: int | None = None,
) -> Imported:
    """Fill every table of `model`, and its slots, from a TensorFlow checkpoint. TensorFlow is not needed.

    All that will be read is verified before any table changes. Unused variables are warned of and returned.
    If tables are sharded over processes, every rank must call it.

    Args:
        prefix: The path of the `.index` file, without that suffix.
        optimizer: None imports the weights alone.
        config: That of the TensorFlow job; v1 names need it. By default, the one the tables were made from.
        scope: The attribute path or variable scope that the tables are under, if several fit.
        names: TensorFlow's name for each table that has another one here.
        step: As for `te.load`. TensorFlow keeps no count with the slots.
    """
    tables = catalog.tables_to_move(model)
    team = team_of(table.weight for table in tables)
    with team.together():
        bundle, given = Bundle(prefix), catalog.parse_config(config)
        for table in tables:
            catalog.check_has_ids(table)
        for name in names or {}:
            catalog.find_table(tables, name)
        theirs = [table._replace(name=(names or {}).get(table.name, table.name)) for table in tables]
        if given is not None:
            catalog.check_config(given, theirs)
        states = [TableState(table._replace(config=given or table.config), optimizer) for table in theirs]
        sources = _sources(bundle, states, scope)
        for state, source in zip(states, sources, strict=True):
            _check_variables(bundle, state, source)
            state.check_step(step)
        keys = sorted({key for source in sources for key in source.keys.values()})
        _verify(bundle, keys[team.rank :: team.size], team.rank)

    layouts = tensorflow_names.sparse_core_layout_keys(bundle.variables)
    unused = sorted(bundle.variables.keys() - {*keys, *layouts, *tensorflow_names.BOOKKEEPING})
    if unused:  # before any change, in case warnings are errors
        warnings.warn(
            f"{len(unused)} variables of {prefix} are not imported, such as {unused[:3]}", stacklevel=2
        )
    with team.together():
        _copy(bundle, states, sources, team.rank)
    for state in states:
        state.set_step(step)
    return Imported({table.name: source.keys for table, source in zip(tables, sources, strict=True)}, unused)


def _sources(bundle: Bundle, states: list[TableState], scope: str | None) -> list[_Source]:
    if layout_keys := tensorflow_names.sparse_core_layout_keys(bundle.variables):
        by_scope = {tensorflow_names.sparse_core_prefix(key): key for key in layout_keys}
        scope = _choose_scope(bundle, list(by_scope), scope)
        layouts = {
            layout.table_name: layout for layout in bundle.read_sparse_core_layouts(by_scope[scope]).tables
        }
        return [_stacked_source(state, layouts, scope) for state in states]

    names = [state.table.name for state in states]
    for find, make in (
        (tensorflow_names.object_prefixes, _object_source),
        (tensorflow_names.v1_prefixes, _v1_source),
    ):
        if scopes := find(bundle.variables, names):
            return [make(bundle, state, _choose_scope(bundle, scopes, scope)) for state in states]
    absent = [
        name
        for name in names
        if not tensorflow_names.object_prefixes(bundle.variables, [name])
        and not tensorflow_names.v1_prefixes(bundle.variables, [name])
    ]
    problem = f"has no table {absent[0]!r}" if absent else f"has no one scope with all of {names}"
    raise ValueError(
        f"TensorFlow checkpoint {bundle.prefix} {problem}; list it with `torchtpuemb inspect`, then rename "
        "tables with names= or import into a part of the model"
    )


def _choose_scope(bundle: Bundle, scopes: list[str], wanted: str | None) -> str:
    fitting = scopes if wanted is None else [scope for scope in scopes if scope == wanted.rstrip("/")]
    if len(fitting) != 1:
        raise ValueError(
            f"TensorFlow checkpoint {bundle.prefix} has the tables under {scopes}; choose one as the scope"
        )
    return fitting[0]


def _slots(state: TableState) -> list[str]:
    return list(state.widths)[1:]


def _saved_rows(bundle: Bundle, state: TableState, keys: dict[str, str]) -> int:
    """How many rows to expect. TensorFlow's config has a row for each host, but it saves only real ones."""
    rows, config, shape = len(state.weight), state.table.config, bundle.variables[keys[catalog.WEIGHTS]].shape
    was_raised = config is not None and rows == config.num_hosts and shape and 0 < shape[0] < rows
    return shape[0] if was_raised else rows


def _object_source(bundle: Bundle, state: TableState, scope: str) -> _Source:
    keys = tensorflow_names.object_keys(state.table.name, _slots(state), prefix=scope)
    return _Source(keys, lambda positions: positions, _saved_rows(bundle, state, keys))


def _v1_source(bundle: Bundle, state: TableState, scope: str) -> _Source:
    if (config := state.table.config) is None:
        raise ValueError(
            f"{state.table} has a v1 name in {bundle.prefix}, and only the job's config says what order its "
            "rows are in; give config="
        )
    keys = tensorflow_names.v1_keys(state.table.name, state.algorithm, _slots(state), prefix=scope)
    rows = _saved_rows(bundle, state, keys)
    if strategy_of(config) == "div":
        return _Source(keys, lambda positions: positions, rows)
    if config.num_hosts < 1:
        raise ValueError(
            f"{state.table}: undoing MOD order needs the config's num_hosts, which is {config.num_hosts}"
        )
    return _Source(keys, lambda positions: ids_of_mod_shards(positions, rows, config.num_hosts), rows)


def _stacked_source(state: TableState, layouts: Mapping[str, SparseCoreTableLayout], scope: str) -> _Source:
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

    keys = tensorflow_names.object_keys(layout.stacked_table_name, _slots(state), prefix=scope)
    return _Source(keys, ids_at, cores * core_rows, padded[1])


def _check_variables(bundle: Bundle, state: TableState, source: _Source) -> None:
    dtype = catalog.dtype_name(state.weight.dtype)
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


def _verify(bundle: Bundle, keys: list[str], rank: int) -> None:
    with progress_bar("Verifying", sum(bundle.variables[key].nbytes for key in keys), rank) as bar:
        for key in keys:
            bundle.verify(key)
            bar.update(bundle.variables[key].nbytes)


def _copy(bundle: Bundle, states: list[TableState], sources: list[_Source], rank: int) -> None:
    targets = defaultdict(list)  # a SparseCore stack is read once for all of its tables
    for state, source in zip(states, sources, strict=True):
        for name, tensor in state.tensors().items():
            targets[source.keys[name]].append((tensor, source.ids_at))
    with progress_bar("Importing", sum(bundle.variables[key].nbytes for key in targets), rank) as bar:
        for key, tensors in targets.items():
            for first, block in bundle.blocks(key):
                for tensor, ids_at in tensors:
                    ids = ids_at(np.arange(first, first + len(block)))
                    span_of(tensor).write(ids[ids >= 0], torch.from_numpy(block[ids >= 0, : tensor.shape[1]]))
                bar.update(block.nbytes)
