\echo Use "ALTER EXTENSION bq_cdc UPDATE" to load this file. \quit

-- The library starts no worker in this database until the script has committed, so it is alone with the tables.
-- Definitions are those of the numbered files, which have their reasons, in the same order.

DO $do$
BEGIN
    CREATE FUNCTION bq_cdc._call_handler() RETURNS language_handler
    LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'bq_cdc_call_handler';
EXCEPTION WHEN undefined_function THEN
    RAISE 'the server still runs the library of bq_cdc 0.1.0' USING
        ERRCODE = 'object_not_in_prerequisite_state',
        DETAIL = 'Its workers cannot use the tables of 0.2.0.',
        HINT = 'Restart the server, then run: ALTER EXTENSION bq_cdc UPDATE;';
END $do$;

CREATE FUNCTION bq_cdc._anchor_send(bq_cdc._anchor) RETURNS bytea
LANGUAGE internal IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS 'int8send';
COMMENT ON FUNCTION bq_cdc._anchor_send IS 'Internal: an anchor in binary';
ALTER TYPE bq_cdc._anchor SET (SEND = bq_cdc._anchor_send);

CREATE TYPE bq_cdc._secret;

CREATE FUNCTION bq_cdc._secret_in(cstring) RETURNS bq_cdc._secret
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'secret_in_wrapper';
COMMENT ON FUNCTION bq_cdc._secret_in IS 'Internal: reads a secret';

CREATE FUNCTION bq_cdc._secret_out(bq_cdc._secret) RETURNS cstring
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'secret_out_wrapper';
COMMENT ON FUNCTION bq_cdc._secret_out IS 'Internal: a secret, or nothing to those who may not know it';

CREATE TYPE bq_cdc._secret (INPUT = bq_cdc._secret_in, OUTPUT = bq_cdc._secret_out, LIKE = text, CATEGORY = 'S');
COMMENT ON TYPE bq_cdc._secret IS 'Internal: text that only those can read who may read all data';

CREATE CAST (bq_cdc._secret AS text) WITH INOUT AS IMPLICIT;
COMMENT ON CAST (bq_cdc._secret AS text) IS 'Internal: a secret as it prints';

