-- What the workers read and write. Each that Rust calls takes and returns one JSON value.

CREATE FUNCTION bq_cdc._lsn(number jsonb) RETURNS pg_lsn
LANGUAGE sql IMMUTABLE STRICT
RETURN '0/0'::pg_catalog.pg_lsn + number::pg_catalog.numeric;
COMMENT ON FUNCTION bq_cdc._lsn IS 'Internal: a WAL position from its number';

CREATE FUNCTION bq_cdc._filter_id(filter jsonb) RETURNS integer
LANGUAGE sql IMMUTABLE STRICT
RETURN pg_catalog.hashtext((filter->>'author') || ' ' || (filter->>'expression'));
COMMENT ON FUNCTION bq_cdc._filter_id IS 'Internal: tells a row filter from the others that its table has had';

CREATE FUNCTION bq_cdc._filter(t bq_cdc.sources) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN CASE WHEN t.filter IS NOT NULL THEN (
    SELECT f.filter || jsonb_build_object('id', bq_cdc._filter_id(f.filter), 'objects', coalesce(
        (SELECT objects FROM bq_cdc.filter_objects
         WHERE relation = t.relation AND expression = f.filter->>'expression'
           AND cluster = (SELECT system_identifier FROM pg_control_system())), '[]'))
    FROM (SELECT t.filter || jsonb_build_object('author', t.filter_by::oid::bigint)) f (filter)) END;
END $$;
COMMENT ON FUNCTION bq_cdc._filter IS 'Internal: a table''s row filter with its author and its objects, or NULL';

CREATE VIEW bq_cdc._entries AS
SELECT *, NOT EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = e.relation) AS is_gone
FROM (SELECT id, 'replicated' AS standing, spec, binding, relation, bound_schema, bound_name, is_restricted,
             added_as, added_at, added_by, filter_by, places
      FROM bq_cdc.sources
      UNION ALL
      SELECT id, standing, spec, binding, relation, bound_schema, bound_name, is_restricted,
             added_as, added_at, added_by, filter_by, places
      FROM bq_cdc.left_out) e;
COMMENT ON VIEW bq_cdc._entries IS 'Internal: every table that has options, or had some, or is excluded';

CREATE VIEW bq_cdc._names AS
SELECT c.oid AS relation, nspname AS schema, relname AS name, 'infinity'::timestamptz AS until
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
UNION ALL
SELECT relation::oid, schema, name, at FROM bq_cdc.catalog_changes WHERE kind IN ('n', 'd');
COMMENT ON VIEW bq_cdc._names IS 'Internal: the names that each table has or had';

CREATE FUNCTION bq_cdc._forebears(heir oid) RETURNS SETOF oid
LANGUAGE plpgsql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT inhparent FROM pg_inherits WHERE inhrelid = heir
    UNION
    SELECT other::oid FROM bq_cdc.catalog_changes WHERE relation = heir AND kind = 'p'
    UNION
    -- Only the last that was dropped under each name, which leads to those before it.
    SELECT d.relation::oid FROM bq_cdc._names n,
    LATERAL (SELECT relation FROM bq_cdc.catalog_changes WHERE kind = 'd' AND name = n.name AND schema = n.schema AND at < until
             ORDER BY at DESC LIMIT 1) d
    WHERE n.relation = heir
    UNION
    -- It has had the name that another table was added as, and that table has moved on to another.
    SELECT e.relation::oid FROM bq_cdc._names n JOIN bq_cdc._entries e ON added_as = format('%I.%I', schema, name) COLLATE "default"
    WHERE n.relation = heir AND until < 'infinity' AND until > added_at AND e.relation::oid <> heir;
END $$;
COMMENT ON FUNCTION bq_cdc._forebears IS 'Internal: the parents that a table has or had, and the tables whose name it has taken';

