//! Takes rows out of BigQuery that the source no longer has. A query finds them, and each is sent back as a delete.
//!
//! A pass that is cut short is not resumed, since a query's rows come in no fixed order. Its streams are
//! closed, and the next pass's query no longer finds the rows that it has taken out.

use std::sync::Arc;

use bq_cdc_protocol::position::Position;
use bq_cdc_protocol::schema::{Schema, TABLEOID};
use bq_cdc_protocol::types::Type;
use bytes::Bytes;

use crate::delivery::{Action, Scope, Step, Streams, Transport, Writer, Writes};
use crate::encode::{Anchor, Change, Stamp, removal_columns, returned_sql};
use crate::failure::{Failure, Pending};
use crate::lanes::lane_set::LaneSetId;
use crate::layout::{self, EXACT, KEY};
use crate::scheduler::Table;
use crate::state::{Damage, TableState};
use crate::time::Time;
use crate::verify::digest;
use crate::verify::replica::{ROW, Replica};

pub struct Removal<T: Transport> {
    writer: Writer<T>,
    schema: Schema,
    /// Of the query's columns in the schema.
    places: Vec<usize>,
    /// Of the last row.
    stamp: Stamp,
    pub query: String,
}

impl<T: Transport> Writes<T> for Removal<T> {
    fn writer(&mut self) -> Option<&mut Writer<T>> {
        Some(&mut self.writer)
    }
}

impl<T: Transport> Removal<T> {
    /// `None` if the table has lost its generation.
    pub(super) fn new(
        table: &Arc<Table>,
        streams: &Arc<Streams<T>>,
        (set, anchor): (LaneSetId, Anchor),
        damage: &Damage,
        now: Time,
    ) -> Result<Option<Self>, Failure> {
        let state = table.state(TableState::clone);
        let among = if damage.keys.is_empty() { &damage.left[..] } else { &[] };
        let (Some(run), Some(generation), Some(replica)) =
            (state.sound_run(), state.generation, Replica::stored(table, &state, anchor.at, among))
        else {
            return Ok(None);
        };
        let (first, end) = (Position::default(), Position { major: 1, ..Position::default() });
        let scope = Scope::Copy { generation, anchor: Some(anchor), first, end };
        Ok(Some(Self {
            writer: Writer::new(table, streams, set, scope, now)?,
            places: removal_columns(table.choices.mode, &run.schema)
                .iter()
                .map(|&(place, _)| place)
                .collect(),
            stamp: Stamp { change: Change::Removed, position: first, generation, time: anchor.time },
            query: query(table, &run.schema, &replica, damage),
            schema: run.schema.clone(),
        }))
    }

    pub fn lanes(&mut self) -> &mut Writer<T> {
        &mut self.writer
    }

    pub fn poll_open(&mut self) -> Step<()> {
        match self.writer.has_plan() {
            true => Ok(()),
            false => Err(Pending::Action(Action::Plan(Box::new(self.schema.clone()), Vec::new()))),
        }
    }

    /// Pushes some of the query's rows to the writer. `None` if they are not what was asked for.
    pub fn receive(&mut self, rows: &[Vec<Option<String>>]) -> Option<()> {
        let (plan, mut cells, mut ends) = (self.writer.plan()?, Vec::new(), vec![0]);
        for row in rows {
            plan.removal(&self.places, row, &mut cells)?;
            ends.push(cells.len());
        }
        let frame = Bytes::from(cells);
        for bounds in ends.windows(2) {
            self.stamp.position.ordinal += 1;
            self.writer.push(self.stamp, &frame, &frame[bounds[0]..bounds[1]]);
        }
        Some(())
    }
}

fn query(table: &Table, schema: &Schema, replica: &Replica, damage: &Damage) -> String {
    let columns = removal_columns(table.choices.mode, schema).into_iter();
    let mut items: Vec<_> =
        columns.map(|(_, column)| returned_sql(column.bq_type, &replica.value(column.attnum))).collect();
    // Rows without a key are told apart by their exact texts too, and so are keys that can be flagged.
    let needs_exact = schema.key.is_empty() || !table.is_mirror() && !layout::has_plain_key(schema);
    let exact = needs_exact.then(|| returned_sql(Type::Json, &format!("{ROW}.{EXACT}")));
    let key = layout::has_key_field(table.choices.mode, schema).then(|| format!("{ROW}.{KEY}"));
    items.extend([exact, key].map(|item| item.unwrap_or_else(|| "CAST(NULL AS STRING)".into())));

    let leaves: Vec<_> = damage.left.iter().map(u32::to_string).collect();
    let conditions = [
        (!leaves.is_empty()).then(|| format!("{} IN ({})", replica.value(TABLEOID), leaves.join(", "))),
        (!damage.keys.is_empty()).then(|| digest::has_key_among(schema, replica, &damage.keys)),
    ];
    let condition = conditions.into_iter().flatten().collect::<Vec<_>>().join(" OR ");
    format!("SELECT {}\nFROM {}\nWHERE {condition}", items.join(", "), replica.from)
}
