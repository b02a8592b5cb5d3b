//! The key of a row: its cells, and the text that stands in for one that BigQuery cannot take.

use bq_cdc_protocol::rows::{Cell, Reader};
use bq_cdc_protocol::schema::{Schema, TABLEOID};

use super::{hex, wire};

/// The values of an image's key columns, as far as it has them.
fn key_cells<'a>(schema: &Schema, image: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    let mut reader = Reader(image);
    let cells =
        schema.columns.iter().map_while(move |column| Some((column, reader.cell(column.kind.width()).ok()?)));
    let keys = cells.filter(|(column, _)| schema.key.contains(&column.attnum)).take(schema.key.len());
    keys.map_while(|(_, cell)| match cell {
        Cell::Value(value) | Cell::Untranslatable(value) => Some(value),
        _ => None,
    })
}

/// The values of an image's key columns. `None` if it lacks one.
pub fn keys_of<'a>(schema: &Schema, image: &'a [u8]) -> Option<Vec<&'a [u8]>> {
    Some(key_cells(schema, image).collect::<Vec<_>>()).filter(|keys| keys.len() == schema.key.len().max(1))
}

/// Whether the new image, which may be empty, has another key. `None` if the old one lacks its key.
pub fn changes_key(schema: &Schema, old: &[u8], new: &[u8]) -> Option<bool> {
    (key_cells(schema, old).count() == schema.key.len().max(1))
        .then(|| !key_cells(schema, old).eq(key_cells(schema, new)))
}

/// The partition that an image is from, if it says so.
#[inline]
pub fn leaf_of(schema: &Schema, image: &[u8]) -> Option<u32> {
    schema.columns.last().filter(|column| column.attnum == TABLEOID)?;
    u64::from_le_bytes(*image.last_chunk()?).try_into().ok()
}

/// Adds a cell's bytes in hex, and a slash.
#[inline]
pub fn extend_key(key: &mut Vec<u8>, cell: &[u8]) {
    let (words, rest) = cell.as_chunks();
    words.iter().for_each(|&word| key.extend_from_slice(&hex::word(word)));
    if !rest.is_empty() {
        wire::first(
            key,
            hex::word(std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0))),
            2 * rest.len(),
        );
    }
    key.push(b'/');
}
