"""The scenes in which tables come and go, fall behind the others, or have a second server after them."""

from contextlib import suppress

from psycopg.errors import ObjectNotInPrerequisiteState

from chaos import workload
from chaos.arena import Arena
from chaos.kills import Victim
from chaos.model import Table
from chaos.scenes import HOLDS, Scene, at_random, strike
from chaos.tally import DEPARTED, REPLAYED, TAKEN_BACK
from harness.postgres import Connection
from harness.wait import until


def _fall_behind(arena: Arena, table: Table) -> None:
    """Leaves commits of the table that only the slot has."""
    arena.stack.sql("SELECT bq_cdc.pause(%s)", [table.name])
    for _ in range(3):
        arena.stack.sql(workload.fill(table, 2, "behind"))


def in_removal(arena: Arena, victim: Victim) -> None:
    """A table is removed with changes on their way, and added again: at once, or when it has left.

    The writers wait meanwhile, so that every commit is one that the table owes.
    """
    table, stack = arena.pick(), arena.stack
    arena.settle()
    physical = arena.state(table)["bq_table"]
    _fall_behind(arena, table)
    # A history cannot know that nothing was written while it was removed.
    with arena.workload.paused(), arena.expecting_gap(table, "this server did not replicate it"):
        held = arena.faults.add("append", arena.random.choice(HOLDS), table)
        arena.remove(table)
        if is_hasty := arena.random.random() < 0.5:
            arena.add(table)
        strike(arena, victim, held)
        stack.sync()
        if not is_hasty:
            if not table.is_history:
                arena.faults.clear()
                arena.check_mirror(table, physical)
            arena.add(table)
            at_random(arena, victim)
            stack.sync()
    arena.tally.counts[DEPARTED] += 1


def after_a_forced_removal(arena: Arena, victim: Victim) -> None:
    """A mirror gives up its last changes. The other tables must not lose theirs with them."""
    table = arena.pick(is_history=False)
    arena.settle()
    with arena.expecting_gap(table):
        _fall_behind(arena, table)
        arena.remove(table, "force => true")
        at_random(arena, victim)
    arena.add(table)
    arena.settle()


def in_deletion(arena: Arena, victim: Victim) -> None:
    """A table's data is deleted, and it is added again before that is done."""
    table = arena.pick()
    arena.settle()
    with arena.workload.paused():
        arena.stack.sync()
        arena.check_table(table)
    held = arena.faults.add("tables.delete", "store_and_hang", table)
    # A history has to reuse its name, and so waits until BigQuery has noticed that.
    with arena.noticing_replacements(sooner=table.is_history):
        arena.remove(table, "drop_data => true")
        arena.add(table)
        strike(arena, victim, held)
        arena.settle()


def beside_a_namesake(arena: Arena, victim: Victim) -> None:
    """A table of the same name is being deleted in another dataset."""
    table, stack = arena.pick(), arena.stack
    stack.sql("CREATE TABLE IF NOT EXISTS namesake (id int PRIMARY KEY)")
    dataset = f"elsewhere_{arena.random.getrandbits(32):x}"
    stack.sql("SELECT bq_cdc.add_table('namesake', bq_name => %s, dataset => %s)", [table.name, dataset])
    arena.settle()
    held = arena.faults.add("tables.delete", "hang", Table(dataset, table.is_history), times=None)
    stack.sql("SELECT bq_cdc.remove_table('namesake', drop_data => true)")
    arena.faults.wait_for(held)
    arena.kill(victim, held)
    arena.killer.revive()
    stack.sql(workload.fill(table, 2, "beside a namesake"))
    at_random(arena, victim)
    arena.faults.clear()
    arena.settle()


def in_replay(arena: Arena, victim: Victim) -> None:
    """A table catches up by the replayer, while the decoder goes on for the others."""
    table, stack = arena.pick(), arena.stack
    arena.settle()
    replays = stack.sidecar.log().count("replaying")
    _fall_behind(arena, table)
    other = arena.random.choice([each for each in arena.tables if each != table])
    passed = arena.faults.add("append", "lose_ack", other)
    stack.sql(workload.fill(other, 2, "ahead"))
    arena.faults.wait_for(passed)
    held = arena.faults.add("append", arena.random.choice(HOLDS), table)
    stack.sql("SELECT bq_cdc.resume(%s)", [table.name])
    arena.faults.wait_for(held)
    arena.tally.counts[REPLAYED] += stack.sidecar.log().count("replaying") > replays
    strike(arena, victim, held)


def _until_state(clone: Connection, table: Table, state: str) -> None:
    query = "SELECT FROM bq_cdc.tables WHERE bq_name = %s AND state = %s"
    until(lambda: clone.execute(query, [table.name, state]).rowcount, f"the clone's {table.name} in {state}")


def beside_a_clone(arena: Arena, victim: Victim) -> None:
    """A clone with other rows resumes, copies and deletes, which must change nothing. Then it takes a mirror."""
    mirror, history = arena.pick(is_history=False), arena.pick(is_history=True)
    arena.settle()
    # A prepared transaction would stay in the clone for ever.
    with arena.workload.paused():
        server = arena.stack.clone()
    server.start()
    with server.connect() as clone:
        for table in arena.tables:
            clone.execute(f"UPDATE {table.name} SET note = 'from the clone'".encode())
        clone.execute("SELECT bq_cdc.resume()")
        at_random(arena, victim)
        for table in arena.tables:
            _until_state(clone, table, "error")
        clone.execute("SELECT bq_cdc.resync(%s)", [mirror.name])
        # If it were not refused, the oracle would miss the history.
        with suppress(ObjectNotInPrerequisiteState):
            clone.execute("SELECT bq_cdc.remove_table(%s, drop_data => true)", [history.name])
        at_random(arena, victim)
        until(
            lambda: not clone.execute("TABLE bq_cdc.errands").rowcount, "any deletion of the clone's to end"
        )
        arena.settle()

        with arena.expecting_gap(mirror):
            clone.execute("SELECT bq_cdc.take_over(%s)", [mirror.name])
            at_random(arena, victim)
            _until_state(clone, mirror, "streaming")
            clone.close()
            server.stop()
            arena.stack.sql("SELECT bq_cdc.take_over(%s)", [mirror.name])
            at_random(arena, victim)
            arena.settle()
    arena.tally.counts[TAKEN_BACK] += 1


REPEATABLE: list[Scene] = [in_removal, after_a_forced_removal, in_deletion, beside_a_namesake, in_replay]
ONCE: list[Scene] = [beside_a_clone]
