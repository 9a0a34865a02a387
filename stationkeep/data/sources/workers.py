"""Reads the batches of a `PyDataset` or a `Sequence` ahead and in order, in threads or processes."""

import collections
import concurrent.futures
import functools
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from stationkeep.data import randomness

_in_worker: Any = None


class Workers:
    def __init__(self, data: Any, workers: int, use_multiprocessing: bool, max_queue_size: int) -> None:
        self._data = data
        self._count = workers
        self._in_processes = use_multiprocessing
        self._ahead = max_queue_size
        self._pool: concurrent.futures.Executor | None = None

    def batches(self, indices: Iterable[int], seed: list[int]) -> Iterator[Any]:
        """Returns the batches at `indices`. Each call starts new workers, which see what `on_epoch_end` changed."""
        self.close()
        if self._in_processes and self._count > 0:
            handled = {each for each in signal.valid_signals() if callable(signal.getsignal(each))}
            ignored: set[int] = {signal.SIGINT, signal.SIGTERM, *handled}
            ignored.discard(signal.SIGCHLD)
            self._pool = concurrent.futures.ProcessPoolExecutor(
                self._count, None, _start_worker, (self._data, ignored)
            )
            # The signals stay blocked until a new process has set itself to ignore them.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ignored)
            try:
                return self._read_ahead(self._pool, functools.partial(_read_in_worker, seed), iter(indices))
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if self._count > 1:
            self._pool = concurrent.futures.ThreadPoolExecutor(self._count, "stationkeep-input")
            return self._read_ahead(self._pool, self._data.__getitem__, iter(indices))
        return map(self._data.__getitem__, indices)

    def _read_ahead(
        self, pool: concurrent.futures.Executor, read: Any, indices: Iterator[int]
    ) -> Iterator[Any]:
        # The first reads are submitted outside the generator, so that processes are forked from the caller's thread.
        waiting = collections.deque(
            pool.submit(read, i) for i in itertools.islice(indices, max(1, self._ahead))
        )

        def in_order() -> Iterator[Any]:
            while waiting and pool is self._pool:
                waiting.extend(pool.submit(read, index) for index in itertools.islice(indices, 1))
                yield waiting.popleft().result()

        return in_order()

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown(cancel_futures=True)


def _start_worker(data: Any, ignored: set[int]) -> None:
    """Sets up a worker process, which exits when its parent does.

    The worker ignores signals sent to the whole job, so that the run can finish its step and save.
    """
    global _in_worker
    _in_worker = data
    parent = multiprocessing.parent_process()
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ignored)
    assert parent is not None

    def exit_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _read_in_worker(seed: list[int], index: int) -> Any:
    randomness.seed_globals([*seed, index])  # A batch is then the same whichever process reads it.
    return _in_worker[index]
