"""Has DuckDB run a MERGE, to learn which clause takes which row.

DuckDB sees row numbers and the truth of conditions, never a value: its NUMERIC, NaN and JSON
are not BigQuery's.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

MATCHED, SOURCE_ONLY, TARGET_ONLY = "MATCHED", "NOT MATCHED BY TARGET", "NOT MATCHED BY SOURCE"


@functools.cache
def database() -> Any:
    # Imported late, because most processes run no DML.
    settings = {"threads": 1, "enable_external_access": False, "autoinstall_known_extensions": False}
    return importlib.import_module("duckdb").connect(config=settings)


def load(name: str, columns: Sequence[str], rows: Sequence[tuple[int, ...]]) -> None:
    items = ", ".join(f"unnest(?::BIGINT[]) AS {column}" for column in columns)
    lists = [str([row[n] for row in rows]) for n in range(len(columns))]
    database().execute(f"CREATE OR REPLACE TABLE {name} AS SELECT {items}", lists)


def merge(
    whens: Sequence[str],
    targets: Sequence[tuple[int, ...]],
    sources: Sequence[tuple[int, ...]],
    matches: Sequence[tuple[int, ...]],
) -> list[tuple[int, int | None, int | None]]:
    """Returns a clause's number, a target row and a source row for each row that a clause takes.

    `whens` has the kind of each clause. The last item of a row has bit N set if clause N's condition holds.
    """
    load("target", ["t", "holds", "clause", "s"], [(*row, -1, -1) for row in targets])
    load("source", ["s", "holds"], sources)
    load("matches", ["t", "s", "holds"], matches)
    actions = {
        MATCHED: "pair.together & {bit} > 0 THEN UPDATE SET clause = {n}, s = pair.s",
        SOURCE_ONLY: "pair.alone & {bit} > 0 THEN INSERT (clause, s) VALUES ({n}, pair.s)",
        TARGET_ONLY: "target.holds & {bit} > 0 THEN UPDATE SET clause = {n}, s = NULL",
    }
    clauses = [f"WHEN {when} AND {actions[when].format(n=n, bit=1 << n)}" for n, when in enumerate(whens)]
    pairs = (
        "SELECT t, s, source.holds AS alone, matches.holds AS together "
        "FROM source LEFT JOIN matches USING (s)"
    )
    database().execute(f"MERGE INTO target USING ({pairs}) pair ON target.t = pair.t {' '.join(clauses)}")
    return list(
        database().execute("SELECT clause, t, s FROM target WHERE clause >= 0 ORDER BY s, t").fetchall()
    )
