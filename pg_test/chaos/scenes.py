"""The things that happen in a round. Each scene forces its window, and leaves every process running."""

import time
from collections.abc import Callable

from chaos import workload
from chaos.arena import Arena
from chaos.faults import Fault
from chaos.kills import SUDDEN, Victim
from chaos.model import REFUSABLE, Table
from chaos.tally import HANDOVERS
from harness.wait import until

Scene = Callable[[Arena, Victim], None]

HOLDS = ["hang", "store_and_hang"]
STREAM_LIFETIME_S = 3 * 24 * 3600
MISDEEDS = [
    "RAISE 'no'",
    "PERFORM pg_current_xact_id()",
    "LOOP BEGIN PERFORM pg_sleep(60); EXCEPTION WHEN query_canceled THEN END; END LOOP",
]


def strike(arena: Arena, victim: Victim, held: Fault) -> None:
    arena.faults.wait_for(held)
    arena.kill(victim, held)
    if victim in SUDDEN and held.call != "append" and arena.random.random() < 0.5:
        # The dead caller's call takes effect only after its successor has gone past it.
        arena.killer.revive()
        arena.stack.sync()
    arena.faults.clear()
    arena.faults.scatter()
    arena.killer.revive()


def _leave_rows_unrecorded(arena: Arena, table: Table) -> None:
    """Leaves the sidecar dead, and rows in BigQuery that Postgres does not know of."""
    arena.stack.sync()
    held = arena.faults.add("append", "store_and_hang", table)
    arena.faults.wait_for(held)
    arena.kill(Victim.SIDECAR, held)
    arena.faults.clear()


def _truncate(arena: Arena, table: Table, ending: str = "COMMIT") -> None:
    arena.stack.sql(
        f"BEGIN; {workload.fill(table, 2)}; TRUNCATE {table.name}; {workload.fill(table)}; {ending}"
    )


def _resync(arena: Arena, table: Table) -> None:
    before = arena.state(table)["generation"]
    arena.stack.sql("SELECT bq_cdc.resync(%s)", [table.name])
    until(lambda: arena.state(table)["generation"] > before, f"a new generation of {table.name}")


def at_random(arena: Arena, victim: Victim) -> None:
    """Several kills in a row, so that the later ones fall into the recovery from the earlier."""
    for _ in range(arena.random.randint(1, 3)):
        arena.faults.scatter()
        time.sleep(arena.random.uniform(0, 0.3))
        arena.kill(victim)
        arena.killer.revive()
        victim = arena.random.choice(list(Victim))


def between_append_and_record(arena: Arena, victim: Victim) -> None:
    arena.stack.sync()
    strike(arena, victim, arena.faults.add("append", "store_and_hang", arena.pick()))


def with_a_late_append(arena: Arena, victim: Victim) -> None:
    """An append arrives when its sender is dead and the next one has caught up."""
    arena.stack.sync()
    held = arena.faults.add("append", "hang", arena.pick())
    arena.faults.wait_for(held)
    arena.kill(victim if victim in SUDDEN else Victim.SIDECAR, held)
    arena.killer.revive()
    arena.stack.sync()


def _in_recovery(arena: Arena, victim: Victim, call: str) -> None:
    """Strikes while the emulator holds this call of a history's recovery."""
    table = arena.pick(is_history=True)
    _leave_rows_unrecorded(arena, table)
    held = arena.faults.add(call, arena.random.choice(HOLDS), table)
    arena.killer.revive()
    strike(arena, victim, held)


def in_finalize(arena: Arena, victim: Victim) -> None:
    _in_recovery(arena, victim, "finalize")


def in_stream_rotation(arena: Arena, victim: Victim) -> None:
    _in_recovery(arena, victim, "create_stream")


def in_table_rotation(arena: Arena, victim: Victim) -> None:
    """A mirror is truncated: a table is made, and then the view moved to it."""
    table = arena.pick(is_history=False)
    arena.settle()
    call = arena.random.choice(["tables.insert", "tables.patch"])
    held = arena.faults.add(call, arena.random.choice(HOLDS), table)
    _truncate(arena, table)
    strike(arena, victim, held)


