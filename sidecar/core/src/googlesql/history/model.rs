//! What a query has to know of a history.

use std::collections::BTreeSet;

use bq_cdc_bigquery_types::{TableRef, quote_identifier};
use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::schema::TABLEOID;

use super::Screen;
use super::column::Column;
use crate::layout::{CHANGE_TYPE, KEY, Layout, Mapped, SORT_KEYS, UNCHANGED};
use crate::state::kept::Kept;
use crate::state::{Kinds, TableState};

pub const AS_OF_ARGUMENT: &str = "_etl_at";
/// Of the history's row `h`. It sorts as a replay goes.
pub const PLACE: &str = "ARRAY_TO_STRING(h._etl_sort_keys, '/')";

/// A moment between two commits of a generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AsOf {
    pub generation: u64,
    pub lsn: Lsn,
}

impl AsOf {
    /// The rows whose [`PLACE`] is below this are before this.
    pub fn place(self) -> String {
        format!("{:016x}/{:016x}", self.generation, self.lsn.0)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub(super) table: TableRef,
    /// A FROM item with those of the table's rows that are read.
    pub(super) rows: String,
    /// The source's, as they are today.
    pub columns: Vec<Column>,
    /// The fields of columns that are gone, or that have had several.
    pub(super) former_fields: Vec<String>,
    /// By attnum. Empty if there is none today.
    pub key: Vec<i16>,
    pub(super) kinds: Kinds,
    /// It is known to have a complete copy, so its views need not ask.
    pub(super) is_whole: bool,
    pub screen: Screen,
    /// See [`TableState::plain_since`].
    pub plain_since: Option<i64>,
    /// Versions that ended so many seconds ago may be gone.
    pub retain_s: Option<u64>,
    /// False if every row that is read is known to have all its values.
    pub may_lack_values: bool,
    /// Set if only a tail is read: the generation that it begins in, and how that one's keys begin.
    pub(super) origin: Option<(u64, String)>,
    /// Further items for the step `stored`, each after a comma.
    pub(super) extras: String,
    /// Its present rows include those that were deleted.
    pub has_soft_deletes: bool,
    /// See [`TableState::unmarked_generation`].
    pub(super) unmarked_generation: Option<u64>,
    pub(super) kept: Kept,
    /// The partitions that it has now, if it keeps any.
    pub(super) leaves: Vec<u32>,
    /// Likewise the source's OID.
    pub(super) root: Option<u32>,
}

impl Model {
    /// `None` while the table has no generation.
    pub fn new(table: TableRef, state: &TableState) -> Option<Self> {
        let (run, keeps) = (state.run.as_ref()?, !state.kept.catalog.is_empty());
        Some(Self {
            screen: Screen::of(state),
            plain_since: state.plain_since,
            kept: state.kept.clone(),
            leaves: if keeps { run.relation_info.leaves.clone() } else { Vec::new() },
            root: keeps.then_some(run.relation_info.root),
            is_whole: state.is_whole(),
            unmarked_generation: state.unmarked_generation,
            ..Self::bare(table, &state.layout, (&run.schema.key, state.kinds), &state.collated)
        })
    }

    /// Of a history of which no state is known.
    pub fn bare(
        table: TableRef,
        layout: &Layout,
        (key, kinds): (&[i16], Kinds),
        collated: &[String],
    ) -> Self {
        let columns = Vec::from_iter(layout.shown.iter().map(|shown| Column::new(shown, layout)));
        Self {
            rows: without_collations(&table, collated),
            table,
            former_fields: former_fields(layout, &columns),
            columns,
            key: key.into(),
            kinds,
            is_whole: false,
            screen: Screen::Open,
            plain_since: None,
            retain_s: None,
            may_lack_values: true,
            origin: None,
            extras: String::new(),
            has_soft_deletes: false,
            unmarked_generation: None,
            kept: Kept::default(),
            leaves: Vec::new(),
            root: None,
        }
    }

    /// Whether its columns tell one row from all others. Some keys are unique only within a partition or a child.
    pub fn shows_key(&self) -> bool {
        !self.key.is_empty() && self.key.iter().all(|&attnum| attnum > 0)
    }

    /// Whether it shows rows from before its last copy or TRUNCATE.
    pub(super) fn has_kept_rows(&self) -> bool {
        !self.kept.sealed.is_empty()
    }

    /// Leaves out those kept rows, leaves values as they are stored, and adds the column that tells a row's partition,
    /// if the history has it.
    pub fn for_comparison(mut self, layout: &Layout) -> Self {
        self.kept.sealed.clear();
        self.columns.iter_mut().for_each(|column| column.native = None);
        let field = layout.fields.iter().find(|field| field.attnum == TABLEOID);
        self.columns.extend(field.map(|field| Column::new(field, layout)));
        self
    }

