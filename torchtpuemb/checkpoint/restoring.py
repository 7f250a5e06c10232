"""Loading a checkpoint: check that it fits, verify the files, and only then change anything."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchtpuemb._paths import PathOrUrl, as_path
from torchtpuemb.checkpoint import contents, tree
from torchtpuemb.checkpoint.contents import Stateful
from torchtpuemb.checkpoint.fit import Filling, Fit, Loaded
from torchtpuemb.checkpoint.reader import Reader
from torchtpuemb.checkpoint.saved_module import SavedModule
from torchtpuemb.checkpoint.saved_optimizer import SavedOptimizer
from torchtpuemb.distributed.team import Team
from torchtpuemb.nn.holder import QUANTIZATION
from torchtpuemb.table import Quantization
from torchtpuemb.transfer.progress import progress_bar


def load(
    directory: PathOrUrl,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Stateful] | None = None,
    strict: bool = True,
) -> Loaded:
    """Restore what `save` wrote, in place, however it was sharded then and is now. It runs no pickle.

    A checkpoint that is damaged or does not fit raises before any table changes. While a save runs, it gives
    the old checkpoint or the new one. If tables are sharded over processes, every rank must call it.

    Args:
        directory: A path or a URL.
        optimizer: None leaves the saved optimizer unread.
        extra: Any of the objects that were saved, by name. Each rank gets its own back. One that differed
            between the ranks is refused on another number of them.
        strict: If False, take what fits, and leave the rest as it is. Tables may then be new, gone, or of
            another length or capacity.

    Returns:
        What was loaded, and what was not.
    """
    extra = extra or {}
    return with_latest(
        directory,
        contents.team_of(model, extra),
        lambda reader: restore(reader, model, optimizer, extra, strict),
    )


def with_latest[Result](directory: PathOrUrl, team: Team, use: Callable[[Reader], Result]) -> Result:
    """Call `use` on all ranks with the same checkpoint, and again if a later save takes its files away.

    In a bucket, that can happen even while they are being read.
    """
    failed = None
    while True:
        reader = team.read_alike(
            directory, lambda: Reader(as_path(directory)), lambda reader: reader.manifest["files"]
        )
        if failed and failed[0] == reader.manifest["files"]:
            raise failed[1]
        try:
            return use(reader)
        except OSError as error:
            failed = reader.manifest["files"], error


def restore(
    reader: Reader, model: nn.Module, optimizer: Optimizer | None, extra: Mapping[str, Stateful], strict: bool
) -> Loaded:
    """`load` from a checkpoint that is open already, and close it."""
    team, fit = contents.team_of(model, extra), Fit(strict)
    with contextlib.closing(reader):
        with team.together():
            contents.check_arguments(optimizer, extra)
            with _explained(reader):
                matched = _match(reader, model, optimizer, extra, team, fit)
            reader.verify(team.rank, team.size)
        modules = [one for one in matched if isinstance(one, SavedModule)]
        with team.together(), _explained(reader):
            for module in modules:
                module.read_to_check()
        with contextlib.ExitStack() as undo:
            with team.together():
                fillings = [filling for one in matched for filling in one.restore(undo)]
            undo.pop_all()
        with team.together(), progress_bar("Loading", sum(f.local_bytes for f in fillings), team.rank) as bar:
            for filling in fillings:
                filling.run(bar)
        for module in modules:
            module.finish()
    return fit.report


@contextlib.contextmanager
def _explained(reader: Reader) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"the checkpoint in {reader.directory} does not fit: {error}") from None


class _SavedExtra:
    """An object of the user's, and its saved state."""

    def __init__(self, reader: Reader, saved: dict[str, Any], value: Stateful) -> None:
        self._reader, self._value, self._saved = reader, value, saved

    def restore(self, undo: contextlib.ExitStack) -> list[Filling]:
        undo.callback(self._value.load_state_dict, copy.deepcopy(self._value.state_dict()))
        self._value.load_state_dict(tree.decode(self._saved["state"], self._reader.read))
        return []


def _match(
    reader: Reader,
    model: nn.Module,
    optimizer: Optimizer | None,
    extra: Mapping[str, Stateful],
    team: Team,
    fit: Fit,
) -> list[_SavedExtra | SavedModule | SavedOptimizer]:
    """The things to restore, in order: first the user's objects, which cannot be checked beforehand."""
    found: dict[str, tuple[Reader, dict[str, Any]]] = {}
    for name in extra:
        try:
            found[name] = reader.extra(name, team.rank, team.size)
        except ValueError as error:
            fit.skip(f"extra {name!r}", str(error))

    modules, optimizers, objects = [], [], []
    for name, value in extra.items():
        if name in found and isinstance(value, nn.Module):
            own_reader, saved = found.pop(name)
            modules.append(SavedModule(own_reader, saved["state"], value, fit, f"{name}/"))
    trained = _quantization_in_optimizer(reader)
    modules.append(SavedModule(reader, reader.manifest["model"], model, fit, trained=trained))

    for name, value in extra.items():
        if name in found and isinstance(value, Optimizer) and "parameters" in found[name][1]:
            optimizers.append(SavedOptimizer(*found.pop(name), value, model, modules, fit))
    if optimizer is not None and (described := reader.manifest["optimizer"]):
        optimizers.append(SavedOptimizer(reader, described, optimizer, model, modules, fit))
    elif optimizer is not None:
        fit.skip("the optimizer", "it was saved without an optimizer")

    for name, (own_reader, saved) in found.items():
        if difference := _difference(name, saved, extra[name], optimizers, fit.report):
            fit.skip(f"extra {name!r}", difference)
        else:
            objects.append(_SavedExtra(own_reader, saved, extra[name]))
    return [*objects, *modules, *optimizers]


def _difference(
    name: str, saved: dict[str, Any], value: Stateful, optimizers: list[SavedOptimizer], report: Loaded
) -> str | None:
    """What keeps a scheduler or an optimizer from its saved state. They would take any other's."""
    if isinstance(value, LRScheduler | Optimizer) and saved["class"] != type(value).__name__:
        return f"extra {name!r} was a {saved['class']}, not a {type(value).__name__}"
    if isinstance(value, Optimizer) and not report.is_exact:  # of format 1
        return f"extra {name!r} knows its parameters only by position, and the model has changed"
    changed = [one.optimizer for one in optimizers if not one.keeps_groups]
    if isinstance(value, LRScheduler) and any(value.optimizer is other for other in changed):
        return f"the optimizer of extra {name!r} has other param groups"
    return None


def _quantization_in_optimizer(reader: Reader) -> dict[str, Quantization]:
    """The simulated quantization of parameters by name. The first release saved it only here."""
    if (saved := reader.manifest["optimizer"]) is None:
        return {}
    groups = tree.decode(tree.entries(saved["state"])["param_groups"], reader.read)
    return {one["name"]: groups[one["group"]].get(QUANTIZATION) for one in saved["parameters"]}
