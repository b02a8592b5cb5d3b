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

-- A column, as regclass is a table: stored by number and dumped by its present name.
CREATE TYPE bq_cdc._anchor;

CREATE FUNCTION bq_cdc._anchor_in(cstring) RETURNS bq_cdc._anchor
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'anchor_in_wrapper';
COMMENT ON FUNCTION bq_cdc._anchor_in IS 'Internal: finds a column by its name';

CREATE FUNCTION bq_cdc._anchor_out(bq_cdc._anchor) RETURNS cstring
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'anchor_out_wrapper';
COMMENT ON FUNCTION bq_cdc._anchor_out IS 'Internal: the present name of a column';

CREATE TYPE bq_cdc._anchor (INPUT = bq_cdc._anchor_in, OUTPUT = bq_cdc._anchor_out, LIKE = bigint);
COMMENT ON TYPE bq_cdc._anchor IS 'Internal: a table''s OID times 65,536, plus an attnum';
CREATE CAST (bigint AS bq_cdc._anchor) WITHOUT FUNCTION;
COMMENT ON CAST (bigint AS bq_cdc._anchor) IS 'Internal: makes an anchor';
CREATE CAST (bq_cdc._anchor AS bigint) WITHOUT FUNCTION;
COMMENT ON CAST (bq_cdc._anchor AS bigint) IS 'Internal: takes an anchor apart';

-- A reader of a publication that asks for binary values would fail on an array of a type without it.
CREATE FUNCTION bq_cdc._anchor_send(bq_cdc._anchor) RETURNS bytea
LANGUAGE internal IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS 'int8send';
COMMENT ON FUNCTION bq_cdc._anchor_send IS 'Internal: an anchor in binary';
ALTER TYPE bq_cdc._anchor SET (SEND = bq_cdc._anchor_send);

