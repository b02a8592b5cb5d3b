//! Look-ups in the system catalogs. Inside a decoding callback they see the catalog of that moment.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Oid, SysCacheIdentifier as Cache};
use serde::Deserialize;

use super::compat::{self, FileId};
use super::pack::File;
use super::relation::Relation;
use super::{changes, process, text, tree};

const SHARE: i32 = pg_sys::AccessShareLock as i32;

/// A catalog, and one of its indexes whose first column is the catalog's column `key`, an OID.
#[derive(Clone, Copy)]
pub(super) struct Lookup {
    pub catalog: Oid,
    /// Zero to read the whole catalog.
    pub index: u32,
    pub key: i16,
}

// pgrx has no bindings for pg_inherits. Its OIDs and its layout are the same in every supported version.
const BY_CHILD: Lookup = Lookup { catalog: Oid::from_u32(2611), index: 2680, key: 1 };
const BY_PARENT: Lookup = Lookup { index: 2187, key: 2, ..BY_CHILD };
const CLASS: Lookup = Lookup { catalog: pg_sys::RelationRelationId, index: pg_sys::ClassOidIndexId, key: 1 };
const INDEXES: Lookup =
    Lookup { catalog: pg_sys::IndexRelationId, index: pg_sys::IndexIndrelidIndexId, key: 2 };
const ATTRIBUTES: Lookup =
    Lookup { catalog: pg_sys::AttributeRelationId, index: pg_sys::AttributeRelidNumIndexId, key: 1 };
const DEFAULTS: Lookup = Lookup { catalog: PG_ATTRDEF, index: 2656, key: 2 };
const LABELS: Lookup =
    Lookup { catalog: pg_sys::EnumRelationId, index: pg_sys::EnumTypIdSortOrderIndexId, key: 2 };

pub(super) const PG_INHERITS: Oid = BY_CHILD.catalog;
pub(super) const PG_ATTRDEF: Oid = Oid::from_u32(2604);
pub(super) const PG_DESCRIPTION: u32 = 2609;

