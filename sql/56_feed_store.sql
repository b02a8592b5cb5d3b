-- What extension/src/events reads and writes. Each that it calls takes and returns one JSON value.

CREATE FUNCTION bq_cdc._seal(relation regclass, words text) RETURNS bq_cdc._private
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp
RETURN (pg_catalog.encode(pg_catalog.convert_to(relation::text, pg_catalog.getdatabaseencoding()), 'hex') || ':' || words)::bq_cdc._private;
COMMENT ON FUNCTION bq_cdc._seal IS 'Internal: a text for the readers of a table alone';

CREATE FUNCTION bq_cdc._unseal(sealed text) RETURNS text
LANGUAGE sql IMMUTABLE STRICT
RETURN pg_catalog.substr(sealed, pg_catalog.strpos(sealed, ':') + 1);
COMMENT ON FUNCTION bq_cdc._unseal IS 'Internal: the text in what such a value prints';

CREATE FUNCTION bq_cdc._event_key(relation oid) RETURNS pg_index
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT i FROM pg_index i WHERE indrelid = relation AND (indisprimary OR indisreplident) AND indisvalid
            ORDER BY indisprimary DESC LIMIT 1);
END $$;
COMMENT ON FUNCTION bq_cdc._event_key IS 'Internal: the index by which events find their rows';

CREATE FUNCTION bq_cdc._require_event_table(relation regclass, writer oid, rights text[]) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    c pg_class := (SELECT r FROM pg_class r WHERE oid = relation);
    who pg_roles := (SELECT r FROM pg_roles r WHERE oid = writer);
    key pg_index := bq_cdc._event_key(relation);
    lacking text;
    closed regnamespace;
    fault text[];
BEGIN
    IF c.oid IS NULL THEN
        RAISE 'the table for the events does not exist' USING
            ERRCODE = 'undefined_table', DETAIL = 'It is NULL, or has been dropped.', HINT = 'Name an ordinary table.';
    ELSIF who.oid IS NULL THEN
        RAISE 'the role that subscribed has been dropped' USING
            ERRCODE = 'undefined_object', DETAIL = 'Events are applied with its rights.',
            HINT = 'Call bq_cdc.subscribe again, as a role that may write to the table.';
    END IF;
    lacking := (SELECT string_agg(wanted, ', ') FROM unnest(rights) wanted WHERE NOT has_table_privilege(writer, relation, wanted));
    closed := (SELECT min(space) FROM pg_attribute, LATERAL (SELECT typnamespace FROM pg_type WHERE oid = atttypid OFFSET 0) t (space)
               WHERE attrelid = relation AND attnum > 0 AND NOT has_schema_privilege(writer, space, 'USAGE'));
    fault := CASE
        WHEN NOT has_schema_privilege(writer, c.relnamespace, 'USAGE') THEN ARRAY['42501',
            format('role %s may not use its schema', writer::regrole),
            format('Run: GRANT USAGE ON SCHEMA %s TO %s;', c.relnamespace::regnamespace, writer::regrole)]
        WHEN lacking IS NOT NULL THEN ARRAY['42501',
            format('role %s lacks %s on it', writer::regrole, lacking), format('Run: GRANT %s ON %s TO %s;', lacking, relation, writer::regrole)]
        -- A delete that a policy hides would still keep the key's events out, also those of other roles.
        WHEN c.relrowsecurity AND NOT (who.rolsuper OR who.rolbypassrls OR pg_has_role(writer, c.relowner, 'USAGE') AND NOT c.relforcerowsecurity)
            THEN ARRAY['42501', format('its row-level security applies to role %s', writer::regrole), 'Use a role that is not subject to it.']
        WHEN c.relkind NOT IN ('r', 'p') OR c.relpersistence = 't' OR c.relnamespace IN ('pg_catalog'::regnamespace, 'bq_cdc'::regnamespace)
            THEN ARRAY['42809', 'it is not an ordinary table', 'Name a table of your own that is neither temporary nor foreign.']
        WHEN c.relispartition THEN ARRAY['42809', 'it is a partition', format('Name %s, so that each key has one order.', pg_partition_root(relation))]
        WHEN c.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = relation)
            THEN ARRAY['42809', 'it has inheritance children, across which its key is not unique', 'Use a table without them.']
        WHEN EXISTS (SELECT FROM pg_rewrite WHERE ev_class = relation)
            THEN ARRAY['42809', 'it has rules, which INSERT ... ON CONFLICT cannot follow', 'Use triggers in their place.']
        WHEN closed IS NOT NULL THEN ARRAY['42501', format('role %s may not use the schema of a column''s type', writer::regrole),
            format('Run: GRANT USAGE ON SCHEMA %s TO %s;', closed, writer::regrole)]
        WHEN key.indexrelid IS NULL THEN ARRAY['55000', 'it has no primary key', format('Run: ALTER TABLE %s ADD PRIMARY KEY (...);', relation)]
        WHEN NOT key.indimmediate OR key.indisexclusion
            THEN ARRAY['55000', 'its primary key is deferrable or temporal', 'Give it a plain one, which INSERT ... ON CONFLICT can use.']
        WHEN EXISTS (SELECT FROM pg_attribute WHERE attrelid = relation AND attgenerated <> '' AND attnum = ANY (key.indkey[:key.indnkeyatts - 1]))
            THEN ARRAY['55000', 'its key has a generated column, which no event can give', 'Make that an ordinary column.']
        WHEN EXISTS (SELECT FROM pg_collation WHERE oid = ANY (key.indcollation) AND NOT collisdeterministic)
            THEN ARRAY['55000', 'its key has a nondeterministic collation', 'Use another collation, or the type citext.']
    END;
    IF fault IS NOT NULL THEN
        RAISE 'cannot apply events to %: %', relation, fault[2] USING
            ERRCODE = fault[1], DETAIL = 'An event reads, inserts, updates or deletes the one row with its key.', HINT = fault[3];
    END IF;
