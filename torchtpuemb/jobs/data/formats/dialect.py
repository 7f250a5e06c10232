"""Where the rows and cells of delimited text end, for the little that Arrow's parser does not tell."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from torchtpuemb.jobs.data.chunk import Source
from torchtpuemb.proto.job_pb2 import Job

_QUOTED = r'"(?:[^"]++|"")*+"'


@dataclass(frozen=True)
class Dialect:
    """A separator, and what quotes mean."""

    separator: str
    quotes: int

    @staticmethod
    def of(source: Source) -> "Dialect":
        by_suffix = "\t" if ".tsv" in map(str.lower, source.path.suffixes) else ","
        return Dialect(source.layout.separator or by_suffix, source.layout.quotes)

    @property
    def byte(self) -> str:
        """The separator in simplified text. Arrow splits at one byte only, so `::` gets a stand-in."""
        return self.separator if len(self.separator.encode()) == 1 else "\x01"

    def simplified(self, text: bytes) -> bytes:
        """The text as the other methods take it."""
        return text if self.byte == self.separator else text.replace(self.separator.encode(), b"\x01")

    def rows(self, text: bytes) -> Iterator[re.Match[bytes]]:
        return re.finditer(self._row().encode(), text)

    def end_of_rows(self, text: bytes) -> int:
        """How much of some whole lines is whole rows."""
        if self.quotes != Job.Input.MULTILINE:
            return len(text)
        whole = re.match(f"(?:{self._row()})*+".encode(), text)
        return whole.end() if whole else 0

    def cells(self, row: bytes, most: int | None = None) -> list[str]:
        """The first values of a row, without their quotes and the spaces around them."""
        byte, is_quoted = re.escape(self.byte), self.quotes != Job.Input.LITERAL
        found = re.finditer(f"({f'(?:{_QUOTED})?' * is_quoted}[^{byte}]*+){byte}", row.decode() + self.byte)
        cells = [cell[1].strip() for cell in itertools.islice(found, most)]
        return [
            cell[1:-1].replace('""', '"').strip() if is_quoted and re.fullmatch(_QUOTED, cell) else cell
            for cell in cells
        ]

    def _row(self) -> str:
        byte = re.escape(self.byte)
        cell = rf'(?:{_QUOTED}|(?!"))[^{byte}\r\n]*+'
        content = f"{cell}(?:{byte}{cell})*+" if self.quotes == Job.Input.MULTILINE else r"[^\r\n]*+"
        return rf"(?!\Z){content}(?:\r\n?|\n|\Z)"
