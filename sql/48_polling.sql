-- Sources without WAL: what the catalog says of their keys and cursors. The checks are in extension/spec/src/polling.rs.

CREATE VIEW bq_cdc._cursor_columns AS
SELECT a.attrelid AS relation, a.attnum, a.attname::text AS name, base.type,
       base.type IN ('timestamp'::regtype, 'timestamptz'::regtype) AS is_time,
       base.type IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) AS is_number,
       a.attname ~* '(?<!un)(delet|remov|archiv|discard|trash|purg)' AND a.attname !~* 'updat|modif' AS marks_deletion,
       a.attname ~* 'updat|modif|chang|edit|mtime' AS is_named_for_updates,
       -- A BEFORE UPDATE row trigger that is enabled, and has the column in its arguments or its code.
       EXISTS (SELECT FROM pg_catalog.pg_trigger g JOIN pg_catalog.pg_proc p ON p.oid = g.tgfoid
               WHERE g.tgrelid = a.attrelid AND g.tgtype & 19 = 19 AND g.tgenabled IN ('O', 'A')
                 AND (position(convert_to(a.attname, getdatabaseencoding()) || decode('00', 'hex') IN g.tgargs) > 0
                      OR p.prosrc ~* ('new[.]"?' || regexp_replace(a.attname, E'(\\W)', E'\\\\\\1', 'g') || '"?[[:space:]]*:?='))
       ) AS has_trigger
FROM pg_catalog.pg_attribute a,
LATERAL (WITH RECURSIVE under (type) AS (
             SELECT a.atttypid UNION ALL
             SELECT typbasetype FROM pg_catalog.pg_type JOIN under ON oid = type WHERE typtype = 'd')
         SELECT type::regtype FROM under JOIN pg_catalog.pg_type ON oid = type WHERE typtype <> 'd') base
WHERE a.attnum > 0 AND NOT a.attisdropped;
COMMENT ON VIEW bq_cdc._cursor_columns IS 'Internal: what speaks for and against each column as a cursor';

CREATE FUNCTION bq_cdc._unique_key(relation regclass, never_null boolean) RETURNS smallint[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT attnums
    FROM pg_index,
    LATERAL (SELECT array_agg(k ORDER BY n) FROM unnest(indkey) WITH ORDINALITY u (k, n) WHERE n <= indnkeyatts) i (attnums),
    LATERAL (SELECT bool_and(attnotnull AND NOT EXISTS (
                 SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype = 'n' AND conkey = ARRAY[attnum] AND NOT convalidated))
             FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY (attnums)) a (not_null)
    WHERE indrelid = relation AND indisunique AND indisvalid AND indpred IS NULL AND 0 < ALL (attnums)
      AND (not_null OR NOT never_null)
    ORDER BY indisprimary DESC, not_null DESC, indexrelid LIMIT 1
$$;
COMMENT ON FUNCTION bq_cdc._unique_key IS 'Internal: the columns of the primary key, or else of a unique index';

CREATE FUNCTION bq_cdc._suggest_cursor(relation regclass) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT name FROM bq_cdc._cursor_columns c
    WHERE c.relation = _suggest_cursor.relation AND NOT marks_deletion
      AND is_time AND (has_trigger OR is_named_for_updates)
      AND attnum <> ALL (coalesce(bq_cdc._unique_key(_suggest_cursor.relation, false), '{}'))
    ORDER BY has_trigger AND is_named_for_updates DESC, is_named_for_updates DESC,
             name ~* '^_*(last_?)?(updat|modif)' DESC, attnum
    LIMIT 1
$$;
COMMENT ON FUNCTION bq_cdc._suggest_cursor IS 'Internal: the column that is most likely to move with every change, or NULL';

CREATE FUNCTION bq_cdc._column_names(relation regclass, attnums smallint[]) RETURNS text[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT array_agg(attname::text ORDER BY ordinality)
    FROM unnest(attnums) WITH ORDINALITY AS k (attnum) JOIN pg_attribute a ON attrelid = relation AND a.attnum = k.attnum
$$;
COMMENT ON FUNCTION bq_cdc._column_names IS 'Internal: the names of these columns, in this order';

CREATE FUNCTION bq_cdc._polling_facts(source jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN RETURN (
    SELECT jsonb_build_object(
        'name', oid::regclass::text, 'is_table', relkind IN ('r', 'p'), 'suggested', bq_cdc._suggest_cursor(oid),
        'unique_key', bq_cdc._column_names(oid, bq_cdc._unique_key(oid, never_null => false)),
        'strict_key', bq_cdc._column_names(oid, bq_cdc._unique_key(oid, never_null => true)),
        'columns', (SELECT coalesce(jsonb_agg(c), '[]') FROM bq_cdc._cursor_columns c WHERE relation = source::bigint::oid))
    FROM pg_class WHERE oid = source::bigint::oid);
END $$;
COMMENT ON FUNCTION bq_cdc._polling_facts IS 'Internal: what decides the key and the cursor of a source';
