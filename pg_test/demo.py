"""Replicates a small shop to the emulator, or to BigQuery if BQ_PROJECT and BQ_DATASET are set."""

import argparse
import os
import secrets
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import command, destination, workspace
from harness.background import Background
from harness.bigquery import BigQuery
from harness.destination import Destination
from harness.errors import SetupError
from harness.installation import installation

SHOP = """\
CREATE TABLE orders (id bigint PRIMARY KEY, customer text, phone text, status text, total numeric(10,2));
CREATE TABLE payments (id bigint PRIMARY KEY, order_id bigint, amount numeric(10,2), method text);
INSERT INTO orders VALUES (1, 'Amara', '555-0101', 'paid', 42.50), (2, 'Bo', '555-0102', 'new', 18.00),
                          (3, 'Chen', '555-0103', 'new', 7.25);
INSERT INTO payments VALUES (1, 1, 42.50, 'card');"""

CHANGES = """\
INSERT INTO orders VALUES (4, 'Dalia', '555-0104', 'new', 99.90);
UPDATE orders SET status = 'paid' WHERE id = 2;
DELETE FROM orders WHERE id = 3;
INSERT INTO payments VALUES (2, 2, 18.00, 'card');
UPDATE payments SET method = 'voucher' WHERE id = 2;"""

MIGRATION = """\
ALTER TABLE orders RENAME phone TO mobile;
ALTER TABLE orders ADD home_phone text;
UPDATE orders SET home_phone = '555-0199' WHERE id = 1;"""

VERIFY = "SELECT matches, source_rows, bigquery_rows FROM bq_cdc.verify('orders');"

ESTIMATE = """\
SELECT way, write_usd_per_month, upkeep_usd_per_month
FROM bq_cdc.estimate('orders', changes_per_day => 1000000);"""

WAIT = "SELECT bq_cdc.wait_for_sync(timeout => '2 min');"

VIEWS = """\
SELECT state, sidecar, lag_bytes, lag_time, retained_wal, last_error FROM bq_cdc.status;
SELECT table_name, write_mode, state, bq_name, bq_table, progress, last_error FROM bq_cdc.tables;"""


class Demo:
    def __init__(self, state: Path) -> None:
        self.background = Background(state)
        # One line, "project dataset prefix", for each run that wrote to real BigQuery.
        self.ledger = self.background.state / "bigquery-tables"

    def run(self) -> None:
        live = live_destination()
        # Each run is a new source, and bq_cdc refuses to write to the tables of another.
        prefix = f"demo_{secrets.token_hex(3)}_" if live else ""
        if live:
            # Bad credentials or a wrong project show here, rather than as a long wait further down.
            BigQuery(live).tables()
        where = f"BigQuery dataset {live.project}.{live.dataset}" if live else "a local BigQuery emulator"
        heading(f"Starting a private Postgres and the sidecar, writing to {where}")
        self.background.start(live)
        if live:
            with self.ledger.open("a") as ledger:
                ledger.write(f"{live.project} {live.dataset} {prefix}\n")
        self.replicate(prefix)
        self.show(prefix)
        self.hand_over(prefix)

    def replicate(self, prefix: str) -> None:
        def add(table: str, option: str) -> None:
            name = f", bq_name => '{prefix}{table}'" if prefix else ""
            self.psql(f"SELECT bq_cdc.add_table('{table}', {option}{name});", "--output=/dev/null")

        heading("A small shop")
        self.psql(SHOP)
        heading("Adding a mirror of orders with its phone numbers hashed, and a history of payments")
        add("orders", """hide => '{"%phone%": "sha256"}'""")
        add("payments", "write_mode => 'append_only'")
        self.wait()
        heading("Changing rows and columns")
        self.psql(f"{CHANGES}\n{MIGRATION}")
        self.wait()
        heading("The state of replication")
        self.psql(VIEWS)

    def show(self, prefix: str) -> None:
        heading("The mirror has followed, and both the renamed column and the new one are hashed")
        self.query(
            f"SELECT id, customer, status, total, LEFT(mobile, 12) AS mobile, LEFT(home_phone, 12) AS home_phone"
            f" FROM {prefix}orders ORDER BY id",
            echo=True,
        )
        heading("The history has every version of each payment")
        self.query(
            f"SELECT id, method, valid_from, valid_to FROM {prefix}payments_versions ORDER BY id, valid_from",
            echo=True,
        )
        heading("Comparing every value on both sides")
        self.psql(VERIFY)
        heading("What each mode would cost at a million changes a day")
        self.psql(ESTIMATE)

    def wait(self) -> None:
        print(WAIT, flush=True)
        answer = subprocess.check_output([*self.psql_command(), "-Atc", WAIT], env=self.env(), text=True)
        if answer.strip() != "t":
            self.psql("SELECT * FROM bq_cdc.status;\nSELECT * FROM bq_cdc.tables;", "--expanded")
            raise SetupError(f"BigQuery did not catch up. The logs are in {self.background.stack_link}/")

    def env(self) -> dict[str, str]:
        return workspace.environment() | self.background.variables()

    def psql_command(self) -> list[str]:
        return [str(installation().bin_dir / "psql"), "--no-psqlrc"]

    def psql(self, script: str, *options: str) -> None:
        quietly = ["--quiet", "--echo-all", "--pset=pager=off", "--pset=footer=off", "--set=ON_ERROR_STOP=1"]
        program = [*self.psql_command(), *quietly, *options]
        if subprocess.run(program, env=self.env(), input=script, text=True).returncode != 0:
            raise SetupError(f"a statement failed. The logs are in {self.background.stack_link}/")

    def query(self, sql: str, echo: bool = False) -> None:
        if not self.background.env_file.exists():
            raise SetupError("The demo is not running. Run: make demo")
        variables = self.background.variables()
        project, dataset = variables["BQ_PROJECT"], variables["BQ_DATASET"]
        if project == destination.EMULATED_PROJECT:
            target = Destination(project, dataset, variables["BQ_REST_URL"], None, None, live=False)
        else:
            target = destination.real(project, dataset)
        if echo:
            print(f"{sql};", flush=True)
        print_rows(BigQuery(target).query(sql))

    def hand_over(self, prefix: str) -> None:
        reader = self.background.state / "bq-query"
        program = [sys.executable, __file__, "query", "--state", str(self.background.state), "--sql"]
        reader.write_text(f'#!/bin/sh\nexec {shlex.join(program)} "$*"\n')
        reader.chmod(0o755)
        heading("The demo keeps running until `make demo-clean`")
        print(f"Postgres:  . {shown(self.background.env_file)} && psql")
        print(f"BigQuery:  {shown(reader)} 'SELECT * FROM {prefix}orders'", flush=True)
        if sys.stdin.isatty() and sys.stdout.isatty():
            print(
                f"\nThis is psql. Change a row, then look: \\! {shown(reader)} 'SELECT * FROM {prefix}orders'"
            )
            sys.stdout.flush()
            psql = self.psql_command()[0]
            # Google's variables stay, because the reader needs them.
            os.execve(psql, [psql], os.environ | self.background.variables())

    def clean(self) -> None:
        print(
            "The demo is stopped and its data removed." if self.background.stop() else "No demo is running."
        )
        (self.background.state / "bq-query").unlink(missing_ok=True)
        if not self.ledger.exists():
            return
        live = live_destination()
        kept = []
        for line in self.ledger.read_text().splitlines():
            project, dataset, prefix = line.split()
            if live and (live.project, live.dataset) == (project, dataset):
                for name in delete_objects(BigQuery(live), prefix):
                    print(f"Deleted {project}.{dataset}.{name}")
            else:
                kept.append(f"{line}\n")
                print(f"{prefix}* stay in BigQuery. To delete them:")
                print(f"  BQ_PROJECT={project} BQ_DATASET={dataset} make demo-clean")
        self.ledger.write_text("".join(kept))


