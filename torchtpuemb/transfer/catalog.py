"""A model's tables by name, and the slots that an optimizer keeps for them."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from google.protobuf.message import DecodeError
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from torchtpuemb import _torch
from torchtpuemb.keys.keys import Keys
from torchtpuemb.nn.collection import EmbeddingCollection
from torchtpuemb.nn.holder import Holder
from torchtpuemb.nn.module import TableModule
from torchtpuemb.optim.optimizer import RowOptimizer, RuleOptimizer
from torchtpuemb.optim.slots import slot_shape
from torchtpuemb.proto import TPUEmbeddingConfiguration
from torchtpuemb.proto.checks import table_names
from torchtpuemb.table import table_of

WEIGHTS = "parameters"  # as TensorFlow's ops call them


def wrapped_child(module: nn.Module) -> str | None:
    """The attribute under which DDP or `torch.compile` keeps the user's module."""
    return "module" if isinstance(module, DistributedDataParallel) else _torch.compiled_child(module)


def unwrapped_names(model: nn.Module) -> Callable[[str], str]:
    """A function from a dotted path in `model` to the path that it would have without any wrapper."""
    hidden = {
        (*filter(None, path.split(".")), child)
        for path, module in model.named_modules(remove_duplicate=False)
        if (child := wrapped_child(module))
    }

    def unwrapped(path: str) -> str:
        names = tuple(path.split("."))
        return ".".join(name for end, name in enumerate(names, 1) if names[:end] not in hidden)

    return unwrapped


class NamedTable(NamedTuple):
    """A table under the name by which users ask for it."""

    name: str
    weight: Tensor
    holder: Holder
    config: TPUEmbeddingConfiguration | None  # that its collection was made from

    @property
    def keys(self) -> Keys | None:
        return table.keys if (table := table_of(self.weight)) else None

    def __str__(self) -> str:
        return f"table {self.name!r}"


def tables_of(model: nn.Module) -> list[NamedTable]:
    """The model's tables: those of collections, in declared order, then lone ones.

    A name that repeats gets its module's path.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model, a torch.nn.Module, not {type(model).__name__}")
    unwrapped = unwrapped_names(model)
    collected, lone = [], []
    for path, module in model.named_modules():
        if isinstance(module, EmbeddingCollection):
            collected += [
                (unwrapped(path), NamedTable(name, table.weight, table, module.config))
                for name, table in module.tables.items()
            ]
        elif isinstance(module, TableModule):
            (holder,) = module._holders()
            lone.append(NamedTable(unwrapped(path), holder.weight, holder, None))
    uses = Counter(table.name for table in [*lone, *(table for _, table in collected)])
    return [
        table._replace(name=f"{path}.{table.name}") if uses[table.name] > 1 else table
        for path, table in collected
    ] + lone


def tables_to_move(model: nn.Module) -> list[NamedTable]:
    if not (tables := tables_of(model)):
        raise ValueError("the model has no tables of this library; te.convert(model) converts torch's")
    return tables


def dtype_name(dtype: object) -> str:
    """The name of a type of torch or NumPy, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def find_table(tables: list[NamedTable], name: str) -> NamedTable:
    for table in tables:
        if table.name == name:
            return table
    raise ValueError(f"there is no table {name!r}; the model's tables are {[table.name for table in tables]}")


def check_has_ids(table: NamedTable) -> None:
    if table.keys:
        raise ValueError(f"{table} is keyed, and TensorFlow's state has no keys; use te.load and te.retrieve")


def check_is_stored(table: NamedTable) -> None:
    """Raise if writing to the table's `weight` would only change a temporary result."""
    if table_of(table.weight) is None:
        raise ValueError(
            f"{table} is computed by a parametrization or by pruning, so it cannot be loaded into; "
            "load it first, or use load_state_dict"
        )