-- Postgres rewrites no table that decoding may read as a catalog, and nothing decodes now.
ALTER TABLE bq_cdc.salt RESET (user_catalog_table);
ALTER TABLE bq_cdc.salt ALTER secret TYPE bq_cdc._secret USING secret::bq_cdc._secret;
ALTER TABLE bq_cdc.salt SET (user_catalog_table = true);
SELECT pg_catalog.pg_extension_config_dump('bq_cdc.salt', 'WHERE secret::pg_catalog.text <> ''''');

CREATE TABLE bq_cdc.filter_objects (
    relation   oid PRIMARY KEY,
    cluster    bigint NOT NULL,
    expression text NOT NULL,
    -- [{kind, oid, name}]
    objects    jsonb NOT NULL
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.filter_objects IS 'What the names in each row filter mean, so that it can follow a rename';

CREATE TABLE bq_cdc.filter_faults (
    table_id bigint NOT NULL,
    -- As bq_cdc._filter_id gives it.
    filter   integer NOT NULL,
    -- The change that it was called for. Zero in a copy.
    position pg_lsn NOT NULL,
    ordinal  bigint NOT NULL,
    offence  text NOT NULL,
    noted    timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    PRIMARY KEY (table_id, filter, position, ordinal, noted)
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.filter_faults IS 'The row filters that have ended a worker, so that the next one does not call them';
COMMENT ON TABLE bq_cdc.table_state IS 'Each table''s generations and column mapping, as the sidecar reports them';

CREATE TABLE bq_cdc.table_progress (
    table_id     bigint PRIMARY KEY REFERENCES bq_cdc.table_state ON DELETE CASCADE,
    phase        text NOT NULL DEFAULT 'pending',
    last_error   text,
    hint         text,
    copied_rows  bigint NOT NULL DEFAULT 0,
    copied_share float8 NOT NULL DEFAULT 0,
    -- What BigQuery has acknowledged. They move in the same commit as the lanes, so a replay counts nothing twice.
    inserts      bigint NOT NULL DEFAULT 0,
    updates      bigint NOT NULL DEFAULT 0,
    deletes      bigint NOT NULL DEFAULT 0,
    truncates    bigint NOT NULL DEFAULT 0,
    bytes_sent   bigint NOT NULL DEFAULT 0,
    last_commit_lsn  pg_lsn,
    last_commit_time timestamptz
) WITH (fillfactor = 50);
COMMENT ON TABLE bq_cdc.table_progress IS 'Each table''s status and counts, as the sidecar reports them';
COMMENT ON FUNCTION bq_cdc._call_handler IS 'Internal: runs a function of the language bq_cdc';

CREATE LANGUAGE bq_cdc HANDLER bq_cdc._call_handler;
COMMENT ON LANGUAGE bq_cdc IS 'Internal: PL/pgSQL that runs as its owner, and knows who called it';

CREATE FUNCTION bq_cdc._filter_text_bytes(filter bytea) RETURNS bytea
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
AS 'MODULE_PATHNAME', 'filter_text_wrapper';
COMMENT ON FUNCTION bq_cdc._filter_text_bytes IS 'Internal: a row filter with the present names of its objects';
COMMENT ON FUNCTION bq_cdc._caller IS 'Internal: the lesser of the session''s role and that of the code that called a public function';

CREATE FUNCTION bq_cdc._wake() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM bq_cdc._wake_at_commit();
    RETURN NULL;
END $$;
COMMENT ON FUNCTION bq_cdc._wake IS 'Internal: has the workers read rows that a restore has brought';

CREATE TRIGGER wake AFTER INSERT ON bq_cdc.source_tables EXECUTE FUNCTION bq_cdc._wake();
ALTER TABLE bq_cdc.source_tables ENABLE ALWAYS TRIGGER wake;

CREATE FUNCTION bq_cdc._watch_drop() RETURNS void
LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'watch_drop_wrapper';
COMMENT ON FUNCTION bq_cdc._watch_drop IS 'Internal: has this session drop the slot if it drops the extension';

CREATE FUNCTION bq_cdc._before_drop() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    slot name;
BEGIN
    FOR slot IN SELECT slot_name FROM pg_replication_slots WHERE plugin = 'bq_cdc' AND database = current_database() LOOP
        BEGIN
            PERFORM bq_cdc._watch_drop();
        EXCEPTION WHEN undefined_file THEN
            -- The library has been uninstalled, so nobody can read the slot any more.
            PERFORM pg_drop_replication_slot(slot);
        END;
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._before_drop IS 'Internal: sees to it that DROP EXTENSION leaves no slot';

CREATE EVENT TRIGGER bq_cdc_before_drop ON ddl_command_start WHEN TAG IN ('DROP EXTENSION')
    EXECUTE FUNCTION bq_cdc._before_drop();
ALTER EVENT TRIGGER bq_cdc_before_drop ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER bq_cdc_before_drop IS 'Internal: sees to it that DROP EXTENSION leaves no slot';

CREATE FUNCTION bq_cdc._filter_id(filter jsonb) RETURNS integer
LANGUAGE sql IMMUTABLE STRICT
RETURN pg_catalog.hashtext((filter->>'author') || ' ' || (filter->>'expression'));
COMMENT ON FUNCTION bq_cdc._filter_id IS 'Internal: tells a row filter from the others that its table has had';

CREATE OR REPLACE FUNCTION bq_cdc._filter(t bq_cdc.source_tables) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT filter || jsonb_build_object('id', bq_cdc._filter_id(filter), 'objects', coalesce(
        (SELECT objects FROM bq_cdc.filter_objects
         WHERE relation = t.relation AND expression = filter->>'expression'
           AND cluster = (SELECT system_identifier FROM pg_control_system())), '[]'))
    FROM (SELECT t.selection->'filter' || jsonb_build_object('author', t.filter_by::oid::bigint)) f (filter)
    WHERE t.selection->'filter' <> 'null'
$$;
COMMENT ON FUNCTION bq_cdc._filter IS 'Internal: a table''s row filter with its author and its objects, or NULL';

CREATE OR REPLACE FUNCTION bq_cdc._options(t bq_cdc.source_tables) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT t.selection || jsonb_build_object(
        'filter', bq_cdc._filter(t), 'overrides', t.overrides, 'added_by', t.added_by::oid::bigint,
        'keep_detached', t.keep_detached,
        'polled_key', t.polling->'key', 'polled_cursor', t.polling->'cursor',
        'salt', (SELECT nullif(secret::text, '') FROM bq_cdc.salt))
$$;

CREATE OR REPLACE FUNCTION bq_cdc._source_tables(jsonb) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(jsonb_agg(jsonb_build_object(
        'id', id, 'relation', relation::oid::bigint, 'write_mode', write_mode, 'polling', polling,
        'options', bq_cdc._options(t),
        'former', (SELECT coalesce(jsonb_agg(jsonb_build_object(
                       'filter', f.filter || jsonb_build_object('id', bq_cdc._filter_id(f.filter)),
                       'replaced_by', replaced_by & 4294967295, 'replaced_at', replaced_at - '0/0')
                       ORDER BY replaced_at), '[]')
                   FROM bq_cdc.former_filters f WHERE table_id = t.id),
        'faults', (SELECT coalesce(jsonb_agg(jsonb_build_object(
                       'filter', f.filter, 'offence', offence,
                       'from', CASE WHEN position > '0/0' THEN jsonb_build_array(position - '0/0', ordinal) END,
                       'until', CASE WHEN resynced_at > position THEN resynced_at - '0/0' END)), '[]')
                   FROM bq_cdc.filter_faults f WHERE table_id = t.id))), '[]')
    FROM bq_cdc.source_tables t
    WHERE id BETWEEN coalesce(nullif($1, 'null')::bigint, 0) AND coalesce(nullif($1, 'null')::bigint, 9223372036854775807)
$$;
COMMENT ON FUNCTION bq_cdc._source_tables IS 'Internal: every table for the decoder, or the one with this id for a copier';

CREATE OR REPLACE FUNCTION bq_cdc._config(jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN jsonb_build_object(
        'destination', (SELECT jsonb_build_object('project', project, 'dataset', dataset, 'location', location)
                        FROM bq_cdc.destination),
        'follows_schemas', EXISTS (SELECT FROM bq_cdc.watched_schemas),
        'home', (SELECT home FROM bq_cdc.destination),
        'slot', (SELECT jsonb_build_object('life', life, 'home', home, 'standbys', standbys, 'confirmed', confirmed - '0/0')
                 FROM bq_cdc.slot_state WHERE alive),
        'tables', (SELECT coalesce(jsonb_agg(jsonb_build_object(
                       'id', id, 'write_mode', write_mode, 'bq_name', bq_name, 'keep_detached', keep_detached,
                       'paused', paused, 'resyncs', resyncs, 'resynced_at', resynced_at - '0/0',
                       'placement', placement, 'polling', polling,
                       'compact_every_s', ceil(extract(epoch FROM compact_every))::bigint,
                       'source', bq_cdc._source_label(added_as)) ORDER BY id), '[]')
                   FROM bq_cdc.source_tables WHERE EXISTS (SELECT FROM bq_cdc.destination)),
        'removals', (SELECT coalesce(jsonb_agg(r ORDER BY id), '[]') FROM bq_cdc.removals r));
END $$;

CREATE OR REPLACE FUNCTION bq_cdc._forget_removed(jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM bq_cdc.table_state WHERE table_id NOT IN (SELECT id FROM bq_cdc.source_tables);
    DELETE FROM bq_cdc.filter_objects WHERE relation IN (
        SELECT relation FROM bq_cdc.filter_objects WHERE relation NOT IN (SELECT relation FROM bq_cdc.source_tables)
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
          AND root::bigint::oid IN (SELECT relation UNION ALL SELECT pg_partition_ancestors(relation)))
$$;
COMMENT ON FUNCTION bq_cdc._writers IS 'Internal: the open transactions that have written to a table or its partitions';

CREATE OR REPLACE FUNCTION bq_cdc._slot_given_up(gap jsonb) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE bq_cdc.slot_state SET alive = false;
    UPDATE bq_cdc.table_progress SET phase = 'pending';
    SELECT bq_cdc._log(jsonb_build_object('event', 'gap', 'detail', gap)) WHERE gap <> 'null';
    SELECT 'null'::jsonb;
$$;

CREATE OR REPLACE FUNCTION bq_cdc._record(report jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    reported jsonb := report->'tables';
BEGIN
    WITH new AS (
        INSERT INTO bq_cdc.table_state (table_id)
        SELECT id FROM jsonb_to_recordset(reported) AS t (id bigint)
        WHERE EXISTS (SELECT FROM bq_cdc.source_tables s WHERE s.id = t.id OFFSET 0)
        ON CONFLICT DO NOTHING RETURNING table_id)
    INSERT INTO bq_cdc.table_progress (table_id) TABLE new;

    IF reported @? '$[*].state ? (@.type() == "string")' THEN
        UPDATE bq_cdc.table_state s SET state = t.state::jsonb
        FROM jsonb_to_recordset(reported) AS t (id bigint, state text)
        WHERE s.table_id = t.id AND t.state IS NOT NULL;
    END IF;

    UPDATE bq_cdc.table_progress s
    SET phase = coalesce(status->>'phase', s.phase),
        last_error = CASE WHEN status IS NULL THEN s.last_error ELSE status#>>'{problem,message}' END,
        hint = CASE WHEN status IS NULL THEN s.hint ELSE status#>>'{problem,hint}' END,
        copied_rows = coalesce((status->'copied_rows')::bigint, s.copied_rows),
        copied_share = coalesce((status->'copied_share')::float8, s.copied_share),
        inserts = s.inserts + (totals->'inserts')::bigint,
        updates = s.updates + (totals->'updates')::bigint,
        deletes = s.deletes + (totals->'deletes')::bigint,
        truncates = s.truncates + (totals->'truncates')::bigint,
        bytes_sent = s.bytes_sent + (totals->'bytes')::bigint,
        last_commit_lsn = greatest(s.last_commit_lsn, bq_cdc._lsn(totals#>'{last_commit,0}')),
        last_commit_time = greatest(s.last_commit_time, timestamptz '2000-01-01 00:00+00'
                                    + (totals#>'{last_commit,1}')::bigint * interval '1 microsecond')
    FROM jsonb_to_recordset(reported) AS t (id bigint, status jsonb, totals jsonb)
    WHERE s.table_id = t.id;

    INSERT INTO bq_cdc.lanes
    SELECT t.id, lane, width, stream_name, next_offset, watermark, skip, settled, done, row_count
    FROM jsonb_to_recordset(reported) AS t (id bigint, lanes jsonb), jsonb_populate_recordset(NULL::bq_cdc.lanes, t.lanes)
    WHERE EXISTS (SELECT FROM bq_cdc.table_state s WHERE s.table_id = t.id OFFSET 0)
    ON CONFLICT (table_id, lane) DO UPDATE
    SET width = excluded.width, stream_name = excluded.stream_name, next_offset = excluded.next_offset,
        watermark = excluded.watermark, skip = excluded.skip, settled = excluded.settled, done = excluded.done,
        row_count = excluded.row_count;

    IF reported @? '$[*].retired_lanes[0]' THEN
        DELETE FROM bq_cdc.lanes l USING jsonb_to_recordset(reported) AS t (id bigint, retired_lanes bigint[])
        WHERE l.table_id = t.id AND l.lane = ANY (t.retired_lanes);
    END IF;
    IF reported @? '$[*].flagged[0]' THEN
        INSERT INTO bq_cdc.flag_counts AS f
        SELECT t.id, column_name, reason, sum(count), now()
        FROM jsonb_to_recordset(reported) AS t (id bigint, flagged jsonb),
             jsonb_populate_recordset(NULL::bq_cdc.flag_counts, t.flagged)
        WHERE t.id IN (SELECT table_id FROM bq_cdc.table_state)
        GROUP BY t.id, column_name, reason
        ON CONFLICT (table_id, column_name, reason) DO UPDATE
        SET count = f.count + excluded.count, last_seen = excluded.last_seen;
    END IF;
    IF reported @? '$[*].events[0]' THEN
        PERFORM bq_cdc._log(e || jsonb_build_object('table', t.id))
        FROM jsonb_to_recordset(reported) AS t (id bigint, events jsonb), jsonb_array_elements(t.events) e
        WHERE EXISTS (SELECT FROM bq_cdc.source_tables s WHERE s.id = t.id OFFSET 0);
    END IF;
    IF report->'events' <> '[]' THEN
        PERFORM bq_cdc._log(e) FROM jsonb_array_elements(report->'events') e;
    END IF;
    IF report->'removed' <> '[]' THEN
        DELETE FROM bq_cdc.removals WHERE report->'removed' @> to_jsonb(id);
    END IF;
    IF (report->'forked')::boolean THEN
        UPDATE bq_cdc.destination SET home = home || '/forked' WHERE home NOT LIKE '%/forked';
    END IF;
    UPDATE bq_cdc.slot_state SET confirmed = bq_cdc._lsn(report->'delivered')
    WHERE alive AND confirmed < bq_cdc._lsn(report->'delivered');
    RETURN 'null';
END $$;

CREATE OR REPLACE VIEW bq_cdc._tables AS
WITH live AS MATERIALIZED (SELECT bq_cdc._json(bq_cdc._live_bytes()) AS l),
     -- A subquery, since the planner would take a join with this one row for hundreds, and compile the plan.
     server AS MATERIALIZED (
        SELECT (SELECT home FROM bq_cdc.destination) <> l->>'home' AS is_away,
               CASE WHEN (l->'outage')::boolean THEN l->'problem' END AS outage,
               jsonb_path_query_array(l, '$.workers[*] ? (@.problem.type() == "object")') AS hung
        FROM live)
SELECT t.id, t.relation, t.table_name, t.write_mode, t.bq_name, t.dropped,
       -- Whatever the sidecar and the workers that all tables share are doing.
       own.state AS own_state,
       own.problem->>'message' AS own_error,
       CASE WHEN own.state <> 'paused' AND outage IS NOT NULL THEN 'error' ELSE own.state END AS state,
       s.state#>>'{physical,name}' AS bq_table,
       (s.state->>'generation')::bigint AS generation,
       CASE phase.asked WHEN 'streaming' THEN 100 WHEN 'copying' THEN trunc(p.copied_share::numeric * 100, 1) ELSE 0 END
           AS progress,
       CASE phase.asked WHEN 'pending' THEN 0 ELSE p.copied_rows END AS copied_rows,
       CASE WHEN own.state = 'copying' AND outage IS NULL AND p.copied_share > 0 THEN
           date_trunc('second', (clock_timestamp() - '2000-01-01 00:00+00'
                                 - (s.state#>>'{run,copy,snapshot,time}')::bigint * interval '1 microsecond')
                                * least((1 - p.copied_share) / p.copied_share, 1e5))
       END AS time_left,
       coalesce(own.problem, outage)->>'message' AS last_error,
       coalesce(own.problem, outage)->>'hint' AS hint
FROM bq_cdc._named t
CROSS JOIN server
LEFT JOIN bq_cdc.table_state s ON s.table_id = t.id
LEFT JOIN bq_cdc.table_progress p ON p.table_id = t.id,
LATERAL (SELECT CASE WHEN (s.state->>'resyncs')::bigint >= t.resyncs THEN p.phase ELSE 'pending' END) AS phase (asked),
LATERAL (SELECT CASE
    WHEN t.dropped THEN jsonb_build_object(
        'message', 'the table was dropped',
        'hint', format('Its data in BigQuery stays. Run: SELECT bq_cdc.remove_table(%s);', t.relation::oid))
    WHEN p.last_error IS NOT NULL THEN jsonb_build_object('message', p.last_error, 'hint', p.hint)
    WHEN hung <> '[]' THEN
        jsonb_path_query_first(hung, '$[*] ? (@.table_id == $id).problem', jsonb_build_object('id', t.id))
    END OFFSET 0) AS fault (problem),
LATERAL (SELECT fault.problem, CASE WHEN t.paused OR is_away THEN 'paused'
                                    WHEN fault.problem IS NOT NULL THEN 'error'
                                    ELSE phase.asked END) AS own (problem, state);

CREATE OR REPLACE VIEW bq_cdc.deliveries AS
SELECT t.table_name, t.state, s.last_commit_lsn, date_trunc('second', s.last_commit_time) AS last_commit_time
FROM bq_cdc._tables t LEFT JOIN bq_cdc.table_progress s ON s.table_id = t.id
ORDER BY 1;

CREATE OR REPLACE VIEW bq_cdc.traffic AS
SELECT t.table_name, coalesce(s.inserts, 0) AS inserts, coalesce(s.updates, 0) AS updates,
       coalesce(s.deletes, 0) AS deletes, coalesce(s.truncates, 0) AS truncates, coalesce(s.bytes_sent, 0) AS bytes_sent
FROM bq_cdc._named t LEFT JOIN bq_cdc.table_progress s ON s.table_id = t.id
ORDER BY 1;

CREATE OR REPLACE FUNCTION bq_cdc.compact(VARIADIC relations regclass[] DEFAULT '{}')
RETURNS TABLE (table_name text, outcome text, affected_rows bigint, error text, hint text)
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    ids bigint[] := '{}';
    given regclass;
    found_table bq_cdc._named;
    refusal record;
    outcomes jsonb;
BEGIN
    IF relations IS NULL OR EXISTS (SELECT FROM unnest(relations) r WHERE r IS NULL) THEN
        RAISE 'the table to compact must not be null' USING
            ERRCODE = 'null_value_not_allowed',
            DETAIL = 'Each argument must name a replicated table.',
            HINT = 'To compact every history that has a key, run: SELECT * FROM bq_cdc.compact();';
    END IF;
    PERFORM bq_cdc._require_preload();
    FOREACH given IN ARRAY relations LOOP
        SELECT * INTO found_table FROM bq_cdc._named t WHERE t.relation = given;
        IF NOT FOUND THEN
            -- Raises.
            PERFORM bq_cdc._id(given);
        END IF;
        PERFORM bq_cdc._require_readable(given) WHERE NOT found_table.dropped;
        refusal := bq_cdc._compact_refusal(found_table);
        IF refusal.detail IS NOT NULL THEN
            RAISE 'cannot compact table "%"', found_table.table_name USING
                ERRCODE = 'object_not_in_prerequisite_state', DETAIL = refusal.detail, HINT = refusal.hint;
        ELSIF found_table.id <> ALL (ids) THEN
            ids := ids || found_table.id;
        END IF;
    END LOOP;
    IF cardinality(relations) = 0 THEN
        ids := ARRAY(SELECT t.id FROM bq_cdc._named t
                     WHERE CASE WHEN (bq_cdc._compact_refusal(t)).detail IS NULL
                                THEN bq_cdc._unreadable(t.relation, bq_cdc._caller()) IS NULL END
                     ORDER BY t.table_name COLLATE "C");
    END IF;
    outcomes := bq_cdc._json(bq_cdc._compact_bytes(convert_to(to_jsonb(ids)::text, 'UTF8')));
    FOR table_name, outcome, affected_rows, error, hint IN
        SELECT t.table_name, o->>'verdict', o->>'rows', o#>>'{problem,message}', o#>>'{problem,hint}'
        FROM unnest(ids) WITH ORDINALITY AS asked (id, place)
        JOIN bq_cdc._named t USING (id),
        LATERAL (SELECT outcomes->asked.id::text) AS answered (o)
        ORDER BY place
    LOOP
        IF error IS NOT NULL THEN
            RAISE WARNING 'the compacted table of "%" is not up to date', table_name
                USING DETAIL = error, HINT = compact.hint;
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;

CREATE VIEW bq_cdc._publications AS
WITH own AS (SELECT oid, nspname FROM pg_catalog.pg_namespace
             WHERE nspname NOT IN ('bq_cdc', 'information_schema') AND NOT starts_with(nspname, 'pg_'))
SELECT p.pubname::text AS name,
       format('publication "%s" is FOR ALL TABLES, and so has the tables of bq_cdc, which its subscribers lack', p.pubname) AS problem,
       format('Have it name what it publishes. Its subscribers go on without a gap. '
              'Run: BEGIN; DROP PUBLICATION %1$I; CREATE PUBLICATION %1$I%2$s WITH (%3$s); COMMIT;',
              p.pubname,
              CASE WHEN current_setting('server_version_num')::int >= 150000
                   THEN (SELECT ' FOR TABLES IN SCHEMA ' || string_agg(quote_ident(nspname), ', ' ORDER BY nspname) FROM own)
                   ELSE (SELECT ' FOR TABLE ' || string_agg(format('ONLY %I.%I', schemaname, tablename), ', ' ORDER BY schemaname, tablename)
                         FROM pg_catalog.pg_publication_tables t WHERE t.pubname = p.pubname AND schemaname <> 'bq_cdc') END,
              concat_ws(', ',
                  format('publish = %L', concat_ws(', ', CASE WHEN pubinsert THEN 'insert' END, CASE WHEN pubupdate THEN 'update' END,
                                                   CASE WHEN pubdelete THEN 'delete' END, CASE WHEN pubtruncate THEN 'truncate' END)),
                  CASE WHEN pubviaroot THEN 'publish_via_partition_root' END,
                  CASE WHEN to_jsonb(p)->>'pubgencols' = 's' THEN 'publish_generated_columns = stored' END)) AS hint
FROM pg_catalog.pg_publication p WHERE puballtables;
COMMENT ON VIEW bq_cdc._publications IS 'Internal: the publications that take the tables of bq_cdc, each with its replacement';

CREATE FUNCTION bq_cdc._require_unpublished() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    found_one record;
BEGIN
    -- With a destination, rows have been written. A refusal would then save no subscriber.
    FOR found_one IN SELECT * FROM bq_cdc._publications WHERE NOT EXISTS (SELECT FROM bq_cdc.destination) ORDER BY name LOOP
        RAISE '%', found_one.problem USING
            ERRCODE = 'object_not_in_prerequisite_state',
            DETAIL = 'A subscriber stops for good at the first row of a table that it does not have.', HINT = found_one.hint;
    END LOOP;
END $$;
COMMENT ON FUNCTION bq_cdc._require_unpublished IS 'Internal: raises before the first row is written that a publication would take';

CREATE FUNCTION bq_cdc._named_objects(source regclass, expression text, attnums jsonb) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET jit = off AS $$
    WITH named AS (
        SELECT kind, o.oid, format('%I.%s', nspname, CASE kind WHEN 'operator' THEN name ELSE quote_ident(name) END) AS name
        FROM (SELECT 'type', oid, typnamespace, typname FROM pg_type
              UNION ALL SELECT 'function', oid, pronamespace, proname FROM pg_proc
              UNION ALL SELECT 'operator', oid, oprnamespace, oprname FROM pg_operator
              UNION ALL SELECT 'collation', oid, collnamespace, collname FROM pg_collation) o (kind, oid, schema, name)
        JOIN pg_namespace n ON n.oid = schema
        WHERE nspname <> 'pg_catalog' AND strpos(expression, quote_ident(nspname) || '.') > 0),
    labels AS (
        SELECT 'label', e.oid, format('''%s''::%s', replace(enumlabel, '''', ''''''), name)
        FROM named JOIN pg_enum e ON e.enumtypid = named.oid AND kind = 'type')
    SELECT coalesce(jsonb_agg(jsonb_build_object('kind', kind, 'oid', oid::bigint, 'name', name, 'column', (
               SELECT jsonb_build_array(source::oid::bigint, attnum)
               FROM pg_attribute JOIN pg_type t ON atttypid IN (t.oid, t.typarray)
               WHERE attrelid = source AND attnums @> to_jsonb(attnum) AND (kind, t.oid, typtype) = ('type', found.oid, 'e')
               ORDER BY attnum LIMIT 1))), '[]')
    FROM (TABLE named UNION ALL TABLE labels) found WHERE strpos(expression, name) > 0
$$;
COMMENT ON FUNCTION bq_cdc._named_objects IS 'Internal: the objects whose present names occur in a row filter';

CREATE FUNCTION bq_cdc._follow_filter_names(source regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here bigint := (SELECT system_identifier FROM pg_control_system());
    filter jsonb;
    spelled text;
BEGIN
    -- The second look is under the lock.
    FOR look IN 1..2 LOOP
        SELECT bq_cdc._filter(t) INTO filter FROM bq_cdc.source_tables t WHERE relation = source;
        spelled := bq_cdc._json(bq_cdc._filter_text_bytes(convert_to(filter::text, 'UTF8'))) #>> '{}';
        -- Its names can no longer be told apart, which stops the table.
        IF filter IS NOT NULL AND spelled IS NULL THEN
            RETURN;
        ELSIF (SELECT expression FROM bq_cdc.filter_objects WHERE relation = source AND cluster = here) IS NOT DISTINCT FROM spelled
           -- Migrations drop a function or a type, and make it again.
           AND NOT EXISTS (SELECT FROM jsonb_to_recordset(filter->'objects') o (kind text, oid oid)
                           WHERE kind = 'function' AND NOT EXISTS (SELECT FROM pg_proc p WHERE p.oid = o.oid)
                              OR kind = 'type' AND NOT EXISTS (SELECT FROM pg_type t WHERE t.oid = o.oid)) THEN
            RETURN;
        END IF;
        LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE;
    END LOOP;
    UPDATE bq_cdc.source_tables SET selection = jsonb_set(selection, '{filter,expression}', to_jsonb(spelled))
    WHERE relation = source AND spelled <> filter->>'expression';
    DELETE FROM bq_cdc.filter_objects WHERE relation = source;
    INSERT INTO bq_cdc.filter_objects
    SELECT source, here, spelled,
           CASE WHEN strpos(spelled, '.') > 0 THEN bq_cdc._named_objects(source, spelled, filter->'columns') ELSE '[]' END
    WHERE spelled IS NOT NULL;
END $$;
COMMENT ON FUNCTION bq_cdc._follow_filter_names IS 'Internal: gives a table''s row filter the present names of its objects, and notes their OIDs';

CREATE FUNCTION bq_cdc._needs_salt(selection jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN selection @? '$.hidden[*] ? (@.treatment == "sha256")';
COMMENT ON FUNCTION bq_cdc._needs_salt IS 'Internal: whether a table has a hashed column';

CREATE FUNCTION bq_cdc._make_salt() RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A subscriber of the table gets an empty one.
    DELETE FROM bq_cdc.salt WHERE pg_column_size(secret) <= 4;
    INSERT INTO bq_cdc.salt (secret) SELECT concat(gen_random_uuid(), gen_random_uuid())::bq_cdc._secret
    WHERE NOT EXISTS (SELECT FROM bq_cdc.salt);
    RETURN FOUND;
END $$;
COMMENT ON FUNCTION bq_cdc._make_salt IS 'Internal: makes the salt, and says so, unless there is one';

CREATE OR REPLACE FUNCTION bq_cdc.set_destination(project text, dataset text, location text DEFAULT NULL) RETURNS void
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    live jsonb := bq_cdc._json(bq_cdc._live_bytes());
    before bq_cdc.destination;
    clash jsonb;
    kept text;
BEGIN
    PERFORM bq_cdc._require_preload();
    IF (project ~ '^([a-z0-9.-]{1,63}:)?[a-z]([a-z0-9-]{0,61}[a-z0-9])?$' COLLATE "C") IS NOT TRUE THEN
        RAISE 'invalid BigQuery project %', quote_nullable(left(project, 100)) USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'A project ID has lowercase letters, digits and hyphens, and starts with a letter.',
            HINT = 'Give the project''s ID, not its name or number: gcloud projects list';
    END IF;
    PERFORM bq_cdc._check_dataset(dataset), bq_cdc._caller();
    IF location !~ '^[A-Za-z][A-Za-z0-9-]{1,62}$' COLLATE "C" THEN
        RAISE 'invalid BigQuery location %', quote_literal(left(location, 100)) USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'A location is a region or multi-region, such as europe-west1 or US.',
            HINT = 'Leave it out to use the dataset''s own, or BigQuery''s default for a new one.';
    END IF;

    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE;
    SELECT * INTO before FROM bq_cdc.destination;
    IF NOT FOUND THEN
        PERFORM bq_cdc._require_unpublished();
        INSERT INTO bq_cdc.destination (project, dataset, location, source_id, home)
        VALUES (project, dataset, location,
                (SELECT system_identifier FROM pg_control_system()) || '/' || current_database(), live->>'home');
    ELSE
        UPDATE bq_cdc.destination SET project = project, dataset = dataset, location = location;
        IF (before.project, before.dataset) <> (project, dataset) THEN
            PERFORM bq_cdc._id(t.relation) FROM bq_cdc.source_tables t;
            SELECT c INTO clash
            FROM bq_cdc.source_tables t, bq_cdc._clash(t.relation, t.write_mode, t.bq_name, t.placement->>'dataset') c
            WHERE t.placement->>'dataset' = dataset AND c IS NOT NULL LIMIT 1;
            IF FOUND THEN
                RAISE 'two tables would have one name in dataset "%"', dataset USING
                    ERRCODE = 'duplicate_object', DETAIL = clash->>'detail',
                    HINT = 'First give one of them another bq_name, with bq_cdc.alter_table.';
            END IF;
            UPDATE bq_cdc.removals r SET dataset = before.dataset WHERE r.dataset IS NULL;
            -- The sidecar deletes only in the destination's project.
            FOR kept IN SELECT bq_name FROM bq_cdc.removals WHERE before.project <> project ORDER BY id LOOP
                RAISE 'the data of the removed table "%" is still to be deleted in project %', kept, before.project USING
                    ERRCODE = 'object_not_in_prerequisite_state',
                    HINT = 'Wait until bq_cdc.problems no longer lists it. If that project is out of reach, delete the data of '
                           'each table listed there yourself, and have a superuser run: DELETE FROM bq_cdc.removals;';
            END LOOP;
            -- Under new ids, the tables have no state and start from a copy.
            UPDATE bq_cdc.source_tables t SET id = DEFAULT
            WHERE before.project <> project OR t.placement->>'dataset' IS NULL;
            IF FOUND THEN
                RAISE NOTICE 'every table will be copied to %.%', project, dataset USING
                    DETAIL = format('What is in %s.%s stays there.', before.project, before.dataset)
                        || coalesce((SELECT ' A table with a dataset of its own keeps that.' FROM bq_cdc.source_tables t
                                     WHERE t.placement->>'dataset' IS NOT NULL LIMIT 1), '');
            END IF;
        END IF;
    END IF;
    PERFORM bq_cdc._wake_at_commit();
END $$;

CREATE OR REPLACE FUNCTION bq_cdc.resync(relation regclass) RETURNS void
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target bigint := bq_cdc._id(relation);
BEGIN
    UPDATE bq_cdc.source_tables SET resyncs = resyncs + 1, resynced_at = pg_current_wal_insert_lsn() WHERE id = target;
END $$;

CREATE OR REPLACE FUNCTION bq_cdc.pause(relation regclass DEFAULT NULL) RETURNS void
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM bq_cdc._set_paused(relation, true);
END $$;

CREATE OR REPLACE FUNCTION bq_cdc.resume(relation regclass DEFAULT NULL) RETURNS void
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here text := bq_cdc._json(bq_cdc._live_bytes())->>'home';
BEGIN
    IF EXISTS (SELECT FROM bq_cdc.destination WHERE home <> here) THEN
        IF relation IS NOT NULL THEN
            RAISE 'cannot resume one table on this server' USING
                ERRCODE = 'object_not_in_prerequisite_state',
                DETAIL = 'The database was restored, cloned or promoted, and the original may still be writing.',
                HINT = 'If this server is to take over every table, run: SELECT bq_cdc.resume();';
        END IF;
        PERFORM bq_cdc._require_setup(EXISTS (SELECT FROM bq_cdc.source_tables WHERE polling IS NULL));
        PERFORM bq_cdc._id(t.relation) FROM bq_cdc.source_tables t;
        UPDATE bq_cdc.destination SET home = here;
        UPDATE bq_cdc.source_tables SET resyncs = resyncs + 1, resynced_at = DEFAULT;
        IF EXISTS (SELECT FROM bq_cdc.source_tables WHERE bq_cdc._needs_salt(selection)) AND bq_cdc._make_salt() THEN
            RAISE NOTICE 'the dump had no salt, so hashed columns get other hashes than before' USING
                HINT = 'To keep the hashes, restore a dump that a superuser has made.';
        END IF;
        INSERT INTO bq_cdc.event_log (event, detail) VALUES ('took_over', format('By %s.', bq_cdc._caller()));
        RAISE NOTICE 'this server takes over, and every table will be copied again';
    END IF;
    PERFORM bq_cdc._set_paused(relation, false);
END $$;

CREATE OR REPLACE FUNCTION bq_cdc._accepted(relation regclass, facts jsonb) RETURNS bq_cdc.source_tables
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t bq_cdc.source_tables := jsonb_populate_record(NULL::bq_cdc.source_tables, facts);
BEGIN
    IF facts->'refusal' <> 'null' THEN
        RAISE 'cannot replicate table "%"', relation USING
            ERRCODE = facts#>>'{refusal,sqlstate}', DETAIL = facts#>>'{refusal,detail}', HINT = facts#>>'{refusal,hint}';
    END IF;
    PERFORM bq_cdc._make_salt() WHERE bq_cdc._needs_salt(t.selection);
    t.relation := relation;
    t.added_by := bq_cdc._caller();
    t.filter_by := CASE WHEN t.selection->'filter' <> 'null' THEN t.added_by END;
    RETURN t;
END $$;

CREATE OR REPLACE FUNCTION bq_cdc.add_table(
    relation regclass,
    write_mode text DEFAULT 'current_state',
    bq_name text DEFAULT NULL,
    column_types jsonb DEFAULT '{}',
    keep_detached boolean DEFAULT false,
    columns text[] DEFAULT NULL,
    exclude_columns text[] DEFAULT NULL,
    row_filter text DEFAULT NULL,
    mask jsonb DEFAULT NULL,
    dataset text DEFAULT NULL,
    partition_by text DEFAULT NULL,
    cluster_by text[] DEFAULT NULL,
    max_staleness interval DEFAULT NULL,
    compact_every interval DEFAULT NULL,
    capture text DEFAULT 'wal',
    cursor_column text DEFAULT NULL,
    key text[] DEFAULT NULL,
    every interval DEFAULT NULL,
    look_back interval DEFAULT NULL
) RETURNS void LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    facts jsonb;
    was bq_cdc.source_tables;
    t bq_cdc.source_tables;
BEGIN
    -- One caller at a time, so that the checks for clashes are final.
    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE;
    PERFORM bq_cdc._follow_filter_names(relation);
    SELECT * INTO was FROM bq_cdc.source_tables s WHERE s.relation = relation;
    facts := bq_cdc._describe(relation, jsonb_build_object(
        'write_mode', write_mode, 'bq_name', coalesce(bq_name, was.bq_name), 'column_types', column_types,
        'keep_detached', keep_detached, 'columns', columns, 'exclude_columns', exclude_columns, 'row_filter', row_filter,
        'mask', mask, 'dataset', dataset, 'partition_by', partition_by, 'cluster_by', cluster_by,
        'max_staleness', max_staleness, 'compact_every', compact_every, 'capture', capture,
        'cursor_column', cursor_column, 'key', key, 'every', every, 'look_back', look_back));
    PERFORM bq_cdc._require_setup(needs_wal => facts->'polling' = 'null');
    IF was.write_mode <> write_mode THEN
        RAISE 'cannot change the write mode of table "%" in place', relation USING
            ERRCODE = 'object_not_in_prerequisite_state',
            DETAIL = format('It is replicated as %s to "%s", and each mode has its own kind of BigQuery table.',
                            was.write_mode, was.bq_name),
            HINT = format('Run: SELECT bq_cdc.remove_table(%1$L); '
                          'SELECT bq_cdc.add_table(%1$L, write_mode => %2$L, bq_name => %3$L);', relation, write_mode,
                          coalesce(nullif(bq_name, was.bq_name), was.bq_name || '_' || write_mode));
    END IF;
    t := bq_cdc._accepted(relation, facts);
    IF was.id IS NULL THEN
        PERFORM bq_cdc._warn(facts);
        INSERT INTO bq_cdc.source_tables AS s (relation, added_as, added_by, filter_by, write_mode, bq_name, overrides,
                                               selection, placement, polling, compact_every, keep_detached)
        VALUES (relation, relation::text, t.added_by, t.filter_by, write_mode, t.bq_name, t.overrides,
                t.selection, t.placement, t.polling, t.compact_every, t.keep_detached)
        RETURNING s.id INTO t.id;
        PERFORM bq_cdc._follow_filter_names(relation) WHERE t.filter_by IS NOT NULL;
        -- Earlier commits may not know the functions that the filter calls. Their rows are in the copy.
        PERFORM bq_cdc._retire_filter(t.id, bq_cdc._filter(t) || '{"expression": "false", "columns": []}')
        WHERE t.filter_by IS NOT NULL;
        PERFORM bq_cdc._wake_at_commit();
    ELSIF (was.bq_name, was.overrides, was.selection, was.placement, was.polling, was.compact_every, was.keep_detached)
          IS DISTINCT FROM (t.bq_name, t.overrides, t.selection, t.placement, t.polling, t.compact_every, t.keep_detached) THEN
        RAISE 'table "%" is already replicated with other options', relation USING
            ERRCODE = 'object_not_in_prerequisite_state',
            DETAIL = 'add_table does not change a table that has been added.',
            HINT = format(CASE WHEN was.keep_detached = t.keep_detached
                               THEN 'Give the options that are to change to bq_cdc.alter_table(%L, ...).'
                               ELSE 'Run this, then add it again: SELECT bq_cdc.remove_table(%L);' END, relation);
    ELSE
        RAISE NOTICE 'table "%" is already replicated, skipping', relation;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION bq_cdc.alter_table(
    relation regclass,
    bq_name text DEFAULT NULL,
    column_types jsonb DEFAULT NULL,
    columns text[] DEFAULT NULL,
    exclude_columns text[] DEFAULT NULL,
    row_filter text DEFAULT NULL,
    mask jsonb DEFAULT NULL,
    dataset text DEFAULT NULL,
    partition_by text DEFAULT NULL,
    cluster_by text[] DEFAULT NULL,
    max_staleness interval DEFAULT NULL,
    compact_every interval DEFAULT NULL,
    capture text DEFAULT NULL,
    cursor_column text DEFAULT NULL,
    key text[] DEFAULT NULL,
    every interval DEFAULT NULL,
    look_back interval DEFAULT NULL,
    reset text[] DEFAULT '{}'
) RETURNS void LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    changes jsonb := jsonb_build_object(
        'bq_name', bq_name, 'column_types', column_types, 'columns', columns, 'exclude_columns', exclude_columns,
        'row_filter', row_filter, 'mask', mask, 'dataset', dataset, 'partition_by', partition_by, 'cluster_by', cluster_by,
        'max_staleness', max_staleness, 'compact_every', compact_every, 'capture', capture,
        'cursor_column', cursor_column, 'key', key, 'every', every, 'look_back', look_back);
    resets text[] := coalesce(reset, '{}');
    target bigint;
    usual text;
    facts jsonb;
    was bq_cdc.source_tables;
    t bq_cdc.source_tables;
    moves boolean;
    sends_other boolean;
    why text;
BEGIN
    PERFORM bq_cdc._check_shapes(changes || jsonb_build_object('reset', resets));
    PERFORM bq_cdc._invalid('reset ' || quote_literal(left(option, 100)),
                            'It names options that go back to their default, and that this call does not set.',
                            'For example: reset => ''{row_filter, max_staleness}''')
    FROM unnest(resets) option WHERE changes->option IS DISTINCT FROM 'null';
    changes := jsonb_strip_nulls(changes);
    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE;
    SELECT d.dataset INTO usual FROM bq_cdc.destination d;
    target := bq_cdc._id(relation);
    PERFORM bq_cdc._follow_filter_names(relation);
    SELECT * INTO was FROM bq_cdc.source_tables s WHERE s.id = target FOR NO KEY UPDATE;
    facts := bq_cdc._redescribe(was, changes, resets);
    t := bq_cdc._accepted(relation, facts);
    PERFORM bq_cdc._require_setup() WHERE was.polling IS NOT NULL AND t.polling IS NULL;

    moves := (t.bq_name, coalesce(t.placement->>'dataset', usual)) <> (was.bq_name, coalesce(was.placement->>'dataset', usual));
    sends_other := facts->'sends_other';
    -- A filter that is not given again stays its author's, or it would gain the caller's rights.
    IF row_filter IS NULL AND t.filter_by IS NOT NULL THEN
        t.filter_by := was.filter_by;
    END IF;
    why := CASE WHEN moves THEN format('It has a new place in BigQuery. What is in %s.%s stays there.',
                                       coalesce(was.placement->>'dataset', usual), was.bq_name)
                WHEN t.polling - '{every_s,look_back_s}'::text[] IS DISTINCT FROM was.polling - '{every_s,look_back_s}'::text[]
                    THEN 'It is read in another way.'
                WHEN sends_other OR t.filter_by <> was.filter_by THEN 'It sends other rows or values.'
                WHEN t.write_mode = 'current_state' AND t.placement->'partition' <> was.placement->'partition'
                    THEN 'BigQuery cannot partition an existing table anew.' END;

    UPDATE bq_cdc.source_tables s
    SET filter_by = t.filter_by, bq_name = t.bq_name, overrides = t.overrides,
        selection = t.selection, placement = t.placement, polling = t.polling, compact_every = t.compact_every,
        resyncs = s.resyncs + (why IS NOT NULL AND NOT moves)::int
    WHERE s.id = target;
    -- Nobody may have more read with rights that are another's, now or when the table gains a column.
    IF bq_cdc._unreadable(relation, was.added_by) IS NULL
       AND (pg_has_role(t.added_by, was.added_by, 'USAGE')
            OR (t.selection - 'filter') = (was.selection - 'filter') AND why IS NULL) THEN
        t.added_by := was.added_by;
    END IF;
    UPDATE bq_cdc.source_tables s SET added_by = t.added_by WHERE s.id = target;
    PERFORM bq_cdc._retire_filter(target, bq_cdc._filter(was)) WHERE sends_other OR t.filter_by <> was.filter_by;
    -- A filter that is given means what its names mean now, also if its text is the same.
    DELETE FROM bq_cdc.filter_objects o WHERE o.relation = relation AND row_filter IS NOT NULL;
    PERFORM bq_cdc._follow_filter_names(relation);
    -- Under a new id, the table has no state and starts from a copy.
    UPDATE bq_cdc.source_tables s SET id = DEFAULT
    WHERE s.id = target AND (moves OR (t.polling IS NULL) <> (was.polling IS NULL));
    INSERT INTO bq_cdc.event_log (table_name, event, detail)
    VALUES (was.added_as, 'altered', format('By %s: %s.', bq_cdc._caller(),
            coalesce(nullif(array_to_string(ARRAY(SELECT jsonb_object_keys(changes)) || resets, ', '), ''), 'no option')));

    PERFORM bq_cdc._warn(facts) WHERE partition_by IS NOT NULL OR sends_other;
    IF t.added_by <> was.added_by THEN
        RAISE NOTICE 'table "%" is now read with the rights of %', relation, t.added_by;
    END IF;
    IF why IS NULL THEN
        RAISE NOTICE 'table "%" needs no new copy', relation;
    ELSIF sends_other AND NOT moves AND (t.write_mode = 'append_only' OR t.keep_detached) THEN
        RAISE NOTICE 'table "%" will be copied again', relation USING
            DETAIL = why || ' The rows that BigQuery keeps from before stay as they are, unmasked and unfiltered ones too.',
            HINT = 'To delete those, call bq_cdc.remove_table with drop_data => true, and add the table again.';
    ELSE
        RAISE NOTICE 'table "%" will be copied again', relation USING DETAIL = why;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION bq_cdc.remove_table(relation regclass, drop_data boolean DEFAULT false) RETURNS void
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target bigint := bq_cdc._id(relation);
    t bq_cdc.source_tables;
