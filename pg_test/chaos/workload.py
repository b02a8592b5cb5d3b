"""The tables, and the application that keeps writing to them through every crash."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from random import Random

import psycopg

from chaos.model import REFUSABLE, Table
from harness.postgres import Connection, Postgres
from harness.wait import until

# No name is part of another, because the emulator matches faults by substring.
FIRST_TABLES = [
    Table("mirror_first", is_history=False),
    Table("history_keyed", is_history=True),
    Table("history_twins", is_history=True, keyed=False, full_identity=True),
]
LATE_TABLES = [
    Table("mirror_late", is_history=False, full_identity=True),
    Table("history_late", is_history=True, full_identity=True),
]
TABLES = FIRST_TABLES + LATE_TABLES

ROWS = 150
WRITERS = 3
MAX_PAUSE_S = 0.1
# Such a statement outgrows logical_decoding_work_mem, so its rows are spilled or read from the WAL again.
LARGE_SHARE = 0.01
LARGE_NOTE = "w" * 1500


def create(table: Table) -> str:
    # The fill factor spreads few rows over enough pages for a copy to have several ranges.
    return f"""
        CREATE SEQUENCE IF NOT EXISTS ids;
        CREATE TABLE {table.name} (
            id bigint {"PRIMARY KEY DEFAULT nextval('ids')" if table.keyed else "DEFAULT 0"}, n int, note text
        ) WITH (fillfactor = 10);
        ALTER TABLE {table.name} REPLICA IDENTITY {"FULL" if table.full_identity else "DEFAULT"}"""


def fill(table: Table, rows: int = ROWS, note: str = "filled") -> str:
    return f"INSERT INTO {table.name} (n, note) SELECT g % 7, '{note}' FROM generate_series(1, {rows}) g"


class Workload:
    """The writers. `columns` holds the integer column that they update in each table."""

    def __init__(self, server: Postgres, random: Random) -> None:
        self.columns = dict.fromkeys(TABLES, "n")
        self._writers = [
            Writer(f"writer{number}", server, Random(random.random()), self.columns)
            for number in range(WRITERS)
        ]

    def start(self) -> None:
        for writer in self._writers:
            writer.start()

    def stop(self) -> None:
        for writer in self._writers:
            writer.stopping.set()
        for writer in self._writers:
            if writer.is_alive():
                writer.join()

    @contextmanager
    def paused(self) -> Iterator[None]:
        with ExitStack() as turns:
            for writer in self._writers:
                turns.enter_context(writer.turn)
            yield

    def failures(self) -> list[str]:
        return [f"{writer.name} failed: {writer.failure!r}" for writer in self._writers if writer.failure]


class Writer(threading.Thread):
    """Never waits for another writer, so any error but a lost connection is a failure of the run."""

    def __init__(self, name: str, server: Postgres, random: Random, columns: dict[Table, str]) -> None:
        super().__init__(name=name, daemon=True)
        self.stopping = threading.Event()
        self.turn = threading.Lock()
        self.failure: Exception | None = None
        self._server = server
        self._random = random
        self._columns = columns
        self._connection: Connection | None = None

    def run(self) -> None:
        try:
            while not self.stopping.wait(self._random.uniform(0.01, MAX_PAUSE_S)):
                with self.turn:
                    until(self._attempt, "a transaction to end")
        except Exception as error:
            self.failure = error
        finally:
            if self._connection is not None:
                self._connection.close()

    def _attempt(self) -> bool:
        try:
            if self._connection is None:
                self._connection = self._server.connect()
                self._connection.execute("SET statement_timeout = '30s'")
                prepared = "SELECT FROM pg_prepared_xacts WHERE gid = %s"
                if self._connection.execute(prepared, [self.name]).rowcount:
                    self._resolve(self._connection)
            self._transaction(self._connection)
        except psycopg.Error:
            if self._connection is not None and not self._connection.broken:
                raise
            self._connection = None
            return self.stopping.is_set() and not self._server.running
        return True

    def _transaction(self, connection: Connection) -> None:
        random = self._random
        connection.execute("BEGIN")
        if random.random() < 0.3:
            # Such a commit can be seen by a copy, and then be lost in a crash.
            connection.execute("SET LOCAL synchronous_commit = off")
        for _ in range(random.randint(1, 4)):
            ending = random.choice([None, None, None, "RELEASE part", "ROLLBACK TO part"])
            if ending:
                connection.execute("SAVEPOINT part")
            self._statement(connection, random.choice(TABLES))
            if ending:
                connection.execute(ending)
        self._dawdle()
        ending = random.choices(["COMMIT", "ROLLBACK", "PREPARE"], [7, 1, 2])[0]
        if ending == "PREPARE":
            connection.execute(f"PREPARE TRANSACTION '{self.name}'")
            self._dawdle()
            self._resolve(connection)
        else:
            connection.execute(ending)

    def _dawdle(self) -> None:
        """Stays open, so that transactions overlap each other, the snapshots and the kills."""
        time.sleep(self._random.uniform(0, MAX_PAUSE_S / 2))

    def _resolve(self, connection: Connection) -> None:
        connection.execute(
            f"{'COMMIT' if self._random.random() < 0.8 else 'ROLLBACK'} PREPARED '{self.name}'"
        )

    def _statement(self, connection: Connection, table: Table) -> None:
        random, name = self._random, table.name
        count = random.randint(1, 4)
        # The keyless table gets few distinct values, so that it is full of twins.
        number = random.randrange(1_000_000 if table.keyed else 3)
        note = REFUSABLE if random.random() < 0.05 else f"note {number}"

        def some(limit: object) -> str:
            order = f"md5(ctid::text || '{random.random()}')"
            pick = f"SELECT ctid FROM {name} ORDER BY {order} LIMIT {limit} FOR UPDATE SKIP LOCKED"
            return f"ctid = ANY (ARRAY({pick}))"

        kind = random.choice(["insert", "update", "update", "key", "delete", "reinsert", "copy"])
        match "large" if random.random() < LARGE_SHARE else kind:
            case "large":
                connection.execute(fill(table, 40, LARGE_NOTE))
                connection.execute(f"DELETE FROM {name} WHERE note = '{LARGE_NOTE}'")
            case "insert":
                connection.execute(fill(table, count, note))
            case "update":
                cells = f"{self._columns[table]} = {number}, note = '{note}'"
                connection.execute(f"UPDATE {name} SET {cells} WHERE {some(count)}")
            case "key":
                # Twice over, this comes back to a key that has been deleted.
                connection.execute(f"UPDATE {name} SET id = -id WHERE {some(count)}")
            case "delete":
                surplus = f"(SELECT greatest(count(*) - {ROWS}, 1) FROM {name})"
                connection.execute(f"DELETE FROM {name} WHERE {some(surplus)}")
            case "reinsert":
                for (key,) in connection.execute(f"DELETE FROM {name} WHERE {some(1)} RETURNING id"):
                    connection.execute(f"INSERT INTO {name} VALUES (%s, %s, %s)", [key, number, note])
            case "copy":
                with connection.cursor().copy(f"COPY {name} (n, note) FROM STDIN") as copy:
                    for _ in range(2 * count):
                        copy.write_row([number, note])
