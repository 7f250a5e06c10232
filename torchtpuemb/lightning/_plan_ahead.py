"""Prepare batches in a thread while the device works."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

_END = object()


class PlanAhead:
    """An iterable of `prepare(batch)` for each of `batches`, which stays up to `depth` batches ahead.

    Have `prepare` pass the ids through `embeddings.preparer()`. They are then checked and de-duplicated
    during the step before, and stay on the host when Lightning moves the batch. An error is raised at the
    batch that caused it.
    """

    def __init__(self, batches: Iterable[Any], prepare: Callable[[Any], Any], depth: int = 2) -> None:
        if depth < 1:
            raise ValueError(f"depth must be at least 1, got {depth}")
        self.batches, self.prepare, self.depth = batches, prepare, depth

    def __len__(self) -> int:
        if not isinstance(self.batches, Sized):
            raise TypeError("the number of batches is not known")
        return len(self.batches)

    # Lightning looks in these two for a `DistributedSampler` to tell the epoch to.
    @property
    def sampler(self) -> Any:
        return self.batches.sampler  # type: ignore[attr-defined]

    @property
    def batch_sampler(self) -> Any:
        return self.batches.batch_sampler  # type: ignore[attr-defined]

    def __iter__(self) -> Iterator[Any]:
        ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        room, stopped = threading.Semaphore(self.depth), threading.Event()
        batches = iter(self.batches)  # not in the thread: a DataLoader forks its workers here

        def produce() -> None:
            try:
                while room.acquire() and not stopped.is_set():
                    batch = next(batches, _END)
                    if batch is _END:
                        break
                    ready.put((self.prepare(batch), None))
                ready.put((_END, None))
            except BaseException as error:
                ready.put((_END, error))

        thread = threading.Thread(target=produce, name="torchtpuemb-plan-ahead", daemon=True)
        thread.start()
        try:
            while True:
                batch, error = ready.get()
                if error is not None:
                    raise error
                if batch is _END:
                    return
                room.release()
                yield batch
        finally:
            stopped.set()
            room.release()
            thread.join()
