//! The wait of `bq_cdc.compact`. The work is the sidecar's, and goes on if the caller cancels.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::compact::{Outcome, Reply, Request};
use bq_cdc_protocol::message::{Problem, Role};

use crate::api::wait;
use crate::ipc::client::Client;
use crate::pg::spi::{self, Access};
use crate::pg::{process, shared, wal};
use crate::workers::health;

/// A sidecar that restarts, or a session that begins anew, is back within this.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

/// Each table's outcome. The sidecar bounds its own waits, so only its silence needs a limit here.
pub fn compact(tables: Vec<TableId>) -> BTreeMap<TableId, Outcome> {
    if tables.is_empty() {
        return BTreeMap::new();
    }
    wait::refuse_to_wait_for_ourselves(&spi::call("_config", Access::Read, &()), "compact");
    let mut request =
        Request { tables, epoch: shared::read(process::database()).epoch, until: wal::flush_all() };
    let (mut outcomes, mut heard_at) = (BTreeMap::new(), Instant::now());
    while let Err(problem) = converse(&mut request, &mut outcomes, &mut heard_at) {
        if heard_at.elapsed() >= SILENCE_LIMIT {
            let problem = health::live().problem.unwrap_or(problem);
            outcomes.extend(request.tables.iter().map(|&id| (id, problem.clone().into())));
            break;
        }
        process::sleep(RECONNECT_PAUSE);
    }
    outcomes
}

/// Moves tables from the request to `outcomes` as they end.
fn converse(
    request: &mut Request,
    outcomes: &mut BTreeMap<TableId, Outcome>,
    heard_at: &mut Instant,
) -> Result<(), Problem> {
    let mut client = Client::open(Role::Compact, SILENCE_LIMIT)?;
    client.send(request, &[])?;
    while !request.tables.is_empty() {
        process::wake(shared::read(process::database()).decoder);
        if let Reply::Ended(id, outcome) = client.hear_within(SILENCE_LIMIT)? {
            request.tables.retain(|&waiting| waiting != id);
            outcomes.insert(id, outcome);
        }
        *heard_at = Instant::now();
    }
    Ok(())
}
