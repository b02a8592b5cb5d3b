"""Reads GoogleSQL's syntax trees, and translates between its types and BigQuery's field resources."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from googlesql import SqlError, types

Json = dict[str, Any]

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


def set_columns(table: Any, fields: list[Json]) -> None:
    for field in fields:
        set_type(table.column.add(name=field["name"], is_writable_column=True).type, field)


def type_text(field: Json) -> str:
    text = {"INTEGER": "INT64", "FLOAT": "FLOAT64", "BOOLEAN": "BOOL"}.get(field["type"], str(field["type"]))
    if text == "RECORD":
        text = "STRUCT<{}>".format(
            ", ".join(f"`{child['name']}` {type_text(child)}" for child in field["fields"])
        )
    elif text == "RANGE":
        text = f"RANGE<{field['rangeElementType']['type']}>"
    return f"ARRAY<{text}>" if field.get("mode") == "REPEATED" else text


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
        fields.append(
            to_field(f"f{count}_" if not base else f"{base}_{count}" if count else base, column.column.type)
        )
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


def find(node: Any, message_name: str, nested: bool = True) -> Iterator[Any]:
    """The nodes of one kind. Without `nested`, none that lies inside another."""
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if node.DESCRIPTOR.name == message_name:
            yield node
            if not nested:
                continue
        waiting += reversed([child for _, child in children(node)])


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
    used = {
        c.column.column_id for n, c in enumerate(query.output_column_list) if outputs is None or n in outputs
    }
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
    return {"BYTES": f"FROM_BASE64({literal})", "JSON": f"JSON {literal}"}.get(
        name, f"CAST({literal} AS {name})"
    )


def added_field(column: Any) -> Json:
    notes = column.annotations
    if (
        column.HasField("default_value")
        or notes.option_list
        or notes.child_list
        or notes.type_parameters.child_list
    ):
        raise unsupported("defaults, options or nested parameters on an added column")
    field = to_field(column.name, column.type)
    if notes.not_null:
        field["mode"] = "REQUIRED"
    if (digits := notes.type_parameters.numeric_type_parameters).precision:
        field |= {"precision": digits.precision, "scale": digits.scale}
    if length := notes.type_parameters.string_type_parameters.max_length:
        field["maxLength"] = length
    return field
