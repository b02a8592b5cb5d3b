-- In PL/pgSQL for its kept plan, since planning takes longer than running.
CREATE FUNCTION bq_cdc._unready(question jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN RETURN (
    -- There, a name need not be valid text.
    WITH server AS (SELECT current_setting('server_encoding') = 'SQL_ASCII' AS is_raw),
         chosen AS (SELECT nullif(question->'relations', 'null') AS relations),
         -- A dropped table has nothing more to deliver, unless another has its name.
         awaited (relation, name, state, detail) AS (
            SELECT relation::oid, CASE WHEN is_raw THEN bq_name ELSE table_name END,
                   -- A source without WAL is ready once BigQuery has a read that began after the call.
                   CASE WHEN (question#>'{reads,tables}' @> to_jsonb(id)) IS NOT TRUE THEN own_state
                        WHEN bq_cdc._is_read(id, (question#>'{reads,since}')::bigint) THEN 'streaming'
                        ELSE replace(own_state, 'streaming', 'a new read') END,
                   coalesce(': ' || own_error, CASE own_state WHEN 'copying' THEN format(', %s%%', progress) END)
            FROM bq_cdc._tables, server WHERE NOT dropped AND id NOT IN (SELECT id FROM bq_cdc.sources WHERE doubt IS NOT NULL)
            UNION ALL
            SELECT relation::oid, CASE WHEN is_raw THEN relation::oid::text ELSE relation::text END, 'new', NULL
            FROM bq_cdc._coming, server WHERE (question->'new_tables')::boolean
            UNION ALL
            SELECT relation::oid, CASE WHEN is_raw THEN relation::oid::text ELSE relation::text END,
                   CASE WHEN problem IS NULL THEN 'a name to follow' ELSE 'error' END, CASE WHEN NOT is_raw THEN ': ' || (problem->>'message') END
            FROM bq_cdc._unfollowed, server
            UNION ALL
            SELECT relation, CASE WHEN is_raw THEN 'a removed table' ELSE subject END, problem, NULL FROM bq_cdc._undone, server
            UNION ALL
            SELECT relation::oid, CASE WHEN is_raw THEN bq_name ELSE table_name END, CASE WHEN is_raw THEN 'its subscription' ELSE problem END, NULL
            FROM bq_cdc._unfed() JOIN bq_cdc._named ON id = table_id, server),
         ids AS (SELECT id, polling IS NULL AS is_in_wal FROM bq_cdc.sources, chosen
                 WHERE relation IS NOT NULL AND (relations IS NULL OR relations @> to_jsonb(relation::oid::bigint)))
    SELECT jsonb_build_object(
        'replicated', ARRAY(SELECT id FROM ids WHERE is_in_wal ORDER BY id),
        'polled', ARRAY(SELECT id FROM ids WHERE NOT is_in_wal),
        'expected', count(*),
        'unready', coalesce(jsonb_agg(format('%s (%s%s)', name, state, detail) ORDER BY state = 'pending', name)
                                FILTER (WHERE state <> 'streaming'), '[]'))
    FROM awaited, chosen WHERE relations IS NULL OR relations @> to_jsonb(relation::bigint));
END $$;
COMMENT ON FUNCTION bq_cdc._unready IS 'Internal: the tables that bq_cdc.wait_for_sync is waiting for';

-- A dump of release 0.1.0 grants privileges on wait_for_sync(interval), so that exists too. Postgres could not choose
-- between the two for a call with only a timeout, were it not for this type.
CREATE DOMAIN bq_cdc._timeout AS interval;
COMMENT ON DOMAIN bq_cdc._timeout IS 'Internal: an interval';

CREATE FUNCTION bq_cdc.wait_for_sync(timeout bq_cdc._timeout DEFAULT '1 min', tables regclass[] DEFAULT NULL) RETURNS boolean
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    timeout_ms bigint;
    stranger regclass;
    awaited jsonb;
BEGIN
    IF (timeout BETWEEN '0' AND '7 days') IS NOT TRUE THEN
        RAISE 'invalid timeout %', quote_nullable(timeout) USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'The timeout must be between zero and 7 days.',
            HINT = 'Run: SELECT bq_cdc.wait_for_sync(timeout => ''1 min'');';
    ELSIF cardinality(tables) = 0 OR EXISTS (SELECT FROM unnest(tables) t WHERE t IS NULL) THEN
        PERFORM bq_cdc._invalid('tables', 'It must name at least one table, and have no NULL.', 'Leave it out to wait for all.');
    END IF;
    PERFORM bq_cdc._require_preload();
    SELECT t INTO stranger FROM unnest(tables) t
    WHERE CASE WHEN EXISTS (SELECT FROM bq_cdc.sources WHERE relation = t) THEN false
               ELSE t NOT IN (SELECT relation::oid FROM bq_cdc._coming UNION ALL SELECT relation::oid FROM bq_cdc._unfollowed) END;
    IF FOUND THEN
        RAISE 'table "%" is not replicated', stranger USING
            ERRCODE = 'undefined_object', DETAIL = 'There is nothing to wait for. A partition counts as part of its table.',
            HINT = 'To list those that are, run: TABLE bq_cdc.tables;';
    END IF;
    timeout_ms := extract(epoch FROM timeout) * 1000;
    awaited := bq_cdc._json(CASE WHEN tables IS NULL THEN bq_cdc._wait_bytes(timeout_ms) ELSE bq_cdc._wait_for_bytes(
        timeout_ms, convert_to((SELECT jsonb_agg(t::oid::bigint) FROM unnest(tables) t)::text, 'UTF8')) END);
    IF awaited = 'null' THEN
        RETURN true;
    END IF;
    RAISE NOTICE 'BigQuery is not in step after %', timeout USING
        DETAIL = awaited->>'message', HINT = awaited->>'hint';
    RETURN false;
END $$;
COMMENT ON FUNCTION bq_cdc.wait_for_sync(bq_cdc._timeout, regclass[]) IS
    'True once the copies are done and all that is committed so far is in BigQuery, for all tables or for these; false at the timeout';

CREATE FUNCTION bq_cdc.wait_for_sync(timeout interval) RETURNS boolean
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS 'BEGIN RETURN bq_cdc.wait_for_sync(timeout, NULL); END';
COMMENT ON FUNCTION bq_cdc.wait_for_sync(interval) IS 'The same with exactly the arguments of release 0.1.0, which its dumps name';
