"""One reader for each file format, and the choice between them.

To add a format, write a `Reader`, and name it in `reader_of`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from torchtpuemb._paths import AnyPath
from torchtpuemb.jobs.data.chunk import Chunk, Reader, Source
from torchtpuemb.jobs.data.formats import (
    delimited,
    json_lines,
    libsvm,
    parquet,
    streams,
    tfrecord,
    unreadable,
)
from torchtpuemb.jobs.errors import JobError, listed
from torchtpuemb.jobs.peers import ALONE, Peers
from torchtpuemb.proto.job_pb2 import Job

TEXT_READERS: dict[int, Reader] = {
    Job.Input.DELIMITED: delimited.read,
    Job.Input.JSON_LINES: json_lines.read,
    Job.Input.LIBSVM: libsvm.read,
}
_HEAD_BYTES = 4096


def read_chunks(source: Source, columns: Sequence[str] | None = None) -> Iterator[Chunk]:
    """Every row of the file, with the given columns under the given names, or with all."""
    with explained(source.path):
        yield from filter(len, reader_of(source)(source, columns))


def reader_of(source: Source) -> Reader:
    """The reader that the file's first bytes call for, or else its suffix, or else the layout."""
    path, suffixes = source.path, set(map(str.lower, source.path.suffixes))
    if not path.is_file():
        raise JobError(f"{path}: {'this is not a regular file' if path.exists() else 'no such file'}")
    with streams.opened(path) as stream:
        head = stream.content.read(_HEAD_BYTES)
    if tfrecord.starts_record(head):
        return tfrecord.read
    if parquet.starts_file(head) and not stream.compression:
        return parquet.read
    unreadable.refuse_by_kind(path, head)
    if parquet.has_suffix(path):
        return parquet.read
    if path.suffix.lower() in (".tfrecord", ".tfrecords") or (not head and "tfrecord" in path.name):
        return tfrecord.read
    if suffixes & {".csv", ".tsv"}:
        return delimited.read
    if suffixes & {".jsonl", ".ndjson", ".json"}:
        return json_lines.read
    if suffixes & {".libsvm", ".svm", ".libfm", ".libffm", ".ffm"} and not source.layout.columns:
        return libsvm.read
    return TEXT_READERS[source.layout.format]


def row_groups(source: Source) -> list[int]:
    """The number of rows in each part of the file that can be read alone. Only Parquet has any."""
    with explained(source.path):
        return parquet.row_groups(source) if reader_of(source) is parquet.read else []


def require_occurring(sources: Sequence[Source], columns: Sequence[str], peers: Peers = ALONE) -> None:
    """Where each row names its own columns, a wrong name would read as a value that is always missing.

    Each rank gives its own `sources`.
    """
    absent, last = list(columns), None
    with peers.counting(lambda _: None) as progress:
        for last in (chunk for source in sources for chunk in read_chunks(source, columns)):
            if not (absent := [name for name in absent if name not in last.arrays]):
                break
            progress(0)
    of_ranks = peers.gather((absent, [str(source.path) for source in sources]))
    absent = [name for name in absent if all(name in theirs for theirs, _ in of_ranks)]
    with peers.together():
        if absent and last:
            files = named(list(dict.fromkeys(path for _, paths in of_ranks for path in paths)))
            names = list(next(read_chunks(last.source)).arrays)
            raise JobError(f"{files}: no row has a column {absent[0]!r}; there are {listed(names)}")


def named(paths: Sequence[AnyPath | str]) -> str:
    """The first few files, for a message."""
    return ", ".join(map(str, paths[:3])) + ", ..." * (len(paths) > 3)


@contextmanager
def explained(path: AnyPath) -> Iterator[None]:
    """Turn what Arrow and the system say of a damaged file into an error that names it."""
    try:
        yield
    except (UnicodeError, pa.ArrowException, OSError) as error:
        raise JobError(f"{path}: cannot be read: {error}") from error
