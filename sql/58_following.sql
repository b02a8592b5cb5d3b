-- Following a name to another table or column. 32_successions.sql finds those.
--
-- A table is followed in two steps. First its entry lets go of the table that has lost the name, and is then as
-- that of a dropped table. Then the successor is added in its place, which may fail and be tried again.

CREATE FUNCTION bq_cdc._follow_columns() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    taken record;
BEGIN
    FOR taken IN SELECT * FROM bq_cdc._taken_columns WHERE is_due OR doubt IS DISTINCT FROM stored_doubt LOOP
        LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE NOWAIT;
        -- A call may have settled it before the lock was taken. Then the next round clears it.
        UPDATE bq_cdc.sources SET doubt = taken.doubt WHERE id = taken.id AND doubt IS DISTINCT FROM taken.doubt;
        PERFORM bq_cdc._call('follow_columns', jsonb_build_object('relation', taken.relation::oid::bigint), caller => 0) WHERE taken.is_due;
        PERFORM bq_cdc._wake_at_commit();
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._follow_columns IS 'Internal: gives options to the columns that have taken their names, or stops the table';

-- The table still gets the commits before this one, and is remembered under its present name with what it hides.
CREATE FUNCTION bq_cdc._let_go(target bigint, awaited_schema name, awaited_name name, is_successor boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
DECLARE
    t bq_cdc.sources;
    place jsonb;
    sleeps boolean;
BEGIN
    t := bq_cdc._lock_source(target);
    place := bq_cdc._place(t);
    sleeps := is_successor AND t.rule IS NOT NULL;
    PERFORM bq_cdc._log(jsonb_build_object('table', t.id, 'event', 'table_removed', 'detail', format(
        '%s.%s in BigQuery stays with the name %I.%I, which this table no longer has.',
        place->>'dataset', t.bq_name, awaited_schema, awaited_name)));
    PERFORM bq_cdc._depart(t, t.paused);
    UPDATE bq_cdc.catalog_changes SET origin = 2 WHERE relation = t.relation::oid AND kind = 'n' AND at >= t.added_at;
    -- By way of its text, a binding is brought up to date.
    UPDATE bq_cdc.sources
    SET id = DEFAULT, doubt = NULL, is_dormant = sleeps, former_relation = CASE WHEN NOT is_successor THEN t.relation::oid END,
        binding = (binding::text::jsonb || jsonb_build_object('is_gone', true, 'schema', awaited_schema, 'name', awaited_name))::text::bq_cdc._binding,
        followed_schema = awaited_schema, followed_name = awaited_name,
        first_name = CASE WHEN NOT is_successor THEN coalesce(first_name, ARRAY[followed_schema, followed_name]) END,
        -- Only its state, which goes with its id, tells of the rows that an earlier keep_detached has kept.
        places = CASE WHEN (place->'keeps_rows')::boolean AND write_mode <> 'append_only' AND NOT keep_detached AND NOT places @> jsonb_build_array(place)
                      THEN places || place ELSE places END
    WHERE id = t.id;
    -- Nobody sees a dormant entry, so its table's drop_data must cover what it has written.
    INSERT INTO bq_cdc.left_out (id, standing, spec, binding, added_as, added_by, filter_by, places)
    VALUES (t.id, 'released', t.spec, t.binding::text::bq_cdc._binding, t.relation::text, t.added_by, t.filter_by,
            CASE WHEN sleeps THEN t.places || place ELSE '[]' END);
    PERFORM bq_cdc._wake_at_commit();
END $$;
COMMENT ON FUNCTION bq_cdc._let_go IS 'Internal: has an entry leave its table, and wait for one of this name';

-- All at once, since tables can trade names. A successor that is replicated leaves its own entry, too.
CREATE FUNCTION bq_cdc._let_go_of_renamed() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    leaving record;
BEGIN
    PERFORM bq_cdc._follow_columns() WHERE EXISTS (SELECT FROM bq_cdc._successions);
    FOR leaving IN
        WITH found AS MATERIALIZED (TABLE bq_cdc._successions)
        SELECT id, schema, name, false AS is_successor FROM found JOIN pg_class c ON c.oid = relation
        UNION ALL
        SELECT id, followed_schema, followed_name, true FROM bq_cdc.sources
        WHERE relation IN (SELECT successor FROM found) AND id NOT IN (SELECT id FROM found)
    LOOP
        PERFORM bq_cdc._let_go(leaving.id, leaving.schema, leaving.name, leaving.is_successor);
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._let_go_of_renamed IS 'Internal: stops following the tables whose name another has taken';

-- An idle server stays idle: the same failure again writes nothing.
CREATE FUNCTION bq_cdc._fail_succession(failure jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO bq_cdc.failed_successions
    SELECT n.* FROM jsonb_populate_record(NULL::bq_cdc.failed_successions, failure) n
    WHERE NOT EXISTS (SELECT FROM bq_cdc.failed_successions f WHERE f IS NOT DISTINCT FROM n)
    ON CONFLICT (table_id) DO UPDATE
    SET successor = excluded.successor, fingerprint = excluded.fingerprint, reason = excluded.reason, hint = excluded.hint;
    SELECT 'null'::jsonb;
$$;
COMMENT ON FUNCTION bq_cdc._fail_succession IS 'Internal: notes why a table cannot go on in the place of another';

CREATE FUNCTION bq_cdc._due_successions(retry boolean) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN RETURN (
    SELECT jsonb_agg(jsonb_build_object('id', id, 'successor', s.successor::oid::bigint, 'fingerprint', now.fingerprint,
                                        'foreign_owners', ARRAY(
                                            SELECT relowner::bigint FROM bq_cdc._parts(s.successor) part JOIN pg_class c ON c.oid = part
                                            WHERE relkind = 'f'))
                     ORDER BY f.table_id IS NOT NULL, random())
    FROM bq_cdc._successions s CROSS JOIN bq_cdc._fingerprint(s.successor) now (fingerprint)
    LEFT JOIN bq_cdc.failed_successions f ON (f.table_id, f.successor, f.fingerprint) = (s.id, s.successor::oid, now.fingerprint)
    WHERE retry OR f.table_id IS NULL);
END $$;
COMMENT ON FUNCTION bq_cdc._due_successions IS 'Internal: the successors to try, the untried ones first; NULL if there are none';

-- `retry` also tries those that have failed and look the same, since a role may have gained a right.
CREATE FUNCTION bq_cdc._follow_tables(retry boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = error AS $$
BEGIN
    IF bq_cdc._due_successions(retry) IS NULL THEN
        RETURN false;
    END IF;
    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE NOWAIT;
    PERFORM bq_cdc._let_go_of_renamed();
    RETURN bq_cdc._call('follow_tables', jsonb_build_object('successions', coalesce(bq_cdc._due_successions(retry), '[]')), caller => 0);
END $$;
COMMENT ON FUNCTION bq_cdc._follow_tables IS 'Internal: has tables go on in the place of those whose name they have; true if more are waiting';

CREATE FUNCTION bq_cdc._follow_now(named regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM bq_cdc._successions WHERE successor = named) THEN
        PERFORM bq_cdc._lock_configuration();
        WHILE bq_cdc._follow_tables(retry => false) AND EXISTS (SELECT FROM bq_cdc._unfollowed WHERE relation = named AND problem IS NULL) LOOP
        END LOOP;
    END IF;
END $$;
COMMENT ON FUNCTION bq_cdc._follow_now IS 'Internal: for a call that names a table which the recorder has yet to follow';

-- A transaction that has written may be what the recorder waits for, and one with a single snapshot would see nothing change.
CREATE FUNCTION bq_cdc._await_following(verb text, named regclass, timeout interval) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + CASE
        WHEN pg_current_xact_id_if_assigned() IS NULL AND current_setting('transaction_isolation') = 'read committed'
        THEN least(timeout, '30 s') ELSE '0' END;
    cause jsonb;
BEGIN
    LOOP
        SELECT problem INTO cause FROM bq_cdc._unfollowed WHERE relation = named ORDER BY problem IS NULL LIMIT 1;
        EXIT WHEN NOT FOUND;
        IF cause IS NOT NULL OR clock_timestamp() >= deadline THEN
            RAISE 'cannot % table "%"', verb, named USING
                ERRCODE = 'object_not_in_prerequisite_state',
                DETAIL = coalesce('It has stopped: ' || (cause->>'message'),
                                  'It has taken the name of another table, or one of its columns that of another, and BigQuery has yet to follow.'),
                HINT = coalesce(cause->>'hint', 'End this transaction, and run: SELECT bq_cdc.wait_for_sync();');
        END IF;
        PERFORM pg_sleep(0.05);
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._await_following IS 'Internal: waits until a table is replicated as it is named now, or raises';
