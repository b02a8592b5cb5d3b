"""Analyzes and runs one statement after another for the emulator, which is at the other end of the pipes.

The emulator sends a task. This process asks for the tables that the task names, and ends with a verdict: a
query's result, the meaning of a DDL statement, or an error. GoogleSQL's catalog messages cannot describe a
view, so a view is run first and its result stands in as a table.
"""

import json
import os
import select
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from googlesql import GoogleSql, SqlError, types

Json = dict[str, Any]

MAX_VIEW_DEPTH = 16
# WebAssembly never gives memory back, so a process that has grown this large makes way for a new one.
MAX_MEMORY = 1 << 30

KINDS = {
    "BOOLEAN": types.TYPE_BOOL,
    "INTEGER": types.TYPE_INT64,
    "FLOAT": types.TYPE_DOUBLE,
    "RECORD": types.TYPE_STRUCT,
    **{name: types.TypeKind.Value(f"TYPE_{name}") for name in ("STRING", "BYTES", "NUMERIC", "BIGNUMERIC")},
    **{name: types.TypeKind.Value(f"TYPE_{name}") for name in ("DATE", "TIME", "DATETIME", "TIMESTAMP")},
    **{name: types.TypeKind.Value(f"TYPE_{name}") for name in ("JSON", "INTERVAL", "RANGE", "GEOGRAPHY")},
}
TYPE_NAMES = {kind: name for name, kind in KINDS.items()}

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


def unsupported(what: str) -> SqlError:
    return SqlError(f"The emulator does not support {what}")


def set_type(target: Any, field: Json) -> None:
    if field.get("mode") == "REPEATED":
        target.type_kind = types.TYPE_ARRAY
        target = target.array_type.element_type
    target.type_kind = KINDS[field["type"]]
    if "rangeElementType" in field:
        set_type(target.range_type.element_type, field["rangeElementType"])
    for child in field.get("fields", []):
        set_type(target.struct_type.field.add(field_name=child["name"]).field_type, child)


def to_field(name: str, sql_type: Any) -> Json:
    field: Json = {"name": name, "mode": "NULLABLE"}
    if sql_type.type_kind == types.TYPE_ARRAY:
        field["mode"] = "REPEATED"
        sql_type = sql_type.array_type.element_type
    if sql_type.type_kind not in TYPE_NAMES:
        raise SqlError(f"Column {name} cannot be of type {types.TypeKind.Name(sql_type.type_kind)}")
    field["type"] = TYPE_NAMES[sql_type.type_kind]
    if field["type"] == "RANGE":
        field["rangeElementType"] = {"type": TYPE_NAMES[sql_type.range_type.element_type.type_kind]}
    elif field["type"] == "RECORD":
        children = enumerate(sql_type.struct_type.field, 1)
        field["fields"] = [to_field(c.field_name or f"_field_{n}", c.field_type) for n, c in children]
    return field


def result_fields(columns: Any) -> list[Json]:
    """Names the anonymous columns f0_, f1_, ... and the repeats of a name a_1, a_2, ..."""
    fields: list[Json] = []
    uses: defaultdict[str, int] = defaultdict(int)
    for column in columns:
        base = "" if column.name.startswith("$") else column.name
        count = uses[base.lower()]
        uses[base.lower()] += 1
        fields.append(to_field(f"f{count}_" if not base else f"{base}_{count}" if count else base, column.column.type))
    return fields


def view_fields(columns: Any) -> list[Json]:
    fields = result_fields(columns)
    if any(field["name"] != column.name for field, column in zip(fields, columns, strict=True)):
        raise SqlError("Every column of a view needs a name, and no two may have the same")
    return fields


def concrete(node: Any) -> Any:
    """Unwraps the `Any...Proto` messages that stand for a node's abstract classes."""
    while node.DESCRIPTOR.name.startswith("Any"):
        node = node.ListFields()[0][1]
    return node


def children(node: Any) -> Iterator[tuple[str, Any]]:
    for field, value in node.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield field.name, child


def find(node: Any, message_name: str) -> Iterator[Any]:
    if node.DESCRIPTOR.name == message_name:
        yield node
    for _, child in children(node):
        yield from find(child, message_name)


