"""Prepare batches in threads while the device works."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future
from typing import Any

_END = object()


class PlanAhead:
    """An iterable of `prepare(batch)` for each of `batches`, which stays up to `depth` batches ahead.

    Have `prepare` pass the ids through `embeddings.preparer()`. They are then checked and de-duplicated
    during the step before, and stay on the host when Lightning moves the batch. Batches keep their order, and
    an error is raised at the batch that caused it.

    Args:
        threads: How many batches are prepared at once. With several, `prepare` must be safe for threads, as
            a preparer is, and `batches` must not fill the same memory again. `depth` is at least this.
    """

    def __init__(
        self, batches: Iterable[Any], prepare: Callable[[Any], Any], depth: int = 2, *, threads: int = 1
    ) -> None:
        if depth < 1 or threads < 1:
            raise ValueError(f"depth and threads must be at least 1, got {depth} and {threads}")
        self.batches, self.prepare, self.depth, self.threads = batches, prepare, max(depth, threads), threads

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
        coming: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()  # in the order of the batches
        room, reading, stopped = threading.Semaphore(self.depth), threading.Lock(), threading.Event()
        # Not in a thread: a DataLoader forks its workers here. A generator stays at its end.
        batches = (batch for batch in iter(self.batches))

        def produce() -> None:
            while room.acquire() and not stopped.is_set():
                result: Future[Any] = Future()
                try:
                    with reading:
                        coming.put(result)
                        batch = next(batches, _END)
                    result.set_result(batch if batch is _END else self.prepare(batch))
                except BaseException as error:
                    return result.set_exception(error)
                if batch is _END:
                    return

        name = "torchtpuemb-plan-ahead"
        threads = [threading.Thread(target=produce, name=name, daemon=True) for _ in range(self.threads)]
        for thread in threads:
            thread.start()
        try:
            while (batch := coming.get().result()) is not _END:
                room.release()
                yield batch
        finally:
            stopped.set()
            room.release(self.threads)
            for thread in threads:
                thread.join()
