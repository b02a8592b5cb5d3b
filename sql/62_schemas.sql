-- Whole schemas. A rule says which tables to add and how, and the recorder applies the rules to
-- tables that come later. No event trigger is involved, so nothing here can fail a user's DDL.
--
-- A dump is restored in the order of the tables' names, so the rules come last.

CREATE TABLE bq_cdc.watched_schemas (
    id        bigserial PRIMARY KEY,
    -- LIKE patterns.
    include   text[] NOT NULL,
    exclude   text[] NOT NULL,
    write_mode text NOT NULL,
    modes     jsonb NOT NULL,
    -- Further arguments of add_table.
    options   jsonb NOT NULL,
    -- Later tables are added with this role's rights.
    added_by  regrole NOT NULL,
    -- The schema's name as it must be written in SQL. pg_upgrade refuses a column of type regnamespace.
    namespace text NOT NULL
);
COMMENT ON TABLE bq_cdc.watched_schemas IS 'The rules for adding tables; set by bq_cdc.add_schema';
COMMENT ON SEQUENCE bq_cdc.watched_schemas_id_seq IS 'Internal: numbers the rules';

CREATE TRIGGER wake AFTER INSERT ON bq_cdc.watched_schemas EXECUTE FUNCTION bq_cdc._wake();
ALTER TABLE bq_cdc.watched_schemas ENABLE ALWAYS TRIGGER wake;

-- OIDs mean nothing after a restore or pg_upgrade. So this is not dumped, and counts only on its cluster.
CREATE TABLE bq_cdc.schema_oids (
    rule    bigint PRIMARY KEY REFERENCES bq_cdc.watched_schemas ON DELETE CASCADE,
    cluster bigint NOT NULL,
    schema  oid NOT NULL
);
COMMENT ON TABLE bq_cdc.schema_oids IS 'The schema that each rule names, so that it can follow a rename';

CREATE VIEW bq_cdc._rules AS
SELECT id, coalesce(schema::regnamespace, to_regnamespace(w.namespace)) AS namespace, include, exclude, write_mode, modes,
       options, added_by, w.namespace AS written, schema IS NOT NULL AS is_bound
FROM bq_cdc.watched_schemas w
LEFT JOIN bq_cdc.schema_oids ON rule = id AND cluster = (SELECT system_identifier FROM pg_catalog.pg_control_system());
COMMENT ON VIEW bq_cdc._rules IS 'Internal: the rules, each with its schema';

-- It writes nothing while the names are as they were.
CREATE FUNCTION bq_cdc._follow_schema_names() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
DECLARE
    r record;
BEGIN
    FOR r IN SELECT * FROM bq_cdc._rules
             WHERE namespace IN (SELECT oid FROM pg_namespace) AND (NOT is_bound OR written <> namespace::text) LOOP
        LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE;
        UPDATE bq_cdc.watched_schemas SET namespace = r.namespace::text WHERE id = r.id;
        INSERT INTO bq_cdc.schema_oids SELECT r.id, system_identifier, r.namespace FROM pg_control_system() WHERE FOUND
        ON CONFLICT (rule) DO UPDATE SET cluster = excluded.cluster, schema = excluded.schema;
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._follow_schema_names IS 'Internal: gives the rules the present names of their schemas, and notes their OIDs';

CREATE TABLE bq_cdc.taken_tables (
    relation regclass PRIMARY KEY,
    -- The rule that added it; NULL once a user has removed it.
    rule     bigint
);
COMMENT ON TABLE bq_cdc.taken_tables IS 'Tables that the rules are done with: added by one, or removed by a user';

CREATE TABLE bq_cdc.refusals (
    relation    regclass PRIMARY KEY,
    -- The table is tried again as soon as this differs.
    fingerprint text NOT NULL,
    reason      text NOT NULL,
    hint        text,
    -- Where the WAL stood at the first refusal.
    position    pg_lsn NOT NULL DEFAULT pg_catalog.pg_current_wal_insert_lsn()
);
COMMENT ON TABLE bq_cdc.refusals IS 'The rows behind bq_cdc.refused_tables';

SELECT pg_catalog.pg_extension_config_dump('bq_cdc.watched_schemas_id_seq', '');
SELECT pg_catalog.pg_extension_config_dump('bq_cdc.watched_schemas',
    'WHERE added_by::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_roles)');
SELECT pg_catalog.pg_extension_config_dump('bq_cdc.taken_tables',
    'WHERE relation::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_class)');

