//! Exact numbers: `numeric`, `money` and the integers, by way of their decimal text.

use std::io::Write;

use bq_cdc_protocol::types::Type;

use super::json::fits_double;
use super::value::{Converted, Flag, Value};

#[inline(always)]
pub fn integer(value: i64, bq_type: Type, text: &mut Vec<u8>) -> Converted<'_> {
    if bq_type == Type::Int64 { (Value::Integer(value), None) } else { scaled(value, 0, bq_type, text) }
}

/// A whole number of units that have `scale` fraction digits.
pub fn scaled(units: i64, scale: u8, bq_type: Type, text: &mut Vec<u8>) -> Converted<'_> {
    let (sign, scale) = (if units < 0 { "-" } else { "" }, usize::from(scale));
    let _ = write!(text, "{sign}{:0width$}", units.unsigned_abs(), width = scale + 1);
    let point = text.len() - scale;
    if scale > 0 {
        text.insert(point, b'.');
    }
    fit(text, point, bq_type)
}

/// A `numeric` as Postgres stores it: a header with the sign, the display scale and the weight of
/// the first digit, then digits in base 10,000, all in this machine's 16-bit words.
pub fn stored<'a>(stored: &[u8], bq_type: Type, text: &'a mut Vec<u8>) -> Converted<'a> {
    let (words, _) = stored.as_chunks::<2>();
    let word = |index: usize| words.get(index).map_or(0, |&word| u16::from_ne_bytes(word));
    let header = word(0);
    let (negative, scale, weight, first) = match header >> 14 {
        0b11 => return (Value::Null, special(header)),
        0b10 => (header & 0x2000 != 0, (header >> 7) & 0x3F, i32::from((header << 9) as i16 >> 9), 1),
        sign => (sign == 1, header & 0x3FFF, i32::from(word(1) as i16), 2),
    };
    let group = |place: i32| digits(usize::try_from(place).map_or(0, |place| word(first + place)));

    if negative {
        text.push(b'-');
    }
    let leading = if weight < 0 { *b"0000" } else { group(0) };
    text.extend_from_slice(&leading[leading.iter().position(|&digit| digit != b'0').unwrap_or(3)..]);
    (1..=weight).for_each(|place| text.extend_from_slice(&group(place)));
    let point = text.len();
    if scale > 0 {
        text.push(b'.');
        (1..=i32::from(scale.div_ceil(4))).for_each(|place| text.extend_from_slice(&group(weight + place)));
        text.truncate(point + 1 + usize::from(scale));
    }
    fit(text, point, bq_type)
}

/// `point` is where the text's fraction begins, or its end. A value that is too large becomes
/// NULL, and one that is too precise is cut short.
#[inline]
fn fit(text: &[u8], point: usize, bq_type: Type) -> Converted<'_> {
    let (limit, fraction_digits): (&[u8], _) = match bq_type {
        Type::Numeric => (b"100000000000000000000000000000", 9),
        Type::BigNumeric => (b"578960446186580977117854925043439539266", 38),
        _ => return fit_binary(str::from_utf8(text).unwrap_or_default(), point, bq_type),
    };
    let whole = text[..point].strip_prefix(b"-").unwrap_or(&text[..point]);
    if (whole.len(), whole) >= (limit.len(), limit) {
        return (Value::Null, Flag::new("out_of_range", text));
    }
    let (kept, cut) = text.split_at(text.len().min(point + 1 + fraction_digits));
    (
        Value::Text(kept),
        if cut.iter().all(|&digit| digit == b'0') { None } else { Flag::new("too_precise", text) },
    )
}

fn fit_binary<'a>(text: &str, point: usize, bq_type: Type) -> Converted<'a> {
    let held = match bq_type {
        Type::Int64 => text[..point]
            .parse()
            .ok()
            .map(|whole| (Value::Integer(whole), text[point..].trim_matches(['.', '0']).is_empty())),
        _ => text
            .parse()
            .ok()
            .filter(|near: &f64| near.is_finite())
            .map(|near| (Value::Float(near), fits_double(text))),
    };
    match held {
        Some((value, true)) => (value, None),
        Some((value, false)) => (value, Flag::new("too_precise", text.as_bytes())),
        None => (Value::Null, Flag::new("out_of_range", text.as_bytes())),
    }
}

#[inline(always)]
fn digits(group: u16) -> [u8; 4] {
    [group / 1000, group / 100, group / 10, group].map(|shifted| b'0' + (shifted % 10) as u8)
}

#[cold]
fn special(header: u16) -> Option<Box<Flag>> {
    match header >> 12 {
        0xD => Flag::new("infinite", b"Infinity"),
        0xF => Flag::new("infinite", b"-Infinity"),
        _ => Flag::new("not_a_number", b"NaN"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encode::value::tests::shown;

    fn read(words: &[u16]) -> (String, Option<&'static str>) {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let (text, flag) = shown(stored(&bytes, Type::BigNumeric, &mut Vec::new()));
        (text, flag.map(|(reason, _)| reason))
    }

    #[test]
    fn short_and_long_headers_print_as_postgres_does() {
        assert_eq!(read(&[0x8000]), ("0".into(), None));
        assert_eq!(read(&[0x8000 | 2 << 7 | 1, 1, 2345, 6700]), ("12345.67".into(), None));
        assert_eq!(read(&[0xA000 | 6 << 7 | 0x7E, 1200]), ("-0.000012".into(), None));
        assert_eq!(read(&[0x4000, 2, 7]), ("-700000000".into(), None));
    }

    #[test]
    fn a_narrower_type_flags_what_it_cannot_hold() {
        let read = |units, scale, bq_type| shown(scaled(units, scale, bq_type, &mut Vec::new()));
        assert_eq!(read(-5, 2, Type::Numeric), ("-0.05".into(), None));
        assert_eq!(
            read(1, 10, Type::Numeric),
            ("0.000000000".into(), Some(("too_precise", "0.0000000001".into())))
        );
        assert_eq!(read(-1200, 2, Type::Int64), ("-12".into(), None));
        assert_eq!(read(1250, 2, Type::Int64), ("12".into(), Some(("too_precise", "12.50".into()))));
        assert_eq!(read(1250, 2, Type::Float64), ("12.5".into(), None));
        assert_eq!(read(i64::MAX, 0, Type::Float64).1, Some(("too_precise", i64::MAX.to_string())));
    }

    #[test]
    fn what_bignumeric_cannot_hold_is_flagged() {
        assert_eq!(read(&[0, 9, 578]).1, None);
        assert_eq!(read(&[0, 9, 579]), ("NULL".into(), Some("out_of_range")));
        assert_eq!(read(&[60, 0, 1]), (format!("1.{}", "0".repeat(38)), None));
        assert_eq!(read(&[40, -10_i16 as u16, 1]).1, Some("too_precise"));
        assert_eq!(read(&[0xC000]), ("NULL".into(), Some("not_a_number")));
    }
}
