"""Postgres, a sidecar and a BigQuery, wired together."""

import copy
import select
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psycopg
from psycopg.errors import Diagnostic

from harness.bigquery import BigQuery
from harness.destination import Destination, emulated
from harness.emulator import Emulator
from harness.postgres import Connection, Postgres
from harness.sidecar import Sidecar
from harness.wait import until

MODES = ["current_state", "append_only"]

Params = Sequence[Any] | Mapping[str, Any] | None
Row = dict[str, Any]


class Stack:
    """Lives in `directory`, which comes from `workspace.new_directory`, and writes to `live` or an emulator.

    The emulator runs from the beginning, and `start` brings up the rest. `close` ends every process.
    """

    def __init__(
        self,
        directory: Path,
        settings: Mapping[str, object] | None = None,
        live: Destination | None = None,
        sidecar_args: Sequence[str] = (),
        initdb_args: Sequence[str] = (),
        fresh: bool = False,
        emulator_env: Mapping[str, str] | None = None,
    ) -> None:
        self.directory = directory
        self.notices: list[Diagnostic] = []
        # Those of `wait_for_sync` on its way, which depend on the machine's speed.
        self.progress: list[Diagnostic] = []
        self.emulator: Emulator | None = None
        self._connection: Connection | None = None
        self._clones: list[Postgres] = []
        with ExitStack() as cleanup:
            if live is None:
                self.emulator = Emulator(directory, emulator_env)
                cleanup.callback(self.emulator.stop)
                self.emulator.start()
                self.destination = emulated(self.emulator)
            else:
                self.destination = live
            self.bq = BigQuery(self.destination)
            cleanup.callback(self.bq.close)
            self.sidecar = Sidecar(directory, self.destination.sidecar_environment(), sidecar_args)
            cleanup.callback(self.sidecar.kill)
            needed = {
                "shared_preload_libraries": "bq_cdc",
                "wal_level": "logical",
                "bq_cdc.socket": self.sidecar.socket,
            }
            self.pg = Postgres(directory / "postgres", {**needed, **(settings or {})}, initdb_args, fresh)
            cleanup.callback(self.pg.close)
            self._cleanup = cleanup.pop_all()

    def start(self, extension: bool = True, destination: bool = True, start_sidecar: bool = True) -> None:
        if start_sidecar:
            self.sidecar.start()
        self.pg.start()
        if extension:
            self.sql("CREATE EXTENSION bq_cdc")
            if destination:
                self.sql("SELECT bq_cdc.set_destination(%s, %s)", [self.bq.project, self.bq.dataset])

    def disconnect(self) -> None:
        """Closes the kept connection. The next statement opens a new one."""
        if self._connection is not None:
            self._connection.close()

    def close(self) -> None:
        self.disconnect()
        self._cleanup.close()

    def clone(self, standby: bool = False) -> Postgres:
        """A base backup that points at the same sidecar. It is not yet started, and ends with the stack."""
        clone = self.pg.clone(self.directory / f"clone{len(self._clones) + 1}", standby)
        self._clones.append(clone)
        self._cleanup.callback(clone.close)
        return clone

    def logs(self) -> dict[str, str]:
        logs = {server.directory.name: server.log() for server in [self.pg, *self._clones]}
        logs["sidecar"] = self.sidecar.log()
        if self.emulator is not None:
            logs["emulator"] = self.emulator.log.read_text(errors="replace")
        return logs

    def crashes(self) -> list[str]:
        """The lines of the logs that show a crash or a panic."""
        servers = [line for server in [self.pg, *self._clones] for line in server.crashes()]
        return servers + self.sidecar.crashes()

    def _connected(self) -> Connection:
        # A statement is never sent twice, so a dead connection has to be noticed beforehand.
        if self._connection is None or not _usable(self._connection):
            self._connection = until(self._try_connect, "Postgres to accept a connection")
            self._connection.add_notice_handler(self._keep)
        return self._connection

    def _keep(self, notice: Diagnostic) -> None:
        is_progress = (notice.message_primary or "").startswith("waiting for BigQuery: ")
        # A diagnostic is valid only during the call, but its copy lasts.
        (self.progress if is_progress else self.notices).append(copy.copy(notice))

    def _try_connect(self) -> Connection | None:
        try:
            return self.pg.connect()
        except psycopg.OperationalError:
            # A server that is running but refuses is recovering from the death of a backend.
            if self.pg.running:
                return None
            raise

    def _execute(self, statement: str, params: Params) -> tuple[list[str], list[tuple[Any, ...]]]:
        with self._connected().execute(statement.encode(), params) as cursor:
            while cursor.nextset():
                pass
            if cursor.description is None:
                return [], []
            return [column.name for column in cursor.description], cursor.fetchall()

    def sql(self, statement: str, params: Params = None) -> list[tuple[Any, ...]]:
        """The rows of the last statement. Several statements in one call are one transaction."""
        return self._execute(statement, params)[1]

    def rows(self, statement: str, params: Params = None) -> list[Row]:
        names, rows = self._execute(statement, params)
        return [dict(zip(names, row, strict=True)) for row in rows]

    def row(self, statement: str, params: Params = None) -> Row:
        rows = self.rows(statement, params)
        if len(rows) != 1:
            raise LookupError(f"expected one row but got {len(rows)} from {statement} with {params}")
        return rows[0]

    def value(self, statement: str, params: Params = None) -> Any:
        """The first cell, or None if there is no row."""
        rows = self.sql(statement, params)
        return rows[0][0] if rows else None

    def sync(self, timeout: float = 60) -> None:
        if not self.value("SELECT bq_cdc.wait_for_sync(make_interval(secs => %s))", [timeout]):
            lines = [f"not in sync after {timeout:g} s: {self.notices[-1].message_detail}"]
            lines += [f"status: {self.status()}"]
            lines += [f"table: {table}" for table in self.rows("SELECT * FROM bq_cdc.tables")]
            raise TimeoutError("\n".join(lines))

    def status(self) -> Row:
        """The row of `bq_cdc.status`, with the hint for its error."""
        return self.row("SELECT * FROM bq_cdc._status")

    def table(self, name: str) -> Row:
        """The table's row of `bq_cdc.tables` and of `bq_cdc.copies`, as of one moment."""
        # The view qualifies a name or not depending on the search path, and still lists a dropped table.
        return self.row(
            "SELECT table_name, write_mode, state, bq_name, bq_table, progress, last_error, hint,"
            " generation, copied_rows, time_left FROM bq_cdc._tables"
            " WHERE table_name IN (%(name)s, 'public.' || %(name)s, to_regclass(%(name)s)::text)",
            {"name": name},
        )

    def mirror(self, name: str) -> list[Row]:
        """What a user's query on the table's name in BigQuery returns."""
        return self.bq.query(
            f"SELECT * FROM `{self.bq.project}.{self.bq.dataset}.{self.table(name)['bq_name']}`"
        )

    def physical(self, name: str) -> list[Row]:
        """The stored rows, but for the marker of a history's first copy, which every history has."""
        rows = self.bq.list_rows(self.table(name)["bq_table"])
        return [row for row in rows if _completed(row) != 0]

    def complete_generations(self, name: str) -> list[int]:
        """Those of a history's markers."""
        found = map(_completed, self.bq.list_rows(self.table(name)["bq_table"]))
        return sorted(generation for generation in found if generation is not None)

    def history(self, name: str) -> list[Row]:
        return sorted(self.physical(name), key=lambda row: row["_etl_sort_keys"])


def _completed(row: Row) -> int | None:
    is_marker = row.get("_etl_change_type") == "RESYNC" and row["_etl_copy_complete"]
    return int(row["_etl_sort_keys"][0], 16) if is_marker else None


def _usable(connection: Connection) -> bool:
    if not connection.closed:
        poller = select.poll()
        poller.register(connection.fileno(), select.POLLIN)
        # An idle connection has something to read when the server has said goodbye.
        if poller.poll(0):
            try:
                connection.execute("")
            except psycopg.Error:
                connection.close()
    return not connection.closed
