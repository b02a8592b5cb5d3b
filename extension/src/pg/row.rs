//! Writes tuples as cells. The decoder and the copiers share it, so a copy and a change cannot disagree.

use std::ffi::CStr;
use std::marker::PhantomData;

use bq_cdc_protocol::rows::{Action, Cell, EntryWriter, MAX_ROW_BYTES, Reader};
use bq_cdc_protocol::schema::{HASHED, Kind, NULLED, Schema, TABLEOID};
use pgrx::pg_sys::{self, Datum};
use pgrx::varlena;

use super::memory::Context;
use super::relation::{Attribute, Relation};
use super::{text, toast, types};
use crate::choices::{Hasher, Options, Padding};

/// Values up to this size are sent however large the row is, so that it keeps its key.
const ALWAYS_SENT_BYTES: usize = 8192;

/// A tuple of some relation, alive for `'a`.
#[derive(Clone, Copy)]
pub struct Tuple<'a>(pg_sys::HeapTuple, PhantomData<&'a ()>);

impl Tuple<'_> {
    /// # Safety
    /// The tuple is null, or stays alive for the chosen lifetime.
    pub(super) unsafe fn new(tuple: pg_sys::HeapTuple) -> Option<Self> {
        (!tuple.is_null()).then_some(Self(tuple, PhantomData))
    }
}

/// Where tuples come from, which decides what their TOAST pointers are worth.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// Read under a snapshot, which keeps the chunks alive.
    Heap,
    /// Decoded, perhaps long after the chunks were removed.
    Wal,
}

enum Method {
    /// The low bytes of the Datum itself.
    Inline(usize),
    Uuid,
    Bytes,
    /// Text that needs converting to UTF-8.
    Text,
    /// The type's output function, and whether its argument can be TOASTed.
    Output(Box<pg_sys::FmgrInfo>, bool),
    Hash(Box<Hashing>),
    Null,
}

/// A hash is of the value's text, so it is the same for types that print alike.
struct Hashing {
    text: Method,
    padding: Padding,
    hasher: Hasher,
}

struct Slot {
    index: usize,
    method: Method,
}

#[derive(Default)]
pub(super) struct Deformed {
    values: Vec<Datum>,
    nulls: Vec<bool>,
}

impl Deformed {
    pub(super) fn fill(&mut self, relation: &Relation, tuple: Tuple) {
        unsafe extern "C-unwind" {
            fn heap_deform_tuple(
                tuple: pg_sys::HeapTuple,
                descriptor: pg_sys::TupleDesc,
                values: *mut Datum,
                nulls: *mut bool,
            );
        }
        let descriptor = relation.descriptor();
        // SAFETY: the tuple belongs to the relation, and both arrays are as long as its descriptor.
        // Only a default for a column that the tuple lacks can raise an error, and needs pgrx's costly boundary.
        unsafe {
            self.values.resize((*descriptor).natts as usize, Datum::null());
            self.nulls.resize(self.values.len(), true);
            let (values, nulls) = (self.values.as_mut_ptr(), self.nulls.as_mut_ptr());
            let stored = u32::from((*(*tuple.0).t_data).t_infomask2) & pg_sys::HEAP_NATTS_MASK;
            match stored as usize >= self.values.len() {
                true => heap_deform_tuple(tuple.0, descriptor, values, nulls),
                false => pg_sys::heap_deform_tuple(tuple.0, descriptor, values, nulls),
            }
        }
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<Datum> {
        (!self.nulls[index]).then(|| self.values[index])
    }
}

/// The plan for one relation's tuples. It must be made anew when the relation is invalidated.
pub struct RowWriter {
    slots: Vec<Slot>,
    /// The relation's OID, if the schema has it as its last column.
    tableoid: Option<i64>,
    origin: Origin,
    old: Deformed,
    new: Deformed,
    scratch: Context,
    /// Output functions keep their caches here.
    _functions: Context,
}

impl RowWriter {
    /// Writes the schema's columns from `leaf`, which is its table or a partition. `None` if it lacks one.
    pub fn new(leaf: &Relation, schema: &Schema, options: &Options, origin: Origin) -> Option<Self> {
        let (attributes, functions) = (leaf.attributes(), Context::new());
        let mut unused: Vec<_> = attributes.iter().collect();
        let mut slots = Vec::new();
        for column in schema.columns.iter().filter(|column| column.attnum != TABLEOID) {
            // Names that are not valid text can look the same here, so each column serves once.
            let attribute = unused.remove(unused.iter().position(|attribute| attribute.name == column.name)?);
            let (own, kind) = (attribute.kind(), column.kind);
            if ![own, attribute.as_text(), HASHED, NULLED].contains(&kind)
                && (own, kind) != (Kind::Text, Kind::Bytea)
            {
                return None;
            }
            slots.push(Slot {
                index: attribute.attnum as usize - 1,
                method: method(attribute, kind, options, &functions),
            });
        }
        let tableoid = schema.column(TABLEOID).map(|_| leaf.oid().into());
        Some(Self {
            slots,
            tableoid,
            origin,
            old: Deformed::default(),
            new: Deformed::default(),
            scratch: Context::new(),
            _functions: functions,
        })
    }

