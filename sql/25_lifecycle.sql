-- What starts the workers without a call, and what ends the slot without them.

-- A database with nothing to do has no worker, and a restore calls no function.
CREATE FUNCTION bq_cdc._wake() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM bq_cdc._wake_at_commit();
    RETURN NULL;
END $$;
COMMENT ON FUNCTION bq_cdc._wake IS 'Internal: has the workers read rows that a restore has brought';

CREATE TRIGGER wake AFTER INSERT ON bq_cdc.sources EXECUTE FUNCTION bq_cdc._wake();
ALTER TABLE bq_cdc.sources ENABLE ALWAYS TRIGGER wake;
CREATE TRIGGER wake AFTER INSERT ON bq_cdc.watched_schemas EXECUTE FUNCTION bq_cdc._wake();
ALTER TABLE bq_cdc.watched_schemas ENABLE ALWAYS TRIGGER wake;

CREATE FUNCTION bq_cdc._watch_drop() RETURNS void
LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'watch_drop_wrapper';
COMMENT ON FUNCTION bq_cdc._watch_drop IS 'Internal: has this session drop the slot if it drops the extension';

CREATE FUNCTION bq_cdc._warn_at_drop(undone bytea) RETURNS void
LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'warn_at_drop_wrapper';
COMMENT ON FUNCTION bq_cdc._warn_at_drop IS 'Internal: has this session say what is left undone if it drops the extension';

-- Without the preload, nothing of ours would run at DROP EXTENSION, and the slot would retain WAL for ever.
CREATE FUNCTION bq_cdc._before_drop() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    slot name;
BEGIN
    BEGIN
        PERFORM bq_cdc._warn_at_drop(convert_to(coalesce(to_jsonb(string_agg(format('%s: %s.', subject, problem), E'\n')), 'null')::text, 'UTF8'))
        FROM bq_cdc._undone;
    EXCEPTION WHEN undefined_file THEN
        -- The library has been uninstalled.
        NULL;
    END;
    FOR slot IN SELECT slot_name FROM pg_replication_slots WHERE plugin = 'bq_cdc' AND database = current_database() AND NOT temporary LOOP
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
