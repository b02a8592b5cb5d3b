-- The public functions. They only record what is asked, so ROLLBACK undoes them; workers act after the commit.
-- In the language bq_cdc they run with their owner's rights, and so check those of their caller themselves.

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
    -- Nothing is to be gained from a table that is dropped, or that is read with the caller's own rights.
    IF bq_cdc._caller() <> (SELECT added_by FROM bq_cdc.source_tables WHERE id = found_id) THEN
        PERFORM bq_cdc._require_readable(relation) FROM pg_class WHERE oid = relation;
    END IF;
    PERFORM bq_cdc._wake_at_commit();
    RETURN found_id;
END $$;
COMMENT ON FUNCTION bq_cdc._id IS 'Internal: the id of a replicated table whose settings the caller may change, and is about to';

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

CREATE FUNCTION bq_cdc.set_destination(project text, dataset text, location text DEFAULT NULL) RETURNS void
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
COMMENT ON FUNCTION bq_cdc.set_destination IS 'Names the BigQuery dataset that tables go to; it is created if need be';

CREATE FUNCTION bq_cdc.resync(relation regclass) RETURNS void
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target bigint := bq_cdc._id(relation);
BEGIN
    UPDATE bq_cdc.source_tables SET resyncs = resyncs + 1, resynced_at = pg_current_wal_insert_lsn() WHERE id = target;
END $$;
COMMENT ON FUNCTION bq_cdc.resync IS 'Copies a table again, as a new generation';

CREATE FUNCTION bq_cdc._set_paused(relation regclass, wanted boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target bigint := CASE WHEN relation IS NOT NULL THEN bq_cdc._id(relation) END;
BEGIN
    PERFORM bq_cdc._id(t.relation) FROM bq_cdc.source_tables t WHERE target IS NULL AND paused <> wanted;
    WITH changed AS (
        UPDATE bq_cdc.source_tables SET paused = wanted WHERE id = coalesce(target, id) AND paused <> wanted
        RETURNING added_as
    )
    INSERT INTO bq_cdc.event_log (table_name, event, detail)
    SELECT added_as, CASE WHEN wanted THEN 'paused' ELSE 'resumed' END, format('By %s.', bq_cdc._caller()) FROM changed;
    PERFORM bq_cdc._wake_at_commit();
END $$;
COMMENT ON FUNCTION bq_cdc._set_paused IS 'Internal: pauses or resumes one table or all';

CREATE FUNCTION bq_cdc.pause(relation regclass DEFAULT NULL) RETURNS void
LANGUAGE bq_cdc SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM bq_cdc._set_paused(relation, true);
END $$;
COMMENT ON FUNCTION bq_cdc.pause IS 'Stops sending one table, or all; the slot keeps their changes';

CREATE FUNCTION bq_cdc.resume(relation regclass DEFAULT NULL) RETURNS void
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
COMMENT ON FUNCTION bq_cdc.resume IS 'Sends one table again, or all; on a restored or promoted server, takes over';
