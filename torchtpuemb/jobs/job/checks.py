"""The checks that a job must pass, and its defaults."""

import itertools
import math
from collections.abc import MutableSequence

from google.protobuf import text_format
from google.protobuf.message import Message

from torchtpuemb import proto
from torchtpuemb._paths import PathOrUrl
from torchtpuemb.jobs.errors import JobError, blame
from torchtpuemb.jobs.job.spec import FeatureSpec, features, has_label_scale, input_columns, table_optimizer
from torchtpuemb.proto.job_pb2 import Job

DEVICES = ("auto", "cpu", "cuda", "xla")

_DEFAULTS = 'batch_size: 256 epochs: 1 shuffle_rows: 500000 device: "auto" shards: 1 checkpoint_minutes: 30'
_TABLE_FIELDS = (
    "rows",
    "dim",
    "initializer",
    "optimizer",
    "admit_after",
    "evict",
    "storage_dtype",
    "on_host",
)


def read_job(path: PathOrUrl, overrides: Job | None = None) -> Job:
    """The job in the file with `overrides` laid over it, checked and with its defaults filled in."""
    with blame(path):
        job = proto.read(path, Job)
        job.MergeFrom(overrides or Job())
        return completed(job)


def completed(job: Job) -> Job:
    """A checked copy of `job` with its defaults filled in."""
    result = text_format.Parse(_DEFAULTS, Job())
    result.MergeFrom(job)
    if result.HasField("early_stopping") and not result.early_stopping.HasField("patience"):
        result.early_stopping.patience = 1
    _check_values(result)
    check_input(result.input)
    _check_label(result.label)
    _check_features(result)
    _check_training(result)
    if result.embedding and not result.HasField("table_optimizer"):
        result.table_optimizer.learning_rate.constant = 0.05
        # The loss is a mean, so TensorFlow's 0.1 would dwarf the squared gradients and freeze the tables.
        result.table_optimizer.adagrad.initial_accumulator = 0.1 / result.batch_size**2
    _check_rates(result)
    return result


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise JobError(problem)


def _check_values(message: Message, path: str = "") -> None:
    """Protobuf takes NaN for any number, and any number for an enum."""
    for field, found in message.ListFields():
        for value in found if isinstance(found, MutableSequence) else [found]:
            if isinstance(value, Message):
                _check_values(value, f"{path}{field.name}.")
            elif field.enum_type:
                choices = ", ".join(field.enum_type.values_by_name)
                is_known = value in field.enum_type.values_by_number
                _require(is_known, f"{path}{field.name} must be one of {choices}; got {value}")
            elif isinstance(value, float):
                _require(not math.isnan(value), f"{path}{field.name} must be a number; got nan")


def check_input(layout: Job.Input) -> None:
    _require(
        not set(layout.separator) & set('\r\n"'),
        f"input.separator cannot hold a line break or a quote; got {layout.separator!r}",
    )
    try:
        "".encode(layout.encoding or "utf-8")
    except LookupError:
        raise JobError(f"input.encoding {layout.encoding!r} is unknown; try latin-1 or utf-16") from None


def _check_label(label: Job.Label) -> None:
    classes = list(label.classes)
    _require(label.column, 'say which column to predict, as in label { column: "click" }')
    _require(not (label.regression and (classes or label.aliases)), "a regression label has no classes")
    _require(
        label.regression or not (has_label_scale(label) or label.limit), "classes have no scale or limit"
    )
    _check_scale("label", label)
    _require(
        label.weight_column.casefold() != label.column.casefold(),
        "label.weight_column is the label's own column; name the one that says how much each row counts",
    )
    _require(len(set(classes)) == len(classes) != 1, "label.classes must be two or more different texts")
    for alias, name in label.aliases.items():
        _require(name in (classes or ["0", "1"]), f"label alias {alias!r} names {name!r}, which is no class")


def _check_scale(what: str, scaled: Job.Label | Job.Numeric) -> None:
    scale = scaled.scale if scaled.HasField("scale") else 1
    _require(0 < scale < math.inf, f"{what}: scale must be above 0, got {scale}")
    _require(math.isfinite(scaled.center), f"{what}: center must be finite, got {scaled.center}")
    _require(scaled.limit >= 0, f"{what}: limit must be 0 or more, got {scaled.limit}")


