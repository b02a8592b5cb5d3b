-- How replication stands as a whole, and what is wrong.

CREATE FUNCTION bq_cdc._mark_lag(sample jsonb) RETURNS jsonb LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO bq_cdc.lag_mark (position, at) VALUES (bq_cdc._lsn(sample->'position'), (sample->'at')::bigint)
    ON CONFLICT (only_row) DO UPDATE SET position = excluded.position, at = excluded.at;
    SELECT 'null'::jsonb;
$$;
COMMENT ON FUNCTION bq_cdc._mark_lag IS 'Internal: stores since when WAL has been waiting';

CREATE FUNCTION bq_cdc._behind_since(jsonb) RETURNS jsonb LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce((SELECT to_jsonb(at) FROM bq_cdc.lag_mark, bq_cdc.slot_state WHERE alive AND position > confirmed), 'null')
$$;
COMMENT ON FUNCTION bq_cdc._behind_since IS 'Internal: the stored time, if that WAL is still waiting';

CREATE VIEW bq_cdc._status AS
WITH live AS MATERIALIZED (SELECT bq_cdc._json(bq_cdc._live_bytes()) AS l),
     known AS MATERIALIZED (SELECT table_name, own_state, own_error, hint FROM bq_cdc._tables),
     states AS (SELECT coalesce(array_agg(DISTINCT own_state), '{}') AS seen FROM known),
     failing AS (SELECT table_name || ': ' || message AS message, hint
                 FROM (SELECT 1, table_name, own_error, hint FROM known WHERE own_state = 'error'
                       UNION ALL SELECT 2, table_name, message, hint FROM bq_cdc._compaction_failures
                       UNION ALL SELECT 3, table_name, message, hint FROM bq_cdc._forgetting_failures
                       UNION ALL SELECT 4, subject, problem, hint FROM bq_cdc._feed_problems() WHERE severity = 'error')
                     AS f (rank, table_name, message, hint)
                 ORDER BY rank, table_name LIMIT 1)
