-- What the workers ask about sources without WAL.

CREATE FUNCTION bq_cdc._polled_source(table_id jsonb) RETURNS jsonb LANGUAGE sql STABLE
SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce((SELECT jsonb_build_object(
        -- Each of these can change rows without moving their cursor. A refresh gives a materialized view a new file.
        'definition', encode(sha256(textsend(jsonb_build_array(
            (SELECT relfilenode FROM pg_class WHERE oid = relation AND relkind = 'r'),
            (SELECT ev_action::text FROM pg_rewrite WHERE ev_class = relation AND ev_type = '1'),
            (SELECT (ftserver, ftoptions)::text FROM pg_foreign_table WHERE ftrelid = relation))::text)), 'hex'),
        'may_end_early', EXISTS (
            WITH RECURSIVE part (id) AS (
                SELECT relation::oid
                UNION
                SELECT below.id FROM part, LATERAL (
                    SELECT inhrelid FROM pg_inherits WHERE inhparent = part.id
                    UNION ALL
                    SELECT refobjid FROM pg_class c JOIN pg_rewrite r ON ev_class = c.oid
                    JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid AND refclassid = 'pg_class'::regclass
                    WHERE c.oid = part.id AND relkind = 'v') below (id))
            SELECT FROM part JOIN pg_foreign_table ON ftrelid = part.id
            JOIN pg_foreign_server s ON s.oid = ftserver JOIN pg_foreign_data_wrapper w ON w.oid = srvfdw
            JOIN pg_proc p ON p.oid = fdwhandler WHERE proname = 'mysql_fdw_handler'),
        'probe', format('SET ROLE %s; SET search_path = pg_catalog; SET row_security = off; SELECT count(t.*) FROM %s t;',
                        added_by::oid::regrole, relation))
        FROM bq_cdc.sources WHERE id = table_id::bigint), 'null')
$$;
COMMENT ON FUNCTION bq_cdc._polled_source IS 'Internal: what a copier needs to know of a source without WAL';

CREATE FUNCTION bq_cdc._in_the_way(readers jsonb) RETURNS jsonb LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    found_ids jsonb := '[]';
    reader record;
BEGIN
    FOR reader IN
        WITH waiters AS MATERIALIZED (SELECT pid FROM pg_stat_get_activity(NULL) WHERE wait_event_type = 'Lock')
        SELECT r.id, min(w.pid) AS waiter FROM jsonb_to_recordset(readers) r (id bigint, pid int), waiters w
        WHERE r.pid = ANY (pg_blocking_pids(w.pid)) GROUP BY r.id
    LOOP
        PERFORM bq_cdc._log(jsonb_build_object('table', reader.id, 'event', 'made_way', 'detail',
            format('A read was given up, because process %s waited for one of its locks.', reader.waiter)));
        found_ids := found_ids || to_jsonb(reader.id);
    END LOOP;
    RETURN found_ids;
END $$;
COMMENT ON FUNCTION bq_cdc._in_the_way IS 'Internal: the tables whose read keeps a statement waiting, and is about to be ended';

CREATE FUNCTION bq_cdc._is_read(table_id bigint, since bigint) RETURNS boolean LANGUAGE sql STABLE
SET search_path = pg_catalog, pg_temp AS $$
    SELECT (s.state#>>'{poll,read_at}')::bigint >= since AND (s.state#>>'{poll,resyncs}')::bigint >= t.resyncs
    FROM bq_cdc.sources t JOIN bq_cdc.table_state s ON s.table_id = t.id WHERE t.id = _is_read.table_id
$$;
COMMENT ON FUNCTION bq_cdc._is_read IS 'Internal: whether BigQuery has a whole read that began at this time or later';