    /// Reads only the rows that bear on what the partitions have that `is_among` picks by the row `h`.
    pub fn among(mut self, is_among: &str) -> Self {
        let (table, truncates) = (&self.rows, format!("h.{CHANGE_TYPE} = 'TRUNCATE'"));
        self.rows = match self.key.is_empty() {
            true => format!("(SELECT * FROM {table} AS h WHERE {truncates} OR {is_among})"),
            // A key may have gone on to another partition.
            false => format!(
                "(SELECT h.* FROM {table} AS h
    LEFT JOIN (SELECT DISTINCT h.{KEY} AS _etl_wanted FROM {table} AS h WHERE {is_among}) ON h.{KEY} = _etl_wanted
    WHERE {truncates} OR _etl_wanted IS NOT NULL)"
            ),
        };
        self
    }

    /// Whether the history's row `h` shows that its generation's copy is complete.
    pub(super) fn completes(&self) -> String {
        let unmarked = |generation| format!(" OR h._etl_sort_keys[OFFSET(0)] = '{generation:016x}'");
        format!(
            "(h._etl_copy_complete IS TRUE{})",
            self.unmarked_generation.map(unmarked).unwrap_or_default()
        )
    }

    pub fn shown(&self) -> Vec<Mapped> {
        self.columns.iter().map(Column::shown).collect()
    }
}

fn former_fields(layout: &Layout, columns: &[Column]) -> Vec<String> {
    let is_alone = |column: &&Column| column.fields.len() == 1;
    let usual = BTreeSet::from_iter(columns.iter().filter(is_alone).map(|column| column.attnum));
    let is_former = |field: &&Mapped| field.attnum > 0 && !usual.contains(&field.attnum);
    layout.fields.iter().filter(is_former).map(|field| field.name.clone()).collect()
}

/// A FROM item with the table's rows, in which these fields compare and sort by their bytes.
fn without_collations(table: &TableRef, collated: &[String]) -> String {
    let plain = |name: &String| match (name.as_str(), quote_identifier(name)) {
        (SORT_KEYS | UNCHANGED, name) => {
            format!(
                "ARRAY(SELECT COLLATE(e, '') FROM UNNEST({name}) AS e WITH OFFSET AS o ORDER BY o) AS {name}"
            )
        }
        (_, name) => format!("COLLATE({name}, '') AS {name}"),
    };
    match Vec::from_iter(collated.iter().map(plain)).join(", ") {
        items if items.is_empty() => table.quoted(),
        items => format!("(SELECT * REPLACE ({items}) FROM {} AS _etl_row)", table.quoted()),
    }
}

#[cfg(test)]
mod tests {
    use bq_cdc_protocol::intent::WriteMode;
    use bq_cdc_protocol::limits::view_characters;
    use bq_cdc_protocol::schema::{Element, Kind, Native};
    use bq_cdc_protocol::types::Type;

    use super::*;
    use crate::layout::tests::schema;

    /// The longest of a new history's queries, and the extension's estimate of it.
    fn lengths(kind: Kind, name: &str, count: i16, keyed: bool) -> (usize, usize) {
        let names: Vec<_> = (1..=count).map(|attnum| (attnum, format!("{name}{attnum}"))).collect();
        let mut schema =
            schema(&Vec::from_iter(names.iter().map(|(attnum, name)| (*attnum, name.as_str(), kind))));
        schema.key.retain(|_| keyed);
        let mut layout = Layout::default();
        layout.show(&schema);
        layout.extend(&schema, WriteMode::AppendOnly, &[]);
        let table = TableRef { project: "p".repeat(30), dataset: "d".repeat(60), table: "t".repeat(63) };
        let model = Model {
            screen: Screen::Checked,
            plain_since: Some(0),
            retain_s: Some(u32::MAX.into()),
            ..Model::bare(table, &layout, (&schema.key, Kinds { keyed, keyless: !keyed }), &[])
        };
        let queries = [
            model.current_view(),
            model.versions_view(),
            model.as_of(),
            model.changes(),
            Model { has_soft_deletes: true, ..model }.current_view(),
        ];
        (queries.iter().map(String::len).max().unwrap(), view_characters(&schema.columns, keyed))
    }

    #[test]
    fn the_extension_does_not_underestimate_a_views_length() {
        let array =
            Kind::Native(Native::Array { element: Element::Text, delimiter: b',', of: Type::Timestamp });
        for kind in [Kind::Int8, Kind::Text, Kind::Float8, Kind::Date, Kind::Json, array] {
            for (name, count) in [("c", 1), ("c", 1000), (&*"c".repeat(59), 1000)] {
                for keyed in [true, false] {
                    let (real, estimate) = lengths(kind, name, count, keyed);
                    assert!(real <= estimate, "{real} > {estimate}: {count} of {kind:?}, {name}, {keyed}");
                }
            }
        }
    }
}
