"""The reader of delimited text, such as CSV."""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchtpuemb.jobs.data.chunk import Chunk, Source, folded, require_columns
from torchtpuemb.jobs.data.column import as_mask, clean_text, is_printable_ascii, matches
from torchtpuemb.jobs.data.formats import streams, unreadable
from torchtpuemb.jobs.data.formats.dialect import Dialect
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.proto.job_pb2 import Job

MOST_COLUMNS = 100_000
_QUOTED_AFTER_SPACE = r'^\s+"(.*)"\s*$'
_UNCLOSED = (
    "a quote is not closed on its line; close it, or set input.quotes (--quotes) to "
    "MULTILINE (values hold line breaks) or LITERAL (quotes are ordinary characters)"
)


def read(source: Source, columns: Sequence[str] | None) -> Iterator[Chunk]:
    return _File(source).chunks(columns)


def is_header(cells: Sequence[str], names: Sequence[str]) -> bool:
    """Whether a row names at least half of the columns that it could. Numbers name none."""
    named = set(map(folded, cells)) & {folded(name) for name in names if re.search(r"[^\d.-]", name)}
    return 2 * len(named) >= max(min(len(cells), len(names)), 1)


class _File:
    """One reading of a file, from its top."""

    def __init__(self, source: Source) -> None:
        self.source, self.layout, self.dialect = source, source.layout, Dialect.of(source)
        self.names: list[str] = []
        self.next_row = 1

    def chunks(self, columns: Sequence[str] | None) -> Iterator[Chunk]:
        blocks = self._blocks()
        first, progress = self._read_header(blocks, columns)
        advice = (
            " (input.columns)"
            if self.names == self.layout.columns
            else f" (row {self.next_row - 1}); if that is not the header split at its separators, "
            "set separator, skip_rows or columns in the job's input (--separator, --skip-rows, --columns)"
        )
        positions = require_columns(self.source.path, self.names, columns, advice)
        for text, read in itertools.chain([(first, progress)], blocks):
            if text:
                yield self._chunk(text, positions, read)

    def _blocks(self) -> Iterator[tuple[bytes, float]]:
        """Whole rows, with a separator of one byte, and the share of the file that has been read."""
        rest = b""
        for block in streams.text_blocks(self.source):
            text = rest + self.dialect.simplified(block.text)
            end = self.dialect.end_of_rows(text)
            yield text[:end], block.progress
            if len(rest := text[end:]) > streams.LONGEST_ROW:
                raise streams.too_long(self.source, self.next_row, "; perhaps a quote is not closed")
        if rest:
            raise self.source.error(self.next_row, "a quote is not closed before the end of the file")

    def _read_header(
        self, blocks: Iterator[tuple[bytes, float]], columns: Sequence[str] | None
    ) -> tuple[bytes, float]:
        """Find the columns' names, and return what is left of the block in which the data starts."""
        for text, progress in blocks:
            for row in self.dialect.rows(text):
                if self.next_row > self.layout.skip_rows and not self._is_not_data(row[0].decode()):
                    if row[0].count(b"\0") > len(row[0]) // 4:
                        raise self._not_text(text)
                    has_header = self._name_columns(self.dialect.cells(row[0], MOST_COLUMNS + 1), columns)
                    self.next_row += has_header
                    return text[row.end() if has_header else row.start() :], progress
                self.next_row += 1
        skipped = " but for the rows that are skipped" if self.layout.skip_rows or self.layout.comment else ""
        raise JobError(f"{self.source.path}: the file is empty{skipped}")

    def _not_text(self, text: bytes) -> JobError:
        if b"\0\0" in text:
            return unreadable.binary_error(self.source.path)
        return self.source.error(self.next_row, "this looks like UTF-16; set input.encoding (--encoding)")

    def _name_columns(self, cells: list[str], columns: Sequence[str] | None) -> bool:
        """Take the names from the layout or from the first row, and return whether that is a header."""
        if len(cells) > MOST_COLUMNS:
            raise self.source.error(self.next_row, f"it has more than the limit of {MOST_COLUMNS:,} columns")
        declared = list(self.layout.columns)
        needless = [name for name in (self.source.unused_label, self.source.unused_weight) if name]
        lacking, is_ambiguous = len(declared) - len(cells), False
        if 0 < lacking <= len(needless):
            places = sorted(require_columns(self.source.path, declared, needless).values())
            is_ambiguous = lacking < len(places) and places[1] - places[0] > 1
            declared = [name for place, name in enumerate(declared) if place not in places[:lacking]]
        is_declared = list(map(folded, cells)) in (
            [*map(folded, declared)],
            [folded(n) for n in declared if n],
        )
        has_header = is_declared or not declared or is_header(cells, columns or declared)
        if is_ambiguous and not has_header:
            raise self.source.error(
                self.next_row,
                f"it lacks one column, which may be {needless[0]!r} or {needless[1]!r}; "
                "name those that it has in --columns",
            )
        self.names = cells if has_header and not is_declared else declared
        return has_header

    def _is_not_data(self, row: str) -> bool:
        first = next(filter(None, map(str.strip, row.split(self.dialect.byte))), "")
        is_comment = bool(self.layout.comment) and row.lstrip().startswith(self.layout.comment)
        return is_comment or first in ("", self.layout.summary_row)

    def _chunk(self, text: bytes, positions: dict[str, int], progress: float) -> Chunk:
        first = self.next_row
        arrays, numbers = self._parse(text)
        if not (is_data := self._data_rows(arrays, numbers - first, text)).all():
            arrays, numbers = [values.filter(is_data) for values in arrays], numbers[is_data]
        if self.dialect.quotes != Job.Input.LITERAL and b'"' in text:
            arrays = [self._unquoted(*named, numbers) for named in zip(self.names, arrays, strict=True)]
        return Chunk(self.source, numbers, {column: arrays[i] for column, i in positions.items()}, progress)

    def _parse(self, text: bytes) -> tuple[list[pa.Array], np.ndarray]:
        """The block's columns as text, and its rows' numbers. Blank rows are kept, to count them."""
        skipped: list[int] = []
        malformed: list[pyarrow.csv.InvalidRow] = []

        def on_wrong_length(row: pyarrow.csv.InvalidRow) -> str:
            if self._is_not_data(row.text):
                skipped.append(row.number - 1)
                return "skip"
            malformed.append(row)
            return "error"

        names = list(map(str, range(len(self.names))))
        # With threads, a malformed row has no number.
        reading = pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names)
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.dialect.byte,
            quote_char=self.dialect.quotes != Job.Input.LITERAL and '"',
            newlines_in_values=self.dialect.quotes == Job.Input.MULTILINE,
            ignore_empty_lines=False,
            invalid_row_handler=on_wrong_length,
        )
        converting = pyarrow.csv.ConvertOptions(
            check_utf8=False,  # the block was encoded from text
            column_types=dict.fromkeys(names, pa.string()),
            strings_can_be_null=True,
            null_values=[""],  # not the layout's missing texts: a row of those is not blank
        )
        try:
            table = pyarrow.csv.read_csv(pa.BufferReader(text), reading, parsing, converting)
        except pa.ArrowInvalid:
            if not malformed:
                raise
            raise self._length_error(malformed[0]) from None
        numbers = np.arange(len(table) + len(skipped)) + self.next_row
        self.next_row += len(numbers)
        arrays = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
        return arrays, np.delete(numbers, skipped)

    def _length_error(self, row: pyarrow.csv.InvalidRow) -> JobError:
        number, found, expected = self.next_row + row.number - 1, row.actual_columns, row.expected_columns
        if self.dialect.quotes == Job.Input.ONE_LINE and re.search("[\r\n]", row.text):
            return self.source.error(number, _UNCLOSED)
        place = f"column {self.names[found]!r}" if found < expected else f"after column {self.names[-1]!r}"
        shown = row.text[:60].replace(self.dialect.byte, self.dialect.separator)
        return JobError(
            f"{self.source.where(number)}, {place}: expected {expected} values separated by "
            f"{self.dialect.separator!r} but found {found} in {shown!r}; mend the row, or the job's input"
        )

    def _data_rows(self, arrays: list[pa.Array], indices: np.ndarray, text: bytes) -> np.ndarray:
        """Which rows are no comment, summary, blank or header. `indices` count from the block's top."""
        is_data = np.ones(len(indices), bool)
        if self.layout.comment:
            is_data &= ~as_mask(pc.starts_with(pc.utf8_ltrim_whitespace(arrays[0]), self.layout.comment))
        is_data[self._repeated_headers(arrays)] = False
        blank = np.arange(len(indices))
        for values in arrays:
            if not len(blank):
                break
            firsts = clean_text(values.take(blank), ())
            if self.layout.summary_row:
                is_data[blank[as_mask(pc.equal(firsts, self.layout.summary_row))]] = False
            blank = blank[as_mask(firsts.is_null())]
        if self.source.unused_label and len(blank):  # Arrow reads an empty line as a row of empty cells
            is_empty = np.array([not row[0].strip(b"\r\n") for row in self.dialect.rows(text)])
            blank = blank[is_empty[indices[blank]]]
        is_data[blank] = False
        return is_data

    def _repeated_headers(self, arrays: list[pa.Array]) -> list[int]:
        """Files that were joined with `cat` keep theirs. In a single column, the name may be a value."""
        named = [(folded(name), values) for name, values in zip(self.names, arrays, strict=True) if name]
        if len(named) < 2:
            return []
        name, values = named[-1]
        lowered = pc.utf8_lower(pc.utf8_trim(values, ' "'))
        alike = np.flatnonzero(as_mask(pc.is_in(lowered, pa.array([name, self.names[-1].lower()]))))
        return [
            int(index)
            for index in alike
            if all(folded(values[index].as_py() or "").strip('"') == name for name, values in named)
        ]

    def _unquoted(self, name: str, values: pa.Array, numbers: np.ndarray) -> pa.Array:
        if is_printable_ascii(values):
            return values
        if self.dialect.quotes == Job.Input.ONE_LINE and (broken := matches(values, "[\r\n]")).any():
            raise JobError(f"{self.source.where(numbers[broken.argmax()])}, column {name!r}: {_UNCLOSED}")
        if self.dialect.byte != self.dialect.separator:
            values = pc.replace_substring(values, self.dialect.byte, self.dialect.separator)
        # To a CSV parser, a quote that follows a space is an ordinary character.
        if not (is_quoted := matches(values, _QUOTED_AFTER_SPACE)).any():
            return values
        inside = pc.replace_substring_regex(values, _QUOTED_AFTER_SPACE, r"\1")
        return pc.if_else(is_quoted, pc.replace_substring(inside, '""', '"'), values)
