//! Whether a table can be replicated, and its schema if so.
//!
//! The public functions, the decoder and the copiers all ask here, so they cannot disagree.

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::names;
use bq_cdc_protocol::schema::{
    Column, HASHED, Kind, Leaf, NULLED, PARTITION, ROW_NUMBER, RelationInfo, Schema, TABLEOID,
};
use bq_cdc_protocol::types::Type;
use bq_cdc_spec::{ColumnType, Treatment};

use super::keys::Keys;
use super::refusal::{NOT_IN_PREREQUISITE_STATE, Refusal};
use super::{children, fingerprints, guard, identity};
use crate::pg::relation::{Attribute, Relation};
use crate::pg::{catalog, hypertable, row, text};
use crate::store::Options;

const WRONG_OBJECT_TYPE: &str = "42809";
const POLL_IT: &str = "read it at intervals, with capture => 'poll' or 'full'";

/// A table that can be replicated, with the relations that hold its rows.
pub struct Table {
    pub root: Relation,
    /// The table itself and its children, or its partitions that are not partitioned, by OID. None if it is polled.
    pub leaves: Vec<Relation>,
    has_children: bool,
}

impl Table {
    pub fn open(oid: u32) -> Result<Self, Refusal> {
        let table = Self::open_unchecked(oid).ok_or_else(Refusal::dropped)?;
        let role = if table.has_children { "child" } else { "partition" };
        let refusal = refusal(&table.root, None)
            .or_else(|| hypertable_refusal(&table.root))
            .or_else(|| table.leaves.iter().find_map(|part| refusal(part, Some(role))));
        refusal.map_or(Ok(table), Err)
    }

    /// A source that is read with queries, and need not be in the WAL.
    pub fn open_polled(oid: u32) -> Result<Self, Refusal> {
        let root = Relation::open(oid).ok_or_else(Refusal::dropped)?;
        let can_be_read =
            catalog::can_be_source(root.kind()) && root.persistence() != b't' && !is_internal(&root);
        let has_children = root.kind() != b'p' && !catalog::attachments(oid).is_empty();
        refusal(&root, None)
            .filter(|_| !can_be_read)
            .map_or(Ok(Self { root, leaves: Vec::new(), has_children }), Err)
    }

    pub fn open_unchecked(oid: u32) -> Option<Self> {
        let root = Relation::open(oid)?;
        let leaves: Vec<_> = catalog::leaf_oids(oid).into_iter().filter_map(Relation::open).collect();
        Some(Self { has_children: root.kind() != b'p' && leaves.len() > 1, root, leaves })
    }

