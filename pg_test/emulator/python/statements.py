"""Analyzes a statement against the emulator's tables, and runs it if it is a query.

A statement is analyzed as it was written. A query is then run in an expanded form: GoogleSQL's catalog
messages cannot describe a view, so each view becomes a subquery, and the evaluator pays for every cell it is
given, so each table becomes a subquery over just the columns that are read. Nor can they describe a table
function, so each call is run first and its result stands in as a table. The evaluator has no GEOGRAPHY,
so in that form each one is its WKT in a STRING.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from googlesql import GoogleSql, SqlError, types
from pipe import ask
from trees import (
    Json,
    check_geography_uses,
    columns_read,
    concrete,
    find,
    geography_as_text,
    geography_types,
    path_of,
    result_fields,
    set_columns,
    set_type,
    span,
    type_text,
    view_fields,
)

MAX_VIEW_DEPTH = 16


@dataclass(frozen=True)
class Table:
    key: str
    fields: list[Json]
    # Gives the encoded rows, cut down to the given columns.
    read: Callable[[list[int]], bytes]
    view: "Statement | None" = None
    # Whether `read` gives every column, whichever are asked for.
    is_whole: bool = False
    # What the row access policies leave to the reader.
    filter: str | None = None
    # Of a stored table, and the place of the time column that it is partitioned by.
    address: Json | None = None
    partitioned_by: int | None = None
    # Of a function's result: the query of its arguments, and its body with those that are constants.
    call: "Callable[[], tuple[Statement, Statement]] | None" = None


def stored_table(address: Json, fields: list[Json], row_filter: str | None = None) -> Table:
    def read(used: list[int]) -> bytes:
        return ask("rows", address, columns=[*range(len(fields))] if row_filter else used, used=used)[1]

    return Table(".".join(address.values()), fields, read, filter=row_filter, address=address)


def held_table(key: str, fields: list[Json], rows: Any) -> Table:
    return Table(key, fields, lambda _: bytes(rows().SerializeToString()), is_whole=True)


@dataclass(frozen=True)
class Scope:
    """What the names in a statement mean."""

    engine: GoogleSql
    project: str
    dataset: str | None = None
    depth: int = 0
    # Each has a name, a type and a value.
    parameters: Sequence[tuple[str, Any, Any]] = ()
    # A function's arguments, each a field and a value. A column hides one.
    constants: Mapping[str, tuple[Json, Any]] = field(default_factory=dict)
    # Tables that exist for one statement. Their names have a dot, so that no WITH query hides one.
    scratch: Mapping[str, Table] = field(default_factory=dict)

    def resolve(self, path: Any) -> Json:
        parts = ".".join(path).split(".")
        if parts[-2:-1] == ["INFORMATION_SCHEMA"]:
            parts[-2:] = [".".join(parts[-2:])]
        dataset = parts[-2] if len(parts) > 1 else self.dataset
        if dataset is None:
            raise SqlError(f'Table "{parts[0]}" must be qualified with a dataset (e.g. dataset.table).')
        return {"project": ".".join(parts[:-2]) or self.project, "dataset": dataset, "table": parts[-1]}

    def inside(self, address: Json, arguments: Sequence[Json] = (), values: Any = None) -> "Scope":
        """The scope of a view or function, which has no default dataset and no parameters."""
        constants = {a["name"]: (a, values[n] if values else None) for n, a in enumerate(arguments)}
        return Scope(self.engine, address["project"], depth=self.depth + 1, constants=constants)

    def having(self, *tables: Table) -> "Scope":
        return replace(self, scratch={**self.scratch, **{table.key: table for table in tables}})


class Statement:
    """One statement, analyzed against the tables that it names."""

    def __init__(self, scope: Scope, sql: str) -> None:
        if scope.depth > MAX_VIEW_DEPTH:
            raise SqlError(f"Views are nested more than {MAX_VIEW_DEPTH} levels deep")
        engine = scope.engine
        self.scope, self.source = scope, sql.encode()
        self.tree = concrete(engine.parse(sql))
        self.tables: dict[str, Table] = {}
        self.paths = engine.table_names(sql)
        calls = list(find(self.tree, "ASTTVFProto", nested=False))
        self.uses = self.find_uses(calls)
        self.request = engine.new_request(self.replace_tables(lambda name: f"`{name}`"))
        if self.tree.DESCRIPTOR.name == "ASTAlterTableStatementProto":
            self.add_table(path_of(self.tree.parent.path), optional=self.tree.parent.is_if_exists)
        for path in sorted(self.paths):
            self.add_table(path)
        for call in calls:
            self.add_call(call)
        for name, sql_type, value in scope.parameters:
            self.request.options.query_parameters.add(name=name, type=sql_type)
            self.request.params.add(name=name.lower(), value=value)
        for name, (declared, value) in scope.constants.items():
            constant = self.request.simple_catalog.constant.add(name_path=[name])
            constant.value.SetInParent()
            set_type(constant.type, declared)
            # The analyzer would refuse WKT as the value of a GEOGRAPHY, so that waits until the query runs.
            if value is not None and not geography_types(constant.type):
                constant.value.CopyFrom(value)
        self.resolved = concrete(engine.analyze(self.request))

    @property
    def kind(self) -> str:
        return str(self.resolved.DESCRIPTOR.name.removeprefix("Resolved").removesuffix("StmtProto"))

    @property
    def fields(self) -> list[Json]:
        return result_fields(self.resolved.output_column_list)

    def text(self, node: Any) -> str:
        return self.source[span(node)].decode()

    def call_name(self, call: Any) -> str:
        return f"call.{id(self)}.{span(call).start}"

    def find_uses(self, calls: list[Any]) -> list[tuple[slice, str, str]]:
        """Where each table or call stands, its name, and the alias that must follow its replacement."""
        uses = []
        for use in find(self.tree, "ASTTablePathExpressionProto"):
            name = ".".join(path_of(use.path_expr))
            # A name of one part could mean a WITH query here, and the table elsewhere in the statement.
            if path_of(use.path_expr) in self.paths and "." in name:
                alias = "" if use.HasField("alias") else f" AS `{name.rpartition('.')[2]}`"
                uses.append((span(use.path_expr), name, alias))
        for call in calls:
            alias = f" AS `{call.alias.identifier.id_string}`" if call.HasField("alias") else ""
            uses.append((span(call), self.call_name(call), alias))
        return sorted(uses, key=lambda use: use[0].start)

    def replace_tables(self, replacement: Callable[[str], str], part: slice = slice(None)) -> str:
        """The SQL with other text for each table that it reads."""
        start, stop, _ = part.indices(len(self.source))
        pieces = []
        for place, name, alias in self.uses:
            # A table in the arguments of a call has gone with the call.
            if place.start >= start:
                pieces += [self.source[start : place.start].decode(), replacement(name), alias]
                start = place.stop
        return "".join(pieces) + self.source[start:stop].decode()

    def look_up(self, path: tuple[str, ...], optional: bool) -> Table | None:
        if (name := ".".join(path)) in self.scope.scratch:
            return self.scope.scratch[name]
        address = self.scope.resolve(path)
        found, _ = ask("schema", address, optional=optional, reads=path in self.paths)
        if found["fields"] is None:
            return None
        table = stored_table(address, found["fields"], found.get("filter"))
        if found["view"] is None:
            return replace(table, partitioned_by=found.get("partitioned_by"))
        view = Statement(self.scope.inside(address), found["view"])
        return replace(table, fields=view.as_view(), view=view)

    def add_table(self, path: tuple[str, ...], optional: bool = False) -> None:
        name = ".".join(path)
        catalogs = []
        if name not in self.tables:
            if (table := self.look_up(path, optional)) is None:
                return
            self.tables[name] = table
            catalogs.append((self.request.simple_catalog, name))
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

    def add_call(self, call: Any) -> None:
        address = self.scope.resolve(path_of(call.name))
        routine, _ = ask("routine", address)
        declared, given = routine["arguments"], call.argument_entries
        if len(declared) != len(given) or not all(entry.HasField("expr") for entry in given):
            raise SqlError(f"No matching signature for {address['table']}: it takes {len(declared)} scalars")
        # An array of a stated type coerces its elements as a call does its arguments.
        pairs = zip(declared, given, strict=True)
        items = [f"ARRAY<{type_text(a)}>[{self.text(entry.expr)}][OFFSET(0)]" for a, entry in pairs]
        # The calls in a new function may use its arguments. They are checked with its body alone.
        is_nested = self.tree.DESCRIPTOR.name == "ASTCreateTableFunctionStatementProto"
        arguments = Statement(self.scope, "SELECT " + ", ".join([*([] if is_nested else items), "0"]))

        @functools.cache
        def body(is_bound: bool) -> Statement:
            values = arguments.run().row[0].cell if is_bound else None
            return Statement(self.scope.inside(address, declared, values), routine["body"])

        name = self.call_name(call)
        result = held_table(name, body(False).as_view(), lambda: body(True).run())
        self.tables[name] = replace(result, call=lambda: (arguments, body(not arguments.tables)))
        set_columns(self.request.simple_catalog.table.add(name=name), self.tables[name].fields)

    def as_view(self) -> list[Json]:
        if self.kind != "Query":
            raise SqlError("The definition of a view or table function must be a query")
        return view_fields(self.resolved.output_column_list)

    def add_reads(self, outputs: set[int] | None, reads: dict[str, tuple[Table, set[int]]]) -> None:
        """Collects the stored columns on which the given columns of this query depend."""
        read = columns_read(self.resolved, outputs)
        for name, table in self.tables.items():
            columns = set(range(len(table.fields))) if table.is_whole else read.get(name, set())
            if table.view is None:
                reads.setdefault(table.key, (table, set()))[1].update(columns)
            else:
                table.view.add_reads(columns, reads)

    def expanded(self, stored: dict[str, str]) -> str:
        """The query over stored tables only. `stored` has the query that stands for each of them."""

        def query(name: str) -> str:
            table = self.tables[name]
            return stored[table.key] if table.view is None else table.view.expanded(stored)

        check_geography_uses(self.resolved)
        sql = self.replace_tables(lambda name: f"({query(name)})", span(self.tree.query))
        # The names of one part are still there. An outer WITH defines them, and any inner one hides that.
        short = ", ".join(f"`{name}` AS ({query(name)})" for name in self.tables if "." not in name)
        return f"WITH {short} ({sql})" if short else sql

    def run(self) -> Any:
        """The rows of a query, as GoogleSQL's `TableData`."""
        reads: dict[str, tuple[Table, set[int]]] = {}
        self.add_reads(None, reads)
        request, stored = self.request, {}
        request.simple_catalog.ClearField("table")
        request.simple_catalog.ClearField("catalog")
        request.ClearField("table_content")
        for number, (key, (table, columns)) in enumerate(reads.items()):
            if not table.fields:
                raise SqlError(f"Table {key} does not have a schema")
            # A filter may use any column.
            given = range(len(table.fields)) if table.filter else sorted(columns)
            name, fields = f"stored.{number}", [table.fields[column] for column in given]
            set_columns(request.simple_catalog.table.add(name=name), fields)
            request.table_content[name].table_data.SetInParent()
            request.table_content[name].table_data.MergeFromString(table.read(sorted(columns)))
            # An unread column stays as a NULL, so that stars and ordinals keep their meaning.
            items = [
                f"`{field['name']}`"
                if column in columns
                else f"CAST(NULL AS {type_text(field)}) `{field['name']}`"
                for column, field in enumerate(table.fields)
            ]
            stored[key] = f"SELECT {', '.join(items)} FROM `{name}`" + (
                f" WHERE {table.filter}" if table.filter else ""
            )
        for constant in request.simple_catalog.constant:
            if (value := self.scope.constants[constant.name_path[0]][1]) is not None:
                constant.value.CopyFrom(value)
        for sql_type in geography_types(request.simple_catalog):
            sql_type.type_kind = types.TYPE_STRING
        request.sql = geography_as_text(self.scope.engine, self.expanded(stored))
        return self.scope.engine.evaluate(request).content.table_data
