//! A user's session in conversation with the sidecar. Every wait can be cancelled, and ends at a deadline.

use std::time::{Duration, Instant};

use bq_cdc_protocol::message::{Problem, Role};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::ipc::link::{Link, LinkError};
use crate::pg::{process, shared};

/// A sidecar that is well greets at once.
const GREETING_LIMIT: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_secs(1);

/// Dropping it hangs up, which is how the sidecar learns of an error or a cancel.
pub struct Client {
    link: Link,
    pub deadline: Instant,
    /// The sidecar has hung up, as it does when the recorder's session begins anew.
    pub is_cut_off: bool,
}

impl Client {
    /// `limit` bounds the whole conversation.
    pub fn open(role: Role, limit: Duration) -> Result<Self, Problem> {
        let (started, session) = (Instant::now(), shared::read(process::database()).session);
        let link = Link::join(session, role, || started.elapsed() < GREETING_LIMIT);
        Ok(Self {
            link: link.map_err(|error| error.problem())?,
            deadline: started + limit,
            is_cut_off: false,
        })
    }

    pub fn send(&mut self, message: &impl Serialize, payload: &[u8]) -> Result<(), Problem> {
        self.link
            .send(message, &[payload], || Instant::now() < self.deadline)
            .map_err(|error| self.explain(error))
    }

    fn explain(&mut self, error: LinkError) -> Problem {
        self.is_cut_off = matches!(error, LinkError::Closed);
        error.problem()
    }

    /// The next message, or `None` at the deadline.
    pub fn receive<M: DeserializeOwned>(&mut self) -> Result<Option<M>, Problem> {
        loop {
            let message = self.link.receive().map_err(|error| self.explain(error))?;
            match self.deadline.checked_duration_since(Instant::now()) {
                Some(left) if message.is_none() => self.link.wait(left.min(TICK)),
                _ => return Ok(message),
            }
        }
    }

    /// The next message of a conversation that may last for as long as the sidecar keeps talking.
    pub fn hear_within<M: DeserializeOwned>(&mut self, limit: Duration) -> Result<M, Problem> {
        self.deadline = Instant::now() + limit;
        self.receive()?.ok_or_else(|| LinkError::Silent.problem())
    }

    /// Sends a message and waits for its answer.
    pub fn ask<M: DeserializeOwned>(&mut self, question: &impl Serialize) -> Result<M, Problem> {
        self.send(question, &[])?;
        self.receive()?.ok_or_else(|| LinkError::Silent.problem())
    }
}
