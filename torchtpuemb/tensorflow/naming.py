"""The names by which the variables of an object graph are asked for, and the one that each is listed by."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torchtpuemb.tensorflow.objects import Node, ObjectGraph, several_scopes, under

# What a name is looked up among: an object's attributes, or with None the names of Keras's layers.
Directory = Node | None

_NUMBERED = re.compile(r"(layer(_with_weights)?-)?\d+")  # the attributes that lists and Keras make up


class Naming:
    """The names of the variables below a scope.

    A name fits a variable if it is an attribute that holds it or its `Embedding`, that layer's name, a path
    to either from the scope, or its key. One that fits several is ambiguous.
    """

    def __init__(self, graph: ObjectGraph, scope: str | None = None) -> None:
        self._graph, self._is_scoped = graph, scope is not None
        if (top := graph.root.at((scope or "").rstrip("/")) if graph.root.children else graph.root) is None:
            raise ValueError(f"TensorFlow checkpoint {graph.bundle.prefix} has no scope {scope!r}")
        self._top, self._paths = top, top.paths()
        self._entries = defaultdict[str, list[tuple[Directory, Node]]](list)
        self._holders = defaultdict[Node, list[tuple[Node, str]]](list)  # owner and attribute, nearest first
        for node in self._paths:
            for attribute, child in node.children.items():
                if table := child.table:
                    self._entries[attribute].append((node, table))
                    self._holders[table].append((node, attribute))
            if node.key:
                self._entries[node.key].append((top, node))
            if node.key and node.layer_name:
                self._entries[node.layer_name].append((None, node))

    def find(self, names: Sequence[str]) -> dict[str, Node]:
        """The variable of each name that fits one. A directory that has all the names settles a doubt."""
        fits = {name: self._fits(name) for name in names}
        common = set.intersection(*({directory for directory, _ in own} for own in fits.values()))
        if self._is_scoped and self._top in common:
            common &= {self._top, None}
        common = {owner for owner in common if owner and set(names) <= owner.own_tables.keys()} or common
        found = {}
        for name, own in fits.items():
            own = [(directory, table) for directory, table in own if directory in common or not common]
            if len({table for _, table in own}) > 1:
                raise self._ambiguity(name, own)
            if own:
                found[name] = own[0][1]
        return found

    def name_of(self, variable: Node) -> str:
        """The most telling name that fits this variable and no other."""
        return next(
            (name for name in self._candidates(variable) if {v for _, v in self._fits(name)} == {variable}),
            variable.key,
        )

    def declared_tables(self) -> dict[str, Node]:
        """The tables of the embedding objects and Keras `Embedding`s, by name."""
        return {self.name_of(node): node for node in self._paths if node.key and self._is_declared(node)}

    def _fits(self, name: str) -> list[tuple[Directory, Node]]:
        at_path = self._top.at(name)
        by_path = [(self._top, at_path.table)] if at_path and at_path.table else []
        return [*by_path, *self._entries.get(name, ())]

    def _is_declared(self, variable: Node) -> bool:
        holders = self._holders[variable]
        is_layers = variable.layer_name or any(attribute == "_embeddings" for _, attribute in holders)
        is_matrix = len(self._graph.bundle.variables[variable.key].shape) == 2
        return is_matrix and bool(is_layers or any(name in owner.own_tables for owner, name in holders))

    def _candidates(self, variable: Node) -> Iterator[str]:
        holders = sorted(self._holders[variable], key=lambda holder: bool(_NUMBERED.fullmatch(holder[1])))
        if self._is_declared(variable):
            holders.sort(key=lambda holder: holder[0].table is variable)  # `embeddings` tells nothing
            for owner, attribute in holders:
                if owner.table is not variable and not _NUMBERED.fullmatch(attribute):
                    yield attribute
            if variable.layer_name:
                yield variable.layer_name
        yield from (under(self._paths[owner], attribute) for owner, attribute in holders)

    def _ambiguity(self, name: str, fits: list[tuple[Directory, Node]]) -> ValueError:
        bundle, owners = self._graph.bundle, [directory for directory, _ in fits if directory]
        if len(owners) == len(fits) and len(set(owners)) > 1:
            return several_scopes(bundle, sorted({self._graph.paths[owner] for owner in owners}))
        return ValueError(
            f"TensorFlow checkpoint {bundle.prefix}: the name {name!r} fits several variables, which are "
            f"also called {sorted({self.name_of(table) for _, table in fits})}; choose one with names="
        )
