//! The times of which a history cannot say how its source was.
//!
//! Those are the times before its first copy or its [horizon](super::forgetting), and from when its rows ceased to tell the truth until the
//! snapshot of the copy or the repair that mended that. The last sort key of a marker, and of a repair's
//! row, has the beginning of such a gap.

use super::forgetting::HORIZON;
use super::model::AS_OF_ARGUMENT;
use super::model::Model;
use crate::time::POSTGRES_EPOCH_MICROS;

/// Where a marker's last sort key has that time, in 16 hex digits.
const IN_MARKER: usize = 23;

impl Model {
    /// Over all the rows `h`: whether an earlier history in this place is gone, with what it knew.
    pub(super) fn follows_a_lost_history() -> String {
        format!(
            "(LTRIM(MIN(h._etl_sort_keys[OFFSET(0)]), '0') != '' OR LTRIM(SUBSTR(MIN(IF(h._etl_copy_complete, CONCAT(h._etl_sort_keys[OFFSET(0)],
        IF(h._etl_change_type = 'RESYNC', SUBSTR(h._etl_sort_keys[OFFSET(2)], {IN_MARKER}, 16), '')), NULL)), 17), '0') != '')"
        )
    }

    /// A FROM item with one row, for [`crate::googlesql::gate`], which says whether `<name>_as_of` can answer.
    pub(super) fn knowledge(&self) -> String {
        let time = |start: usize| {
            format!(
                "TIMESTAMP_MICROS(NULLIF(CAST(CONCAT('0x', SUBSTR(part, {start}, 16)) AS INT64), 0) + {POSTGRES_EPOCH_MICROS})"
            )
        };
        let (table, completes) = (self.table.quoted(), self.completes());
        format!(
            "(WITH passes AS (
  SELECT generation, IF(STARTS_WITH(part, 'repair/'), LEFT(part, 23), '') AS pass, MAX(committed) AS latest,
    MIN(IF(STRPOS(part, '/') > 0, committed, NULL)) AS began, LOGICAL_OR(completes) AS is_complete,
    MIN(CASE WHEN change = 'RESYNC' THEN {} WHEN STARTS_WITH(part, 'repair/') THEN {} END) AS since
  FROM (SELECT h._etl_sort_keys[OFFSET(0)] AS generation, h._etl_sort_keys[OFFSET(2)] AS part,
      h._etl_change_type AS change, h._etl_source_timestamp AS committed, {completes} AS completes
    FROM {table} AS h)
  GROUP BY generation, pass),
gaps AS (
  SELECT began, CASE WHEN pass != '' THEN since WHEN LAG(latest) OVER w IS NOT NULL THEN IFNULL(since, LAG(latest) OVER w) END AS since
  FROM passes WHERE is_complete OR pass != '' OR began IS NULL AND generation = '{:016x}'
  WINDOW w AS (PARTITION BY pass ORDER BY generation)
  UNION ALL SELECT {HORIZON}, NULL FROM {table} AS h)
SELECT COUNT(*) = 0 AS _etl_whole,
  CONCAT('bq_cdc does not know this table at that time. It knows it ',
    IFNULL(CONCAT('until ', STRING(MIN(since), 'UTC'), ' and '), ''), 'from ', STRING(MAX(began), 'UTC'), ' on') AS _etl_fault
FROM gaps WHERE {AS_OF_ARGUMENT} < began AND (since IS NULL OR {AS_OF_ARGUMENT} > since))",
            time(IN_MARKER),
            time(76),
            0
        )
    }
}
