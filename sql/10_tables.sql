\echo Use "CREATE EXTENSION bq_cdc" to load this file. \quit

CREATE SCHEMA bq_cdc;
COMMENT ON SCHEMA bq_cdc IS 'Replication to BigQuery';

-- What the user asked for. The public functions write these tables, and workers the ones further
-- down, so routine work never waits for a row that a user's transaction has locked.

CREATE TABLE bq_cdc.destination (
    only_row  boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    project   text NOT NULL,
    dataset   text NOT NULL,
    location  text,
    -- Names this database in the labels of its BigQuery tables, also after a restore.
    source_id text NOT NULL,
    -- The server that may write. Anywhere else, this is a restored dump or a clone.
    home      text NOT NULL
);
COMMENT ON TABLE bq_cdc.destination IS 'Where tables go; set by bq_cdc.set_destination';

-- The decoder reads this while vacuum ignores its snapshot. As a catalog table, the slot protects it.
CREATE TABLE bq_cdc.source_tables (
    id         bigserial PRIMARY KEY,
    relation   regclass NOT NULL UNIQUE,
    -- The name when it was added, for display once the table is dropped.
    added_as   text NOT NULL,
    write_mode text NOT NULL CHECK (write_mode IN ('current_state', 'append_only')),
    bq_name    text NOT NULL UNIQUE,
    -- [{attnum, name, bq_type}], from add_table's column_types.
    overrides  jsonb NOT NULL,
    keep_detached boolean NOT NULL,
    paused     boolean NOT NULL DEFAULT false,
    resyncs    bigint NOT NULL DEFAULT 0
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.source_tables IS 'The tables to replicate; set by bq_cdc.add_table';

SELECT pg_catalog.pg_extension_config_dump('bq_cdc.destination', '');
SELECT pg_catalog.pg_extension_config_dump('bq_cdc.source_tables_id_seq', '');
SELECT pg_catalog.pg_extension_config_dump('bq_cdc.source_tables',
    'WHERE relation::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_class)');
