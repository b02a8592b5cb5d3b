//! One Postgres value as BigQuery takes it.
//!
//! A value that BigQuery cannot hold, or would round without a word, is *flagged*: a stand-in
//! goes in its place, and its exact text beside it.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    /// Also a BOOL, a DATE in days and a TIMESTAMP in microseconds since 1970.
    Integer(i64),
    Float(f64),
    /// UTF-8, except for BYTES.
    Text(&'a [u8]),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flag {
    pub reason: &'static str,
    pub exact: String,
}

impl Flag {
    pub fn new(reason: &'static str, exact: &[u8]) -> Option<Box<Self>> {
        Some(Box::new(Self { reason, exact: String::from_utf8_lossy(exact).into_owned() }))
    }
}

pub type Converted<'a> = (Value<'a>, Option<Box<Flag>>);

#[inline(always)]
pub fn fixed<const N: usize>(cell: &[u8]) -> [u8; N] {
    cell.first_chunk().copied().unwrap_or([0; N])
}

/// A `char(n)` as its cast to `text` gives it.
pub fn unpadded(text: &[u8]) -> &[u8] {
    &text[..text.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)]
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// The value as text, and the flag's reason and exact text.
    pub fn shown((value, flag): Converted) -> (String, Option<(&'static str, String)>) {
        let text = match value {
            Value::Null => "NULL".into(),
            Value::Integer(value) => value.to_string(),
            Value::Float(value) => value.to_string(),
            Value::Text(text) => String::from_utf8_lossy(text).into_owned(),
        };
        (text, flag.map(|flag| (flag.reason, flag.exact)))
    }
}
