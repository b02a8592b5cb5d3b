//! The connection to the sidecar, and the timeout, which says what it was waiting for.

use std::time::{Duration, Instant};

use bq_cdc_protocol::message::{Problem, Role};
use bq_cdc_protocol::scan::Answer;
use bq_cdc_protocol::verify::Order;
use serde::Serialize;

use super::refusal;
use crate::ipc::client::Client;
use crate::pg::relation::Lock;
use crate::pg::{catalog, process, shared};
use crate::source::refusal::Refusal;
use crate::workers::health;

/// The workers of a database that has just been set up take a moment to connect.
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
const LOCKED_SEND_LIMIT: Duration = Duration::from_secs(5);
/// A wait that lasts this long is announced.
const NOTICE_AFTER: Duration = Duration::from_secs(5);

pub fn void() -> Answer {
    Answer::Void("It was altered, rewritten or truncated.".into())
}

pub fn reading() -> Problem {
    Problem::new("the table to be read", "Give a longer timeout.")
}

pub struct Connection {
    client: Client,
    deadline: Instant,
    awaited: Problem,
    /// `None` once the wait has been announced.
    since: Option<Instant>,
}

impl Connection {
    pub fn open(deadline: Instant) -> Result<Self, Refusal> {
        let (started, entry) = (Instant::now(), || shared::read(process::database()));
        while entry().session == 0 {
            if started.elapsed() > CONNECT_LIMIT || Instant::now() > deadline {
                let idle =
                    || Problem::new("the sidecar is not connected", "Run: SELECT * FROM bq_cdc.check();");
                return Err(refusal(health::live().problem.unwrap_or_else(idle)));
            }
            process::sleep(Duration::from_millis(20));
        }
        let client = Client::open(Role::Verify, deadline.saturating_duration_since(Instant::now()));
        let awaited = Problem::new("the sidecar", "See the sidecar's log.");
        Ok(Self { client: client.map_err(refusal)?, deadline, awaited, since: None })
    }

    pub fn is_cut_off(&self) -> bool {
        self.client.is_cut_off
    }

    /// Fails once the time is up.
    pub fn wait_for(&mut self, awaited: Problem) -> Result<(), Refusal> {
        if self.awaited != awaited {
            (self.awaited, self.since) = (awaited, Some(Instant::now()));
        } else if self.since.take_if(|since| since.elapsed() > NOTICE_AFTER).is_some() {
            pgrx::notice!("waiting for {}", self.awaited.message);
        }
        if Instant::now() < self.deadline { Ok(()) } else { Err(self.timed_out()) }
    }

    fn timed_out(&self) -> Refusal {
        let Problem { message, hint } = &self.awaited;
        refusal(Problem::new(format!("the timeout passed while waiting for {message}"), hint))
    }

    pub fn send(&mut self, message: &impl Serialize, payload: &[u8]) -> Result<(), Refusal> {
        let sent = self.client.send(message, payload);
        sent.map_err(
            |problem| if Instant::now() < self.deadline { refusal(problem) } else { self.timed_out() },
        )
    }

    /// Sends under a lock, which a hung sidecar must not make last.
    pub fn send_promptly(&mut self, message: &impl Serialize, payload: &[u8]) -> Result<(), Refusal> {
        self.client.deadline = self.deadline.min(Instant::now() + LOCKED_SEND_LIMIT);
        let sent = self.send(message, payload);
        self.client.deadline = self.deadline;
        sent
    }

    /// Locks all the relations, or none while it waits.
    pub fn lock(&mut self, relations: impl Fn() -> Vec<u32>) -> Result<Vec<Lock>, Refusal> {
        loop {
            if let Some(locks) = relations().into_iter().map(Lock::attempt).collect() {
                catalog::refresh();
                return Ok(locks);
            }
            self.wait_for_lock()?;
        }
    }

    /// Pauses before another try at a lock.
    pub fn wait_for_lock(&mut self) -> Result<(), Refusal> {
        self.wait_for(Problem::new("a lock on the table", "Find who holds it in pg_locks."))?;
        process::sleep(Duration::from_millis(10));
        Ok(())
    }

    pub fn receive(&mut self) -> Result<Order, Refusal> {
        self.client.receive().map_err(refusal)?.ok_or_else(|| self.timed_out())
    }
}
