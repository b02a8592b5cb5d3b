\echo Use "ALTER EXTENSION bq_cdc UPDATE" to load this file. \quit

-- The library starts no worker in this database until the script has committed, so it is alone with the tables.
-- It sets the objects of 0.1.0 aside, makes those of 0.2.0, moves what is stored, and drops the old ones.
-- Public views, and public functions that keep their arguments, are replaced in place: users' objects may depend on them.

DO $do$
BEGIN
    CREATE FUNCTION bq_cdc._probe() RETURNS language_handler LANGUAGE c AS 'MODULE_PATHNAME', 'bq_cdc_call_handler';
    DROP FUNCTION bq_cdc._probe;
EXCEPTION WHEN undefined_function THEN
    RAISE 'the server still runs the library of bq_cdc 0.1.0' USING
        ERRCODE = 'object_not_in_prerequisite_state',
        DETAIL = 'Its workers cannot use the tables of 0.2.0.',
        HINT = 'Restart the server, then run: ALTER EXTENSION bq_cdc UPDATE;';
END $do$;

CREATE SCHEMA bq_cdc_0_1;
CREATE SCHEMA bq_cdc_0_1_code;

CREATE TABLE bq_cdc_0_1.granted AS
SELECT kind, name, privilege_type, is_grantable,
       CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS grantee
FROM (SELECT 'SCHEMA', nspname, nspacl, nspowner FROM pg_namespace WHERE nspname = 'bq_cdc'
      UNION ALL SELECT 'TABLE', relname, relacl, relowner FROM pg_class WHERE relnamespace = 'bq_cdc'::regnamespace
      UNION ALL SELECT 'ROUTINE', proname, proacl, proowner FROM pg_proc WHERE pronamespace = 'bq_cdc'::regnamespace
     ) o (kind, name, acl, owner), aclexplode(acl)
WHERE grantee <> owner;

CREATE TABLE bq_cdc_0_1.tables AS
SELECT id, relation::oid::text, added_as, added_by::oid, filter_by::oid, write_mode, bq_name, overrides, selection, placement,
       polling, compact_every, keep_detached, paused, resyncs, resynced_at
FROM bq_cdc.source_tables;
-- The extension's objects, with the rules, constraints and the like of its relations.
CREATE TABLE bq_cdc_0_1.own AS
WITH members AS (SELECT classid, objid FROM pg_depend
                 WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'bq_cdc'))
TABLE members UNION SELECT classid, objid FROM pg_depend WHERE deptype IN ('a', 'i') AND (refclassid, refobjid) IN (TABLE members);
ALTER TABLE bq_cdc.former_filters DROP CONSTRAINT former_filters_table_id_fkey, ADD passes_over oid[] NOT NULL DEFAULT '{}';
UPDATE bq_cdc.former_filters SET filter = filter || '{"objects": []}' WHERE filter IS NOT NULL;
DROP TRIGGER note_removal ON bq_cdc.source_tables;
DELETE FROM bq_cdc.source_tables;
ALTER SEQUENCE bq_cdc.source_tables_id_seq OWNED BY NONE;
ALTER TABLE bq_cdc.source_tables ALTER id DROP DEFAULT;

DO $$
DECLARE
    statement text;
