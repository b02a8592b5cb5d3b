"""A Google project with defaults and policies, which every table has to live with."""

import re

from equality.oracle import Difference
from equality.subjects import KEYS, Subject
from harness.administrator import ANALYST, Administrator
from harness.stack import Stack

DAY_MS = 86_400_000
# Every table has columns of these names, whatever the steps do.
TAGGED, PREDICATE = "updated_at", f"id < {KEYS // 2}"


def set_defaults(stack: Stack) -> None:
    admin = Administrator(stack)
    admin.emulator.settings(default_time_zone="Pacific/Kiritimati")
    admin.create_dataset(
        defaultTableExpirationMs=DAY_MS, defaultPartitionExpirationMs=DAY_MS, defaultCollation="und:ci"
    )


def protect(stack: Stack, subject: Subject) -> None:
    admin, table = Administrator(stack), stack.table(subject.name)["bq_table"]
    admin.tag(table, TAGGED)
    admin.restrict(table, PREDICATE)


def settle_doubts(stack: Stack) -> int:
    """A swapped table stops at a new column that could be the tagged one. No step makes one, so it gets no tag."""
    admin, settled = Administrator(stack), 0
    for (hint,) in stack.sql("SELECT hint FROM bq_cdc.problems WHERE problem ~ 'under another name'"):
        for column, kind, table in re.findall(r"add the column (\w+) (\w+) to (\w+),", hint):
            if column not in (columns := admin.columns(table)):
                admin.patch(table, schema={"fields": [*columns.values(), {"name": column, "type": kind}]})
                settled += 1
    return settled


def check(stack: Stack, subject: Subject) -> None:
    """Whichever tables hold the subject's rows by now are as closed as its first was, and do not expire."""
    admin = Administrator(stack)
    compacted = [f"{subject.name}_compacted"] if subject.is_history and subject.has_key else []
    for name in [stack.table(subject.name)["bq_table"], *compacted]:
        table = admin.call("GET", name)
        if "expirationTime" in table or "expirationMs" in table.get("timePartitioning", {}):
            raise Difference(f"{name} has an expiry")
        if TAGGED not in admin.tagged(name):
            raise Difference(f"{name} has lost its policy tag")
        with admin.signed_in(ANALYST) as analyst:
            if analyst.query(f"SELECT id FROM {name} WHERE NOT ({PREDICATE}) LIMIT 1"):
                raise Difference(f"{name} shows rows that its policy hid")
