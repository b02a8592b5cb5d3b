"""What the oracle knows of the source: tables, and the transactions that changed them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# A row's cells that are not NULL, so a row reads the same before and after an ADD COLUMN.
Image = tuple[tuple[str, Any], ...]

# Only a row with this note may ever be refused by BigQuery.
REFUSABLE = "refusable"


def image(row: Mapping[str, Any]) -> Image:
    cells = ((name, value) for name, value in row.items() if not name.startswith("_etl_"))
    return tuple(sorted(cell for cell in cells if cell[1] is not None))


@dataclass(frozen=True)
class Table:
    name: str
    is_history: bool
    keyed: bool = True
    full_identity: bool = False

    def key(self, row: Image) -> Image:
        return tuple(cell for cell in row if self.keyed and cell[0] == "id")


@dataclass(frozen=True)
class Change:
    operation: str
    old: Image | None = None
    new: Image | None = None


@dataclass(frozen=True)
class Snapshot:
    xmax: int = 0
    running: frozenset[int] = frozenset()

    def sees(self, xid: int) -> bool:
        return xid < self.xmax and xid not in self.running


@dataclass
class Transaction:
    """A committed transaction's changes to one table, and what it could see when it made the last."""

    xid: int
    commit_lsn: int
    changes: list[Change] = field(default_factory=list)
    snapshot: Snapshot = field(default_factory=Snapshot)

    def __str__(self) -> str:
        return f"transaction {self.xid} (commit {self.commit_lsn:016x})"
