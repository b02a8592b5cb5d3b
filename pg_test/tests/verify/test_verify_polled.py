"""bq_cdc.verify on sources without WAL."""

from support.verifying import CLEAN, differences, tamper, verify, writing

ITEMS = """
    CREATE UNLOGGED TABLE items (id int PRIMARY KEY, v int, changed timestamptz DEFAULT '2020-01-01');
    INSERT INTO items SELECT n, 0, '2020-01-01'::timestamptz + n * interval '1 day' FROM generate_series(1, 50) n
"""


def test_what_a_cursor_cannot_see_is_found_and_mended(stack):
    stack.sql(ITEMS)
    stack.sql(
        "SELECT bq_cdc.add_table('items', capture => 'poll', cursor_column => 'changed', every => '1 hour')"
    )
    assert verify(stack, "items") == CLEAN | {"source_rows": 50, "bigquery_rows": 50}
    stack.sql("UPDATE items SET v = 1, changed = now() WHERE id = 20; UPDATE items SET v = 1 WHERE id = 21")
    stack.sql("DELETE FROM items WHERE id = 22")
    tamper(stack, "items", "DELETE FROM {t} WHERE id = 23")
    with writing(stack, ["UPDATE items SET v = v + 1, changed = now() WHERE id = {n}"]):
        assert differences(verify(stack, "items", repair=True)) == {21: "changed", 22: "extra", 23: "missing"}
        assert verify(stack, "items")["matches"]


def test_a_view_that_is_read_in_full_matches_and_stays_unlocked(stack):
    stack.sql(f"{ITEMS}; CREATE VIEW parities AS SELECT id % 2 AS parity, v FROM items")
    stack.sql("SELECT bq_cdc.add_table('parities', capture => 'full', every => '1 hour')")
    stack.sync()
    stack.sql("DELETE FROM items WHERE id > 40")
    with stack.pg.connect() as checker:
        checker.execute("BEGIN")
        found = checker.execute("SELECT matches, source_rows, bigquery_rows FROM bq_cdc.verify('parities')")
        assert found.fetchone() == (True, 40, 40)
        stack.sql("SET LOCAL lock_timeout = '10 s'; LOCK parities")
    assert stack.value("SELECT bq_cdc.preview('parities', 1)")["v"] == 0
