-- These were catalog tables in release 0.1.0. The upgrade alters them in place, because Postgres cannot
-- decode a change of a catalog table that has been dropped.

-- Empty until a column is first hashed, so that a dump can be restored into a new installation.
CREATE TABLE bq_cdc.salt (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    secret   bq_cdc._secret NOT NULL
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.salt IS 'The key of the sha256 mask; whoever reads it can test guesses against masked values';

-- A row for each change of what a table sends. A replay must judge a commit by the same filter as before.
CREATE TABLE bq_cdc.former_filters (
    table_id    bigint NOT NULL REFERENCES bq_cdc.sources ON UPDATE CASCADE ON DELETE CASCADE,
    -- NULL if the table had none.
    filter      jsonb,
    -- The transaction that replaced it, and a position in the WAL between its first write and its commit.
    replaced_by bigint NOT NULL,
    replaced_at pg_lsn NOT NULL,
    noted       timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    -- The partitions whose rows it never judged: the table stopped at them, since they have a filter of their own.
    passes_over oid[] NOT NULL DEFAULT '{}',
    PRIMARY KEY (table_id, replaced_by)
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.former_filters IS 'The row filters that a replay may still need';

-- Where the rows of a dump of release 0.1.0 land, until bq_cdc._convert_format_1 has taken them over.
CREATE TABLE bq_cdc.source_tables (
    id bigint, relation text, added_as text, added_by bq_cdc._role, filter_by bq_cdc._role, write_mode text, bq_name text,
    overrides jsonb, selection jsonb, placement jsonb, polling jsonb, compact_every interval, keep_detached boolean,
    paused boolean, resyncs bigint, resynced_at pg_lsn, anchors text[]
);
-- Under a publication FOR ALL TABLES, Postgres would otherwise refuse to delete its rows.
ALTER TABLE bq_cdc.source_tables REPLICA IDENTITY FULL;
COMMENT ON TABLE bq_cdc.source_tables IS 'Takes the tables of a dump of release 0.1.0';
