-- What the public functions require of the server and of their caller.

-- bq_cdc.check lists them all, and the other functions raise the first that is missing.
CREATE FUNCTION bq_cdc._prerequisites()
RETURNS TABLE (name text, is_for_wal boolean, is_met boolean, summary text, code text, message text, detail text, hint text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    live jsonb := bq_cdc._json(bq_cdc._live_bytes());
    libraries text[] := array_remove(regexp_split_to_array(
        replace(current_setting('shared_preload_libraries'), '"', ''), ' *, *'), '') || 'bq_cdc'::text;
    slots int := current_setting('max_replication_slots');
    free_slots int := slots - (SELECT count(*) FROM pg_replication_slots WHERE slot_name <> live->>'slot_name');
    workers int := current_setting('max_worker_processes');
    others int;
BEGIN
    -- Parallel workers and copiers come and go, so they do not count against us.
    PERFORM pg_stat_clear_snapshot();
    SELECT count(*) INTO others FROM pg_stat_activity
    WHERE backend_type NOT IN ('archiver', 'autovacuum launcher', 'autovacuum worker', 'background writer',
                               'checkpointer', 'client backend', 'io worker', 'parallel worker', 'slotsync worker',
                               'startup', 'walreceiver', 'walsender', 'walsummarizer', 'walwriter',
                               'bq_cdc copier', 'bq_cdc launcher')
      AND NOT (backend_type LIKE 'bq_cdc %' AND datname = current_database());
    RETURN QUERY VALUES
    ('preload', false, (live->'preloaded')::boolean, 'shared_preload_libraries has bq_cdc',
     '55000', 'bq_cdc is not loaded at server start',
     'Its background workers run only if shared_preload_libraries lists it.',
     format('Run this, then restart the server: ALTER SYSTEM SET shared_preload_libraries = %s;',
            (SELECT string_agg(quote_literal(l), ', ') FROM unnest(libraries) l))),
    ('wal_level', true, current_setting('wal_level') = 'logical', 'logical',
     '55000', 'bq_cdc needs wal_level = logical',
     format('The server runs with wal_level = %s.', current_setting('wal_level')),
     'Run this, then restart the server: ALTER SYSTEM SET wal_level = logical;'),
    ('database', false, live->>'crowded_out' IS NULL, 'it can be replicated',
     '54000', 'too many databases have bq_cdc',
     format('It works in up to %s databases of a cluster.', live->>'crowded_out'),
     'Run this in a database that does not need it: DROP EXTENSION bq_cdc;'),
    ('slots', true, free_slots > 0, format('needs 1, has %s', free_slots),
     '53400', 'no replication slot is free for bq_cdc',
     format('bq_cdc needs one slot for this database, and all %s are in use.', slots),
     format('Drop an unused slot, or run this and restart the server: ALTER SYSTEM SET max_replication_slots = %s;', slots + 2)),
    ('workers', false, others + 4 <= workers, format('needs 4, has %s', workers - others),
     '53400', 'not enough background workers are free for bq_cdc',
     format('bq_cdc needs a launcher, and three workers for this database. Of the server''s %s, others use %s.', workers, others),
     format('Run this, then restart the server: ALTER SYSTEM SET max_worker_processes = %s;', greatest(workers, others) + 6)),
    ('destination', false, EXISTS (SELECT FROM bq_cdc.destination), (SELECT project || '.' || dataset FROM bq_cdc.destination),
     '55000', 'bq_cdc has no destination',
     'It does not know which BigQuery dataset the tables should go to.',
     'Run: SELECT bq_cdc.set_destination(project => ''my-project'', dataset => ''replica'');'),
    ('database', false, (SELECT NOT datistemplate FROM pg_database WHERE datname = current_database()), 'it can be replicated',
     '55000', 'bq_cdc does not run in a template database',
     'Its workers would stay connected, and nobody could copy the template.',
     format('Run: ALTER DATABASE %I IS_TEMPLATE false;', current_database()));
END $$;
COMMENT ON FUNCTION bq_cdc._prerequisites IS 'Internal: each thing that bq_cdc needs of the server, with the error if it is missing';

CREATE FUNCTION bq_cdc._require_setup(needs_wal boolean DEFAULT true, only_this text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    unmet record;
BEGIN
    FOR unmet IN SELECT * FROM bq_cdc._prerequisites()
                 WHERE NOT is_met AND (needs_wal OR NOT is_for_wal) AND name = coalesce(only_this, name) LOOP
        RAISE '%', unmet.message USING ERRCODE = unmet.code, DETAIL = unmet.detail, HINT = unmet.hint;
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._require_setup IS 'Internal: raises unless the server can replicate this database';

CREATE FUNCTION bq_cdc._require_preload() RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp RETURN bq_cdc._require_setup(only_this => 'preload');
COMMENT ON FUNCTION bq_cdc._require_preload IS 'Internal: raises unless the library is preloaded';

CREATE FUNCTION bq_cdc._unreadable(relation regclass, reader regrole) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT nullif(bq_cdc._json(bq_cdc._unreadable_bytes(relation, convert_to((
        coalesce((SELECT bq_cdc._options(t) FROM bq_cdc.sources t WHERE t.relation = _unreadable.relation), '{}')
        || jsonb_build_object('added_by', reader::oid::bigint))::text, 'UTF8'))), 'null')
$$;
COMMENT ON FUNCTION bq_cdc._unreadable IS 'Internal: why a role may not read what a table sends or would send; NULL if it may';

CREATE FUNCTION bq_cdc._require_readable(relation regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    refusal jsonb := bq_cdc._unreadable(relation, bq_cdc._caller());
    t bq_cdc._named;
BEGIN
    IF refusal IS NULL THEN
        RETURN;
    END IF;
    SELECT * INTO t FROM bq_cdc._named n WHERE n.relation = _require_readable.relation;
    IF NOT coalesce(t.dropped, false) THEN
        RAISE 'permission denied for table "%"', relation USING
            ERRCODE = refusal->>'sqlstate', DETAIL = refusal->>'detail', HINT = refusal->>'hint';
    ELSIF NOT pg_has_role(bq_cdc._caller()::oid, t.added_by::oid, 'USAGE') THEN
        RAISE 'permission denied for table "%"', t.table_name USING
            ERRCODE = 'insufficient_privilege',
            DETAIL = 'It was dropped, so nothing says any more who may read its rows.',
            HINT = format('Ask %s, who added it, or a superuser.', t.added_by);
    END IF;
END $$;
COMMENT ON FUNCTION bq_cdc._require_readable IS 'Internal: raises unless the caller may read all that a table sends';
