"""What each combiner means: a bag's weighted sum, divided by `divisor` of the total of its weights' `term`s.

`sum` divides by nothing, and a bag whose total is 0 gives zeros. These functions run on numbers inside the
planner's kernel, and on tensors wherever torch combines the bags.
"""

from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

SUM, MEAN, SQRTN = range(3)
# The maximum is the sum of a bag's rows once all other values are set to 0.
CODES = {"sum": SUM, "mean": MEAN, "sqrtn": SQRTN, "max": SUM}


@register_jitable
def term(combiner: int, weight: Any) -> Any:
    return weight**2 if combiner == SQRTN else weight


@register_jitable
def divisor(combiner: int, total: Any, sqrt: Callable[[Any], Any]) -> Any:
    return sqrt(total) if combiner == SQRTN else total
