"""The source's own account of what was committed. It uses neither bq_cdc nor logical decoding.

Triggers write each change to a table, which a rollback or a crash takes back with the change itself.
The order of commits comes from their records in the WAL.
"""

import re
from collections import defaultdict

from chaos.model import Change, Snapshot, Table, Transaction, image
from harness.stack import Stack

SETTINGS = {"wal_keep_size": "16GB"}

CREATE = """
CREATE TABLE audit (id bigserial, xid xid8, snapshot pg_snapshot, relation text, operation text,
                    old jsonb, new jsonb);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO audit VALUES (DEFAULT, pg_current_xact_id(), pg_current_snapshot(), TG_TABLE_NAME, TG_OP,
                              to_jsonb(OLD), to_jsonb(NEW));
    RETURN NULL;
END $$"""

WATCH = """
CREATE TRIGGER audit_rows AFTER INSERT OR UPDATE OR DELETE ON {0} FOR EACH ROW EXECUTE FUNCTION audit();
CREATE TRIGGER audit_truncate AFTER TRUNCATE ON {0} EXECUTE FUNCTION audit()"""

COMMIT_RECORD = re.compile(r"tx: +(\d+), lsn: (\w+)/(\w+), prev \S+ desc: COMMIT(?:_PREPARED (\d+):)? ")


class Audit:
    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._start = stack.value("SELECT pg_current_wal_insert_lsn()::text")
        stack.sql(CREATE)

    def watch(self, table: Table) -> None:
        self._stack.sql(WATCH.format(table.name))

    def read(self) -> dict[str, list[Transaction]]:
        """Each table's transactions in commit order. The writers must have stopped."""
        commits = self._commits()
        tables: dict[str, dict[int, Transaction]] = defaultdict(dict)
        for xid, snapshot, table, operation, old, new in self._stack.sql(
            "SELECT xid::text::bigint, snapshot::text, relation, operation, old, new FROM audit ORDER BY id"
        ):
            transaction = tables[table].setdefault(xid, Transaction(xid, commits[xid]))
            transaction.changes.append(Change(operation, old and image(old), new and image(new)))
            _, xmax, running = snapshot.split(":")
            transaction.snapshot = Snapshot(int(xmax), frozenset(map(int, re.findall(r"\d+", running))))
        return {
            table: sorted(transactions.values(), key=lambda transaction: transaction.commit_lsn)
            for table, transactions in tables.items()
        }

    def _commits(self) -> dict[int, int]:
        # The switch also writes out the asynchronous commits.
        end = self._stack.value("SELECT pg_switch_wal()::text")
        server = self._stack.pg
        span = [f"--start={self._start}", f"--end={end}"]
        # Unless it is given files, it reads the header of any, which may be one that is not in use yet.
        names = "SELECT pg_walfile_name(%s), pg_walfile_name(%s::pg_lsn - 1)"
        span += self._stack.sql(names, [self._start, end])[0]
        records = server.run("pg_waldump", "--rmgr=Transaction", "--path", server.data_dir / "pg_wal", *span)
        return {
            int(prepared or xid): int(high, 16) << 32 | int(low, 16)
            for xid, high, low, prepared in COMMIT_RECORD.findall(records)
        }
