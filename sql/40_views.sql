CREATE VIEW bq_cdc._named AS
SELECT t.*,
       c.oid IS NULL AS dropped,
       CASE WHEN c.oid IS NULL THEN t.added_as ELSE t.relation::pg_catalog.text END AS table_name
FROM bq_cdc.source_tables t
LEFT JOIN pg_catalog.pg_class c ON c.oid = t.relation;
COMMENT ON VIEW bq_cdc._named IS 'Internal: the source tables under their present names';

CREATE VIEW bq_cdc.tables AS
-- A subquery, since the planner would take a join with this one row for hundreds, and compile the plan.
WITH server AS MATERIALIZED (
    SELECT (SELECT home FROM bq_cdc.destination) <> bq_cdc._json(bq_cdc._live_bytes())->>'home' AS is_away
)
SELECT t.table_name,
       t.write_mode,
       p.state,
       t.bq_name,
       s.state#>>'{physical,name}' AS bq_table,
       (s.state->>'generation')::bigint AS generation,
       CASE p.phase WHEN 'streaming' THEN 100 WHEN 'copying' THEN trunc(s.copied_share::numeric * 100, 1) ELSE 0 END
           AS progress,
       CASE p.phase WHEN 'pending' THEN 0 ELSE s.copied_rows END AS copied_rows,
       CASE WHEN p.state = 'copying' AND s.copied_share > 0 THEN
           date_trunc('second', (clock_timestamp() - '2000-01-01 00:00+00'
                                 - (s.state#>>'{run,copy,snapshot,time}')::bigint * interval '1 microsecond')
                                * least((1 - s.copied_share) / s.copied_share, 1e5))
       END AS time_left,
       CASE WHEN t.dropped THEN 'the table was dropped' ELSE s.last_error END AS last_error,
       CASE WHEN t.dropped THEN format('Its data in BigQuery stays. Run: SELECT bq_cdc.remove_table(%s);', t.relation::oid)
            ELSE s.hint END AS hint
FROM bq_cdc._named t
CROSS JOIN server
LEFT JOIN bq_cdc.table_state s ON s.table_id = t.id,
LATERAL (SELECT CASE WHEN (s.state->>'resyncs')::bigint >= t.resyncs THEN s.phase ELSE 'pending' END) AS asked (phase),
LATERAL (SELECT asked.phase, CASE WHEN t.paused OR is_away THEN 'paused'
                                  WHEN t.dropped OR s.last_error IS NOT NULL THEN 'error'
                                  ELSE asked.phase END) AS p (phase, state)
ORDER BY t.table_name;
COMMENT ON VIEW bq_cdc.tables IS 'Each replicated table: its state, its names in BigQuery, the progress of its copy, its last error';

CREATE VIEW bq_cdc.status AS
WITH live AS MATERIALIZED (SELECT bq_cdc._json(bq_cdc._live_bytes()) AS l),
     states AS (SELECT coalesce(array_agg(DISTINCT state), '{}') AS seen FROM bq_cdc.tables),
     failing AS (SELECT table_name || ': ' || last_error AS last_error, hint
                 FROM bq_cdc.tables WHERE state = 'error' LIMIT 1)
SELECT CASE WHEN seen = '{}' THEN 'idle'
            WHEN seen = '{paused}' THEN 'paused'
            WHEN l->>'problem' IS NOT NULL OR 'error' = ANY (seen) THEN 'error'
            WHEN seen && '{pending,copying}' THEN 'copying'
            ELSE 'streaming'
       END AS state,
       l->>'sidecar' AS sidecar,
       (l->>'lag_bytes')::bigint AS lag_bytes,
       (l->>'lag_micros')::bigint * interval '1 microsecond' AS lag_time,
       (l->>'retained_wal')::bigint AS retained_wal,
       coalesce(l#>>'{problem,message}', failing.last_error, l#>>'{warning,message}') AS last_error,
       coalesce(l#>>'{problem,hint}', failing.hint, l#>>'{warning,hint}') AS hint
FROM live CROSS JOIN states LEFT JOIN failing ON true;
COMMENT ON VIEW bq_cdc.status IS 'One row: whether replication works, how far behind it is, and what to do if not';

CREATE VIEW bq_cdc.columns AS
SELECT t.table_name,
       m.source_name AS column_name,
       format_type(a.atttypid, a.atttypmod) AS pg_type,
       m.name AS bq_name,
       m.bq_type,
       a.attnum IS NULL AS historical,
       (SELECT d->>'literal' FROM jsonb_array_elements(s.state#>'{layout,defaults}') d WHERE (d->'attnum')::int = m.attnum)
           AS older_rows_show
FROM bq_cdc._named t
JOIN bq_cdc.table_state s ON s.table_id = t.id
CROSS JOIN jsonb_to_recordset(s.state->'layout'->CASE t.write_mode WHEN 'append_only' THEN 'fields' ELSE 'shown' END)
    AS m (attnum int, source_name text, name text, bq_type text)
LEFT JOIN pg_catalog.pg_attribute a ON a.attrelid = t.relation AND a.attnum = m.attnum AND NOT a.attisdropped
    AND (t.write_mode = 'current_state' OR s.state#>'{run,schema,columns}'
         @> jsonb_build_array(jsonb_build_object('attnum', m.attnum, 'name', m.source_name, 'bq_type', m.bq_type)))
ORDER BY t.table_name, m.attnum, historical DESC;
COMMENT ON VIEW bq_cdc.columns IS 'Each column''s name and type in Postgres and in BigQuery';

CREATE VIEW bq_cdc.flagged_values AS
SELECT t.table_name, nullif(f.column_name, '') AS column_name, f.reason, f.count, f.last_seen
FROM bq_cdc.flag_counts f JOIN bq_cdc._named t ON t.id = f.table_id
ORDER BY 1, 2, 3;
COMMENT ON VIEW bq_cdc.flagged_values IS 'Values and rows that BigQuery could not take as they were, by table, column and reason';

CREATE VIEW bq_cdc.events AS
SELECT at, table_name, event, detail FROM bq_cdc.event_log ORDER BY id;
COMMENT ON VIEW bq_cdc.events IS 'The last 1,000 things that happened, and why';

CREATE FUNCTION bq_cdc._unready(jsonb) RETURNS jsonb LANGUAGE sql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT coalesce(jsonb_agg(format('%s (%s)',
        -- There, a name need not be valid text.
        CASE current_setting('server_encoding') WHEN 'SQL_ASCII' THEN bq_name ELSE table_name END,
        concat_ws(': ', state, last_error))), '[]')
    FROM bq_cdc.tables
    -- A dropped table has nothing more to deliver.
    WHERE state <> 'streaming' AND table_name NOT IN (SELECT table_name FROM bq_cdc._named WHERE dropped)
$$;
COMMENT ON FUNCTION bq_cdc._unready IS 'Internal: the tables that bq_cdc.wait_for_sync is waiting for';