END $$;
COMMENT ON FUNCTION bq_cdc._require_event_table IS 'Internal: raises unless the role can apply events to the table';

CREATE FUNCTION bq_cdc._feed_of(wanted regclass) RETURNS bq_cdc.feeds
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    feed bq_cdc.feeds;
BEGIN
    SELECT * INTO feed FROM bq_cdc.feeds WHERE relation::oid = wanted AND relation::oid <> 0 FOR UPDATE;
    IF NOT FOUND THEN
        SELECT f.* INTO feed FROM bq_cdc.feeds f JOIN pg_class c ON c.oid = wanted AND relowner = f.owner::oid
        WHERE table_name = wanted::text ORDER BY used_at DESC LIMIT 1 FOR UPDATE OF f;
    END IF;
    RETURN feed;
END $$;
COMMENT ON FUNCTION bq_cdc._feed_of IS 'Internal: locks and gives the feed of a table, or else that of the last with its name and its owner';

CREATE FUNCTION bq_cdc._open_feed(wanted regclass, own bq_cdc.feeds) RETURNS bq_cdc.feeds
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key pg_index := bq_cdc._event_key(wanted);
    attnums smallint[] := key.indkey[:key.indnkeyatts - 1];
    names name[] := ARRAY(SELECT attname FROM unnest(attnums) WITH ORDINALITY k (attnum, n) JOIN pg_attribute USING (attnum)
                          WHERE attrelid = wanted ORDER BY n);
    its_owner oid := (SELECT relowner FROM pg_class WHERE oid = wanted);