#[repr(C)]
struct Inherits {
    child: u32,
    parent: u32,
    sequence: i32,
    detach_pending: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum When {
    /// The moment being decoded, if any. Inside a command of DDL, the moment before it.
    Then,
    Now,
    /// Now, with what the running command has done so far.
    Midway,
}

pub(super) fn oid_key(column: i16, oid: u32) -> pg_sys::ScanKeyData {
    let mut key = pg_sys::ScanKeyData::default();
    // SAFETY: fills in the key, for a built-in function.
    unsafe {
        pg_sys::ScanKeyInit(
            &mut key,
            column,
            pg_sys::BTEqualStrategyNumber as u16,
            pg_sys::F_OIDEQ.into(),
            oid.into(),
        );
    }
    key
}

/// # Safety
/// `Row` is the fixed part of the catalog's rows.
pub(super) unsafe fn scan<Row, T>(
    lookup: Lookup,
    oid: u32,
    when: When,
    mut visit: impl FnMut(&Row, pg_sys::HeapTuple) -> Option<T>,
) -> Vec<T> {
    let mut key = oid_key(lookup.key, oid);
    // SAFETY: an ordinary catalog scan; each row is used only until the next is fetched.
    unsafe {
        let catalog = pg_sys::table_open(lookup.catalog, SHARE);
        let snapshot = match when {
            When::Then => null_mut(),
            When::Midway => &raw mut pg_sys::SnapshotSelfData,
            When::Now => {
                pg_sys::InvalidateCatalogSnapshot();
                pg_sys::RegisterSnapshot(pg_sys::GetNonHistoricCatalogSnapshot(lookup.catalog))
            }
        };
        let scan = pg_sys::systable_beginscan(
            catalog,
            lookup.index.into(),
            lookup.index != 0,
            snapshot,
            1,
            &mut key,
        );
        let rows =
            std::iter::repeat_with(|| pg_sys::systable_getnext(scan)).take_while(|tuple| !tuple.is_null());
        let found = rows.filter_map(|tuple| visit(&*pg_sys::heap_tuple_get_struct(tuple), tuple)).collect();
        pg_sys::systable_endscan(scan);
        if when == When::Now {
            pg_sys::UnregisterSnapshot(snapshot);
        }
        pg_sys::table_close(catalog, SHARE);
        found
    }
}

fn inherits(lookup: Lookup, oid: u32, pick: fn(&Inherits) -> u32) -> Vec<u32> {
    // SAFETY: both look-ups are on pg_inherits.
    unsafe { scan(lookup, oid, When::Then, |row: &Inherits, _| (!row.detach_pending).then(|| pick(row))) }
}

/// The tables that it is a partition or an inheritance child of, at every level.
pub fn ancestors(relation: u32) -> BTreeSet<u32> {
    let (mut found, mut open) = (BTreeSet::new(), vec![relation]);
    while let Some(child) = open.pop() {
        process::check_interrupts();
        let parents = inherits(BY_CHILD, child, |row| row.parent);
        open.extend(parents.into_iter().filter(|&parent| found.insert(parent)));
    }
    found
}

/// Its parents, counting the running command.
pub(super) fn parents(child: u32) -> Vec<u32> {
    // SAFETY: the look-up is on pg_inherits.
    unsafe { scan(BY_CHILD, child, When::Midway, |row: &Inherits, _| Some(row.parent)) }
}

/// Whether it is of a kind that has inheritance children, and not partitions.
pub(super) fn can_have_children(relation: u32) -> bool {
    b"rf".contains(&relation_kind(relation))
}

/// Whether the rows below this relation count as its own. A child's do so only in the WAL that tells what
/// it hides, which the WAL from before an upgrade may not.
fn includes_parts(parent: u32) -> bool {
    // SAFETY: a plain flag.
    let is_decoding = || unsafe { pg_sys::HistoricSnapshotActive() };
    relation_kind(parent) == b'p' || can_have_children(parent) && (!is_decoding() || changes::are_noted())
}

/// The relations that hold the table's rows, in order: it and its [`attachments`], unless they are partitioned.
pub fn leaf_oids(root: u32) -> Vec<u32> {
    let mut all: Vec<_> = attachments(root).into_iter().map(|(part, _)| part).chain([root]).collect();
    all.retain(|&oid| !matches!(relation_kind(oid), 0 | b'p'));
    all.sort_unstable();
    all
}

/// The partitions or the children at every level, in order, but for temporary children, which no other session
/// sees. Each has a number that is another once it has left and come back: the transaction that attached it, which
/// freezing keeps. A child's is added to that of its parent, since it leaves with that.
pub fn attachments(root: u32) -> Vec<(u32, u32)> {
    let (mut found, mut pending) = (BTreeMap::new(), vec![(root, 0_u32)]);
    while let Some((parent, above)) = pending.pop() {
        process::check_interrupts();
        // SAFETY: the look-up is on pg_inherits, and the tuple is alive while it is visited.
        let mut parts: Vec<(u32, u32)> = unsafe {
            let attachment = |row: &Inherits, tuple: pg_sys::HeapTuple| {
                (!row.detach_pending).then(|| (row.child, (*(*tuple).t_data).t_choice.t_heap.t_xmin.into()))
            };
            scan(BY_PARENT, parent, When::Then, attachment)
        };
        if parts.is_empty() || !includes_parts(parent) {
            continue;
        }
        let is_partitioned = relation_kind(parent) == b'p';
        // A child can be reached by two ways, and must be by the same one each time.
        parts.sort_unstable();
        for (part, xid) in parts {
            if !found.contains_key(&part) && (is_partitioned || !is_temporary(part)) {
                let number = if is_partitioned { xid } else { xid.wrapping_add(above) };
                found.insert(part, number);
                pending.extend((!is_partitioned || relation_kind(part) == b'p').then_some((part, number)));
            }
        }
    }
    found.into_iter().collect()
}

fn is_temporary(relation: u32) -> bool {
    let read = |row: &pg_sys::FormData_pg_class| row.relpersistence as u8 == b't';
    // SAFETY: the cache is of pg_class.
    unsafe { cached(Cache::RELOID, relation.into(), read) == Some(true) }
}

/// It needs no lock on the relation.
pub(super) fn owner(relation: u32) -> Option<u32> {
    // SAFETY: the cache is of pg_class.
    unsafe { cached(Cache::RELOID, relation.into(), |row: &pg_sys::FormData_pg_class| row.relowner.to_u32()) }
}

/// The logged table that the running command has made this relation to replace.
pub(super) fn replaced_by(heap: u32) -> Option<u32> {
    let read = |row: &pg_sys::FormData_pg_class, _| {
        let is_logged_table = (row.relkind as u8, row.relpersistence as u8) == (b'r', b'p');
        Some(row.relrewrite.to_u32()).filter(|&table| table != 0 && is_logged_table)
    };
    // SAFETY: the look-up is on pg_class.
    unsafe { scan(CLASS, heap, When::Midway, read).pop() }
}

/// The partitions of these tables that `DETACH CONCURRENTLY` has begun to detach.
pub fn leaving(parents: impl Iterator<Item = u32>) -> Vec<u32> {
    let pending = |row: &Inherits, _| row.detach_pending.then_some(row.child);
    // SAFETY: the look-up is on pg_inherits.
    let below = |parent| unsafe { scan(BY_PARENT, parent, When::Then, pending) };
    parents.filter(|&parent| relation_kind(parent) == b'p').flat_map(below).flat_map(leaf_oids).collect()
}

/// Inside a command of DDL, whether it was an unlogged table before that.
pub(super) fn is_unlogged(relation: u32) -> bool {
    let read =
        |row: &pg_sys::FormData_pg_class| (row.relkind as u8, row.relpersistence as u8) == (b'r', b'u');
    // SAFETY: the cache is of pg_class.
    unsafe { cached(Cache::RELOID, relation.into(), read) == Some(true) }
}

/// Zero for a relation that does not exist.
pub(super) fn relation_kind(relation: u32) -> u8 {
    // SAFETY: a catalog look-up.
    unsafe { pg_sys::get_rel_relkind(relation.into()) as u8 }
}

/// Whether a relation of this kind is a table or a view.
pub fn can_be_source(kind: u8) -> bool {
    b"rpvmf".contains(&kind)
}

/// Whether the relation has this parent, counting the running command.
pub(super) fn has_parent(child: u32, parent: u32) -> bool {
    parents(child).contains(&parent)
}

/// The names of a table's schema and of the table. `None` for anything but a table or a view that is not temporary.
pub(super) fn table_name(relation: u32, when: When) -> Option<[pg_sys::NameData; 2]> {
    let read = |row: &pg_sys::FormData_pg_class, _| {
        let is_lasting = can_be_source(row.relkind as u8) && row.relpersistence as u8 != b't';
        is_lasting.then_some((row.relnamespace, row.relname))
    };
    // SAFETY: the look-up is on pg_class, and the cache is of pg_namespace.
    unsafe {
        let (schema, name) = scan(CLASS, relation, when, read).pop()?;
        Some([cached(Cache::NAMESPACEOID, schema, |row: &pg_sys::FormData_pg_namespace| row.nspname)?, name])
    }
}

/// A column as `pg_attribute` has it.
#[derive(Clone, Copy)]
pub(super) struct Column {
    pub attnum: i16,
    pub name: pg_sys::NameData,
    /// `pg_attribute.attgenerated`.
    pub generated: u8,
    /// Its type and its modifier.
    pub declared: (Oid, i32),
}

/// Those that have not been dropped. It needs no lock on the relation.
pub(super) fn columns(relation: u32, when: When) -> Vec<Column> {
    let read = |row: &pg_sys::FormData_pg_attribute, _| {
        let column = Column {
            attnum: row.attnum,
            name: row.attname,
            generated: row.attgenerated as u8,
            declared: (row.atttypid, row.atttypmod),
        };
        (row.attnum > 0 && !row.attisdropped).then_some(column)
    };
    // SAFETY: the look-up is on pg_attribute.
    unsafe { scan(ATTRIBUTES, relation, when, read) }
}

/// The columns that a generated column is computed from.
pub(super) fn origins(relation: u32, attnum: i16, when: When) -> Vec<i16> {
    let Some(defaults) = Relation::open(PG_ATTRDEF.to_u32()) else { return Vec::new() };
    let read = |_: &(), tuple| {
        let (mut values, mut nulls) = ([pg_sys::Datum::null(); 4], [false; 4]);
        // SAFETY: pg_attrdef has four columns, none NULL: the third is the attnum, and the fourth an expression's text.
        unsafe {
            pg_sys::heap_deform_tuple(tuple, defaults.descriptor(), values.as_mut_ptr(), nulls.as_mut_ptr());
            let expression = || pg_sys::stringToNode(pg_sys::text_to_cstring(values[3].cast_mut_ptr()));
            (values[2].value() as i16 == attnum).then(|| tree::columns(expression().cast()))
        }
    };
    // SAFETY: nothing is read from the row's fixed part.
    unsafe { scan(DEFAULTS, relation, when, read).concat() }
}

/// The relation, then the tables that have it among their [`attachments`].
pub fn lineage(relation: u32) -> Vec<u32> {
    let wholes = ancestors(relation).into_iter().filter(|&ancestor| includes_parts(ancestor));
    std::iter::once(relation).chain(wholes.filter(|_| !is_temporary(relation))).collect()
}

/// Makes the next look-up see everything committed so far.
pub fn refresh() {
    // SAFETY: only marks cached state as stale.
    unsafe {
        pg_sys::AcceptInvalidationMessages();
        pg_sys::InvalidateCatalogSnapshot();
    }
}

/// The file that holds the relation today, even while decoding the past.
pub(super) fn present_file(relation: u32) -> Option<FileId> {
    // SAFETY: the look-up is on pg_class.
    unsafe { scan(CLASS, relation, When::Now, |row, _| Some(compat::file_named_by(row))).pop() }
}

/// A valid index that the relation has today, even while decoding the past.
pub(super) fn present_index(relation: u32) -> Option<u32> {
    valid_index(relation, When::Now)
}

/// A valid index that the relation had at the moment being decoded.
pub(super) fn index_then(relation: u32) -> Option<u32> {
    valid_index(relation, When::Then)
}

/// All the relation's indexes, valid or not.
pub fn indexes(relation: u32) -> Vec<u32> {
    // SAFETY: the look-up is on pg_index.
    unsafe {
        scan(INDEXES, relation, When::Then, |row: &pg_sys::FormData_pg_index, _| {
            Some(row.indexrelid.to_u32())
        })
    }
}

fn valid_index(relation: u32, when: When) -> Option<u32> {
    let valid = |row: &pg_sys::FormData_pg_index, _| row.indisvalid.then(|| row.indexrelid.to_u32());
    // SAFETY: the look-up is on pg_index.
    unsafe { scan(INDEXES, relation, when, valid).pop() }
}

/// A valid unique index on plain columns, over all rows.
pub struct UniqueIndex {
    pub attnums: Vec<i16>,
    pub primary: bool,
    pub immediate: bool,
    pub replica_identity: bool,
}

/// The primary key first, then the others by their columns. Their OIDs change when they are built again.
pub fn unique_indexes(relation: u32) -> Vec<UniqueIndex> {
    let read = |row: &pg_sys::FormData_pg_index, tuple| {
        // SAFETY: `indkey` is the first variable-length column, so it lies where the struct says.
        let (attnums, partial) = unsafe {
            let keys = (&raw const row.indkey.values).cast::<i16>();
            let attnums: Vec<i16> =
                (0..row.indnkeyatts as usize).map(|index| keys.add(index).read()).collect();
            (attnums, !pg_sys::heap_attisnull(tuple, pg_sys::Anum_pg_index_indpred as i32, null_mut()))
        };
        let usable =
            row.indisunique && row.indisvalid && !partial && attnums.iter().all(|&attnum| attnum > 0);
        let (primary, immediate, replica_identity) = (row.indisprimary, row.indimmediate, row.indisreplident);
        usable.then_some(UniqueIndex { attnums, primary, immediate, replica_identity })
    };
    // SAFETY: the look-up is on pg_index.
    let mut indexes = unsafe { scan(INDEXES, relation, When::Then, read) };
    indexes.sort_by(|one, other| (!one.primary, &one.attnums).cmp(&(!other.primary, &other.attnums)));
    indexes
}

/// Every database, and whether workers may connect to it.
pub fn databases() -> Vec<(u32, bool)> {
    // SAFETY: a scan of a shared catalog inside a transaction, as the autovacuum launcher does it.
    unsafe {
        pg_sys::GetTransactionSnapshot();
        let catalog = pg_sys::table_open(pg_sys::DatabaseRelationId, SHARE);
        let scan = pg_sys::table_beginscan_catalog(catalog, 0, null_mut());
        let found = std::iter::repeat_with(|| {
            pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection)
        })
        .take_while(|tuple| !tuple.is_null())
        .map(|tuple| &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_database>(tuple))
        // A connection limit of -2 marks a database whose DROP was interrupted.
        .map(|row| (row.oid.to_u32(), row.datallowconn && !row.datistemplate && row.datconnlimit != -2))
        .collect();
        pg_sys::heap_endscan(scan);
        pg_sys::table_close(catalog, SHARE);
        found
    }
}

