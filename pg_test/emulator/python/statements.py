"""Analyzes and runs one statement after another for the emulator, which is at the other end of the pipes.

The emulator sends a task. This process asks for the tables that the task names, and ends with a verdict: a
query's result, the meaning of a DDL statement, or an error.

A statement is analyzed as it was written. A query is then run in an expanded form: GoogleSQL's catalog
messages cannot describe a view, so each view becomes a subquery, and the evaluator pays for every cell it is
given, so each table becomes a subquery over just the columns that are read.
"""

import json
import os
import select
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from googlesql import GoogleSql, SqlError
from trees import (
    Json,
    added_field,
    columns_read,
    concrete,
    find,
    parameter_text,
    path_of,
    result_fields,
    set_columns,
    span,
    type_text,
    unsupported,
    view_fields,
)

MAX_VIEW_DEPTH = 16
# WebAssembly never gives memory back, so a process that has grown this large makes way for a new one.
MAX_MEMORY = 1 << 30

DML = {
    "ResolvedInsertStmtProto": "INSERT",
    "ResolvedUpdateStmtProto": "UPDATE",
    "ResolvedDeleteStmtProto": "DELETE",
    "ResolvedMergeStmtProto": "MERGE",
    "ResolvedTruncateStmtProto": "TRUNCATE_TABLE",
}


class RefusedError(Exception):
    """The emulator would not answer a question. It has the reason, and reports that."""


def send(header: Json, data: bytes = b"") -> None:
    sys.stdout.buffer.write(json.dumps({**header, "size": len(data)}).encode() + b"\n")
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def receive() -> tuple[Json, bytes]:
    line = sys.stdin.buffer.readline()
    if not line:
        os._exit(0)
    header = json.loads(line)
    return header, sys.stdin.buffer.read(header["size"])


def ask(what: str, table: Json, **details: Any) -> tuple[Json, bytes]:
    send({"ask": what, "table": table, **details})
    header, data = receive()
    if header.get("refused"):
        raise RefusedError
    return header, data


@dataclass(frozen=True)
class Scope:
    project: str
    dataset: str | None
    depth: int = 0

    def resolve(self, path: Any) -> Json:
        parts = ".".join(path).split(".")
        if parts[-2:-1] == ["INFORMATION_SCHEMA"]:
            parts[-2:] = [".".join(parts[-2:])]
        dataset = parts[-2] if len(parts) > 1 else self.dataset
        if dataset is None:
            raise SqlError(f'Table "{parts[0]}" must be qualified with a dataset (e.g. dataset.table).')
        if dataset.startswith("region-"):
            raise unsupported("the INFORMATION_SCHEMA of a region")
        return {"project": ".".join(parts[:-2]) or self.project, "dataset": dataset, "table": parts[-1]}


@dataclass(frozen=True)
class Table:
    address: Json
    fields: list[Json]
    view: "Statement | None" = None

    @property
    def key(self) -> str:
        return ".".join(self.address.values())


