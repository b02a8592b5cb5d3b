"""The defaults of a project and a dataset lose no row and change no value."""

from support import add, add_pair, assert_in_step, assert_pair_in_step, error_of, on_pair
from support.compaction import assert_compacts, base
from support.project import physical, wait_for_problem
from support.truth import assert_equal

from harness.administrator import Administrator
from harness.wait import until

DAY_MS = 86_400_000
DATED = "CREATE TABLE {t} (id text PRIMARY KEY, day date); INSERT INTO {t} VALUES ('a', current_date - 90), ('A', NULL)"


def test_no_object_inherits_an_expiry_or_a_collation_and_a_later_expiry_is_reported(stack):
    admin = Administrator(stack)
    admin.create_dataset(
        defaultTableExpirationMs=DAY_MS, defaultPartitionExpirationMs=9 * DAY_MS, defaultCollation="und:ci"
    )
    add_pair(stack, DATED, partition_by="day")
    on_pair(stack, "ALTER TABLE {t} ADD v text; INSERT INTO {t} VALUES ('b', current_date, 'x')")
    assert_compacts(stack, "history")
    objects = stack.bq.tables()
    stack.emulator.advance(30 * 86_400)
    assert stack.bq.tables() == objects and len(base(stack, "history")) == 3
    assert_pair_in_step(stack)
    assert not any(field.get("collation") for name in objects for field in admin.columns(name).values())
    until(lambda: not stack.sql("SELECT FROM bq_cdc.check() WHERE status <> 'ok'"), "a new token")

    admin.patch(physical(stack, "mirror"), expirationTime="9999999999000")
    partitioning = stack.bq.table("history")["timePartitioning"] | {"expirationMs": str(400 * DAY_MS)}
    admin.patch("history", timePartitioning=partitioning)
    found = stack.sql("SELECT status, fix ~ 'bq update' FROM bq_cdc.check() WHERE name = 'expiry'")
    assert found == [("warning", True)] * 2
    stack.sidecar.stop()
    stack.sidecar.start()
    assert wait_for_problem(stack, "has an expiry")["subject"] == "mirror"
    assert wait_for_problem(stack, "has a partition expiry")["subject"] == "history"
    assert stack.bq.table("history")["timePartitioning"] == partitioning, "it may be meant"


def test_the_projects_time_zone_shifts_no_value(stack):
    stack.emulator.settings(default_time_zone="Pacific/Kiritimati")
    add_pair(
        stack,
        """CREATE TABLE {t} (id int PRIMARY KEY, a timestamp, b timestamptz, c date, d timestamptz);
           INSERT INTO {t} VALUES (1, '2020-01-01 20:00', '2020-01-01 20:00+00', '2020-01-01', '1950-01-01 20:00+00')""",
        partition_by="d",
    )
    stack.sql("SET TimeZone = 'UTC'")
    on_pair(
        stack, "ALTER TABLE {t} ALTER a TYPE timestamptz, ALTER b TYPE timestamp; INSERT INTO {t} VALUES (2)"
    )
    for table in ["mirror", "history"]:
        assert_equal(stack, table)
        assert stack.value("SELECT matches FROM bq_cdc.verify(%s)", [table])
    # Its first version has the columns' earlier types.
    versions = stack.bq.query("SELECT DISTINCT a, b FROM history_versions WHERE id = 1")
    assert versions == stack.rows("SELECT a, b FROM history WHERE id = 1")


def test_plan_and_check_tell_of_a_name_that_is_taken(stack):
    Administrator(stack).create_dataset()
    stack.bq.query("CREATE TABLE t_current (id INT64)")
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    stack.sql("SELECT * FROM bq_cdc.plan('t')")
    assert not [notice for notice in stack.notices if notice.severity == "WARNING"]
    stack.sql("SELECT * FROM bq_cdc.plan('t', 'append_only')")
    (warning,) = [notice for notice in stack.notices if notice.severity == "WARNING"]
    assert "t_current" in warning.message_primary and "bq_name" in warning.message_hint
    add(stack, "t", "append_only", sync=False)
    found = stack.row("SELECT * FROM bq_cdc.check() WHERE status = 'error'")
    assert (found["name"], found["detail"]) == ("names", warning.message_primary)


def test_a_history_that_is_too_wide_for_its_views_is_refused_at_the_call(stack):
    columns = ", ".join(f"c{number} int" for number in range(1023))
    stack.sql(f"CREATE TABLE t (id int PRIMARY KEY, {columns})")
    error = error_of(stack, "SELECT bq_cdc.add_table('t', 'append_only')")
    assert error.sqlstate == "54011" and "exclude_columns" in error.message_hint
    stack.sql("SELECT bq_cdc.plan('t', 'append_only')")
    assert error.message_hint in [notice.message_hint for notice in stack.notices]


def test_an_hourly_mirror_with_too_many_hours_is_partitioned_by_day(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, at timestamptz); INSERT INTO t VALUES (0, now())")
    stack.sql("SELECT bq_cdc.add_table('t', partition_by => 'hour(at)')")
    stack.sync()
    assert stack.bq.table(physical(stack, "t"))["timePartitioning"]["type"] == "HOUR"
    stack.sql("INSERT INTO t SELECT g, now() - g * interval '1 hour' FROM generate_series(1, 10001) g")
    assert_in_step(stack, "t")
    assert stack.bq.table(physical(stack, "t"))["timePartitioning"]["type"] == "DAY"
    wait_for_problem(stack, "partitioned by day")
    assert stack.sql("SELECT name FROM bq_cdc.check() WHERE status <> 'ok'") == [("limits",)]
    stack.sql("CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u TABLE t; ANALYZE u")
    stack.sql("SELECT * FROM bq_cdc.plan('u', partition_by => 'hour(at)')")
    assert any("spans more hours" in notice.message_primary for notice in stack.notices)
