//! Append requests as the bytes of a gRPC call.
//!
//! tonic's encoder would copy the rows into a buffer that each call then keeps at its largest size.
//! Here the rows go to the socket as they are, behind a head that is written for them.

use std::io::Write;
use std::sync::Arc;

use bytes::{BufMut, Bytes};
use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint};
use tokio::sync::mpsc::UnboundedSender;

use crate::proto::{AppendRowsRequest, Offset, ProtoData, ProtoSchema};
use crate::{Descriptor, Error};

/// Less is copied behind its head, and so leaves in one packet.
const SMALL_BYTES: usize = 8 << 10;

/// The outer error ends the call, and the inner one refuses a request.
pub(crate) type Answer = Result<Result<(), Error>, Error>;

#[derive(PartialEq)]
pub(crate) struct Target {
    pub stream: String,
    pub descriptor: Descriptor,
}

pub(crate) struct Outgoing {
    pub target: Arc<Target>,
    pub offset: Option<u64>,
    pub rows: Bytes,
    pub reply: UnboundedSender<Answer>,
}

impl Outgoing {
    /// The `AppendRowsRequest` up to its rows, which are its last bytes.
    pub fn head(&self, names_stream: bool, has_schema: bool) -> Vec<u8> {
        let write_stream = if names_stream { self.target.stream.clone() } else { String::new() };
        let offset = self.offset.map(|value| Offset { value });
        let mut head = AppendRowsRequest { write_stream, offset }.encode_to_vec();
        let writer_schema =
            has_schema.then(|| ProtoSchema { proto_descriptor: self.target.descriptor.encoded() });
        let (data, rows) = (ProtoData { writer_schema }.encode_to_vec(), self.rows.len());
        encode_key(AppendRowsRequest::PROTO_ROWS, WireType::LengthDelimited, &mut head);
        encode_varint((data.len() + 1 + encoded_len_varint(rows as u64) + rows) as u64, &mut head);
        head.extend_from_slice(&data);
        encode_key(ProtoData::ROWS, WireType::LengthDelimited, &mut head);
        encode_varint(rows as u64, &mut head);
        head
    }
}

fn prefixed(is_compressed: bool, length: usize, parts: &[&[u8]]) -> Bytes {
    let mut message = Vec::with_capacity(5 + parts.iter().map(|part| part.len()).sum::<usize>());
    message.put_u8(is_compressed.into());
    message.put_u32(length as u32);
    parts.iter().for_each(|part| message.extend_from_slice(part));
    message.into()
}

pub(crate) fn plain(head: &[u8], rows: Bytes) -> Vec<Bytes> {
    match head.len() + rows.len() {
        length @ ..SMALL_BYTES => vec![prefixed(false, length, &[head, &rows])],
        length => vec![prefixed(false, length, &[head]), rows],
    }
}

/// Each message says whether it is compressed, so one that would grow goes as it is.
pub(crate) fn compressed(head: &[u8], rows: Bytes) -> Vec<Bytes> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    match encoder.write_all(head).and_then(|()| encoder.write_all(&rows)).and_then(|()| encoder.finish()) {
        Ok(smaller) if smaller.len() < head.len() + rows.len() => {
            vec![prefixed(true, smaller.len(), &[&smaller])]
        }
        _ => plain(head, rows),
    }
}
