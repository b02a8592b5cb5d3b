"""Messages to and from the emulator: a line of JSON whose `size` says how many bytes follow it."""

import json
import os
import sys
from typing import Any

from trees import Json


class RefusedError(Exception):
    """The emulator would not do as it was asked. It has the reason, and reports that."""


def send(header: Json, data: bytes = b"") -> None:
    sys.stdout.buffer.write(json.dumps({**header, "size": len(data)}).encode() + b"\n")
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def receive() -> tuple[Json, bytes]:
    line = sys.stdin.buffer.readline()
    if not line:
        os._exit(0)
    header = json.loads(line)
    return header, sys.stdin.buffer.read(header["size"])


def ask(what: str, table: Json | None = None, data: bytes = b"", **details: Any) -> tuple[Json, bytes]:
    send({"ask": what, "table": table, **details}, data)
    header, data = receive()
    if header.get("refused"):
        raise RefusedError
    return header, data
