"""A job as it must be to continue an earlier run: whatever the model has learnt keeps its meaning."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf import text_format

from torchtpuemb.jobs.errors import JobError, blame, listed
from torchtpuemb.jobs.job import checks, spec
from torchtpuemb.proto.job_pb2 import Job

_SCALING = ("log", "center", "scale", "limit", "centers", "scales")
_BINARY = {"0": "0", "1": "1", "false": "0", "true": "1"}
_SET_BACK = "set it back, or train without --from"


def inherited(job: Job, earlier: Job) -> tuple[Job, list[str]]:
    """A copy of `job` that reads each input and label as `earlier` did, and notes on what that changed.

    What `init` measures anew on each day's files follows the earlier job. Any other change that would give
    trained weights another meaning is refused.
    """
    job, notes = copy.deepcopy(job), list[str]()
    notes += _inherit_input(job, earlier)
    notes += _inherit_label(job.label, earlier.label)
    notes += _inherit_numeric(job, earlier)
    notes += _inherit_embeddings(job, earlier)
    notes += _inherit_network(job, earlier)
    earlier_tables(job, earlier)
    return checks.completed(job), notes


def earlier_features(job: Job, earlier: Job) -> dict[str, spec.FeatureSpec]:
    """What each feature was, unless it is new. As in files, letter case counts only in a choice."""
    names = {feature.name: feature for feature in spec.features(earlier)}
    features = spec.features(job)
    found = {feature.name: names.pop(feature.name) for feature in features if feature.name in names}
    folded = {name.casefold(): feature for name, feature in names.items()}
    for feature in features:
        if feature.name not in found and feature.name.casefold() in folded:
            found[feature.name] = folded.pop(feature.name.casefold())
    return found


def earlier_tables(job: Job, earlier: Job) -> dict[str, spec.FeatureSpec]:
    """For each table that is not new, a feature of the earlier job that read it, perhaps by another name."""
    was, found = earlier_features(job, earlier), dict[str, spec.FeatureSpec]()
    for feature in spec.features(job):
        if then := was.get(feature.name):
            others = [table for table, own in found.items() if own.table == then.table]
            if found.setdefault(feature.table, then).table != then.table or set(others) - {feature.table}:
                raise JobError(f"{feature.name!r} shared its table with other features than now; {_SET_BACK}")
    # A shared table may also pass from features that are gone to new ones.
    taken = {then.table for then in found.values()}
    shared = {then.table: then for then in spec.features(earlier) if then.table not in taken}
    return {f.table: shared[f.table] for f in spec.features(job) if f.table in shared} | found


def earlier_numbers(job: Job, earlier: Job) -> dict[int, int]:
    """For the position of each of `spec.numbers(job)` that is not new, its position in the earlier job."""
    found: dict[int, int] = {}
    free = defaultdict[tuple[str, str], dict[int, Job.Numeric]](dict)
    for position, (column, block) in enumerate(spec.numbers(earlier)):
        free[column.casefold(), block.weight_of][position] = block
    # A column may be there twice, such as with and without a logarithm. The closest match goes first.
    for fields in (_SCALING, ["log"], []):
        for position, (column, block) in enumerate(spec.numbers(job)):
            alike = free[column.casefold(), block.weight_of]
            matches = [then for then, its_block in alike.items() if not _differing(block, its_block, fields)]
            if matches and position not in found:
                found[position] = matches[0]
                del alike[matches[0]]
    return found


def _differing(now: Any, then: Any, fields: Iterable[str]) -> list[str]:
    return [field for field in fields if getattr(now, field) != getattr(then, field)]


def _copy_fields(target: Any, source: Any, fields: Iterable[str]) -> None:
    present = {field.name: value for field, value in source.ListFields()}
    for field in fields:
        target.ClearField(field)
        if field in present:
            target.MergeFrom(type(target)(**{field: present[field]}))


def _inherit_input(job: Job, earlier: Job) -> Iterator[str]:
    for column, now in job.input.spellings.items():
        then = earlier.input.spellings.get(column, now)
        if now.unit and then.unit and now.unit.removesuffix("s") != then.unit.removesuffix("s"):
            raise JobError(f"{column!r} was in {then.unit}, and is now in {now.unit}; convert it")
    if job.input.compose_accents != earlier.input.compose_accents:
        job.input.compose_accents = earlier.input.compose_accents
        yield "input.compose_accents stays as it was, since it decides what an id is hashed to"


def _inherit_label(label: Job.Label, earlier: Job.Label) -> Iterator[str]:
    if label.regression != earlier.regression:
        raise JobError(f"the label was {'a quantity' if earlier.regression else 'a class'}; {_SET_BACK}")
    if label.column.casefold() != earlier.column.casefold():
        yield f"the label {label.column!r} is taken to mean what {earlier.column!r} did"
    if not label.regression:
        yield from _inherit_classes(label, earlier)
        return
    (center, scale), (center_then, scale_then) = spec.label_scale(label), spec.label_scale(earlier)
    if (center, scale) != (center_then, scale_then):
        yield "the label keeps its earlier center and scale"
        label.limit = label.limit and (abs(center - center_then) + label.limit * scale) / scale_then
    label.limit = earlier.limit or label.limit
    _copy_fields(label, earlier, ("center", "scale"))


def _inherit_classes(label: Job.Label, earlier: Job.Label) -> Iterator[str]:
    """A day's files may lack a class, spell it otherwise, or have the classes in another order."""
    known = ({name: name for name in earlier.classes} or _BINARY) | dict(earlier.aliases)
    known = {spelling.lower(): name for spelling, name in known.items()} | known
    aliases, classes = dict(earlier.aliases), {}
    for name in label.classes or ["0", "1"]:
        spellings = [name, *(alias for alias, own in sorted(label.aliases.items()) if own == name)]
        found = [known[key] for spelling in spellings for key in (spelling, spelling.lower()) if key in known]
        if not found:
            raise JobError(
                f"the class {name!r} is not one of the earlier {listed(earlier.classes or ['0', '1'])}; "
                "make it an alias of one, or train without --from"
            )
        classes[name] = found[0]
        aliases |= {spelling: found[0] for spelling in spellings if known.get(spelling) != found[0]}
    if list(classes.values()) != list(earlier.classes or ["0", "1"]):
        yield f"the classes stay {listed(earlier.classes or ['0', '1'])}, in that order"
    _copy_fields(label, earlier, ["classes"])
    label.aliases.clear()
    label.aliases.update(aliases)


