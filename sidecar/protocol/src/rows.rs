//! The payload format for rows: a sequence of entries, each a tag byte and fixed fields.
//!
//! It is written by hand because it is the hot path of the server: a value is one copy from its
//! tuple into the buffer, and the sidecar can step over a row without looking at its cells.

use serde::{Deserialize, Serialize};

use crate::frame::{self, FrameError};
use crate::message::Problem;
use crate::position::{Commit, Lsn};
use crate::schema::{RelationInfo, Schema};

/// Values that would take one image of a row past this are sent as [`Cell::Oversize`].
/// It leaves room for the sidecar's own columns within BigQuery's 20 MB request.
pub const MAX_ROW_BYTES: usize = 16 << 20;

const BEGIN: u8 = b'B';
const TRUNCATE: u8 = b'T';
const NOTE: u8 = b'N';

const NULL: u8 = 0;
const VALUE: u8 = 1;
const UNCHANGED: u8 = 2;
const OVERSIZE: u8 = 3;
const UNTRANSLATABLE: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Action {
    Insert = b'I',
    Update = b'U',
    /// An update whose old image is the whole row.
    WholeUpdate = b'W',
    Delete = b'D',
}

/// Something other than a row that happened to a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    /// The rows that follow have this schema.
    Schema(Schema),
    /// The table at the commit of a transaction that may have altered it.
    /// `fresh` lists the partitions that were empty when that transaction attached them.
    Altered { schema: Schema, relation_info: RelationInfo, fresh: Vec<u32> },
    /// The contents changed without row events, for the reason given.
    Recopy(String),
    /// The rows of these partitions are gone, which no description will show: they were truncated, or came and went.
    Emptied(Vec<u32>),
    /// `bq_cdc.verify` has found that the rows differ whose keys have these hashes.
    Differing(Vec<u64>),
    /// The table cannot go on from here until someone acts. Its rows in the rest of the transaction are left out.
    Stop(Problem),
    /// A history without a key has an update or a delete that does not say which row it means. It is left out.
    Unidentified,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Entry<'a> {
    /// The entries that follow belong to this transaction.
    Begin(Commit),
    /// An absent image is empty.
    Row {
        action: Action,
        ordinal: u64,
        old: &'a [u8],
        new: &'a [u8],
    },
    Truncate {
        ordinal: u64,
    },
    /// `ordinal` is that of the transaction's next change.
    Note {
        ordinal: u64,
        note: Note,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell<'a> {
    Null,
    Value(&'a [u8]),
    /// An update left this large value alone, and Postgres no longer has it.
    Unchanged,
    /// A value of at least this many bytes, which did not fit [`MAX_ROW_BYTES`].
    Oversize(u32),
    /// Text in the database's encoding that has no equivalent in UTF-8.
    Untranslatable(&'a [u8]),
}

/// Appends entries to a buffer. A row is [`Self::row`], then exactly two [`Self::image`]s.
#[derive(Debug, Default)]
pub struct EntryWriter {
    bytes: Vec<u8>,
}

impl EntryWriter {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
    }

    /// Takes back what was written after [`Self::bytes`] had this length.
    pub fn rewind(&mut self, length: usize) {
        self.bytes.truncate(length);
    }

    pub fn begin(&mut self, commit: &Commit) {
        self.head(BEGIN, commit.lsn.0);
        self.bytes.extend_from_slice(&commit.xid.to_le_bytes());
        self.bytes.extend_from_slice(&commit.time.to_le_bytes());
    }

    pub fn truncate(&mut self, ordinal: u64) {
        self.head(TRUNCATE, ordinal);
    }

    pub fn note(&mut self, ordinal: u64, note: &Note) -> Result<(), FrameError> {
        self.head(NOTE, ordinal);
        self.image(|writer| frame::encode(note, &mut writer.bytes))
    }

    #[inline]
    pub fn row(&mut self, action: Action, ordinal: u64) {
        self.head(action as u8, ordinal);
    }

    /// Writes the cells that `fill` adds, behind their total length.
    #[inline]
    pub fn image<T>(&mut self, fill: impl FnOnce(&mut Self) -> T) -> T {
        self.bytes.extend_from_slice(&[0; 4]);
        let start = self.bytes.len();
        let result = fill(self);
        let length = (self.bytes.len() - start) as u32;
        self.bytes[start - 4..start].copy_from_slice(&length.to_le_bytes());
        result
    }

    #[inline]
    pub fn null(&mut self) {
        self.bytes.push(NULL);
    }

    /// A value of a kind that has a width.
    #[inline]
    pub fn fixed<const N: usize>(&mut self, value: [u8; N]) {
        self.bytes.push(VALUE);
        self.bytes.extend_from_slice(&value);
    }

    /// A value of a kind that has no width.
    #[inline]
    pub fn variable(&mut self, value: &[u8]) {
        self.fixed((value.len() as u32).to_le_bytes());
        self.bytes.extend_from_slice(value);
    }

    pub fn untranslatable(&mut self, text: &[u8]) {
        self.bytes.push(UNTRANSLATABLE);
        self.image(|writer| writer.bytes.extend_from_slice(text));
    }

    pub fn unchanged(&mut self) {
        self.bytes.push(UNCHANGED);
    }

    pub fn oversize(&mut self, bytes: usize) {
        self.bytes.push(OVERSIZE);
        self.bytes.extend_from_slice(&u32::try_from(bytes).unwrap_or(u32::MAX).to_le_bytes());
    }

    #[inline]
    fn head(&mut self, tag: u8, number: u64) {
        self.bytes.push(tag);
        self.bytes.extend_from_slice(&number.to_le_bytes());
    }
}

/// Reads entries from a payload, or cells from an image.
#[derive(Clone, Copy, Debug)]
pub struct Reader<'a>(pub &'a [u8]);

