"""A lookup, from top to bottom."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.distributed.team import Message, Tag
from torchtpuemb.keys.admission import ADMISSION
from torchtpuemb.keys.holds import Watch
from torchtpuemb.lookup import across_hosts, composed
from torchtpuemb.lookup.cohort import Cohorts
from torchtpuemb.lookup.output import Embeddings, columns_of, mask_of
from torchtpuemb.lookup.preparing import CohortPlan
from torchtpuemb.lookup.routing import ServingLookup
from torchtpuemb.lookup.tracking import Pooled, track


def look_up(cohorts: Cohorts, read_batch: Callable[[], Any], module: int, training: bool) -> Embeddings:
    """The vectors of a batch.

    Args:
        read_batch: Gives the ids by feature. If it raises, so does the lookup on every rank.
        module: The number by which the ranks tell a sharded module from others.
        training: Whether the module is in training mode, in which lookups admit keys and count hits.
    """
    # Check the ids and make a plan for each cohort, unless a preparer has.
    spans_hosts = cohorts.exchange.hosts_in_whole > 1
    try:
        if spans_hosts:
            plans, checksum = across_hosts.plans_of(cohorts, read_batch())
        else:
            plans = cohorts.preparer.plans(read_batch(), learn_weights=torch.is_grad_enabled())
    except Exception as error:
        cohorts.exchange.team.fail(error)
        raise

    if cohorts.unaligned:
        cohorts.align_replicas()

    with cohorts.lock, _torch.without_subclasses():  # or stacked tables would answer from Python
        # Turn keys into rows.
        plans, watch = _map_keys(cohorts, plans, module, training)

        # Send each plan to the shards that hold its rows, and sum the bags.
        pooled = []
        if spans_hosts:  # they send all the plans at once
            plans, lookups = across_hosts.start_lookups(cohorts, plans, module, checksum)
        for number, planned in enumerate(plans):
            cohort = cohorts[planned.cohort]
            weights = cohort.weights_of(planned)
            lookup = lookups[number] if spans_hosts else cohort.route(planned, module, weights)
            cohort.renormalize(lookup)
            if training and cohort.settings.counts_hits:
                cohort.count_hits(lookup, weights)
            pooled.append(Pooled(cohort, lookup, weights, lookup.pool(weights)))

        # Give the sums one autograd node, whose backward pass leaves a `RowGradient` on each table.
        all_blocks = track(pooled, watch)

    # Combine by torch's own operations what has to pass through autograd.
    outputs: list[Tensor] = []
    for number, planned in enumerate(plans):
        cohort, blocks = cohorts[planned.cohort], all_blocks[number]
        if planned.is_composed:
            blocks = [composed.compose(cohort, planned, blocks[0])]
        outputs += [block.to(cohort.half) for block in blocks] if cohort.half else blocks

    masks = functools.partial(mask_of, plans, cohorts.exchange)
    return Embeddings(cohorts.combined_features, outputs, columns_of(plans), masks)


def _map_keys(
    cohorts: Cohorts, plans: list[CohortPlan], module: int, training: bool
) -> tuple[list[CohortPlan], Watch | None]:
    if not cohorts.keyed:
        return plans, None
    tag = None
    if cohorts.exchange.spans_processes:
        tag = Tag(module, checksum=zlib.crc32(repr([planned.checksum for planned in plans]).encode()))
    rows, watch = cohorts.keyed.map([(planned.cohort, planned.plan) for planned in plans], tag, training)
    return list(map(CohortPlan.with_rows, plans, rows)), watch


def serve(cohorts: Cohorts, tag: Tag, messages: Sequence[Message]) -> None:
    """Take part in a stage of the other ranks' lookup, in a rank that has none of its own."""
    with cohorts.lock:
        if cohorts.keyed and tag.cohort == ADMISSION:
            return cohorts.keyed.serve(messages)
        cohort = cohorts[tag.cohort]
        lookup = ServingLookup(cohort.space, cohorts.exchange.requests_in(messages))
        cohort.renormalize(lookup)
        lookup.pool(cohort.weights)
