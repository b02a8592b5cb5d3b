//! Recognises a hypertable of TimescaleDB by that extension's catalog.

use std::ptr::null_mut;

use pgrx::pg_sys;

use super::relation::{Lock, Relation};
use super::{catalog, lookup, role, text};

/// Always false while decoding, when only Postgres's own catalogs can be read.
pub fn is_hypertable(table: &Relation) -> bool {
    // SAFETY: a plain flag, and a look-up with C strings that answers zero for what does not exist.
    let oid = unsafe {
        match pg_sys::HistoricSnapshotActive() {
            true => 0,
            false => lookup::any_relation(c"_timescaledb_catalog".as_ptr(), c"hypertable".as_ptr()),
        }
    };
    // Any role could make a table of this name, and keep it locked.
    if oid == 0 || !catalog::owner(oid).is_some_and(role::is_superuser) {
        return false;
    }
    let _lock = Lock::wait_for(oid);
    Relation::open(oid)
        .filter(|catalog| catalog.kind() == b'r' && catalog.is_heap())
        .is_some_and(|catalog| lists(&catalog, table))
}

fn lists(catalog: &Relation, table: &Relation) -> bool {
    let attributes = catalog.attributes();
    let attnum = |name| {
        let found =
            attributes.iter().find(|column| column.name == name && column.type_oid == pg_sys::NAMEOID);
        found.map(|column| i32::from(column.attnum))
    };
    let (Some(schema), Some(name)) = (attnum("schema_name"), attnum("table_name")) else { return false };
    let wanted = [(schema, table.schema_name()), (name, table.name())];
    // SAFETY: the catalog is a locked heap, and both columns are of type `name`. Each row is used only
    // until the next is fetched.
    unsafe {
        let scan =
            pg_sys::systable_beginscan(catalog.raw(), pg_sys::InvalidOid, false, null_mut(), 0, null_mut());
        let has = |tuple, (attnum, wanted): &(i32, String)| {
            let mut is_null = true;
            let value = pg_sys::SPI_getbinval(tuple, catalog.descriptor(), *attnum, &mut is_null);
            !is_null && text::name(&*value.cast_mut_ptr::<pg_sys::NameData>()) == *wanted
        };
        let is_listed = std::iter::repeat_with(|| pg_sys::systable_getnext(scan))
            .take_while(|tuple| !tuple.is_null())
            .any(|tuple| wanted.iter().all(|column| has(tuple, column)));
        pg_sys::systable_endscan(scan);
        is_listed
    }
}
