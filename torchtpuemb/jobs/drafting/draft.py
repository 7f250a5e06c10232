"""A whole job for a sample: its label, its inputs, a model, and how long to train."""

import numpy as np

from torchtpuemb.jobs.data.labels import sample_weights
from torchtpuemb.jobs.drafting import columns, label, spellings, summaries
from torchtpuemb.jobs.drafting.notes import Notes
from torchtpuemb.jobs.drafting.sample import Sample
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.job import spec
from torchtpuemb.proto.job_pb2 import Job

_HOLDOUT, _LARGEST_HOLDOUT, _HELD_OUT_ROWS = 0.1, 0.25, 500  # few rows would choose an epoch by luck
_STEPS = 300  # about what a small network needs
_MOST_EPOCHS, _MOST_ROWS = 4, 10_000_000  # that a draft trains, if early stopping lets it
_WIDEST_FULL_RANK, _RANK = 1024, 128  # a cross layer of full rank grows with the square of its inputs
_BUFFERED_VALUES = 1 << 25  # 500,000 rows of 67 columns


def draft_start(sample: Sample, as_classes: bool | None, hints: spellings.Hints, notes: Notes) -> Job:
    """A job without inputs. The sample is left with the rows to train on, and with their spellings.

    Args:
        as_classes: Whether the label holds classes. None is for the sample to tell.
    """
    summaries.drop_summary_row(sample, notes)
    has_unlabelled = label.drop_unlabelled(sample, notes)
    is_quantity = label.is_quantity(sample) if as_classes is None else not as_classes
    weights = sample.take_weights()
    quantities = [sample.label] * is_quantity + ([] if weights is None else [weights])
    spellings.find_spellings(sample, hints, notes, quantities)
    job = Job(label=(label.draft_quantity if is_quantity else label.draft_classes)(sample, notes))
    if weights is not None:
        sample_weights(weights)  # a bad one is reported now
        job.label.weight_column = weights.name
    job.holdout = round(float(np.clip(_HELD_OUT_ROWS / sample.file_rows, _HOLDOUT, _LARGEST_HOLDOUT)), 2)
    job.label.drop_missing, job.early_stopping.patience = has_unlabelled, 1
    return job


def draft_job(sample: Sample, as_classes: bool | None, hints: spellings.Hints, notes: Notes) -> Job:
    """A job for the sample's files. Guesses that its user should know about are added to `notes`."""
    job = draft_start(sample, as_classes, hints, notes)
    for column in sample.inputs:
        columns.add_column(job, sample, column, notes)
    if not (job.numeric or job.embedding):
        raise JobError(f"{sample.path}: no column beside the label can be an input. {' '.join(notes)}")
    job.input.CopyFrom(sample.final_layout())

    # Small batches give a small file enough steps, where more epochs would overfit it.
    job.batch_size = int(np.clip(2 ** np.floor(np.log2(sample.file_rows / _STEPS)), 16, 2048))
    # An epoch is cheap to try while the files are small, and with many rows one is usually the best.
    job.epochs = int(np.clip(_MOST_ROWS // sample.file_rows, 1, _MOST_EPOCHS))
    numeric, features = spec.numeric_width(job), len(spec.features(job))
    if (buffered := _BUFFERED_VALUES // (numeric + features)) < min(sample.file_rows, 500_000):
        job.shuffle_rows = buffered

    network = job.dcn_v2 if job.embedding else job.perceptron
    network.layers.extend([Job.Layer(size=128), Job.Layer(size=64)])
    if job.embedding and numeric + columns.DIM * features > _WIDEST_FULL_RANK:
        job.dcn_v2.rank = _RANK
    job.dense_optimizer.learning_rate = 0.003
    return job