-- The decoder reads this while vacuum ignores its snapshot. As a catalog table, the slot protects it.
CREATE TABLE bq_cdc.source_tables (
    id         bigserial PRIMARY KEY,
    relation   regclass NOT NULL UNIQUE,
    -- The name when it was added, for display once the table is dropped.
    added_as   text NOT NULL,
    -- The role whose rights the table is read with, and the one that wrote its row filter.
    added_by   regrole NOT NULL,
    filter_by  regrole,
    write_mode text NOT NULL CHECK (write_mode IN ('current_state', 'append_only')),
    bq_name    text NOT NULL,
    -- [{attnum, name, bq_type}], from add_table's column_types.
    overrides  jsonb NOT NULL,
    -- {columns, hidden: [{attnum, name, treatment}], filter: {text, expression, columns}}
    selection  jsonb NOT NULL,
    -- {dataset, partition: {attnum, granularity}, cluster, max_staleness_s}
    placement  jsonb NOT NULL,
    -- NULL for a table that is followed in the WAL.
    polling    jsonb,
    compact_every interval,
    keep_detached boolean NOT NULL,
    paused     boolean NOT NULL DEFAULT false,
    resyncs    bigint NOT NULL DEFAULT 0,
    -- Where bq_cdc.resync was last called on this server. Commits before it may be given up if they cannot be sent.
    resynced_at pg_lsn NOT NULL DEFAULT '0/0',
    -- For each attnum that the options may use, its column.
    anchors    bq_cdc._anchor[]
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.source_tables IS 'The tables to replicate; set by bq_cdc.add_table';
COMMENT ON SEQUENCE bq_cdc.source_tables_id_seq IS 'Internal: numbers the tables';

CREATE FUNCTION bq_cdc._renumbered(options jsonb, anchors bq_cdc._anchor[], is_attnum boolean DEFAULT false)
RETURNS jsonb LANGUAGE plpgsql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN CASE jsonb_typeof(options)
        WHEN 'object' THEN (
            SELECT coalesce(jsonb_object_agg(key, bq_cdc._renumbered(
                       value, anchors, key IN ('attnum', 'cluster', 'columns', 'cursor', 'key'))), '{}')
            FROM jsonb_each(options))
        WHEN 'array' THEN (
            SELECT coalesce(jsonb_agg(bq_cdc._renumbered(value, anchors, is_attnum) ORDER BY ordinality), '[]')
            FROM jsonb_array_elements(options) WITH ORDINALITY)
        WHEN 'number' THEN
            CASE WHEN is_attnum THEN to_jsonb(coalesce(anchors[options::int]::bigint & 65535, 0)) ELSE options END
        ELSE options
    END;
END $$;
COMMENT ON FUNCTION bq_cdc._renumbered IS 'Internal: options with the attnums that their columns have now, or zero';

-- Options go by attnum, and so stay with a column that is renamed. A restored dump has no dropped
-- columns and therefore other attnums, under which a mask would cover the wrong column.
CREATE FUNCTION bq_cdc._anchor_options() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_OP = 'INSERT' AND NEW.anchors IS NOT NULL THEN
        NEW.overrides := bq_cdc._renumbered(NEW.overrides, NEW.anchors);
        NEW.selection := bq_cdc._renumbered(NEW.selection, NEW.anchors);
        NEW.placement := bq_cdc._renumbered(NEW.placement, NEW.anchors);
        NEW.polling := bq_cdc._renumbered(NEW.polling, NEW.anchors);
    END IF;
    NEW.anchors := ARRAY(SELECT (oid::bigint << 16 | attnum)::bq_cdc._anchor
                         FROM pg_class, generate_series(1, relnatts) attnum WHERE oid = NEW.relation ORDER BY attnum);
    RETURN NEW;
END $$;
COMMENT ON FUNCTION bq_cdc._anchor_options IS 'Internal: keeps options with their columns through a dump and restore';

CREATE TRIGGER anchor BEFORE INSERT OR UPDATE OF overrides, selection, placement, polling ON bq_cdc.source_tables
    FOR EACH ROW EXECUTE FUNCTION bq_cdc._anchor_options();
ALTER TABLE bq_cdc.source_tables ENABLE ALWAYS TRIGGER anchor;

-- Text that prints as empty, except to a superuser or a member of pg_read_all_data outside replication.
CREATE TYPE bq_cdc._secret;

CREATE FUNCTION bq_cdc._secret_in(cstring) RETURNS bq_cdc._secret
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'secret_in_wrapper';
COMMENT ON FUNCTION bq_cdc._secret_in IS 'Internal: reads a secret';

CREATE FUNCTION bq_cdc._secret_out(bq_cdc._secret) RETURNS cstring
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'secret_out_wrapper';
COMMENT ON FUNCTION bq_cdc._secret_out IS 'Internal: a secret, or nothing to those who may not know it';

CREATE TYPE bq_cdc._secret (INPUT = bq_cdc._secret_in, OUTPUT = bq_cdc._secret_out, LIKE = text, CATEGORY = 'S');
COMMENT ON TYPE bq_cdc._secret IS 'Internal: text that only those can read who may read all data';
CREATE CAST (bq_cdc._secret AS text) WITH INOUT AS IMPLICIT;
COMMENT ON CAST (bq_cdc._secret AS text) IS 'Internal: a secret as it prints';

-- Empty until a column is first hashed, so that a dump can be restored into a new installation.
CREATE TABLE bq_cdc.salt (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    secret   bq_cdc._secret NOT NULL
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.salt IS 'The key of the sha256 mask; whoever reads it can test guesses against masked values';

SELECT pg_catalog.pg_extension_config_dump('bq_cdc.destination', '');
SELECT pg_catalog.pg_extension_config_dump('bq_cdc.salt', 'WHERE secret::pg_catalog.text <> ''''');
SELECT pg_catalog.pg_extension_config_dump('bq_cdc.source_tables_id_seq', '');
SELECT pg_catalog.pg_extension_config_dump('bq_cdc.source_tables',
    'WHERE relation::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_class)');

-- A row for each change of what a table sends. A replay must judge a commit by the same filter as before.
CREATE TABLE bq_cdc.former_filters (
    table_id    bigint NOT NULL REFERENCES bq_cdc.source_tables ON UPDATE CASCADE ON DELETE CASCADE,
    -- NULL if the table had none.
    filter      jsonb,
    -- The transaction that replaced it, and a position in the WAL between its first write and its commit.
    replaced_by bigint NOT NULL,
    replaced_at pg_lsn NOT NULL,
    noted       timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    PRIMARY KEY (table_id, replaced_by)
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.former_filters IS 'The row filters that a replay may still need';

-- OIDs mean nothing after a restore or pg_upgrade. So this is not dumped, and counts only on its cluster.
CREATE TABLE bq_cdc.filter_objects (
    relation   oid PRIMARY KEY,
    cluster    bigint NOT NULL,
    expression text NOT NULL,
    -- [{kind, oid, name}]
    objects    jsonb NOT NULL
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.filter_objects IS 'What the names in each row filter mean, so that it can follow a rename';

CREATE TABLE bq_cdc.filter_faults (
    table_id bigint NOT NULL,
    -- As bq_cdc._filter_id gives it.
    filter   integer NOT NULL,
    -- The change that it was called for. Zero in a copy.
    position pg_lsn NOT NULL,
    ordinal  bigint NOT NULL,
    offence  text NOT NULL,
    noted    timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    PRIMARY KEY (table_id, filter, position, ordinal, noted)
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.filter_faults IS 'The row filters that have ended a worker, so that the next one does not call them';

-- Not dumped: a restored database must not delete what the original has written since.
CREATE TABLE bq_cdc.removals (
    id         bigint PRIMARY KEY,
    added_as   text NOT NULL,
    write_mode text NOT NULL,
    bq_name    text NOT NULL,
    source     text NOT NULL,
    -- NULL for the destination's.
    dataset    text
);
COMMENT ON TABLE bq_cdc.removals IS 'Removed tables whose data in BigQuery is yet to be deleted';
