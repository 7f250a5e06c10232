"""A copy of a model for serving, in which every lookup is made of ordinary torch operations."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from torchtpuemb import _torch
from torchtpuemb.config import check_choice
from torchtpuemb.nn.collection import EmbeddingCollection
from torchtpuemb.nn.copying import stand_ins
from torchtpuemb.nn.embedding import Embedding, EmbeddingBag
from torchtpuemb.nn.holder import Holder
from torchtpuemb.nn.module import TableModule
from torchtpuemb.serving import lookups
from torchtpuemb.serving.formats import FORMATS, Quantize
from torchtpuemb.serving.packing import Packer
from torchtpuemb.serving.tables import ServingTable, ServingTables
from torchtpuemb.serving.tracing import OwnForward
from torchtpuemb.transfer import catalog

# Attributes that only training needs. We register a hook on loads.
_FOR_TRAINING = {"_table", "_exchange", "_sorted", "_number", "_outputs", "_load_state_dict_post_hooks"}
# A subclass that defines no more than these is served as its parent is.
_FOR_BUILDING = {"reset_parameters", "extra_repr", "_abc_impl"}
_STOCK: dict[type, type] = {EmbeddingBag: nn.EmbeddingBag, Embedding: nn.Embedding}


def export(model: nn.Module, *, quantize: Quantize | None = None) -> nn.Module:
    """A frozen CPU copy of `model`, in evaluation mode, that `torch.export` can trace.

    The program that is then saved runs without this library. If tables are sharded over processes, every rank
    must call it, and each gets them whole.

    Args:
        quantize: Store the tables as "float16", or as "int8" or "int4" with a scale and a bias for each row.
            Lookups keep their type. No float32 copy of a table is made on the way.
    """
    check_choice("te.export", "quantize", quantize, list(FORMATS))
    packer, tables = Packer(model := _unwrapped(model), quantize), catalog.tables_of(model)
    of_dense_layers = {
        id(parameter)
        for module in model.modules()
        if not isinstance(module, Holder | parametrize.ParametrizationList)
        for parameter in module.parameters(recurse=False)
    }
    for table in tables:
        if "weight" in vars(table.holder):  # a hook sets it at each lookup, so it may be out of date
            raise ValueError(f"{table} is pruned; call torch.nn.utils.prune.remove on it before the export")
        if id(table.weight) in of_dense_layers:
            packer.keep_whole(table)

    modules = [module for module in model.modules() if isinstance(module, TableModule)]
    read = {holder for module in modules for holder in _holders_read(module)}
    served_tables = {
        holder: ServingTable(holder._table.config, packer.packed(table), holder._half or table.weight.dtype)
        for table in tables
        if (holder := table.holder) in read
    }

    # `deepcopy` takes what its memo holds in place of a copy.
    memo: dict[int, Any] = dict(packer.parameters)
    memo |= stand_ins(model, memo, left_out=_FOR_TRAINING)
    for module in modules:
        memo[id(module)] = _empty_twin(module, served_tables)
        if isinstance(module, EmbeddingCollection):
            own = {name: served_tables.get(holder) for name, holder in module.tables.items()}
            memo |= {id(holder): own[name] for name, holder in module.tables.items()}
            memo[id(module.tables)] = ServingTables(own, module.features)
    for module in modules:
        _fill(memo[id(module)], module, memo)
        if isinstance(module, Holder):
            _give_rows(memo[id(module)], served_tables[module], memo)
    served = copy.deepcopy(model, memo)
    served.cpu().requires_grad_(False).eval()
    _set_forwards(served, [memo[id(module)] for module in modules])
    return served


def _unwrapped(model: nn.Module) -> nn.Module:
    while isinstance(model, nn.Module) and (child := catalog.wrapped_child(model)):
        model = getattr(model, child)
    return model


def _own_class(module: nn.Module) -> type | None:
    """The module's class, if it is a subclass of ours that may do more with the tables than look ids up."""
    kind = parametrize.type_before_parametrizations(module)
    own = set(kind.__mro__) - set(lookups.base_of(kind).__mro__)
    names = {name for one in own for name in vars(one) if name == "__call__" or not name.startswith("__")}
    return kind if names - _FOR_BUILDING else None


def _holders_read(module: TableModule) -> list[Holder]:
    if isinstance(module, EmbeddingCollection) and not _own_class(module):
        return [module.tables[feature.table] for feature in module.features.values()]
    return list(module._holders())


def _empty_twin(module: Any, tables: Mapping[Holder, ServingTable]) -> nn.Module:
    base = lookups.base_of(type(module))
    kind: Any = lookups.SERVING[base]
    if subclass := _own_class(module):
        kind = lookups.serving_class(subclass)
    elif base in _STOCK and getattr(module, "mode", None) != "sqrtn":
        table = tables[module]
        kind = _STOCK[base] if table.quantize is None and table.dtype is table.stored.dtype else kind
    nn.Module.__init__(twin := object.__new__(kind))
    return twin


def _fill(twin: nn.Module, module: nn.Module, memo: dict[int, Any]) -> None:
    """Copy all of a module but its tables: its settings and hooks, and what a subclass has added."""
    state = {name: value for name, value in module.__dict__.items() if name not in _FOR_TRAINING}
    parameters = dict(_torch.own_parameters(module))
    children = dict(state["_modules"])
    for name in children.pop("parametrizations", ()):
        if not (name == "weight" and isinstance(module, Holder)):
            parameters[name] = nn.Parameter(getattr(module, name).detach(), requires_grad=False)
    if isinstance(module, Holder):
        parameters.pop("weight", None)
        state["max_norm"] = None  # the rows have been renormalized
    state |= {"_parameters": parameters, "_modules": children, "_compiled_call_impl": None}
    twin.__dict__.update(copy.deepcopy(state, memo))


def _give_rows(twin: nn.Module, table: ServingTable, memo: dict[int, Any]) -> None:
    if isinstance(twin, lookups.ServingLoneTable):
        twin._serving_table = table
    else:
        is_parameter = isinstance(table.stored, nn.Parameter)
        weight = table.stored if is_parameter else nn.Parameter(table.stored, requires_grad=False)
        twin.weight = memo.setdefault(id(table.stored), weight)


def _set_forwards(served: nn.Module, twins: list[nn.Module]) -> None:
    """Give an `OwnForward` to each module that may look up ragged bags, itself or through its children."""
    with_bags = {twin for twin in twins if not isinstance(twin, nn.Embedding | lookups.ServingEmbedding)}
    for module in served.modules():
        has_forward = type(module).forward is not nn.Module.forward and "forward" not in vars(module)
        if has_forward and not with_bags.isdisjoint(module.modules()):
            function = lookups.forward_of_stock_bag if type(module) is nn.EmbeddingBag else None
            is_root = module is served and isinstance(module, lookups.ServingCollection)
            OwnForward(module, function, is_root)
