"""A database of tables that hold marked values, and what the steps need to know of it.

Tables come in families, by the first letter of their names. A family's text columns hold marks, by their
defaults, and so does its varchar column in the rows whose smallint is 13. What each is stays so through
renames, copies and restores, so the steps can ask the catalog. No statement has a mark in its text.
"""

import re
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg.errors import Diagnostic

from canary import oracle
from harness.stack import Stack

DATABASE = "shop"
ADMIN = "admin"
EXCLUDED = "x"
SETUP = f"""
CREATE EXTENSION bq_cdc; SELECT bq_cdc.grant_admin('{ADMIN}'); CREATE SCHEMA archive; CREATE SEQUENCE ids;
CREATE FUNCTION public.mark(text) RETURNS text IMMUTABLE LANGUAGE sql RETURN reverse('_YRANAC') || $1 || '.'
"""
RELATIONS = """
SELECT c.oid::regclass::text, relname, relkind::text, relispartition,
       relhassubclass OR c.oid IN (SELECT inhrelid FROM pg_inherits),
       obj_description(c.oid) IS NOT DISTINCT FROM 'backup',
       ARRAY(SELECT ARRAY[attname::text, atttypid::regtype::text] FROM pg_attribute
             WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
FROM pg_class c WHERE relnamespace::regnamespace::text IN ('public', 'archive') AND relkind IN ('r', 'p') ORDER BY relname
"""
# A missing table, a deadlock, a syntax error, or on Postgres 16 and later a partition that generates a column.
POSTGRES_REFUSALS = ("42P01", "40P01", "42601", "42804")
CALL = re.compile(
    r"SELECT bq_cdc\.(?:add_table|alter_table|remove_table)\(.*?\);(?: SELECT bq_cdc\..*?\);)*", re.DOTALL
)


@dataclass
class Table:
    name: str
    bare_name: str
    kind: str
    is_partition: bool
    has_relatives: bool
    # A copy that nothing but its columns' names ties to the original.
    is_backup: bool
    columns: list[list[str]]

    @property
    def family(self) -> str:
        return self.bare_name[0]

    def of_type(self, type_name: str) -> list[str]:
        return [name for name, found in self.columns if found == type_name]


class World:
    def __init__(self, stack: Stack, has_restores: bool) -> None:
        self.stack = stack
        self.has_restores = has_restores
        self.revealed: set[str] = set()
        # The calls that the product's hints have suggested.
        self.hints: list[str] = []
        self.document: Any = None
        self.log: list[str] = []
        # The notices and errors that have not been checked yet.
        self.heard: list[str] = []
        self._names = 0
        stack.sql(f"CREATE ROLE {ADMIN} IN ROLE pg_read_all_data")
        self.create_database()
        self.connection.execute(SETUP.encode())
        self.connection.execute("SELECT bq_cdc.set_destination(%s, %s)", [stack.bq.project, stack.bq.dataset])

    def create_database(self) -> None:
        self.stack.sql(f"CREATE DATABASE {DATABASE}")
        self.connection = self.stack.pg.connect(DATABASE)
        self.connection.add_notice_handler(self._hear)

    def drop_database(self) -> None:
        self.connection.close()
        self.stack.sql(f"DROP DATABASE {DATABASE} WITH (FORCE)")

    def new_name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.connection.execute(query.encode()).fetchall()

    def tables(self) -> list[Table]:
        return [Table(*row) for row in self.rows(RELATIONS)]

    def run(self, statements: str) -> bool:
        """False if they were refused. An internal error is no refusal."""
        self.log.append(statements)
        try:
            self.connection.execute(statements.encode())
        except psycopg.Error as error:
            self.log.append(f"    -- {error.diag.message_primary}")
            self._hear(error.diag)
            is_ours = "bq_cdc." in statements and not error.diag.message_hint
            if error.sqlstate in (None, "XX000") or (is_ours and error.sqlstate not in POSTGRES_REFUSALS):
                raise
            return False
        return True

    def overhear(self, place: str, text: str) -> None:
        oracle.check(place, text, self.revealed)
        self.hints = (self.hints + CALL.findall(text))[-20:]

    def _hear(self, message: Diagnostic) -> None:
        self.log.extend(f"    -- {text}" for text in [message.message_detail] if text)
        self.heard.append(f"{message.message_primary}\n{message.message_detail}\n{message.message_hint}")
