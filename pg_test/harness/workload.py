"""The benchmark's table, and the check that all of it has arrived."""

import hashlib
from collections.abc import Collection

from harness.stack import Stack

ROWS_PER_TRANSACTION = 1000
SYNC_TIMEOUT_S = 3600

# Autovacuum would start in the middle of a measurement.
CREATE = """
CREATE TABLE orders (id bigint PRIMARY KEY, customer int, status text, amount numeric(12,2), qty int,
                     price float8, created timestamptz, updated timestamptz, ref uuid, note text)
WITH (autovacuum_enabled = false)"""

INSERT = """
INSERT INTO orders
SELECT g, g % 100000, (ARRAY['new', 'paid', 'shipped'])[g % 3 + 1], (g % 100000) / 100.0, g % 10, g * 0.37,
       now(), now(), md5(g::text)::uuid, repeat(md5(g::text), 3)
FROM generate_series({first}, {last}) g"""

# Each column, and how Postgres writes it as the emulator's digest does. None of them is ever NULL.
DIGESTED = {
    "id": "id",
    "customer": "customer",
    "status": "status",
    "amount": "trim_scale(amount)",
    "qty": "qty",
    "price": "price",
    "created": "(extract(epoch FROM created) * 1000000)::bigint",
    "updated": "(extract(epoch FROM updated) * 1000000)::bigint",
    "ref": "ref",
    "note": "note",
}

Digest = tuple[int, int]


class Mismatch(Exception):
    """BigQuery does not hold what Postgres holds."""


def write(stack: Stack, rows: int) -> None:
    for first in range(1, rows + 1, ROWS_PER_TRANSACTION):
        stack.sql(INSERT.format(first=first, last=min(first + ROWS_PER_TRANSACTION - 1, rows)))


def source_digest(stack: Stack, source: str = "orders", cells: Collection[str] = DIGESTED.values()) -> Digest:
    """`source` is what follows FROM."""
    row_hash = f"('x' || left(md5(concat_ws('|', {', '.join(cells)})), 16))::bit(64)::bigint"
    count, total = stack.sql(f"SELECT count(*), coalesce(sum({row_hash}), 0) FROM {source}")[0]
    return count, int(total)


def is_equal(found: Digest, expected: Digest, width: int = len(DIGESTED)) -> bool:
    """Of digests over so many columns. A history also has the marker of its copy, in which all are NULL."""
    marker = hashlib.md5("|".join([r"\N"] * width).encode()).digest()[:8]
    return found in (expected, (expected[0] + 1, expected[1] + int.from_bytes(marker, signed=True)))


def verify(stack: Stack, source: Digest) -> None:
    if stack.emulator is None:
        raise RuntimeError("only the emulator has a digest")
    table = stack.table("orders")
    name = f"{stack.bq.project}.{stack.bq.dataset}.{table['bq_table']}"
    found = stack.emulator.digest(name, list(DIGESTED))
    if not is_equal(found, source):
        raise Mismatch(f"{name} has the count and checksum {found}, but its source has {source}")