def in_copy(arena: Arena, victim: Victim) -> None:
    table = arena.pick()
    arena.settle()
    _resync(arena, table)
    # Every append hangs after the first few, so the copy stops part of the way.
    held = arena.faults.add("append", arena.random.choice(HOLDS), table, arena.random.randint(0, 4), None)
    strike(arena, victim, held)


def in_resumed_copy(arena: Arena, _: Victim) -> None:
    """A history's copy outlives the sidecar, and goes on after rows that were never recorded."""
    table = arena.pick(is_history=True)
    # With the writers paused, the append that hangs is one of the copy's.
    with arena.workload.paused():
        arena.stack.sync()
        held = arena.faults.add("append", "store_and_hang", table, skip=arena.random.randint(1, 2))
        _resync(arena, table)
        arena.faults.wait_for(held)
    strike(arena, Victim.SIDECAR, held)
    arena.stack.sync()


def in_generation_switch(arena: Arena, victim: Victim) -> None:
    """A history is being labelled with its new generation, or a mirror's view moved to it."""
    table = arena.pick()
    arena.settle()
    held = arena.faults.add("tables.patch", arena.random.choice(HOLDS), table)
    _resync(arena, table)
    strike(arena, victim, held)


def in_first_copy(arena: Arena, victim: Victim) -> None:
    """Adds a table that the writers have been busy with all along."""
    table = next(table for table in workload.LATE_TABLES if table not in arena.tables)
    # Fewer appends pass than the copy has ranges, so it cannot be complete.
    held = arena.faults.add("append", arena.random.choice(HOLDS), table, arena.random.randint(1, 2), None)
    arena.add(table)
    arena.faults.wait_for(held)
    until(lambda: arena.state(table)["state"] == "copying", f"{table.name} to show its copy")
    strike(arena, victim, held)


def in_schema_change(arena: Arena, victim: Victim) -> None:
    table = arena.pick()
    column = f"added_{arena.random.getrandbits(32):x}"
    arena.stack.sql(f"ALTER TABLE {table.name} ADD COLUMN {column} int")
    arena.workload.columns[table] = column
    at_random(arena, victim)


def after_truncate(arena: Arena, victim: Victim) -> None:
    """Half the time, the table is truncated around the beginning of a copy."""
    table = arena.pick()
    arena.settle()
    if arena.random.random() < 0.5:
        arena.stack.sql("SELECT bq_cdc.resync(%s)", [table.name])
    for ending in ["COMMIT", *arena.random.choices(["COMMIT", "ROLLBACK"], k=2)]:
        time.sleep(arena.random.uniform(0, 0.1))
        _truncate(arena, table, ending)
    at_random(arena, victim)


def while_paused(arena: Arena, victim: Victim) -> None:
    table = arena.pick()
    arena.stack.sql("SELECT bq_cdc.pause(%s)", [table.name])
    at_random(arena, victim)
    arena.stack.sql("SELECT bq_cdc.resume(%s)", [table.name])


def with_a_failing_filter(arena: Arena, victim: Victim) -> None:
    """A filter passes every row until one makes it stop its table. Taking it away must lose nothing."""
    table, stack = arena.pick(), arena.stack
    marker = 10**12 + arena.random.getrandbits(32)
    arena.settle()
    stack.sql(f"""
        CREATE FUNCTION judge_{marker}(id bigint) RETURNS bool IMMUTABLE LANGUAGE plpgsql
            AS $$BEGIN IF id = {marker} THEN {arena.random.choice(MISDEEDS)}; END IF; RETURN true; END$$;
        ALTER FUNCTION judge_{marker} OWNER TO pg_monitor;
        SELECT bq_cdc.alter_table('{table.name}', old_rows => 'keep', row_filter => 'judge_{marker}(id)')""")
    arena.settle()
    stack.sql(f"INSERT INTO {table.name} (id) VALUES ({marker})")
    until(lambda: "row filter" in str(arena.state(table)["last_error"]), f"{table.name} to stop")
    at_random(arena, victim)
    stack.sql("SELECT bq_cdc.alter_table(%s, reset => '{row_filter}')", [table.name])
    arena.settle()


