//! The fast path of the encoder.

use bq_cdc_protocol::rows::{Cell, Reader};
use bq_cdc_protocol::schema::Kind;
use bq_cdc_protocol::types::Type;

use super::{hex, time, wire};

/// For the common kinds: what [`super::convert`] does with a value that it does not flag.
#[derive(Clone, Copy)]
pub(super) enum Shortcut {
    None,
    Int4,
    Int8,
    Float8,
    Timestamp,
    Uuid,
    Ascii,
}

impl Shortcut {
    pub fn of(kind: Kind, bq_type: Type) -> Self {
        match (kind, bq_type) {
            (Kind::Int4, Type::Int64) => Self::Int4,
            (Kind::Int8, Type::Int64) => Self::Int8,
            (Kind::Float8, _) => Self::Float8,
            (Kind::Timestamp | Kind::Timestamptz, Type::Timestamp) => Self::Timestamp,
            (Kind::Uuid, Type::String) => Self::Uuid,
            (Kind::Text, _) => Self::Ascii,
            _ => Self::None,
        }
    }

    /// Writes the next cell and gives its bytes, or leaves it unread.
    #[inline(always)]
    pub fn write<'a>(self, reader: &mut Reader<'a>, number: u32, out: &mut Vec<u8>) -> Option<&'a [u8]> {
        let mut ahead = *reader;
        let cell: &[u8] = match self {
            Self::None => return None,
            Self::Int4 => {
                ahead.fixed().inspect(|&&cell| wire::integer(out, number, i32::from_le_bytes(cell).into()))?
            }
            Self::Int8 => {
                ahead.fixed().inspect(|&&cell| wire::integer(out, number, i64::from_le_bytes(cell)))?
            }
            Self::Float8 => {
                ahead.fixed().inspect(|&&cell| wire::double(out, number, f64::from_le_bytes(cell)))?
            }
            Self::Uuid => ahead.fixed().inspect(|&&cell| wire::bytes(out, number, &hex::uuid(cell)))?,
            Self::Timestamp => {
                let cell = ahead.fixed()?;
                wire::integer(out, number, time::in_range(i64::from_le_bytes(*cell))?);
                cell
            }
            Self::Ascii => match ahead.cell(None) {
                Ok(Cell::Value(cell)) if cell.is_ascii() => {
                    wire::bytes(out, number, cell);
                    cell
                }
                _ => return None,
            },
        };
        *reader = ahead;
        Some(cell)
    }
}
