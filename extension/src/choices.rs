//! What a user has chosen about a table's rows and columns, as `bq_cdc._options` gives it. No I/O.
//!
//! Options go by attnum, and so stay with a column that is renamed.

use bq_cdc_protocol::types::Type;
use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Options {
    pub overrides: Vec<Override>,
    pub keep_detached: bool,
    /// If set, no other column is sent.
    pub columns: Option<Vec<i16>>,
    pub hidden: Vec<Hidden>,
    pub filter: Option<Filter>,
    /// The role whose rights the table is read with.
    pub added_by: u32,
    pub salt: Option<String>,
    /// Set for a source that is not followed in the WAL, even if it has no key.
    pub polled_key: Option<Vec<i16>>,
    pub polled_cursor: Option<i16>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Override {
    pub attnum: i16,
    pub name: String,
    pub bq_type: Type,
}

/// A column that must not leave in clear.
#[derive(Clone, Deserialize, Serialize)]
pub struct Hidden {
    pub attnum: i16,
    /// As it was given. Any column that takes this name is hidden too: migrations replace columns that way.
    pub name: String,
    pub treatment: Treatment,
}

/// From the one that tells most to the one that tells least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Treatment {
    Clear,
    Sha256,
    Null,
    Exclude,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Filter {
    /// As the user wrote it, for display.
    pub text: String,
    /// With names qualified, constants in a fixed style, and `$n` for the nth of `columns`.
    pub expression: String,
    pub columns: Vec<i16>,
    /// The role that it runs as.
    #[serde(skip_serializing)]
    pub author: u32,
}

impl Treatment {
    /// Whether anything of the column's values is sent.
    pub fn is_read(self) -> bool {
        self <= Treatment::Sha256
    }
}

impl Options {
    pub fn treatment(&self, attnum: i16, name: &str) -> Treatment {
        if self.columns.as_ref().is_some_and(|columns| !columns.contains(&attnum)) {
            return Treatment::Exclude;
        }
        let hidden = self.hidden.iter().filter(|hidden| hidden.attnum == attnum || hidden.name == name);
        hidden.map(|hidden| hidden.treatment).max().unwrap_or(Treatment::Clear)
    }

    pub fn filters_by(&self, attnum: i16) -> bool {
        self.filter.as_ref().is_some_and(|filter| filter.columns.contains(&attnum))
    }

    pub fn hasher(&self) -> Option<Hasher> {
        Hmac::new_from_slice(self.salt.as_ref()?.as_bytes()).ok().map(Hasher)
    }
}

/// The `sha256` mask: HMAC-SHA256 under the database's salt.
#[derive(Clone)]
pub struct Hasher(Hmac<Sha256>);

impl Hasher {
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
