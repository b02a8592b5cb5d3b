//! Protobuf fields, written straight into a buffer. Every value is written, zero or not:
//! BigQuery reads rows as proto2, where a field that is left out is NULL.

const VARINT: u32 = 0;
const FIXED64: u32 = 1;
const DELIMITED: u32 = 2;

/// Appends the first `length` of some bytes. Writing all and taking the rest back needs no call to `memcpy`.
#[inline(always)]
pub fn first<const N: usize>(out: &mut Vec<u8>, bytes: [u8; N], length: usize) {
    let end = out.len().wrapping_add(length);
    out.extend_from_slice(&bytes);
    out.truncate(end);
}

#[inline(always)]
fn varint(out: &mut Vec<u8>, value: u64) {
    if value < 0x80 {
        return out.push(value as u8);
    } else if value >= 1 << 56 {
        return prost::encoding::encode_varint(value, out);
    }
    // Moves each seven bits into a byte of their own, by halves, and marks all but the last.
    let spread = value & 0x0FFF_FFFF | (value & 0x00FF_FFFF_F000_0000) << 4;
    let spread = spread & 0x0000_3FFF_0000_3FFF | (spread & 0x0FFF_C000_0FFF_C000) << 2;
    let spread = spread & 0x007F_007F_007F_007F | (spread & 0x3F80_3F80_3F80_3F80) << 1;
    let last = spread.ilog2() / 8;
    first(out, (spread | 0x8080_8080_8080_8080 & !(u64::MAX << (last * 8))).to_le_bytes(), last as usize + 1);
}

#[inline(always)]
fn key(out: &mut Vec<u8>, field: u32, wire_type: u32) {
    match field << 3 | wire_type {
        key @ ..0x80 => out.push(key as u8),
        key @ ..0x4000 => out.extend_from_slice(&[key as u8 | 0x80, (key >> 7) as u8]),
        key => prost::encoding::encode_varint(key.into(), out),
    }
}

#[inline(always)]
pub fn integer(out: &mut Vec<u8>, field: u32, value: i64) {
    key(out, field, VARINT);
    varint(out, value as u64);
}

/// Begins a delimited field, whose contents the caller appends.
#[inline(always)]
pub fn head(out: &mut Vec<u8>, field: u32, length: usize) {
    key(out, field, DELIMITED);
    varint(out, length as u64);
}

#[inline(always)]
pub fn double(out: &mut Vec<u8>, field: u32, value: f64) {
    key(out, field, FIXED64);
    out.extend_from_slice(&value.to_le_bytes());
}

#[inline(always)]
pub fn bytes(out: &mut Vec<u8>, field: u32, value: &[u8]) {
    head(out, field, value.len());
    out.extend_from_slice(value);
}

/// Most rows take two bytes for their length.
const USUAL_PREFIX: usize = 2;

/// Begins a delimited field whose number is below 16, and says where its contents start.
#[inline(always)]
pub fn open(out: &mut Vec<u8>, field: u32) -> usize {
    out.extend_from_slice(&[(field << 3 | DELIMITED) as u8, 0, 0]);
    out.len()
}

#[inline(always)]
pub fn close(out: &mut Vec<u8>, start: usize) {
    let prefix = start - USUAL_PREFIX;
    match out.len() - start {
        length @ ..0x80 => {
            out[prefix] = length as u8;
            out.remove(prefix + 1);
        }
        length @ ..0x4000 => out[prefix..start].copy_from_slice(&[length as u8 | 0x80, (length >> 7) as u8]),
        length => {
            let mut longer = Vec::new();
            varint(&mut longer, length as u64);
            out.splice(prefix..start, longer);
        }
    }
}

/// Takes back a field that is open, and gives its contents.
pub fn abandon(out: &mut Vec<u8>, start: usize) -> Vec<u8> {
    let contents = out.split_off(start);
    out.truncate(start - USUAL_PREFIX - 1);
    contents
}

/// A field of a message that was written here.
pub struct Written<'a> {
    pub number: u32,
    pub whole: &'a [u8],
    /// The contents, if it is delimited.
    pub contents: &'a [u8],
}

pub fn fields(mut message: &[u8]) -> impl Iterator<Item = Written<'_>> {
    std::iter::from_fn(move || {
        let (start, read) = (message, |rest: &mut &[u8]| prost::encoding::decode_varint(rest).ok());
        let key = read(&mut message)? as u32;
        let length = match key & 7 {
            FIXED64 => 8,
            DELIMITED => read(&mut message)? as usize,
            _ => read(&mut message).map(|_| 0)?,
        };
        let contents = message.split_off(..length)?;
        Some(Written { number: key >> 3, whole: &start[..start.len() - message.len()], contents })
    })
}

/// Takes text up to the size of a request and no more, since the row that has it will be left out anyway.
pub struct Capped<'a>(pub &'a mut Vec<u8>);

impl std::io::Write for Capped<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let room = bq_cdc_bigquery_types::MAX_REQUEST_BYTES.saturating_sub(self.0.len());
        self.0.write(&bytes[..bytes.len().min(room)])
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use prost::encoding::{bytes as delimited, int64};

    use super::*;

    #[test]
    fn fields_are_written_as_prost_writes_them() {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for (bit, field) in (0..64).zip([1, 15, 16, 2047, 2048].into_iter().cycle()) {
            for value in [1 << bit, (1_i64 << bit).wrapping_sub(1), 0x5A5A_5A5A_5A5A_5A5A >> bit] {
                integer(&mut ours, field, value);
                int64::encode(field, &value, &mut theirs);
            }
        }
        for contents in [0, 127, 128, 16_383, 16_384].map(|length| vec![7; length]) {
            let start = open(&mut ours, 1);
            ours.extend_from_slice(&contents);
            close(&mut ours, start);
            delimited::encode(1, &contents, &mut theirs);
        }
        assert_eq!(ours, theirs);
    }
}
