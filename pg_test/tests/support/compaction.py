"""What the tests of compaction share."""

import re
from typing import Any

from harness.stack import Stack
from harness.wait import until
from support import bag

Row = dict[str, Any]


def history(stack: Stack, table: str = "t", rows: int = 3, options: str = "") -> None:
    stack.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, v int)")
    stack.sql(f"INSERT INTO {table} SELECT g, g FROM generate_series(1, {rows}) g")
    add_history(stack, table, options)


def add_history(stack: Stack, table: str = "t", options: str = "") -> None:
    stack.sql(f"SELECT bq_cdc.add_table('{table}', 'append_only'{options and ', '}{options})")


def compact(stack: Stack, table: str = "t") -> Row:
    return stack.row("SELECT * FROM bq_cdc.compact(%s)", [table])


def base(stack: Stack, table: str = "t") -> list[Row]:
    return stack.bq.list_rows(f"{table}_compacted")


def is_equal(stack: Stack, table: str = "t") -> bool:
    exists = stack.bq.table(f"{table}_compacted") is not None
    return exists and bag(base(stack, table)) == bag(stack.rows(f"SELECT * FROM {table}"))


def assert_compacts(stack: Stack, table: str = "t") -> Row:
    """One call makes the base table the same as its source."""
    result = compact(stack, table)
    assert result["error"] is None, result
    assert bag(base(stack, table)) == bag(stack.rows(f"SELECT * FROM {table}"))
    return result


def all_jobs(stack: Stack, table: str = "t") -> list[Row]:
    """The jobs that were to change the base table, oldest first."""
    assert stack.emulator is not None
    ours = [job for job in stack.emulator.jobs() if job["id"].startswith("bq_cdc_compact_")]
    return [job for job in ours if f"`{table}_compacted" in job["sql"]]


def jobs(stack: Stack, table: str = "t") -> list[Row]:
    """Without those that only put a rebuilt table in its place."""
    return [job for job in all_jobs(stack, table) if "RENAME TO" not in job["sql"]]


def numbers(stack: Stack, table: str = "t") -> list[int]:
    return [int(job["id"].rpartition("_")[2]) for job in all_jobs(stack, table)]


def running(stack: Stack, table: str = "t") -> Row:
    return until(lambda: [job for job in jobs(stack, table) if job["end"] is None], "a job to run")[0]


def oldest_read(job: Row) -> int:
    """The bound that prunes the history's partitions, in microseconds since 1970."""
    (bound,) = set(re.findall(r"_etl_source_timestamp >= TIMESTAMP_MICROS\((\d+)\)", job["sql"]))
    return int(bound)


def shown(stack: Stack, table: str = "t") -> Row:
    return stack.row("SELECT * FROM bq_cdc.compactions WHERE table_name = %s", [table])