BEGIN
    IF own.id IS NULL THEN
        PERFORM bq_cdc._require_unpublished();
        INSERT INTO bq_cdc.feeds (relation, table_name, owner, key_names, key_attnums, pepper)
        VALUES (wanted::oid, wanted, its_owner, names, attnums, bq_cdc._seal(wanted, gen_random_uuid()::text)) ON CONFLICT DO NOTHING;
        own := bq_cdc._feed_of(wanted);
    ELSIF own.relation::oid <> wanted THEN
        UPDATE bq_cdc.feed_rejections
        SET event = bq_cdc._seal(wanted, bq_cdc._unseal(event::text)), reason = bq_cdc._seal(wanted, bq_cdc._unseal(reason::text))
        WHERE feed = own.id;
        UPDATE bq_cdc.feeds SET relation = wanted::oid, pepper = bq_cdc._seal(wanted, bq_cdc._unseal(pepper::text)), key_attnums = '{}'
        WHERE id = own.id RETURNING * INTO own;
    END IF;
    IF own.key_names <> names AND own.key_attnums <> attnums THEN
        PERFORM bq_cdc._reset_feed(own, 'The table has another key.');
    END IF;
    -- Once in each transaction, so that one with an older snapshot fails instead of judging by old numbers.
    UPDATE bq_cdc.feeds SET table_name = wanted, owner = its_owner, key_names = names, key_attnums = attnums, used_at = now()
    WHERE id = own.id AND (table_name, owner::oid, key_names, key_attnums, used_at) <> (wanted::text, its_owner, names, attnums, now());
    RETURN own;
END $$;
COMMENT ON FUNCTION bq_cdc._open_feed IS 'Internal: makes a feed the table''s, or makes it a new one';

