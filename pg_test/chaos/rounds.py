"""A run is a series of rounds, each on a fresh stack, so that histories stay small enough to compare."""

import shutil
from collections.abc import Iterator
from contextlib import closing
from random import Random
from time import monotonic

from chaos import calls, lanes, scenes, workload
from chaos.arena import SETTINGS, Arena
from chaos.kills import SUDDEN, Victim
from chaos.tally import Tally
from harness import workspace
from harness.stack import Stack

REPEATABLE = scenes.REPEATABLE + lanes.REPEATABLE + calls.REPEATABLE
KILLS_PER_ROUND = 100
# Past BigQuery's window for metadata changes. The sidecar's own count of them dies with it.
QUOTA_WINDOW_S = 11


class Failed(Exception):
    """The text says how, and where the logs are."""


def run(seed: int, kills: int) -> Tally:
    """Makes at least so many kills. Raises at the first round that fails."""
    tally, number = Tally(), 0
    while (done := tally.kills.total()) < kills:
        number, started = number + 1, monotonic()
        _round(f"{seed}/{number}", min(kills, done + KILLS_PER_ROUND), tally)
        made = tally.kills.total() - done
        print(f"round {number}: {made} kills in {monotonic() - started:.0f} s, no difference", flush=True)
    if omissions := tally.omissions():
        raise Failed("\n".join(["the run proves too little:", *omissions]))
    return tally


def _script(random: Random, kills: int, tally: Tally) -> Iterator[tuple[scenes.Scene, Victim]]:
    """Every scene once, and then any of them until the run has so many kills."""
    opening = REPEATABLE + scenes.ONCE + lanes.ONCE + calls.ONCE
    random.shuffle(opening)
    for scene in opening:
        yield scene, random.choice(SUDDEN if scene in scenes.WINDOWS else list(Victim))
    while tally.kills.total() < kills:
        scene = random.choice(REPEATABLE + scenes.WINDOWS)
        yield scene, random.choice([Victim.SIDECAR, Victim.SIDECAR, *Victim])


def _round(seed: str, kills: int, tally: Tally) -> None:
    directory = workspace.new_directory("chaos")
    try:
        with closing(Stack(directory, SETTINGS)) as stack:
            arena = Arena(stack, Random(seed), tally)
            try:
                _play(arena, _script(Random(f"{seed}/script"), kills, tally))
            except TimeoutError as error:
                error.add_note(_standing(stack))
                raise
            finally:
                stack.pg.close()
                arena.workload.stop()
    except Exception as error:
        what = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
        raise Failed(f"round {seed} failed; its logs and data are in {directory}\n{what}") from error
    except KeyboardInterrupt:
        shutil.rmtree(directory)
        raise
    shutil.rmtree(directory)


def _play(arena: Arena, script: Iterator[tuple[scenes.Scene, Victim]]) -> None:
    arena.workload.start()
    for table in workload.FIRST_TABLES:
        arena.add(table)
    arena.stack.sync()
    for scene, victim in script:
        arena.note(scene.__name__)
        arena.emulator.advance(QUOTA_WINDOW_S)
        scene(arena, victim)
        arena.read_events()
        arena.note_widths()
        if arena.random.random() < 0.3:
            # It moves the slot's position on disk and the start of crash recovery.
            arena.stack.sql("CHECKPOINT")
        if arena.random.random() < 0.6:
            arena.settle()
        arena.faults.clear()
    arena.note("check")
    arena.check()


def _standing(stack: Stack) -> str:
    if not stack.pg.running:
        return "Postgres is down"
    return "\n".join(map(str, [stack.status(), *stack.rows("SELECT * FROM bq_cdc.tables")]))
