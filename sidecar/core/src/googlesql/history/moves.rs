//! Follows a row through the changes of its key that left a large value out.
//!
//! Such a value is in an earlier row under another key. So each of these *moves* cuts the timelines
//! of its two keys, and the stretch that it opens under the new key continues the one that it closes
//! under the old. A *thread* is such a chain of stretches, named after its first.
//!
//! BigQuery allows no recursion in a function or a subquery, and plans a step again for each
//! mention. So chains are followed by doubling, in rounds that each mention the one before once.
//! They work on the moves alone, of which most histories have none.

/// A thread is followed through 2^ROUNDS moves. Past that, a value that was left out stays NULL.
const ROUNDS: usize = 6;

/// From `stored`, the step `stretches`: each `row_key`'s `thread` for the places from `since` to `ends`.
/// Before a key's first stretch, its thread is the key.
pub fn steps() -> Vec<String> {
    let mut steps = vec![
        // Both images of an update have the first 50 characters of their place in common.
        "moves AS (
  SELECT MAX(place) AS since, MAX(IF(gone, row_key, NULL)) AS old_key, MAX(IF(gone, NULL, row_key)) AS new_key
  FROM stored WHERE change = 'UPDATE-DELETE' OR ARRAY_LENGTH(kept) > 0 GROUP BY LEFT(place, 50))"
            .into(),
        "cuts AS (
  SELECT *, CONCAT(row_key, since) AS stretch, LEAD(since, 1, '~') OVER w AS ends,
    CONCAT(row_key, LAG(since, 1, '') OVER w) AS earlier
  FROM (SELECT since, arrives, IF(arrives, new_key, old_key) AS row_key
    FROM moves, UNNEST([FALSE, TRUE]) AS arrives WHERE old_key != new_key)
  WINDOW w AS (PARTITION BY row_key ORDER BY since))"
            .into(),
        "round0 AS (
  SELECT row_key, since, ends, stretch,
    IF(arrives, MAX(IF(arrives, NULL, earlier)) OVER (PARTITION BY since), stretch) AS thread
  FROM cuts)"
            .into(),
    ];
    steps.extend(doubling(("round", "stretches"), "row_key, since, ends, ", ROUNDS));
    steps
}

/// From the step `<stem>0`, in which `thread` is the `stretch` before a row's own, to the step `last`, in which it is
/// the first of that chain. `others` are the further columns, each before a comma.
pub fn doubling((stem, last): (&str, &str), others: &str, rounds: usize) -> Vec<String> {
    let step = |round: usize| {
        let name = if round == rounds { last.into() } else { format!("{stem}{round}") };
        format!(
            "{name} AS (
  SELECT {others}stretch,
    IFNULL(MAX(IF(asks, NULL, thread)) OVER (PARTITION BY IF(asks, thread, stretch)), thread) AS thread
  FROM {stem}{}, UNNEST([FALSE, TRUE]) AS asks WHERE TRUE QUALIFY asks)",
            round - 1
        )
    };
    (1..=rounds).map(step).collect()
}
