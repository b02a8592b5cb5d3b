//! The view `_bq_cdc_sync`, and the table behind it.

use bq_cdc_bigquery_types::{Descriptor, Table as Object, TableRef, Wire, WireField};
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::names::SYNC_VIEW;
use bq_cdc_protocol::types::Type;
use bytes::Bytes;

use crate::encode::wire;
use crate::layout::{self, shown_field};
use crate::objects::{definition, expiry};
use crate::time::POSTGRES_EPOCH_MICROS;

/// Every server that writes to the dataset shares the two objects, so they name no owner.
const LABEL: (&str, &str) = ("bq_cdc_sync", "1");
/// The first two are the key.
const COLUMNS: [(&str, Type); 4] =
    [("kind", Type::String), ("name", Type::String), ("text", Type::String), ("time", Type::Timestamp)];

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// A table without one does not show.
    State(Option<&'static str>),
    /// With the clock that it follows, if any.
    Time(Option<i64>, Option<String>),
    Clock(i64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// Of a table or a clock.
    pub name: String,
    pub value: Value,
    /// The row with the highest stays.
    pub order: (i64, i64),
}

impl Row {
    /// Those that take a table out, whose objects were deleted at this time.
    pub fn deleting(name: &str, time: i64) -> Vec<Self> {
        let row = |value| Self { name: name.into(), value, order: (time, 0) };
        vec![row(Value::State(None)), row(Value::Time(None, None))]
    }
}

pub fn table(project: &str, dataset: &str) -> TableRef {
    TableRef { project: project.into(), dataset: dataset.into(), table: format!("{SYNC_VIEW}_rows") }
}

/// The table and then the view.
pub fn objects(table: &TableRef) -> [(TableRef, Object); 2] {
    let blank = Object { labels: [(LABEL.0.into(), LABEL.1.into())].into(), ..Object::default() };
    let query = format!(
        "SELECT s.name AS bq_name, s.text AS state, IF(c.time > t.time, c.time, t.time) AS synced_through
FROM {0} AS s
LEFT JOIN {0} AS t ON t.kind = 'time' AND t.name = s.name
LEFT JOIN {0} AS c ON c.kind = 'clock' AND c.name = t.text
WHERE s.kind = 'state' AND s.text IS NOT NULL",
        table.quoted()
    );
    let rows = Object {
        description: Some(format!("The rows behind {SYNC_VIEW}. Query that.")),
        fields: COLUMNS.map(|(name, bq_type)| shown_field(name, bq_type, None)).into(),
        primary_key: COLUMNS[..2].iter().map(|(name, _)| (*name).into()).collect(),
        ..blank.clone()
    };
    let description =
        Some("For each table of bq_cdc, the time up to which every commit can be queried.".into());
    let view = Object { description, view: Some(query), ..blank };
    [(table.clone(), rows), (TableRef { table: SYNC_VIEW.into(), ..table.clone() }, view)]
}

pub fn is_ours(object: &Object) -> bool {
    object.labels.contains_key(LABEL.0)
}

/// The patch that makes `actual` serve, and frees it from its dataset's expiry.
pub fn patch(name: &TableRef, actual: &Object, wanted: &Object) -> Result<Option<Object>, Problem> {
    if !is_ours(actual) {
        return Err(Problem::new(
            format!("{name} was not made by bq_cdc"),
            "Delete or rename it in BigQuery.",
        ));
    }
    definition::patch(name, actual, &Object { description: None, ..wanted.clone() }, expiry::all(actual))
}

pub fn descriptor() -> Descriptor {
    let columns = COLUMNS.map(|(name, bq_type)| (name, layout::wire(bq_type)));
    let all = columns
        .into_iter()
        .chain([("_CHANGE_TYPE", Wire::String), ("_CHANGE_SEQUENCE_NUMBER", Wire::String)]);
    Descriptor::new(&Vec::from_iter(all.map(|(name, wire)| WireField {
        name: name.into(),
        wire,
        repeated: false,
    })))
}

/// The body of a `ProtoRows` message. Nothing is deleted, since BigQuery soon forgets the order of a deleted row.
pub fn encode(rows: &[Row]) -> Bytes {
    let (mut body, mut cells) = (Vec::new(), Vec::new());
    for Row { name, value, order: (began, sequence) } in rows {
        let (kind, text, time) = match value {
            Value::State(state) => ("state", *state, None),
            Value::Time(time, clock) => ("time", clock.as_deref(), *time),
            Value::Clock(time) => ("clock", None, Some(*time)),
        };
        let order = format!("{:x}/{:x}", began.max(&0), sequence.max(&0));
        cells.clear();
        for (number, cell) in
            [(1, Some(kind)), (2, Some(name)), (3, text), (5, Some("UPSERT")), (6, Some(&order))]
        {
            cell.inspect(|cell| wire::bytes(&mut cells, number, cell.as_bytes()));
        }
        time.inspect(|time| wire::integer(&mut cells, 4, time + POSTGRES_EPOCH_MICROS));
        wire::bytes(&mut body, 1, &cells);
    }
    body.into()
}
