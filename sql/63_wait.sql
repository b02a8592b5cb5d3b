CREATE FUNCTION bq_cdc.wait_for_sync(timeout interval DEFAULT '1 min') RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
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