/// The OID and the text of each label.
pub(super) fn enum_labels(type_oid: u32) -> Vec<(u32, String)> {
    let read = |row: &pg_sys::FormData_pg_enum, _| Some((row.oid.to_u32(), row.enumlabel));
    // SAFETY: the look-up is on pg_enum.
    let labels = unsafe { scan(LABELS, type_oid, When::Then, read) };
    labels.iter().map(|(oid, label)| (*oid, text::name(label))).collect()
}

/// The comment on a column, or with attnum zero on the relation.
pub fn comment(relation: u32, attnum: i16) -> Option<String> {
    // SAFETY: a catalog look-up that answers a C string or null.
    let comment = unsafe {
        text::string(pg_sys::GetComment(relation.into(), pg_sys::RelationRelationId, attnum.into()))
    };
    Some(comment).filter(|comment| !comment.is_empty())
}

/// This database's name. It is in the encoding of whichever database it was given from.
pub fn database_name() -> String {
    // SAFETY: a catalog look-up that answers a C string or null.
    unsafe { text::string(pg_sys::get_database_name(process::database().into())) }
}

/// # Safety
/// `Row` is the fixed part of the rows of the cache, whose key is an OID.
unsafe fn cached<Row, T>(cache: Cache::Type, oid: Oid, read: impl FnOnce(&Row) -> T) -> Option<T> {
    // SAFETY: the caller's promise. The row is used only until it is released.
    unsafe {
        let tuple = pg_sys::SearchSysCache1(cache as i32, oid.into());
        (!tuple.is_null()).then(|| {
            let found = read(&*pg_sys::heap_tuple_get_struct(tuple));
            pg_sys::ReleaseSysCache(tuple);
            found
        })
    }
}