const SHORT: FrameError = FrameError::Malformed("row data ends early");

impl<'a> Reader<'a> {
    /// The next entry, or `None` at the end.
    #[inline]
    pub fn entry(&mut self) -> Result<Option<Entry<'a>>, FrameError> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let [tag] = self.array()?;
        let ordinal = u64::from_le_bytes(self.array()?);
        let mut row = |action| Ok(Entry::Row { action, ordinal, old: self.sized()?, new: self.sized()? });
        let entry = match tag {
            tag if tag == Action::Insert as u8 => row(Action::Insert)?,
            tag if tag == Action::Update as u8 => row(Action::Update)?,
            tag if tag == Action::WholeUpdate as u8 => row(Action::WholeUpdate)?,
            tag if tag == Action::Delete as u8 => row(Action::Delete)?,
            BEGIN => Entry::Begin(Commit {
                lsn: Lsn(ordinal),
                xid: u32::from_le_bytes(self.array()?),
                time: i64::from_le_bytes(self.array()?),
            }),
            TRUNCATE => Entry::Truncate { ordinal },
            NOTE => Entry::Note { ordinal, note: frame::decode(self.sized()?)? },
            _ => return Err(FrameError::Malformed("unknown kind of entry")),
        };
        Ok(Some(entry))
    }

    /// The next cell, of a kind with the given width.
    #[inline]
    pub fn cell(&mut self, width: Option<usize>) -> Result<Cell<'a>, FrameError> {
        match (self.array()?, width) {
            ([VALUE], Some(width)) => self.take(width).map(Cell::Value),
            ([VALUE], None) => self.sized().map(Cell::Value),
            ([NULL], _) => Ok(Cell::Null),
            ([UNTRANSLATABLE], _) => self.sized().map(Cell::Untranslatable),
            ([UNCHANGED], _) => Ok(Cell::Unchanged),
            ([OVERSIZE], _) => Ok(Cell::Oversize(u32::from_le_bytes(self.array()?))),
            _ => Err(FrameError::Malformed("unknown kind of cell")),
        }
    }

    /// The next cell, of a kind with this width, if it is a value.
    #[inline]
    pub fn fixed<const N: usize>(&mut self) -> Option<&'a [u8; N]> {
        let value;
        (value, self.0) = self.0.strip_prefix(&[VALUE])?.split_first_chunk()?;
        Some(value)
    }

    #[inline]
    fn sized(&mut self) -> Result<&'a [u8], FrameError> {
        let length = u32::from_le_bytes(self.array()?);
        self.take(length as usize)
    }

    #[inline]
    fn take(&mut self, length: usize) -> Result<&'a [u8], FrameError> {
        self.0.split_off(..length).ok_or(SHORT)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], FrameError> {
        let (head, rest) = self.0.split_first_chunk().ok_or(SHORT)?;
        self.0 = rest;
        Ok(*head)
    }
}
