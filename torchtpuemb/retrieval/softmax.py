"""The cross-entropy of a softmax over a table's rows.

A target's own row is looked up, and the other rows are scanned or sampled. The loss is then
`softplus(log(sum of the others' exp(score)) - the target's score)`, which loses no digits when it is small.
"""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from torchtpuemb import _torch
from torchtpuemb._autocast import without_autocast
from torchtpuemb.backends.scan import LeftOut
from torchtpuemb.config import MAX_KEYS, Feature, check_choice, check_size
from torchtpuemb.gradient.row_gradient import RowGradient
from torchtpuemb.gradient.sparse import RowValues
from torchtpuemb.gradient.table_gradient import TableGradient
from torchtpuemb.keys.holds import Watch
from torchtpuemb.keys.index import ABSENT
from torchtpuemb.plan import inputs
from torchtpuemb.retrieval.meeting import Meeting
from torchtpuemb.retrieval.sampling import Draws, Frequencies, draw
from torchtpuemb.retrieval.scored import ScoredTable
from torchtpuemb.storage.runtime import fetch

_LINEAR_FROM = 40  # where softplus(x) is x in float64 too


@_torch.never_compiled
def softmax_loss(
    model: nn.Module,
    queries: Tensor,
    targets: Any,
    *,
    negatives: int | None = None,
    frequencies: Frequencies | None = None,
    ignore_index: int | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    table_name: str | None = None,
) -> Tensor:
    """`cross_entropy(queries @ weight.T, targets)` without that matrix, or an estimate of it from a sample.

    If the table is sharded, every process must call it, and `backward()`.

    Args:
        queries: `[..., dim]`.
        targets: `[...]` ids or keys. In training mode a keyed table admits them, as a lookup does.
        negatives: Score only so many rows beside the target. They are drawn with replacement, once for the
            whole batch, by torch's CPU generator. Each score is lowered by the logarithm of how often its row
            is expected, and a draw of a query's own target is left out.
        frequencies: What they are drawn from. By default all rows in use are equally likely.
        ignore_index: A target that has no loss, and does not count in the mean. A mean of none is 0.
        table_name: Needed if the model has several tables.
    """
    table = ScoredTable(model, table_name, ignore_index)
    with table.module_exchange.team.failing_together():
        table.check_queries(queries)
        check_choice("softmax_loss", "reduction", reduction, ("mean", "sum", "none"))
        _check_sampling(table, negatives, frequencies)
        ids = _read_targets(table, targets, queries.shape[:-1])
    shape, queries = queries.shape[:-1], queries.flatten(0, -2).to(table.space.dtype)

    wanted = table.look_up("targets", ids, table.module.training)
    is_counted = np.ones(len(ids), bool) if ignore_index is None else ids != ignore_index
    seed = int(torch.randint(2**62, (), device="cpu")) if negatives else 0
    with table.lock:
        message = [np.where(is_counted, table.rows_of(ids), ABSENT), is_counted, np.array([seed])]
        call = "softmax_loss", negatives and int(negatives), frequencies and frequencies.checksum
        meeting = Meeting(table, len(queries), call, message)
        rows, is_counted, seeds = meeting.joined()
        draws = draw(table, negatives, frequencies, int(seeds[0])) if negatives else None
    if len(rows) != meeting.total:
        raise ValueError(f"there are {len(rows)} targets on all hosts together, for {meeting.total} queries")

    if not meeting.total:
        others = queries.sum(1)
    elif draws:
        others = _sampled_log_sums(table, queries, rows[meeting.own], draws)
    else:
        others = _log_sums(table, meeting, queries, rows)
    losses = nn.functional.softplus(others - (queries * wanted).sum(1), threshold=_LINEAR_FROM)

    is_counted = is_counted[meeting.own]
    share = 1 / max(int(is_counted.sum()), 1) if reduction == "mean" else 1.0
    shares = _sent(table, is_counted * share, losses.dtype)  # as data, since their number varies
    losses = torch.where(shares > 0, losses * shares, 0)
    return losses.view(shape) if reduction == "none" else losses.sum()


def _check_sampling(table: ScoredTable, negatives: int | None, frequencies: Frequencies | None) -> None:
    if negatives is not None:
        check_size("softmax_loss", "negatives", negatives, MAX_KEYS)
    if frequencies is None:
        return
    if not isinstance(frequencies, Frequencies):
        raise TypeError(f"frequencies must be a te.retrieval.Frequencies, not {type(frequencies).__name__}")
    if negatives is None:
        raise ValueError("frequencies are for drawing negatives; give negatives= too")
    frequencies.check_fits(table)


