"""Bounded waits that end at once when the run does."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from probes.answer import Answer, Refused, attempt

T = TypeVar("T")
# Some looks are queries, which are billed.
LONGEST_PAUSE_S = 10


class Waiting:
    def __init__(self, limit_s: float) -> None:
        self.limit_s = limit_s
        self.ended = threading.Event()

    def poll(self, look: Callable[[], T], is_final: Callable[[T], bool], limit_s: float | None = None) -> T:
        """Returns the first value that is final, or else the last one within the limit."""
        started = monotonic()
        while not is_final(value := look()):
            waited = monotonic() - started
            left = (self.limit_s if limit_s is None else limit_s) - waited
            if left <= 0:
                break
            if self.ended.wait(min(max(waited / 3, 0.1), LONGEST_PAUSE_S, left)):
                raise InterruptedError
        return value

    def retry(
        self, call: Callable[[], T], may_pass: Callable[[Answer], bool], limit_s: float | None = None
    ) -> T:
        """Repeats a call for as long as it is refused in a way that may pass."""
        answer = self.poll(lambda: attempt(call), lambda answer: answer.ok or not may_pass(answer), limit_s)
        if not answer.ok:
            raise Refused(answer)
        value: T = answer.value
        return value
