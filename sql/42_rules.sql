-- Which tables the rules of the followed schemas name, and which they exclude. The recorder applies the rules
-- to tables that come later. No event trigger is involved, so nothing here can fail a user's DDL.

-- An exclusion that matched nothing would send the table, so it minds no letter case, no quotes and no schema in front.
CREATE FUNCTION bq_cdc._loosely(patterns text[], schema name) RETURNS text[]
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT patterns || ARRAY(
        SELECT CASE WHEN starts_with(lower(bare), lower(schema::text COLLATE "default") || '.')
                    THEN substr(bare, length(schema) + 2) ELSE bare END
        FROM unnest(patterns) pattern, regexp_replace(pattern COLLATE "default", E'(\\\\.)|"', E'\\1', 'g') bare)
$$;
COMMENT ON FUNCTION bq_cdc._loosely IS 'Internal: patterns for ILIKE, also without their quotes and their schema';

CREATE VIEW bq_cdc._rules AS
SELECT id, n.namespace, nspname, include, exclude, write_mode, modes, options, added_by, filter_by, since, w.namespace AS written,
       schema IS NOT NULL AS is_bound, bq_cdc._loosely(exclude, nspname) AS loose_exclude
FROM bq_cdc.watched_schemas w
LEFT JOIN bq_cdc.schema_oids ON rule = id AND cluster = (SELECT system_identifier FROM pg_catalog.pg_control_system())
CROSS JOIN LATERAL (SELECT coalesce(schema::regnamespace, to_regnamespace(w.namespace))) n (namespace)
LEFT JOIN pg_catalog.pg_namespace ON oid = n.namespace;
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
        -- The former names of its tables have the schema's former name.
        PERFORM bq_cdc._keep_exclusions(r.id) WHERE r.written <> r.namespace::text;
        UPDATE bq_cdc.watched_schemas SET namespace = r.namespace::text WHERE id = r.id;
        INSERT INTO bq_cdc.schema_oids SELECT r.id, system_identifier, r.namespace FROM pg_control_system() WHERE FOUND
        ON CONFLICT (rule) DO UPDATE SET cluster = excluded.cluster, schema = excluded.schema;
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._follow_schema_names IS 'Internal: gives the rules the present names of their schemas, and notes their OIDs';

CREATE FUNCTION bq_cdc._is_among(name name, patterns text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN name::text COLLATE "default" ILIKE ANY (patterns);
COMMENT ON FUNCTION bq_cdc._is_among IS 'Internal: whether a name matches a pattern, in any letter case';

CREATE FUNCTION bq_cdc._namesakes(schema_name name, table_name name) RETURNS SETOF bigint
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
BEGIN
    RETURN QUERY
    SELECT id FROM bq_cdc._entries
    WHERE (bound_name = table_name::text COLLATE "default" AND bound_schema = schema_name::text COLLATE "default")
       OR added_as = (SELECT format('%I.%I', schema_name, table_name) COLLATE "default")
    UNION
    SELECT id FROM bq_cdc.sources WHERE followed_name = table_name AND followed_schema = schema_name
    UNION
    SELECT id FROM bq_cdc.sources WHERE first_name = ARRAY[schema_name, table_name]
    UNION
    SELECT e.id FROM bq_cdc.catalog_changes c JOIN bq_cdc._entries e ON e.relation::oid = c.relation::oid
    WHERE kind IN ('n', 'd') AND (schema, name) = (schema_name, table_name) AND at >= added_at;
END $$;
COMMENT ON FUNCTION bq_cdc._namesakes IS 'Internal: the entries that have had this name since they were made';

-- An exclusion passes to a table's partitions and children, also to former ones, and to a table that takes its name.
-- It does not pass on from a table that is replicated, or was until another took its name: its options do. One that gave
-- up its name is judged as it was then, since it may have been renamed to something that is excluded, such as orders_old.
CREATE FUNCTION bq_cdc._is_excluded(subject oid) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN RETURN (
    WITH RECURSIVE kin (relation, as_of) AS (
            SELECT subject, 'infinity'::timestamptz
            UNION
            SELECT f.* FROM kin,
            LATERAL (SELECT bq_cdc._forebears(kin.relation), 'infinity'::timestamptz
                     UNION ALL
                     SELECT * FROM bq_cdc._former_bearers(kin.relation, with_scratch => true)
                     WHERE renamed_at <= kin.as_of AND NOT EXISTS (
                         SELECT FROM bq_cdc.catalog_changes
                         WHERE relation = bearer AND kind = 'n' AND origin = 2 AND at >= renamed_at)) f (forebear, as_of)
            WHERE NOT EXISTS (SELECT FROM bq_cdc.sources WHERE relation = forebear)),
        names AS (SELECT n.* FROM kin, LATERAL (SELECT * FROM bq_cdc._names WHERE relation = kin.relation AND until <= as_of OFFSET 0) n)
    SELECT EXISTS (SELECT FROM names JOIN bq_cdc._rules ON schema IN (nspname, (parse_ident(written))[1]::name)
                   WHERE until >= since AND name LIKE ANY (include) AND bq_cdc._is_among(name, loose_exclude))
        OR EXISTS (SELECT FROM bq_cdc.left_out WHERE standing = 'excluded') AND EXISTS (
               SELECT FROM bq_cdc.left_out
               WHERE standing = 'excluded' AND (relation::oid IN (SELECT relation FROM kin WHERE as_of >= added_at) OR id IN (
                   SELECT bq_cdc._namesakes(schema, name) FROM names WHERE until = 'infinity'))));
END $$;
COMMENT ON FUNCTION bq_cdc._is_excluded IS 'Internal: whether no rule may add a table, because one excludes it or has excluded it';

-- Of two patterns that match, the one with more characters that are not wildcards wins.
CREATE VIEW bq_cdc._matches AS
SELECT DISTINCT ON (c.oid) c.oid::regclass AS relation, c.relispartition AS is_partition, r.id AS rule,
       coalesce((SELECT value FROM jsonb_each_text(r.modes) WHERE c.relname LIKE key
                 ORDER BY length(translate(key, E'%\\', '')) DESC, key COLLATE "C" LIMIT 1), r.write_mode) AS write_mode
FROM (TABLE bq_cdc._rules OFFSET 0) r
JOIN pg_catalog.pg_class c ON c.relnamespace = r.namespace AND c.relkind IN ('r', 'p', 'f', 'v', 'm')
JOIN LATERAL unnest(r.include) AS pattern ON c.relname LIKE pattern
WHERE (c.relkind IN ('r', 'p', 'f') OR r.options->>'capture' <> 'wal')
  AND NOT bq_cdc._is_among(c.relname, r.loose_exclude)
  AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend
                  WHERE classid = 'pg_catalog.pg_class'::regclass AND objid = c.oid AND deptype = 'e')
