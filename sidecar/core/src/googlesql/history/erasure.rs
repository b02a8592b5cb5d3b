//! Deletes every version of the rows that a [`Selection`] picks.
//!
//! A key's changes fall into *stretches*: each ends with a delete, or with the segment. A *life* is one source row's
//! chain of stretches, through the changes of its key and through copies that give keys another kind. So a key that
//! another row had before or after is no part of it.
//!
//! A life with a picked version goes whole if it has ended. One that goes on loses its versions up to the last that
//! is picked, so that none comes to last longer than it did, and those after it that need its values. The version that
//! the source has now never goes.

use bq_cdc_bigquery_types::{TableRef, quote_identifier, quote_string};

use super::forgetting::HAS_VALUES;
use super::{AsOf, Model, Selection, moves};
use crate::time::POSTGRES_EPOCH_MICROS;

/// A life is followed through 2^ROUNDS changes of its key.
const ROUNDS: usize = 10;

pub struct Erasing<'a> {
    pub model: &'a Model,
    pub selection: &'a Selection,
    /// The field that has a row's partition, if there is one.
    pub partition: Option<&'a str>,
    /// Only the rows before this are read. `None` for a history that is no longer written, and so has no present rows.
    pub before: Option<AsOf>,
}

impl Erasing<'_> {
    pub fn job(&self) -> String {
        self.model.deletion(&self.steps(), None)
    }

    /// Counts the history's rows, those that the job would delete, present ones that would then lack a value, and lives
    /// that begin with a later copy under a key that is not picked. It ends with [`Selection::doubts`].
    pub fn survey(&self) -> String {
        let doubts: String =
            (0..self.selection.doubts.len()).map(|n| format!(", COUNTIF(t.doubt{n})")).collect();
        format!(
            "WITH {}
SELECT COUNT(*), COUNTIF(j.is_doomed), COUNTIF(j.is_bereft), COUNTIF(j.is_doomed AND j.is_root AND j.segment > 1 AND NOT j.picked){doubts}
FROM stored AS t LEFT JOIN judged AS j ON j.uuid = t.uuid",
            self.steps().join(",\n")
        )
    }

    /// Gives the ids of the picked rows that came with a copy, for [`Selection::inherited`].
    pub fn roots(&self) -> String {
        format!(
            "WITH {}\nSELECT DISTINCT row_id FROM judged WHERE is_doomed AND is_root",
            self.steps().join(",\n")
        )
    }

    /// For a base table that nobody compacts any more. It comes before the job, and goes by keys, whichever row has one.
    pub fn job_on(&self, base: &TableRef) -> String {
        format!(
            "DELETE FROM {} WHERE _etl_key IN (\nWITH {}\nSELECT id FROM judged, UNNEST([row_key, row_id]) AS id WHERE is_doomed)",
            base.quoted(),
            self.steps().join(",\n")
        )
    }

    fn steps(&self) -> Vec<String> {
        let Self { model, selection, partition, before } = self;
        let doubt = |(n, (_, condition)): (usize, &(String, String))| format!(", {condition} AS doubt{n}");
        let extras = format!(
            ",\n    IFNULL({}, FALSE) AS picked, {} AS leaf, STARTS_WITH(h._etl_sort_keys[OFFSET(2)], 'repair/') AS repairs{}",
            selection.condition,
            partition.map_or("0".into(), |field| format!("h.{}", quote_identifier(field))),
            selection.doubts.iter().enumerate().map(doubt).collect::<String>()
        );
        let is_attached = match &model.leaves[..] {
            _ if before.is_none() => "FALSE".into(),
            _ if model.root.is_none() => "TRUE".into(),
            leaves => {
                format!("t.leaf IN (0{})", leaves.iter().map(|leaf| format!(", {leaf}")).collect::<String>())
            }
        };
        let has_key: String =
            model.key_columns().map(|column| format!(" AND {} IS NOT NULL", column.alias())).collect();
        let row_id = if model.shows_key() { model.row_id() } else { "place".into() };
        let requested = format!("TIMESTAMP_MICROS({})", selection.requested_at + POSTGRES_EPOCH_MICROS);
        let mut steps =
            Model { may_lack_values: false, ..(*model).clone() }.identified_spans(*before, &extras);
        let ids: String = selection.ids.iter().map(|id| format!(", {}", quote_string(id))).collect();
        // Both images of an update have the first 50 characters of their place in common, and a commit's rows the first 33.
        // An update that takes a row to another partition comes as a delete and an insert.
        steps.push(format!(
            "opened AS (
  SELECT * EXCEPT (picked), picked OR row_id IN (''{ids}) AND LEAD(place) OVER w IS NULL AS picked,
    IFNULL(NOT gone AND IF(LAG(gone) OVER w,
      NOT (LAG(LEFT(place, 50)) OVER w = LEFT(place, 50)
        OR LAG(LEFT(place, 33)) OVER w = LEFT(place, 33) AND (repairs OR LAG(leaf) OVER w != leaf)),
      NOT copied AND (LAG(segment) OVER w != segment OR change = 'INSERT' AND NOT repairs AND IFNULL(LAG(leaf) OVER w != leaf, FALSE)))
      OR LAG(place) OVER w IS NULL, TRUE) AS opens
  FROM (SELECT uuid, place, row_key, shape, change, gone, copied, repairs, leaf, committed, picked,
      ARRAY_LENGTH(kept) > 0 AS lacks_values, RANGE_BUCKET(place, places) AS segment,
      IF(NOT gone{has_key}, {row_id}, place) AS row_id
    FROM stored AS t CROSS JOIN bounds WHERE {HAS_VALUES})
  WINDOW w AS (PARTITION BY IFNULL(row_key, place) ORDER BY place)),
stretched AS (
  SELECT *, MAX(IF(opens, place, NULL)) OVER (PARTITION BY IFNULL(row_key, place) ORDER BY place) AS stretch FROM opened),
link0 AS (
  SELECT stretch, MAX(earlier) AS thread FROM (
    SELECT stretch, CASE
      WHEN change = 'UPDATE-INSERT' AND row_key IS NOT NULL
      THEN MAX(IF(change = 'UPDATE-DELETE', stretch, NULL)) OVER (PARTITION BY IF(copied OR repairs, place, LEFT(place, 50)))
      WHEN copied AND LAG(shape) OVER w != shape AND LAG(is_open) OVER w THEN LAG(stretch) OVER w END AS earlier
    FROM (SELECT *, LEAD(place) OVER (PARTITION BY stretch ORDER BY place) IS NULL AS is_open FROM stretched)
    WINDOW w AS (PARTITION BY row_id ORDER BY place))
  WHERE earlier != stretch GROUP BY stretch)"
        ));
        steps.extend(moves::doubling(("link", "links"), "", ROUNDS));
        steps.push(format!(
            "lives AS (
  SELECT *, MAX(IF(picked OR gone, NULL, place)) OVER (PARTITION BY life) AS last_other
  FROM (SELECT t.*, IFNULL(l.thread, t.stretch) AS life, p.uuid IS NOT NULL AS is_shown, p.uuid IS NOT NULL AND {is_attached} AS is_present
    FROM stretched AS t LEFT JOIN links AS l ON l.stretch = t.stretch
    LEFT JOIN (SELECT uuid FROM spans WHERE NOT gone AND valid_to IS NULL) AS p ON p.uuid = t.uuid)),
cuts AS (
  SELECT *, CASE
    WHEN NOT LOGICAL_OR(picked) OVER w THEN NULL
    WHEN NOT LOGICAL_OR(is_shown) OVER w THEN '~'
    WHEN LOGICAL_OR(picked AND is_present) OVER w
    THEN MAX(IF(picked AND NOT is_present AND (place < last_other OR committed <= {requested}), place, NULL)) OVER w
    ELSE MAX(IF(picked, place, NULL)) OVER w END AS cut
  FROM lives WINDOW w AS (PARTITION BY life)),
judged AS (
  SELECT uuid, row_key, row_id, segment, picked, copied AND place = life AS is_root,
    place < spared AND NOT is_present AS is_doomed, place < spared AND is_present AS is_bereft
  FROM (SELECT *, IF(cut IS NULL, '', IFNULL(MIN(IF(gone OR lacks_values OR place <= cut, NULL, place)) OVER (PARTITION BY life), '~')) AS spared
    FROM cuts)),
doomed AS (SELECT uuid FROM judged WHERE is_doomed)"
        ));
        steps
    }
}