BEGIN
    IF drop_data THEN
        PERFORM bq_cdc._require_readable(relation);
        IF EXISTS (SELECT FROM bq_cdc.destination WHERE home <> bq_cdc._json(bq_cdc._live_bytes())->>'home') THEN
            RAISE 'cannot delete data in BigQuery from this server' USING
                ERRCODE = 'object_not_in_prerequisite_state',
                DETAIL = 'The database was restored, cloned or promoted, and the original may still be writing.',
                HINT = 'Leave out drop_data, or have this server take over: SELECT bq_cdc.resume();';
        END IF;
    END IF;
    DELETE FROM bq_cdc.source_tables WHERE id = target RETURNING * INTO t;
    IF drop_data AND FOUND THEN
        INSERT INTO bq_cdc.removals
        VALUES (t.id, t.added_as, t.write_mode, t.bq_name, bq_cdc._source_label(t.added_as), t.placement->>'dataset');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION bq_cdc._check_server(live jsonb) RETURNS SETOF bq_cdc._finding
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    installed text := (SELECT extversion FROM pg_extension WHERE extname = 'bq_cdc');
    only_polls boolean := (SELECT bool_and(polling IS NOT NULL) FROM bq_cdc.source_tables);
BEGIN
    RETURN QUERY SELECT name, CASE WHEN is_met THEN 'ok' WHEN is_for_wal AND only_polls THEN 'warning' ELSE 'error' END,
                        CASE WHEN is_met THEN summary ELSE format('%s. %s', message, detail) END,
                        CASE WHEN NOT is_met THEN hint END
                 FROM bq_cdc._prerequisites();
    IF installed = live->>'version' THEN
        RETURN NEXT ('version', 'ok', installed, NULL)::bq_cdc._finding;
    ELSE
        RETURN NEXT ('version', 'warning',
                     format('the library is version %s, and this database''s SQL objects %s', live->>'version', installed),
                     'Run: ALTER EXTENSION bq_cdc UPDATE;')::bq_cdc._finding;
    END IF;
    IF pg_is_in_recovery() THEN
        RETURN NEXT ('database', 'error', 'this server is a standby', 'Connect to the primary.')::bq_cdc._finding;
    ELSIF EXISTS (SELECT FROM bq_cdc.destination WHERE home <> live->>'home') THEN
        RETURN NEXT ('database', 'error', 'this database was restored, cloned or promoted, and is paused',
                     'If this server is to take over the BigQuery tables, run: SELECT bq_cdc.resume();')::bq_cdc._finding;
    END IF;
    RETURN QUERY SELECT 'database', CASE WHEN EXISTS (SELECT FROM bq_cdc.destination) THEN 'warning' ELSE 'error' END, problem, hint
                 FROM bq_cdc._publications;
    RETURN NEXT bq_cdc._check_wal_limit(live);
    RETURN NEXT bq_cdc._check_failover(live);
