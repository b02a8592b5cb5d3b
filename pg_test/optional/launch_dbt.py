"""Runs dbt, in its own environment, with the one repair that it needs on the emulator."""

from dbt.cli.main import cli
from google.cloud.bigquery import Client, Table

get_table = Client.get_table


def get_table_or_stand_in(client, table, *args, **kwargs):
    """dbt logs the row count of a job's destination table, and the emulator's jobs name none."""
    return Table("no.such.table") if table is None else get_table(client, table, *args, **kwargs)


Client.get_table = get_table_or_stand_in
cli()
