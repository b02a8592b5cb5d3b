"""Asks BigQuery what Google does not document and bq_cdc depends on. docs/development.md explains the table."""
