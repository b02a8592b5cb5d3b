"""Ways to stop the system at a chosen point, so that a test decides what happens next."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harness import processes
from harness.calendar import DAY_S, restart_ahead
from harness.emulator import Emulator
from harness.postgres import Postgres
from harness.stack import Stack
from harness.wait import until

HANG = {"kind": "hang"}
STORE_AND_HANG = {"kind": "store_and_hang"}
OUTAGE = {"kind": "error", "code": "UNAVAILABLE", "message": "down for the test"}
DENIED = {"kind": "error", "code": "PERMISSION_DENIED", "message": "denied for the test"}

# A request that a test holds must stay held, however slow the machine is.
PATIENT = ["--request-timeout", "600"]
# One copier and about ten ranges for `fill`'s table, so that holding one append holds the copy.
SMALL_RANGES = {"bq_cdc.copy_range_size": "32kB", "bq_cdc.max_copiers": 1}
# Only a session that asks for it waits for the standby, which does not exist.
ABSENT_STANDBY = {"synchronous_standby_names": "absent", "synchronous_commit": "local"}
ROWS = 2000
# A committed stream expires after three.
FOUR_DAYS = 4 * 86_400


def emulator(stack: Stack) -> Emulator:
    assert stack.emulator is not None
    return stack.emulator


def fill(stack: Stack, table: str = "t") -> None:
    # Autovacuum would take locks and write WAL at moments of its own.
    stack.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, v text) WITH (autovacuum_enabled = off)")
    stack.sql(f"INSERT INTO {table} SELECT g, repeat('x', 100) FROM generate_series(1, {ROWS}) g")


# The rows that end the copy of a history.
MARKER = 1


def appended(stack: Stack) -> int:
    """All rows that BigQuery has stored, with those that a mirror has merged."""
    return sum(table["rows"] for table in emulator(stack).stats()["tables"].values())


def wait_for_rows(stack: Stack, table: str, count: int) -> None:
    """For when `wait_for_sync` cannot become true, because something else is held."""
    until(lambda: len(stack.physical(table)) == count, f"{count} rows of {table} in BigQuery")


def wait_for_error(stack: Stack, words: str) -> dict[str, Any]:
    def showing() -> dict[str, Any] | None:
        status = stack.status()
        return status if words in (status["last_error"] or "") else None

    return until(showing, f"bq_cdc.status to say {words!r}")


@contextmanager
def unacknowledged(stack: Stack) -> Iterator[None]:
    """BigQuery stores the next append, which the block brings about, and does not answer."""
    before = appended(stack)
    emulator(stack).inject("append", STORE_AND_HANG)
    yield
    until(lambda: appended(stack) > before, "BigQuery to store the append")


@contextmanager
def held_copy(stack: Stack, after_ranges: int = 3) -> Iterator[None]:
    """Stops the copy that the block starts, until the faults are cleared. Needs `SMALL_RANGES`."""
    emulator(stack).inject("append", HANG, skip=after_ranges)
    yield
    until(lambda: emulator(stack).faults()[-1]["fired"], "the copy to reach the held append")


def waits_for(stack: Stack, pid: int) -> str | None:
    event: str | None = stack.value("SELECT wait_event FROM pg_stat_activity WHERE pid = %s", [pid])
    return event


@contextmanager
def invisible_commit(stack: Stack, statement: str) -> Iterator[None]:
    """Within the block, the commit is in the WAL but no snapshot sees it. Needs `ABSENT_STANDBY`."""
    with stack.pg.connect() as connection:
        pid = connection.info.backend_pid
        connection.execute("SET synchronous_commit = on")
        # Apart from its commit, so that the wait holds no snapshot.
        connection.execute(b"BEGIN; " + statement.encode())
        connection.pgconn.send_query(b"COMMIT")
        until(lambda: waits_for(stack, pid) == "SyncRep", "the commit to wait for the standby")
        try:
            yield
        finally:
            # This ends only the wait. The transaction stays committed.
            stack.sql("SELECT pg_cancel_backend(%s)", [pid])
            while connection.pgconn.get_result():
                pass


@contextmanager
def vacuumed_values(stack: Stack) -> Iterator[None]:
    """Starts the sidecar once the values of `t.big` are gone. Within the block, the stream stops before their update."""
    with stack.pg.connect() as replacing:
        # It is the older transaction, so vacuum removes what it replaces.
        replacing.execute("BEGIN; UPDATE t SET big = 'small'")
        with invisible_commit(stack, "INSERT INTO t VALUES (9)"):
            replacing.execute("COMMIT")
            stack.sql("VACUUM t")
            stack.sidecar.start()
            yield


def worker(stack: Stack, backend_type: str) -> int:
    query = "SELECT pid FROM pg_stat_activity WHERE backend_type = %s"
    pid: int = until(lambda: stack.value(query, [backend_type]), f"a {backend_type}")
    return pid


def terminate(stack: Stack, pid: int) -> None:
    stack.sql("SELECT pg_terminate_backend(%s)", [pid])
    until(lambda: not processes.alive(pid), "the process to end")


def freeze_asleep(stack: Stack, backend_type: str) -> int:
    """Stops a server process while it sleeps, so that it holds no lock that others need."""
    pid = worker(stack, backend_type)
    query = "SELECT wait_event_type IN ('Activity', 'Extension') FROM pg_stat_activity WHERE pid = %s"

    def caught() -> bool:
        processes.send(pid, signal.SIGSTOP)
        until(lambda: processes.stopped(pid), f"the {backend_type} to stop")
        if stack.value(query, [pid]):
            return True
        processes.send(pid, signal.SIGCONT)
        return False

    until(caught, f"the {backend_type} to sleep")
    return pid


@contextmanager
def standing_still(server: Postgres) -> Iterator[None]:
    """Within the block, the server's files do not change."""
    stopped = []

    def stop(pid: int) -> None:
        stopped.append(pid)
        processes.send(pid, signal.SIGSTOP)
        until(lambda: processes.stopped(pid) or not processes.alive(pid), "a process to stop")

    try:
        stop(server.pid)
        for child in processes.children(server.pid):
            stop(child)
        yield
    finally:
        for pid in stopped:
            processes.send(pid, signal.SIGCONT)


def commit_on_another_day(stack: Stack, days: int, statement: str) -> None:
    """Runs the statement while the server's clock is so many days ahead, or behind. Restarts the server twice."""
    restart_ahead(stack.pg, days * DAY_S)
    stack.sql(statement)
    stack.pg.restart()


def write_wal(stack: Stack, megabytes: int) -> None:
    """WAL that holds no row of any table."""
    stack.sql(
        "SELECT pg_logical_emit_message(false, 'noise', repeat('n', 1 << 20)), pg_current_xact_id()"
        " FROM generate_series(1, %s)",
        [megabytes],
    )


def switch_to(stack: Stack, server: Postgres) -> None:
    """From here on the stack's statements go to this server."""
    stack.disconnect()
    stack.pg = server
