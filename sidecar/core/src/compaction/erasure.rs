//! Finds the columns of an erasure's keys in each table that may have its rows, and records how it goes.

use bq_cdc_bigquery_types::{Field, Table as Object, TableRef};
use bq_cdc_protocol::erasure::{Confirmation, Erasure, KeyColumn};
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::names;
use bq_cdc_protocol::schema::TABLEOID;
use bq_cdc_protocol::types::Type;

use super::forgetting::{self, Bounds};
use crate::googlesql::history::{AsOf, Column, Erasing, Lineage, Model, Selection};
use crate::layout::{Layout, Mapped, folded};
use crate::scheduler::Table;
use crate::state::compaction::Event;

/// A history to erase from.
pub struct Subject {
    pub table: TableRef,
    model: Model,
    layout: Layout,
    fields: Vec<Field>,
    before: Option<AsOf>,
}

/// What [`Erasing::survey`] has counted.
pub struct Counts {
    pub rows: u64,
    pub doomed: u64,
    bereft: u64,
    unlinked: u64,
    /// The columns that have values in a form which is withheld.
    pub mixed: Vec<String>,
}

impl Counts {
    pub fn read(row: &[Option<String>], selection: &Selection) -> Result<Self, Problem> {
        let numbers = row.iter().map(|cell| cell.as_ref()?.parse().ok()).collect::<Option<Vec<u64>>>();
        let Some(&[rows, doomed, bereft, unlinked, ref doubts @ ..]) = numbers.as_deref() else {
            return Err(Problem::new("BigQuery did not count the rows", "The sidecar keeps trying."));
        };
        let mixed = selection.doubts.iter().zip(doubts).filter(|(_, count)| **count > 0);
        let unlinked = if selection.has_two_forms { unlinked } else { 0 };
        Ok(Self { rows, doomed, bereft, unlinked, mixed: mixed.map(|((name, _), _)| name.clone()).collect() })
    }

    /// Refuses a job that would lose a value of the source's, or the last trace of versions that it leaves behind.
    pub fn check(&self, table: &Table) -> Result<(), Problem> {
        if self.bereft > 0 {
            table.recopy("A row that goes on has a large value only in a version that is to be erased.");
            Err(Problem::new("the table must first be copied again", "It goes on after that."))
        } else if self.unlinked > 0 {
            Err(Problem::new(
                "one of the rows had another key when a mask on that came or went, so its versions from before cannot be found",
                "Call bq_cdc.erase for the key that it had then, or withdraw the request with bq_cdc.cancel_erasure.",
            ))
        } else {
            Ok(())
        }
    }
}

/// In the table's present history.
fn attnum(Bounds { state, .. }: &Bounds, key: &KeyColumn) -> Option<i16> {
    let mut known = state.layout.shown.iter().chain(state.layout.fields.iter().rev());
    key.attnum.or_else(|| Some(known.find(|it| it.source_name == key.name)?.attnum))
}

/// Refuses a request whose columns a swap or a restore has made unknown.
pub fn check_columns(bounds: &Bounds, erasure: &Erasure) -> Result<(), Problem> {
    erasure.columns.iter().find(|key| attnum(bounds, key).is_none()).map_or(Ok(()), |key| {
        Err(Problem::new(
            format!("the table no longer has the column \"{}\" of request {}", key.name, erasure.id),
            format!(
                "Call bq_cdc.erase with its present columns, and run: SELECT bq_cdc.cancel_erasure({});",
                erasure.id
            ),
        ))
    })
}

/// The fields that have one of the names which the key's column has had, the last first.
fn namesakes(bounds: &Bounds, key: &KeyColumn, fields: &[Field]) -> Vec<Mapped> {
    let own =
        bounds.state.layout.fields.iter().rev().filter(|field| Some(field.attnum) == attnum(bounds, key));
    let find = |name: &String| {
        let field = fields.iter().find(|field| folded(&field.name) == folded(&names::column_name(name)))?;
        let (source_name, bq_type) = (name.clone(), Type::find(&field.type_name)?);
        Some(Mapped { attnum: i16::MAX, source_name, bq_type, name: field.name.clone() })
    };
    std::iter::once(&key.name).chain(own.map(|field| &field.source_name)).filter_map(find).collect()
}

fn column_of(fields: Vec<Mapped>, layout: &Layout) -> Option<Column> {
    let first = fields.first()?.clone();
    let fields = fields.into_iter().map(|field| Mapped { attnum: first.attnum, ..field }).collect();
    Some(Column::new(&first, &Layout { fields, defaults: layout.defaults.clone(), ..Layout::default() }))
}

