"""What the tests of erasure and of retention share."""

import json

from harness.wait import until


def erase(stack, key, table="t"):
    return stack.value("SELECT bq_cdc.erase(%s, key => %s)", [table, json.dumps(key)])


def erasures(stack):
    return stack.rows("SELECT * FROM bq_cdc.erasures")


def wait_until_erased(stack):
    until(lambda: all(row["state"] == "done" for row in erasures(stack)), "the erasures", 90)


def stored(stack):
    """The rows of every table in the dataset, as text."""
    tables = [name for name in stack.bq.tables() if "view" not in stack.bq.table(name)]
    return repr([stack.bq.list_rows(name) for name in tables])


def deletions(stack):
    """The jobs that were to delete from a history."""
    return [job for job in stack.emulator.jobs() if job["sql"].startswith("MERGE") and "doomed" in job["sql"]]


def versions(stack, column="v", table="t"):
    """The values in the history, in its order."""
    return [row[column] for row in stack.history(table) if row[column] is not None]
