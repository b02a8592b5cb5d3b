-- What the user asked for. The public functions write these tables, and workers those of
-- 13_progress.sql, so routine work never waits for a row that a user's transaction has locked.

CREATE TABLE bq_cdc.destination (
    only_row  boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    project   text NOT NULL,
    dataset   text NOT NULL,
    location  text,
    -- Names this database in the labels of its BigQuery tables, also after a restore.
    source_id text NOT NULL,
    -- The server that may write. Anywhere else, this is a restored dump or a clone.
    home      text NOT NULL,
    -- Names this server in the labels of the objects that it owns. A copy of the database gets a new one before it writes.
    -- Empty if release 0.1.0 set it up.
    owner     text NOT NULL DEFAULT '',
    -- The last server that filled bq_cdc.foreign_places.
    noted_by  text NOT NULL DEFAULT '',
    -- The encoding of the names that the labels are made from, if that is not the database's.
    label_encoding name
);
COMMENT ON TABLE bq_cdc.destination IS 'Where tables go; set by bq_cdc.set_destination';

-- A table that leaves such a place does not record it, or a clone could come to delete what its original wrote.
CREATE TABLE bq_cdc.foreign_places (
    project      text,
    dataset      text,
    bq_name      text,
    -- The server that noted it. On a copy of that one, it is not even the original's.
    noted_by     text NOT NULL,
    -- That server has not been changed since, as a test copy would be.
    is_claimable boolean NOT NULL DEFAULT true,
    PRIMARY KEY (bq_name, dataset, project)
);
COMMENT ON TABLE bq_cdc.foreign_places IS 'On a copy of the database, where the original wrote, until that is taken over';

-- A dump of release 0.1.0 sets it under this name.
CREATE SEQUENCE bq_cdc.source_tables_id_seq;
COMMENT ON SEQUENCE bq_cdc.source_tables_id_seq IS 'Internal: numbers the tables and the errands';

