"""Probes of default streams and of the tables that take upserts."""

from functools import partial
from time import monotonic

from harness.write_api import Proto
from probes.answer import Answer, Finding, attempt
from probes.dataset import ID, KEYED
from probes.scratch import Scratch
from probes.writer import CHANGE, PLAIN, append, upsert

# As FIRST_SHARED_SILENCE in sidecar/core/src/delivery/sender.rs.
FIRST_SHARED_SILENCE_S = 10
TEXT = {"name": "v", "type": "STRING"}
WITH_TEXT = Proto(id="int64", v="string")


def missing_table(scratch: Scratch) -> Finding:
    answer = attempt(lambda: scratch.writer.get(scratch.default_stream))
    # check() takes only these two for a Write API that works.
    is_vague = answer.code == "PERMISSION_DENIED" and "or it may not exist" in answer.message
    return Finding(str(answer), answer.ok or answer.code == "NOT_FOUND" or is_vague, answer.message)


def _is_mismatch(answer: Answer) -> bool:
    return answer.reason == "SCHEMA_MISMATCH_EXTRA_FIELDS" or (
        answer.code == "INVALID_ARGUMENT" and "more fields than BigQuery schema" in answer.message
    )


def new_column(scratch: Scratch) -> Finding:
    scratch.dataset.insert(scratch.table, ID)
    scratch.writer.start(scratch.table, PLAIN, {"id": 0})
    scratch.dataset.patch(scratch.table, schema={"fields": [ID, TEXT]})
    started = monotonic()
    answer = scratch.waiting.poll(
        lambda: attempt(
            lambda: scratch.writer.write(scratch.default_stream, WITH_TEXT, {"id": 1, "v": "new"})
        ),
        lambda answer: not _is_mismatch(answer),
    )
    waited = f"after {monotonic() - started:.0f} s"
    if _is_mismatch(answer):
        return Finding(f"still {answer} {waited}", True)
    if not answer.ok:
        return Finding.of(answer, False)
    is_stored = scratch.count("v = 'new'") == 1
    return Finding(f"accepted {waited}; the value is {'stored' if is_stored else 'lost'}", is_stored)


def multiplexing(scratch: Scratch) -> Finding:
    tables = [scratch.table, f"{scratch.table}_other"]
    for table in tables:
        scratch.dataset.insert(table, ID, **KEYED)
        scratch.writer.start(table, CHANGE, upsert(0))
    connection = scratch.writer.connect(scratch.default_stream, CHANGE)
    seconds = []
    for key, table in enumerate([*tables, scratch.table], 1):
        connection.stream, started = scratch.writer.stream(table), monotonic()
        answer = attempt(partial(append, connection, upsert(key)))
        if not answer.ok:
            return Finding(f"append {key} of 3: {answer}", False, answer.message)
        seconds.append(monotonic() - started)
    is_placed = scratch.count("id IN (1, 3)") == 2 and scratch.count("id = 2") == 0
    observed = "first answer in {:.2f} s, other table in {:.2f} s, back in {:.2f} s".format(*seconds)
    handled = is_placed and seconds[0] < FIRST_SHARED_SILENCE_S
    return Finding(observed if is_placed else f"{observed}; rows are in the wrong table", handled)


def row_error(scratch: Scratch) -> Finding:
    value = "overlong"
    scratch.dataset.insert(scratch.table, ID, TEXT | {"maxLength": "3"})
    scratch.writer.start(scratch.table, WITH_TEXT, {"id": 0})
    connection = scratch.writer.connect(scratch.default_stream, WITH_TEXT)
    answer = attempt(lambda: append(connection, {"id": 1}, {"id": 2, "v": value}))
    if list(answer.row_errors) != [1]:
        return Finding(f"{answer}; blames the rows {list(answer.row_errors)}, not [1]", False, answer.message)
    # The sidecar keeps only harmless words of such a message, so either wording is handled.
    quotes = "quotes" if value in answer.row_errors[1] + answer.message else "does not quote"
    return Finding(f"{answer}; names the row, and {quotes} the value", True, answer.row_errors[1])


def _list_upserts(scratch: Scratch) -> Finding:
    # Without the permission this fails already, and the question stays open.
    scratch.dataset.list_a_row(scratch.table)
    scratch.writer.start(scratch.table, CHANGE, upsert(1))
    answer = attempt(lambda: scratch.dataset.list_a_row(scratch.table))
    if not answer.ok:
        return Finding.of(answer, False)
    # The sidecar needs the call to be allowed, and ignores its rows.
    return Finding(f"OK; {'shows' if answer.value else 'omits'} a fresh upsert", True)


def list_upserts(scratch: Scratch) -> Finding:
    scratch.dataset.insert(scratch.table, ID, **KEYED)
    return _list_upserts(scratch)


def list_stale_upserts(scratch: Scratch) -> Finding:
    scratch.dataset.insert(scratch.table, ID, **KEYED)
    scratch.dataset.query(f"ALTER TABLE {scratch.quoted} SET OPTIONS (max_staleness = INTERVAL 1 HOUR)")
    return _list_upserts(scratch)


def watermark(scratch: Scratch) -> Finding:
    dataset = scratch.dataset
    dataset.insert(scratch.table, ID, **KEYED)
    scratch.writer.start(scratch.table, CHANGE, upsert(1))
    started, written = monotonic(), dataset.query("SELECT UNIX_MICROS(CURRENT_TIMESTAMP())")[0]
    sql = (
        f"SELECT UNIX_MICROS(upsert_stream_apply_watermark) FROM `{dataset.project}`.`{dataset.name}`"
        f".INFORMATION_SCHEMA.TABLES WHERE table_name = '{scratch.table}'"
    )
    mark = scratch.waiting.poll(lambda: dataset.query(sql)[0], lambda mark: (mark or 0) >= written)
    state = (
        "still NULL"
        if mark is None
        else "passed the upsert"
        if mark >= written
        else "still before the upsert"
    )
    # Any answer will do: a watermark that lags only delays setting max_staleness, and comparing a table that has one.
    return Finding(f"{state} after {monotonic() - started:.0f} s", True)
