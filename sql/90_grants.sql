REVOKE ALL ON ALL FUNCTIONS IN SCHEMA bq_cdc FROM PUBLIC;

GRANT USAGE ON SCHEMA bq_cdc TO pg_monitor;
GRANT SELECT ON bq_cdc.status, bq_cdc.tables, bq_cdc.columns, bq_cdc.flagged_values, bq_cdc.events TO pg_monitor;
-- A view's functions run with the rights of its reader.
GRANT EXECUTE ON FUNCTION bq_cdc._json, bq_cdc._live_bytes TO pg_monitor;

SELECT bq_cdc._wake_at_commit();
