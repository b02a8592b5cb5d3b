"""The steps. Each gives the statements of one transaction, or nothing if it does not suit the table."""

import json
from collections.abc import Callable
from random import Random

import psycopg

from canary import oracle
from canary.world import ADMIN, EXCLUDED, Table, World

Step = Callable[[World, Random, Table], str | None]
STEPS: dict[Step, int] = {}
MODES = ["current_state", "current_state", "append_only"]
TREATMENTS = ["sha256", "null", "exclude"]
# Postgres lets a cascade take a generated column from a partition whose parent has it as a plain one, and then fails on both.
REQUIRE_INHERITED_COLUMNS = """DO $$ BEGIN IF EXISTS (
    SELECT FROM pg_inherits JOIN pg_attribute a ON attrelid = inhparent AND attnum > 0 AND NOT attisdropped
    WHERE NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = inhrelid AND attname = a.attname)
) THEN RAISE 'a child would lack a column'; END IF; END $$"""


def step(weight: int) -> Callable[[Step], Step]:
    def register(function: Step) -> Step:
        STEPS[function] = weight
        return function

    return register


def found_family(world: World, random: Random, family: str) -> str:
    """Its first table is added in the transaction that creates it."""
    name, secrets = world.new_name(family), [f"{family}_{word}" for word in ("email", "ssn", "pin")]
    marked = "".join(f", {column} text DEFAULT public.mark('{column}')" for column in secrets)
    create = (
        f"CREATE TABLE {name} (id bigint, zone smallint, note varchar{marked}, n int, PRIMARY KEY (id, zone))"
    )
    if random.random() < 0.4:
        create += (
            f" PARTITION BY RANGE (id); CREATE TABLE {world.new_name(family)} PARTITION OF {name} DEFAULT"
        )
    if family == EXCLUDED:
        return create
    hide = {"%token%": random.choice(TREATMENTS)}
    hiding = random.choice(
        [
            f"mask => '{json.dumps({secrets[0]: 'sha256', secrets[1]: 'null'})}', exclude_columns => '{{{secrets[2]}}}'",
            "columns => '{id, zone, note, n}'",
            "",
        ]
    )
    if not hiding:
        hide |= {column.upper(): random.choice(TREATMENTS) for column in secrets}
    if (chance := random.random()) < 0.02:
        capture = "capture => 'poll', every => '1 s', cursor_column => 'n', send_filtered_keys => true"
    elif chance < 0.07:
        # The key has the mark of a filtered row.
        capture = "capture => 'poll', every => '1 s', cursor_column => 'n', key => '{id, zone, note}'"
    elif chance < 0.15:
        capture = "capture => 'full', every => '1 s'"
    else:
        capture = f"write_mode => '{random.choice(MODES)}'"
    options = filter(None, [capture, hiding, f"hide => '{json.dumps(hide)}'", "row_filter => 'zone <> 13'"])
    return f"{create}; SELECT bq_cdc.add_table('{name}', {', '.join(options)})"


def the(table: Table, type_name: str) -> str:
    return table.of_type(type_name)[0]


def secret(random: Random, table: Table) -> str:
    return random.choice(table.of_type("text") or ["none"])


def new_rows(table: Table) -> str:
    columns = ", ".join(the(table, name) for name in ("bigint", "smallint", "character varying"))
    filtered = "" if table.is_backup else f", (nextval('ids'), 13, public.mark('{table.family}_row'))"
    return f"INSERT INTO {table.name} ({columns}) VALUES (nextval('ids'), 1, 'witness'){filtered}"


def is_replicated(world: World, table: Table) -> bool:
    """A dropped table is listed under its name too, with an error."""
    return bool(world.rows(f"SELECT FROM bq_cdc._tables WHERE table_name = '{table.name}' AND NOT dropped"))


def forgets_renames(world: World, table: Table) -> bool:
    """A dump has no former names or origins of the columns of a table that has not been added."""
    return world.has_restores and not is_replicated(world, table)


@step(14)
def insert(world: World, random: Random, table: Table) -> str:
    return new_rows(table)


@step(4)
def update(world: World, random: Random, table: Table) -> str:
    key = the(table, "bigint")
    return random.choice(
        [
            f"UPDATE {table.name} SET {key} = nextval('ids') WHERE {key} % 3 = 0",
            f"DELETE FROM {table.name} WHERE {key} % 4 = 0",
        ]
    )


@step(6)
def rename_column(world: World, random: Random, table: Table) -> str | None:
    if forgets_renames(world, table):
        return None
    column, _ = random.choice(table.columns)
    return f"ALTER TABLE {table.name} RENAME {column} TO {world.new_name('c')}"


@step(2)
def swap_columns(world: World, random: Random, table: Table) -> str | None:
    if forgets_renames(world, table):
        return None
    one, other, spare = (
        secret(random, table),
        random.choice([secret(random, table), the(table, "integer")]),
        world.new_name("c"),
    )
    renames = [(one, spare), (other, one), (spare, other)]
    return "; ".join(f"ALTER TABLE {table.name} RENAME {old} TO {new}" for old, new in renames)


