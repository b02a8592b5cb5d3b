//! How rows of one schema are written to one BigQuery table.

use bq_cdc_bigquery_types::{Descriptor, TableRef, Wire, WireField};
use bq_cdc_protocol::intent::WriteMode;
use bq_cdc_protocol::schema::{Kind, Schema, TABLEOID};
use bq_cdc_protocol::types::Type;

use super::own::{self, Anchor, History, Mirror};
use super::shortcut::Shortcut;
use crate::layout::{self, Layout};

#[derive(Clone)]
pub(super) struct Planned {
    pub kind: Kind,
    pub bq_type: Type,
    pub width: Option<usize>,
    pub source_name: String,
    pub name: String,
    pub is_key: bool,
    pub is_tableoid: bool,
    /// Its width in the key, if it is an integer that has been widened.
    pub narrowed_to: Option<usize>,
    pub partitions: bool,
    pub shortcut: Shortcut,
}

#[derive(Clone)]
pub(super) enum Own {
    History(History),
    Mirror(Mirror),
}

#[derive(Clone)]
pub struct Plan {
    pub table: TableRef,
    pub descriptor: Descriptor,
    /// Their field numbers count from one.
    pub(super) columns: Vec<Planned>,
    pub(super) own: Own,
    pub(super) exact: u32,
    pub(super) unchanged: u32,
    /// The field, and the schema's value for it.
    pub(super) last_attnum: (u32, i16),
    pub(super) surrogate_key: Option<u32>,
    pub(super) key_prefix: String,
    /// Only the rows of a repair have one.
    pub(super) anchor: Anchor,
}

impl Plan {
    /// `None` if the layout has no field for one of the columns.
    pub fn new(
        table: TableRef,
        mode: WriteMode,
        source: &str,
        schema: &Schema,
        layout: &Layout,
    ) -> Option<Self> {
        let (mut fields, mut columns) = (Vec::new(), Vec::new());
        let mut add = |name: &str, wire, repeated| {
            fields.push(WireField { name: name.into(), wire, repeated });
            fields.len() as u32
        };
        for column in &schema.columns {
            let field = layout.field(column, schema, mode)?;
            add(&field.name, layout::wire(field.bq_type), false);
            let (kind, is_key) = (column.kind, schema.key.contains(&column.attnum));
            let partitions = layout.partition == Some(column.attnum);
            columns.push(Planned {
                kind,
                bq_type: column.bq_type,
                width: kind.width(),
                source_name: column.name.clone(),
                name: field.name.clone(),
                is_key,
                is_tableoid: column.attnum == TABLEOID,
                narrowed_to: layout.key_width(column).filter(|&width| Some(width) != kind.width()),
                partitions,
                shortcut: if partitions { Shortcut::None } else { Shortcut::of(kind, column.bq_type) },
            });
        }
        let own: Vec<_> = layout::own_columns(mode)
            .iter()
            .map(|own| (own.name, add(own.name, layout::wire(own.bq_type), own.repeated)))
            .collect();
        let number = |name| own.iter().find(|(own, _)| *own == name).map(|&(_, number)| number);
        let key_prefix = layout::key_prefix(mode, schema, layout);
        let surrogate_key = key_prefix.is_some().then(|| add(layout::KEY, Wire::String, false));
        let own = match mode {
            WriteMode::CurrentState => Own::Mirror(Mirror {
                change_type: add("_CHANGE_TYPE", Wire::String, false),
                sequence_number: add("_CHANGE_SEQUENCE_NUMBER", Wire::String, false),
            }),
            WriteMode::AppendOnly => Own::History(History {
                change_type: number(layout::CHANGE_TYPE)?,
                sequence_number: number(layout::SEQUENCE_NUMBER)?,
                sort_keys: number(layout::SORT_KEYS)?,
                source_timestamp: number(layout::SOURCE_TIMESTAMP)?,
                uuid: number(layout::UUID)?,
                copy_complete: number(layout::COPY_COMPLETE)?,
                salt: own::digest(source.as_bytes()),
            }),
        };
        let (exact, unchanged) = (number(layout::EXACT)?, number(layout::UNCHANGED)?);
        Some(Self {
            table,
            descriptor: Descriptor::new(&fields),
            columns,
            own,
            exact,
            unchanged,
            last_attnum: (number(layout::LAST_ATTNUM)?, schema.last_attnum),
            surrogate_key,
            key_prefix: key_prefix.unwrap_or_default(),
            anchor: Anchor::default(),
        })
    }

    /// The same plan, for the rows of a repair.
    pub fn anchored(&self, anchor: Anchor) -> Self {
        Self { anchor, ..self.clone() }
    }

    pub(super) fn is_mirror(&self) -> bool {
        matches!(self.own, Own::Mirror(_))
    }
}
