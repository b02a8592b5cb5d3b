-- The views. Each public one is kept narrow enough for a terminal, with any long text last.

CREATE VIEW bq_cdc._named AS
SELECT t.*,
       c.oid IS NULL AS dropped,
       CASE WHEN c.oid IS NULL THEN format('%I.%I', followed_schema, followed_name) COLLATE "default"
            ELSE t.relation::pg_catalog.text END AS table_name
FROM bq_cdc.sources t
LEFT JOIN pg_catalog.pg_class c ON c.oid = t.relation
WHERE NOT is_dormant;
COMMENT ON VIEW bq_cdc._named IS 'Internal: the source tables under their present names';

-- The hint has an OID, since the name may mean another table by now.
CREATE VIEW bq_cdc._undone (subject, problem, hint, is_failing, relation) AS
SELECT d.table_name,
       format('its last changes have not reached %s.%s.%s yet', place->>'project', place->>'dataset', place->>'bq_name')
           || CASE WHEN d.paused THEN ', since it is paused' ELSE coalesce(': ' || p.last_error, '') END,
       concat_ws(' ', CASE WHEN d.paused THEN 'bq_cdc.resume() delivers them.' ELSE p.hint END, coalesce(
           (SELECT CASE WHEN d.paused OR p.last_error IS NOT NULL THEN format('To give them up, run: SELECT bq_cdc.resync(%L);', t.relation)
                        ELSE 'They are on their way.' END
            FROM bq_cdc.sources t
            WHERE t.relation::oid = d.relation OR t.bq_name = place->>'bq_name' AND t.added_as = place->>'added_as'
            ORDER BY t.relation::oid <> d.relation LIMIT 1),
           format('To give them up, run: SELECT bq_cdc.remove_table(%s, force => true);', coalesce(
               (SELECT min(relation::oid) FROM bq_cdc.left_out WHERE places @> jsonb_build_array(place - 'keeps_rows')), d.relation)))),
       p.last_error IS NOT NULL, d.relation
FROM bq_cdc.departures d LEFT JOIN bq_cdc.table_progress p ON p.table_id = d.id
UNION ALL
SELECT bq_name, format('its data in %s.%s is not %s yet', project, dataset, CASE kind WHEN 'delete' THEN 'deleted' ELSE 'taken over' END),
       concat_ws(' ', 'The sidecar keeps trying. If this lasts, bq_cdc.events has the reason.', (
           SELECT format('To leave the data there, run: SELECT bq_cdc.remove_table(%s, force => true);', e.relation)
           WHERE e.relation IS NOT NULL AND NOT EXISTS (SELECT FROM bq_cdc.sources t WHERE t.relation = e.relation))), false, e.relation
FROM bq_cdc.errands e;
COMMENT ON VIEW bq_cdc._undone IS 'Internal: what is still to be done for tables that have been removed, moved or taken over';

CREATE VIEW bq_cdc._tables AS
WITH live AS MATERIALIZED (SELECT bq_cdc._json(bq_cdc._live_bytes()) AS l),
     -- A subquery, since the planner would take a join with this one row for hundreds, and compile the plan.
     server AS MATERIALIZED (
        SELECT (SELECT home FROM bq_cdc.destination) <> l->>'home' AS is_away,
               CASE WHEN (l->'outage')::boolean THEN l->'problem' END AS outage,
               jsonb_path_query_array(l, '$.workers[*] ? (@.problem.type() == "object")') AS hung
        FROM live)
