"""Load and retrieve: some rows of a table and of its slots, to and from the host."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtpuemb.backends import HOST
from torchtpuemb.init import Array as Array
from torchtpuemb.keys.loading import KEYS, as_keys, check_fit, rows_of_keys
from torchtpuemb.proto import TPUEmbeddingConfiguration
from torchtpuemb.proto.checks import table_names
from torchtpuemb.storage.rounding import check_range
from torchtpuemb.storage.view import empty_tables, exchange_of, span_of, storage_dtype_of, team_of
from torchtpuemb.transfer import catalog
from torchtpuemb.transfer.catalog import NamedTable, TableState
from torchtpuemb.transfer.givers import Givers, Selection, givers_of
from torchtpuemb.transfer.id_list import GivenIds, IdList
from torchtpuemb.transfer.overlap import Overwritten
from torchtpuemb.transfer.shards import Shard, Strategy, strategy_of

Ids = range | np.ndarray
Config = TPUEmbeddingConfiguration | bytes | str | None
Values = dict[str, Array]  # an excerpt's weights, slots and keys, by name


class Excerpt(NamedTuple):
    """The rows of one table that a call names: a shard, unless it has `ids`."""

    state: TableState
    shard: Shard
    ids: IdList | None = None

    @property
    def selection(self) -> Selection:
        return self.ids or self.shard

    @property
    def rows(self) -> int:
        return len(self.ids.array if self.ids else self.shard.ids(len(self.state.weight)))

    def check(self, name: str, given: Array, width: int, keys: np.ndarray | None = None) -> None:
        rows, needer = (self.rows, self.selection) if keys is None else (len(keys), "its keys")
        table, dtype = self.state.table, catalog.dtype_name(self.state.weight.dtype)
        if not isinstance(given, Array):
            raise TypeError(f"{table}: {name} must be a tensor or a NumPy array, not {type(given).__name__}")
        if (found := catalog.dtype_name(given.dtype)) != dtype:
            raise TypeError(f"{table}: {name} must be {dtype}, not {found}; nothing is cast")
        if tuple(given.shape) != (rows, width):
            raise ValueError(
                f"{table}: {name} must have shape {[rows, width]} for {needer}, not {list(given.shape)}"
            )
        if isinstance(given, Tensor):
            catalog.check_has_values(f"{table}: {name}", given)
        if name == catalog.WEIGHTS:
            check_range(f"{table}: {name}", given, storage_dtype_of(self.state.weight))

    def checked(self, values: Mapping[str, Array] | None) -> Values | None:
        """`values` on the host, if they fit. None stays None."""
        state = self.state
        catalog.check_is_stored(state.table)
        if values is None:
            return None
        if not isinstance(values, Mapping):
            raise TypeError(
                f"{state.table}: expected a dict of {list(state.widths)}, not {type(values).__name__}"
            )
        if state.key_map and self.ids:
            if KEYS in values and not np.array_equal(as_keys(state.table, values[KEYS]), self.ids.array):
                raise ValueError(f"{state.table}: the state's {KEYS} differ from ids=; leave one of them out")
            values = {**values, KEYS: self.ids.array}
        names = [*state.widths, *([KEYS] if state.key_map else [])]
        if values.keys() != set(names):
            raise ValueError(
                f"{state.table}: {state.algorithm or 'a load without an optimizer'} takes "
                f"{names}, not {list(values)}"
            )
        keys = as_keys(state.table, values[KEYS]) if state.key_map else None
        for name, width in state.widths.items():
            self.check(name, values[name], width, keys)
        return {
            name: given.detach().cpu() if isinstance(given, Tensor) else given
            for name, given in values.items()
        } | ({} if keys is None else {KEYS: keys})


class Transfer:
    """One load or retrieve. Check its arguments inside `team.together()`, so that no rank is left waiting."""

    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        self._tables, self._optimizer = catalog.tables_to_move(model), optimizer
        self.team = team_of(table.weight for table in self._tables)

    def all_excerpts(
        self, num_shards: int, shard_id: int, strategy: Strategy | None, config: Config
    ) -> list[Excerpt]:
        """One shard of each table, in the order of `table_id`."""
        given = catalog.parse_config(config)
        return [self._excerpt(table, num_shards, shard_id, strategy, given) for table in self._listed(given)]

    def excerpt(
        self, name: str | None, table_id: int | None, num_shards: int, shard_id: int,
        strategy: Strategy | None, config: Config, ids: GivenIds | None = None,
    ) -> Excerpt:  # fmt: skip
        given = catalog.parse_config(config)
        tables = self._listed(given)
        if table_id is not None and table_id >= 0:
            if name:
                raise ValueError(f"give table_name or table_id, not both {name!r} and {table_id}")
            if table_id >= len(tables):
                raise ValueError(f"there is no table_id {table_id}; the tables are {_numbered(tables)}")
            table = tables[table_id]
        elif name is None:
            raise ValueError(f"give table_name or table_id; the tables are {_numbered(tables)}")
        else:
            table = catalog.find_table(tables, name)
        if ids is not None and (num_shards, shard_id, strategy) != (1, 0, None):
            raise ValueError(f"{table}: ids= names the rows, so give no num_shards, shard_id or strategy")
        excerpt = self._excerpt(table, num_shards, shard_id, strategy, given)
        return excerpt if ids is None else excerpt._replace(ids=IdList.of(table, ids))

    def _listed(self, config: TPUEmbeddingConfiguration | None) -> list[NamedTable]:
        if config is None:
            return self._tables
        catalog.check_config(config, self._tables)
        return [catalog.find_table(self._tables, name) for name in table_names(config)]

    def _excerpt(
        self, table: NamedTable, num_shards: int, shard_id: int, strategy: Strategy | None,
        config: TPUEmbeddingConfiguration | None,
    ) -> Excerpt:  # fmt: skip
        shard = Shard(num_shards, shard_id, strategy or strategy_of(config or table.config))
        shard.check(str(table))
        state = TableState(table, self._optimizer)
        if config is not None and state.algorithm:
            described = config.table_descriptor[table_names(config).index(table.name)]
            if (named := described.optimization_parameters.WhichOneof("parameters")) not in (
                None,
                state.algorithm,
            ):
                raise ValueError(f"{table} is trained by {state.algorithm}, but config= says {named}")
        return Excerpt(state, shard)

    def _selections_of_ranks(self, excerpts: list[Excerpt]) -> list[tuple[Selection, ...]]:
        """For each excerpt, the rows that each rank names."""
        calls = self.team.gather([(excerpt.state.table.name, *excerpt.state.widths) for excerpt in excerpts])
        if any(call != calls[0] for call in calls):
            raise ValueError(f"every rank must name the same tables and slots, but they name {calls}")
        return list(zip(*self.team.gather([excerpt.selection for excerpt in excerpts]), strict=True))

    def read(self, excerpts: list[Excerpt]) -> list[dict[str, Tensor]]:
        return [
            self._read_excerpt(*pair)
            for pair in zip(excerpts, self._selections_of_ranks(excerpts), strict=True)
        ]

    def _read_excerpt(self, excerpt: Excerpt, selections: tuple[Selection, ...]) -> dict[str, Tensor]:
        # Those of all ranks, so that each raises for a key that one has misnamed.
        named = {selection: _rows(excerpt.state, selection) for selection in dict.fromkeys(selections)}
        own, tensors = named[excerpt.selection], excerpt.state.tensors()
        values = {name: self._read(tensor, own, list(named.values())) for name, tensor in tensors.items()}
        if key_map := excerpt.state.key_map:
            values[KEYS] = torch.from_numpy(key_map.index.keys(_as_array(own)))
        return values

    def _read(self, table: Tensor, own: Ids, of_all_ranks: list[Ids]) -> Tensor:
        is_spread = exchange_of(table).spans_processes
        (result,) = empty_tables([len(own)], table.shape[1], table.dtype, HOST)
        if (view := _view(table, own)) is not None:
            return result.copy_(view)
        for rows in of_all_ranks if is_spread else [own]:
            for positions, ids in _chunks(table, rows):
                chunk = span_of(table).read(ids)
                chunk = self.team.merge(chunk) if is_spread else chunk
                if rows is own:
                    result[positions] = chunk
        return result

    def write(self, excerpts: list[Excerpt], values: Sequence[Values | None], step: int | None) -> None:
        """Load what `Excerpt.checked` gave. A rank that has None takes the values of another."""
        steps = [own for own in self.team.gather(step) if own is not None]
        if any(own != steps[0] for own in steps):
            raise ValueError(f"every rank must give the same step, but they give {steps}")
        step = next(iter(steps), None)
        calls = [
            (excerpt, given, givers_of(self.team, excerpt.state.table, selections, given))
            for excerpt, given, selections in zip(
                excerpts, values, self._selections_of_ranks(excerpts), strict=True
            )
        ]
        checked_keys = [self._keys_of_givers(*call) for call in calls]
        with self.team.together():  # there may be no room for new slots, or for copies
            for excerpt in excerpts:
                excerpt.state.check_step(step)
            targets = [excerpt.state.tensors() for excerpt in excerpts]
            memory = Overwritten(tensor for tensors in targets for tensor in tensors.values())
            values = [given and {name: memory.kept_apart(given[name]) for name in given} for given in values]
        for (excerpt, _, givers), given, keys, tensors in zip(
            calls, values, checked_keys, targets, strict=True
        ):
            key_map = excerpt.state.key_map
            for selection, ranks in givers.items():
                rows = key_map.insert(keys[selection]) if key_map else _rows(excerpt.state, selection)
                for name, tensor in tensors.items():
                    self._write(tensor, rows, given and given[name], ranks)
            excerpt.state.set_step(step)

    def _keys_of_givers(
        self, excerpt: Excerpt, given: Values | None, givers: Givers
    ) -> dict[Selection, np.ndarray]:
        """The keys that each rank loads. Every rank has the whole map, so it needs them all."""
        if not excerpt.state.key_map:
            return {}
        of_ranks = self.team.gather(given and given[KEYS])
        keys = {selection: of_ranks[ranks[0]] for selection, ranks in givers.items()}
        check_fit(excerpt.state.key_map, list(keys.values()))
        return keys

    def _write(self, table: Tensor, rows: Ids, values: Any, ranks: list[int]) -> None:
        """Set `rows` to the `values` of `ranks`, the first of which sends them if some rank lacks them."""
        is_sent = len(ranks) < self.team.size
        if not is_sent and isinstance(values, Tensor) and (view := _view(table, rows)) is not None:
            view.copy_(values)
            return
        for positions, ids in _chunks(table, rows):
            chunk = torch.empty(len(ids), table.shape[1], dtype=table.dtype, device="cpu")
            if self.team.rank in ranks:
                chunk.numpy()[...] = np.asarray(values[positions])
            span_of(table).write(ids, self.team.broadcast(chunk, ranks[0]) if is_sent else chunk)


def _rows(state: TableState, selection: Selection) -> Ids:
    """The rows that a selection names. Of a keyed table they are among those in use."""
    if isinstance(selection, Shard):
        return selection.ids(state.key_map.totals.size if state.key_map else len(state.weight))
    return rows_of_keys(state.key_map, selection.array) if state.key_map else selection.array


def _numbered(tables: list[NamedTable]) -> dict[int, str]:
    return {number: table.name for number, table in enumerate(tables)}


def _as_array(ids: Ids) -> np.ndarray:
    return np.arange(ids.start, ids.stop, ids.step) if isinstance(ids, range) else ids


def _view(table: Tensor, ids: Ids) -> Tensor | None:
    """The rows as a slice, if they are in this process's memory and one copy can move them."""
    view = span_of(table).view()
    return view[ids.start : ids.stop : ids.step] if view is not None and isinstance(ids, range) else None


