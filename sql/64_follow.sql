-- The recorder's round over the names of tables and columns, the followed schemas and the row filters.

CREATE VIEW bq_cdc._superseded AS
SELECT t.id, 'removed' AS standing, format('It became a partition of %s, which is replicated.', root.relation) AS why
FROM bq_cdc.sources t
JOIN pg_catalog.pg_class c ON c.oid = t.relation AND c.relispartition
JOIN bq_cdc.sources root ON root.relation = pg_partition_root(c.oid)
WHERE t.rule IS NOT NULL
UNION ALL
-- Its rule then adds it anew, and it inherits from the other.
SELECT t.id, 'released', 'It took the name of a table that hides something.'
FROM (SELECT id, relation FROM bq_cdc.sources t
      WHERE rule IS NOT NULL
        AND EXISTS (SELECT FROM bq_cdc.catalog_changes WHERE relation = t.relation::oid AND kind = 'n' AND at >= t.added_at) OFFSET 0) t
JOIN pg_catalog.pg_class c ON c.oid = t.relation JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE EXISTS (SELECT FROM bq_cdc._entries e
              WHERE e.id <> t.id AND is_restricted AND (e.id IN (SELECT bq_cdc._namesakes(nspname, relname))
                                                     OR e.relation::oid IN (SELECT bearer FROM bq_cdc._former_bearers(c.oid))));
COMMENT ON VIEW bq_cdc._superseded IS 'Internal: tables that a rule added, and that must not go on as they are';

CREATE VIEW bq_cdc._coming AS
SELECT relation FROM bq_cdc._candidates WHERE is_new
UNION ALL
SELECT relation FROM bq_cdc._superseded JOIN bq_cdc.sources USING (id) WHERE standing = 'released';
COMMENT ON VIEW bq_cdc._coming IS 'Internal: the tables that the recorder is about to try';

-- `retry` tries the refused tables again although they look the same: a role may have gained a right, or a name become free.
CREATE FUNCTION bq_cdc._follow_schemas(retry boolean) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = error AS $$
DECLARE
    old record;
BEGIN
    IF NOT EXISTS (SELECT FROM bq_cdc.watched_schemas) THEN
        RETURN 'false';
    ELSIF NOT (retry OR EXISTS (SELECT FROM bq_cdc._unclaimed WHERE is_new) OR EXISTS (SELECT FROM bq_cdc._superseded)) THEN
        RETURN 'false';
    END IF;
    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE NOWAIT;

    FOR old IN SELECT id, include FROM bq_cdc._rules WHERE nspname IS NULL LOOP
        PERFORM bq_cdc._drop_rule(to_jsonb(old.id)), bq_cdc._log(jsonb_build_object('event', 'schema_dropped', 'detail',
            format('A followed schema was dropped, and its rule for %s with it.', array_to_string(old.include, ', '))));
    END LOOP;
    FOR old IN SELECT DISTINCT ON (id) * FROM bq_cdc._superseded ORDER BY id, standing DESC LOOP
        PERFORM bq_cdc._log(jsonb_build_object('table', old.id, 'event', 'table_removed', 'detail', old.why));
        PERFORM bq_cdc._remove(to_jsonb(old) || jsonb_build_object('drop_data', false, 'force', old.standing = 'released')), bq_cdc._wake_at_commit();
    END LOOP;
    PERFORM bq_cdc._log(jsonb_build_object('table', id, 'event', 'table_excluded', 'detail',
                'A rule excludes it or has excluded it, or the table that it comes from. It stays out until add_table names it.'))
    FROM bq_cdc._mark(ARRAY(SELECT relation::oid FROM bq_cdc._unclaimed EXCEPT SELECT relation FROM bq_cdc._candidates), 'excluded') id;
    DELETE FROM bq_cdc.refusals WHERE relation NOT IN (SELECT relation FROM bq_cdc._unclaimed);
    RETURN bq_cdc._call('follow', jsonb_build_object('retry', retry), caller => 0);
END $$;
COMMENT ON FUNCTION bq_cdc._follow_schemas IS 'Internal: adds the new tables of followed schemas; true if more are waiting';

CREATE FUNCTION bq_cdc._bequeath_dropped() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    dropped oid;
BEGIN
    FOR dropped IN UPDATE bq_cdc.catalog_changes SET origin = 1 WHERE kind = 'd' AND origin = 0 RETURNING relation LOOP
        PERFORM bq_cdc._bequeath(dropped, added_as) FROM bq_cdc._options_of_kin(dropped);
        PERFORM bq_cdc._mark(ARRAY(
            SELECT heir FROM bq_cdc._heirs(dropped) heir
            WHERE CASE WHEN EXISTS (SELECT FROM pg_class WHERE oid = heir) THEN bq_cdc._is_excluded(heir) END), 'excluded');
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._bequeath_dropped IS 'Internal: notes the heirs of the tables that were dropped since the last call';

