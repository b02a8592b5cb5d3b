//! The rows of one table, with CDC applied as changes arrive.
//!
//! A change wins unless the key has seen a higher sequence number. A delete leaves that number behind for
//! two days; after that an old upsert revives the row, as it would in BigQuery.

use std::collections::VecDeque;
use std::collections::hash_map::{Entry, HashMap};

use crate::control::Micros;
use crate::value::time::DAY;
use crate::wire;
use crate::write::{Action, Batch, Change, Sequence, Undecoded};

const TOMBSTONE_LIFETIME: Micros = 2 * DAY;

struct Version {
    slot: usize,
    sequence: Sequence,
    at: Micros,
}

#[derive(Default)]
pub struct Rows {
    /// Rows in order of first arrival. A deleted row leaves a hole.
    slots: Vec<Option<Box<[u8]>>>,
    live: usize,
    versions: HashMap<Box<[u8]>, Version>,
    /// Plain inserts are entered in `versions` only once a change needs them, up to this slot.
    indexed: usize,
    /// Nothing enforces the key, so plain inserts can repeat it. The next change replaces them all.
    twins: HashMap<Box<[u8]>, Vec<usize>>,
    key: Vec<usize>,
    waiting: VecDeque<Batch>,
    bad_row: Option<String>,
    pub had_cdc: bool,
    /// How many DML statements have changed the table.
    pub mutations: u64,
}

fn key_of(row: &[u8], key: &[usize]) -> Box<[u8]> {
    let mut bytes = Vec::with_capacity(24);
    for column in key {
        wire::push_item(&mut bytes, wire::items(row).nth(*column).unwrap_or_default());
    }
    bytes.into()
}

impl Rows {
    pub fn count(&self) -> usize {
        self.live
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.slots.iter().filter_map(Option::as_deref)
    }

    /// Each row with a number, which stays its own until DML changes the table.
    pub fn numbered(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.slots.iter().enumerate().filter_map(|(number, row)| Some((number, row.as_deref()?)))
    }

    pub fn get(&self, number: usize) -> Option<&[u8]> {
        self.slots.get(number)?.as_deref()
    }

    /// New rows count as plain inserts, so that a later change to their key replaces them.
    pub fn mutate(&mut self, removed: impl IntoIterator<Item = usize>, added: Vec<Box<[u8]>>) {
        for number in removed {
            self.live -= usize::from(self.slots.get_mut(number).and_then(Option::take).is_some());
        }
        self.live += added.len();
        self.slots.extend(added.into_iter().map(Some));
        self.mutations += 1;
    }

    pub fn deferred(&self) -> Vec<Undecoded> {
        let undecoded = |batch: &Batch| match batch {
            Batch::Undecoded(undecoded) => Some(undecoded.clone()),
            Batch::Decoded { .. } => None,
        };
        self.waiting.iter().filter_map(undecoded).collect()
    }

    pub fn take_deferred(&mut self) -> Vec<Undecoded> {
        let taken = self.deferred();
        self.waiting.retain(|batch| matches!(batch, Batch::Decoded { .. }));
        taken
    }

    pub fn push(&mut self, batch: Batch) {
        match batch {
            Batch::Decoded { changes, key, at } if self.waiting.is_empty() => self.apply(changes, &key, at),
            batch => self.waiting.push_back(batch),
        }
    }

    /// Applies what was deferred. A bad row in it was acknowledged, so it fails every read from then on.
    pub fn settle(&mut self) -> Result<(), String> {
        while let Some(batch) = self.waiting.pop_front() {
            let batch = match batch {
                Batch::Undecoded(undecoded) => undecoded.decode(),
                decoded => Ok(decoded),
            };
            match batch {
                Ok(Batch::Decoded { changes, key, at }) => self.apply(changes, &key, at),
                other => {
                    let first = other.err().and_then(|errors| errors.into_iter().next());
                    self.bad_row = self.bad_row.take().or(first.map(|(_, message)| message));
                }
            }
        }
        self.bad_row.clone().map_or(Ok(()), Err)
    }

    fn apply(&mut self, changes: Vec<Change>, key: &[usize], at: Micros) {
        for Change { action, row } in changes {
            let (Action::Upsert(sequence) | Action::Delete(sequence)) = action else {
                self.slots.push(Some(row));
                self.live += 1;
                continue;
            };
            self.had_cdc = true;
            self.index(key);
            let key = key_of(&row, key);
            self.change(key, matches!(action, Action::Upsert(_)).then_some(row), sequence, at);
            self.indexed = self.slots.len();
        }
    }

