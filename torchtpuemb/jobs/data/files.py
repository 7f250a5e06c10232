"""Stream delimited text and Parquet as chunks of named columns that know where their rows came from."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from torchtpuemb.jobs.errors import JobError
from torchtpuemb.proto.job_pb2 import Job

_BLOCK_BYTES = 2 << 20
_PARQUET_CHUNK_ROWS = 16384
_QUOTED_AFTER_SPACE = r'^\s+"(.*)"\s*$'
_UNREADABLE = (".zip", ".xz", ".7z", ".tar", ".tgz", ".xls", ".xlsx")


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file. Text has no spaces around it, and a missing value is null."""

    path: Path
    row_numbers: np.ndarray  # from 1, counting the header and blank rows, as an editor or spreadsheet does
    columns: dict[str, pa.Array]
    parsed: dict[str, np.ndarray] = field(default_factory=dict, init=False)  # columns read as numbers so far

    def __len__(self) -> int:
        return len(self.row_numbers)

    def error(self, index: int, column: str, problem: str) -> JobError:
        return JobError(f"{self.path}, row {self.row_numbers[index]}, column {column!r}: {problem}")


def read_chunks(
    path: Path, layout: Job.Input, columns: Sequence[str], unused_label: str | None = None
) -> Iterator[Chunk]:
    """Every row of the file, with the given columns under the given spellings.

    Args:
        unused_label: The label's column, when predicting. The file may then lack it although the layout
            lists it, and a row of nothing but separators is a row whose values are all missing.
    """
    with _explained(path):
        yield from _open(path, layout, unused_label).chunks(columns)


def column_names(path: Path, layout: Job.Input) -> list[str]:
    with _explained(path):
        return _open(path, layout).names


