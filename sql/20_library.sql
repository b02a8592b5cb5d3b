-- Functions of the shared library. Text crosses as UTF-8 in bytea, whatever the database's encoding.

CREATE FUNCTION bq_cdc._call_handler() RETURNS language_handler
LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'bq_cdc_call_handler';
COMMENT ON FUNCTION bq_cdc._call_handler IS 'Internal: runs a function of the language bq_cdc';

-- The public functions are written in it. SECURITY DEFINER would hide their caller from bq_cdc._caller.
CREATE LANGUAGE bq_cdc HANDLER bq_cdc._call_handler;
COMMENT ON LANGUAGE bq_cdc IS 'Internal: PL/pgSQL that runs as its owner, and knows who called it';

CREATE FUNCTION bq_cdc._live_bytes() RETURNS bytea
LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'live_wrapper';
COMMENT ON FUNCTION bq_cdc._live_bytes IS 'Internal: what the workers publish in shared memory';

CREATE FUNCTION bq_cdc._configure_bytes(call bytea) RETURNS bytea
LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'configure_wrapper';
COMMENT ON FUNCTION bq_cdc._configure_bytes IS 'Internal: the functions that change the configuration';

CREATE FUNCTION bq_cdc._definitions_bytes() RETURNS bytea
LANGUAGE c IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'definitions_wrapper';
COMMENT ON FUNCTION bq_cdc._definitions_bytes IS 'Internal: the name and the type of each option, and which functions take it';

CREATE FUNCTION bq_cdc._shown_bytes(bound bytea) RETURNS bytea
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'shown_wrapper';
COMMENT ON FUNCTION bq_cdc._shown_bytes IS 'Internal: stored options under the present names of their columns';

CREATE FUNCTION bq_cdc._unreadable_bytes(relation oid, options bytea) RETURNS bytea
LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'unreadable_wrapper';
COMMENT ON FUNCTION bq_cdc._unreadable_bytes IS 'Internal: why a role may not read what a table sends, if it may not';

CREATE FUNCTION bq_cdc._filter_text_bytes(filter bytea) RETURNS bytea
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
AS 'MODULE_PATHNAME', 'filter_text_wrapper';
COMMENT ON FUNCTION bq_cdc._filter_text_bytes IS 'Internal: a row filter with the present names of its objects';

CREATE FUNCTION bq_cdc._caller() RETURNS regrole
LANGUAGE c STABLE SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'caller_wrapper';
COMMENT ON FUNCTION bq_cdc._caller IS 'Internal: the lesser of the session''s role and that of the code that called a public function';

CREATE FUNCTION bq_cdc._wait_bytes(timeout_ms bigint) RETURNS bytea
LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'wait_wrapper';
COMMENT ON FUNCTION bq_cdc._wait_bytes IS 'Internal: the wait of bq_cdc.wait_for_sync';

CREATE FUNCTION bq_cdc._wait_for_bytes(timeout_ms bigint, relations bytea) RETURNS bytea
LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'wait_for_wrapper';
COMMENT ON FUNCTION bq_cdc._wait_for_bytes IS 'Internal: the same for some tables';

CREATE FUNCTION bq_cdc._synced_bytes() RETURNS bytea
LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'synced_wrapper';
COMMENT ON FUNCTION bq_cdc._synced_bytes IS 'Internal: the times that _bq_cdc_sync has in BigQuery';

CREATE FUNCTION bq_cdc._wake_at_commit() RETURNS void
LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'wake_at_commit_wrapper';
COMMENT ON FUNCTION bq_cdc._wake_at_commit IS 'Internal: has the workers read the configuration once this transaction commits';

CREATE FUNCTION bq_cdc._stop_at_commit() RETURNS void
LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'stop_at_commit_wrapper';
COMMENT ON FUNCTION bq_cdc._stop_at_commit IS 'Internal: the same for a change after which less may be sent, and which cannot be prepared';
