//! Finds what BigQuery would change or refuse in a JSON value that Postgres has accepted.
//!
//! A parser would round the numbers before we saw them, so this walks the text.

use std::borrow::Cow;

const MAX_DEPTH: usize = 500;
/// A rounded document is sent beside its exact text, and both have to fit a request.
const MAX_ROUNDED_BYTES: usize = 4 << 20;

/// Gives the reason if BigQuery cannot store the document. True if it can once numbers are rounded, and then
/// `rounded`, which is empty, gets that document.
pub fn check(document: &[u8], rounded: &mut Vec<u8>) -> Result<bool, &'static str> {
    // The keys of the objects that are open, and for each open value where its keys begin.
    let (mut keys, mut open) = (Vec::new(), Vec::new());
    // What is left to read, and how much of the document `rounded` stands for.
    let (mut text, mut copied) = (document, 0);
    while let Some(&first) = text.first() {
        let length = match first {
            b'"' => {
                let length = string_length(text);
                let string = unescape(&text[..length]).ok_or("invalid_utf8")?;
                if text[length..].trim_ascii_start().starts_with(b":") {
                    keys.push(string);
                }
                length
            }
            b'-' | b'0'..=b'9' => {
                let is_part = |byte: &&u8| matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E');
                let length = text.iter().take_while(is_part).count();
                let number = str::from_utf8(&text[..length]).map_err(|_| "invalid_utf8")?;
                if !is_exact(number) {
                    if document.len() > MAX_ROUNDED_BYTES {
                        return Err("too_precise");
                    }
                    let nearest =
                        number.parse::<f64>().map_err(|_| "not_a_number")?.clamp(f64::MIN, f64::MAX);
                    let start = document.len() - text.len();
                    rounded.extend_from_slice(&document[copied..start]);
                    rounded.extend_from_slice(format!("{nearest:?}").as_bytes());
                    copied = start + length;
                }
                length
            }
            b'{' | b'[' if open.len() == MAX_DEPTH => return Err("too_deep"),
            b'{' | b'[' => {
                open.push(keys.len());
                1
            }
            b'}' | b']' => {
                // Postgres reads the last of two equal keys, and BigQuery keeps the first.
                let start = open.pop().unwrap_or_default();
                keys[start..].sort_unstable();
                if keys[start..].windows(2).any(|pair| pair[0] == pair[1]) {
                    return Err("duplicate_key");
                }
                keys.truncate(start);
                1
            }
            _ => 1,
        };
        text = &text[length..];
    }
    if copied > 0 {
        rounded.extend_from_slice(&document[copied..]);
    }
    Ok(copied > 0)
}

/// With both quotes.
fn string_length(text: &[u8]) -> usize {
    let mut index = 1;
    while let Some(&byte) = text.get(index) {
        match byte {
            b'"' => return index + 1,
            b'\\' => index += 2,
            _ => index += 1,
        }
    }
    text.len()
}

/// `None` if it escapes half of a surrogate pair, which the type `json` allows.
fn unescape(quoted: &[u8]) -> Option<Cow<'_, [u8]>> {
    match quoted.contains(&b'\\') {
        true => serde_json::from_slice::<String>(quoted).ok().map(|string| string.into_bytes().into()),
        false => quoted.get(1..quoted.len() - 1).map(Cow::Borrowed),
    }
}

/// BigQuery keeps a number as a 64-bit integer or a double.
fn is_exact(number: &str) -> bool {
    number.parse::<i64>().is_ok() || number.parse::<u64>().is_ok() || fits_double(number)
}

/// Whether the nearest double prints as this number.
pub fn fits_double(number: &str) -> bool {
    // A double keeps any 15 digits.
    if number.len() <= 15 && !number.contains(['e', 'E']) {
        return true;
    }
    let nearest = number.parse::<f64>().ok().filter(|nearest| nearest.is_finite());
    nearest.is_some_and(|nearest| significant(number) == significant(&format!("{nearest:e}")))
}

/// The digits without zeros at either end. Two numbers this close are equal if these are.
fn significant(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fault(document: &[u8]) -> Option<&'static str> {
        check(document, &mut Vec::new()).map_or_else(Some, |is_rounded| is_rounded.then_some("too_precise"))
    }

    #[test]
    fn only_the_numbers_that_no_double_holds_are_rounded() {
        let (document, mut rounded) = (
            br#"{"1e999": [0.33333333333333333333, 1.50, -1e999, 1e-999], "n": 9007199254740993}"#,
            Vec::new(),
        );
        assert_eq!(check(document, &mut rounded), Ok(true));
        let expected =
            r#"{"1e999": [0.3333333333333333, 1.50, -1.7976931348623157e308, 0.0], "n": 9007199254740993}"#;
        assert_eq!(String::from_utf8(rounded).unwrap(), expected);
        let large = format!("[1e999{}]", " ".repeat(MAX_ROUNDED_BYTES));
        assert_eq!(check(large.as_bytes(), &mut Vec::new()), Err("too_precise"));
    }

    #[test]
    fn documents_that_bigquery_keeps_pass() {
        let documents = [
            r#"{"a": {"a": 1}, "b": [{"a": "a"}, {"a": "\"a\":"}], "n": null, "t": true}"#,
            "[18446744073709551615, -9223372036854775808, 0.1, 1.50, 1e20, 100000000000000000000, 0.30000000000000004]",
            r#""\ud83d\ude00 1e999""#,
        ];
        assert_eq!(documents.map(|text| fault(text.as_bytes())), [None; 3]);
    }

    #[test]
    fn documents_that_bigquery_would_change_are_named() {
        for number in ["123456789012345678901234567890", "0.12345678901234567890123", "1e400", "1e-400"] {
            assert_eq!(fault(number.as_bytes()), Some("too_precise"), "{number}");
        }
        assert_eq!(fault(br#"{"a": 1, "b": {}, "\u0061" : 2}"#), Some("duplicate_key"));
        assert_eq!(fault(br#"["\ud800"]"#), Some("invalid_utf8"));
        assert_eq!(fault("[".repeat(501).as_bytes()), Some("too_deep"));
    }
}