    /// Writes one row. `leaf` is the relation that the plan was made for, and owns the tuples.
    /// An update that a filter has made an insert or a delete gives both, and only one is written.
    #[inline]
    pub fn write(
        &mut self,
        out: &mut EntryWriter,
        leaf: &Relation,
        (action, ordinal): (Action, u64),
        [old, new]: [Option<Tuple>; 2],
    ) {
        old.inspect(|&tuple| self.old.fill(leaf, tuple));
        new.inspect(|&tuple| self.new.fill(leaf, tuple));
        let (old, new) = (old.map(|_| &self.old), new.map(|_| &self.new));
        let (new, sent_old) =
            (new.filter(|_| action != Action::Delete), old.filter(|_| action != Action::Insert));
        out.row(action, ordinal);
        self.scratch.scoped(|| {
            for (image, earlier) in [(sent_old, None), (new, old)] {
                out.image(|out| {
                    let Some(image) = image else { return };
                    let limit = out.bytes().len() + MAX_ROW_BYTES;
                    for slot in &mut self.slots {
                        let earlier = || earlier.and_then(|earlier| earlier.get(slot.index));
                        match image.get(slot.index) {
                            // SAFETY: the value is of the type that the method was chosen for.
                            Some(value) => unsafe {
                                cell(out, &mut slot.method, value, self.origin, earlier, limit)
                            },
                            None => out.null(),
                        }
                    }
                    self.tableoid.inspect(|oid| out.fixed(oid.to_le_bytes()));
                });
            }
        });
    }
}

/// The cell that tuples older than the column show for it, if that is not NULL.
pub fn missing_cell(
    leaf: &Relation,
    attribute: &Attribute,
    kind: Kind,
    options: &Options,
) -> Option<Vec<u8>> {
    let (context, mut out, mut is_null) = (Context::new(), EntryWriter::default(), true);
    // SAFETY: the attribute belongs to the relation. The value lives in a copy of its descriptor,
    // since a catalog look-up may rebuild the original.
    context.scoped(|| unsafe {
        let descriptor = pg_sys::CreateTupleDescCopyConstr(leaf.descriptor());
        let value = pg_sys::getmissingattr(descriptor, attribute.attnum.into(), &mut is_null);
        if !is_null {
            cell(&mut out, &mut method(attribute, kind, options, &context), value, Origin::Heap, || None, 0);
        }
    });
    Some(out.bytes().to_vec())
        .filter(|cell| Reader(cell).cell(kind.width()).is_ok_and(|cell| cell != Cell::Null))
}

/// `kind` is the attribute's own, a mask's, or one that its values also are: any as text, and text as bytes.
fn method(attribute: &Attribute, kind: Kind, options: &Options, functions: &Context) -> Method {
    match kind {
        NULLED => Method::Null,
        // There is no salt yet while the first options with a hash are checked.
        HASHED => options.hasher().map_or(Method::Null, |hasher| {
            let padding = match types::base_type(attribute.type_oid, -1).0 {
                pg_sys::BPCHAROID => Padding::Spaces,
                pg_sys::NUMERICOID => Padding::FractionZeros,
                _ => Padding::None,
            };
            let text = method(attribute, attribute.as_text(), options, functions);
            Method::Hash(Box::new(Hashing { text, padding, hasher }))
        }),
        Kind::Uuid => Method::Uuid,
        Kind::Text if !text::is_utf8() => Method::Text,
        Kind::Text | Kind::Bytea | Kind::Numeric { .. } => Method::Bytes,
        kind => kind.width().map(Method::Inline).unwrap_or_else(|| {
            let (mut function, mut toastable, mut info) = (pg_sys::InvalidOid, false, Box::default());
            // SAFETY: catalog look-ups. The caller keeps the context as long as the method.
            unsafe {
                pg_sys::getTypeOutputInfo(
                    types::base_type(attribute.type_oid, -1).0,
                    &mut function,
                    &mut toastable,
                );
                pg_sys::fmgr_info_cxt(function, &mut *info, functions.0);
            }
            Method::Output(info, toastable)
        }),
    }
}

/// Writes a value that is not NULL. `earlier` gives the column's value in the old row.
///
/// # Safety
/// The values are alive and of the type that `method` was chosen for.
#[inline(always)]
unsafe fn cell(
    out: &mut EntryWriter,
    method: &mut Method,
    value: Datum,
    origin: Origin,
    earlier: impl FnOnce() -> Option<Datum>,
    limit: usize,
) {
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
            _ => costly_cell(out, method, value, origin, earlier(), limit),
        }
    }
}

