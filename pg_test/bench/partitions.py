"""Whether Postgres's work grows in step with a table's partitions."""

from bench.report import Report, Sample
from bench.rig import Plan, Rig, new_rig
from harness.workload import Mismatch

KEY = "many_partitions"
KEYS = [KEY]
FEW, MANY = 200, 2000
ROWS_EACH = 100


def measure(plan: Plan, report: Report) -> None:
    with new_rig(plan, report) as rig:
        rig.stack.pg.configure(autovacuum=False)
        for _ in range(plan.runs):
            few, many = (_cpu_seconds(rig, plan.mode, count) for count in (FEW, MANY))
            report.add(KEY, Sample.ratio(many, few, "CPU s"))


def _cpu_seconds(rig: Rig, mode: str, count: int) -> float:
    """For a first copy and a VACUUM ANALYZE, until BigQuery is in step."""
    rows = count * ROWS_EACH
    rig.stack.sql("CREATE TABLE parted (id int PRIMARY KEY, v text) PARTITION BY RANGE (id)")
    rig.repeat(
        "EXECUTE format('CREATE TABLE parted_%s PARTITION OF parted FOR VALUES FROM (%1$s) TO (%s)', low, high + 1)",
        rows,
        ROWS_EACH,
    )
    rig.repeat("INSERT INTO parted SELECT g, md5(g::text) FROM generate_series(low, high) g", rows)
    rig.stack.sql("CHECKPOINT")
    with rig.timed(f"{count} partitions") as timing:
        rig.add(mode, "parted")
        rig.stack.sql("VACUUM ANALYZE parted")
        rig.sync()
    rig.destination("parted")
    delivered = sorted((row["id"], row["v"]) for row in rig.stack.physical("parted"))
    if delivered != rig.stack.sql("SELECT id, v FROM parted ORDER BY id"):
        raise Mismatch(f"BigQuery differs from the table with {count} partitions")
    rig.remove("parted")
    # All at once, they would take more locks than the server has room for.
    rig.repeat("EXECUTE format('DROP TABLE parted_%s', low)", rows, ROWS_EACH)
    rig.stack.sql("DROP TABLE parted")
    return timing.cpu["postgres"]
