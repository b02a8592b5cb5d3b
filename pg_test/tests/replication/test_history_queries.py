"""`<name>_current`, `<name>_versions` and `<name>_as_of`, against the source as it is and as it was."""

import random
from datetime import UTC, datetime

import pytest
from support import add, bag, events, source_columns, wait_for_fault, wait_for_state
from support.faults import HANG, PATIENT, SMALL_RANGES, commit_on_another_day, emulator

from harness.bigquery import JSON_NULL
from harness.wait import until

BIG = 2100
EXTERNAL = "ALTER TABLE t ALTER body SET STORAGE EXTERNAL"


def now(stack):
    return stack.value("SELECT clock_timestamp()")


def current(stack, name="t"):
    return stack.bq.query(f"SELECT * FROM `{stack.bq.dataset}.{name}_current`")


def versions(stack):
    return stack.bq.query(f"SELECT * FROM {stack.bq.dataset}.t_versions")


def as_of(stack, time):
    return stack.bq.query(f"SELECT * FROM {stack.bq.dataset}.t_as_of(TIMESTAMP '{time.isoformat()}')")


def valid_at(rows, time):
    valid = [
        row for row in rows if row["valid_from"] <= time and not (row["valid_to"] and row["valid_to"] <= time)
    ]
    return [{name: value for name, value in row.items() if not name.startswith("valid_")} for row in valid]


def values(rows):
    return sorted(tuple(source_columns(row).values()) for row in rows)


def assert_current(stack):
    stack.sync()
    assert bag(current(stack)) == bag(stack.rows("SELECT * FROM t"))


class Workload:
    """Changes the table t at random, and keeps what it held after each step."""

    def __init__(self, stack, seed, keyed):
        self.stack, self.random, self.keyed = stack, random.Random(seed), keyed
        # Columns go by the name that they had first.
        self.names = {name: name for name in ("id", "n", "body", "f", "j")}
        self.defaults, self.retyped, self.snapshots, self.serial = {}, False, [], 100
        stack.sql(
            f"""CREATE TABLE t (id int {"PRIMARY KEY" if keyed else ""}, n int, body text, f float8, j jsonb);
            {EXTERNAL}; ALTER TABLE t REPLICA IDENTITY {"DEFAULT" if keyed else "FULL"}"""
        )
        self.insert()
        self.insert()
        add(stack, "t", "append_only")

    def sql(self, statement):
        self.stack.sql(statement.format(**self.names))

    def fresh_id(self):
        taken = {id for (id,) in self.stack.sql(f"SELECT {self.names['id']} FROM t")} if self.keyed else set()
        return self.random.choice([id for id in range(len(taken) + 2) if id not in taken])

    def body(self):
        self.serial += 1
        return self.random.choice(["NULL", *[f"repeat('{self.serial}', {BIG // 3})"] * 4])

    def some_row(self):
        return f"ctid = (SELECT ctid FROM t ORDER BY md5(t::text || {self.random.randrange(999)}) LIMIT 1)"

    def insert(self):
        f = self.random.choice(["NULL", "'NaN'", "0.1", "'Infinity'"])
        j = self.random.choice(["NULL", "'[1]'", "jsonb_build_object('a', 'b')"])
        row = f"({self.fresh_id()}, 0, {self.body()}, {f}, {j})"
        rows = ", ".join([row] * (1 if self.keyed else self.random.randint(1, 3)))
        self.sql(f"INSERT INTO t ({{id}}, {{n}}, {{body}}, {{f}}, {{j}}) VALUES {rows}")

    def change(self):
        row, number = self.some_row(), self.random.randrange(3)
        match self.random.choice(["insert"] * 3 + ["small", "key"] * 3 + ["large", "delete"]):
            case "insert":
                self.insert()
            case "small":
                self.sql(f"UPDATE t SET {{n}} = '{number}' WHERE {row}")
            case "key":
                self.sql(f"UPDATE t SET {{id}} = {self.fresh_id()} WHERE {row}")
            case "large":
                self.sql(f"UPDATE t SET {{body}} = {self.body()} WHERE {row}")
            case "delete":
                self.sql(f"DELETE FROM t WHERE {row}")

    def changes(self, count):
        for _ in range(count):
            self.change()
            self.snapshot()

    def lose_large_values(self):
        """Has Postgres remove the values that updates left alone, before the decoder asks for them."""
        self.stack.sidecar.stop()
        self.changes(12)
        self.sql(f"UPDATE t SET {{body}} = {self.body()}")
        self.stack.sql("VACUUM t")
        self.stack.sidecar.start()

    def rename(self):
        for column in ("id", "body"):
            self.sql(f"ALTER TABLE t RENAME {{{column}}} TO new_{column}")
            self.names[column] = f"new_{column}"

    def add_default(self):
        self.sql("ALTER TABLE t ADD plan text DEFAULT 'free'")
        self.sql(f"UPDATE t SET plan = NULL WHERE {self.some_row()}")
        self.names["plan"], self.defaults["plan"] = "plan", "free"

    def retype(self):
        self.sql("ALTER TABLE t ALTER {n} TYPE text")
        self.retyped = True

    def truncate(self):
        self.sql("TRUNCATE t")

    def resync(self):
        self.sql("SELECT bq_cdc.resync('t')")

    def snapshot(self):
        columns = ", ".join(f"{name} AS {first}" for first, name in self.names.items())
        self.snapshots.append((now(self.stack), self.stack.rows(f"SELECT {columns} FROM t")))

    def as_today(self, rows):
        rows = [{**self.defaults, **row, **({"n": str(row["n"])} if self.retyped else {})} for row in rows]
        return bag({self.names[first]: value for first, value in row.items()} for row in rows)