def estimate_rows(path: Path, layout: Job.Input) -> int:
    """About how many rows the file has, from its first megabyte. Good enough for a progress bar."""
    with _explained(path):
        return _open(path, layout).estimate_rows()


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def clean(values: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Values of any type, with nulls where the same values in a text file would have them."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        return clean_text(values.cast(pa.string()), missing)
    if missing and (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        texts = pa.array([text.removesuffix(".0") for text in missing])  # Arrow prints -1.0 as -1
        return pc.if_else(pc.is_in(values.cast(pa.string()), texts), None, values)
    return values


def clean_text(values: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Strip the spaces around each text, and make the empty and the `missing` ones null."""
    return _without(pc.utf8_trim_whitespace(values), ["", *missing])


def _without(values: pa.Array, texts: Sequence[str]) -> pa.Array:
    return pc.if_else(pc.is_in(values, pa.array(list(texts), values.type)), None, values)


def _unquoted(values: pa.Array) -> pa.Array:
    """To a CSV parser, a quote that follows a space is an ordinary character."""
    is_quoted = pc.match_substring_regex(values, _QUOTED_AFTER_SPACE)
    if not pc.any(is_quoted).as_py():
        return values
    inside = pc.replace_substring_regex(values, _QUOTED_AFTER_SPACE, r"\1")
    return pc.if_else(is_quoted, pc.replace_substring(inside, '""', '"'), values)


def _open(path: Path, layout: Job.Input, unused_label: str | None = None) -> "_ParquetFile | _TextFile":
    if path.is_dir():
        raise JobError(f"{path}: this is a folder; name the files in it, as in {path / '*.parquet'}")
    if path.suffix.lower() in _UNREADABLE:
        raise JobError(f"{path}: {path.suffix} files cannot be read; unpack it, or save it as CSV or Parquet")
    if not path.is_file():
        raise JobError(f"{path}: {'this is not a regular file' if path.exists() else 'no such file'}")
    return _ParquetFile(path, layout) if is_parquet(path) else _TextFile(path, layout, unused_label)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, pa.ArrowException, csv.Error, OSError) as error:
        is_encoding = isinstance(error, UnicodeError) or "UTF8" in str(error)
        advice = "; name its encoding, such as latin-1, in input.encoding (--encoding)" if is_encoding else ""
        raise JobError(f"{path}: cannot be read: {error}{advice}") from error


def _find_column(path: Path, names: list[str], wanted: str, advice: str = "") -> int:
    """The position of the column with this name, in the same letter case if there is a choice."""
    found = [i for i, name in enumerate(names) if name == wanted] or [
        i for i, name in enumerate(names) if name.strip().casefold() == wanted.casefold()
    ]
    if len(found) > 1:
        raise JobError(f"{path}: {len(found)} columns are named {wanted!r}; rename all but one")
    if not found:
        listed = ", ".join(repr(name[:60]) for name in names[:12]) + (", ..." if len(names) > 12 else "")
        raise JobError(f"{path}: there is no column {wanted!r} among {listed}{advice}")
    return found[0]


class _ParquetFile:
    def __init__(self, path: Path, layout: Job.Input) -> None:
        self.path, self.layout = path, layout
        # Unbuffered, a row group is read whole, and a file may be a single row group.
        self.file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        self.names: list[str] = self.file.schema_arrow.names

    def estimate_rows(self) -> int:
        return self.file.metadata.num_rows

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        stored = {column: self.names[_find_column(self.path, self.names, column)] for column in columns}
        first = 1
        for batch in self.file.iter_batches(_PARQUET_CHUNK_ROWS, columns=sorted(set(stored.values()))):
            values = {column: clean(batch[name], self.layout.missing) for column, name in stored.items()}
            yield Chunk(self.path, np.arange(first, first + len(batch)), values)
            first += len(batch)


class _TextFile:
    def __init__(self, path: Path, layout: Job.Input, unused_label: str | None) -> None:
        self.path, self.layout, self.unused_label = path, layout, unused_label
        self.separator = layout.separator or ("\t" if ".tsv" in map(str.lower, path.suffixes) else ",")
        self.quoted = layout.quotes != Job.Input.LITERAL
        self.names, self.rows_above_data = self._read_header()
        self._skipped: list[int] = []  # rows that the parser was told to pass over, not yet counted
        self._malformed: pyarrow.csv.InvalidRow | None = None
        self._second_reading = self._numbered_rows()

    def _numbered_rows(self) -> Iterator[tuple[int, list[str]]]:
        """The slow way to read, for what Arrow does not tell."""
        encoding = self.layout.encoding or "utf-8-sig"
        with io.TextIOWrapper(pa.input_stream(self.path), encoding, newline="") as text:
            quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
            yield from enumerate(csv.reader(text, delimiter=self.separator, quoting=quoting), 1)  # type: ignore[arg-type]

    def _read_header(self) -> tuple[list[str], int]:
        declared = list(self.layout.columns)
        for number, row in self._numbered_rows():
            if self._is_not_data(number, self.separator.join(row)):
                continue
            cells = _unquoted(pa.array(row)).to_pylist() if self.quoted else row
            names = [name.strip() for name in cells]
            if self.unused_label and len(names) == len(declared) - 1:
                del declared[_find_column(self.path, declared, self.unused_label)]
            if not declared or list(map(str.casefold, names)) == list(map(str.casefold, declared)):
                return declared or names, number
            return declared, self.layout.skip_rows
        skipped = " but for the rows that are skipped" if self.layout.skip_rows or self.layout.comment else ""
        raise JobError(f"{self.path}: the file is empty{skipped}")

    def _is_not_data(self, number: int, text: str) -> bool:
        is_comment = bool(self.layout.comment) and text.lstrip().startswith(self.layout.comment)
        return number <= self.layout.skip_rows or is_comment or not text.replace(self.separator, "").strip()

    def estimate_rows(self) -> int:
        with pa.OSFile(str(self.path)) as stored:
            codec = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}.get(self.path.suffix)
            stream = pa.input_stream(stored, compression=codec)
            lines = stream.read(1 << 20).count(b"\n")
            return max(round(lines * stored.size() / stored.tell()) - self.rows_above_data, 1)

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        advice = (
            " (input.columns)"
            if self.layout.columns
            else f" (row {self.rows_above_data}); if that is not the header split at its separators, "
            "set separator, skip_rows or columns in the job's input (--separator, --skip-rows, --columns)"
        )
        positions = {column: _find_column(self.path, self.names, column, advice) for column in columns}
        next_row = 1
        for batch in self._parse():
            if not len(batch):
                continue
            numbers = np.arange(next_row, next_row + len(batch) + len(self._skipped))
            numbers = numbers[~np.isin(numbers, self._skipped)][: len(batch)]
            next_row = numbers[-1] + 1
            self._skipped = [number for number in self._skipped if number >= next_row]
            if not (is_data := self._data_rows(batch, numbers)).all():
                batch, numbers = batch.filter(is_data), numbers[is_data]
            if not len(batch):
                continue
            values = [self._clean(*named, numbers) for named in zip(self.names, batch.columns, strict=True)]
            yield Chunk(self.path, numbers, {column: values[i] for column, i in positions.items()})

    def _parse(self) -> Iterator[pa.RecordBatch]:
        """All rows as text. Blank ones are kept so that the others can be numbered."""
        names = [str(position) for position in range(len(self.names))]
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,  # with threads, a malformed row has no number
            block_size=_BLOCK_BYTES,
            column_names=names,
            encoding=self.layout.encoding or "utf8",
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.separator,
            quote_char='"' if self.quoted else False,
            newlines_in_values=self.layout.quotes == Job.Input.MULTILINE,
            ignore_empty_lines=False,
            invalid_row_handler=self._on_wrong_length,
        )
        converting = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            strings_can_be_null=True,
            null_values=[""],  # not the layout's missing texts: a row of those is not blank
        )
        try:
            with pyarrow.csv.open_csv(self.path, reading, parsing, converting) as reader:
                yield from reader
        except pa.ArrowInvalid:
            if self._malformed is None:
                raise
            raise self._length_error(self._malformed) from None

    def _on_wrong_length(self, row: pyarrow.csv.InvalidRow) -> str:
        if row.number <= self.rows_above_data or self._is_not_data(row.number, row.text):
            self._skipped.append(row.number)
            return "skip"
        self._malformed = row
        return "error"

    def _length_error(self, row: pyarrow.csv.InvalidRow) -> JobError:
        found, expected = row.actual_columns, row.expected_columns
        place = f"column {self.names[found]!r}" if found < expected else f"after column {self.names[-1]!r}"
        return JobError(
            f"{self.path}, row {row.number}, {place}: expected {expected} values separated by "
            f"{self.separator!r} but found {found} in {row.text[:60]!r}; mend the row, or the job's input"
        )

    def _data_rows(self, batch: pa.RecordBatch, numbers: np.ndarray) -> np.ndarray:
        is_data = numbers > self.rows_above_data
        if self.layout.comment:
            comments = pc.starts_with(pc.utf8_ltrim_whitespace(batch[0]), self.layout.comment)
            is_data &= ~comments.fill_null(False).to_numpy(zero_copy_only=False)
        blank = np.arange(len(batch))
        for values in batch.columns:
            if len(blank):
                blank = blank[clean_text(values.take(blank), ()).is_null().to_numpy(zero_copy_only=False)]
        if self.unused_label:
            blank = blank[[not self._has_every_cell(number) for number in numbers[blank]]]
        is_data[blank] = False
        return is_data

    def _has_every_cell(self, number: int) -> bool:
        """Arrow reads an empty line just as it reads a row of empty cells. Ask in the order of the rows."""
        return next(len(row) for found, row in self._second_reading if found == number) == len(self.names)

    def _clean(self, name: str, values: pa.Array, numbers: np.ndarray) -> pa.Array:
        # Most columns of a click log are printable ASCII without spaces, which one vector pass can tell.
        if np.frombuffer(values.buffers()[2] or b"", np.int8).min(initial=127) > ord(" "):
            return _without(values, self.layout.missing) if self.layout.missing else values
        if self.layout.quotes == Job.Input.ONE_LINE:
            index = pc.index(pc.match_substring_regex(values, "[\r\n]"), True).as_py()
            if index >= 0:
                raise Chunk(self.path, numbers, {}).error(
                    index,
                    name,
                    "a quote is not closed on its line; close it, or set input.quotes (--quotes) to "
                    "MULTILINE (values hold line breaks) or LITERAL (quotes are ordinary characters)",
                )
        return clean_text(_unquoted(values) if self.quoted else values, self.layout.missing)