-- A table that is made under a scratch name, and renamed before it has options, passes nothing on by that name.
CREATE FUNCTION bq_cdc._was_scratch(c bq_cdc.catalog_changes) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN c.kind = 'n' AND c.origin = 0
       AND NOT EXISTS (SELECT FROM bq_cdc.catalog_changes WHERE relation = c.relation AND kind IN ('n', 'p') AND at < c.at)
       AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.relation::oid)
       AND NOT EXISTS (SELECT FROM bq_cdc._entries WHERE relation = c.relation::oid AND added_at <= c.at);
END $$;
COMMENT ON FUNCTION bq_cdc._was_scratch IS 'Internal: whether this former name of a table was only the one that it was made under';

-- Only the last under each name, which leads to those before it. An exclusion goes by names, and so counts scratch names.
CREATE FUNCTION bq_cdc._former_bearers(heir oid, with_scratch boolean DEFAULT false) RETURNS TABLE (bearer oid, renamed_at timestamptz)
LANGUAGE plpgsql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT r.relation::oid, r.at FROM bq_cdc._names n,
    LATERAL (SELECT * FROM (SELECT c AS change, relation, at FROM bq_cdc.catalog_changes c
                            WHERE kind = 'n' AND name = n.name AND schema = n.schema AND at < until AND relation::oid <> heir
                            ORDER BY at DESC OFFSET 0) earlier
             WHERE with_scratch OR NOT bq_cdc._was_scratch(change) LIMIT 1) r
    WHERE n.relation = heir;
END $$;
COMMENT ON FUNCTION bq_cdc._former_bearers IS 'Internal: the tables that were renamed from a name that this one had later';

CREATE FUNCTION bq_cdc._lineage(heirs oid[]) RETURNS SETOF oid
LANGUAGE sql STABLE ROWS 2 SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE kin (relation) AS (
        SELECT unnest(heirs)
        UNION
        SELECT f.* FROM kin, LATERAL (SELECT bq_cdc._forebears(relation) UNION ALL SELECT bearer FROM bq_cdc._former_bearers(relation)) f)
    TABLE kin
$$;
COMMENT ON FUNCTION bq_cdc._lineage IS 'Internal: these tables, and all that they may have got rows from';

CREATE FUNCTION bq_cdc._heirs(forebear oid) RETURNS SETOF oid
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE heirs (heir) AS (
        SELECT forebear
        UNION
        SELECT h.* FROM heirs, LATERAL (
            SELECT relation::oid FROM bq_cdc.catalog_changes WHERE kind = 'p' AND other::oid = heir
            UNION ALL
            SELECT later.relation FROM bq_cdc.catalog_changes c JOIN bq_cdc._names later USING (schema, name)
            WHERE c.relation = heir AND kind IN ('n', 'd') AND until > at AND later.relation <> heir AND NOT bq_cdc._was_scratch(c)) h)
    TABLE heirs
$$;
COMMENT ON FUNCTION bq_cdc._heirs IS 'Internal: a dropped table, and all that may have got rows from it';

