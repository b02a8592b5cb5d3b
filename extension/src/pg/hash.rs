//! The `sha256` mask, as the row writer applies it to a value's text.

use hmac::{Hmac, Mac};
use sha2::Sha256;

/// HMAC-SHA256 under the database's salt.
#[derive(Clone)]
pub struct Hasher(Hmac<Sha256>);

impl Hasher {
    pub fn new(salt: &str) -> Option<Self> {
        Hmac::new_from_slice(salt.as_bytes()).ok().map(Self)
    }

    /// In lowercase hex digits.
    pub fn digest(&self, text: &[u8]) -> [u8; 64] {
        let mut digits = [0; 64];
        let _ = const_hex::encode_to_slice(
            self.0.clone().chain_update(text).finalize().into_bytes(),
            &mut digits,
        );
        digits
    }
}

/// What equal values of a type may differ in, and a hash must therefore not see.
#[derive(Clone, Copy)]
pub enum Padding {
    None,
    Spaces,
    FractionZeros,
}

impl Padding {
    pub fn strip(self, text: &[u8]) -> &[u8] {
        let without =
            |padding: u8| &text[..text.iter().rposition(|&byte| byte != padding).map_or(0, |last| last + 1)];
        match self {
            Padding::Spaces => without(b' '),
            Padding::FractionZeros if text.contains(&b'.') => {
                without(b'0').strip_suffix(b".").unwrap_or(without(b'0'))
            }
            _ => text,
        }
    }
}
