"""The tables of a config or a checkpoint, listed without reading their values."""

import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from torchtpuemb import proto
from torchtpuemb._paths import local_path
from torchtpuemb.checkpoint import directory
from torchtpuemb.checkpoint.reader import Reader
from torchtpuemb.nn.report import as_text, readable_size
from torchtpuemb.proto.checks import table_names
from torchtpuemb.rules import protos
from torchtpuemb.tensorflow import names as tensorflow_names
from torchtpuemb.tensorflow.bundle import Bundle, Variable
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


def summary(path: Path, verify: bool = False) -> str:
    """Describe a config file, a directory of `te.checkpoint.save`, or a TensorFlow checkpoint's prefix."""
    if (local_path(path) / directory.MANIFEST).is_file():
        heading, tables = _checkpoint(path, verify)
    elif path.is_file() and path.suffix != ".index":
        heading, tables = _config(path)
    elif path.is_dir() and not any(path.glob("*.index")):
        raise FileNotFoundError(f"{path} has no checkpoint: neither {directory.MANIFEST} nor an .index file")
    elif path.is_dir() or Path(f"{path}.index").exists() or path.is_file():
        heading, tables = _tensorflow(Bundle(str(path).removesuffix(".index")), verify)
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


def _config(path: Path) -> tuple[str, list[Listed]]:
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


def _checkpoint(path: Path, verify: bool) -> tuple[str, list[Listed]]:
    reader = Reader(path)
    if verify:
        reader.verify()
    manifest, tables = reader.manifest, []
    for table in manifest["tables"]:
        weights, *_ = tensors = [reader.tensors[name] for name in table["tensors"].values()]
        size = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)
        dtype = dtype_name(weights.dtype)
        tables.append(Listed(table["name"], weights.shape, dtype, list(table["tensors"])[1:], size))
    stored = sum(file["bytes"] for file in manifest["files"].values())
    trained = manifest["optimizer"]["parameters"] if manifest["optimizer"] else []
    lines = [
        f"torchtpuemb checkpoint, format {manifest['version']}{', verified' * verify}",
        f"{len(manifest['files'])} files, {readable_size(stored)}",
        f"optimizer: {', '.join(dict.fromkeys(parameter['algorithm'] for parameter in trained)) or '-'}",
        f"extra: {', '.join(manifest['extra']) or '-'}",
    ]
    return "\n".join(lines), tables


def _tensorflow(bundle: Bundle, verify: bool) -> tuple[str, list[Listed]]:
    matrices = {k: v for k, v in bundle.variables.items() if len(v.shape) == 2 and v.dtype in _FLOAT_TYPES}
    states: dict[str, dict[str, Variable]] = defaultdict(dict)
    for key, variable in matrices.items():
        table, state = tensorflow_names.table_and_state(key, matrices)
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
    for key in tensorflow_names.sparse_core_layout_keys(bundle.variables):
        lines += [
            f"stacked: {layout.table_name} {list(layout.unsharded_shape)} in {layout.stacked_table_name}"
            for layout in bundle.read_sparse_core_layouts(key).tables
        ]
    return "\n".join(lines), tables
