//! Converts a table's options as release 0.1.0 stored them. Its dumps are restored into every later release.

use serde::Deserialize;

use crate::binding::{Attribute, Column, ColumnId, State};
use crate::bound::{Filter, Stored};
use crate::polling::RECONCILE_EVERY;
use crate::value::{self, Interval, PartitionBy};
use crate::{Binding, Bound, Capture, Granularity, Spec, Treatment, Type, WriteMode};

/// A row of `bq_cdc.source_tables`, whose options go by attnum.
#[derive(Deserialize)]
pub struct Row {
    write_mode: WriteMode,
    bq_name: String,
    overrides: Vec<Override>,
    selection: Selection,
    placement: Placement,
    polling: Option<Polling>,
    compact_every_s: Option<f64>,
    keep_detached: bool,
}

#[derive(Deserialize)]
struct Override {
    attnum: i16,
    bq_type: Type,
}

#[derive(Deserialize)]
struct Selection {
    columns: Option<Vec<i16>>,
    hidden: Vec<Hidden>,
    filter: Option<OldFilter>,
}

#[derive(Deserialize)]
struct Hidden {
    attnum: i16,
    /// As it was given.
    name: String,
    treatment: Treatment,
}

#[derive(Deserialize)]
struct OldFilter {
    text: String,
    expression: String,
    columns: Vec<i16>,
}

#[derive(Deserialize)]
struct Placement {
    dataset: Option<String>,
    partition: Option<Partition>,
    cluster: Vec<i16>,
    max_staleness_s: Option<f64>,
}

#[derive(Deserialize)]
struct Partition {
    attnum: i16,
    granularity: Granularity,
}

#[derive(Deserialize)]
struct Polling {
    capture: Capture,
    key: Vec<i16>,
    cursor: Option<i16>,
    every_s: f64,
    look_back_s: f64,
}

/// The id of the column with this attnum, which is added as a dropped one if it is not known.
fn id(columns: &mut Vec<Column>, attnum: i16) -> ColumnId {
    // A restore under 0.1.0 gave every dropped column the attnum zero.
    let known = columns.iter().position(|column| column.attnum == attnum && attnum != 0);
    known.unwrap_or_else(|| {
        columns.push(Column { attnum, state: State::Dropped, ..Column::default() });
        columns.len() - 1
    }) as ColumnId
}

impl Row {
    /// `present` are the columns that the table had when the row was read. The caller fills in the table.
    pub fn convert(self, present: Vec<Attribute>) -> Bound {
        let Self { selection, placement, polling, .. } = self;
        let column = |(attnum, name)| Column { attnum, names: vec![name], ..Column::default() };
        let mut columns: Vec<_> = present.into_iter().map(column).collect();
        let by_cursor = polling.as_ref().filter(|polling| polling.capture == Capture::Poll);
        let by_attnum = Spec {
            write_mode: Some(self.write_mode),
            bq_name: Some(self.bq_name),
            column_types: Some(
                self.overrides
                    .iter()
                    .map(|chosen| (chosen.attnum, crate::ColumnType::Stored(chosen.bq_type)))
                    .collect(),
            ),
            keep_detached: Some(self.keep_detached),
            columns: selection.columns,
            row_filter: selection.filter.as_ref().map(|filter| filter.text.clone()),
            dataset: placement.dataset,
            partition_by: placement
                .partition
                .map(|by| PartitionBy { column: by.attnum, granularity: Some(by.granularity) }),
            cluster_by: Some(placement.cluster),
            max_staleness: placement.max_staleness_s.map(Interval),
            compact_every: self.compact_every_s.map(|seconds| Interval(seconds.ceil())),
            capture: polling.as_ref().map(|polling| polling.capture),
            cursor_column: polling.as_ref().and_then(|polling| polling.cursor).map(value::Column),
            key: polling.as_ref().map(|polling| polling.key.clone()).filter(|key| !key.is_empty()),
            every: polling.as_ref().map(|polling| Interval(polling.every_s)),
            look_back: by_cursor.map(|polling| Interval(polling.look_back_s)),
            reconcile_every: by_cursor.map(|_| RECONCILE_EVERY),
            send_filtered_keys: by_cursor.and(selection.filter.as_ref()).map(|_| true),
            ..Spec::default()
        };
        let mut options = by_attnum.map_columns(|_, &attnum| Some(id(&mut columns, attnum)));
        for Hidden { attnum, name, treatment } in selection.hidden {
            let id = id(&mut columns, attnum);
            let names = &mut columns[id as usize].names;
            if !names.contains(&name) {
                names.insert(0, name);
            }
            options.hide_column(&id, treatment);
        }
        let filter = selection.filter.map(|OldFilter { expression, columns: attnums, .. }| Filter {
            expression,
            columns: attnums.into_iter().map(|attnum| id(&mut columns, attnum)).collect(),
            written_with: None,
        });
        let spec = Stored { options: options.tidy(), filter, ..Stored::default() };
        Bound { spec, binding: Binding { columns, ..Binding::default() } }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{hidden, sighting};

    #[test]
    fn options_find_their_columns_by_name_and_the_names_that_were_given_still_cover() {
        let row = json!({
            "write_mode": "current_state", "bq_name": "t", "overrides": [], "keep_detached": false,
            "placement": {"cluster": [4]},
            "selection": {"hidden": [
                {"attnum": 2, "name": "gone", "treatment": "null"}, {"attnum": 3, "name": "ssn", "treatment": "exclude"},
            ]},
        });
        let present = vec![(1, "id".into()), (3, "tax".into()), (4, "n".into())];
        let table = Row::deserialize(row)
            .unwrap()
            .convert(present)
            .rebind(&sighting(&["id", "tax", "n", "gone", "ssn"]));
        assert_eq!(hidden(&table), json!({"tax": "exclude", "gone": "null", "ssn": "exclude"}));
        assert_eq!(table.by_attnum().placement().cluster, [3]);
    }
}
