//! The limits of BigQuery that a table's shape can pass.

use crate::names;
use crate::schema::Column;
use crate::types::Type;

pub const MAX_PARTITIONS: u64 = 10_000;
pub const MAX_PARTITIONS_OF_A_JOB: u64 = 4000;
pub const MAX_VIEW_CHARACTERS: usize = 256_000;
/// A table function returns 1,024 at most, and `<name>_changes` has three of its own.
pub const MAX_HISTORY_COLUMNS: usize = 1021;

pub const FEWER_COLUMNS: &str =
    "Send fewer with the option columns or exclude_columns, or use write_mode => 'current_state'.";

/// No view of a new history with these columns is longer.
pub fn view_characters(columns: &[Column], has_key: bool) -> usize {
    const STEPS: usize = 12_000;
    let cost = |column: &Column| {
        let name = names::column_name(&column.name).chars().count();
        let may_be_large = matches!(
            column.bq_type,
            Type::String | Type::Bytes | Type::Json | Type::Numeric | Type::BigNumeric
        );
        let usual = if has_key && may_be_large { 4 * name + 215 } else { 3 * name + 115 };
        usual + column.native().map_or(0, |_| 8 * name + 900)
    };
    STEPS + columns.iter().map(cost).sum::<usize>()
}

/// What a history with these columns has too much of for its views, if anything.
pub fn history_excess(columns: &[Column], has_key: bool) -> Option<String> {
    let count = columns.iter().filter(|column| column.attnum > 0).count();
    if count > MAX_HISTORY_COLUMNS {
        Some(format!("{count} columns, and BigQuery lets its functions return {MAX_HISTORY_COLUMNS}"))
    } else if view_characters(columns, has_key) > MAX_VIEW_CHARACTERS {
        Some(format!("{count} columns whose names would take its views past BigQuery's 256,000 characters"))
    } else {
        None
    }
}
