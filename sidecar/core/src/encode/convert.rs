//! From a cell to its value, by the column's kind.

use bq_cdc_protocol::schema::Kind;
use bq_cdc_protocol::types::Type;

use super::value::{Converted, Flag, Value, fixed, unpadded};
use super::{array, hex, json, native, numeric, time};

/// `cell` has the kind's width, if it has one. Text that has to be made goes into `scratch`.
#[inline(always)]
pub fn convert<'a>(kind: Kind, bq_type: Type, cell: &'a [u8], scratch: &'a mut Vec<u8>) -> Converted<'a> {
    scratch.clear();
    let exact = |value| (value, None);
    match kind {
        Kind::Bool => exact(Value::Integer((cell != [0]).into())),
        Kind::Int2 => numeric::integer(i16::from_le_bytes(fixed(cell)).into(), bq_type, scratch),
        Kind::Int4 => numeric::integer(i32::from_le_bytes(fixed(cell)).into(), bq_type, scratch),
        Kind::Int8 => numeric::integer(i64::from_le_bytes(fixed(cell)), bq_type, scratch),
        Kind::Float4 => match str::from_utf8(cell).map(str::parse) {
            Ok(Ok(value)) => exact(Value::Float(value)),
            _ => (Value::Null, Flag::new("not_a_number", cell)),
        },
        Kind::Float8 => exact(Value::Float(f64::from_le_bytes(fixed(cell)))),
        Kind::Numeric { .. } => numeric::stored(cell, bq_type, scratch),
        Kind::Money { scale } => numeric::scaled(i64::from_le_bytes(fixed(cell)), scale, bq_type, scratch),
        Kind::Bytea => exact(Value::Text(cell)),
        Kind::Uuid if bq_type == Type::Bytes => exact(Value::Text(cell)),
        Kind::Uuid => {
            scratch.extend_from_slice(&hex::uuid(fixed(cell)));
            exact(Value::Text(scratch))
        }
        Kind::Date => time::date(i32::from_le_bytes(fixed(cell))),
        Kind::Time => time::time(i64::from_le_bytes(fixed(cell)), scratch),
        Kind::Timestamp | Kind::Timestamptz => {
            let (micros, zone) = (i64::from_le_bytes(fixed(cell)), time::zone(kind));
            if bq_type == Type::DateTime {
                time::datetime(micros, zone, scratch)
            } else {
                time::timestamp(micros, zone)
            }
        }
        _ if !cell.is_ascii() && str::from_utf8(cell).is_err() => {
            invalid_text(kind, cell, &String::from_utf8_lossy(cell), scratch)
        }
        Kind::Text | Kind::Other { .. } => exact(Value::Text(cell)),
        Kind::Char => exact(Value::Text(unpadded(cell))),
        Kind::Json => match json::check(cell, scratch) {
            Ok(false) => exact(Value::Text(cell)),
            Ok(true) => (Value::Text(scratch), Flag::new("too_precise", cell)),
            Err(reason) => (Value::Null, Flag::new(reason, cell)),
        },
        Kind::Array { element, delimiter } => array::convert(cell, element, delimiter, scratch, |_| ()),
        Kind::Native(native) => native::convert(native, cell, scratch),
    }
}

/// Text of another encoding. What of it happens to be UTF-8 means something else there.
#[cold]
pub fn untranslatable<'a>(kind: Kind, cell: &[u8], scratch: &'a mut Vec<u8>) -> Converted<'a> {
    let readable =
        cell.iter().map(|&byte| if byte.is_ascii() { byte.into() } else { char::REPLACEMENT_CHARACTER });
    invalid_text(kind, cell, &readable.collect::<String>(), scratch)
}

#[cold]
fn invalid_text<'a>(kind: Kind, cell: &[u8], readable: &str, scratch: &'a mut Vec<u8>) -> Converted<'a> {
    if kind == Kind::Char { unpadded(readable.as_bytes()) } else { readable.as_bytes() }.clone_into(scratch);
    let stand_in = if kind.bq_type() == Type::String { Value::Text(scratch) } else { Value::Null };
    (stand_in, Flag::new("invalid_utf8", format!("\\x{}", const_hex::encode(cell)).as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encode::value::tests::shown;

    #[test]
    fn text_that_is_not_utf8_keeps_its_bytes_in_the_flag() {
        let converted = shown(convert(Kind::Text, Type::String, b"caf\xe9", &mut Vec::new()));
        assert_eq!(converted, ("caf\u{fffd}".into(), Some(("invalid_utf8", "\\x636166e9".into()))));
    }
}
