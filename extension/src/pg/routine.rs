//! The functions and operators of a name, and their bodies.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, FormData_pg_operator, FormData_pg_proc, SysCacheIdentifier as Cache};

use super::catalog::{self, Lookup, ObjectKind, When};
use super::{lookup, text, tree};

// Both by their schema.
const FUNCTIONS: Lookup = Lookup { catalog: pg_sys::ProcedureRelationId, index: 0, key: 3 };
const OPERATORS: Lookup = Lookup { catalog: pg_sys::OperatorRelationId, ..FUNCTIONS };

#[derive(Default)]
pub struct Body {
    /// As it was written, unless Postgres has parsed it.
    pub source: String,
    /// The text of its tree otherwise.
    pub tree: String,
    /// The schemas that it sets as its `search_path`, if it does.
    pub search_path: Option<Vec<String>>,
}

/// The functions that have this name, which has its schema, or that the operators of this name call.
pub fn named(kind: ObjectKind, name: &str) -> Vec<u32> {
    // SAFETY: the parts of the name are C strings, and each look-up is on the catalog whose row is read.
    unsafe {
        let [schema, name] = lookup::split(CStr::from_ptr(text::to_server(name)))[..] else {
            return Vec::new();
        };
        let schema = pg_sys::get_namespace_oid(schema, true).to_u32();
        let is_named = |found: &pg_sys::NameData| CStr::from_ptr(found.data.as_ptr()) == CStr::from_ptr(name);
        match kind {
            _ if schema == 0 => Vec::new(),
            ObjectKind::Operator => {
                catalog::scan(OPERATORS, schema, When::Then, |row: &FormData_pg_operator, _| {
                    is_named(&row.oprname).then_some(row.oprcode.to_u32())
                })
            }
            _ => catalog::scan(FUNCTIONS, schema, When::Then, |row: &FormData_pg_proc, _| {
                is_named(&row.proname).then_some(row.oid.to_u32())
            }),
        }
    }
}

/// Whether the function is one of Postgres's own.
pub fn is_built_in(function: u32) -> bool {
    catalog::is_built_in(function.into())
}

/// `None` if there is no such function.
pub fn body(function: u32) -> Option<Body> {
    let cache = Cache::PROCOID as i32;
    // SAFETY: two columns are stored as text, and the third as an array of it. All are copied before the row is released.
    unsafe {
        let tuple = Some(pg_sys::SearchSysCache1(cache, function.into())).filter(|tuple| !tuple.is_null())?;
        let value = |column: u32| {
            let mut is_null = true;
            let value = pg_sys::SysCacheGetAttr(cache, tuple, column as i16, &mut is_null);
            (!is_null).then_some(value)
        };
        let [source, tree] = [pg_sys::Anum_pg_proc_prosrc, pg_sys::Anum_pg_proc_prosqlbody].map(|column| {
            value(column)
                .map_or_else(String::new, |body| text::string(pg_sys::text_to_cstring(body.cast_mut_ptr())))
        });
        let search_path = value(pg_sys::Anum_pg_proc_proconfig).and_then(|settings| search_path(settings));
        pg_sys::ReleaseSysCache(tuple);
        Some(Body { source, tree, search_path })
    }
}

/// # Safety
/// The value is a function's `proconfig`: an array of texts, none of them NULL.
unsafe fn search_path(settings: pg_sys::Datum) -> Option<Vec<String>> {
    const PREFIX: &[u8] = b"search_path=";
    let (mut entries, mut count, mut schemas) = (null_mut(), 0, null_mut());
    // SAFETY: the caller's promise. The list points into a copy of the entry, past the prefix that it has.
    unsafe {
        let (array, alignment) =
            (pg_sys::pg_detoast_datum(settings.cast_mut_ptr()).cast(), pg_sys::TYPALIGN_INT as c_char);
        pg_sys::deconstruct_array(
            array,
            pg_sys::TEXTOID,
            -1,
            false,
            alignment,
            &mut entries,
            null_mut(),
            &mut count,
        );
        let entry = (0..count as usize)
            .map(|index| pg_sys::text_to_cstring((*entries.add(index)).cast_mut_ptr()))
            .find(|&entry| CStr::from_ptr(entry).to_bytes().starts_with(PREFIX))?;
        pg_sys::SplitIdentifierString(entry.add(PREFIX.len()), b',' as c_char, &mut schemas)
            .then(|| tree::items::<c_char>(schemas).into_iter().map(|schema| text::string(schema)).collect())
    }
}