/// Whether the object is one of Postgres's own, which no role can have made.
pub(super) fn is_built_in(object: Oid) -> bool {
    object.to_u32() < pg_sys::FirstNormalObjectId
}

pub(super) fn type_form(type_oid: Oid) -> Option<pg_sys::FormData_pg_type> {
    // SAFETY: the cache is of pg_type.
    unsafe { cached(Cache::TYPEOID, type_oid, |row| *row) }
}

/// Its OID in `pg_language`.
const SQL_LANGUAGE: u32 = 14;

pub(super) struct Function {
    pub owner: u32,
    pub has_defaults: bool,
    pub is_sql: bool,
}

pub(super) fn function(oid: Oid) -> Option<Function> {
    let read = |row: &pg_sys::FormData_pg_proc| Function {
        owner: row.proowner.to_u32(),
        has_defaults: row.pronargdefaults > 0,
        is_sql: row.prolang.to_u32() == SQL_LANGUAGE,
    };
    // SAFETY: the cache is of pg_proc.
    unsafe { cached(Cache::PROCOID, oid, read) }
}

/// What an expression can name.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ObjectKind {
    Type,
    Function,
    Operator,
    Collation,
    Label,
}

/// The object's name as Postgres prints it in an expression. `None` if it does not exist.
pub fn object_name(kind: ObjectKind, oid: u32) -> Option<String> {
    // SAFETY: each cache is of the catalog whose row is read, and a schema's name is a C string or null.
    unsafe {
        let oid = Oid::from(oid);
        let (schema, name) = match kind {
            ObjectKind::Type => type_form(oid).map(|row| (row.typnamespace, row.typname)),
            ObjectKind::Function => {
                cached(Cache::PROCOID, oid, |row: &pg_sys::FormData_pg_proc| (row.pronamespace, row.proname))
            }
            ObjectKind::Operator => cached(Cache::OPEROID, oid, |row: &pg_sys::FormData_pg_operator| {
                (row.oprnamespace, row.oprname)
            }),
            ObjectKind::Collation => cached(Cache::COLLOID, oid, |row: &pg_sys::FormData_pg_collation| {
                (row.collnamespace, row.collname)
            }),
            ObjectKind::Label => {
                let label = cached(Cache::ENUMOID, oid, |row: &pg_sys::FormData_pg_enum| row.enumlabel)?;
                return Some(format!("'{}'", text::name(&label).replace('\'', "''")));
            }
        }?;
        let (schema, name) = (text::string(pg_sys::get_namespace_name(schema)), text::name(&name));
        Some(format!(
            "{}.{}",
            text::quote(&schema),
            if kind == ObjectKind::Operator { name } else { text::quote(&name) }
        ))
    }
}

pub fn relation_with(file: File) -> Option<u32> {
    Some(compat::relation_with_file(file)).filter(|&oid| oid != 0)
}