@pytest.mark.parametrize(("seed", "keyed"), [(1, True), (2, True), (3, False)])
def test_the_queries_match_snapshots_along_a_random_workload(stack, seed, keyed):
    work = Workload(stack, seed, keyed)
    upheavals = [work.rename, work.add_default, work.retype, work.truncate, work.resync]
    upheavals += [work.lose_large_values] * (2 if keyed else 0)
    work.random.shuffle(upheavals)
    for upheaval in upheavals:
        work.changes(6)
        upheaval()
        assert_current(stack)
        work.snapshot()
    work.changes(6)
    assert_current(stack)
    assert any(row["_etl_unchanged"] for row in stack.history("t")) == keyed

    found = versions(stack)
    for step, (time, rows) in enumerate(work.snapshots):
        assert bag(valid_at(found, time)) == work.as_today(rows), f"snapshot {step}"
    for time, rows in work.random.sample(work.snapshots, 3):
        assert bag(as_of(stack, time)) == work.as_today(rows)


def test_a_lost_large_value_follows_its_row_through_many_keys(stack):
    stack.sql(f"CREATE TABLE t (id int PRIMARY KEY, body text); {EXTERNAL}")
    stack.sql(f"INSERT INTO t VALUES (0, repeat('a', {BIG})), (1, repeat('b', {BIG}))")
    add(stack, "t", "append_only")
    stack.sidecar.stop()
    # Each swap takes both rows through keys that the other has had.
    swap = "".join(f"UPDATE t SET id = {new} WHERE id = {old};" for old, new in [(0, 2), (1, 0), (2, 1)])
    stack.sql(swap * 41)
    swapped = now(stack)
    stack.sql("UPDATE t SET body = 'small'")
    stack.sql("VACUUM t")
    stack.sidecar.start()
    stack.sync()
    assert sum(bool(row["_etl_unchanged"]) for row in stack.history("t")) == 123
    assert values(as_of(stack, swapped)) == [(0, "b" * BIG), (1, "a" * BIG)]


def test_rows_are_told_apart_by_what_postgres_holds(stack):
    stack.sql(
        """CREATE TABLE t (j jsonb, f float8, at date); ALTER TABLE t REPLICA IDENTITY FULL;
        INSERT INTO t VALUES ('null', 'NaN', NULL), (NULL, 'NaN', NULL);
        INSERT INTO t VALUES ('1', 0, 'infinity'), ('1', 0, '9999-12-31');
        CREATE TABLE k (n numeric, at date, v int, PRIMARY KEY (n, at));
        INSERT INTO k VALUES ('NaN', 'infinity', 1), ('NaN', '9999-12-31', 2), ('Infinity', 'infinity', 3)"""
    )
    add(stack, "t", "append_only", sync=False)
    add(stack, "k", "append_only")
    stack.sql("ALTER TABLE t RENAME at TO day; DELETE FROM t WHERE j IS NULL OR day = '9999-12-31'")
    stack.sql("UPDATE k SET v = 4 WHERE v = 1")
    stack.sync()
    found = {repr((row["j"], row["_etl_exact"])) for row in current(stack)}
    assert found == {repr((JSON_NULL, None)), repr((1, {"at": "infinity"}))}
    assert sorted(row["v"] for row in current(stack, "k")) == [2, 3, 4]