class Statement:
    """One statement, analyzed against the tables that it names."""

    def __init__(self, engine: GoogleSql, sql: str, scope: Scope, parameters: list[Json]) -> None:
        if scope.depth > MAX_VIEW_DEPTH:
            raise SqlError(f"Views are nested more than {MAX_VIEW_DEPTH} levels deep")
        self.engine, self.scope, self.source = engine, scope, sql.encode()
        self.tree = concrete(engine.parse(sql))
        self.tables: dict[str, Table] = {}
        self.paths = engine.table_names(sql)
        self.request = engine.new_request(self.replace_tables(lambda name: f"`{name}`"))
        if self.tree.DESCRIPTOR.name == "ASTAlterTableStatementProto":
            self.add_table(path_of(self.tree.parent.path), optional=self.tree.parent.is_if_exists)
        for path in sorted(self.paths):
            self.add_table(path)
        if parameters:
            self.add_parameters(parameters)
        self.resolved = concrete(engine.analyze(self.request))

    def replace_tables(self, replacement: Callable[[str], str], part: slice = slice(None)) -> str:
        """The SQL with other text for each table that it reads. The tables keep their implicit aliases."""
        start, stop, _ = part.indices(len(self.source))
        uses = [
            u for u in find(self.tree, "ASTTablePathExpressionProto") if path_of(u.path_expr) in self.paths
        ]
        pieces = []
        for use in sorted(uses, key=lambda use: span(use.path_expr).start):
            name, place = ".".join(path_of(use.path_expr)), span(use.path_expr)
            # A name of one part could mean a WITH query here, and the table elsewhere in the statement.
            if "." in name:
                alias = "" if use.HasField("alias") else f" AS `{name.rpartition('.')[2]}`"
                pieces += [self.source[start : place.start].decode(), replacement(name), alias]
                start = place.stop
        return "".join(pieces) + self.source[start:stop].decode()

    def add_table(self, path: tuple[str, ...], optional: bool = False) -> None:
        name, address = ".".join(path), self.scope.resolve(path)
        catalogs = []
        if name not in self.tables:
            found, _ = ask("schema", address, optional=optional)
            if found["fields"] is None:
                return
            self.tables[name] = Table(address, found["fields"])
            catalogs.append((self.request.simple_catalog, name))
            if found["view"] is not None:
                scope = Scope(address["project"], None, self.scope.depth + 1)
                view = Statement(self.engine, found["view"], scope, [])
                self.tables[name] = Table(address, view.as_view(), view)
        # The target of DML or DDL keeps its path, and is looked up through a catalog for each part.
        if len(path) > 1:
            catalog = self.request.simple_catalog
            for part in path[:-1]:
                catalog = next((c for c in catalog.catalog if c.name == part), None) or catalog.catalog.add(
                    name=part
                )
            catalogs.append((catalog, path[-1]))
        for catalog, key in catalogs:
            set_columns(catalog.table.add(name=name, name_in_catalog=key), self.tables[name].fields)

    def constants(self, expressions: list[str]) -> Any:
        return self.engine.evaluate(self.engine.new_request("SELECT " + ", ".join(expressions)))

    def add_parameters(self, parameters: list[Json]) -> None:
        if not all(parameter.get("name") for parameter in parameters):
            raise unsupported("positional parameters")
        try:
            texts = [parameter_text(p["parameterType"], p.get("parameterValue") or {}) for p in parameters]
        except (KeyError, TypeError, AttributeError) as error:
            raise SqlError(f"Invalid query parameter: {error!r}") from error
        row = self.constants(texts)
        values = row.content.table_data.row[0].cell
        for parameter, column, value in zip(parameters, row.prepared.columns, values, strict=True):
            self.request.options.query_parameters.add(name=parameter["name"], type=column.type)
            self.request.params.add(name=parameter["name"].lower(), value=value)

    def as_view(self) -> list[Json]:
        if self.resolved.DESCRIPTOR.name != "ResolvedQueryStmtProto":
            raise SqlError("The definition of a view must be a query")
        return view_fields(self.resolved.output_column_list)

    def add_reads(self, outputs: set[int] | None, reads: dict[str, tuple[Table, set[int]]]) -> None:
        """Collects the stored columns on which the given columns of this query depend."""
        read = columns_read(self.resolved, outputs)
        for name, table in self.tables.items():
            columns = read.get(name, set())
            if table.view is None:
                reads.setdefault(table.key, (table, set()))[1].update(columns)
            else:
                table.view.add_reads(columns, reads)

    def expanded(self, stored: dict[str, str]) -> str:
        """The query over stored tables only. `stored` has the query that stands for each of them."""

        def query(name: str) -> str:
            table = self.tables[name]
            return stored[table.key] if table.view is None else table.view.expanded(stored)

        sql = self.replace_tables(lambda name: f"({query(name)})", span(self.tree.query))
        # The names of one part are still there. An outer WITH defines them, and any inner one hides that.
        short = ", ".join(f"`{name}` AS ({query(name)})" for name in self.tables if "." not in name)
        return f"WITH {short} ({sql})" if short else sql

    def run(self) -> bytes:
        reads: dict[str, tuple[Table, set[int]]] = {}
        self.add_reads(None, reads)
        request, stored = self.request, {}
        request.simple_catalog.ClearField("table")
        request.simple_catalog.ClearField("catalog")
        for number, (key, (table, columns)) in enumerate(reads.items()):
            if not table.fields:
                raise SqlError(f"Table {key} does not have a schema")
            name, fields = f"stored.{number}", [table.fields[column] for column in sorted(columns)]
            if any(field["type"] == "GEOGRAPHY" for field in fields):
                raise unsupported("reading GEOGRAPHY in SQL")
            set_columns(request.simple_catalog.table.add(name=name), fields)
            _, rows = ask("rows", table.address, columns=sorted(columns))
            request.table_content[name].table_data.SetInParent()
            request.table_content[name].table_data.MergeFromString(rows)
            # An unread column stays as a NULL, so that stars and ordinals keep their meaning.
            items = [
                f"`{field['name']}`"
                if column in columns
                else f"CAST(NULL AS {type_text(field)}) `{field['name']}`"
                for column, field in enumerate(table.fields)
            ]
            stored[key] = f"SELECT {', '.join(items)} FROM `{name}`"
        request.sql = self.expanded(stored)
        return bytes(self.engine.evaluate(request).content.table_data.SerializeToString())

    def verdict(self, run: bool) -> tuple[Json, bytes]:
        node, kind = self.resolved, self.resolved.DESCRIPTOR.name
        if kind == "ResolvedQueryStmtProto":
            fields = result_fields(node.output_column_list)
            return {"type": "SELECT", "fields": fields}, self.run() if run else b""
        if kind in DML:
            return {"type": DML[kind], "table": self.tables[node.table_scan.table.name].address}, b""
        if kind == "ResolvedDropStmtProto" and node.object_type.upper() in ("TABLE", "VIEW"):
            table = self.scope.resolve(node.name_path)
            return {
                "type": f"DROP_{node.object_type.upper()}",
                "table": table,
                "conditional": node.is_if_exists,
            }, b""
        if kind == "ResolvedCreateViewStmtProto":
            return self.with_options(self.create_view(), list(self.tree.parent.options_list.options_entries))
        if kind in ("ResolvedAlterTableStmtProto", "ResolvedAlterTableSetOptionsStmtProto"):
            return self.with_options(self.alter_table(), list(find(self.tree, "ASTOptionsEntryProto")))
        raise unsupported(
            f"this kind of statement ({kind.removeprefix('Resolved').removesuffix('StmtProto')})"
        )

    def with_options(self, verdict: Json, entries: list[Any]) -> tuple[Json, bytes]:
        if not entries:
            return verdict, b""
        values = self.constants([self.source[span(entry.value)].decode() for entry in entries])
        names = [entry.name.id_string for entry in entries]
        return {**verdict, "options": names}, values.content.table_data.SerializeToString()

    def create_view(self) -> Json:
        view, create = self.resolved.parent, self.resolved.parent.parent
        if view.has_explicit_columns or view.recursive or create.create_scope:
            raise unsupported("views that are temporary, recursive or have a column list")
        table = self.scope.resolve(create.name_path)
        query = self.source[span(self.tree.parent.query)].decode()
        mode = (
            create.DESCRIPTOR.fields_by_name["create_mode"]
            .enum_type.values_by_number[create.create_mode]
            .name
        )
        return {
            "type": "CREATE_VIEW",
            "table": table,
            "query": query,
            # Analyzed again, because a view has no default dataset and no parameters.
            "fields": Statement(self.engine, query, Scope(table["project"], None, 1), []).as_view(),
            "replace": mode == "CREATE_OR_REPLACE",
            "conditional": mode == "CREATE_IF_NOT_EXISTS",
        }

    def alter_table(self) -> Json:
        # A lone SET OPTIONS resolves to a node of its own, which has no list of actions.
        has_actions = self.resolved.DESCRIPTOR.name == "ResolvedAlterTableStmtProto"
        alter = self.resolved.parent if has_actions else self.resolved
        existing = {c.name.lower() for table in self.request.simple_catalog.table for c in table.column}
        fields = []
        for action in map(concrete, alter.alter_action_list if has_actions else []):
            kind = action.DESCRIPTOR.name.removeprefix("Resolved").removesuffix("ActionProto")
            if kind == "AddColumn":
                if not (action.is_if_not_exists and action.column_definition.name.lower() in existing):
                    fields.append(added_field(action.column_definition))
            elif kind != "SetOptions":
                raise unsupported(f"this action of ALTER TABLE ({kind})")
        table = self.scope.resolve(alter.name_path)
        return {"type": "ALTER_TABLE", "table": table, "fields": fields, "conditional": alter.is_if_exists}


