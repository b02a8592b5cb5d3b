//! GoogleSQL for the rows that should equal the source's.

use bq_cdc_bigquery_types::{quote_identifier, quote_string};
use bq_cdc_protocol::intent::WriteMode;
use bq_cdc_protocol::position::{Lsn, Position};
use bq_cdc_protocol::schema::TABLEOID;
use bq_cdc_protocol::types::Type;

use crate::googlesql::history::{AsOf, Model};
use crate::googlesql::mirror::{self, IN_RANGE};
use crate::layout::{self, EXACT, KEY, Layout, Mapped, SORT_KEYS};
use crate::scheduler::Table;
use crate::state::TableState;

/// No source column can have this name, so it hides none.
pub const ROW: &str = "_etl_row";

pub struct Replica {
    /// Gives each row as [`ROW`].
    pub from: String,
    shown: Vec<Mapped>,
    fields: Vec<Mapped>,
    partition: Option<i16>,
}

impl Replica {
    /// A mirror's view, or the state in which a history's commits before `before` leave the table.
    /// Rows that are kept from other partitions than `leaves` are left out.
    pub fn of(table: &Table, state: &TableState, leaves: &[u32], before: Lsn) -> Option<Self> {
        let fields = state.layout.fields.clone();
        let keeps_detached =
            table.choices.keep_detached && state.run.as_ref()?.schema.column(TABLEOID).is_some();
        let has_children = state.run.as_ref().is_some_and(|run| run.schema.is_keyed_by_child());
        let (rows, shown) = match table.choices.mode {
            WriteMode::AppendOnly => {
                let model = Model::new(table.public_table(), state)?.for_comparison(&state.layout);
                let at = AsOf { generation: state.generation?, lsn: before };
                (format!("({})", model.current(at)), model.shown())
            }
            WriteMode::CurrentState
                if keeps_detached
                    || has_children
                    || !state.predecessors.archives.is_empty()
                    || !state.layout.natives.is_empty() =>
            {
                // The view says neither which partition a row is from, nor how a value is stored.
                let (name, source_name) = ("_etl_tableoid".into(), String::new());
                let mut shown = state.layout.shown.clone();
                shown.push(Mapped { attnum: TABLEOID, source_name, bq_type: Type::Int64, name });
                let layout = Layout { shown, natives: Vec::new(), ..state.layout.clone() };
                let physical = table.object(&state.physical.as_ref()?.name);
                (format!("({})", mirror::query(&physical, &layout, &[], &[])), layout.shown)
            }
            WriteMode::CurrentState => (table.public_table().quoted(), state.layout.shown.clone()),
        };
        let mut replica =
            Self { from: format!("{rows} AS {ROW}"), shown, fields, partition: state.layout.partition };
        if keeps_detached {
            // A row that names no partition is compared too.
            let leaves: String = leaves.iter().map(|leaf| format!(", {leaf}")).collect();
            replica.from += &format!(" WHERE IFNULL({}, 0) IN (0{leaves})", replica.value(TABLEOID));
        }
        Some(replica)
    }

    /// The rows of the newest generation with `_etl_key`, and with their partition if they say it. Of a history, they are those
    /// that its changes up to `at` leave. `among` are the only partitions whose rows are wanted, if any.
    pub fn stored(table: &Table, state: &TableState, at: Position, among: &[u32]) -> Option<Self> {
        let (fields, run) = (state.layout.fields.clone(), state.run.as_ref()?);
        let partition = fields.iter().find(|field| field.attnum == TABLEOID).cloned();
        let leaves = among.iter().map(u32::to_string).collect::<Vec<_>>().join(", ");
        let (rows, shown) = match table.choices.mode {
            WriteMode::AppendOnly => {
                let generation = state.generation?;
                let condition = format!(
                    "h.{SORT_KEYS}[OFFSET(0)] = '{generation:016x}' AND h.{SORT_KEYS}[OFFSET(1)] <= '{:016x}/{:016x}'",
                    at.major, at.ordinal
                );
                let mut model = Model::new(table.public_table(), state)?.for_comparison(&state.layout);
                if let Some(field) = partition.filter(|_| !among.is_empty()) {
                    model = model.among(&format!("h.{} IN ({leaves})", quote_identifier(&field.name)));
                }
                (model.replay(&condition), model.shown())
            }
            WriteMode::CurrentState => {
                let mut layout = Layout { natives: Vec::new(), ..state.layout.clone() };
                layout.shown.extend(fields.iter().filter(|field| field.attnum < 0).cloned());
                if !layout::has_plain_key(&run.schema) {
                    let key = Mapped {
                        attnum: 0,
                        source_name: String::new(),
                        bq_type: Type::String,
                        name: KEY.into(),
                    };
                    [&mut layout.fields, &mut layout.shown]
                        .into_iter()
                        .for_each(|list| list.push(key.clone()));
                }
                let physical = table.object(&state.physical.as_ref()?.name);
                (mirror::query(&physical, &layout, &[], &[]), layout.shown)
            }
        };
        Some(Self { from: format!("({rows}) AS {ROW}"), shown, fields, partition: state.layout.partition })
    }

    pub fn value(&self, attnum: i16) -> String {
        let shown = self.shown.iter().find(|shown| shown.attnum == attnum);
        shown.map_or_else(|| "NULL".into(), |shown| format!("{ROW}.{}", quote_identifier(&shown.name)))
    }

    /// The exact text of a flagged value, or the size of an omitted one.
    ///
    /// A value of the partitioning column is flagged by how old it was when it was sent. So it is
    /// compared as it would be in any other column, where only years outside 1 to 9999 are flagged.
    pub fn exact(&self, attnum: i16) -> String {
        let exact = self.stored_exact(attnum);
        match self.partition == Some(attnum) {
            true => format!("IF(REGEXP_CONTAINS({exact}, {IN_RANGE}), NULL, {exact})"),
            false => exact,
        }
    }

    /// It stands under the name that the column had when the row was written.
    fn stored_exact(&self, attnum: i16) -> String {
        // A mirror has no fields yet at the start of a generation, and will name them as they are shown.
        let fields = if self.fields.is_empty() { &self.shown } else { &self.fields };
        let texts = fields.iter().filter(|field| field.attnum == attnum).map(|field| {
            let note = format!("{ROW}.{EXACT}[{}]", quote_string(&field.name));
            format!("JSON_VALUE({note}), JSON_VALUE({note}, '$.omitted_bytes'), ")
        });
        format!(
            "IF({ROW}.{EXACT} IS NULL, NULL, COALESCE({}CAST(NULL AS STRING)))",
            texts.collect::<String>()
        )
    }
}