END $$;

CREATE OR REPLACE FUNCTION bq_cdc.check() RETURNS TABLE (name text, status text, detail text, fix text)
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_column
DECLARE
    live jsonb := bq_cdc._json(bq_cdc._live_bytes());
    findings bq_cdc._finding[] := ARRAY(SELECT f FROM bq_cdc._check_server(live) f);
    request jsonb := jsonb_build_object(
        'destination', (SELECT jsonb_build_object('project', project, 'dataset', dataset, 'location', location)
                        FROM bq_cdc.destination),
        'other_datasets', ARRAY(SELECT placement->>'dataset' FROM bq_cdc.source_tables WHERE placement->>'dataset' IS NOT NULL
                                EXCEPT SELECT dataset FROM bq_cdc.destination ORDER BY 1));
BEGIN
    -- Otherwise bq_cdc.socket is not defined.
    IF (live->'preloaded')::boolean THEN
        findings := findings || ARRAY(SELECT f FROM jsonb_populate_recordset(
            NULL::bq_cdc._finding, bq_cdc._json(bq_cdc._check_bytes(convert_to(request::text, 'UTF8')))) f);
    END IF;
    RETURN QUERY
    WITH found AS (SELECT DISTINCT * FROM unnest(findings) f
                   WHERE status <> 'ok' OR name NOT IN (SELECT name FROM unnest(findings) WHERE status <> 'ok')),
         needs (name, causes, place) AS (VALUES
            ('preload', '{}'::text[], 1), ('version', '{}', 2), ('wal_level', '{}', 3), ('database', '{}', 4),
            ('slots', '{}', 5), ('workers', '{}', 6), ('wal_limit', '{}', 7), ('failover', '{}', 8),
            ('sidecar', '{preload}', 9), ('credentials', '{preload,sidecar}', 10), ('destination', '{}', 11),
            ('dataset', '{preload,sidecar,credentials,destination}', 12),
            ('location', '{preload,sidecar,credentials,destination,dataset}', 13),
            ('jobs', '{preload,sidecar,credentials,destination}', 14),
            ('permissions', '{preload,sidecar,credentials,destination,dataset,jobs}', 15),
            ('write_api', '{preload,sidecar,credentials,destination}', 16))
    SELECT name, coalesce(status, 'warning'), coalesce(detail, 'not checked'),
           CASE WHEN status IS NOT NULL THEN fix
                ELSE (SELECT format('Mend %s first.', cause) FROM unnest(causes) WITH ORDINALITY c (cause, n)
                      WHERE cause IN (SELECT f.name FROM found f WHERE f.status = 'error') ORDER BY n LIMIT 1) END
    FROM needs LEFT JOIN found USING (name)
    ORDER BY place, detail;
