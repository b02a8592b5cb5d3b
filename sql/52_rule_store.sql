-- What extension/src/api/configure reads and writes of rules. Each that Rust calls takes and returns one JSON value.

CREATE FUNCTION bq_cdc._rule(r bq_cdc._rules) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object(
        'id', r.id, 'namespace', r.namespace::oid::bigint, 'schema', r.namespace::text, 'added_by', r.added_by::oid::bigint,
        'filter_by', coalesce(r.filter_by, r.added_by)::oid::bigint,
        'include', r.include, 'exclude', r.exclude, 'modes', r.modes,
        'options', r.options || jsonb_build_object('write_mode', r.write_mode))
$$;
COMMENT ON FUNCTION bq_cdc._rule IS 'Internal: one rule';

CREATE FUNCTION bq_cdc._stored_rules(jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT coalesce(jsonb_agg(bq_cdc._rule(r) ORDER BY id), '[]') FROM bq_cdc._rules r WHERE nspname IS NOT NULL);
END $$;
COMMENT ON FUNCTION bq_cdc._stored_rules IS 'Internal: every rule whose schema exists';

CREATE FUNCTION bq_cdc._followable(wanted jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    schema regnamespace := CASE jsonb_typeof(wanted) WHEN 'string' THEN (wanted #>> '{}')::regnamespace
                                                     WHEN 'number' THEN wanted::bigint::oid::regnamespace END;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace
                   WHERE oid = schema AND nspname NOT IN ('bq_cdc', 'information_schema') AND NOT starts_with(nspname, 'pg_')) THEN
        RAISE 'cannot replicate schema %', coalesce('"' || schema || '"', 'NULL') USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'add_schema takes a schema that belongs neither to Postgres nor to bq_cdc.',
            HINT = 'Give the schema that has your tables, such as public.';
    END IF;
    RETURN jsonb_build_object('oid', schema::oid::bigint, 'name', schema::text);
END $$;
COMMENT ON FUNCTION bq_cdc._followable IS 'Internal: a schema by its OID or its name; raises unless it can be followed';

CREATE FUNCTION bq_cdc._texts(list jsonb) RETURNS text[]
LANGUAGE sql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT jsonb_array_elements_text(list))
$$;
COMMENT ON FUNCTION bq_cdc._texts IS 'Internal: a JSON array of strings as an array';

CREATE FUNCTION bq_cdc._unmatched(rule jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    WITH tables AS (SELECT relname FROM pg_class WHERE relnamespace = (rule->>'schema')::oid AND relkind IN ('r', 'p', 'f', 'v', 'm')),
         patterns (argument, pattern) AS (
            SELECT 'include', unnest(bq_cdc._texts(rule->'include')) UNION ALL
            SELECT 'exclude', unnest(bq_cdc._texts(rule->'exclude')) UNION ALL
            SELECT 'modes', jsonb_object_keys(rule->'modes'))
    SELECT coalesce(jsonb_agg(jsonb_build_object('argument', argument, 'pattern', pattern, 'loosely', loosely)), '[]')
    FROM patterns,
         bq_cdc._loosely(ARRAY[pattern], (SELECT nspname FROM pg_namespace WHERE oid = (rule->>'schema')::oid)) loose,
         LATERAL (SELECT min(relname::text) FROM tables WHERE bq_cdc._is_among(relname, loose)) l (loosely)
    WHERE CASE argument WHEN 'exclude' THEN loosely IS NULL ELSE NOT EXISTS (SELECT FROM tables WHERE relname LIKE pattern) END);
END $$;
COMMENT ON FUNCTION bq_cdc._unmatched IS 'Internal: the patterns of a rule that match no table';

CREATE FUNCTION bq_cdc._included_columns(rule jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT coalesce(jsonb_agg(DISTINCT attname), '[]')
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped,
         bq_cdc._loosely(bq_cdc._texts(rule->'exclude'), (SELECT nspname FROM pg_namespace WHERE oid = (rule->>'schema')::oid)) excluded
    WHERE relnamespace = (rule->>'schema')::oid AND relkind IN ('r', 'p', 'f', 'v', 'm')
        AND relname LIKE ANY (bq_cdc._texts(rule->'include'))
        AND CASE WHEN c.oid IN (SELECT jsonb_array_elements_text(rule->'listed')::oid) THEN true
                 -- An excluded table goes on only if it was added by name.
                 WHEN bq_cdc._is_among(relname, excluded) THEN c.oid IN (SELECT relation::oid FROM bq_cdc.sources s WHERE s.rule IS NULL)
                 ELSE relkind IN ('r', 'p', 'f') OR (rule->'is_polled')::boolean OR c.oid IN (SELECT relation::oid FROM bq_cdc.sources) END);
