-- bq_cdc.plan: what add_table would do. It reads the catalog and the statistics, and no row.

CREATE FUNCTION bq_cdc._estimate(relation regclass)
RETURNS TABLE (name text, "rows" bigint, present float8, width float8, is_analyzed boolean)
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH leaves AS (
            SELECT c.oid, c.relkind, c.reltuples, c.relpages, pg_relation_size(c.oid) AS size,
                   coalesce(pg_relation_size(nullif(c.reltoastrelid, 0)), 0) AS toasted
            FROM pg_class c
            WHERE c.relkind <> 'p' AND c.oid IN (
                SELECT relation UNION
                SELECT part FROM pg_class whole, bq_cdc._parts(relation) part JOIN pg_class p ON p.oid = part AND p.relpersistence <> 't'
                WHERE whole.oid = relation AND whole.relkind <> 'v')),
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

CREATE FUNCTION bq_cdc._plan_columns(relation regclass, facts jsonb)
RETURNS SETOF bq_cdc._planned_column LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT a.attname::text, p.bq_name, p.bq_type,
           nullif(concat_ws(E'\n',
               CASE WHEN p.is_key THEN 'key' END,
               CASE WHEN a.attname = facts->>'cursor' THEN 'cursor' END,
               CASE WHEN p.attnum IS NULL THEN 'excluded' ELSE p.treatment END), ''),
           CASE WHEN p.treatment IS NULL THEN nullif(array_to_string(p.may_flag, E'\n'), '') END,
           n.rows,
           -- By the sizes that BigQuery bills for.
           CASE WHEN p.attnum IS NULL OR p.treatment = 'null' THEN 0 * n.rows ELSE round(n.rows * coalesce(e.present, 0) * CASE
               WHEN p.treatment = 'sha256' THEN 2 + 64
               WHEN a.atttypid = 'uuid'::regtype AND p.bq_type = 'STRING' THEN 2 + 36
               WHEN p.bq_type ~ '^(STRING|BYTES|JSON|ARRAY|INTERVAL|GEOGRAPHY)' THEN coalesce(2 + (facts->'widths'->>a.attname)::float8, 1 + e.width, 1)
               ELSE coalesce(('{"BOOL": 1, "NUMERIC": 16, "BIGNUMERIC": 32}'::jsonb->p.bq_type)::int, 8) END)::bigint END
    FROM pg_attribute a
    LEFT JOIN jsonb_to_recordset(facts->'columns')
        AS p (attnum int, bq_name text, bq_type text, may_flag text[], is_key boolean, treatment text) USING (attnum)
    LEFT JOIN bq_cdc._estimate(relation) e ON e.name = a.attname,
    -- A partitioned table without partitions has no statistics, and no rows.
    LATERAL (SELECT CASE WHEN e.name IS NULL THEN 0 ELSE e.rows END) AS n ("rows")
    WHERE a.attrelid = relation AND a.attnum > 0 AND NOT a.attisdropped
    ORDER BY a.attnum
$$;
COMMENT ON FUNCTION bq_cdc._plan_columns IS 'Internal: the rows of bq_cdc.plan for a table as described';

-- The sizes of bq_cdc's own columns are those of sidecar/core/src/encode/own.rs, on the wire and as BigQuery bills them.
CREATE FUNCTION bq_cdc._row_sizes(relation regclass, facts jsonb,
    OUT "rows" float8, OUT stored float8, OUT sent float8, OUT key_stored float8, OUT key_sent float8, OUT own_key float8,
    OUT own_copied float8, OUT own_changed float8)
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH sized AS (
        SELECT c.rows, c.note ~ '^key' AS is_key, per_row AS bytes,
               -- An integer takes a byte for each seven bits, and a decimal or a civil time goes as text.
               CASE WHEN bq_type = 'INT64' THEN per_row / 8 * (1 + ceil(coalesce(digits, 4) * 0.43))
                    WHEN bq_type ~ 'NUMERIC' THEN per_row / CASE bq_type WHEN 'NUMERIC' THEN 16 ELSE 32 END * (2 + coalesce(digits, 8))
                    ELSE per_row * coalesce(('{"BOOL": 2, "DATE": 0.5, "TIMESTAMP": 1.125, "FLOAT64": 1.125, "DATETIME": 3.5, "TIME": 2.125}'::jsonb
                                           ->bq_type)::float8, 1) END AS wire,
               CASE WHEN attlen > 0 AND c.note IS DISTINCT FROM E'key\nsha256' THEN attlen ELSE per_row - 2 END AS cell
        FROM bq_cdc._plan_columns(relation, facts) c JOIN pg_attribute a ON (attrelid, attname) = (relation, c.name::name),
        LATERAL (SELECT coalesce(c.bytes::float8 / nullif(c.rows, 0), 0)) b (per_row),
        LATERAL (SELECT CASE WHEN bq_type ~ '^INT64|NUMERIC' THEN (
                     SELECT avg(length(value)) FROM pg_statistic s JOIN pg_attribute p ON (p.attrelid, p.attnum) = (starelid, staattnum),
                            unnest(stavalues1::text::text[] || stavalues2::text::text[]) value
                     WHERE p.attname = a.attname AND starelid IN (SELECT relation UNION SELECT bq_cdc._parts(relation))) END) d (digits))
    SELECT max(sized.rows), sum(bytes), sum(wire), coalesce(sum(bytes) FILTER (WHERE is_key), 0), coalesce(sum(wire) FILTER (WHERE is_key), 0),
           coalesce(6 + sum(2 * cell + 1) FILTER (WHERE is_key), 0), 240, 195
    FROM sized
