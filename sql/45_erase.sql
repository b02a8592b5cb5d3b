-- Forgetting: the requests of bq_cdc.erase, and how they and the option retain stand.

CREATE FUNCTION bq_cdc._attnums_id(relation oid) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat_ws('/', system_identifier, (SELECT oid FROM pg_database WHERE datname = current_database()), relation) FROM pg_control_system()
$$;
COMMENT ON FUNCTION bq_cdc._attnums_id IS 'Internal: is the same wherever the attnums of a table mean the same columns';

CREATE FUNCTION bq_cdc._erasure_facts(wanted jsonb) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE typed (attnum, type) AS (
        SELECT attnum, atttypid FROM bq_cdc.sources t JOIN pg_attribute ON attrelid = t.relation WHERE t.id = wanted::bigint AND attnum > 0
        UNION ALL
        SELECT attnum, typbasetype FROM typed JOIN pg_type ON oid = type AND typtype = 'd')
    SELECT jsonb_build_object(
        'options', bq_cdc._options(t),
        'types', ARRAY(SELECT jsonb_build_object('attnum', attnum, 'name', format_type(type, -1), 'equals', coalesce((
                           SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
                           FROM pg_opclass JOIN pg_am m ON m.oid = opcmethod AND amname = 'btree'
                           JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, type, type, 3)
                           JOIN pg_operator o ON o.oid = amopopr
                           WHERE opcdefault AND opcintype = type), 'OPERATOR(pg_catalog.=)'))
                       FROM typed JOIN pg_type ON oid = type WHERE typtype IN ('b', 'e') AND typcategory <> 'A'),
        'foreign_keys', (SELECT coalesce(jsonb_agg(conkey), '[]') FROM pg_constraint WHERE conrelid = t.relation AND contype = 'f'))
    FROM bq_cdc.sources t WHERE t.id = wanted::bigint
$$;
COMMENT ON FUNCTION bq_cdc._erasure_facts IS 'Internal: what it takes to read the keys of a table, and to look for them';

CREATE FUNCTION bq_cdc.erase(relation regclass, key jsonb) RETURNS bigint
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    keys jsonb := CASE jsonb_typeof(key) WHEN 'array' THEN key ELSE jsonb_build_array(key) END;
    checked jsonb;
    request bigint;
