//! Bucketed checksums from whose difference the differing rows can be read.
//!
//! Each row is summed into three buckets. When one side's sums are taken from the other's, equal
//! rows cancel. A bucket that is left with one row gives that row away, and taking it out of its
//! other buckets frees more: an invertible Bloom lookup table. So one query finds the rows, and its
//! answer has to grow with the differences only. Drilling into differing buckets would instead fetch
//! most of a table whose rows are being updated all over.
//!
//! That works for about 2.4 rows for each unit of width. For worse cases the keys are dealt into
//! *strata*, each a sixteenth of the one before, so that some stratum always gives a sample.

use super::digest::{Digest, HASH_BITS};

const PARTS: u32 = 3;
const STRATA: u32 = 10;
const MIN_WIDTH: usize = 1 << 9;
pub const MAX_WIDTH: usize = 1 << 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Bucket {
    count: i128,
    keys: i128,
    rows: i128,
    checks: i128,
}

impl Bucket {
    fn of(digest: Digest, count: i128) -> Self {
        // Not linear, so that a sum of several rows does not pass for one.
        let half = HASH_BITS / 2;
        let check = (digest.row >> half) * (digest.row & ((1 << half) - 1));
        let [keys, rows, checks] = [digest.key, digest.row, check].map(|hash| count * i128::from(hash));
        Self { count, keys, rows, checks }
    }

    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.keys += other.keys;
        self.rows += other.rows;
        self.checks += other.checks;
    }

    /// Its row, if it has just one, however often.
    fn single(&self) -> Option<(Digest, i64)> {
        let hash =
            |sum: i128| u64::try_from(sum.checked_div(self.count)?).ok().filter(|h| h >> HASH_BITS == 0);
        let digest = Digest { key: hash(self.keys)?, row: hash(self.rows)? };
        (Self::of(digest, self.count) == *self).then_some((digest, self.count.try_into().ok()?))
    }
}

/// What a sketch holds, as far as it can be read.
pub struct Contents {
    /// All that it has for their keys.
    pub rows: Vec<(Digest, i64)>,
    pub is_complete: bool,
}

/// A bag of rows, whose counts can be negative.
#[derive(Clone)]
pub struct Sketch {
    width: usize,
    strata: Vec<Vec<Bucket>>,
}

/// A table that takes long to read again gets more room the first time.
pub fn width_for(blocks: u64) -> usize {
    usize::try_from(blocks / 16).unwrap_or(MAX_WIDTH).clamp(MIN_WIDTH, MAX_WIDTH).next_power_of_two()
}

fn places(row: u64, buckets: usize) -> impl Iterator<Item = usize> {
    let width = buckets / PARTS as usize;
    (0..PARTS).map(move |part| part as usize * width + (row >> (HASH_BITS / PARTS * part)) as usize % width)
}

impl Sketch {
    pub fn new(width: usize) -> Self {
        let buckets = |stratum: u32| (width >> (4 * stratum)).max(MIN_WIDTH) * PARTS as usize;
        Self { width, strata: (0..STRATA).map(|stratum| vec![Bucket::default(); buckets(stratum)]).collect() }
    }

    pub fn add(&mut self, digest: Digest, count: i64) {
        let zeros = digest.key.leading_zeros() - (64 - HASH_BITS);
        let buckets = &mut self.strata[(zeros / 4).min(STRATA - 1) as usize];
        let summand = Bucket::of(digest, count.into());
        places(digest.row, buckets.len()).for_each(|place| buckets[place].add(summand));
    }

