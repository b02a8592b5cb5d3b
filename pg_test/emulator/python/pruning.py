"""Which partitions a condition can hold in, for the forms of condition that Google promises to prune by.

Those compare the partitioning column, or one of a few rising functions of it, with a constant. Each becomes SQL over
the first and the last value of a partition, `low` and `high`, so that GoogleSQL works out the constants.
"""

import importlib
from typing import Any

from googlesql import SqlError, service, types
from pipe import ask
from plans import kind
from statements import Scope, Statement, Table, held_table
from trees import concrete, set_type, to_field, type_text

PARTS: Any = importlib.import_module(
    "zetasql.wasi._pb2.zetasql.public.functions.datetime_pb2"
).DateTimestampPart
COMPARISONS = {
    "$less": "<",
    "$less_or_equal": "<=",
    "$greater": ">",
    "$greater_or_equal": ">=",
    "$equal": "=",
}
OPERATORS = {
    **COMPARISONS,
    "$add": "+",
    "$subtract": "-",
    "$multiply": "*",
    "$divide": "/",
    "$and": "AND",
    "$or": "OR",
}
MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "=": "="}
RISING = {"date", "$extract_date", "$extract", "datetime_diff"} | {
    f"{stem}_{verb}" for stem in ("date", "timestamp") for verb in ("add", "sub", "diff", "trunc")
}
VOLATILE = {"rand", "generate_uuid"}
FROM_MICROS = {"TIMESTAMP": "{}", "DATE": "DATE({}, 'UTC')", "DATETIME": "DATETIME({}, 'UTC')"}
# Stands for the column until it is known which end of a partition is meant.
COLUMN = "\0"


def call(node: Any) -> tuple[str, list[Any]]:
    """The name and the arguments of a scalar function, or no name."""
    if kind(node) != "FunctionCall":
        return "", []
    return node.parent.function.name.partition(":")[2], [concrete(it) for it in node.parent.argument_list]


class Pruner:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.parameters: list[tuple[str, Any, Any]] = []

    def parameter(self, sql_type: Any, value: Any) -> str:
        for name, *known in self.parameters:
            if known == [sql_type, value]:
                return f"@{name}"
        self.parameters.append((f"p{len(self.parameters)}", sql_type, value))
        return f"@{self.parameters[-1][0]}"

    def text(self, node: Any, scope: Scope, column: int | None = None) -> str | None:
        """SQL for a constant, or for a rising function of this column."""
        match kind(node):
            case "ColumnRef":
                return COLUMN if node.column.column_id == column else None
            case "Literal" if node.value.type.type_kind == types.TYPE_ENUM:
                return str(PARTS.Name(node.value.value.enum_value))
            case "Literal":
                return self.parameter(node.value.type, node.value.value)
            case "Parameter":
                return next(self.parameter(*it[1:]) for it in scope.parameters if it[0].lower() == node.name)
            case "Constant":
                (declared, value), sql_type = scope.constants[node.constant.name], types.TypeProto()
                set_type(sql_type, declared)
                return None if value is None else self.parameter(sql_type, value)
            case "Cast":
                target = type_text(to_field("", node.parent.type))
                inner = self.text(concrete(node.expr), scope, column if target == "DATE" else None)
                return inner and f"CAST({inner} AS {target})"
        name, arguments = call(node)
        if not name or name in VOLATILE or (column is not None and name not in RISING):
            return None
        items = [self.text(it, scope, None if place else column) for place, it in enumerate(arguments)]
        return (
            None if None in items else self.written(name, [str(item) for item in items], column is not None)
        )

    @staticmethod
    def written(name: str, items: list[str], must_rise: bool) -> str | None:
        if name in OPERATORS:
            return "(" + f" {OPERATORS[name]} ".join(items) + ")"
        if name == "$extract":
            return None if must_rise and items[1] != "YEAR" else f"EXTRACT({items[1]} FROM {items[0]})"
        if name.endswith(("_add", "_sub")) and len(items) == 3:
            items = [items[0], f"INTERVAL {items[1]} {items[2]}"]
        name = {"$extract_date": "date", "$not": "NOT ", "$unary_minus": "-"}.get(name, name)
        return None if name.startswith("$") else f"({name}({', '.join(items)}))"

    def compared(self, operator: str, sides: list[Any], scope: Scope, column: int) -> str | None:
        for own, other, turned in ((*sides, operator), (*reversed(sides), MIRRORED[operator])):
            value = self.text(own, scope, column)
            if value and COLUMN in value and (constant := self.text(other, scope)):
                low, high = value.replace(COLUMN, "low"), value.replace(COLUMN, "high")
                if turned == "=":
                    return f"({constant} BETWEEN {low} AND {high})"
                return f"({low if turned.startswith('<') else high} {turned} {constant})"
        return None

    def bound(self, condition: Any, scope: Scope, column: int) -> str | None:
        """True for a partition of this column in which the condition can hold. None if it can in any."""
        condition = concrete(condition)
        name, arguments = call(condition)
        if kind(condition) == "Literal" and not condition.value.value.bool_value:
            return "FALSE"
        if name == "$and":
            return both([self.bound(it, scope, column) for it in arguments])
        if name == "$or":
            return either([self.bound(it, scope, column) for it in arguments])
        if name in COMPARISONS:
            return self.compared(COMPARISONS[name], arguments, scope, column)
        if name == "$between":
            value, first, last = arguments
            return both(
                [
                    self.compared(sign, [value, it], scope, column)
                    for sign, it in ((">=", first), ("<=", last))
                ]
            )
        if name == "$in":
            return either([self.compared("=", [arguments[0], it], scope, column) for it in arguments[1:]])
        return (
            "(low IS NULL)"
            if name == "$is_null" and self.text(arguments[0], scope, column) == COLUMN
            else None
        )

    def partitions(self, table: Table, bounds: list[str]) -> list[list[int | None] | None]:
        """For each bound, the table's partitions that meet it."""
        spans = [*ask("partitions", table.address)[0]["spans"], [None] * 3]
        rows = service.TableData()
        for span in spans:
            rows.row.add(cell=[{} if number is None else {"int64_value": number} for number in span[1:]])
        held = held_table(
            "$.spans", [{"name": name, "type": "INTEGER"} for name in ("first", "last")], lambda: rows
        )
        convert = FROM_MICROS[table.fields[table.partitioned_by or 0]["type"]].format
        ends = f"{convert('TIMESTAMP_MICROS(first)')} AS low, {convert('TIMESTAMP_MICROS(last)')} AS high"
        scope = Scope(self.scope.engine, self.scope.project, parameters=self.parameters).having(held)
        try:
            sql = f"SELECT first, {', '.join(bounds)} FROM (SELECT first, {ends} FROM `$.spans`)"
            verdicts = Statement(scope, sql).run().row
        except SqlError:
            # The statement itself fails if its constants do.
            return [None] * len(bounds)
        names = {span[1]: span[0] for span in spans}
        return [
            [
                names[row.cell[0].int64_value if row.cell[0].ListFields() else None]
                for row in verdicts
                if row.cell[place].bool_value
            ]
            for place in range(1, len(bounds) + 1)
        ]


def both(bounds: list[str | None]) -> str | None:
    known = [bound for bound in bounds if bound]
    return f"({' AND '.join(known)})" if known else None


def either(bounds: list[str | None]) -> str | None:
    return None if None in bounds else f"({' OR '.join(map(str, bounds)) or 'FALSE'})"
