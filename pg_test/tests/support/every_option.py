"""A database that uses every option of release 0.1.0, and what BigQuery must then hold."""

from support import bag
from support.choosing import hashed

SETUP = """
CREATE ROLE admin; SELECT bq_cdc.grant_admin('admin');
CREATE SCHEMA app; CREATE SCHEMA "Followed Schema"; CREATE TYPE app.region AS ENUM ('eu', 'us');
CREATE FUNCTION app.is_kept(int) RETURNS bool IMMUTABLE LANGUAGE sql RETURN $1 % 5 <> 0;
CREATE TABLE model (id int PRIMARY KEY, gone int, email text, phone text, ssn text, region app.region,
                    updated_at timestamptz NOT NULL DEFAULT now());
CREATE TABLE parted (LIKE model INCLUDING ALL) PARTITION BY RANGE (id);
CREATE TABLE parted_old PARTITION OF parted FOR VALUES FROM (0) TO (3);
CREATE TABLE parted_new PARTITION OF parted FOR VALUES FROM (3) TO (MAXVALUE);
"""
OPTIONS = {
    "masked": """mask => '{"email": "sha256", "phone": "null"}', exclude_columns => '{ssn}'""",
    "listed": """columns => '{id, email}', column_types => '{"id": "STRING"}', bq_name => 'renamed', dataset => 'other'""",
    "filtered": "'append_only', row_filter => $$region = 'eu' AND app.is_kept(id)$$",
    "laid_out": "partition_by => 'month(updated_at)', cluster_by => '{email}', max_staleness => '0'",
    "compacted": "'append_only', compact_every => '1 day', partition_by => 'updated_at', cluster_by => '{id}'",
    "polled": "capture => 'poll', cursor_column => 'updated_at', key => '{id}', every => '1 day', look_back => '1 h'",
    "replaced": "capture => 'full', every => '1 day'",
    "paused": "'append_only'",
}
RULED = ['"Followed Schema".orders', '"Followed Schema".audit_log']
REMOVED = '"Followed Schema".removed'
TABLES = [*OPTIONS, "parted", *RULED]
# What the configuration looks like from outside. It must be the same after an upgrade or a restore.
CONFIGURATION = """SELECT table_name, write_mode, bq_name FROM bq_cdc.tables
                   UNION ALL SELECT schema, options, concat_ws(' ', include, exclude, added_by) FROM bq_cdc.schemas ORDER BY 1"""


def create_tables(stack):
    stack.sql(SETUP)
    for table in [*OPTIONS, *RULED, REMOVED]:
        stack.sql(
            f"CREATE TABLE {table} (LIKE model INCLUDING ALL); ALTER TABLE {table} REPLICA IDENTITY FULL"
        )
    for table in TABLES:
        # A restore then numbers the columns differently.
        stack.sql(f"ALTER TABLE {table} DROP gone")
    write(stack, 1)


def create(stack):
    create_tables(stack)
    stack.sql("GRANT SELECT ON laid_out TO admin; SET ROLE admin")
    stack.sql(f"SELECT bq_cdc.add_table('laid_out', {OPTIONS['laid_out']}); RESET ROLE")
    for table, options in OPTIONS.items():
        stack.sql(f"SELECT bq_cdc.add_table('{table}', {options})")
    stack.sql("SELECT bq_cdc.add_table('parted', keep_detached => true)")
    stack.sql("""SELECT bq_cdc.add_schema('"Followed Schema"', exclude => 'tmp%', modes => '{"%_log": "append_only"}',
                                          max_staleness => '0', compact_every => '1 day')""")
    stack.sql(f"SELECT bq_cdc.remove_table('{REMOVED}')")
    stack.sync()
    stack.sql("SELECT bq_cdc.compact('compacted')")


def write(stack, first):
    """Ten new rows in each table, and a change to the rows before them."""
    for table in TABLES:
        stack.sql(f"""
            UPDATE {table} SET email = 'x' || email, updated_at = now() WHERE id = {first} - 4;
            INSERT INTO {table} (id, email, phone, ssn, region)
            SELECT g, g || '@example.com', 'a phone', 'an ssn', (ARRAY['eu', 'us'])[g % 2 + 1]::app.region
            FROM generate_series({first}, {first} + 9) g""")


def assert_in_step(stack):
    stack.sync()
    for table in TABLES:
        verdict = stack.row("SELECT matches, source_rows FROM bq_cdc.verify(%s)", [table])
        assert verdict["matches"] and verdict["source_rows"] > 0, table
    # Whether the options still apply is more than verify can tell.
    masked = [
        {"id": id, "email": hashed(stack, email), "phone": None}
        for id, email in stack.sql("SELECT id, email FROM masked")
    ]
    assert bag(stack.bq.query("SELECT * EXCEPT (region, updated_at) FROM masked")) == bag(masked)
    assert bag(stack.bq.query("SELECT * FROM other.renamed")) == bag(
        stack.rows("SELECT id::text, email FROM listed")
    )
    kept = stack.rows("SELECT id FROM filtered WHERE id % 2 = 0 AND id % 5 <> 0")
    assert bag(stack.bq.query("SELECT id FROM filtered_current")) == bag(kept)


def assert_goes_on(stack, first):
    """New rows arrive, the rule still adds tables, and both it and the filter follow a rename."""
    write(stack, first)
    stack.sql("""
        ALTER SCHEMA app RENAME TO moved; ALTER SCHEMA "Followed Schema" RENAME TO followed;
        CREATE TABLE followed.later (id int PRIMARY KEY); CREATE TABLE followed.tmp (id int PRIMARY KEY)""")
    stack.sql(f"INSERT INTO filtered (id, region) VALUES ({first} + 101, 'eu')")
    stack.sync()
    stack.sql('ALTER SCHEMA moved RENAME TO app; ALTER SCHEMA followed RENAME TO "Followed Schema"')
    assert_in_step(stack)
    assert stack.value("SELECT count(*) FROM bq_cdc.tables") == len(TABLES) + 1
    stack.sql(
        "SET ROLE admin; SELECT bq_cdc.pause('laid_out'), bq_cdc.resume('laid_out'); TABLE bq_cdc.status; RESET ROLE"
    )
