"""The features, columns and outputs that a job specifies."""

from dataclasses import dataclass

from torchtpuemb import proto
from torchtpuemb.proto.job_pb2 import Job

MISSING_ID = -1

# The parts of a time, and how many values each has.
CALENDAR = {Job.Embedding.HOUR: 24, Job.Embedding.WEEKDAY: 7, Job.Embedding.MONTH: 12}

_POWERS_OF_TWO = (0.0, *(2.0**power for power in range(41)))


@dataclass(frozen=True)
class FeatureSpec:
    """One column or cross of an `embedding` block."""

    name: str
    columns: tuple[str, ...]
    block: Job.Embedding
    table: str
    table_block: Job.Embedding  # the block that describes the table, which differs only for a shared one

    @property
    def boundaries(self) -> tuple[float, ...]:
        is_preset = self.block.ids == Job.Embedding.POWERS_OF_TWO
        return _POWERS_OF_TWO if is_preset else tuple(self.block.boundaries)

    @property
    def has_gaps(self) -> bool:
        """Whether a missing value is passed as `MISSING_ID`, for the lookup to leave out."""
        return self.block.ids == Job.Embedding.ROW_NUMBERS and not self.block.bags

    @property
    def is_keyed(self) -> bool:
        return self.block.ids == Job.Embedding.KEYED

    @property
    def own_rows(self) -> int:
        """The rows that buckets and times work out, with one for a missing value. 0 for other ids."""
        if self.block.ids in CALENDAR:
            return CALENDAR[self.block.ids] + 1
        return len(self.boundaries) + 2 if self.boundaries else 0

    @property
    def rows(self) -> int:
        return self.own_rows or self.table_block.rows


def features(job: Job) -> list[FeatureSpec]:
    """The job's features, with the wide ones last so that each kind is one slice of the lookup's result."""
    owners: dict[str, Job.Embedding] = {}
    found = []
    for block in job.embedding:
        owner = owners.setdefault(block.shared_table, block) if block.shared_table else block
        for columns in [(column,) for column in block.columns] + [tuple(x.columns) for x in block.crosses]:
            part = f"{Job.Embedding.Ids.Name(block.ids).lower()}:" if block.ids in CALENDAR else ""
            name = ("wide:" if block.wide else "") + part + "*".join(columns)
            table = f"shared:{block.shared_table}" if block.shared_table else name
            found.append(FeatureSpec(name, columns, block, table, owner))
    return sorted(found, key=lambda feature: feature.block.wide)


def table_optimizer(job: Job, feature: FeatureSpec) -> proto.OptimizationParameters:
    block = feature.table_block
    return block.optimizer if block.HasField("optimizer") else job.table_optimizer


def numbers(job: Job) -> list[tuple[str, Job.Numeric]]:
    """Each numeric column with its block, in the order in which the model takes them."""
    return [(column, block) for block in job.numeric for column in block.columns]


def numeric_columns(job: Job) -> list[str]:
    return [column for column, _ in numbers(job)]


def number_columns(job: Job) -> list[str]:
    """The input columns that hold numbers: the numeric ones, and those that are cut into buckets."""
    bucketed = [feature.columns[0] for feature in features(job) if feature.boundaries]
    return list(dict.fromkeys(numeric_columns(job) + bucketed))


def numeric_width(job: Job) -> int:
    """How many numbers the model takes for a row."""
    return sum(len(block.columns) * (block.width or 1) for block in job.numeric)


def input_columns(job: Job) -> list[str]:
    """The columns that the model reads, each once."""
    looked_up = [column for feature in features(job) for column in feature.columns]
    return list(dict.fromkeys(numeric_columns(job) + looked_up))


def label_columns(job: Job) -> list[str]:
    """The columns that only training and scoring read: the label's, then that of the sample weights."""
    return [column for column in (job.label.column, job.label.weight_column) if column]


def outputs(job: Job) -> int:
    """How many numbers the model gives for a row: one, unless there are more than two classes."""
    return len(job.label.classes) if len(job.label.classes) > 2 else 1


def cross_layers(job: Job) -> int:
    """Of a job whose model is DCN v2."""
    return job.dcn_v2.cross_layers if job.dcn_v2.HasField("cross_layers") else 2


def label_scale(label: Job.Label) -> tuple[float, float]:
    """The center and the scale: a quantity is center + scale * the model's output."""
    return label.center, label.scale or 1


def has_label_scale(label: Job.Label) -> bool:
    return label.HasField("center") or label.HasField("scale")
