"""What BigQuery says to one call, on either API, and what a probe makes of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

# These say that the service is in trouble, and nothing about the question.
TROUBLE = (
    "UNAVAILABLE",
    "DEADLINE_EXCEEDED",
    "INTERNAL",
    "RESOURCE_EXHAUSTED",
    "UNAUTHENTICATED",
    "401",
    "429",
    "5",
)


@dataclass(frozen=True)
class Answer:
    """`code` is OK, a gRPC status or an HTTP status. `reason` is the StorageError or REST's reason."""

    code: str = "OK"
    reason: str = ""
    message: str = ""
    row_errors: Mapping[int, str] = field(default_factory=dict)
    value: Any = None

    def __str__(self) -> str:
        return f"{self.code} {self.reason}".strip()

    @property
    def ok(self) -> bool:
        return self.code == "OK"

    @property
    def is_closed(self) -> bool:
        """Whether the sidecar takes a stream for gone, as `is_closed` in sidecar/core/src/failure.rs does."""
        codes = ("NOT_FOUND", "INVALID_ARGUMENT", "FAILED_PRECONDITION", "UNIMPLEMENTED")
        return self.code in codes or self.reason in (
            "STREAM_FINALIZED",
            "STREAM_NOT_FOUND",
            "TABLE_NOT_FOUND",
        )


class Refused(Exception):
    """A call has failed. Unless a probe expects that, its question stays open."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(str(answer))
        self.answer = answer


def attempt(call: Callable[[], object]) -> Answer:
    """Makes a call whose refusal would answer the question."""
    try:
        return Answer(value=call())
    except Refused as refused:
        if refused.answer.code.startswith(TROUBLE):
            raise
        return refused.answer


@dataclass(frozen=True)
class Finding:
    """`handled` is None if the question was not probed. Google's own words go only in `quote`, which is scrubbed."""

    observed: str
    handled: bool | None
    quote: str = ""

    @staticmethod
    def of(answer: Answer, handled: bool) -> "Finding":
        return Finding(str(answer), handled, "" if handled else answer.message)
