"""A disk that fills up."""

import contextlib
import resource


@contextlib.contextmanager
def room_for(size):
    """Inside, a write fails once a file has `size` bytes. Python ignores the signal that comes with it."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
