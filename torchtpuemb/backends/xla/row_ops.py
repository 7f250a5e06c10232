"""Reading and writing rows, as XLA operations.

They are built by hand because torch's cannot say what a TPU's compiler should know: that indices have 32
bits, and are unique or sorted. Nor does torch_xla divide integers exactly, or reinterpret bits.
"""

from typing import Any

from torchtpuemb.backends.xla import xla
from torchtpuemb.plan.capacity import OUTSIDE
from torchtpuemb.storage.layout import Layout

Op = Any  # a value of torch_xla's builder


@xla.operation
def gather(buffer: Op, index: Op, *, layout: Layout, is_sorted: bool) -> Op:
    """The rows `index` of a buffer."""
    dim, per_line, _, _ = layout
    values = _take(buffer, index / index.scalar_like(per_line), is_sorted)
    # Halve the line until one row is left. A second gather would be from a narrow array, and so pad it.
    lanes, lane = 1 << (per_line - 1).bit_length(), index % index.scalar_like(per_line)
    values = _with_width(values, lanes * dim)
    while (lanes := lanes // 2) > 0:
        lower, upper = (values.slice_in_dim(start, start + lanes * dim, 1) for start in (0, lanes * dim))
        is_upper = (lane & lane.scalar_like(lanes)) != lane.scalar_like(0)
        values = _across(is_upper, lower).select(upper, lower)
    return values


@xla.operation
def write(buffer: Op, index: Op, values: Op) -> Op:
    """A buffer with one row in each line, after the distinct rows `index` are set."""
    lines = _with_width(values, _sizes(buffer)[1])
    return _write_lines(buffer, index, index != index.scalar_like(OUTSIDE), lines)


@xla.operation
def write_sharing(buffer: Op, index: Op, leaders: Op, values: Op, *, layout: Layout) -> Op:
    """`write` where rows share lines. The first row of each line collects the others' changes, and writes it.

    A change is the exclusive or of the old bits and the new, so the line's other rows keep every bit.
    """
    line, lane = index / index.scalar_like(layout.per_line), index % index.scalar_like(layout.per_line)
    float_type, bit_type = buffer.shape().dtype, buffer.shape().dtype.replace("f", "s")
    old = _take(buffer, line, is_sorted=False).bitcast(bit_type)
    while _sizes(values)[1] < layout.per_line * layout.dim:  # until the row is in every lane
        values = xla.builder().Op.concat_in_dim([values, values], 1)
    column = _counting(old, 1) - _across(lane * lane.scalar_like(layout.dim), old)  # within the row
    is_own = (column >= column.scalar_like(0)) & (column < column.scalar_like(layout.dim))
    changes = is_own.select(old ^ _with_width(values, layout.width).bitcast(bit_type), old.scalar_like(0))
    merged = _scatter(old.scalar_like(0), leaders, changes, lambda first, second: first + second)
    return _write_lines(buffer, line, leaders == _counting(leaders, 0), (old ^ merged).bitcast(float_type))


@xla.operation
def write_adjacent(matrix: Op, index: Op, values: Op) -> Op:
    """A matrix after its adjacent rows `index` are set. Unlike a scatter, this suits any layout."""
    return matrix.dynamic_update_slice(values, [index.slice_in_dim(0, 1, 0).reshape([]), _scalar(index, 0)])


@xla.operation
def sum_sorted(index: Op, values: Op, *, length: int) -> Op:
    """`[length, dim]` sums of the `values` that have each `index`, which ascends."""
    zeros = _scalar(values, 0).broadcast([length, _sizes(values)[1]])
    return _scatter(zeros, index, values, lambda first, second: first + second, indices_are_sorted=True)


@xla.operation
def reinterpret(values: Op, *, dtype: Any) -> Op:
    """The same bits as another of torch's types."""
    return values.bitcast(xla.builder().Op.from_torch_type(dtype))


def _write_lines(buffer: Op, line: Op, is_written: Op, values: Op) -> Op:
    # Each of the others gets an index of its own past the end, so that all are unique.
    index = is_written.select(line, line.scalar_like(_sizes(buffer)[0]) + _counting(line, 0))
    return _scatter(buffer, index, values, lambda _, new: new, unique_indices=True)


def _take(buffer: Op, line: Op, is_sorted: bool) -> Op:
    return xla.builder().mkop(
        "Gather",
        (buffer.op, line.op),
        offset_dims=(1,),
        collapsed_slice_dims=(0,),
        start_index_map=(0,),
        index_vector_dim=1,
        slice_sizes=(1, _sizes(buffer)[1]),
        indices_are_sorted=is_sorted,
    )


def _scatter(target: Op, index: Op, values: Op, combine: Any, **promises: bool) -> Op:
    builder = xla.builder()
    combiner = builder.create_computation("combine", combine, [builder.mkshape(target.shape().dtype, ())] * 2)
    return target.scatter(
        index,
        values,
        combiner,
        update_window_dims=(1,),
        inserted_window_dims=(0,),
        scatter_dims_to_operand_dims=(0,),
        index_vector_dim=1,
        **promises,
    )


def _sizes(value: Op) -> list[int]:
    return list(value.shape().sizes)


def _scalar(like: Op, number: int) -> Op:
    return xla.builder().Op.scalar(like.builder(), number, like.shape().dtype)


def _across(by_row: Op, matrix: Op) -> Op:
    """A value for each row, in each of its columns."""
    return by_row.broadcast_in_dim(_sizes(matrix), [0])


def _counting(value: Op, axis: int) -> Op:
    """Each element's position along `axis`."""
    builder = xla.builder()
    return builder.Op.iota(value.builder(), builder.mkshape(builder.Type.S32, _sizes(value)), axis)


def _with_width(matrix: Op, width: int) -> Op:
    """`matrix` with columns cut off, or columns of zeros added."""
    missing = width - _sizes(matrix)[1]
    if missing <= 0:
        return matrix.slice_in_dim(0, width, 1)
    return matrix.pad(_scalar(matrix, 0), [(0, 0, 0), (0, missing, 0)])
