"""Which ranks give the values of each row in a load. All ranks reach the same answer, or the same error."""

import itertools
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from torchtpuemb.distributed.team import Team
from torchtpuemb.init import Array
from torchtpuemb.keys.loading import repeated_id
from torchtpuemb.transfer.catalog import NamedTable
from torchtpuemb.transfer.id_list import IdList
from torchtpuemb.transfer.shards import Shard

Selection = Shard | IdList  # the rows that one rank names
Givers = dict[Selection, list[int]]

_CHECKSUM_ROWS = 4096  # copied at a time, if they are not contiguous


def givers_of(
    team: Team,
    table: NamedTable,
    selections: Sequence[Selection],
    given: Mapping[str, Array] | None,
) -> Givers:
    """The ranks that give each of the ranks' `selections`. It raises unless each row gets one value."""
    gives = team.gather(given is not None)
    givers = {
        named: [rank for rank, own in enumerate(selections) if own == named and gives[rank]]
        for named in _wanted(table, selections, gives)
    }
    is_repeated = given is not None and len(givers.get(selections[team.rank], ())) > 1
    checksums = team.gather({n: _checksum(v) for n, v in given.items()} if given and is_repeated else {})
    for named, ranks in givers.items():
        if not ranks:
            raise ValueError(
                f"{table}: the state of {named} is None in every process that holds the table; "
                "None takes another rank's state only if tables are sharded over processes"
            )
        for rank, (name, checksum) in itertools.product(ranks, checksums[ranks[0]].items()):
            if checksums[rank][name] != checksum:
                raise ValueError(
                    f"{table}: ranks {ranks[0]} and {rank} give different {name} for {named}; "
                    "give the state on one rank, and None on the others"
                )
    return givers


def _wanted(table: NamedTable, selections: Sequence[Selection], gives: Sequence[bool]) -> list[Selection]:
    """The distinct selections that have to be loaded, if they have no row in common."""
    lists = dict.fromkeys(named for named in selections if isinstance(named, IdList))
    shards = {rank: named for rank, named in enumerate(selections) if isinstance(named, Shard)}
    if not lists:
        if len({shard._replace(shard_id=0) for shard in shards.values()}) > 1:
            raise ValueError(
                f"{table}: every rank must give the same num_shards and strategy, but they name "
                f"{', '.join(map(str, selections))}"
            )
        return list(dict.fromkeys(selections))
    for rank, shard in shards.items():
        if gives[rank] or shard.num_shards > 1:
            raise ValueError(f"{table}: some ranks give ids=, so rank {rank} cannot load {shard} beside them")
    if (repeated := repeated_id(np.concatenate([named.array for named in lists]))) is not None:
        whose = "the ranks' " if len(lists) > 1 else ""
        raise ValueError(
            f"{table}: {repeated} is in {whose}ids= more than once; a load takes one value for each row"
        )
    return [named for named in lists if len(named.array) or len(lists) == 1]  # a rank may name none


def _checksum(values: Array) -> int:
    checksum = 0
    for start in range(0, len(values), _CHECKSUM_ROWS):
        checksum = zlib.crc32(np.ascontiguousarray(values[start : start + _CHECKSUM_ROWS]).data, checksum)
    return checksum
