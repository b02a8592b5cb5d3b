-- Adding a table, changing its options, and removing it.

CREATE FUNCTION bq_cdc._accepted(relation regclass, facts jsonb) RETURNS bq_cdc.source_tables
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t bq_cdc.source_tables := jsonb_populate_record(NULL::bq_cdc.source_tables, facts);
BEGIN
    IF facts->'refusal' <> 'null' THEN
        RAISE 'cannot replicate table "%"', relation USING
            ERRCODE = facts#>>'{refusal,sqlstate}', DETAIL = facts#>>'{refusal,detail}', HINT = facts#>>'{refusal,hint}';
    END IF;
    PERFORM bq_cdc._make_salt() WHERE bq_cdc._needs_salt(t.selection);
    t.relation := relation;
    t.added_by := bq_cdc._caller();
    t.filter_by := CASE WHEN t.selection->'filter' <> 'null' THEN t.added_by END;
    RETURN t;
END $$;
COMMENT ON FUNCTION bq_cdc._accepted IS 'Internal: the row to store for a table as described; raises if it is refused';

CREATE FUNCTION bq_cdc._warn(facts jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    warning jsonb;
BEGIN
    FOR warning IN SELECT jsonb_array_elements(facts->'warnings') LOOP
        RAISE WARNING '%', warning->>'message' USING HINT = warning->>'hint';
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._warn IS 'Internal: passes on the warnings about a table as described';

-- The caller has written to source_tables already, so the position comes after its transaction's first.
CREATE FUNCTION bq_cdc._retire_filter(id bigint, filter jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO bq_cdc.former_filters (table_id, filter, replaced_by, replaced_at)
    SELECT $1, $2, xid, pg_current_wal_insert_lsn() FROM (SELECT pg_current_xact_id()::text::bigint) own (xid)
    WHERE NOT EXISTS (SELECT FROM bq_cdc.former_filters WHERE (table_id, replaced_by) = ($1, xid));
    -- The decoder must learn of this at the commit. A transaction that has notified cannot be prepared.
    SELECT pg_notify('bq_cdc', '');
$$;
COMMENT ON FUNCTION bq_cdc._retire_filter IS 'Internal: keeps the filter that holds for the commits before this one';

CREATE FUNCTION bq_cdc.add_table(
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
) RETURNS void LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    facts jsonb;
    was bq_cdc.source_tables;
    t bq_cdc.source_tables;
BEGIN
    -- One caller at a time, so that the checks for clashes are final.
    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE;
    PERFORM bq_cdc._follow_filter_names(relation);
    SELECT * INTO was FROM bq_cdc.source_tables s WHERE s.relation = relation;
    facts := bq_cdc._describe(relation, jsonb_build_object(
        'write_mode', write_mode, 'bq_name', coalesce(bq_name, was.bq_name), 'column_types', column_types,
        'keep_detached', keep_detached, 'columns', columns, 'exclude_columns', exclude_columns, 'row_filter', row_filter,
        'mask', mask, 'dataset', dataset, 'partition_by', partition_by, 'cluster_by', cluster_by,
        'max_staleness', max_staleness, 'compact_every', compact_every, 'capture', capture,
        'cursor_column', cursor_column, 'key', key, 'every', every, 'look_back', look_back));
    PERFORM bq_cdc._require_setup(needs_wal => facts->'polling' = 'null');
    IF was.write_mode <> write_mode THEN
        RAISE 'cannot change the write mode of table "%" in place', relation USING
            ERRCODE = 'object_not_in_prerequisite_state',
            DETAIL = format('It is replicated as %s to "%s", and each mode has its own kind of BigQuery table.',
                            was.write_mode, was.bq_name),
            HINT = format('Run: SELECT bq_cdc.remove_table(%1$L); '
                          'SELECT bq_cdc.add_table(%1$L, write_mode => %2$L, bq_name => %3$L);', relation, write_mode,
                          coalesce(nullif(bq_name, was.bq_name), was.bq_name || '_' || write_mode));
    END IF;
    t := bq_cdc._accepted(relation, facts);
    IF was.id IS NULL THEN
        PERFORM bq_cdc._warn(facts);
        INSERT INTO bq_cdc.source_tables AS s (relation, added_as, added_by, filter_by, write_mode, bq_name, overrides,
                                               selection, placement, polling, compact_every, keep_detached)
        VALUES (relation, relation::text, t.added_by, t.filter_by, write_mode, t.bq_name, t.overrides,
                t.selection, t.placement, t.polling, t.compact_every, t.keep_detached)
        RETURNING s.id INTO t.id;
        PERFORM bq_cdc._follow_filter_names(relation) WHERE t.filter_by IS NOT NULL;
        -- Earlier commits may not know the functions that the filter calls. Their rows are in the copy.
        PERFORM bq_cdc._retire_filter(t.id, bq_cdc._filter(t) || '{"expression": "false", "columns": []}')
        WHERE t.filter_by IS NOT NULL;
        PERFORM bq_cdc._wake_at_commit();
    ELSIF (was.bq_name, was.overrides, was.selection, was.placement, was.polling, was.compact_every, was.keep_detached)
          IS DISTINCT FROM (t.bq_name, t.overrides, t.selection, t.placement, t.polling, t.compact_every, t.keep_detached) THEN
        RAISE 'table "%" is already replicated with other options', relation USING
            ERRCODE = 'object_not_in_prerequisite_state',
            DETAIL = 'add_table does not change a table that has been added.',
            HINT = format(CASE WHEN was.keep_detached = t.keep_detached
                               THEN 'Give the options that are to change to bq_cdc.alter_table(%L, ...).'
                               ELSE 'Run this, then add it again: SELECT bq_cdc.remove_table(%L);' END, relation);
    ELSE
        RAISE NOTICE 'table "%" is already replicated, skipping', relation;
    END IF;
END $$;
COMMENT ON FUNCTION bq_cdc.add_table IS 'Copies a table to BigQuery and keeps it in step, as a mirror or as a history';

CREATE FUNCTION bq_cdc._column_names(relation regclass, attnums jsonb) RETURNS text[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT array_agg(attname::text ORDER BY ordinality)
    FROM jsonb_array_elements(attnums) WITH ORDINALITY
    JOIN pg_attribute ON attrelid = relation AND to_jsonb(attnum) = value AND NOT attisdropped
$$;
COMMENT ON FUNCTION bq_cdc._column_names IS 'Internal: the present names of those of the columns that still exist';

-- What alter_table starts from. Options about columns are not spelled out again: they go by attnum.
CREATE FUNCTION bq_cdc._redescribe(was bq_cdc.source_tables, changes jsonb, resets text[]) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    kept jsonb := bq_cdc._options(was);
    capture text := coalesce(changes->>'capture', CASE WHEN 'capture' <> ALL (resets) THEN was.polling->>'capture' END);
    options jsonb := jsonb_build_object(
        'write_mode', was.write_mode, 'bq_name', was.bq_name, 'keep_detached', was.keep_detached,
        'dataset', was.placement->'dataset',
        'partition_by', was.placement#>>'{partition,granularity}' || '('
            || (bq_cdc._column_names(was.relation, jsonb_build_array(was.placement#>'{partition,attnum}')))[1] || ')',
        'cluster_by', bq_cdc._column_names(was.relation, was.placement->'cluster'),
        'max_staleness', was.placement->>'max_staleness_s' || ' s', 'compact_every', was.compact_every);
    polling_options CONSTANT text[] := '{capture,cursor_column,key,every,look_back}';
BEGIN
    IF NOT (changes ?| polling_options OR resets && polling_options) THEN
        kept := kept || jsonb_build_object('polling', was.polling);
    ELSIF capture <> 'wal' AND was.polling IS NOT NULL THEN
        options := options || jsonb_build_object('capture', capture, 'key', bq_cdc._column_names(was.relation, was.polling->'key'));
        IF capture = was.polling->>'capture' THEN
            options := options || jsonb_build_object(
                'cursor_column', (bq_cdc._column_names(was.relation, jsonb_build_array(was.polling->'cursor')))[1],
                'every', was.polling->>'every_s' || ' s',
                'look_back', CASE capture WHEN 'poll' THEN was.polling->>'look_back_s' || ' s' END);
        END IF;
    END IF;
    RETURN bq_cdc._describe(was.relation, (options - resets) || changes || jsonb_build_object('reset', resets), kept => kept);
END $$;
COMMENT ON FUNCTION bq_cdc._redescribe IS 'Internal: describes a replicated table with some options changed or reset';

CREATE FUNCTION bq_cdc.alter_table(
    relation regclass,
    bq_name text DEFAULT NULL,
    column_types jsonb DEFAULT NULL,
    columns text[] DEFAULT NULL,
    exclude_columns text[] DEFAULT NULL,
    row_filter text DEFAULT NULL,
    mask jsonb DEFAULT NULL,
    dataset text DEFAULT NULL,
    partition_by text DEFAULT NULL,
    cluster_by text[] DEFAULT NULL,
    max_staleness interval DEFAULT NULL,
    compact_every interval DEFAULT NULL,
    capture text DEFAULT NULL,
    cursor_column text DEFAULT NULL,
    key text[] DEFAULT NULL,
    every interval DEFAULT NULL,
    look_back interval DEFAULT NULL,
    reset text[] DEFAULT '{}'
) RETURNS void LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    changes jsonb := jsonb_build_object(
        'bq_name', bq_name, 'column_types', column_types, 'columns', columns, 'exclude_columns', exclude_columns,
        'row_filter', row_filter, 'mask', mask, 'dataset', dataset, 'partition_by', partition_by, 'cluster_by', cluster_by,
        'max_staleness', max_staleness, 'compact_every', compact_every, 'capture', capture,
        'cursor_column', cursor_column, 'key', key, 'every', every, 'look_back', look_back);
    resets text[] := coalesce(reset, '{}');
    target bigint;
    usual text;
    facts jsonb;
    was bq_cdc.source_tables;
    t bq_cdc.source_tables;
    moves boolean;
    sends_other boolean;
    why text;
BEGIN
    PERFORM bq_cdc._check_shapes(changes || jsonb_build_object('reset', resets));
    PERFORM bq_cdc._invalid('reset ' || quote_literal(left(option, 100)),
                            'It names options that go back to their default, and that this call does not set.',
                            'For example: reset => ''{row_filter, max_staleness}''')
    FROM unnest(resets) option WHERE changes->option IS DISTINCT FROM 'null';
    changes := jsonb_strip_nulls(changes);
    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE;
    SELECT d.dataset INTO usual FROM bq_cdc.destination d;
    target := bq_cdc._id(relation);
    PERFORM bq_cdc._follow_filter_names(relation);
    SELECT * INTO was FROM bq_cdc.source_tables s WHERE s.id = target FOR NO KEY UPDATE;
    facts := bq_cdc._redescribe(was, changes, resets);
    t := bq_cdc._accepted(relation, facts);
    PERFORM bq_cdc._require_setup() WHERE was.polling IS NOT NULL AND t.polling IS NULL;

    moves := (t.bq_name, coalesce(t.placement->>'dataset', usual)) <> (was.bq_name, coalesce(was.placement->>'dataset', usual));
    sends_other := facts->'sends_other';
    -- A filter that is not given again stays its author's, or it would gain the caller's rights.
    IF row_filter IS NULL AND t.filter_by IS NOT NULL THEN
        t.filter_by := was.filter_by;
    END IF;
    why := CASE WHEN moves THEN format('It has a new place in BigQuery. What is in %s.%s stays there.',
                                       coalesce(was.placement->>'dataset', usual), was.bq_name)
                WHEN t.polling - '{every_s,look_back_s}'::text[] IS DISTINCT FROM was.polling - '{every_s,look_back_s}'::text[]
                    THEN 'It is read in another way.'
                WHEN sends_other OR t.filter_by <> was.filter_by THEN 'It sends other rows or values.'
                WHEN t.write_mode = 'current_state' AND t.placement->'partition' <> was.placement->'partition'
                    THEN 'BigQuery cannot partition an existing table anew.' END;

    UPDATE bq_cdc.source_tables s
    SET filter_by = t.filter_by, bq_name = t.bq_name, overrides = t.overrides,
        selection = t.selection, placement = t.placement, polling = t.polling, compact_every = t.compact_every,
        resyncs = s.resyncs + (why IS NOT NULL AND NOT moves)::int
    WHERE s.id = target;
    -- Nobody may have more read with rights that are another's, now or when the table gains a column.
    IF bq_cdc._unreadable(relation, was.added_by) IS NULL
       AND (pg_has_role(t.added_by, was.added_by, 'USAGE')
            OR (t.selection - 'filter') = (was.selection - 'filter') AND why IS NULL) THEN
        t.added_by := was.added_by;
    END IF;
    UPDATE bq_cdc.source_tables s SET added_by = t.added_by WHERE s.id = target;
    PERFORM bq_cdc._retire_filter(target, bq_cdc._filter(was)) WHERE sends_other OR t.filter_by <> was.filter_by;
    -- A filter that is given means what its names mean now, also if its text is the same.
    DELETE FROM bq_cdc.filter_objects o WHERE o.relation = relation AND row_filter IS NOT NULL;
    PERFORM bq_cdc._follow_filter_names(relation);
    -- Under a new id, the table has no state and starts from a copy.
    UPDATE bq_cdc.source_tables s SET id = DEFAULT
    WHERE s.id = target AND (moves OR (t.polling IS NULL) <> (was.polling IS NULL));
    INSERT INTO bq_cdc.event_log (table_name, event, detail)
    VALUES (was.added_as, 'altered', format('By %s: %s.', bq_cdc._caller(),
            coalesce(nullif(array_to_string(ARRAY(SELECT jsonb_object_keys(changes)) || resets, ', '), ''), 'no option')));

    PERFORM bq_cdc._warn(facts) WHERE partition_by IS NOT NULL OR sends_other;
    IF t.added_by <> was.added_by THEN
        RAISE NOTICE 'table "%" is now read with the rights of %', relation, t.added_by;
    END IF;
    IF why IS NULL THEN
        RAISE NOTICE 'table "%" needs no new copy', relation;
    ELSIF sends_other AND NOT moves AND (t.write_mode = 'append_only' OR t.keep_detached) THEN
        RAISE NOTICE 'table "%" will be copied again', relation USING
            DETAIL = why || ' The rows that BigQuery keeps from before stay as they are, unmasked and unfiltered ones too.',
            HINT = 'To delete those, call bq_cdc.remove_table with drop_data => true, and add the table again.';
    ELSE
        RAISE NOTICE 'table "%" will be copied again', relation USING DETAIL = why;
    END IF;
END $$;
COMMENT ON FUNCTION bq_cdc.alter_table IS 'Changes the given options of a replicated table, and copies it again only if it must';

CREATE FUNCTION bq_cdc.remove_table(relation regclass, drop_data boolean DEFAULT false) RETURNS void
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target bigint := bq_cdc._id(relation);
    t bq_cdc.source_tables;
BEGIN
    IF drop_data THEN
        PERFORM bq_cdc._require_readable(relation);
        IF EXISTS (SELECT FROM bq_cdc.destination WHERE home <> bq_cdc._json(bq_cdc._live_bytes())->>'home') THEN
            RAISE 'cannot delete data in BigQuery from this server' USING
                ERRCODE = 'object_not_in_prerequisite_state',
                DETAIL = 'The database was restored, cloned or promoted, and the original may still be writing.',
                HINT = 'Leave out drop_data, or have this server take over: SELECT bq_cdc.resume();';
        END IF;
    END IF;
    DELETE FROM bq_cdc.source_tables WHERE id = target RETURNING * INTO t;
    IF drop_data AND FOUND THEN
        INSERT INTO bq_cdc.removals
        VALUES (t.id, t.added_as, t.write_mode, t.bq_name, bq_cdc._source_label(t.added_as), t.placement->>'dataset');
    END IF;
END $$;
COMMENT ON FUNCTION bq_cdc.remove_table IS 'Stops replicating a table; its data in BigQuery stays, unless drop_data is true';
