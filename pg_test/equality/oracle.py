"""`SELECT *` on both sides. It knows nothing of bq_cdc but the names of its objects."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from equality.subjects import Subject
from harness.stack import Stack

BPCHAR = 1042

Bag = Counter[frozenset[tuple[str, Any]]]


class Difference(Exception):
    pass


def bag(rows: Iterable[Mapping[str, Any]]) -> Bag:
    def cell(value: Any) -> Any:
        # No step writes an empty array, so that is the ARRAY for NULL.
        return (
            (json.dumps(value, sort_keys=True) if value else None)
            if isinstance(value, dict | list)
            else value
        )

    return Counter(
        frozenset((name, cell(value)) for name, value in row.items() if not name.startswith("_etl_"))
        for row in rows
    )


def source(stack: Stack, subject: Subject) -> Bag:
    query = "SELECT format('SELECT %%s FROM %%I WHERE %%s', columns, name, row_filter) FROM expected WHERE name = %s"
    with stack.pg.connect() as connection:
        cursor = connection.execute(stack.value(query, [subject.name]))
        columns = cursor.description or []
        return bag(
            {
                column.name: value.rstrip(" ") if value and column.type_code == BPCHAR else value
                for column, value in zip(columns, row, strict=True)
            }
            for row in cursor
        )


def describe(stack: Stack, subject: Subject, suffix: str) -> str | None:
    """How the object with this suffix differs from its source, if it does."""
    name = subject.name + suffix
    expected = source(stack, subject)
    rows = stack.bq.query(f"SELECT * FROM `{stack.bq.project}.{stack.bq.dataset}.{name}`")
    return compare(name, expected, bag(row for row in rows if not row.get("_etl_deleted")))


def compare(name: str, expected: Bag, found: Bag) -> str | None:
    missing, extra = ([sorted(row) for row in rows][:3] for rows in (expected - found, found - expected))
    return None if found == expected else f"{name} lacks {missing} and has {extra}"


def check(stack: Stack, subject: Subject, suffix: str) -> None:
    if difference := describe(stack, subject, suffix):
        raise Difference(difference)