END $$;
COMMENT ON FUNCTION bq_cdc._included_columns IS 'Internal: the names of the columns of the tables that a rule would hide them in';

CREATE FUNCTION bq_cdc._mark(relations oid[], wanted text) RETURNS SETOF bigint
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
    WITH marked AS (
            UPDATE bq_cdc.left_out SET standing = wanted
            WHERE relation = ANY (relations) AND standing NOT IN (wanted, 'excluded') RETURNING id),
        made AS (
            INSERT INTO bq_cdc.left_out (standing, binding, added_as)
            SELECT wanted, jsonb_build_object('schema', nspname, 'name', relname)::text::bq_cdc._binding, c.oid::regclass::text
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE c.oid = ANY (relations) AND NOT EXISTS (SELECT FROM bq_cdc._entries WHERE relation = c.oid)
            RETURNING id)
    TABLE marked UNION ALL TABLE made
$$;
COMMENT ON FUNCTION bq_cdc._mark IS 'Internal: keeps the rules from these tables unless they are replicated, and gives the entries that changed';

CREATE FUNCTION bq_cdc._keep_exclusions(ending bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM bq_cdc._mark(ARRAY(
        SELECT c.oid FROM bq_cdc._rules r JOIN pg_class c ON relkind IN ('r', 'p', 'f', 'v', 'm') AND (
            relnamespace = r.namespace OR c.oid IN (SELECT relation::oid FROM bq_cdc.catalog_changes WHERE kind = 'n'))
        WHERE r.id = ending AND r.exclude <> '{}' AND CASE
            WHEN NOT EXISTS (SELECT FROM bq_cdc._entries WHERE relation = c.oid AND standing IN ('replicated', 'excluded'))
            THEN bq_cdc._is_excluded(c.oid) END), 'excluded');
END $$;
COMMENT ON FUNCTION bq_cdc._keep_exclusions IS 'Internal: has the tables that a rule excludes stay out once the rule is replaced or removed';

CREATE FUNCTION bq_cdc._store_rule(rule jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    schema regnamespace := (rule->>'schema')::oid;
    stored bigint := coalesce((rule->>'id')::bigint, nextval('bq_cdc.watched_schemas_id_seq'));
BEGIN
    IF NOT has_schema_privilege((rule->>'added_by')::oid, schema, 'USAGE') THEN
        RAISE 'permission denied for schema %', schema USING
            ERRCODE = 'insufficient_privilege',
            DETAIL = 'A role can replicate only what it may read.',
            HINT = format('Have this run: GRANT USAGE ON SCHEMA %s TO %s;', schema, (rule->>'added_by')::oid::regrole);
    END IF;
    PERFORM bq_cdc._keep_exclusions(stored) FROM bq_cdc.watched_schemas WHERE id = stored AND exclude <> bq_cdc._texts(rule->'exclude');
    INSERT INTO bq_cdc.watched_schemas AS w (id, namespace, include, exclude, write_mode, modes, options, added_by)
    VALUES (stored, schema::text, bq_cdc._texts(rule->'include'), bq_cdc._texts(rule->'exclude'), rule#>>'{options,write_mode}',
            rule->'modes', (rule->'options') - 'write_mode', (rule->>'added_by')::oid)
    ON CONFLICT (id) DO UPDATE
    SET exclude = EXCLUDED.exclude, write_mode = EXCLUDED.write_mode, modes = EXCLUDED.modes, options = EXCLUDED.options,
        filter_by = CASE WHEN (rule->'keeps_filter')::boolean THEN coalesce(w.filter_by, w.added_by) END,
        added_by = EXCLUDED.added_by, since = CASE WHEN w.exclude = EXCLUDED.exclude THEN w.since ELSE EXCLUDED.since END;
    PERFORM bq_cdc._follow_schema_names();
    RETURN to_jsonb(stored);
END $$;
COMMENT ON FUNCTION bq_cdc._store_rule IS 'Internal: stores a rule, and gives its id';

CREATE FUNCTION bq_cdc._drop_rule(ending jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM bq_cdc._keep_exclusions(ending::bigint);
    DELETE FROM bq_cdc.watched_schemas WHERE id = ending::bigint;
    DELETE FROM bq_cdc.sources WHERE rule = ending::bigint AND is_dormant;
    UPDATE bq_cdc.sources SET rule = NULL WHERE rule = ending::bigint;
    UPDATE bq_cdc.left_out SET standing = 'released'
    WHERE standing = 'removed' AND NOT EXISTS (SELECT FROM pg_class JOIN bq_cdc._rules ON namespace = relnamespace WHERE oid = relation);
    DELETE FROM bq_cdc.refusals WHERE relation NOT IN (SELECT relation FROM bq_cdc._unclaimed);
    RETURN 'null';
END $$;
COMMENT ON FUNCTION bq_cdc._drop_rule IS 'Internal: ends a rule; the tables that it added go on';

CREATE FUNCTION bq_cdc._is_excluded_now(subject jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT to_jsonb(bq_cdc._is_excluded(subject::bigint::oid)));
END $$;
COMMENT ON FUNCTION bq_cdc._is_excluded_now IS 'Internal: whether no rule may add a table';

CREATE FUNCTION bq_cdc._now_excluded(schema jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT coalesce(jsonb_agg(bq_cdc._entry(id) ORDER BY id), '[]')
    FROM (SELECT id, relation FROM bq_cdc.sources JOIN pg_class ON oid = relation
          WHERE rule IS NOT NULL AND relnamespace = schema::bigint::oid OFFSET 0) t
    WHERE bq_cdc._is_excluded(relation));
END $$;
COMMENT ON FUNCTION bq_cdc._now_excluded IS 'Internal: the tables of a schema that a rule added, and that are excluded';

CREATE FUNCTION bq_cdc._replicated_under(wanted jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT coalesce(jsonb_agg(c.oid::bigint ORDER BY relname), '[]')
    FROM bq_cdc._rules r JOIN pg_class c ON relnamespace = r.namespace AND relname LIKE ANY (r.include) JOIN bq_cdc.sources ON relation = c.oid
    WHERE r.id = wanted::bigint);
END $$;
COMMENT ON FUNCTION bq_cdc._replicated_under IS 'Internal: the replicated tables that a rule''s include matches';

-- A former schema is known only by its name. Once no schema has that name, it may have been renamed to any other.
CREATE FUNCTION bq_cdc._restricted_in(wanted jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT coalesce(jsonb_agg(bq_cdc._entry(id) ORDER BY id), '[]')
    FROM bq_cdc._entries e, (SELECT bq_cdc._texts(wanted)::name[], ARRAY(SELECT nspname FROM pg_namespace)) w (schemas, present)
    WHERE is_restricted AND (
        bound_schema::name = ANY (schemas) OR NOT present @> schemas
        OR EXISTS (SELECT FROM bq_cdc._names n
                   WHERE n.relation = e.relation::oid AND (n.schema = ANY (schemas) OR n.schema <> ALL (present)))));
END $$;
COMMENT ON FUNCTION bq_cdc._restricted_in IS 'Internal: the tables that hide something, and that are or were in one of these schemas';

CREATE FUNCTION bq_cdc._candidates_of(wanted jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT coalesce(jsonb_agg(jsonb_build_object(
               'relation', relation::oid::bigint, 'name', relation::text, 'rule', bq_cdc._rule(r), 'write_mode', c.write_mode,
               'fingerprint', fingerprint, 'is_new', is_new, 'is_permitted', may.is_permitted)
               -- The recorder's order is random, so that its deadline does not always fall before the same table.
               ORDER BY is_new AND wanted ? 'shuffled' DESC, CASE WHEN wanted ? 'shuffled' THEN random() END, relation::text COLLATE "C"), '[]')
    FROM bq_cdc._candidates c JOIN bq_cdc._rules r ON r.id = c.rule,
    LATERAL (SELECT bool_or(has_function_privilege(a.oid, p.oid, 'EXECUTE')) FROM pg_roles a, pg_proc p
             WHERE a.oid = r.added_by AND pronamespace = 'bq_cdc'::regnamespace AND proname = 'add_table') may (is_permitted)
    WHERE c.rule = coalesce((wanted->'rule')::bigint, c.rule) AND (is_new OR NOT wanted @> '{"only_new": true}'));
END $$;
COMMENT ON FUNCTION bq_cdc._candidates_of IS 'Internal: the tables that one rule, or any, has yet to add';

CREATE FUNCTION bq_cdc._view_facts(subject jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    WITH RECURSIVE reads (relation, attnum) AS (
            SELECT subject::bigint::oid, 0
            UNION
            SELECT refobjid, refobjsubid FROM reads JOIN pg_rewrite r ON ev_class = relation AND ev_type = '1'
            JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid AND refclassid = 'pg_class'::regclass)
    SELECT jsonb_build_object(
        'names', ARRAY(SELECT attname FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
                       WHERE attrelid IN (SELECT relation FROM reads) AND relkind NOT IN ('v', 'm') AND attnum > 0),
        -- Each column of each query in it comes straight from a column of its name.
        'is_plain', NOT EXISTS (
            SELECT FROM pg_rewrite, regexp_matches(ev_action::text,
                ':resname ([^ ]+) :ressortgroupref [0-9]+ :resorigtbl ([0-9]+) :resorigcol ([0-9]+) :resjunk false', 'g') m
            WHERE ev_class IN (SELECT relation FROM reads) AND NOT EXISTS (
                SELECT FROM pg_attribute WHERE attrelid = m[2]::oid AND attnum = m[3]::int AND attname = m[1])),
        'has_whole_row', EXISTS (SELECT FROM pg_rewrite WHERE ev_class IN (SELECT relation FROM reads) AND ev_action::text LIKE '%:varattno 0 %'),
        'tables', ARRAY(
            SELECT jsonb_build_object('relation', relation::bigint, 'is_excluded', bq_cdc._is_excluded(relation),
                                      'columns', array_remove(array_agg(attname), NULL))
            FROM reads LEFT JOIN pg_attribute a ON (attrelid, a.attnum) = (relation, reads.attnum)
            WHERE relation <> subject::bigint::oid GROUP BY relation)));
END $$;
COMMENT ON FUNCTION bq_cdc._view_facts IS 'Internal: the relations and the columns that a view reads';

-- An idle server stays idle: the same refusal again writes nothing.
CREATE FUNCTION bq_cdc._refuse(refusal jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO bq_cdc.refusals (relation, fingerprint, reason, hint)
    SELECT n.* FROM jsonb_to_record(refusal) AS n (relation oid, fingerprint text, reason text, hint text)
    WHERE NOT EXISTS (SELECT FROM bq_cdc.refusals r
                      WHERE (r.relation, r.fingerprint, r.reason, r.hint) IS NOT DISTINCT FROM (n.relation, n.fingerprint, n.reason, n.hint))
    ON CONFLICT (relation) DO UPDATE SET fingerprint = excluded.fingerprint, reason = excluded.reason, hint = excluded.hint;
    SELECT 'null'::jsonb;
$$;
COMMENT ON FUNCTION bq_cdc._refuse IS 'Internal: notes why a rule cannot add a table';

CREATE FUNCTION bq_cdc._log_added(subject jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT bq_cdc._log(jsonb_build_object('table', id, 'event', 'table_added', 'detail', 'It is new in a followed schema.'))
    FROM bq_cdc.sources WHERE relation = subject::bigint::oid
$$;
COMMENT ON FUNCTION bq_cdc._log_added IS 'Internal: notes that the recorder has added a table';

CREATE FUNCTION bq_cdc._left_out_names(jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    SELECT coalesce(jsonb_agg(relation::text), '[]') FROM bq_cdc._matches m
    WHERE NOT is_partition AND NOT EXISTS (SELECT FROM bq_cdc.sources WHERE relation = m.relation)
      AND relation NOT IN (SELECT relation FROM bq_cdc._candidates));
END $$;
COMMENT ON FUNCTION bq_cdc._left_out_names IS 'Internal: the tables that a rule names, and must not add';

CREATE FUNCTION bq_cdc._leave_out(relations jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_jsonb(count(*) > 0) FROM bq_cdc._mark(bq_cdc._texts(relations)::oid[], 'removed')
$$;
COMMENT ON FUNCTION bq_cdc._leave_out IS 'Internal: keeps the rules from these tables; true if that is new';

CREATE FUNCTION bq_cdc._covered(document jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN (
    WITH wanted (relation) AS (
        SELECT unnest(bq_cdc._texts(document->'listed')::oid[])
        UNION
        SELECT relation FROM (TABLE bq_cdc._matches OFFSET 0) m
        WHERE relation <> ALL (bq_cdc._texts(document->'left_out')::oid[]) AND NOT bq_cdc._is_excluded(relation))
    SELECT coalesce(jsonb_agg(id), '[]') FROM bq_cdc.sources
    WHERE relation::oid IN (TABLE wanted)
       OR id IN (SELECT id FROM bq_cdc._successors n
                 WHERE successor::oid IN (TABLE wanted) AND NOT EXISTS (SELECT FROM bq_cdc.sources WHERE relation = successor)));
END $$;
COMMENT ON FUNCTION bq_cdc._covered IS 'Internal: the replicated tables that a document lists or one of its rules names, and their predecessors';
