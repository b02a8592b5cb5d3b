"""Reads GoogleSQL's syntax trees, and translates between its types and BigQuery's field resources."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from googlesql import GoogleSql, SqlError, types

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
# These parts of a resolved node hold no column, and are most of a tree.
COLUMNLESS = {"signature", "type", "function", "function_call_info", "type_annotation_map"}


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
            if name in COLUMNLESS:
                continue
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


# The evaluator has no GEOGRAPHY, so what follows turns an analyzed query into one that holds WKT in a STRING.

MAX_COLLECTION_DEPTH = 6
# These take a value of any type, and would show that it is a STRING.
REVEALING_FUNCTION = re.compile(r":(to_json|json_|format$|typeof$)")


def listed(item: str, least: int = 1) -> str:
    """A pattern for a list in WKT, which is EMPTY or in parentheses."""
    return rf"(?: ?EMPTY|\({item}(?:,{item}){{{least - 1},}}\))"


def crossing(a: int, b: int, c: int, d: int) -> str:
    """SQL for whether the edges ab and cd of the ring `v` cross in the plane."""

    def side(p: int, q: int, r: int) -> str:
        return (
            f"((v[{q}].x - v[{p}].x) * (v[{r}].y - v[{p}].y) - (v[{q}].y - v[{p}].y) * (v[{r}].x - v[{p}].x))"
        )

    return f"{side(a, b, c)} * {side(a, b, d)} < 0 AND {side(c, d, a)} * {side(c, d, b)} < 0"


def geography_from(text: str, is_safe: bool) -> str:
    """SQL for ST_GEOGFROMTEXT, which gives the text back if BigQuery would take it."""
    number = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:E[-+]?\d+)?"
    vertex = f"{number} {number}"
    point, line, polygon = rf"(?: ?EMPTY|\({vertex}\))", listed(vertex, 2), listed(listed(vertex, 4))
    polygons = f"POLYGON{polygon}|MULTIPOLYGON{listed(polygon)}"
    others = (
        f"POINT{point}|MULTIPOINT{listed(f'(?:{point}|{vertex})')}"
        f"|LINESTRING{line}|MULTILINESTRING{listed(line)}"
    )
    # A pattern cannot nest, so each whole geometry is replaced with a `g`, from the inside out.
    collection = f"GEOMETRYCOLLECTION{listed('g')}"
    shape = "tidy"
    for pattern in [f"{polygons}|{others}", *[collection] * MAX_COLLECTION_DEPTH]:
        shape = f"REGEXP_REPLACE({shape}, r'{pattern}', 'g')"
    x, y = (f"CAST(SPLIT(p, ' ')[{n}] AS FLOAT64)" for n in (0, 1))
    too_deep = unsupported(f"collections that are nested more than {MAX_COLLECTION_DEPTH} deep")
    # Only a ring within half the globe is like its image in the plane.
    return rf"""WITH(
        wkt AS CAST({text} AS STRING),
        tidy AS REGEXP_REPLACE(TRIM(REGEXP_REPLACE(UPPER(wkt), r'\s+', ' '), ' '), r' ?([(),]) ?', r'\1'),
        shape AS {shape},
        fault AS CASE
            WHEN REGEXP_CONTAINS(shape, r'{collection}') THEN ERROR('{too_deep}')
            WHEN shape != 'g' THEN 'The text is not two-dimensional WKT'
            WHEN EXISTS(
                SELECT 1 FROM UNNEST(REGEXP_EXTRACT_ALL(tidy, r'{vertex}')) p
                WHERE IFNULL(IS_INF(SAFE_{x}) OR ABS(SAFE_{y}) > 90, TRUE)
            ) THEN 'Latitude must be between -90 and 90 degrees, and longitude must be finite'
            WHEN EXISTS(
                SELECT 1 FROM (
                    SELECT ARRAY(
                        SELECT AS STRUCT {x} x, {y} y FROM UNNEST(SPLIT(ring)) p WITH OFFSET n ORDER BY n
                    ) v
                    FROM UNNEST(REGEXP_EXTRACT_ALL(tidy, r'{polygons}')) polygon,
                        UNNEST(REGEXP_EXTRACT_ALL(polygon, r'\(([^()]+)\)')) ring
                )
                WHERE v[0] != v[ARRAY_LENGTH(v) - 1]
                    OR (SELECT COUNT(*) FROM (SELECT DISTINCT x, y FROM UNNEST(v))) < ARRAY_LENGTH(v) - 1
                    OR IF(
                        ARRAY_LENGTH(v) = 5 AND (SELECT MAX(x) / 2 - MIN(x) / 2 < 90 FROM UNNEST(v)),
                        {crossing(0, 1, 2, 3)} OR {crossing(1, 2, 3, 0)},
                        FALSE
                    )
            ) THEN 'Invalid polygon loop: it is open, repeats a vertex or crosses itself'
        END,
        IF(fault IS NULL, wkt, {"NULL" if is_safe else "ERROR('ST_GEOGFROMTEXT failed: ' || fault)"})
    )"""


def check_geography_options(arguments: Any) -> None:
    chosen = set()
    for argument in map(concrete, arguments):
        is_named = argument.DESCRIPTOR.name == "ASTNamedArgumentProto"
        if not is_named or concrete(argument.expr).DESCRIPTOR.name != "ASTBooleanLiteralProto":
            raise unsupported("options of ST_GEOGFROMTEXT that are not named literals")
        if concrete(argument.expr).value:
            chosen.add(argument.name.id_string.lower())
    if "oriented" in chosen and len(chosen) > 1:
        raise SqlError("ST_GEOGFROMTEXT cannot have oriented together with planar or make_valid")
    if "make_valid" in chosen:
        raise unsupported("make_valid")


def geography_types(node: Any) -> list[Any]:
    return [found for found in find(node, "TypeProto") if found.type_kind == types.TYPE_GEOGRAPHY]


def check_geography_uses(resolved: Any) -> None:
    # Walking a large tree is slow, and most have no such type.
    if (
        types.TypeProto(type_kind=types.TYPE_GEOGRAPHY).SerializeToString()
        not in resolved.SerializeToString()
    ):
        return
    for call in find(resolved, "ResolvedFunctionCallBaseProto"):
        if REVEALING_FUNCTION.search(call.function.name) and geography_types(call.signature):
            raise unsupported(f"GEOGRAPHY in {call.function.name.partition(':')[2].upper()}")


def geography_as_text(engine: GoogleSql, sql: str) -> str:
    """The query with STRING for the type GEOGRAPHY, and plain SQL for its functions."""
    if not re.search(r"\b(GEOGRAPHY\b|ST_\w+`?\s*\()", sql, re.IGNORECASE):
        return sql
    source = sql.encode()

    def replacement(node: Any) -> str | None:
        if node.DESCRIPTOR.name == "ASTSimpleTypeProto":
            return "STRING" if ".".join(path_of(node.type_name)).upper() == "GEOGRAPHY" else None
        if node.DESCRIPTOR.name != "ASTFunctionCallProto":
            return None
        *prefix, name = map(str.upper, path_of(node.function))
        if name == "ST_ASTEXT":
            return f"CAST({rewritten(node.arguments[0])} AS STRING)"
        if name == "ST_GEOGFROMTEXT":
            check_geography_options(node.arguments[1:])
            return geography_from(rewritten(node.arguments[0]), is_safe=prefix == ["SAFE"])
        if name.startswith("ST_"):
            raise unsupported(f"the function {name}")
        return None

    def rewritten(root: Any) -> str:
        edits, waiting = [], [root]
        while waiting:
            node = waiting.pop()
            if (text := replacement(node)) is None:
                waiting += [child for _, child in children(node)]
            else:
                edits.append((span(node), text))
        whole = span(root)
        pieces, start = [], whole.start
        for place, text in sorted(edits, key=lambda edit: edit[0].start):
            pieces += [source[start : place.start].decode(), text]
            start = place.stop
        return "".join(pieces) + source[start : whole.stop].decode()

    return rewritten(engine.parse(sql))
