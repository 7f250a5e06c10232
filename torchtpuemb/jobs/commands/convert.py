"""Turn a TensorFlow checkpoint, a SavedModel or a pickled module into a checkpoint for te.checkpoint.load."""

import sys
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path

from torch.optim import Optimizer

from torchtpuemb import checkpoint, init, optim, proto
from torchtpuemb._paths import check_writable
from torchtpuemb.checkpoint.converting import convert_pickle
from torchtpuemb.checkpoint.directory import has_checkpoint
from torchtpuemb.config import Feature, Table
from torchtpuemb.jobs.commands import options
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.nn.collection import EmbeddingCollection
from torchtpuemb.proto.checks import table_names
from torchtpuemb.rules.protos import rate_tag
from torchtpuemb.tensorflow.bundle import Bundle, find_prefix
from torchtpuemb.tensorflow.naming import Naming
from torchtpuemb.tensorflow.objects import ObjectGraph

_FLAGS = {"step=": "--step", "the weights alone": "with --weights-only"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source",
        type=options.path,
        metavar="FILE",
        help="a whole module from torch.save, a SavedModel's folder, or a TensorFlow checkpoint's prefix",
    )
    parser.add_argument("--config", type=options.path, help="the TensorFlow job's TPUEmbeddingConfiguration")
    parser.add_argument(
        "--out", type=options.path, required=True, metavar="DIR", help="where to write the checkpoint"
    )
    parser.add_argument("--weights-only", action="store_true", help="leave the slots out")
    parser.add_argument("--scope", help="the path that the tables are under, if several fit")
    parser.add_argument("--step", type=int, help="steps taken, if the checkpoint does not say")
    parser.add_argument(
        "--lr", type=float, nargs="+", default=[], metavar="RATE", help="the dynamic learning rates, by tag"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint that is in DIR")


def execute(arguments: Namespace) -> None:
    out = arguments.out
    check_writable(out.parent if isinstance(out, Path) and not out.exists() else out)
    if has_checkpoint(out) and not arguments.overwrite:
        raise JobError(f"{arguments.out} has a checkpoint already; choose another --out, or add --overwrite")
    try:
        is_tensorflow = arguments.config or find_prefix(arguments.source)
        written, unused = (_from_tensorflow if is_tensorflow else _from_pickle)(arguments)
    except ValueError as error:
        message = str(error)
        for argument, flag in _FLAGS.items():
            message = message.replace(argument, flag)
        raise JobError(message) from error
    for key in unused:
        print(f"not converted: {key}", file=sys.stderr)
    print(f"Wrote {', '.join(written)} to {arguments.out}")


def _from_pickle(arguments: Namespace) -> tuple[list[str], list[str]]:
    if arguments.scope or arguments.step is not None or arguments.lr:
        raise JobError("a TensorFlow checkpoint needs --config, and only that takes --scope, --step or --lr")
    return convert_pickle(arguments.source, arguments.out, weights_only=arguments.weights_only)


def _as_saved(arguments: Namespace) -> EmbeddingCollection:
    """The tables that the checkpoint declares."""
    graph = ObjectGraph(Bundle(arguments.source))
    declared = {} if graph.sparse_core_layouts() else Naming(graph, arguments.scope).declared_tables()
    if not (declared and arguments.weights_only):
        advice = " for its optimizer, or else --weights-only" * bool(declared)
        raise JobError(f"a TensorFlow checkpoint needs --config{advice}")
    tables = []
    for name, variable in declared.items():
        rows, dim = graph.bundle.variables[variable.key].shape
        tables.append(Table(name, rows, dim, initializer=init.Constant(0)))
    return EmbeddingCollection(tables)


def _as_configured(arguments: Namespace) -> tuple[EmbeddingCollection, Optimizer | None]:
    config = proto.read(arguments.config, proto.TPUEmbeddingConfiguration)
    # A checkpoint holds neither combiners nor features, so any will do.
    features = [Feature(name, name) for name in table_names(config)]
    tables = EmbeddingCollection.from_proto(
        config, combiners="sum", features=features, initializers=init.Constant(0)
    )
    optimizer = None
    if not arguments.weights_only and config.mode != config.INFERENCE:
        found = {rate_tag(table.optimization_parameters) for table in config.table_descriptor}
        tags = sorted(tag for tag in found if tag is not None)
        if len(tags) != len(arguments.lr):
            raise JobError(
                f"the config's dynamic learning rates have the tags {tags}; give --lr one rate for each"
            )
        optimizer = optim.for_model(tables, lr=dict(zip(tags, arguments.lr, strict=True)))
    return tables, optimizer


def _from_tensorflow(arguments: Namespace) -> tuple[list[str], list[str]]:
    tables, optimizer = _as_configured(arguments) if arguments.config else (_as_saved(arguments), None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* are not imported")  # `execute` lists them all
        imported = checkpoint.import_tensorflow(
            arguments.source, tables, optimizer, scope=arguments.scope, step=arguments.step
        )
    checkpoint.save(arguments.out, tables, optimizer)
    return list(imported.keys), imported.unused
