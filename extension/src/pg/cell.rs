//! Writes one value as a cell. Most are copied as they are stored, and the rest go as their text.

use std::ffi::CStr;

use bq_cdc_protocol::rows::{EntryWriter, MAX_ROW_BYTES};
use bq_cdc_protocol::schema::{HASHED, Kind, NULLED};
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::varlena;

use super::catalog::is_built_in;
use super::error::{self, Raised};
use super::hash::{Hasher, Padding};
use super::memory::Context;
use super::relation::Attribute;
use super::{gate, text, text_size, toast, transaction, types};

/// Values up to this size are sent however large the row is, so that it keeps its key.
const ALWAYS_SENT_BYTES: usize = 8192;

/// Where tuples come from, which decides what their TOAST pointers are worth.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// Read under a snapshot, which keeps the chunks alive.
    Heap,
    /// Decoded, perhaps long after the chunks were removed.
    Wal,
}

/// What turning a table's values into text takes.
#[derive(Clone, Copy)]
pub struct Printing<'a> {
    /// The role that output functions run as.
    pub reader: u32,
    pub salt: Option<&'a str>,
}

/// Why a value cannot be written.
pub enum Cause {
    /// Reading or printing it failed, in words that may quote it.
    Raised(Raised),
    /// It is in a TOAST table, and someone has locked this relation of that.
    Locked(u32),
    /// It is to be hashed, and the database has no salt.
    NoSalt,
}

impl From<Raised> for Box<Cause> {
    fn from(raised: Raised) -> Self {
        Box::new(Cause::Raised(raised))
    }
}

pub(super) enum Method {
    /// The low bytes of the Datum itself.
    Inline(usize),
    Uuid,
    Bytes,
    /// Text that needs converting to UTF-8.
    Text,
    Output(Box<Output>),
    Hash(Box<Hashing>),
    Null,
}

/// A type's output function.
pub(super) struct Output {
    function: pg_sys::FmgrInfo,
    type_oid: Oid,
    is_toastable: bool,
    /// See [`text_size::threshold`].
    measured_from: usize,
    /// The role to run it as. Postgres's own functions for plain types need none, and hold nothing when they fail.
    role: Option<u32>,
    /// Whether the last value met another's lock.
    is_blocked: bool,
}

/// A hash is of the value's text, so it is the same for types that print alike.
pub(super) struct Hashing {
    text: Method,
    padding: Padding,
    hasher: Option<Hasher>,
}

impl Method {
    /// `kind` is the attribute's own, a mask's, or one that its values also are: any as text, and text as bytes.
    pub(super) fn new(attribute: &Attribute, kind: Kind, printing: Printing, functions: &Context) -> Self {
        let type_oid = || types::base_type(attribute.type_oid, -1).0;
        match kind {
            NULLED => Self::Null,
            HASHED => {
                let padding = match type_oid() {
                    pg_sys::BPCHAROID => Padding::Spaces,
                    pg_sys::NUMERICOID => Padding::FractionZeros,
                    _ => Padding::None,
                };
                let text = Self::new(attribute, attribute.as_text(), printing, functions);
                Self::Hash(Box::new(Hashing { text, padding, hasher: printing.salt.and_then(Hasher::new) }))
            }
            Kind::Uuid => Self::Uuid,
            Kind::Text | Kind::Char if !text::is_utf8() => Self::Text,
            Kind::Text | Kind::Char | Kind::Bytea | Kind::Numeric { .. } => Self::Bytes,
            kind => kind.width().map_or_else(
                || Self::Output(Box::new(Output::new(type_oid(), printing.reader, functions))),
                Self::Inline,
            ),
        }
    }

    pub(super) fn is_costly(&self) -> bool {
        matches!(self, Self::Output(_) | Self::Hash(_))
    }
}