SELECT t.id, t.relation, t.table_name, t.write_mode, t.bq_name, t.dropped,
       -- Whatever the sidecar and the workers that all tables share are doing.
       own.state AS own_state,
       own.problem->>'message' AS own_error,
       CASE WHEN own.state <> 'paused' AND outage IS NOT NULL THEN 'error' ELSE own.state END AS state,
       s.state#>>'{physical,name}' AS bq_table,
       (s.state->>'generation')::bigint AS generation,
       CASE phase.asked WHEN 'streaming' THEN 100 WHEN 'copying' THEN trunc(p.copied_share::numeric * 100, 1) ELSE 0 END
           AS progress,
       CASE phase.asked WHEN 'pending' THEN 0 ELSE p.copied_rows END AS copied_rows,
       CASE WHEN own.state = 'copying' AND outage IS NULL AND p.copied_share > 0 THEN
           date_trunc('second', (clock_timestamp() - '2000-01-01 00:00+00'
                                 - (s.state#>>'{run,copy,snapshot,time}')::bigint * interval '1 microsecond')
                                * least((1 - p.copied_share) / p.copied_share, 1e5))
       END AS time_left,
       coalesce(own.problem, outage)->>'message' AS last_error,
       coalesce(own.problem, outage)->>'hint' AS hint
FROM bq_cdc._named t
CROSS JOIN server
LEFT JOIN bq_cdc.table_state s ON s.table_id = t.id
LEFT JOIN bq_cdc.table_progress p ON p.table_id = t.id,
LATERAL (SELECT CASE WHEN (s.state->>'resyncs')::bigint >= t.resyncs THEN p.phase ELSE 'pending' END) AS phase (asked),
LATERAL (SELECT CASE
    WHEN t.dropped THEN bq_cdc._absence(t.id)
    WHEN t.doubt IS NOT NULL THEN t.doubt
    WHEN p.last_error IS NOT NULL THEN jsonb_build_object('message', p.last_error, 'hint', p.hint)
    WHEN hung <> '[]' THEN
        jsonb_path_query_first(hung, '$[*] ? (@.table_id == $id).problem', jsonb_build_object('id', t.id))
    END OFFSET 0) AS fault (problem),
LATERAL (SELECT fault.problem, CASE WHEN t.paused OR is_away THEN 'paused'
                                    WHEN fault.problem IS NOT NULL THEN 'error'
                                    ELSE phase.asked END) AS own (problem, state);
COMMENT ON VIEW bq_cdc._tables IS 'Internal: all that the views say of a table';

CREATE VIEW bq_cdc.tables AS
SELECT table_name, write_mode, state, bq_name, bq_table, progress, last_error, hint FROM bq_cdc._tables ORDER BY 1;
COMMENT ON VIEW bq_cdc.tables IS 'Each replicated table: its state, its names in BigQuery, the progress of its copy, its last error';

CREATE VIEW bq_cdc.copies AS
SELECT table_name, generation, progress, copied_rows, time_left FROM bq_cdc._tables ORDER BY 1;
COMMENT ON VIEW bq_cdc.copies IS 'Each table''s newest copy: how far it is, and how long the rest may take';

CREATE VIEW bq_cdc.deliveries AS
SELECT t.table_name, t.state, s.last_commit_lsn, date_trunc('second', s.last_commit_time) AS last_commit_time,
       timestamptz '2000-01-01 00:00+00' + interval '1 microsecond' * ((SELECT bq_cdc._json(bq_cdc._synced_bytes()))
           -> (coalesce(placement->>'dataset', (SELECT dataset FROM bq_cdc.destination)) || '.' || t.bq_name))::bigint AS synced_through
FROM bq_cdc._tables t JOIN bq_cdc.sources USING (id) LEFT JOIN bq_cdc.table_progress s ON s.table_id = t.id
ORDER BY 1;
COMMENT ON VIEW bq_cdc.deliveries IS 'Each table''s state, its last commit that BigQuery has acknowledged, and the time up to which all can be queried';

CREATE VIEW bq_cdc.traffic AS
SELECT t.table_name, coalesce(s.inserts, 0) AS inserts, coalesce(s.updates, 0) AS updates,
       coalesce(s.deletes, 0) AS deletes, coalesce(s.truncates, 0) AS truncates, coalesce(s.bytes_sent, 0) AS bytes_sent
FROM bq_cdc._named t LEFT JOIN bq_cdc.table_progress s ON s.table_id = t.id
ORDER BY 1;
COMMENT ON VIEW bq_cdc.traffic IS 'Each table''s changes that BigQuery has acknowledged, by kind, and the bytes of all its rows';

CREATE VIEW bq_cdc.workers AS
SELECT w.name AS worker, w.pid, CASE WHEN w.problem IS NULL THEN 'running' ELSE 'unresponsive' END AS state, t.table_name
FROM jsonb_to_recordset(bq_cdc._json(bq_cdc._live_bytes())->'workers') AS w (name text, pid int, table_id bigint, problem jsonb)
LEFT JOIN bq_cdc._named t ON t.id = w.table_id
ORDER BY 1 DESC, 4, 2;
COMMENT ON VIEW bq_cdc.workers IS 'This database''s background workers, and the table that each copier reads';

CREATE VIEW bq_cdc._columns AS
SELECT t.table_name,
       m.attnum,
       m.source_name AS column_name,
       format_type(a.atttypid, a.atttypmod) AS pg_type,
       m.name AS bq_name,
       coalesce((SELECT n->>'type_name' FROM jsonb_array_elements(s.state#>'{layout,natives}') n WHERE (n->'attnum')::int = a.attnum),
                m.bq_type) AS bq_type,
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
WHERE m.name <> '_etl_partition';
COMMENT ON VIEW bq_cdc._columns IS 'Internal: all that the views say of a column';

CREATE VIEW bq_cdc.columns AS
SELECT table_name, column_name,
       replace(replace(pg_type, ' without time zone', ''), 'timestamp with time zone', 'timestamptz') AS pg_type,
       bq_name, bq_type
FROM bq_cdc._columns WHERE NOT historical ORDER BY table_name, attnum;
COMMENT ON VIEW bq_cdc.columns IS 'Each column''s name and type in Postgres and in BigQuery';

CREATE VIEW bq_cdc.column_history AS
SELECT table_name, column_name, bq_name, historical, older_rows_show
FROM bq_cdc._columns WHERE historical OR older_rows_show IS NOT NULL ORDER BY table_name, attnum, historical DESC;
COMMENT ON VIEW bq_cdc.column_history IS 'Columns that only BigQuery still has, and those that were added with a default';

CREATE VIEW bq_cdc.flagged_values AS
SELECT t.table_name, nullif(f.column_name, '') AS column_name, f.reason, f.count, date_trunc('second', f.last_seen) AS last_seen
FROM bq_cdc.flag_counts f JOIN bq_cdc._named t ON t.id = f.table_id
ORDER BY 1, 2, 3;
COMMENT ON VIEW bq_cdc.flagged_values IS 'Values and rows that BigQuery could not take as they were, by table, column and reason';

CREATE VIEW bq_cdc.events AS
SELECT date_trunc('second', at) AS at, coalesce(c.oid::regclass::text, table_name) AS table_name, event, detail
FROM bq_cdc.event_log LEFT JOIN pg_catalog.pg_class c ON c.oid = relation ORDER BY id;
COMMENT ON VIEW bq_cdc.events IS 'The last things that happened, and why';

DO $$
BEGIN
    EXECUTE format(
        $view$CREATE VIEW bq_cdc.options AS
        SELECT t.table_name, o.*
        FROM bq_cdc._named t,
             jsonb_to_record(bq_cdc._json(bq_cdc._shown_bytes(convert_to(bq_cdc._bound(t.spec, t.binding)::text, 'UTF8'))))
                 AS o (%s, hidden jsonb)
        ORDER BY 1$view$,
        (SELECT string_agg(format('%I %s', name, sql_type), ', ')
         FROM jsonb_to_recordset(bq_cdc._json(bq_cdc._definitions_bytes())) AS d (name text, sql_type text)));
END $$;
COMMENT ON VIEW bq_cdc.options IS 'Each replicated table with a column for each option, and the columns that it does not send in clear';