SELECT CASE WHEN seen = '{}' THEN 'idle'
            WHEN seen = '{paused}' THEN 'paused'
            WHEN l->>'problem' IS NOT NULL OR 'error' = ANY (seen) THEN 'error'
            WHEN seen && '{pending,copying}' THEN 'copying'
            ELSE 'streaming'
       END AS state,
       l->>'sidecar' AS sidecar,
       (l->>'lag_bytes')::bigint AS lag_bytes,
       (l->>'lag_micros')::bigint / 1000 * interval '1 millisecond' AS lag_time,
       (l->>'retained_wal')::bigint AS retained_wal,
       coalesce(l#>>'{problem,message}', failing.message, l#>>'{warning,message}') AS last_error,
       coalesce(l#>>'{problem,hint}', failing.hint, l#>>'{warning,hint}') AS hint
FROM live CROSS JOIN states LEFT JOIN failing ON true;
COMMENT ON VIEW bq_cdc._status IS 'Internal: the status, with the hint for its error';

CREATE VIEW bq_cdc.status AS
SELECT state, sidecar, lag_bytes, lag_time, retained_wal, last_error FROM bq_cdc._status;
COMMENT ON VIEW bq_cdc.status IS 'One row: whether replication works, and how far behind it is';

CREATE VIEW bq_cdc._cautions AS
SELECT t.table_name, c.subject, caution->>'message' AS message, caution->>'hint' AS hint
FROM bq_cdc._named t JOIN bq_cdc.table_state s ON s.table_id = t.id,
     jsonb_each(s.state->'cautions') c (subject, cautions), jsonb_array_elements(c.cautions) caution
WHERE s.state @? '$.cautions.*[*]';
COMMENT ON VIEW bq_cdc._cautions IS 'Internal: what the sidecar warns of, though rows go on';

-- Causes come before their effects: `kind` is the order.
CREATE VIEW bq_cdc._problems (kind, severity, subject, problem, hint) AS
WITH live AS MATERIALIZED (SELECT bq_cdc._json(bq_cdc._live_bytes()) AS l),
     known AS MATERIALIZED (SELECT * FROM bq_cdc._tables)
SELECT 1, CASE WHEN EXISTS (SELECT FROM known) THEN 'error' ELSE 'warning' END, 'all tables',
       l#>>'{problem,message}', l#>>'{problem,hint}'
FROM live WHERE l->>'problem' IS NOT NULL
UNION ALL
SELECT 2, 'error', table_name, own_error, hint FROM known WHERE own_state = 'error'
UNION ALL
SELECT 3, 'error', table_name, message, hint FROM bq_cdc._compaction_failures
UNION ALL
SELECT 3, 'error', table_name, message, hint FROM bq_cdc._forgetting_failures
UNION ALL
SELECT 4, 'warning', 'replication slot', l#>>'{warning,message}', l#>>'{warning,hint}'
FROM live WHERE l->>'warning' IS NOT NULL
UNION ALL
SELECT 5, 'warning', table_name,
       'the table is paused' || CASE WHEN polling IS NULL THEN ', and the slot keeps its changes' ELSE '' END,
       format('Run: SELECT bq_cdc.resume(%L);', relation)
FROM bq_cdc._named WHERE paused AND NOT dropped
UNION ALL
SELECT 6, 'warning', t.table_name,
       format('its copy waits for an exclusive lock that %s holds', coalesce('process ' || k.pid, 'a prepared transaction')),
       'Let that transaction end, or end it.'
FROM known t JOIN pg_catalog.pg_locks k ON k.relation = t.relation AND k.granted AND k.mode = 'AccessExclusiveLock'
    AND k.database = (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database())
WHERE t.own_state IN ('pending', 'copying')
UNION ALL
SELECT 7, 'warning', 'all tables',
       format('the oldest change that BigQuery lacks is %s old, with %s of WAL behind it',
              (l->>'lag_micros')::bigint / 1000000 * interval '1 second', pg_size_pretty((l->>'lag_bytes')::bigint)),
       'Mend what is listed before this. Otherwise a large transaction or a backlog is going out: watch bq_cdc.status.'
FROM live WHERE (l->>'lag_micros')::bigint > 60e6
UNION ALL
SELECT 8, 'warning', table_name, 'a followed schema has this table, but it is not replicated. ' || reason, hint
FROM bq_cdc.refused_tables
UNION ALL
SELECT 9, CASE WHEN is_failing THEN 'error' ELSE 'warning' END, subject, problem, hint FROM bq_cdc._undone
UNION ALL
SELECT 10, 'warning', table_name,
       format('BigQuery did not take %s as they were (%s): %s so far, the last at %s',
              coalesce('values of column "' || nullif(column_name, '') || '"', 'whole rows'), reason, count, date_trunc('second', last_seen)),
       CASE WHEN reason IN ('null_key', 'duplicate_key') THEN 'Make its key unique and not NULL in the source, also in filtered rows.'
            ELSE 'bq_cdc.verify names the rows. Change them in the source so that they fit.' END
           || ' This shows for a day, and then until the next copy.'
FROM bq_cdc.flag_counts f JOIN bq_cdc._named t ON t.id = f.table_id JOIN bq_cdc.table_state s USING (table_id)
WHERE (column_name = '' OR reason = 'too_large')
  AND last_seen > least(clock_timestamp() - interval '1 day',
                        timestamptz '2000-01-01 00:00+00' + (s.state#>>'{run,handovers,-1,1,time}')::bigint * interval '1 microsecond')
UNION ALL
SELECT 11, 'warning', w.table_name,
       format('process %s waits for the snapshot of its copy, as CREATE INDEX CONCURRENTLY does', waiting.pid),
       format('It goes on when the copy is complete: see bq_cdc.copies. To have the copy start over instead, '
              'run: SELECT pg_terminate_backend(%s);', w.pid)
FROM bq_cdc.workers w
JOIN pg_catalog.pg_locks held ON held.pid = w.pid AND held.locktype = 'virtualxid' AND held.granted
JOIN pg_catalog.pg_locks waiting ON waiting.virtualxid = held.virtualxid AND NOT waiting.granted
WHERE w.worker = 'copier'
UNION ALL
SELECT 12, 'warning', 'all tables', problem COLLATE "default", hint COLLATE "default" FROM bq_cdc._publications
UNION ALL
SELECT 13, 'warning', table_name, (e->>'problem') || ', as it was before the upgrade', e->>'hint'
FROM bq_cdc._named, jsonb_array_elements(exposures) e WHERE NOT dropped
UNION ALL
SELECT 14, CASE WHEN is_failing THEN 'error' ELSE 'warning' END, table_name, problem, hint
FROM bq_cdc._unfed() JOIN bq_cdc._named ON id = table_id
UNION ALL
SELECT 15, 'warning', t.table_name,
       format('its last reconciliation found new or changed rows that the cursor "%s" had missed',
              (SELECT cursor_column FROM bq_cdc.options o WHERE o.table_name = t.table_name LIMIT 1)),
       'They have been sent. Have every change set the cursor to the present, or give a longer look_back or another cursor_column.'
FROM bq_cdc._named t JOIN bq_cdc.table_state s ON s.table_id = t.id
WHERE CASE WHEN t.polling IS NOT NULL THEN (s.state#>'{poll,has_missed}')::boolean END
UNION ALL
SELECT 16, 'warning', t.table_name, format('its history lacks the changes of a time that ended at %s', date_trunc('second', ended)),
       'bq_cdc.events says why. It is whole again from then on, and its _as_of fails for that time. This shows for a week.'
FROM bq_cdc._named t JOIN bq_cdc.table_state s ON s.table_id = t.id,
LATERAL (SELECT timestamptz '2000-01-01 00:00+00' + (s.state->>'gap_ended')::bigint * interval '1 microsecond') AS gap (ended)
WHERE ended > clock_timestamp() - interval '7 days'
UNION ALL
SELECT 17, 'warning', table_name, message, hint FROM bq_cdc._cautions
UNION ALL
SELECT CASE severity WHEN 'error' THEN 3 ELSE 18 END, * FROM bq_cdc._feed_problems();
COMMENT ON VIEW bq_cdc._problems IS 'Internal: the problems, each with its kind';

CREATE VIEW bq_cdc.problems AS
SELECT severity, subject, problem, hint FROM bq_cdc._problems ORDER BY kind, subject;
COMMENT ON VIEW bq_cdc.problems IS 'A row for each thing that is wrong, causes first; empty when all is well';

CREATE VIEW bq_cdc.diagnosis AS
WITH found AS MATERIALIZED (
        SELECT *, row_number() OVER (PARTITION BY kind ORDER BY subject) AS nth, count(*) OVER (PARTITION BY kind) AS alike
        FROM bq_cdc._problems),
     paragraphs (kind, nth, part, words) AS (
        SELECT kind, nth, 1, format('%s: %s: %s', upper(severity COLLATE "C"), subject, problem) FROM found WHERE nth <= 5
        UNION ALL SELECT kind, nth, 2, 'HINT: ' || hint FROM found WHERE nth <= 5
        UNION ALL SELECT kind, nth, 1, format('bq_cdc.problems has %s more of this kind.', alike - 5) FROM found WHERE nth = 6
        UNION ALL SELECT 0, 0, 1, 'Nothing is wrong.' WHERE NOT EXISTS (SELECT FROM found))
-- A row for each line, so that psql adds no marks to a command that is to be pasted.
SELECT CASE WHEN (part, number) = (1, 1) THEN '' ELSE '  ' END || line[1] AS diagnosis
FROM paragraphs, regexp_matches(regexp_replace(words, '[[:space:]]+', ' ', 'g'), '[^ ].{0,73}(?= |$)|[^ ]{74}', 'g')
    WITH ORDINALITY AS wrapped (line, number)
ORDER BY kind, nth, part, number;
COMMENT ON VIEW bq_cdc.diagnosis IS 'What is wrong and what to do, as text to read';