def _chunks(table: Tensor, ids: Ids) -> Iterator[tuple[slice, np.ndarray]]:
    step = span_of(table).chunk_length
    for start in range(0, len(ids), step):
        yield slice(start, start + step), _as_array(ids[start : start + step])


def retrieve(
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    table_name: str | None = None,
    table_id: int | None = None,
    ids: GivenIds | None = None,
    num_shards: int = 1,
    shard_id: int = 0,
    strategy: Strategy | None = None,
    config: Config = None,
) -> dict[str, Tensor]:
    """CPU copies of rows of a table: "parameters", then its slots in the order of TensorFlow's op.

    A keyed table gives only the rows that are in use, and last their "keys".
    If tables are sharded over processes, every rank must call it. Each may name its own ids or shard.

    Args:
        optimizer: None retrieves the weights alone.
        table_name: Its name in a collection, or the module path of a lone table.
        table_id: Its position, in place of its name.
        ids: These rows, in this order. For a keyed table they are keys, and one that has no row is a
            `KeyError`. By default the rows are those of a shard, which by default is the whole table.
        num_shards: Into how many shards to cut the table, however it is really stored.
        strategy: "div" cuts it into ranges of ids, and "mod" deals them. By default the config's, else div.
        config: A `TPUEmbeddingConfiguration` or its bytes. It is an error if the model disagrees with it.
    """
    transfer = Transfer(model, optimizer)
    with transfer.team.together():
        excerpt = transfer.excerpt(table_name, table_id, num_shards, shard_id, strategy, config, ids)
    return transfer.read([excerpt])[0]


