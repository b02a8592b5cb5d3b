-- What the workers ask about sources without WAL.

CREATE FUNCTION bq_cdc._in_the_way(readers jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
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