def _inherit_numeric(job: Job, earlier: Job) -> Iterator[str]:
    positions, then = earlier_numbers(job, earlier), spec.numbers(earlier)
    counter, blocks, rescaled = itertools.count(), list[Job.Numeric](), []
    for block in job.numeric:
        alone = []
        for column in block.columns:
            alone.append(own := copy.deepcopy(block))
            own.columns[:] = [column]
            if (position := positions.get(next(counter))) is not None:
                if (was := then[position][1]).width != own.width:
                    raise JobError(f"numeric {column!r} had a width of {was.width}; {_SET_BACK}")
                rescaled += [column] * bool(_differing(own, was, _SCALING))
                _copy_fields(own, was, _SCALING)
        blocks += _joined(alone, ["columns"])
    del job.numeric[:]
    job.numeric.extend(blocks)
    if rescaled:
        yield f"the earlier scaling is kept for {listed(rescaled)}"


def _inherit_embeddings(job: Job, earlier: Job) -> Iterator[str]:
    was, tables = earlier_features(job, earlier), earlier_tables(job, earlier)
    features, blocks = spec.features(job), list[Job.Embedding]()
    for block in job.embedding:
        alone = []
        for feature in (feature for feature in features if feature.block is block):
            alone.append(own := copy.deepcopy(block))
            is_cross = len(feature.columns) > 1
            only = (
                Job.Embedding(crosses=[{"columns": feature.columns}])
                if is_cross
                else Job.Embedding(columns=feature.columns)
            )
            _copy_fields(own, only, ["columns", "crosses"])
            with blame(f"embedding of {feature.name!r}"):
                if feature.name in was:
                    yield from _inherit_bags(own, feature, was[feature.name])
                    if own.bags and not block.bags:
                        _inherit_separator(job, feature.columns[0], earlier, was[feature.name].columns[0])
                if feature.table in tables:
                    yield from _inherit_table(own, feature, tables[feature.table])
        blocks += _joined(alone, ["columns", "crosses"])
    del job.embedding[:]
    job.embedding.extend(blocks)


