-- The recorder's round over the followed schemas and the row filters.

CREATE VIEW bq_cdc._superseded AS
-- Dropped and created again. The old table's last changes may be on their way until `position` is delivered.
SELECT t.id, r.relation AS successor, CASE WHEN t.polling IS NULL THEN r.position ELSE '0/0' END AS position,
       'A new table has its name.' AS why
FROM bq_cdc._named t JOIN bq_cdc.refusals r ON t.added_as = r.relation::text
JOIN bq_cdc.taken_tables k ON k.relation = t.relation AND k.rule IS NOT NULL
WHERE t.dropped
UNION ALL
SELECT t.id, NULL, '0/0', format('It became a partition of %s, which is replicated.', root.relation)
FROM bq_cdc.taken_tables k
JOIN bq_cdc.source_tables t USING (relation)
JOIN pg_catalog.pg_class c ON c.oid = k.relation AND c.relispartition
JOIN bq_cdc.source_tables root ON root.relation = pg_partition_root(c.oid)
WHERE k.rule IS NOT NULL;
COMMENT ON VIEW bq_cdc._superseded IS 'Internal: tables that a rule added, and whose place another has taken';

CREATE VIEW bq_cdc._coming AS
SELECT relation FROM bq_cdc._candidates WHERE is_new OR relation IN (SELECT successor FROM bq_cdc._superseded);
COMMENT ON VIEW bq_cdc._coming IS 'Internal: the tables that the recorder is about to try';

-- `retry` tries the refused tables again although they look the same: a role may have gained a right, or a name become free.
CREATE FUNCTION bq_cdc._follow_schemas(round jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' SET client_min_messages = error AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + interval '300 ms';
    retry boolean := round->'retry';
    delivered pg_lsn := bq_cdc._lsn(round->'delivered');
    candidate bq_cdc._candidates;
    old record;
BEGIN
    IF NOT EXISTS (SELECT FROM bq_cdc.watched_schemas) THEN
        RETURN 'false';
    ELSIF NOT (retry OR EXISTS (SELECT FROM bq_cdc._candidates WHERE is_new)
               OR EXISTS (SELECT FROM bq_cdc._superseded WHERE position <= delivered)) THEN
        RETURN 'false';
    END IF;
    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE NOWAIT;

    FOR old IN DELETE FROM bq_cdc.watched_schemas
               WHERE id NOT IN (SELECT id FROM bq_cdc._rules WHERE namespace IN (SELECT oid FROM pg_namespace))
               RETURNING include LOOP
        PERFORM bq_cdc._log(jsonb_build_object('event', 'schema_dropped', 'detail',
            format('A followed schema was dropped, and its rule for %s with it.', array_to_string(old.include, ', '))));
    END LOOP;
    FOR old IN SELECT * FROM bq_cdc._superseded WHERE position <= delivered LOOP
        PERFORM bq_cdc._log(jsonb_build_object('table', old.id, 'event', 'table_removed', 'detail', old.why));
        DELETE FROM bq_cdc.source_tables WHERE id = old.id;
        DELETE FROM bq_cdc.refusals WHERE relation = old.successor;
        PERFORM bq_cdc._wake_at_commit();
    END LOOP;
    -- An OID can be used again.
    DELETE FROM bq_cdc.taken_tables k
    WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = k.relation)
      AND NOT EXISTS (SELECT FROM bq_cdc.source_tables WHERE relation = k.relation);
    DELETE FROM bq_cdc.refusals WHERE relation NOT IN (SELECT relation FROM bq_cdc._candidates);

    -- In random order, so that the deadline does not always fall before the same table.
    FOR candidate IN SELECT * FROM bq_cdc._candidates WHERE is_new OR retry ORDER BY is_new DESC, random() LOOP
        IF clock_timestamp() > deadline THEN
            RETURN to_jsonb(candidate.is_new);
        ELSIF bq_cdc._take(candidate, as_its_role => true) THEN
            PERFORM bq_cdc._log(jsonb_build_object('table', id, 'event', 'table_added', 'detail', 'It is new in a followed schema.'))
            FROM bq_cdc.source_tables WHERE relation = candidate.relation;
        END IF;
    END LOOP;
    RETURN 'false';
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    -- A user is changing the configuration.
    RETURN 'false';
END $$;
COMMENT ON FUNCTION bq_cdc._follow_schemas IS 'Internal: adds the new tables of followed schemas; true if more are waiting';

CREATE FUNCTION bq_cdc._follow(round jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A filter that still holds gets another chance. One that was replaced must fail on every replay.
    DELETE FROM bq_cdc.filter_faults f
    WHERE noted < now() - interval '30 s' AND (
        position = '0/0' OR NOT EXISTS (
            SELECT FROM bq_cdc.former_filters o JOIN bq_cdc.source_tables t ON t.id = o.table_id
            WHERE o.table_id = f.table_id AND bq_cdc._filter_id(o.filter) = f.filter
              AND bq_cdc._filter_id(bq_cdc._filter(t)) IS DISTINCT FROM f.filter));
    BEGIN
        SET LOCAL lock_timeout = '100ms';
        PERFORM bq_cdc._follow_schema_names();
        PERFORM bq_cdc._follow_filter_names(relation) FROM bq_cdc.source_tables
        WHERE strpos(selection#>>'{filter,expression}', '.') > 0;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
        -- A user is changing the configuration.
        RETURN 'false';
    END;
    RETURN bq_cdc._follow_schemas(round);
END $$;
COMMENT ON FUNCTION bq_cdc._follow IS 'Internal: the recorder''s look at what has changed in the catalog; true if more is waiting';