def span(node: Any) -> slice:
    """Where a node of the parse tree lies in the statement, in bytes."""
    node = concrete(node)
    while node.DESCRIPTOR.name != "ASTNodeProto":
        node = node.parent
    return slice(node.parse_location_range.start, node.parse_location_range.end)


def path_of(expression: Any) -> tuple[str, ...]:
    return tuple(name.id_string for name in expression.names)


def columns_read(query: Any, outputs: set[int] | None) -> dict[str, set[int]]:
    """Which columns of each table can affect the given columns of a resolved query's result."""
    used = {c.column.column_id for n, c in enumerate(query.output_column_list) if outputs is None or n in outputs}
    scans = []

    def visit(node: Any, passes_on: bool) -> None:
        if node.DESCRIPTOR.name == "ResolvedColumnProto":
            used.add(node.column_id)
            return
        if node.DESCRIPTOR.name == "ResolvedTableScanProto":
            scans.append(node)
        for name, child in children(node):
            if name == "parent" or node.DESCRIPTOR.name.startswith("Any"):
                visit(child, passes_on)
            # A scan that feeds another only offers its columns. Whatever takes one refers to it again.
            elif not (name == "column_list" and passes_on and node.DESCRIPTOR.name == "ResolvedScanProto"):
                visit(child, name in ("input_scan", "left_scan", "right_scan"))

    visit(query.query, True)
    read: dict[str, set[int]] = {}
    for scan in scans:
        pairs = zip(scan.column_index_list, scan.parent.column_list, strict=True)
        read.setdefault(scan.table.name, set()).update(n for n, column in pairs if column.column_id in used)
    return read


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


def parameter_text(sql_type: Json, value: Json) -> str:
    """A query parameter as a SQL expression, so that GoogleSQL does the parsing."""
    name = sql_type.get("type")
    if name == "ARRAY":
        element = sql_type["arrayType"]
        items = [parameter_text(element, item) for item in value.get("arrayValues") or []]
        return f"ARRAY<{element['type']}>[{', '.join(items)}]"
    if name not in {*KINDS, "BOOL", "INT64", "FLOAT64"} - {"RECORD", "RANGE"}:
        raise unsupported(f"parameters of type {name}")
    text = value.get("value")
    if text is None:
        return f"CAST(NULL AS {name})"
    literal = json.dumps(text if isinstance(text, str) else json.dumps(text), ensure_ascii=False)
    return {"BYTES": f"FROM_BASE64({literal})", "JSON": f"JSON {literal}"}.get(name, f"CAST({literal} AS {name})")


