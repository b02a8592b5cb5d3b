-- What the workers read and write. Each takes and returns one JSON value, and runs with the
-- search path that the workers pin.

CREATE FUNCTION bq_cdc._lsn(number jsonb) RETURNS pg_lsn
LANGUAGE sql IMMUTABLE STRICT
RETURN '0/0'::pg_catalog.pg_lsn + number::pg_catalog.numeric;
COMMENT ON FUNCTION bq_cdc._lsn IS 'Internal: a WAL position from its number';

CREATE FUNCTION bq_cdc._source_tables(jsonb) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT coalesce(jsonb_agg(jsonb_build_object(
        'id', id, 'relation', relation::oid::bigint, 'write_mode', write_mode,
        'options', jsonb_build_object('overrides', overrides,
                                      'keep_detached', keep_detached AND write_mode = 'current_state'))), '[]')
    FROM bq_cdc.source_tables
$$;
COMMENT ON FUNCTION bq_cdc._source_tables IS 'Internal: the tables for the decoder and the copiers';

CREATE FUNCTION bq_cdc._config(jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN jsonb_build_object(
        'database', current_database(),
        'destination', (SELECT to_jsonb(d) FROM bq_cdc.destination d),
        'home', (SELECT home FROM bq_cdc.destination),
        'slot', (SELECT jsonb_build_object('life', life, 'home', home, 'confirmed', confirmed - '0/0')
                 FROM bq_cdc.slot_state WHERE alive),
        'tables', (SELECT coalesce(jsonb_agg(jsonb_build_object(
                       'id', id, 'write_mode', write_mode, 'bq_name', bq_name, 'keep_detached', keep_detached,
                       'paused', paused, 'resyncs', resyncs,
                       'source', left(encode(sha256(textsend(source_id || added_as)), 'hex'), 32)) ORDER BY id), '[]')
                   FROM bq_cdc.source_tables, (SELECT source_id FROM bq_cdc.destination LIMIT 1) d));
END $$;
COMMENT ON FUNCTION bq_cdc._config IS 'Internal: what the user has asked for';

CREATE FUNCTION bq_cdc._stored(jsonb) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT coalesce(jsonb_agg(jsonb_build_object(
        'id', table_id, 'state', state::text,
        'lanes', (SELECT coalesce(jsonb_agg(l), '[]') FROM bq_cdc.lanes l WHERE l.table_id = t.table_id))), '[]')
    FROM bq_cdc.table_state t
$$;
COMMENT ON FUNCTION bq_cdc._stored IS 'Internal: the state that the sidecar starts from';

CREATE FUNCTION bq_cdc._log(entry jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    newest bigint;
BEGIN
    INSERT INTO bq_cdc.event_log (table_name, event, detail)
    VALUES ((SELECT added_as FROM bq_cdc.source_tables WHERE id = (entry->'table')::bigint),
            entry->>'event', entry->>'detail')
    RETURNING id INTO newest;
    DELETE FROM bq_cdc.event_log WHERE id <= newest - 1000;
    RETURN 'null';
END $$;
COMMENT ON FUNCTION bq_cdc._log IS 'Internal: adds an event and keeps the last 1,000';

CREATE FUNCTION bq_cdc._forget_removed(jsonb) RETURNS jsonb LANGUAGE sql AS $$
    DELETE FROM bq_cdc.table_state WHERE table_id NOT IN (SELECT id FROM bq_cdc.source_tables);
    SELECT 'null'::jsonb;
$$;
COMMENT ON FUNCTION bq_cdc._forget_removed IS 'Internal: drops the state of removed tables';

CREATE FUNCTION bq_cdc._slot_created(slot jsonb) RETURNS jsonb LANGUAGE sql AS $$
    INSERT INTO bq_cdc.slot_state AS s (life, home, alive, confirmed)
    VALUES (1, slot->>'home', true, bq_cdc._lsn(slot->'confirmed'))
    ON CONFLICT (only_row) DO UPDATE
    SET life = s.life + 1, home = excluded.home, alive = true, confirmed = excluded.confirmed;
    SELECT 'null'::jsonb;
$$;
COMMENT ON FUNCTION bq_cdc._slot_created IS 'Internal: begins a life of the slot';

CREATE FUNCTION bq_cdc._slot_given_up(gap jsonb) RETURNS jsonb LANGUAGE sql AS $$
    UPDATE bq_cdc.slot_state SET alive = false;
    UPDATE bq_cdc.table_state SET phase = 'pending';
    SELECT bq_cdc._log(jsonb_build_object('event', 'gap', 'detail', gap)) WHERE gap <> 'null';
    SELECT 'null'::jsonb;
$$;
COMMENT ON FUNCTION bq_cdc._slot_given_up IS 'Internal: ends a life of the slot, with the reason if changes are lost';
