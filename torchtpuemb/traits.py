"""What a table's module and its optimizer tell each other, through an attribute of the parameter."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from torchtpuemb.engines.gradient import Value
from torchtpuemb.keys.state import Keys
from torchtpuemb.proto import OptimizationParameters
from torchtpuemb.rules.rule import Rule, Settings, Slot, sums_repeats


class LookupRules(NamedTuple):
    """The settings of an optimizer that act on lookups."""

    quantization: tuple[float, float, int] | None = None
    keep_repeats: bool = False
    counts_hits: bool = False


@dataclass(eq=False)
class Traits:
    name: str
    declared: OptimizationParameters | None = None
    initial_slots: Mapping[str, float] = field(default_factory=dict)
    slots: Mapping[str, Slot] = field(default_factory=dict)
    lookup_rules: LookupRules = field(default_factory=LookupRules)
    hits: Value | None = (
        None  # rows looked up since the last step. They are not `grad`: `zero_grad` keeps them
    )
    is_stale: bool = False  # the module has moved on to another parameter
    keys: Keys | None = None  # of a keyed table

    def check_current(self) -> None:
        if self.is_stale:
            raise RuntimeError(
                f"table {self.name!r} was moved after this optimizer was built; build it after .to()"
            )

    def follow(self, rule: Rule, settings: Settings) -> None:
        quantization = settings["simulated_quantization"]
        self.slots = rule.slots
        self.lookup_rules = LookupRules(
            quantization and tuple(quantization), not sums_repeats(settings), rule.counts_hits
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "hits": None}


def traits_of(parameter: Tensor) -> Traits | None:
    """None for a parameter that is not one of our tables."""
    return vars(parameter).get("_table_traits")


def keys_of(parameter: Tensor) -> Keys | None:
    traits = traits_of(parameter)
    return traits.keys if traits else None


def attach(parameter: Tensor, traits: Traits) -> None:
    vars(parameter)["_table_traits"] = traits