def _inherit_bags(own: Job.Embedding, now: spec.FeatureSpec, then: spec.FeatureSpec) -> Iterator[str]:
    """A draft takes a column for bags only if it sees some, and chooses their weights by their size."""
    if not then.block.bags:
        if own.bags:
            yield f"{now.name!r} now holds bags, so a missing value no longer has a row of its own"
        return
    combiners = [feature.table_block.combiner or "mean" for feature in (now, then)]
    if own.bags and combiners[0] != combiners[1]:
        raise JobError(f"its combiner was {combiners[1]!r}; {_SET_BACK}")
    if own.bags and bool(own.weights) != bool(then.block.weights):
        raise JobError(f"its ids had {'weights' if then.block.weights else 'no weights'}; {_SET_BACK}")
    if _differing(own, then.block, ["bags", "weights"]):
        _copy_fields(own, then.block, ["bags", "weights"])
        own.combiner = then.table_block.combiner
        yield f"{now.name!r} is still read as bags, with the earlier weights"


def _inherit_separator(job: Job, column: str, earlier: Job, column_then: str) -> None:
    """A draft that saw too few lists has not found what separates their ids either."""
    if own := earlier.input.spellings.get(column_then, Job.Input.Spelling()).bag_separator:
        job.input.spellings[column].bag_separator = job.input.spellings[column].bag_separator or own
    job.input.bag_separator = job.input.bag_separator or earlier.input.bag_separator


def _inherit_table(own: Job.Embedding, now: spec.FeatureSpec, then: spec.FeatureSpec) -> Iterator[str]:
    block, was = now.table_block, then.table_block
    for field in _differing(block, was, ["ids", "boundaries", "dim", "wide"]):
        value = Job.Embedding.Ids.Name(was.ids) if field == "ids" else getattr(was, field)
        raise JobError(f"it had {field}: {value}; {_SET_BACK}")
    if block.ids != Job.Embedding.HASHED:
        return
    if now.rows < then.rows:
        if now.block is block:
            own.rows = then.rows
            yield f"{now.name!r} keeps its {then.rows:,} rows, since hashed rows cannot be merged"
    elif now.rows % then.rows:
        below = now.rows - now.rows % then.rows
        raise JobError(
            f"it had {then.rows} rows, and hashed ids keep their vectors only in a multiple of that; "
            f"use rows: {below} or {below + then.rows}"
        )


def _joined[Block: (Job.Numeric, Job.Embedding)](blocks: list[Block], lists: list[str]) -> Iterator[Block]:
    """One block for each stretch of them that differ only in the fields `lists`."""

    def settings(block: Block) -> list[Any]:
        return [(field.name, value) for field, value in block.ListFields() if field.name not in lists]

    for _, (first, *others) in itertools.groupby(blocks, settings):
        for other, name in itertools.product(others, lists):
            getattr(first, name).extend(getattr(other, name))
        yield first


def _inherit_network(job: Job, earlier: Job) -> Iterator[str]:
    """A perceptron may gain a wide part or cross layers, which start by adding nothing."""
    kind, kind_then = str(job.WhichOneof("model")), str(earlier.WhichOneof("model"))
    if kind != kind_then and (kind_then != "perceptron" or kind not in ("wide_and_deep", "dcn_v2")):
        raise JobError(f"the model was {kind_then}; {_SET_BACK}")
    now, then = getattr(job, kind), getattr(earlier, kind_then)
    if kind_then == "dcn_v2":
        if spec.cross_layers(job) < spec.cross_layers(earlier):
            raise JobError(f"the model had {spec.cross_layers(earlier)} cross layers; {_SET_BACK}")
        if now.rank != then.rank and spec.cross_layers(earlier):
            now.rank = then.rank
            yield f"the cross layers keep their rank, {then.rank or 'which is full'}"
    has_bottom = bool(job.numeric and earlier.numeric)
    for name in ("layers", "top", "bottom")[: 2 + has_bottom]:
        shapes = [
            [Job.Layer(size=x.size, activation=x.activation) for x in getattr(own, name, ())]
            for own in (now, then)
        ]
        if shapes[0] != shapes[1]:
            layers = ", ".join(f"{{ {text_format.MessageToString(x, as_one_line=True)} }}" for x in shapes[1])
            raise JobError(f"the model had {name}: [{layers}]; {_SET_BACK}")
    # Without bottom layers, the numbers themselves are one of DLRM's vectors.
    is_vector = kind == "dlrm" and has_bottom and not now.bottom
    if is_vector and earlier_numbers(job, earlier) != {n: n for n in range(len(spec.numbers(earlier)))}:
        raise JobError(f"the numeric columns were {listed(spec.numeric_columns(earlier))}; {_SET_BACK}")
