"""The kinds of file that people try and that have no reader, each with what to do about it."""

import re

from torchtpuemb._paths import AnyPath
from torchtpuemb.jobs.errors import JobError

FORMATS = "delimited text, Parquet, TFRecords, JSON Lines, libsvm, libFM or libffm"

_UNPACK, _AS_CSV, _AS_PARQUET = "unpack it", "save the table as CSV", "write the table as Parquet"
_KINDS = (
    (
        rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/|mimetype)",
        "a spreadsheet or document",
        _AS_CSV,
    ),
    (rb"\xd0\xcf\x11\xe0", "a spreadsheet or document", _AS_CSV),
    (rb"PK\x03\x04.{26}[\w./-]*\.npy", "a NumPy archive", _AS_PARQUET),
    (rb"PK\x03\x04", "a zip archive", _UNPACK),
    (rb".{257}ustar[\x00 ]", "a tar archive", _UNPACK),
    (rb"\xfd7zXZ\x00", "compressed with xz", _UNPACK),
    (rb"7z\xbc\xaf", "a 7z archive", _UNPACK),
    (rb"Rar!\x1a", "a RAR archive", _UNPACK),
    (rb"PAR1\x15", "a Parquet file that was compressed whole", _UNPACK),
    (rb"\x1f\x8b\x08", "compressed twice", _UNPACK),
    (rb"\x78[\x01\x9c\xda]", "compressed with zlib", "write it with GZIP as the compression, or with none"),
    (rb"ARROW1\x00|FEA1\x00|\xff\xff\xff\xff", "an Arrow or Feather file", _AS_PARQUET),
    (rb"ORC.{0,64}\x00", "an ORC file", _AS_PARQUET),
    (rb"Obj\x01", "an Avro file", _AS_PARQUET),
    (rb"\x89HDF", "an HDF5 file", _AS_PARQUET),
    (rb"\x93NUMPY", "a NumPy array", _AS_PARQUET),
    (rb"\x80[\x02-\x05]", "a pickle", _AS_PARQUET),
    (rb"SQLite format 3\x00", "an SQLite database", _AS_CSV),
    (rb"%PDF-", "a PDF", _AS_CSV),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "an image", f"the data must be {FORMATS}"),
    (rb"(?i:(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html))", "an XML or HTML page", _AS_CSV),
    (rb"(\xef\xbb\xbf)?\s*\[\s*\{", "one JSON array", "write one object on each line, as `jq -c '.[]'` does"),
    (
        rb'\{"[^"]*":\{"0":[^{}]*,"1":[^\n]*\n?\Z',
        "one JSON object of columns",
        'write it with pandas\' to_json(orient="records", lines=True)',
    ),
    (rb"%%MatrixMarket", "a Matrix Market file", "write it as libsvm rows"),
    (rb"(%[^\n]*\n|\s)*+(?i:@relation )", "an ARFF file", _AS_CSV),
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the data with `git lfs pull`"),
)


def refuse_by_kind(path: AnyPath, head: bytes) -> None:
    """Raise an error if the file's first bytes are those of a kind that cannot be read."""
    for pattern, kind, advice in _KINDS:
        if re.match(pattern, head, re.DOTALL):
            raise JobError(f"{path}: this is {kind}, which cannot be read; {advice}")


def binary_error(path: AnyPath) -> JobError:
    return JobError(f"{path}: this is binary data of no known kind; the data must be {FORMATS}")
