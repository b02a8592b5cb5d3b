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

-- How far the work has got. None of it is dumped: a restored database starts from a new copy.

CREATE TABLE bq_cdc.slot_state (
    only_row  boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    life      bigint NOT NULL,
    home      text NOT NULL,
    -- False from the moment a slot is given up until the next one is ready.
    alive     boolean NOT NULL,
    confirmed pg_lsn NOT NULL
);
COMMENT ON TABLE bq_cdc.slot_state IS 'The replication slot as bq_cdc left it; a slot that differs has a gap';

CREATE TABLE bq_cdc.table_state (
    table_id     bigint PRIMARY KEY,
    state        jsonb,
    phase        text NOT NULL DEFAULT 'pending',
    last_error   text,
    hint         text,
    copied_rows  bigint NOT NULL DEFAULT 0,
    copied_share float8 NOT NULL DEFAULT 0
);
COMMENT ON TABLE bq_cdc.table_state IS 'Each table''s generations, column mapping and status, as the sidecar reports them';

CREATE TABLE bq_cdc.lanes (
    table_id    bigint NOT NULL REFERENCES bq_cdc.table_state ON DELETE CASCADE,
    lane        bigint NOT NULL,
    stream_name text,
    next_offset bigint NOT NULL CHECK (next_offset >= 0),
    watermark   text COLLATE "C" CHECK (watermark ~ '^[0-9a-f]{16}/[0-9a-f]{16}/[0-9a-f]{16}$'),
    skip        bigint NOT NULL CHECK (skip >= 0),
    settled     boolean NOT NULL,
    done        boolean NOT NULL,
    row_count   bigint NOT NULL CHECK (row_count >= 0),
    PRIMARY KEY (table_id, lane)
) WITH (fillfactor = 50);
COMMENT ON TABLE bq_cdc.lanes IS 'Write streams with their offsets and watermarks';

CREATE FUNCTION bq_cdc._refuse_regress() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE 'progress in %.% cannot move back', TG_TABLE_SCHEMA, TG_TABLE_NAME USING
        ERRCODE = 'check_violation',
        DETAIL = 'Rows that BigQuery already has would be written again.',
        HINT = 'To copy a table again, call bq_cdc.resync.';
END $$;
COMMENT ON FUNCTION bq_cdc._refuse_regress IS 'Internal: keeps offsets and watermarks from moving back';

CREATE TRIGGER only_forward BEFORE UPDATE ON bq_cdc.lanes FOR EACH ROW
    WHEN (coalesce(NEW.watermark, '') < OLD.watermark
          OR NEW.stream_name = OLD.stream_name AND NEW.next_offset < OLD.next_offset
          OR NEW.done < OLD.done)
    EXECUTE FUNCTION bq_cdc._refuse_regress();
ALTER TABLE bq_cdc.lanes ENABLE ALWAYS TRIGGER only_forward;

CREATE TRIGGER only_forward BEFORE UPDATE ON bq_cdc.slot_state FOR EACH ROW
    WHEN ((NEW.life, NEW.confirmed) < (OLD.life, OLD.confirmed))
    EXECUTE FUNCTION bq_cdc._refuse_regress();
ALTER TABLE bq_cdc.slot_state ENABLE ALWAYS TRIGGER only_forward;

CREATE TABLE bq_cdc.flag_counts (
    table_id    bigint NOT NULL REFERENCES bq_cdc.table_state ON DELETE CASCADE,
    column_name text NOT NULL,
    reason      text NOT NULL,
    count       bigint NOT NULL,
    last_seen   timestamptz NOT NULL,
    PRIMARY KEY (table_id, column_name, reason)
);
COMMENT ON TABLE bq_cdc.flag_counts IS 'The counts behind bq_cdc.flagged_values';

CREATE TABLE bq_cdc.event_log (
    id         bigserial PRIMARY KEY,
    at         timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    table_name text,
    event      text NOT NULL,
    detail     text NOT NULL
);
COMMENT ON TABLE bq_cdc.event_log IS 'The rows behind bq_cdc.events';
