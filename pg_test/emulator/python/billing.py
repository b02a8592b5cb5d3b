"""Tells the emulator which columns of which partitions a statement reads.

A column is read if the result depends on it. A condition reaches a table through views, functions, WITH, UNION ALL and the
kept side of a join. It does not pass a window, a grouping or a limit, for which Google promises nothing.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pipe import ask
from plans import Input, Planner, Step, Uses, targets
from pruning import Pruner, both, either
from statements import Statement, Table

# A condition of some statement, and the id that the column in question has there.
Condition = tuple[Any, Statement, int]
# By the id of a column, what its values must meet.
Conditions = dict[int, tuple[Condition, ...]]


class Meter:
    def __init__(self, statement: Statement) -> None:
        self.pruner = Pruner(statement.scope)
        self.tables: dict[str, Table] = {}
        # By table and by the bound on its partitions.
        self.columns: dict[str, dict[str | None, set[int]]] = defaultdict(lambda: defaultdict(set))
        self.plans: dict[Statement, Step] = {}
        self.visited: dict[tuple[Step, frozenset[tuple[int, int, int]]], set[int]] = {}

    def query(
        self, statement: Statement, outputs: Iterable[int] | None = None, wanted: Conditions | None = None
    ) -> None:
        """`outputs` and `wanted` go by the places of the query's columns."""
        if statement not in self.plans:
            self.plans[statement] = Planner().plan(statement.resolved.query)
        names = [output.column.column_id for output in statement.resolved.output_column_list]
        needed = set(names) if outputs is None else {names[place] for place in outputs}
        self.visit(
            statement, self.plans[statement], needed, {names[n]: it for n, it in (wanted or {}).items()}
        )

    def change(self, statement: Statement, is_dry: bool) -> None:
        step, choices = Planner().change(statement.resolved), targets(statement.resolved)
        target, *sources = step.inputs
        self.visit(statement, Step([], sources, step.always), set(), {})
        name, places = target.step.table or ("", {})
        table = statement.tables[name]
        column = next((id for id, place in places.items() if place == table.partitioned_by), None)
        bounds = [
            self.pruner.bound(it, statement.scope, column) for it in choices or [] if column is not None
        ]
        used = {place for id, place in places.items() if id in step.always.columns}
        # A dry run cannot know which partitions would change, and counts all that it reads.
        if statement.kind != "Insert":
            self.note(
                table, set(range(len(table.fields))) if is_dry else used, either(bounds) if bounds else None
            )

    def take(self, statement: Statement, uses: Uses, needed: set[int]) -> None:
        needed |= uses.columns
        for step, columns in uses.subqueries:
            self.visit(statement, step, set(columns), {})

    def visit(self, statement: Statement, step: Step, needed: set[int], conditions: Conditions) -> None:
        key = (
            step,
            frozenset((column, id(it[0]), it[2]) for column, own in conditions.items() for it in own),
        )
        if key in self.visited and needed <= self.visited[key]:
            return
        self.visited[key] = self.visited.get(key, set()) | needed
        needed = set(needed)
        self.take(statement, step.always, needed)
        for column in needed & step.computed.keys():
            for uses in step.computed[column]:
                self.take(statement, uses, needed)
        if step.table:
            name, places = step.table
            wanted = {places[column]: own for column, own in conditions.items() if column in places}
            self.read(statement.tables[name], {places[column] for column in needed & places.keys()}, wanted)
        for source in step.inputs:
            names = source.names or {}
            offered = {names.get(column, column) for column in needed}.intersection(source.step.columns)
            self.visit(statement, source.step, offered, self.passed(statement, step, source, conditions))

    @staticmethod
    def passed(statement: Statement, step: Step, source: Input, conditions: Conditions) -> Conditions:
        names, passed = source.names or step.aliases, defaultdict[int, tuple[Condition, ...]](tuple)
        for column, own in conditions.items() if source.takes_conditions else []:
            passed[names.get(column, column)] += own
        for condition in source.conditions:
            for column in step.always.columns:
                passed[column] += ((condition, statement, column),)
        return {column: own for column, own in passed.items() if column in source.step.columns}

    def read(self, table: Table, columns: set[int], conditions: Conditions) -> None:
        if table.view:
            self.query(table.view, columns, conditions)
        elif table.call:
            arguments, body = table.call()
            self.query(arguments)
            self.query(body, columns, conditions)
        elif table.address:
            own = conditions.get(-1 if table.partitioned_by is None else table.partitioned_by, ())
            self.note(
                table, columns, both([self.pruner.bound(it, of.scope, column) for it, of, column in own])
            )

    def note(self, table: Table, columns: set[int], bound: str | None) -> None:
        self.tables[table.key] = table
        self.columns[table.key][bound] |= columns

    def send(self) -> None:
        for key, table in self.tables.items():
            whole = self.columns[key].pop(None, set())
            parts = {
                bound: columns for bound, columns in self.columns[key].items() if bound and columns - whole
            }
            partitions = self.pruner.partitions(table, list(parts)) if parts else []
            scans = [(whole, None), *zip(parts.values(), partitions, strict=True)]
            ask(
                "bill",
                table.address,
                scans=[{"columns": [*columns], "partitions": some} for columns, some in scans],
            )


def bill(statement: Statement, is_dry: bool) -> None:
    meter = Meter(statement)
    if statement.kind == "Query":
        meter.query(statement)
    elif statement.kind in ("Insert", "Update", "Delete", "Merge"):
        meter.change(statement, is_dry)
    elif statement.kind == "CreateTableAsSelect":
        meter.query(Statement(statement.scope, statement.text(statement.tree.query)))
    meter.send()
