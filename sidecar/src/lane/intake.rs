//! Reads a copier's frames within the memory budget, and keeps their memory until BigQuery has the rows.

use std::collections::VecDeque;
use std::sync::Arc;

use bq_cdc_protocol::rows::Reader;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;

use super::Writer;
use crate::budget::{Budget, Memory};
use crate::encode::Plan;
use crate::failure::Failure;
use crate::link::{Link, LinkError};
use crate::table::Table;

pub struct Intake<M> {
    budget: Budget,
    /// A frame that waits for memory. It keeps its place in the queue between two calls.
    waiting: Option<BoxFuture<'static, (M, Bytes, Memory)>>,
    /// For the rows that are not sent yet, and their bytes.
    unsent: (Vec<Memory>, usize),
    /// To give back once so many requests are acknowledged.
    sent: VecDeque<(u64, Vec<Memory>)>,
}

impl<M: DeserializeOwned + Send + 'static> Intake<M> {
    pub fn new(table: &Table) -> Self {
        let (unsent, sent) = Default::default();
        Self { budget: table.services().budget.clone(), waiting: None, unsent, sent }
    }

    /// The bytes that have been received and not sent.
    pub fn gathered(&self) -> usize {
        self.unsent.1
    }

    /// The next message and its rows. Cancel-safe.
    pub async fn receive(&mut self, link: &mut Link) -> Result<(M, Bytes), LinkError> {
        let waiting = match &mut self.waiting {
            Some(waiting) => waiting,
            empty => {
                let (message, entries) = link.receive::<M>().await?;
                if entries.is_empty() {
                    return Ok((message, entries));
                }
                let (budget, mut reader) = (self.budget.clone(), Reader(&entries));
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

    /// Gives back the memory of what is acknowledged. While the writer has no room, rows gather.
    pub async fn send_if_room(
        &mut self,
        writer: &mut Writer,
        plan: Option<&Arc<Plan>>,
    ) -> Result<(), Failure> {
        if writer.has_room() {
            self.send(writer, plan).await?;
        }
        let (_, acknowledged) = writer.counts();
        while self.sent.pop_front_if(|(requests, _)| *requests <= acknowledged).is_some() {}
        Ok(())
    }

    /// Sends the rows that were pushed. Without a plan there are none.
    pub async fn send(&mut self, writer: &mut Writer, plan: Option<&Arc<Plan>>) -> Result<(), Failure> {
        if let Some(plan) = plan.filter(|_| writer.has_rows()) {
            writer.send(plan).await?;
        }
        if let (memory, 1..) = std::mem::take(&mut self.unsent) {
            self.sent.push_back((writer.counts().0, memory));
        }
        Ok(())
    }
}
