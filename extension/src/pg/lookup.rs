//! Finds relations and roles by name, and answers zero where Postgres would raise an error.
//! A restore reads the rows of bq_cdc with these, so that none can fail to load.

use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;

use pgrx::pg_sys;

use super::catalog::{self, When};
use super::{text, tree};

/// The parts of a name as SQL writes it, in the current memory context.
pub(super) fn split(name: &CStr) -> Vec<*mut c_char> {
    let mut parts = null_mut();
    // SAFETY: the list points into the copy of the text.
    unsafe {
        let is_name = pg_sys::SplitIdentifierString(pg_sys::pstrdup(name.as_ptr()), b'.' as _, &mut parts);
        if is_name { tree::items(parts) } else { Vec::new() }
    }
}

/// # Safety
/// Both are C strings.
pub(super) unsafe fn any_relation(schema: *const c_char, name: *const c_char) -> u32 {
    // SAFETY: the caller's promise. Both look-ups answer zero for what does not exist.
    unsafe { pg_sys::get_relname_relid(name, pg_sys::get_namespace_oid(schema, true)).to_u32() }
}

/// A table or a view.
pub fn relation(schema: &str, name: &str) -> u32 {
    // SAFETY: both are C strings.
    let found = unsafe { any_relation(text::to_server(schema), text::to_server(name)) };
    if catalog::can_be_source(catalog::relation_kind(found)) { found } else { 0 }
}

/// By a name with its schema.
pub fn qualified_relation(name: &CStr) -> u32 {
    match split(name)[..] {
        // SAFETY: both are C strings.
        [schema, name] => unsafe { any_relation(schema, name) },
        _ => 0,
    }
}

pub fn role(name: &CStr) -> u32 {
    match split(name)[..] {
        // SAFETY: it is a C string.
        [name] => unsafe { pg_sys::get_role_oid(name, true).to_u32() },
        _ => 0,
    }
}

/// With its schema and its table, as SQL writes it. A dash if there is no such column.
pub fn column_name(relation: u32, attnum: i16) -> CString {
    let column = catalog::columns(relation, When::Then).into_iter().find(|column| column.attnum == attnum);
    let names = catalog::table_name(relation, When::Then)
        .zip(column)
        .map(|([schema, table], column)| [schema, table, column.name]);
    text::output(
        &names.map_or("-".into(), |names| names.map(|name| text::quote(&text::name(&name))).join(".")),
    )
}
