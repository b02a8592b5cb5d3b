//! Reads anything that can be selected from, with the rights of the role that added it.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use bq_cdc_protocol::poll::{Mark, NO_CURSOR, Scale, is_due};
use bq_cdc_protocol::rows::{Action, EntryWriter};
use bq_cdc_protocol::schema::{Kind, RelationInfo, Schema, TABLEOID};
use pgrx::PgSqlErrorCode::{ERRCODE_INSUFFICIENT_PRIVILEGE, ERRCODE_UNDEFINED_OBJECT};

use crate::pg::display::Display;
use crate::pg::query::{self, Event, Failure};
use crate::pg::relation::Attribute;
use crate::pg::{process, role, text, wal};
use crate::source::describe::Table;
use crate::source::guard;
use crate::source::refusal::Refusal;
use crate::source::selection::Selection;
use crate::store::SourceTable;

/// A chunk ends at whichever comes first. An empty one shows that a filter is at work, and no hang.
const CHUNK_BYTES: usize = 1 << 20;
const CHUNK_TIME: Duration = Duration::from_millis(500);
/// In microseconds since 2000. Not every foreign server takes a constant before this.
const YEAR_1000: i64 = -365_242 * 86_400_000_000;

/// Which of a source's rows to read.
#[derive(Clone, Copy)]
pub struct Read {
    /// Only rows whose cursor is at least this, or NULL.
    pub from: Option<i64>,
    /// BigQuery has earlier rows, so one that fails the row filter may be sent as a delete.
    pub is_increment: bool,
    /// The rows before `from` too. They are never sent as deletes, and do not count for the highest cursor.
    pub with_earlier: bool,
}

impl Read {
    pub const EVERYTHING: Self = Self { from: None, is_increment: false, with_earlier: false };

    /// What the query has to give.
    fn bound(self) -> Option<i64> {
        self.from.filter(|_| !self.with_earlier)
    }
}

/// Why a scan ended early.
pub enum Halt<E> {
    Refused(Refusal),
    Failed(Failure),
    Sink(E),
}

/// It must not outlive the transaction, nor the caller's lock on the relation.
pub struct Source<'a> {
    entry: &'a SourceTable,
    display: &'a Display,
    table: Table,
    schema: Schema,
    selection: Selection,
    cursor: Option<(Attribute, Scale)>,
}

impl<'a> Source<'a> {
    pub fn open(entry: &'a SourceTable, display: &'a Display) -> Result<Self, Refusal> {
        let table = Table::open_polled(entry.relation)?;
        let schema = table.schema(&entry.options);
        let selection = Selection::new(&table.root, &schema, &entry.options, &table.root)?;
        if schema.key.iter().any(|&attnum| schema.column(attnum).is_none()) {
            return Err(lost("A column of its key was dropped.", "key"));
        }
        let find = |attnum| {
            let found = table.root.attributes().into_iter().find(|attribute| attribute.attnum == attnum);
            let attribute = found.ok_or_else(|| lost("Its cursor column was dropped.", "cursor_column"))?;
            match attribute.kind() {
                Kind::Timestamp | Kind::Timestamptz => Ok((attribute, Scale::Time)),
                Kind::Int2 | Kind::Int4 | Kind::Int8 => Ok((attribute, Scale::Number)),
                _ => Err(lost("Its cursor column is no longer a timestamp or an integer.", "cursor_column")),
            }
        };
        let cursor = entry.options.polled_cursor().map(find).transpose()?;
        Ok(Self { entry, display, table, schema, selection, cursor })
    }

    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// A cursor finds the rows of a new partition or child as it finds any others.
    pub fn info(&self) -> RelationInfo {
        RelationInfo { attachments: Vec::new(), ..self.table.info(&self.entry.options) }
    }

    pub fn scale(&self) -> Option<Scale> {
        self.cursor.as_ref().map(|&(_, scale)| scale)
    }

    /// The query from its FROM on. The bound is a constant, so that an index or a foreign server can use it.
    fn rows_from(&self, from: Option<i64>) -> String {
        let mut sql = format!("FROM {} t", self.table.root.qualified_name());
        let Some(((attribute, scale), from)) = self.cursor.as_ref().zip(from) else { return sql };
        let cursor = text::quote(&attribute.name);
        sql += &match scale {
            Scale::Time if from < YEAR_1000 => return sql,
            Scale::Time => format!(" WHERE t.{cursor} >= {}", query::time_literal(attribute, from)),
            Scale::Number => format!(" WHERE t.{cursor} >= {from}"),
        };
        if attribute.not_null { sql } else { format!("{sql} OR t.{cursor} IS NULL") }
    }

    fn select(&self, columns: &[Attribute], from: Option<i64>) -> String {
        let cursor = match &self.cursor {
            None => "NULL::pg_catalog.int8".into(),
            Some((attribute, Scale::Time)) => format!("t.{}", text::quote(&attribute.name)),
            Some((attribute, Scale::Number)) => {
                format!("t.{}::pg_catalog.int8", text::quote(&attribute.name))
            }
        };
        let columns: String =
            columns.iter().map(|column| format!(", t.{}", text::quote(&column.name))).collect();
        let tableoid = if self.schema.key.contains(&TABLEOID) { "t.tableoid" } else { "0" };
        format!("SELECT {cursor}, {tableoid}{columns} {}", self.rows_from(from))
    }