    pub fn keys(&self) -> Keys<'_> {
        Keys { root: &self.root, leaves: &self.leaves, has_children: self.has_children }
    }

    pub fn info(&self, options: &Options) -> RelationInfo {
        let mut attributes = self.root.attributes();
        let treatments = options.treatments(&self.root);
        attributes.retain(|attribute| treatments.of(attribute) != Treatment::Exclude);
        let comment = |attnum| {
            // BigQuery's limits on a description.
            let limit = if attnum == 0 { 16_384 } else { 1024 };
            Some((attnum, catalog::comment(self.root.oid(), attnum)?.chars().take(limit).collect()))
        };
        let attnums = std::iter::once(0).chain(attributes.iter().map(|attribute| attribute.attnum));
        let leaves = self.leaves.iter().map(Relation::oid).collect();
        let mut attachments = catalog::attachments(self.root.oid());
        // A child that gains or loses its key has other keys in a mirror, as if it had been attached again.
        for child in self.keys().keyless_children().iter().filter(|_| options.is_mirror()) {
            if let Ok(place) = attachments.binary_search_by_key(&child.oid(), |&(part, _)| part) {
                attachments[place].1 = !attachments[place].1;
            }
        }
        RelationInfo {
            root: self.root.oid(),
            leaves,
            files: self.leaves.iter().map(Relation::file).collect(),
            last_attnum: attributes.last().map_or(0, |attribute| attribute.attnum),
            type_fingerprints: fingerprints::of(&self.root, options),
            attachments,
            comments: attnums.filter_map(comment).collect(),
        }
    }

    /// The relations that hold its rows, as they are now. The caller has locked them.
    pub fn extents(&self) -> Vec<Leaf> {
        self.leaves
            .iter()
            .map(|leaf| Leaf { oid: leaf.oid(), file: leaf.file(), blocks: leaf.blocks() })
            .collect()
    }

    pub fn schema(&self, options: &Options) -> Schema {
        self.schema_without(options, |_, _| false)
    }

    /// Passes over the defaults of which `is_idle` says, by their partition and attnum, that no row shows them.
    pub fn schema_without(&self, options: &Options, is_idle: impl Fn(u32, i16) -> bool) -> Schema {
        let mut columns = columns(&self.root, options);
        // A partitioned table keeps no defaults for old rows itself. Its partitions do.
        for leaf in &self.leaves {
            for attribute in
                leaf.attributes().iter().filter(|a| a.has_missing && !is_idle(leaf.oid(), a.attnum))
            {
                if let Some(column) =
                    columns.iter_mut().find(|c| c.name == attribute.name && c.missing.is_none())
                    // The default is a value of the partition's rows, and is held back with them.
                    && guard::check(&self.root, leaf, options).is_ok()
                {
                    column.missing = row::missing_cell(leaf, attribute, column.kind, options.printing());
                }
            }
        }
        let (chosen, key) = (&options.table.spec.options, self.keys().key(options).unwrap_or_default());
        // No user's column can have these names in BigQuery.
        let own = |attnum, name: &str, kind: Kind| Column {
            attnum,
            name: name.into(),
            kind,
            bq_type: kind.bq_type(),
            missing: None,
        };
        if chosen.keeps_detached() {
            columns.push(own(TABLEOID, "tableoid", Kind::Int8));
        } else if key.contains(&TABLEOID) || self.root.kind() == b'p' && !chosen.is_polled() {
            columns.push(own(TABLEOID, PARTITION, Kind::Int8));
        }
        columns.extend(key.contains(&ROW_NUMBER).then(|| own(ROW_NUMBER, "ctid", Kind::Uuid)));
        Schema {
            columns,
            last_attnum: self.root.last_attnum(),
            key,
            identity: self.root.identity().into(),
            utf8: text::is_utf8(),
        }
    }

    /// What a user should know before relying on the table's copy in BigQuery.
    pub fn warnings(&self, options: &Options) -> Vec<Problem> {
        let name = self.root.qualified_name();
        let mut warnings = Vec::from_iter(self.keys().warning(options));
        for Attribute { name: column, .. } in self.root.virtual_attributes() {
            warnings.push(Problem::new(
                format!("the virtual generated column \"{column}\" of {name} has no stored values, and is not replicated"),
                "Compute it in BigQuery, or make it a STORED generated column.",
            ));
        }
        let columns = columns(&self.root, options).into_iter().map(|column| (column.name, true));
        for (typed, is_column) in columns.chain([(self.root.name(), false)]) {
            let Some(latin) = names::latin_twin(&typed) else { continue };
            let subject = if is_column { format!("COLUMN {} ", text::quote(&typed)) } else { String::new() };
            warnings.push(Problem::new(
                format!(
                    "the name \"{typed}\" has a Cyrillic letter that looks Latin, and loads as \"{latin}\""
                ),
                format!(
                    "To mend it here too, run: ALTER TABLE {name} RENAME {subject}TO {};",
                    text::quote(&latin)
                ),
            ));
        }
        warnings
    }
}

/// The columns that are sent, without their defaults for old rows.
pub fn columns(root: &Relation, options: &Options) -> Vec<Column> {
    let (treatments, spec) = (options.treatments(root), options.spec());
    let chosen = |attribute: &Attribute| spec.type_of(&attribute.attnum, &attribute.column_types());
    root.attributes()
        .iter()
        .filter_map(|attribute| column(attribute, chosen(attribute), treatments.of(attribute)))
        .collect()
}

/// All that the description of a table takes from one of its partitions or children. While these are equal for
/// each and the table itself is unchanged, so is the description.
#[derive(PartialEq)]
pub struct PartitionFacts {
    file: u32,
    is_fit: bool,
    logged: Option<Vec<String>>,
    own_key: Option<Vec<String>>,
    with_defaults: Vec<i16>,
    never_null: Vec<i16>,
}

