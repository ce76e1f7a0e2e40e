"""Running jobs that may crash or hang in native code, which the standard library's pools do not survive."""

import math
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple


class Lost(NamedTuple):
    """In place of a job's result."""

    exit_code: int | None  # None if the job overran, and was ended


def _serve(connection: Connection, prepare: Callable[[], None], function: Callable) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    prepare()
    connection.send(None)
    while True:
        connection.send(function(connection.recv()))


class _Worker:
    def __init__(self, prepare: Callable[[], None], function: Callable) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=_serve, args=(theirs, prepare, function), daemon=True)
        self.process.start()
        theirs.close()
        self.job, self.deadline = None, math.inf  # while it prepares

    def result(self) -> Any:
        if not self.connection.poll():
            return Lost(None)
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return Lost(self.process.exitcode)

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def results_of(
    function: Callable, jobs: Iterable, count: int, patience: float, prepare: Callable[[], None] = lambda: None
) -> Iterator[tuple[Any, Any]]:
    """Each job with its result, as they finish. A job may take `patience` seconds, and none may be None."""
    jobs, workers = iter(jobs), [_Worker(prepare, function) for _ in range(count)]
    try:
        while workers:
            ready = wait([worker.connection for worker in workers], timeout=min(patience, 1))
            for worker in [w for w in workers if w.connection in ready or w.deadline < time.monotonic()]:
                job, result = worker.job, worker.result()
                if job is None and isinstance(result, Lost):
                    raise RuntimeError(f"a worker ended with code {result.exit_code} before its first job")
                if isinstance(result, Lost):
                    worker.end()
                    workers[workers.index(worker)] = _Worker(prepare, function)
                elif (following := next(jobs, None)) is None:
                    worker.end()
                    workers.remove(worker)
                else:
                    worker.job, worker.deadline = following, time.monotonic() + patience
                    worker.connection.send(following)
                if job is not None:
                    yield job, result
    finally:
        for worker in workers:
            worker.end()
