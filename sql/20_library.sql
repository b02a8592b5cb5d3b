-- Functions of the shared library. Text crosses as UTF-8 in bytea, whatever the database's encoding.

CREATE FUNCTION bq_cdc._live_bytes() RETURNS bytea
LANGUAGE c AS 'MODULE_PATHNAME', 'live_wrapper';
COMMENT ON FUNCTION bq_cdc._live_bytes IS 'Internal: what the workers publish in shared memory';

CREATE FUNCTION bq_cdc._inspect_bytes(relation oid, request bytea) RETURNS bytea
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'inspect_wrapper';
COMMENT ON FUNCTION bq_cdc._inspect_bytes IS 'Internal: whether and how a table can be replicated';

CREATE FUNCTION bq_cdc._wait_bytes(timeout_ms bigint) RETURNS bytea
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'wait_wrapper';
COMMENT ON FUNCTION bq_cdc._wait_bytes IS 'Internal: the wait of bq_cdc.wait_for_sync';

CREATE FUNCTION bq_cdc._wake_at_commit() RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'wake_at_commit_wrapper';
COMMENT ON FUNCTION bq_cdc._wake_at_commit IS 'Internal: has the workers read the configuration once this transaction commits';

CREATE FUNCTION bq_cdc._json(bytes bytea) RETURNS jsonb
LANGUAGE sql STABLE STRICT
RETURN pg_catalog.convert_from(bytes, 'UTF8')::pg_catalog.jsonb;
COMMENT ON FUNCTION bq_cdc._json IS 'Internal: reads an answer of the shared library';
