-- A row filter is stored as text, which a dump can carry. These keep that text in step with renames.

CREATE FUNCTION bq_cdc._named_objects(source regclass, expression text, attnums jsonb) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
    WITH named AS (
        SELECT kind, o.oid, format('%I.%s', nspname, CASE kind WHEN 'operator' THEN name ELSE quote_ident(name) END) AS name
        FROM (SELECT 'type', oid, typnamespace, typname FROM pg_type
              UNION ALL SELECT 'function', oid, pronamespace, proname FROM pg_proc
              UNION ALL SELECT 'operator', oid, oprnamespace, oprname FROM pg_operator
              UNION ALL SELECT 'collation', oid, collnamespace, collname FROM pg_collation) o (kind, oid, schema, name)
        JOIN pg_namespace n ON n.oid = schema
        WHERE nspname <> 'pg_catalog' AND strpos(expression, quote_ident(nspname) || '.') > 0),
    labels AS (
        SELECT 'label', e.oid, format('''%s''::%s', replace(enumlabel, '''', ''''''), name)
        FROM named JOIN pg_enum e ON e.enumtypid = named.oid AND kind = 'type')
    SELECT coalesce(jsonb_agg(jsonb_build_object('kind', kind, 'oid', oid::bigint, 'name', name, 'column', (
               SELECT jsonb_build_array(source::oid::bigint, attnum)
               FROM pg_attribute JOIN pg_type t ON atttypid IN (t.oid, t.typarray)
               WHERE attrelid = source AND attnums @> to_jsonb(attnum) AND (kind, t.oid, typtype) = ('type', found.oid, 'e')
               ORDER BY attnum LIMIT 1))), '[]')
    FROM (TABLE named UNION ALL TABLE labels) found WHERE strpos(expression, name) > 0
$$;
COMMENT ON FUNCTION bq_cdc._named_objects IS 'Internal: the objects whose present names occur in a row filter';

-- It writes nothing while the names are as they were.
CREATE FUNCTION bq_cdc._follow_filter_names(source regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here bigint := (SELECT system_identifier FROM pg_control_system());
    known jsonb;
    spelled text;
BEGIN
    -- The second look is under the lock.
    FOR look IN 1..2 LOOP
        SELECT bq_cdc._filter(t) INTO known FROM bq_cdc.sources t WHERE relation = source;
        spelled := bq_cdc._json(bq_cdc._filter_text_bytes(convert_to(known::text, 'UTF8'))) #>> '{}';
        -- Its names can no longer be told apart, which stops the table.
        IF known IS NOT NULL AND spelled IS NULL THEN
            RETURN;
        ELSIF (SELECT expression FROM bq_cdc.filter_objects WHERE relation = source AND cluster = here) IS NOT DISTINCT FROM spelled
           -- Migrations drop a function or a type, and make it again.
           AND NOT EXISTS (SELECT FROM jsonb_to_recordset(known->'objects') o (kind text, oid oid)
                           WHERE kind = 'function' AND NOT EXISTS (SELECT FROM pg_proc p WHERE p.oid = o.oid)
                              OR kind = 'type' AND NOT EXISTS (SELECT FROM pg_type t WHERE t.oid = o.oid)) THEN
            RETURN;
        END IF;
        LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE;
    END LOOP;
    UPDATE bq_cdc.sources t
    SET spec = jsonb_set(spec, '{filter}', spec->'filter' || jsonb_build_object('expression', spelled, 'written_with', NULL))
    WHERE relation = source AND spelled <> t.filter->>'expression';
    DELETE FROM bq_cdc.filter_objects WHERE relation = source;
    INSERT INTO bq_cdc.filter_objects
    SELECT source, here, spelled,
           CASE WHEN strpos(spelled, '.') > 0 THEN bq_cdc._named_objects(source, spelled, known->'columns') ELSE '[]' END
    WHERE spelled IS NOT NULL;
END $$;
COMMENT ON FUNCTION bq_cdc._follow_filter_names IS 'Internal: gives a table''s row filter the present names of its objects, and notes their OIDs';
