"""One table, streamed and copied in both modes: at full speed, and over a shaped network."""

from bench.report import Report, Sample
from bench.rig import FROM_MODEL, Plan, Rig, new_rig
from harness.stack import MODES
from harness.workload import Digest

SHAPED = "shaped_mb_per_s"
KEYS = [*(f"{phase}_{mode}" for phase in ("stream", "copy") for mode in MODES), "postgres_cpu", SHAPED]
ROUND_TRIP_MS = 50
CONNECTION_MB_PER_S = 10


def measure(plan: Plan, report: Report) -> None:
    with new_rig(plan, report) as rig:
        source = rig.make_model(plan.rows)
        rig.make_room(plan.rows, "append_only")
        for _ in range(plan.runs):
            _streams(rig, source)
            _copies(rig, source)
        if report.wants(SHAPED):
            rig.emulator.settings(round_trip_ms=ROUND_TRIP_MS, connection_mb_per_s=CONNECTION_MB_PER_S)
            for _ in range(plan.runs):
                _shaped(rig, source)


def _streams(rig: Rig, source: Digest) -> None:
    rows, costs = source[0], []
    for mode in MODES:
        key = f"stream_{mode}"
        if not rig.report.wants(key, "postgres_cpu"):
            continue
        rig.begin_backlog(mode)
        rig.open_baseline()
        rig.repeat(FROM_MODEL, rows)
        baseline = rig.stream_baseline(key, rows)
        ours = rig.stream(key)
        rig.verify_appended(source)
        rig.remove()
        rig.report.add(key, Sample.ratio(rows / ours.seconds, rows / baseline.seconds))
        microseconds = [timing.cpu["postgres"] / rows * 1e6 for timing in (ours, baseline)]
        costs.append(Sample.ratio(microseconds[0], microseconds[1], "µs/row"))
    if costs:
        rig.report.add("postgres_cpu", max(costs, key=lambda cost: cost.value))


def _settle_orders(rig: Rig, rows: int) -> None:
    """Leaves a full, vacuumed table: the last stream's, if there was one."""
    if rig.stack.value("SELECT to_regclass('orders')") is None:
        rig.new_orders()
        rig.repeat(FROM_MODEL, rows)
    rig.stack.sql("VACUUM orders")
    rig.stack.sql("CHECKPOINT")


def _copies(rig: Rig, source: Digest) -> None:
    rows, modes = source[0], [mode for mode in MODES if rig.report.wants(f"copy_{mode}")]
    if modes:
        _settle_orders(rig, rows)
    for mode in modes:
        key = f"copy_{mode}"
        baseline = rig.copy_baseline(key)
        ours = rig.copy(key, mode)
        rig.verify_appended(source)
        rig.remove()
        rig.report.add(key, Sample.ratio(rows / ours.seconds, rows / baseline.seconds))


def _shaped(rig: Rig, source: Digest) -> None:
    rows, rates = source[0], []
    for phase in ("stream", "copy"):
        if phase == "copy":
            _settle_orders(rig, rows)
        for mode in MODES:
            case = f"{phase}_{mode}"
            if phase == "stream":
                rig.begin_backlog(mode)
                rig.repeat(FROM_MODEL, rows)
                timing = rig.stream(f"shaped {case}")
            else:
                timing = rig.copy(f"shaped {case}", mode)
            # This also shows that no byte was counted for a row that came twice.
            rig.verify_appended(source)
            rig.remove()
            rates.append(timing.bytes_sent / 1e6 / timing.seconds)
            rig.report.add(f"{SHAPED}/{case}", Sample(rates[-1], rows / timing.seconds, unit="rows/s"))
    rig.report.add(SHAPED, Sample(min(rates), min(rates), CONNECTION_MB_PER_S, "MB/s"))
