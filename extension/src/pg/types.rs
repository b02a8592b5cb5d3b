//! What a column's type means for its values: how they travel, and what their text depends on.

use std::ffi::CStr;

use bq_cdc_protocol::schema::{Element, Kind, Native};
use bq_cdc_protocol::types::Type;
use pgrx::pg_sys::{self, Datum, Oid};
use rustc_hash::FxHashSet;

use super::relation::{Attribute, Relation};
use super::{catalog, process};

/// The type under any domains, and its modifier.
pub(super) fn base_type(type_oid: Oid, mut modifier: i32) -> (Oid, i32) {
    // SAFETY: a catalog look-up.
    (unsafe { pg_sys::getBaseTypeAndTypmod(type_oid, &mut modifier) }, modifier)
}

/// The OID of the type that the column's values print and compare as.
pub fn printed_as(attribute: &Attribute) -> u32 {
    match base_type(attribute.type_oid, -1).0 {
        pg_sys::VARCHAROID => pg_sys::TEXTOID.to_u32(),
        base => base.to_u32(),
    }
}

/// How values of a type travel.
pub(super) fn kind_of(type_oid: Oid, modifier: i32) -> Kind {
    match scalar_kind(type_oid, modifier) {
        other @ Kind::Other { type_oid } => array_kind(type_oid.into()).unwrap_or(other),
        kind => kind,
    }
}

fn scalar_kind(type_oid: Oid, modifier: i32) -> Kind {
    let (base, modifier) = base_type(type_oid, modifier);
    match base {
        pg_sys::BOOLOID => Kind::Bool,
        pg_sys::INT2OID => Kind::Int2,
        pg_sys::INT4OID => Kind::Int4,
        pg_sys::INT8OID => Kind::Int8,
        pg_sys::FLOAT4OID => Kind::Float4,
        pg_sys::FLOAT8OID => Kind::Float8,
        pg_sys::NUMERICOID => Kind::Numeric { bounds: numeric_bounds(modifier) },
        pg_sys::TEXTOID | pg_sys::VARCHAROID => Kind::Text,
        pg_sys::BPCHAROID => Kind::Char,
        pg_sys::MONEYOID => Kind::Money { scale: money_scale() },
        pg_sys::BYTEAOID => Kind::Bytea,
        pg_sys::UUIDOID => Kind::Uuid,
        pg_sys::DATEOID => Kind::Date,
        pg_sys::TIMEOID => Kind::Time,
        pg_sys::TIMESTAMPOID => Kind::Timestamp,
        pg_sys::TIMESTAMPTZOID => Kind::Timestamptz,
        pg_sys::JSONOID | pg_sys::JSONBOID => Kind::Json,
        _ => Kind::Other { type_oid: base.to_u32() },
    }
}

pub(super) fn native_of(type_oid: Oid, modifier: i32) -> Option<Native> {
    const WGS84: i32 = 4326;
    let (base, modifier) = base_type(type_oid, modifier);
    if let Kind::Array { element: items, delimiter } = kind_of(base, modifier) {
        let of = match kind_of(element(base)?, modifier) {
            Kind::Json | Kind::Array { .. } => return None,
            // Its text depends on the locale.
            Kind::Money { .. } => Type::String,
            kind => kind.bq_type(),
        };
        return Some(Native::Array { element: items, delimiter, of });
    } else if base == pg_sys::INTERVALOID {
        return Some(Native::Interval);
    }
    // Only a superuser can create a base type, as these extensions do.
    let form = catalog::type_form(base).filter(|form| form.typtype as u8 == pg_sys::TYPTYPE_BASE)?;
    // PostGIS has a declared reference system in these bits, or zero for any.
    let may_be_wgs84 = modifier < 0 || [0, WGS84].contains(&(modifier >> 8 & 0x1F_FFFF));
    // SAFETY: a name ends in a zero byte.
    match unsafe { CStr::from_ptr(form.typname.data.as_ptr()) }.to_bytes() {
        b"vector" | b"halfvec" => Some(Native::Vector),
        b"geometry" if may_be_wgs84 => Some(Native::Geography { is_planar: true }),
        b"geography" if may_be_wgs84 => Some(Native::Geography { is_planar: false }),
        _ => None,
    }
}

/// The precision and the scale that a `numeric` is declared with.
pub(super) fn numeric_bounds(modifier: i32) -> Option<(i32, i32)> {
    // Behind an offset of four: the precision, then the scale as eleven signed bits.
    let packed = modifier - 4;
    (packed >= 0).then(|| (packed >> 16, ((packed & 0x7FF) ^ 0x400) - 0x400))
}

