-- In PL/pgSQL for its kept plan, since planning takes longer than running.
CREATE FUNCTION bq_cdc._unready(question jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN RETURN (
    -- There, a name need not be valid text.
    WITH server AS (SELECT current_setting('server_encoding') = 'SQL_ASCII' AS is_raw),
         -- A dropped table has nothing more to deliver, unless another has its name.
         awaited (name, state, detail) AS (
            SELECT CASE WHEN is_raw THEN bq_name ELSE table_name END,
                   -- A source without WAL is ready once BigQuery has a read that began after the call.
                   CASE WHEN (question#>'{reads,tables}' @> to_jsonb(id)) IS NOT TRUE THEN own_state
                        WHEN bq_cdc._is_read(id, (question#>'{reads,since}')::bigint) THEN 'streaming'
                        ELSE replace(own_state, 'streaming', 'a new read') END,
                   coalesce(': ' || own_error, CASE own_state WHEN 'copying' THEN format(', %s%%', progress) END)
            FROM bq_cdc._tables, server WHERE NOT dropped AND id NOT IN (SELECT id FROM bq_cdc.sources WHERE doubt IS NOT NULL)
            UNION ALL
            SELECT CASE WHEN is_raw THEN relation::oid::text ELSE relation::text END, 'new', NULL
            FROM bq_cdc._coming, server WHERE (question->'new_tables')::boolean
            UNION ALL
            SELECT CASE WHEN is_raw THEN relation::oid::text ELSE relation::text END,
                   CASE WHEN problem IS NULL THEN 'a name to follow' ELSE 'error' END, CASE WHEN NOT is_raw THEN ': ' || (problem->>'message') END
            FROM bq_cdc._unfollowed, server
            UNION ALL
            SELECT CASE WHEN is_raw THEN 'a removed table' ELSE subject END, problem, NULL FROM bq_cdc._undone, server
            UNION ALL
            SELECT CASE WHEN is_raw THEN bq_name ELSE table_name END, CASE WHEN is_raw THEN 'its subscription' ELSE problem END, NULL
            FROM bq_cdc._unfed() JOIN bq_cdc._named ON id = table_id, server)
    SELECT jsonb_build_object(
        'replicated', (SELECT count(*) FROM bq_cdc.sources WHERE polling IS NULL AND relation IS NOT NULL),
        'expected', count(*),
        'unready', coalesce(jsonb_agg(format('%s (%s%s)', name, state, detail) ORDER BY state = 'pending', name)
                                FILTER (WHERE state <> 'streaming'), '[]'))
    FROM awaited);
END $$;
COMMENT ON FUNCTION bq_cdc._unready IS 'Internal: the tables that bq_cdc.wait_for_sync is waiting for';

CREATE FUNCTION bq_cdc.wait_for_sync(timeout interval DEFAULT '1 min') RETURNS boolean
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    awaited jsonb;
BEGIN
    IF (timeout BETWEEN '0' AND '7 days') IS NOT TRUE THEN
        RAISE 'invalid timeout %', quote_nullable(timeout) USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'The timeout must be between zero and 7 days.',
            HINT = 'Run: SELECT bq_cdc.wait_for_sync(timeout => ''1 min'');';
    END IF;
    PERFORM bq_cdc._require_preload();
    awaited := bq_cdc._json(bq_cdc._wait_bytes((extract(epoch FROM timeout) * 1000)::bigint));
    IF awaited = 'null' THEN
        RETURN true;
    END IF;
    RAISE NOTICE 'BigQuery is not in step after %', timeout USING
        DETAIL = awaited->>'message', HINT = awaited->>'hint';
    RETURN false;
END $$;
COMMENT ON FUNCTION bq_cdc.wait_for_sync IS 'True once the copies are done and all that is committed so far is in BigQuery; false at the timeout';
