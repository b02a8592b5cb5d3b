"""Runs the examples of a manual's page.

The page gets a stack with `SHOP`, and its blocks run in order. A block fenced as `sql googlesql`
goes to BigQuery, and `<!-- setup: ... -->` or `<!-- googlesql setup: ... -->` runs unseen. A block
fenced as `sql skip` needs more than this stack, so another test gets it from `skipped_examples`.
"""

import re

from harness.workspace import CHECKOUT

BLOCK = re.compile(r"^ *```sql *([^\n]*)\n(.*?)^ *```|<!-- (\w*) ?setup:(.*?)-->", re.MULTILINE | re.DOTALL)
SHOP = """
CREATE TABLE customers (id bigint PRIMARY KEY, name text, email text, country text, ssn text,
                        created_at timestamptz DEFAULT now(), updated_at timestamptz DEFAULT now());
CREATE TABLE orders (id bigint PRIMARY KEY, customer_id bigint, status text, region text,
                     total numeric(12, 2), ref text, note text,
                     created_at timestamptz DEFAULT now(), updated_at timestamptz DEFAULT now());
CREATE TABLE order_items (order_id bigint, line int, sku text, quantity int, PRIMARY KEY (order_id, line));
CREATE TABLE payments (id bigint PRIMARY KEY, order_id bigint, amount numeric(12, 2), card text,
                       paid_at timestamptz DEFAULT now());
CREATE TABLE audit_log (at timestamptz DEFAULT now(), actor text, action text);
CREATE VIEW order_totals AS
    SELECT customer_id, sum(total) AS total, max(updated_at) AS updated_at FROM orders GROUP BY 1;
CREATE ROLE replicator;
INSERT INTO customers VALUES (1, 'A', 'a@example.com', 'DE', '1'), (2, 'B', 'b@example.com', 'US', '2');
INSERT INTO orders VALUES (1, 1, 'paid', 'EU', 10, 'r1', 'gift'), (2, 2, 'open', 'US', 20, 'r2', NULL);
INSERT INTO order_items VALUES (1, 1, 'pen', 2), (2, 1, 'ink', 1);
INSERT INTO payments VALUES (1, 1, 10, '4242'), (2, 2, 5, '4242');
INSERT INTO audit_log (actor, action) VALUES ('app', 'login'), ('app', 'logout')
"""
# Each public function with its arguments and results, and each public view with its columns.
PUBLIC = """
SELECT proname::text, coalesce(proargnames, '{}') || ARRAY(
    SELECT attname::text FROM pg_attribute JOIN pg_type t ON typrelid = attrelid WHERE t.oid = prorettype)
FROM pg_proc WHERE pronamespace = 'bq_cdc'::regnamespace AND proname !~ '^_'
UNION ALL
SELECT relname, ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid)
FROM pg_class c WHERE relnamespace = 'bq_cdc'::regnamespace AND relkind = 'v' AND relname !~ '^_'"""


def skipped_examples(page):
    blocks = BLOCK.findall((CHECKOUT / "docs" / page).read_text())
    return [sql for kind, sql, _, _ in blocks if kind == "skip"]


def assert_examples_run(make_stack, text):
    blocks = BLOCK.findall(text)
    stack = make_stack(extension=not any("CREATE EXTENSION bq_cdc" in sql for _, sql, _, _ in blocks))
    stack.sql(SHOP)
    for shown_kind, shown, hidden_kind, hidden in blocks:
        kind = shown_kind + hidden_kind
        assert kind in ("", "googlesql", "skip"), f"unknown kind of block: {kind}"
        sql = re.sub(r"\bacme\b", stack.bq.project, shown + hidden)
        sql = re.sub(r"\breplica(?=[.'])", stack.bq.dataset, sql)
        if kind == "googlesql":
            stack.sync()
            for statement in re.split(r";[ \t]*(?:--.*)?\n", sql):
                if re.sub(r"--.*", "", statement).strip():
                    stack.bq.query(statement)
        elif kind != "skip":
            stack.pg.run("psql", "-X", "-v", "ON_ERROR_STOP=1", input=sql)
    stack.sql("SELECT bq_cdc.resume()")
    stack.sync()
    assert stack.sql("SELECT * FROM bq_cdc.problems WHERE severity = 'error'") == []
