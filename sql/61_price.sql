-- bq_cdc.estimate: what each way to replicate a table would cost. docs/modes.md has the model.

CREATE FUNCTION bq_cdc._traffic(relation regclass, OUT inserts float8, OUT updates float8, OUT deletes float8, OUT basis text)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT i / days, u / days, d / days, format('%s over %s', source, date_trunc('second', justify_hours(clock_timestamp() - since)))
    FROM (SELECT 1, 'measured', p.inserts::numeric, p.updates::numeric, p.deletes::numeric, p.counted_since
          FROM bq_cdc.sources t JOIN bq_cdc.table_progress p ON table_id = t.id
          WHERE t.relation = _traffic.relation AND t.polling IS NULL AND p.inserts + p.updates + p.deletes > 0 AND p.counted_since IS NOT NULL
          UNION ALL
          SELECT 2, 'statistics', sum(pg_stat_get_tuples_inserted(part)), sum(pg_stat_get_tuples_updated(part)), sum(pg_stat_get_tuples_deleted(part)),
                 coalesce(pg_stat_get_db_stat_reset_time((SELECT oid FROM pg_database WHERE datname = current_database())),
                          pg_stat_get_bgwriter_stat_reset_time())
          FROM (SELECT relation::oid UNION SELECT bq_cdc._parts(relation)) p (part)
          ORDER BY 1 LIMIT 1) counted (rank, source, i, u, d, since),
    LATERAL (SELECT greatest(extract(epoch FROM clock_timestamp() - since), 1) / 86400) passed (days)
$$;
COMMENT ON FUNCTION bq_cdc._traffic IS 'Internal: the changes of a table in a day, and how they are known';