END $$;

CREATE OR REPLACE FUNCTION bq_cdc.plan(
    relation regclass,
    write_mode text DEFAULT 'current_state',
    bq_name text DEFAULT NULL,
    column_types jsonb DEFAULT '{}',
    keep_detached boolean DEFAULT false,
    columns text[] DEFAULT NULL,
    exclude_columns text[] DEFAULT NULL,
    row_filter text DEFAULT NULL,
    mask jsonb DEFAULT NULL,
    dataset text DEFAULT NULL,
    partition_by text DEFAULT NULL,
    cluster_by text[] DEFAULT NULL,
    max_staleness interval DEFAULT NULL,
    compact_every interval DEFAULT NULL,
    capture text DEFAULT 'wal',
    cursor_column text DEFAULT NULL,
    key text[] DEFAULT NULL,
    every interval DEFAULT NULL,
    look_back interval DEFAULT NULL
) RETURNS SETOF bq_cdc._planned_column LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    options jsonb := jsonb_build_object(
        'write_mode', write_mode, 'bq_name', bq_name, 'column_types', column_types,
        'keep_detached', keep_detached, 'columns', columns, 'exclude_columns', exclude_columns, 'row_filter', row_filter,
        'mask', mask, 'dataset', dataset, 'partition_by', partition_by, 'cluster_by', cluster_by,
        'max_staleness', max_staleness, 'compact_every', compact_every, 'capture', capture,
        'cursor_column', cursor_column, 'key', key, 'every', every, 'look_back', look_back);
    has_wal boolean := (SELECT relkind NOT IN ('v', 'm', 'f') AND relpersistence <> 'u' FROM pg_class WHERE oid = relation);
    suggested text;
    facts jsonb;
    refusal jsonb;
    planned bq_cdc._planned_column[];
    total record;
