"""What the tests of options and access share."""

import contextlib
import hashlib
import hmac
import os
import socket
import threading

from harness import workspace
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


@contextlib.contextmanager
def overheard(stack):
    """Puts a relay between Postgres and its sidecar. Gives what each connection has carried to the sidecar."""
    path, heard = stack.directory / "relay.sock", []

    def carry(source, sink, record):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                record += data
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def relay(worker):
        with worker, socket.socket(socket.AF_UNIX) as sidecar:
            sidecar.connect(str(stack.sidecar.socket))
            heard.append(record := bytearray())
            threading.Thread(target=carry, args=(sidecar, worker, bytearray()), daemon=True).start()
            carry(worker, sidecar, record)

    def serve(listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=(listener.accept()[0],), daemon=True).start()

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        os.chown(path, -1, workspace.server_account().gid)
        path.chmod(0o660)
        listener.listen()
        threading.Thread(target=serve, args=(listener,), daemon=True).start()
        stack.pg.configure(bq_cdc__socket=path)
        # The recorder's session began on the direct way.
        stack.sidecar.stop()
        stack.sidecar.start()
        try:
            yield heard
        finally:
            listener.shutdown(socket.SHUT_RDWR)