    /// GoogleSQL for the sums of a query that has the columns `key_hash` and `row_hash`.
    pub fn query(&self, digests: &str) -> String {
        let (half, step, digits) = (HASH_BITS / 2, HASH_BITS / PARTS, HASH_BITS / 4);
        format!(
            "SELECT stratum, part * width + MOD(row_hash >> ({step} * part), width) AS place, COUNT(*),
  SUM(CAST(key_hash AS NUMERIC)), SUM(CAST(row_hash AS NUMERIC)), SUM(row_check)
FROM (
  SELECT *, GREATEST({width} >> (4 * stratum), {MIN_WIDTH}) AS width,
    CAST((row_hash >> {half}) * (row_hash & {mask}) AS NUMERIC) AS row_check
  FROM (SELECT *, LEAST({digits} - LENGTH(FORMAT('%x', key_hash)), {last}) AS stratum FROM ({digests})))
CROSS JOIN UNNEST(GENERATE_ARRAY(0, {PARTS} - 1)) AS part
GROUP BY stratum, place",
            width = self.width,
            mask = (1_u64 << half) - 1,
            last = STRATA - 1,
        )
    }

    /// Adds the answer to [`Sketch::query`], and returns its number of rows. `None` if it is no such answer.
    pub fn add_answer(&mut self, answer: &[Vec<Option<String>>]) -> Option<i64> {
        let mut total = 0;
        for cells in answer {
            let numbers: Option<Vec<i128>> = cells.iter().map(|cell| cell.as_ref()?.parse().ok()).collect();
            let [stratum, place, count, keys, rows, checks] = numbers?[..] else { return None };
            let buckets = self.strata.get_mut(usize::try_from(stratum).ok()?)?;
            buckets.get_mut(usize::try_from(place).ok()?)?.add(Bucket { count, keys, rows, checks });
            total += count;
        }
        (total / i128::from(PARTS)).try_into().ok()
    }

    pub fn read(self) -> Contents {
        let strata: Vec<_> = self.strata.into_iter().map(peel).collect();
        let is_complete = strata.iter().all(Option::is_some);
        Contents { rows: strata.into_iter().flatten().flatten().collect(), is_complete }
    }
}

/// All the rows of a stratum, or none: half of a changed row would look like a missing one.
fn peel(mut buckets: Vec<Bucket>) -> Option<Vec<(Digest, i64)>> {
    let (mut rows, mut promising) = (Vec::new(), Vec::from_iter(0..buckets.len()));
    // Each row empties a bucket for good, unless the sums are not what was asked for.
    while let Some(place) = promising.pop().filter(|_| rows.len() <= buckets.len()) {
        let Some((digest, count)) = buckets[place].single() else { continue };
        rows.push((digest, count));
        for place in places(digest.row, buckets.len()) {
            buckets[place].add(Bucket::of(digest, -i128::from(count)));
            promising.push(place);
        }
    }
    buckets.iter().all(|bucket| *bucket == Bucket::default()).then_some(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Many rows that cancel, and so many that do not.
    fn sketch(differences: usize) -> (Contents, Vec<(Digest, i64)>) {
        let mut random = fastrand::Rng::with_seed(differences as u64);
        let mut digest = || Digest { key: random.u64(..1 << HASH_BITS), row: random.u64(..1 << HASH_BITS) };
        let common: Vec<_> = (0..5000).map(|_| digest()).collect();
        let mut odd: Vec<_> = (0..differences).map(|n| (digest(), [1, -1, 3, -2][n % 4])).collect();
        let mut sketch = Sketch::new(MIN_WIDTH);
        let both = [1, -1].into_iter().flat_map(|count| common.iter().map(move |&digest| (digest, count)));
        both.chain(odd.iter().copied()).for_each(|(digest, count)| sketch.add(digest, count));
        let mut contents = sketch.read();
        contents.rows.sort_unstable();
        odd.sort_unstable();
        (contents, odd)
    }

    #[test]
    fn the_rows_that_do_not_cancel_are_found_with_their_counts() {
        for differences in [0, 1, 2, 50, 1000] {
            let (contents, odd) = sketch(differences);
            assert!(contents.is_complete);
            assert_eq!(contents.rows, odd);
        }
    }

    #[test]
    fn too_many_differences_leave_a_true_sample() {
        for differences in [1500, 100_000] {
            let (contents, odd) = sketch(differences);
            assert!(!contents.is_complete && contents.rows.len() > 50);
            assert!(contents.rows.iter().all(|row| odd.binary_search(row).is_ok()));
        }
    }
}