def perform(engine: GoogleSql, task: Json) -> tuple[Json, bytes]:
    is_view = task["goal"] == "view"
    scope = Scope(task["project"], task["dataset"], int(is_view))
    statement = Statement(engine, task["sql"], scope, task["parameters"])
    return ({"fields": statement.as_view()}, b"") if is_view else statement.verdict(task["goal"] == "run")


def exit_with_parent() -> None:
    """Ends the process when its input closes, even in the middle of a query."""
    poller = select.poll()
    poller.register(sys.stdin, select.POLLHUP)
    poller.poll()
    os._exit(0)


def main(cache: str) -> None:
    threading.Thread(target=exit_with_parent, daemon=True).start()
    sys.setrecursionlimit(20_000)
    engine = GoogleSql(Path(cache))
    while True:
        task, _ = receive()
        damaged = False
        try:
            verdict, data = perform(engine, task)
        except (SqlError, RefusedError) as error:
            verdict, data = {"error": str(error)}, b""
        except Exception as error:
            # A trap leaves the module's memory in an unknown state.
            traceback.print_exc()
            verdict, data, damaged = (
                {"error": f"The emulator's SQL evaluator failed: {error!r:.300}"},
                b"",
                True,
            )
        exiting = damaged or engine.memory_size() > MAX_MEMORY
        send({**verdict, "exiting": exiting}, data)
        if exiting:
            return