CREATE FUNCTION bq_cdc._note_removal() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM bq_cdc.taken_tables WHERE relation = OLD.relation;
    INSERT INTO bq_cdc.taken_tables (relation)
    SELECT oid FROM pg_class
    WHERE oid = OLD.relation AND relnamespace IN (SELECT namespace FROM bq_cdc._rules);
    RETURN NULL;
END $$;
COMMENT ON FUNCTION bq_cdc._note_removal IS 'Internal: keeps the rules from adding a removed table again';

CREATE TRIGGER note_removal AFTER DELETE ON bq_cdc.source_tables FOR EACH ROW EXECUTE FUNCTION bq_cdc._note_removal();
ALTER TABLE bq_cdc.source_tables ENABLE ALWAYS TRIGGER note_removal;

-- Of two patterns that match, the one with more characters that are not wildcards wins.
CREATE VIEW bq_cdc._matches AS
SELECT DISTINCT ON (c.oid) c.oid::regclass AS relation, c.relispartition AS is_partition, r.id AS rule,
       coalesce((SELECT value FROM jsonb_each_text(r.modes) WHERE c.relname LIKE key
                 ORDER BY length(translate(key, '%\', '')) DESC, key COLLATE "C" LIMIT 1), r.write_mode) AS write_mode,
       r.options, r.added_by
FROM bq_cdc._rules r
JOIN pg_catalog.pg_class c ON c.relnamespace = r.namespace AND c.relkind IN ('r', 'p', 'f', 'v', 'm')
JOIN LATERAL unnest(r.include) AS pattern ON c.relname LIKE pattern
WHERE (c.relkind IN ('r', 'p', 'f') OR r.options->>'capture' <> 'wal')
  AND c.relname NOT LIKE ALL (r.exclude)
  AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend
                  WHERE classid = 'pg_catalog.pg_class'::regclass AND objid = c.oid AND deptype = 'e')
ORDER BY c.oid, length(translate(pattern, '%\', '')) DESC, r.id DESC;
COMMENT ON VIEW bq_cdc._matches IS 'Internal: the tables that the rules name, each with the rule that applies';

CREATE VIEW bq_cdc._candidates AS
SELECT m.*, f.fingerprint, r.fingerprint IS DISTINCT FROM f.fingerprint AS is_new
FROM (SELECT * FROM bq_cdc._matches m
      WHERE NOT is_partition
        AND NOT EXISTS (SELECT FROM bq_cdc.source_tables WHERE relation = m.relation)
        AND NOT EXISTS (SELECT FROM bq_cdc.taken_tables WHERE relation = m.relation)
      OFFSET 0) m
LEFT JOIN bq_cdc.refusals r USING (relation),
-- Any DDL or GRANT on the table writes one of these rows anew.
LATERAL (SELECT concat_ws('/', m.rule,
    (SELECT xmin FROM pg_catalog.pg_class WHERE oid = m.relation),
    (SELECT sum(xmin::text::bigint) FROM pg_catalog.pg_attribute WHERE attrelid = m.relation),
    (SELECT sum(xmin::text::bigint) FROM pg_catalog.pg_index WHERE indrelid = m.relation)) OFFSET 0) AS f (fingerprint);
COMMENT ON VIEW bq_cdc._candidates IS 'Internal: the tables that the rules have yet to add';

CREATE FUNCTION bq_cdc._take(candidate bq_cdc._candidates, as_its_role boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' AS $$
DECLARE
    options jsonb := candidate.options;
    is_history boolean := candidate.write_mode = 'append_only';
    cursor_column text := options->>'cursor_column';
    message text;
    detail text;
    advice text;
BEGIN
    IF options->>'capture' = 'poll' THEN
        cursor_column := coalesce(cursor_column, bq_cdc._suggest_cursor(candidate.relation));
        IF NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = candidate.relation AND attname = cursor_column) THEN
            RAISE 'no cursor' USING
                DETAIL = CASE WHEN cursor_column IS NULL THEN 'It has no column that looks like a cursor.'
                              ELSE format('It has no column "%s" to use as the cursor.', cursor_column) END,
                HINT = format('Name its cursor_column in add_table, or have it read whole each time: '
                              'SELECT bq_cdc.add_table(%L, capture => ''full'', every => ''1 hour'');', candidate.relation);
        END IF;
    END IF;
    IF as_its_role THEN
        IF NOT EXISTS (SELECT FROM pg_roles WHERE oid = candidate.added_by) THEN
            RAISE 'no role' USING DETAIL = 'The role that called add_schema has been dropped.',
                HINT = 'Call bq_cdc.add_schema again as another role.';
        END IF;
        PERFORM set_config('role', pg_get_userbyid(candidate.added_by), true);
    END IF;
    PERFORM bq_cdc.add_table(
        candidate.relation, candidate.write_mode,
        dataset => options->>'dataset',
        max_staleness => CASE WHEN NOT is_history THEN (options->>'max_staleness')::interval END,
        compact_every => CASE WHEN is_history THEN (options->>'compact_every')::interval END,
        capture => options->>'capture', cursor_column => cursor_column,
        every => (options->>'every')::interval, look_back => (options->>'look_back')::interval);
    IF as_its_role THEN
        PERFORM set_config('role', 'none', true);
    END IF;
    INSERT INTO bq_cdc.taken_tables VALUES (candidate.relation, candidate.rule);
    DELETE FROM bq_cdc.refusals WHERE relation = candidate.relation;
    RETURN true;
EXCEPTION WHEN OTHERS THEN
    GET STACKED DIAGNOSTICS message = MESSAGE_TEXT, detail = PG_EXCEPTION_DETAIL, advice = PG_EXCEPTION_HINT;
    IF SQLSTATE = '55P03' THEN
        candidate.fingerprint := 'locked';
        detail := 'Another transaction has it locked.';
        advice := 'It is added once that transaction ends.';
    END IF;
    detail := coalesce(nullif(detail, ''), upper(left(message, 1)) || substr(message, 2) || '.');
    -- An idle server stays idle: the same refusal again writes nothing.
    IF NOT EXISTS (SELECT FROM bq_cdc.refusals
                   WHERE (relation, fingerprint, reason) = (candidate.relation, candidate.fingerprint, detail)) THEN
        INSERT INTO bq_cdc.refusals (relation, fingerprint, reason, hint)
        VALUES (candidate.relation, candidate.fingerprint, detail, nullif(advice, ''))
        ON CONFLICT (relation) DO UPDATE SET fingerprint = excluded.fingerprint, reason = excluded.reason, hint = excluded.hint;
    END IF;
    RETURN false;
END $$;
COMMENT ON FUNCTION bq_cdc._take IS 'Internal: adds a table by its rule, or notes why it cannot';

CREATE VIEW bq_cdc.refused_tables AS
SELECT relation::text AS table_name, reason, hint
FROM bq_cdc.refusals JOIN bq_cdc._candidates USING (relation) ORDER BY 1;
COMMENT ON VIEW bq_cdc.refused_tables IS 'Tables of followed schemas that could not be added; each is added once it is mended';

CREATE VIEW bq_cdc.schemas AS
SELECT namespace::text AS schema, array_to_string(include, ', ') AS include,
       nullif(array_to_string(exclude, ', '), '') AS exclude,
       concat_ws(E'\n', write_mode, (SELECT string_agg(key || ': ' || value, E'\n') FROM jsonb_each_text(modes)),
                 (SELECT string_agg(key || ' => ' || value, E'\n') FROM jsonb_each_text(options)
                  WHERE (key, value) <> ('capture', 'wal'))) AS options,
       added_by::text
FROM bq_cdc._rules WHERE namespace IN (SELECT oid FROM pg_catalog.pg_namespace) ORDER BY 1, id;
COMMENT ON VIEW bq_cdc.schemas IS 'The rules by which new tables are added';

CREATE FUNCTION bq_cdc._patterns(argument text, list text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    patterns text[] := ARRAY(SELECT DISTINCT btrim(piece[1]) COLLATE "C"
                             FROM regexp_matches(list, '(?:[^,\\]|\\.)+', 'g') piece WHERE btrim(piece[1]) <> '' ORDER BY 1);
BEGIN
    -- An array's text would be taken for patterns that match nothing, and exclude nothing.
    IF length(list) > 2000 OR list !~ '^([^\\]|\\.)*$' OR list ~ '^\s*\{.*\}\s*$'
        OR argument <> 'exclude' AND patterns = '{}' THEN
        RAISE 'invalid % %', argument, quote_nullable(left(list, 100)) USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'It takes LIKE patterns for the tables'' names, with commas between them, in up to 2,000 characters. '
                     'A backslash escapes the next character.',
            HINT = 'For example: include => ''order%, payments''';
    END IF;
    RETURN patterns;
END $$;
COMMENT ON FUNCTION bq_cdc._patterns IS 'Internal: splits and checks a list of patterns';

CREATE FUNCTION bq_cdc._check_rule(
    write_mode text, modes jsonb, dataset text, max_staleness interval, compact_every interval,
    capture text, cursor_column text, every interval, look_back interval
) RETURNS jsonb LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    used text[];
BEGIN
    IF jsonb_typeof(modes) <> 'object' THEN
        PERFORM bq_cdc._invalid('modes', 'It must be a JSON object that gives patterns their write modes.',
                                'For example: modes => ''{"%_log": "append_only"}''');
    END IF;
    -- Stored with one pattern for each key.
    modes := (SELECT coalesce(jsonb_object_agg(pattern, value), '{}')
              FROM jsonb_each(modes), unnest(bq_cdc._patterns('modes', key)) pattern);
    used := ARRAY(SELECT write_mode UNION SELECT value FROM jsonb_each_text(modes));
    PERFORM bq_cdc._invalid('write_mode ' || quote_nullable(left(mode, 100)),
                            'A table becomes a live mirror (current_state) or a history (append_only).',
                            'For example: modes => ''{"%_log": "append_only"}''')
    FROM unnest(used) mode WHERE (mode IN ('current_state', 'append_only')) IS NOT TRUE;
    -- Each of these two is for one mode, and passes over the tables of the other.
    PERFORM bq_cdc._check_layout(CASE WHEN 'current_state' = ANY (used) THEN 'current_state' ELSE write_mode END,
                                 dataset, max_staleness, NULL);
    PERFORM bq_cdc._check_layout(CASE WHEN 'append_only' = ANY (used) THEN 'append_only' ELSE write_mode END,
                                 NULL, NULL, compact_every);
    PERFORM bq_cdc._check_capture(mode, capture, cursor_column, NULL, every, look_back) FROM unnest(used) mode;
    RETURN modes;
END $$;
COMMENT ON FUNCTION bq_cdc._check_rule IS 'Internal: refuses options that no table could be added with, and gives the modes to store';

CREATE FUNCTION bq_cdc.add_schema(
    schema regnamespace,
    include text DEFAULT '%',
    exclude text DEFAULT NULL,
    write_mode text DEFAULT 'current_state',
    modes jsonb DEFAULT '{}',
    dataset text DEFAULT NULL,
    max_staleness interval DEFAULT NULL,
    compact_every interval DEFAULT NULL,
    capture text DEFAULT 'wal',
    cursor_column text DEFAULT NULL,
    every interval DEFAULT NULL,
    look_back interval DEFAULT NULL
) RETURNS TABLE (table_name text, result text, reason text, hint text)
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    included text[] := bq_cdc._patterns('include', coalesce(include, '%'));
    left_out text[] := bq_cdc._patterns('exclude', exclude);
    this_rule bigint;
    candidate bq_cdc._candidates;
    added regclass[] := '{}';
    refused int := 0;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace
                   WHERE oid = schema AND nspname NOT IN ('bq_cdc', 'information_schema') AND nspname NOT LIKE 'pg\_%') THEN
        RAISE 'cannot replicate schema %', coalesce('"' || schema || '"', 'NULL') USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'add_schema takes a schema that belongs neither to Postgres nor to bq_cdc.',
            HINT = 'Run: SELECT * FROM bq_cdc.add_schema(''public'');';
    ELSIF NOT has_schema_privilege(bq_cdc._caller()::oid, schema, 'USAGE') THEN
        RAISE 'permission denied for schema %', schema USING
            ERRCODE = 'insufficient_privilege',
            DETAIL = 'A role can replicate only what it may read.',
            HINT = format('Have this run: GRANT USAGE ON SCHEMA %s TO %s;', schema, bq_cdc._caller()::regrole);
    END IF;
    capture := coalesce(capture, 'wal');
    modes := bq_cdc._check_rule(write_mode, coalesce(modes, '{}'), dataset, max_staleness, compact_every,
                                capture, cursor_column, every, look_back);
    PERFORM bq_cdc._require_setup(needs_wal => capture = 'wal');
    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE;

    this_rule := coalesce((SELECT min(r.id) FROM bq_cdc._rules r WHERE r.namespace = schema AND r.include = included),
                          nextval('bq_cdc.watched_schemas_id_seq'));
    INSERT INTO bq_cdc.watched_schemas (id, namespace, include, exclude, write_mode, modes, options, added_by)
    VALUES (this_rule, schema::text, included, left_out, write_mode, modes,
            jsonb_strip_nulls(jsonb_build_object(
                'dataset', dataset, 'max_staleness', max_staleness, 'compact_every', compact_every, 'capture', capture,
                'cursor_column', cursor_column, 'every', every, 'look_back', look_back)),
            bq_cdc._caller())
    ON CONFLICT ON CONSTRAINT watched_schemas_pkey DO UPDATE
    SET exclude = left_out, write_mode = write_mode, modes = modes, options = EXCLUDED.options, added_by = bq_cdc._caller();
    PERFORM bq_cdc._follow_schema_names();
    PERFORM bq_cdc._wake_at_commit();

    FOR candidate IN SELECT * FROM bq_cdc._candidates c WHERE c.rule = this_rule ORDER BY c.relation::text COLLATE "C" LOOP
        IF bq_cdc._take(candidate, as_its_role => false) THEN
            added := added || candidate.relation;
        ELSE
            refused := refused + 1;
        END IF;
    END LOOP;
    RAISE NOTICE 'schema %: % added, % refused; new tables will follow', schema, cardinality(added), refused;

    RETURN QUERY
    SELECT m.relation::text, o.result, o.reason, o.hint
    FROM bq_cdc._matches m
    LEFT JOIN bq_cdc.source_tables t ON t.relation = coalesce(pg_partition_root(m.relation), m.relation) OR t.relation = m.relation
    LEFT JOIN bq_cdc.refusals r ON r.relation = m.relation,
    LATERAL (SELECT 'added', NULL, NULL WHERE m.relation = ANY (added)
             UNION ALL SELECT 'skipped', format('It is replicated already, as %s.', t.write_mode), NULL
                       WHERE t.relation = m.relation AND m.relation <> ALL (added)
             UNION ALL SELECT 'skipped', format('It is a partition of %s, which is not replicated.', pg_partition_root(m.relation)),
                              format('Run: SELECT bq_cdc.add_table(%L);', pg_partition_root(m.relation))
                       WHERE t.id IS NULL AND m.is_partition
             UNION ALL SELECT 'refused', r.reason, r.hint WHERE t.id IS NULL AND NOT m.is_partition AND r.relation IS NOT NULL
             UNION ALL SELECT 'skipped', 'It was removed with remove_table.', format('Run: SELECT bq_cdc.add_table(%L);', m.relation)
                       WHERE t.id IS NULL AND NOT m.is_partition AND r.relation IS NULL) AS o (result, reason, hint)
    WHERE m.rule = this_rule
    -- What needs attention comes last, where it stays on the screen.
    ORDER BY array_position('{added,skipped,refused}'::text[], o.result), 1;
END $$;
COMMENT ON FUNCTION bq_cdc.add_schema IS 'Adds a schema''s matching tables, now and as they are created, and says what became of each';

CREATE FUNCTION bq_cdc.remove_schema(schema regnamespace, include text DEFAULT NULL, keep_tables boolean DEFAULT false)
RETURNS TABLE (table_name text)
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    included text[] := CASE WHEN include IS NOT NULL THEN bq_cdc._patterns('include', include) END;
    rules bigint[];
    taken regclass;
BEGIN
    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE;
    WITH gone AS (DELETE FROM bq_cdc.watched_schemas w
                  WHERE w.id IN (SELECT r.id FROM bq_cdc._rules r WHERE r.namespace = schema)
                    AND w.include = coalesce(included, w.include) RETURNING w.id)
    SELECT array_agg(id) INTO rules FROM gone;
    IF rules IS NULL THEN
        RAISE 'bq_cdc does not follow schema %', concat_ws(' with include => ', coalesce('"' || schema || '"', 'NULL'),
                                                           quote_literal(include)) USING
            ERRCODE = 'undefined_object',
            DETAIL = 'It has not been added in this way, or has been removed.',
            HINT = 'To list the followed schemas, run: TABLE bq_cdc.schemas;';
    END IF;
    FOR taken IN SELECT t.relation FROM bq_cdc.taken_tables t JOIN bq_cdc.source_tables USING (relation)
                 WHERE t.rule = ANY (rules) AND keep_tables IS NOT TRUE ORDER BY t.relation::text COLLATE "C" LOOP
        PERFORM bq_cdc.remove_table(taken);
        table_name := taken;
        RETURN NEXT;
    END LOOP;
    DELETE FROM bq_cdc.taken_tables t
    WHERE t.rule = ANY (rules)
       OR t.rule IS NULL AND NOT EXISTS (SELECT FROM pg_class c JOIN bq_cdc._rules w ON w.namespace = c.relnamespace
                                         WHERE c.oid = t.relation);
    DELETE FROM bq_cdc.refusals r WHERE r.relation NOT IN (SELECT c.relation FROM bq_cdc._candidates c);
    PERFORM bq_cdc._wake_at_commit();
END $$;
COMMENT ON FUNCTION bq_cdc.remove_schema IS 'Stops following a schema, and removes the tables that add_schema added; their data in BigQuery stays';
