"""What the tests of options and access share."""

import contextlib
import hashlib
import hmac

from harness.bigquery import BigQueryError
from harness.wait import until
from support import bag, current, error_of


def refusal(stack, statement, params=None):
    """The error's SQLSTATE, and its message, detail and hint as one text."""
    error = error_of(stack, statement, params)
    return error.sqlstate, f"{error.message_primary} | {error.message_detail} | {error.message_hint}"


def said(stack, statement, params=None):
    """The notices and warnings of a statement, as one text."""
    stack.notices.clear()
    stack.sql(statement, params)
    return " | ".join(f"{notice.message_primary} {notice.message_detail or ''}" for notice in stack.notices)


def hashed(stack, text):
    salt = stack.value("SELECT secret FROM bq_cdc.salt")
    return hmac.new(salt.encode(), text.encode(), hashlib.sha256).hexdigest()


def assert_holds(stack, table, query):
    """BigQuery has the rows of the query, in which {t} is the table."""
    stack.sync()
    assert bag(current(stack, table)) == bag(stack.rows(query.replace("{t}", table)))


def stopped(stack, table, words):
    """Waits until the table is in error with these words."""

    def showing():
        row = stack.table(table)
        return row if row["state"] == "error" and words in row["last_error"] else None

    return until(showing, f"{table} to stop with {words!r}")


@contextlib.contextmanager
def acting_as(stack, role):
    stack.sql(f"SET SESSION AUTHORIZATION {role}")
    try:
        yield
    finally:
        stack.sql("RESET SESSION AUTHORIZATION")


def everything_shown(stack):
    """The logs, the settings and every public view, as one text."""
    views = "SELECT oid::regclass::text FROM pg_class WHERE relnamespace = 'bq_cdc'::regnamespace"
    names = [name for (name,) in stack.sql(f"{views} AND relkind = 'v' AND relname !~ '^_'")]
    rows = [stack.sql(f"SELECT v::text FROM {name} v") for name in [*names, "pg_settings"]]
    return repr([stack.logs(), rows])


def paste(stack, hint):
    """Runs the statements that a hint ends in."""
    stack.sql(hint[hint.index("SELECT bq_cdc.") :])


def hidden(stack):
    """By table, the columns that are not sent in clear."""
    stack.sync()
    return dict(stack.sql("SELECT table_name, hidden FROM bq_cdc.options"))


def in_bigquery(stack):
    """Every object of the dataset, with the rows of each table, as one text."""
    objects = [stack.bq.table(name) for name in stack.bq.tables()]
    tables = [found["tableReference"]["tableId"] for found in objects if found and found["type"] == "TABLE"]
    try:
        return repr([objects, [stack.bq.list_rows(name) for name in tables]])
    except BigQueryError as error:
        # A new copy has just replaced one of them.
        if error.status == 404:
            return in_bigquery(stack)
        raise


def assert_no_secret(stack):
    stack.sync()
    until(lambda: not stack.sql("TABLE bq_cdc.errands"), "the deletions to be done")
    found = in_bigquery(stack)
    assert "SECRET" not in found and "plain" in found
