"""The guard for upgrades: replicate with one build, change to another, and go on without a new copy."""

from pathlib import Path

from harness.installation import Installation
from harness.stack import Stack
from harness.wait import until
from support import add_pair, assert_pair_in_step, events, generations, on_pair
from support.faults import unacknowledged

# Every object of the extension, as one line of text each.
SCHEMA = """
WITH class AS (SELECT * FROM pg_class WHERE relnamespace = 'bq_cdc'::regnamespace)
SELECT concat_ws(' ', pg_describe_object(classid, objid, 0),
                 (SELECT description FROM pg_description WHERE (classoid, objoid, objsubid) = (classid, objid, 0)))
FROM pg_depend WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'bq_cdc')
UNION ALL
SELECT concat_ws(' ', pg_get_functiondef(oid), proacl) FROM pg_proc WHERE pronamespace = 'bq_cdc'::regnamespace
UNION ALL
SELECT concat_ws(' ', oid::regclass, coalesce(relacl, acldefault('r', relowner)), reloptions, relreplident,
                 pg_get_viewdef(oid), pg_get_indexdef(oid)) FROM class
UNION ALL
SELECT concat_ws(' ', attrelid::regclass, rank() OVER (PARTITION BY attrelid ORDER BY attnum), attname,
                 format_type(atttypid, atttypmod), attcollation::regcollation, attnotnull, pg_get_expr(adbin, adrelid))
FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
WHERE attrelid IN (SELECT oid FROM class) AND attnum > 0 AND NOT attisdropped
UNION ALL
SELECT concat_ws(' ', conrelid::regclass, pg_get_constraintdef(oid)) FROM pg_constraint
WHERE connamespace = 'bq_cdc'::regnamespace
UNION ALL
SELECT concat_ws(' ', pg_get_triggerdef(oid), tgenabled) FROM pg_trigger
WHERE tgrelid IN (SELECT oid FROM class) AND NOT tgisinternal
UNION ALL
SELECT concat_ws(' ', 'dumped', dumped::regclass, condition)
FROM pg_extension, unnest(extconfig, extcondition) AS d (dumped, condition) WHERE extname = 'bq_cdc'
UNION ALL
SELECT concat_ws(' ', evtname, evtevent, evtfoid::regproc, evtenabled, evttags) FROM pg_event_trigger
UNION ALL
SELECT concat_ws(' ', pg_describe_object(classoid, objoid, objsubid), 'first granted', entry)
FROM pg_init_privs, unnest(initprivs) entry WHERE privtype = 'e' AND entry::text !~ '^postgres='
UNION ALL
SELECT concat_ws(' ', 'schema', entry) FROM pg_namespace, unnest(nspacl) entry WHERE nspname = 'bq_cdc'
UNION ALL
SELECT concat_ws(' ', oid::regtype, typacl) FROM pg_type WHERE typnamespace = 'bq_cdc'::regnamespace
UNION ALL
SELECT 'version ' || extversion FROM pg_extension WHERE extname = 'bq_cdc'
"""


def use_extension(stack: Stack, checkout: Path) -> None:
    stack.pg.stop()
    stack.pg.bin_dir = Installation(checkout).bin_dir
    stack.pg.start()


def use_sidecar(stack: Stack, checkout: Path) -> None:
    stack.sidecar.kill()
    stack.sidecar.binary = checkout / "target" / "release" / "bq-cdc-sidecar"
    stack.sidecar.start()


ORDERS = {"extension_first": [use_extension, use_sidecar], "sidecar_first": [use_sidecar, use_extension]}


def install(stack: Stack, checkout: Path) -> None:
    use_extension(stack, checkout)
    use_sidecar(stack, checkout)
    stack.sql("CREATE EXTENSION bq_cdc")
    stack.sql("SELECT bq_cdc.set_destination(%s, %s)", [stack.bq.project, stack.bq.dataset])


def assert_upgrades(stack: Stack, old: Path, new: Path, order: str) -> None:
    """`stack` has neither extension nor sidecar yet, and the two checkouts are built."""
    install(stack, old)
    add_pair(stack, "CREATE TABLE {t} (id serial PRIMARY KEY, v text); INSERT INTO {t} (v) VALUES ('copied')")
    on_pair(stack, "ALTER TABLE {t} ADD added int; INSERT INTO {t} (v) VALUES ('streamed')")
    stack.sync()
    # The new build must also finish what the old one left half done.
    with unacknowledged(stack):
        stack.sql("INSERT INTO history (v) VALUES ('unacknowledged')")

    def has_settled() -> bool:
        """Two builds either work together or refuse each other."""
        error = stack.status()["last_error"] or ""
        refuse = "protocol version" in error or "this database's SQL objects" in error
        return refuse or bool(stack.value("SELECT bq_cdc.wait_for_sync('0.2 s')"))

    for step in ORDERS[order]:
        step(stack, new)
        on_pair(stack, "UPDATE {t} SET v = v || '+'; INSERT INTO {t} (v) VALUES ('between')")
        until(has_settled, "the extension and the sidecar to meet")

    stack.sql("ALTER EXTENSION bq_cdc UPDATE")
    # It reads the stored state anew.
    use_sidecar(stack, new)
    on_pair(stack, "DELETE FROM {t} WHERE id = 1; INSERT INTO {t} (v) VALUES ('after')")
    assert_pair_in_step(stack)
    assert (generations(stack), events(stack, "gap")) == ([0, 0], []), "the tables were copied again"
    assert_schema_is_fresh(stack)


def assert_schema_is_fresh(stack: Stack, setup: str = "") -> None:
    stack.sql("CREATE DATABASE fresh")
    with stack.pg.connect("fresh") as fresh:
        fresh.execute(f"CREATE EXTENSION bq_cdc; {setup}")
        differences = set(fresh.execute(SCHEMA)) ^ set(stack.sql(SCHEMA))
    assert not differences, f"the upgraded schema is not that of a fresh installation: {differences}"
