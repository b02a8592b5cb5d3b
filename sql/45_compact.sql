-- Compaction: the sidecar merges a history into a plain table, and keeps its progress in bq_cdc.table_state.

CREATE FUNCTION bq_cdc._compact_bytes(table_ids bytea) RETURNS bytea
LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'compact_wrapper';
COMMENT ON FUNCTION bq_cdc._compact_bytes IS 'Internal: the wait of bq_cdc.compact';

CREATE FUNCTION bq_cdc._compact_refusal(t bq_cdc._named, OUT detail text, OUT hint text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF t.dropped THEN
        detail := 'It was dropped.';
        hint := format('Run: SELECT bq_cdc.remove_table(%L);', t.added_as);
    ELSIF t.write_mode <> 'append_only' THEN
        detail := 'Its write_mode is current_state, so BigQuery has no history of it.';
        hint := 'Remove the table, and add it again with write_mode => ''append_only''.';
    ELSIF t.polling IS NOT NULL THEN
        detail := 'It is polled, and only a history that is read from the WAL can be compacted.';
        hint := 'Remove the table, and add it again with write_mode => ''current_state''.';
    ELSIF NOT EXISTS (
        SELECT FROM pg_index i
        WHERE i.indrelid = t.relation AND i.indisunique AND i.indimmediate AND i.indpred IS NULL AND i.indexprs IS NULL
          AND NOT EXISTS (SELECT FROM pg_attribute a
                          WHERE a.attrelid = t.relation AND NOT a.attnotnull
                            AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])))
    THEN
        detail := 'It has no key, so a change cannot be matched with its row.';
        hint := 'Add a primary key that is not deferrable.';
    END IF;
END $$;
COMMENT ON FUNCTION bq_cdc._compact_refusal IS 'Internal: why a table cannot be compacted, if the catalog shows it';

CREATE FUNCTION bq_cdc.compact(VARIADIC relations regclass[] DEFAULT '{}')
RETURNS TABLE (table_name text, outcome text, affected_rows bigint, error text, hint text)
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    ids bigint[] := '{}';
    given regclass;
    found_table bq_cdc._named;
    refusal record;
    outcomes jsonb;
BEGIN
    IF relations IS NULL OR EXISTS (SELECT FROM unnest(relations) r WHERE r IS NULL) THEN
        RAISE 'the table to compact must not be null' USING
            ERRCODE = 'null_value_not_allowed',
            DETAIL = 'Each argument must name a replicated table.',
            HINT = 'To compact every history that has a key, run: SELECT * FROM bq_cdc.compact();';
    END IF;
    PERFORM bq_cdc._require_preload();
    FOREACH given IN ARRAY relations LOOP
        PERFORM bq_cdc._await_following('compact', given, '30 s');
        SELECT * INTO found_table FROM bq_cdc._named t WHERE t.relation = given;
        IF NOT FOUND THEN
            -- Raises.
            PERFORM bq_cdc._id(given);
        END IF;
        PERFORM bq_cdc._require_readable(given) WHERE NOT found_table.dropped;
        refusal := bq_cdc._compact_refusal(found_table);
        IF refusal.detail IS NOT NULL THEN
            RAISE 'cannot compact table "%"', found_table.table_name USING
                ERRCODE = 'object_not_in_prerequisite_state', DETAIL = refusal.detail, HINT = refusal.hint;
        ELSIF found_table.id <> ALL (ids) THEN
            ids := ids || found_table.id;
        END IF;
    END LOOP;
    IF cardinality(relations) = 0 THEN
        ids := ARRAY(SELECT t.id FROM bq_cdc._named t
                     WHERE CASE WHEN (bq_cdc._compact_refusal(t)).detail IS NULL
                                THEN bq_cdc._unreadable(t.relation, bq_cdc._caller()) IS NULL END
                     ORDER BY t.table_name COLLATE "C");
    END IF;
    outcomes := bq_cdc._json(bq_cdc._compact_bytes(convert_to(to_jsonb(ids)::text, 'UTF8')));
    FOR table_name, outcome, affected_rows, error, hint IN
        SELECT t.table_name, o->>'verdict', o->>'rows', o#>>'{problem,message}', o#>>'{problem,hint}'
        FROM unnest(ids) WITH ORDINALITY AS asked (id, place)
        JOIN bq_cdc._named t USING (id),
        LATERAL (SELECT outcomes->asked.id::text) AS answered (o)
        ORDER BY place
    LOOP
        IF error IS NOT NULL THEN
            RAISE WARNING 'the compacted table of "%" is not up to date', table_name
                USING DETAIL = error, HINT = compact.hint;
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc.compact IS 'Merges what is new in these histories, or in all that have a key, into their compacted tables, and waits';

CREATE VIEW bq_cdc._compactions AS
SELECT t.table_name, t.compact_every AS every,
       (s.state->'compaction') - CASE WHEN s.state#>'{compaction,claim,forgets}' = 'true' THEN 'claim' ELSE '' END AS stored,
       s.state->'generation' AS generation
FROM bq_cdc._named t LEFT JOIN bq_cdc.table_state s ON s.table_id = t.id
WHERE t.write_mode = 'append_only';
COMMENT ON VIEW bq_cdc._compactions IS 'Internal: what the sidecar has stored about each history''s compaction';

CREATE VIEW bq_cdc.compactions AS
SELECT table_name,
       CASE WHEN stored->>'failure' IS NOT NULL THEN 'failed'
            WHEN stored->>'claim' IS NOT NULL OR stored->'is_aside' = 'true' THEN 'running'
            WHEN stored->>'last' IS NULL THEN 'pending'
            WHEN stored#>>'{trail,backlog}' IS NULL AND stored#>'{base,generation}' = generation THEN 'current'
            ELSE 'behind'
       END AS state,
       every,
       to_timestamp((stored#>>'{last,started_ms}')::bigint / 1000) AS last_run,
       (stored#>>'{last,rows}')::bigint AS rows,
       stored#>>'{failure,message}' AS last_error
FROM bq_cdc._compactions
WHERE every IS NOT NULL OR coalesce(stored->>'last', stored->>'claim', stored->>'failure') IS NOT NULL
ORDER BY table_name;
COMMENT ON VIEW bq_cdc.compactions IS 'Each compacted table: its state, its schedule, its last job that succeeded, its last error';

-- Without a schedule nothing would clear a failure, and the caller has seen it.
CREATE VIEW bq_cdc._compaction_failures AS
SELECT table_name, stored#>>'{failure,message}' AS message, stored#>>'{failure,hint}' AS hint
FROM bq_cdc._compactions
WHERE every IS NOT NULL AND stored->>'failure' IS NOT NULL;
COMMENT ON VIEW bq_cdc._compaction_failures IS 'Internal: the scheduled compactions whose last run failed';