-- The decoder reads this while vacuum ignores its snapshot. As a catalog table, the slot protects it.
CREATE TABLE bq_cdc.sources (
    id            bigint PRIMARY KEY DEFAULT pg_catalog.nextval('bq_cdc.source_tables_id_seq'),
    -- Its options: see extension/spec/src/bound.rs.
    spec          jsonb NOT NULL,
    binding       bq_cdc._binding NOT NULL,
    -- The name that the labels of its objects in BigQuery stand for.
    added_as      text NOT NULL,
    added_at      timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    -- The role whose rights the table is read with, and the one that wrote its row filter.
    added_by      bq_cdc._role NOT NULL,
    filter_by     bq_cdc._role,
    -- The rule that added it.
    rule          bigint,
    -- Where it was written before it moved: see extension/spec/src/placement.rs.
    places        jsonb NOT NULL DEFAULT '[]',
    -- What it has sent since release 0.1.0, and would now be held back. NULL until that has been looked for.
    exposures     jsonb DEFAULT '[]',
    paused        boolean NOT NULL DEFAULT false,
    resyncs       bigint NOT NULL DEFAULT 0,
    -- Where bq_cdc.resync was last called on this server. Commits before it may be given up if they cannot be sent.
    resynced_at   pg_lsn NOT NULL DEFAULT '0/0',
    -- The name that it had when it was added, or last got another bq_name. A table that takes it goes on in its place.
    followed_schema name NOT NULL,
    followed_name   name NOT NULL,
    followed_since  timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    -- The schema and name that its first predecessor had there, if it went on under a later name of that one.
    first_name    name[],
    -- The table that it has let go of, while the one with its name cannot be replicated.
    former_relation bq_cdc._relation,
    -- A rule added it, and its table has gone on in the place of another. It shows nowhere until its name comes back.
    is_dormant    boolean NOT NULL DEFAULT false,
    -- It took the place of another by its name, and no call has named it since.
    is_unasked    boolean NOT NULL DEFAULT false,
    -- The problem that stops it while a name in its options means another column, which cannot have them.
    doubt         jsonb,
    -- The relation is NULL if a restore did not find it, or if another table has taken its name.
    relation      regclass GENERATED ALWAYS AS (bq_cdc._derived(spec, binding, 'relation')::bigint::oid) STORED,
    bound_schema  text GENERATED ALWAYS AS (bq_cdc._derived(spec, binding, 'schema') #>> '{}') STORED,
    bound_name    text GENERATED ALWAYS AS (bq_cdc._derived(spec, binding, 'name') #>> '{}') STORED,
    is_restricted boolean GENERATED ALWAYS AS (bq_cdc._derived(spec, binding, 'is_restricted')::boolean) STORED,
    write_mode    text GENERATED ALWAYS AS (spec#>>'{options,write_mode}') STORED,
    bq_name       text GENERATED ALWAYS AS (spec#>>'{options,bq_name}') STORED,
    keep_detached boolean GENERATED ALWAYS AS (spec->'options' ? 'keep_detached') STORED,
    compact_every interval GENERATED ALWAYS AS (justify_hours(make_interval(secs => (spec#>'{options,compact_every}')::float8))) STORED,
    retain_s      bigint GENERATED ALWAYS AS ((spec#>'{options,retain}')::bigint) STORED,
    needs_salt    boolean GENERATED ALWAYS AS (bq_cdc._derived(spec, binding, 'needs_salt')::boolean) STORED,
    -- These three go by attnum. The last two are NULL for a table that is followed in the WAL, and for one without a filter.
    placement     jsonb GENERATED ALWAYS AS (bq_cdc._derived(spec, binding, 'placement')) STORED,
    polling       jsonb GENERATED ALWAYS AS (bq_cdc._derived(spec, binding, 'polling')) STORED,
    filter        jsonb GENERATED ALWAYS AS (bq_cdc._derived(spec, binding, 'filter')) STORED,
    CONSTRAINT sources_relation_key UNIQUE (relation)
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.sources IS 'The tables to replicate; set by bq_cdc.add_table';

-- Its columns are those of bq_cdc.sources.
CREATE TABLE bq_cdc.left_out (
    id            bigint PRIMARY KEY DEFAULT pg_catalog.nextval('bq_cdc.source_tables_id_seq'),
    -- No rule adds one that is removed or excluded. An exclusion also holds for its successors, partitions and children.
    standing      text NOT NULL CHECK (standing IN ('removed', 'excluded', 'released')),
    spec          jsonb NOT NULL DEFAULT '{}',
    binding       bq_cdc._binding NOT NULL,
    added_as      text NOT NULL,
    added_at      timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    added_by      bq_cdc._role,
    filter_by     bq_cdc._role,
    places        jsonb NOT NULL DEFAULT '[]',
    relation      regclass GENERATED ALWAYS AS (bq_cdc._derived(spec, binding, 'relation')::bigint::oid) STORED,
    bound_schema  text GENERATED ALWAYS AS (bq_cdc._derived(spec, binding, 'schema') #>> '{}') STORED,
    bound_name    text GENERATED ALWAYS AS (bq_cdc._derived(spec, binding, 'name') #>> '{}') STORED,
    is_restricted boolean GENERATED ALWAYS AS (bq_cdc._derived(spec, binding, 'is_restricted')::boolean) STORED
);
CREATE INDEX left_out_relation ON bq_cdc.left_out (relation);
COMMENT ON TABLE bq_cdc.left_out IS 'Tables that are not replicated, with what they hid and where they were written';

-- Written and read by extension/src/pg/changes.rs, which relies on these columns and their order.
CREATE TABLE bq_cdc.catalog_changes (
    at         timestamptz NOT NULL,
    relation   bq_cdc._relation NOT NULL,
    other      bq_cdc._relation NOT NULL,
    -- Counts the rows of one relation.
    number     integer NOT NULL,
    attnum     smallint NOT NULL,
    origin     smallint NOT NULL,
    schema     name NOT NULL,
    name       name NOT NULL,
    other_name name NOT NULL,
    -- r: column attnum was renamed from other_name to name.
    -- g: column attnum, called name, is generated from column origin, called other_name.
    -- n: the relation had this schema and name, until it got another. origin is 1 if it then had options that have been replaced since,
    --    and 2 if it was replicated, and has been let go of for its names.
    -- d: it was dropped under this schema and name. origin is 1 once its heirs have been noted.
    -- p: it left other, its parent or an ancestor.
    -- e: it may have rows of a dropped table, to which the options apply that were added as this schema and name.
    -- a: other, which may have or inherit options of its own, became its partition or its child.
    -- c: a call has settled what it hides of that table, which had been attached origin times.
    kind       "char" NOT NULL
) WITH (user_catalog_table = true);
-- It has no key, and a publication of all tables would otherwise refuse its updates and deletes.
ALTER TABLE bq_cdc.catalog_changes REPLICA IDENTITY FULL;
CREATE INDEX catalog_changes_relation ON bq_cdc.catalog_changes (relation);
CREATE INDEX catalog_changes_name ON bq_cdc.catalog_changes (name, kind, at);
COMMENT ON TABLE bq_cdc.catalog_changes IS 'The former names and parents of tables and columns, so that what is hidden stays so';

-- A dump is restored in the order of the tables' names, so the rules come after the options that they must respect.
CREATE TABLE bq_cdc.watched_schemas (
    id        bigserial PRIMARY KEY,
    -- LIKE patterns.
    include   text[] NOT NULL,
    exclude   text[] NOT NULL,
    write_mode text NOT NULL,
    modes     jsonb NOT NULL,
    -- Further arguments of add_table, as users write them.
    options   jsonb NOT NULL,
    -- Later tables are added with this role's rights.
    added_by  bq_cdc._role NOT NULL,
    -- The schema's name as it must be written in SQL. pg_upgrade refuses a column of type regnamespace.
    namespace text NOT NULL,
    -- It also excludes the tables that have had an excluded name since then.
    since     timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    -- The author of its row filter, if that is not the role that made it.
    filter_by bq_cdc._role
);
COMMENT ON TABLE bq_cdc.watched_schemas IS 'The rules for adding tables; set by bq_cdc.add_schema';
COMMENT ON SEQUENCE bq_cdc.watched_schemas_id_seq IS 'Internal: numbers the rules';

-- OIDs mean nothing after a restore or pg_upgrade. So this is not dumped, and counts only on its cluster.
CREATE TABLE bq_cdc.schema_oids (
    rule    bigint PRIMARY KEY REFERENCES bq_cdc.watched_schemas ON DELETE CASCADE,
    cluster bigint NOT NULL,
    schema  oid NOT NULL
);
COMMENT ON TABLE bq_cdc.schema_oids IS 'The schema that each rule names, so that it can follow a rename';

CREATE TABLE bq_cdc.refusals (
    relation    regclass PRIMARY KEY,
    -- The table is tried again as soon as this differs.
    fingerprint text NOT NULL,
    reason      text NOT NULL,
    hint        text
);
COMMENT ON TABLE bq_cdc.refusals IS 'The rows behind bq_cdc.refused_tables';

CREATE TABLE bq_cdc.failed_successions (
    table_id    bigint PRIMARY KEY REFERENCES bq_cdc.sources ON UPDATE CASCADE ON DELETE CASCADE,
    successor   oid NOT NULL,
    -- It is tried again as soon as this differs.
    fingerprint text NOT NULL,
    reason      text NOT NULL,
    hint        text
);
COMMENT ON TABLE bq_cdc.failed_successions IS 'Why the table that has taken a replicated table''s name cannot go on in its place';

-- OIDs mean nothing after a restore or pg_upgrade. So this is not dumped, and counts only on its cluster.
CREATE TABLE bq_cdc.filter_objects (
    relation   oid PRIMARY KEY,
    cluster    bigint NOT NULL,
    expression text NOT NULL,
    -- [{kind, oid, name}]
    objects    jsonb NOT NULL
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.filter_objects IS 'What the names in each row filter mean, so that it can follow a rename';

CREATE TABLE bq_cdc.filter_faults (
    table_id bigint NOT NULL,
    -- As bq_cdc._filter_id gives it.
    filter   integer NOT NULL,
    -- The change that it was called for. Zero in a copy.
    position pg_lsn NOT NULL,
    ordinal  bigint NOT NULL,
    offence  text NOT NULL,
    noted    timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    PRIMARY KEY (table_id, filter, position, ordinal, noted)
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.filter_faults IS 'The row filters that have ended a worker, so that the next one does not call them';

-- Not dumped, since its positions mean nothing elsewhere. The decoder reads it as it does bq_cdc.sources.
CREATE TABLE bq_cdc.arrivals (
    table_id bigint PRIMARY KEY REFERENCES bq_cdc.sources ON UPDATE CASCADE ON DELETE CASCADE,
    -- The transaction that added or moved it, and a position in the WAL between its first write and its commit.
    xid      bigint NOT NULL,
    at       pg_lsn NOT NULL
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.arrivals IS 'Where the commits of each table begin, while a replay can reach back that far';

-- Likewise.
CREATE TABLE bq_cdc.departures (
    id         bigint PRIMARY KEY,
    relation   oid NOT NULL,
    table_name text NOT NULL,
    -- As bq_cdc._place, bq_cdc._intent and bq_cdc._source gave them when it was removed.
    place      jsonb NOT NULL,
    intent     jsonb NOT NULL,
    source     jsonb NOT NULL,
    paused     boolean NOT NULL,
    -- When it was removed, or lost its name.
    ended_at   timestamptz NOT NULL
) WITH (user_catalog_table = true);
COMMENT ON TABLE bq_cdc.departures IS 'Tables that have been removed or moved, until BigQuery has their last changes';

-- A copy of the database runs none of the original's, which may have written there since. It only names them.
CREATE TABLE bq_cdc.errands (
    id         bigint PRIMARY KEY DEFAULT pg_catalog.nextval('bq_cdc.source_tables_id_seq'),
    -- See sidecar/protocol/src/intent.rs.
    kind       text NOT NULL CHECK (kind IN ('delete', 'claim', 'adopt')),
    write_mode text NOT NULL,
    bq_name    text NOT NULL,
    source     text NOT NULL,
    project    text NOT NULL,
    dataset    text NOT NULL,
    -- The table whose data is deleted, and the place that it gets back if that is given up.
    relation   oid,
    place      jsonb
);
COMMENT ON TABLE bq_cdc.errands IS 'Objects in BigQuery that are yet to be deleted, or taken over';

CREATE TABLE bq_cdc.erasure_log (
    id              bigserial PRIMARY KEY,
    -- It is for whichever table is written here, or was once. As bq_cdc._place gives it, without keeps_rows.
    place           jsonb NOT NULL,
    -- The table that its attnums are of, as bq_cdc._attnums_id gives it.
    attnums_of      text NOT NULL,
    requested_at    timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    requested_by    name NOT NULL,
    column_names    text[] NOT NULL,
    key_count       integer NOT NULL,
    -- See sidecar/protocol/src/erasure.rs. NULL once it is confirmed or withdrawn, and empty if a dump lacked it.
    keys            bq_cdc._secret,
    confirmed_at    timestamptz,
    time_travel     interval
);
CREATE INDEX erasure_log_pending ON bq_cdc.erasure_log (id) WHERE keys IS NOT NULL;
COMMENT ON TABLE bq_cdc.erasure_log IS 'The rows behind bq_cdc.erasures';
COMMENT ON SEQUENCE bq_cdc.erasure_log_id_seq IS 'Internal: numbers the erasures';

CREATE TABLE bq_cdc.taken_tables (relation bq_cdc._relation, rule bigint);
ALTER TABLE bq_cdc.taken_tables REPLICA IDENTITY FULL;
COMMENT ON TABLE bq_cdc.taken_tables IS 'Takes what the rules of a dump of release 0.1.0 were done with';