def _handover(arena: Arena, table: Table) -> None:
    """Begins a copy while there is a transaction on each side of every line that the handover draws.

    One has written its commit but is not visible, which also holds the decoder. One has committed behind it,
    so it is visible but not decoded. One is open. No kill follows, so the copy completes and is compared.
    """
    stack = arena.stack
    arena.settle()
    with stack.pg.connect() as invisible, stack.pg.connect() as still_open:
        still_open.execute(f"BEGIN; {workload.fill(table, 2, 'open')}")
        invisible.execute("SET synchronous_commit = on")
        pid = invisible.info.backend_pid
        invisible.pgconn.send_query(workload.fill(table, 2, "invisible").encode())
        try:
            waits = "SELECT wait_event = 'SyncRep' FROM pg_stat_activity WHERE pid = %s"
            until(lambda: stack.value(waits, [pid]), "a commit to wait for its standby")
            stack.sql(workload.fill(table, 2, "not decoded"))
            _resync(arena, table)
        finally:
            stack.sql("SELECT pg_cancel_backend(%s)", [pid])
            invisible.close()
        still_open.execute("COMMIT")
    arena.tally.counts[HANDOVERS] += 1
    arena.settle()


def handover_of_history(arena: Arena, _: Victim) -> None:
    _handover(arena, arena.pick(is_history=True))


def handover_of_mirror(arena: Arena, _: Victim) -> None:
    _handover(arena, arena.pick(is_history=False))


def with_failing_appends(arena: Arena, victim: Victim) -> None:
    for kind in ("error", "lose_ack", "in_band", "refuse_rows"):
        table = arena.pick()
        fault = arena.faults.add("append", kind, table)
        arena.stack.sql(workload.fill(table, 2, REFUSABLE))
        arena.faults.wait_for(fault)
    at_random(arena, victim)


def with_timeouts(arena: Arena, _: Victim) -> None:
    """The sidecar gives up on hung appends by itself."""
    arena.kill(Victim.SIDECAR)
    arena.killer.revive("--request-timeout=0.5")
    for fault in [arena.faults.add("append", kind, arena.pick()) for kind in HOLDS]:
        arena.faults.wait_for(fault)
    arena.stack.sync()
    # With so short a timeout, later scenes could not hold a call.
    arena.kill(Victim.SIDECAR)
    arena.killer.revive()


def with_finalize_refused(arena: Arena, _: Victim) -> None:
    """The count of a finalized stream dies with the sidecar, and BigQuery will not tell it again."""
    table = arena.pick(is_history=True)
    _leave_rows_unrecorded(arena, table)
    arena.emulator.settings(repeated_finalize="fail")
    held = arena.faults.add("finalize", "store_and_hang", table)
    arena.killer.revive()
    strike(arena, Victim.SIDECAR, held)
    arena.stack.sync()
    arena.emulator.settings(repeated_finalize="succeed")


def with_expired_streams(arena: Arena, _: Victim) -> None:
    _leave_rows_unrecorded(arena, arena.pick(is_history=True))
    arena.emulator.advance(STREAM_LIFETIME_S + 1)
    arena.killer.revive()
    arena.stack.sync()


WINDOWS: list[Scene] = [
    between_append_and_record,
    in_finalize,
    in_stream_rotation,
    in_table_rotation,
    in_copy,
]
REPEATABLE: list[Scene] = [
    *WINDOWS,
    at_random,
    in_resumed_copy,
    in_generation_switch,
    with_a_late_append,
    in_schema_change,
    after_truncate,
    while_paused,
    with_failing_appends,
    handover_of_history,
    handover_of_mirror,
]
# These take seconds, or need a table that is not added yet.
ONCE: list[Scene] = [
    with_timeouts,
    with_a_failing_filter,
    with_finalize_refused,
    with_expired_streams,
    *[in_first_copy] * len(workload.LATE_TABLES),
]
