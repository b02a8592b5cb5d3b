//! `numeric`, from Postgres's stored form to decimal text.
//!
//! The stored form is a header with the sign, the display scale and the weight of the first digit,
//! then digits in base 10,000, all in 16-bit words of the machine that both processes run on.

use super::value::{Converted, Flag, Value};

const MAX_FRACTION_DIGITS: usize = 38;
/// BIGNUMERIC holds everything below this.
const LIMIT: &[u8] = b"578960446186580977117854925043439539266";

/// The column's declaration chose NUMERIC only if every value fits it, so only BIGNUMERIC's
/// bounds need checking.
pub fn convert<'a>(stored: &[u8], text: &'a mut Vec<u8>) -> Converted<'a> {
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
    let start = text.len();
    let leading = if weight < 0 { *b"0000" } else { group(0) };
    text.extend_from_slice(&leading[leading.iter().position(|&digit| digit != b'0').unwrap_or(3)..]);
    (1..=weight).for_each(|place| text.extend_from_slice(&group(place)));
    let point = text.len();
    if scale > 0 {
        text.push(b'.');
        (1..=i32::from(scale.div_ceil(4))).for_each(|place| text.extend_from_slice(&group(weight + place)));
        text.truncate(point + 1 + usize::from(scale));
    }

    if (point - start, &text[start..point]) >= (LIMIT.len(), LIMIT) {
        return (Value::Null, Flag::new("out_of_range", text));
    }
    let (kept, cut) = text.split_at(text.len().min(point + 1 + MAX_FRACTION_DIGITS));
    (
        Value::Text(kept),
        if cut.iter().all(|&digit| digit == b'0') { None } else { Flag::new("too_precise", text) },
    )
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
        let stored: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let (text, flag) = shown(convert(&stored, &mut Vec::new()));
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
    fn what_bignumeric_cannot_hold_is_flagged() {
        assert_eq!(read(&[0, 9, 578]).1, None);
        assert_eq!(read(&[0, 9, 579]), ("NULL".into(), Some("out_of_range")));
        assert_eq!(read(&[60, 0, 1]), (format!("1.{}", "0".repeat(38)), None));
        assert_eq!(read(&[40, -10_i16 as u16, 1]).1, Some("too_precise"));
        assert_eq!(read(&[0xC000]), ("NULL".into(), Some("not_a_number")));
    }
}