def load(
    model: nn.Module,
    optimizer: Optimizer | None,
    state: Mapping[str, Array] | None,
    *,
    table_name: str | None = None,
    table_id: int | None = None,
    ids: GivenIds | None = None,
    num_shards: int = 1,
    shard_id: int = 0,
    strategy: Strategy | None = None,
    config: Config = None,
    step: int | None = None,
) -> None:
    """Replace rows of a table and of its slots. It undoes `retrieve`, and shares its arguments.

    A keyed table's rows go to `ids`, or to the state's "keys". Those that have no row get one, and its other
    keys stay. An id may not repeat. A load that is refused changes nothing.

    Args:
        state: Tensors or NumPy arrays, of the table's dtype and with exactly the rows that are named. Of
            the ranks that name the same rows, one may give them and the others None; those need no `ids`.
            Values that differ are refused.
        step: How many steps the slots have seen. An optimizer that uses a count, and has none, needs it.
    """
    transfer = Transfer(model, optimizer)
    with transfer.team.together():
        excerpt = transfer.excerpt(table_name, table_id, num_shards, shard_id, strategy, config, ids)
        values = excerpt.checked(state)
    transfer.write([excerpt], [values], step)


def retrieve_all(
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    num_shards: int = 1,
    shard_id: int = 0,
    strategy: Strategy | None = None,
    config: Config = None,
) -> dict[str, dict[str, Tensor]]:
    """What `retrieve` gives for each table, by name."""
    transfer = Transfer(model, optimizer)
    with transfer.team.together():
        excerpts = transfer.all_excerpts(num_shards, shard_id, strategy, config)
    return {
        excerpt.state.table.name: state
        for excerpt, state in zip(excerpts, transfer.read(excerpts), strict=True)
    }


def load_all(
    model: nn.Module,
    optimizer: Optimizer | None,
    states: Mapping[str, Mapping[str, Array]] | None,
    *,
    num_shards: int = 1,
    shard_id: int = 0,
    strategy: Strategy | None = None,
    config: Config = None,
    step: int | None = None,
) -> None:
    """`load` each table from `states[name]`. If any is refused, none changes."""
    transfer = Transfer(model, optimizer)
    with transfer.team.together():
        excerpts = transfer.all_excerpts(num_shards, shard_id, strategy, config)
        names = [excerpt.state.table.name for excerpt in excerpts]
        if states is not None and set(states) != set(names):
            raise ValueError(f"expected a state for each of the tables {names}, not for {list(states)}")
        values = [
            excerpt.checked(None if states is None else states[name])
            for excerpt, name in zip(excerpts, names, strict=True)
        ]
    transfer.write(excerpts, values, step)
