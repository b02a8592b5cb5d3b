-- bq_cdc.plan: what add_table would do. It reads the catalog and the statistics, and no row.

CREATE FUNCTION bq_cdc._plan_bytes(columns bytea) RETURNS bytea
LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'plan_wrapper';
COMMENT ON FUNCTION bq_cdc._plan_bytes IS 'Internal: the columns'' names in BigQuery, and why their values could be flagged';

CREATE FUNCTION bq_cdc._estimate(relation regclass)
RETURNS TABLE (name text, "rows" bigint, present float8, width float8, is_analyzed boolean)
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH leaves AS (
            SELECT c.oid, c.relkind, c.reltuples, c.relpages, pg_relation_size(c.oid) AS size,
                   coalesce(pg_relation_size(nullif(c.reltoastrelid, 0)), 0) AS toasted
            FROM pg_class c
            WHERE c.relkind <> 'p' AND c.oid IN (SELECT relation UNION SELECT relid FROM pg_partition_tree(relation))),
         cells AS (
            SELECT l.oid, a.attname, a.attlen = -1 AS can_toast, 1 - coalesce(s.stanullfrac, 0) AS present,
                   coalesce(s.stawidth, nullif(greatest(a.attlen, 0), 0), 32) AS width, s.starelid IS NOT NULL AS is_analyzed
            FROM leaves l JOIN pg_attribute a ON a.attrelid = l.oid AND a.attnum > 0 AND NOT a.attisdropped
            LEFT JOIN pg_statistic s ON (s.starelid, s.staattnum, s.stainherit) = (l.oid, a.attnum, false)),
         counted AS (
            SELECT l.*, c.toastable, CASE
                WHEN relkind IN ('v', 'f') THEN CASE WHEN reltuples >= 0 THEN reltuples END
                -- As the planner does: the last known density, at the present size.
                WHEN relpages > 0 AND reltuples >= 0 THEN reltuples / relpages * size / current_setting('block_size')::int
                ELSE coalesce(nullif(pg_stat_get_live_tuples(l.oid), 0), size / (28 + c.width)) END::float8 AS n
            FROM leaves l JOIN (SELECT oid, sum(width) AS width, sum(width) FILTER (WHERE can_toast) AS toastable
                                FROM cells GROUP BY oid) c USING (oid))
    SELECT attname::text, round(sum(n))::bigint, sum(n * present) / nullif(sum(n), 0),
           -- The statistics see only the pointer of a TOASTed value.
           sum(n * present * width + CASE WHEN can_toast THEN toasted * width / nullif(toastable, 0) ELSE 0 END)
               / nullif(sum(n * present), 0),
           bool_and(is_analyzed OR n = 0)
    FROM cells JOIN counted USING (oid) GROUP BY attname
$$;
COMMENT ON FUNCTION bq_cdc._estimate IS 'Internal: a table''s rows, and for each column the share that is not NULL and its bytes';

CREATE TYPE bq_cdc._planned_column AS (
    name text, bq_name text, bq_type text, note text, may_flag text, "rows" bigint, bytes bigint
);
COMMENT ON TYPE bq_cdc._planned_column IS 'Internal: a row of bq_cdc.plan';