    fn index(&mut self, key: &[usize]) {
        if self.key != key {
            (self.key, self.indexed) = (key.to_vec(), 0);
            self.versions.clear();
            self.twins.clear();
        }
        for (slot, row) in self.slots.iter().enumerate().skip(self.indexed) {
            let Some(row) = row else { continue };
            match self.versions.entry(key_of(row, key)) {
                Entry::Occupied(entry) => self.twins.entry(entry.key().clone()).or_default().push(slot),
                Entry::Vacant(entry) => {
                    entry.insert(Version { slot, sequence: Sequence::default(), at: 0 });
                }
            }
        }
    }

    fn change(&mut self, key: Box<[u8]>, row: Option<Box<[u8]>>, sequence: Sequence, at: Micros) {
        let slot = match self.versions.entry(key) {
            Entry::Vacant(entry) => {
                self.slots.push(None);
                entry.insert(Version { slot: self.slots.len() - 1, sequence, at }).slot
            }
            Entry::Occupied(mut entry) => {
                let old = entry.get();
                let slot = old.slot;
                let forgotten = self.slots[slot].is_none() && at - old.at > TOMBSTONE_LIFETIME;
                if sequence.is_given() && sequence < old.sequence && !forgotten {
                    return;
                }
                if !self.twins.is_empty() {
                    for twin in self.twins.remove(entry.key()).unwrap_or_default() {
                        self.live -= usize::from(self.slots[twin].take().is_some());
                    }
                }
                entry.insert(Version { slot, sequence, at });
                slot
            }
        };
        self.live = self.live + usize::from(row.is_some()) - usize::from(self.slots[slot].is_some());
        self.slots[slot] = row;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sequence(text: &str) -> Sequence {
        Sequence::parse(text).unwrap()
    }

    /// Applies a change to the only key, and returns the values that the table then holds.
    fn apply(rows: &mut Rows, action: Action, value: u8, at: Micros) -> Vec<u8> {
        let row = [0x0A, 1, b'k', 0x0A, 1, value].into();
        rows.push(Batch::Decoded { changes: vec![Change { action, row }], key: vec![0], at });
        assert_eq!(rows.count(), rows.iter().count());
        rows.iter().map(|row| row[5]).collect()
    }

    #[test]
    fn sequences_compare_by_section() {
        for (higher, lower) in [("7B", "77"), ("FFF/ABC", "fff/B"), ("ABC", "BA/FFFFFFFF"), ("10", "0F")] {
            assert!(sequence(higher) > sequence(lower));
        }
        for text in ["", "1/", "1/2/3/4/5", "00000000000000001", "+1", "-1", "G"] {
            assert_eq!(Sequence::parse(text), None, "{text}");
        }
    }

    #[test]
    fn the_highest_sequence_wins_and_a_tie_goes_to_the_later() {
        let rows = &mut Rows::default();
        assert_eq!(apply(rows, Action::Upsert(sequence("5")), 1, 0), [1]);
        assert_eq!(apply(rows, Action::Upsert(sequence("4")), 2, 0), [1]);
        assert_eq!(apply(rows, Action::Delete(sequence("4")), 0, 0), [1]);
        assert_eq!(apply(rows, Action::Upsert(sequence("5")), 3, 0), [3]);
    }

    #[test]
    fn a_tombstone_lasts_two_days() {
        let rows = &mut Rows::default();
        assert!(apply(rows, Action::Delete(sequence("9")), 0, 0).is_empty());
        assert!(apply(rows, Action::Upsert(sequence("1")), 1, 2 * DAY).is_empty());
        assert_eq!(apply(rows, Action::Upsert(sequence("1")), 1, 2 * DAY + 1), [1]);
    }

    #[test]
    fn an_upsert_replaces_every_plain_row_of_its_key() {
        let rows = &mut Rows::default();
        apply(rows, Action::Insert, 1, 0);
        assert_eq!(apply(rows, Action::Insert, 2, 0), [1, 2]);
        assert_eq!(apply(rows, Action::Upsert(sequence("0")), 3, 0), [3]);
    }
}
