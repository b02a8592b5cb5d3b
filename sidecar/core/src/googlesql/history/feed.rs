//! `<name>_changes`: what takes a copy of the table from one time to a later one.
//!
//! Most windows are *plain*: their own rows say it all, so only their partitions are read. A TRUNCATE, a copy and a
//! value that was left out mean something only beside earlier rows. A window that may have one reads those too, and
//! compares the table at its two ends. BigQuery prunes by constants alone, so the function's body has the time
//! from which windows are plain, and changes with it.

use bq_cdc_protocol::types::Type;

use super::Model;
use super::forgetting::HORIZON;
use super::retention::period_start;
use super::versions::{EARLIEST, LATEST};
use crate::layout::{CHANGE_TYPE, CHANGED_AT, DELETED, EXACT, KEY, SOURCE_TIMESTAMP, UNCHANGED};
use crate::time::POSTGRES_EPOCH_MICROS;

pub const AFTER: &str = "_etl_after";
pub const THROUGH: &str = "_etl_through";

impl Model {
    /// The function's body.
    pub fn changes(&self) -> String {
        let is_plain = self.plain_since.map_or("FALSE".into(), |since| {
            let is_retained =
                self.retain_s.map(|retain_s| format!(" AND {AFTER} >= {}", period_start(retain_s)));
            let since = since + POSTGRES_EPOCH_MICROS;
            format!("IFNULL({AFTER} >= TIMESTAMP_MICROS({since}){}, FALSE)", is_retained.unwrap_or_default())
        });
        let mut window = format!(
            "h.{SOURCE_TIMESTAMP} > IF({is_plain}, {AFTER}, {EARLIEST}) AND h.{SOURCE_TIMESTAMP} <= {THROUGH}"
        );
        let (counts, net) = if self.key.is_empty() {
            let net = "SELECT * FROM weighed WHERE weight != 0
  QUALIFY ROW_NUMBER() OVER (PARTITION BY digest, weight ORDER BY place DESC) <= weight * SUM(weight) OVER (PARTITION BY digest)";
            ("TRUE", net.into())
        } else {
            // A repair's delete without values would pass for the first row of another kind of key.
            window += &format!("\n    AND (h.{KEY} IS NOT NULL OR NOT {is_plain})");
            let net = format!(
                "SELECT * FROM (
    SELECT * FROM weighed WHERE weight != 0 QUALIFY {is_plain} OR SUM(weight) OVER (PARTITION BY digest) != 0)
  WHERE TRUE QUALIFY ROW_NUMBER() OVER (PARTITION BY row_id ORDER BY weight DESC, place DESC) = 1"
            );
            ("valid_to IS NULL", net)
        };
        let mut steps = self.all_spans(Some(&window));
        steps.push(format!(
            "weighed AS (
  SELECT *, {} AS digest,
    {} AS row_id,
    CASE WHEN {is_plain} THEN IF(gone, -1, IF({counts}, 1, 0)) WHEN gone THEN 0
      ELSE IF(valid_to IS NULL, 1, 0) - IF(valid_from <= {AFTER} AND IFNULL(valid_to > {AFTER}, TRUE), 1, 0) END AS weight
  FROM spans AS t),
net AS (
  {net})",
            self.digest(),
            self.row_id()
        ));
        let own = format!(
            "{EXACT}, weight < 0 AS {DELETED}, IF(weight < 0 AND NOT gone, valid_to, valid_from) AS {CHANGED_AT}"
        );
        self.gated(
            self.finish(&steps, &self.names(), &own, "net"),
            &self.names(),
            &[(EXACT, Type::Json), (DELETED, Type::Bool), (CHANGED_AT, Type::Timestamp)],
            Some((self.knows_window(&is_plain), "_etl_fault".into())),
        )
    }

    /// A FROM item with one row, for [`crate::googlesql::gate`], which says whether the function can answer.
    fn knows_window(&self, is_plain: &str) -> String {
        format!(
            "(SELECT _etl_fault IS NULL AS _etl_whole, _etl_fault FROM (SELECT CASE
    WHEN {THROUGH} IS NULL OR {is_plain} AND 0 < COUNTIF(h.{CHANGE_TYPE} IN ('TRUNCATE', 'RESYNC')
      OR h.{CHANGE_TYPE} = 'UPDATE-INSERT' AND ARRAY_LENGTH(h.{UNCHANGED}) > 0)
    THEN 'bq_cdc cannot give the changes up to that time yet. End the window at the synced_through of _bq_cdc_sync'
    WHEN NOT {is_plain} AND {AFTER} < MIN(h.{SOURCE_TIMESTAMP}) AND {}
    THEN 'bq_cdc does not know the changes since that time, because this history was deleted and made anew. Load everything again, beginning at NULL'
    WHEN IFNULL({AFTER}, {THROUGH}) < {HORIZON}
    THEN 'bq_cdc does not know the changes since that time, because it is before those that this history retains. Load everything again, beginning at NULL'
    END AS _etl_fault
  FROM {} AS h WHERE h.{SOURCE_TIMESTAMP} > IF({is_plain}, {AFTER}, {EARLIEST}) AND h.{SOURCE_TIMESTAMP} <= IF({is_plain}, {THROUGH}, {LATEST})))",
            Self::follows_a_lost_history(),
            self.table.quoted()
        )
    }
}