/// # Safety
/// As for [`cell`].
unsafe fn costly_cell(
    out: &mut EntryWriter,
    method: &mut Method,
    mut value: Datum,
    origin: Origin,
    earlier: Option<Datum>,
    limit: usize,
) {
    let (method, hashing, limit) = match method {
        Method::Null => return out.null(),
        Method::Hash(hashing) => {
            let Hashing { text, padding, hasher } = &mut **hashing;
            // The row's other values must not decide whether this one has a hash.
            (text, Some((*padding, &*hasher)), out.bytes().len() + MAX_ROW_BYTES)
        }
        method => (method, None, limit),
    };
    // SAFETY: the caller's promise. What is allocated here lives until the row is written.
    unsafe {
        if !matches!(method, Method::Output(_, false)) && !is_plain(value.cast_mut_ptr()) {
            let size = pg_sys::toast_raw_datum_size(value) - pg_sys::VARHDRSZ;
            if !fits(out, size, limit) {
                return out.oversize(size);
            }
            // The WAL has no copy of a large value that an update left alone.
            if let (Origin::Wal, Some(pointer)) = (origin, toast::pointer(value)) {
                match earlier.filter(|&old| toast::pointer(old).is_none()).or_else(|| toast::fetch(&pointer))
                {
                    Some(found) => value = found,
                    None => return out.unchanged(),
                }
            }
            value = pg_sys::pg_detoast_datum_packed(value.cast_mut_ptr()).into();
        }
        match method {
            Method::Output(function, _) => {
                let printed = CStr::from_ptr(pg_sys::OutputFunctionCall(&mut **function, value));
                let printed = printed.to_bytes();
                match hashing {
                    Some((padding, hasher)) => {
                        let printed = text::to_utf8(printed).unwrap_or(printed.into());
                        out.variable(&hasher.digest(padding.strip(&printed)));
                    }
                    None => converted(out, printed, limit),
                }
            }
            Method::Text => converted(out, varlena::varlena_to_byte_slice(value.cast_mut_ptr()), limit),
            _ => sized(out, varlena::varlena_to_byte_slice(value.cast_mut_ptr()), limit),
        }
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
    size <= ALWAYS_SENT_BYTES || out.bytes().len() + size <= limit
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
