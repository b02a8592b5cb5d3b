"""Builds the example in docs/dbt with dbt-bigquery on the emulator, and compares its models with Postgres."""

import json
import random
import re
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from support import add, bag
from support.analytics import FRESH, freshness, now, synced

from harness import workspace
from harness.bigquery import literal
from harness.wait import until

pytestmark = pytest.mark.timeout(1800)

VENV = workspace.TARGET / "dbt-bigquery-1.10.3"
# The newest dbt-core needs a package whose build downloads from outside the registry. Wheels run no build.
PACKAGES = ["--only-binary=:all:", "dbt-core==1.10.23", "dbt-bigquery==1.10.3"]
LAUNCH = Path(__file__).with_name("launch_dbt.py")
MARTS = "marts"
SHOP = """
CREATE TABLE orders (id int PRIMARY KEY, total int, status text);
CREATE TABLE customers (id int PRIMARY KEY, total int, status text);
INSERT INTO orders SELECT id, id * 10, 'first' FROM generate_series(1, 12) AS id;
INSERT INTO customers TABLE orders"""
TABLES = ["orders", "customers"]


class Dbt:
    """A copy of the example, whose profile names only the emulator."""

    def __init__(self, stack):
        self.stack, self.directory = stack, stack.directory / "dbt"
        example = workspace.CHECKOUT / "docs/dbt"
        shutil.copytree(example, self.directory, ignore=shutil.ignore_patterns("logs", "target"))
        # Without a project, dbt would look for Application Default Credentials.
        output = {
            "type": "bigquery",
            "project": stack.bq.project,
            "dataset": MARTS,
            "api_endpoint": stack.emulator.rest_url,
            "method": "oauth-secrets",
            "token_uri": f"{stack.emulator.rest_url}/token",
            **dict.fromkeys(["client_id", "client_secret", "refresh_token"], "emulated"),
            "job_execution_timeout_seconds": 240,
        }
        profile = {"shop": {"target": "emulator", "outputs": {"emulator": output}}}
        (self.directory / "profiles.yml").write_text(json.dumps(profile))

    def __call__(self, *arguments, fails=False):
        """What the command printed."""
        kept = {name: text for name, text in workspace.environment().items() if not name.startswith("DBT_")}
        done = subprocess.run(
            [VENV / "bin" / "python", LAUNCH, *arguments, "--profiles-dir", "."],
            cwd=self.directory,
            env=kept | {"DO_NOT_TRACK": "1", "HOME": str(self.directory)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == (1 if fails else 0), done.stdout
        return done.stdout

    def freshness(self, fails=False):
        """By table, dbt's verdict and the time that it judged."""
        self("source", "freshness", fails=fails)
        results = json.loads((self.directory / "target/sources.json").read_text())["results"]
        return {
            row["unique_id"].split(".")[-1]: (row["status"], datetime.fromisoformat(row["max_loaded_at"]))
            for row in results
        }


class Shop:
    def __init__(self, stack):
        self.stack, self.dbt, self.random = stack, Dbt(stack), random.Random(1)
        self.cursor = None
        # Times, each with the customers that Postgres then had.
        self.moments = []

    def change(self):
        for table in TABLES:
            for _ in range(15):
                id, other, number = (self.random.randint(1, limit) for limit in (20, 20, 999))
                statements = [
                    f"INSERT INTO {table} VALUES ({id}, {number}, 's{number}') ON CONFLICT DO NOTHING",
                    f"UPDATE {table} SET total = {number} WHERE id = {id}",
                    f"UPDATE {table} SET total = 0 WHERE id = {id}; UPDATE {table} SET total = NULL WHERE id = {id}",
                    f"UPDATE {table} SET id = {other} WHERE id = {id} AND {other} NOT IN (SELECT id FROM {table})",
                    f"DELETE FROM {table} WHERE id = {id}",
                ]
                self.stack.sql(self.random.choice(statements))
        self.moments.append((now(self.stack), self.stack.sql("SELECT id, total FROM customers")))

    def on_both(self, statement):
        for table in TABLES:
            self.stack.sql(statement.replace("{t}", table))
        self.stack.sync()

    def model(self, name):
        return self.stack.bq.query(f"SELECT * FROM {MARTS}.{name}")

    def build(self, *arguments, loads_all=False):
        """Runs dbt once BigQuery has caught up, and checks the window and both models."""
        stack, after = self.stack, None if loads_all else self.cursor
        stack.sync()
        earliest = min(synced(stack, table) for table in TABLES)
        seen = len(stack.emulator.jobs())
        self.dbt(*(arguments or ["run"]))

        assert bag(self.model("fct_orders")) == bag(stack.rows("TABLE orders"))
        (cursor,) = self.model("fct_orders_cursor")
        self.cursor = cursor["synced_through"]
        assert earliest <= self.cursor <= freshness(stack)["orders"][1]
        jobs = "\n".join(job["sql"] for job in stack.emulator.jobs()[seen:])
        (window,) = re.findall(r"orders_changes`\((?:null|timestamp '(.*?)'), timestamp '(.*?)'\)", jobs)
        assert [datetime.fromisoformat(time) if time else None for time in window] == [after, self.cursor]

        own = ("effective_from", "effective_to", "is_current")
        versions = self.model("dim_customers")
        present = [
            {name: row[name] for name in row if name not in own} for row in versions if row["is_current"]
        ]
        assert bag(present) == bag(stack.rows("TABLE customers"))
        for time, customers in self.moments:
            found = stack.bq.query(f"""SELECT id, total FROM UNNEST([{literal(time)}]) AS placed
                JOIN {MARTS}.dim_customers ON effective_from <= placed AND placed < effective_to ORDER BY id""")
            assert [(row["id"], row["total"]) for row in found] == sorted(customers), time


@pytest.fixture
def shop(make_stack):
    if not (VENV / "bin" / "dbt").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", VENV], check=True)
        subprocess.run([VENV / "bin" / "pip", "install", "--quiet", *PACKAGES], check=True)
    stack = make_stack(sidecar_args=FRESH)
    stack.sql(SHOP)
    return Shop(stack)


def test_the_models_equal_postgres_through_changes_renames_and_new_copies(shop):
    stack = shop.stack
    for table in TABLES:
        add(stack, table, "append_only")
    # A fact that is older than the first copy finds the copied version.
    shop.moments.append((datetime(1999, 1, 1, tzinfo=UTC), stack.sql("SELECT id, total FROM customers")))
    shop.change()
    shop.build("build", loads_all=True)
    shop.change()
    shop.build()

    # A window without rows, and one with only deletes.
    shop.build()
    shop.on_both("DELETE FROM {t} WHERE id = (SELECT min(id) FROM {t})")
    shop.build()

    shop.on_both("ALTER TABLE {t} RENAME status TO state")
    shop.change()
    shop.build(loads_all=True)

    shop.on_both("SELECT bq_cdc.resync('{t}')")
    assert [stack.table(table)["generation"] for table in TABLES] == [1, 1]
    shop.change()
    shop.build()

    shop.on_both("TRUNCATE {t}")
    shop.change()
    shop.build()

    shop.on_both("ALTER TABLE {t} ADD note text DEFAULT 'old'")
    shop.build(loads_all=True)
    shop.on_both("ALTER TABLE {t} DROP note, ADD note text DEFAULT 'new'")
    shop.build(loads_all=True)


def test_the_run_after_one_that_lost_its_cursor_loads_everything(shop):
    stack = shop.stack
    for table in TABLES:
        add(stack, table, "append_only")
    shop.build(loads_all=True)
    stack.sql("INSERT INTO orders VALUES (100, 1, 'brief')")
    synced(stack, "orders")
    stack.emulator.inject(
        "job", {"kind": "error", "reason": "invalidQuery"}, table="as fingerprint", times=None
    )
    shop.dbt("run", fails=True)
    stack.emulator.clear_faults()
    assert 100 in [row["id"] for row in shop.model("fct_orders")]

    # A window from the old cursor would not give this row, which exists at neither of its ends.
    stack.sql("DELETE FROM orders WHERE id = 100")
    shop.on_both("SELECT bq_cdc.resync('{t}')")
    shop.build(loads_all=True)
    shop.build("run", "--full-refresh", loads_all=True)


def test_freshness_and_a_history_without_a_complete_copy(shop):
    stack = shop.stack
    add(stack, "customers", "append_only")
    synced(stack, "customers")
    assert "orders has no complete copy" in shop.dbt("run", fails=True)
    add(stack, "orders", "append_only")
    shop.build(loads_all=True)
    before = bag(shop.model("fct_orders"))

    stack.sidecar.stop()
    times = freshness(stack)
    assert shop.dbt.freshness() == {table: ("pass", times[table][1]) for table in TABLES}

    # The history that replaces a deleted one has no delete for this row.
    stack.bq.delete("orders")
    stack.sql("DELETE FROM orders WHERE id = 1")
    stack.emulator.inject("tables.insert", {"kind": "error"}, table="orders", times=None)
    stack.sidecar.start()
    until(lambda: freshness(stack)["orders"][1] is None, "synced_through to be NULL")
    assert "fct_orders stays as it is" in shop.dbt("run")
    assert bag(shop.model("fct_orders")) == before
    verdicts = {table: verdict for table, (verdict, _) in shop.dbt.freshness(fails=True).items()}
    assert verdicts == {"orders": "error", "customers": "pass"}

    stack.emulator.clear_faults()
    shop.build(loads_all=True)
