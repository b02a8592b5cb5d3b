//! How long a value's text will be at least, found without making it.
//!
//! Ten bytes of `numeric` can print as 131,072 digits, and each level of composite types doubles the
//! quotes inside it. Postgres's output functions would build up to 1 GB before anyone could object.
//! What passes this measure prints as at most a few times as much.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, JsonbIteratorToken as Token, Oid, jbvType};
use pgrx::varlena;

use super::{compat, types};

/// No value that is stored in so few bytes has a text of over a few megabytes.
const HARMLESS_BYTES: usize = 512;
/// Nor has an array of this size, if its elements print about as long as they are.
const HARMLESS_ARRAY_BYTES: usize = 256 << 10;

/// The stored size from which values of this type must be measured.
pub(super) fn threshold(type_oid: Oid) -> usize {
    let can_explode = |type_oid| type_oid == pg_sys::JSONBOID || !types::parts(type_oid).is_empty();
    match types::element(type_oid).map(|element| types::base_type(element, -1).0) {
        Some(element) if element != pg_sys::NUMERICOID && !can_explode(element) => HARMLESS_ARRAY_BYTES,
        _ if can_explode(type_oid) => HARMLESS_BYTES,
        _ => usize::MAX,
    }
}

#[derive(Clone, Copy, Default)]
struct Size {
    bytes: usize,
    /// The quotes and backslashes among them, each of which an enclosing value writes twice.
    quotes: usize,
}

impl Size {
    fn of(text: &[u8]) -> Self {
        Self { bytes: text.len(), quotes: text.iter().filter(|byte| matches!(byte, b'"' | b'\\')).count() }
    }

    fn add(&mut self, bytes: usize, quotes: usize) {
        *self = Self { bytes: self.bytes.saturating_add(bytes), quotes: self.quotes.saturating_add(quotes) };
    }

    /// Adds a part of an array, a row or a range, and its separator.
    fn enclose(&mut self, part: Self, is_quoted: bool) {
        let added = if is_quoted || part.quotes > 0 { part.quotes.saturating_add(2) } else { 0 };
        self.add(part.bytes.saturating_add(1), part.quotes);
        self.add(added, added);
    }
}

/// It stops once the size is past `room`, so it unpacks little more than that.
///
/// # Safety
/// The value is alive and of this type. What is allocated stays in the current memory context.
pub(super) unsafe fn at_least(value: Datum, type_oid: Oid, room: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe { measure(value, type_oid, room).bytes }
}

/// # Safety
/// As for [`at_least`].
unsafe fn measure(value: Datum, type_oid: Oid, room: usize) -> Size {
    pg_sys::check_for_interrupts!();
    // SAFETY: the caller's promise says what the Datum is. Too deep a type raises an error.
    unsafe {
        pg_sys::check_stack_depth();
        let type_oid = types::base_type(type_oid, -1).0;
        // As for a whole value, one that is too large to unpack is too large to send.
        if pg_sys::get_typlen(type_oid) == -1
            && varlena::varatt_is_4b_c(value.cast_mut_ptr())
            && pg_sys::toast_raw_datum_size(value) > room
        {
            return Size { bytes: pg_sys::toast_raw_datum_size(value), quotes: 0 };
        }
        let detoasted = || pg_sys::pg_detoast_datum(value.cast_mut_ptr());
        match (type_oid, pg_sys::get_typtype(type_oid) as u8, types::element(type_oid)) {
            (pg_sys::NUMERICOID, ..) => {
                Size { bytes: numeric(varlena::varlena_to_byte_slice(value.cast_mut_ptr())), quotes: 0 }
            }
            (pg_sys::JSONBOID, ..) => jsonb(detoasted().cast()),
            (_, pg_sys::TYPTYPE_COMPOSITE, _) => row(detoasted().cast(), room),
            (_, pg_sys::TYPTYPE_RANGE, _) => range(detoasted().cast(), room),
            (_, pg_sys::TYPTYPE_MULTIRANGE, _) => {
                let range_type = pg_sys::lookup_type_cache(
                    pg_sys::get_multirange_range(type_oid),
                    pg_sys::TYPECACHE_RANGE_INFO as i32,
                );
                let mut size = Size::default();
                for part in compat::ranges_of(range_type, detoasted()) {
                    let part = range(part, room.saturating_sub(size.bytes));
                    size.add(part.bytes, part.quotes);
                }
                size
            }
            (_, _, Some(element)) => array(detoasted().cast(), element, room),
            _ => {
                let (mut function, mut is_toastable) = (pg_sys::InvalidOid, false);
                pg_sys::getTypeOutputInfo(type_oid, &mut function, &mut is_toastable);
                let text = pg_sys::OidOutputFunctionCall(function, value);
                let size = Size::of(CStr::from_ptr(text).to_bytes());
                pg_sys::pfree(text.cast());
                size
            }
        }
    }
}

