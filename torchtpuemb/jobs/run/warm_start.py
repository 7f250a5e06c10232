"""Carry an earlier run's model and optimizer over to a job that may have changed since."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

import torchtpuemb as te
from torchtpuemb.jobs.errors import blame, listed
from torchtpuemb.jobs.job import building, inheriting, spec, wiring
from torchtpuemb.jobs.run.folder import Run
from torchtpuemb.jobs.run.history import History
from torchtpuemb.jobs.run.module import TrainingModule
from torchtpuemb.proto.job_pb2 import Job
from torchtpuemb.storage.view import span_of
from torchtpuemb.table import table_of


def carry_over(run: Run, module: TrainingModule) -> list[str]:
    """Give `module` what the run has learnt, and return what to tell the user. Every rank must call it."""
    job, earlier, folder = module.job, cast(Job, module.earlier_job), run.model_folder()
    tables = inheriting.earlier_tables(job, earlier)
    old, history = _with_tables_of(module.model, earlier, tables), History()
    dense = [parameter for parameter in old.parameters() if not table_of(parameter)]
    old_optimizer = building.dense_optimizer(earlier.dense_optimizer, dense)
    new_optimizer, *of_tables = module.optimizer.optimizers

    settings = [dict(group) for optimizer in of_tables for group in optimizer.param_groups]
    both = te.optim.Combined([old_optimizer, *of_tables])
    with blame(run.folder):
        loaded = te.checkpoint.load(folder, old, both, extra={"history": history}, strict=False)
    for group, own in zip(both.param_groups[1:], settings, strict=True):
        group.update(own)  # the rates are the new job's
    states: dict[Tensor, dict[str, Any]] = {parameter: both.state.pop(parameter, {}) for parameter in dense}
    module.optimizer = te.optim.Combined([new_optimizer, *of_tables])
    module.optimizer.relink()
    module.history.earlier_steps = steps = history.earlier_steps + history.steps

    keeps_state = _is_same_solver(job.dense_optimizer, earlier.dense_optimizer)
    _move_dense_layers(module, earlier, old, states if keeps_state else {})
    readers = {feature.table: feature for feature in spec.features(job)}
    for feature in readers.values():
        if feature.table not in tables and feature.block.wide:
            with torch.no_grad():
                module.model.embeddings.tables[feature.table].weight.zero_()
        elif feature.table in tables and feature.block.ids == Job.Embedding.HASHED:
            _repeat_rows(module, feature, tables[feature.table].rows)

    report = [
        f"Starting from {folder}, at step {steps:,}"
        + ", though it has not finished" * (not run.has_metrics()),
        f"carried over: the dense layers, and {len(tables)} of {len(readers)} tables",
        *_changes(job, earlier, tables),
        *(f"{name} starts afresh: {reason}" for name, reason in loaded.skipped.items()),
        *(f"{name} had no room for {count:,} keys" for name, count in loaded.dropped_keys.items() if count),
    ]
    if not keeps_state:
        report.append("the dense optimizer is another, so its state starts afresh")
    for dynamic in job.dynamic_rate:
        report.append(f"dynamic_rate {dynamic.tag} goes on from {building.rate_at(dynamic, steps):g}")
    return report


def _with_tables_of(model: Any, earlier: Job, tables: Mapping[str, spec.FeatureSpec]) -> nn.Module:
    """The earlier job's dense layers beside the tables of `model`, each under the name that it was saved by.

    So one load fills the tables in place, and no table is in memory twice.
    """
    old: Any = building.build_dense_layers(earlier)
    keys = {t.config.name: key for key, t in old.embeddings.tables.named_children()} if old.embeddings else {}
    old.embeddings = nn.Module()
    old.embeddings.tables = nn.Module()
    for number, (name, table) in enumerate(model.embeddings.tables.items() if model.embeddings else ()):
        old.embeddings.tables.add_module(
            keys[tables[name].table] if name in tables else f"%new {number}", table
        )
    return old


def _is_same_solver(now: Job.DenseOptimizer, then: Job.DenseOptimizer) -> bool:
    """RMSprop makes the state for its momentum only at its first step."""
    gains_state = now.solver == Job.DenseOptimizer.RMSPROP and now.momentum and not then.momentum
    return now.solver == then.solver and not gains_state


@torch.no_grad()
def _move_dense_layers(
    module: TrainingModule, earlier: Job, old: nn.Module, states: Mapping[Tensor, dict[str, Any]]
) -> None:
    for parameter in wiring.added_crosses(earlier, module.job, module.model):
        parameter.zero_()
    for move in wiring.moves(earlier, old, module.job, module.model):
        target = move.target
        target.copy_(move.apply(move.source, target))
        for name, value in states.get(move.source, {}).items():
            is_for_each = isinstance(value, Tensor) and value.dim() > 0  # unlike a count of steps
            module.optimizer.state[target][name] = (
                move.apply(value, torch.zeros(target.shape)).to(target.device) if is_for_each else value
            )


def _repeat_rows(module: TrainingModule, feature: spec.FeatureSpec, length: int) -> None:
    """An id's row is its hash modulo the rows, so each later row starts as the one that its ids had."""
    model, optimizer = module.model, module.optimizer
    weight = model.embeddings.tables[feature.table].weight
    count, chunk = optimizer.state.get(weight, {}).get("step", 0), span_of(weight).chunk_length
    for start in range(length, feature.rows, chunk):
        ids = np.arange(start, min(start + chunk, feature.rows))
        state = te.retrieve(model, optimizer, table_name=feature.table, ids=ids % length)
        te.load(model, optimizer, state, table_name=feature.table, ids=ids, step=count)


def _changes(job: Job, earlier: Job, tables: Mapping[str, spec.FeatureSpec]) -> Iterator[str]:
    features, numbers = inheriting.earlier_features(job, earlier), inheriting.earlier_numbers(job, earlier)
    kept = {feature.name for feature in features.values()}
    changed = {
        "new numbers": [name for n, name in enumerate(spec.numeric_columns(job)) if n not in numbers],
        "new features": [feature.name for feature in spec.features(job) if feature.name not in features],
        "numbers that are gone": [
            name for n, name in enumerate(spec.numeric_columns(earlier)) if n not in numbers.values()
        ],
        "features that are gone": [
            feature.name for feature in spec.features(earlier) if feature.name not in kept
        ],
    }
    yield from (f"{change}: {listed(names)}" for change, names in changed.items() if names)
    for table, rows in {feature.table: feature.rows for feature in spec.features(job)}.items():
        if table in tables and rows != tables[table].rows:
            yield f"{table!r} goes from {tables[table].rows:,} to {rows:,} rows"