BEGIN
    FOREACH statement IN ARRAY ARRAY(
        -- Dropping a table would leave it among those that pg_dump includes.
        SELECT format('ALTER EXTENSION bq_cdc DROP %s bq_cdc.%I', CASE relkind WHEN 'S' THEN 'SEQUENCE' ELSE 'TABLE' END, relname)
        FROM pg_class WHERE oid IN (SELECT unnest(extconfig) FROM pg_extension WHERE extname = 'bq_cdc')
                        AND relname NOT IN ('salt', 'source_tables')
    ) || ARRAY(
        SELECT format('ALTER TABLE bq_cdc.%I SET SCHEMA bq_cdc_0_1%s', relname, CASE relkind WHEN 'v' THEN '_code' END) FROM pg_class
        WHERE relnamespace = 'bq_cdc'::regnamespace AND relname NOT IN ('salt', 'source_tables', 'former_filters')
          AND (relkind = 'r' OR relkind = 'v' AND starts_with(relname, '_') OR relname = 'source_tables_id_seq')
    ) || ARRAY(
        SELECT format('ALTER TYPE bq_cdc.%I SET SCHEMA bq_cdc_0_1_code', name) FROM unnest('{_anchor, _finding, _planned_column}'::text[]) name) LOOP
        EXECUTE statement;
    END LOOP;
    FOREACH statement IN ARRAY ARRAY(
        SELECT format('ALTER FUNCTION %s SET SCHEMA bq_cdc_0_1_code', oid::regprocedure) FROM pg_proc
        WHERE pronamespace = 'bq_cdc'::regnamespace
          AND (starts_with(proname, '_') OR proname IN ('add_table', 'alter_table', 'plan', 'add_schema', 'wait_for_sync'))) LOOP
        EXECUTE statement;
    END LOOP;
END $$;

DO $$
DECLARE
    dependents text := (
        SELECT regexp_replace(string_agg(DISTINCT pg_describe_object(classid, objid, 0), ', '), 'bq_cdc_0_1\w*', 'bq_cdc', 'g')
        FROM (SELECT d.classid, d.objid
              FROM pg_depend d, pg_identify_object(d.refclassid, d.refobjid, d.refobjsubid) old
              WHERE d.deptype = 'n' AND (d.classid, d.objid) NOT IN (TABLE bq_cdc_0_1.own)
                AND (old.schema IN ('bq_cdc_0_1', 'bq_cdc_0_1_code') OR old.identity ~ '^bq_cdc\.(source_tables|salt\.secret)')
              UNION
              SELECT t.tableoid, t.oid FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid JOIN pg_proc p ON p.oid = tgfoid
              WHERE NOT tgisinternal AND (relnamespace = 'bq_cdc_0_1'::regnamespace OR c.oid = 'bq_cdc.source_tables'::regclass)
                AND pronamespace <> 'bq_cdc_0_1_code'::regnamespace) users);
BEGIN
    IF dependents IS NOT NULL THEN
        RAISE 'cannot upgrade bq_cdc while other objects depend on what it replaces' USING
            ERRCODE = 'dependent_objects_still_exist',
            DETAIL = format('These use its tables, or a function that gains arguments: %s.', dependents),
            HINT = 'Drop them, upgrade, and create them again.';
    END IF;
END $$;

-- include: 10_*.sql 11_*.sql

-- Postgres rewrites no table that decoding may read as a catalog, and nothing decodes now.
ALTER TABLE bq_cdc.salt RESET (user_catalog_table);
ALTER TABLE bq_cdc.salt ALTER secret TYPE bq_cdc._secret USING secret::bq_cdc._secret;
ALTER TABLE bq_cdc.salt SET (user_catalog_table = true);

-- include: 1[34]_*.sql [2-8]*.sql 90_*.sql

DROP SCHEMA bq_cdc_0_1_code CASCADE;

ALTER TABLE bq_cdc.source_tables RESET (user_catalog_table),
    DROP CONSTRAINT source_tables_pkey, DROP CONSTRAINT source_tables_relation_key, DROP CONSTRAINT source_tables_write_mode_check;
ALTER TABLE bq_cdc.source_tables
    ALTER id DROP NOT NULL, ALTER relation DROP NOT NULL, ALTER added_as DROP NOT NULL, ALTER added_by DROP NOT NULL,
    ALTER write_mode DROP NOT NULL, ALTER bq_name DROP NOT NULL, ALTER overrides DROP NOT NULL, ALTER selection DROP NOT NULL,
    ALTER placement DROP NOT NULL, ALTER keep_detached DROP NOT NULL, ALTER paused DROP NOT NULL, ALTER resyncs DROP NOT NULL,
    ALTER resynced_at DROP NOT NULL, ALTER paused DROP DEFAULT, ALTER resyncs DROP DEFAULT, ALTER resynced_at DROP DEFAULT,
    ALTER relation TYPE text, ALTER added_by TYPE bq_cdc._role USING NULL, ALTER filter_by TYPE bq_cdc._role USING NULL,
    ADD anchors text[], REPLICA IDENTITY FULL;
