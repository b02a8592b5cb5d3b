//! NUMERIC and BIGNUMERIC: scaled integers in little-endian two's complement.

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, RoundingMode, Zero};

use super::Value;
use crate::schema::{Field, Type};

pub const NUMERIC_SCALE: i64 = 9;
pub const BIGNUMERIC_SCALE: i64 = 38;

fn stored_scale(field: &Field) -> i64 {
    if field.kind == Type::Numeric { NUMERIC_SCALE } else { BIGNUMERIC_SCALE }
}

pub fn from_text(field: &Field, text: &str) -> Option<Value> {
    let text = text.trim_ascii();
    // The parser would also take underscores.
    if !text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'+' | b'-' | b'.' | b'e' | b'E')) {
        return None;
    }
    fit(field, text.parse().ok()?)
}

pub fn from_bytes(field: &Field, bytes: &[u8]) -> Option<Value> {
    let width = if field.kind == Type::Numeric { 16 } else { 32 };
    if !(1..=width).contains(&bytes.len()) {
        return None;
    }
    fit(field, BigDecimal::new(BigInt::from_signed_bytes_le(bytes), stored_scale(field)))
}

/// Rounds extra fraction digits away silently, and refuses extra integer digits.
fn fit(field: &Field, number: BigDecimal) -> Option<Value> {
    // Rescaling costs as much as the exponent is large, so extreme ones are settled first.
    let magnitude = i128::from(number.digits()) - i128::from(number.fractional_digit_count());
    let number = if number.is_zero() || magnitude < -40 {
        BigDecimal::zero()
    } else if magnitude > 40 {
        return None;
    } else {
        number
    };
    let scale = if field.precision.is_some() { field.scale.unwrap_or(0) } else { stored_scale(field) };
    let rounded = number.with_scale_round(scale, RoundingMode::HalfUp);
    let precision = field.precision.unwrap_or(if field.kind == Type::Numeric { 38 } else { 77 });
    if rounded.digits() > precision.unsigned_abs() {
        return None;
    }
    let bytes = rounded.with_scale(stored_scale(field)).into_bigint_and_exponent().0.to_signed_bytes_le();
    match field.kind {
        Type::Numeric => Some(Value::Numeric(bytes)),
        _ => (bytes.len() <= 32).then_some(Value::BigNumeric(bytes)),
    }
}

pub fn to_text(bytes: &[u8], scale: i64) -> String {
    let text = BigDecimal::new(BigInt::from_signed_bytes_le(bytes), scale).to_plain_string();
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::render;

    fn stored(field: &Field, text: &str) -> Option<String> {
        from_text(field, text).map(|value| render::text(&value, true))
    }

    #[test]
    fn bytes_are_little_endian() {
        let field = Field::new("n", Type::Numeric);
        assert_eq!(from_bytes(&field, &[0x00, 0x2F, 0x68, 0x59]), from_text(&field, "1.5"));
        assert_eq!(from_text(&field, "-1"), Some(Value::Numeric(vec![0x00, 0x36, 0x65, 0xC4])));
        assert_eq!(from_bytes(&field, &[]), None);
    }

    #[test]
    fn fractions_round_and_integers_overflow() {
        let field = Field::new("n", Type::Numeric);
        assert_eq!(stored(&field, "-0.0000000005").unwrap(), "-0.000000001");
        assert_eq!(stored(&field, "1e-999999999").unwrap(), "0");
        assert_eq!(stored(&field, "100.00").unwrap(), "100");
        assert!(stored(&field, &"9".repeat(29)).is_some());
        for text in ["1e29", "1e999999999", "NaN", "1_0", ""] {
            assert_eq!(stored(&field, text), None, "{text}");
        }
        let money = Field { precision: Some(4), scale: Some(2), ..field };
        assert_eq!(stored(&money, "1.005").unwrap(), "1.01");
        assert_eq!(stored(&money, "99.995"), None);
        let big = Field::new("n", Type::BigNumeric);
        assert!(stored(&big, "5.78e38").is_some() && stored(&big, "5.79e38").is_none());
    }
}
