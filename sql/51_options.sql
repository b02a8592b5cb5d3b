-- The checks of a table's options. Nothing here changes anything. Options are a JSON object with
-- the names of add_table's arguments.

CREATE FUNCTION bq_cdc._invalid(option text, detail text, hint text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE 'invalid %', option USING ERRCODE = 'invalid_parameter_value', DETAIL = detail, HINT = hint;
END $$;
COMMENT ON FUNCTION bq_cdc._invalid IS 'Internal: refuses an option';

CREATE FUNCTION bq_cdc._check_dataset(dataset text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT bq_cdc._invalid('BigQuery dataset ' || quote_nullable(left(dataset, 100)),
                           'A dataset name has 1 to 1,024 ASCII letters, digits and underscores.',
                           'Give the name alone, without the project: dataset => ''replica''')
    WHERE (length(dataset) <= 1024 AND dataset ~ '^[A-Za-z0-9_]+$' COLLATE "C") IS NOT TRUE
$$;
COMMENT ON FUNCTION bq_cdc._check_dataset IS 'Internal: refuses a name that no dataset can have';

CREATE FUNCTION bq_cdc._check_layout(write_mode text, dataset text, max_staleness interval, compact_every interval)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM bq_cdc._check_dataset(dataset) WHERE dataset IS NOT NULL;
    IF max_staleness IS NOT NULL AND write_mode = 'append_only' THEN
        PERFORM bq_cdc._invalid('max_staleness for a history',
            'It lets queries on a mirror skip recent changes. A history has none to merge.',
            'Leave it out. For a plain table that trails the history, use compact_every.');
    ELSIF extract(epoch FROM max_staleness) NOT BETWEEN 0 AND 86400 THEN
        PERFORM bq_cdc._invalid('max_staleness ' || quote_literal(max_staleness),
            'It must be between zero and one day.', 'For example: max_staleness => ''15 min''');
    ELSIF compact_every IS NOT NULL AND write_mode = 'current_state' THEN
        PERFORM bq_cdc._invalid('compact_every for a mirror',
            'Compaction merges a history into a plain table, and a mirror keeps no history.',
            'Add write_mode => ''append_only'', or use max_staleness.');
    ELSIF extract(epoch FROM compact_every) NOT BETWEEN 1 AND 31 * 86400 THEN
        PERFORM bq_cdc._invalid('compact_every ' || quote_literal(compact_every),
            'It must be between one second and 31 days.', 'For example: compact_every => ''15 min''');
    END IF;
END $$;
COMMENT ON FUNCTION bq_cdc._check_layout IS 'Internal: checks the options that do not depend on a table''s columns';

CREATE FUNCTION bq_cdc._check_shapes(options jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    o record;
BEGIN
    FOR o IN SELECT * FROM jsonb_each(options) LOOP
        IF o.key IN ('columns', 'exclude_columns', 'cluster_by', 'key', 'reset')
           AND o.value @? 'strict $[*] ? (@.type() != "string")' THEN
            PERFORM bq_cdc._invalid(o.key, 'It must be a list of names, in one dimension and without NULL.',
                                    format('For example: %s => ''{a, b}''', o.key));
        ELSIF o.key IN ('column_types', 'mask')
              AND (jsonb_typeof(o.value) NOT IN ('object', 'null') OR o.value @? 'strict $.* ? (@.type() != "string")') THEN
            PERFORM bq_cdc._invalid(o.key,
                'It must be a JSON object that gives columns'' names '
                    || CASE o.key WHEN 'mask' THEN 'the strings "sha256" or "null".' ELSE 'the names of BigQuery types.' END,
                CASE o.key WHEN 'mask' THEN 'For example: mask => ''{"email": "sha256", "phone": "null"}'''
                           ELSE 'For example: column_types => ''{"ref": "BYTES"}''' END);
        END IF;
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._check_shapes IS 'Internal: refuses lists and objects that hold anything but strings';

CREATE FUNCTION bq_cdc._texts(list jsonb) RETURNS text[]
LANGUAGE sql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp
RETURN ARRAY(SELECT jsonb_array_elements_text(list));
COMMENT ON FUNCTION bq_cdc._texts IS 'Internal: a JSON array of strings as an array';

CREATE FUNCTION bq_cdc._layout_column(option text, name text, facts jsonb, types text[]) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    sent jsonb := (SELECT c FROM jsonb_array_elements(facts->'columns') c WHERE c->>'name' = name LIMIT 1);
BEGIN
    IF sent IS NULL THEN
        RAISE '% names the column %, which is not among those that the table sends', option, quote_literal(left(name, 100))
            USING ERRCODE = 'undefined_column', DETAIL = 'The table does not have it, or it is excluded.',
                  HINT = 'Spell it as Postgres stores it, without quotes.';
    ELSIF facts#>'{selection,hidden}' @> jsonb_build_array(jsonb_build_object('attnum', sent->'attnum', 'treatment', 'null')) THEN
        PERFORM bq_cdc._invalid(option, format('Column "%s" is masked, and will always be NULL.', name), 'Choose another column.');
    ELSIF sent->>'bq_type' <> ALL (types) THEN
        PERFORM bq_cdc._invalid(option,
            format('Column "%s" is %s in BigQuery, which takes only these here: %s.', name, sent->>'bq_type', array_to_string(types, ', ')),
            'Choose another column, or give this one another type with column_types.');
    END IF;
    RETURN sent;
END $$;
COMMENT ON FUNCTION bq_cdc._layout_column IS 'Internal: a column that BigQuery can partition or cluster by';

CREATE FUNCTION bq_cdc._placement(options jsonb, facts jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    partition_by text := options->>'partition_by';
    cluster_by text[] := coalesce(bq_cdc._texts(options->'cluster_by'), '{}');
    parts text[];
    by_column jsonb;
    unit text;
BEGIN
    IF partition_by IS NOT NULL THEN
        -- A column's own name comes first, whatever it looks like.
        IF NOT facts->'columns' @> jsonb_build_array(jsonb_build_object('name', partition_by)) THEN
            parts := regexp_match(partition_by, '^\s*(\w+)\s*\(\s*(.*[^\s])\s*\)\s*$');
        END IF;
        unit := coalesce(nullif(lower(parts[1] COLLATE "C"), 'date'), 'day');
        IF unit NOT IN ('hour', 'day', 'month', 'year') THEN
            PERFORM bq_cdc._invalid('partition_by ' || quote_literal(left(partition_by, 100)),
                'BigQuery partitions by the hour, day, month or year of one column.',
                'For example: partition_by => ''month(created_at)''');
        END IF;
        by_column := bq_cdc._layout_column('partition_by', coalesce(parts[2], partition_by), facts,
            CASE unit WHEN 'hour' THEN '{DATETIME,TIMESTAMP}' ELSE '{DATE,DATETIME,TIMESTAMP}' END::text[]);
    END IF;
    IF cardinality(cluster_by) > 4 OR cardinality(cluster_by) > (SELECT count(DISTINCT c) FROM unnest(cluster_by) c) THEN
        PERFORM bq_cdc._invalid('cluster_by', 'BigQuery clusters by up to four columns, each named once.',
                                'Keep those that queries filter on most, the most selective first.');
    END IF;
    RETURN jsonb_build_object(
        'dataset', options->'dataset',
        'partition', CASE WHEN unit IS NOT NULL THEN jsonb_build_object('attnum', by_column->'attnum', 'granularity', unit) END,
        'cluster', ARRAY(SELECT bq_cdc._layout_column('cluster_by', c, facts,
                                    '{BIGNUMERIC,BOOL,DATE,DATETIME,INT64,NUMERIC,STRING,TIMESTAMP}')->'attnum'
                         FROM unnest(cluster_by) c),
        'max_staleness_s', floor(extract(epoch FROM (options->>'max_staleness')::interval))::bigint);
END $$;
COMMENT ON FUNCTION bq_cdc._placement IS 'Internal: checks where and how a table is to lie in BigQuery, and gives what to store';

CREATE FUNCTION bq_cdc._takes_name(write_mode text, bq_name text, name text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN pg_catalog.starts_with(name, bq_name) AND pg_catalog.substr(name, pg_catalog.length(bq_name) + 1) COLLATE "C" ~
       CASE write_mode WHEN 'append_only' THEN '^(|_current|_versions|_as_of|_compacted)$' ELSE '^($|__g[0-9])' END;
COMMENT ON FUNCTION bq_cdc._takes_name IS 'Internal: whether a table, or an object that comes with it, has this name in BigQuery';

CREATE FUNCTION bq_cdc._clash(relation regclass, write_mode text, bq_name text, dataset text) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object(
        'sqlstate', '42710',
        'detail', CASE WHEN bq_cdc._takes_name(t.write_mode, t.bq_name, $3)
                       THEN format('Table "%s" already has the BigQuery name "%s".', t.table_name, $3)
                       ELSE format('It would also need the BigQuery name "%s", which table "%s" has.', t.bq_name, t.table_name) END,
        'hint', CASE WHEN EXISTS (SELECT FROM bq_cdc.source_tables WHERE relation = $1)
                     THEN 'Give another bq_name or dataset.'
                     ELSE format('Run: SELECT bq_cdc.add_table(%L, write_mode => %L, bq_name => %L);',
                                 $1, $2, replace($3, '__g', '_g') || '_2') END)
    FROM bq_cdc._named t, (SELECT coalesce(min(dataset), '') FROM bq_cdc.destination) d (usual)
    WHERE t.relation <> $1 AND coalesce(t.placement->>'dataset', usual) = coalesce($4, usual)
      AND (bq_cdc._takes_name(t.write_mode, t.bq_name, $3) OR bq_cdc._takes_name($2, $3, t.bq_name))
    ORDER BY t.id LIMIT 1
$$;
COMMENT ON FUNCTION bq_cdc._clash IS 'Internal: the refusal if another table of the dataset has one of the names that this one needs';

CREATE FUNCTION bq_cdc._telltales(relation regclass, facts jsonb) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH clear AS (
        SELECT (c->'attnum')::int AS attnum FROM jsonb_array_elements(facts->'columns') c
        EXCEPT
        SELECT (h->'attnum')::int FROM jsonb_array_elements(facts#>'{selection,hidden}') h
    )
    SELECT coalesce(jsonb_agg(DISTINCT jsonb_build_object(
        'message', format('column "%s" is sent in clear, and is generated from "%s", which is not', g.attname, a.attname),
        'hint', 'If it tells too much, mask or exclude it too.')), '[]')
    FROM pg_attrdef e
    JOIN pg_attribute g ON (g.attrelid, g.attnum) = (e.adrelid, e.adnum)
    -- Before Postgres 15 the column has the dependency, and since then its expression.
    JOIN pg_depend d ON (d.classid, d.objid, d.objsubid) IN (('pg_attrdef'::regclass, e.oid, 0), ('pg_class'::regclass, e.adrelid, e.adnum))
    JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.refobjid, d.refobjsubid)
    WHERE e.adrelid = relation AND d.refclassid = 'pg_class'::regclass AND d.refobjid = relation
      AND g.attnum IN (TABLE clear) AND a.attnum NOT IN (TABLE clear)
$$;
COMMENT ON FUNCTION bq_cdc._telltales IS 'Internal: warnings of generated columns that show something of hidden ones';

-- `kept` holds stored options, as bq_cdc._options gives them, that stand unless `options` names them.
CREATE FUNCTION bq_cdc._describe(
    relation regclass, options jsonb, reader regrole DEFAULT bq_cdc._caller(), kept jsonb DEFAULT '{}'
) RETURNS jsonb LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    write_mode text := coalesce(options->>'write_mode', 'current_state');
    keep_detached boolean := coalesce((options->>'keep_detached')::boolean, false);
    polling jsonb;
    facts jsonb;
BEGIN
    IF relation IS NULL OR write_mode NOT IN ('current_state', 'append_only') OR options->'write_mode' = 'null' THEN
        RAISE '%', CASE WHEN relation IS NULL THEN 'no table was given'
                        ELSE 'invalid write_mode ' || quote_nullable(left(options->>'write_mode', 100)) END USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'add_table takes a table, and current_state (a live mirror) or append_only (a history).',
            HINT = format('Run: SELECT bq_cdc.add_table(%L, write_mode => ''current_state'');',
                          coalesce(relation::text, 'my_table'));
    END IF;
    PERFORM bq_cdc._check_shapes(options);
    options := jsonb_strip_nulls(options);
    PERFORM bq_cdc._check_layout(write_mode, options->>'dataset', (options->>'max_staleness')::interval,
                                 (options->>'compact_every')::interval);
    polling := coalesce(nullif(kept->'polling', 'null'), bq_cdc._polling(
        relation, write_mode, options->>'capture', options->>'cursor_column', bq_cdc._texts(options->'key'),
        (options->>'every')::interval, (options->>'look_back')::interval));
    IF keep_detached AND (polling IS NOT NULL OR (SELECT relkind FROM pg_class WHERE oid = relation) <> 'p') THEN
        RAISE 'table "%" is not %', relation, CASE WHEN polling IS NULL THEN 'partitioned' ELSE 'followed in the WAL' END USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'keep_detached keeps the rows of partitions that are detached or dropped.',
            HINT = format('Run: SELECT bq_cdc.add_table(%L, write_mode => %L);', relation, write_mode);
    END IF;

    facts := bq_cdc._json(bq_cdc._inspect_bytes(relation, convert_to((options || jsonb_build_object(
        'write_mode', write_mode,
        'needs_key', write_mode = 'append_only' AND options ?| '{compact_every,partition_by,cluster_by}',
        'kept', kept || jsonb_build_object('added_by', reader::oid::bigint,
                                           'polled_key', polling->'key', 'polled_cursor', polling->'cursor')))::text, 'UTF8')))
        || jsonb_build_object('write_mode', write_mode, 'keep_detached', keep_detached, 'polling', polling,
                              'compact_every', options->'compact_every');
    IF facts->'refusal' <> 'null' THEN
        RETURN facts;
    END IF;
    facts := facts || jsonb_build_object(
        'placement', bq_cdc._placement(options, facts),
        'refusal', bq_cdc._clash(relation, write_mode, facts->>'bq_name', options->>'dataset'));
    IF options ? 'partition_by' AND write_mode = 'current_state' THEN
        facts := jsonb_insert(facts, '{warnings,0}', jsonb_build_object(
            'message', 'BigQuery streams into a partitioned mirror only dates from ten years back to one year ahead, '
                       'and into 10,000 partitions at most',
            'hint', 'Unless the column keeps within that, use cluster_by. Queries skip partitions only with max_staleness.'));
    END IF;
    RETURN jsonb_set(facts, '{warnings}', facts->'warnings' || bq_cdc._telltales(relation, facts));
END $$;
COMMENT ON FUNCTION bq_cdc._describe IS 'Internal: what would become of a table with these options, or why it is refused';
