"""Compares what BigQuery holds with what the source committed. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from chaos.model import REFUSABLE, Image, Table, Transaction, image

Row = Mapping[str, Any]
SHOWN = 3


@dataclass
class Verdict:
    differences: list[str] = field(default_factory=list)
    compared: Counter[str] = field(default_factory=Counter)


def replay(transactions: Iterable[Transaction]) -> Counter[Image]:
    rows: Counter[Image] = Counter()
    for transaction in transactions:
        for change in transaction.changes:
            if change.operation == "TRUNCATE":
                rows.clear()
            if change.old is not None:
                rows[change.old] -= 1
            if change.new is not None:
                rows[change.new] += 1
    return rows


def check_rows(
    table: Table, expected: Counter[Image], rows: Sequence[Row], partial: bool = False
) -> list[str]:
    """Compares a mirror or a copy with the rows that it should hold, or with `partial` some of them."""
    found = Counter(image(row) for row in rows if not _is_placeholder(row))
    missing, extra = expected - found, found - expected
    for row in filter(_is_placeholder, rows):
        refused = next((wanted for wanted in +missing if _stands_for(table, row, wanted)), None)
        if refused is None:
            extra[image(row)] += 1
        else:
            missing[refused] -= 1
    wrong = {"missing": Counter() if partial else +missing, "extra": extra}
    return [
        f"{bag.total()} rows are {how}, such as {[dict(row) for row in list(bag)[:SHOWN]]}"
        for how, bag in wrong.items()
        if bag
    ]


def check_history(
    table: Table, transactions: Sequence[Transaction], rows: Sequence[Row], newest: int
) -> Verdict:
    """`transactions` are in commit order. The copy of generation `newest` must be complete."""
    verdict = Verdict()
    copies: dict[int, list[Row]] = defaultdict(list)
    commits: dict[int, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["_etl_change_sequence_number"]):
        if row["_etl_sort_keys"][2].startswith("copy/"):
            copies[_generation(row)].append(row)
        else:
            commits[int(row["_etl_change_sequence_number"][:16], 16)].append(row)

    repeated = [uuid for uuid, count in Counter(row["_etl_uuid"] for row in rows).items() if count > 1]
    if repeated:
        verdict.differences.append(f"{len(repeated)} rows were written twice, such as {repeated[:SHOWN]}")
    for lsn in sorted(commits.keys() - {transaction.commit_lsn for transaction in transactions}):
        verdict.differences.append(f"nothing was committed at {lsn:016x}, but there is {commits[lsn][0]}")

    # A transaction without rows claims to be in the first copy. The cuts and the copies test that claim.
    generations: dict[int, int] = {}
    for transaction in transactions:
        if found := commits.get(transaction.commit_lsn):
            verdict.differences += _check_transaction(table, transaction, found)
            verdict.compared["history changes"] += len(found)
            generations[transaction.xid] = _generation(found[0])

    for generation in sorted({0, newest, *copies, *generations.values()}):
        before = [each for each in transactions if generations.get(each.xid, -1) < generation]
        after = [each for each in transactions if generations.get(each.xid, -1) >= generation]
        copy = copies[generation]
        complete = generation == newest or any(row["_etl_copy_complete"] for row in copy)
        differences = [*_check_cut(before, after), *_check_copy(table, before, copy, complete)]
        verdict.differences += [f"generation {generation}: {difference}" for difference in differences]
        verdict.compared["complete copies" if complete else "abandoned copies"] += 1
        verdict.compared["copied rows"] += sum(row["_etl_change_type"] != "RESYNC" for row in copy)
    verdict.compared["placeholders"] += sum(map(_is_placeholder, rows))
    return verdict


def _generation(row: Row) -> int:
    return int(row["_etl_sort_keys"][0], 16)


def _is_placeholder(row: Row) -> bool:
    return "refused" in str(row.get("_etl_exact"))


def _stands_for(table: Table, row: Row, wanted: Image) -> bool:
    if _is_placeholder(row):
        return ("note", REFUSABLE) in wanted and image(row) == table.key(wanted)
    return image(row) == wanted


def _expected_rows(table: Table, transaction: Transaction) -> Iterator[tuple[str, Image]]:
    for change in transaction.changes:
        old, new = change.old or (), change.new or ()
        logged = old if table.full_identity else table.key(old)
        if change.operation == "UPDATE":
            if table.full_identity or table.key(old) != table.key(new):
                yield "UPDATE-DELETE", logged
            yield "UPDATE-INSERT", new
        else:
            yield change.operation, new or logged


def _check_transaction(table: Table, transaction: Transaction, rows: Sequence[Row]) -> Iterator[str]:
    if len(generations := {_generation(row) for row in rows}) > 1:
        yield f"{transaction} is spread over the generations {sorted(generations)}"
    if sorted(rows, key=lambda row: row["_etl_sort_keys"]) != list(rows):
        yield f"{transaction} has one order by sort keys and another by sequence number"
    expected = list(_expected_rows(table, transaction))
    for index, (wanted, row) in enumerate(zip_longest(expected, rows)):
        if not (
            wanted and row and row["_etl_change_type"] == wanted[0] and _stands_for(table, row, wanted[1])
        ):
            found = row and (row["_etl_change_type"], image(row), row["_etl_change_sequence_number"])
            yield (
                f"{transaction} has {len(rows)} rows for {len(expected)}, "
                f"and row {index} is {found} instead of {wanted}"
            )
            return


def _check_cut(before: Sequence[Transaction], after: Sequence[Transaction]) -> Iterator[str]:
    """A snapshot that contains a transaction contains all that this one could see."""
    for inside in reversed(before):
        for outside in after:
            if outside.commit_lsn > inside.commit_lsn:
                break
            if inside.snapshot.sees(outside.xid):
                yield f"{inside} is lost or too early: it saw {outside}, which follows the copy"
                return


def _check_copy(
    table: Table, before: Sequence[Transaction], rows: Sequence[Row], complete: bool
) -> Iterator[str]:
    copied = [row for row in rows if row["_etl_change_type"] == "INSERT"]
    markers = [row for row in rows if row["_etl_change_type"] == "RESYNC"]
    marked = [row for row in rows if row["_etl_copy_complete"]]
    if len(copied) + len(markers) != len(rows):
        yield "its copy has rows that are neither INSERT nor RESYNC"
    if len(markers) != complete or marked != markers:
        yield f"its copy has {len(markers)} RESYNC rows, and {len(marked)} that mark it as complete"
    for difference in check_rows(table, replay(before), copied, partial=not complete):
        yield f"in its {'complete' if complete else 'abandoned'} copy, {difference}"
