"""columns, exclude_columns and mask: what is hidden never leaves Postgres in clear."""

import json

from support import PAIR, add_pair, current, on_pair, shown, source_columns
from support.choosing import assert_holds, everything_shown, hashed, refusal, said, stopped
from support.faults import switch_to

from harness.relay import overheard
from harness.stack import MODES

BIG = "(SELECT 'SECRET' || string_agg(md5(g::text), '') FROM generate_series(1, 400) g)"


def rows_of(stack, table):
    stack.sync()
    return sorted((source_columns(row) for row in current(stack, table)), key=lambda row: row["id"])


def test_hidden_values_cross_the_socket_by_no_path(stack):
    with overheard(stack) as heard:
        on_pair(
            stack,
            f"""CREATE TABLE {{t}} (id int PRIMARY KEY, note text, email text, phone text, ssn text, doc json);
            ALTER TABLE {{t}} REPLICA IDENTITY FULL;
            INSERT INTO {{t}} VALUES (1, 'in plain sight', 'SECRET-a', 'SECRET-b', 'SECRET-c', '{{"SECRET": 1e999}}'),
                                     (2, '', {BIG}, {BIG}, {BIG}, NULL);
            ALTER TABLE {{t}} ADD pin text DEFAULT 'SECRET-d', ADD tan text DEFAULT 'SECRET-e', ADD x text DEFAULT 'SECRET-f';
            COMMENT ON COLUMN {{t}}.ssn IS 'SECRET-g'""",
        )
        mask = {"email": "sha256", "phone": "null", "doc": "sha256", "pin": "sha256", "tan": "null"}
        add_pair(stack, "SELECT", mask=json.dumps(mask), exclude_columns=["ssn", "x"])
        on_pair(
            stack,
            "INSERT INTO {t} VALUES (3, '', 'SECRET-h', 'SECRET-i', 'SECRET-j'), (4, '', 'SECRET-a', NULL, NULL)",
        )
        on_pair(
            stack,
            "UPDATE {t} SET note = 'touched' WHERE id < 3; UPDATE {t} SET id = 5, ssn = 'SECRET-k' WHERE id = 3",
        )
        on_pair(stack, "DELETE FROM {t} WHERE id = 5")
        # An update that leaves large values alone, which the decoder must fetch.
        on_pair(stack, "ALTER TABLE {t} REPLICA IDENTITY DEFAULT")
        stack.sync()
        on_pair(stack, "UPDATE {t} SET note = 'again' WHERE id = 2")
        # A mask stays with a renamed column, and also covers one that takes its name.
        on_pair(
            stack, "ALTER TABLE {t} RENAME email TO old; ALTER TABLE {t} ADD email text DEFAULT 'SECRET-l'"
        )
        on_pair(stack, "ALTER TABLE {t} DROP ssn; ALTER TABLE {t} ADD ssn text DEFAULT 'SECRET-m'")
        on_pair(stack, "INSERT INTO {t} (id, old, email, ssn) VALUES (6, 'SECRET-n', 'SECRET-o', 'SECRET-p')")

        mirrored = shown(stack, "mirror")
        assert list(mirrored[0]) == ["id", "note", "old", "phone", "doc", "pin", "tan", "email"]
        texts = stack.rows("SELECT id, note, old, doc::text, pin, email FROM mirror ORDER BY id")
        for row, source in zip(mirrored, texts, strict=True):
            for name in ("old", "doc", "pin", "email"):
                source[name] = source[name] and hashed(stack, source[name])
            assert row == {**source, "phone": None, "tan": None}
        assert [row["old"] for row in rows_of(stack, "history")][-1] == hashed(stack, "SECRET-n")

        assert any(b"in plain sight" in record for record in heard)
        salt = stack.value("SELECT secret FROM bq_cdc.salt")
        arrived = [(stack.bq.table(name), stack.physical(name)) for name in PAIR]
        for secret in ("SECRET", salt):
            assert not any(secret.encode() in record for record in heard)
            assert secret not in repr(arrived) + everything_shown(stack)


def test_hashes_join_across_tables_and_types_and_can_be_keys(stack):
    stack.sql("""
        CREATE TABLE a (id int PRIMARY KEY, name varchar(20), amount numeric(10, 3), u uuid);
        CREATE TABLE b (id bigint PRIMARY KEY, name text, amount numeric, u text);
        CREATE TABLE c (id smallint PRIMARY KEY, name char(20), amount int, u text)""")
    mask = json.dumps(dict.fromkeys(["id", "name", "amount", "u"], "sha256"))
    uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
    for table, mode in zip("abc", [*MODES, MODES[0]], strict=True):
        stack.sql(
            f"INSERT INTO {table} VALUES (1, 'Zoë', 100, '{uuid}'), (2, '', 0, NULL), (3, NULL, NULL, NULL)"
        )
        stack.sql("SELECT bq_cdc.add_table(%s, %s, mask => %s)", [table, mode, mask])
    stack.sync()
    values = [["1", "Zoë", "100", uuid], ["4", "", "0", None]]
    expected = sorted([text if text is None else hashed(stack, text) for text in row] for row in values)
    for table in "abc":
        stack.sql(f"UPDATE {table} SET id = 4 WHERE id = 2; DELETE FROM {table} WHERE id = 3")
        assert [list(row.values()) for row in rows_of(stack, table)] == expected