def test_an_unfinished_copy_never_shows(make_stack):
    stack = make_stack({"bq_cdc.copy_range_size": "8kB", "bq_cdc.max_copiers": 1}, sidecar_args=PATIENT)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, code int NOT NULL, v text) WITH (fillfactor = 10)")
    stack.sql("INSERT INTO t SELECT g, -g, repeat('x', 200) FROM generate_series(1, 20) g")
    add(stack, "t", "append_only")

    def hold_copy(statement):
        emulator(stack).inject("append", HANG, skip=2)
        stack.sql(statement)
        wait_for_fault(stack)

    def deliver(statement, rows):
        before = len(stack.history("t"))
        stack.sql(statement)
        until(lambda: len(stack.history("t")) == before + rows, "the changes")

    hold_copy("SELECT bq_cdc.resync('t')")
    assert 22 < len(stack.history("t")) < 41
    deliver("DELETE FROM t WHERE id = 1; UPDATE t SET v = 'y' WHERE id IN (2, 20)", 3)
    during, expected = now(stack), bag(stack.rows("SELECT * FROM t"))
    assert bag(current(stack)) == expected

    # That copy is abandoned. Changes under the new key cannot be applied to rows under the old.
    hold_copy("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (code)")
    deliver("DELETE FROM t WHERE id = 3; UPDATE t SET v = 'z' WHERE id = 4", 2)
    assert bag(current(stack)) == expected
    emulator(stack).clear_faults()
    assert_current(stack)
    assert bag(as_of(stack, during)) == expected

    stack.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, REPLICA IDENTITY FULL")
    stack.sync()
    stack.sql("INSERT INTO t SELECT * FROM t WHERE id = 5; DELETE FROM t WHERE id = 6")
    assert_current(stack)
    assert bag(as_of(stack, during)) == expected


def test_a_copier_that_outlives_a_change_of_the_key_completes_the_next_copy(make_stack):
    stack = make_stack(SMALL_RANGES | {"bq_cdc.max_copiers": 1}, sidecar_args=PATIENT)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, code int NOT NULL) WITH (fillfactor = 10)")
    stack.sql("INSERT INTO t SELECT g, -g FROM generate_series(1, 500) g")
    add(stack, "t", "append_only")
    emulator(stack).inject("append", HANG, skip=2)
    stack.sql("SELECT bq_cdc.resync('t')")
    wait_for_fault(stack)
    stack.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (code)")
    emulator(stack).clear_faults()
    assert_current(stack)
    assert stack.table("t")["generation"] == 2


def test_versions_keep_their_order_when_commit_times_do_not(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, valid_to text); COMMENT ON COLUMN t.id IS 'The key'")
    add(stack, "t", "append_only")
    day = {0: datetime.now(UTC)}
    for days, statement in [
        (1, "INSERT INTO t VALUES (1, 'a')"),
        (3, "UPDATE t SET valid_to = 'b'"),
        (2, "UPDATE t SET valid_to = 'c'"),
        (5, "TRUNCATE t"),
        (4, "INSERT INTO t VALUES (1, 'd')"),
    ]:
        commit_on_another_day(stack, days, statement)
        stack.sync()
        day[days] = stack.history("t")[-1]["_etl_source_timestamp"]
    assert [day[days] for days in range(6)] == sorted(day.values())
    assert values(versions(stack)) == [
        (1, "a", day[1], day[3]),
        (1, "b", day[3], day[3]),
        (1, "c", day[3], day[5]),
        (1, "d", day[5], None),
    ]
    assert as_of(stack, day[0]) == []
    assert as_of(stack, day[3]) == [{"id": 1, "valid_to": "c", "_etl_exact": None}]
    for view in ("t_current", "t_versions"):
        assert stack.bq.table(view)["schema"]["fields"][0]["description"] == "The key"


