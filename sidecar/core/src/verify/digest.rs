//! A row as two hashes, of its key and of all its values, computed alike here and in GoogleSQL.

use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::rows::{Cell, Reader};
use bq_cdc_protocol::schema::{Column, Schema, TABLEOID};
use md5::{Digest as _, Md5};

use super::canonical;
use super::replica::{ROW, Replica};
use crate::encode::{Value, convert, untranslatable};
use crate::layout::EXACT;

/// Of a hash: fifteen hex digits, which GoogleSQL reads as a positive INT64.
pub const HASH_BITS: u32 = 60;
/// How much of a value is shown in a key.
const SHOWN_CHARACTERS: usize = 256;

/// A row without a key is its own key. So is a placeholder, which has nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest {
    pub key: u64,
    pub row: u64,
}

impl Digest {
    /// Only a row with a key can be told from one.
    pub fn is_placeholder(self) -> bool {
        self.key == self.row
    }
}

/// The plain texts of a row's [`naming_columns`].
pub type Name = Vec<Option<String>>;

/// `tableoid` is not one of the source's values, but it can be part of a row's name.
fn is_compared(schema: &Schema, column: &Column) -> bool {
    column.attnum > 0 || column.attnum == TABLEOID && schema.is_keyed_by_child()
}

pub fn compared(schema: &Schema) -> impl Iterator<Item = &Column> {
    schema.columns.iter().filter(|column| is_compared(schema, column))
}

fn is_naming(schema: &Schema, column: &Column) -> bool {
    schema.key.is_empty() || schema.key.contains(&column.attnum)
}

pub fn naming_columns(schema: &Schema) -> impl Iterator<Item = &Column> {
    compared(schema).filter(|column| is_naming(schema, column))
}

/// Reads images of one schema, through the encoder's own conversion.
pub struct Digester<'a> {
    schema: &'a Schema,
    key: Vec<u8>,
    rest: Vec<u8>,
    scratch: Vec<u8>,
}

impl<'a> Digester<'a> {
    pub fn new(schema: &'a Schema) -> Self {
        Self { schema, key: Vec::new(), rest: Vec::new(), scratch: Vec::new() }
    }

    /// Also says whether the image has all its values.
    pub fn digest(&mut self, image: &[u8]) -> Result<(Digest, bool), FrameError> {
        let Self { schema, key, rest, scratch } = self;
        key.clear();
        rest.clear();
        let is_whole = each_value(schema, image, scratch, |column, value, exact| {
            let text = if is_naming(schema, column) { &mut *key } else { &mut *rest };
            canonical::cell(column.bq_type, value, exact, text);
            text.push(b'|');
        })?;
        let key_hash = hash(Md5::new_with_prefix(&key));
        let row = match schema.key.is_empty() {
            true => key_hash,
            false => hash(Md5::new_with_prefix(&key).chain_update(b"|").chain_update(&rest)),
        };
        Ok((Digest { key: key_hash, row }, is_whole))
    }

    pub fn name(&mut self, image: &[u8]) -> Result<Name, FrameError> {
        let (schema, mut name) = (self.schema, Name::new());
        each_value(schema, image, &mut self.scratch, |column, value, _| {
            if is_naming(schema, column) {
                let mut text = Vec::new();
                canonical::plain(column.bq_type, value, &mut text);
                let shown = String::from_utf8_lossy(&text).chars().take(SHOWN_CHARACTERS).collect();
                name.push((value != Value::Null).then_some(shown));
            }
        })?;
        Ok(name)
    }
}

/// Visits each compared column with its value and its exact text. False if a value is unknown.
fn each_value(
    schema: &Schema,
    image: &[u8],
    scratch: &mut Vec<u8>,
    mut visit: impl FnMut(&Column, Value, Option<&str>),
) -> Result<bool, FrameError> {
    let (mut reader, mut is_whole) = (Reader(image), true);
    for column in &schema.columns {
        let cell = reader.cell(column.kind.width())?;
        is_whole &= !matches!(cell, Cell::Unchanged | Cell::Oversize(_));
        let (value, flag) = match cell {
            _ if !is_compared(schema, column) => continue,
            Cell::Null | Cell::Unchanged => (Value::Null, None),
            Cell::Value(cell) => convert(column.kind, column.bq_type, cell, scratch),
            Cell::Untranslatable(cell) => untranslatable(column.kind, cell, scratch),
            Cell::Oversize(bytes) => {
                visit(column, Value::Null, Some(&bytes.to_string()));
                continue;
            }
        };
        visit(column, value, flag.as_ref().map(|flag| flag.exact.as_str()));
    }
    Ok(is_whole)
}

fn hash(text: Md5) -> u64 {
    u64::from_be_bytes(text.finalize().first_chunk().copied().unwrap_or_default()) >> (64 - HASH_BITS)
}

fn hash_sql(text: &str) -> String {
    format!("CAST(CONCAT('0x', LEFT(TO_HEX(MD5({text})), {})) AS INT64)", HASH_BITS / 4)
}

/// The text of the key, or of the other columns.
fn text_sql(schema: &Schema, replica: &Replica, of_key: bool) -> String {
    let cells = compared(schema).filter(|column| is_naming(schema, column) == of_key).map(|column| {
        canonical::cell_sql(column.bq_type, &replica.value(column.attnum), &replica.exact(column.attnum))
    });
    format!("ARRAY_TO_STRING([{}], '|')", cells.chain(["''".into()]).collect::<Vec<_>>().join(",\n"))
}

/// A query with `key_hash` and `row_hash` for each row.
pub fn query(schema: &Schema, replica: &Replica) -> String {
    let (key, rest) = (text_sql(schema, replica, true), text_sql(schema, replica, false));
    let (key_hash, row_hash) =
        (hash_sql("key_text"), hash_sql("IF(is_own_key, key_text, CONCAT(key_text, '|', rest))"));
    let is_own_key = match schema.key.is_empty() {
        true => "TRUE".into(),
        false => format!("{ROW}.{EXACT}['_etl_row'] IS NOT NULL"),
    };
    format!(
        "SELECT {key_hash} AS key_hash, {row_hash} AS row_hash\n\
         FROM (SELECT {key} AS key_text, {rest} AS rest, {is_own_key} AS is_own_key FROM {})",
        replica.from
    )
}

/// A condition on the replica's row: its key has one of these hashes.
pub fn has_key_among(schema: &Schema, replica: &Replica, keys: &[u64]) -> String {
    let keys: Vec<_> = keys.iter().map(u64::to_string).collect();
    format!("{} IN UNNEST([{}])", hash_sql(&text_sql(schema, replica, true)), keys.join(", "))
}

/// A query with the hash and the [`Name`] of each of these keys.
pub fn names_query(schema: &Schema, replica: &Replica, keys: &[u64]) -> String {
    let texts = naming_columns(schema).enumerate().map(|(place, column)| {
        let text = canonical::plain_sql(column.bq_type, &replica.value(column.attnum));
        format!(", LEFT({text}, {SHOWN_CHARACTERS}) AS text_{place}")
    });
    let keys: Vec<_> = keys.iter().map(u64::to_string).collect();
    format!(
        "SELECT DISTINCT * FROM (SELECT {} AS key_hash{} FROM {})\nWHERE key_hash IN ({})",
        hash_sql(&text_sql(schema, replica, true)),
        texts.collect::<String>(),
        replica.from,
        keys.join(", ")
    )
}
