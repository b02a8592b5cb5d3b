//! Whether a table can be replicated, and its schema if so.
//!
//! The public functions, the decoder and the copiers all ask here, so they cannot disagree.

use bq_cdc_protocol::message::{Problem, WriteMode};
use bq_cdc_protocol::names;
use bq_cdc_protocol::schema::{
    Column, HASHED, Kind, Leaf, NULLED, PARTITION, ROW_NUMBER, RelationInfo, Schema, TABLEOID,
};
use bq_cdc_protocol::types::Type;
use bq_cdc_spec::Treatment;

use super::refusal::{NOT_IN_PREREQUISITE_STATE, Refusal};
use super::{children, fingerprints, guard};
use crate::pg::relation::{Attribute, Relation};
use crate::pg::{catalog, hypertable, row, text};
use crate::store::Options;

const WRONG_OBJECT_TYPE: &str = "42809";
const POLL_IT: &str = "read it at intervals, with capture => 'poll' or 'full'";
/// How the hint for a table without a usable key ends. Whoever knows all its options can add the call.
pub const OR_A_HISTORY: &str = "or keep the table's history instead.";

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
            b"rpvmf".contains(&root.kind()) && root.persistence() != b't' && !is_internal(&root);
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
        for child in self.keyless_children().iter().filter(|_| is_mirror(options)) {
            if let Ok(place) = attachments.binary_search_by_key(&child.oid(), |&(part, _)| part) {
                attachments[place].1 = !attachments[place].1;
            }
        }
        RelationInfo {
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
        let (chosen, key) = (&options.table.spec.options, self.key(options).unwrap_or_default());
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

    /// The key that BigQuery finds rows by. A polled source's may be empty.
    pub fn key(&self, options: &Options) -> Result<Vec<i16>, Refusal> {
        self.check_key_is_sent(options)?;
        match options.polled_key() {
            Some(key) if !self.has_children => Ok(key),
            // A source that is replaced as a whole needs none, and a child may repeat any.
            Some(key) if key.is_empty() || options.polled_cursor().is_none() => Ok(Vec::new()),
            Some(key) => Ok([key, vec![TABLEOID]].concat()),
            None if self.has_children => self.key_with_children(options),
            None => self.logged_key(),
        }
    }

    /// See [`children`].
    fn key_with_children(&self, options: &Options) -> Result<Vec<i16>, Refusal> {
        let mut key = self.logged_key()?;
        let key_names = names(&self.root.attributes(), &key);
        self.leaves.iter().try_for_each(|leaf| children::check_not_null(leaf, &key_names))?;
        key.push(TABLEOID);
        match self.keyless_children().first() {
            None => Ok(key),
            Some(_) if is_mirror(options) => Ok([key, vec![ROW_NUMBER]].concat()),
            Some(child) => Err(Refusal {
                sqlstate: NOT_IN_PREREQUISITE_STATE,
                detail: format!("Its child {} lacks its key.", child.qualified_name()),
                hint: format!("Run: {}", children::give_key(child, &key_names)),
            }),
        }
    }

    /// The names in the parent's own key, if it has children and a key.
    fn parents_key(&self) -> Option<Vec<String>> {
        let key = self.has_children.then(|| self.logged_key().ok())??;
        Some(names(&self.root.attributes(), &key))
    }

    /// Those that lack the key which their parent has.
    fn keyless_children(&self) -> Vec<&Relation> {
        let Some(key) = self.parents_key() else { return Vec::new() };
        self.leaves
            .iter()
            .filter(|leaf| leaf.oid() != self.root.oid() && !children::has_key(leaf, &key))
            .collect()
    }

    /// The name of the first of those, and the statements that give it the key.
    fn keyless_child(&self) -> Option<(String, String)> {
        let child = *self.keyless_children().first()?;
        Some((child.qualified_name(), children::give_key(child, &self.parents_key()?)))
    }

    pub fn check_key_is_sent(&self, options: &Options) -> Result<(), Refusal> {
        if !options.table.spec.options.hides_columns() {
            return Ok(());
        }
        let key = options.polled_key().or_else(|| self.logged_key().ok()).unwrap_or_default();
        let treatments = options.treatments(&self.root);
        let is_withheld = |a: &Attribute| key.contains(&a.attnum) && !treatments.of(a).is_read();
        self.root.attributes().into_iter().find(is_withheld).map_or(Ok(()), |Attribute { name, .. }| {
            Err(Refusal {
                sqlstate: NOT_IN_PREREQUISITE_STATE,
                detail: format!("Column \"{name}\" is part of its key, and so cannot be excluded or masked as null."),
                hint: "Mask it with \"sha256\", or name it in reveal. For a table that has been added, use bq_cdc.alter_table.".into(),
            })
        })
    }

    /// A unique key that is never NULL, never deferred, and logged with every delete and key change.
    /// It says nothing of inheritance children.
    fn logged_key(&self) -> Result<Vec<i16>, Refusal> {
        let attributes = self.root.attributes();
        let not_null = |attnum: &i16| attributes.iter().any(|a| a.attnum == *attnum && a.not_null);
        let indexes = catalog::unique_indexes(self.root.oid());
        let leaves = if self.has_children { std::slice::from_ref(&self.root) } else { &self.leaves };
        let mut first_uncovered = None;
        for index in indexes.iter().filter(|index| index.immediate && index.attnums.iter().all(not_null)) {
            let key = names(&attributes, &index.attnums);
            match leaves.iter().find(|leaf| !logs(leaf, &key)) {
                None => return Ok(index.attnums.clone()),
                Some(leaf) => {
                    first_uncovered = first_uncovered.or(Some((leaf.qualified_name(), index.primary)))
                }
            }
        }
        let (detail, hint) = match first_uncovered {
            Some((leaf, primary)) => (
                format!(
                    "The replica identity of {leaf} does not cover its key, so deletes would not say which row went."
                ),
                format!(
                    "Run: ALTER TABLE {leaf} REPLICA IDENTITY {};",
                    if primary { "DEFAULT" } else { "FULL" }
                ),
            ),
            None if indexes.iter().any(|index| index.primary) => (
                "The primary key is deferrable, so two rows can share a key within a transaction.".into(),
                format!("Make the key NOT DEFERRABLE, {OR_A_HISTORY}"),
            ),
            None => (
                "The table has no primary key, and current_state finds rows by their key.".into(),
                format!("Add a primary key, {OR_A_HISTORY}"),
            ),
        };
        Err(Refusal { sqlstate: NOT_IN_PREREQUISITE_STATE, detail, hint })
    }

    /// The name of a part whose updates and deletes a history could not apply.
    fn unidentified_leaf(&self, options: &Options) -> Option<String> {
        let leaf = self.leaves.iter().find(|leaf| !logs_whole_rows(leaf))?;
        self.key(options).is_err().then(|| leaf.qualified_name())
    }

    /// For a history that has had such a change.
    pub fn check_identity(&self, options: &Options) -> Result<(), Refusal> {
        let Some(leaf) = self.unidentified_leaf(options) else { return Ok(()) };
        if let Some((child, fix)) = self.keyless_child() {
            return Err(Refusal {
                sqlstate: NOT_IN_PREREQUISITE_STATE,
                detail: format!(
                    "Its child {child} lacks its key, so updates and deletes do not say which row they mean."
                ),
                hint: format!(
                    "If there will be no more of those, bq_cdc.resync copies it as it is. Otherwise run: {fix}"
                ),
            });
        }
        Err(Refusal {
            sqlstate: NOT_IN_PREREQUISITE_STATE,
            detail: format!(
                "It has no usable key, and the updates and deletes of {leaf} do not say which row they mean."
            ),
            hint: format!(
                "If there will be no more of those, bq_cdc.resync copies it as it is. Otherwise add a primary key, \
                 or run: ALTER TABLE {leaf} REPLICA IDENTITY FULL;"
            ),
        })
    }

    /// What a user should know before relying on the table's copy in BigQuery.
    pub fn warnings(&self, options: &Options) -> Vec<Problem> {
        let name = self.root.qualified_name();
        let mut warnings = Vec::new();
        let unidentified = self.unidentified_leaf(options);
        if let Some((child, fix)) =
            self.keyless_child().filter(|_| is_mirror(options) || unidentified.is_some())
        {
            let effect = match is_mirror(options) {
                true => "in it will have the table copied again",
                false => "will stop the table",
            };
            warnings.push(Problem::new(
                format!("{child} lacks the key of its parent {name}, so an update or a delete {effect}"),
                format!("Unless there are only inserts, run: {fix}"),
            ));
        } else if let Some(leaf) = unidentified {
            warnings.push(Problem::new(
                format!("an update or a delete in {leaf} will stop the table, since it does not say which row it means"),
                format!("Unless it only gets inserts, run: ALTER TABLE {leaf} REPLICA IDENTITY FULL;"),
            ));
        }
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

fn is_mirror(options: &Options) -> bool {
    options.table.spec.options.mode() == WriteMode::CurrentState
}

/// The columns that are sent, without their defaults for old rows.
pub fn columns(root: &Relation, options: &Options) -> Vec<Column> {
    let (treatments, types) = (options.treatments(root), options.spec().column_types);
    let chosen = |attribute: &Attribute| types.as_ref()?.get(&attribute.attnum).copied();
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
            logged: logged_columns(leaf),
            own_key: children::own_key(leaf),
            with_defaults: those(|a| a.has_missing),
            never_null: those(|a| a.not_null),
        }
    }
}

