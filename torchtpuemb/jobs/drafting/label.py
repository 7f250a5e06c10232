"""What a sample's label is: a quantity or classes, and which class is the positive one."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb.jobs.data import numbers
from torchtpuemb.jobs.data.chunk import folded
from torchtpuemb.jobs.data.column import as_mask, is_text
from torchtpuemb.jobs.data.labels import BINARY_CLASSES, PLACEHOLDERS, means_no_label
from torchtpuemb.jobs.drafting import scales
from torchtpuemb.jobs.drafting.notes import Notes
from torchtpuemb.jobs.drafting.sample import MOST_CLASSES, Sample
from torchtpuemb.jobs.errors import JobError, listed
from torchtpuemb.proto.job_pb2 import Job

_POSITIVE = re.compile(
    r"y|yes|t|true|pos|positive|\+|on|ja|oui|s[ií]|sim|wahr|vrai|verdadero|spam|buy|bought|won"
    r"|(click|conver[st]|purchas|success|accept|approv|>).*"
)
_NEGATIVE = re.compile(
    r"n|no|f|false|neg|negative|-|off|nein|non|ham|none|(no|not|non)[\W_].*|(no|not|non|un)\w+ed"
)


def drop_unlabelled(sample: Sample, notes: Notes) -> bool:
    """Leave out the rows without a label, and return whether there are any."""
    texts = sample.label.texts()
    is_missing = means_no_label(texts)
    # Beside numbers, or yes and no, None is Python's. Beside Mild and Severe, it is a class.
    others = {text.lower() for text in pc.unique(texts.filter(~is_missing))[:MOST_CLASSES].to_pylist()}
    are_answers = all(re.match(r"\W*\d", text) or _leaning(text, others, "") for text in others)
    if len(others) == 1 or "+" in others or not are_answers:
        is_missing &= ~as_mask(pc.is_in(pc.utf8_lower(texts), pa.array(PLACEHOLDERS)))
    if is_missing.all():
        raise JobError(f"{sample.path}: no row has a value for the label {sample.label.name!r}")
    if is_missing.any():
        example = sample.label.error(int(is_missing.argmax()), "is no label")
        notes.add("Rows without a label are left out", example=example)
        sample.keep(~is_missing)
    return bool(is_missing.any())


def is_quantity(sample: Sample) -> bool:
    """Whether most labels look like numbers, of which there are more than two."""
    texts = sample.label.texts()
    if len(pc.unique(texts)) <= MOST_CLASSES and len(_classes(texts)) <= 2:
        return False
    if not is_text(sample.label.values):
        return True
    found, units = numbers.amounts(texts, numbers.shown_decimal_mark(texts) == ",")
    return bool(np.isfinite(found).mean() > 0.5 and len(set(units.drop_null().to_pylist()) - {""}) <= 1)


def draft_quantity(sample: Sample, notes: Notes) -> Job.Label:
    label = Job.Label(column=sample.label.name, regression=True)
    try:
        quantities = numbers.numbers(sample.label)
    except JobError as error:
        raise JobError(f"{error}. If the labels are classes, pass --classes") from error
    notes.add(f"{label.column!r} is taken for a quantity. If it holds classes, draft again with --classes")
    if (wild := scales.scale_label(label, quantities)) is not None:
        notes.add("Training cuts off wild labels", example=sample.label.error(wild, "is far from the rest"))
    return label


def draft_classes(sample: Sample, notes: Notes) -> Job.Label:
    label, texts = Job.Label(column=sample.label.name), sample.label.texts()
    classes = _classes(texts)
    if not 2 <= len(classes) <= MOST_CLASSES:
        found = f"more than {MOST_CLASSES} different values" if len(classes) > 1 else "only one value"
        raise JobError(
            f"{sample.path}: the label {label.column!r} has {found}, "
            f"and a draft needs quantities or 2 to {MOST_CLASSES} classes"
        )
    are_numbers = all(isinstance(meaning, float) for meaning in classes)
    ordered = [classes[meaning] for meaning in sorted(classes, key=None if are_numbers else str)]
    if len(ordered) == 2 and not are_numbers:
        # The words tell. Failing that, people look for the rarer of two outcomes.
        words = list(map(str, classes))
        ordered.sort(key=lambda spelt: (_leaning(next(iter(spelt)), words, label.column), -spelt.total()))
    names = [next(iter(spelt)) for spelt in ordered]
    if any(text.lower() not in BINARY_CLASSES for spelt in ordered for text in spelt):
        label.classes.extend(names)
        for name, spelt in zip(names, ordered, strict=True):
            label.aliases.update({text: name for text in spelt if text.lower() != name.lower()})
    if len(label.classes) == 2:
        notes.add(f"Predictions are the probability of {names[1]!r}, against {names[0]!r}")
    elif label.classes:
        notes.add(f"{label.column!r} has the {len(names)} classes {listed(names)}")
    return label


def _classes(texts: pa.Array) -> dict[float | str, Counter[str]]:
    """How often each class is spelt in each way. Letter case does not matter, and +1 is 1, as true is."""
    classes: dict[float | str, Counter[str]] = {}
    for counted in pc.value_counts(texts).to_pylist():
        text = counted["values"]
        is_number = re.fullmatch(r"[-+]?(0|[1-9]\d{0,14})(\.\d*[1-9]|,00?)?|[01]\.0*[eE]\+?0+", text)
        meaning = float(text.replace(",", ".")) if is_number else text.lower()
        meaning = float(BINARY_CLASSES[meaning]) if meaning in BINARY_CLASSES else meaning
        classes.setdefault(meaning, Counter())[text] = counted["counts"]
    return classes


def _leaning(text: str, words: Collection[str], column: str) -> int:
    """1 for a word that affirms, as `clicked` does, -1 for one that denies, else 0.

    Among the label's `words`, `inactive` denies `active`.
    """
    word, name = folded(text), folded(column)
    if _NEGATIVE.fullmatch(word) or word in ("0", "-1") or _denied(word) & {name, *words}:
        return -1
    is_denied = any(word in _denied(other) for other in words)
    return int(bool(_POSITIVE.fullmatch(word)) or word in ("1", "+1", name) or is_denied)


def _denied(word: str) -> set[str]:
    """The words of which this one may be the opposite."""
    prefixes = ("no", "not", "non", "un", "in", "dis")
    return {word.removeprefix(prefix).lstrip(" -_") for prefix in prefixes if word.startswith(prefix)} - {""}
