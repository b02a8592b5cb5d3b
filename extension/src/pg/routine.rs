//! What the functions and operators of a name do.

use std::ffi::CStr;

use pgrx::pg_sys::{self, FormData_pg_operator, FormData_pg_proc, Oid, SysCacheIdentifier as Cache};

use super::catalog::{self, Lookup, ObjectKind, When};
use super::{lookup, text};

// Both by their schema.
const FUNCTIONS: Lookup = Lookup { catalog: pg_sys::ProcedureRelationId, index: 0, key: 3 };
const OPERATORS: Lookup = Lookup { catalog: pg_sys::OperatorRelationId, ..FUNCTIONS };

/// A digest of the bodies of all that have this name, which has its schema. It does not depend on their OIDs.
pub fn digest(kind: ObjectKind, name: &str) -> u32 {
    // SAFETY: the parts of the name are C strings, and each look-up is on the catalog whose row is read.
    let functions = unsafe {
        let [schema, name] = lookup::split(CStr::from_ptr(text::to_server(name)))[..] else { return 0 };
        let schema = pg_sys::get_namespace_oid(schema, true).to_u32();
        let is_named = |found: &pg_sys::NameData| CStr::from_ptr(found.data.as_ptr()) == CStr::from_ptr(name);
        match kind {
            ObjectKind::Operator => {
                catalog::scan(OPERATORS, schema, When::Then, |row: &FormData_pg_operator, _| {
                    is_named(&row.oprname).then_some(row.oprcode)
                })
            }
            _ => catalog::scan(FUNCTIONS, schema, When::Then, |row: &FormData_pg_proc, _| {
                is_named(&row.proname).then_some(row.oid)
            }),
        }
    };
    functions.into_iter().map(body_digest).fold(0, u32::wrapping_add)
}

fn body_digest(function: Oid) -> u32 {
    let (mut digest, cache) = (crc32fast::Hasher::new(), Cache::PROCOID as i32);
    // SAFETY: both columns are stored as text, which is copied before the row is released.
    let [source, tree] = unsafe {
        let tuple = pg_sys::SearchSysCache1(cache, function.into());
        if tuple.is_null() {
            return 0;
        }
        let texts = [pg_sys::Anum_pg_proc_prosrc, pg_sys::Anum_pg_proc_prosqlbody].map(|column| {
            let mut is_null = true;
            let body = pg_sys::SysCacheGetAttr(cache, tuple, column as i16, &mut is_null);
            if is_null { String::new() } else { text::string(pg_sys::text_to_cstring(body.cast_mut_ptr())) }
        });
        pg_sys::ReleaseSysCache(tuple);
        texts
    };
    digest.update(source.as_bytes());
    // A parsed body also says where each of its parts stood in the statement.
    let is_place = |field: &&str| field.starts_with("location ") || field.starts_with("stmt_");
    tree.split(" :").filter(|field| !is_place(field)).for_each(|field| digest.update(field.as_bytes()));
    digest.finalize()
}