ORDER BY c.oid, length(translate(pattern, E'%\\', '')) DESC, r.id DESC;
COMMENT ON VIEW bq_cdc._matches IS 'Internal: the tables that the rules name, each with the rule that applies';

-- Any DDL or GRANT on the table writes one of these rows anew.
CREATE FUNCTION bq_cdc._fingerprint(relation regclass) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat_ws('/', (SELECT xmin FROM pg_class WHERE oid = relation),
                     (SELECT sum(xmin::text::bigint) FROM pg_attribute WHERE attrelid = relation),
                     (SELECT sum(xmin::text::bigint) FROM pg_index WHERE indrelid = relation))
$$;
COMMENT ON FUNCTION bq_cdc._fingerprint IS 'Internal: differs once a table that was refused may have been mended';

CREATE VIEW bq_cdc._unclaimed AS
SELECT m.*, f.fingerprint, r.fingerprint IS DISTINCT FROM f.fingerprint AS is_new
FROM (SELECT * FROM bq_cdc._matches m
      WHERE NOT is_partition
        AND NOT EXISTS (SELECT FROM bq_cdc.sources WHERE relation = m.relation)
        AND NOT EXISTS (SELECT FROM bq_cdc.left_out WHERE relation = m.relation AND standing <> 'released')
      OFFSET 0) m
LEFT JOIN bq_cdc.refusals r USING (relation),
LATERAL (SELECT concat_ws('/', m.rule, bq_cdc._fingerprint(m.relation)) OFFSET 0) AS f (fingerprint);
COMMENT ON VIEW bq_cdc._unclaimed IS 'Internal: the tables that a rule names, and that are neither replicated nor marked as left out';

CREATE VIEW bq_cdc._candidates AS
SELECT * FROM (TABLE bq_cdc._unclaimed OFFSET 0) u WHERE NOT bq_cdc._is_excluded(relation);
COMMENT ON VIEW bq_cdc._candidates IS 'Internal: the tables that the rules have yet to add';

CREATE VIEW bq_cdc.refused_tables AS
SELECT relation::text AS table_name, reason, hint
FROM bq_cdc.refusals JOIN bq_cdc._unclaimed USING (relation) ORDER BY 1;
COMMENT ON VIEW bq_cdc.refused_tables IS 'Tables of followed schemas that could not be added; each is added once it is mended';

CREATE VIEW bq_cdc.schemas AS
SELECT namespace::text AS schema, array_to_string(include, ', ') AS include,
       nullif(array_to_string(exclude, ', '), '') AS exclude,
       concat_ws(E'\n', write_mode, (SELECT string_agg(key || ': ' || value, E'\n') FROM jsonb_each_text(modes)),
                 (SELECT string_agg(key || ' => ' || value, E'\n') FROM jsonb_each_text(options)
                  WHERE key <> 'write_mode' AND (key, value) <> ('capture', 'wal'))) AS options,
       added_by::oid::regrole::text AS added_by
FROM bq_cdc._rules WHERE namespace IN (SELECT oid FROM pg_catalog.pg_namespace) ORDER BY 1, id;
COMMENT ON VIEW bq_cdc.schemas IS 'The rules by which new tables are added';