CREATE FUNCTION bq_cdc._reset_feed(own bq_cdc.feeds, why text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM bq_cdc.feed_keys WHERE feed = own.id;
    UPDATE bq_cdc.feeds SET used_at = now() WHERE id = own.id;
    INSERT INTO bq_cdc.event_log (table_name, relation, event, detail)
    SELECT own.table_name, own.relation::oid, 'events_reset', why WHERE own.id IS NOT NULL;
$$;
COMMENT ON FUNCTION bq_cdc._reset_feed IS 'Internal: forgets the sequence numbers of a table''s keys';

-- A name that is no keyword would be looked for in pg_temp first, or in any schema that the writer's path has before pg_catalog.
CREATE FUNCTION bq_cdc._qualified_type(type oid, modifier int) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN typnamespace = 'pg_catalog'::regnamespace
                 AND name !~ '^(smallint|integer|bigint|boolean|real|double|numeric|character|bit|time|timestamp|interval)([ ([]|$)'
                THEN 'pg_catalog.' || name ELSE name END
    FROM pg_type, format_type(type, modifier) name WHERE oid = type
$$;
COMMENT ON FUNCTION bq_cdc._qualified_type IS 'Internal: a type as SQL writes it, with the same meaning under every search_path';

CREATE FUNCTION bq_cdc._event_columns(relation oid) RETURNS TABLE (attnum smallint, is_array boolean, description jsonb)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH RECURSIVE inner_types (attnum, type, modifier, is_array) AS (
        SELECT attnum, atttypid, atttypmod, false FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT attnum, t.* FROM inner_types, LATERAL (
            SELECT coalesce(nullif(typbasetype, 0), typelem), greatest(modifier, typtypmod), is_array OR typtype <> 'd' FROM pg_type
            WHERE oid = type AND (typtype = 'd' OR typcategory = 'A') OFFSET 0) t)
    SELECT a.attnum, i.is_array, jsonb_build_object(
        'name', attname, 'sql_name', quote_ident(attname), 'is_fixed', attidentity = 'a',
        'sql_type', CASE WHEN t.oid = 'timestamp'::regtype THEN format_type('timestamptz'::regtype, modifier) || CASE WHEN i.is_array THEN '[]' ELSE '' END
                         ELSE bq_cdc._qualified_type(atttypid, atttypmod) END,
        'kind', CASE WHEN t.oid = 'bytea'::regtype THEN 'bytes' WHEN t.oid = 'date'::regtype THEN 'date' WHEN t.typcategory = 'D' THEN 'time'
                     WHEN t.oid = 'numeric'::regtype THEN 'decimal' WHEN t.typname = 'citext' THEN 'caseless' ELSE 'other' END,
        'omitted', CASE WHEN attgenerated <> '' THEN 'generated'
                        WHEN attidentity <> '' OR tree ~ '[{]SQLVALUEFUNCTION ' OR EXISTS (
                            SELECT FROM regexp_matches(tree, ':(?:op)?funcid ([0-9]+)', 'g') called
                            -- Of Postgres's own stable functions, those with arguments are casts and the like.
                            WHERE (SELECT provolatile = 'v' OR provolatile = 's' AND (
                                              pronamespace <> 'pg_catalog'::regnamespace OR proname = 'current_setting'
                                              OR pronargs = 0 AND NOT starts_with(proname, 'json'))
                                   FROM pg_proc WHERE oid = called[1]::oid)) THEN 'kept'
                        WHEN tree IS NULL THEN 'null' ELSE 'default' END)
    FROM inner_types i JOIN pg_attribute a ON a.attrelid = relation AND a.attnum = i.attnum,
    LATERAL (SELECT * FROM pg_type WHERE oid = i.type AND typtype <> 'd' AND typcategory <> 'A' OFFSET 0) t,
    LATERAL (SELECT coalesce((SELECT adbin FROM pg_attrdef WHERE adrelid = relation AND adnum = a.attnum),
                             (SELECT typdefaultbin FROM pg_type WHERE oid = atttypid))::text COLLATE "C" OFFSET 0) d (tree)
    ORDER BY 1;
END $$;
COMMENT ON FUNCTION bq_cdc._event_columns IS 'Internal: the columns as extension/events/src/table.rs describes them';

CREATE FUNCTION bq_cdc._begin_events(call jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    wanted regclass := (call->>'relation')::oid;
    writer oid := call->>'writer';
    its_name text := wanted;
    feed bq_cdc.feeds;
    key pg_index;
    parts oid[];
BEGIN
    PERFORM bq_cdc._require_event_table(wanted, writer, '{SELECT, INSERT, UPDATE}');
    EXECUTE format('LOCK TABLE ONLY %s IN ROW EXCLUSIVE MODE', wanted);
    -- It may have been altered or swapped while we waited.
    wanted := its_name;
    PERFORM bq_cdc._require_event_table(wanted, writer, '{SELECT, INSERT, UPDATE}');
    feed := bq_cdc._feed_of(wanted);
    -- We do not look for rows ourselves: planning a query on the table would run its owner's code with our rights.
    IF feed.relation::oid <> wanted AND call->'has_rows' = 'null' THEN
        RETURN jsonb_build_object('successor', its_name);
    END IF;
    feed := bq_cdc._open_feed(wanted, CASE WHEN feed.relation::oid = wanted OR call->'has_rows' = 'true' THEN feed END);
    parts := ARRAY(SELECT bq_cdc._parts(wanted));
    key := bq_cdc._event_key(wanted);
    RETURN (
        WITH c AS MATERIALIZED (SELECT * FROM bq_cdc._event_columns(wanted) WITH ORDINALITY)
        SELECT jsonb_build_object('feed', jsonb_build_object(
            'id', feed.id, 'pepper', bq_cdc._unseal(feed.pepper::text),
            'deferrable', ARRAY(
                SELECT DISTINCT jsonb_build_array(format('%s.%I', connamespace::regnamespace, conname), condeferred)
                FROM pg_trigger, LATERAL (SELECT * FROM pg_constraint WHERE oid = tgconstraint OFFSET 0) k
                WHERE tgrelid = ANY (parts) AND tgdeferrable AND conparentid = 0 AND has_schema_privilege(writer, connamespace, 'USAGE')),
            'table', jsonb_build_object(
                'pace', CASE WHEN (SELECT bool_or(NOT tgisinternal) OR bool_or(tgfoid = '"RI_FKey_check_ins"'::regproc)
                                                                        AND bool_or(tgtype & 8 <> 0 AND tgconstrrelid <> 0)
                                   FROM pg_trigger WHERE tgrelid = ANY (parts)) THEN 'in_order'
                             WHEN EXISTS (SELECT FROM bq_cdc.sources t WHERE t.write_mode = 'append_only'
                                            AND (t.relation = ANY (parts) OR t.relation IN (SELECT inhparent FROM pg_inherits WHERE inhrelid = wanted)))
                             THEN 'every_version' ELSE 'freely' END,
                'name', its_name, 'columns', (SELECT jsonb_agg(description ORDER BY ordinality) FROM c),
                'key', ARRAY(
                    SELECT jsonb_build_object('column', c.ordinality - 1, 'is_array', is_array, 'equals', (
                        SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
                        FROM pg_opclass o JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 3)
                        JOIN pg_operator p ON p.oid = amopopr WHERE o.oid = key.indclass[n]))
                    FROM generate_series(0, key.indnkeyatts - 1) n JOIN c ON attnum = key.indkey[n] ORDER BY n)))));
END $$;
COMMENT ON FUNCTION bq_cdc._begin_events IS 'Internal: locks a table and its feed, and describes both';

-- Each key is looked up in the index, whatever the statistics of a table that grows this fast say.
CREATE FUNCTION bq_cdc._key_versions(call jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
DECLARE
    own bigint := call->'feed';
BEGIN
    RETURN (SELECT coalesce(jsonb_agg((SELECT version FROM bq_cdc.feed_keys WHERE (feed, key) = (own, wanted::uuid)) ORDER BY n), '[]')
            FROM jsonb_array_elements_text(call->'keys') WITH ORDINALITY k (wanted, n));
END $$;
COMMENT ON FUNCTION bq_cdc._key_versions IS 'Internal: the version of each of these keys, or null';

CREATE FUNCTION bq_cdc._begin_set(own jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN jsonb_build_array(nextval('bq_cdc.feed_ids'), EXISTS (SELECT FROM bq_cdc.feed_rejections WHERE feed = own::bigint));
END $$;
COMMENT ON FUNCTION bq_cdc._begin_set IS 'Internal: a number for the next set of events, and whether rejected events wait';

CREATE FUNCTION bq_cdc._store_rejections(own bq_cdc.feeds, rejections jsonb, retried bigint[]) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM bq_cdc.feed_rejections
    WHERE feed = own.id AND id = ANY (ARRAY(SELECT unnest(retried) EXCEPT SELECT id FROM jsonb_to_recordset(rejections) r (id bigint)));
    INSERT INTO bq_cdc.feed_rejections (feed, event, reason, bytes, identity, published, arrival)
    SELECT own.id, bq_cdc._seal(own.relation::oid, event), bq_cdc._seal(own.relation::oid, reason), octet_length(event), identity, published, arrival
    FROM jsonb_to_recordset(rejections) r (id bigint, event text, reason text, identity uuid, published text, arrival bigint)
    WHERE id IS NULL ON CONFLICT DO NOTHING;
    IF FOUND THEN
        RETURN (SELECT count(*) <= 100000 AND sum(bytes) <= 2 ^ 30 FROM bq_cdc.feed_rejections WHERE feed = own.id);
    END IF;
    UPDATE bq_cdc.feed_rejections f SET reason = bq_cdc._seal(own.relation::oid, r.reason)
    FROM jsonb_to_recordset(rejections) r (id bigint, reason text) WHERE (f.feed, f.id) = (own.id, r.id);
    RETURN true;
END $$;
COMMENT ON FUNCTION bq_cdc._store_rejections IS 'Internal: keeps the events that are new or still rejected; false if they are too many';

CREATE FUNCTION bq_cdc._heir_of(f bq_cdc.feeds) RETURNS regclass
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT oid::regclass FROM pg_class c
    WHERE oid = to_regclass(f.table_name) AND relowner = f.owner::oid AND NOT EXISTS (SELECT FROM bq_cdc.feeds WHERE relation::oid = c.oid)
$$;
COMMENT ON FUNCTION bq_cdc._heir_of IS 'Internal: the table that may go on with a feed in the place of its own';

-- Pub/Sub holds a message for 31 days at most.
CREATE FUNCTION bq_cdc._sweep_feeds(own bigint, most integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    lasting CONSTANT interval := '32 days';
    horizon timestamptz := now() - lasting;
    orphan bigint;
BEGIN
    -- A rejected event can be applied at any time, so the deletes that would have kept it out stay.
    DELETE FROM bq_cdc.feed_keys WHERE feed = own AND key = ANY (ARRAY(
        SELECT key FROM bq_cdc.feed_keys
        WHERE feed = own AND deleted_at < least(horizon, (SELECT rejected_at - lasting FROM bq_cdc.feed_rejections WHERE feed = own ORDER BY id LIMIT 1))
        ORDER BY deleted_at LIMIT most));
    SELECT id INTO orphan FROM bq_cdc.feeds f
    WHERE used_at < horizon AND NOT EXISTS (SELECT FROM pg_class WHERE oid = f.relation::oid) AND bq_cdc._heir_of(f) IS NULL
    LIMIT 1 FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        DELETE FROM bq_cdc.feed_keys WHERE feed = orphan AND key = ANY (ARRAY(SELECT key FROM bq_cdc.feed_keys WHERE feed = orphan LIMIT most));
        IF NOT FOUND THEN
            DELETE FROM bq_cdc.feed_rejections WHERE feed = orphan;
            DELETE FROM bq_cdc.feeds WHERE id = orphan;
        END IF;
    END IF;
END $$;
COMMENT ON FUNCTION bq_cdc._sweep_feeds IS 'Internal: forgets some of the old deletes of a feed, and some of a dropped table''s keys';

CREATE FUNCTION bq_cdc._store_events(call jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    own bq_cdc.feeds := (SELECT f FROM bq_cdc.feeds f WHERE id = (call->'feed')::bigint);
BEGIN
    INSERT INTO bq_cdc.feed_keys
    SELECT own.id, key, version, CASE WHEN is_deleted THEN now() END
    FROM jsonb_to_recordset(call->'changed') c (key uuid, version text, is_deleted boolean)
    ON CONFLICT (feed, key) DO UPDATE SET version = excluded.version, deleted_at = excluded.deleted_at;
    PERFORM bq_cdc._sweep_feeds(own.id, 100 + 2 * jsonb_array_length(call->'changed'));
    IF call->'rejections' = '[]' AND call->'retried' = '[]' THEN
        RETURN 'true';
    END IF;
    RETURN to_jsonb(bq_cdc._store_rejections(own, call->'rejections', ARRAY(SELECT jsonb_array_elements(call->'retried')::bigint)));
END $$;
COMMENT ON FUNCTION bq_cdc._store_events IS 'Internal: stores what a set of events has come to; false if too many are rejected';

CREATE FUNCTION bq_cdc._next_rejections(call jsonb) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(jsonb_agg(jsonb_build_object('id', id, 'event', bq_cdc._unseal(event::text), 'published', published, 'arrival', arrival)
                              ORDER BY id), '[]')
    FROM (SELECT *, sum(bytes) OVER (ORDER BY id) - bytes AS before FROM bq_cdc.feed_rejections
          WHERE feed = (call->'feed')::bigint AND id > (call->'after')::bigint
            AND (call->'ids' = 'null' OR id IN (SELECT value::bigint FROM jsonb_array_elements(nullif(call->'ids', 'null'))))
          ORDER BY id LIMIT (call->'events')::int) next
    WHERE before < (call->'bytes')::int
$$;
COMMENT ON FUNCTION bq_cdc._next_rejections IS 'Internal: the next rejected events to be applied again';
