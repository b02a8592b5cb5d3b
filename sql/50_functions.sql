-- The public functions. They only record what is asked, so ROLLBACK undoes them; workers act after the commit.

CREATE FUNCTION bq_cdc._require_preload() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    libraries text[] := array_remove(regexp_split_to_array(
        replace(current_setting('shared_preload_libraries'), '"', ''), '\s*,\s*'), '') || 'bq_cdc'::text;
BEGIN
    IF NOT (bq_cdc._json(bq_cdc._live_bytes())->'preloaded')::boolean THEN
        RAISE 'bq_cdc is not loaded at server start' USING
            ERRCODE = 'object_not_in_prerequisite_state',
            DETAIL = 'Its background workers run only if shared_preload_libraries lists it.',
            HINT = format('Run this, then restart the server: ALTER SYSTEM SET shared_preload_libraries = %s;',
                          (SELECT string_agg(quote_literal(l), ', ') FROM unnest(libraries) l));
    END IF;
END $$;
COMMENT ON FUNCTION bq_cdc._require_preload IS 'Internal: raises unless the library is preloaded';

CREATE FUNCTION bq_cdc._require_setup() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    live jsonb := bq_cdc._json(bq_cdc._live_bytes());
    slots int := current_setting('max_replication_slots');
    workers int := current_setting('max_worker_processes');
    others int;
BEGIN
    PERFORM bq_cdc._require_preload();
    IF current_setting('wal_level') <> 'logical' THEN
        RAISE 'bq_cdc needs wal_level = logical' USING
            ERRCODE = 'object_not_in_prerequisite_state',
            DETAIL = format('The server runs with wal_level = %s.', current_setting('wal_level')),
            HINT = 'Run this, then restart the server: ALTER SYSTEM SET wal_level = logical;';
    END IF;
    IF live->>'crowded_out' IS NOT NULL THEN
        RAISE 'too many databases have bq_cdc' USING
            ERRCODE = 'program_limit_exceeded',
            DETAIL = format('It works in up to %s databases of a cluster.', live->>'crowded_out'),
            HINT = 'Run this in a database that does not need it: DROP EXTENSION bq_cdc;';
    END IF;
    IF (SELECT count(*) FROM pg_replication_slots WHERE slot_name <> live->>'slot_name') >= slots THEN
        RAISE 'no replication slot is free for bq_cdc' USING
            ERRCODE = 'configuration_limit_exceeded',
            DETAIL = format('bq_cdc needs one slot for this database, and all %s are in use.', slots),
            HINT = format('Drop an unused slot, or run this and restart the server: '
                          'ALTER SYSTEM SET max_replication_slots = %s;', slots + 2);
    END IF;
    -- Parallel workers and copiers come and go, so they do not count against us.
    PERFORM pg_stat_clear_snapshot();
    SELECT count(*) INTO others FROM pg_stat_activity
    WHERE backend_type NOT IN ('archiver', 'autovacuum launcher', 'autovacuum worker', 'background writer',
                               'checkpointer', 'client backend', 'io worker', 'parallel worker', 'slotsync worker',
                               'startup', 'walreceiver', 'walsender', 'walsummarizer', 'walwriter',
                               'bq_cdc copier', 'bq_cdc launcher')
      AND NOT (backend_type LIKE 'bq_cdc %' AND datname = current_database());
    IF others + 4 > workers THEN
        RAISE 'not enough background workers are free for bq_cdc' USING
            ERRCODE = 'configuration_limit_exceeded',
            DETAIL = format('bq_cdc needs a launcher, and three workers for this database. '
                            'Of the server''s %s, others use %s.', workers, others),
            HINT = format('Run this, then restart the server: ALTER SYSTEM SET max_worker_processes = %s;',
                          greatest(workers, others) + 6);
    END IF;
    IF NOT EXISTS (SELECT FROM bq_cdc.destination) THEN
        RAISE 'bq_cdc has no destination' USING
            ERRCODE = 'object_not_in_prerequisite_state',
            DETAIL = 'It does not know which BigQuery dataset the tables should go to.',
            HINT = 'Run: SELECT bq_cdc.set_destination(project => ''my-project'', dataset => ''replica'');';
    END IF;
    IF (SELECT datistemplate FROM pg_database WHERE datname = current_database()) THEN
        RAISE 'bq_cdc does not run in a template database' USING
            ERRCODE = 'object_not_in_prerequisite_state',
            DETAIL = 'Its workers would stay connected, and nobody could copy the template.',
            HINT = format('Run: ALTER DATABASE %I IS_TEMPLATE false;', current_database());
    END IF;
