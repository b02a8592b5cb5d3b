-- A publication FOR ALL TABLES takes bq_cdc's own, and Postgres has no way to leave them out.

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
