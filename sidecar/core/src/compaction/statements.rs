//! The statements of a compaction.

use bq_cdc_bigquery_types::{Table as Object, TableRef, quote_identifier, quote_string};
use bq_cdc_protocol::position::{Lsn, Position};

use super::partitions::{Scheme, Survey};
use super::step::{Action, Since, Source, Step};
use crate::googlesql::history::{AsOf, GONE, Model, NEW, OLD};
use crate::layout::{KEY, SEQUENCE_NUMBER, SORT_KEYS, SOURCE_TIMESTAMP};
use crate::state::compaction::Base;
use crate::time::POSTGRES_EPOCH_MICROS;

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

pub struct Statements {
    pub(super) model: Model,
    pub(super) base: TableRef,
    /// What the base table holds, and the generation that it is to hold.
    pub(super) held: Option<Base>,
    pub(super) generation: u64,
    pub(super) wanted: Object,
    pub(super) step: Step,
}

impl Statements {
    /// Picks the job's rows from the history, which is `h`. Only the bound on the time prunes partitions.
    fn condition(&self, since: Since) -> String {
        let position = |commit: Lsn| quote_string(&Position::change(commit, 0, Position::OLD).to_string());
        let mut parts = vec![
            format!(
                "h.{SOURCE_TIMESTAMP} >= TIMESTAMP_MICROS({})",
                since.oldest.saturating_add(POSTGRES_EPOCH_MICROS)
            ),
            format!("h.{SORT_KEYS}[OFFSET(0)] = '{:016x}'", self.generation),
        ];
        parts.extend(since.commit.map(|commit| format!("h.{SEQUENCE_NUMBER} >= {}", position(commit))));
        // A copied row's number begins with zeros, and is before any commit's.
        parts.push(format!("h.{SEQUENCE_NUMBER} < {}", position(self.step.before.max(Lsn(1)))));
        parts.join(" AND ")
    }

    /// The changes to merge, or else all the rows that the table is to have. A merge reads the base table `among` its partitions.
    fn source(&self, among: &str) -> String {
        let held = || self.model.held_rows(&self.base, self.held.as_ref());
        match self.step.source {
            Source::History(_) if self.model.needs_all_rows() => {
                self.model.current(AsOf { generation: self.generation, lsn: self.step.before.max(Lsn(1)) })
            }
            Source::History(since) => self.model.replay(&self.condition(since)),
            Source::Base(None) => held(),
            Source::Base(Some(since)) if self.step.action == Action::Merge => {
                let rows = format!("(SELECT * FROM {} AS {OLD} WHERE TRUE{among})", self.base.quoted());
                self.model.net_changes(&self.condition(since), &rows)
            }
            Source::Base(Some(since)) => self.model.applied(&held(), &self.condition(since)),
        }
    }

    fn columns(&self, item: impl Fn(&str) -> String) -> String {
        let items = self.wanted.fields.iter().map(|field| item(&quote_identifier(&field.name)));
        items.collect::<Vec<_>>().join(", ")
    }

    pub fn action(&self) -> Action {
        self.step.action
    }

    /// `survey` is the result of [`Self::survey`], if that has a query.
    pub fn job(&self, survey: Option<&Survey>) -> String {
        let base =
            if self.step.action == Action::Rebuild { successor(&self.base) } else { self.base.clone() };
        let among = |(scheme, survey): (Scheme, _)| format!(" AND {}", scheme.condition(OLD, survey));
        let among = Scheme::of(&self.wanted).zip(survey).map(among).unwrap_or_default();
        let merge = format!("MERGE {} AS {OLD}\nUSING (\n{}\n) AS {NEW}", base.quoted(), self.source(&among));
        let insert = format!(
            "INSERT ({}) VALUES ({})",
            self.columns(str::to_owned),
            self.columns(|name| format!("{NEW}.{name}"))
        );
        match self.step.action {
            // Google promises to prune by the clauses, and the insert needs the same condition in ON.
            Action::Merge => format!(
                "{merge} ON {OLD}.{KEY} = {NEW}.{KEY}{among}\n\
                 WHEN MATCHED AND {NEW}.{GONE}{among} THEN DELETE\n\
                 WHEN MATCHED{among} THEN UPDATE SET {}\n\
                 WHEN NOT MATCHED AND NOT {NEW}.{GONE} THEN {insert}",
                self.columns(|name| format!("{name} = {NEW}.{name}"))
            ),
            Action::Refill | Action::Rebuild => {
                format!(
                    "{merge} ON FALSE\nWHEN NOT MATCHED BY SOURCE THEN DELETE\nWHEN NOT MATCHED THEN {insert}"
                )
            }
        }
    }

    /// Finds the partitions that the job would change, and those that the table may have after it. `None` if the job
    /// changes them all, and they cannot be too many.
    pub fn survey(&self) -> Option<String> {
        let scheme = Scheme::of(&self.wanted)?;
        let (column, base) = (quote_identifier(scheme.column), self.base.quoted());
        let new = || {
            format!(
                "SELECT {NEW}.{column} AS value, TRUE AS changes, FALSE AS has FROM (\n{}\n) AS {NEW}",
                self.source("")
            )
        };
        let rows = match (self.step.action, self.step.source) {
            (Action::Merge, Source::Base(Some(since))) => format!(
                "WITH {NEW} AS (\n{}\n)
SELECT _etl_value AS value, TRUE AS changes, FALSE AS has FROM {NEW} WHERE NOT {GONE}
UNION ALL
SELECT {OLD}.{column}, {NEW}.{KEY} IS NOT NULL, TRUE
FROM {base} AS {OLD} LEFT JOIN (SELECT DISTINCT {KEY} FROM {NEW}) AS {NEW} ON {OLD}.{KEY} = {NEW}.{KEY}",
                self.model.touched(
                    &self.condition(since),
                    self.model.columns.iter().find(|it| it.name == scheme.column)?
                )
            ),
            _ if !scheme.can_have_too_many() => return None,
            (Action::Rebuild, _) => new(),
            _ => format!("{}\nUNION ALL\nSELECT {OLD}.{column}, TRUE, FALSE FROM {base} AS {OLD}", new()),
        };
        Some(scheme.survey(&rows))
    }
}
