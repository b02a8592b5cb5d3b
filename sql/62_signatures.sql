-- add_table, plan, alter_table and add_schema take the options that extension/spec/src/options.rs defines.
--
-- `released` are a function's arguments in release 0.1.0, which keep their places. The other options follow.
-- A dump of that release grants privileges on the signature that the function had then, so that one exists too,
-- without defaults. Postgres could not choose between the two for a call that gives exactly its arguments,
-- were it not for `dataset`, which is text in the one and varchar in the other.
DO $do$
DECLARE
    options CONSTANT jsonb := bq_cdc._json(bq_cdc._definitions_bytes());
    others CONSTANT jsonb := '{"relation": "regclass", "schema": "regnamespace", "include": "text", "exclude": "text",
                               "modes": "jsonb", "reset": "text[]", "old_rows": "text"}';
    table_options CONSTANT text[] := '{columns, exclude_columns, row_filter, mask, dataset, partition_by, cluster_by,
                                       max_staleness, compact_every, capture, cursor_column, key, every, look_back}';
    f record;
    is_whole boolean;
    made record;
BEGIN
    FOR f IN SELECT * FROM (VALUES
        ('add_table', '{relation, write_mode, bq_name, column_types, keep_detached}' || table_options, '{}'::jsonb,
         'void', 'PERFORM %s',
         'Copies a table to BigQuery and keeps it in step, as a mirror or as a history'),
        ('plan', '{relation, write_mode, bq_name, column_types, keep_detached}' || table_options, '{}',
         'SETOF bq_cdc._planned_column', 'RETURN QUERY SELECT * FROM bq_cdc._plan($1, %s)',
         'Shows what add_table would make of each column with these options, and about how much it would send; changes nothing'),
        ('alter_table', '{relation, bq_name, column_types}' || table_options || '{reset}', '{"can_change": true}',
         'void', 'PERFORM %s',
         'Changes the given options of a replicated table, and copies it again only if it must'),
        ('add_schema', '{schema, include, exclude, write_mode, modes, dataset, max_staleness, compact_every, capture,
                         cursor_column, every, look_back}', '{"suits_many": true}',
         'TABLE (table_name text, result text, reason text, hint text)', 'RETURN QUERY SELECT * FROM bq_cdc._schema_report(%s)',
         'Adds a schema''s matching tables, now and as they are created, and says what became of each')
    ) f (name, released, takes, result, body, comment) LOOP
        FOREACH is_whole IN ARRAY '{true, false}'::boolean[] LOOP
            SELECT string_agg(format('%I %s', name, type) || CASE WHEN is_whole AND n > 1 THEN ' DEFAULT NULL' ELSE '' END, ', ' ORDER BY n) AS arguments,
                   string_agg(type, ', ' ORDER BY n) AS types,
                   string_agg(format('%L, $%s%s', name, n, CASE n WHEN 1 THEN '::oid::bigint' END), ', ' ORDER BY n) AS fields
            INTO made
            FROM unnest(f.released || CASE WHEN is_whole THEN 'old_rows'::text || ARRAY(
                     SELECT o->>'name' FROM jsonb_array_elements(options) o WHERE o @> f.takes AND o->>'name' <> ALL (f.released)) END)
                 WITH ORDINALITY a (name, n),
            LATERAL (SELECT CASE WHEN name = 'dataset' AND is_whole THEN 'varchar' ELSE coalesce(
                others->>name, (SELECT o->>'sql_type' FROM jsonb_array_elements(options) o WHERE o->>'name' = name)) END) t (type);
            EXECUTE format('CREATE FUNCTION bq_cdc.%I(%s) RETURNS %s LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS %L',
                           f.name, made.arguments, f.result,
                           format('BEGIN %s; END', format(f.body, format('bq_cdc._call(%L, jsonb_build_object(%s))', f.name, made.fields))));
            EXECUTE format('COMMENT ON FUNCTION bq_cdc.%I(%s) IS %L', f.name, made.types,
                           CASE WHEN is_whole THEN f.comment ELSE 'The same with exactly the arguments of release 0.1.0, which its dumps name' END);
        END LOOP;
    END LOOP;
END $do$;
