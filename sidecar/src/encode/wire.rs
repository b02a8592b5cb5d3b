//! Protobuf fields, written straight into a buffer. Every value is written, zero or not:
//! BigQuery reads rows as proto2, where a field that is left out is NULL.

const VARINT: u32 = 0;
const FIXED64: u32 = 1;
const DELIMITED: u32 = 2;

#[inline(always)]
fn varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline(always)]
fn key(out: &mut Vec<u8>, field: u32, wire_type: u32) {
    varint(out, (field << 3 | wire_type).into());
}

#[inline(always)]
pub fn integer(out: &mut Vec<u8>, field: u32, value: i64) {
    key(out, field, VARINT);
    varint(out, value as u64);
}

#[inline(always)]
pub fn double(out: &mut Vec<u8>, field: u32, value: f64) {
    key(out, field, FIXED64);
    out.extend_from_slice(&value.to_le_bytes());
}

#[inline(always)]
pub fn bytes(out: &mut Vec<u8>, field: u32, value: &[u8]) {
    key(out, field, DELIMITED);
    varint(out, value.len() as u64);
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