-- A lineage leads to options by OIDs. It breaks at a dropped table in a dump, and when that table's options pass to a
-- successor. So the heirs of a dropped table note where the options are.
CREATE FUNCTION bq_cdc._bequeath(dropped oid, added_as text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO bq_cdc.catalog_changes
    SELECT clock_timestamp(), heir, 0::oid, 0, 0, 0, parts[1], parts[2], '', 'e' FROM bq_cdc._heirs(dropped) heir, parse_ident(added_as) parts
    WHERE NOT EXISTS (SELECT FROM bq_cdc.catalog_changes
                      WHERE relation = heir AND kind = 'e' AND (schema, name) = (parts[1]::name, parts[2]::name))
$$;
COMMENT ON FUNCTION bq_cdc._bequeath IS 'Internal: notes which tables may have rows of one that was dropped';

CREATE FUNCTION bq_cdc._bequests(heirs oid[]) RETURNS SETOF bigint
LANGUAGE plpgsql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
BEGIN
    RETURN QUERY
    SELECT e.id FROM bq_cdc.catalog_changes c,
    LATERAL (SELECT id FROM bq_cdc._entries WHERE added_as = format('%I.%I', schema, name) COLLATE "default" OFFSET 0) e
    WHERE c.relation = ANY (heirs) AND kind = 'e';
END $$;
COMMENT ON FUNCTION bq_cdc._bequests IS 'Internal: the entries with the options of dropped tables that these may have rows of';

CREATE FUNCTION bq_cdc._options_of_kin(heir oid) RETURNS SETOF bq_cdc._entries
LANGUAGE plpgsql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    kin oid[] := ARRAY(SELECT bq_cdc._lineage(ARRAY[heir]));
BEGIN
    RETURN QUERY
    SELECT * FROM bq_cdc._entries WHERE relation = ANY (kin) AND is_restricted
    UNION ALL
    SELECT e.* FROM (SELECT DISTINCT bq_cdc._bequests(kin)) b (id) JOIN bq_cdc._entries e USING (id)
    WHERE is_restricted AND (relation = ANY (kin)) IS NOT TRUE;
END $$;
COMMENT ON FUNCTION bq_cdc._options_of_kin IS 'Internal: the entries that hide something in a table, or in one that it may have rows of';

CREATE FUNCTION bq_cdc._is_child_left_out(child oid) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_class WHERE oid = child AND NOT relispartition)
       OR EXISTS (SELECT FROM bq_cdc.sources WHERE relation = child) THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM bq_cdc.left_out WHERE relation = child AND standing = 'removed') OR bq_cdc._is_excluded(child);
END $$;
COMMENT ON FUNCTION bq_cdc._is_child_left_out IS 'Internal: whether a table that is no partition has been excluded or removed';

-- The table has taken over the options of the one that it replaced, and calls may have changed them since.
CREATE FUNCTION bq_cdc._is_superseded_for(kin oid, root oid, part oid) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (SELECT FROM bq_cdc.sources t JOIN bq_cdc.catalog_changes c ON (schema, name) = (followed_schema, followed_name)
                   WHERE t.relation = root AND c.relation = kin AND kind = 'n' AND origin = 2 AND at < t.added_at)
       AND kin NOT IN (SELECT bq_cdc._forebears(part))
       AND EXISTS (SELECT FROM bq_cdc.catalog_changes WHERE relation = part AND kind = 'p' AND other::oid = root)
$$;
COMMENT ON FUNCTION bq_cdc._is_superseded_for IS 'Internal: whether a part comes back to the root, and was never a part of this table that the root replaced';

CREATE FUNCTION bq_cdc._attached(root jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT coalesce(jsonb_agg(jsonb_build_object('relation', part::bigint, 'times', times, 'unsettled', CASE WHEN is_settled THEN '[]' ELSE (
               SELECT coalesce(jsonb_agg(jsonb_build_object('table', bq_cdc._bound(spec, binding), 'filter_by', coalesce(filter_by::oid::bigint, 0))
                                         ORDER BY id), '[]')
               FROM bq_cdc._options_of_kin(part) k
               WHERE relation IS DISTINCT FROM root::bigint::oid AND NOT bq_cdc._is_superseded_for(k.relation, root::bigint::oid, part)) END,
               'is_left_out', CASE WHEN is_settled THEN false ELSE bq_cdc._is_child_left_out(part) END)), '[]')
    FROM (SELECT other::oid, count(*) FILTER (WHERE kind = 'a'),
                 coalesce(max(origin) FILTER (WHERE kind = 'c'), 0) >= least(count(*) FILTER (WHERE kind = 'a'), 32767)
          FROM bq_cdc.catalog_changes WHERE relation = root::bigint::oid AND kind IN ('a', 'c') GROUP BY 1) a (part, times, is_settled));
END $$;
COMMENT ON FUNCTION bq_cdc._attached IS 'Internal: the partitions and children that have brought options into this table, with those that no call has settled';

