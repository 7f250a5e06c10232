"""Tables and slots from a TensorFlow checkpoint."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtpuemb._paths import PathOrUrl
from torchtpuemb.proto import TPUEmbeddingConfiguration
from torchtpuemb.storage.rounding import check_range
from torchtpuemb.storage.view import span_of, storage_dtype_of, team_of
from torchtpuemb.tensorflow.bundle import Bundle
from torchtpuemb.tensorflow.objects import BOOKKEEPING, ObjectGraph
from torchtpuemb.tensorflow.sources import Source, find_sources
from torchtpuemb.transfer import catalog
from torchtpuemb.transfer.catalog import WEIGHTS, NamedTable, TableState
from torchtpuemb.transfer.progress import progress_bar


class Imported(NamedTuple):
    """Which of a TensorFlow checkpoint's variables were read, and which were not."""

    keys: dict[str, dict[str, str]]  # the variable that was read, by table and then "parameters" or slot
    unused: list[str]  # the checkpoint's other variables


def import_tensorflow(
    prefix: PathOrUrl,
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
        prefix: The path or URL of the `.index` file without that suffix, or of a SavedModel's folder.
        optimizer: None imports the weights alone.
        config: That of the TensorFlow job; v1 names need it. By default, the one the tables were made from.
        scope: The attribute path or variable scope that the tables are under, if several fit.
        names: TensorFlow's name or attribute path for each table that has another name here.
        step: As for `te.load`. By default, the checkpoint's count, if it has one.
    """
    tables = catalog.tables_to_move(model)
    team = team_of(table.weight for table in tables)
    with team.together():
        bundle, given = Bundle(prefix), catalog.parse_config(config)
        for table in tables:
            catalog.check_has_ids(table)
            catalog.check_is_stored(table)
        for name in names or {}:
            catalog.find_table(tables, name)
        theirs = [table._replace(name=(names or {}).get(table.name, table.name)) for table in tables]
        if given is not None:
            catalog.check_config(given, theirs)
        states = [TableState(table._replace(config=given or table.config), optimizer) for table in theirs]
        graph = ObjectGraph(bundle)
        sources = find_sources(graph, states, scope)
        step_keys = {source.step_key for source in sources if source.step_key and step is None}
        counts = {key: int(bundle.read(key)) for key in step_keys}
        steps = [counts.get(source.step_key or "", step) for source in sources]
        for state, source, own_step in zip(states, sources, steps, strict=True):
            if source.batches_key and state.counts_steps and step is None:
                batches = int(bundle.read(source.batches_key))
                raise ValueError(
                    f"{state.table}: Keras accumulated gradients, and saved the number of batches but not of "
                    f"steps; give step= as {batches} // gradient_accumulation_steps"
                )
            state.check_step(own_step)
        keys = sorted({key for source in sources for key in source.keys.values()})
        _verify(bundle, keys[team.rank :: team.size], tables, sources, team.rank)

    used = {*keys, *step_keys, *graph.sparse_core_layouts().values(), *BOOKKEEPING}
    unused = sorted(bundle.variables.keys() - used)
    if unused:  # before any change, in case warnings are errors
        warnings.warn(
            f"{len(unused)} variables of {prefix} are not imported, such as {unused[:3]}", stacklevel=2
        )
    with team.together():
        _copy(bundle, states, sources, team.rank)
    for state, own_step in zip(states, steps, strict=True):
        state.set_step(own_step)
    return Imported({table.name: source.keys for table, source in zip(tables, sources, strict=True)}, unused)


def _verify(
    bundle: Bundle, keys: list[str], tables: list[NamedTable], sources: list[Source], rank: int
) -> None:
    """Read `keys` through, which tests their checksums, and raise if a table cannot store its values."""
    targets = defaultdict(list)
    for table, source in zip(tables, sources, strict=True):
        if storage_dtype_of(table.weight) != table.weight.dtype:
            targets[source.keys[WEIGHTS]].append((table, source))
    with progress_bar("Verifying", sum(bundle.variables[key].nbytes for key in keys), rank) as bar:
        for key in keys:
            for first, block in bundle.blocks(key):
                for table, source in targets[key]:
                    _, values = _rows_in(block, first, source, table.weight.shape[1])
                    check_range(f"{table}: {key!r}", values, storage_dtype_of(table.weight))
                bar.update(block.nbytes)


def _rows_in(block: np.ndarray, first: int, source: Source, dim: int) -> tuple[np.ndarray, Tensor]:
    """The ids and values that a table has in a block of its variable, which starts at the row `first`."""
    ids = source.ids_at(np.arange(first, first + len(block)))
    return ids[ids >= 0], torch.from_numpy(block[ids >= 0, :dim])


def _copy(bundle: Bundle, states: list[TableState], sources: list[Source], rank: int) -> None:
    targets = defaultdict(list)  # a SparseCore stack is read once for all of its tables
    for state, source in zip(states, sources, strict=True):
        state_tensors = state.tensors()
        for name, key in source.keys.items():
            targets[key].append((state_tensors[name], source, source.factors.get(name)))
    with progress_bar("Importing", sum(bundle.variables[key].nbytes for key in targets), rank) as bar:
        for key, tensors in targets.items():
            for first, block in bundle.blocks(key):
                for tensor, source, factor in tensors:
                    ids, values = _rows_in(block, first, source, tensor.shape[1])
                    span_of(tensor).write(ids, values * factor if factor else values)
                bar.update(block.nbytes)
