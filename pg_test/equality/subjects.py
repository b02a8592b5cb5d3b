"""The tables of a run."""

from dataclasses import dataclass

from harness.stack import Stack

KEYS = 40
PARTITION_KEYS = 10
FILTER_FUNCTION = (
    "CREATE OR REPLACE FUNCTION wanted(id bigint) RETURNS bool LANGUAGE sql IMMUTABLE AS 'SELECT id % {} > 0'"
)


@dataclass(frozen=True)
class Subject:
    name: str
    # Arguments of `add_table`.
    options: str
    has_key: bool = True
    is_partitioned: bool = False
    row_filter: str = "true"

    @property
    def is_history(self) -> bool:
        return "append_only" in self.options

    @property
    def is_polled(self) -> bool:
        return "capture" in self.options

    @property
    def suffix(self) -> str:
        """Of the object in BigQuery that shows its present rows."""
        return "_current" if self.is_history else ""

    def create(self, stack: Stack) -> None:
        name, key = self.name, "PRIMARY KEY" if self.has_key else ""
        stack.sql(f"""CREATE TYPE {name}_mood AS ENUM ('calm', 'glad');
                      CREATE TABLE {name} (id int {key}, day date, updated_at timestamptz DEFAULT now(), c0 text)
                      {"PARTITION BY RANGE (id)" if self.is_partitioned else ""}""")
        if not self.has_key:
            stack.sql(f"ALTER TABLE {name} REPLICA IDENTITY FULL")
        for first in range(0, KEYS, PARTITION_KEYS) if self.is_partitioned else []:
            stack.sql(f"CREATE TABLE {name}_{first} PARTITION OF {name} {bounds(first)}")
            if not self.has_key:
                stack.sql(f"ALTER TABLE {name}_{first} REPLICA IDENTITY FULL")
        stack.sql(f"INSERT INTO {name} SELECT g, current_date FROM generate_series(0, {KEYS - 1}, 3) g")
        stack.sql(f"SELECT bq_cdc.add_table('{name}', {self.options}, row_filter => '{self.row_filter}')")
        # What the options ask for, in the oracle's terms. A step that changes them changes this too.
        stack.sql("CREATE TABLE IF NOT EXISTS expected (name text, columns text, row_filter text)")
        stack.sql("INSERT INTO expected VALUES (%s, '*', %s)", [name, self.row_filter])


def bounds(first: int) -> str:
    return f"FOR VALUES FROM ({first}) TO ({first + PARTITION_KEYS})"


HISTORY = "write_mode => 'append_only'"
POLLED = "capture => 'poll', cursor_column => 'updated_at', every => '1 s', reconcile_every => '15 s'"
# Those without partitions may get children.
SUBJECTS = [
    Subject("mirror", "write_mode => 'current_state'", row_filter="wanted(id)"),
    Subject("dated", "partition_by => 'year(day)', types => 'native'", is_partitioned=True),
    Subject("history", HISTORY, is_partitioned=True, row_filter="wanted(id)"),
    Subject("soft", f"{HISTORY}, deletes => 'soft', types => 'native'", is_partitioned=True),
    Subject("keyless", HISTORY, has_key=False),
    Subject("keyless_parts", HISTORY, has_key=False, is_partitioned=True),
    Subject("parent_history", HISTORY),
    Subject("polled", POLLED, is_partitioned=True),
    Subject("parent_polled", POLLED),
]