-- The decoder calls this for each table at every change of the configuration, and an SQL function would be planned each time.
CREATE FUNCTION bq_cdc._options(t bq_cdc.sources) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN jsonb_build_object(
        'table', bq_cdc._bound(t.spec, t.binding), 'filter', bq_cdc._filter(t), 'added_by', t.added_by::oid::bigint,
        'attached', bq_cdc._attached(to_jsonb(t.relation::oid::bigint)),
        'salt', (SELECT nullif(secret::text, '') FROM bq_cdc.salt));
END $$;
COMMENT ON FUNCTION bq_cdc._options IS 'Internal: what decides the rows and columns that a table sends';

CREATE FUNCTION bq_cdc._encoded(words text, wanted name) RETURNS bytea
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN convert_to(words, wanted);
EXCEPTION WHEN untranslatable_character OR character_not_in_repertoire OR undefined_function THEN
    RETURN NULL;
END $$;
COMMENT ON FUNCTION bq_cdc._encoded IS 'Internal: text in another encoding, or NULL if it has no form there';

CREATE FUNCTION bq_cdc._source_label(added_as text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- The recorder calls this for each table every second, and an SQL function would be planned each time.
    RETURN (SELECT left(encode(sha256(coalesce(bq_cdc._encoded(source_id || added_as, label_encoding),
                                               convert_to(source_id || added_as, getdatabaseencoding()))), 'hex'), 32)
            FROM bq_cdc.destination);
END $$;
COMMENT ON FUNCTION bq_cdc._source_label IS 'Internal: names a source table in the labels of its BigQuery tables';

CREATE FUNCTION bq_cdc._source(t bq_cdc.sources) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object(
        'id', t.id, 'relation', t.relation::oid::bigint, 'write_mode', t.write_mode, 'polling', t.polling, 'resyncs', t.resyncs,
        'options', bq_cdc._options(t),
        'from', (SELECT jsonb_build_object('xid', xid & 4294967295, 'at', at - '0/0') FROM bq_cdc.arrivals WHERE table_id = t.id),
        'former', (SELECT coalesce(jsonb_agg(jsonb_build_object(
                       'filter', f.filter || jsonb_build_object('id', bq_cdc._filter_id(f.filter)),
                       'passes_over', passes_over::bigint[],
                       'replaced_by', replaced_by & 4294967295, 'replaced_at', replaced_at - '0/0')
                       ORDER BY replaced_at), '[]')
                   FROM bq_cdc.former_filters f WHERE table_id = t.id))
$$;
COMMENT ON FUNCTION bq_cdc._source IS 'Internal: what a worker needs to read a table';

CREATE FUNCTION bq_cdc._source_tables(wanted jsonb) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(jsonb_agg(source || jsonb_build_object('faults', (
               SELECT coalesce(jsonb_agg(jsonb_build_object(
                          'filter', f.filter, 'offence', offence,
                          'from', CASE WHEN position > '0/0' THEN jsonb_build_array(position - '0/0', ordinal) END,
                          'until', CASE WHEN resynced_at > position THEN resynced_at - '0/0' END)), '[]')
               FROM bq_cdc.filter_faults f WHERE table_id = t.id)) ORDER BY id), '[]')
    FROM (SELECT id, resynced_at, bq_cdc._source(s) FROM bq_cdc.sources s
          WHERE id BETWEEN coalesce(nullif(wanted, 'null')::bigint, 0) AND coalesce(nullif(wanted, 'null')::bigint, 9223372036854775807)
            AND relation IS NOT NULL
          UNION ALL
          SELECT id, bq_cdc._lsn(intent->'resynced_at'),
                 jsonb_set(source, '{options,salt}', coalesce((SELECT to_jsonb(nullif(secret::text, '')) FROM bq_cdc.salt), 'null'))
          FROM bq_cdc.departures WHERE wanted = 'null') t (id, resynced_at, source)
$$;
COMMENT ON FUNCTION bq_cdc._source_tables IS 'Internal: every table for the decoder, or the one with this id for a copier';

CREATE FUNCTION bq_cdc._intent(t bq_cdc.sources) RETURNS jsonb
LANGUAGE sql STABLE
RETURN pg_catalog.jsonb_build_object(
    'id', (t).id, 'write_mode', (t).write_mode, 'bq_name', (t).bq_name, 'keep_detached', (t).keep_detached,
    'paused', (t).paused OR (t).doubt IS NOT NULL, 'resyncs', (t).resyncs, 'resynced_at', (t).resynced_at - '0/0',
    'placement', (t).placement, 'polling', (t).polling,
    'compact_every_s', pg_catalog.ceil(extract(epoch FROM (t).compact_every))::bigint, 'retain_s', (t).retain_s,
    'source', bq_cdc._source_label((t).added_as),
    'ending', (SELECT pg_catalog.jsonb_build_array(generation, (extract(epoch FROM ended_at - '2000-01-01 00:00+00') * 1e6)::bigint)
               FROM bq_cdc.endings e JOIN bq_cdc.destination d USING (project)
               WHERE e.bq_name = (t).bq_name AND e.dataset = coalesce((t).placement->>'dataset', d.dataset)),
    -- It may have been added under another name before.
    'protections', (SELECT seen
                    FROM pg_catalog.jsonb_array_elements((t).places || pg_catalog.jsonb_build_object('added_as', (t).added_as))
                             WITH ORDINALITY p (place, age)
                    JOIN bq_cdc.protections ON source = bq_cdc._source_label(place->>'added_as')
                    WHERE NOT EXISTS (SELECT FROM bq_cdc.table_state WHERE table_id = (t).id AND state IS NOT NULL)
                    ORDER BY age DESC LIMIT 1),
    'is_dropped', NOT EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = (t).relation));