fn column(attribute: &Attribute, chosen: Option<Type>, treatment: Treatment) -> Option<Column> {
    let own = attribute.kind();
    // The column's type may have changed since the choice was made.
    let bq_type = chosen.filter(|chosen| own.bq_types().contains(chosen)).unwrap_or(own.bq_type());
    let kind = match (own, bq_type) {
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

pub(super) fn names(attributes: &[Attribute], attnums: &[i16]) -> Vec<String> {
    attributes
        .iter()
        .filter(|attribute| attnums.contains(&attribute.attnum))
        .map(|a| a.name.clone())
        .collect()
}

pub fn logs_whole_rows(leaf: &Relation) -> bool {
    leaf.identity() == b'f'
}

/// Whether the relation's deletes log these columns.
pub fn logs(leaf: &Relation, columns: &[String]) -> bool {
    logged_columns(leaf).is_none_or(|logged| columns.iter().all(|column| logged.contains(column)))
}

/// The columns of the old row that a delete logs; `None` if that is all of them.
fn logged_columns(leaf: &Relation) -> Option<Vec<String>> {
    let identity = leaf.identity();
    let is_identity = |index: &catalog::UniqueIndex| match identity {
        b'd' => index.primary && index.immediate,
        b'i' => index.replica_identity,
        _ => false,
    };
    let index =
        (identity != b'f').then(|| catalog::unique_indexes(leaf.oid()).into_iter().find(is_identity))?;
    Some(index.map(|index| names(&leaf.attributes(), &index.attnums)).unwrap_or_default())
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
