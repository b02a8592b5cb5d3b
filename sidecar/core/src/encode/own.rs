//! The values of bq_cdc's own columns: a row's place in the history, or in a mirror's order of changes.

use bq_cdc_protocol::position::Position;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::{Change, Stamp, hex, time, wire};

/// Where the rows of a repair stand among the table's changes, whenever they are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Anchor {
    /// They replace what came before this, and give way to what comes after.
    pub at: Position,
    /// Of that commit, in microseconds since 2000.
    pub time: i64,
    /// Orders the rows of one anchor, where some were written by a later pass than others.
    pub pass: u64,
}

impl Anchor {
    /// How the last sort key of its rows begins. Their position and the anchor's time follow.
    pub fn prefix(self) -> String {
        format!("repair/{:016x}/", self.pass)
    }

    fn position(self, change: Change) -> Position {
        Position { part: if change == Change::Removed { Position::OLD } else { Position::NEW }, ..self.at }
    }
}

/// Field numbers of a history's own columns.
#[derive(Clone)]
pub struct History {
    pub change_type: u32,
    pub sequence_number: u32,
    pub sort_keys: u32,
    pub source_timestamp: u32,
    pub uuid: u32,
    pub copy_complete: u32,
    /// Makes the UUIDs of two tables differ.
    pub salt: [u8; 16],
}

/// Field numbers of a mirror's own columns and pseudo-columns.
#[derive(Clone)]
pub struct Mirror {
    pub change_type: u32,
    pub sequence_number: u32,
}

/// These hashes only tell rows apart, and hide nothing. SHA-256 would be a third of the encoding.
#[inline]
pub fn digest(bytes: &[u8]) -> [u8; 16] {
    xxh3_128(bytes).to_be_bytes()
}

#[inline(always)]
fn hex(value: u64) -> [u8; 16] {
    hex::word(value.to_be_bytes())
}

#[inline(always)]
fn sections([major, ordinal, part]: [u64; 3]) -> [u8; 50] {
    let mut text = [b'/'; 50];
    text[..16].copy_from_slice(&hex(major));
    text[17..33].copy_from_slice(&hex(ordinal));
    text[34..].copy_from_slice(&hex(part));
    text
}

impl History {
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>, stamp: &Stamp, anchor: &Anchor, cells: &[u8]) {
        let Position { major, ordinal, mut part } = stamp.position;
        let position = sections([major, ordinal, part]);
        let name = match stamp.change {
            Change::Copied | Change::Repaired | Change::Insert => "INSERT",
            Change::Resync => "RESYNC",
            Change::UpdateDelete => "UPDATE-DELETE",
            Change::UpdateInsert => "UPDATE-INSERT",
            Change::Delete | Change::Removed => "DELETE",
            Change::Truncate => "TRUNCATE",
        };
        wire::bytes(out, self.change_type, name.as_bytes());
        wire::bytes(out, self.sort_keys, &hex(stamp.generation));
        let class = match stamp.change {
            Change::Copied | Change::Resync => {
                // RESYNC has no hash, and so sorts before its copy.
                let is_marker = stamp.change == Change::Resync;
                let hash = if is_marker { 0 } else { xxh3_64(cells) };
                let (sequence_number, mut place) = (sections([0, 0, hash]), [0; 55]);
                place[..5].copy_from_slice(b"copy/");
                place[5..].copy_from_slice(&position);
                wire::bytes(out, self.sort_keys, &sequence_number);
                wire::bytes(out, self.sort_keys, &place);
                wire::bytes(out, self.sequence_number, &sequence_number);
                if is_marker {
                    wire::integer(out, self.copy_complete, 1);
                }
                1
            }
            Change::Repaired | Change::Removed => {
                self.write_repair(out, stamp, anchor);
                part = anchor.pass;
                2
            }
            _ => {
                wire::bytes(out, self.sort_keys, &position[..33]);
                wire::bytes(out, self.sort_keys, &position[34..]);
                wire::bytes(out, self.sequence_number, &position);
                0
            }
        };
        wire::integer(out, self.source_timestamp, time::since_1970(stamp.time));
        wire::bytes(out, self.uuid, &self.uuid([stamp.generation, major, ordinal, part], class));
    }

    #[cold]
    fn write_repair(&self, out: &mut Vec<u8>, stamp: &Stamp, anchor: &Anchor) {
        let sequence_number = anchor.position(stamp.change).to_string();
        let place = format!("{}{}/{:016x}", anchor.prefix(), stamp.position, anchor.time.max(0));
        wire::bytes(out, self.sort_keys, &sequence_number.as_bytes()[..33]);
        wire::bytes(out, self.sort_keys, place.as_bytes());
        wire::bytes(out, self.sequence_number, sequence_number.as_bytes());
    }

    /// Depends only on where the row stands, so a retry repeats it and identical rows differ.
    #[inline]
    fn uuid(&self, place: [u64; 4], class: u8) -> [u8; 36] {
        let mut identity = [class; 49];
        identity[..16].copy_from_slice(&self.salt);
        identity[16..48].copy_from_slice(place.map(u64::to_be_bytes).as_flattened());
        let mut bytes = digest(&identity);
        // Version 8, which is for UUIDs of one's own making.
        (bytes[6], bytes[8]) = (bytes[6] & 0x0F | 0x80, bytes[8] & 0x3F | 0x80);
        hex::uuid(bytes)
    }
}

impl Mirror {
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>, stamp: &Stamp, anchor: &Anchor) {
        let is_gone = matches!(stamp.change, Change::Delete | Change::UpdateDelete | Change::Removed);
        let name = if is_gone { "DELETE" } else { "UPSERT" };
        wire::bytes(out, self.change_type, name.as_bytes());
        // A copied row loses to every change. Nobody can query these, so they go without padding.
        let Position { major, ordinal, part } = match stamp.change {
            Change::Copied => Position::default(),
            Change::Repaired | Change::Removed => anchor.position(stamp.change),
            _ => stamp.position,
        };
        let digits = |section: u64| (section | 1).ilog2() as usize / 4 + 1;
        wire::head(out, self.sequence_number, digits(major) + digits(ordinal) + digits(part) + 2);
        for section in [major, ordinal, part] {
            wire::first(out, hex(section << (64 - 4 * digits(section))), digits(section));
            out.push(b'/');
        }
        out.pop();
    }
}
