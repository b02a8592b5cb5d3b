//! The changes that BigQuery may have and the source's snapshot has not, and which differences
//! they explain.
//!
//! A row that changed meanwhile is not simply passed over: BigQuery must have it as the snapshot
//! does, or as one of those changes left it.

use std::collections::HashMap;

use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::position::{Lsn, Snapshot};
use bq_cdc_protocol::rows::{Action, Entry, Note, Reader};
use bq_cdc_protocol::schema::{Column, Schema};
use serde::Serialize;

use super::digest::{Digest, Digester, compared};
use super::tap::Caught;

pub const ALTERED: &str = "Its definition changed.";
/// Bounds the memory of a check. Later changes are not noted.
const MAX_CHANGES: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Version {
    Row(u64),
    Gone,
    /// The change lacks a large value.
    Partial,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Difference {
    Changed,
    Missing,
    Extra,
    /// BigQuery could not take one of its values, or any but its key.
    Incomplete,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Findings {
    pub differences: Vec<(u64, Difference)>,
    /// A table without a key can lack one row several times.
    pub differing_rows: u64,
    pub set_aside: u64,
    /// How many more rows BigQuery had only because of later changes.
    pub surplus: i64,
}

impl Findings {
    /// Adds those of these keys that do not differ otherwise. The differences stay in order.
    pub fn add_incomplete(&mut self, mut keys: Vec<u64>) {
        keys.retain(|key| self.differences.binary_search_by_key(key, |found| found.0).is_err());
        self.differing_rows += keys.len() as u64;
        self.differences.extend(keys.into_iter().map(|key| (key, Difference::Incomplete)));
        self.differences.sort_unstable();
        self.differences.dedup();
    }
}

pub struct Window {
    schema: Schema,
    snapshot: Snapshot,
    /// BigQuery is asked for exactly the commits before this, if it can be.
    cut: Option<Lsn>,
    /// Of the last change noted. A replay repeats changes.
    position: (Lsn, u64),
    versions: Vec<(u64, Version)>,
    /// Why the rows before and after some change cannot be compared.
    pub invalidation: Option<&'static str>,
    pub has_overflowed: bool,
}

/// Whether both have the same key, and the same columns of the source's.
pub fn is_alike(one: &Schema, other: &Schema) -> bool {
    let described = |schema: &Schema| {
        let describe = |column: &Column| {
            (
                column.attnum,
                column.name.clone(),
                column.kind,
                column.bq_type,
                schema.key.contains(&column.attnum),
            )
        };
        compared(schema).map(describe).collect::<Vec<_>>()
    };
    described(one) == described(other)
}

impl Window {
    pub fn new(schema: Schema, snapshot: Snapshot, cut: Option<Lsn>) -> Self {
        let (position, versions) = ((Lsn(0), 0), Vec::new());
        Self { schema, snapshot, cut, position, versions, invalidation: None, has_overflowed: false }
    }

    pub fn note(&mut self, caught: &Caught) {
        for segment in &caught.segments {
            if self.invalidation.is_none() && self.read(segment).is_err() {
                self.invalidation = Some(ALTERED);
            }
        }
        self.has_overflowed |= caught.has_overflowed;
    }

    fn read(&mut self, entries: &[u8]) -> Result<(), FrameError> {
        let mut digester = Digester::new(&self.schema);
        // Polled rows come without a commit.
        let (mut reader, mut commit, mut is_later) = (Reader(entries), None, true);
        while let Some(entry) = reader.entry()?.filter(|_| self.invalidation.is_none()) {
            match entry {
                Entry::Begin(next) => {
                    commit = Some(next.lsn);
                    is_later = !self.snapshot.contains(&next) && self.cut.is_none_or(|cut| next.lsn < cut);
                }
                _ if !is_later => {}
                Entry::Truncate { .. } => self.invalidation = Some("It was truncated."),
                Entry::Note { note: Note::Schema(schema) | Note::Altered { schema, .. }, .. }
                    if is_alike(&schema, &self.schema) => {}
                Entry::Note { .. } => self.invalidation = Some(ALTERED),
                Entry::Row { ordinal, .. } if commit.is_some_and(|lsn| (lsn, ordinal) <= self.position) => {}
                Entry::Row { .. } if self.versions.len() >= MAX_CHANGES => self.has_overflowed = true,
                Entry::Row { action, ordinal, old, new } => {
                    self.position = (commit.unwrap_or_default(), ordinal);
                    let mut digest =
                        |image: &[u8]| (!image.is_empty()).then(|| digester.digest(image)).transpose();
                    let (old, new) = (digest(old)?, digest(new)?.filter(|_| action != Action::Delete));
                    let gone =
                        old.map(|(old, _)| old.key).filter(|&key| new.is_none_or(|(new, _)| new.key != key));
                    if gone.is_none() && old.is_some() && self.schema.key.is_empty() {
                        continue;
                    }
                    self.versions.extend(gone.map(|key| (key, Version::Gone)));
                    self.versions.extend(new.map(|(Digest { key, row }, is_whole)| {
                        (key, if is_whole { Version::Row(row) } else { Version::Partial })
                    }));
                }
            }
        }
        Ok(())
    }

    /// Rows without a key can only be counted, which takes a cut. These say how many more of each
    /// BigQuery must have than the snapshot.
    pub fn counted(&self) -> impl Iterator<Item = (Digest, i64)> {
        let versions = self.versions.iter().filter(|_| self.schema.key.is_empty());
        versions
            .map(|&(key, version)| (Digest { key, row: key }, if version == Version::Gone { -1 } else { 1 }))
    }

    /// `rows` is what BigQuery has more than the snapshot and [`Window::counted`] together.
    /// If there are `suspects`, which are in order, no other key is held to differ.
    pub fn judge(&self, mut rows: Vec<(Digest, i64)>, suspects: Option<&[u64]>) -> Findings {
        let mut versions = HashMap::<_, Vec<_>>::new();
        self.versions.iter().for_each(|&(key, version)| versions.entry(key).or_default().push(version));
        let surplus = self.counted().map(|(_, count)| count).sum();
        let mut findings = Findings { surplus, ..Default::default() };
        rows.sort_unstable();
        for rows in rows.chunk_by(|one, other| one.0.key == other.0.key) {
            let (key, net) = (rows[0].0.key, rows.iter().map(|row| row.1).sum::<i64>());
            let (found, lacked): (Vec<_>, Vec<_>) = rows.iter().copied().partition(|row| row.1 > 0);
            let later = versions.get(&key).map(Vec::as_slice).unwrap_or_default();
            let is_explained = match found[..] {
                _ if suspects.is_some_and(|suspects| suspects.binary_search(&key).is_err()) => true,
                _ if self.schema.key.is_empty() => false,
                [] => later.contains(&Version::Gone),
                // A placeholder, which is flagged and has no values to compare.
                [(digest, 1)] if digest.is_placeholder() => !later.is_empty(),
                [(Digest { row, .. }, 1)] => {
                    later.contains(&Version::Row(row)) || later.contains(&Version::Partial)
                }
                _ => false,
            };
            if is_explained {
                findings.surplus += net;
                findings.set_aside += 1;
                continue;
            }
            let difference = match (found.is_empty(), lacked.is_empty()) {
                (true, _) => Difference::Missing,
                (_, true) => Difference::Extra,
                _ if matches!(found[..], [(digest, 1)] if digest.is_placeholder()) => Difference::Incomplete,
                _ => Difference::Changed,
            };
            findings.differences.push((key, difference));
            findings.differing_rows += net.unsigned_abs().max(1);
        }
        findings
    }
}

#[cfg(test)]
mod tests {
    use bq_cdc_protocol::position::Commit;
    use bq_cdc_protocol::rows::EntryWriter;
    use bq_cdc_protocol::schema::Kind;

    use super::*;
    use crate::layout::tests::schema;

    type Row = [i32; 2];

    fn table() -> Schema {
        schema(&[(1, "id", Kind::Int4), (2, "v", Kind::Int4)])
    }

    fn write(out: &mut EntryWriter, row: Option<Row>) {
        row.into_iter().flatten().for_each(|value| out.fixed(value.to_le_bytes()));
    }

    fn digest(schema: &Schema, row: Row) -> Digest {
        let mut out = EntryWriter::default();
        write(&mut out, Some(row));
        Digester::new(schema).digest(out.bytes()).unwrap().0
    }

    /// The snapshot has the commits before 100 but for the one at 90. Each is seen twice, as in a replay.
    fn window(schema: Schema, cut: Option<Lsn>, commits: &[(u32, Option<Row>, Option<Row>)]) -> Window {
        let snapshot = Snapshot { xmax: 100, running: vec![90], wal_end: Lsn(100), time: 0 };
        let (mut window, mut out) = (Window::new(schema, snapshot, cut), EntryWriter::default());
        for &(xid, old, new) in commits.iter().chain(commits) {
            out.begin(&Commit { lsn: Lsn(xid.into()), xid, time: 0 });
            out.row(if new.is_some() { Action::Update } else { Action::Delete }, 0);
            [old, new].into_iter().for_each(|row| out.image(|out| write(out, row)));
        }
        window.read(out.bytes()).unwrap();
        window
    }

    #[test]
    fn a_changing_row_must_be_as_some_change_left_it() {
        let commits = [
            (80, None, Some([1, 8])),
            (90, Some([1, 0]), Some([1, 9])),
            (110, None, Some([1, 11])),
            (120, Some([2, 0]), Some([3, 0])),
        ];
        let window = window(table(), None, &commits);
        let judge = |rows: &[(Row, i64)]| {
            let findings =
                window.judge(rows.iter().map(|&(row, n)| (digest(&table(), row), n)).collect(), None);
            (findings.differences.into_iter().map(|found| found.1).collect::<Vec<_>>(), findings.surplus)
        };
        assert_eq!(judge(&[([1, 0], -1), ([1, 9], 1), ([3, 0], 1)]), (vec![], 1));
        assert_eq!(judge(&[([1, 0], -1), ([1, 11], 1), ([2, 0], -1)]), (vec![], -1));
        assert_eq!(judge(&[([1, 0], -1), ([1, 8], 1)]).0, [Difference::Changed], "older than the snapshot");
        assert_eq!(judge(&[([1, 0], -1)]).0, [Difference::Missing], "it was never deleted");
        assert_eq!(judge(&[([4, 0], 1)]).0, [Difference::Extra]);
    }

    #[test]
    fn rows_without_a_key_are_counted_once_up_to_the_cut() {
        let keyless = Schema { key: Vec::new(), ..table() };
        let commits = [(80, None, Some([1, 1])), (90, Some([1, 1]), Some([2, 2])), (110, None, Some([3, 3]))];
        let window = window(keyless.clone(), Some(Lsn(100)), &commits);
        let expected = [(digest(&keyless, [1, 1]), -1), (digest(&keyless, [2, 2]), 1)];
        assert_eq!(window.counted().collect::<Vec<_>>(), expected);
        assert_eq!(window.judge(vec![(digest(&keyless, [2, 2]), 3)], None).differing_rows, 3);
    }
}