BEGIN
    IF coalesce(capture, 'wal') = 'wal' AND NOT has_wal OR capture = 'poll' AND cursor_column IS NULL AND relation IS NOT NULL THEN
        options := bq_cdc._propose_capture(relation, options);
        suggested := options->>'suggested';
    END IF;
    facts := bq_cdc._describe(relation, options - 'suggested');
    refusal := nullif(facts->'refusal', 'null');
    -- A table that is refused only for its key still has columns to show.
    IF refusal IS NOT NULL AND facts->'columns' = '[]' AND write_mode = 'current_state' AND facts->'polling' = 'null' THEN
        facts := bq_cdc._describe(relation, options - '{max_staleness,partition_by,cluster_by}'::text[] || '{"write_mode": "append_only"}');
    END IF;
    IF refusal IS NOT NULL AND (facts->'columns' = '[]' OR refusal->>'sqlstate' = '42501') THEN
        RAISE 'cannot replicate table "%"', relation USING
            ERRCODE = refusal->>'sqlstate', DETAIL = refusal->>'detail', HINT = refusal->>'hint';
    END IF;
    PERFORM bq_cdc._warn(facts);

    planned := ARRAY(SELECT c FROM bq_cdc._plan_columns(relation, facts, suggested) c);
    SELECT max(c.rows) AS "rows", sum(c.bytes) AS bytes, (SELECT bool_and(is_analyzed) FROM bq_cdc._estimate(relation)) AS is_analyzed
    INTO total FROM unnest(planned) c;
    IF refusal IS NOT NULL THEN
        RAISE WARNING 'add_table would refuse table "%"', relation USING DETAIL = refusal->>'detail', HINT = refusal->>'hint';
    ELSE
        RAISE NOTICE '"%" would become the % "%"', relation,
                     CASE facts->>'write_mode' WHEN 'append_only' THEN 'history' ELSE 'mirror' END,
                     concat_ws('.', coalesce(dataset, (SELECT d.dataset FROM bq_cdc.destination d)), facts->>'bq_name')
            USING DETAIL = concat_ws(' ',
                coalesce('About ' || total.rows || ' rows and ' || pg_size_pretty(total.bytes)
                             || CASE WHEN row_filter IS NULL THEN '.' ELSE ', before row_filter.' END,
                         'Its size is not known.'),
                CASE WHEN NOT total.is_analyzed AND total.rows IS NOT NULL THEN 'ANALYZE would improve the estimate.' END,
                (SELECT 'It is replicated already, and bq_cdc.columns shows how.' FROM bq_cdc.source_tables t WHERE t.relation = relation));
    END IF;
    RETURN QUERY SELECT * FROM unnest(planned);