impl Output {
    fn new(type_oid: Oid, reader: u32, functions: &Context) -> Self {
        let (mut oid, mut is_toastable, mut function) =
            (pg_sys::InvalidOid, false, pg_sys::FmgrInfo::default());
        // SAFETY: catalog look-ups. The caller keeps the context as long as the method.
        unsafe {
            pg_sys::getTypeOutputInfo(type_oid, &mut oid, &mut is_toastable);
            pg_sys::fmgr_info_cxt(oid, &mut function, functions.0);
        }
        let is_plain = is_built_in(oid)
            && types::parts(type_oid).into_iter().all(is_built_in)
            && oid.to_u32() != pg_sys::F_RECORD_OUT;
        let measured_from = text_size::threshold(type_oid);
        Self {
            function,
            type_oid,
            is_toastable,
            measured_from,
            role: (!is_plain).then_some(reader),
            is_blocked: false,
        }
    }

    /// The value's text, or its size if that is sure to be more than `room`.
    ///
    /// # Safety
    /// The value is alive, of this type, and neither compressed nor stored elsewhere. The text lives
    /// in the current memory context.
    unsafe fn print<'a>(&mut self, value: Datum, room: usize) -> Result<Result<&'a [u8], usize>, Raised> {
        // Every table waits meanwhile, so only the first value waits for a lock.
        let (role, patience) = (self.role, if self.is_blocked { c"1" } else { c"100" });
        // SAFETY: the caller's promise.
        let mut print = || unsafe {
            let is_large =
                self.is_toastable && varlena::varsize_any(value.cast_mut_ptr()) >= self.measured_from;
            match is_large.then(|| text_size::at_least(value, self.type_oid, room)) {
                Some(size) if size > room => Err(size),
                _ => Ok(CStr::from_ptr(pg_sys::OutputFunctionCall(&mut self.function, value)).to_bytes()),
            }
        };
        let printed = match role {
            None => error::catch(print),
            Some(role) => gate::run(role, || {
                // Printing a row of a table's type locks that table. No worker may stay in a lock's queue.
                gate::set(c"lock_timeout", patience);
                print()
            }),
        };
        self.is_blocked = printed
            .as_ref()
            .is_err_and(|raised| raised.code == pgrx::PgSqlErrorCode::ERRCODE_LOCK_NOT_AVAILABLE);
        printed
    }
}

/// Writes a value that is not NULL, or nothing. `earlier` gives the column's value in the old row.
/// What it allocates in `scratch` is freed at once, so that the cells of a row do not add up.
///
/// # Safety
/// The values are alive and of the type that `method` was chosen for.
#[inline(always)]
pub(super) unsafe fn write(
    out: &mut EntryWriter,
    method: &mut Method,
    value: Datum,
    origin: Origin,
    earlier: impl FnOnce() -> Option<Datum>,
    limit: usize,
    scratch: &Context,
) -> Result<(), Box<Cause>> {
    // SAFETY: the caller's promise says what each Datum is.
    unsafe {
        match method {
            Method::Inline(1) => out.fixed([value.value() as u8]),
            Method::Inline(2) => out.fixed((value.value() as u16).to_le_bytes()),
            Method::Inline(4) => out.fixed((value.value() as u32).to_le_bytes()),
            Method::Inline(_) => out.fixed((value.value() as u64).to_le_bytes()),
            Method::Uuid => out.fixed(value.cast_mut_ptr::<[u8; 16]>().read()),
            Method::Bytes if is_plain(value.cast_mut_ptr()) => {
                sized(out, varlena::varlena_to_byte_slice(value.cast_mut_ptr()), limit);
            }
            _ => return scratch.scoped(|| write_costly(out, method, value, origin, earlier(), limit)),
        }
    }
    Ok(())
}

