//! Walks the fields of a protobuf message without knowing its type and without allocating.

use prost::encoding::{decode_varint, encode_varint};

pub const MALFORMED: &str = "The bytes are not a valid protocol buffer message";

#[derive(Clone, Copy, Debug)]
pub enum Wire<'a> {
    Varint(u64),
    Fixed64(u64),
    Delimited(&'a [u8]),
    Fixed32(u32),
}

/// Takes one value of the given wire type off the front of `rest`.
pub fn take<'a>(rest: &mut &'a [u8], wire_type: u64) -> Option<Wire<'a>> {
    Some(match wire_type {
        0 => Wire::Varint(decode_varint(rest).ok()?),
        1 => Wire::Fixed64(u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?)),
        2 => {
            let length = usize::try_from(decode_varint(rest).ok()?).ok()?;
            Wire::Delimited(rest.split_off(..length)?)
        }
        5 => Wire::Fixed32(u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?)),
        _ => return None,
    })
}

pub fn fields(mut rest: &[u8]) -> impl Iterator<Item = Result<(u64, Wire<'_>), &'static str>> {
    std::iter::from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        let field = decode_varint(&mut rest).ok().and_then(|key| Some((key >> 3, take(&mut rest, key & 7)?)));
        if field.is_none() {
            rest = &[];
        }
        Some(field.ok_or(MALFORMED))
    })
}

/// Counts the items of a list, which is a message that only repeats a length-delimited field 1.
pub fn count(list: &[u8]) -> Result<usize, &'static str> {
    fields(list).try_fold(0, |count, field| match field? {
        (1, Wire::Delimited(_)) => Ok(count + 1),
        _ => Err(MALFORMED),
    })
}

/// The items of a list that `count` has accepted or that this program wrote.
pub fn items(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    fields(list).map_while(|field| match field {
        Ok((1, Wire::Delimited(item))) => Some(item),
        _ => None,
    })
}

pub fn push_item(list: &mut Vec<u8>, item: &[u8]) {
    list.push(0x0A);
    encode_varint(item.len() as u64, list);
    list.extend_from_slice(item);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_cut_short_is_malformed() {
        let mut list = Vec::new();
        push_item(&mut list, b"");
        push_item(&mut list, &[7; 200]);
        assert_eq!(count(&list), Ok(2));
        assert_eq!(items(&list).map(<[u8]>::len).collect::<Vec<_>>(), [0, 200]);
        assert_eq!(count(&list[..list.len() - 1]), Err(MALFORMED));
    }
}
