"""How rows lie in a buffer."""

from typing import NamedTuple, Self

import numpy as np

from torchtpuemb.plan.distinct import write_leaders

_TILE_LINES, _TILE_WIDTH = 8, 128
# A TPU may tile a long axis by this much, so large buffers are the same size unless they differ by that.
_LARGEST_TILE_LINES = 1024


class Layout(NamedTuple):
    """A buffer's lines are `width` values long, and each begins with `per_line` rows of `dim` values.

    The plain layout has one row in each line. The tiled one is a TPU's: its buffers are whole tiles of
    `[8, 128]`, which the compiler has no reason to transpose or pad, and so none to copy.
    """

    dim: int
    per_line: int
    width: int
    tile_lines: int  # 0 unless it is tiled

    @classmethod
    def plain(cls, dim: int) -> Self:
        return cls(dim, 1, dim, tile_lines=0)

    @classmethod
    def tiled(cls, dim: int, itemsize: int = 4) -> Self:
        tile_lines = _TILE_LINES * max(4 // itemsize, 1)  # two lines of 16-bit values are packed as one
        return cls(dim, max(_TILE_WIDTH // dim, 1), _round_up(dim, _TILE_WIDTH), tile_lines)

    @property
    def is_tiled(self) -> bool:
        return self.tile_lines > 0

    def lines_for(self, length: int) -> int:
        """The fewest lines that a buffer of `length` rows can have."""
        return self.whole_tiles(-(-length // self.per_line))

    def whole_tiles(self, lines: int) -> int:
        """The fewest lines, of at least `lines`, that a buffer can have."""
        if not self.is_tiled:
            return lines
        return _round_up(lines, self.tile_lines if lines < _LARGEST_TILE_LINES else _LARGEST_TILE_LINES)

    def leaders(self, rows: np.ndarray) -> np.ndarray:
        """For each of `rows`, the position of the first of them that is in its line."""
        write_leaders(rows, self.per_line, 0, leaders := np.empty_like(rows))
        return leaders


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
