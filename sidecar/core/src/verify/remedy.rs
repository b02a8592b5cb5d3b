//! How to mend what a comparison has found.

use bq_cdc_protocol::poll::Capture;
use bq_cdc_protocol::verify::{MAX_REPAIRED_KEYS, Remedy};

use crate::scheduler::Table;
use crate::state::digest_of;

/// `keys` are the hashes of those that differ, in order, unless they are too many to tell.
///
/// The same keys twice in a row show that something other than their rows is wrong, such as a view.
pub fn choose(table: &Table, keys: Option<Vec<u64>>) -> Remedy {
    let has_key = table.state(|state| state.run.as_ref().is_some_and(|run| run.schema.has_stable_key()));
    let capture = table.intent().polling.map(|polling| polling.capture);
    let is_usable =
        |keys: &Vec<u64>| has_key && keys.len() <= MAX_REPAIRED_KEYS && capture != Some(Capture::Full);
    let Some(keys) = keys.filter(is_usable) else { return Remedy::Copy };
    let digest = digest_of(&keys);
    if table.state(|state| state.repaired_keys == digest) {
        table.edit(|state| state.repaired_keys = 0);
        Remedy::Copy
    } else if capture.is_some() {
        table.edit(|state| {
            (state.repaired_keys, state.poll.read_at, state.poll.reconciled_at) = (digest, None, None)
        });
        Remedy::Reconciliation
    } else {
        Remedy::Rows(keys)
    }
}

/// A comparison has found nothing to mend, so the last repair has worked.
pub fn confirm(table: &Table) {
    if table.state(|state| state.repaired_keys != 0) {
        table.edit(|state| state.repaired_keys = 0);
    }
}