impl PartitionFacts {
    pub fn of(leaf: &Relation) -> Self {
        let attributes = leaf.attributes();
        let those =
            |test: fn(&&Attribute) -> bool| attributes.iter().filter(test).map(|a| a.attnum).collect();
        Self {
            file: leaf.file(),
            is_fit: refusal(leaf, Some("part")).is_none(),
            logged: identity::logged_columns(leaf),
            own_key: children::own_key(leaf),
            with_defaults: those(|a| a.has_missing),
            never_null: those(|a| a.not_null),
        }
    }
}

pub fn column(attribute: &Attribute, chosen: Option<ColumnType>, treatment: Treatment) -> Option<Column> {
    let own = attribute.kind();
    let (bq_type, native) = match chosen {
        Some(ColumnType::Stored(stored)) => (stored, None),
        _ => (own.bq_type(), chosen.and(attribute.native())),
    };
    let kind = match (own, bq_type) {
        _ if let Some(native) = native => Kind::Native(native),
        (Kind::Text | Kind::Char, Type::Bytes) => Kind::Bytea,
        (_, Type::String) if own.bq_type() != Type::String => attribute.as_text(),
        _ => own,
    };
    let (kind, bq_type) = match treatment {
        Treatment::Clear => (kind, bq_type),
        Treatment::Sha256 => (HASHED, Type::String),
        Treatment::Null => (NULLED, bq_type),
        Treatment::Exclude => return None,
    };
    Some(Column { attnum: attribute.attnum, name: attribute.name.clone(), kind, bq_type, missing: None })
}

fn is_internal(relation: &Relation) -> bool {
    relation.is_system() || relation.schema_name() == "bq_cdc"
}

fn hypertable_refusal(root: &Relation) -> Option<Refusal> {
    hypertable::is_hypertable(root).then(|| Refusal {
        sqlstate: WRONG_OBJECT_TYPE,
        detail: "It is a TimescaleDB hypertable, and compressing its rows would look like deleting them."
            .into(),
        hint: format!("Have bq_cdc {POLL_IT}."),
    })
}

/// `role` is what the relation is to the table, unless it is the table itself.
fn refusal(part: &Relation, role: Option<&str>) -> Option<Refusal> {
    let copy_it = || {
        format!(
            "Keep its rows in an ordinary table: CREATE TABLE my_table AS TABLE {};",
            part.qualified_name()
        )
    };
    let (sqlstate, fault, hint) = match (part.kind(), part.persistence()) {
        (b'r' | b'p' | b'v' | b'm', _) if role.is_none() && is_internal(part) => {
            (WRONG_OBJECT_TYPE, "belongs to Postgres or to bq_cdc itself", copy_it())
        }
        (b'r' | b'p' | b'v', b't') => {
            (WRONG_OBJECT_TYPE, "is temporary, so its changes are not in the WAL", copy_it())
        }
        (b'r', b'u') => (
            NOT_IN_PREREQUISITE_STATE,
            "is unlogged, so its changes are not in the WAL",
            format!("Have bq_cdc {POLL_IT}, or run: ALTER TABLE {} SET LOGGED;", part.qualified_name()),
        ),
        (b'r', _) if !part.is_heap() => (
            NOT_IN_PREREQUISITE_STATE,
            "is not stored as a heap, so its changes cannot be decoded",
            format!("Run: ALTER TABLE {} SET ACCESS METHOD heap;", part.qualified_name()),
        ),
        (b'r' | b'p', _) => return None,
        (b'v' | b'm' | b'f', _) => (
            WRONG_OBJECT_TYPE,
            "is a view or a foreign table, so its changes are not in the WAL",
            format!("Have bq_cdc {POLL_IT}."),
        ),
        _ => (WRONG_OBJECT_TYPE, "is not a table", "Give the name of a table.".into()),
    };
    let subject = role.map_or_else(|| "It".into(), |role| format!("Its {role} {}", part.qualified_name()));
    Some(Refusal { sqlstate, detail: format!("{subject} {fault}."), hint })
}