def check_has_values(name: object, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise ValueError(
            f"{name} is on the meta device and has no values; call model.to_empty(device=) first"
        )


def parse_config(config: TPUEmbeddingConfiguration | bytes | str | None) -> TPUEmbeddingConfiguration | None:
    """The message that a `config=` argument gives. None if it is empty, which means the one in force."""
    if isinstance(config, TPUEmbeddingConfiguration):
        return config
    if not config:
        return None
    if not isinstance(config, bytes):
        raise TypeError(f"config must be a TPUEmbeddingConfiguration or its bytes, not {config!r:.60}")
    try:
        return TPUEmbeddingConfiguration.FromString(config)
    except DecodeError as error:
        raise ValueError(f"config is not a binary TPUEmbeddingConfiguration: {error}") from None


def check_config(config: TPUEmbeddingConfiguration, tables: list[NamedTable]) -> None:
    """Raise unless `config` describes tables that the model has. It configures nothing here."""
    for name, described in zip(table_names(config), config.table_descriptor, strict=True):
        table = find_table(tables, name)
        if (shape := [described.vocabulary_size, described.dimension]) != list(table.weight.shape):
            raise ValueError(f"{table} is {list(table.weight.shape)}, but config= makes it {shape}")
        if table.config is not None and table.config != config:
            raise ValueError(f"{table} was made from another config than config=; leave that out")


def rule_owner(optimizer: Optimizer | None, parameter: Tensor) -> RuleOptimizer | None:
    """The optimizer of `te.optim` that trains `parameter`, if one does and that is a table."""
    if not (isinstance(optimizer, RowOptimizer) and table_of(parameter)):
        return None
    if not any(member is parameter for group in optimizer.param_groups for member in group["params"]):
        return None
    owner, _ = optimizer.owner_of(parameter)
    return owner if isinstance(owner, RuleOptimizer) else None


class TableState:
    """A table's weights and slots, under the names of TensorFlow's ops and in their order."""

    def __init__(self, table: NamedTable, optimizer: Optimizer | None) -> None:
        check_has_values(table, table.weight)
        self.table, self.weight = table, table.weight
        self.key_map = table.keys.map if table.keys else None
        self.owner = rule_owner(optimizer, table.weight)
        if optimizer is not None and self.owner is None and table.weight.requires_grad:
            raise ValueError(
                f"{table} is not trained by an optimizer of te.optim within this {type(optimizer).__name__}, "
                "so it has no slots; pass its own optimizer, or None to move the weights alone"
            )
        self.algorithm = self.owner.rule.name if self.owner else None
        self.settings = self.owner.owner_of(self.weight)[1] if self.owner else {}
        slots = self.owner.rule.slots if self.owner else {}
        self.widths = {WEIGHTS: self.weight.shape[1]}
        self.widths |= {name: slot_shape(self.weight, slot)[1] for name, slot in slots.items()}

    @property
    def counts_steps(self) -> bool:
        """Whether its updates depend on the step count."""
        return bool(self.owner and self.owner.rule.counter and self.settings.get("bias_correction", True))

    def tensors(self) -> dict[str, Tensor]:
        """The weights and slots themselves. Slots that no step has needed yet are made now."""
        return {WEIGHTS: self.weight.detach(), **(self.owner.slots(self.weight) if self.owner else {})}

    def check_step(self, step: int | None) -> None:
        """Raise if the step count is bad or lacking. Trained slots with a count of 0 spoil updates."""
        if step is not None and (type(step) is not int or step < 0):
            raise ValueError(f"{self.table}: step must be a whole number of at least 0, not {step!r}")
        if (
            self.owner
            and self.counts_steps
            and step is None
            and "step" not in self.owner.state.get(self.weight, {})
        ):
            raise ValueError(
                f"{self.table}: {self.algorithm} counts steps, and its slots do not say how many were taken; "
                "give step="
            )

    def set_step(self, step: int | None) -> None:
        if self.owner and step is not None:
            self.owner.set_step(step, [self.weight])
