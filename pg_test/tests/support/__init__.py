"""What the end-to-end tests say again and again."""

import json
import re
import subprocess
from collections import Counter

import psycopg
import pytest

from harness import sidecar
from harness.stack import MODES
from harness.wait import until

PAIR = ["mirror", "history"]


def add(stack, table, mode="current_state", sync=True):
    stack.sql("SELECT bq_cdc.add_table(%s, write_mode => %s)", [table, mode])
    if sync:
        stack.sync()


def run_sidecar(*arguments, binary=sidecar.BINARY):
    return subprocess.run([binary, *arguments], env={}, capture_output=True, text=True)


def sidecar_flags(binary=sidecar.BINARY):
    """Those that its help lists, without their dashes."""
    return set(
        re.findall(r"^ +(?:-\w, )?--([a-z-]+)", run_sidecar("--help", binary=binary).stdout, re.MULTILINE)
    )


def source_columns(row):
    return {name: value for name, value in row.items() if not name.startswith("_etl_")}


def bag(rows):
    """Rows without their order, and without bq_cdc's own columns."""
    return Counter(repr(sorted(source_columns(row).items())) for row in rows)


def generation(row):
    return int(row["_etl_sort_keys"][0], 16)


def is_copied(row):
    return row["_etl_sort_keys"][2].startswith("copy/")


def is_repair(row):
    return row["_etl_sort_keys"][2].startswith("repair/")


def changes(history, *columns):
    """Each row's change type and the given columns."""
    return [(row["_etl_change_type"], *(row[column] for column in columns)) for row in history]


def replay(history, key=("id",)):
    """The table that a history ends in: its last complete copy, and every change after that."""
    assert len({row["_etl_uuid"] for row in history}) == len(history), "a row was written twice"
    start = max((generation(row) for row in history if row["_etl_copy_complete"]), default=0)
    rows = {}
    # A repair's rows may be newer than the changes that follow them.
    is_strict = not any(is_repair(row) and row["_etl_change_type"] == "INSERT" for row in history)
    for row in history:
        if generation(row) < start or (generation(row) > start and is_copied(row)):
            continue
        identity = tuple(row[column] for column in key)
        match row["_etl_change_type"]:
            case "INSERT":
                # Its transaction may have dropped the partition that had the key.
                is_new = identity not in rows or rows[identity].get("_etl_partition") != row.get(
                    "_etl_partition"
                )
                assert is_new or not is_strict, f"{identity} was inserted while it existed"
                rows[identity] = row
            case "UPDATE-INSERT":
                rows[identity] = row
            case "DELETE" | "UPDATE-DELETE":
                assert rows.pop(identity, None) or not is_strict, (
                    f"{identity} was deleted while it was absent"
                )
            case "TRUNCATE":
                rows.clear()
    return list(rows.values())


def current(stack, table, key=("id",)):
    """The table's rows as BigQuery has them, in either mode, without running SQL there."""
    if stack.table(table)["write_mode"] == "append_only":
        return replay(stack.history(table), key)
    return stack.physical(table)


def assert_in_step(stack, table, key=("id",), columns="*"):
    stack.sync()
    expected, found = bag(stack.rows(f"SELECT {columns} FROM {table}")), bag(current(stack, table, key))
    missing, extra = list(expected - found), list(found - expected)
    assert not missing and not extra, f"{len(missing)} missing, {len(extra)} extra: {missing[:3]} {extra[:3]}"


def assert_pair_in_step(stack):
    for table in PAIR:
        assert_in_step(stack, table)


def assert_once(stack, last):
    """The history `t` has the ids up to `last`, and no new generation, which would hide a loss."""
    stack.sync()
    assert changes(stack.history("t"), "id") == [("INSERT", id) for id in range(1, last + 1)]


def error_of(stack, statement, params=None):
    """The diagnostic of a statement that must fail, with a SQLSTATE of its own, a cause and a fix."""
    with pytest.raises(psycopg.Error) as caught:
        stack.sql(statement, params)
    error = caught.value.diag
    assert error.sqlstate != "XX000" and error.message_detail and error.message_hint, caught.value
    return error


def events(stack, event):
    return [detail for (detail,) in stack.sql("SELECT detail FROM bq_cdc.events WHERE event = %s", [event])]


def wait_for_state(stack, table, state):
    return until(lambda: (row := stack.table(table))["state"] == state and row, f"{table} to be {state}")


def wait_for_fault(stack, times=1):
    """Until the fault that was added last has fired."""
    until(lambda: stack.emulator.faults()[-1]["fired"] >= times, "the fault to fire")


def workers(stack, role):
    return [
        pid
        for (pid,) in stack.sql(
            "SELECT pid FROM pg_stat_activity WHERE backend_type = %s", [f"bq_cdc {role}"]
        )
    ]


def slots(stack):
    return [name for (name,) in stack.sql("SELECT slot_name FROM pg_replication_slots")]


def add_pair(stack, definition, **options):
    """Runs the definition for the tables `mirror` and `history`, and adds each in its mode."""
    for table, mode in zip(PAIR, MODES, strict=True):
        stack.sql(definition.replace("{t}", table))
        arguments = "".join(f", {name} => %({name})s" for name in options)
        stack.sql(f"SELECT bq_cdc.add_table('{table}', '{mode}'{arguments})", options)
    stack.sync()


def on_pair(stack, statements):
    """Runs the statements on `mirror` and on `history`, each in one transaction."""
    for table in PAIR:
        stack.sql(statements.replace("{t}", table))


def generations(stack):
    stack.sync()
    return [stack.table(table)["generation"] for table in PAIR]


def shown(stack, table):
    """What a query on a mirror's name returns, by id."""
    stack.sync()
    return sorted((source_columns(row) for row in stack.mirror(table)), key=lambda row: row.get("id", 0))


def both_ways(stack, columns, rows, column_types=None):
    """The rows as they arrive in each of four ways: copied and streamed, into a mirror and a history."""

    def insert(table, first_id):
        for number, row in enumerate(rows, start=first_id):
            stack.sql(f"INSERT INTO {table} VALUES ({number}{', %s' * len(row)})", row)

    for table, mode in zip(PAIR, MODES, strict=True):
        stack.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, {columns})")
        insert(table, 0)
        stack.sql(
            "SELECT bq_cdc.add_table(%s, %s, column_types => %s)",
            [table, mode, json.dumps(column_types or {})],
        )
    stack.sync()
    for table in PAIR:
        insert(table, len(rows))
    stack.sync()
    ways = []
    for table in PAIR:
        arrived = sorted(stack.physical(table), key=lambda row: row["id"])
        assert [row["id"] for row in arrived] == list(range(2 * len(rows)))
        ways += [arrived[: len(rows)], arrived[len(rows) :]]
    return ways
