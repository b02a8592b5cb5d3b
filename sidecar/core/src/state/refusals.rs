//! How many of a table's rows BigQuery may refuse before the table stops.
//!
//! A rare refused row becomes a placeholder, so that it delays no other. When there are more, the fault is
//! unlikely to be in the rows, and placeholders would take the place of good values.

use serde::{Deserialize, Serialize};

/// A table may have so many placeholders, and one more for each [`ROWS_FOR_ONE`] rows that are accepted after them.
const MAX_PLACEHOLDERS: u64 = 10;
const ROWS_FOR_ONE: u64 = 1000;
/// How many may follow each other with no accepted row beside them.
const MAX_STRIKES: u64 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusals {
    /// In rows that have yet to be accepted.
    debt: u64,
    strikes: u64,
}

impl Refusals {
    /// Nothing shows yet that BigQuery accepts any row of a new generation.
    pub const UNPROVEN: Self = Self { debt: 0, strikes: MAX_STRIKES };

    /// Whether so many rows of a request, among its `count`, may become placeholders.
    pub fn tolerates(self, refused: u64, count: u64) -> bool {
        self.debt + refused * ROWS_FOR_ONE <= MAX_PLACEHOLDERS * ROWS_FOR_ONE
            && refused <= count.saturating_sub(refused) + MAX_STRIKES.saturating_sub(self.strikes)
    }

    /// Its copy is complete, if only because there was no row to send.
    pub fn proven(self) -> Self {
        Self { strikes: 0, ..self }
    }

    /// BigQuery has stored a request with so many whole rows and placeholders.
    pub fn after(self, whole: u64, placeholders: u64) -> Self {
        Self {
            debt: (self.debt + placeholders * ROWS_FOR_ONE).saturating_sub(whole),
            strikes: if whole > 0 { 0 } else { self.strikes + placeholders },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of these requests, each with its refused and its whole rows, get through.
    fn passing(mut state: Refusals, requests: impl IntoIterator<Item = (u64, u64)>) -> usize {
        let passes = |&(refused, whole): &(u64, u64)| {
            let is_rare = state.tolerates(refused, refused + whole);
            state = state.after(whole, refused);
            is_rare
        };
        requests.into_iter().take_while(passes).count()
    }

    #[test]
    fn only_rare_refusals_pass() {
        assert_eq!(passing(Refusals::UNPROVEN, [(1, 0)]), 0);
        assert_eq!(passing(Refusals::UNPROVEN, [(1, 1)]), 1);
        assert_eq!(passing(Refusals::default(), [(1, 0); 100]), 3);
        assert_eq!(passing(Refusals::default(), [(1, 1); 100]), 10);
        assert_eq!(passing(Refusals::default(), [(11, 100_000)]), 0);
        assert_eq!(passing(Refusals::default(), [(1, 1000); 100]), 100);
    }
}