def test_the_past_survives_removing_and_adding_the_table(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, a text, b text); INSERT INTO t VALUES (1, 'A', 'B')")
    add(stack, "t", "append_only")
    stack.sql("ALTER TABLE t RENAME a TO c; ALTER TABLE t RENAME b TO a; ALTER TABLE t ADD n int DEFAULT 7")
    assert_current(stack)
    before = now(stack)
    stack.sql("SELECT bq_cdc.remove_table('t')")
    stack.sql("UPDATE t SET id = 2, a = 'new'")
    add(stack, "t", "append_only")
    assert_current(stack)
    assert bag(as_of(stack, before)) == bag([{"id": 1, "c": "A", "a": "B", "n": 7}])


def test_old_values_take_every_new_type(stack):
    samples = dict.fromkeys(
        ["bool", "int8", "float8", "numeric(9)", "numeric", "text", "bytea", "jsonb"], "1"
    )
    samples |= dict.fromkeys(["date", "time", "timestamp", "timestamptz"], "2020-01-02 00:00Z")
    pairs = [(old, new) for old in samples for new in samples if old != new]
    columns = ", ".join(f"c{n} {old} DEFAULT '{samples[old]}'" for n, (old, _) in enumerate(pairs))
    stack.sql(f"CREATE TABLE t (id int PRIMARY KEY, {columns}); INSERT INTO t VALUES (1)")
    add(stack, "t", "append_only")
    before = now(stack)
    changes = (
        f"ALTER c{n} DROP DEFAULT, ALTER c{n} TYPE {new} USING NULL" for n, (_, new) in enumerate(pairs)
    )
    stack.sql(f"ALTER TABLE t {', '.join(changes)}")
    stack.sync()
    (row,) = as_of(stack, before)
    found = {pair: row[f"c{n}"] for n, pair in enumerate(pairs)}
    numbers = ["int8", "float8", "numeric(9)", "numeric", "text", "jsonb"]
    assert all(float(found[old, new]) == 1 for old in numbers for new in numbers if old != new)
    assert found["date", "timestamptz"] == datetime(2020, 1, 2, tzinfo=UTC)
    assert found["date", "int8"] is None
    assert all(found[old, "text"] for old in samples if old != "text")


def test_an_object_that_is_someone_elses_shows_as_an_error_and_stops_no_rows(stack):
    stack.sql("CREATE TABLE first (id int PRIMARY KEY); CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "first", "append_only")
    stack.bq.query(f"CREATE VIEW {stack.bq.dataset}.t_current AS SELECT 1 AS mine")
    stack.bq.query(f"CREATE TABLE FUNCTION {stack.bq.dataset}.t_as_of(x TIMESTAMP) AS SELECT 1 AS mine")
    add(stack, "t", "append_only", sync=False)
    assert "t_current was not made by bq_cdc" in wait_for_state(stack, "t", "error")["last_error"]
    until(lambda: len(events(stack, "copy_complete")) == 2, "the copy")
    stack.sql("INSERT INTO t VALUES (1)")
    until(lambda: stack.history("t"), "the row")
    assert current(stack) == [{"mine": 1}]

    stack.bq.delete("t_current")
    until(lambda: "t_as_of was not made" in stack.table("t")["last_error"], "the function's error")
    assert as_of(stack, now(stack)) == [{"mine": 1}]
    stack.bq.query(f"DROP TABLE FUNCTION {stack.bq.dataset}.t_as_of")
    assert_current(stack)
    assert values(as_of(stack, now(stack))) == [(1,)]


def test_a_deleted_view_is_made_again_and_any_name_gets_a_function(stack):
    stack.sql('CREATE TABLE "a-b" (h int PRIMARY KEY, place text, stored int, c1 int)')
    stack.sql("""INSERT INTO "a-b" VALUES (1, 'x', 2, 3)""")
    add(stack, '"a-b"', "append_only")
    as_of, feed = stack.bq.routines()
    assert stack.bq.query(f"SELECT h FROM {stack.bq.dataset}.{feed}(NULL, CURRENT_TIMESTAMP())") == [{"h": 1}]
    call = f"{stack.bq.dataset}.{as_of}(CURRENT_TIMESTAMP())"
    assert values(stack.bq.query(f"SELECT * FROM {call}")) == [(1, "x", 2, 3)]
    stack.bq.delete("a-b_current")
    until(lambda: stack.bq.table("a-b_current"), "the view")
    assert values(current(stack, "a-b")) == [(1, "x", 2, 3)]
