-- The public functions for tables, schemas and the whole configuration. Their work is in extension/src/api/configure.

CREATE FUNCTION bq_cdc._remove_table(relation regclass, name text, path name[], drop_data boolean, force boolean) RETURNS void
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM bq_cdc._call('remove_table', jsonb_build_object(
        'relation', relation::oid::bigint, 'name', coalesce(relation::text, name), 'path', path, 'drop_data', drop_data, 'force', force));
END $$;
COMMENT ON FUNCTION bq_cdc._remove_table IS 'Internal: removes a table, or a dropped one of this name';

CREATE FUNCTION bq_cdc.remove_table(relation regclass, drop_data boolean DEFAULT false) RETURNS void
LANGUAGE sql RETURN bq_cdc._remove_table(relation, NULL, NULL, drop_data, false);
COMMENT ON FUNCTION bq_cdc.remove_table(regclass, boolean) IS
    'Stops replicating a table once BigQuery has what was committed before; its data in BigQuery stays, unless drop_data is true';

-- Apart from the one above, which dumps of release 0.1.0 name, and which Postgres could not tell from one of the same types.
CREATE FUNCTION bq_cdc.remove_table(relation oid, drop_data boolean DEFAULT false, force boolean DEFAULT false) RETURNS void
LANGUAGE sql RETURN bq_cdc._remove_table(relation, NULL, NULL, drop_data, force);
COMMENT ON FUNCTION bq_cdc.remove_table(oid, boolean, boolean) IS 'The same; force gives up the changes that BigQuery does not have yet';

-- A name is looked up in the caller's search path. A dropped table has no regclass.
CREATE FUNCTION bq_cdc.remove_table(relation text, drop_data boolean DEFAULT false, force boolean DEFAULT false) RETURNS void
LANGUAGE sql RETURN bq_cdc._remove_table(
    CASE WHEN relation ~ '^[0-9]+$' THEN relation::oid::regclass ELSE pg_catalog.to_regclass(relation) END,
    relation, pg_catalog.current_schemas(false), drop_data, force);
COMMENT ON FUNCTION bq_cdc.remove_table(text, boolean, boolean) IS 'The same by name, which also finds a table that has been dropped';

-- Volatile, so that it sees what the call in its argument has stored.
CREATE FUNCTION bq_cdc._schema_report(answer jsonb) RETURNS TABLE (table_name text, result text, reason text, hint text)
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off SET quote_all_identifiers = off AS $$
    WITH outcomes AS (SELECT * FROM jsonb_to_recordset(answer->'outcomes') AS o (table_name text, action text, detail text))
    SELECT * FROM (
        SELECT table_name, action, CASE action WHEN 'altered' THEN 'It hides what the rule hides.' ELSE detail END, r.hint
        FROM outcomes LEFT JOIN bq_cdc.refusals r ON r.relation::text = table_name AND action = 'refused'
        UNION ALL
        SELECT m.relation::text, 'skipped', why.reason, why.hint
        FROM bq_cdc._matches m
        LEFT JOIN bq_cdc.sources t ON t.relation = m.relation
        LEFT JOIN bq_cdc.left_out l ON l.relation = m.relation,
        LATERAL (SELECT format('It is replicated already, as %s.', t.write_mode), NULL WHERE t.id IS NOT NULL
                 UNION ALL
                 SELECT CASE WHEN is_partition THEN format('It is a partition of %s, which is not replicated.', pg_partition_root(m.relation))
                             WHEN l.standing = 'removed' THEN 'It was removed with remove_table.'
                             ELSE 'A rule excludes it or has excluded it, or the table that it comes from.' END,
                        format('No rule adds %s. To send it, name it in bq_cdc.add_table.', coalesce(pg_partition_root(m.relation), m.relation))
                 WHERE t.id IS NULL AND NOT EXISTS (
                     SELECT FROM bq_cdc.sources WHERE relation IN (SELECT pg_partition_ancestors(m.relation)))) why (reason, hint)
        WHERE m.rule = (answer->'rule')::bigint AND m.relation::text NOT IN (SELECT table_name FROM outcomes)
    ) r (table_name, result, reason, hint)
    -- What needs attention comes last, where it stays on the screen.
    ORDER BY array_position('{added,skipped,altered,removed,refused}'::text[], result), 1
$$;
COMMENT ON FUNCTION bq_cdc._schema_report IS 'Internal: the rows of bq_cdc.add_schema';

CREATE FUNCTION bq_cdc.remove_schema(schema regnamespace, include text DEFAULT NULL, keep_tables boolean DEFAULT false)
RETURNS TABLE (table_name text)
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    included text[] := CASE WHEN include IS NOT NULL THEN bq_cdc._texts(bq_cdc._call('patterns', jsonb_build_object('include', include))) END;
    rules bigint[];
    taken record;
BEGIN
    PERFORM bq_cdc._begin_change('null');
    rules := ARRAY(SELECT r.id FROM bq_cdc._rules r WHERE r.namespace = schema AND r.include = coalesce(included, r.include));
    IF rules = '{}' THEN
        RAISE 'bq_cdc does not follow schema %', concat_ws(' with include => ', coalesce('"' || schema || '"', 'NULL'),
                                                           quote_literal(include)) USING
            ERRCODE = 'undefined_object',
            DETAIL = 'It has not been added in this way, or has been removed.',
            HINT = 'To list the followed schemas, run: TABLE bq_cdc.schemas;';
    END IF;
    FOR taken IN SELECT t.id, t.relation, t.table_name AS name FROM bq_cdc._named t
                 WHERE t.rule = ANY (rules) AND keep_tables IS NOT TRUE ORDER BY t.table_name COLLATE "C" LOOP
        PERFORM bq_cdc._id(taken.relation) WHERE taken.relation IS NOT NULL;
        PERFORM bq_cdc._remove(jsonb_build_object('id', taken.id, 'standing', 'released', 'drop_data', false));
        table_name := taken.name;
        RETURN NEXT;
    END LOOP;
    PERFORM bq_cdc._drop_rule(to_jsonb(id)) FROM unnest(rules) id;
    PERFORM bq_cdc._stop_at_commit();
END $$;
COMMENT ON FUNCTION bq_cdc.remove_schema IS 'Stops following a schema, and removes the tables that add_schema added; their data in BigQuery stays';

CREATE FUNCTION bq_cdc.export_config() RETURNS jsonb
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN bq_cdc._call('export_config', '{}');
END $$;
COMMENT ON FUNCTION bq_cdc.export_config IS 'The tables and the rules as one document, by name and with nothing of this environment';

CREATE FUNCTION bq_cdc.apply_config(config jsonb, dry_run boolean DEFAULT false)
RETURNS TABLE (table_name text, action text, copied_again boolean, revealed text[], detail text)
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT o.table_name, o.action, o.copied_again, o.revealed, o.detail
    FROM jsonb_to_recordset(bq_cdc._call('apply_config', jsonb_build_object('config', config, 'dry_run', dry_run)))
        AS o (table_name text, action text, copied_again boolean, revealed text[], detail text);
END $$;
COMMENT ON FUNCTION bq_cdc.apply_config IS 'Makes the tables and the rules those of a document, and says what is done to each table';