BEGIN
    PERFORM bq_cdc._require_preload();
    PERFORM bq_cdc._await_following('erase', relation, '30 s') WHERE relation IS NOT NULL;
    checked := bq_cdc._call('erase', jsonb_build_object('relation', relation::oid::bigint, 'keys', ARRAY(
        SELECT CASE WHEN jsonb_typeof(one) = 'object' THEN (
            SELECT jsonb_object_agg(name, CASE WHEN jsonb_typeof(value) IN ('number', 'boolean', 'string') THEN value #>> '{}' END)
            FROM jsonb_each(one) f (name, value)) END
        FROM jsonb_array_elements(keys) one LIMIT 10001)));
    INSERT INTO bq_cdc.erasure_log (place, attnums_of, requested_by, column_names, key_count, keys)
    SELECT bq_cdc._place(t) - 'keeps_rows', bq_cdc._attnums_id(erase.relation), pg_get_userbyid(bq_cdc._caller()),
           bq_cdc._texts(jsonb_path_query_array(checked, '$.columns[*].name')), jsonb_array_length(keys), (checked->>'columns')::bq_cdc._secret
    FROM bq_cdc.sources t WHERE id = (checked->'table')::bigint
    RETURNING id INTO request;
    PERFORM bq_cdc._wake_at_commit();
    RETURN request;
END $$;
COMMENT ON FUNCTION bq_cdc.erase IS 'Has every version of some deleted rows taken out of a history, and returns the id of the request';

CREATE VIEW bq_cdc._erasure_places AS
WITH histories AS MATERIALIZED (
    SELECT t.id, t.table_name, places,
           jsonb_build_object('bq_name', bq_name, 'added_as', added_as, 'dataset', coalesce(placement->>'dataset', dataset), 'project', project) AS here
    FROM bq_cdc._named t, (SELECT * FROM bq_cdc.destination LIMIT 1) d WHERE write_mode = 'append_only')
SELECT DISTINCT ON (place) place, t.id AS table_id, coalesce(t.table_name, place->>'added_as') AS table_name
FROM (SELECT DISTINCT place FROM bq_cdc.erasure_log) l LEFT JOIN histories t ON place @> here OR places @> jsonb_build_array(place)
ORDER BY place, NOT place @> here, t.id;
COMMENT ON VIEW bq_cdc._erasure_places IS 'Internal: the history that is written, or was once, where an erasure was asked for';

-- Not everyone who reads this may read the keys, so their size tells whether there are any.
CREATE VIEW bq_cdc._pending_erasures AS
SELECT l.*, table_id, table_name, pg_catalog.pg_column_size(keys) > 4 AS has_keys
FROM bq_cdc.erasure_log l JOIN bq_cdc._erasure_places USING (place) WHERE keys IS NOT NULL;
COMMENT ON VIEW bq_cdc._pending_erasures IS 'Internal: the erasures that are not done, each with the history that carries it out';

CREATE FUNCTION bq_cdc.cancel_erasure(id bigint) RETURNS void
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    request bq_cdc._pending_erasures := (SELECT e FROM bq_cdc._pending_erasures e WHERE e.id = cancel_erasure.id);
BEGIN
    IF request.id IS NULL THEN
        PERFORM bq_cdc._invalid('id', 'No erasure with this id is open.', 'To list them, run: SELECT * FROM bq_cdc.erasures;');
    ELSIF NOT pg_has_role(bq_cdc._caller()::oid, coalesce((SELECT oid FROM pg_roles WHERE rolname = request.requested_by), 10), 'USAGE') THEN
        RAISE 'permission denied to withdraw erasure %', id USING ERRCODE = 'insufficient_privilege',
            DETAIL = format('Role %I asked for it.', request.requested_by), HINT = 'Have that role or a superuser withdraw it.';
    END IF;
    UPDATE bq_cdc.erasure_log l SET keys = NULL WHERE l.id = request.id;
    PERFORM bq_cdc._wake_at_commit();
END $$;
COMMENT ON FUNCTION bq_cdc.cancel_erasure IS 'Withdraws a request of bq_cdc.erase that is not done; what has been deleted stays so';

-- The recorder reads this every second, so a table's later requests wait once it has 20,000 keys.
CREATE FUNCTION bq_cdc._due_erasures() RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH histories AS MATERIALIZED (
        SELECT t.id, bq_cdc._attnums_id(t.relation) AS attnums_of, state#>'{forgetting,mixed}' AS mixed,
               ARRAY(SELECT p || jsonb_build_object('source', bq_cdc._source_label(p->>'added_as')) FROM jsonb_array_elements(t.places) p
                     WHERE NOT bq_cdc._is_foreign(p) AND NOT EXISTS (SELECT FROM bq_cdc.sources s
                                                                     WHERE s.bq_name = p->>'bq_name' AND bq_cdc._is_same_place(bq_cdc._place(s), p))) AS places
        FROM bq_cdc.sources t JOIN bq_cdc.table_state ON table_id = t.id
        WHERE t.id IN (SELECT table_id FROM bq_cdc._pending_erasures)
          -- A place that it has left may still be written to, or be on its way out.
          AND NOT EXISTS (SELECT FROM bq_cdc.departures d WHERE t.places @> jsonb_build_array(d.place - 'keeps_rows'))
          AND NOT EXISTS (SELECT FROM bq_cdc.errands e WHERE e.relation = t.relation))
    SELECT coalesce(jsonb_agg(jsonb_build_object(
               'id', e.id, 'table', h.id, 'places', h.places,
               'requested_at', (extract(epoch FROM requested_at - '2000-01-01 00:00+00') * 1e6)::bigint,
               'columns', ARRAY(SELECT c || CASE WHEN e.attnums_of = h.attnums_of THEN '{}' ELSE '{"attnum": null}' END::jsonb
                                         || CASE WHEN mixed ? (c->>'name') THEN '{"withholds_other": false}' ELSE '{"other": null}' END::jsonb
                                FROM jsonb_array_elements(keys::text::jsonb) c)) ORDER BY e.id), '[]')
    FROM (SELECT *, sum(key_count) OVER (PARTITION BY table_id ORDER BY id) AS keys_so_far FROM bq_cdc._pending_erasures WHERE has_keys) e
    JOIN histories h ON h.id = e.table_id
    WHERE keys_so_far <= 20000
$$;
COMMENT ON FUNCTION bq_cdc._due_erasures IS 'Internal: the erasures for the sidecar, without the forms of their keys that it does not need';

-- No dataset has more than seven days of time travel.
CREATE FUNCTION bq_cdc._confirm_dropped_erasures() RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE bq_cdc.erasure_log l SET keys = NULL, confirmed_at = now(), time_travel = '168 hours'
    WHERE id IN (SELECT id FROM bq_cdc._pending_erasures WHERE table_id IS NULL)
      AND NOT bq_cdc._is_foreign(place) AND NOT EXISTS (SELECT FROM bq_cdc._entries WHERE places @> jsonb_build_array(l.place))
      AND NOT EXISTS (SELECT FROM bq_cdc.errands e WHERE e.place->>'added_as' = l.place->>'added_as')
$$;
COMMENT ON FUNCTION bq_cdc._confirm_dropped_erasures IS 'Internal: ends the erasures of tables of which drop_data has left nothing';

CREATE VIEW bq_cdc._erasure_failures AS
SELECT id, table_name, message, hint FROM bq_cdc._pending_erasures l, LATERAL (
    SELECT state#>>'{forgetting,erasure_failure,message}', state#>>'{forgetting,erasure_failure,hint}'
    FROM bq_cdc.table_state s WHERE has_keys AND s.table_id = l.table_id AND state#>>'{forgetting,erasure_failure}' IS NOT NULL
    UNION ALL
    SELECT 'an erasure is not done: its history is no longer replicated',
           'Add it again as a history, delete all its data with bq_cdc.remove_table and drop_data => true, or call bq_cdc.cancel_erasure.'
    WHERE has_keys AND table_id IS NULL AND NOT EXISTS (SELECT FROM bq_cdc.errands e WHERE e.place->>'added_as' = l.place->>'added_as')
    UNION ALL
    SELECT 'an erasure is not done: the dump that this database is from lacked its keys',
           format('Call bq_cdc.erase again, and run: SELECT bq_cdc.cancel_erasure(%s);', id)
    WHERE NOT has_keys) f (message, hint);
COMMENT ON VIEW bq_cdc._erasure_failures IS 'Internal: the erasures that cannot be done now';

CREATE VIEW bq_cdc._forgetting_failures AS
SELECT DISTINCT table_name, message, hint FROM bq_cdc._erasure_failures
UNION ALL
SELECT table_name, state#>>'{forgetting,retention_failure,message}', state#>>'{forgetting,retention_failure,hint}'
FROM bq_cdc._named t JOIN bq_cdc.table_state ON table_id = t.id
WHERE CASE WHEN retain_s IS NOT NULL THEN state#>>'{forgetting,retention_failure}' IS NOT NULL END;
COMMENT ON VIEW bq_cdc._forgetting_failures IS 'Internal: why a history has what it should have lost';

CREATE VIEW bq_cdc.erasures AS
SELECT l.id, p.table_name,
       CASE WHEN confirmed_at IS NOT NULL THEN 'done' WHEN l.keys IS NULL THEN 'withdrawn' WHEN f.id IS NULL THEN 'pending' ELSE 'failed' END AS state,
       column_names AS columns, key_count AS keys, requested_by, requested_at, confirmed_at,
       confirmed_at + time_travel AS time_travel_ends_at, confirmed_at + time_travel + interval '168 hours' AS fail_safe_ends_at,
       f.message AS last_error
FROM bq_cdc.erasure_log l JOIN bq_cdc._erasure_places p USING (place) LEFT JOIN bq_cdc._erasure_failures f USING (id)
ORDER BY l.id;
COMMENT ON VIEW bq_cdc.erasures IS 'Each call of bq_cdc.erase: whether a query has found its rows gone, and when BigQuery has no copy of them left';
