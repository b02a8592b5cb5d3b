//! Bytes on the socket.
//!
//! Each end first sends [`greeting`]. Then come frames: the lengths of the message and of the
//! payload as two little-endian `u32`, the message in bincode, and the payload as it is.
//! Lengths are checked before anything is allocated.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Raised by any change to the messages or the row format.
pub const VERSION: u16 = 2;
/// The most that a message and its payload may take together.
pub const MAX_FRAME_BYTES: usize = 64 << 20;
/// The length of the greeting, and of a frame's prefix.
pub const PREFIX_BYTES: usize = 8;

const MAGIC: [u8; 6] = *b"bq_cdc";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("the peer does not speak the bq_cdc protocol")]
    NotOurProtocol,
    #[error("the peer speaks protocol version {0} and this side speaks version {VERSION}")]
    OtherVersion(u16),
    #[error("a frame of {0} bytes exceeds the limit of {MAX_FRAME_BYTES}")]
    TooLarge(u64),
    #[error("the connection ended in the middle of a frame")]
    Truncated,
    #[error("a frame is malformed: {0}")]
    Malformed(&'static str),
}

pub fn greeting() -> [u8; PREFIX_BYTES] {
    let mut bytes = [0; PREFIX_BYTES];
    bytes[..6].copy_from_slice(&MAGIC);
    bytes[6..].copy_from_slice(&VERSION.to_le_bytes());
    bytes
}

pub fn check_greeting(bytes: &[u8; PREFIX_BYTES]) -> Result<(), FrameError> {
    match u16::from_le_bytes([bytes[6], bytes[7]]) {
        _ if bytes[..6] != MAGIC => Err(FrameError::NotOurProtocol),
        VERSION => Ok(()),
        other => Err(FrameError::OtherVersion(other)),
    }
}

/// The lengths that a prefix announces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lengths {
    pub message: usize,
    pub payload: usize,
}

impl Lengths {
    pub fn parse(prefix: &[u8; PREFIX_BYTES]) -> Result<Self, FrameError> {
        let both = u64::from_le_bytes(*prefix);
        Self::checked((both & 0xFFFF_FFFF) as usize, (both >> 32) as usize)
    }

    fn checked(message: usize, payload: usize) -> Result<Self, FrameError> {
        match message as u64 + payload as u64 {
            total if total > MAX_FRAME_BYTES as u64 => Err(FrameError::TooLarge(total)),
            _ => Ok(Self { message, payload }),
        }
    }

    pub fn total(self) -> usize {
        self.message + self.payload
    }
}

/// A frame up to its payload, which the caller sends next.
pub fn head<M: Serialize>(message: &M, payload_bytes: usize) -> Result<Vec<u8>, FrameError> {
    let mut bytes = vec![0; PREFIX_BYTES];
    encode(message, &mut bytes)?;
    let lengths = Lengths::checked(bytes.len() - PREFIX_BYTES, payload_bytes)?;
    let both = lengths.message as u64 | (lengths.payload as u64) << 32;
    bytes[..PREFIX_BYTES].copy_from_slice(&both.to_le_bytes());
    Ok(bytes)
}

pub(crate) fn encode<M: Serialize>(message: &M, out: &mut Vec<u8>) -> Result<(), FrameError> {
    match bincode::serde::encode_into_std_write(message, out, config()) {
        Ok(_) => Ok(()),
        Err(_) => Err(FrameError::Malformed("the message cannot be encoded")),
    }
}

pub fn decode<M: DeserializeOwned>(bytes: &[u8]) -> Result<M, FrameError> {
    match bincode::serde::decode_from_slice(bytes, config()) {
        Ok((message, used)) if used == bytes.len() => Ok(message),
        Ok(_) => Err(FrameError::Malformed("bytes follow the message")),
        Err(_) => Err(FrameError::Malformed("the message is not one that is expected here")),
    }
}

fn config() -> impl bincode::config::Config {
    bincode::config::standard().with_limit::<MAX_FRAME_BYTES>()
}
