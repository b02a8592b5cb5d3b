"""Probes of committed streams, on which a history's exactly-once delivery rests."""

from harness.write_api import Connection
from probes.answer import Finding, attempt
from probes.dataset import ID
from probes.scratch import Scratch
from probes.writer import append, receive

RACING_APPENDS = 20


def _with_two_rows(scratch: Scratch) -> Connection:
    scratch.dataset.insert(scratch.table, ID)
    return scratch.writer.start_committed(scratch.table)


def repeated_finalize(scratch: Scratch) -> Finding:
    stream = _with_two_rows(scratch).stream
    first = scratch.writer.finalize(stream)
    second = attempt(lambda: scratch.writer.finalize(stream))
    if second.ok:
        return Finding(f"OK; counts {first} and then {second.value} of 2 rows", first == second.value == 2)
    return Finding.of(second, second.is_closed)


def second_connection(scratch: Scratch) -> Finding:
    connection = _with_two_rows(scratch)
    second = attempt(lambda: append(scratch.writer.connect(connection.stream), {"id": 2}, offset=2))
    first = attempt(lambda: append(connection, {"id": 3}, offset=2 + second.ok))
    acknowledged, rows = 2 + second.ok + first.ok, scratch.writer.finalize(connection.stream)
    # The sidecar sends again after any refusal, except that a taken offset means a stranger's rows.
    handled = rows == acknowledged and "ALREADY_EXISTS" not in (first.code, second.code)
    return Finding(
        f"the second: {second}; then the first: {first}; {rows} rows for {acknowledged} acknowledged", handled
    )


def overlapping_append(scratch: Scratch) -> Finding:
    connection = _with_two_rows(scratch)
    answer = attempt(lambda: append(connection, {"id": 1}, {"id": 2}, offset=1))
    added = scratch.writer.finalize(connection.stream) - 2
    return Finding(f"{answer}; {added} rows added", answer.code == "ALREADY_EXISTS" and added == 0)


def append_after_finalize(scratch: Scratch) -> Finding:
    connection = _with_two_rows(scratch)
    scratch.writer.finalize(connection.stream)
    answer = attempt(lambda: append(connection, {"id": 2}, offset=2))
    return Finding.of(answer, answer.is_closed)


def appends_racing_finalize(scratch: Scratch) -> Finding:
    connection = _with_two_rows(scratch)
    for offset in range(2, 2 + RACING_APPENDS):
        connection.send({"id": offset}, offset=offset)
    counted, acknowledged = scratch.writer.finalize(connection.stream), 2
    while acknowledged < 2 + RACING_APPENDS and attempt(lambda: receive(connection)).ok:
        acknowledged += 1
    stored = scratch.count()
    observed = f"{acknowledged} rows acknowledged, {counted} counted, {stored} stored"
    return Finding(observed, acknowledged <= counted == stored)


def missing_stream(scratch: Scratch) -> Finding:
    # A real name with one letter changed, so that it is likely to be well formed.
    name = _with_two_rows(scratch).stream.rpartition("/")[2]
    middle = len(name) // 2
    other = name[:middle] + ("b" if name[middle] == "a" else "a") + name[middle + 1 :]
    stream = scratch.writer.stream(scratch.table, other)
    finalized = attempt(lambda: scratch.writer.finalize(stream))
    appended = attempt(lambda: append(scratch.writer.connect(stream), {"id": 0}, offset=0))
    return Finding(f"finalize: {finalized}; append: {appended}", finalized.is_closed and appended.is_closed)
