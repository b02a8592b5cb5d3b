//! How to mend what a comparison has found.

use bq_cdc_protocol::poll::Capture;
use bq_cdc_protocol::verify::{MAX_REPAIRED_KEYS, Remedy};
use xxhash_rust::xxh3::xxh3_64;

use crate::scheduler::Table;

/// `keys` are the hashes of those that differ, in order, unless they are too many to tell.
///
/// The same keys twice in a row show that something other than their rows is wrong, such as a view.
pub fn choose(table: &Table, keys: Option<Vec<u64>>) -> Remedy {
    let has_key = table.state(|state| state.run.as_ref().is_some_and(|run| run.schema.has_stable_key()));
    let capture = table.intent().polling.map(|polling| polling.capture);
    let is_usable =
        |keys: &Vec<u64>| has_key && keys.len() <= MAX_REPAIRED_KEYS && capture != Some(Capture::Full);
    let Some(keys) = keys.filter(is_usable) else { return Remedy::Copy };
    let digest = xxh3_64(&Vec::from_iter(keys.iter().flat_map(|key| key.to_le_bytes())));
    table.edit(|state| {
        if std::mem::replace(&mut state.repaired_keys, digest) == digest {
            state.repaired_keys = 0;
            Remedy::Copy
        } else if capture.is_some() {
            (state.poll.read_at, state.poll.reconciled_at) = (None, None);
            Remedy::Reconciliation
        } else {
            Remedy::Rows(keys)
        }
    })
}
