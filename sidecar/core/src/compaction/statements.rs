//! The statements of a compaction.

use bq_cdc_bigquery_types::{Table as Object, TableRef, quote_identifier, quote_string};
use bq_cdc_protocol::position::{Lsn, Position};

use super::step::{Action, Since, Source, Step};
use crate::googlesql::history::{AsOf, Model};
use crate::layout::{KEY, SEQUENCE_NUMBER, SORT_KEYS, SOURCE_TIMESTAMP};
use crate::state::compaction::{Base, Column};
use crate::time::POSTGRES_EPOCH_MICROS;

// No source column can have these names, so they hide none.
const OLD: &str = "_etl_old";
const NEW: &str = "_etl_new";
const GONE: &str = "_etl_gone";

/// Where [`Action::Rebuild`] fills the new table.
pub fn successor(base: &TableRef) -> TableRef {
    TableRef { table: format!("{}__next", base.table), ..base.clone() }
}

/// Puts the successor in the place of the base table.
pub fn swap(base: &TableRef, exists: bool) -> String {
    let rename =
        format!("ALTER TABLE {} RENAME TO {}", successor(base).quoted(), quote_identifier(&base.table));
    if exists { format!("DROP TABLE {};\n{rename}", base.quoted()) } else { rename }
}

pub struct Statements<'a> {
    pub model: &'a Model,
    pub base: &'a TableRef,
    /// What the base table holds, and what it is to hold.
    pub held: Option<&'a Base>,
    pub goal: &'a Base,
    pub wanted: &'a Object,
    pub step: Step,
}