CREATE FUNCTION bq_cdc._plan_columns(relation regclass, facts jsonb, suggested_cursor text)
RETURNS SETOF bq_cdc._planned_column LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT a.attname::text, p.bq_name, p.bq_type,
           nullif(concat_ws(E'\n',
               CASE WHEN facts->'key' @> to_jsonb(a.attnum) THEN 'key' END,
               CASE WHEN facts#>'{polling,cursor}' = to_jsonb(a.attnum) OR a.attname = suggested_cursor THEN 'cursor' END,
               CASE WHEN p.attnum IS NULL THEN 'excluded' ELSE h.treatment END), ''),
           CASE WHEN h.treatment IS NULL THEN nullif(array_to_string(p.may_flag, E'\n'), '') END,
           n.rows,
           -- By the sizes that BigQuery bills for.
           CASE WHEN p.attnum IS NULL OR h.treatment = 'null' THEN 0 * n.rows ELSE round(n.rows * coalesce(e.present, 0) * CASE
               WHEN h.treatment = 'sha256' THEN 2 + 64
               WHEN a.atttypid = 'uuid'::regtype AND p.bq_type = 'STRING' THEN 2 + 36
               WHEN p.bq_type IN ('STRING', 'BYTES', 'JSON') THEN 1 + coalesce(e.width, 0)
               ELSE coalesce(('{"BOOL": 1, "NUMERIC": 16, "BIGNUMERIC": 32}'::jsonb->p.bq_type)::int, 8) END)::bigint END
    FROM pg_attribute a
    LEFT JOIN jsonb_to_recordset(bq_cdc._json(bq_cdc._plan_bytes(convert_to(facts->>'columns', 'UTF8'))))
        AS p (attnum int, bq_name text, bq_type text, may_flag text[]) USING (attnum)
    LEFT JOIN jsonb_to_recordset(facts#>'{selection,hidden}') AS h (attnum int, treatment text) USING (attnum)
    LEFT JOIN bq_cdc._estimate(relation) e ON e.name = a.attname,
    -- A partitioned table without partitions has no statistics, and no rows.
    LATERAL (SELECT CASE WHEN e.name IS NULL THEN 0 ELSE e.rows END) AS n ("rows")
    WHERE a.attrelid = relation AND a.attnum > 0 AND NOT a.attisdropped
    ORDER BY a.attnum
$$;
COMMENT ON FUNCTION bq_cdc._plan_columns IS 'Internal: the rows of bq_cdc.plan for a table as described';

-- The options under which a source without WAL could be added.
CREATE FUNCTION bq_cdc._propose_capture(relation regclass, options jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    suggested text := coalesce(options->>'cursor_column', bq_cdc._suggest_cursor(relation));
    has_key boolean := options->>'key' IS NOT NULL OR bq_cdc._unique_key(relation, never_null => false) IS NOT NULL;
    in_full text := format('SELECT bq_cdc.add_table(%L, capture => ''full'', every => ''1 hour'');', relation);
BEGIN
    IF suggested IS NULL THEN
        RAISE NOTICE 'no column of "%" looks like a cursor', relation USING
            DETAIL = 'Without the WAL, changes are found by a timestamp that every write sets, or by reading everything again.',
            HINT = 'Run: ' || in_full;
    ELSE
        RAISE NOTICE '"%" can be polled by the cursor "%"', relation, suggested USING
            DETAIL = 'To see deletes too, have it read whole each time: ' || in_full,
            HINT = format('Run: SELECT bq_cdc.add_table(%L, capture => ''poll'', cursor_column => %L%s);', relation, suggested,
                          CASE WHEN options->>'key' IS NOT NULL THEN format(', key => %L', bq_cdc._texts(options->'key'))
                               WHEN NOT has_key THEN ', key => ''{the columns that identify a row}''' END);
    END IF;
    RETURN CASE WHEN suggested IS NOT NULL AND has_key THEN options || jsonb_build_object('capture', 'poll', 'cursor_column', suggested)
                ELSE options - '{cursor_column,look_back}'::text[] || '{"capture": "full"}' END
           || jsonb_build_object('write_mode', 'current_state', 'compact_every', NULL, 'suggested', suggested);
END $$;
COMMENT ON FUNCTION bq_cdc._propose_capture IS 'Internal: says how a source without WAL could be added, and gives those options';

CREATE FUNCTION bq_cdc.plan(
    relation regclass,
    write_mode text DEFAULT 'current_state',
    bq_name text DEFAULT NULL,
    column_types jsonb DEFAULT '{}',
    keep_detached boolean DEFAULT false,
    columns text[] DEFAULT NULL,
    exclude_columns text[] DEFAULT NULL,
    row_filter text DEFAULT NULL,
    mask jsonb DEFAULT NULL,
    dataset text DEFAULT NULL,
    partition_by text DEFAULT NULL,
    cluster_by text[] DEFAULT NULL,
    max_staleness interval DEFAULT NULL,
    compact_every interval DEFAULT NULL,
    capture text DEFAULT 'wal',
    cursor_column text DEFAULT NULL,
    key text[] DEFAULT NULL,
    every interval DEFAULT NULL,
    look_back interval DEFAULT NULL
) RETURNS SETOF bq_cdc._planned_column LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    options jsonb := jsonb_build_object(
        'write_mode', write_mode, 'bq_name', bq_name, 'column_types', column_types,
        'keep_detached', keep_detached, 'columns', columns, 'exclude_columns', exclude_columns, 'row_filter', row_filter,
        'mask', mask, 'dataset', dataset, 'partition_by', partition_by, 'cluster_by', cluster_by,
        'max_staleness', max_staleness, 'compact_every', compact_every, 'capture', capture,
        'cursor_column', cursor_column, 'key', key, 'every', every, 'look_back', look_back);
    has_wal boolean := (SELECT relkind NOT IN ('v', 'm', 'f') AND relpersistence <> 'u' FROM pg_class WHERE oid = relation);
    suggested text;
    facts jsonb;
    refusal jsonb;
    planned bq_cdc._planned_column[];
    total record;
BEGIN
    IF coalesce(capture, 'wal') = 'wal' AND NOT has_wal OR capture = 'poll' AND cursor_column IS NULL AND relation IS NOT NULL THEN
        options := bq_cdc._propose_capture(relation, options);
        suggested := options->>'suggested';
    END IF;
    facts := bq_cdc._describe(relation, options - 'suggested');
    refusal := nullif(facts->'refusal', 'null');
    -- A table that is refused only for its key still has columns to show.
    IF refusal IS NOT NULL AND facts->'columns' = '[]' AND write_mode = 'current_state' AND facts->'polling' = 'null' THEN
        facts := bq_cdc._describe(relation, options - '{max_staleness,partition_by,cluster_by}'::text[] || '{"write_mode": "append_only"}');
    END IF;
    IF refusal IS NOT NULL AND (facts->'columns' = '[]' OR refusal->>'sqlstate' = '42501') THEN
        RAISE 'cannot replicate table "%"', relation USING
            ERRCODE = refusal->>'sqlstate', DETAIL = refusal->>'detail', HINT = refusal->>'hint';
    END IF;
    PERFORM bq_cdc._warn(facts);

    planned := ARRAY(SELECT c FROM bq_cdc._plan_columns(relation, facts, suggested) c);
    SELECT max(c.rows) AS "rows", sum(c.bytes) AS bytes, (SELECT bool_and(is_analyzed) FROM bq_cdc._estimate(relation)) AS is_analyzed
    INTO total FROM unnest(planned) c;
    IF refusal IS NOT NULL THEN
        RAISE WARNING 'add_table would refuse table "%"', relation USING DETAIL = refusal->>'detail', HINT = refusal->>'hint';
    ELSE
        RAISE NOTICE '"%" would become the % "%"', relation,
                     CASE facts->>'write_mode' WHEN 'append_only' THEN 'history' ELSE 'mirror' END,
                     concat_ws('.', coalesce(dataset, (SELECT d.dataset FROM bq_cdc.destination d)), facts->>'bq_name')
            USING DETAIL = concat_ws(' ',
                coalesce('About ' || total.rows || ' rows and ' || pg_size_pretty(total.bytes)
                             || CASE WHEN row_filter IS NULL THEN '.' ELSE ', before row_filter.' END,
                         'Its size is not known.'),
                CASE WHEN NOT total.is_analyzed AND total.rows IS NOT NULL THEN 'ANALYZE would improve the estimate.' END,
                (SELECT 'It is replicated already, and bq_cdc.columns shows how.' FROM bq_cdc.source_tables t WHERE t.relation = relation));
    END IF;
    RETURN QUERY SELECT * FROM unnest(planned);
END $$;
COMMENT ON FUNCTION bq_cdc.plan IS 'Shows what add_table would make of each column with these options, and about how much it would send; changes nothing';
