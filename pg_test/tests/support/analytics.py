"""What the tests of freshness and of a history's queries share."""

from datetime import datetime

from harness.stack import Stack
from harness.wait import until

FRESH = ["--sync-every", "0.2"]


def now(stack: Stack) -> datetime:
    time: datetime = stack.value("SELECT clock_timestamp()")
    return time


def freshness(stack: Stack) -> dict[str, tuple[str, datetime | None]]:
    """By `bq_name`, the state and the time in `_bq_cdc_sync`."""
    rows = stack.bq.query("SELECT * FROM _bq_cdc_sync") if stack.bq.table("_bq_cdc_sync") else []
    return {row["bq_name"]: (row["state"], row["synced_through"]) for row in rows}


def synced(stack: Stack, table: str = "t", past: datetime | None = None) -> datetime:
    """The table's `synced_through`, once that has passed a time, or else this moment."""
    query = "SELECT synced_through FROM bq_cdc.deliveries WHERE table_name = %s AND synced_through >= %s"
    past = past or now(stack)
    time: datetime = until(lambda: stack.value(query, [table, past]), f"{table} to be synced through {past}")
    return time
