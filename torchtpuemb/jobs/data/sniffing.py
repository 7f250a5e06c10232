"""The layout of a text file, found by looking at it. Training only checks the job's."""

import codecs
import itertools
import re
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import chardet
import duckdb

from torchtpuemb._paths import AnyPath
from torchtpuemb.jobs.data import formats
from torchtpuemb.jobs.data.chunk import Source, folded
from torchtpuemb.jobs.data.column import is_text
from torchtpuemb.jobs.data.formats import delimited, streams
from torchtpuemb.jobs.data.formats.dialect import Dialect
from torchtpuemb.jobs.data.numbers import shown_decimal_mark, uses_decimal_comma
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.proto.job_pb2 import Job

TOTAL = r"(?i:^(grand )?(totals?|sum|summe|gesamt)\s*(:|\(.*\))?$)"
_UTF_8 = ("utf-8", "utf-8-sig")
_ENCODINGS = (*_UTF_8, "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_LINES = 200
_LINE_BYTES = 1 << 15  # of each line that DuckDB is shown
_MAY_LACK = (0, 1, 2)  # columns: to predict, a file needs no label and no sample weight
_HEADER_CANDIDATES = 8
_FIRST_LINES = {
    Job.Input.JSON_LINES: rb'\s*\{\s*("|\}|$)',
    Job.Input.LIBSVM: rb"\s*([-+.\w]+\s+)?(qid:\d+\s+)?\d+(:\d+)?:[-+.\deE]+(\s+\d+:|\s*(#|$))",
}


def find_layout(
    path: AnyPath, expected: Job.Input, given: Collection[str], names: Sequence[str]
) -> Job.Input:
    """The file's encoding, format, separator and rows above the header.

    Args:
        expected: The layout to start from.
        given: The fields of it that the user has set for this file, and that stay.
        names: Columns that the file has, by which its header is known.
    """
    layout = Job.Input()
    layout.CopyFrom(expected)
    source = Source(path, layout)
    if not _is_text(source):
        return layout
    with formats.explained(path):
        if "encoding" not in given:
            found = _detect_encoding(path)
            # Older encodings cannot be told apart, so one that the job names is believed.
            is_old = found in (None, "cp1252") and not _is_unicode(expected.encoding)
            layout.encoding = expected.encoding if is_old else "" if found in (None, *_UTF_8) else found
        lines = next((block.text for block in streams.text_blocks(source)), b"").splitlines()[:_LINES]
        if "separator" not in given:
            layout.format = _format_of(lines, layout)
        if formats.reader_of(source) is delimited.read:
            layout.format = Job.Input.DELIMITED
            if lines:
                _find_table(source, lines, given, names)
    return layout


def find_shared_layout(
    paths: Sequence[AnyPath], expected: Job.Input, given: Collection[str], names: Sequence[str]
) -> Job.Input:
    """The layout of the first text file, in the encoding of the first that is not plain ASCII."""
    texts = [path for path in paths if _is_text(Source(path, expected))]
    layout = find_layout((texts or paths)[0], expected, given, names)
    if "encoding" not in given and not layout.encoding:
        found = next(filter(None, map(_detect_encoding, texts)), "")
        layout.encoding = "" if found in _UTF_8 else found
    return layout


def find_summary_row(source: Source) -> str:
    """The word, such as Total, that starts the last row of delimited text and none before it, or no text."""
    with formats.explained(source.path):
        if formats.reader_of(source) is not delimited.read:
            return ""
        lines = streams.last_lines(source, _LINES)
    dialect = Dialect.of(source)
    rows = (dialect.cells(dialect.simplified(line), _HEADER_CANDIDATES) for line in lines)
    firsts = [next(filter(None, cells)) for cells in rows if any(cells)]
    is_summary = len(firsts) > 3 and re.match(TOTAL, firsts[-1]) and firsts.count(firsts[-1]) == 1
    return firsts[-1] if is_summary else ""


def check_encoding(source: Source) -> None:
    """Refuse UTF-8 in a file that should have an older encoding, in which it would read as other ids."""
    path, encoding = source.path, source.layout.encoding
    if not _is_unicode(encoding) and _is_text(source) and _detect_encoding(path) in _UTF_8:
        advice = "remove that or, if other files need it, save all in one encoding"
        raise JobError(f"{path}: this is UTF-8, but input.encoding is {encoding}; {advice}")


def adapt_decimal_marks(source: Source, names: Sequence[str], numeric: Sequence[str]) -> None:
    """Give the layout the decimal marks that the `numeric` columns show, if any is not what it expects."""
    chunk = next(formats.read_chunks(source, names), None)
    columns = [chunk.column(name) for name in numeric] if chunk else []
    marks = {
        c.name: shown_decimal_mark(c.values)
        for c in columns
        if is_text(c.values) and not c.spelling.time_format
    }
    commas = {name: mark == "," for name, mark in marks.items() if mark}
    if any(commas[column.name] != uses_decimal_comma(column) for column in columns if column.name in commas):
        source.layout.decimal_comma = 2 * sum(commas.values()) > len(commas)
        for name in marks:
            source.layout.spellings[name].decimal_comma = commas.get(name, source.layout.decimal_comma)


def _is_text(source: Source) -> bool:
    with formats.explained(source.path):
        return formats.reader_of(source) in formats.TEXT_READERS.values()


def _is_unicode(encoding: str) -> bool:
    return codecs.lookup(encoding or "utf-8").name.startswith("utf-")


def _detect_encoding(path: AnyPath) -> str | None:
    """The encoding of the first bytes that are not plain ASCII. None if there are none, or no text."""
    with formats.explained(path), streams.opened(path) as stream:
        blocks = iter(lambda: stream.content.read(streams.BLOCK_BYTES), b"")
        block = next((block for block in blocks if not block.isascii() or b"\0" in block[:4]), b"")
        if not (first := re.search(rb"[\0\x80-\xff]", block)):
            return None
        telling = block[max(first.start() - 1000, 0) // 4 * 4 :] + stream.content.read(4096)
    return chardet.detect(telling, include_encodings=_ENCODINGS, compat_names=False)["encoding"]


def _format_of(lines: list[bytes], layout: Job.Input) -> Job.Input.Format:
    # A libsvm row may be a label alone.
    first = next((line for line in lines if not re.fullmatch(rb"\s*([-+.\d]*\s*|#.*)", line)), b"")
    for kind, pattern in _FIRST_LINES.items():
        if re.match(pattern, first) and not (kind == Job.Input.LIBSVM and layout.columns):
            return kind
    return Job.Input.DELIMITED


def _find_table(source: Source, lines: list[bytes], given: Collection[str], names: Sequence[str]) -> None:
    """Set the layout's separator, `skip_rows` and `columns`."""
    layout = source.layout

    def dialects(start: int) -> list[Dialect]:
        """The expected one, and the one that the lines show from `start` on."""
        found = [] if "separator" in given else [_sniff_separator(lines[start:], layout.quotes)]
        return [Dialect.of(source), *(Dialect(separator, layout.quotes) for separator in found)]

    first = layout.skip_rows if "skip_rows" in given else 0
    filled = {index: line for index, line in enumerate(lines) if index >= first and _is_filled(line, layout)}
    if header := _find_header(filled, layout, names, dialects):
        position, dialect = header
        layout.separator = dialect.separator
        layout.skip_rows = max([first, *(index + 1 for index in filled if index < position)])
        if "columns" not in given:
            rows = (_cells(line, dialect) for index, line in filled.items() if index >= position)
            layout.columns[:] = _with_unnamed_column(*itertools.islice(rows, 20))
    elif filled:
        start = next((index for index in filled if index >= layout.skip_rows), max(filled))
        options, spaces = dialects(start), [Dialect(" ", layout.quotes)] * ("separator" not in given)
        widths = [len(layout.columns) - lacking for lacking in _MAY_LACK]
        fitting = (d for width in widths for d in options + spaces if len(_cells(lines[start], d)) == width)
        dialect = next(fitting, options[-1])
        layout.separator = dialect.separator
        if layout.skip_rows > min(filled) and _starts_with_data(source, filled, dialect):
            layout.skip_rows = 0


def _find_header(
    filled: dict[int, bytes],
    layout: Job.Input,
    names: Sequence[str],
    dialects: Callable[[int], list[Dialect]],
) -> tuple[int, Dialect] | None:
    """The index of the line that names the columns best, and the dialect in which it does."""
    wanted, some_names = set(map(folded, names)), list(map(folded, names[:_HEADER_CANDIDATES]))
    mentions = (i for i, line in filled.items() if any(name in folded(line.decode()) for name in some_names))
    best, header = (0, 0), None
    for index in itertools.islice(mentions, _HEADER_CANDIDATES):
        for dialect in dialects(index):
            cells = _cells(filled[index], dialect)
            # A title may name a column too, but fills fewer cells. Row numbers often have no name.
            score = len(wanted & set(map(folded, cells))), min(sum(map(bool, cells)) + 1, len(cells))
            is_renamed = layout.columns and index < layout.skip_rows and score[0] < len(wanted)
            above = (_cells(line, dialect) for i, line in filled.items() if layout.skip_rows <= i < index)
            follows_data = any(_fits_columns(row, layout) for row in above)
            if score > best and delimited.is_header(cells, names) and not (is_renamed or follows_data):
                best, header = score, (index, dialect)
    return header


def _fits_columns(cells: list[str], layout: Job.Input) -> bool:
    """Whether a row may be data under the layout's `columns`, with or without the label and the weight."""
    return len(layout.columns) - len(cells) in _MAY_LACK and 2 * sum(map(bool, cells)) > len(cells)


def _with_unnamed_column(header: list[str], *rows: list[str]) -> list[str]:
    """All the names, if each row has one more cell than the header: an empty last one, or R's row name."""
    if not rows or any(len(row) != len(header) + 1 for row in rows):
        return []
    if not any(row[-1] for row in rows):
        return [*header, ""]
    return ["", *header] if len({row[0] for row in rows}) == len(rows) > 5 else []


def _is_filled(line: bytes, layout: Job.Input) -> bool:
    return bool(line.strip()) and not (layout.comment and line.lstrip().startswith(layout.comment.encode()))


def _cells(line: bytes, dialect: Dialect) -> list[str]:
    return dialect.cells(dialect.simplified(line), delimited.MOST_COLUMNS + 1)


def _sniff_separator(lines: list[bytes], quotes: int) -> str:
    """The separator of lines that start at the top of a table."""
    if re.fullmatch(rb"[^:,;\t]*(::[^:]*)+", lines[0]):  # MovieLens's, which DuckDB does not try
        return "::"
    enough = max(2, 8 * _LINE_BYTES // (len(lines[0]) + 1))
    shown = [line[:_LINE_BYTES].decode(errors="ignore").encode() for line in lines[:enough]]
    quote = "" if quotes == Job.Input.LITERAL else '"'
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
    with tempfile.NamedTemporaryFile() as file, duckdb.connect(config=offline) as database:  # type: ignore[arg-type]
        Path(file.name).write_bytes(b"\n".join(shown) + b"\n")
        # A malformed row must not spoil the guess: the reader names it later.
        options = "quote=$2, escape=$2, comment='', all_varchar=true, ignore_errors=true"
        query = f"SELECT Delimiter FROM sniff_csv($1, {options})"
        try:
            return database.execute(query, [file.name, quote]).fetchall()[0][0]
        except duckdb.Error:
            return ","


def _starts_with_data(source: Source, filled: dict[int, bytes], dialect: Dialect) -> bool:
    """Whether the first row is like the rest, in a file that has no header and whose job skips rows."""

    def kind(cell: str) -> tuple[bool, bool]:
        return bool(re.search(r"\d", cell)), bool(re.search(r"[^\W\d]", cell))

    first, *others = (_cells(line, dialect) for line in filled.values())
    if not _fits_columns(first, source.layout):
        return False
    kinds = {(position, kind(cell)) for row in others for position, cell in enumerate(row)}
    if others and any(cell and (position, kind(cell)) not in kinds for position, cell in enumerate(first)):
        return False
    if not any(kind(cell) == (True, False) for cell in first):
        advice = f"pass --skip-rows 0 or --skip-rows {source.layout.skip_rows}"
        raise source.error(min(filled) + 1, f"it looks like data, but the job skips it; {advice}")
    return True
