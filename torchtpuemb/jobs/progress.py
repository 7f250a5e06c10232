"""The progress bar of every command."""

import sys

from tqdm import tqdm


def progress_bar(
    action: str, rows: int | None, initial: int = 0, leave: bool = True, is_shown: bool = True
) -> tqdm:
    is_log = not sys.stderr.isatty()  # a log file keeps every redraw
    return tqdm(
        desc=action,
        total=rows,
        initial=initial,
        unit=" rows",
        unit_scale=True,
        leave=leave,
        disable=not is_shown,
        mininterval=10 if is_log else 0.2,
        delay=10 if is_log and not leave else 0,
    )
