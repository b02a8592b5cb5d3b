-- Takes over what release 0.1.0 stored: after an upgrade, or from a dump. See extension/spec/src/format_1.rs.

-- After an upgrade, `relation` is an OID. A dump has names.
CREATE FUNCTION bq_cdc._convert_tables() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    old bq_cdc.source_tables;
    is_here boolean;
    name text[];
    converted jsonb;
BEGIN
    FOR old IN DELETE FROM bq_cdc.source_tables RETURNING * LOOP
        is_here := old.relation ~ '^[0-9]+$';
        name := parse_ident(CASE WHEN is_here THEN old.added_as ELSE old.relation END);
        converted := bq_cdc._call('convert_format1', caller => 0, arguments => jsonb_build_object(
            'row', to_jsonb(old) || jsonb_build_object('compact_every_s', extract(epoch FROM old.compact_every)),
            'relation', CASE WHEN is_here THEN old.relation::bigint END, 'schema', name[1], 'name', name[2],
            'columns', ARRAY(SELECT jsonb_build_array(attnum, (parse_ident(anchor))[3])
                             FROM unnest(old.anchors) WITH ORDINALITY a (anchor, attnum)
                             WHERE anchor <> '-' AND anchor NOT LIKE '%."........pg.dropped.%')));
        INSERT INTO bq_cdc.sources (id, spec, binding, added_as, added_by, filter_by, exposures, paused, resyncs, resynced_at,
                                    followed_schema, followed_name)
        VALUES (old.id, converted->'spec', convert_to(converted->>'binding', 'UTF8')::bq_cdc._binding, old.added_as,
                old.added_by, old.filter_by, NULL, old.paused, old.resyncs, old.resynced_at,
                (parse_ident(old.added_as))[1], (parse_ident(old.added_as))[2]);
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._convert_tables IS 'Internal: moves the tables of format 1 to bq_cdc.sources';

CREATE FUNCTION bq_cdc._convert_restored() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM bq_cdc._convert_tables();
    RETURN NULL;
END $$;
COMMENT ON FUNCTION bq_cdc._convert_restored IS 'Internal: has the views show the tables of a dump as soon as they are loaded';

CREATE TRIGGER convert AFTER INSERT ON bq_cdc.source_tables EXECUTE FUNCTION bq_cdc._convert_restored();
ALTER TABLE bq_cdc.source_tables ENABLE ALWAYS TRIGGER convert;

CREATE FUNCTION bq_cdc._unaudited(jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT coalesce(jsonb_agg(c.oid::bigint ORDER BY id), '[]') FROM bq_cdc.sources JOIN pg_class c ON c.oid = relation WHERE exposures IS NULL);
END $$;
COMMENT ON FUNCTION bq_cdc._unaudited IS 'Internal: the converted tables that have not been compared with their relatives';

CREATE FUNCTION bq_cdc._store_audit(audit jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE bq_cdc.sources
    SET spec = audit#>'{table,spec}', binding = convert_to(audit#>>'{table,binding}', 'UTF8')::bq_cdc._binding, exposures = audit->'exposures'
    WHERE id = (audit->'id')::bigint;
    SELECT 'null'::jsonb;
$$;
COMMENT ON FUNCTION bq_cdc._store_audit IS 'Internal: stores what a converted table sends that would now be held back';

-- A restore may have run no trigger, and loads the rules and the grants after the tables. So this comes before any change.
CREATE FUNCTION bq_cdc._convert_format_1() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text;
BEGIN
    IF NOT (EXISTS (SELECT FROM bq_cdc.source_tables) OR EXISTS (SELECT FROM bq_cdc.taken_tables)
            OR EXISTS (SELECT FROM bq_cdc.sources WHERE exposures IS NULL)) THEN
        RETURN;
    END IF;
    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE;
    PERFORM bq_cdc._convert_tables();
    UPDATE bq_cdc.sources t SET rule = k.rule FROM bq_cdc.taken_tables k WHERE k.relation::oid = t.relation;
    PERFORM bq_cdc._mark(ARRAY(SELECT relation::oid FROM bq_cdc.taken_tables WHERE rule IS NULL), 'removed');
    DELETE FROM bq_cdc.taken_tables;
    -- Their children were not sent with them, and must not be before a call has settled what those hide.
    INSERT INTO bq_cdc.catalog_changes
    SELECT clock_timestamp(), t.relation::oid, child, 0, 0, 0, '', '', '', 'a'
    FROM bq_cdc.sources t JOIN pg_class c ON c.oid = t.relation AND c.relkind = 'r', bq_cdc._parts(c.oid) child
    WHERE t.exposures IS NULL AND t.polling IS NULL AND child <> c.oid
      AND (bq_cdc._is_child_left_out(child) OR EXISTS (SELECT FROM bq_cdc._options_of_kin(child) k WHERE k.id <> t.id));
    PERFORM bq_cdc._call('audit_format1', '{}', caller => 0);
    UPDATE bq_cdc.sources SET exposures = '[]' WHERE exposures IS NULL;
    FOR statement IN SELECT * FROM bq_cdc._grants_for_admins() LOOP
        EXECUTE statement;
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._convert_format_1 IS 'Internal: takes over all that release 0.1.0 stored, unless that is done';
