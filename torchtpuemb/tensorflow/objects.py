"""The Python objects that a TensorFlow 2 checkpoint was saved from, and the tables among their variables.

A variable's key spells only one of the ways to it, which in a SavedModel is as bare as `variables/0`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchtpuemb.proto.tensorflow_bundle_pb2 import TrackableObjectGraph
from torchtpuemb.tensorflow.bundle import Bundle

_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_SPARSE_CORE_LAYOUTS = "_sparse_core_table_layouts"

BOOKKEEPING = (_GRAPH, f"save_counter{_VALUE}")  # of `tf.train.Checkpoint`


@dataclass(eq=False, repr=False)
class Node:
    """One object. It is a variable if it has a `key`."""

    children: dict[str, "Node"] = field(default_factory=dict)
    key: str = ""
    full_name: str = ""  # that a variable was made with
    layer_name: str = ""  # that of the Keras `Embedding` whose table this is
    slots: list[tuple["Node", str, "Node"]] = field(default_factory=list)  # an optimizer's: of, name, slot

    @property
    def held(self) -> dict[str, "Node"]:
        """The variables of a Keras optimizer, or the tables of an embedding object."""
        return self.children.get("_variables", Node()).children

    @property
    def own_tables(self) -> dict[str, "Node"]:
        """What this embedding object holds for each of its tables, by the table's name."""
        return {name: table for name, table in self.held.items() if "parameters" in table.children}

    @property
    def table(self) -> "Node | None":
        """This variable, or the one of this Keras `Embedding`."""
        nodes = self, self.children.get("embeddings"), self.children.get("_embeddings")
        return next((node for node in nodes if node and node.key), None)

    def at(self, path: str) -> "Node | None":
        """The object at a path of attributes, which may hold slashes, as they are or as a key spells them."""
        node: Node | None = self
        while node and path:
            ends = [match.start() for match in re.finditer("/|$", path)]
            names = ((name, end) for end in reversed(ends) for name in (path[:end], _unescaped(path[:end])))
            steps = ((node.children[name], path[end + 1 :]) for name, end in names if name in node.children)
            node, path = next(steps, (None, ""))
        return node

    def paths(self) -> dict["Node", str]:
        """This object and all below it, nearest first, each with its shortest path as a key spells it."""
        paths, queue = {self: ""}, [self]
        for node in queue:
            for name, child in node.children.items():
                if child not in paths:
                    paths[child] = under(paths[node], name.replace(".", "..").replace("/", ".S"))
                    queue.append(child)
        return paths


class ObjectGraph:
    """The objects of a checkpoint. One with v1 names has only a root."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        nodes = _read_nodes(bundle) if _GRAPH in bundle.variables else [Node()]
        self.root = nodes[0]
        # A tool that rewrites a checkpoint may add variables, or drop the graph.
        for key in sorted(bundle.variables.keys() - {node.key for node in nodes}):
            if key.endswith(_VALUE):
                node = self.root
                for name in key.removesuffix(_VALUE).split("/"):
                    node = node.children.setdefault(_unescaped(name), Node())
                node.key = node.key or key
        self.paths = self.root.paths()
        slots = {slot for node in nodes for slot in node.held.values()}  # whose names end in their table's
        for node in nodes:
            if node not in slots and (found := re.search(r"([^/]+)/embeddings$", node.full_name)):
                node.layer_name = found[1]

    def own_slots(self) -> dict[Node, dict[str, Node]]:
        """The slots that embedding objects keep for their tables, as the attributes `<table>/<slot>`."""
        slots: dict[Node, dict[str, Node]] = {}
        for owner, name, variable in self._variables():
            table_name, _, slot = name.rpartition("/")
            if (table := owner.children.get(table_name)) and table.key:
                slots.setdefault(table, {})[slot] = variable
        return slots

    def v1_keys(self) -> set[str]:
        """The keys that belong to no object."""
        return {key for key in self.bundle.variables if not key.endswith(_VALUE)}

    def sparse_core_layouts(self) -> dict[str, str]:
        """The key of the layouts in each scope that has some. Its tables are stacked, and not in id order."""
        keys = (key for key in self.bundle.variables if _SPARSE_CORE_LAYOUTS in key.split("/"))
        return {key.partition(_SPARSE_CORE_LAYOUTS)[0].rstrip("/"): key for key in keys}

    def _variables(self) -> Iterator[tuple[Node, str, Node]]:
        """Each attribute that is a variable, between its owner and that variable."""
        return (
            (node, name, child) for node in self.paths for name, child in node.children.items() if child.key
        )


def several_scopes(bundle: Bundle, scopes: list[str]) -> ValueError:
    return ValueError(
        f"TensorFlow checkpoint {bundle.prefix} has the tables under {scopes}; choose one as the scope"
    )


def _read_nodes(bundle: Bundle) -> list[Node]:
    saved = bundle.read_message(_GRAPH, TrackableObjectGraph).nodes
    nodes = [Node() for _ in saved]

    def numbered(number: int) -> Node:
        if not 0 <= number < len(nodes):
            raise ValueError(
                f"TensorFlow checkpoint {bundle.prefix}: its object graph is damaged, since it refers to "
                f"object {number} of {len(nodes)}; restore it from a copy"
            )
        return nodes[number]

    numbered(0)
    for node, own in zip(nodes, saved, strict=True):
        node.children = {child.local_name: numbered(child.node_id) for child in own.children}
        node.slots = [
            (numbered(slot.original_variable_node_id), slot.slot_name, numbered(slot.slot_variable_node_id))
            for slot in own.slot_variables
        ]
        for value in own.attributes:
            if value.checkpoint_key.endswith(_VALUE) and value.checkpoint_key in bundle.variables:
                node.key, node.full_name = value.checkpoint_key, value.full_name
    return nodes


def _unescaped(name: str) -> str:
    return re.sub(r"\.([.S])", lambda match: "." if match[1] == "." else "/", name)


def under(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name
