"""Work that goes on beside a block of a test or a measurement."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def alongside(work: Callable[[Event], T]) -> Iterator[Future[T]]:
    """Runs `work` on a thread. Its event is set when the block ends, and its error is raised then."""
    stop = Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work, stop)
        try:
            yield running
        finally:
            stop.set()
        running.result()
