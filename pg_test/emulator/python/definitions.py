"""Turns a DDL statement that GoogleSQL has accepted into an order for the emulator."""

from collections.abc import Sequence
from typing import Any

from googlesql import SqlError
from pipe import ask
from statements import Statement
from trees import Json, added_field, concrete, find, path_of, to_field, unsupported, view_fields

# The functions that BigQuery partitions by, and the types of column that each takes.
PARTITIONING = {
    "DATE": {"TIMESTAMP", "DATETIME"},
    "DATE_TRUNC": {"DATE"},
    "DATETIME_TRUNC": {"DATETIME"},
    "TIMESTAMP_TRUNC": {"TIMESTAMP"},
}


def define(statement: Statement, run: bool) -> str:
    """Has the emulator apply the statement, or only check the right to. Returns the statement's type."""
    if statement.kind not in DESCRIBERS:
        raise unsupported(f"this kind of statement ({statement.kind})")
    order = DESCRIBERS[statement.kind](statement)
    entries = list(find(statement.tree, "ASTOptionsEntryProto"))
    # The first row holds the values of the options, and the others are the rows of a new table.
    data = Statement(
        statement.scope, ", ".join(["SELECT 0", *(statement.text(e.value) for e in entries)])
    ).run()
    if run and order["type"] == "CREATE_TABLE_AS_SELECT":
        data.MergeFrom(Statement(statement.scope, statement.text(statement.tree.query)).run())
    ask("define", data=data.SerializeToString(), options=[e.name.id_string for e in entries], **order)
    return str(order["type"])


def creation(statement: Statement, kind: str, within: Sequence[str] = ()) -> Json:
    """An order is about a table, so that for a dataset names one `within` it."""
    create = statement.resolved
    while create.DESCRIPTOR.name != "ResolvedCreateStatementProto":
        create = create.parent
    if create.create_scope:
        raise unsupported("temporary objects")
    modes = create.DESCRIPTOR.fields_by_name["create_mode"].enum_type.values_by_number
    return {
        "type": kind,
        "table": statement.scope.resolve([*create.name_path, *within]),
        "replace": modes[create.create_mode].name == "CREATE_OR_REPLACE",
        "conditional": modes[create.create_mode].name == "CREATE_IF_NOT_EXISTS",
    }


def create_schema(statement: Statement) -> Json:
    order = creation(statement, "CREATE_SCHEMA", within=["_"])
    if order["replace"] or any(find(statement.tree, "ASTOptionsEntryProto")):
        raise unsupported("CREATE SCHEMA with OR REPLACE or OPTIONS")
    return order


def create_view(statement: Statement) -> Json:
    view = statement.resolved.parent
    if view.has_explicit_columns or view.recursive:
        raise unsupported("views that are recursive or have a column list")
    order, query = creation(statement, "CREATE_VIEW"), statement.text(statement.tree.parent.query)
    fields = Statement(statement.scope.inside(order["table"]), query).as_view()
    return {**order, "query": query, "fields": fields}


def create_function(statement: Statement) -> Json:
    node, order = statement.resolved, creation(statement, "CREATE_TABLE_FUNCTION")
    if node.has_explicit_return_schema or not all(a.HasField("type") for a in node.signature.argument):
        raise unsupported("table functions with RETURNS, ANY TYPE or table arguments")
    pairs = zip(node.argument_name_list, node.signature.argument, strict=True)
    arguments = [to_field(name, argument.type) for name, argument in pairs]
    query = statement.text(statement.tree.query)
    width = len(Statement(statement.scope.inside(order["table"], arguments), query).as_view())
    return {**order, "query": query, "fields": arguments, "width": width}


def grantees(statement: Statement) -> list[str]:
    (listed,) = find(statement.tree, "ASTGranteeListProto")
    return [literal.string_value for literal in find(listed, "ASTStringLiteralProto")]


def create_row_policy(statement: Statement) -> Json:
    node = statement.resolved
    return {
        "type": "CREATE_ROW_ACCESS_POLICY",
        "table": statement.scope.resolve(node.target_name_path),
        "name": node.name,
        "query": statement.text(statement.tree.filter_using.predicate),
        "members": grantees(statement),
        "replace": statement.tree.parent.is_or_replace,
    }


def grant(statement: Statement) -> Json:
    node = statement.resolved.parent
    if [kind.upper() for kind in node.object_type_list] != ["SCHEMA"] or len(node.privilege_list) != 1:
        raise unsupported("GRANT but of one role on a dataset")
    return {
        "type": "GRANT",
        "table": statement.scope.resolve([*node.name_path, "_"]),
        "role": node.privilege_list[0].action_type,
        "members": grantees(statement),
    }


