"""Training runs that a `Job` proto describes, and the `Predictor` that serves one.

Each package imports only those before it: `job` (what is declared), `data` (files to batches), `drafting`
(files to a job), `run` (training and its results) and `commands`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchtpuemb.jobs.run.predictor import Predictor

__all__ = ["Predictor"]


def __getattr__(name: str) -> Any:
    """The predictor is imported when it is asked for, so that commands start without it."""
    if name != "Predictor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torchtpuemb.jobs.run.predictor import Predictor

    return Predictor