/// For a table or a view that has one row for each of the source's, under the source's names.
pub fn select_plain(
    bounds: &Bounds,
    erasures: &[Erasure],
    table: &Object,
) -> Result<Vec<Selection>, Problem> {
    Selection::of(erasures, |key| column_of(namesakes(bounds, key, &table.fields), &Layout::default()))
}

impl Subject {
    pub fn present(table: &Table, bounds: &Bounds, history: Object) -> Self {
        let (model, layout) = (bounds.model.clone(), bounds.state.layout.clone());
        Self {
            table: table.public_table(),
            model,
            layout,
            fields: history.fields,
            before: Some(bounds.before),
        }
    }

    /// One that the table has left behind. `versions` is the query of its `<name>_versions`.
    pub fn former(table: TableRef, bounds: &Bounds, history: Object, versions: Option<&str>) -> Self {
        let (schema, lineage, mut layout) = (&bounds.schema, Lineage::read(versions), Layout::default());
        // Its columns may have been renamed since.
        let renamed = bounds.state.layout.fields.iter().filter(|field| {
            let is_former_name = schema.columns.iter().all(|column| column.name != field.source_name);
            is_former_name
                && history
                    .fields
                    .iter()
                    .any(|it| (&it.name, it.type_name.as_str()) == (&field.name, field.bq_type.name()))
        });
        layout.take_over(
            schema,
            &history.fields,
            [lineage.fields(schema, &history.fields), renamed.cloned().collect()].concat(),
        );
        layout.fields.retain(|field| history.fields.iter().any(|found| found.name == field.name));
        layout.show(schema);
        let collated =
            Vec::from_iter(history.fields.iter().filter(|it| it.is_collated()).map(|it| it.name.clone()));
        let model = Model::bare(table.clone(), &layout, (&schema.key, lineage.kinds), &collated);
        Self { table, model, layout, fields: history.fields, before: None }
    }

    /// A field that is of none of today's columns counts too, if it has the name: its column may have been replaced.
    pub fn select(&self, bounds: &Bounds, erasures: &[Erasure]) -> Result<Vec<Selection>, Problem> {
        let Layout { fields, shown, .. } = &self.layout;
        let is_stray = |name: &str| {
            !fields.iter().any(|field| field.name == name && shown.iter().any(|it| it.attnum == field.attnum))
        };
        Selection::of(erasures, |key| {
            let own = fields.iter().filter(|field| Some(field.attnum) == attnum(bounds, key)).cloned();
            let strays =
                namesakes(bounds, key, &self.fields).into_iter().filter(|field| is_stray(&field.name));
            column_of(own.chain(strays).collect(), &self.layout)
        })
    }

    pub fn erasing<'a>(&'a self, selection: &'a Selection) -> Erasing<'a> {
        let partition = self.layout.fields.iter().find(|field| field.attnum == TABLEOID);
        Erasing {
            model: &self.model,
            selection,
            partition: partition.map(|it| it.name.as_str()),
            before: self.before,
        }
    }
}

/// Claims the job that erases from the table's present history.
pub fn claim(table: &Table, sql: &str, now_ms: u64) {
    // A merge takes a deleted row out of the base table, but neither a soft-deleted nor a kept one.
    let keeps_rows = |has_soft_deletes| has_soft_deletes || table.choices.keep_detached;
    table.edit(|state| {
        if state.compaction.base.as_ref().is_some_and(|base| keeps_rows(base.has_soft_deletes)) {
            state.compaction.handle(Event::Lost);
        }
        forgetting::claim(state, sql, now_ms);
    });
}

/// Has Postgres give the other form of these columns' values.
pub fn ask_for_other_forms(table: &Table, columns: Vec<String>) {
    table.edit(|state| {
        state.forgetting.mixed.extend(columns);
        state.forgetting.mixed.sort();
        state.forgetting.mixed.dedup();
    });
}

/// A query has found none of their rows, among so many of the history's. `now` is in microseconds since 2000.
pub fn confirm(table: &Table, erasures: &[Erasure], time_travel_hours: i64, (now, rows): (i64, u64)) {
    table.edit(|state| state.forgetting.erased = Some((now, rows)));
    table.confirm_erasures(erasures.iter().map(|erasure| Confirmation { id: erasure.id, time_travel_hours }));
}