    /// How many rows a scan would meet now.
    pub fn count(&self, read: Read, on_start: impl Fn()) -> Result<u64, Failure> {
        let (sql, mut count) = (format!("SELECT pg_catalog.count(*), 0 {}", self.rows_from(read.bound())), 0);
        query::each_row(
            self.entry.options.added_by,
            &self.table.root,
            &[],
            (&sql, self.display),
            &mut |event| {
                match event {
                    Event::Started => on_start(),
                    Event::Row(value, _) => count = value.map_or(0, i64::unsigned_abs),
                }
                ControlFlow::Continue(())
            },
        )?;
        Ok(count)
    }

    /// Gives the rows to `sink` in chunks of [`bq_cdc_protocol::rows`] entries.
    /// Returns how many it met, whatever the filter, and the highest cursor.
    pub fn scan<E>(
        &mut self,
        read: Read,
        on_start: impl Fn(),
        mut sink: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(u64, Option<Mark>), Halt<E>> {
        // One row dated in the future would otherwise hide every change until then.
        let ceiling = if self.scale() == Some(Scale::Time) { process::now() } else { i64::MAX };
        // The role may have no right to the others, and a foreign server need not send them.
        let (options, mut columns) = (&self.entry.options, self.table.root.attributes());
        let treatments = options.treatments(&self.table.root);
        columns.retain(|column| treatments.of(column).is_read() || options.filters_by(column.attnum));
        let sends_deletes = read.is_increment && options.table.spec.options.sends_filtered_keys();
        let keys = sends_deletes.then(|| Selection::of_keys(&self.table.root, &self.schema, options));
        let mut keys = keys.transpose().map_err(Halt::Refused)?;
        let (sql, root, selection) =
            (self.select(&columns, read.bound()), &self.table.root, &mut self.selection);
        let (mut entries, mut sent_at) = (EntryWriter::default(), Instant::now());
        let (mut count, mut highest, mut first_row_at, mut outcome) = (0, None, None, Ok(()));
        let mut take = |event: Event| {
            let Event::Row(cursor, row) = event else {
                // An asynchronous commit can be visible, and then be lost in a crash.
                wal::flush_all();
                on_start();
                // The query may have found a part that came after the table was opened.
                return guard::check(root, root, options).map_err(Halt::Refused);
            };
            let cursor = cursor.unwrap_or(NO_CURSOR);
            let is_due = is_due(cursor, read.from);
            highest = highest
                .max(Some(cursor).filter(|&cursor| is_due && cursor != NO_CURSOR && cursor <= ceiling));
            count += 1;
            first_row_at.get_or_insert_with(process::now);
            if selection.passes(root, row).map_err(Halt::Refused)? {
                selection
                    .write(&mut entries, root, (Action::Insert, cursor as u64), row)
                    .map_err(Halt::Refused)?;
            } else if let Some(keys) = keys.as_mut().filter(|_| is_due) {
                keys.write(&mut entries, root, (Action::Delete, cursor as u64), row)
                    .map_err(Halt::Refused)?;
            }
            if entries.bytes().len() >= CHUNK_BYTES || sent_at.elapsed() >= CHUNK_TIME {
                sink(entries.bytes()).map_err(Halt::Sink)?;
                entries.clear();
                sent_at = Instant::now();
            }
            Ok(())
        };
        query::each_row(options.added_by, root, &columns, (&sql, self.display), &mut |event| {
            if outcome.is_ok() {
                outcome = take(event);
            }
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })
        .map_err(Halt::Failed)?;
        outcome?;
        if !entries.bytes().is_empty() {
            sink(entries.bytes()).map_err(Halt::Sink)?;
        }
        Ok((count, highest.zip(first_row_at).map(|(cursor, time)| Mark { cursor, time })))
    }
}

/// What to add to an error of a query that ran with fewer rights than its reader has, if they were too few.
pub fn rights_hint(Failure { raised, ran_as }: &Failure) -> Option<String> {
    let whose = match ran_as.map(role::name) {
        _ if ![ERRCODE_INSUFFICIENT_PRIVILEGE, ERRCODE_UNDEFINED_OBJECT].contains(&raised.code) => {
            return None;
        }
        None => String::new(),
        Some(Some(owner)) => format!(", so this query ran as {owner}"),
        Some(None) => ", so this query ran with the rights of PUBLIC alone".into(),
    };
    Some(format!(
        "A view, a function or a domain has only the rights that its owner and the source's reader share{whose}. \
         Give them one owner who has the right, and have that role or a superuser add the source."
    ))
}

fn lost(detail: &str, option: &str) -> Refusal {
    let hint = format!("Give bq_cdc.alter_table another {option}.");
    Refusal { sqlstate: "42703", detail: detail.into(), hint }
}
