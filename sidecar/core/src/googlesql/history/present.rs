//! The source's present rows: for `<name>_current`, for compaction and for comparing.
//!
//! With soft deletes, they include the last version of each row that is gone.

use bq_cdc_bigquery_types::{quote_identifier, quote_string};
use bq_cdc_protocol::types::Type;

use super::model::PLACE;
use super::query::{IS_FIRST, IS_SOUND};
use super::{AsOf, Column, Model};
use crate::layout::{CHANGED_AT, DELETED, EXACT, KEY};
use crate::state::Kinds;

impl Model {
    /// The columns that [`Model::current`] has after the source's.
    pub fn own_columns(&self) -> &'static [(&'static str, Type)] {
        let all =
            &[(EXACT, Type::Json), (KEY, Type::String), (DELETED, Type::Bool), (CHANGED_AT, Type::Timestamp)];
        if self.has_soft_deletes { all } else { &all[..2] }
    }

    /// The source's rows as of a position.
    pub fn current(&self, before: AsOf) -> String {
        self.rows(Some(&format!("{PLACE} < {}", quote_string(&before.place()))), IS_SOUND, true)
    }

    /// Whether [`Model::replay`] would miss rows from before its copy or its TRUNCATE.
    pub fn needs_all_rows(&self) -> bool {
        self.has_soft_deletes || self.has_kept_rows()
    }

    /// As [`Model::current`], from the rows `h` of one generation for which `condition` holds. They
    /// need not have a complete copy.
    pub fn replay(&self, condition: &str) -> String {
        self.rows(Some(condition), IS_FIRST, true)
    }

    /// The query of `<name>_current`.
    pub fn current_view(&self) -> String {
        let own = Vec::from_iter(self.own_columns().iter().copied().filter(|own| own.0 != KEY));
        self.gated(self.rows(None, IS_SOUND, false), &self.names(), &own, None)
    }

    pub(super) fn rows(&self, condition: Option<&str>, counts: &str, with_key: bool) -> String {
        if self.has_soft_deletes {
            return self.last_versions(self.all_spans(condition), &self.own(with_key));
        }
        let steps = [self.segments(condition, counts, false), self.threads(), vec![self.spans()]].concat();
        self.finish(&steps, &self.names(), &self.own(with_key), "spans WHERE is_last AND NOT gone")
    }

    fn own(&self, with_key: bool) -> String {
        let key = |value: &str| if with_key { format!(", {value} AS {KEY}") } else { String::new() };
        match self.has_soft_deletes {
            true => format!(
                "{EXACT}{}, valid_to IS NOT NULL AS {DELETED}, IFNULL(valid_to, changed) AS {CHANGED_AT}",
                key("row_id")
            ),
            false => format!("{EXACT}{}", key("row_key")),
        }
    }

    /// From the steps up to `spans`, each row's last version. One that is gone, and is older than the key's columns,
    /// cannot be told from others and is left out.
    fn last_versions(&self, mut steps: Vec<String>, own: &str) -> String {
        let has_value = |column: &Column| {
            format!(" AND ({} IS NOT NULL OR {} IS NOT NULL)", column.alias(), column.exact("t"))
        };
        steps.push(format!(
            "marked AS (
  SELECT *, LAG(valid_to) OVER w = valid_from AND LAG(digest) OVER w = digest AS continues
  FROM (SELECT *, {} AS digest,
      {} AS row_id
    FROM spans AS t WHERE NOT gone)
  WINDOW w AS (PARTITION BY row_id ORDER BY place)),
latest AS (
  SELECT *, MAX(IF(continues, NULL, valid_from)) OVER w AS changed FROM marked AS t WHERE TRUE
  QUALIFY valid_to IS NULL OR LEAD(place) OVER w IS NULL{}
  WINDOW w AS (PARTITION BY row_id ORDER BY place))",
            self.digest(),
            self.row_id(),
            self.key_columns().map(has_value).collect::<String>()
        ));
        self.finish(&steps, &self.names(), own, "latest")
    }

    /// The last state of each key that has a row `h` for which `condition` holds: the columns of
    /// [`Model::current`], and `_etl_gone` for a key that has none any more. `base` is a FROM item: the state before
    /// those rows, which must be of one segment, and gives the values that they left out.
    pub fn net_changes(&self, condition: &str, base: &str) -> String {
        let aliases: String = self.columns.iter().map(|column| format!(", {}", column.alias())).collect();
        let mut changes = format!(
            "SELECT 0 AS segment, place, row_key, gone, kept, committed, committed AS began,
    CAST(NULL AS TIMESTAMP) AS ended, {EXACT}{aliases}
  FROM stored WHERE change NOT IN ('TRUNCATE', 'RESYNC')"
        );
        let (time, needed) = match self.has_soft_deletes {
            true => (
                format!("b.{CHANGED_AT}"),
                format!("{} AS row_id FROM stored AS t) AS k ON NOT b.{DELETED} AND", self.row_id()),
            ),
            false => (
                "NULL".into(),
                "row_key AS row_id FROM stored WHERE change = 'UPDATE-DELETE' OR ARRAY_LENGTH(kept) > 0) AS k ON".into(),
            ),
        };
        if self.carries() || self.has_soft_deletes {
            let cells: String =
                self.names().iter().map(|name| format!(", b.{}", quote_identifier(name))).collect();
            changes += &format!(
                "
  UNION ALL
  SELECT 0, '', k.row_key, FALSE, ARRAY<STRING>[], {time}, {time}, NULL, b.{EXACT}{cells}
  FROM {base} AS b
  JOIN (SELECT DISTINCT row_key, {needed} k.row_id = b.{KEY}"
            );
        }
        let keyed = Self { kinds: Kinds { keyed: true, keyless: false }, ..self.clone() };
        let mut steps = vec![self.stored(Some(condition)), format!("changes AS (\n  {changes})")];
        steps.extend(keyed.threads().into_iter().chain([keyed.spans()]));
        if self.has_soft_deletes {
            return keyed.last_versions(steps, &format!("{}, FALSE AS _etl_gone", self.own(true)));
        }
        steps.push(
            "latest AS (
  SELECT * FROM spans WHERE place != '' QUALIFY ROW_NUMBER() OVER (PARTITION BY row_key ORDER BY place DESC) = 1)"
                .into(),
        );
        keyed.finish(&steps, &self.names(), &format!("{}, gone AS _etl_gone", self.own(true)), "latest")
    }
}
