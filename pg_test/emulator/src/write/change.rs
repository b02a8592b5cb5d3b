//! One row of an append, and what it does to its table.

/// A `_CHANGE_SEQUENCE_NUMBER`. BigQuery does not say how `A` ranks against `A/0`; here it is lower.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sequence {
    sections: [u64; 4],
    /// Zero where no number was given.
    length: u8,
}

impl Sequence {
    pub fn parse(text: &str) -> Option<Self> {
        let mut sequence = Self::default();
        for section in text.split('/') {
            if section.len() > 16 || section.starts_with('+') {
                return None;
            }
            *sequence.sections.get_mut(usize::from(sequence.length))? =
                u64::from_str_radix(section, 16).ok()?;
            sequence.length += 1;
        }
        Some(sequence)
    }

    pub fn is_given(self) -> bool {
        self.length > 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Insert,
    Upsert(Sequence),
    Delete(Sequence),
}

pub struct Change {
    pub action: Action,
    /// An encoded `Cells`.
    pub row: Box<[u8]>,
}
