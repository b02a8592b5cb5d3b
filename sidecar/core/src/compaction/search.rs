//! Finds the last job that anyone has started on a base table.

/// Finds the last of a row of taken numbers, in steps that double and then halve.
pub struct Search {
    pub taken: u64,
    free: Option<u64>,
    stride: u64,
}

impl Search {
    pub fn from(taken: u64) -> Self {
        Self { taken, free: None, stride: 1 }
    }

    pub fn probe(&self) -> Option<u64> {
        let number =
            self.free.map_or(self.taken.saturating_add(self.stride), |free| self.taken.midpoint(free));
        (number > self.taken).then_some(number)
    }

    pub fn learn(&mut self, number: u64, is_taken: bool) {
        match is_taken {
            true => (self.taken, self.stride) = (number, self.stride.saturating_mul(2)),
            false => self.free = Some(number),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_job_is_found_in_few_calls() {
        for last in (5..70).chain([100_000]) {
            let (mut search, mut calls) = (Search::from(5), 0);
            while let Some(number) = search.probe() {
                search.learn(number, number <= last);
                calls += 1;
            }
            assert_eq!(search.taken, last);
            assert!(calls <= 2 * (last - 4).ilog2() + 1, "{calls} calls for {last}");
        }
    }
}