def _check_features(job: Job) -> None:
    for block in job.numeric:
        _require(block.columns, "a numeric block names no columns")
        what = f"numeric {block.columns[0]!r}"
        _check_scale(what, block)
        _require(not (block.width and block.weight_of), f"{what}: a weight has no width")
        _require(
            {len(block.centers), len(block.scales)} <= {0, block.width},
            f"{what}: centers and scales need width values",
        )
        _require(all(scale > 0 for scale in block.scales), f"{what}: scales must be above 0")
    _require(all(b.columns or b.crosses for b in job.embedding), "an embedding names no columns or crosses")
    names = set()
    for feature in features(job):
        _require(feature.name not in names, f"feature {feature.name!r} is declared twice; remove one")
        names.add(feature.name)
        with blame(f"embedding of {feature.name!r}"):
            _check_ids(feature)
            _check_table(feature)
    columns = [column.casefold() for column in input_columns(job)]
    _require(columns, "the model has no inputs; add a numeric or an embedding block")
    _require(
        job.label.column.casefold() not in columns,
        f"the label {job.label.column!r} is also an input, so the model would be told the answer",
    )


def _check_ids(feature: FeatureSpec) -> None:
    block = feature.block
    _require(
        bool(block.boundaries) == (block.ids == Job.Embedding.BUCKETS),
        "ids: BUCKETS and boundaries go together",
    )
    _require(all(a < b for a, b in itertools.pairwise(block.boundaries)), "boundaries must increase")
    _require(block.bags or not block.weights, "weights need bags: true")
    _require(block.bags or not block.combiner, "a combiner needs bags: true")
    _require(
        not block.crosses or (block.ids in (Job.Embedding.HASHED, Job.Embedding.KEYED) and not block.bags),
        "crosses need hashed ids or keyed ones, and cannot be bags",
    )
    _require(
        feature.is_keyed or not (block.HasField("admit_after") or block.evict),
        "admit_after and evict need ids: KEYED",
    )
    _require(
        block.storage_dtype in ("", "bfloat16", "float16"),
        f'storage_dtype must be "bfloat16" or "float16", not {block.storage_dtype!r}',
    )
    _require(all(len(cross.columns) > 1 for cross in block.crosses), "a cross needs two or more columns")


def _check_table(feature: FeatureSpec) -> None:
    block, owner = feature.block, feature.table_block
    if block is not owner:
        repeated = [field.name for field, _ in block.ListFields() if field.name in _TABLE_FIELDS]
        _require(
            not repeated, f"table {block.shared_table!r} was described earlier; remove {', '.join(repeated)}"
        )
        _require(
            (block.ids, block.boundaries, block.wide) == (owner.ids, owner.boundaries, owner.wide),
            f"embeddings that share table {block.shared_table!r} must agree on ids, boundaries and wide",
        )
        _require(
            block.combiner in ("", owner.combiner), "a shared table's combiner belongs in its first embedding"
        )
    _require(not (feature.own_rows and owner.rows), "buckets and times work out their own rows; remove rows")
    _require(feature.rows > 0, "give the number of rows, as in rows: 100000")
    _require(owner.wide or owner.dim > 0, "give the width of a row, as in dim: 16")
    _require(not (owner.wide and owner.dim), "a wide table is as wide as the model's output; remove dim")


def _check_training(job: Job) -> None:
    models = ", ".join(field.name for field in Job.DESCRIPTOR.oneofs_by_name["model"].fields)
    _require(job.WhichOneof("model"), f"choose a model: {models}")
    for name in ("batch_size", "epochs", "shards"):
        _require(getattr(job, name) > 0, f"{name} must be at least 1")
    _require(
        job.early_stopping.patience or not job.HasField("early_stopping"),
        "early_stopping.patience must be at least 1",
    )
    _require(0 <= job.holdout < 1, f"holdout is a share of the rows, from 0 to below 1; got {job.holdout}")
    _require(job.device in DEVICES, f"device must be one of {', '.join(DEVICES)}; got {job.device!r}")
    _require(job.checkpoint_minutes > 0, f"checkpoint_minutes must be above 0, got {job.checkpoint_minutes}")
    _require(
        job.batch_size % job.shards == 0,
        f"batch_size {job.batch_size} does not divide over {job.shards} shards; make it a multiple",
    )


def _check_rates(job: Job) -> None:
    used = set()
    for feature in features(job):
        rate = table_optimizer(job, feature).learning_rate
        _require(
            rate.WhichOneof("learning_rate"),
            f"the optimizer of {feature.name!r} needs learning_rate {{ constant: ... }}",
        )
        if rate.HasField("dynamic"):
            used.add(rate.dynamic.tag)
    given = sorted(rate.tag for rate in job.dynamic_rate)
    _require(
        given == sorted(used),
        f"the tables' dynamic learning rates have the tags {sorted(used)}, but dynamic_rate has {given}; "
        "give one for each, as in dynamic_rate { tag: 0 points { rate: 0.05 } }",
    )
    for dynamic in job.dynamic_rate:
        _require(
            dynamic.points
            and all(0 <= point.rate < math.inf for point in dynamic.points)
            and all(a.step < b.step for a, b in itertools.pairwise(dynamic.points)),
            f"dynamic_rate {dynamic.tag} needs points whose steps increase and whose rates are 0 or more",
        )
