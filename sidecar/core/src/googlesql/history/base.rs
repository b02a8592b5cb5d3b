//! The source's present rows from a base table and the changes since.

use bq_cdc_bigquery_types::{TableRef, quote_identifier, quote_string};

use super::forgetting::HAS_VALUES;
use super::model::PLACE;
use super::{AsOf, Column, Model, Screen};
use crate::layout::{KEY, SOURCE_TIMESTAMP};
use crate::state::compaction::{self, Base};
use crate::state::kept::Kept;
use crate::state::shortcut::Shortcut;
use crate::time::{MICROS_PER_DAY, POSTGRES_EPOCH_MICROS};

// No source column can have these names, so they hide none.
pub const OLD: &str = "_etl_old";
pub const NEW: &str = "_etl_new";
pub const GONE: &str = "_etl_gone";

impl Model {
    /// What a base table of this generation would be made from.
    pub fn as_base(&self, generation: u64) -> Base {
        let column = |column: &Column| compaction::Column {
            attnum: column.attnum,
            name: column.name.clone(),
            bq_type: column.bq_type,
            default: column.default.as_ref().map(|fill| fill.literal.clone()),
            native: column.native,
        };
        Base {
            generation,
            columns: self.columns.iter().map(column).collect(),
            has_soft_deletes: self.has_soft_deletes,
        }
    }

    /// The rows of a base table that holds `held`, with today's columns. All of them are older than a column that it lacks.
    pub fn held_rows(&self, table: &TableRef, held: Option<&Base>) -> String {
        let item = |new: &Column| {
            let default = new.default.as_ref().map_or("NULL", |fill| &fill.literal);
            let value = match held.and_then(|held| held.column(new.attnum)) {
                Some(old) => format!("{OLD}.{}", quote_identifier(&old.name)),
                None => format!("CAST({default} AS {})", new.bq_type.name()),
            };
            format!("{value} AS {}, ", quote_identifier(&new.name))
        };
        let items: String = self.columns.iter().map(item).collect();
        let own = Vec::from_iter(self.own_columns().iter().map(|(name, _)| format!("{OLD}.{name}")));
        format!("SELECT {items}{} FROM {} AS {OLD}", own.join(", "), table.quoted())
    }

    /// The rows of the query `held`, after the history's rows `h` for which `condition` holds. See [`Model::net_changes`].
    pub fn applied(&self, held: &str, condition: &str) -> String {
        let names = self.names().into_iter().chain(self.own_columns().iter().map(|own| own.0.into()));
        let item = |name: String| {
            format!("IF({NEW}.{GONE} IS NULL, {OLD}.{0}, {NEW}.{0}) AS {0}", quote_identifier(&name))
        };
        format!(
            "SELECT {} FROM ({held}) AS {OLD}\nFULL JOIN (\n{}\n) AS {NEW} ON {OLD}.{KEY} = {NEW}.{KEY}\nWHERE {NEW}.{GONE} IS NOT TRUE",
            Vec::from_iter(names.map(item)).join(", "),
            self.net_changes(condition, &format!("({held})"))
        )
    }

    /// For each row `h` for which `condition` holds: its key in a base table, `_etl_gone`, and as `_etl_value` this column.
    pub fn touched(&self, condition: &str, column: &Column) -> String {
        let key = if self.has_soft_deletes { self.row_id() } else { "row_key".into() };
        format!(
            "WITH {}\nSELECT {key} AS {KEY}, gone AS {GONE}, {} AS _etl_value FROM stored AS t WHERE {HAS_VALUES}",
            self.stored(Some(condition)),
            column.alias()
        )
    }

    /// As [`Model::current_view`], from the base table and a tail. `None` if that lacks something which the view needs.
    ///
    /// The base table's rows are only filtered, so a condition on its partitioning column reaches it. A soft-deleted row
    /// takes its values from any partition, and so nothing can be skipped there.
    pub fn shortcut_view(&self, table: &TableRef, held: &Base, shortcut: &Shortcut) -> Option<String> {
        let Shortcut { generation, since, day, shape, .. } = shortcut;
        if !self.is_whole || self.screen != Screen::Open || !held.gives(&self.as_base(*generation)) {
            return None;
        }
        let in_tail = format!(
            "h.{SOURCE_TIMESTAMP} >= TIMESTAMP_MICROS({}) AND {PLACE} >= {}",
            day * MICROS_PER_DAY + POSTGRES_EPOCH_MICROS,
            quote_string(&AsOf { generation: *generation, lsn: *since }.place())
        );
        let origin = Some((*generation, shape.clone()));
        let tail = Self { may_lack_values: false, kept: Kept::default(), origin, ..self.clone() };
        let held = self.held_rows(table, Some(held));
        Some(match self.has_soft_deletes {
            true => format!("SELECT * EXCEPT ({KEY}) FROM (\n{})", tail.applied(&held, &in_tail)),
            false => format!(
                "{}
UNION ALL
SELECT {OLD}.* EXCEPT ({KEY}) FROM ({held}) AS {OLD}
CROSS JOIN (SELECT places[OFFSET(0)] AS _etl_start FROM bounds)
LEFT JOIN (SELECT DISTINCT row_key AS _etl_changed FROM changes) ON {OLD}.{KEY} = _etl_changed
WHERE _etl_changed IS NULL AND _etl_start = '{generation:016x}'",
                tail.rows(Some(&in_tail), "is_complete", false)
            ),
        })
    }
}
