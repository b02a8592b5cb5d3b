//! Which tables hold a mirror's kept rows, as a comment in its view.
//!
//! They may be the only copy of those rows. So a table that is removed and added again, or restored,
//! learns of them here, goes on showing them and deletes none.

use bq_cdc_bigquery_types::Field;
use bq_cdc_protocol::schema::{Schema, TABLEOID};
use bq_cdc_protocol::types::Type;
use serde::{Deserialize, Serialize};

use super::comment;
use crate::encode::literal;
use crate::layout::{Fill, Layout, Mapped};
use crate::state::{Archive, Run, TableState, kept};

#[derive(Serialize, Deserialize)]
pub struct Archives {
    catalog: String,
    /// The source's OID.
    root: u32,
    /// The partitions that it has now.
    present: Vec<u32>,
    /// By their names in Postgres.
    columns: Vec<String>,
    /// Oldest first, and so the one that takes rows last.
    pub tables: Vec<Held>,
}

#[derive(Serialize, Deserialize)]
pub struct Held {
    pub name: String,
    leaves: Vec<u32>,
    is_foreign: bool,
    /// The field that has a row's partition, and then that of each of the columns.
    fields: Vec<Option<(String, Type)>>,
}

impl Archives {
    /// The query with its comment, if the mirror keeps rows or may come to.
    pub fn annotate(query: String, state: &TableState, run: &Run) -> String {
        let held = |name: &str, leaves: &[u32], is_foreign, layout: &Layout| {
            let attnums =
                std::iter::once(TABLEOID).chain(state.layout.shown.iter().map(|shown| shown.attnum));
            let field = |attnum| layout.fields.iter().find(|field| field.attnum == attnum);
            let fields = attnums.map(|attnum| field(attnum).map(|field| (field.name.clone(), field.bq_type)));
            Held { name: name.into(), leaves: leaves.to_vec(), is_foreign, fields: fields.collect() }
        };
        let archives = state
            .predecessors
            .archives
            .iter()
            .map(|old| held(&old.name, &old.leaves, old.is_foreign, &old.layout));
        let physical = state.physical.iter().map(|now| held(&now.name, &now.leaves, false, &state.layout));
        let tables: Vec<_> = archives.chain(physical).collect();
        if tables.iter().all(|table| table.leaves.is_empty()) {
            return query;
        }
        let columns = state.layout.shown.iter().map(|shown| shown.source_name.clone()).collect();
        let (catalog, present) = (state.kept.catalog.clone(), run.relation_info.leaves.clone());
        comment::write(&Self { catalog, root: run.relation_info.root, present, columns, tables }, &query)
    }

    pub fn read(query: &str) -> Option<Self> {
        comment::read(query)
    }

    /// The partitions that the source had when this was written.
    pub fn partitions(&self) -> (&str, &[u32]) {
        (&self.catalog, &self.present)
    }

    /// One of the tables as an archive of the present source. It has no partitions if nothing shows that it holds
    /// kept rows. `existing` are its fields in BigQuery.
    pub fn adopt(&self, held: &Held, existing: &[Field], catalog: &str, run: &Run) -> Archive {
        let is_foreign = held.is_foreign || self.catalog != catalog;
        let leaves = match (held.is_foreign, is_foreign) {
            (true, _) => held.leaves.clone(),
            (false, true) => kept::without(&held.leaves, &self.present),
            (false, false) => {
                kept::without(&held.leaves, &kept::attached((self.root, &self.present), &run.relation_info))
            }
        };
        let mut layout = Layout { fields: self.fields(held, existing, &run.schema), ..Layout::default() };
        for column in run.schema.columns.iter().filter(|_| !is_foreign) {
            let fill = |literal| Fill { attnum: column.attnum, bq_type: column.bq_type, literal };
            layout.defaults.extend(literal(column).map(fill));
        }
        Archive { name: held.name.clone(), layout, leaves, is_foreign }
    }

    fn fields(&self, held: &Held, existing: &[Field], schema: &Schema) -> Vec<Mapped> {
        let attnum = |name: &String| {
            schema.columns.iter().find(|column| column.name == *name).map(|column| column.attnum)
        };
        let attnums = std::iter::once(Some(TABLEOID)).chain(self.columns.iter().map(attnum));
        let map = |(attnum, field): (Option<i16>, &Option<(String, Type)>)| {
            let (name, bq_type) = field.clone()?;
            existing.iter().find(|found| found.name == name && found.type_name == bq_type.name())?;
            Some(Mapped { attnum: attnum?, source_name: name.clone(), bq_type, name })
        };
        attnums.zip(&held.fields).filter_map(map).collect()
    }
}
