//! A *pack* is a run of one transaction's plain row changes, as bytes. It never leaves the process that made it,
//! other than into that process's spill files.

use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::rows::Action;

/// A relation's file in this database.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct File {
    pub tablespace: u32,
    pub number: u32,
}

pub enum Entry<'a> {
    /// The entries that follow are of this file.
    File(File),
    /// See [`super::heap_record::Rows::One`].
    Row(Lsn, Action, [&'a [u8]; 2]),
    /// So many changes, from this position until the next row, were only counted.
    Ignored(Lsn, u64),
    Span(Span),
}

/// Stands for a transaction's changes in a stretch of the WAL, all of which are plain.
#[derive(Clone, Copy)]
pub struct Span {
    pub xid: u32,
    /// Where its first and its last record begin.
    pub first: Lsn,
    pub last: Lsn,
}

const FILE: u8 = 3;
const IGNORED: u8 = 4;
const SPAN: u8 = 5;
/// Rows are cheaper to read again than to spill while they are at least this part of their stretch of the WAL.
const MAX_SPREAD: u64 = 4;
/// Each span costs a reader and an open file.
const MIN_FOLDED_BYTES: usize = 2 << 10;
const ACTIONS: [Action; 3] = [Action::Insert, Action::Update, Action::Delete];

#[derive(Default)]
pub struct Pack {
    bytes: Vec<u8>,
    /// Of its first change.
    pub position: Lsn,
    last: Lsn,
    /// Of the last change in the [`Span`] that it begins with.
    folded: Option<Lsn>,
    file: Option<File>,
    /// The files that have been counted since the last row, each with where its count is in the bytes.
    counts: Vec<(File, usize)>,
}

impl Pack {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.counts.clear();
        (self.file, self.folded) = (None, None);
    }

    /// Replaces all that it has by one [`Span`], unless its rows are too few or lie too far apart.
    pub fn fold(&mut self, xid: u32) -> bool {
        let last = self.last;
        let is_worth_it = self.bytes.len() >= MIN_FOLDED_BYTES
            && last.since(self.folded.unwrap_or(self.position)) <= MAX_SPREAD * self.bytes.len() as u64;
        if is_worth_it {
            self.clear();
            self.folded = Some(last);
            self.bytes.push(SPAN);
            self.bytes.extend_from_slice(&xid.to_ne_bytes());
            self.bytes.extend_from_slice([self.position.0, last.0].map(u64::to_ne_bytes).as_flattened());
        }
        is_worth_it
    }

    #[inline]
    fn enter(&mut self, file: File, position: Lsn) {
        if self.bytes.is_empty() {
            self.position = position;
        }
        if self.file.replace(file) != Some(file) {
            self.bytes.push(FILE);
            self.bytes.extend_from_slice([file.tablespace, file.number].map(u32::to_ne_bytes).as_flattened());
        }
    }

    #[inline]
    pub fn add(&mut self, file: File, position: Lsn, action: Action, [old, new]: [&[u8]; 2]) {
        self.enter(file, position);
        self.counts.clear();
        self.last = position;
        let mut head = [0; 17];
        head[0] = u8::from(action == Action::Update) + 2 * u8::from(action == Action::Delete);
        head[1..9].copy_from_slice(&position.0.to_ne_bytes());
        head[9..].copy_from_slice([old, new].map(|tuple| (tuple.len() as u32).to_ne_bytes()).as_flattened());
        self.bytes.extend_from_slice(&head);
        self.bytes.extend_from_slice(old);
        self.bytes.extend_from_slice(new);
    }

    #[inline]
    pub fn count(&mut self, file: File, position: Lsn, changes: u64) {
        self.last = position;
        let known = self.counts.iter().rfind(|(counted, _)| *counted == file);
        match known.and_then(|&(_, start)| self.bytes.get_mut(start..)?.first_chunk_mut()) {
            Some(count) => *count = (u64::from_ne_bytes(*count) + changes).to_ne_bytes(),
            None => {
                self.enter(file, position);
                self.bytes.push(IGNORED);
                self.bytes.extend_from_slice([position.0, changes].map(u64::to_ne_bytes).as_flattened());
                self.counts.push((file, self.bytes.len() - size_of::<u64>()));
            }
        }
    }
}

/// Takes the first entry off the bytes. `None` if they do not begin with one.
#[inline]
pub fn take<'a>(bytes: &mut &'a [u8]) -> Option<Entry<'a>> {
    fn chunk<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
        bytes.split_off(..N)?.try_into().ok()
    }
    let short = |bytes: &mut &[u8]| chunk(bytes).map(u32::from_ne_bytes);
    let long = |bytes: &mut &[u8]| chunk(bytes).map(u64::from_ne_bytes);
    Some(match *bytes.split_off_first()? {
        FILE => Entry::File(File { tablespace: short(bytes)?, number: short(bytes)? }),
        IGNORED => Entry::Ignored(Lsn(long(bytes)?), long(bytes)?),
        SPAN => Entry::Span(Span { xid: short(bytes)?, first: Lsn(long(bytes)?), last: Lsn(long(bytes)?) }),
        action => {
            let (position, old, new) = (Lsn(long(bytes)?), short(bytes)? as usize, short(bytes)? as usize);
            Entry::Row(
                position,
                *ACTIONS.get(usize::from(action))?,
                [bytes.split_off(..old)?, bytes.split_off(..new)?],
            )
        }
    })
}