/// The digits of a stored `numeric`, from its weight in base 10,000 and its scale.
fn numeric(stored: &[u8]) -> usize {
    let word = |at: usize| stored.get(at..at + 2).map_or(0, |word| u16::from_ne_bytes([word[0], word[1]]));
    let (weight, scale) = match word(0) >> 14 {
        0b11 => (0, 0),
        0b10 => (if word(0) & 0x40 == 0 { word(0) as i16 & 0x3F } else { 0 }, word(0) >> 7 & 0x3F),
        _ => (word(2) as i16, word(0) & 0x3FFF),
    };
    weight.max(0) as usize * 4 + 1 + usize::from(scale)
}

/// # Safety
/// The document is alive and not TOASTed.
unsafe fn jsonb(document: *mut pg_sys::Jsonb) -> Size {
    let (mut size, mut value) = (Size::default(), pg_sys::JsonbValue::default());
    // SAFETY: the token says whether `value` was filled, and its type which member of the union it is.
    unsafe {
        let mut iterator = pg_sys::JsonbIteratorInit(&raw mut (*document).root);
        loop {
            match (pg_sys::JsonbIteratorNext(&mut iterator, &mut value, false), value.type_) {
                (Token::WJB_DONE, _) => return size,
                (Token::WJB_KEY | Token::WJB_VALUE | Token::WJB_ELEM, jbvType::jbvString) => {
                    let text = std::slice::from_raw_parts(
                        value.val.string.val.cast::<u8>(),
                        value.val.string.len as usize,
                    );
                    let escaped = Size::of(text).quotes;
                    let controls = text.iter().filter(|&&byte| byte < b' ').count();
                    size.add(text.len() + escaped + controls + 2, 2 * escaped + controls + 2);
                }
                (Token::WJB_VALUE | Token::WJB_ELEM, jbvType::jbvNumeric) => {
                    size.add(numeric(varlena::varlena_to_byte_slice(value.val.numeric.cast())), 0);
                }
                (Token::WJB_VALUE | Token::WJB_ELEM, _) => size.add("null".len(), 0),
                _ => {}
            }
        }
    }
}

/// # Safety
/// The array is alive, not TOASTed, and has elements of this type.
unsafe fn array(array: *mut pg_sys::ArrayType, element: Oid, room: usize) -> Size {
    let (mut size, mut value, mut is_null) = (Size::default(), Datum::null(), false);
    // SAFETY: the caller's promise.
    unsafe {
        let elements = pg_sys::array_create_iterator(array, 0, null_mut());
        while size.bytes <= room && pg_sys::array_iterate(elements, &mut value, &mut is_null) {
            size.enclose(
                if is_null { Size::of(b"NULL") } else { measure(value, element, room - size.bytes) },
                false,
            );
        }
        pg_sys::array_free_iterator(elements);
    }
    size
}

/// # Safety
/// The row is alive and not TOASTed.
unsafe fn row(row: pg_sys::HeapTupleHeader, room: usize) -> Size {
    let mut size = Size::default();
    // SAFETY: a composite value names its own type. The descriptor is a copy, and the arrays are as long.
    unsafe {
        let own = (*row).t_choice.t_datum;
        let descriptor = pg_sys::lookup_rowtype_tupdesc_copy(own.datum_typeid, own.datum_typmod);
        let attributes = compat::attributes(descriptor);
        let (mut values, mut nulls) = (vec![Datum::null(); attributes.len()], vec![true; attributes.len()]);
        let mut tuple = pg_sys::HeapTupleData {
            t_len: varlena::varsize_4b(row.cast()) as u32,
            t_data: row,
            ..Default::default()
        };
        pg_sys::heap_deform_tuple(&mut tuple, descriptor, values.as_mut_ptr(), nulls.as_mut_ptr());
        for (index, attribute) in
            attributes.iter().enumerate().filter(|(_, attribute)| !attribute.attisdropped)
        {
            match nulls[index] {
                true => size.add(1, 0),
                false => size.enclose(
                    measure(values[index], attribute.atttypid, room.saturating_sub(size.bytes)),
                    pg_sys::type_is_rowtype(attribute.atttypid),
                ),
            }
        }
        pg_sys::FreeTupleDesc(descriptor);
    }
    size
}

/// # Safety
/// The range is alive and not TOASTed.
unsafe fn range(range: *mut pg_sys::RangeType, room: usize) -> Size {
    let (mut size, mut bounds, mut is_empty) = (Size::default(), [pg_sys::RangeBound::default(); 2], true);
    // SAFETY: a range names its own type, whose entry in the cache is never freed.
    unsafe {
        let cached = pg_sys::lookup_type_cache((*range).rangetypid, pg_sys::TYPECACHE_RANGE_INFO as i32);
        let [lower, upper] = &mut bounds;
        pg_sys::range_deserialize(cached, range, lower, upper, &mut is_empty);
        for bound in bounds.iter().filter(|bound| !is_empty && !bound.infinite) {
            size.enclose(measure(bound.val, (*(*cached).rngelemtype).type_id, room), false);
        }
    }
    size
}
