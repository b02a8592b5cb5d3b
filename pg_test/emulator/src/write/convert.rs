//! Which protobuf types each column type takes, and what it makes of them.

use std::str::FromStr;

use prost_types::field_descriptor_proto::Type as Proto;

use crate::schema::{Field, Type};
use crate::value::{Value, decimal, json, time};
use crate::wire::Wire;

#[derive(Clone, Copy, Debug)]
pub enum Scalar<'a> {
    Integer(i128),
    Float(f64),
    /// A string or bytes.
    Bytes(&'a [u8]),
}

pub fn accepts(column: Type, proto: Proto) -> bool {
    let int32 = matches!(proto, Proto::Int32 | Proto::Sint32 | Proto::Sfixed32);
    let signed = int32 || matches!(proto, Proto::Int64 | Proto::Sint64 | Proto::Sfixed64);
    let fits_int64 = signed || matches!(proto, Proto::Uint32 | Proto::Fixed32);
    let integer = fits_int64 || matches!(proto, Proto::Uint64 | Proto::Fixed64);
    let float = matches!(proto, Proto::Double | Proto::Float);
    let string = proto == Proto::String;
    match column {
        Type::Boolean => integer || proto == Proto::Bool,
        Type::Integer | Type::Timestamp => fits_int64,
        Type::Float => float,
        Type::String | Type::Json | Type::Interval | Type::Geography => string,
        Type::Bytes => string || proto == Proto::Bytes,
        Type::Numeric | Type::BigNumeric => string || integer || float || proto == Proto::Bytes,
        Type::Date => string || signed,
        Type::Time | Type::DateTime => string || (signed && !int32),
        Type::Range | Type::Record => false,
    }
}

/// The wire type of the elements of a packed field, where this type can be packed.
pub fn packed_wire_type(proto: Proto) -> Option<u64> {
    match proto {
        Proto::String | Proto::Bytes | Proto::Message | Proto::Group => None,
        Proto::Double | Proto::Fixed64 | Proto::Sfixed64 => Some(1),
        Proto::Float | Proto::Fixed32 | Proto::Sfixed32 => Some(5),
        _ => Some(0),
    }
}

pub fn scalar(proto: Proto, wire: Wire<'_>) -> Option<Scalar<'_>> {
    let zigzag = |bits: u64| (bits >> 1) as i64 ^ -((bits & 1) as i64);
    Some(Scalar::Integer(match (proto, wire) {
        (Proto::String | Proto::Bytes, Wire::Delimited(bytes)) => return Some(Scalar::Bytes(bytes)),
        (Proto::Double, Wire::Fixed64(bits)) => return Some(Scalar::Float(f64::from_bits(bits))),
        (Proto::Float, Wire::Fixed32(bits)) => return Some(Scalar::Float(f32::from_bits(bits).into())),
        (Proto::Int64, Wire::Varint(bits)) | (Proto::Sfixed64, Wire::Fixed64(bits)) => (bits as i64).into(),
        (Proto::Uint64 | Proto::Bool, Wire::Varint(bits)) | (Proto::Fixed64, Wire::Fixed64(bits)) => {
            bits.into()
        }
        (Proto::Int32 | Proto::Enum, Wire::Varint(bits)) => (bits as i32).into(),
        (Proto::Uint32, Wire::Varint(bits)) => (bits as u32).into(),
        (Proto::Sint64, Wire::Varint(bits)) => zigzag(bits).into(),
        (Proto::Sint32, Wire::Varint(bits)) => zigzag(bits & 0xFFFF_FFFF).into(),
        (Proto::Fixed32, Wire::Fixed32(bits)) => bits.into(),
        (Proto::Sfixed32, Wire::Fixed32(bits)) => (bits as i32).into(),
        _ => return None,
    }))
}

/// `None` means that the column cannot hold this value.
pub fn value(column: &Field, proto: Proto, scalar: Scalar<'_>) -> Option<Value> {
    let is_decimal = matches!(column.kind, Type::Numeric | Type::BigNumeric);
    let fits = |length: &dyn Fn() -> usize| column.max_length.is_none_or(|most| length() as i64 <= most);
    match scalar {
        Scalar::Integer(number) if is_decimal => decimal::from_text(column, &number.to_string()),
        Scalar::Float(number) if is_decimal => decimal::from_text(column, &number.to_string()),
        Scalar::Bytes(bytes) if is_decimal && proto == Proto::Bytes => decimal::from_bytes(column, bytes),
        Scalar::Integer(number) if column.kind == Type::Boolean => Some(Value::Boolean(number != 0)),
        Scalar::Integer(number) => {
            let number = i64::try_from(number).ok()?;
            match column.kind {
                Type::Date => time::date(number),
                Type::Time => time::time(number),
                Type::DateTime => time::datetime(number),
                Type::Timestamp => time::timestamp(number),
                _ => Some(Value::Integer(number)),
            }
        }
        Scalar::Float(number) => Some(Value::Float(number)),
        Scalar::Bytes(bytes) if column.kind == Type::Bytes => {
            fits(&|| bytes.len()).then(|| Value::Bytes(bytes.to_vec()))
        }
        Scalar::Bytes(bytes) => {
            let text = str::from_utf8(bytes).ok()?;
            match column.kind {
                Type::Numeric | Type::BigNumeric => decimal::from_text(column, text),
                Type::Date => time::parse_date(text),
                Type::Time => time::parse_time(text),
                Type::DateTime => time::parse_datetime(text),
                Type::Interval => time::parse_interval(text),
                Type::Json => json::normalize(text).map(Value::Json),
                Type::Geography => is_geography(text).then(|| Value::String(text.to_owned())),
                _ => fits(&|| text.chars().count()).then(|| Value::String(text.to_owned())),
            }
        }
    }
}

/// Checks the syntax only, not the geometry.
fn is_geography(text: &str) -> bool {
    let is_geojson = |json: serde_json::Value| {
        json["type"].is_string() && (json["coordinates"].is_array() || json["geometries"].is_array())
    };
    // The WKT parser recurses once for each collection.
    serde_json::from_str(text).is_ok_and(is_geojson)
        || (text.to_ascii_uppercase().matches("COLLECTION").count() < 100
            && wkt::Wkt::<f64>::from_str(text).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn some_pairs_of_types_are_refused() {
        assert!(accepts(Type::Integer, Proto::Uint32) && !accepts(Type::Integer, Proto::Uint64));
        assert!(accepts(Type::Bytes, Proto::String) && !accepts(Type::String, Proto::Bytes));
        assert!(accepts(Type::Date, Proto::Int32) && !accepts(Type::Time, Proto::Int32));
        assert!(!accepts(Type::Timestamp, Proto::String) && !accepts(Type::Float, Proto::Int64));
    }

    #[test]
    fn strings_are_utf8_and_measured_in_characters() {
        let column = Field { max_length: Some(2), ..Field::new("s", Type::String) };
        let fits = |bytes: &[u8]| value(&column, Proto::String, Scalar::Bytes(bytes)).is_some();
        assert_eq!([fits("éé".as_bytes()), fits(b"abc"), fits(b"\xFF")], [true, false, false]);
    }

    #[test]
    fn negative_integers_survive_each_encoding() {
        for (proto, wire) in [
            (Proto::Int32, Wire::Varint(-2_i64 as u64)),
            (Proto::Sint64, Wire::Varint(3)),
            (Proto::Sfixed32, Wire::Fixed32(-2_i32 as u32)),
        ] {
            assert!(matches!(scalar(proto, wire), Some(Scalar::Integer(-2))));
        }
    }
}
