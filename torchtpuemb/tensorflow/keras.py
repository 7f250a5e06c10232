"""What the Keras optimizers in a checkpoint hold: their slots, step counts and learning rates."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torchtpuemb.tensorflow.objects import Node, ObjectGraph

_RMS_PROP = {"ms": ("rms", "velocity"), "mom": ("momentum",)}
# By our algorithm: Keras's classes for it, and the names that Keras's versions have for each of our slots.
_ALGORITHMS: dict[str | None, tuple[tuple[str, ...], dict[str, tuple[str, ...]]]] = {
    "adagrad": (("adagrad",), {"accumulators": ("accumulator",)}),
    "adadelta": (
        ("adadelta",),
        {
            "accumulators": ("accum_grad", "accumulated_grad"),
            "updates": ("accum_var", "accumulated_delta_var"),
        },
    ),
    "adam": (("adam", "adamw"), {"momenta": ("m", "momentum"), "velocities": ("v", "velocity")}),
    "ftrl": (("ftrl",), {"accumulators": ("accumulator",), "linears": ("linear",)}),
    "lion": (("lion",), {"momenta": ("momentum", "m")}),
    "momentum": (("sgd",), {"momenta": ("momentum", "m")}),
    "rms_prop": (("rmsprop",), _RMS_PROP),
    "centered_rms_prop": (("rmsprop",), _RMS_PROP | {"mg": ("mg", "average_gradient")}),
}
_CLASSES = {"adamax", "nadam", "lamb", "adafactor"}.union(*(classes for classes, _ in _ALGORITHMS.values()))
# The attributes that tell which classes an optimizer may be of, whatever its name. The first match counts.
_MARKS = [
    ({"_u_product"}, {"nadam"}),
    ({"_u"}, {"adamax"}),
    ({"_r", "_c"}, {"adafactor"}),
    ({"adam_velocities"}, {"muon"}),
    ({"_average_gradients"}, {"rmsprop"}),
    ({"_velocities"}, {"adam", "adamw", "lamb"}),
    ({"_momentums"}, {"lion"}),
    ({"momentums", "_trainable_variables"}, {"sgd"}),
    ({"momentums"}, {"sgd", "lion"}),
    ({"_linears"}, {"ftrl"}),
    # The legacy optimizers keep their settings as variables.
    ({"momentum_cache"}, {"nadam"}),
    ({"beta_1"}, {"adam", "adamw", "adamax", "lamb"}),
    ({"learning_rate_power"}, {"ftrl"}),
    ({"rho"}, {"rmsprop", "adadelta"}),
    ({"momentum"}, {"sgd"}),
]
_SLOTS = sorted({name for _, slots in _ALGORITHMS.values() for names in slots.values() for name in names})
_LISTS = {  # Keras 3's attributes, and the slots in them
    "momentums": "momentum",
    "_momentums": "momentum",
    "_velocities": "velocity",
    "_average_gradients": "average_gradient",
    "_accumulators": "accumulator",
    "_linears": "linear",
    "_accumulated_grads": "accumulated_grad",
    "_accumulated_delta_vars": "accumulated_delta_var",
}


class KerasOptimizer(NamedTuple):
    """One optimizer of a checkpoint."""

    step: Node
    learning_rate: Node | None  # a schedule may leave none
    slots: dict[Node, dict[str, Node]]  # by variable, and then by Keras's name
    classes: set[str]  # that it may be of
    accumulates: bool  # if so `step` counts batches, and how many make a step is not saved

    def slots_for(self, table: Node, algorithm: str | None) -> dict[str, Node]:
        """Those of the table's slots that mean what `algorithm`'s do, under our names."""
        theirs, (classes, names) = self.slots.get(table, {}), _ALGORITHMS.get(algorithm, ((), {}))
        if self.classes.isdisjoint(classes):  # Adam's slots have the names of Nadam's and RMSprop's
            return {}
        return {ours: theirs[name] for ours in names for name in names[ours] if name in theirs}


def optimizers_of(graph: ObjectGraph) -> list[KerasOptimizer]:
    uses = Counter(node.full_name for node in graph.paths)
    variables = [node for node in graph.paths if node.full_name and uses[node.full_name] == 1]
    optimizers = []
    for node in graph.paths:
        if step := _scalar(graph, node, ("iter", "_iterations"), "int"):
            rate = _scalar(
                graph, node, ("learning_rate", "_learning_rate", "_current_learning_rate"), "float"
            )
            slots: dict[Node, dict[str, Node]] = {}
            for variable, name, slot in [*node.slots, *_named_slots(node, variables), *_listed_slots(node)]:
                if slot.key:
                    slots.setdefault(variable, {})[name] = slot
            accumulates = bool(node.children.get("_accumulated_gradients", Node()).children)
            optimizers.append(KerasOptimizer(step, rate, slots, _classes_of(node, slots), accumulates))
    return optimizers


def _classes_of(optimizer: Node, slots: dict[Node, dict[str, Node]]) -> set[str]:
    """By its attributes, and among those alike by its name, which by default is its class's."""
    classes = next((classes for marks, classes in _MARKS if marks <= optimizer.children.keys()), _CLASSES)
    names = {
        re.sub(r"^loss_scale_optimizer[_\d]*/|/.*|[_\d]", "", slot.full_name).lower()
        for own in slots.values()
        for slot in own.values()
    }
    return classes & names or classes


def _scalar(graph: ObjectGraph, owner: Node, names: Sequence[str], kind: str) -> Node | None:
    for child in filter(None, map(owner.children.get, names)):
        variable = graph.bundle.variables.get(child.key)
        if variable and not variable.shape and variable.dtype.startswith(kind):
            return child
    return None


def _named_slots(optimizer: Node, variables: list[Node]) -> list[tuple[Node, str, Node]]:
    """From Keras 2.11 until 3, only its name, such as `Adam/m/<variable>`, ties a slot to its variable."""
    by_name = {node.full_name.partition("/")[2]: node for node in optimizer.held.values()}
    pairs = itertools.product(variables, _SLOTS)
    return [
        (variable, name, slot)
        for variable, name in pairs
        if (slot := by_name.get(f"{name}/{variable.full_name}"))
    ]


def _listed_slots(optimizer: Node) -> list[tuple[Node, str, Node]]:
    """Keras 3 has a list for each kind of slot, in the order of its list of variables."""
    variables = optimizer.children.get("_trainable_variables", Node()).children
    return [
        (variables[index], _LISTS[attribute], slot)
        for attribute, slots in optimizer.children.items()
        if attribute in _LISTS
        for index, slot in slots.children.items()
        if index in variables
    ]