-- Statistics have a value's size on disk, which may be compressed. So some pages of the largest stored part are read.
-- We only write the query: to plan it would run the functions of the table's indexes with our rights.
CREATE FUNCTION bq_cdc._sample_query(call jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT coalesce((
        SELECT jsonb_build_object('owner', relowner::bigint, 'columns', names, 'sql', format(
            'SELECT (1000 * width)::bigint, 0 FROM unnest((SELECT ARRAY[%s] FROM ONLY %s TABLESAMPLE SYSTEM (%s) REPEATABLE (0))) width',
            averages, c.oid::regclass, least(100, 100 * least(100, greatest(8, 2 ^ 22 / page_bytes)) / pages)))
        FROM CAST(call->>'relation' AS oid) relation,
             LATERAL (SELECT jsonb_agg(attname ORDER BY attnum), string_agg(format(
                          'avg(octet_length(%s)) FILTER (WHERE num_nulls(%I) = 0)',
                          format(CASE WHEN atttypid IN ('text'::regtype, 'bytea'::regtype) THEN '%I' ELSE 'concat(%I)' END, attname), attname), ', ' ORDER BY attnum)
                      FROM jsonb_to_recordset(call->'columns') AS p (attnum int, bq_type text, treatment text) JOIN pg_attribute USING (attnum)
                      WHERE attrelid = relation AND attlen = -1 AND attgenerated <> 'v' AND treatment IS NULL
                        AND bq_type IN ('STRING', 'BYTES', 'JSON')) a (names, averages),
             pg_class c, LATERAL (SELECT greatest(pg_relation_size(c.oid) / current_setting('block_size')::float8, 1)) p (pages),
             LATERAL (SELECT greatest(pg_table_size(c.oid), 1) / pages) b (page_bytes)
        WHERE averages IS NOT NULL AND relkind IN ('r', 'm') AND relispopulated AND relpersistence <> 't'
          AND c.oid IN (SELECT relation UNION SELECT bq_cdc._parts(relation))
        ORDER BY pages DESC LIMIT 1), 'null')
$$;
COMMENT ON FUNCTION bq_cdc._sample_query IS 'Internal: a query for the mean length of each column''s text, in thousandths of a byte';

-- The default prices are those of Google's US multi-region in August 2026, without its free tiers.
CREATE FUNCTION bq_cdc.estimate(
    relation regclass, max_staleness interval DEFAULT NULL, compact_every interval DEFAULT NULL, every interval DEFAULT NULL,
    changes_per_day float8 DEFAULT NULL, write_usd_per_gib float8 DEFAULT 0.025, storage_usd_per_gib_month float8 DEFAULT 0.02,
    query_usd_per_tib float8 DEFAULT 6.25, least_mib_per_table float8 DEFAULT 10)
RETURNS TABLE (way text, write_usd_per_month numeric, storage_usd_per_month numeric, upkeep_usd_per_month numeric,
               first_copy_usd numeric, assumes text)
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    days CONSTANT float8 := 30;
    -- What compaction and retention read of a history's own columns, besides the key.
    own_read CONSTANT float8 := 140;
    facts jsonb := bq_cdc._call('estimate', jsonb_build_object('relation', relation::oid::bigint));
    t bq_cdc.sources := (SELECT s FROM bq_cdc.sources s WHERE s.relation = estimate.relation);
    size record := bq_cdc._row_sizes(relation, facts);
    day record := bq_cdc._traffic(relation);
    least_bytes float8 := least_mib_per_table * 2 ^ 20;
    reconcile_every interval := coalesce((t.polling->'reconcile_every_s')::float8 * interval '1 s', '1 day');
    retained float8 := t.retain_s / 86400.0;
    changes float8;
    present float8;
    own float8 := size.own_changed + size.own_key;
    -- Of a history's rows in a day: their number, and their bytes on the wire and in BigQuery.
    appended record;
    history float8;
    trimming float8;
    share float8;
    -- With soft deletes a base row has a hashed key and two more columns, and a merge also reads the whole base table as its source.
    soft int := coalesce((t.placement->'has_soft_deletes')::boolean::int, 0);
    base_key float8 := CASE soft WHEN 1 THEN 46 ELSE size.own_key END;
BEGIN
    max_staleness := coalesce(max_staleness, nullif((t.placement->>'max_staleness_s')::float8, 0) * interval '1 s', '15 min');
    compact_every := coalesce(compact_every, t.compact_every, '1 day');
    IF least(max_staleness, compact_every, every) < '1 s' THEN
        PERFORM bq_cdc._invalid('interval', 'Each must be a second or more.', 'For example: compact_every => ''1 hour''');
    ELSIF EXISTS (SELECT FROM unnest(ARRAY[coalesce(changes_per_day, 0), write_usd_per_gib, storage_usd_per_gib_month, query_usd_per_tib,
                                           least_mib_per_table]) n WHERE (n BETWEEN 0 AND 1e15) IS NOT TRUE) THEN
        PERFORM bq_cdc._invalid('number', 'A price, and changes_per_day, must be from 0 to 1e15.', 'For example: query_usd_per_tib => 7.5');
    ELSIF size.rows IS NULL THEN
        RAISE 'the size of "%" is not known', relation USING ERRCODE = 'object_not_in_prerequisite_state',
            DETAIL = 'Postgres has no statistics of it.', HINT = 'ANALYZE a foreign table. For a view, estimate the tables that it reads.';
    END IF;
    changes := day.inserts + day.updates + day.deletes;
    IF changes_per_day IS NOT NULL THEN
        SELECT day.inserts * scale AS inserts, CASE WHEN changes > 0 THEN day.updates * scale ELSE changes_per_day END AS updates,
               day.deletes * scale AS deletes, 'given' AS basis
        INTO day FROM (SELECT coalesce(changes_per_day / nullif(changes, 0), 0)) s (scale);
        changes := changes_per_day;
    END IF;
    SELECT whole + keys AS "rows", whole * (size.sent + own) + keys * (size.key_sent + own) AS sent,
           whole * (size.stored + own) + keys * (size.key_stored + own) AS stored
    INTO appended
    FROM (SELECT bool_or(relreplident = 'f')::int FROM pg_class WHERE oid IN (SELECT relation UNION SELECT bq_cdc._parts(relation))) f (is_full),
    LATERAL (SELECT day.inserts + day.updates + is_full * (day.updates + day.deletes), (1 - is_full) * day.deletes) n (whole, keys);
    -- Sizes are those of the middle of the month.
    present := greatest(size.rows + (day.inserts - day.deletes) * days / 2, 0);
    history := size.rows * (size.stored + size.own_copied + size.own_key) + appended.stored * days / 2;
    history := least(history, present * (size.stored + size.own_copied + size.own_key) + appended.stored * retained);
    -- Each job reads the own columns, and rewrites the partitions from before the period.
    trimming := CASE WHEN retained IS NULL THEN 0 ELSE days / least(retained, 1) * greatest(
        history * (own_read + size.own_key) / (size.stored + own) + greatest(history - appended.stored * retained, 0), least_bytes) END;
    share := CASE WHEN t.placement->>'partition' IS NOT NULL
                  THEN coalesce((SELECT (state#>>'{compaction,last,share}')::float8 FROM bq_cdc.table_state WHERE table_id = t.id), 1) END;

    RETURN QUERY
    WITH periods (name, period) AS (
            VALUES ('merge', max_staleness), ('compact', compact_every), ('reconcile', reconcile_every),
                   ('full', coalesce(every, CASE WHEN t.polling->>'capture' = 'full' THEN (t.polling->'every_s')::float8 * interval '1 s' END, '1 hour'))),
         -- How often each comes in a month, and how often it finds a change if those come at random.
         turns AS (SELECT name, period, period_days, days / period_days AS due,
                          days / period_days * (1 - exp(-least(changes * period_days, 50))) AS busy
                   FROM periods, LATERAL (SELECT extract(epoch FROM period)::float8 / 86400) p (period_days)),
         mirror AS (SELECT days * ((day.inserts + day.updates) * size.sent + day.deletes * size.key_sent + changes * 25) AS sent,
                           present * (size.stored + 8) AS stored, size.rows * (size.sent + 17) AS copied),
         ways (rank, name, is_possible, sent, stored, billed, copied, setting) AS (
            SELECT 1, 'mirror', (facts->'has_wal')::boolean AND (facts->'has_key')::boolean, m.sent, m.stored,
                   busy * greatest(m.stored, least_bytes), m.copied, format('max_staleness => %L', period)
            FROM mirror m, turns WHERE name = 'merge'
            UNION ALL
            SELECT 2, 'history', (facts->'has_wal')::boolean, days * appended.sent, history, trimming,
                   size.rows * (size.sent + size.own_copied + size.own_key), NULL
            UNION ALL
            SELECT 3, 'compacted history', (facts->'has_wal')::boolean AND (facts->'has_key')::boolean, days * appended.sent, history + base,
                   trimming + busy * (greatest(tail * (size.stored + own_read + size.own_key), least_bytes)
                                      + greatest(coalesce(share, 1) * (base + (1 - soft) * present * base_key) + coalesce(share, 0) * present * 8 + soft * base, least_bytes)
                                      + CASE WHEN share IS NULL THEN 0 ELSE greatest(tail * (own_read + size.own_key), least_bytes)
                                                                            + greatest(present * (base_key + 8), least_bytes) END),
                   size.rows * (size.sent + size.own_copied + size.own_key), format('compact_every => %L', period)
            -- A job reads whole days of the history.
            FROM turns, LATERAL (SELECT present * (size.stored + base_key + soft * 9), appended.rows * (period_days + 0.5)) s (base, tail)
            WHERE name = 'compact'
            UNION ALL
            SELECT 4, 'polled mirror', facts->>'cursor' IS NOT NULL OR t.polling->>'capture' = 'poll', m.sent, m.stored,
                   (merge.busy + reconcile.due) * greatest(m.stored, least_bytes), m.copied, format('max_staleness => %L', merge.period)
            FROM mirror m, turns merge, turns reconcile WHERE (merge.name, reconcile.name) = ('merge', 'reconcile')
            UNION ALL
            SELECT 5, 'mirror read whole', true, due * present * (size.sent + 17), m.stored, 0, m.copied, format('every => %L', period)
            FROM mirror m, turns WHERE name = 'full')
    SELECT name, bq_cdc._usd(sent / 2 ^ 30 * write_usd_per_gib), bq_cdc._usd(stored / 2 ^ 30 * storage_usd_per_gib_month),
           bq_cdc._usd(billed / 2 ^ 40 * query_usd_per_tib), bq_cdc._usd(copied / 2 ^ 30 * write_usd_per_gib),
           concat_ws(', ', setting, format('%s changes a day (%s)', round(changes::numeric), day.basis))
    FROM ways WHERE is_possible ORDER BY rank;
END $$;
COMMENT ON FUNCTION bq_cdc.estimate IS 'What each way to replicate a table would cost in BigQuery, in the next 30 days; changes nothing';

CREATE FUNCTION bq_cdc._usd(amount float8) RETURNS numeric
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT round(amount::numeric, CASE WHEN amount > 0 THEN greatest(2, 2 - floor(log(amount))::int) ELSE 2 END)
$$;
COMMENT ON FUNCTION bq_cdc._usd IS 'Internal: an amount with its cents, or with three digits if it is smaller';
