"""Keep two commands from training into one folder."""

import contextlib
import fcntl
import os
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from torchtpuemb._paths import AnyPath, check_writable, names_in, reaching, remove_file
from torchtpuemb.checkpoint.committing import opened
from torchtpuemb.jobs.errors import JobError

_RENEWAL_SECONDS = 30
_LAPSE_SECONDS = 4 * _RENEWAL_SECONDS
_PREFIX, _SUFFIX = ".torchtpuemb-", ".claim"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make a local folder, and lock it until this process lets go or ends."""
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise JobError(f"{folder} cannot be written to; choose another --out")
    with opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(f"another command is training into {folder}; choose another --out") from None
        yield


class Claim:
    """A file that says which command trains into a remote folder, and when it was last alive.

    A store has no lock, and a machine that is taken away cannot give one back. So a command may take over,
    by removing the other's claim, and each checks before it writes that its own is the only one.
    """

    def __init__(self, folder: AnyPath) -> None:
        self._folder, self._name = folder, f"{_PREFIX}{secrets.token_hex(8)}{_SUFFIX}"

    @contextlib.contextmanager
    def held(self, takes_over: bool) -> Iterator[None]:
        """Unless it `takes_over`, it gives way to a claim that has not lapsed."""
        check_writable(self._folder)
        earlier = [self._folder / name for name in self._claims()]
        with reaching(self._folder):
            renewals = [] if takes_over else [float(path.read_text() or 0) for path in earlier]
        if (age := time.time() - max(renewals, default=0)) < _LAPSE_SECONDS:
            raise JobError(
                f"another command is training into {self._folder}, or was {max(age, 0):.0f} seconds ago; "
                "choose another --out, or pass --overwrite"
            )
        self._renew()
        ended = threading.Event()
        renewing = threading.Thread(target=self._renew_until, args=[ended], daemon=True)
        renewing.start()
        try:
            for path in earlier:
                remove_file(path)
            self.check()
            yield
        finally:
            ended.set()
            renewing.join()
            with contextlib.suppress(OSError):  # then it lapses
                remove_file(self._folder / self._name)

    def check(self) -> None:
        if self._claims() != [self._name]:
            raise JobError(f"another command has taken over {self._folder}, so this one saves nothing more")

    def _claims(self) -> list[str]:
        return [
            name for name in names_in(self._folder) if name.startswith(_PREFIX) and name.endswith(_SUFFIX)
        ]

    def _renew(self) -> None:
        with reaching(self._folder):
            (self._folder / self._name).write_text(repr(time.time()))

    def _renew_until(self, ended: threading.Event) -> None:
        while not ended.wait(_RENEWAL_SECONDS):
            # The next save reports what is still wrong by then.
            with contextlib.suppress(OSError, JobError):
                self.check()
                self._renew()
