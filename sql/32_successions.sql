-- Which table has taken the name of a replicated one, and which column that of one in its options.
-- 58_following.sql acts on both.

-- A table answers for the name that it was added under, and for each that it has had since, unless it got that name
-- and gave it up in one transaction, or went back to an earlier one. A table that was added under one of them keeps it.
CREATE FUNCTION bq_cdc._successor(t bq_cdc.sources) RETURNS TABLE (successor regclass, schema name, name name, rank integer)
LANGUAGE plpgsql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH changes AS (
            SELECT number, schema, name, xmin::text = lag(xmin::text) OVER (ORDER BY number) AS was_unseen
            FROM bq_cdc.catalog_changes WHERE relation = t.relation::oid AND kind IN ('n', 'd') AND at >= t.followed_since),
        names (rank, schema, name) AS (
            SELECT -1, t.first_name[1], t.first_name[2]
            UNION ALL
            SELECT 0, t.followed_schema, t.followed_name
            UNION ALL
            SELECT number, schema, name FROM changes this
            WHERE was_unseen IS NOT TRUE
              AND NOT EXISTS (SELECT schema, name FROM changes WHERE number < this.number
                              INTERSECT (SELECT schema, name FROM changes WHERE number > this.number
                                         UNION ALL
                                         SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = t.relation))
              AND number > ALL (SELECT number FROM changes WHERE (schema, name) = (t.followed_schema, t.followed_name))
            UNION ALL
            SELECT 1, t.bound_schema::name, t.bound_name::name WHERE t.relation IS NULL)
    SELECT c.oid::regclass, schema, name, rank
    FROM names JOIN pg_namespace n ON nspname = schema JOIN pg_class c ON relnamespace = n.oid AND relname = name
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND c.oid IS DISTINCT FROM t.relation::oid
      AND NOT EXISTS (SELECT FROM bq_cdc.sources WHERE relation = c.oid::regclass AND (followed_schema, followed_name) = (schema, name))
      -- One that has come to be called as it is in BigQuery has left its other names behind.
      AND NOT EXISTS (SELECT FROM pg_class own WHERE own.oid = t.relation AND own.relname = t.bq_name::name AND own.relname <> name)
    ORDER BY rank LIMIT 1;
END $$;
COMMENT ON FUNCTION bq_cdc._successor IS 'Internal: the table that has taken a name of this one, and that name';

CREATE VIEW bq_cdc._successions AS
SELECT DISTINCT ON (successor) (t).id, (t).relation, (t).is_dormant, successor, schema, name
FROM (SELECT t FROM bq_cdc.sources t
      WHERE first_name IS NOT NULL
         OR NOT EXISTS (SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
                        WHERE c.oid = t.relation AND (nspname, relname) = (followed_schema, followed_name)) OFFSET 0) moved,
     bq_cdc._successor(t)
ORDER BY successor, (t).is_dormant, rank, (t).id DESC;
COMMENT ON VIEW bq_cdc._successions IS 'Internal: the tables that are to go on in the place of another';

-- What one that is not replicated leaves behind goes to the table that has the name it was added as, or else its last name.
CREATE VIEW bq_cdc._successors AS
SELECT t.id, successor FROM bq_cdc.sources t, bq_cdc._successor(t)
WHERE NOT EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = t.relation)
UNION ALL
SELECT e.id, heir.relation
FROM bq_cdc.left_out e,
LATERAL (SELECT c.oid::regclass
         FROM (SELECT 1, (parse_ident(e.added_as))[1], (parse_ident(e.added_as))[2]
               UNION ALL SELECT 2, schema, name FROM bq_cdc.catalog_changes WHERE relation = e.relation::oid AND kind = 'd'
               UNION ALL SELECT 3, e.bound_schema, e.bound_name) names (rank, schema, name)
         JOIN pg_catalog.pg_namespace n ON n.nspname = names.schema::name
         JOIN pg_catalog.pg_class c ON c.relnamespace = n.oid AND c.relname = names.name::name
         WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') ORDER BY rank LIMIT 1) heir (relation)
WHERE NOT EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = e.relation);
COMMENT ON VIEW bq_cdc._successors IS 'Internal: the entries without a table whose name another table has';

