"""Scenes in which a table writes on several lanes, or changes their number."""

from chaos import workload
from chaos.arena import Arena
from chaos.kills import SUDDEN, Victim
from chaos.model import Table
from chaos.scenes import HOLDS, Scene, at_random, strike
from chaos.tally import AT_ONCE, OVERTAKEN, UNDER_LOAD
from harness.wait import until

# Enough for each lane to get some.
ROWS = 20
# About 6 MB on the wire, in values that Postgres compresses well enough to keep in their rows.
BURST = """
INSERT INTO {table} (n, note) SELECT -1, repeat('burst', 4000) FROM generate_series(1, 300);
DELETE FROM {table} WHERE n = -1"""
SLOW_MB_PER_S = 3


def _restart(arena: Arena, lanes: tuple[int, int]) -> None:
    arena.kill(Victim.SIDECAR_GENTLY)
    arena.killer.revive(lanes=lanes)


def _run_on(arena: Arena, table: Table, width: int) -> None:
    _restart(arena, (width, width))
    until(lambda: len(arena.lanes(table)) == width, f"{table.name} to have {width} lanes")
    arena.stack.sync()
    arena.note_widths()


def _sudden(victim: Victim) -> Victim:
    return victim if victim in SUDDEN else Victim.SIDECAR


def with_every_lane_held(arena: Arena, victim: Victim) -> None:
    table, width = arena.pick(is_history=True), arena.random.randint(2, 4)
    _run_on(arena, table, width)
    held = arena.faults.add("append", arena.random.choice(HOLDS), table, times=None)
    arena.stack.sql(workload.fill(table, ROWS))
    # A connection gets no further than its first held append, and a history's has one stream.
    arena.faults.wait_for(held, times=width)
    if len({lane["stream_name"] for lane in arena.lanes(table)} - {None}) != width:
        raise RuntimeError(f"{width} appends are open, but the stored lanes are {arena.lanes(table)}")
    arena.tally.counts[AT_ONCE] += 1
    strike(arena, _sudden(victim), held)


def with_one_lane_behind(arena: Arena, victim: Victim) -> None:
    """The other lanes have recorded later rows, so the replay has to fill a hole."""
    table = arena.pick()
    _run_on(arena, table, arena.random.randint(2, 4))
    held = arena.faults.add("append", arena.random.choice(HOLDS), table)
    arena.faults.wait_for(held)
    later = int(arena.stack.value("SELECT pg_current_wal_insert_lsn() - '0/0'"))
    arena.stack.sql(workload.fill(table, ROWS))

    def is_overtaken() -> bool:
        return any((lane["watermark"] or "") >= f"{later:016x}" for lane in arena.lanes(table))

    until(is_overtaken, f"another lane of {table.name} to go ahead")
    arena.tally.counts[OVERTAKEN] += 1
    strike(arena, _sudden(victim), held)


def in_widening(arena: Arena, victim: Victim) -> None:
    """The new width is chosen, and the new lanes have no streams yet."""
    table, width = arena.pick(is_history=True), arena.random.randint(1, 3)
    _run_on(arena, table, width)
    arena.kill(Victim.SIDECAR_GENTLY)
    held = arena.faults.add("create_stream", arena.random.choice(HOLDS), table)
    arena.killer.revive(lanes=(width + 2, width + 2))
    strike(arena, victim, held)


def in_burst(arena: Arena, victim: Victim) -> None:
    """A history widens by itself, in the middle of a large transaction."""
    table = arena.pick(is_history=True)
    _run_on(arena, table, 1)
    _restart(arena, (1, 16))
    arena.emulator.settings(connection_mb_per_s=SLOW_MB_PER_S)

    def has_widened() -> bool:
        # A busy machine can be slower than the connection, and more lanes would then not help.
        if arena.stack.value("SELECT bq_cdc.wait_for_sync('50 ms')") and len(arena.lanes(table)) == 1:
            arena.stack.sql(BURST.format(table=table.name))
        return len(arena.lanes(table)) > 1

    arena.stack.sql(BURST.format(table=table.name))
    until(has_widened, f"{table.name} to widen")
    arena.tally.counts[UNDER_LOAD] += 1
    at_random(arena, victim)
    arena.emulator.settings(connection_mb_per_s=None)


REPEATABLE: list[Scene] = [with_every_lane_held, with_one_lane_behind, in_widening]
ONCE: list[Scene] = [in_burst]
