"""Measures throughput against baselines taken in the same run. docs/performance.md gives the method."""

import argparse
import json
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter

from harness import command, workload, workspace
from harness.stack import Stack

MODES = ["current_state", "append_only"]
KEYS = [f"{phase}_{mode}" for phase in ("stream", "copy") for mode in MODES]
SYNC_TIMEOUT_S = 1800

STREAM_BASELINE = """
SET LOCAL work_mem = '2GB';
SELECT count(*) FROM pg_logical_slot_peek_binary_changes(
    'baseline', NULL, NULL, 'proto_version', '1', 'publication_names', 'baseline', 'binary', 'true')"""
COPY_BASELINE = "COPY orders TO STDOUT (FORMAT binary)"


@dataclass(frozen=True)
class Sample:
    """Rows a second."""

    rate: float
    baseline: float

    @property
    def ratio(self) -> float:
        return self.rate / self.baseline


@contextmanager
def fresh_stack() -> Iterator[Stack]:
    directory = workspace.new_directory("bench")
    try:
        with closing(Stack(directory, {"shared_buffers": "2GB"})) as stack:
            assert stack.emulator is not None
            stack.emulator.settings(defer_decoding=True)
            stack.start()
            try:
                yield stack
            except Exception:
                for name, log in stack.logs().items():
                    print(f"--- {name} log", *log.splitlines()[-30:], sep="\n", file=sys.stderr)
                raise
    finally:
        shutil.rmtree(directory)


def stream(stack: Stack, mode: str, rows: int) -> Sample:
    """Fills the table while the sidecar is down, and times how long the backlog takes."""
    stack.sql(workload.CREATE)
    stack.sql("SELECT bq_cdc.add_table('orders', %s, bq_name => 'streamed')", [mode])
    stack.sync()
    stack.sidecar.stop()
    stack.sql("CREATE PUBLICATION baseline FOR TABLE orders")
    stack.sql("SELECT pg_create_logical_replication_slot('baseline', 'pgoutput')")
    workload.write(stack, rows)
    stack.sql("CHECKPOINT")

    started = perf_counter()
    messages = stack.value(STREAM_BASELINE)
    baseline = rows / (perf_counter() - started)
    if messages < rows:
        raise workload.Mismatch(f"the baseline decoded {messages} messages for {rows} rows")
    stack.sql("SELECT pg_drop_replication_slot('baseline')")

    generation = stack.table("orders")["generation"]
    started = perf_counter()
    stack.sidecar.start()
    stack.sync(SYNC_TIMEOUT_S)
    sample = Sample(rows / (perf_counter() - started), baseline)
    if stack.table("orders")["generation"] != generation:
        raise workload.Mismatch("the table was copied again instead of streamed; is the disk nearly full?")
    return sample


def copy(stack: Stack, mode: str, rows: int) -> Sample:
    """Adds the table that `stream` has filled once more, and times its copy."""
    streamed = stack.table("orders")["bq_table"]
    stack.sql("SELECT bq_cdc.remove_table('orders')")
    stack.sync()
    # This frees the emulator's memory.
    stack.bq.delete(streamed)
    stack.sql("VACUUM orders")
    stack.sql("CHECKPOINT")

    started = perf_counter()
    stack.pg.run("psql", "--output=/dev/null", "--command", COPY_BASELINE)
    baseline = rows / (perf_counter() - started)

    started = perf_counter()
    stack.sql("SELECT bq_cdc.add_table('orders', %s, bq_name => 'copied')", [mode])
    stack.sync(SYNC_TIMEOUT_S)
    return Sample(rows / (perf_counter() - started), baseline)


def throughput(rows: int, runs: int) -> dict[str, float]:
    samples: dict[str, list[Sample]] = defaultdict(list)
    for run in range(1, runs + 1):
        for mode in MODES:
            with fresh_stack() as stack:
                source = None
                for measure in (stream, copy):
                    sample = measure(stack, mode, rows)
                    source = source or workload.source_digest(stack)
                    workload.verify(stack, source)
                    key = f"{measure.__name__}_{mode}"
                    samples[key].append(sample)
                    print(f"run {run} of {runs}: {key} {sample.rate:,.0f} rows/s, verified", flush=True)
    print(f"\n{rows:,} rows; median (least to most) of {runs}\n")
    print(f"{'':22}{'ratio':22}{'rows/s':38}baseline rows/s")
    for key in KEYS:
        ratio = summary([sample.ratio for sample in samples[key]], ".2f")
        rate = summary([sample.rate for sample in samples[key]], ",.0f")
        baseline = summary([sample.baseline for sample in samples[key]], ",.0f")
        print(f"{key:22}{ratio:22}{rate:38}{baseline}")
    return {key: round(median(sample.ratio for sample in samples[key]), 3) for key in KEYS}


# Each takes the rows and the runs, prints its own table, and returns its keys of the result.
MEASUREMENTS = [throughput]


def summary(values: Sequence[float], layout: str) -> str:
    return f"{median(values):{layout}} ({min(values):{layout}} to {max(values):{layout}})"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=positive, default=2_000_000)
    parser.add_argument("--runs", type=positive, default=3)
    parser.add_argument("--output", type=Path, default=workspace.TARGET / "bench.json")
    arguments = parser.parse_args()
    # A failed run must not leave an earlier run's figures looking like its own.
    arguments.output.unlink(missing_ok=True)
    results: dict[str, float] = {}
    for measurement in MEASUREMENTS:
        results |= measurement(arguments.rows, arguments.runs)
    arguments.output.write_text(json.dumps(results, indent=2) + "\n")
    print(f"\nWrote {arguments.output}")


if __name__ == "__main__":
    command.run(main)
