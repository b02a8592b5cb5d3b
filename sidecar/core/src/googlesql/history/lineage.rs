//! What a history's fields mean, as a comment in `<name>_versions`.
//!
//! A history outlives the state of a table that is removed and added again. This is how the new
//! state learns which fields held a column under its earlier names and types, and which rows are kept.

use std::collections::BTreeMap;

use bq_cdc_bigquery_types::Field;
use bq_cdc_protocol::names;
use bq_cdc_protocol::schema::Schema;
use bq_cdc_protocol::types::Type;
use serde::{Deserialize, Serialize};

use super::{Column, Model};
use crate::googlesql::comment;
use crate::layout::Mapped;
use crate::state::Kinds;
use crate::state::kept::Kept;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Lineage {
    pub kinds: Kinds,
    /// By its name in Postgres, each column that is not simply the field of that name.
    columns: Vec<(String, Vec<Holder>)>,
    /// What it keeps of partitions that have left, and those that it has now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept: Option<(Kept, Vec<u32>)>,
    /// The OID of the table that has those.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<u32>,
}

/// A field's name, the column's name in Postgres at the time, and their type.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Holder(String, String, Type);

impl Lineage {
    pub(super) fn of(model: &Model) -> Self {
        let is_plain = |column: &Column| column.fields.iter().all(|field| field.name == column.source_name);
        let holder = |field: &Mapped| Holder(field.name.clone(), field.source_name.clone(), field.bq_type);
        let entry =
            |column: &Column| (column.source_name.clone(), column.fields.iter().map(holder).collect());
        Self {
            kinds: model.kinds,
            root: model.root,
            kept: (!model.kept.catalog.is_empty()).then(|| (model.kept.clone(), model.leaves.clone())),
            columns: model.columns.iter().filter(|c| !is_plain(c)).map(entry).collect(),
        }
    }

    /// Without the view's query, a history may have had any kind of generation.
    pub fn read(query: Option<&str>) -> Self {
        query.and_then(comment::read).unwrap_or(Self {
            kinds: Kinds { keyed: true, keyless: true },
            columns: Vec::new(),
            kept: None,
            root: None,
        })
    }

    /// By field, the name that its column has now, for those that are not simply named so.
    pub fn aliases(&self) -> BTreeMap<String, String> {
        let fields = self
            .columns
            .iter()
            .flat_map(|(column, holders)| holders.iter().map(move |holder| (holder, column)));
        fields.map(|(Holder(field, ..), column)| (field.clone(), names::column_name(column))).collect()
    }

    /// Those of the `existing` fields that held the schema's columns.
    pub fn fields(&self, schema: &Schema, existing: &[Field]) -> Vec<Mapped> {
        let mut fields = Vec::<Mapped>::new();
        for (column, holders) in &self.columns {
            let Some(column) = schema.columns.iter().find(|found| found.name == *column) else { continue };
            for Holder(name, source_name, bq_type) in holders {
                let exists =
                    existing.iter().any(|field| field.name == *name && field.type_name == bq_type.name());
                if exists && fields.iter().all(|field| field.name != *name) {
                    let (name, source_name) = (name.clone(), source_name.clone());
                    fields.push(Mapped { attnum: column.attnum, source_name, bq_type: *bq_type, name });
                }
            }
        }
        fields
    }
}
