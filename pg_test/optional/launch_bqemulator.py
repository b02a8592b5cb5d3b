"""Starts bqemulator, in its own environment, with the three repairs that the test needs."""

import threading

from bqemulator.api.routes import tables
from bqemulator.cli import main
from bqemulator.storage.engine import DuckDBEngine

local = threading.local()
shared_connection = DuckDBEngine.connection.fget
without_view = tables._table_to_rest


def own_connection(engine):
    """Its threads share one connection, which DuckDB refuses when two of them meet."""
    if not hasattr(local, "connection"):
        local.connection = shared_connection(engine).cursor()
        local.connection.execute("SET TimeZone = 'UTC'")
    return local.connection


def with_view(table):
    """BigQuery returns a view's query, by which the sidecar confirms what it wrote."""
    view = {"view": {"query": table.view_query, "useLegacySql": False}} if table.view_query else {}
    return without_view(table) | view


# At its start it would download two extensions of DuckDB, for types and formats that bq_cdc does not use.
DuckDBEngine._load_spatial = DuckDBEngine._load_format_extensions = lambda self: None
DuckDBEngine.connection = property(own_connection)
tables._table_to_rest = with_view
main()
