"""Waiting for a condition."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def until(condition: Callable[[], T | None], what: str, timeout: float = 60) -> T:
    """Polls `condition` and returns its first truthy value."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        if waited > timeout:
            raise TimeoutError(f"waited {timeout:g} s for {what}; the last value was {value!r}")
        # Quick conditions are noticed at once, and slow ones are not slowed further by the polling.
        time.sleep(min(max(waited / 10, 0.002), 0.2))
    return value
