"""The rows of the table, in order."""

from collections.abc import Callable
from dataclasses import dataclass

from probes import appends, policies, streams, tables, views
from probes.answer import Finding
from probes.scratch import Scratch


@dataclass(frozen=True)
class Question:
    text: str
    probe: Callable[[Scratch], Finding]
    is_collated: bool = False


def _unasked(text: str, reason: str) -> Question:
    return Question(text, lambda _: Finding(reason, None))


ALL = [
    Question("Finalize a stream twice", streams.repeated_finalize),
    Question("Second connection to a committed stream", streams.second_connection),
    Question("Partly overlapping append", streams.overlapping_append),
    Question("Append after finalize", streams.append_after_finalize),
    Question("Appends that race a finalize", streams.appends_racing_finalize),
    Question("Missing stream", streams.missing_stream),
    Question("GetWriteStream on a missing table", appends.missing_table),
    Question("Append to a new column", appends.new_column),
    Question("Two tables on one connection", appends.multiplexing),
    Question("Wording of a row error", appends.row_error),
    Question("tabledata.list on a CDC table", appends.list_upserts),
    Question("tabledata.list with max_staleness", appends.list_stale_upserts),
    Question("Apply watermark without max_staleness", appends.watermark),
    Question("Row policy: tabledata.list without TRUE", policies.list_filtered),
    Question("Row policy: tabledata.list with TRUE", policies.list_with_true_filter),
    Question("Row policy: job statistics without TRUE", policies.statistics),
    Question("Row policy: job statistics with TRUE", policies.statistics_with_true_filter),
    Question("Row policy: job statistics, empty table", policies.statistics_when_empty),
    Question("Row policy: upsert without TRUE", policies.filtered_upsert),
    Question("RENAME: row policies", tables.rename_policies),
    Question("RENAME: labels and description", tables.rename_labels),
    Question("RENAME: grants", tables.rename_grants),
    Question("RENAME: the dataset's default expiry", tables.rename_expiry),
    Question("Empty collation under a default of und:ci", tables.collation, is_collated=True),
    Question("Patch expirationTime to null", tables.table_expiry),
    Question("Patch partitions' expirationMs to null", tables.partition_expiry),
    Question("Patch with a stale If-Match", tables.stale_etag),
    Question("Column descriptions after a new view query", views.descriptions),
    Question("Constant ERROR() in a view", views.constant_error),
    Question("ERROR() in a view under UNION ALL", views.error_under_union),
    _unasked("Expired stream", "a stream takes three days to expire"),
    _unasked("Policy tags and masking", "they need a taxonomy"),
    _unasked("Bills for apply jobs and for a pruned MERGE", "they show only on large tables, over hours"),
]
