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

/// An integer's cell as the narrowest type of at least `least` bytes that holds it would have it.
pub fn narrowed(cell: &[u8], least: usize) -> &[u8] {
    let fitting = [2, 4].into_iter().filter(|&width| width >= least).find_map(|width| {
        let (low, high) = cell.split_at_checked(width)?;
        let sign = if low.last()? & 0x80 == 0 { 0 } else { 0xFF };
        high.iter().all(|&byte| byte == sign).then_some(low)
    });
    fitting.unwrap_or(cell)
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

#[cfg(test)]
mod tests {
    use super::narrowed;

    #[test]
    fn a_widened_integer_has_the_bytes_that_it_had_before() {
        for value in [0, 1, -1, i16::MAX, i16::MIN] {
            assert_eq!(narrowed(&i64::from(value).to_le_bytes(), 2), value.to_le_bytes());
            assert_eq!(narrowed(&i64::from(value).to_le_bytes(), 4), i32::from(value).to_le_bytes());
        }
        for value in [32_768, -32_769, i32::MAX, i32::MIN] {
            assert_eq!(narrowed(&i64::from(value).to_le_bytes(), 2), value.to_le_bytes());
        }
        for value in [1_i64 << 31, -(1 << 31) - 1, i64::MIN] {
            assert_eq!(narrowed(&value.to_le_bytes(), 4), value.to_le_bytes());
        }
    }
}
