-- Sources without WAL: the checks of their options.

CREATE VIEW bq_cdc._cursor_columns AS
SELECT a.attrelid AS relation, a.attnum, a.attname::text AS name, base.type,
       base.type IN ('timestamp'::regtype, 'timestamptz'::regtype) AS is_time,
       base.type IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) AS is_number,
       a.attname ~* '(?<!un)(delet|remov|archiv|discard|trash|purg)' AND a.attname !~* 'updat|modif' AS marks_deletion,
       a.attname ~* 'updat|modif|chang|edit|mtime' AS is_named_for_updates,
       -- A BEFORE UPDATE row trigger that is enabled, and has the column in its arguments or its code.
       EXISTS (SELECT FROM pg_catalog.pg_trigger g JOIN pg_catalog.pg_proc p ON p.oid = g.tgfoid
               WHERE g.tgrelid = a.attrelid AND g.tgtype & 19 = 19 AND g.tgenabled IN ('O', 'A')
                 AND (position(textsend(a.attname) || '\x00'::bytea IN g.tgargs) > 0
                      OR p.prosrc ~* ('new\."?' || regexp_replace(a.attname, '(\W)', '\\\1', 'g') || '"?\s*:?='))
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
    LATERAL (SELECT bool_and(attnotnull) FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY (attnums)) a (not_null)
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

CREATE FUNCTION bq_cdc._polled_key(relation regclass, capture text, key text[]) RETURNS smallint[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    attnums smallint[] := ARRAY(
        SELECT attnum FROM unnest(key) WITH ORDINALITY k (name, n)
        LEFT JOIN pg_attribute ON attrelid = relation AND attname::text = name AND attnum > 0 AND NOT attisdropped
        ORDER BY n);
BEGIN
    IF key IS NULL THEN
        attnums := bq_cdc._unique_key(relation, never_null => capture = 'full');
        IF attnums IS NULL AND capture = 'poll' THEN
            RAISE 'cannot poll "%" without a key', relation USING
                ERRCODE = 'object_not_in_prerequisite_state',
                DETAIL = 'It has no primary key or unique index, and polling finds the row to replace by its key.',
                HINT = 'Name the columns that identify a row, as in key => ''{id}'', or use capture => ''full''.';
        END IF;
    ELSIF array_position(attnums, NULL) IS NOT NULL THEN
        RAISE 'key names the column %, which "%" does not have',
              quote_nullable(left((ARRAY(SELECT unnest(key)))[array_position(attnums, NULL)], 100)), relation USING
            ERRCODE = 'undefined_column',
            DETAIL = 'Names are compared exactly, without quotes.',
            HINT = format('To list the columns, run: \d %s', relation);
    ELSIF cardinality(attnums) = 0 OR cardinality(attnums) <> (SELECT count(DISTINCT a) FROM unnest(attnums) a) THEN
        RAISE 'invalid key for "%"', relation USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'A key names at least one column, and each only once.',
            HINT = 'For example: key => ''{order_id, line}''';
    END IF;
    RETURN coalesce(attnums, '{}');
END $$;
COMMENT ON FUNCTION bq_cdc._polled_key IS 'Internal: the key of a source without WAL, as given or as its indexes say';

CREATE FUNCTION bq_cdc._check_cursor(relation regclass, cursor_column text, key smallint[]) RETURNS smallint
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    c bq_cdc._cursor_columns;
    suggested text := bq_cdc._suggest_cursor(relation);
    instead text := CASE WHEN suggested IS NULL THEN 'Add a timestamp that every INSERT and UPDATE sets'
                         ELSE format('Use cursor_column => %L', suggested) END || ', or use capture => ''full''.';
    fault text;
BEGIN
    IF cursor_column IS NULL THEN
        RAISE 'cannot poll "%" without a cursor_column', relation USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'Polling finds changed rows by a column that grows with every change.', HINT = instead;
    END IF;
    SELECT * INTO c FROM bq_cdc._cursor_columns a WHERE a.relation = _check_cursor.relation AND name = cursor_column;
    IF NOT FOUND THEN
        RAISE 'cursor_column names the column %, which "%" does not have', quote_literal(left(cursor_column, 100)), relation
            USING ERRCODE = 'undefined_column', DETAIL = 'Names are compared exactly, without quotes.', HINT = instead;
    END IF;
    fault := CASE
        WHEN c.type = 'date'::regtype THEN 'It is a date, so it cannot tell apart the changes of one day.'
        WHEN NOT (c.is_time OR c.is_number) THEN format('It is of type %s. A cursor is a timestamp or an integer.', c.type)
        WHEN c.attnum = ANY (key) AND cardinality(key) > 1 THEN
            'It is one part of a composite key, so new rows do not come in its order.'
        WHEN c.marks_deletion THEN 'By its name it marks a soft delete, so it is NULL or unchanged in every other row.'
    END;
    IF fault IS NOT NULL THEN
        RAISE 'column "%" of "%" cannot be a cursor', cursor_column, relation USING
            ERRCODE = 'invalid_parameter_value', DETAIL = fault, HINT = instead;
    END IF;

    IF c.has_trigger THEN
        NULL;
    ELSIF c.attnum = ANY (key) OR NOT c.is_named_for_updates THEN
        RAISE WARNING 'cursor column "%" of "%" does not seem to move on UPDATE', cursor_column, relation USING
            DETAIL = 'Polling will find new rows, and miss every update that leaves the column as it is.', HINT = instead;
    ELSIF (SELECT relkind IN ('r', 'p') FROM pg_class WHERE oid = relation) THEN
        RAISE WARNING 'no trigger moves cursor column "%" of "%" on UPDATE', cursor_column, relation USING
            DETAIL = 'Polling will miss every update that leaves the column as it is. A default applies only to INSERT.',
            HINT = 'Set it in a BEFORE UPDATE trigger, unless every statement of the application sets it.';
    END IF;
    RETURN c.attnum;
END $$;
COMMENT ON FUNCTION bq_cdc._check_cursor IS 'Internal: refuses a cursor that cannot work, and warns of one that may miss updates';

CREATE FUNCTION bq_cdc._check_capture(
    write_mode text, capture text, cursor_column text, key text[], every interval, look_back interval
) RETURNS void LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stray text := CASE WHEN capture = 'poll' THEN NULL
                       WHEN cursor_column IS NOT NULL THEN 'cursor_column' WHEN look_back IS NOT NULL THEN 'look_back'
                       WHEN capture = 'full' THEN NULL
                       WHEN key IS NOT NULL THEN 'key' WHEN every IS NOT NULL THEN 'every' END;
BEGIN
    capture := coalesce(capture, 'wal');
    IF capture NOT IN ('wal', 'poll', 'full') THEN
        RAISE 'invalid capture %', quote_literal(left(capture, 100)) USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'Changes are found in the WAL (wal), by a cursor column (poll), or by reading everything again (full).',
            HINT = 'Give one of wal, poll and full.';
    ELSIF stray IS NOT NULL THEN
        RAISE '% does not go with capture => %', stray, quote_literal(capture) USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'cursor_column and look_back are for poll. key and every are for poll and full.',
            HINT = 'Leave it out, or add capture => ''poll''.';
    ELSIF capture = 'wal' THEN
        RETURN;
    ELSIF write_mode = 'append_only' THEN
        RAISE 'capture => % cannot keep a history', quote_literal(capture) USING
            ERRCODE = 'feature_not_supported',
            DETAIL = 'append_only holds every change, and reading a source now and then sees only some of them.',
            HINT = 'Use write_mode => ''current_state'', or capture => ''wal'' on a logged table.';
    ELSIF every NOT BETWEEN '1 second' AND '31 days' THEN
        RAISE 'invalid every %', quote_literal(every) USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'A source can be read as often as every second, and as rarely as every 31 days.',
            HINT = 'For example: every => ''1 min''';
    ELSIF look_back NOT BETWEEN '0' AND '31 days' THEN
        RAISE 'invalid look_back %', quote_literal(look_back) USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'The look-back must be between zero and 31 days.',
            HINT = 'Give the length of the source''s longest transaction, for example: look_back => ''5 min''';
    END IF;
END $$;
COMMENT ON FUNCTION bq_cdc._check_capture IS 'Internal: refuses options of capture that no relation could take';

CREATE FUNCTION bq_cdc._polling(
    relation regclass, write_mode text, capture text, cursor_column text, key text[], every interval, look_back interval
) RETURNS jsonb LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    attnums smallint[];
    cursor_attnum smallint;
BEGIN
    PERFORM bq_cdc._check_capture(write_mode, capture, cursor_column, key, every, look_back);
    IF coalesce(capture, 'wal') = 'wal' THEN
        RETURN NULL;
    END IF;
    every := coalesce(every, CASE capture WHEN 'poll' THEN interval '1 min' ELSE '1 hour' END);
    look_back := coalesce(look_back, CASE capture WHEN 'poll' THEN interval '5 min' ELSE '0' END);
    attnums := bq_cdc._polled_key(relation, capture, key);
    IF capture = 'poll' THEN
        cursor_attnum := bq_cdc._check_cursor(relation, cursor_column, attnums);
        RAISE NOTICE 'polling cannot see deletes: a row that leaves "%" stays in BigQuery', relation USING
            DETAIL = format('It is read every %s. A change that commits more than %s (look_back) after it set "%s" can be missed.',
                            every, look_back, cursor_column),
            HINT = 'bq_cdc.resync drops the deleted rows once, and capture => ''full'' at every read.';
    END IF;
    RETURN jsonb_build_object(
        'capture', capture, 'key', attnums, 'cursor', cursor_attnum,
        'every_s', greatest(ceil(extract(epoch FROM every)), 1)::bigint,
        'look_back_s', greatest(ceil(extract(epoch FROM look_back)), 0)::bigint);
END $$;
COMMENT ON FUNCTION bq_cdc._polling IS 'Internal: checks add_table''s options for a source without WAL, and gives what to store';