END $$;
COMMENT ON FUNCTION bq_cdc._require_setup IS 'Internal: raises unless the server can replicate this database';

CREATE FUNCTION bq_cdc._id(relation regclass) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    found_id bigint := (SELECT id FROM bq_cdc.source_tables t WHERE t.relation = _id.relation);
BEGIN
    IF found_id IS NULL THEN
        RAISE 'table "%" is not replicated by bq_cdc', relation USING
            ERRCODE = 'undefined_object',
            DETAIL = 'It has not been added, or has been removed.',
            HINT = 'To list the replicated tables, run: SELECT table_name FROM bq_cdc.tables;';
    END IF;
    PERFORM bq_cdc._wake_at_commit();
    RETURN found_id;
END $$;
COMMENT ON FUNCTION bq_cdc._id IS 'Internal: the id of a replicated table whose settings are about to change';

CREATE FUNCTION bq_cdc.set_destination(project text, dataset text, location text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    live jsonb := bq_cdc._json(bq_cdc._live_bytes());
    before bq_cdc.destination;
BEGIN
    PERFORM bq_cdc._require_preload();
    IF (project ~ '^([a-z0-9.-]{1,63}:)?[a-z]([a-z0-9-]{0,61}[a-z0-9])?$' COLLATE "C") IS NOT TRUE THEN
        RAISE 'invalid BigQuery project %', quote_nullable(left(project, 100)) USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'A project ID has lowercase letters, digits and hyphens, and starts with a letter.',
            HINT = 'Give the project''s ID, not its name or number: gcloud projects list';
    END IF;
    IF (length(dataset) <= 1024 AND dataset ~ '^[A-Za-z0-9_]+$' COLLATE "C") IS NOT TRUE THEN
        RAISE 'invalid BigQuery dataset %', quote_nullable(left(dataset, 100)) USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'A dataset name has 1 to 1,024 ASCII letters, digits and underscores.',
            HINT = 'Give the name alone, without the project: dataset => ''replica''';
    END IF;
    IF location !~ '^[A-Za-z][A-Za-z0-9-]{1,62}$' COLLATE "C" THEN
        RAISE 'invalid BigQuery location %', quote_literal(left(location, 100)) USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'A location is a region or multi-region, such as europe-west1 or US.',
            HINT = 'Leave it out to use the dataset''s own, or BigQuery''s default for a new one.';
    END IF;

    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE;
    SELECT * INTO before FROM bq_cdc.destination;
    IF NOT FOUND THEN
        INSERT INTO bq_cdc.destination (project, dataset, location, source_id, home)
        VALUES (project, dataset, location,
                (SELECT system_identifier FROM pg_control_system()) || '/' || current_database(), live->>'home');
    ELSE
        UPDATE bq_cdc.destination SET project = project, dataset = dataset, location = location;
        IF (before.project, before.dataset) <> (project, dataset) THEN
            -- Under new ids, the tables have no state and start from a copy.
            UPDATE bq_cdc.source_tables SET id = DEFAULT;
            IF FOUND THEN
                RAISE NOTICE 'every table will be copied to %.%', project, dataset USING
                    DETAIL = format('What is in %s.%s stays there.', before.project, before.dataset);
            END IF;
        END IF;
    END IF;
    PERFORM bq_cdc._wake_at_commit();
END $$;
COMMENT ON FUNCTION bq_cdc.set_destination IS 'Names the BigQuery dataset that tables go to; it is created if need be';

CREATE FUNCTION bq_cdc.add_table(
    relation regclass,
    write_mode text DEFAULT 'current_state',
    bq_name text DEFAULT NULL,
    column_types jsonb DEFAULT '{}',
    keep_detached boolean DEFAULT false
) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    facts jsonb;
    refusal jsonb;
    other bq_cdc._named;
BEGIN
    IF relation IS NULL OR (write_mode IN ('current_state', 'append_only')) IS NOT TRUE THEN
        RAISE '%', CASE WHEN relation IS NULL THEN 'no table was given'
                        ELSE 'invalid write_mode ' || quote_nullable(left(write_mode, 100)) END USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'add_table takes a table, and current_state (a live mirror) or append_only (a history).',
            HINT = format('Run: SELECT bq_cdc.add_table(%L, write_mode => ''current_state'');',
                          coalesce(relation::text, 'my_table'));
    END IF;
    column_types := coalesce(column_types, '{}');
    keep_detached := coalesce(keep_detached, false);
    IF jsonb_typeof(column_types) <> 'object' OR column_types @? 'strict $.* ? (@.type() != "string")' THEN
        RAISE 'invalid column_types' USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'It must be a JSON object that gives columns'' names the names of BigQuery types.',
            HINT = 'For example: column_types => ''{"ref": "BYTES"}''';
    ELSIF keep_detached AND (SELECT relkind FROM pg_class WHERE oid = relation) <> 'p' THEN
        RAISE 'table "%" is not partitioned', relation USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = 'keep_detached keeps the rows of partitions that are detached or dropped.',
            HINT = format('Run: SELECT bq_cdc.add_table(%L, write_mode => %L);', relation, write_mode);
    END IF;
    PERFORM bq_cdc._require_setup();
    -- One caller at a time, so that the checks for clashes below are final.
    LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE;

    facts := bq_cdc._json(bq_cdc._inspect_bytes(
        relation, convert_to(jsonb_build_object('bq_name', bq_name, 'column_types', column_types)::text, 'UTF8')));
    refusal := nullif(facts->'refusal', 'null');
    SELECT * INTO other FROM bq_cdc._named t WHERE t.relation = relation;
    IF FOUND AND refusal IS NULL AND (other.write_mode, other.bq_name) = (write_mode, coalesce(bq_name, other.bq_name)) THEN
        IF (other.overrides, other.keep_detached) <> (facts->'overrides', keep_detached) THEN
            RAISE 'table "%" is already replicated with other options', relation USING
                ERRCODE = 'object_not_in_prerequisite_state',
                DETAIL = 'Its column_types or keep_detached cannot change in place.',
                HINT = format('Run this, then add it again: SELECT bq_cdc.remove_table(%L);', relation);
        END IF;
        RAISE NOTICE 'table "%" is already replicated, skipping', relation;
        RETURN;
    ELSIF FOUND AND refusal IS NULL THEN
        RAISE 'cannot change the % of table "%" in place',
              CASE WHEN other.write_mode = write_mode THEN 'bq_name' ELSE 'write mode' END, relation USING
            ERRCODE = 'object_not_in_prerequisite_state',
            DETAIL = format('It is replicated as %s to "%s", and each mode has its own kind of BigQuery table.',
                            other.write_mode, other.bq_name),
            HINT = format('Run: SELECT bq_cdc.remove_table(%1$L); '
                          'SELECT bq_cdc.add_table(%1$L, write_mode => %2$L, bq_name => %3$L);', relation, write_mode,
                          coalesce(nullif(bq_name, other.bq_name), other.bq_name || '_' || write_mode));
    END IF;

    refusal := coalesce(refusal, CASE write_mode WHEN 'current_state' THEN nullif(facts->'keyless', 'null') END);
    IF refusal IS NOT NULL THEN
        RAISE 'cannot replicate table "%"', relation USING
            ERRCODE = refusal->>'sqlstate', DETAIL = refusal->>'detail', HINT = refusal->>'hint';
    END IF;
    bq_name := facts->>'bq_name';
    SELECT * INTO other FROM bq_cdc._named t WHERE t.bq_name = bq_name;
    IF FOUND THEN
        RAISE 'cannot replicate table "%"', relation USING
            ERRCODE = 'duplicate_object',
            DETAIL = format('Table "%s" already has the BigQuery name "%s".', other.table_name, bq_name),
            HINT = format('Run: SELECT bq_cdc.add_table(%L, write_mode => %L, bq_name => %L);',
                          relation, write_mode, bq_name || '_2');
    END IF;

    FOR refusal IN SELECT jsonb_array_elements(facts->'warnings') LOOP
        RAISE WARNING '%', refusal->>'message' USING HINT = refusal->>'hint';
    END LOOP;
    INSERT INTO bq_cdc.source_tables (relation, added_as, write_mode, bq_name, overrides, keep_detached)
    VALUES (relation, relation::text, write_mode, bq_name, facts->'overrides', keep_detached);
    PERFORM bq_cdc._wake_at_commit();
END $$;
COMMENT ON FUNCTION bq_cdc.add_table IS 'Copies a table to BigQuery and keeps it in step, as a mirror or as a history';

CREATE FUNCTION bq_cdc.remove_table(relation regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target bigint := bq_cdc._id(relation);
BEGIN
    DELETE FROM bq_cdc.source_tables WHERE id = target;
END $$;
COMMENT ON FUNCTION bq_cdc.remove_table IS 'Stops replicating a table; its data in BigQuery stays';

CREATE FUNCTION bq_cdc.resync(relation regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target bigint := bq_cdc._id(relation);
BEGIN
    UPDATE bq_cdc.source_tables SET resyncs = resyncs + 1 WHERE id = target;
END $$;
COMMENT ON FUNCTION bq_cdc.resync IS 'Copies a table again, as a new generation';

CREATE FUNCTION bq_cdc._set_paused(relation regclass, wanted boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target bigint := CASE WHEN relation IS NOT NULL THEN bq_cdc._id(relation) END;
BEGIN
    WITH changed AS (
        UPDATE bq_cdc.source_tables SET paused = wanted WHERE id = coalesce(target, id) AND paused <> wanted
        RETURNING added_as
    )
    INSERT INTO bq_cdc.event_log (table_name, event, detail)
    SELECT added_as, CASE WHEN wanted THEN 'paused' ELSE 'resumed' END, format('By %s.', session_user) FROM changed;
    PERFORM bq_cdc._wake_at_commit();
END $$;
COMMENT ON FUNCTION bq_cdc._set_paused IS 'Internal: pauses or resumes one table or all';

CREATE FUNCTION bq_cdc.pause(relation regclass DEFAULT NULL) RETURNS void
LANGUAGE sql RETURN bq_cdc._set_paused(relation, true);
COMMENT ON FUNCTION bq_cdc.pause IS 'Stops sending one table, or all; the slot keeps their changes';

CREATE FUNCTION bq_cdc.resume(relation regclass DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    here text := bq_cdc._json(bq_cdc._live_bytes())->>'home';
    lost record;
BEGIN
    IF EXISTS (SELECT FROM bq_cdc.destination WHERE home <> here) THEN
        IF relation IS NOT NULL THEN
            RAISE 'cannot resume one table on this server' USING
                ERRCODE = 'object_not_in_prerequisite_state',
                DETAIL = 'The database was restored, cloned or promoted, and the original may still be writing.',
                HINT = 'If this server is to take over every table, run: SELECT bq_cdc.resume();';
        END IF;
        PERFORM bq_cdc._require_setup();
        -- A restored dump has no dropped columns, so its attnums can differ.
        IF (SELECT split_part(home, '/', 1) <> split_part(here, '/', 1) OR split_part(home, '/', 2) <> split_part(here, '/', 2)
            FROM bq_cdc.destination) THEN
            FOR lost IN SELECT t.relation, o->>'name' AS name FROM bq_cdc.source_tables t, jsonb_array_elements(overrides) o
                        WHERE NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = t.relation AND attname = o->>'name') LOOP
                RAISE WARNING 'column_types of table "%" names the column "%", which has been renamed or dropped',
                    lost.relation, lost.name USING HINT = 'To override its type again, remove the table and add it again.';
            END LOOP;
            UPDATE bq_cdc.source_tables t SET overrides = (
                SELECT coalesce(jsonb_agg(o || jsonb_build_object('attnum', attnum) ORDER BY attname COLLATE "C"), '[]')
                FROM jsonb_array_elements(overrides) o JOIN pg_attribute ON attrelid = t.relation AND attname = o->>'name');
        END IF;
        UPDATE bq_cdc.destination SET home = here;
        UPDATE bq_cdc.source_tables SET resyncs = resyncs + 1;
        INSERT INTO bq_cdc.event_log (event, detail) VALUES ('took_over', format('By %s.', session_user));
        RAISE NOTICE 'this server takes over, and every table will be copied again';
    END IF;
    PERFORM bq_cdc._set_paused(relation, false);
END $$;
COMMENT ON FUNCTION bq_cdc.resume IS 'Sends one table again, or all; on a restored or promoted server, takes over';
