"""How many rows it takes to make BigQuery forget a partition."""

from bench.report import Report, Sample
from bench.rig import Plan, Rig, new_rig
from harness.stack import MODES
from harness.workload import Mismatch

KEY = "repair_rows"
KEYS = [KEY]


def measure(plan: Plan, report: Report) -> None:
    """The count is the same in every run, so there is one."""
    with new_rig(plan, report) as rig:
        report.add(KEY, Sample(max(_rows_sent(rig, mode, plan.rows // 2) for mode in MODES)))


def _rows_sent(rig: Rig, mode: str, rows: int) -> int:
    """When a thousandth of the table is dropped."""
    dropped = max(rows // 1000, 1)
    rig.stack.sql(f"""CREATE TABLE parted (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
                      CREATE TABLE parted_old PARTITION OF parted FOR VALUES FROM (1) TO ({dropped + 1});
                      CREATE TABLE parted_new PARTITION OF parted DEFAULT""")
    rig.repeat("INSERT INTO parted SELECT g, g FROM generate_series(low, high) g", rows)
    rig.add(mode, "parted")
    before = _appended(rig)
    with rig.timed(f"a partition is dropped, {mode}"):
        rig.stack.sql("DROP TABLE parted_old")
        rig.sync()
    sent = _appended(rig) - before
    ids: dict[str, set[int]] = {"INSERT": set(), "DELETE": set()}
    rig.destination("parted")
    for row in rig.stack.physical("parted"):
        ids[row.get("_etl_change_type", "INSERT")].add(row["id"])
    if ids["INSERT"] - ids["DELETE"] != set(range(dropped + 1, rows + 1)):
        raise Mismatch(f"BigQuery differs from a table that has lost a partition, as {mode}")
    rig.remove("parted")
    rig.stack.sql("DROP TABLE parted")
    return sent


def _appended(rig: Rig) -> int:
    return sum(table["rows"] for table in rig.emulator.stats()["tables"].values())