/// # Safety
/// As for [`write`].
unsafe fn write_costly(
    out: &mut EntryWriter,
    method: &mut Method,
    mut value: Datum,
    origin: Origin,
    earlier: Option<Datum>,
    limit: usize,
) -> Result<(), Box<Cause>> {
    let (method, hashing, limit) = match method {
        Method::Null => {
            out.null();
            return Ok(());
        }
        Method::Hash(hashing) => {
            let Hashing { text, padding, hasher } = &mut **hashing;
            // The row's other values must not decide whether this one has a hash.
            (text, Some((*padding, hasher.as_ref().ok_or(Cause::NoSalt)?)), out.bytes().len() + MAX_ROW_BYTES)
        }
        method => (method, None, limit),
    };
    let room = room(out, limit);
    // SAFETY: the caller's promise. What is allocated here lives until the cell is written.
    unsafe {
        let is_toastable = !matches!(method, Method::Output(output) if !output.is_toastable);
        if is_toastable && !is_plain(value.cast_mut_ptr()) {
            let size = pg_sys::toast_raw_datum_size(value) - pg_sys::VARHDRSZ;
            let found = if size <= room { detoast(value, origin, earlier)? } else { None };
            match found {
                Some(found) => value = found,
                None => {
                    if size <= room {
                        out.unchanged()
                    } else {
                        out.oversize(size)
                    }
                    return Ok(());
                }
            }
        }
        match method {
            Method::Output(output) => match (output.print(value, room)?, hashing) {
                (Err(size), _) => out.oversize(size),
                (Ok(printed), Some((padding, hasher))) => {
                    let printed = text::to_utf8(printed).unwrap_or(printed.into());
                    out.variable(&hasher.digest(padding.strip(&printed)));
                }
                (Ok(printed), None) => converted(out, printed, limit),
            },
            Method::Text => converted(out, varlena::varlena_to_byte_slice(value.cast_mut_ptr()), limit),
            _ => sized(out, varlena::varlena_to_byte_slice(value.cast_mut_ptr()), limit),
        }
    }
    Ok(())
}

/// The plain form of a value. `None` if an update left it alone, and Postgres no longer has it.
///
/// # Safety
/// Both values are varlenas.
unsafe fn detoast(
    mut value: Datum,
    origin: Origin,
    earlier: Option<Datum>,
) -> Result<Option<Datum>, Box<Cause>> {
    // SAFETY: the caller's promise. A decoded value is in memory by the time that it is decompressed,
    // so that holds nothing if it fails. Any failure in a table's own rows ends their transaction.
    unsafe {
        // The WAL has no copy of a large value that an update left alone.
        if let (Origin::Wal, Some(pointer)) = (origin, toast::pointer(value)) {
            let found = match earlier.filter(|&old| toast::pointer(old).is_none()) {
                Some(old) => Some(old),
                None => transaction::attempt(|| toast::fetch(&pointer))?.map_err(Cause::Locked)?,
            };
            let Some(found) = found else { return Ok(None) };
            value = found;
        }
        let detoast = || Some(pg_sys::pg_detoast_datum_packed(value.cast_mut_ptr()).into());
        Ok(if origin == Origin::Wal { error::catch(detoast)? } else { detoast() })
    }
}

/// Neither compressed nor stored elsewhere.
///
/// # Safety
/// The pointer is to a varlena.
#[inline(always)]
unsafe fn is_plain(value: *const pg_sys::varlena) -> bool {
    // SAFETY: these read the first byte.
    unsafe { !varlena::varatt_is_1b_e(value) && !varlena::varatt_is_4b_c(value) }
}

#[inline(always)]
fn fits(out: &EntryWriter, size: usize, limit: usize) -> bool {
    size <= ALWAYS_SENT_BYTES || size <= room(out, limit)
}

/// The largest value that can still be sent.
#[inline(always)]
fn room(out: &EntryWriter, limit: usize) -> usize {
    limit.saturating_sub(out.bytes().len()).max(ALWAYS_SENT_BYTES)
}

fn converted(out: &mut EntryWriter, value: &[u8], limit: usize) {
    match text::to_utf8(value) {
        Some(text) => sized(out, &text, limit),
        None if fits(out, value.len(), limit) => out.untranslatable(value),
        None => out.oversize(value.len()),
    }
}

#[inline(always)]
fn sized(out: &mut EntryWriter, value: &[u8], limit: usize) {
    match fits(out, value.len(), limit) {
        true => out.variable(value),
        false => out.oversize(value.len()),
    }
}
