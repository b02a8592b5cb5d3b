-- One statement for each kind of news, since a report can hold a thousand tables.
CREATE FUNCTION bq_cdc._record(report jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    reported jsonb := report->'tables';
BEGIN
    WITH new AS (
        INSERT INTO bq_cdc.table_state (table_id)
        SELECT id FROM jsonb_to_recordset(reported) AS t (id bigint)
        WHERE EXISTS (SELECT FROM bq_cdc.sources s WHERE s.id = t.id UNION ALL SELECT FROM bq_cdc.departures d WHERE d.id = t.id OFFSET 0)
        ON CONFLICT DO NOTHING RETURNING table_id)
    INSERT INTO bq_cdc.table_progress (table_id) TABLE new;

    IF reported @? '$[*].state ? (@.type() == "string")' THEN
        WITH stored AS (
            UPDATE bq_cdc.table_state s SET state = t.state::jsonb
            FROM jsonb_to_recordset(reported) AS t (id bigint, state text)
            WHERE s.table_id = t.id AND t.state IS NOT NULL RETURNING t.id, s.state->>'protections' AS seen)
        INSERT INTO bq_cdc.protections
        SELECT DISTINCT ON (1) bq_cdc._source_label(added_as), seen FROM stored JOIN bq_cdc.sources USING (id)
        -- An upsert would wait for a user's lock also where it changes nothing.
        WHERE seen IS NOT NULL AND NOT EXISTS (SELECT FROM bq_cdc.protections p
                                               WHERE source = bq_cdc._source_label(added_as) AND p.seen = stored.seen)
        ON CONFLICT (source) DO UPDATE SET seen = excluded.seen;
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
        WHERE EXISTS (SELECT FROM bq_cdc.sources s WHERE s.id = t.id UNION ALL SELECT FROM bq_cdc.departures d WHERE d.id = t.id OFFSET 0);
    END IF;
    IF reported @? '$[*].erased[0]' THEN
        UPDATE bq_cdc.erasure_log l SET keys = NULL, confirmed_at = now(), time_travel = make_interval(hours => c.time_travel_hours)
        FROM jsonb_to_recordset(jsonb_path_query_array(reported, '$[*].erased[*]')) AS c (id bigint, time_travel_hours int)
        WHERE l.id = c.id AND keys IS NOT NULL;
    END IF;
    IF report->'events' <> '[]' THEN
        PERFORM bq_cdc._log(e) FROM jsonb_array_elements(report->'events') e;
    END IF;
    IF report->'done' <> '[]' THEN
        WITH done AS (DELETE FROM bq_cdc.errands WHERE report->'done' @> to_jsonb(id) RETURNING *)
        INSERT INTO bq_cdc.endings
        SELECT DISTINCT project, dataset, bq_name, NULL::bigint, now() FROM done WHERE kind = 'delete' AND write_mode = 'append_only'
        ON CONFLICT (bq_name, dataset, project) DO UPDATE SET generation = NULL, ended_at = excluded.ended_at;
        PERFORM bq_cdc._confirm_dropped_erasures();
    END IF;
    -- One that a user has locked is reported again.
    IF report->'departed' <> '[]' THEN
        WITH departed AS (
            DELETE FROM bq_cdc.departures
            WHERE id IN (SELECT id FROM bq_cdc.departures WHERE report->'departed' @> to_jsonb(id) FOR UPDATE SKIP LOCKED)
            RETURNING id, place, ended_at)
        INSERT INTO bq_cdc.endings
        SELECT DISTINCT ON (1, 2, 3) place->>'project', place->>'dataset', place->>'bq_name', (state->'generation')::bigint, ended_at
        FROM departed d JOIN bq_cdc.table_state ON table_id = d.id
        WHERE place->>'write_mode' = 'append_only' AND state @> '{"unknown_since": null, "run": {"stale": null, "copy": null}}'
          AND state#>'{run,repairs,queue}' = '[]'
        ON CONFLICT (bq_name, dataset, project) DO UPDATE SET generation = excluded.generation, ended_at = excluded.ended_at;
    END IF;
    IF (report->'forked')::boolean THEN
        UPDATE bq_cdc.destination SET home = home || '/forked' WHERE home NOT LIKE '%/forked';
    END IF;
    UPDATE bq_cdc.slot_state SET confirmed = bq_cdc._lsn(report->'delivered')
    WHERE alive AND confirmed < bq_cdc._lsn(report->'delivered');
    RETURN 'null';
END $$;
COMMENT ON FUNCTION bq_cdc._record IS 'Internal: stores a report of the sidecar';
