//! Finds the columns of an erasure's keys in each table that may have its rows, and records how it goes.

use bq_cdc_bigquery_types::{Field, Table as Object, TableRef};
use bq_cdc_protocol::erasure::{Confirmation, Erasure, KeyColumn};
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::names;
use bq_cdc_protocol::schema::{Schema, TABLEOID};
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
    /// The columns that have values in a form which is withheld.
    pub mixed: Vec<String>,
}

impl Counts {
    /// `None` if this is not the row of a survey.
    pub fn read(row: &[Option<String>], selection: &Selection) -> Option<Self> {
        let numbers = row.iter().map(|cell| cell.as_ref()?.parse().ok()).collect::<Option<Vec<u64>>>()?;
        let &[rows, doomed, bereft, ref doubts @ ..] = &numbers[..] else { return None };
        let mixed = selection.doubts.iter().zip(doubts).filter(|(_, count)| **count > 0);
        Some(Self { rows, doomed, bereft, mixed: mixed.map(|((name, _), _)| name.clone()).collect() })
    }
}

fn lacks(table: &TableRef, key: &KeyColumn) -> Problem {
    Problem::new(
        format!("it is not known which column of {table} is \"{}\"", key.name),
        "Take the rows out of that table yourself and give it a column of that name, or delete it.",
    )
}

/// The field that has the key column's own name.
fn namesake(fields: &[Field], key: &KeyColumn) -> Option<Mapped> {
    let name = folded(&names::column_name(&key.name));
    let field = fields.iter().find(|field| folded(&field.name) == name)?;
    let (source_name, bq_type) = (key.name.clone(), Type::find(&field.type_name)?);
    Some(Mapped { attnum: i16::MAX, source_name, bq_type, name: field.name.clone() })
}

fn column_of(fields: Vec<Mapped>, layout: &Layout) -> Option<Column> {
    let last = fields.last()?.clone();
    let fields = fields.into_iter().map(|field| Mapped { attnum: last.attnum, ..field }).collect();
    Some(Column::new(&last, &Layout { fields, defaults: layout.defaults.clone(), ..Layout::default() }))
}

/// For a table or a view that has one row for each of the source's, under the source's names.
pub fn select_plain(
    erasures: &[Erasure],
    name: &TableRef,
    table: &Object,
) -> Result<Vec<Selection>, Problem> {
    Selection::of(erasures, |key| {
        column_of(Vec::from_iter(namesake(&table.fields, key)), &Layout::default())
            .ok_or_else(|| lacks(name, key))
    })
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
    pub fn former(table: TableRef, bounds: &Bounds, history: Object, versions: Option<&str>) -> Option<Self> {
        let (schema, lineage): (&Schema, _) = (&bounds.state.run.as_ref()?.schema, Lineage::read(versions));
        let mut layout = Layout::default();
        layout.take_over(schema, &history.fields, lineage.fields(schema, &history.fields));
        layout.fields.retain(|field| history.fields.iter().any(|found| found.name == field.name));
        layout.show(schema);
        let collated =
            Vec::from_iter(history.fields.iter().filter(|it| it.is_collated()).map(|it| it.name.clone()));
        let model = Model::bare(table.clone(), &layout, (&schema.key, lineage.kinds), &collated);
        Some(Self { table, model, layout, fields: history.fields, before: None })
    }

    /// A field that no column is known to have had counts if it has the name.
    pub fn select(&self, erasures: &[Erasure]) -> Result<Vec<Selection>, Problem> {
        let Self { table, layout, fields, .. } = self;
        Selection::of(erasures, |key| {
            let named = || {
                layout.shown.iter().chain(layout.fields.iter().rev()).find(|it| it.source_name == key.name)
            };
            let attnum = key.attnum.or_else(|| Some(named()?.attnum));
            let stray = namesake(fields, key)
                .filter(|stray| layout.fields.iter().all(|field| field.name != stray.name));
            let own = layout.fields.iter().filter(|field| Some(field.attnum) == attnum).cloned();
            column_of(stray.into_iter().chain(own).collect(), layout).ok_or_else(|| lacks(table, key))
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
pub fn claim(table: &Table, sql: &str, counts: &Counts, now_ms: u64) {
    // A merge takes a deleted row out of the base table, but neither a soft-deleted nor a kept one.
    let keeps_rows = |has_soft_deletes| has_soft_deletes || table.choices.keep_detached;
    table.edit(|state| {
        if state.compaction.base.as_ref().is_some_and(|base| keeps_rows(base.has_soft_deletes)) {
            state.compaction.handle(Event::Lost);
        }
        forgetting::claim(state, sql, now_ms);
    });
    if counts.bereft > 0 {
        table.recopy("A row that goes on had a large value only in a version that is erased.");
    }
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