@step(4)
def add_column(world: World, random: Random, table: Table) -> str | None:
    name, alter = world.new_name("c"), f"ALTER TABLE {table.name}"
    token = f"{alter} ADD {name}_Token text DEFAULT public.mark('{table.family}_{name}')"
    generated = f"{alter} ADD {name} text GENERATED ALWAYS AS (lower({secret(random, table)})) STORED"
    choices = [f"{alter} REPLICA IDENTITY FULL"]
    if not forgets_renames(world, table):
        choices += [generated, f"{generated}; {alter} ALTER {name} DROP EXPRESSION"]
    if not table.is_backup:
        choices.append(token)
        if not forgets_renames(world, table):
            choices.append(f"{token}; {alter} RENAME {name}_Token TO {name}")
    return random.choice(choices)


@step(2)
def drop_column(world: World, random: Random, table: Table) -> str | None:
    column = secret(random, table)
    drop = f"ALTER TABLE {table.name} DROP {column} CASCADE; {REQUIRE_INHERITED_COLUMNS}"
    return drop if len(table.of_type("text")) > 2 else None


@step(3)
def rename_table(world: World, random: Random, table: Table) -> str:
    return f"ALTER TABLE {table.name} " + random.choice(
        [f"RENAME TO {world.new_name(table.family)}", "SET SCHEMA archive", "SET SCHEMA public"]
    )


def copy_of(table: Table, name: str, condition: str = "true") -> str:
    """Its generated columns become plain ones."""
    return f"""CREATE TABLE {name} (LIKE {table.name} INCLUDING DEFAULTS INCLUDING INDEXES);
               INSERT INTO {name} SELECT * FROM ONLY {table.name} WHERE {condition}"""


@step(4)
def rebuild(world: World, random: Random, table: Table) -> str | None:
    if table.has_relatives or table.is_backup or table.kind == "p":
        return None
    new = world.new_name(table.family)
    name = f"{table.name.removesuffix(table.bare_name)}{new}"
    statements = [copy_of(table, name)]
    if random.random() < 0.3:
        statements.append(f"ALTER TABLE {name} RENAME {secret(random, table)} TO {world.new_name('c')}")
    swap = f"ALTER TABLE {table.name} RENAME TO {world.new_name(table.family)}"
    statements.append(random.choice([f"DROP TABLE {table.name} CASCADE"] * 2 + [swap]))
    return "; ".join([*statements, f"ALTER TABLE {name} RENAME TO {table.bare_name}"])


@step(2)
def back_up(world: World, random: Random, table: Table) -> str | None:
    """No rule can know that the rows of a copy are filtered or excluded, so a backup has none of those."""
    if table.family == EXCLUDED or not is_replicated(world, table):
        return None
    name = table.name.removesuffix(table.bare_name) + world.new_name(table.family)
    return f"{copy_of(table, name, the(table, 'smallint') + ' <> 13')}; COMMENT ON TABLE {name} IS 'backup'"


def partition_of(parent: Table, name: str) -> str:
    comment = f"; COMMENT ON TABLE {name} IS 'backup'" if parent.is_backup else ""
    return f"CREATE TABLE {name} PARTITION OF {parent.name} DEFAULT{comment}"


@step(2)
def add_child(world: World, random: Random, table: Table) -> str | None:
    name, key = world.new_name(table.family), f"{the(table, 'bigint')}, {the(table, 'smallint')}"
    if table.kind == "p":
        return partition_of(table, name)
    return None if table.is_backup else f"CREATE TABLE {name} (PRIMARY KEY ({key})) INHERITS ({table.name})"


@step(3)
def leave_parent(world: World, random: Random, table: Table) -> str | None:
    for (parent,) in world.rows(
        f"SELECT inhparent::regclass::text FROM pg_inherits WHERE inhrelid = '{table.name}'::regclass"
    ):
        if table.is_partition:
            (former,) = (other for other in world.tables() if other.name == parent)
            successor = partition_of(former, world.new_name(table.family))
            return f"ALTER TABLE {parent} DETACH PARTITION {table.name}; {successor}"
        return f"ALTER TABLE {table.name} NO INHERIT {parent}"
    return None


@step(1)
def archive(world: World, random: Random, table: Table) -> str | None:
    """Makes it the partition of a table that hides nothing, and that gets no marks but from it."""
    inherits = table.has_relatives and table.kind != "p"
    if table.is_partition or inherits or table.is_backup or table.family == EXCLUDED:
        return None
    name = world.new_name(table.family)
    return f"""
        CREATE TABLE {name} (LIKE {table.name} INCLUDING INDEXES) PARTITION BY RANGE ({the(table, "bigint")});
        COMMENT ON TABLE {name} IS 'backup'; SELECT bq_cdc.add_table('{name}', '{random.choice(MODES)}');
        ALTER TABLE {name} ATTACH PARTITION {table.name} DEFAULT"""


