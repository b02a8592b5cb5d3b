//! The statement that takes rows out of a history, for [`super::retention`] and [`super::erasure`].
//!
//! Markers and TRUNCATE rows have no values, and stay. Release 0.1.0 marked a copy on its last row, which may go, so
//! such a copy gets a marker in the same statement. The oldest marker's fourth sort key has the *horizon*: the time
//! before which versions may be missing. So the history itself tells of it, to whichever state comes to read it.

use bq_cdc_bigquery_types::quote_string;

use super::model::PLACE;
use super::{AsOf, Model};
use crate::layout::{CHANGE_TYPE, COPY_COMPLETE, KEY, SEQUENCE_NUMBER, SORT_KEYS, SOURCE_TIMESTAMP, UUID};

/// Over the history's rows `h`. NULL if there is none.
pub(super) const HORIZON: &str = "TIMESTAMP_MICROS(MAX(CAST(h._etl_sort_keys[SAFE_OFFSET(3)] AS INT64)))";
/// Of a row of the step `stored`.
pub(super) const HAS_VALUES: &str = "change NOT IN ('TRUNCATE', 'RESYNC')";

impl Model {
    /// The steps up to `spans` for the rows before a position, or for all. Each has `uuid`, `is_marker` and these `extras`.
    pub(super) fn identified_spans(&self, before: Option<AsOf>, extras: &str) -> Vec<String> {
        let extras = format!(
            ",\n    h.{UUID} AS uuid, h.{CHANGE_TYPE} = 'RESYNC' AND h.{COPY_COMPLETE} IS TRUE AS is_marker{extras}"
        );
        let condition = before.map(|before| format!("{PLACE} < {}", quote_string(&before.place())));
        Self { extras, ..self.clone() }.all_spans(condition.as_deref())
    }

    /// Deletes the rows whose `uuid` is in the last of the steps, `doomed`. With a horizon, all of those are from before it.
    pub(super) fn deletion(&self, steps: &[String], horizon: Option<&str>) -> String {
        let zeros = format!("{0:016x}/{0:016x}/{0:016x}", 0);
        let is_old = horizon.map(|time| format!(" AND h.{SOURCE_TIMESTAMP} <= {time}")).unwrap_or_default();
        let (is_due, note) = horizon.map_or(("TRUE".into(), "NULL".into()), |time| {
            (
                format!("committed <= {time}"),
                format!("IF(generation = MIN(generation) OVER (), UNIX_MICROS({time}), NULL)"),
            )
        });
        format!(
            "MERGE {} AS h
USING (
WITH {},
markers AS (
  SELECT generation, s.shape, MIN(IF(is_marker, uuid, NULL)) AS uuid,
    IFNULL(MIN(IF(copied, committed, NULL)), MIN(committed)) AS committed
  FROM stored JOIN starts AS s ON s.since = generation GROUP BY generation, s.shape)
SELECT uuid, generation, shape, committed, CAST({note} AS INT64) AS horizon FROM markers WHERE {is_due}
UNION ALL
SELECT uuid, NULL, NULL, NULL, NULL FROM doomed
) AS s ON h.{UUID} = s.uuid{is_old}
WHEN MATCHED AND s.generation IS NULL{is_old} THEN DELETE
WHEN MATCHED AND s.horizon > IFNULL(CAST(h.{SORT_KEYS}[SAFE_OFFSET(3)] AS INT64), 0){is_old} THEN UPDATE SET {SORT_KEYS} =
  [h.{SORT_KEYS}[OFFSET(0)], h.{SORT_KEYS}[OFFSET(1)], h.{SORT_KEYS}[OFFSET(2)], CAST(s.horizon AS STRING)]
WHEN NOT MATCHED AND s.uuid IS NULL AND s.generation IS NOT NULL THEN
  INSERT ({CHANGE_TYPE}, {SEQUENCE_NUMBER}, {SORT_KEYS}, {SOURCE_TIMESTAMP}, {UUID}, {COPY_COMPLETE}, {KEY})
  VALUES ('RESYNC', '{zeros}',
    ARRAY_CONCAT([s.generation, '{zeros}', 'copy/{zeros}'], IF(s.horizon IS NULL, [], [CAST(s.horizon AS STRING)])),
    s.committed, GENERATE_UUID(), TRUE, NULLIF(s.shape, ''))",
            self.table.quoted(),
            steps.join(",\n")
        )
    }
}
