"""Runs DML, which GoogleSQL's evaluator cannot do for MERGE.

Every statement is brought to the form of a MERGE. GoogleSQL evaluates the source, the join and the
conditions; DuckDB runs the MERGE over their outcome; GoogleSQL evaluates the new values of the rows that it
took. The emulator gets all changes in one message and applies all or none.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from googlesql import SqlError, service
from matching import MATCHED, SOURCE_ONLY, TARGET_ONLY, merge
from pipe import ask
from statements import Statement, held_table, stored_table
from trees import Json, concrete, path_of, type_text, unsupported

DML = {
    "Insert": "INSERT",
    "Update": "UPDATE",
    "Delete": "DELETE",
    "Merge": "MERGE",
    "Truncate": "TRUNCATE_TABLE",
}
WHENS = {"MATCHED": MATCHED, "NOT_MATCHED_BY_TARGET": SOURCE_ONLY, "NOT_MATCHED_BY_SOURCE": TARGET_ONLY}
NO_ROWS = "(SELECT 0 AS `__emulator_none` LIMIT 0)"


@dataclass
class Clause:
    when: str
    condition: str = "TRUE"
    # The expression for each column, by its place. None deletes the row.
    values: dict[int, str] | None = None
    # The columns that take the source's columns in order, where there are no expressions.
    whole_row: list[int] = field(default_factory=list)


def number_field(name: str) -> Json:
    return {"name": name, "type": "INTEGER"}


def numbers(rows: Any) -> list[tuple[int, ...]]:
    return [tuple(cell.int64_value for cell in row.cell) for row in rows.row]


def enum_name(node: Any, name: str) -> str:
    return str(node.DESCRIPTOR.fields_by_name[name].enum_type.values_by_number[getattr(node, name)].name)


def alias_of(node: Any) -> str | None:
    return node.alias.identifier.id_string if node.HasField("alias") else None


class Mutation:
    def __init__(self, statement: Statement) -> None:
        self.statement, self.text = statement, statement.text
        name = statement.resolved.table_scan.table.name
        self.address, self.fields = statement.scope.resolve([name]), statement.tables[name].fields
        self.target_alias, self.source_alias = name.rpartition(".")[2], "__emulator_source"
        self.source, self.on = NO_ROWS, "FALSE"
        self.clauses: list[Clause] = []
        if statement.kind in ("Update", "Delete", "Merge"):
            self.target_alias = alias_of(statement.tree) or self.target_alias
        getattr(self, f"from_{statement.kind.lower()}")(statement.tree)

    def place(self, name: str) -> int:
        return [field["name"].lower() for field in self.fields].index(name.lower())

    def places(self, column_list: Any) -> list[int]:
        return [self.place(name.id_string) for name in column_list.identifiers] or [*range(len(self.fields))]

    def expression(self, node: Any) -> str:
        # No column has a default here.
        return "NULL" if concrete(node).DESCRIPTOR.name == "ASTDefaultLiteralProto" else self.text(node)

    def cast(self, place: int, expression: str) -> str:
        return f"CAST({expression} AS {type_text(self.fields[place])})"

    def assignments(self, item_list: Any) -> dict[int, str]:
        values = {}
        for item in item_list.update_items:
            path = path_of(concrete(item.set_value.path))
            if len(path) > 2 or (len(path) == 2 and path[0].lower() != self.target_alias.lower()):
                raise unsupported("setting a field inside a column")
            values[self.place(path[-1])] = self.expression(item.set_value.value)
        return values

    def use(self, table_expression: Any) -> None:
        node = concrete(table_expression)
        if node.DESCRIPTOR.name not in (
            "ASTTablePathExpressionProto",
            "ASTTableSubqueryProto",
            "ASTTVFProto",
        ):
            raise unsupported("a join as the source of DML, unless it is in a subquery")
        path = path_of(node.path_expr) if hasattr(node, "path_expr") else ()
        self.source = self.text(node)
        self.source_alias = alias_of(node) or ".".join(path).rpartition(".")[2] or self.source_alias

    def from_truncate(self, tree: Any) -> None:
        if tree.HasField("where"):
            raise SqlError("TRUNCATE TABLE takes no WHERE clause")
        self.clauses = [Clause(TARGET_ONLY)]

    def from_delete(self, tree: Any) -> None:
        self.clauses = [Clause(TARGET_ONLY, self.text(tree.where))]

    def from_update(self, tree: Any) -> None:
        values = self.assignments(tree.update_item_list)
        if tree.HasField("from_clause"):
            self.use(tree.from_clause.table_expression)
            self.on, self.clauses = self.text(tree.where), [Clause(MATCHED, values=values)]
        else:
            self.clauses = [Clause(TARGET_ONLY, self.text(tree.where), values)]

    def from_insert(self, tree: Any) -> None:
        places = self.places(tree.column_list)
        rows = [
            ", ".join(
                self.cast(place, self.expression(value))
                for place, value in zip(places, row.values, strict=True)
            )
            for row in tree.rows.rows
        ]
        structs = ", ".join(f"STRUCT({row})" for row in rows)
        self.source = f"UNNEST([{structs}])" if rows else f"({self.text(tree.query)})"
        self.clauses = [Clause(SOURCE_ONLY, whole_row=places)]

    def from_merge(self, tree: Any) -> None:
        self.use(tree.table_expression)
        self.on = self.text(tree.merge_condition)
        for node in tree.when_clauses.clause_list:
            clause, action = Clause(WHENS[enum_name(node, "match_type")]), node.action
            if node.HasField("search_condition"):
                clause.condition = self.text(node.search_condition)
            if action.HasField("update_item_list"):
                clause.values = self.assignments(action.update_item_list)
            elif values := action.insert_row.values:
                places = self.places(action.insert_column_list)
                clause.values = dict(zip(places, map(self.expression, values), strict=True))
            elif clause.when == SOURCE_ONLY:
                clause.whole_row = self.places(action.insert_column_list)
            self.clauses.append(clause)

    def evaluate_source(self) -> int:
        """Runs the source once, for the queries after it to share. Returns its number of rows."""
        query = Statement(self.statement.scope, f"SELECT * FROM {self.source}")
        rows = query.run()
        for number, row in enumerate(rows.row):
            row.cell.add(int64_value=number)
        for clause in self.clauses:
            if clause.whole_row:
                pairs = zip(clause.whole_row, query.fields, strict=True)
                clause.values = {place: f"`{self.source_alias}`.`{field['name']}`" for place, field in pairs}
        # The emulator gives a row's number as a column after the last.
        target = stored_table(self.address, [*self.fields, number_field("__emulator_t")])
        source = held_table("$.source", [*query.fields, number_field("__emulator_s")], lambda: rows)
        self.scope = self.statement.scope.having(source, replace(target, key="$.target"))
        return len(rows.row)

    def select(self, items: list[str], tables: str, *scratch: Any) -> Any:
        tables = tables.format(
            t=f"`$.target` AS `{self.target_alias}`", s=f"`$.source` AS `{self.source_alias}`"
        )
        return Statement(self.scope.having(*scratch), f"SELECT {', '.join(items)} FROM {tables}").run()

    def truths(self, when: str) -> str:
        bits = [f"IF({c.condition}, {1 << n}, 0)" for n, c in enumerate(self.clauses) if c.when == when]
        return " | ".join(bits) or "0"

    def decide(self) -> list[tuple[int, int | None, int | None]]:
        count, whens = self.evaluate_source(), [clause.when for clause in self.clauses]
        matches: list[tuple[int, ...]] = []
        if count and self.on.upper() != "FALSE":
            on = self.on.replace("{", "{{").replace("}", "}}")
            matches = numbers(
                self.select(
                    ["`__emulator_t`", "`__emulator_s`", self.truths(MATCHED)], "{t} JOIN {s} ON " + on
                )
            )
        # A row that matches twice is an error where the statement can update it.
        seen = Counter(row for row, _, _ in matches)
        updates = any(clause.when == MATCHED and clause.values for clause in self.clauses)
        if updates and any(holds and seen[row] > 1 for row, _, holds in matches):
            raise SqlError("UPDATE/MERGE must match at most one source row for each target row")
        sources: list[tuple[int, ...]] = [(row, 0) for row in range(count)]
        if count and SOURCE_ONLY in whens:
            sources = numbers(self.select(["`__emulator_s`", self.truths(SOURCE_ONLY)], "{s}"))
        targets: list[tuple[int, ...]] = [(row, 0) for row in seen]
        if TARGET_ONLY in whens:
            targets = numbers(self.select(["`__emulator_t`", self.truths(TARGET_ONLY)], "{t}"))
        return merge(whens, targets, sources, matches)

    def new_values(self, clause: Clause, pairs: list[tuple[int | None, int | None]]) -> Any:
        """For each pair, in order, a row with the values that the clause sets."""
        taken = service.TableData()
        for number, pair in enumerate(pairs):
            taken.row.add(cell=[{"int64_value": value or 0} for value in (number, *pair)])
        fields = [number_field(name) for name in ("__emulator_n", "__emulator_t", "__emulator_s")]
        tables = "`$.__emulator_taken`" + " JOIN {t} USING (`__emulator_t`)" * (clause.when != SOURCE_ONLY)
        tables += " JOIN {s} USING (`__emulator_s`)" * (clause.when != TARGET_ONLY)
        items = [self.cast(place, value) for place, value in (clause.values or {}).items()]
        return self.select(
            items,
            tables + " ORDER BY `__emulator_n`",
            held_table("$.__emulator_taken", fields, lambda: taken),
        )

    def run(self) -> None:
        decisions, steps, data = self.decide(), [], b""
        for number, clause in enumerate(self.clauses):
            if pairs := [(target, source) for taker, target, source in decisions if taker == number]:
                steps.append(
                    {"rows": [target for target, _ in pairs], "columns": clause.values and [*clause.values]}
                )
                if clause.values:
                    data += self.new_values(clause, pairs).SerializeToString()
        rewrites = self.statement.kind != "Truncate" and any(it.when != SOURCE_ONLY for it in self.clauses)
        ask("change", self.address, data, type=DML[self.statement.kind], steps=steps, rewrites=rewrites)


def mutate(statement: Statement, run: bool) -> str:
    """Runs the statement, or only checks that its table allows it. Returns the statement's type."""
    mutation = Mutation(statement)
    ask("target", mutation.address, type=DML[statement.kind])
    if run:
        mutation.run()
    return DML[statement.kind]
