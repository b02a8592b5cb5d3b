//! The text of `bq_cdc._anchor`, which holds a table's OID and an attnum: the column's present name.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Oid};

const NO_COLUMN: &CStr = c"-";

pub fn print(anchor: i64) -> CString {
    let (relation, attnum) = (Oid::from((anchor >> 16) as u32), anchor as i16);
    // SAFETY: catalog look-ups that answer a C string or null.
    unsafe {
        let schema = pg_sys::get_namespace_name(pg_sys::get_rel_namespace(relation));
        let names = [schema, pg_sys::get_rel_name(relation), pg_sys::get_attname(relation, attnum, true)];
        if names.iter().any(|name| name.is_null()) {
            return NO_COLUMN.into();
        }
        let quoted = names.map(|name| CStr::from_ptr(pg_sys::quote_identifier(name)).to_bytes());
        CString::new(quoted.join(&b'.')).unwrap_or_default()
    }
}

/// The attnum is zero if there is no such column, which is so for the name of a dropped one.
pub fn parse(text: &CStr) -> i64 {
    let mut names = null_mut();
    // SAFETY: the list points into the copy of the text, and has three C strings where it is read.
    unsafe {
        if !pg_sys::SplitIdentifierString(pg_sys::pstrdup(text.as_ptr()), b'.' as _, &mut names)
            || names.is_null()
            || (*names).length != 3
        {
            return 0;
        }
        let name = |index| (*(*names).elements.add(index)).ptr_value.cast();
        let relation = pg_sys::get_relname_relid(name(1), pg_sys::get_namespace_oid(name(0), true));
        i64::from(relation.to_u32()) << 16 | i64::from(pg_sys::get_attnum(relation, name(2)).max(0))
    }
}