/// The type of an array's elements. int2vector and oidvector have some too, but do not print as arrays.
pub(super) fn element(array: Oid) -> Option<Oid> {
    // SAFETY: catalog look-ups that answer zero if there is no such type.
    unsafe {
        Some(pg_sys::get_element_type(array))
            .filter(|&element| element != Oid::INVALID && pg_sys::get_array_type(element) == array)
    }
}

fn array_kind(array: Oid) -> Option<Kind> {
    let (mut delimiter, mut unused) = (0, (0, false, 0, Oid::INVALID, Oid::INVALID));
    let element = element(array)?;
    // SAFETY: a catalog look-up that writes through the pointers given.
    unsafe {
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
    }
    let element = match scalar_kind(element, -1) {
        Kind::Bool => Element::Bool,
        Kind::Int2 | Kind::Int4 | Kind::Int8 | Kind::Float4 | Kind::Float8 => Element::Number,
        Kind::Json => Element::Json,
        Kind::Char => Element::Char,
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

/// The types that values of this one are made of: a domain's base, a row's columns, and so on.
pub(super) fn parts(type_oid: Oid) -> Vec<Oid> {
    let Some(form) = catalog::type_form(type_oid) else { return Vec::new() };
    // SAFETY: catalog look-ups that answer zero if there is no such type.
    unsafe {
        match form.typtype as u8 {
            pg_sys::TYPTYPE_DOMAIN => vec![form.typbasetype],
            pg_sys::TYPTYPE_COMPOSITE => {
                columns(form.typrelid).iter().map(|column| column.type_oid).collect()
            }
            pg_sys::TYPTYPE_RANGE => vec![pg_sys::get_range_subtype(type_oid)],
            pg_sys::TYPTYPE_MULTIRANGE => vec![pg_sys::get_multirange_range(type_oid)],
            _ => element(type_oid).into_iter().collect(),
        }
    }
}

fn columns(relation: Oid) -> Vec<Attribute> {
    Relation::open(relation.to_u32()).map_or_else(Vec::new, |relation| relation.attributes())
}

/// Visits each of these types and of their parts once, except Postgres's own. Types nest to any depth.
fn walk(mut pending: Vec<Oid>, mut visit: impl FnMut(&pg_sys::FormData_pg_type)) {
    let mut seen = FxHashSet::default();
    while let Some(type_oid) = pending.pop() {
        if !catalog::is_built_in(type_oid)
            && seen.insert(type_oid)
            && let Some(form) = catalog::type_form(type_oid)
        {
            process::check_interrupts();
            visit(&form);
            pending.extend(parts(type_oid));
        }
    }
}

/// By OID, a digest of each enum label and composite type that shows in the text of these columns.
/// They can be altered without touching a row. A composite type goes by the OID of its relation.
pub fn fingerprints<'a>(columns_read: impl Iterator<Item = &'a Attribute>) -> Vec<(u32, u32)> {
    // Digests are stored, so this must be the same function in every release.
    let (digest, mut found) = (crc32fast::hash, Vec::new());
    walk(columns_read.map(|column| column.type_oid).collect(), |form| match form.typtype as u8 {
        pg_sys::TYPTYPE_ENUM => {
            let labels = catalog::enum_labels(form.oid.to_u32());
            found.extend(labels.into_iter().map(|(oid, label)| (oid, digest(label.as_bytes()))));
        }
        pg_sys::TYPTYPE_COMPOSITE => {
            let attnums: Vec<u8> =
                columns(form.typrelid).iter().flat_map(|column| column.attnum.to_le_bytes()).collect();
            found.push((form.typrelid.to_u32(), digest(&attnums)));
        }
        _ => {}
    });
    found.sort_unstable();
    found
}

/// The owners of the domains whose checks run when a value of one of these types is made.
pub(super) fn domain_owners(types: Vec<Oid>) -> Vec<u32> {
    let mut owners = Vec::new();
    walk(types, |form| {
        owners.extend((form.typtype as u8 == pg_sys::TYPTYPE_DOMAIN).then_some(form.typowner.to_u32()))
    });
    owners
}

/// The enum that a column, or each element of it, is of.
pub fn enum_of_column(table: u32, attnum: i16) -> Option<u32> {
    // SAFETY: catalog look-ups that answer zero and false for what does not exist.
    unsafe {
        let type_oid = pg_sys::get_atttype(table.into(), attnum);
        let type_oid = element(type_oid).unwrap_or(type_oid);
        pg_sys::type_is_enum(type_oid).then(|| type_oid.to_u32())
    }
}
