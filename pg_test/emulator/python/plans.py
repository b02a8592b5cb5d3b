"""Reduces a resolved statement to how columns and conditions flow through its scans."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from trees import COLUMNLESS, children, concrete

INNER, LEFT, RIGHT = 0, 1, 2
UNION_ALL = 0
EXISTS = 2
NOT_MATCHED_BY_TARGET = 2


@dataclass
class Uses:
    """What some expressions read: columns by their ids, and those of each subquery's result."""

    columns: set[int] = field(default_factory=set)
    subqueries: list[tuple["Step", list[int]]] = field(default_factory=list)


@dataclass
class Input:
    step: "Step"
    # Whether a condition on the step's result may be applied to this input.
    takes_conditions: bool
    # Conditions that the step itself applies to it.
    conditions: list[Any] = field(default_factory=list)
    # Its column for each of the step's, where the ids differ.
    names: dict[int, int] | None = None


@dataclass(eq=False)
class Step:
    columns: list[int]
    inputs: list[Input] = field(default_factory=list)
    always: Uses = field(default_factory=Uses)
    # What each column that it computes takes.
    computed: dict[int, list[Uses]] = field(default_factory=dict)
    # The computed columns that only repeat another.
    aliases: dict[int, int] = field(default_factory=dict)
    # For a table: its name, and the place of each column in it.
    table: tuple[str, dict[int, int]] | None = None


def kind(node: Any) -> str:
    return str(node.DESCRIPTOR.name.removeprefix("Resolved").removesuffix("Proto"))


def ids(columns: Any) -> list[int]:
    return [column.column_id for column in columns]


def columns_of(scan: Any) -> list[int]:
    while kind(scan) != "Scan":
        scan = scan.parent
    return ids(scan.column_list)


class Planner:
    """Plans the scans of one statement."""

    def __init__(self) -> None:
        self.named: dict[str, Step] = {}

    def uses(self, *nodes: Any) -> Uses:
        found, waiting = Uses(), list(nodes)
        while waiting:
            node = waiting.pop()
            name = kind(node)
            if name == "Column":
                found.columns.add(node.column_id)
            elif name == "AnyResolvedScan":
                step = self.plan(node)
                found.subqueries.append((step, step.columns))
            elif name == "SubqueryExpr" and node.subquery_type == EXISTS:
                found.subqueries.append((self.plan(node.subquery), []))
                waiting += node.parameter_list
            else:
                waiting += [child for label, child in children(node) if label not in COLUMNLESS]
        return found

    def compute(self, step: Step, items: Any, *shared: Uses) -> None:
        for item in map(concrete, items):
            step.computed[item.column.column_id] = [self.uses(item.expr), *shared]
            if kind(source := concrete(item.expr)) == "ColumnRef":
                step.aliases[item.column.column_id] = source.column.column_id

    def plan(self, scan: Any) -> Step:
        scan = concrete(scan)
        step = Step(columns_of(scan))
        match kind(scan):
            case "TableScan":
                step.table = (scan.table.name, dict(zip(step.columns, scan.column_index_list, strict=True)))
            case "ProjectScan":
                step.inputs = [Input(self.plan(scan.input_scan), True)]
                self.compute(step, scan.expr_list)
            case "FilterScan":
                step.inputs = [Input(self.plan(scan.input_scan), True, [scan.filter_expr])]
                step.always = self.uses(scan.filter_expr)
            case "JoinScan":
                on = [scan.join_expr] if scan.HasField("join_expr") else []
                step.always = self.uses(*on)
                for side, is_kept, other in ((scan.left_scan, LEFT, RIGHT), (scan.right_scan, RIGHT, LEFT)):
                    own = on if scan.join_type in (INNER, other) else []
                    step.inputs.append(Input(self.plan(side), scan.join_type in (INNER, is_kept), own))
            case "AggregateScan":
                step.inputs = [Input(self.plan(scan.parent.input_scan), False)]
                step.always = self.uses(*(item.expr for item in scan.parent.group_by_list))
                self.compute(step, scan.parent.aggregate_list)
            case "AnalyticScan":
                step.inputs = [Input(self.plan(scan.input_scan), False)]
                for group in scan.function_group_list:
                    self.compute(
                        step, group.analytic_function_list, self.uses(group.partition_by, group.order_by)
                    )
            case "SetOperationScan":
                for item in scan.input_item_list:
                    names = dict(zip(step.columns, ids(item.output_column_list), strict=True))
                    step.inputs.append(Input(self.plan(item.scan), scan.op_type == UNION_ALL, names=names))
                if scan.op_type != UNION_ALL:
                    step.always.columns.update(step.columns)
            case "WithScan":
                for entry in scan.with_entry_list:
                    self.named[entry.with_query_name] = self.plan(entry.with_subquery)
                step.inputs = [Input(self.plan(scan.query), True)]
            case "WithRefScan":
                named = self.named[scan.with_query_name]
                step.inputs = [Input(named, True, names=dict(zip(step.columns, named.columns, strict=True)))]
            case name:
                parts = [(label, child) for label, child in children(scan) if label != "parent"]
                takes_conditions = name in ("ArrayScan", "OrderByScan")
                step.inputs = [
                    Input(self.plan(it), takes_conditions) for label, it in parts if label == "input_scan"
                ]
                step.always = self.uses(*(child for label, child in parts if label != "input_scan"))
        return step

    def change(self, statement: Any) -> Step:
        """A DML statement, whose first input is its target."""
        step = Step([], [Input(self.plan(statement.table_scan), False)])
        rest = [
            (label, child) for label, child in children(statement) if label not in ("parent", "table_scan")
        ]
        step.inputs += [Input(self.plan(child), False) for label, child in rest if label == "from_scan"]
        step.always = self.uses(
            *(read for label, child in rest if label != "from_scan" for read in reads(child))
        )
        return step


def reads(part: Any) -> Iterator[Any]:
    """The expressions in a part of a DML statement, without the columns that it only writes."""
    if kind(part) == "UpdateItem":
        yield part.set_value
    elif kind(part) == "MergeWhen":
        for _, child in children(part):
            yield from reads(child)
    elif kind(part) != "Column":
        yield part


def targets(statement: Any) -> list[Any] | None:
    """Conditions of which a row of a DML statement's target must meet one to matter. None if any row may.

    Google promises to prune a MERGE by its clauses, and only tries to by ON. But whether a row is inserted depends
    on every row that ON can match.
    """
    if kind(statement) != "MergeStmt":
        return [statement.where_expr] if kind(statement) != "InsertStmt" else []
    conditions = []
    for clause in statement.when_clause_list:
        if clause.match_type == NOT_MATCHED_BY_TARGET:
            conditions.append(statement.merge_expr)
        elif clause.HasField("match_expr"):
            conditions.append(clause.match_expr)
        else:
            return None
    return conditions
