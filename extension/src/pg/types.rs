//! What a column's type means for its values: how they travel, and what their text depends on.

use std::ffi::CStr;

use bq_cdc_protocol::schema::{Element, Kind};
use pgrx::pg_sys::{self, Datum, Oid};

use super::catalog;
use super::relation::Relation;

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
        pg_sys::MONEYOID => Kind::Money { scale: money_scale() },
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

/// The fraction digits of `money`, which the database's `lc_monetary` decides.
fn money_scale() -> u8 {
    // SAFETY: two built-in functions that take one value each; the second gives a C string.
    let smallest = unsafe {
        let call = |function: unsafe fn(pg_sys::FunctionCallInfo) -> Datum, argument| {
            pgrx::direct_function_call_as_datum(function, &[Some(argument)]).unwrap_or(Datum::null())
        };
        CStr::from_ptr(
            call(pg_sys::numeric_out, call(pg_sys::cash_numeric, Datum::from(1_i64))).cast_mut_ptr(),
        )
    };
    smallest.to_bytes().len().saturating_sub("0.".len()) as u8
}

/// Adds a digest of each enum label and composite type that the text of this type's values shows.
/// They can be altered without touching a row. A composite type goes by the OID of its relation.
pub(super) fn renderings(type_oid: Oid, found: &mut Vec<(u32, u32)>) {
    // Digests are stored, so this must be the same function in every release.
    let digest = crc32fast::hash;
    let base = base_type(type_oid, -1).0;
    // SAFETY: catalog look-ups on a type that exists. A type cannot contain itself.
    let parts = unsafe {
        match pg_sys::get_typtype(base) as u8 {
            pg_sys::TYPTYPE_ENUM => {
                found.extend(
                    catalog::enum_labels(base.to_u32())
                        .into_iter()
                        .map(|(oid, label)| (oid, digest(label.as_bytes()))),
                );
                Vec::new()
            }
            pg_sys::TYPTYPE_COMPOSITE => {
                let relation = pg_sys::get_typ_typrelid(base).to_u32();
                let attributes =
                    Relation::open(relation).map(|relation| relation.attributes()).unwrap_or_default();
                let attnums: Vec<u8> =
                    attributes.iter().flat_map(|attribute| attribute.attnum.to_le_bytes()).collect();
                found.push((relation, digest(&attnums)));
                attributes.iter().map(|attribute| attribute.type_oid).collect()
            }
            pg_sys::TYPTYPE_RANGE => vec![pg_sys::get_range_subtype(base)],
            pg_sys::TYPTYPE_MULTIRANGE => vec![pg_sys::get_multirange_range(base)],
            _ => vec![pg_sys::get_element_type(base)],
        }
    };
    parts
        .into_iter()
        .filter(|part| part.to_u32() >= pg_sys::FirstNormalObjectId)
        .for_each(|part| renderings(part, found));
}
