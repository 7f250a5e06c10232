"""Turn a TensorFlow checkpoint, or a pickled module, into a checkpoint that te.checkpoint.load opens."""

import sys
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path

from torchtpuemb import checkpoint, init, optim, proto
from torchtpuemb.checkpoint.converting import convert_pickle
from torchtpuemb.checkpoint.directory import MANIFEST
from torchtpuemb.config import Feature
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.nn.collection import EmbeddingCollection
from torchtpuemb.proto.checks import table_names
from torchtpuemb.rules.protos import rate_tag

_FLAGS = {"step=": "--step", "the weights alone": "with --weights-only"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="FILE",
        help="a whole module from torch.save, or a TensorFlow checkpoint's .index file without that suffix",
    )
    parser.add_argument("--config", type=Path, help="the TensorFlow job's TPUEmbeddingConfiguration")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="where to write the checkpoint"
    )
    parser.add_argument("--weights-only", action="store_true", help="leave the slots out")
    parser.add_argument("--scope", help="the path that the tables are under, if several fit")
    parser.add_argument("--step", type=int, help="steps taken, for the optimizers that count them")
    parser.add_argument(
        "--lr", type=float, nargs="+", default=[], metavar="RATE", help="the dynamic learning rates, by tag"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint that is in DIR")


def execute(arguments: Namespace) -> None:
    if (arguments.out / MANIFEST).exists() and not arguments.overwrite:
        raise JobError(f"{arguments.out} has a checkpoint already; choose another --out, or add --overwrite")
    try:
        written, unused = (_from_tensorflow if arguments.config else _from_pickle)(arguments)
    except ValueError as error:
        message = str(error)
        for argument, flag in _FLAGS.items():
            message = message.replace(argument, flag)
        raise JobError(message) from error
    for key in unused:
        print(f"not converted: {key}", file=sys.stderr)
    print(f"Wrote {', '.join(written)} to {arguments.out}")


def _from_pickle(arguments: Namespace) -> tuple[list[str], list[str]]:
    is_tensorflow = Path(f"{arguments.source.removesuffix('.index')}.index").exists()
    if is_tensorflow or arguments.scope or arguments.step is not None or arguments.lr:
        raise JobError("a TensorFlow checkpoint needs --config, and only that takes --scope, --step or --lr")
    return convert_pickle(arguments.source, arguments.out, weights_only=arguments.weights_only)


def _from_tensorflow(arguments: Namespace) -> tuple[list[str], list[str]]:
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
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* are not imported")  # `execute` lists them all
        imported = checkpoint.import_tensorflow(
            arguments.source.removesuffix(".index"),
            tables,
            optimizer,
            scope=arguments.scope,
            step=arguments.step,
        )
    checkpoint.save(arguments.out, tables, optimizer)
    return list(imported.keys), imported.unused