END $$;

CREATE TRIGGER wake AFTER INSERT ON bq_cdc.watched_schemas EXECUTE FUNCTION bq_cdc._wake();
ALTER TABLE bq_cdc.watched_schemas ENABLE ALWAYS TRIGGER wake;

CREATE TABLE bq_cdc.schema_oids (
    rule    bigint PRIMARY KEY REFERENCES bq_cdc.watched_schemas ON DELETE CASCADE,
    cluster bigint NOT NULL,
    schema  oid NOT NULL
);
COMMENT ON TABLE bq_cdc.schema_oids IS 'The schema that each rule names, so that it can follow a rename';

-- The old column stays until the views that use it are replaced. Those keep their grants and their dependents so.
INSERT INTO bq_cdc.schema_oids SELECT id, system_identifier, namespace FROM bq_cdc.watched_schemas, pg_catalog.pg_control_system();
ALTER TABLE bq_cdc.watched_schemas RENAME namespace TO old_namespace;
ALTER TABLE bq_cdc.watched_schemas ADD namespace text;
UPDATE bq_cdc.watched_schemas SET namespace = old_namespace::text;
ALTER TABLE bq_cdc.watched_schemas ALTER namespace SET NOT NULL;
SELECT pg_catalog.pg_extension_config_dump('bq_cdc.watched_schemas',
    'WHERE added_by::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_roles)');

CREATE VIEW bq_cdc._rules AS
SELECT id, coalesce(schema::regnamespace, to_regnamespace(w.namespace)) AS namespace, include, exclude, write_mode, modes,
       options, added_by, w.namespace AS written, schema IS NOT NULL AS is_bound
FROM bq_cdc.watched_schemas w
LEFT JOIN bq_cdc.schema_oids ON rule = id AND cluster = (SELECT system_identifier FROM pg_catalog.pg_control_system());
COMMENT ON VIEW bq_cdc._rules IS 'Internal: the rules, each with its schema';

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

CREATE OR REPLACE FUNCTION bq_cdc._note_removal() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM bq_cdc.taken_tables WHERE relation = OLD.relation;
    INSERT INTO bq_cdc.taken_tables (relation)
    SELECT oid FROM pg_class
    WHERE oid = OLD.relation AND relnamespace IN (SELECT namespace FROM bq_cdc._rules);
    RETURN NULL;
END $$;

CREATE OR REPLACE VIEW bq_cdc._matches AS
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

CREATE OR REPLACE VIEW bq_cdc.schemas AS
SELECT namespace::text AS schema, array_to_string(include, ', ') AS include,
       nullif(array_to_string(exclude, ', '), '') AS exclude,
       concat_ws(E'\n', write_mode, (SELECT string_agg(key || ': ' || value, E'\n') FROM jsonb_each_text(modes)),
                 (SELECT string_agg(key || ' => ' || value, E'\n') FROM jsonb_each_text(options)
                  WHERE (key, value) <> ('capture', 'wal'))) AS options,
       added_by::text
FROM bq_cdc._rules WHERE namespace IN (SELECT oid FROM pg_catalog.pg_namespace) ORDER BY 1, id;