@step(2)
def create_view(world: World, random: Random, table: Table) -> str:
    shown = random.choice(
        [
            "*",
            f"{secret(random, table)} AS shown",
            "to_json(t)::text AS shown",
            the(table, "character varying"),
        ]
    )
    schema = table.name.removesuffix(table.bare_name)
    return f"CREATE VIEW {schema}{world.new_name('v')} AS SELECT {shown} FROM {table.name} t"


@step(2)
def drop(world: World, random: Random, table: Table) -> str | None:
    relatives = [other for other in world.tables() if other.family == table.family]
    return f"DROP TABLE {table.name} CASCADE" if len(relatives) > 2 and table.kind != "p" else None


def old_rows(random: Random) -> str:
    return random.choice(["", ", old_rows => 'keep'", ", old_rows => 'delete'"])


@step(6)
def alter(world: World, random: Random, table: Table) -> str:
    column = random.choice([secret(random, table), the(table, "integer")])
    option = random.choice(
        [
            f"exclude_columns => '{{{column}}}'",
            f"mask => '{json.dumps({column: random.choice(TREATMENTS[:2])})}'",
            f"hide => '{json.dumps({column: 'null'})}'",
            *(f"{name} => '{{}}'" for name in ("mask", "exclude_columns", "hide")),
            f"bq_name => '{world.new_name('moved')}'",
            "reset => '{bq_name, max_staleness}'",
        ]
    )
    return f"SELECT bq_cdc.alter_table('{table.name}', {option}{old_rows(random)})"


@step(1)
def reveal(world: World, random: Random, table: Table) -> str | None:
    column = secret(random, table)
    if table.family == EXCLUDED or not table.of_type("text") or random.random() < 0.6:
        return None
    # The marks that the column has, and those that it can get from its default or its expression.
    world.connection.execute(b"BEGIN")
    try:
        # A partition can have other defaults than its parent.
        family = [
            name for (name,) in world.rows(f"SELECT relid::text FROM pg_partition_tree('{table.name}')")
        ]
        for part in [other for other in world.tables() if other.name in [table.name, *family]]:
            world.connection.execute(new_rows(part).encode())
        world.revealed |= oracle.marks(repr(world.rows(f"SELECT {column} FROM {table.name}")))
    except psycopg.errors.CheckViolation:
        # It has no partition for the rows.
        return None
    finally:
        world.connection.execute(b"ROLLBACK")
    return f"SELECT bq_cdc.alter_table('{table.name}', reveal => '{{{column}}}')"


@step(4)
def remove_or_add(world: World, random: Random, table: Table) -> str:
    """Naming an excluded table, or a backup that no rule has looked at, would be to reveal it."""
    remove = f"SELECT bq_cdc.remove_table('{table.name}', drop_data => {random.random() < 0.5})"
    add = f"SELECT bq_cdc.add_table('{table.name}', '{random.choice(MODES)}'{old_rows(random)})"
    choices = [remove, f"{remove}; {add}"]
    if table.family != EXCLUDED and not table.is_backup:
        choices += [add, add, f"SET LOCAL ROLE {ADMIN}; {add}", f"SELECT bq_cdc.plan('{table.name}')"]
    return random.choice(choices)


@step(2)
def operate(world: World, random: Random, table: Table) -> str:
    return "SELECT bq_cdc." + random.choice(
        [f"resync('{table.name}')", f"pause('{table.name}')", "resume()", "resume()"]
    )


@step(5)
def follow(world: World, random: Random, table: Table) -> str:
    schema = random.choice(["public", "public", "archive"])
    return "SELECT bq_cdc." + random.choice(
        [
            *[f"add_schema('{schema}')"] * 3,
            f"add_schema('{schema}', exclude => '{EXCLUDED.upper()}%')",
            f"add_schema('{schema}', '{table.family}%', write_mode => '{random.choice(MODES)}')",
            f"add_schema('{schema}', 'v%', capture => 'full')",
            f"remove_schema('{schema}', keep_tables => {random.random() < 0.8})",
        ]
    )


@step(6)
def paste_hint(world: World, random: Random, table: Table) -> str | None:
    for (hint,) in world.rows("SELECT hint FROM bq_cdc.problems WHERE hint IS NOT NULL"):
        world.overhear("a hint", hint)
    return world.hints.pop(random.randrange(len(world.hints))) if world.hints else None


@step(2)
def apply_config(world: World, random: Random, table: Table) -> str | None:
    """An earlier document, in which one table may have lost an option. It names nothing to reveal."""
    document, world.document = world.document, world.rows("SELECT bq_cdc.export_config()")[0][0]
    if document is None:
        return None
    names = {
        name for (name,) in world.rows("SELECT relnamespace::regnamespace || '.' || relname FROM pg_class")
    }
    document["tables"] = [entry for entry in document["tables"] if entry["table"] in names]
    document["left_out"] = [name for name in document["left_out"] if name in names]
    for entry in document["tables"]:
        entry.pop("reveal", None)
        entry["old_rows"] = "keep"
    if document["tables"] and random.random() < 0.5:
        random.choice(document["tables"]).pop(
            random.choice(["mask", "hide", "columns", "exclude_columns", "row_filter"]), None
        )
    return f"SELECT bq_cdc.apply_config($config${json.dumps(document)}$config$)"
