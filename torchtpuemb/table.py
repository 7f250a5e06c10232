"""The object that is a table, and an optimizer's link to it."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

from torch import Tensor

from torchtpuemb._threading import Lock
from torchtpuemb.config import KeyedTable, Table
from torchtpuemb.gradient.table_gradient import TableGradient
from torchtpuemb.keys.holds import Holds
from torchtpuemb.keys.keys import Keys
from torchtpuemb.keys.map import KeyMap
from torchtpuemb.keys.tensors import Keyed, keys_of
from torchtpuemb.rules import protos
from torchtpuemb.rules.rule import Rule, Settings, Slot, sums_repeats
from torchtpuemb.storage.view import count_write

Quantization = tuple[float, float, int]  # lower, upper, buckets

# By the id of the parameter. An attribute would be pickled with it, and would make a cycle.
_tables: "weakref.WeakValueDictionary[int, EmbeddingTable]" = weakref.WeakValueDictionary()
_moved: dict[int, str] = {}  # the names of the tables that have left these parameters behind
_version = 0


class LookupSettings(NamedTuple):
    """What optimizers ask of a table's lookups."""

    quantization: Quantization | None = None
    keep_repeats: bool = False
    counts_hits: bool = False
    gives_gradient: bool = True

    @classmethod
    def of(cls, rule: Rule, settings: Settings) -> Self:
        quantization = settings["simulated_quantization"]
        return cls(
            quantization and tuple(quantization),
            not sums_repeats(settings),
            rule.counts_hits,
            not rule.counts_hits,
        )


class EmbeddingTable:
    """One table: its declaration, the parameter that presents its storage, its keys, and its optimizers.

    Lookups serve every optimizer that is alive. They can be quantized in only one way, which is that of the
    *lead*: the optimizer that stepped last, or else the oldest. Without a lead, or with one that has not
    stepped and quantizes nothing, they stay as the table was trained.

    Args:
        lock: Held by lookups that change the table. The tables of a module share one.
    """

    def __init__(self, config: Table | KeyedTable, weight: Tensor, lock: Lock, keys: Keys | None) -> None:
        self.config, self.weight, self.lock, self.is_keyed = config, weight, lock, keys is not None
        self._keys = keys  # unless the weight knows them
        self.slots: Mapping[str, Slot] = {}  # those of the latest lead, or of the declared optimizer
        self._declared = LookupSettings()
        if config.optimizer is not None:
            rule = protos.rule_of(config.optimizer)
            self.slots, self._declared = (
                rule.slots,
                LookupSettings.of(rule, protos.settings_of(config.optimizer)),
            )
        self._trained_quantization = self._declared.quantization
        self._start()

    def _start(self) -> None:
        """Make the state that neither a copy nor another parameter takes over."""
        self.hits: TableGradient | None = (
            None  # the rows looked up since the last step, if a rule counts them
        )
        self.ddp: Callable[[], Any] = lambda: None  # the wrapper that those are counted under, if any
        self._links: list[weakref.ref[Link]] = []  # the lead is first
        self._choose_settings()
        _register(self.weight, _tables, self)

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def keys(self) -> Keys | None:
        return (keys_of(self.weight) or self._keys) if self.is_keyed else None

    def with_weight(self, weight: Tensor) -> "EmbeddingTable":
        """This table in another parameter, which no optimizer has yet. One that knows keys brings them."""
        keys, brought = self.keys, keys_of(weight)
        if keys and (brought is None or brought.is_computed or brought.config != keys.config):
            keys = (brought or keys).copied(keys.config)
            if isinstance(weight, Keyed):
                weight.row_keys = keys
        twin = object.__new__(EmbeddingTable)
        twin.__setstate__(self.__getstate__() | {"weight": weight, "_keys": None if brought else keys})
        return twin

    def note_load(self, quantization: Quantization | None) -> None:
        """The rows have been replaced, by ones that were trained with `quantization`."""
        self.hits = None
        self._trained_quantization = quantization or self._declared.quantization
        for link in self._live_links():
            link.has_stepped = False
        self._choose_settings()

    def replace_keys(self, key_map: KeyMap) -> None:
        """The rows of a keyed table have been replaced, by those of `key_map`."""
        if self.keys:
            with self.lock:
                self.keys.replace(key_map)
                self.keys.is_average = False
                self.keys.holds, self.weight.grad, self.hits = Holds(self.name, self.lock), None, None

    def slot_tensors(self) -> Mapping[str, Tensor]:
        """The lead's slots, as far as it has made them."""
        return next((link.slot_tensors() for link in self._live_links()), {})

    def _live_links(self) -> list["Link"]:
        return [link for reference in self._links if (link := reference()) is not None]

    def _choose_settings(self) -> None:
        links = self._live_links()
        wishes = [link.wishes for link in links] or [self._declared]
        if links:
            self.slots = links[0].slots
            if links[0].has_stepped:
                self._trained_quantization = wishes[0].quantization
        self.settings = LookupSettings(
            (wishes[0].quantization if links else None) or self._trained_quantization,
            any(one.keep_repeats for one in wishes),
            any(one.counts_hits for one in wishes),
            any(one.gives_gradient for one in wishes),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("hits", "ddp", "_links")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()


class Link:
    """The tie between a table and one optimizer of it, which lasts as long as the optimizer does."""

    def __init__(self, table: EmbeddingTable, rule: Rule, settings: Settings) -> None:
        self.table, self.slots, self.has_stepped = table, rule.slots, False
        self.wishes = LookupSettings.of(rule, settings)
        table._links.append(weakref.ref(self))
        table._choose_settings()

    def follow(self, rule: Rule, settings: Settings) -> None:
        """The optimizer's settings may have changed."""
        if (wishes := LookupSettings.of(rule, settings)) != self.wishes:
            self.wishes = wishes
            self.table._choose_settings()

    def slot_tensors(self) -> Mapping[str, Tensor]:
        raise NotImplementedError

    def _others(self) -> list["weakref.ref[Link]"]:
        return [other for other in self.table._links if other() not in (None, self)]

    def __del__(self) -> None:
        self.table._links = self._others()
        self.table._choose_settings()


def note_step(links: Iterable[Link]) -> None:
    """Tell the tables of an optimizer that it has stepped."""
    for link in links:
        table = link.table
        table.hits = None
        if table.config.storage_dtype:
            count_write(table.weight)
        if table.is_keyed and table.keys:
            table.keys.holds.note_step()
        if not link.has_stepped or table._links[0]() is not link:
            link.has_stepped = True
            table._links = [weakref.ref(link), *link._others()]
            table._choose_settings()


def registry_version() -> int:
    """A number that changes whenever a parameter becomes a table, or is left behind by one."""
    return _version


def _register(parameter: Tensor, registry: Any, entry: Any) -> None:
    global _version
    registry[id(parameter)], _version = entry, _version + 1


def table_of(parameter: Tensor) -> EmbeddingTable | None:
    """The table that `parameter` presents, or None if it is an ordinary one."""
    return _tables.get(id(parameter))


def mark_moved(parameter: Tensor, name: str) -> None:
    """Remember that a table has moved on to another parameter, for `check_current`."""
    _register(parameter, _moved, name)
    weakref.finalize(parameter, _moved.pop, id(parameter), None)


def check_current(parameter: Tensor) -> None:
    """Raise if an optimizer's `parameter` is what a table was before it was moved."""
    if id(parameter) in _moved:
        raise RuntimeError(
            f"table {_moved[id(parameter)]!r} was moved after this optimizer was built; build it after .to()"
        )
