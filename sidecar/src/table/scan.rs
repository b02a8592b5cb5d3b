//! The conversation with a copier: has a scope read, and writes its rows within the table's share of the memory.

use std::collections::VecDeque;
use std::sync::Arc;

use bq_cdc_core::failure::Failure;
use bq_cdc_core::scan::{self, Part, Receiver, Setback};
use bq_cdc_core::scheduler::{Memory, cost};
use bq_cdc_protocol::rows::Reader;
use bq_cdc_protocol::scan::{Began, Order, Reached, Scope};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;

use crate::sink::writer::{Writer, drive, next_answer};
use crate::sink::{Appends, Target};
use crate::support::link::{Link, LinkError};

impl From<LinkError> for Setback {
    fn from(error: LinkError) -> Self {
        match error {
            LinkError::Closed => Setback::Interrupted,
            LinkError::Frame(error) => error.into(),
        }
    }
}

/// `order` is, or holds, an [`Order::Begin`].
pub async fn begin(link: &mut Link, order: &impl Serialize) -> Result<Began, Setback> {
    link.send(order).await?;
    scan::began(link.receive().await?.0)
}

/// Cancel-safe.
pub async fn next_part(link: &mut Link) -> Result<Part, Setback> {
    let (answer, entries) = link.receive().await?;
    Part::of(answer, entries)
}

/// One scope that is being read.
pub struct Scan<'a> {
    target: &'a Target,
    link: &'a mut Link,
    /// Rows that wait for memory. They keep their place between two calls.
    waiting: Option<BoxFuture<'static, (Bytes, Memory)>>,
    /// For the rows that are not sent yet, and their bytes.
    unsent: (Vec<Memory>, usize),
    /// To give back once so many requests are acknowledged.
    sent: VecDeque<(u64, Vec<Memory>)>,
}

impl<'a> Scan<'a> {
    pub async fn open(target: &'a Target, link: &'a mut Link, scope: Scope) -> Result<Self, Setback> {
        link.send(&Order::Read(scope)).await?;
        Ok(Self { target, link, waiting: None, unsent: (Vec::new(), 0), sent: VecDeque::new() })
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Part, Setback> {
        let waiting = match &mut self.waiting {
            Some(waiting) => waiting,
            empty => {
                let entries = match next_part(self.link).await? {
                    Part::Rows(entries) if !entries.is_empty() => entries,
                    other => return Ok(other),
                };
                let mut reader = Reader(&entries);
                let bytes = cost(entries.len(), std::iter::from_fn(|| reader.entry().ok()?).count());
                let memory = Arc::clone(&self.target.sink.table.copy_memory).take(bytes);
                empty.insert(memory.map(|memory| (entries, memory)).boxed())
            }
        };
        let (entries, memory) = waiting.await;
        self.waiting = None;
        self.unsent.0.push(memory);
        self.unsent.1 += entries.len();
        Ok(Part::Rows(entries))
    }

    /// Sends all the rows from `first` on, and has `watch` see them before. It ends early with what the future
    /// that `stop` makes gives. That is made anew after each part, and after each of BigQuery's answers.
    pub async fn write<R: Receiver<Appends>, F: Future<Output = Setback>>(
        &mut self,
        receiver: &mut R,
        mut first: Option<Part>,
        watch: impl Fn(&Bytes),
        mut stop: impl FnMut() -> F,
    ) -> Result<Result<Reached, Setback>, Failure> {
        let ending = loop {
            let part = match first.take() {
                Some(part) => Ok(part),
                None => self.next_beside(receiver.lanes(), &mut stop).await?,
            };
            match part {
                Ok(Part::Rows(entries)) => {
                    watch(&entries);
                    receiver.receive(entries);
                }
                Ok(Part::End(reached)) => break Ok(reached),
                Err(setback) => break Err(setback),
            }
            if let Err(reason) = drive(self.target, receiver, R::poll_read).await? {
                break Err(Setback::Void(reason));
            }
        };
        self.send(receiver.lanes()).await?;
        Ok(ending)
    }

    /// Keeps the writer going until the next part comes. While it has no room, rows gather.
    async fn next_beside<F: Future<Output = Setback>>(
        &mut self,
        writer: &mut Writer,
        mut stop: impl FnMut() -> F,
    ) -> Result<Result<Part, Setback>, Failure> {
        loop {
            if writer.has_room() {
                self.send(writer).await?;
            }
            let acknowledged = writer.acknowledged();
            while self.sent.pop_front_if(|(requests, _)| *requests <= acknowledged).is_some() {}
            let wants_more = self.unsent.1 < writer.round_bytes();
            tokio::select! {
                biased;
                setback = stop() => return Ok(Err(setback)),
                answered = next_answer(Some(writer)) => answered?,
                part = self.next(), if wants_more => return Ok(part),
            }
        }
    }

    /// Sends the rows that were pushed.
    async fn send(&mut self, writer: &mut Writer) -> Result<(), Failure> {
        drive(self.target, writer, Writer::poll_send).await?;
        if let (memory, 1..) = std::mem::take(&mut self.unsent) {
            self.sent.push_back((writer.submitted(), memory));
        }
        Ok(())
    }
}