def delete_objects(bigquery: BigQuery, prefix: str) -> Iterator[str]:
    """Deletes and names what a demo has made. What bq_cdc's tables share goes only with the last of them."""

    def has_label(name: str, label: str) -> bool:
        return label in (bigquery.table(name) or {}).get("labels", {})

    for name in bigquery.routines():
        if name.startswith(prefix):
            bigquery.request("DELETE", f"datasets/{bigquery.dataset}/routines/{name}")
            yield name
    names = bigquery.tables()
    is_last = not any(has_label(name, "bq_cdc_source") for name in names if not name.startswith(prefix))
    for name in names:
        if name.startswith(prefix) or (is_last and has_label(name, "bq_cdc_sync")):
            bigquery.delete(name)
            yield name


def live_destination() -> Destination | None:
    project, dataset = destination.real_project(), os.environ.get("BQ_DATASET")
    if project and dataset:
        return destination.real(project, dataset)
    if project or (dataset and not os.environ.get("BQ_PROJECT")):
        raise SetupError("Set both BQ_PROJECT and BQ_DATASET for real BigQuery, or neither for the emulator.")
    return None


def heading(text: str) -> None:
    print(f"\n== {text}\n", flush=True)


def shown(path: Path) -> str:
    here = Path.cwd()
    return shlex.quote(str(path.relative_to(here) if path.is_relative_to(here) else path))


def print_rows(rows: Sequence[Mapping[str, Any]]) -> None:
    if not rows:
        print("(no rows)\n", flush=True)
        return
    lines = [list(rows[0]), *(["" if cell is None else str(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    header, *body = [" " + " | ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    print(header, "+".join("-" * (width + 2) for width in widths), *body, "", sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["run", "clean", "query"])
    parser.add_argument(
        "--state", type=Path, default=workspace.TARGET / "demo", help="where the env file goes"
    )
    parser.add_argument("--sql", default="", help="the GoogleSQL to run, for `query`")
    arguments = parser.parse_args()
    demo = Demo(arguments.state)
    if arguments.action == "run":
        demo.run()
    elif arguments.action == "clean":
        demo.clean()
    else:
        demo.query(arguments.sql)


if __name__ == "__main__":
    command.run(main)
