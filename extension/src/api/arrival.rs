//! `bq_cdc.wait_for_sync`'s part for chosen tables. Postgres knows only how far the slowest table is, so it asks the sidecar.

use std::time::{Duration, Instant};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::Role;
use bq_cdc_protocol::poll::Demand;
use bq_cdc_protocol::position::Lsn;

use crate::ipc::client::Client;
use crate::pg::{process, shared};

const SEND_LIMIT: Duration = Duration::from_secs(1);

pub struct Arrival {
    demand: Demand,
    client: Option<Client>,
    has_come: bool,
}

impl Arrival {
    /// Of the commits before `target`, in these tables that are followed in the WAL.
    pub fn new(tables: Vec<TableId>, target: Lsn) -> Self {
        Self { demand: Demand { tables, since: 0, until: Some(target) }, client: None, has_come: false }
    }

    pub fn is_of(&self, tables: &[TableId]) -> bool {
        self.demand.tables == tables
    }

    /// It does not wait. A sidecar that cannot be asked is asked again at the next call.
    pub fn has_come(&mut self) -> bool {
        if !self.has_come && self.client.is_none() && shared::read(process::database()).session != 0 {
            let ask = |mut client: Client| client.send(&self.demand, &[]).map(|()| client);
            self.client = Client::open(Role::Poll, SEND_LIMIT).and_then(ask).ok();
        }
        if let Some(mut client) = self.client.take() {
            client.deadline = Instant::now();
            match client.receive::<()>() {
                Ok(None) => self.client = Some(client),
                answer => self.has_come = answer.is_ok(),
            }
        }
        self.has_come
    }
}
