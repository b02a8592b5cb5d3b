"""Random changes of every kind, after which BigQuery must equal the source or the table must have stopped."""
