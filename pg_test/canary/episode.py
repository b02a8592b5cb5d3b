"""One seeded sequence of steps on a new stack, with the oracle looking everywhere that a value could show."""

import shutil
from collections import Counter
from contextlib import ExitStack
from random import Random

from canary import oracle, steps
from canary.world import ADMIN, DATABASE, EXCLUDED, World
from harness import workspace
from harness.bigquery import BigQuery
from harness.relay import overheard
from harness.stack import Stack
from harness.wait import until

STEPS = 400
FAMILIES = ["a", "b", EXCLUDED]
SETTINGS = {"fsync": "off", "max_worker_processes": 24}
VIEWS = """SELECT oid::regclass::text FROM pg_class
           WHERE relnamespace = 'bq_cdc'::regnamespace AND relkind = 'v' AND relname !~ '^_'"""
# The share of the steps after which the workers get time, and after which the database is dumped and restored.
SETTLES = 0.04
RESTORES = 0.008
UNSEEN_DROPS = "SELECT FROM bq_cdc.catalog_changes WHERE kind = 'd' AND origin = 0"
DUMPS: list[list[list[str]]] = [[[]], [["--schema-only"], ["--data-only", "--disable-triggers"]]]


def run(seed: int, sabotage: str = "") -> Counter[str]:
    """`sabotage` is SQL that takes a fix out, to show that the run can fail."""
    with ExitStack() as cleanup:
        directory = workspace.new_directory("canary")
        cleanup.callback(shutil.rmtree, directory)
        stack = Stack(directory, SETTINGS)
        cleanup.callback(stack.close)
        stack.start(extension=False)
        heard = cleanup.enter_context(overheard(stack))
        world = World(stack, has_restores=seed % 2 == 0)
        cleanup.callback(lambda: world.connection.close())
        try:
            return Episode(world, Random(seed), heard, sabotage).play()
        except Exception:
            print("\n".join(world.log))
            raise


class Episode:
    def __init__(self, world: World, random: Random, heard: list[bytearray], sabotage: str) -> None:
        self.world, self.random, self.heard, self.sabotage = world, random, heard, sabotage
        self.tally: Counter[str] = Counter()

    def play(self) -> Counter[str]:
        world, random = self.world, self.random
        rules = "; ".join(
            f"SELECT bq_cdc.add_schema('{schema}', exclude => '{EXCLUDED}%')"
            for schema in ("public", "archive")
        )
        for statements in [
            self.sabotage,
            rules,
            *(steps.found_family(world, random, family) for family in FAMILIES),
        ]:
            world.log.append(statements)
            world.connection.execute(statements.encode())
        while self.tally["steps"] < STEPS:
            self.step()
            if random.random() < SETTLES:
                self.settle("0.4 s")
            if world.has_restores and random.random() < RESTORES:
                self.restore()
        world.run("SELECT bq_cdc.resume()")
        self.settle("2 s")
        self.look_everywhere()
        return self.tally

    def step(self) -> None:
        world, random = self.world, self.random
        (step,) = random.choices(list(steps.STEPS), list(steps.STEPS.values()))
        statements = step(world, random, random.choice(world.tables()))
        if statements is not None:
            self.tally.update(["steps", f"{step.__name__} {'done' if world.run(statements) else 'refused'}"])
        while world.heard:
            world.overhear("a notice or an error", world.heard.pop())

    def settle(self, limit: str) -> None:
        self.world.run(f"SELECT bq_cdc.wait_for_sync('{limit}')")
        for record in list(self.heard):
            oracle.check("what the sidecar was sent", record.decode("latin-1"), self.world.revealed)

    def restore(self) -> None:
        """Some restores run no trigger, and some lack the role that added a table."""
        world, server = self.world, self.world.stack.pg
        until(lambda: not world.rows(UNSEEN_DROPS), "the recorder to see what was dropped")
        parts = self.random.choice(DUMPS)
        dump = "".join(server.run("pg_dump", "--no-privileges", *part, dbname=DATABASE) for part in parts)
        if self.random.random() < 0.5:
            dump = dump.replace(f"\t{ADMIN}\t", "\tnobody\t")
        world.log.append(f"-- restored from {parts}")
        self.look_at_views()
        world.drop_database()
        world.create_database()
        server.run("psql", "--set=ON_ERROR_STOP=1", dbname=DATABASE, input=dump)
        world.connection.execute(self.sabotage.encode())
        world.run(f"SELECT bq_cdc.grant_admin('{ADMIN}'), bq_cdc.take_over()")
        self.tally["restores"] += 1

    def look_at_views(self) -> None:
        for (view,) in self.world.rows(VIEWS):
            oracle.check(view, repr(self.world.rows(f"TABLE {view}")), self.world.revealed)

    def look_everywhere(self) -> None:
        stack, revealed = self.world.stack, self.world.revealed
        self.look_at_views()
        stack.sidecar.kill()
        stored = contents(stack.bq)
        oracle.check("BigQuery", stored, revealed)
        # A failing statement of the run's own can have Postgres quote a row.
        logs = "\n".join(
            line for log in stack.logs().values() for line in log.splitlines() if "Failing row" not in line
        )
        oracle.check("a log", logs, revealed)
        if crashes := stack.crashes():
            raise RuntimeError("\n".join(crashes))
        self.tally["plain values sent"] += sum(record.count(b"witness") for record in self.heard)
        self.tally["plain values in BigQuery"] += stored.count("witness")
        self.tally["marks revealed and sent"] += len(oracle.marks(b"".join(self.heard).decode("latin-1")))


def contents(bq: BigQuery) -> str:
    found = []
    for name in bq.tables():
        found.append(repr(described := bq.table(name)))
        if described and described["type"] == "TABLE":
            found.append(repr(bq.list_rows(name)))
    return "\n".join(found)