COMMENT ON TABLE bq_cdc.source_tables IS 'Takes the tables of a dump of release 0.1.0';

-- What is stored.

INSERT INTO bq_cdc.destination TABLE bq_cdc_0_1.destination;
-- The workers of 0.1.0 made the labels in their client_encoding, and ran as the role that initdb made.
UPDATE bq_cdc.destination SET label_encoding = nullif(pg_encoding_to_char(pg_char_to_encoding((
    SELECT value
    FROM (SELECT 1, 2 * (setrole <> 0)::int + (setdatabase <> 0)::int, split_part(entry, '=', 2)
          FROM pg_db_role_setting, unnest(setconfig) entry
          WHERE starts_with(entry, 'client_encoding=') AND setrole IN (0, 10)
            AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
          UNION ALL
          SELECT 2, seqno, setting FROM pg_file_settings WHERE lower(name) = 'client_encoding' AND error IS NULL) given (rank, place, value)
    ORDER BY rank, place DESC LIMIT 1))), getdatabaseencoding());
SELECT setval('bq_cdc.source_tables_id_seq', last_value, is_called) FROM bq_cdc_0_1.source_tables_id_seq;
SELECT setval('bq_cdc.watched_schemas_id_seq', last_value, is_called) FROM bq_cdc_0_1.watched_schemas_id_seq;
SELECT setval('bq_cdc.event_log_id_seq', last_value, is_called) FROM bq_cdc_0_1.event_log_id_seq;

-- The rule of a dropped schema stayed until the recorder had noticed.
DELETE FROM bq_cdc_0_1.watched_schemas WHERE namespace NOT IN (SELECT oid FROM pg_namespace);
INSERT INTO bq_cdc.watched_schemas (id, namespace, include, exclude, write_mode, modes, options, added_by)
SELECT id, namespace::text, include, exclude, write_mode, modes, options, added_by::oid FROM bq_cdc_0_1.watched_schemas;
INSERT INTO bq_cdc.schema_oids SELECT id, system_identifier, namespace FROM bq_cdc_0_1.watched_schemas, pg_control_system();
INSERT INTO bq_cdc.taken_tables SELECT relation::oid, rule FROM bq_cdc_0_1.taken_tables;
INSERT INTO bq_cdc.source_tables TABLE bq_cdc_0_1.tables;
ALTER TABLE bq_cdc.former_filters ADD FOREIGN KEY (table_id) REFERENCES bq_cdc.sources ON UPDATE CASCADE ON DELETE CASCADE;
INSERT INTO bq_cdc.errands
SELECT r.id, 'delete', write_mode, bq_name, source, d.project, coalesce(r.dataset, d.dataset) FROM bq_cdc_0_1.removals r, bq_cdc.destination d;

INSERT INTO bq_cdc.slot_state TABLE bq_cdc_0_1.slot_state;
INSERT INTO bq_cdc.table_state SELECT table_id, state FROM bq_cdc_0_1.table_state;
INSERT INTO bq_cdc.table_progress
SELECT table_id, phase, last_error, hint, copied_rows, copied_share, inserts, updates, deletes, truncates, bytes_sent,
       last_commit_lsn, last_commit_time, NULL
FROM bq_cdc_0_1.table_state;
INSERT INTO bq_cdc.lanes TABLE bq_cdc_0_1.lanes;
INSERT INTO bq_cdc.flag_counts TABLE bq_cdc_0_1.flag_counts;
INSERT INTO bq_cdc.lag_mark TABLE bq_cdc_0_1.lag_mark;
INSERT INTO bq_cdc.event_log (id, at, table_name, relation, event, detail)
SELECT id, at, table_name, (SELECT min(relation::oid) FROM bq_cdc.sources WHERE added_as = table_name), event, detail
FROM bq_cdc_0_1.event_log;