-- A function, since the planner would count its queries for every table, and compile the plan of each view.
CREATE FUNCTION bq_cdc._absence(absent bigint) RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT CASE
        WHEN f.reason IS NOT NULL THEN jsonb_build_object(
            'message', 'another table has taken its name, and cannot be replicated. ' || f.reason,
            'hint', concat_ws(' ', 'It goes on once that is mended, and bq_cdc.remove_table ends it.', r.way_back, f.hint))
        WHEN s.successor IS NOT NULL THEN jsonb_build_object(
            'message', 'another table has taken its name',
            'hint', format('That one goes on in its place within seconds. To have it do so now, run: SELECT bq_cdc.alter_table(%L);', s.successor))
        ELSE jsonb_build_object(
            'message', 'the table was dropped' || CASE WHEN t.relation IS NULL THEN ' or renamed, or was not restored' ELSE '' END,
            'hint', format('Its data in BigQuery stays, and a table that takes its name goes on there. %s'
                           'If none will, run: SELECT bq_cdc.remove_table(%s);', r.way_back || ' ', CASE
                -- The name would now mean another table.
                WHEN t.relation IS NOT NULL AND to_regclass(n.name) IS NOT NULL THEN t.relation::oid::text ELSE quote_literal(n.name) END)) END
    FROM bq_cdc.sources t
    CROSS JOIN format('%I.%I', t.followed_schema, t.followed_name) n (name)
    LEFT JOIN LATERAL (SELECT format('To go on with the renamed table instead, add %s with bq_name => %L.', oid::regclass, t.bq_name)
                       FROM pg_class WHERE oid = t.former_relation) r (way_back) ON true
    LEFT JOIN bq_cdc._successor(t) s ON true
    LEFT JOIN bq_cdc.failed_successions f ON f.table_id = t.id AND f.successor = s.successor
    WHERE t.id = absent
$$;
COMMENT ON FUNCTION bq_cdc._absence IS 'Internal: why an entry has no table, and what to do about that';

CREATE FUNCTION bq_cdc._takers_bytes(bound bytea) RETURNS bytea
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'takers_wrapper';
COMMENT ON FUNCTION bq_cdc._takers_bytes IS 'Internal: null, true if options are to go to other columns, or why they must not';

CREATE FUNCTION bq_cdc._doubt(relation regclass, option text, name text) RETURNS jsonb
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $$
    SELECT jsonb_build_object(
        'message', format(CASE option
            WHEN 'row_filter' THEN 'another column has taken the name "%s" in its %s, and could pass rows that are held back'
            ELSE 'a hidden column has taken the name "%s" in its %s' END, name, option),
        'hint', format(CASE option
            WHEN 'columns' THEN 'To send that column, name it in the reveal of alter_table. To go on without it, run: SELECT bq_cdc.alter_table(%L);'
            ELSE 'Say which column is meant: SELECT bq_cdc.alter_table(%L, %s => ''...'');' END, relation, option))
$$;
COMMENT ON FUNCTION bq_cdc._doubt IS 'Internal: the problem of a table whose option cannot go to the column that has its name';

CREATE VIEW bq_cdc._taken_columns AS
SELECT id, relation, doubt AS stored_doubt, verdict = 'true' AS is_due, bq_cdc._doubt(relation, verdict->>'option', verdict->>'name') AS doubt
FROM (SELECT id, relation, doubt, bq_cdc._json(bq_cdc._takers_bytes(convert_to(bq_cdc._bound(spec, binding)::text, 'UTF8'))) AS verdict
      FROM bq_cdc.sources t JOIN pg_catalog.pg_class c ON c.oid = t.relation
      WHERE filter IS NOT NULL OR spec->'options' ?| '{columns, column_types, partition_by, cluster_by, key, cursor_column}' OFFSET 0) judged
WHERE verdict <> 'null' OR doubt IS NOT NULL;
COMMENT ON VIEW bq_cdc._taken_columns IS 'Internal: the tables in whose options a name has come to mean another column, or has ceased to';

CREATE VIEW bq_cdc._unfollowed (relation, problem) AS
SELECT s.successor, CASE WHEN f.reason IS NOT NULL THEN bq_cdc._absence(s.id) END
FROM bq_cdc._successions s LEFT JOIN bq_cdc.failed_successions f ON f.table_id = s.id AND f.successor = s.successor
WHERE NOT is_dormant OR f.reason IS NULL
UNION ALL
SELECT relation, doubt FROM bq_cdc._taken_columns;
COMMENT ON VIEW bq_cdc._unfollowed IS 'Internal: the tables that BigQuery does not follow as they are named, with the problem unless it is about to';