def column_name(expression: Any) -> str:
    node = concrete(expression)
    return (
        path_of(node)[0] if node.DESCRIPTOR.name == "ASTPathExpressionProto" and len(node.names) == 1 else ""
    )


def partitioning(expressions: Any, fields: list[Json]) -> Json:
    node, types = concrete(expressions[0]), {"DATE"}
    column, unit = column_name(node), "DAY"
    if node.DESCRIPTOR.name == "ASTFunctionCallProto":
        function = path_of(node.function)[-1].upper()
        arguments = [column_name(argument) for argument in node.arguments] + ["DAY"] * (function == "DATE")
        if len(arguments) == 2:
            column, unit, types = arguments[0], arguments[1].upper(), PARTITIONING.get(function, set())
        if function == "DATE_TRUNC" and unit not in ("MONTH", "YEAR"):
            types = set()
    found = [field for field in fields if field["name"].lower() == column.lower() and field["type"] in types]
    if len(expressions) > 1 or not found:
        raise SqlError(
            "PARTITION BY expression must be a DATE column, DATE(<timestamp or datetime column>), "
            "DATE_TRUNC(<date column>, MONTH/YEAR), or TIMESTAMP_TRUNC or DATETIME_TRUNC of a column "
            "by HOUR/DAY/MONTH/YEAR. The emulator has no other kinds."
        )
    return {"type": unit, "field": found[0]["name"]}


def create_table(statement: Statement) -> Json:
    node, tree = statement.resolved, statement.tree
    has_query = statement.kind == "CreateTableAsSelect"
    if has_query and tree.parent.HasField("table_element_list"):
        raise unsupported("a column list together with AS SELECT")
    if tree.parent.HasField("like_table_name") or any(
        map(tree.HasField, ["clone_data_source", "copy_data_source"])
    ):
        raise unsupported("LIKE, CLONE and COPY")
    columns = node.parent.column_definition_list
    fields = view_fields(node.output_column_list) if has_query else [added_field(c) for c in columns]
    resource: Json = {"schema": {"fields": fields}}
    if expressions := tree.partition_by.partitioning_expressions:
        resource["timePartitioning"] = partitioning(expressions, fields)
    if expressions := tree.cluster_by.clustering_expressions:
        resource["clustering"] = {"fields": [column_name(expression) for expression in expressions]}
    if node.parent.HasField("primary_key"):
        if not node.parent.primary_key.unenforced:
            raise SqlError("Enforcement of primary keys is not supported")
        key = [fields[offset]["name"] for offset in node.parent.primary_key.column_offset_list]
        resource["tableConstraints"] = {"primaryKey": {"columns": key}}
    return {**creation(statement, "CREATE_TABLE" + "_AS_SELECT" * has_query), "resource": resource}


def drop(statement: Statement) -> Json:
    node = statement.resolved
    what = "TABLE_FUNCTION" if statement.kind == "DropTableFunction" else node.object_type.upper()
    if what not in ("TABLE", "VIEW", "TABLE_FUNCTION"):
        raise unsupported(f"DROP {what}")
    table = statement.scope.resolve(node.name_path)
    return {"type": f"DROP_{what}", "table": table, "conditional": node.is_if_exists}


def alter_table(statement: Statement) -> Json:
    # A lone SET OPTIONS resolves to a node of its own, which has no list of actions.
    has_actions = statement.kind == "AlterTable"
    alter = statement.resolved.parent if has_actions else statement.resolved
    existing = {field["name"].lower() for table in statement.tables.values() for field in table.fields}
    fields, new_name = [], None
    for action in map(concrete, alter.alter_action_list if has_actions else []):
        kind = action.DESCRIPTOR.name.removeprefix("Resolved").removesuffix("ActionProto")
        if kind == "AddColumn":
            if not (action.is_if_not_exists and action.column_definition.name.lower() in existing):
                fields.append(added_field(action.column_definition))
        elif kind == "RenameTo":
            if len(alter.alter_action_list) > 1:
                raise unsupported("RENAME TO together with other actions")
            new_name = ".".join(action.new_path)
        elif kind != "SetOptions":
            raise unsupported(f"this action of ALTER TABLE ({kind})")
    table = statement.scope.resolve(alter.name_path)
    return {
        "type": "ALTER_TABLE",
        "table": table,
        "fields": fields,
        "new_name": new_name,
        "conditional": alter.is_if_exists,
    }


DESCRIBERS = {
    "CreateSchema": create_schema,
    "CreateView": create_view,
    "CreateTableFunction": create_function,
    "CreateTable": create_table,
    "CreateTableAsSelect": create_table,
    "CreateRowAccessPolicy": create_row_policy,
    "Grant": grant,
    "Drop": drop,
    "DropTableFunction": drop,
    "AlterTable": alter_table,
    "AlterTableSetOptions": alter_table,
}