$$;
COMMENT ON FUNCTION bq_cdc._row_sizes IS 'Internal: a table''s rows, and the bytes of one: in BigQuery and on the wire, of its key, and what a history adds';

CREATE FUNCTION bq_cdc._plan_in_bigquery(relation regclass, facts jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    place jsonb := facts->'place';
    hours numeric;
    finding record;
BEGIN
    IF facts#>>'{partition,granularity}' = 'hour' THEN
        SELECT extract(epoch FROM max(bound) - min(bound)) / 3600 INTO hours
        FROM pg_statistic s JOIN pg_attribute a ON (a.attrelid, a.attnum) = (s.starelid, s.staattnum),
             unnest(s.stavalues1::text::text[] || s.stavalues2::text::text[]) value, CAST(value AS timestamptz) bound
        WHERE a.attrelid = relation AND a.attnum = (facts#>'{partition,attnum}')::int
          AND a.atttypid IN ('timestamp'::regtype, 'timestamptz'::regtype) AND isfinite(bound);
        IF hours > 10000 THEN
            RAISE WARNING 'table "%" spans more hours than BigQuery allows partitions', relation
                USING DETAIL = 'It would get larger partitions than partition_by asks for.', HINT = 'Partition it by day or by month.';
        END IF;
    END IF;
    IF place->>'project' = '' THEN
        RETURN;
    END IF;
    place := place || jsonb_build_object('table_name', relation::text, 'source', bq_cdc._source_label(place->>'added_as'));
    FOR finding IN SELECT * FROM bq_cdc._ask_sidecar(jsonb_build_array(place), true) WHERE status <> 'ok' AND name <> 'expiry' LOOP
        IF (finding.name, finding.status) = ('names', 'error') THEN
            RAISE WARNING '%', finding.detail USING HINT = finding.fix;
        ELSIF finding.name = 'names' OR finding.status = 'error' THEN
            RAISE NOTICE 'BigQuery was not asked whether its name is free: %', finding.detail USING HINT = finding.fix;
        END IF;
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._plan_in_bigquery IS 'Internal: warns of a name that is taken in BigQuery, and of too many partitions';

CREATE FUNCTION bq_cdc._plan(relation regclass, facts jsonb) RETURNS SETOF bq_cdc._planned_column
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    planned bq_cdc._planned_column[] := ARRAY(SELECT c FROM bq_cdc._plan_columns(relation, facts) c);
    total record;
BEGIN
    SELECT max(c.rows) AS "rows", sum(c.bytes) AS bytes, (SELECT bool_and(is_analyzed) FROM bq_cdc._estimate(relation)) AS is_analyzed
    INTO total FROM unnest(planned) c;
    IF facts#>>'{place,write_mode}' = 'append_only' THEN
        total.bytes := total.bytes + (SELECT round("rows" * (own_copied + own_key)) FROM bq_cdc._row_sizes(relation, facts));
    END IF;
    IF facts->'refusal' <> 'null' THEN
        RAISE WARNING 'add_table would refuse table "%"', relation USING DETAIL = facts#>>'{refusal,detail}', HINT = facts#>>'{refusal,hint}';
    ELSE
        PERFORM bq_cdc._plan_in_bigquery(relation, facts);
        RAISE NOTICE '"%" would become the % "%"', relation,
                     CASE facts#>>'{place,write_mode}' WHEN 'append_only' THEN 'history' ELSE 'mirror' END,
                     concat_ws('.', nullif(facts#>>'{place,dataset}', ''), facts#>>'{place,bq_name}')
            USING DETAIL = concat_ws(' ',
                coalesce('About ' || total.rows || ' rows and ' || pg_size_pretty(total.bytes)
                             || CASE WHEN (facts->'has_filter')::boolean THEN ', before row_filter.' ELSE '.' END,
                         'Its size is not known.'),
                CASE WHEN NOT total.is_analyzed AND total.rows IS NOT NULL THEN 'ANALYZE would improve the estimate.' END,
                CASE WHEN (facts->'is_replicated')::boolean THEN 'It is replicated already, and bq_cdc.options shows how.' END);
    END IF;
    RETURN QUERY SELECT * FROM unnest(planned);
END $$;
COMMENT ON FUNCTION bq_cdc._plan IS 'Internal: the rows and the notice of bq_cdc.plan';
