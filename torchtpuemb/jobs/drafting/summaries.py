"""The rows of a sample that sum up the others, as a spreadsheet's `Total` does."""

import numpy as np
import pyarrow.compute as pc

from torchtpuemb.jobs.data import numbers
from torchtpuemb.jobs.data.column import as_mask, is_text, matches
from torchtpuemb.jobs.data.sniffing import TOTAL
from torchtpuemb.jobs.drafting.notes import Notes
from torchtpuemb.jobs.drafting.sample import Sample

_SUMMARY = rf"{TOTAL}|(?i:^(sub-?total|average|mean)\s*:?$)"


def drop_summary_row(sample: Sample, notes: Notes) -> None:
    """Name the summary row in the layout, and leave it out. One that a layout cannot name is refused."""
    columns = [*sample.inputs[: sample.label_position], sample.label, *sample.inputs[sample.label_position :]]
    if not sample.layout.separator or not all(is_text(column.values) for column in columns):
        return
    firsts, texts = pc.coalesce(*(column.values for column in columns)), sample.label.values
    labels = numbers.amounts(texts, numbers.shown_decimal_mark(texts) == ",").numbers
    labels = labels.clip(-numbers.LARGEST, numbers.LARGEST)
    is_named = matches(firsts, _SUMMARY)
    # Elsewhere, and with a label like the rest, the word is an id.
    is_large = is_named & (np.abs(labels) > np.nanmax(np.abs(labels[~is_named]), initial=0))
    is_summary = is_large | np.logical_and.accumulate(is_named[::-1])[::-1]
    is_unnamed_sum = not is_named[-1] and _ends_with_sum(labels, sample.file_rows)
    is_summary[-1] |= is_unnamed_sum

    found = []
    for word in pc.unique(firsts.filter(is_summary)).to_pylist():
        has_word = as_mask(pc.equal(firsts, word))
        # Each file may end so. More such rows are a category, unless their labels give them away.
        if has_word.sum() <= sample.files or (is_large[has_word].all() and has_word.mean() < 0.1):
            found.append((word, has_word))
    if is_unnamed_sum and not (found and found[-1][1][-1] and found[-1][0][0].isalpha()):
        raise sample.label.error(len(sample) - 1, "is the sum of the rows above; remove this row")
    if len(found) > 1:
        problem = f"stands in the summary row {found[0][0]!r}, and {found[1][0]!r} is another; keep only one"
        raise sample.label.error(int(found[0][1].argmax()), problem)
    for word, has_word in found:
        sample.layout.summary_row = word
        sample.keep(~has_word)
        notes.add(f"The row {word!r} is not data")


def _ends_with_sum(labels: np.ndarray, file_rows: int) -> bool:
    """Whether the last label is the sum of the others, as nearly as a sample of them tells."""
    others = np.nan_to_num(labels[:-1])
    if not others.any() or not abs(labels[-1]) > 5 * np.abs(others).max():
        return False
    tolerance = 0.001 if len(labels) == file_rows else 0.2
    return bool(np.isclose(labels[-1], others.mean() * (file_rows - 1), rtol=tolerance, atol=0))
