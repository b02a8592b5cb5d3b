-- The types of the tables' columns. Those that hold numbers of this server print names, which a dump can carry.

-- As regclass, but a name that does not exist reads as zero, so that no row fails to load.
CREATE TYPE bq_cdc._relation;

CREATE FUNCTION bq_cdc._relation_in(cstring) RETURNS bq_cdc._relation
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'relation_in_wrapper';
COMMENT ON FUNCTION bq_cdc._relation_in IS 'Internal: finds a relation by its name';

CREATE FUNCTION bq_cdc._relation_out(bq_cdc._relation) RETURNS cstring
LANGUAGE internal STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'regclassout';
COMMENT ON FUNCTION bq_cdc._relation_out IS 'Internal: the present name of a relation';

CREATE TYPE bq_cdc._relation (INPUT = bq_cdc._relation_in, OUTPUT = bq_cdc._relation_out, LIKE = oid);
COMMENT ON TYPE bq_cdc._relation IS 'Internal: a relation, or zero if a restore did not find it';
CREATE CAST (bq_cdc._relation AS oid) WITHOUT FUNCTION AS IMPLICIT;
COMMENT ON CAST (bq_cdc._relation AS oid) IS 'Internal: the OID of a relation';
CREATE CAST (oid AS bq_cdc._relation) WITHOUT FUNCTION AS ASSIGNMENT;
COMMENT ON CAST (oid AS bq_cdc._relation) IS 'Internal: a relation by its OID';

-- As regrole, but a name that does not exist reads as zero, so that no row fails to load.
CREATE TYPE bq_cdc._role;

CREATE FUNCTION bq_cdc._role_in(cstring) RETURNS bq_cdc._role
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'role_in_wrapper';
COMMENT ON FUNCTION bq_cdc._role_in IS 'Internal: finds a role by its name';

CREATE FUNCTION bq_cdc._role_out(bq_cdc._role) RETURNS cstring
LANGUAGE internal STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'regroleout';
COMMENT ON FUNCTION bq_cdc._role_out IS 'Internal: the present name of a role';

CREATE TYPE bq_cdc._role (INPUT = bq_cdc._role_in, OUTPUT = bq_cdc._role_out, LIKE = oid);
COMMENT ON TYPE bq_cdc._role IS 'Internal: a role, or zero if a restore did not find it';
CREATE CAST (bq_cdc._role AS oid) WITHOUT FUNCTION AS IMPLICIT;
COMMENT ON CAST (bq_cdc._role AS oid) IS 'Internal: the OID of a role';
CREATE CAST (oid AS bq_cdc._role) WITHOUT FUNCTION AS ASSIGNMENT;
COMMENT ON CAST (oid AS bq_cdc._role) IS 'Internal: a role by its OID';

-- A table, and the column of each id that its options use. It is JSON in UTF-8: see extension/spec/src/binding.rs.
CREATE TYPE bq_cdc._binding;

CREATE FUNCTION bq_cdc._binding_in(cstring) RETURNS bq_cdc._binding
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'binding_in_wrapper';
COMMENT ON FUNCTION bq_cdc._binding_in IS 'Internal: finds a table and its columns by their names';

CREATE FUNCTION bq_cdc._binding_out(bq_cdc._binding) RETURNS cstring
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'binding_out_wrapper';
COMMENT ON FUNCTION bq_cdc._binding_out IS 'Internal: the present names of a table and its columns';

CREATE TYPE bq_cdc._binding (INPUT = bq_cdc._binding_in, OUTPUT = bq_cdc._binding_out, LIKE = bytea);
COMMENT ON TYPE bq_cdc._binding IS 'Internal: the table and the columns that stored options mean';
CREATE CAST (bq_cdc._binding AS bytea) WITHOUT FUNCTION;
COMMENT ON CAST (bq_cdc._binding AS bytea) IS 'Internal: a binding as it is stored';
CREATE CAST (bytea AS bq_cdc._binding) WITHOUT FUNCTION;
COMMENT ON CAST (bytea AS bq_cdc._binding) IS 'Internal: stores a binding as it is';

CREATE FUNCTION bq_cdc._json(bytes bytea) RETURNS jsonb
LANGUAGE sql STABLE STRICT
RETURN pg_catalog.convert_from(bytes, 'UTF8')::pg_catalog.jsonb;
COMMENT ON FUNCTION bq_cdc._json IS 'Internal: reads an answer of the shared library';

CREATE FUNCTION bq_cdc._bound(spec jsonb, binding bq_cdc._binding) RETURNS jsonb
LANGUAGE sql STABLE STRICT
RETURN pg_catalog.jsonb_build_object('spec', spec, 'binding', bq_cdc._json(binding::bytea));
COMMENT ON FUNCTION bq_cdc._bound IS 'Internal: stored options with their binding, as the shared library takes them';

CREATE FUNCTION bq_cdc._derived_bytes(bound bytea) RETURNS bytea
LANGUAGE c IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'derived_wrapper';
COMMENT ON FUNCTION bq_cdc._derived_bytes IS 'Internal: the parts of stored options that SQL reads';

-- A database never changes its encoding.
CREATE FUNCTION bq_cdc._derived(spec jsonb, binding bq_cdc._binding, part text) RETURNS jsonb
LANGUAGE sql IMMUTABLE STRICT
RETURN nullif(bq_cdc._json(bq_cdc._derived_bytes(pg_catalog.convert_to(bq_cdc._bound(spec, binding)::text, 'UTF8')))->part, 'null');
COMMENT ON FUNCTION bq_cdc._derived IS 'Internal: one part of stored options, for a generated column';

-- Text that prints as empty, except to a superuser or a member of pg_read_all_data outside replication.
CREATE TYPE bq_cdc._secret;

CREATE FUNCTION bq_cdc._secret_in(cstring) RETURNS bq_cdc._secret
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'secret_in_wrapper';
COMMENT ON FUNCTION bq_cdc._secret_in IS 'Internal: reads a secret';

CREATE FUNCTION bq_cdc._secret_out(bq_cdc._secret) RETURNS cstring
LANGUAGE c STABLE STRICT SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'secret_out_wrapper';
COMMENT ON FUNCTION bq_cdc._secret_out IS 'Internal: a secret, or nothing to those who may not know it';

CREATE TYPE bq_cdc._secret (INPUT = bq_cdc._secret_in, OUTPUT = bq_cdc._secret_out, LIKE = text, CATEGORY = 'S');
COMMENT ON TYPE bq_cdc._secret IS 'Internal: text that only those can read who may read all data';
CREATE CAST (bq_cdc._secret AS text) WITH INOUT AS IMPLICIT;
COMMENT ON CAST (bq_cdc._secret AS text) IS 'Internal: a secret as it prints';
