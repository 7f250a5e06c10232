"""The scores of a few rows for one panel of queries, as vector instructions for Numba.

A panel is `[dim, lanes]`: some queries side by side. A tile of its scores fills the registers.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

TILE_ROWS = 6
NARROW, WIDE = 64, 256  # bytes across a panel: two registers of AVX2, or four of AVX-512

_ALONG_BYTES = 32  # of a row that a lone query meets at a time
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _load(builder: Any, first: Any, index: Any, vector: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(first, [index]), vector.as_pointer()), align=1)


def _splat(builder: Any, value: Any, lanes: int) -> Any:
    return builder.shuffle_vector(value, value, ir.VectorType(_I32, lanes)(None))


def _sums_of_products(
    builder: Any, rows: Sequence[Any], panel: Any, bounds: tuple[Any, Any], lanes: int, columns: int
) -> list[Any]:
    """For each row, its products with the panel from one bound to the other, `columns` at a time."""
    number = panel.type.pointee
    vector = ir.VectorType(number, lanes * columns)
    sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
    with cgutils.for_range_slice(builder, *bounds, _I64(columns)) as (column, _):
        queries = _load(builder, panel, builder.mul(column, _I64(lanes)), vector)
        for row, total in zip(rows, sums, strict=True):
            values = _load(builder, row, column, ir.VectorType(number, columns))
            values = _splat(builder, values, lanes) if lanes > 1 else values
            product = builder.fmul(values, queries, flags=("contract",))
            builder.store(builder.fadd(product, builder.load(total), flags=("contract",)), total)
    return list(map(builder.load, sums))


def _dot_products(builder: Any, rows: Sequence[Any], query: Any, dim: Any, columns: int) -> list[Any]:
    """The scores of a panel of one query, whose vectors run along the rows."""
    even = builder.and_(dim, _I64(-columns))
    sums = _sums_of_products(builder, rows, query, (_I64(0), even), 1, columns)
    while (columns := columns // 2) > 0:
        halves = [ir.VectorType(_I32, columns)(list(range(start, start + columns))) for start in (0, columns)]
        sums = [builder.fadd(*(builder.shuffle_vector(one, one, half) for half in halves)) for one in sums]
    return list(map(builder.fadd, sums, _sums_of_products(builder, rows, query, (even, dim), 1, 1)))


def _scorer(panel_bytes: int | None) -> Any:
    @intrinsic
    def score(
        _typing: Any, values: Any, row: Any, last: Any, panel: Any, bars: Any, tile: Any, marks: Any
    ) -> Any:
        """Write the scores of the rows from `row` to `tile`, and to `marks` a bit for each above its bar.

        `panel` and `bars` are addresses. Rows after `last` repeat it. Returns whether any bit is set.
        """
        size = values.dtype.bitwidth // 8
        lanes = panel_bytes // size if panel_bytes else 1

        def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            vector = ir.VectorType(number := context.get_value_type(values.dtype), lanes)
            table, scores, bits = (
                context.make_array(kind)(context, builder, arguments[place])
                for kind, place in ((values, 0), (tile, 5), (marks, 6))
            )
            first, final, dim = arguments[1], arguments[2], builder.extract_value(table.shape, 1)
            queries, limits = (builder.inttoptr(one, number.as_pointer()) for one in arguments[3:5])
            rows = []
            for offset in range(TILE_ROWS):
                own = builder.add(first, _I64(offset))
                own = builder.select(builder.icmp_signed("<", own, final), own, final)
                rows.append(builder.gep(table.data, [builder.mul(own, dim)]))
            if panel_bytes:
                sums = _sums_of_products(builder, rows, queries, (_I64(0), dim), lanes, 1)
            else:
                sums = _dot_products(builder, rows, queries, dim, _ALONG_BYTES // size)
            limit, union = _load(builder, limits, _I64(0), vector), _I64(0)
            for offset, total in enumerate(sums):
                out = builder.gep(scores.data, [_I64(offset * lanes)])
                builder.store(total, builder.bitcast(out, vector.as_pointer()), align=size)
                above = builder.bitcast(builder.fcmp_unordered(">", total, limit), ir.IntType(lanes))
                builder.store(above := builder.zext(above, _I64), builder.gep(bits.data, [_I64(offset)]))
                union = builder.or_(union, above)
            return builder.icmp_unsigned("!=", union, _I64(0))

        return types.boolean(values, *[types.int64] * 4, tile, marks), emit

    return score


score_alone, score_narrow, score_wide = map(_scorer, (None, NARROW, WIDE))
