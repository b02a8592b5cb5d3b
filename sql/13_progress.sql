-- How far the work has got. None of it is dumped: a restored database starts from a new copy.

CREATE TABLE bq_cdc.slot_state (
    only_row  boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- Counts the slots that this database has had.
    incarnation bigint NOT NULL,
    home      text NOT NULL,
    -- False from the moment a slot is given up until the next one is ready.
    alive     boolean NOT NULL,
    confirmed pg_lsn NOT NULL,
    -- The slots of the standbys that may take over without a new copy.
    standbys  text[] NOT NULL DEFAULT '{}'
);
COMMENT ON TABLE bq_cdc.slot_state IS 'The replication slot as bq_cdc left it; a slot that differs has a gap';

CREATE TABLE bq_cdc.table_state (
    table_id bigint PRIMARY KEY,
    state    jsonb
);
COMMENT ON TABLE bq_cdc.table_state IS 'Each table''s generations and column mapping, as the sidecar reports them';

-- Apart from the state, which is large: this changes with every report, and while anyone holds an old
-- snapshot, each version of a row stays.
CREATE TABLE bq_cdc.table_progress (
    table_id     bigint PRIMARY KEY REFERENCES bq_cdc.table_state ON DELETE CASCADE,
    phase        text NOT NULL DEFAULT 'pending',
    last_error   text,
    hint         text,
    copied_rows  bigint NOT NULL DEFAULT 0,
    copied_share float8 NOT NULL DEFAULT 0,
    -- What BigQuery has acknowledged. They move in the same commit as the lanes, so a replay counts nothing twice.
    inserts      bigint NOT NULL DEFAULT 0,
    updates      bigint NOT NULL DEFAULT 0,
    deletes      bigint NOT NULL DEFAULT 0,
    truncates    bigint NOT NULL DEFAULT 0,
    bytes_sent   bigint NOT NULL DEFAULT 0,
    last_commit_lsn  pg_lsn,
    last_commit_time timestamptz,
    -- NULL if release 0.1.0 began the counts.
    counted_since    timestamptz DEFAULT pg_catalog.now()
) WITH (fillfactor = 50);
COMMENT ON TABLE bq_cdc.table_progress IS 'Each table''s status and counts, as the sidecar reports them';

CREATE TABLE bq_cdc.lanes (
    table_id    bigint NOT NULL REFERENCES bq_cdc.table_state ON DELETE CASCADE,
    -- A hundred times the number of its lane set, plus its place in that.
    lane        bigint NOT NULL,
    width       integer NOT NULL CHECK (width BETWEEN 1 AND 64),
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
    WHEN ((NEW.incarnation, NEW.confirmed) < (OLD.incarnation, OLD.confirmed))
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
    -- The name is for when the table has been dropped.
    table_name text,
    relation   regclass,
    event      text NOT NULL,
    detail     text NOT NULL
);
COMMENT ON TABLE bq_cdc.event_log IS 'The rows behind bq_cdc.events';
COMMENT ON SEQUENCE bq_cdc.event_log_id_seq IS 'Internal: orders the events';

CREATE TABLE bq_cdc.lag_mark (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- The WAL had reached this position at this time, in microseconds since 2000.
    position pg_lsn NOT NULL,
    at       bigint NOT NULL
);
COMMENT ON TABLE bq_cdc.lag_mark IS 'The oldest WAL that had to wait, so that a restart does not reset the lag';

-- A history's rows tell only of its last change. If it goes on later, this is where its gap begins.
CREATE TABLE bq_cdc.endings (
    project    text,
    dataset    text,
    bq_name    text,
    -- NULL if its data was deleted.
    generation bigint,
    ended_at   timestamptz NOT NULL,
    PRIMARY KEY (bq_name, dataset, project)
);
COMMENT ON TABLE bq_cdc.endings IS 'Until when the histories that were removed with all their changes knew their source';

-- Unlike the rest, this is dumped. See sidecar/core/src/state/protections.rs.
CREATE TABLE bq_cdc.protections (
    -- As bq_cdc._source_label gives it.
    source text PRIMARY KEY,
    seen   text NOT NULL
);
COMMENT ON TABLE bq_cdc.protections IS 'The policy tags and row access policies that each table last had in BigQuery';