def _read_targets(table: ScoredTable, targets: Any, shape: tuple[int, ...]) -> np.ndarray:
    """This process's, as a vector."""
    exchange, feature = table.module_exchange, Feature("targets", table.name, combine=False)
    ids = inputs.read(feature, exchange.own_part(targets)[0], fetch).values
    first = int(exchange.hosts_in_whole > 1)  # a host has only its part of the first axis
    if ids.dim() != len(shape) or ids.shape[first:] != shape[first:]:
        raise ValueError(f"targets must be {list(shape)}, one for each query, not {list(ids.shape)}")
    return ids.numpy().flatten()


def _sent(table: ScoredTable, values: np.ndarray, dtype: torch.dtype) -> Tensor:
    return table.cohort.output_backend.send(torch.from_numpy(values).to(dtype))


def _sampled_log_sums(table: ScoredTable, queries: Tensor, targets: np.ndarray, draws: Draws) -> Tensor:
    """The logarithm of an unbiased estimate of the sum of `exp(score)` over all rows but the target's."""
    exchange, rows = table.module_exchange, table.rows_of(draws.ids)
    own = np.array_split(draws.ids, exchange.hosts_in_whole)[exchange.host]
    vectors = table.look_up("negatives", own, training=False)  # a draw neither admits a key nor keeps it
    expected = _sent(table, np.log(len(rows) * draws.probabilities), queries.dtype)
    _, labels = np.unique(np.concatenate([rows, targets]), return_inverse=True)  # which fit in 32 bits
    labels[: len(rows)][rows == ABSENT] = ABSENT
    drawn, wanted = (_sent(table, part, torch.int32) for part in np.split(labels, [len(rows)]))
    with without_autocast(queries.device.type):
        scores = queries @ vectors.T - expected
    is_left_out = (drawn == wanted[:, None]) | (drawn == ABSENT)
    return scores.masked_fill(is_left_out, torch.finfo(scores.dtype).min).logsumexp(1)


def _log_sums(table: ScoredTable, meeting: Meeting, queries: Tensor, targets: np.ndarray) -> Tensor:
    """The logarithm of the sum of `exp(score)` over all rows but the target's."""
    left_out = LeftOut(np.arange(len(targets)), targets)
    with table.lock, _torch.without_subclasses():
        log_sums = _LogSums.apply(table, meeting, left_out, queries, table.weight)
        if table.keys and table.keys.config.evict and log_sums.requires_grad:  # each row gets a gradient
            (watch := Watch()).hold(table.keys.holds, np.arange(table.used))
            watch.follow(log_sums.grad_fn)
    return log_sums


def _version(table: ScoredTable) -> int:
    """A number that changes with the rows in use. New keys take other rows, so they do not count."""
    return _torch.version(table.weight) - (table.keys.admitting_writes if table.keys else 0)


class _LogSums(torch.autograd.Function):
    """A scan, whose backward pass scores the rows again, and so keeps no scores."""

    @staticmethod
    def forward(
        context: Any, table: ScoredTable, meeting: Meeting, left_out: LeftOut, queries: Tensor, weight: Tensor
    ) -> Tensor:
        scan = table.scan(meeting.to_shards(queries).clone(), left_out)
        log_sums = meeting.from_shards(scan.log_sums(), lambda by_shard: by_shard.logsumexp(0))
        context.work = table, meeting, scan, log_sums, _version(table)
        return log_sums[:, 0].clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        table, meeting, scan, log_sums, version = context.work
        if torch.is_grad_enabled() and gradient.requires_grad:
            raise NotImplementedError("softmax_loss cannot be differentiated twice (create_graph=True)")
        if _version(table) != version:
            raise RuntimeError(
                f"table {table.name!r} has changed between softmax_loss and its backward(), which reads the "
                "rows again; step, and make lookups that have a max_norm, before the one or after the other"
            )
        space, (*_, of_queries, of_rows) = table.space, context.needs_input_grad
        of_queries |= meeting.is_split  # another rank's may need it
        with torch.no_grad():
            both = meeting.to_shards(torch.cat([log_sums, gradient[:, None]], 1))
            by_query, by_row = scan.gradients(
                both, of_queries=of_queries, of_rows=of_rows and table.cohort.settings.gives_gradient
            )
            by_query = meeting.from_shards(by_query, lambda by_shard: by_shard.sum(0)) if of_queries else None
        if by_row is None:
            return None, None, None, by_query, None
        space.fit_sum(math.ceil(len(table.weight) / space.exchange.shards))  # one size, as keys come in
        rows = [space.partition.starts[table.number] + np.arange(length) for length in scan.lengths]
        sparse = RowValues(space, frozenset([table.number]), rows, by_row)
        of_table = RowGradient(TableGradient(space, table.number, sparse))
        return None, None, None, by_query, of_table.to_sparse() if table.cohort.gives_coo else of_table
