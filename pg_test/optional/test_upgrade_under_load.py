"""Upgrades from the commit that `--from` names while an application writes. Triggers audit what it commits."""

import random

import psycopg
import pytest
from support import PAIR, add_pair, assert_pair_in_step, changes, events, generations
from support.upgrading import ORDERS, install

from harness.threads import alongside
from harness.wait import until
from harness.workspace import CHECKOUT

# The first test builds the earlier commit.
pytestmark = pytest.mark.timeout(3600)

AUDIT = """
CREATE TABLE audit (number bigserial, change text, id int, v int);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO audit (change, id, v) VALUES (tg_op, coalesce(new.id, old.id), new.v); RETURN NULL;
END $$;
CREATE TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON history FOR EACH ROW EXECUTE FUNCTION audit()"""
STATEMENTS = [
    "INSERT INTO {t} SELECT generate_series({low}, {high}), 0 ON CONFLICT DO NOTHING",
    "INSERT INTO {t} SELECT id, 0 FROM generate_series({low}, {high}) id WHERE id NOT IN (SELECT id FROM {t})",
    "UPDATE {t} SET v = v + 1 WHERE id BETWEEN {low} AND {high}",
    "DELETE FROM {t} WHERE id BETWEEN {low} AND {high}",
    "SAVEPOINT s; UPDATE {t} SET v = v + 1 WHERE id BETWEEN {low} AND {high}; RELEASE s",
    "SAVEPOINT s; DELETE FROM {t} WHERE id BETWEEN {low} AND {high}; ROLLBACK TO s",
]


def transaction(rng):
    statements = []
    for statement in rng.choices(STATEMENTS, k=rng.choice([1, 1, 3])):
        low = rng.randrange(2000)
        high = low + rng.choice([0, 0, 0, 5, 5, 60])
        statements += [statement.format(t=table, low=low, high=high) for table in PAIR]
    return "; ".join(["BEGIN", *statements, "COMMIT", "SELECT pg_sleep(0.002)"])


def write(stack, stop):
    """Writes whenever the server is up, on one connection, so that the audit is in the order of the commits."""
    rng = random.Random(1)
    while not stop.is_set():
        try:
            with stack.pg.connect() as connection:
                while not stop.is_set():
                    connection.execute(transaction(rng))
        except psycopg.OperationalError:
            stop.wait(0.01)


def await_more_changes(stack):
    before = stack.value("SELECT count(*) FROM audit")
    until(lambda: stack.value("SELECT count(*) FROM audit") > before + 3000, "the application to write")


@pytest.mark.parametrize("order", ORDERS)
def test_no_change_is_lost_or_repeated(earlier, make_stack, order):
    stack = make_stack(extension=False, start_sidecar=False, sidecar_args=["--min-lanes", "3"])
    install(stack, earlier)
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY, v int)")
    stack.sql(AUDIT)
    with alongside(lambda stop: write(stack, stop)):
        await_more_changes(stack)
        for step in ORDERS[order]:
            step(stack, CHECKOUT)
            await_more_changes(stack)
        stack.sql("ALTER EXTENSION bq_cdc UPDATE")
        stack.sync()
        await_more_changes(stack)
    assert_pair_in_step(stack)
    assert (generations(stack), events(stack, "gap")) == ([0, 0], [])
    audited = "SELECT replace(change, 'UPDATE', 'UPDATE-INSERT'), id, v FROM audit ORDER BY number"
    assert changes(stack.history("history"), "id", "v") == stack.sql(audited)
