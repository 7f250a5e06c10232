"""Progress of long operations."""

from tqdm import tqdm


def progress_bar(action: str, total_bytes: int, rank: int = 0) -> tqdm:
    """A bar that appears after a second, on a terminal, on the first rank."""
    return tqdm(
        desc=action,
        total=total_bytes,
        unit="B",
        unit_scale=True,
        delay=1,
        leave=False,
        disable=rank > 0 or None,
    )
