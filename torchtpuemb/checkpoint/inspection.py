"""The tables of a config or a checkpoint, listed without reading their values."""

import math
from collections import defaultdict
from typing import NamedTuple

from torchtpuemb import proto
from torchtpuemb._paths import AnyPath, PathOrUrl, as_path, reaching
from torchtpuemb.checkpoint import directory
from torchtpuemb.checkpoint.reader import Reader
from torchtpuemb.nn.report import as_text, readable_size
from torchtpuemb.proto.checks import table_names
from torchtpuemb.proto.tensorflow_bundle_pb2 import SparseCoreTableLayouts
from torchtpuemb.rules import protos
from torchtpuemb.tensorflow import keras, v1_names
from torchtpuemb.tensorflow.bundle import Bundle, Variable, find_prefix
from torchtpuemb.tensorflow.naming import Naming
from torchtpuemb.tensorflow.objects import ObjectGraph
from torchtpuemb.transfer.catalog import WEIGHTS, dtype_name
from torchtpuemb.transfer.shards import strategy_of

_FLOAT_TYPES = ("float32", "float64")


class Listed(NamedTuple):
    """One table of a listing."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    slots: list[str]
    bytes: int  # with its slots


def summary(path: PathOrUrl, verify: bool = False) -> str:
    """Describe a config file, a folder of `te.checkpoint.save`, a SavedModel or a TensorFlow checkpoint."""
    path = as_path(path)
    with reaching(path):
        is_file, is_folder = path.is_file(), path.is_dir()
    if directory.has_checkpoint(path):
        heading, tables = _checkpoint(path, verify)
    elif is_file and path.suffix not in (".index", ".h5", ".keras"):
        heading, tables = _config(path)
    elif is_file or find_prefix(path) or (is_folder and any(path.glob("*.index"))):
        heading, tables = _tensorflow(Bundle(path), verify)
    elif is_folder:
        raise FileNotFoundError(f"{path} has no checkpoint: neither {directory.MANIFEST} nor an .index file")
    else:
        raise FileNotFoundError(f"neither {path} nor {path}.index exists")
    rows = [
        [
            t.name,
            f"{t.shape[0]:,}",
            str(t.shape[1]),
            t.dtype,
            ", ".join(t.slots) or "-",
            readable_size(t.bytes),
        ]
        for t in tables
    ]
    total = [
        "total",
        f"{sum(t.shape[0] for t in tables):,}",
        "",
        "",
        "",
        readable_size(sum(t.bytes for t in tables)),
    ]
    return f"{heading}\n\n{as_text([['table', 'rows', 'dim', 'type', 'slots', 'bytes'], *rows, total])}"


def _config(path: AnyPath) -> tuple[str, list[Listed]]:
    config = proto.read(path, proto.TPUEmbeddingConfiguration)
    if not config.table_descriptor:
        raise ValueError(f"{path} has no table_descriptor")
    tables = []
    for name, table in zip(table_names(config), config.table_descriptor, strict=True):
        parameters, shape = table.optimization_parameters, (table.vocabulary_size, table.dimension)
        has_rule = parameters.WhichOneof("parameters") not in (None, "user_defined_program")
        slots = list(protos.rule_of(parameters).slots) if has_rule else []
        tables.append(Listed(name, shape, "float32", slots, 4 * math.prod(shape) * (1 + len(slots))))
    strategy = strategy_of(config)
    return f"TPUEmbeddingConfiguration: num_hosts {config.num_hosts}, {strategy} shards", tables


def _checkpoint(path: AnyPath, verify: bool) -> tuple[str, list[Listed]]:
    reader = Reader(path)
    if verify:
        reader.verify()
    manifest, tables = reader.manifest, []
    for table in manifest["tables"]:
        weights, *_ = tensors = [reader.tensors[name] for name in table["tensors"].values()]
        size = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)
        dtype = dtype_name(weights.dtype)
        tables.append(Listed(table["name"], weights.shape, dtype, list(table["tensors"])[1:], size))
    files, increments = directory.files_of(manifest), len(directory.saves_of(manifest)) - 1
    stored = sum(file["bytes"] for file in files.values())
    trained = manifest["optimizer"]["parameters"] if manifest["optimizer"] else []
    lines = [
        f"torchtpuemb checkpoint, format {manifest['version']}{', verified' * verify}",
        f"{len(files)} files, {readable_size(stored)}"
        + f", {increments} incremental saves" * bool(increments),
        f"optimizer: {', '.join(dict.fromkeys(parameter['algorithm'] for parameter in trained)) or '-'}",
        f"extra: {', '.join(manifest['extra']) or '-'}",
    ]
    return "\n".join(lines), tables


def _roles(graph: ObjectGraph) -> dict[str, tuple[str, str]]:
    """What each variable of the graph is, by its key: of which table, and its weights or which slot."""
    naming = Naming(graph)
    names = {node: naming.name_of(node) for node in graph.paths if node.key}
    roles = {variable.key: (name, WEIGHTS) for variable, name in names.items()}
    for slots in (graph.own_slots(), *(optimizer.slots for optimizer in keras.optimizers_of(graph))):
        for table in slots.keys() & names.keys():
            roles |= {slot.key: (names[table], name) for name, slot in slots[table].items()}
    return roles


def _tensorflow(bundle: Bundle, verify: bool) -> tuple[str, list[Listed]]:
    matrices = {k: v for k, v in bundle.variables.items() if len(v.shape) == 2 and v.dtype in _FLOAT_TYPES}
    graph, states = ObjectGraph(bundle), defaultdict[str, dict[str, Variable]](dict)
    roles = _roles(graph)
    for key, variable in matrices.items():
        table, state = roles.get(key) or v1_names.table_and_state(key, matrices)
        states[table][state] = variable
        if verify:
            bundle.verify(key)
    tables = []
    for name, variables in states.items():
        weights = variables.get(WEIGHTS) or next(iter(variables.values()))
        size = sum(variable.nbytes for variable in variables.values())
        tables.append(
            Listed(name, weights.shape, weights.dtype, [s for s in variables if s != WEIGHTS], size)
        )
    lines = [
        f"TensorFlow checkpoint{', verified' * verify}: the {len(matrices)} float matrices among its "
        f"{len(bundle.variables)} variables"
    ]
    for key in graph.sparse_core_layouts().values():
        lines += [
            f"stacked: {layout.table_name} {list(layout.unsharded_shape)} in {layout.stacked_table_name}"
            for layout in bundle.read_message(key, SparseCoreTableLayouts).tables
        ]
    return "\n".join(lines), tables