def test_a_list_of_columns_leaves_out_later_ones_and_an_exclusion_sends_them(stack):
    stack.sql("""
        CREATE TABLE listed (id int PRIMARY KEY, a text, b text);
        CREATE TABLE rest (id int PRIMARY KEY, a text, b text, shout text GENERATED ALWAYS AS (upper(b)) STORED);
        SELECT bq_cdc.add_table('listed', columns => '{a, id}')""")
    stack.sql("SELECT bq_cdc.add_table('rest', exclude_columns => '{b}', reveal => '{shout}')")
    stack.sync()
    for table in ("listed", "rest"):
        stack.sql(
            f"ALTER TABLE {table} RENAME a TO x; ALTER TABLE {table} RENAME b TO y; ALTER TABLE {table} ADD c int"
        )
        stack.sql(f"INSERT INTO {table} (id, x, y, c) VALUES (1, 'x', 'y', 3)")
    assert shown(stack, "listed") == [{"id": 1, "x": "x"}]
    assert shown(stack, "rest") == [{"id": 1, "x": "x", "shout": "Y", "c": 3}]

    # A column that is hidden by its name alone stays so under another, and has all its values once revealed.
    stack.sql("ALTER TABLE rest ADD b text; UPDATE rest SET b = 'late'")
    assert "b" not in shown(stack, "rest")[0]
    stack.sql("ALTER TABLE rest RENAME b TO z")
    assert "z" not in shown(stack, "rest")[0]
    stack.sql("SELECT bq_cdc.alter_table('rest', reveal => '{z}')")
    assert shown(stack, "rest")[0]["z"] == "late"


def test_a_key_is_never_withheld_even_if_it_changes_later(stack):
    table = "CREATE TABLE {t} (id int PRIMARY KEY, code text NOT NULL); INSERT INTO {t} VALUES (1, 'SECRET')"
    stack.sql(table.replace("{t}", "other"))
    for mode in MODES:
        for option in ("exclude_columns => '{id}'", "columns => '{code}'", """mask => '{"id": "null"}'"""):
            assert (
                "part of its key"
                in refusal(stack, f"SELECT bq_cdc.add_table('other', '{mode}', {option})")[1]
            )
    add_pair(stack, table, exclude_columns=["code"])
    on_pair(stack, "ALTER TABLE {t} DROP CONSTRAINT {t}_pkey, ADD PRIMARY KEY (code)")
    on_pair(stack, "INSERT INTO {t} VALUES (2, 'SECRET2'); DELETE FROM {t} WHERE id = 1")
    for name in PAIR:
        stopped(stack, name, '"code" is part of its key')
        assert "SECRET" not in repr(stack.physical(name))
    on_pair(
        stack,
        """SELECT bq_cdc.alter_table('{t}', mask => '{"code": "sha256"}', reset => '{exclude_columns}', old_rows => 'keep')""",
    )
    for name in PAIR:
        assert rows_of(stack, name) == [{"id": 2, "code": hashed(stack, "SECRET2")}]


def test_changes_that_were_held_back_obey_a_mask_that_came_after_them(stack):
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY, email text, ssn text)")
    stack.sidecar.stop()
    on_pair(stack, "INSERT INTO {t} VALUES (1, 'SECRET', 'SECRET')")
    alter = """SELECT bq_cdc.alter_table('history', mask => '{"email": "sha256"}', exclude_columns => '{ssn}',
                                       old_rows => 'keep')"""
    assert "stay as they are" in said(stack, alter)
    stack.sql(alter.replace("history", "mirror"))
    stack.sidecar.start()
    for table in PAIR:
        assert rows_of(stack, table)[0]["email"] == hashed(stack, "SECRET")
        assert "SECRET" not in repr(stack.physical(table))
    assert [row["_etl_change_type"] for row in stack.history("history")] == ["INSERT", "RESYNC", "INSERT"]


def test_the_salt_and_every_option_find_their_columns_in_a_restored_dump(stack, make_postgres):
    stack.sql("""
        CREATE TABLE t (gone int, id int PRIMARY KEY, "E.mail" text, ssn text, day date, n int, later text);
        ALTER TABLE t REPLICA IDENTITY FULL;
        INSERT INTO t SELECT 0, g, 'SECRET-a', 'SECRET-b', current_date, g, 'plain' FROM generate_series(1, 3) g;
        SELECT bq_cdc.add_table('t', mask => '{"E.mail": "sha256", "gone": "null"}', exclude_columns => '{ssn}',
            row_filter => 'n > 1', partition_by => 'month(day)', cluster_by => '{n}', column_types => '{"n": "STRING"}');
        ALTER TABLE t DROP gone;
        ALTER TABLE t RENAME "E.mail" TO "Ad""dress"; ALTER TABLE t RENAME ssn TO tax; ALTER TABLE t RENAME n TO m""")
    before = shown(stack, "t")
    assert [(row["Ad_dress"], row["m"]) for row in before] == [(hashed(stack, "SECRET-a"), m) for m in "23"]

    settings = {
        "shared_preload_libraries": "bq_cdc",
        "wal_level": "logical",
        "bq_cdc.socket": stack.sidecar.socket,
    }
    restored = make_postgres(settings)
    restored.run("psql", "--set=ON_ERROR_STOP=1", input=stack.pg.run("pg_dump"))
    stack.pg.stop()
    switch_to(stack, restored)
    assert "from this server" in refusal(stack, "SELECT bq_cdc.remove_table('t', drop_data => true)")[1]
    stack.sql("SELECT bq_cdc.take_over()")
    assert shown(stack, "t") == before
    assert stack.table("t")["generation"] == 1
    placement = stack.value("SELECT placement FROM bq_cdc.sources")
    assert (placement["partition"]["attnum"], placement["cluster"]) == (4, [5])
    stack.sql(
        """SELECT bq_cdc.alter_table('t', columns => '{id}', reset => '{exclude_columns,partition_by,cluster_by}')"""
    )
    assert_holds(stack, "t", "SELECT id FROM t WHERE m > 1")