CREATE OR REPLACE FUNCTION bq_cdc.add_schema(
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

CREATE OR REPLACE FUNCTION bq_cdc.remove_schema(schema regnamespace, include text DEFAULT NULL, keep_tables boolean DEFAULT false)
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

CREATE OR REPLACE FUNCTION bq_cdc.wait_for_sync(timeout interval DEFAULT '1 min') RETURNS boolean
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    awaited jsonb;
BEGIN
    IF (timeout BETWEEN '0' AND '7 days') IS NOT TRUE THEN
        RAISE 'invalid timeout %', quote_nullable(timeout) USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'The timeout must be between zero and 7 days.',
            HINT = 'Run: SELECT bq_cdc.wait_for_sync(timeout => ''1 min'');';
    END IF;
    PERFORM bq_cdc._require_preload();
    awaited := bq_cdc._json(bq_cdc._wait_bytes((extract(epoch FROM timeout) * 1000)::bigint));
    IF awaited = 'null' THEN
        RETURN true;
    END IF;
    RAISE NOTICE 'BigQuery is not in step after %', timeout USING
        DETAIL = awaited->>'message', HINT = awaited->>'hint';
    RETURN false;
END $$;

CREATE OR REPLACE FUNCTION bq_cdc._follow_schemas(round jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' SET client_min_messages = error AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + interval '300 ms';
    retry boolean := round->'retry';
    delivered pg_lsn := bq_cdc._lsn(round->'delivered');
    candidate bq_cdc._candidates;
    old record;
BEGIN
    IF NOT EXISTS (SELECT FROM bq_cdc.watched_schemas) THEN
        RETURN 'false';
    ELSIF NOT (retry OR EXISTS (SELECT FROM bq_cdc._candidates WHERE is_new)
               OR EXISTS (SELECT FROM bq_cdc._superseded WHERE position <= delivered)) THEN
        RETURN 'false';
    END IF;
    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE NOWAIT;

    FOR old IN DELETE FROM bq_cdc.watched_schemas
               WHERE id NOT IN (SELECT id FROM bq_cdc._rules WHERE namespace IN (SELECT oid FROM pg_namespace))
               RETURNING include LOOP
        PERFORM bq_cdc._log(jsonb_build_object('event', 'schema_dropped', 'detail',
            format('A followed schema was dropped, and its rule for %s with it.', array_to_string(old.include, ', '))));
    END LOOP;
    FOR old IN SELECT * FROM bq_cdc._superseded WHERE position <= delivered LOOP
        PERFORM bq_cdc._log(jsonb_build_object('table', old.id, 'event', 'table_removed', 'detail', old.why));
        DELETE FROM bq_cdc.source_tables WHERE id = old.id;
        DELETE FROM bq_cdc.refusals WHERE relation = old.successor;
        PERFORM bq_cdc._wake_at_commit();
    END LOOP;
    -- An OID can be used again.
    DELETE FROM bq_cdc.taken_tables k
    WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = k.relation)
      AND NOT EXISTS (SELECT FROM bq_cdc.source_tables WHERE relation = k.relation);
    DELETE FROM bq_cdc.refusals WHERE relation NOT IN (SELECT relation FROM bq_cdc._candidates);

    -- In random order, so that the deadline does not always fall before the same table.
    FOR candidate IN SELECT * FROM bq_cdc._candidates WHERE is_new OR retry ORDER BY is_new DESC, random() LOOP
        IF clock_timestamp() > deadline THEN
            RETURN to_jsonb(candidate.is_new);
        ELSIF bq_cdc._take(candidate, as_its_role => true) THEN
            PERFORM bq_cdc._log(jsonb_build_object('table', id, 'event', 'table_added', 'detail', 'It is new in a followed schema.'))
            FROM bq_cdc.source_tables WHERE relation = candidate.relation;
        END IF;
    END LOOP;
    RETURN 'false';
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    -- A user is changing the configuration.
    RETURN 'false';
END $$;

CREATE FUNCTION bq_cdc._follow(round jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A filter that still holds gets another chance. One that was replaced must fail on every replay.
    DELETE FROM bq_cdc.filter_faults f
    WHERE noted < now() - interval '30 s' AND (
        position = '0/0' OR NOT EXISTS (
            SELECT FROM bq_cdc.former_filters o JOIN bq_cdc.source_tables t ON t.id = o.table_id
            WHERE o.table_id = f.table_id AND bq_cdc._filter_id(o.filter) = f.filter
              AND bq_cdc._filter_id(bq_cdc._filter(t)) IS DISTINCT FROM f.filter));
    BEGIN
        SET LOCAL lock_timeout = '100ms';
        PERFORM bq_cdc._follow_schema_names();
        PERFORM bq_cdc._follow_filter_names(relation) FROM bq_cdc.source_tables
        WHERE strpos(selection#>>'{filter,expression}', '.') > 0;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
        -- A user is changing the configuration.
        RETURN 'false';
    END;
    RETURN bq_cdc._follow_schemas(round);
END $$;
COMMENT ON FUNCTION bq_cdc._follow IS 'Internal: the recorder''s look at what has changed in the catalog; true if more is waiting';

CREATE OR REPLACE VIEW bq_cdc._problems (kind, severity, subject, problem, hint) AS
WITH live AS MATERIALIZED (SELECT bq_cdc._json(bq_cdc._live_bytes()) AS l),
     known AS MATERIALIZED (SELECT * FROM bq_cdc._tables)
SELECT 1, CASE WHEN EXISTS (SELECT FROM known) THEN 'error' ELSE 'warning' END, 'all tables',
       l#>>'{problem,message}', l#>>'{problem,hint}'
FROM live WHERE l->>'problem' IS NOT NULL
UNION ALL
SELECT 2, 'error', table_name, own_error, hint FROM known WHERE own_state = 'error'
UNION ALL
SELECT 3, 'error', table_name, message, hint FROM bq_cdc._compaction_failures
UNION ALL
SELECT 4, 'warning', 'replication slot', l#>>'{warning,message}', l#>>'{warning,hint}'
FROM live WHERE l->>'warning' IS NOT NULL
UNION ALL
SELECT 5, 'warning', table_name,
       'the table is paused' || CASE WHEN polling IS NULL THEN ', and the slot keeps its changes' ELSE '' END,
       format('Run: SELECT bq_cdc.resume(%L);', relation)
FROM bq_cdc._named WHERE paused AND NOT dropped
UNION ALL
SELECT 6, 'warning', t.table_name,
       format('its copy waits for an exclusive lock that %s holds', coalesce('process ' || k.pid, 'a prepared transaction')),
       'Let that transaction end, or end it.'
FROM known t JOIN pg_catalog.pg_locks k ON k.relation = t.relation AND k.granted AND k.mode = 'AccessExclusiveLock'
    AND k.database = (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database())
WHERE t.own_state IN ('pending', 'copying')
UNION ALL
SELECT 7, 'warning', 'all tables',
       format('the oldest change that BigQuery lacks is %s old, with %s of WAL behind it',
              (l->>'lag_micros')::bigint / 1000000 * interval '1 second', pg_size_pretty((l->>'lag_bytes')::bigint)),
       'Mend what is listed before this. Otherwise a large transaction or a backlog is going out: watch bq_cdc.status.'
FROM live WHERE (l->>'lag_micros')::bigint > 60e6
UNION ALL
SELECT 8, 'warning', table_name, 'a followed schema has this table, but it is not replicated. ' || reason, hint
FROM bq_cdc.refused_tables
UNION ALL
SELECT 9, 'warning', bq_name, 'the table was removed, but its data in BigQuery is not deleted yet',
       'The sidecar keeps trying. If this lasts, bq_cdc.events has the reason.'
FROM bq_cdc.removals
UNION ALL
SELECT 10, 'warning', table_name,
       format('BigQuery did not take whole rows as they were (%s): %s so far, the last at %s', reason, count, last_seen),
       'See bq_cdc.flagged_values. Change those rows in the source so that they fit.'
FROM bq_cdc.flagged_values WHERE column_name IS NULL AND last_seen > clock_timestamp() - interval '1 day'
UNION ALL
SELECT 11, 'warning', w.table_name,
       format('process %s waits for the snapshot of its copy, as CREATE INDEX CONCURRENTLY does', waiting.pid),
       format('It goes on when the copy is complete: see bq_cdc.copies. To have the copy start over instead, '
              'run: SELECT pg_terminate_backend(%s);', w.pid)
FROM bq_cdc.workers w
JOIN pg_catalog.pg_locks held ON held.pid = w.pid AND held.locktype = 'virtualxid' AND held.granted
JOIN pg_catalog.pg_locks waiting ON waiting.virtualxid = held.virtualxid AND NOT waiting.granted
WHERE w.worker = 'copier'
UNION ALL
SELECT 12, 'warning', 'all tables', problem COLLATE "default", hint COLLATE "default" FROM bq_cdc._publications;

CREATE OR REPLACE FUNCTION bq_cdc.verify(
    relation regclass,
    repair boolean DEFAULT false,
    timeout interval DEFAULT '10 min',
    OUT matches boolean,
    OUT source_rows bigint,
    OUT bigquery_rows bigint,
    OUT set_aside bigint,
    OUT differing_rows bigint,
    OUT differing_keys jsonb
) LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    verdict jsonb := bq_cdc._verify('verify', relation, timeout, NULL) -> 'verdict';
BEGIN
    matches := verdict->>'matches';
    source_rows := verdict->>'source_rows';
    bigquery_rows := verdict->>'bigquery_rows';
    set_aside := verdict->>'set_aside';
    differing_rows := verdict->>'differing_rows';
    differing_keys := bq_cdc._storable(verdict->>'differing_keys');
    IF repair AND NOT matches THEN
        PERFORM bq_cdc.resync(relation);
        RAISE NOTICE 'table "%" will be copied again', relation USING
            DETAIL = 'The result shows what differs now. The copy starts when this transaction commits.',
            HINT = format('This waits for the copy, and checks it: SELECT * FROM bq_cdc.verify(%L);', relation);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION bq_cdc.preview(relation regclass, rows int DEFAULT 10, timeout interval DEFAULT '1 min')
RETURNS SETOF json LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (preview.rows BETWEEN 1 AND 1000) IS NOT TRUE THEN
        RAISE 'invalid number of rows %', coalesce(preview.rows::text, 'NULL') USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'A preview has 1 to 1,000 rows.',
            HINT = 'For more, query the table in BigQuery.';
    END IF;
    RETURN QUERY SELECT json_array_elements((bq_cdc._verify('preview', relation, timeout, preview.rows) ->> 'rows')::json);
END $$;

CREATE OR REPLACE FUNCTION bq_cdc._set_admin(role regrole, is_admin boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    privilege text;
BEGIN
    IF NOT (SELECT rolsuper FROM pg_roles WHERE rolname = current_user) THEN
        RAISE 'permission denied to choose the administrators of bq_cdc' USING
            ERRCODE = 'insufficient_privilege', DETAIL = 'Only a superuser may.',
            HINT = 'Have a superuser make a group an administrator, and grant membership in that.';
    ELSIF NOT EXISTS (SELECT FROM pg_roles WHERE oid = role AND NOT starts_with(rolname, 'pg_')) THEN
        PERFORM bq_cdc._invalid('role ' || quote_nullable(role), 'It must exist, and not be one of Postgres''s own.',
                                'Run: CREATE ROLE replicator; SELECT bq_cdc.grant_admin(''replicator'');');
    END IF;
    PERFORM bq_cdc._require_unpublished() WHERE is_admin;
    FOR privilege IN SELECT * FROM bq_cdc._public_objects(with_functions => true) LOOP
        EXECUTE format(CASE WHEN is_admin THEN 'GRANT %s TO %s' ELSE 'REVOKE %s FROM %s' END, privilege, role);
    END LOOP;
    INSERT INTO bq_cdc.event_log (event, detail)
    VALUES (CASE WHEN is_admin THEN 'admin_granted' ELSE 'admin_revoked' END, format('Role %s, by %s.', role, bq_cdc._caller()));
END $$;

-- What is stored.

ALTER TABLE bq_cdc.watched_schemas DROP old_namespace;

INSERT INTO bq_cdc.table_progress
SELECT table_id, phase, last_error, hint, copied_rows, copied_share, inserts, updates, deletes, truncates, bytes_sent,
       last_commit_lsn, last_commit_time
FROM bq_cdc.table_state;
ALTER TABLE bq_cdc.table_state RESET (fillfactor),
    DROP phase, DROP last_error, DROP hint, DROP copied_rows, DROP copied_share, DROP inserts, DROP updates, DROP deletes,
    DROP truncates, DROP bytes_sent, DROP last_commit_lsn, DROP last_commit_time;

UPDATE bq_cdc.former_filters SET filter = filter || '{"objects": []}' WHERE filter IS NOT NULL;
SELECT bq_cdc._follow_filter_names(relation) FROM bq_cdc.source_tables WHERE selection->'filter' <> 'null';

-- Grants. The new objects get none, whatever the default privileges are.

DO $$
DECLARE
    functions name[] := '{
        _anchor_send, _secret_in, _secret_out, _call_handler, _filter_text_bytes, _wake, _watch_drop, _before_drop,
        _filter_id, _blame_filter, _is_prepared, _writers, _require_unpublished, _named_objects, _follow_filter_names,
        _needs_salt, _make_salt, _follow_schema_names, _follow}';
    relations name[] := '{
        filter_objects, filter_faults, table_progress, _publications, schema_oids, _rules}';
    statement text;
BEGIN
    FOR statement IN
        SELECT format('REVOKE ALL ON %s FROM %s', object, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM (SELECT oid::regclass::text, relacl, relowner FROM pg_class
              WHERE relnamespace = 'bq_cdc'::regnamespace AND relname = ANY (relations)
              UNION ALL
              SELECT 'ROUTINE ' || oid::regprocedure, coalesce(proacl, acldefault('f', proowner)), proowner FROM pg_proc
              WHERE pronamespace = 'bq_cdc'::regnamespace AND proname = ANY (functions)
             ) o (object, acl, owner), aclexplode(acl)
        WHERE grantee <> owner
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
REVOKE ALL ON TYPE bq_cdc._secret FROM PUBLIC;

GRANT SELECT ON bq_cdc.destination, bq_cdc.salt, bq_cdc.source_tables, bq_cdc.source_tables_id_seq, bq_cdc.taken_tables,
    bq_cdc.watched_schemas, bq_cdc.watched_schemas_id_seq TO pg_database_owner;

-- A GRANT here would record all the schema's privileges as the extension's own, and pg_dump would
-- then leave out those of the administrators. So both lists get just the one entry.
WITH granted AS (
    UPDATE pg_catalog.pg_namespace SET nspacl = nspacl || makeaclitem('pg_database_owner'::regrole, nspowner, 'USAGE', false)
    WHERE nspname = 'bq_cdc' AND NOT nspacl @> makeaclitem('pg_database_owner'::regrole, nspowner, 'USAGE', false)
    RETURNING oid, nspacl[cardinality(nspacl)] AS entry)
UPDATE pg_catalog.pg_init_privs SET initprivs = initprivs || entry
FROM granted WHERE classoid = 'pg_catalog.pg_namespace'::regclass AND objoid = granted.oid;

SELECT bq_cdc._wake_at_commit();