class Statement:
    """One statement, analyzed against the tables that it names."""

    def __init__(self, engine: GoogleSql, sql: str, scope: Scope, parameters: list[Json]) -> None:
        if scope.depth > MAX_VIEW_DEPTH:
            raise SqlError(f"Views are nested more than {MAX_VIEW_DEPTH} levels deep")
        self.engine, self.scope, self.source = engine, scope, sql.encode()
        self.tree = concrete(engine.parse(sql))
        self.tables: dict[str, tuple[Json, Statement | list[Json]]] = {}
        paths = engine.table_names(sql)
        self.request = engine.new_request(self.with_flat_names(paths))
        if self.tree.DESCRIPTOR.name == "ASTAlterTableStatementProto":
            self.add_table(path_of(self.tree.parent.path), optional=self.tree.parent.is_if_exists)
        for path in sorted(paths):
            self.add_table(path)
        if parameters:
            self.add_parameters(parameters)
        self.resolved = concrete(engine.analyze(self.request))

    def with_flat_names(self, paths: set[tuple[str, ...]]) -> str:
        """The evaluator finds rows only under a one-part name, so `d.t` becomes `` `d.t` AS `t` ``."""
        sql = bytearray(self.source)
        uses = [use for use in find(self.tree, "ASTTablePathExpressionProto") if path_of(use.path_expr) in paths]
        for use in sorted(uses, key=lambda use: -span(use.path_expr).start):
            name = ".".join(path_of(use.path_expr))
            if "." in name:
                alias = "" if use.HasField("alias") else f" AS `{name.rpartition('.')[2]}`"
                sql[span(use.path_expr)] = f"`{name}`{alias}".encode()
        return sql.decode()

    def add_table(self, path: tuple[str, ...], optional: bool = False) -> None:
        name, table = ".".join(path), self.scope.resolve(path)
        found, _ = ask("schema", table, optional=optional)
        fields = found["fields"]
        if fields is None:
            return
        catalogs = []
        if name not in self.tables:
            self.tables[name] = (table, fields)
            catalogs.append((self.request.simple_catalog, name))
            if found["view"] is not None:
                view = Statement(self.engine, found["view"], Scope(table["project"], None, self.scope.depth + 1), [])
                self.tables[name] = (table, view)
        source = self.tables[name][1]
        # The target of DML or DDL keeps its path, and is looked up through a catalog for each part.
        if len(path) > 1:
            catalog = self.request.simple_catalog
            for part in path[:-1]:
                catalog = next((c for c in catalog.catalog if c.name == part), None) or catalog.catalog.add(name=part)
            catalogs.append((catalog, path[-1]))
        for catalog, key in catalogs:
            entry = catalog.table.add(name=name, name_in_catalog=key)
            for field in source.as_view() if isinstance(source, Statement) else fields:
                set_type(entry.column.add(name=field["name"], is_writable_column=True).type, field)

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

    def run(self, outputs: set[int] | None = None) -> Any:
        """The query's rows. Only the given columns of them are right."""
        read = columns_read(self.resolved, outputs)
        for name, (table, source) in self.tables.items():
            rows = self.request.table_content[name].table_data
            rows.SetInParent()
            if name not in read:
                continue
            if isinstance(source, Statement):
                rows.CopyFrom(source.run(read[name]))
            elif any(source[column]["type"] == "GEOGRAPHY" for column in read[name]):
                raise unsupported("reading GEOGRAPHY in SQL")
            else:
                rows.ParseFromString(ask("rows", table, columns=sorted(read[name]))[1])
        return self.engine.evaluate(self.request).content.table_data

    def verdict(self, run: bool) -> tuple[Json, bytes]:
        node, kind = self.resolved, self.resolved.DESCRIPTOR.name
        if kind == "ResolvedQueryStmtProto":
            fields = result_fields(node.output_column_list)
            return {"type": "SELECT", "fields": fields}, self.run().SerializeToString() if run else b""
        if kind in DML:
            return {"type": DML[kind], "table": self.tables[node.table_scan.table.name][0]}, b""
        if kind == "ResolvedDropStmtProto" and node.object_type.upper() in ("TABLE", "VIEW"):
            table = self.scope.resolve(node.name_path)
            return {"type": f"DROP_{node.object_type.upper()}", "table": table, "conditional": node.is_if_exists}, b""
        if kind == "ResolvedCreateViewStmtProto":
            return self.with_options(self.create_view(), list(self.tree.parent.options_list.options_entries))
        if kind in ("ResolvedAlterTableStmtProto", "ResolvedAlterTableSetOptionsStmtProto"):
            return self.with_options(self.alter_table(), list(find(self.tree, "ASTOptionsEntryProto")))
        raise unsupported(f"this kind of statement ({kind.removeprefix('Resolved').removesuffix('StmtProto')})")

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
        mode = create.DESCRIPTOR.fields_by_name["create_mode"].enum_type.values_by_number[create.create_mode].name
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


def added_field(column: Any) -> Json:
    notes = column.annotations
    if column.HasField("default_value") or notes.option_list or notes.child_list or notes.type_parameters.child_list:
        raise unsupported("defaults, options or nested parameters on an added column")
    field = to_field(column.name, column.type)
    if notes.not_null:
        field["mode"] = "REQUIRED"
    if (digits := notes.type_parameters.numeric_type_parameters).precision:
        field |= {"precision": digits.precision, "scale": digits.scale}
    if length := notes.type_parameters.string_type_parameters.max_length:
        field["maxLength"] = length
    return field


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
            verdict, data, damaged = {"error": f"The emulator's SQL evaluator failed: {error!r:.300}"}, b"", True
        exiting = damaged or engine.memory_size() > MAX_MEMORY
        send({**verdict, "exiting": exiting}, data)
        if exiting:
            return