-- It writes nothing while there is nothing to forget.
CREATE FUNCTION bq_cdc._forget_dropped() RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM bq_cdc.left_out l
    WHERE (standing = 'released' OR NOT EXISTS (SELECT FROM pg_class WHERE oid = l.relation)) AND places = '[]' AND NOT is_restricted
      AND NOT EXISTS (SELECT FROM bq_cdc.errands WHERE relation = l.relation::oid)
      AND (standing <> 'excluded' OR NOT EXISTS (SELECT FROM bq_cdc.catalog_changes WHERE relation = l.relation::oid AND kind = 'n')
           AND EXISTS (SELECT FROM bq_cdc._rules WHERE nspname = l.bound_schema::name AND l.bound_name LIKE ANY (include)
                                                   AND bq_cdc._is_among(l.bound_name::name, loose_exclude)));
    -- What a table hid has passed to the one that took its name. So of those that were then dropped, the last ten are enough.
    DELETE FROM bq_cdc.left_out l
    USING (SELECT id, row_number() OVER (PARTITION BY c.schema, c.name ORDER BY id DESC)
           FROM bq_cdc.left_out l, LATERAL (SELECT schema, name FROM bq_cdc.catalog_changes
                                            WHERE relation = l.relation::oid AND kind = 'n' AND origin = 2 ORDER BY number LIMIT 1) c
           WHERE standing = 'released' AND NOT EXISTS (SELECT FROM pg_class WHERE oid = l.relation)) replaced (id, age)
    WHERE l.id = replaced.id AND age > 10 AND places = '[]'
      AND NOT EXISTS (SELECT FROM bq_cdc.errands WHERE relation = l.relation::oid)
      AND NOT EXISTS (SELECT FROM bq_cdc.catalog_changes c JOIN pg_class part ON part.oid = c.relation WHERE kind = 'p' AND other::oid = l.relation::oid);
    -- For a day, a table that takes its name is still judged by its former names and parents.
    DELETE FROM bq_cdc.catalog_changes c
    WHERE at < now() - interval '1 day' AND NOT EXISTS (SELECT FROM pg_class WHERE oid = c.relation)
      AND NOT EXISTS (SELECT FROM bq_cdc._entries WHERE relation::oid = c.relation::oid)
      AND NOT EXISTS (SELECT FROM bq_cdc.departures WHERE relation = c.relation::oid)
      -- Its changes as a partition may still be decoded.
      AND c.relation::oid NOT IN (SELECT other::oid FROM bq_cdc.catalog_changes WHERE kind = 'a' AND relation IN (SELECT oid FROM pg_class));
$$;
COMMENT ON FUNCTION bq_cdc._forget_dropped IS 'Internal: forgets the dropped tables that no longer bear on any other';

CREATE FUNCTION bq_cdc._follow(round jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    -- A filter that still holds gets another chance. One that was replaced must fail on every replay.
    DELETE FROM bq_cdc.filter_faults f
    WHERE noted < now() - interval '30 s' AND (
        position = '0/0' OR NOT EXISTS (
            SELECT FROM bq_cdc.former_filters o JOIN bq_cdc.sources t ON t.id = o.table_id
            WHERE o.table_id = f.table_id AND bq_cdc._filter_id(o.filter) = f.filter
              AND bq_cdc._filter_id(bq_cdc._filter(t)) IS DISTINCT FROM f.filter));
    BEGIN
        SET LOCAL lock_timeout = '100ms';
        PERFORM bq_cdc._convert_format_1(), bq_cdc._follow_schema_names();
        PERFORM bq_cdc._follow_filter_names(relation) FROM bq_cdc.sources WHERE strpos(filter->>'expression', '.') > 0 AND relation IS NOT NULL;
        PERFORM bq_cdc._bequeath_dropped();
        PERFORM bq_cdc._forget_dropped() WHERE (round->'retry')::boolean;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
        -- A user is changing the configuration.
        RETURN '{}';
    END;
    BEGIN
        PERFORM bq_cdc._follow_columns();
        -- Before the rules, which would add a successor with the rights of their own role.
        IF bq_cdc._follow_tables((round->'retry')::boolean) THEN
            RETURN '{"has_more": true}';
        END IF;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
        RETURN '{}';
    END;
    BEGIN
        RETURN jsonb_build_object('has_followed_names', true, 'has_more', bq_cdc._follow_schemas((round->'retry')::boolean));
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
        RETURN '{"has_followed_names": true}';
    END;
END $$;
COMMENT ON FUNCTION bq_cdc._follow IS 'Internal: the recorder''s look at what has changed in the catalog';
