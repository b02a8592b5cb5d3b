//! Reads a copier's frames within the memory budget, and keeps their memory until BigQuery has the rows.

use std::collections::VecDeque;

use bq_cdc_core::failure::Failure;
use bq_cdc_protocol::rows::Reader;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;

use crate::sink::Target;
use crate::sink::writer::{Writer, drive, next_answer};
use crate::support::budget::Memory;
use crate::support::link::{Link, LinkError};

/// A message and its rows.
pub type Received<M> = Result<(M, Bytes), LinkError>;

pub struct Intake<'a, M> {
    target: &'a Target,
    /// A frame that waits for memory. It keeps its place in the queue between two calls.
    waiting: Option<BoxFuture<'static, (M, Bytes, Memory)>>,
    /// For the rows that are not sent yet, and their bytes.
    unsent: (Vec<Memory>, usize),
    /// To give back once so many requests are acknowledged.
    sent: VecDeque<(u64, Vec<Memory>)>,
}

impl<'a, M: DeserializeOwned + Send + 'static> Intake<'a, M> {
    pub fn new(target: &'a Target) -> Self {
        Self { target, waiting: None, unsent: (Vec::new(), 0), sent: VecDeque::new() }
    }

    /// Cancel-safe.
    pub async fn receive(&mut self, link: &mut Link) -> Received<M> {
        let waiting = match &mut self.waiting {
            Some(waiting) => waiting,
            empty => {
                let (message, entries) = link.receive::<M>().await?;
                if entries.is_empty() {
                    return Ok((message, entries));
                }
                let (budget, mut reader) = (self.target.sink.services.budget.clone(), Reader(&entries));
                let rows = std::iter::from_fn(|| reader.entry().ok()?).count();
                let reserve = async move {
                    let memory = budget.for_copy(entries.len(), rows).await;
                    (message, entries, memory)
                };
                empty.insert(reserve.boxed())
            }
        };
        let (message, entries, memory) = waiting.await;
        self.waiting = None;
        self.unsent.0.push(memory);
        self.unsent.1 += entries.len();
        Ok((message, entries))
    }

    /// Keeps the writer going until the next message comes. While it has no room, rows gather.
    /// `None` if the future that `stop` makes ends first. It is made anew after each of BigQuery's answers.
    pub async fn next<F: Future>(
        &mut self,
        link: &mut Link,
        writer: &mut Writer,
        mut stop: impl FnMut() -> F,
    ) -> Result<Option<Received<M>>, Failure> {
        loop {
            if writer.has_room() {
                self.send(writer).await?;
            }
            let acknowledged = writer.acknowledged();
            while self.sent.pop_front_if(|(requests, _)| *requests <= acknowledged).is_some() {}
            let wants_more = self.unsent.1 < writer.round_bytes();
            tokio::select! {
                biased;
                _ = stop() => return Ok(None),
                answered = next_answer(Some(writer)) => answered?,
                received = self.receive(link), if wants_more => return Ok(Some(received)),
            }
        }
    }

    /// Sends the rows that were pushed.
    pub async fn send(&mut self, writer: &mut Writer) -> Result<(), Failure> {
        drive(self.target, writer, Writer::poll_send).await?;
        if let (memory, 1..) = std::mem::take(&mut self.unsent) {
            self.sent.push_back((writer.submitted(), memory));
        }
        Ok(())
    }
}
