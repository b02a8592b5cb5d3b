//! What a table's objects in BigQuery should look like, and whose they are. No I/O.

use std::collections::BTreeMap;

use bq_cdc_bigquery::{Field, Mode, Table as Object, TableRef, quote_identifier};
use bq_cdc_protocol::message::{Problem, WriteMode};
use bq_cdc_protocol::schema::Schema;

use crate::layout::{self, Layout, folded};

const SOURCE: &str = "bq_cdc_source";
const MODE: &str = "bq_cdc_mode";
const GENERATION: &str = "bq_cdc_generation";
/// On a mirror's view: its physical table's name, less the view's.
const SHOWS: &str = "bq_cdc_shows";

/// The source table and mode that an object is labelled with.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub source: &'a str,
    pub mode: WriteMode,
}

impl Owner<'_> {
    fn labels(self, generation: u64) -> BTreeMap<String, String> {
        [(SOURCE, self.source), (MODE, self.mode.name()), (GENERATION, &generation.to_string())]
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .into()
    }

    /// Refuses an object that is not this source's in this mode.
    pub fn check(self, name: &TableRef, object: &Object) -> Result<(), Problem> {
        let label = |name| object.labels.get(name).map(String::as_str);
        let fault = match (label(SOURCE), label(MODE)) {
            (Some(source), Some(mode)) if source == self.source && mode == self.mode.name() => return Ok(()),
            (Some(source), Some(_)) if source == self.source => "holds this table in the other write mode",
            (Some(_), _) => "holds another table, or this table of another database",
            (None, _) => "was not made by bq_cdc",
        };
        let hint = "Delete it in BigQuery, or remove the table here and add it with another bq_name.";
        Err(Problem::new(format!("the BigQuery table {name} {fault}"), hint))
    }

    /// The table that rows are appended to.
    pub fn physical(self, generation: u64, schema: &Schema, layout: &Layout) -> Object {
        let source =
            layout.fields.iter().map(|field| Field::new(&field.name, field.bq_type.name(), Mode::Nullable));
        let own = layout::own_columns(self.mode).into_iter();
        let own = own.map(|own| {
            Field::new(
                own.name,
                own.bq_type.name(),
                if own.repeated { Mode::Repeated } else { Mode::Nullable },
            )
        });
        let mut table = Object {
            labels: self.labels(generation),
            fields: source.chain(own).collect(),
            ..Default::default()
        };
        if self.mode == WriteMode::AppendOnly {
            table.partition_by_day = Some(layout::SOURCE_TIMESTAMP.into());
            return table;
        }
        table.clustering = layout.clustering(schema);
        table.primary_key = layout.key_fields(schema).iter().map(|field| field.name.clone()).collect();
        if !layout::has_plain_key(schema) {
            table.fields.push(Field::new(layout::KEY, "STRING", Mode::Nullable));
            table.primary_key = vec![layout::KEY.into()];
        }
        for field in table.fields.iter_mut().filter(|field| table.primary_key.contains(&field.name)) {
            field.mode = Mode::Required;
        }
        table
    }

    /// A mirror's view, which carries what a physical table cannot: renames, drops and defaults.
    pub fn view(self, name: &TableRef, physical: &TableRef, generation: u64, layout: &Layout) -> Object {
        // No source column can have this name, so it hides none.
        const ROW: &str = "_etl_row";
        let mut items = Vec::new();
        for shown in &layout.shown {
            let Some(field) = layout.fields.iter().find(|field| field.attnum == shown.attnum) else {
                continue;
            };
            let mut value = format!("{ROW}.{}", quote_identifier(&field.name));
            if let Some((attnum, default)) =
                layout.defaults.iter().find(|(attnum, _)| *attnum == shown.attnum)
            {
                value = format!("IF({ROW}.{} < {attnum}, {default}, {value})", layout::LAST_ATTNUM);
            }
            items.push(format!("{value} AS {}", quote_identifier(&shown.name)));
        }
        items.push(format!("{ROW}.{}", layout::EXACT));
        let mut labels = self.labels(generation);
        labels.insert(SHOWS.into(), physical.table.strip_prefix(&name.table).unwrap_or_default().into());
        let sql = format!("SELECT\n  {}\nFROM {} AS {ROW}", items.join(",\n  "), physical.quoted());
        Object { labels, view: Some(sql), ..Default::default() }
    }
}

pub fn generation(object: &Object) -> Option<u64> {
    object.labels.get(GENERATION)?.parse::<u32>().ok().map(u64::from)
}

/// The physical table behind a mirror's view.
pub fn shown_table(name: &TableRef, view: &Object) -> Option<String> {
    view.labels
        .get(SHOWS)
        .filter(|suffix| suffix.starts_with("__g"))
        .map(|suffix| format!("{}{suffix}", name.table))
}

/// The patch that makes `actual` serve as `wanted`, if it does not. Columns are only ever added,
/// and what users have set is kept.
pub fn patch(name: &TableRef, actual: &Object, wanted: &Object) -> Result<Option<Object>, Problem> {
    let mut patch = Object { etag: actual.etag.clone(), labels: actual.labels.clone(), ..Default::default() };
    patch.labels.extend(wanted.labels.clone());
    let present: BTreeMap<_, _> = actual.fields.iter().map(|field| (folded(&field.name), field)).collect();
    let mut added = Vec::new();
    for field in &wanted.fields {
        match present.get(&folded(&field.name)) {
            None => added.push(field.clone()),
            Some(found) if found.type_name == field.type_name => {}
            Some(found) => {
                let message = format!(
                    "column {} of {name} is {}, not {}",
                    field.name, found.type_name, field.type_name
                );
                return Err(Problem::new(
                    message,
                    "Undo the change in BigQuery, or delete the table there for a new copy.",
                ));
            }
        }
    }
    if !added.is_empty() {
        patch.fields = [actual.fields.clone(), added].concat();
    }
    patch.view = wanted.view.clone().filter(|_| wanted.view != actual.view);
    Ok((patch.labels != actual.labels || !patch.fields.is_empty() || patch.view.is_some()).then_some(patch))
}
