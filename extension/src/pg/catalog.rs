//! Look-ups in the system catalogs. Inside a decoding callback they see the catalog of that moment.

use std::ptr::null_mut;

use bq_cdc_protocol::schema::{Element, Kind};
use pgrx::pg_sys::{self, Oid};

use super::compat::{self, FileId};

const SHARE: i32 = pg_sys::AccessShareLock as i32;

/// A catalog, and one of its indexes whose first column is the catalog's column `key`, an OID.
#[derive(Clone, Copy)]
struct Lookup {
    catalog: Oid,
    index: u32,
    key: i16,
}

// pgrx has no bindings for pg_inherits. Its OIDs and its layout are the same in every supported version.
const BY_CHILD: Lookup = Lookup { catalog: Oid::from_u32(2611), index: 2680, key: 1 };
const BY_PARENT: Lookup = Lookup { index: 2187, key: 2, ..BY_CHILD };
const CLASS: Lookup = Lookup { catalog: pg_sys::RelationRelationId, index: pg_sys::ClassOidIndexId, key: 1 };
const INDEXES: Lookup =
    Lookup { catalog: pg_sys::IndexRelationId, index: pg_sys::IndexIndrelidIndexId, key: 2 };

#[repr(C)]
struct Inherits {
    child: u32,
    parent: u32,
    sequence: i32,
    detach_pending: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum When {
    /// The moment being decoded, if any.
    Then,
    Now,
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
unsafe fn scan<Row, T>(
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
            When::Now => {
                pg_sys::InvalidateCatalogSnapshot();
                pg_sys::RegisterSnapshot(pg_sys::GetNonHistoricCatalogSnapshot(lookup.catalog))
            }
        };
        let scan = pg_sys::systable_beginscan(catalog, lookup.index.into(), true, snapshot, 1, &mut key);
        let rows =
            std::iter::repeat_with(|| pg_sys::systable_getnext(scan)).take_while(|tuple| !tuple.is_null());
        let found = rows.filter_map(|tuple| visit(&*pg_sys::heap_tuple_get_struct(tuple), tuple)).collect();
        pg_sys::systable_endscan(scan);
        pg_sys::UnregisterSnapshot(snapshot);
        pg_sys::table_close(catalog, SHARE);
        found
    }
}

fn inherits(lookup: Lookup, oid: u32, pick: fn(&Inherits) -> u32) -> Vec<u32> {
    // SAFETY: both look-ups are on pg_inherits.
    unsafe { scan(lookup, oid, When::Then, |row: &Inherits, _| (!row.detach_pending).then(|| pick(row))) }
}

/// Partitions, or inheritance children, one level down.
pub fn children(relation: u32) -> Vec<u32> {
    inherits(BY_PARENT, relation, |row| row.child)
}

/// The relation, then the partitioned tables that it is part of.
pub fn lineage(relation: u32) -> Vec<u32> {
    let parent = |&child: &u32| {
        // SAFETY: a catalog look-up that answers zero for a relation that does not exist.
        let is_partitioned = |&oid: &u32| unsafe { pg_sys::get_rel_relkind(oid.into()) } as u8 == b'p';
        inherits(BY_CHILD, child, |row| row.parent).into_iter().find(is_partitioned)
    };
    std::iter::successors(Some(relation), parent).collect()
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

/// The primary key first, then the others by age.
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
        usable
            .then(|| (row.indexrelid.to_u32(), UniqueIndex { attnums, primary, immediate, replica_identity }))
    };
    // SAFETY: the look-up is on pg_index.
    let mut indexes = unsafe { scan(INDEXES, relation, When::Then, read) };
    indexes.sort_by_key(|(oid, index)| (!index.primary, *oid));
    indexes.into_iter().map(|(_, index)| index).collect()
}

/// The databases that workers may connect to.
pub fn databases() -> Vec<u32> {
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
        .filter(|row| row.datallowconn && !row.datistemplate && row.datconnlimit != -2)
        .map(|row| row.oid.to_u32())
        .collect();
        pg_sys::heap_endscan(scan);
        pg_sys::table_close(catalog, SHARE);
        found
    }
}

/// The type under any domains, and its modifier.
pub(super) fn base_type(type_oid: Oid, mut modifier: i32) -> (Oid, i32) {
    // SAFETY: a catalog look-up.
    (unsafe { pg_sys::getBaseTypeAndTypmod(type_oid, &mut modifier) }, modifier)
}

/// How values of a type travel.
pub(super) fn kind_of(type_oid: Oid, modifier: i32) -> Kind {
    let (base, modifier) = base_type(type_oid, modifier);
    match base {
        pg_sys::BOOLOID => Kind::Bool,
        pg_sys::INT2OID => Kind::Int2,
        pg_sys::INT4OID => Kind::Int4,
        pg_sys::INT8OID => Kind::Int8,
        pg_sys::FLOAT4OID => Kind::Float4,
        pg_sys::FLOAT8OID => Kind::Float8,
        pg_sys::NUMERICOID => {
            // Behind an offset of four: the precision, then the scale as eleven signed bits.
            let packed = modifier - 4;
            Kind::Numeric {
                bounds: (packed >= 0).then(|| (packed >> 16, ((packed & 0x7FF) ^ 0x400) - 0x400)),
            }
        }
        pg_sys::TEXTOID | pg_sys::VARCHAROID | pg_sys::BPCHAROID => Kind::Text,
        pg_sys::BYTEAOID => Kind::Bytea,
        pg_sys::UUIDOID => Kind::Uuid,
        pg_sys::DATEOID => Kind::Date,
        pg_sys::TIMEOID => Kind::Time,
        pg_sys::TIMESTAMPOID => Kind::Timestamp,
        pg_sys::TIMESTAMPTZOID => Kind::Timestamptz,
        pg_sys::JSONOID | pg_sys::JSONBOID => Kind::Json,
        _ => array_kind(base).unwrap_or(Kind::Other { type_oid: base.to_u32() }),
    }
}

fn array_kind(array: Oid) -> Option<Kind> {
    let (mut delimiter, mut unused) = (0, (0, false, 0, Oid::INVALID, Oid::INVALID));
    // SAFETY: catalog look-ups that write through the pointers given.
    let element = unsafe {
        let element = pg_sys::get_element_type(array);
        // int2vector and oidvector have elements too, but do not print as arrays.
        if element == Oid::INVALID || pg_sys::get_array_type(element) != array {
            return None;
        }
        let (length, by_value, alignment, parameter, function) = &mut unused;
        let output = pg_sys::IOFuncSelector::IOFunc_output;
        pg_sys::get_type_io_data(
            element,
            output,
            length,
            by_value,
            alignment,
            &mut delimiter,
            parameter,
            function,
        );
        element
    };
    let element = match kind_of(element, -1) {
        Kind::Bool => Element::Bool,
        Kind::Int2 | Kind::Int4 | Kind::Int8 | Kind::Float4 | Kind::Float8 => Element::Number,
        Kind::Json => Element::Json,
        _ => Element::Text,
    };
    Some(Kind::Array { element, delimiter: delimiter as u8 })
}
