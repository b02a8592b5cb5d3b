"""MySQL to BigQuery, through mysql_fdw and a real MariaDB."""

from datetime import date, datetime
from decimal import Decimal

import pytest
from support import source_columns
from support.manual import skipped_examples
from support.polled import NEVER, alter, failure

from harness.installation import installation, major
from harness.mariadb import USER, MariaDB


@pytest.fixture
def mariadb(resources):
    if installation().bin_dir.parent.name != str(major()):
        pytest.skip("only Debian's Postgres has a mysql_fdw")
    server = MariaDB(resources.directory())
    resources.cleanup.callback(server.kill)
    server.start()
    return server


def shown(stack, table, *columns):
    stack.sync()
    return sorted(tuple(row[column] for column in columns) for row in stack.mirror(f"shop.{table}"))


def test_mysql_tables_are_polled_and_replaced(stack, mariadb):
    mariadb.sql("""
        CREATE TABLE orders (
            id bigint PRIMARY KEY, note varchar(50), total decimal(10, 2), due date,
            updated_at timestamp NOT NULL DEFAULT current_timestamp ON UPDATE current_timestamp,
            KEY (updated_at));
        SET time_zone = '+00:00';
        INSERT INTO orders VALUES (1, 'Grüße 🎁', 12.50, '2024-05-06', '2024-01-01 12:00:00'),
                                  (2, NULL, 0, NULL, '2024-01-01 12:00:00');
        CREATE TABLE tags (name text, icon longblob); INSERT INTO tags (name) VALUES ('a'), ('a'), ('b');
        SET GLOBAL log_output = 'TABLE', general_log = 1;
    """)
    _, example = skipped_examples("sources.md")
    example = example.replace("'mysql.example.com', port '3306'", f"'127.0.0.1', port '{mariadb.port}'")
    assert "example.com" not in example
    stack.sql(example.replace("change me", mariadb.password))
    for table in ("shop.orders", "shop.tags"):
        alter(stack, table, f"every => '{NEVER}'")
    stack.sync()
    first = next(source_columns(row) for row in stack.mirror("shop.orders") if row["id"] == 1)
    assert first == {
        "id": 1,
        "note": "Grüße 🎁",
        "total": Decimal("12.50"),
        "due": date(2024, 5, 6),
        "updated_at": datetime(2024, 1, 1, 12),
    }
    assert shown(stack, "tags", "name") == [("a",), ("a",), ("b",)]
    asked = mariadb.sql(f"SELECT argument FROM mysql.general_log WHERE user_host LIKE '{USER}%'")
    assert "`updated_at` >= '2024-01-01 11:55:00'" in asked, "MariaDB does the filtering"

    mariadb.sql("""
        UPDATE orders SET total = 99 WHERE id = 2;
        INSERT INTO orders (id, total) VALUES (3, 3); DELETE FROM tags
    """)
    assert shown(stack, "orders", "id", "total") == [(1, Decimal("12.50")), (2, 99), (3, 3)]
    assert shown(stack, "tags", "name") == []

    # mysql_fdw ends its scan at this row, as if there were no more.
    mariadb.sql("INSERT INTO tags VALUES ('c', ''), ('large', repeat('x', 200000))")
    failure(stack, "shop.tags", "fewer rows than it counts")
    assert stack.mirror("shop.tags") == []

    mariadb.sql("DELETE FROM tags WHERE name = 'large'; INSERT INTO orders (id, total) VALUES (4, 4)")
    mariadb.kill()
    failure(stack, "shop.orders", "failed to connect to MySQL")
    mariadb.start()
    assert shown(stack, "orders", "id") == [(1,), (2,), (3,), (4,)]
    assert stack.table("shop.orders")["generation"] == 0

    stack.sql("ALTER USER MAPPING FOR CURRENT_USER SERVER mysql OPTIONS (SET password 'not-the-password')")
    row = failure(stack, "shop.tags", "Access denied")
    assert [tag["name"] for tag in stack.mirror("shop.tags")] == ["c"]
    told = "".join([*stack.logs().values(), str(row), str(stack.sql("TABLE bq_cdc.events"))])
    assert "not-the-password" not in told and mariadb.password not in told
