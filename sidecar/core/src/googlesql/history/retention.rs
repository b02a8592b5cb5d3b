//! Deletes the versions that had ended by a time, the *horizon*.
//!
//! A thread keeps its rows from the version that held at the horizon on. If that lacks a value, it keeps them from the last
//! version before it that lacks none. A thread that had ended by then goes altogether.

use bq_cdc_bigquery_types::TableRef;

use super::forgetting::HAS_VALUES;
use super::{AsOf, Model};
use crate::layout::{CHANGED_AT, DELETED};
use crate::time::POSTGRES_EPOCH_MICROS;

/// The beginning of the period by BigQuery's clock, which is a constant to it.
pub(super) fn period_start(retain_s: u64) -> String {
    format!("TIMESTAMP_SUB(CURRENT_TIMESTAMP(), INTERVAL {retain_s} SECOND)")
}

impl Model {
    /// The job. It reads the rows before a position. `base` is a base table that has soft-deleted rows.
    pub fn trimming(&self, before: AsOf, (retain_s, horizon): (u64, i64), base: Option<&TableRef>) -> String {
        // `<name>_changes` knows only BigQuery's clock.
        let horizon = format!(
            "LEAST(TIMESTAMP_MICROS({}), {})",
            horizon + POSTGRES_EPOCH_MICROS,
            period_start(retain_s)
        );
        let mut steps = self.identified_spans(Some(before), "");
        steps.push(format!(
            "needed AS (
  SELECT uuid FROM (
    SELECT uuid, place, row_key, gone, kept, segment, thread,
      MIN(IF(NOT gone AND IFNULL(valid_to > {horizon}, TRUE), place, NULL)) OVER (PARTITION BY segment, thread) AS earliest
    FROM spans)
  WHERE earliest IS NOT NULL
  QUALIFY row_key IS NULL OR place >= IFNULL(
    MAX(IF(gone OR ARRAY_LENGTH(kept) > 0 OR place > earliest, NULL, place)) OVER (PARTITION BY segment, thread), '')),
doomed AS (
  SELECT t.uuid FROM stored AS t LEFT JOIN needed AS n ON n.uuid = t.uuid
  WHERE n.uuid IS NULL AND {HAS_VALUES} AND committed <= {horizon})"
        ));
        let in_base = |base: &TableRef| {
            format!(";\nDELETE FROM {} WHERE {DELETED} AND {CHANGED_AT} <= {horizon}", base.quoted())
        };
        self.deletion(&steps, Some(&horizon)) + &base.map(in_base).unwrap_or_default()
    }
}