SELECT bq_cdc._convert_format_1();
SELECT bq_cdc._follow_filter_names(relation) FROM bq_cdc.sources WHERE filter IS NOT NULL;

-- The tables that 0.1.0 has left wrong in BigQuery, and whose descriptions do not show it, are copied again.
WITH wrong (id, why) AS (
        -- It sent NULL for a whole JSON document if one of its numbers was too precise.
        SELECT table_id, 'mends JSON documents with long numbers'
        FROM bq_cdc.flag_counts f JOIN bq_cdc.table_state s USING (table_id)
        WHERE reason = 'too_precise' AND s.state#>'{layout,shown}' @> '[{"bq_type": "JSON"}]'
          AND NOT EXISTS (SELECT FROM jsonb_array_elements(s.state#>'{layout,shown}') shown
                          WHERE shown->>'source_name' = f.column_name AND shown->>'bq_type' <> 'JSON')
        UNION
        SELECT id, 'adds the rows of its inheritance children'
        FROM bq_cdc.sources JOIN pg_inherits ON inhparent = relation JOIN pg_class c ON c.oid = inhrelid
        WHERE polling IS NULL AND NOT relispartition AND relpersistence <> 't'
        UNION
        SELECT id, 'removes the rows that were updated or deleted without a key or an old row'
        FROM bq_cdc.sources t JOIN bq_cdc.table_state s ON s.table_id = id JOIN bq_cdc.table_progress p ON p.table_id = id
        WHERE polling IS NULL AND s.state#>'{run,schema,key}' = '[]' AND updates + deletes > 0
          AND EXISTS (SELECT FROM bq_cdc._parts(t.relation) part JOIN pg_class c ON c.oid = part WHERE relkind = 'r' AND relreplident <> 'f')),
    mended AS (UPDATE bq_cdc.sources SET resyncs = resyncs + 1 WHERE id IN (SELECT id FROM wrong))
SELECT bq_cdc._log(jsonb_build_object('table', id, 'event', 'recopy', 'detail', format('The upgrade %s.', why))) FROM wrong;

-- Grants. Postgres records those of this script as the extension's own, which pg_dump leaves out. So the record
-- is put back to what a new installation has.

CREATE TABLE bq_cdc_0_1.first_granted AS
SELECT p.* FROM pg_init_privs p JOIN pg_depend ON (classid, objid) = (classoid, objoid)
WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'bq_cdc');

DO $$
DECLARE
    statement text;
BEGIN
    FOREACH statement IN ARRAY ARRAY(
        SELECT format('GRANT %s ON %s %s TO %s%s', privilege_type, kind, object, grantee, CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
        FROM bq_cdc_0_1.granted
        JOIN (SELECT 'SCHEMA', 'bq_cdc'::name, 'bq_cdc'
              UNION ALL SELECT 'TABLE', relname, oid::regclass::text FROM pg_class WHERE relnamespace = 'bq_cdc'::regnamespace
              UNION ALL SELECT 'ROUTINE', proname, oid::regprocedure::text FROM pg_proc WHERE pronamespace = 'bq_cdc'::regnamespace
             ) o (kind, name, object) USING (kind, name)) LOOP
        EXECUTE statement;
    END LOOP;
    -- A role that could dump the configuration still can.
    FOREACH statement IN ARRAY ARRAY(
        SELECT format('GRANT SELECT ON %s TO %s', dumped::regclass, grantee)
        FROM bq_cdc_0_1.granted, pg_extension, unnest(extconfig) dumped
        WHERE (kind, name, privilege_type, extname) = ('TABLE', 'source_tables', 'SELECT', 'bq_cdc')
    ) || ARRAY(SELECT bq_cdc._grants_for_admins()) LOOP
        EXECUTE statement;
    END LOOP;
END $$;

UPDATE pg_init_privs p SET initprivs = f.initprivs
FROM bq_cdc_0_1.first_granted f WHERE (p.classoid, p.objoid, p.objsubid) = (f.classoid, f.objoid, f.objsubid);

DROP SCHEMA bq_cdc_0_1 CASCADE;

SELECT bq_cdc._wake_at_commit();
