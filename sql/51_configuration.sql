-- What extension/src/api/configure reads and writes of tables. Each that Rust calls takes and returns one JSON value.

CREATE FUNCTION bq_cdc._invalid(option text, detail text, hint text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE 'invalid %', option USING ERRCODE = 'invalid_parameter_value', DETAIL = detail, HINT = hint;
END $$;
COMMENT ON FUNCTION bq_cdc._invalid IS 'Internal: refuses an option';

CREATE FUNCTION bq_cdc._call(function text, arguments jsonb, caller oid DEFAULT bq_cdc._caller()) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
DECLARE
    answer jsonb := bq_cdc._json(bq_cdc._configure_bytes(convert_to(
        jsonb_build_object('function', function, 'arguments', arguments, 'caller', caller::bigint)::text, 'UTF8')));
    n record;
BEGIN
    IF answer->'error' <> 'null' THEN
        RAISE '%', coalesce(answer#>>'{error,message}', 'cannot change the configuration') USING
            ERRCODE = answer#>>'{error,sqlstate}', DETAIL = answer#>>'{error,detail}', HINT = answer#>>'{error,hint}';
    END IF;
    FOR n IN SELECT * FROM jsonb_to_recordset(answer->'notices') AS n (is_warning boolean, message text, detail text, hint text) LOOP
        -- RAISE takes no option that is NULL.
        CASE WHEN n.is_warning AND n.detail IS NULL THEN RAISE WARNING '%', n.message USING HINT = n.hint;
             WHEN n.is_warning THEN RAISE WARNING '%', n.message USING DETAIL = n.detail, HINT = n.hint;
             WHEN n.detail IS NULL AND n.hint IS NULL THEN RAISE NOTICE '%', n.message;
             WHEN n.detail IS NULL THEN RAISE NOTICE '%', n.message USING HINT = n.hint;
             WHEN n.hint IS NULL THEN RAISE NOTICE '%', n.message USING DETAIL = n.detail;
             ELSE RAISE NOTICE '%', n.message USING DETAIL = n.detail, HINT = n.hint;
        END CASE;
    END LOOP;
    RETURN answer->'result';
END $$;
COMMENT ON FUNCTION bq_cdc._call IS 'Internal: runs a function of the shared library, and passes on its notices and its error';

CREATE FUNCTION bq_cdc._lock_configuration() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here text := bq_cdc._json(bq_cdc._live_bytes())->>'home';
BEGIN
    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE;
    PERFORM bq_cdc._convert_format_1();
    -- Before the first change on a copy of the database, every place is the original's.
    UPDATE bq_cdc.destination SET noted_by = here WHERE here NOT IN (home, noted_by);
    IF FOUND THEN
        INSERT INTO bq_cdc.foreign_places
        SELECT p->>'project', p->>'dataset', p->>'bq_name', here
        FROM (SELECT bq_cdc._place(t) FROM bq_cdc.sources t UNION ALL SELECT jsonb_array_elements(places) FROM bq_cdc._entries) found (p)
        ON CONFLICT DO NOTHING;
    ELSIF EXISTS (SELECT FROM bq_cdc.foreign_places) THEN
        -- The original may never have made the objects, and then this server has.
        DELETE FROM bq_cdc.foreign_places f USING bq_cdc.destination d, bq_cdc.sources t JOIN bq_cdc.table_state s ON s.table_id = t.id
        WHERE (f.bq_name, f.dataset, f.project) = (t.bq_name, coalesce(t.placement->>'dataset', d.dataset), d.project)
          AND s.state->>'owner' = d.owner AND d.home = here;
    END IF;
END $$;
COMMENT ON FUNCTION bq_cdc._lock_configuration IS 'Internal: lets one transaction at a time change the configuration';

CREATE FUNCTION bq_cdc._begin_change(jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM bq_cdc._lock_configuration();
    UPDATE bq_cdc.foreign_places SET is_claimable = false WHERE is_claimable;
    -- So that a call finds the same, whether or not the recorder has seen a swap.
    PERFORM bq_cdc._let_go_of_renamed();
    RETURN 'null';
END $$;
COMMENT ON FUNCTION bq_cdc._begin_change IS 'Internal: the same, for a change that could make a test copy of the database';

CREATE FUNCTION bq_cdc._destination(jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT jsonb_build_object('project', coalesce(project, ''), 'dataset', coalesce(dataset, ''),
                              'is_away', coalesce(home <> bq_cdc._json(bq_cdc._live_bytes())->>'home', false))
    FROM (SELECT) one LEFT JOIN bq_cdc.destination ON true);
END $$;
COMMENT ON FUNCTION bq_cdc._destination IS 'Internal: where tables go, and whether this server may write there';

CREATE FUNCTION bq_cdc._require_setup_for(is_polled jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT bq_cdc._require_setup(needs_wal => NOT is_polled::boolean);
    SELECT 'null'::jsonb;
$$;
COMMENT ON FUNCTION bq_cdc._require_setup_for IS 'Internal: raises unless the server can replicate such a table';

CREATE FUNCTION bq_cdc._follow_filter_names_of(source jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT bq_cdc._follow_filter_names(relation) FROM bq_cdc.sources WHERE relation = source::bigint::oid AND filter IS NOT NULL;
    SELECT 'null'::jsonb;
$$;
COMMENT ON FUNCTION bq_cdc._follow_filter_names_of IS 'Internal: brings the names in one table''s row filter up to date';

CREATE FUNCTION bq_cdc._seconds(written jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN CASE WHEN isfinite((written #>> '{}')::interval) THEN to_jsonb(extract(epoch FROM (written #>> '{}')::interval)) ELSE 'null' END;
EXCEPTION WHEN data_exception THEN
    RETURN 'null';
END $$;
COMMENT ON FUNCTION bq_cdc._seconds IS 'Internal: the length of an interval, or null if the text is none';

CREATE FUNCTION bq_cdc._place(t bq_cdc.sources) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object('project', project, 'dataset', coalesce(t.placement->>'dataset', dataset), 'bq_name', t.bq_name,
                              'write_mode', t.write_mode, 'added_as', t.added_as,
                              'keeps_rows', t.write_mode = 'append_only' OR t.keep_detached OR EXISTS (
                                  SELECT FROM bq_cdc.table_state WHERE table_id = t.id AND state#>'{predecessors,archives}' <> '[]'))
    FROM bq_cdc.destination
$$;
COMMENT ON FUNCTION bq_cdc._place IS 'Internal: where a table is written';

CREATE FUNCTION bq_cdc._is_foreign(place jsonb) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (SELECT FROM bq_cdc.foreign_places WHERE (bq_name, dataset, project) = (place->>'bq_name', place->>'dataset', place->>'project'))
$$;
COMMENT ON FUNCTION bq_cdc._is_foreign IS 'Internal: whether a place is that of the database''s original';

CREATE FUNCTION bq_cdc._entry(wanted bigint) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT jsonb_build_object(
        'id', e.id, 'standing', standing, 'is_gone', is_gone,
        'is_departing', EXISTS (SELECT FROM bq_cdc.departures d
                               WHERE d.relation = e.relation::oid OR e.places @> jsonb_build_array(d.place - 'keeps_rows')),
        'is_deleting', EXISTS (SELECT FROM bq_cdc.errands WHERE relation = e.relation::oid),
        'added_as', e.added_as, 'places', e.places, 'rule', t.rule, 'is_unasked', coalesce(t.is_unasked, false),
        'name', CASE WHEN is_gone THEN e.added_as ELSE e.relation::text END,
        'filter_by', coalesce(e.filter_by::oid::bigint, 0), 'exposures', coalesce(t.exposures, '[]'),
        'place', CASE WHEN t.id IS NOT NULL THEN bq_cdc._place(t) END,
        'foreign_places', ARRAY(SELECT p FROM jsonb_array_elements(e.places || CASE WHEN t.id IS NULL THEN '[]' ELSE bq_cdc._place(t) END) p
                                WHERE EXISTS (SELECT FROM bq_cdc.foreign_places) AND bq_cdc._is_foreign(p)),
        'options', jsonb_build_object('table', bq_cdc._bound(e.spec, e.binding), 'added_by', coalesce(e.added_by::oid::bigint, 0),
                                      'filter', CASE WHEN t.filter IS NOT NULL THEN bq_cdc._filter(t) END))
    FROM bq_cdc._entries e LEFT JOIN bq_cdc.sources t ON t.id = e.id WHERE e.id = wanted);
END $$;
COMMENT ON FUNCTION bq_cdc._entry IS 'Internal: one table that has options, or had some';

CREATE FUNCTION bq_cdc._replicated(jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT coalesce(jsonb_agg(bq_cdc._entry(id) ORDER BY id), '[]') FROM bq_cdc.sources WHERE NOT is_dormant);
END $$;
COMMENT ON FUNCTION bq_cdc._replicated IS 'Internal: every replicated table';

CREATE FUNCTION bq_cdc._split_name(name text, schema name) RETURNS name[]
LANGUAGE plpgsql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts name[];
BEGIN
    parts := parse_ident(name);
    RETURN CASE cardinality(parts) WHEN 1 THEN schema || parts WHEN 2 THEN parts END;
EXCEPTION WHEN invalid_parameter_value THEN
    RETURN NULL;
END $$;
COMMENT ON FUNCTION bq_cdc._split_name IS 'Internal: a table''s schema, which is this one by default, and its name; NULL if the text is no name';

-- `name` has its schema if a relation has it. Otherwise it is as it was typed, and `path` is the caller's search path.
CREATE FUNCTION bq_cdc._entries_named(wanted jsonb) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH dropped AS (
        SELECT id, place
        FROM unnest(coalesce(bq_cdc._texts(nullif(wanted->'path', 'null')), '{public}')) WITH ORDINALITY p (schema, place),
             bq_cdc._split_name(wanted->>'name', schema) parts, bq_cdc._namesakes(parts[1], parts[2]) id)
    SELECT coalesce(jsonb_agg(bq_cdc._entry(id) ORDER BY standing <> 'replicated', is_gone, id), '[]')
    FROM bq_cdc._entries
    WHERE relation = (wanted->>'relation')::oid
       OR is_gone AND id IN (SELECT id FROM dropped WHERE place = (SELECT min(place) FROM dropped))
$$;
COMMENT ON FUNCTION bq_cdc._entries_named IS 'Internal: the tables that a name or an OID may mean, the likeliest first';

CREATE FUNCTION bq_cdc._find_table(name jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT coalesce((SELECT to_jsonb(c.oid::bigint) FROM bq_cdc._split_name(name #>> '{}', 'public') parts, pg_namespace n, pg_class c
                     WHERE nspname = parts[1] AND relnamespace = n.oid AND relname = parts[2]), 'null'));
END $$;
COMMENT ON FUNCTION bq_cdc._find_table IS 'Internal: the OID of a table that a document names';

CREATE FUNCTION bq_cdc._relatives(subject jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN RETURN (
    WITH RECURSIVE this AS (SELECT c.oid, relnamespace, nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                            WHERE c.oid = subject::bigint::oid),
        below (relation) AS (SELECT oid FROM this UNION SELECT inhrelid FROM below JOIN pg_inherits ON inhparent = relation),
        namesakes (id) AS (SELECT bq_cdc._namesakes(nspname, relname) FROM this),
        predecessors AS (SELECT id FROM namesakes, LATERAL (SELECT successor FROM bq_cdc._successors WHERE id = namesakes.id OFFSET 0) s
                         WHERE successor = subject::bigint::oid),
        related (relation) AS (
            TABLE below UNION
            SELECT bq_cdc._lineage(ARRAY(SELECT oid FROM this UNION
                                         SELECT relation::oid FROM bq_cdc.catalog_changes WHERE relation::oid IN (TABLE below) UNION
                                         SELECT inhrelid FROM below JOIN pg_inherits ON inhrelid = relation
                                         GROUP BY inhrelid HAVING count(*) > 1))),
        others AS (SELECT e.id FROM related, LATERAL (SELECT id FROM bq_cdc._entries WHERE relation = related.relation OFFSET 0) e
                   UNION SELECT bq_cdc._bequests(ARRAY(TABLE related))
                   UNION TABLE namesakes EXCEPT TABLE predecessors)
    SELECT jsonb_build_object(
        'own', (SELECT bq_cdc._entry(id) FROM bq_cdc._entries WHERE relation = this.oid ORDER BY standing <> 'replicated' LIMIT 1),
        'predecessors', (SELECT coalesce(jsonb_agg(bq_cdc._entry(id) ORDER BY id DESC), '[]') FROM predecessors),
        'others', (SELECT coalesce(jsonb_agg(bq_cdc._entry(id) ORDER BY id), '[]')
                   FROM others, LATERAL (SELECT FROM bq_cdc._entries e WHERE e.id = others.id AND is_restricted
                                                                         AND relation IS DISTINCT FROM this.oid OFFSET 0) e),
        'vacated', (SELECT bq_cdc._entry(max(id)) FROM bq_cdc.sources WHERE former_relation = this.oid),
        -- They gave the name up before the predecessor got it, and are no parent or child of this table.
        'outdated', ARRAY(
            SELECT e.id FROM bq_cdc.sources p, (TABLE others UNION TABLE predecessors) kin,
            LATERAL (SELECT id, relation::oid FROM bq_cdc._entries WHERE id = kin.id OFFSET 0) e
            WHERE p.id IN (TABLE predecessors) AND (p.followed_schema, p.followed_name) = (nspname, relname) AND e.id <> p.id
              AND p.added_at > (SELECT max(at) FROM bq_cdc.catalog_changes
                                WHERE relation = e.relation AND kind = 'n' AND (schema, name) = (nspname, relname) AND origin = 2)
              AND e.relation NOT IN (TABLE below UNION ALL SELECT inhparent FROM pg_inherits WHERE inhrelid = this.oid UNION ALL
                                     SELECT other::oid FROM bq_cdc.catalog_changes WHERE kind = 'p' AND relation::oid IN (TABLE below))),
        'derivations', (SELECT coalesce(jsonb_agg(jsonb_build_object('name', name, 'origin', other_name, 'is_generated', kind = 'g')
                                                  ORDER BY at), '[]')
                        FROM related, LATERAL (SELECT * FROM bq_cdc.catalog_changes c
                                               WHERE c.relation = related.relation AND kind IN ('r', 'g') OFFSET 0) c
                        WHERE related.relation NOT IN (TABLE below)
                          AND NOT EXISTS (SELECT FROM bq_cdc._entries WHERE relation = related.relation AND is_restricted)),
        'rules', (SELECT coalesce(jsonb_agg(jsonb_build_array(bq_cdc._rule(r), bq_cdc._is_among(relname, loose_exclude)) ORDER BY id), '[]')
                  FROM bq_cdc._rules r WHERE namespace = relnamespace AND relname LIKE ANY (include)))
    FROM this);
END $$;
COMMENT ON FUNCTION bq_cdc._relatives IS 'Internal: all that bears on one table''s options';

CREATE FUNCTION bq_cdc._rivals(wanted jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT coalesce(jsonb_agg(jsonb_build_object('table_name', table_name, 'write_mode', write_mode, 'bq_name', bq_name) ORDER BY id), '[]')
    FROM bq_cdc._named, (SELECT coalesce(min(dataset), ''), wanted->>'bq_name' FROM bq_cdc.destination) d (usual, name)
    WHERE (starts_with(bq_name, name) OR starts_with(name, bq_name))
      AND coalesce(placement->>'dataset', usual) = coalesce(wanted->>'dataset', usual)
      AND NOT wanted->'ignored' @> to_jsonb(id));
END $$;
COMMENT ON FUNCTION bq_cdc._rivals IS 'Internal: the tables of a dataset whose names in BigQuery could clash with this one';

-- The caller has written to bq_cdc.sources already, so the position comes after its transaction's first.
CREATE FUNCTION bq_cdc._retire_filter(id bigint, filter jsonb, passes_over oid[] DEFAULT '{}') RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO bq_cdc.former_filters (table_id, filter, passes_over, replaced_by, replaced_at)
    SELECT $1, $2, $3, xid, pg_current_wal_insert_lsn() FROM (SELECT pg_current_xact_id()::text::bigint) own (xid)
    WHERE NOT EXISTS (SELECT FROM bq_cdc.former_filters WHERE (table_id, replaced_by) = ($1, xid));
$$;
COMMENT ON FUNCTION bq_cdc._retire_filter IS 'Internal: keeps the filter that holds for the commits before this one';

CREATE FUNCTION bq_cdc._is_same_place(one jsonb, other jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN one - 'keeps_rows' = other - 'keeps_rows';
COMMENT ON FUNCTION bq_cdc._is_same_place IS 'Internal: whether two places have the same objects in BigQuery';

-- Another table may have moved in under the same label.
CREATE FUNCTION bq_cdc._delete_places(relation oid, doomed jsonb) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM bq_cdc.departures WHERE EXISTS (SELECT FROM jsonb_array_elements(doomed) p WHERE bq_cdc._is_same_place(p, place));
    INSERT INTO bq_cdc.errands (kind, write_mode, bq_name, source, project, dataset, relation, place)
    SELECT DISTINCT 'delete', p->>'write_mode', p->>'bq_name', bq_cdc._source_label(p->>'added_as'), p->>'project', p->>'dataset', $1, p
    FROM jsonb_array_elements(doomed) p
    WHERE NOT EXISTS (SELECT FROM bq_cdc.sources t WHERE t.bq_name = p->>'bq_name' AND bq_cdc._is_same_place(bq_cdc._place(t), p)
                                                     AND t.id IN (SELECT table_id FROM bq_cdc.table_state))
$$;
COMMENT ON FUNCTION bq_cdc._delete_places IS 'Internal: has the sidecar delete what is in these places';

-- Both take their position after a write, and so after their transaction's first.
CREATE FUNCTION bq_cdc._arrive(arriving bigint) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM bq_cdc.arrivals WHERE table_id = arriving;
    INSERT INTO bq_cdc.arrivals VALUES (arriving, pg_current_xact_id()::text::bigint, pg_current_wal_insert_lsn());
$$;
COMMENT ON FUNCTION bq_cdc._arrive IS 'Internal: has a table get the commits after this one';

-- It never holds the salt. A polled table has no commits to wait for.
CREATE FUNCTION bq_cdc._depart(t bq_cdc.sources, paused boolean) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO bq_cdc.departures
    SELECT t.id, t.relation::oid, table_name, place,
           bq_cdc._intent(t) || jsonb_build_object('compact_every_s', NULL, 'retain_s', NULL, 'departure', jsonb_build_object(
               'project', place->'project', 'dataset', place->'dataset', 'location', location)),
           bq_cdc._source(t) #- '{options,salt}', $2,
           coalesce((SELECT max(at) FROM bq_cdc.catalog_changes
                     WHERE relation = t.relation::oid AND (kind = 'd' OR kind = 'n' AND at > now() - interval '1 min')), clock_timestamp())
    FROM bq_cdc._named n, bq_cdc.destination, bq_cdc._place(t) place
    WHERE n.id = t.id AND t.polling IS NULL AND t.relation IS NOT NULL AND NOT (bq_cdc._destination('null'::jsonb)->'is_away')::boolean;
    UPDATE bq_cdc.departures
    SET source = source || jsonb_build_object('until', jsonb_build_object(
        'xid', pg_current_xact_id()::text::bigint & 4294967295, 'at', pg_current_wal_insert_lsn() - '0/0'))
    WHERE id = t.id;
$$;
COMMENT ON FUNCTION bq_cdc._depart IS 'Internal: has a table that is about to lose its row still get the commits before this one';

-- A last read would also send what is written after the removal.
CREATE FUNCTION bq_cdc._end_reads(target bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    read_at timestamptz := (SELECT timestamptz '2000-01-01 00:00+00' + (state#>>'{poll,read_at}')::bigint * interval '1 microsecond'
                            FROM bq_cdc.table_state WHERE table_id = target);
    detail text := coalesce('It was removed, and BigQuery lacks whatever has changed since its last read, at ' || read_at || '.',
                            'It was removed before a read of it was whole.');
BEGIN
    PERFORM bq_cdc._log(jsonb_build_object('table', target, 'event', 'gap', 'detail', detail));
    RAISE NOTICE 'table "%" is no longer read', (SELECT table_name FROM bq_cdc._named WHERE id = target) USING
        DETAIL = detail, HINT = 'To have such a table read a last time, call bq_cdc.wait_for_sync before you remove it.';
END $$;
COMMENT ON FUNCTION bq_cdc._end_reads IS 'Internal: records the gap of a source without WAL that is removed';

CREATE FUNCTION bq_cdc._lock_source(wanted bigint) RETURNS bq_cdc.sources
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t bq_cdc.sources;
BEGIN
    SELECT * INTO t FROM bq_cdc.sources WHERE id = wanted FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RAISE 'could not serialize access to the configuration of bq_cdc' USING
            ERRCODE = 'serialization_failure', DETAIL = 'The table was added after this transaction took its snapshot.',
            HINT = 'Try the transaction again.';
    END IF;
    RETURN t;
END $$;
COMMENT ON FUNCTION bq_cdc._lock_source IS 'Internal: a row that the shared library has seen, and that is about to change';

CREATE FUNCTION bq_cdc._store_table(storing jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    new_binding bq_cdc._binding := convert_to(storing#>>'{table,binding}', 'UTF8')::bq_cdc._binding;
    author oid := nullif((storing->'filter_by')::bigint, 0);
    replaced bigint[] := ARRAY(SELECT jsonb_array_elements(storing->'replaces')::bigint);
    own bq_cdc.sources;
    was bq_cdc.sources;
    t bq_cdc.sources;
BEGIN
    IF storing->'id' = 'null' THEN
        -- The table itself may be among them.
        own := (SELECT s FROM bq_cdc.sources s WHERE id = ANY (replaced) AND relation = (storing#>>'{table,binding,relation}')::oid);
        PERFORM bq_cdc._remove(jsonb_build_object('id', own.id, 'standing', 'released', 'drop_data', false)) WHERE own.id IS NOT NULL;
        INSERT INTO bq_cdc.sources (spec, binding, added_as, added_by, filter_by, rule, places, paused, followed_schema, followed_name, is_unasked)
        VALUES (storing#>'{table,spec}', new_binding, storing->>'added_as', (storing->>'added_by')::oid, author,
                (storing->>'rule')::bigint, storing->'places',
                own.paused IS TRUE OR EXISTS (SELECT FROM bq_cdc.sources WHERE id = ANY (replaced) AND paused),
                storing#>>'{table,binding,schema}', storing#>>'{table,binding,name}', (storing->'is_unasked')::boolean)
        RETURNING * INTO t;
        PERFORM bq_cdc._log(CASE WHEN bq_cdc._is_same_place(bq_cdc._place(s), bq_cdc._place(t))
            THEN jsonb_build_object('table', t.id, 'event', 'table_replaced', 'detail', 'It goes on in the place of the table that had its name.')
            ELSE jsonb_build_object('table', s.id, 'event', 'table_removed', 'detail', 'A new table has its name.') END)
        FROM bq_cdc.sources s WHERE id = ANY (replaced);
        UPDATE bq_cdc.sources heir
        SET first_name = nullif(coalesce(s.first_name, ARRAY[s.followed_schema, s.followed_name]), ARRAY[t.followed_schema, t.followed_name])
        FROM bq_cdc.sources s
        WHERE heir.id = t.id AND t.is_unasked AND s.id = ANY (replaced) AND bq_cdc._is_same_place(bq_cdc._place(s), bq_cdc._place(t));
        -- The table of a dormant entry was answering for its place.
        UPDATE bq_cdc.sources other SET places = to_jsonb(ARRAY(
            SELECT p FROM jsonb_array_elements(other.places) p WHERE NOT bq_cdc._is_same_place(p, bq_cdc._place(t))))
        WHERE EXISTS (SELECT FROM bq_cdc.sources WHERE id = ANY (replaced) AND is_dormant)
          AND id <> t.id AND places @> jsonb_build_array(bq_cdc._place(t) - 'keeps_rows');
        UPDATE bq_cdc.catalog_changes c SET origin = 1 FROM bq_cdc._entries e
        WHERE id = ANY (replaced) AND c.relation = e.relation::oid AND kind = 'n' AND at >= e.added_at AND origin = 0;
        PERFORM bq_cdc._bequeath(relation, added_as) FROM bq_cdc._entries
        WHERE id = ANY (replaced) AND is_gone AND is_restricted AND relation IS NOT NULL;
        PERFORM bq_cdc._bequeath(c.relation::oid, t.added_as) FROM bq_cdc._entries e, bq_cdc.catalog_changes c
        WHERE id = ANY (replaced) AND e.added_as <> t.added_as AND kind = 'e'
          AND ARRAY[schema, name] = parse_ident(e.added_as)::name[];
        -- The last changes of a dropped table may be on their way, and no copy would bring them back.
        PERFORM bq_cdc._depart(s, s.paused) FROM bq_cdc.sources s WHERE id = ANY (replaced) AND (write_mode = 'append_only' OR keep_detached);
        DELETE FROM bq_cdc.sources WHERE id = ANY (replaced);
        -- The new copy replaces all that a mirror has in this place.
        DELETE FROM bq_cdc.departures WHERE place = bq_cdc._place(t) AND place @> '{"keeps_rows": false}';
        DELETE FROM bq_cdc.left_out WHERE id = ANY (replaced);
        DELETE FROM bq_cdc.refusals WHERE relation = t.relation;
    ELSE
        was := bq_cdc._lock_source((storing->'id')::bigint);
        IF storing->>'copy' = 'afresh' AND (was.write_mode = 'append_only' OR was.keep_detached) THEN
            PERFORM bq_cdc._depart(was, was.paused);
            PERFORM bq_cdc._give_up(ARRAY[was.id], 'It moved as its options changed, so its last changes are not in the place that it left.')
            WHERE (storing->'sends_other')::boolean AND NOT storing->'deletions' @> jsonb_build_array(bq_cdc._place(was));
        END IF;
        UPDATE bq_cdc.sources
        SET spec = storing#>'{table,spec}', binding = new_binding, added_by = (storing->>'added_by')::oid, filter_by = author,
            places = storing->'places', exposures = storing->'exposures', resyncs = resyncs + (storing->>'copy' = 'next_generation')::int,
            id = CASE storing->>'copy' WHEN 'afresh' THEN nextval('bq_cdc.source_tables_id_seq') ELSE id END,
            is_unasked = is_unasked AND (storing->'is_unasked')::boolean, doubt = NULL
        WHERE id = was.id RETURNING * INTO t;
        UPDATE bq_cdc.sources SET followed_schema = bound_schema, followed_name = bound_name, followed_since = DEFAULT, first_name = NULL
        WHERE id = t.id AND bq_name <> was.bq_name;
        PERFORM bq_cdc._retire_filter(t.id, bq_cdc._filter(was), bq_cdc._texts(storing->'filtered_parts')::oid[])
        WHERE (storing->'sends_other')::boolean;
    END IF;
    PERFORM bq_cdc._arrive(t.id) WHERE t.id IS DISTINCT FROM was.id;
    IF (storing->'has_new_filter')::boolean OR was.filter IS NOT NULL THEN
        DELETE FROM bq_cdc.filter_objects WHERE relation = t.relation AND (storing->'has_new_filter')::boolean;
        PERFORM bq_cdc._follow_filter_names(t.relation);
    END IF;
    INSERT INTO bq_cdc.catalog_changes
    SELECT clock_timestamp(), t.relation::oid, (part->>0)::oid, 0, 0, least((part->1)::int, 32767), '', '', '', 'c'
    FROM jsonb_array_elements(storing->'settled') part;
    PERFORM bq_cdc._make_salt() WHERE t.needs_salt;
    PERFORM bq_cdc._delete_places(t.relation, storing->'deletions') WHERE storing->'deletions' <> '[]';
    PERFORM bq_cdc._log(jsonb_build_object('table', t.id, 'event', e->0, 'detail', e->1)) FROM jsonb_array_elements(storing->'events') e;
    RETURN 'null';
END $$;
COMMENT ON FUNCTION bq_cdc._store_table IS 'Internal: stores a table''s options';

CREATE FUNCTION bq_cdc._name_table(wanted jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE bq_cdc.sources SET is_unasked = false WHERE id = wanted::bigint AND is_unasked;
    UPDATE bq_cdc.sources SET rule = NULL, exposures = jsonb_path_query_array(exposures, '$[*] ? (!(@.subject == "table"))')
    WHERE id = wanted::bigint AND CASE WHEN rule IS NOT NULL THEN bq_cdc._is_excluded(relation) END;
    RETURN to_jsonb(FOUND);
END $$;
COMMENT ON FUNCTION bq_cdc._name_table IS 'Internal: notes that a call has named a table; true if it is an excluded one that a rule added, and now goes on';

CREATE FUNCTION bq_cdc._remove(removing jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target bigint := removing->'id';
    t bq_cdc.sources;
BEGIN
    IF NOT EXISTS (SELECT FROM bq_cdc.left_out WHERE id = target) THEN
        t := bq_cdc._lock_source(target);
        -- A rule would otherwise add the table that has its name.
        PERFORM bq_cdc._mark(ARRAY(SELECT successor::oid FROM bq_cdc._successors JOIN bq_cdc._matches ON relation = successor WHERE id = target), 'removed')
        WHERE removing->>'standing' = 'removed';
        PERFORM bq_cdc._depart(t, paused => false);
        PERFORM bq_cdc._end_reads(target) WHERE t.polling IS NOT NULL AND NOT (removing->'drop_data')::boolean;
        DELETE FROM bq_cdc.sources WHERE id = target;
        INSERT INTO bq_cdc.left_out (id, standing, spec, binding, added_as, added_at, added_by, filter_by, places)
        VALUES (target,
                CASE WHEN removing->>'standing' <> 'removed'
                          OR EXISTS (SELECT FROM pg_class JOIN bq_cdc._rules ON namespace = relnamespace WHERE oid = t.relation)
                     THEN removing->>'standing' ELSE 'released' END,
                t.spec, t.binding, t.added_as, t.added_at, t.added_by, t.filter_by, t.places || bq_cdc._place(t));
    ELSIF (removing->'force')::boolean THEN
        PERFORM bq_cdc._give_up_deletions(target);
    END IF;
    IF (removing->'drop_data')::boolean THEN
        PERFORM bq_cdc._delete_places(relation, places) FROM bq_cdc.left_out WHERE id = target;
        DELETE FROM bq_cdc.protections
        WHERE source IN (SELECT bq_cdc._source_label(place->>'added_as') FROM bq_cdc.left_out, jsonb_array_elements(places) place WHERE id = target);
        UPDATE bq_cdc.left_out SET places = '[]' WHERE id = target;
    END IF;
    PERFORM bq_cdc._give_up(ARRAY(SELECT d.id FROM bq_cdc.departures d, bq_cdc.left_out l
                                  WHERE l.id = target AND (d.relation = l.relation::oid OR l.places @> jsonb_build_array(d.place - 'keeps_rows'))),
                            'It was removed without the changes that BigQuery did not have yet.')
    WHERE (removing->'force')::boolean;
    DELETE FROM bq_cdc.left_out l WHERE id = target AND standing = 'released' AND places = '[]' AND NOT is_restricted
                                    AND NOT EXISTS (SELECT FROM bq_cdc.errands WHERE relation = l.relation::oid);
    RETURN 'null';
END $$;
COMMENT ON FUNCTION bq_cdc._remove IS 'Internal: stops replicating a table, and remembers what it hid and where it was written';

CREATE FUNCTION bq_cdc._give_up_deletions(target bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    spared record;
    detail text;
BEGIN
    FOR spared IN DELETE FROM bq_cdc.errands e USING bq_cdc.left_out l WHERE l.id = target AND e.relation = l.relation::oid RETURNING e.* LOOP
        UPDATE bq_cdc.left_out SET places = places || spared.place WHERE id = target;
        detail := format('What is left of %s.%s.%s stays there.', spared.project, spared.dataset, spared.bq_name);
        PERFORM bq_cdc._log(jsonb_build_object('table', target, 'event', 'drop_given_up', 'detail', format('By %s. %s', bq_cdc._caller(), detail)));
        RAISE NOTICE 'the deletion is given up' USING DETAIL = detail;
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._give_up_deletions IS 'Internal: leaves a removed table''s data in BigQuery after all';
