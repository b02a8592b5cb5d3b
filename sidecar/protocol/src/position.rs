//! Places in the WAL and in a table's history.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A byte position in the WAL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lsn(pub u64);

impl Lsn {
    /// How far this position is past an earlier one; zero if it is not.
    pub fn since(self, earlier: Lsn) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 & 0xFFFF_FFFF)
    }
}

/// Where a row stands among the rows of its lane. It comes out the same on every replay.
///
/// Its text is three sections of 16 hex digits, which sort as the positions do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Position {
    /// Where the commit record starts. For a copied row, the OID of its relation.
    pub major: u64,
    /// Counts the transaction's changes before any filtering. For a copied row, its [`Ctid`].
    pub ordinal: u64,
    /// [`Position::OLD`] or [`Position::NEW`].
    pub part: u64,
}

impl Position {
    pub const OLD: u64 = 0;
    pub const NEW: u64 = 1;

    pub fn change(commit: Lsn, ordinal: u64, part: u64) -> Self {
        Self { major: commit.0, ordinal, part }
    }

    pub fn copied(relation: u32, ctid: Ctid) -> Self {
        Self { major: relation.into(), ordinal: ctid.0, part: Self::NEW }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}/{:016x}/{:016x}", self.major, self.ordinal, self.part)
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a position is three sections of 16 hex digits")]
pub struct BadPosition;

impl FromStr for Position {
    type Err = BadPosition;

    fn from_str(text: &str) -> Result<Self, BadPosition> {
        let section = |digits: &str| match digits.len() {
            16 => u64::from_str_radix(digits, 16).map_err(|_| BadPosition),
            _ => Err(BadPosition),
        };
        match text.split('/').collect::<Vec<_>>()[..] {
            [major, ordinal, part] => {
                Ok(Self { major: section(major)?, ordinal: section(ordinal)?, part: section(part)? })
            }
            _ => Err(BadPosition),
        }
    }
}

impl From<Position> for String {
    fn from(position: Position) -> String {
        position.to_string()
    }
}

impl TryFrom<String> for Position {
    type Error = BadPosition;

    fn try_from(text: String) -> Result<Self, BadPosition> {
        text.parse()
    }
}

/// A row's place in its relation's file, packed so that it sorts in scan order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ctid(pub u64);

impl Ctid {
    /// Rows count from one, so offset zero stands before every row of the block.
    pub fn new(block: u32, offset: u16) -> Self {
        Self(u64::from(block) << 16 | u64::from(offset))
    }

    pub fn block(self) -> u32 {
        (self.0 >> 16) as u32
    }
}

/// A committed transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Commit {
    /// Where its commit record starts.
    pub lsn: Lsn,
    pub xid: u32,
    /// Microseconds since 2000, as Postgres counts.
    pub time: i64,
}

/// Every commit up to this time, in microseconds since 2000, starts before this position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    pub lsn: Lsn,
    pub time: i64,
}

/// The moment at which a generation's copy ends and its changes begin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The first transaction that had not finished.
    pub xmax: u32,
    /// Transactions below `xmax` that were still running.
    pub running: Vec<u32>,
    /// The end of the WAL, read just after the snapshot was taken.
    pub wal_end: Lsn,
    /// Microseconds since 2000.
    pub time: i64,
}

impl Snapshot {
    /// Whether the copy holds this transaction's work.
    ///
    /// Transaction ids wrap around, so they are only compared for commits below `wal_end`,
    /// which the slot keeps within half a cycle of the snapshot.
    pub fn contains(&self, commit: &Commit) -> bool {
        let precedes = (commit.xid.wrapping_sub(self.xmax) as i32) < 0;
        commit.lsn < self.wal_end && precedes && !self.running.contains(&commit.xid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commit(lsn: u64, xid: u32) -> Commit {
        Commit { lsn: Lsn(lsn), xid, time: 0 }
    }

    #[test]
    fn a_snapshot_holds_only_commits_that_were_visible() {
        let snapshot = Snapshot { xmax: 20, running: vec![12], wal_end: Lsn(500), time: 0 };
        assert!(snapshot.contains(&commit(499, 19)));
        assert!(!snapshot.contains(&commit(400, 12)), "written to the WAL but not yet visible");
        assert!(!snapshot.contains(&commit(400, 20)));
        assert!(!snapshot.contains(&commit(500, 11)), "the same id one cycle later");
    }

    #[test]
    fn transaction_ids_are_compared_across_wraparound() {
        let snapshot = Snapshot { xmax: 5, running: vec![], wal_end: Lsn(500), time: 0 };
        assert!(snapshot.contains(&commit(1, u32::MAX - 3)));
        assert!(!snapshot.contains(&commit(1, 6)));
    }

    #[test]
    fn positions_sort_as_their_text_does() {
        let early = Position::change(Lsn(0xF), 0x100, Position::NEW);
        let late = Position::change(Lsn(0x10), 2, Position::OLD);
        assert!(early < late && early.to_string() < late.to_string());
        assert_eq!(late.to_string(), "0000000000000010/0000000000000002/0000000000000000");
        assert_eq!(late.to_string().parse(), Ok(late));
        assert_eq!("10/2/0".parse::<Position>(), Err(BadPosition));
    }
}
