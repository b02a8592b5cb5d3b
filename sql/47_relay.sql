-- A relay's tables are only as current as the subscriptions that feed them.

CREATE FUNCTION bq_cdc._parts(source oid) RETURNS SETOF oid
LANGUAGE sql STABLE ROWS 2 SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE part (id) AS (
        SELECT source
        UNION
        SELECT below.id FROM part, LATERAL (
            SELECT inhrelid FROM pg_inherits WHERE inhparent = part.id
            UNION ALL
            SELECT refobjid FROM pg_class c JOIN pg_rewrite r ON ev_class = c.oid
            JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid AND refclassid = 'pg_class'::regclass
            WHERE c.oid = part.id AND relkind = 'v') below (id))
    TABLE part
$$;
COMMENT ON FUNCTION bq_cdc._parts IS 'Internal: a source, and all the relations that a query on it reads';

-- A worker that fails is started again every few seconds, so one counts only once it has lasted.
CREATE FUNCTION bq_cdc._unfed(OUT table_id bigint, OUT is_failing boolean, OUT problem text, OUT hint text) RETURNS SETOF record
LANGUAGE plpgsql SECURITY DEFINER ROWS 1 SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    IF pg_is_in_recovery() OR NOT EXISTS (SELECT FROM pg_subscription_rel) THEN
        RETURN;
    END IF;
    PERFORM pg_stat_clear_snapshot();
    RETURN QUERY
    WITH subscriptions AS MATERIALIZED (
            SELECT s.oid, subname, subenabled, EXISTS (
                SELECT FROM pg_stat_get_subscription(s.oid) w, pg_stat_get_activity(w.pid) a
                WHERE w.relid IS NULL AND w.received_lsn IS NOT NULL AND a.backend_start < clock_timestamp() - interval '1 s') AS is_running
            FROM pg_subscription s),
         unfed AS MATERIALIZED (
            SELECT s.*, srrelid FROM subscriptions s JOIN pg_subscription_rel ON srsubid = s.oid
            WHERE NOT (subenabled AND is_running AND srsubstate IN ('r', 's'))),
         parts AS MATERIALIZED (
            SELECT id, part FROM bq_cdc.sources, LATERAL (SELECT bq_cdc._parts(relation) UNION SELECT pg_partition_ancestors(relation)::oid) p (part)
            WHERE EXISTS (TABLE unfed))
    SELECT DISTINCT ON (t.id) t.id, NOT (subenabled AND is_running),
           format('the subscription %I, which feeds it, %s', subname, CASE
               WHEN NOT subenabled THEN 'is disabled' WHEN is_running THEN 'has not finished copying it' ELSE 'is not running' END) COLLATE "default",
           CASE WHEN subenabled THEN 'If this lasts, the server''s log has the error.'
                ELSE format('Drop it if it is no longer needed. Otherwise mend what the server''s log says, and run: ALTER SUBSCRIPTION %I ENABLE;', subname)
           END COLLATE "default"
    FROM unfed JOIN parts t ON part = srrelid
    ORDER BY t.id, is_running, subname;
END $$;
COMMENT ON FUNCTION bq_cdc._unfed IS 'Internal: the tables whose subscription does not keep them current';
