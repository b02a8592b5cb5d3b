//! `bq_cdc.wait_for_sync`'s part for sources without WAL: only a read that begins after the call
//! can have all that was committed before it.

use std::time::Duration;

use bq_cdc_protocol::intent::TableIntent;
use bq_cdc_protocol::message::Role;
use bq_cdc_protocol::poll::Demand;

use crate::ipc::client::Client;
use crate::pg::{process, shared};

const SEND_LIMIT: Duration = Duration::from_secs(1);

pub struct Reads {
    pub demand: Demand,
    /// The sidecar's session that has been told. Its successor knows nothing of it.
    told: u64,
}

impl Reads {
    pub fn after_now(tables: &[TableIntent]) -> Self {
        let tables = tables.iter().filter(|table| table.polling.is_some()).map(|table| table.id).collect();
        Self { demand: Demand { tables, since: process::now(), until: None }, told: 0 }
    }

    /// Has the sidecar begin them, unless it has been told already.
    pub fn request(&mut self) {
        let session = shared::read(process::database()).session;
        if !self.demand.tables.is_empty() && ![0, self.told].contains(&session) {
            let sent =
                Client::open(Role::Poll, SEND_LIMIT).and_then(|mut client| client.send(&self.demand, &[]));
            self.told = if sent.is_ok() { session } else { 0 };
        }
    }
}
