//! Text on its way from the database's encoding to UTF-8.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::ffi::{CStr, CString, c_char};

use pgrx::pg_sys;

const UTF8: i32 = pg_sys::pg_enc::PG_UTF8 as i32;

fn encoding() -> i32 {
    // SAFETY: set once, when the process connects.
    unsafe { pg_sys::GetDatabaseEncoding() }
}

pub fn is_utf8() -> bool {
    encoding() == UTF8
}

/// The text in UTF-8; `None` if it has no translation. SQL_ASCII passes as it is. Needs a transaction.
pub fn to_utf8(text: &[u8]) -> Option<Cow<'_, [u8]>> {
    thread_local!(static CONVERSION: OnceCell<pg_sys::Oid> = const { OnceCell::new() });
    if text.is_ascii() || is_utf8() {
        return Some(text.into());
    }
    // SAFETY: a catalog look-up.
    let function = CONVERSION
        .with(|f| *f.get_or_init(|| unsafe { pg_sys::FindDefaultConversionProc(encoding(), UTF8) }));
    if function == pg_sys::InvalidOid {
        return Some(text.into());
    }
    let mut converted = vec![0_u8; text.len() * pg_sys::MAX_CONVERSION_GROWTH as usize + 1];
    // SAFETY: the buffer has room for the worst case and a terminator; the source is only read.
    let consumed = unsafe {
        let (source, room) = (text.as_ptr().cast_mut(), converted.len() as i32);
        let length = text.len() as i32;
        pg_sys::pg_do_encoding_conversion_buf(
            function,
            encoding(),
            UTF8,
            source,
            length,
            converted.as_mut_ptr(),
            room,
            true,
        )
    };
    if consumed as usize != text.len() {
        return None;
    }
    converted.truncate(converted.iter().position(|&byte| byte == 0).unwrap_or_default());
    Some(converted.into())
}

/// Makes text from outside safe to store or log in any encoding.
pub fn storable(text: &str) -> String {
    let utf8 = is_utf8();
    text.chars().map(|c| if c != '\0' && (utf8 || c.is_ascii()) { c } else { '?' }).collect()
}

/// # Safety
/// `text` is null or a C string.
pub(super) unsafe fn string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(text) }.to_bytes();
    match to_utf8(text) {
        Some(converted) => String::from_utf8_lossy(&converted).into_owned(),
        // It will be stored in the database again, whose encoding may lack U+FFFD.
        None => storable(&String::from_utf8_lossy(text)),
    }
}

pub(super) fn name(name: &pg_sys::NameData) -> String {
    // SAFETY: a name ends in at least one zero byte.
    unsafe { string(name.data.as_ptr()) }
}

/// Text from Postgres or from our own code, neither of which has a zero byte.
pub(super) fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_else(|_| pgrx::error!("bq_cdc was given text with a zero byte"))
}

/// The text in the database's encoding, in the current memory context.
pub(super) fn to_server(text: &str) -> *const c_char {
    let text = c_string(text);
    // SAFETY: it returns its argument or a copy, and raises an error for what has no translation.
    unsafe { pg_sys::pstrdup(pg_sys::pg_any_to_server(text.as_ptr(), text.count_bytes() as i32, UTF8)) }
}

/// The text in the database's encoding, for a type's output function.
pub fn output(text: &str) -> CString {
    // SAFETY: it is a C string.
    unsafe { CStr::from_ptr(to_server(text)) }.into()
}

/// What a type's input function was given.
pub fn input(text: &CStr) -> String {
    // SAFETY: it is a C string.
    unsafe { string(text.as_ptr()) }
}

/// The name as it must be written in SQL.
pub fn quote(name: &str) -> String {
    let name = c_string(name);
    // SAFETY: it looks only at ASCII, and returns its argument or a copy.
    unsafe { CStr::from_ptr(pg_sys::quote_identifier(name.as_ptr())).to_string_lossy().into_owned() }
}

/// The text as a string constant of SQL, for a hint.
pub fn literal(text: &str) -> String {
    let text = c_string(text);
    // SAFETY: it looks only at ASCII, and returns a copy.
    unsafe { CStr::from_ptr(pg_sys::quote_literal_cstr(text.as_ptr())).to_string_lossy().into_owned() }
}

/// JSON that the database's encoding can hold.
pub fn portable_json(json: String) -> String {
    if is_utf8() {
        return json;
    }
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escape).collect()
}