impl Statements<'_> {
    /// Picks the job's rows from the history, which is `h`. Only the bound on the time prunes partitions.
    fn condition(&self, since: Since) -> String {
        let position = |commit: Lsn| quote_string(&Position::change(commit, 0, Position::OLD).to_string());
        let mut parts = vec![
            format!(
                "h.{SOURCE_TIMESTAMP} >= TIMESTAMP_MICROS({})",
                since.oldest.saturating_add(POSTGRES_EPOCH_MICROS)
            ),
            format!("h.{SORT_KEYS}[OFFSET(0)] = '{:016x}'", self.goal.generation),
        ];
        parts.extend(since.commit.map(|commit| format!("h.{SEQUENCE_NUMBER} >= {}", position(commit))));
        // A copied row's number begins with zeros, and is before any commit's.
        parts.push(format!("h.{SEQUENCE_NUMBER} < {}", position(self.step.before.max(Lsn(1)))));
        parts.join(" AND ")
    }

    /// The base table's rows with today's columns. All of them are older than a column that it lacks.
    fn held_rows(&self) -> String {
        let item = |new: &Column| {
            let value = match self.held.and_then(|held| held.column(new.attnum)) {
                Some(old) => format!("{OLD}.{}", quote_identifier(&old.name)),
                None => {
                    format!("CAST({} AS {})", new.default.as_deref().unwrap_or("NULL"), new.bq_type.name())
                }
            };
            format!("{value} AS {}, ", quote_identifier(&new.name))
        };
        let items: String = self.goal.columns.iter().map(item).collect();
        let own = Vec::from_iter(self.model.own_columns().iter().map(|(name, _)| format!("{OLD}.{name}")));
        format!("SELECT {items}{} FROM {} AS {OLD}", own.join(", "), self.base.quoted())
    }

    /// The changes to merge, or else all the rows that the table is to have.
    fn source(&self) -> String {
        let changes = |since, base: &str| self.model.net_changes(&self.condition(since), base);
        match self.step.source {
            Source::History(_) if self.model.needs_all_rows() => self
                .model
                .current(AsOf { generation: self.goal.generation, lsn: self.step.before.max(Lsn(1)) }),
            Source::History(since) => self.model.replay(&self.condition(since)),
            Source::Base(None) => self.held_rows(),
            Source::Base(Some(since)) if self.step.action == Action::Merge => {
                changes(since, &self.base.quoted())
            }
            Source::Base(Some(since)) => {
                let held = format!("({})", self.held_rows());
                format!(
                    "SELECT {} FROM {held} AS {OLD}\nFULL JOIN (\n{}\n) AS {NEW} ON {OLD}.{KEY} = {NEW}.{KEY}\n\
                     WHERE {NEW}.{GONE} IS NOT TRUE",
                    self.columns(|name| format!(
                        "IF({NEW}.{GONE} IS NULL, {OLD}.{name}, {NEW}.{name}) AS {name}"
                    )),
                    changes(since, &held)
                )
            }
        }
    }

    fn columns(&self, item: impl Fn(&str) -> String) -> String {
        let items = self.wanted.fields.iter().map(|field| item(&quote_identifier(&field.name)));
        items.collect::<Vec<_>>().join(", ")
    }

    pub fn job(&self) -> String {
        let base = if self.step.action == Action::Rebuild { successor(self.base) } else { self.base.clone() }
            .quoted();
        let merge = || format!("MERGE {base} AS {OLD}\nUSING (\n{}\n) AS {NEW}", self.source());
        let insert = format!(
            "INSERT ({}) VALUES ({})",
            self.columns(str::to_owned),
            self.columns(|name| format!("{NEW}.{name}"))
        );
        match self.step.action {
            Action::Merge => format!(
                "{} ON {OLD}.{KEY} = {NEW}.{KEY}\n\
                 WHEN MATCHED AND {NEW}.{GONE} THEN DELETE\n\
                 WHEN MATCHED THEN UPDATE SET {}\n\
                 WHEN NOT MATCHED AND NOT {NEW}.{GONE} THEN {insert}",
                merge(),
                self.columns(|name| format!("{name} = {NEW}.{name}"))
            ),
            Action::Refill | Action::Rebuild => format!(
                "{} ON FALSE\nWHEN NOT MATCHED BY SOURCE THEN DELETE\nWHEN NOT MATCHED THEN {insert}",
                merge()
            ),
        }
    }

    /// Counts the partitions that the job would change, and those that the table may have after it. `None` if they
    /// cannot be too many.
    ///
    /// BigQuery has partitions for the years 1960 to 2159, one for all other values and one for
    /// NULL. By month, that makes 2,402.
    pub fn count_partitions(&self) -> Option<String> {
        let partitioning =
            self.wanted.partitioning.as_ref().filter(|it| matches!(it.unit.as_str(), "HOUR" | "DAY"))?;
        let field = self.wanted.fields.iter().find(|field| field.name == partitioning.column)?;
        let select = |row: &str, changes: &str| {
            let (column, unit) = (format!("{row}.{}", quote_identifier(&field.name)), &partitioning.unit);
            let time =
                format!("DATETIME({column}{})", if field.type_name == "TIMESTAMP" { ", 'UTC'" } else { "" });
            format!(
                "SELECT IF(EXTRACT(YEAR FROM {time}) NOT BETWEEN 1960 AND 2159, 'other', \
                 CAST(DATETIME_TRUNC({time}, {unit}) AS STRING)) AS part, {changes} AS changes"
            )
        };
        let (new, base) = (select(NEW, "TRUE"), self.base.quoted());
        let rows = match self.step.action {
            Action::Merge => format!(
                "{new} FROM {NEW} WHERE NOT {NEW}.{GONE}\nUNION ALL\n\
                 {} FROM {base} AS {OLD} LEFT JOIN {NEW} ON {OLD}.{KEY} = {NEW}.{KEY}",
                select(OLD, &format!("{NEW}.{KEY} IS NOT NULL"))
            ),
            Action::Refill => {
                format!("{new} FROM {NEW}\nUNION ALL\n{} FROM {base} AS {OLD}", select(OLD, "TRUE"))
            }
            Action::Rebuild => format!("{new} FROM {NEW}"),
        };
        Some(format!(
            "WITH {NEW} AS (\n{}\n)\nSELECT COUNTIF(changes), COUNT(*)\n\
             FROM (SELECT LOGICAL_OR(changes) AS changes FROM (\n{rows}\n) GROUP BY part)",
            self.source()
        ))
    }
}