COMMENT ON FUNCTION bq_cdc._intent IS 'Internal: what the sidecar needs to know of a table';

CREATE FUNCTION bq_cdc._config(jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN jsonb_build_object(
        'destination', (SELECT jsonb_build_object('project', project, 'dataset', dataset, 'location', location)
                        FROM bq_cdc.destination),
        'awaits_tables', EXISTS (SELECT FROM bq_cdc.watched_schemas) OR EXISTS (SELECT FROM bq_cdc.sources WHERE relation IS NULL),
        'has_subscriptions', EXISTS (SELECT FROM bq_cdc.feed_subscriptions JOIN bq_cdc.destination d ON d.owner = server WHERE NOT paused),
        'home', (SELECT home FROM bq_cdc.destination),
        'owner', (SELECT owner FROM bq_cdc.destination),
        'slot', (SELECT jsonb_build_object('incarnation', incarnation, 'home', home, 'standbys', standbys, 'confirmed', confirmed - '0/0')
                 FROM bq_cdc.slot_state WHERE alive),
        'tables', (SELECT coalesce(jsonb_agg(intent ORDER BY id), '[]')
                   FROM (SELECT id, bq_cdc._intent(t) FROM bq_cdc.sources t
                         WHERE relation IS NOT NULL AND EXISTS (SELECT FROM bq_cdc.destination)
                         UNION ALL
                         SELECT id, intent || jsonb_build_object('paused', paused) FROM bq_cdc.departures) t (id, intent)),
        'errands', (SELECT coalesce(jsonb_agg(e ORDER BY id), '[]') FROM bq_cdc.errands e),
        'erasures', CASE WHEN EXISTS (SELECT FROM bq_cdc.erasure_log WHERE keys IS NOT NULL) THEN bq_cdc._due_erasures() ELSE '[]' END);
END $$;
COMMENT ON FUNCTION bq_cdc._config IS 'Internal: what the user has asked for';

CREATE FUNCTION bq_cdc._stored(jsonb) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(jsonb_agg(jsonb_build_object(
        'id', table_id, 'state', state::text,
        'lanes', (SELECT coalesce(jsonb_agg(l), '[]') FROM bq_cdc.lanes l WHERE l.table_id = t.table_id))), '[]')
    FROM bq_cdc.table_state t
$$;
COMMENT ON FUNCTION bq_cdc._stored IS 'Internal: the state that the sidecar starts from';

CREATE FUNCTION bq_cdc._log(entry jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    newest bigint;
BEGIN
    INSERT INTO bq_cdc.event_log (table_name, relation, event, detail)
    SELECT coalesce(added_as, d.table_name), coalesce(e.relation, d.relation::regclass), entry->>'event', entry->>'detail'
    FROM (SELECT (entry->'table')::bigint) wanted (id) LEFT JOIN bq_cdc._entries e USING (id) LEFT JOIN bq_cdc.departures d USING (id)
    RETURNING id INTO newest;
    -- Only a worker deletes, so that a user's transaction neither waits for a row nor holds one.
    IF newest > 1000 AND (SELECT backend_type FROM pg_stat_get_activity(pg_backend_pid())) = 'bq_cdc recorder' THEN
        DELETE FROM bq_cdc.event_log WHERE id <= newest - 1000 - 10 * (SELECT count(*) FROM bq_cdc.sources);
    END IF;
    RETURN 'null';
END $$;
COMMENT ON FUNCTION bq_cdc._log IS 'Internal: adds an event; the last 1,000 are kept, and ten more for each table';

CREATE FUNCTION bq_cdc._give_up(departing bigint[], why text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT bq_cdc._log(jsonb_build_object('table', id, 'event', 'gap', 'detail', why)) FROM bq_cdc.departures WHERE id = ANY (departing);
    DELETE FROM bq_cdc.departures WHERE id = ANY (departing);
$$;
COMMENT ON FUNCTION bq_cdc._give_up IS 'Internal: ends the delivery of removed tables'' last changes, and records the gap';

CREATE FUNCTION bq_cdc._forget_removed(jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    -- These never began, or have lost their changes with the slot.
    SELECT bq_cdc._give_up(ARRAY(
        SELECT id FROM bq_cdc.departures
        WHERE id NOT IN (SELECT table_id FROM bq_cdc.table_state) OR NOT EXISTS (SELECT FROM bq_cdc.slot_state WHERE alive)
        FOR UPDATE SKIP LOCKED), 'A copy of it is due or unfinished, and a removed table gets none.');
    DELETE FROM bq_cdc.table_state WHERE table_id NOT IN (SELECT id FROM bq_cdc.sources UNION ALL SELECT id FROM bq_cdc.departures);
    DELETE FROM bq_cdc.arrivals WHERE table_id IN (
        SELECT table_id FROM bq_cdc.arrivals
        WHERE at < ALL (SELECT restart_lsn FROM pg_replication_slots WHERE plugin = 'bq_cdc' AND database = current_database())
        FOR UPDATE SKIP LOCKED);
    DELETE FROM bq_cdc.filter_objects WHERE relation IN (
        SELECT relation FROM bq_cdc.filter_objects WHERE relation NOT IN (SELECT relation FROM bq_cdc.sources WHERE relation IS NOT NULL)
        FOR UPDATE SKIP LOCKED);
    -- The day is for the transactions that were open when the filter was replaced.
    DELETE FROM bq_cdc.former_filters WHERE (table_id, replaced_by) IN (
        SELECT table_id, replaced_by FROM bq_cdc.former_filters
        WHERE noted < now() - interval '1 day'
          AND replaced_at < ALL (SELECT restart_lsn FROM pg_replication_slots
                                 WHERE plugin = 'bq_cdc' AND database = current_database())
        FOR UPDATE SKIP LOCKED);
    SELECT 'null'::jsonb;
$$;
COMMENT ON FUNCTION bq_cdc._forget_removed IS 'Internal: drops the state of removed tables, and what no replay can need';

CREATE FUNCTION bq_cdc._blame_filter(culprit jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO bq_cdc.filter_faults (table_id, filter, position, ordinal, offence)
    VALUES ((culprit->'table')::bigint, (culprit->'filter')::integer, bq_cdc._lsn(coalesce(culprit#>'{change,0}', '0')),
            coalesce(culprit#>'{change,1}', '0')::bigint, culprit->>'offence');
    SELECT 'null'::jsonb;
$$;
COMMENT ON FUNCTION bq_cdc._blame_filter IS 'Internal: notes a row filter that has ended a worker';

CREATE FUNCTION bq_cdc._is_prepared(jsonb) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(EXISTS (SELECT FROM pg_prepared_xacts) AND EXISTS (
        SELECT FROM pg_locks
        WHERE pid IS NULL AND mode <> 'AccessShareLock'
          AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND relation IN (SELECT oid FROM pg_class WHERE relnamespace = 'bq_cdc'::regnamespace)))
$$;
COMMENT ON FUNCTION bq_cdc._is_prepared IS 'Internal: whether a prepared transaction has changed the configuration';

CREATE FUNCTION bq_cdc._writers(root jsonb) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted)
    SELECT coalesce(jsonb_agg(jsonb_build_object('xid', transactionid::text::bigint, 'pid', pid)), '[]')
    FROM locks
    WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock' AND virtualtransaction IN (
        SELECT virtualtransaction FROM locks
        WHERE mode = 'RowExclusiveLock' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND relation IN (SELECT bq_cdc._parts(root::bigint::oid)))
$$;
COMMENT ON FUNCTION bq_cdc._writers IS 'Internal: the open transactions that have written to a table, its partitions or its children';

CREATE FUNCTION bq_cdc._slot_created(slot jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO bq_cdc.slot_state AS s (incarnation, home, alive, confirmed)
    VALUES (1, slot->>'home', true, bq_cdc._lsn(slot->'confirmed'))
    ON CONFLICT (only_row) DO UPDATE
    SET incarnation = s.incarnation + 1, home = excluded.home, alive = true, confirmed = excluded.confirmed;
    SELECT 'null'::jsonb;
$$;
COMMENT ON FUNCTION bq_cdc._slot_created IS 'Internal: begins an incarnation of the slot';

-- The last free slot is left to the user.
CREATE FUNCTION bq_cdc._copy_slot(names jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(CASE WHEN count(*) + 2 > current_setting('max_replication_slots')::int THEN false
                         ELSE (pg_copy_logical_replication_slot((names->>0)::name, (names->>1)::name, true)).slot_name IS NOT NULL END)
    FROM pg_replication_slots
$$;
COMMENT ON FUNCTION bq_cdc._copy_slot IS 'Internal: makes the replayer''s temporary copy of the slot; false if there is none to spare';

CREATE FUNCTION bq_cdc._set_standbys(names jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE bq_cdc.slot_state SET standbys = ARRAY(SELECT jsonb_array_elements_text(names));
    SELECT 'null'::jsonb;
$$;
COMMENT ON FUNCTION bq_cdc._set_standbys IS 'Internal: tells the standbys which of them are waited for';

CREATE FUNCTION bq_cdc._failed_over(here jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE bq_cdc.destination SET home = here #>> '{}';
    DELETE FROM bq_cdc.foreign_places WHERE noted_by = here #>> '{}';
    UPDATE bq_cdc.slot_state SET home = here #>> '{}', standbys = '{}';
    SELECT bq_cdc._log('{"event": "failed_over", "detail": "This standby was promoted, and goes on from its copy of the slot."}');
$$;
COMMENT ON FUNCTION bq_cdc._failed_over IS 'Internal: makes a promoted standby the server that writes';

CREATE FUNCTION bq_cdc._slot_given_up(gap jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE bq_cdc.slot_state SET alive = false;
    UPDATE bq_cdc.table_progress SET phase = 'pending';
    SELECT bq_cdc._log(jsonb_build_object('event', 'gap', 'detail', gap)) WHERE gap <> 'null';
    SELECT bq_cdc._give_up(ARRAY(SELECT id FROM bq_cdc.departures), 'Its last changes were lost with the slot.');
    SELECT 'null'::jsonb;
$$;
COMMENT ON FUNCTION bq_cdc._slot_given_up IS 'Internal: ends an incarnation of the slot, with the reason if changes are lost';
