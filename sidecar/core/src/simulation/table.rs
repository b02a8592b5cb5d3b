//! A table's task and its copiers: carries the machines' actions out against the models.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bq_cdc_protocol::position::Ctid;
use bq_cdc_protocol::rows::{self, EntryWriter, Note};
use bq_cdc_protocol::scan::{Began, Reached, Scope};
use bytes::Bytes;

use super::bigquery::Client;
use super::postgres::{self, Postgres};
use super::runtime::{Handle, Runtime, pause, until};
use crate::delivery::{self, Action, Changes, Connection, Delivery, Next, Streams, Writer, Writes};
use crate::failure::{Failure, Pending, Probe};
use crate::lanes::Allowance;
use crate::objects::{self, Call, Objects, views};
use crate::scan::{Assignment, Copier, Copy, Instruction, RangeCopy, Receiver, Setback, Work};
use crate::scheduler::{Feed, Item, Orders, Table};
use crate::state::Job;

pub const WATCH_EVERY: Duration = Duration::from_secs(6);

/// What the tasks of one session share.
pub struct Host {
    pub runtime: Rc<Runtime>,
    pub postgres: Rc<RefCell<Postgres>>,
    pub client: Client,
    pub lanes: Arc<Allowance>,
}

/// What one attempt has in BigQuery.
struct Target {
    host: Rc<Host>,
    table: Arc<Table>,
    streams: Arc<Streams<Client>>,
    objects: RefCell<Objects>,
    /// The task and its jobs take turns at the objects.
    is_busy: Cell<bool>,
}

struct Turn<'a>(&'a Cell<bool>);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.set(false);
    }
}

type Finished = Rc<RefCell<Vec<(Option<Copier<()>>, Job, Result<Result<(), Setback>, Failure>)>>>;

pub async fn run(host: Rc<Host>, table: Arc<Table>, feed: Option<Feed>) {
    let runtime = &host.runtime;
    let mut delivery = Delivery::new(&table, feed, runtime.now());
    loop {
        match delivery.poll(runtime.now()) {
            Next::End => return,
            Next::Wait(end) => {
                until(|| delivery.is_interrupted() || end.is_some_and(|end| end <= runtime.now())).await
            }
            Next::Prepare { .. } => {
                let target = Rc::new(Target {
                    host: Rc::clone(&host),
                    table: Arc::clone(&table),
                    streams: Streams::new(host.client.clone(), &host.lanes),
                    objects: RefCell::new(Objects::new(&table, Vec::new())),
                    is_busy: Cell::new(false),
                });
                let Some(prepared) = unless(|| delivery.is_interrupted(), target.prepare(&delivery)).await
                else {
                    continue;
                };
                let outcome = match prepared {
                    Ok(changes) => {
                        target.work(changes, delivery.orders(), delivery.handle_prepared(runtime.now())).await
                    }
                    Err(failure) => Err(failure),
                };
                runtime.drop_ended();
                delivery.handle_ended(outcome, runtime.now());
            }
        }
        pause().await;
    }
}

async fn unless<T>(stops: impl Fn() -> bool, work: impl Future<Output = T>) -> Option<T> {
    let mut work = std::pin::pin!(work);
    std::future::poll_fn(|context| {
        if stops() { std::task::Poll::Ready(None) } else { work.as_mut().poll(context).map(Some) }
    })
    .await
}

impl Target {
    async fn prepare(&self, delivery: &Delivery) -> Result<Changes<Client>, Failure> {
        self.drive_objects(Objects::inspect).await?;
        if let Some(probe) = delivery.probe() {
            self.probe(probe).await?;
        }
        let mut changes = Changes::new(&self.table, &self.streams, delivery.orders());
        self.drive(&mut changes, Changes::poll_open).await?;
        Ok(changes)
    }

    async fn probe(&self, probe: &Probe) -> Result<(), Failure> {
        self.host.runtime.count("probes");
        let Some(append) = &probe.append else {
            return probe.judge(self.host.client.create_stream(&probe.table).await.map(drop));
        };
        let mut line = self.host.client.open(&probe.table, Some(&append.stream));
        line.send(append.offset, append.rows.clone());
        until(|| !line.answers.borrow().is_empty()).await;
        probe.judge(line.answers.take().remove(0).expect("it has come").flatten())
    }

    async fn work(
        self: &Rc<Self>,
        mut changes: Changes<Client>,
        orders: Orders,
        feed: Feed,
    ) -> Result<(), Failure> {
        let (runtime, table) = (&self.host.runtime, &self.table);
        let (mut copy, mut jobs, finished) =
            (Copy::new(table, orders, runtime.now()), Vec::new(), Finished::default());
        let mut watched_at = runtime.now();
        loop {
            self.drive(&mut changes, |changes, now| changes.poll(&feed, now)).await?;
            while let Some(instruction) = copy.poll(runtime.now()) {
                self.follow(instruction, &mut copy, &mut jobs, &finished).await?;
            }
            pause().await;
            changes.writer().map_or(Ok(()), |writer| self.take_answer(writer))?;
            for (copier, job, ending) in finished.take() {
                jobs.retain(|(running, _)| *running != job);
                copy.handle_job(copier, job, ending?, runtime.now());
            }
            if self.is_copier_due(jobs.len()) {
                copy.handle_copier(Copier { link: (), export: None });
            }
            if runtime.now().since(watched_at) > WATCH_EVERY {
                watched_at = runtime.now();
                self.watch().await?;
            }
            if let Some(item) = changes.has_room().then(|| feed.try_next()).flatten() {
                let watch = |item: &Item| match item {
                    Item::Following => copy.handle_following(),
                    Item::Joined(_) => runtime.count("tables that joined the decoder midway"),
                    Item::Segment(_) | Item::End => {}
                };
                if !changes.gather(item, &feed, watch)? {
                    break;
                }
            }
        }
        until(|| finished.borrow().len() == jobs.len()).await;
        self.drive(&mut changes, |changes, now| changes.poll_finish(&feed, now)).await
    }

    fn is_copier_due(&self, running: usize) -> bool {
        let postgres = self.host.postgres.borrow();
        postgres.wanted_copiers.iter().any(|&(id, wanted)| id == self.table.id && wanted > running)
            && postgres.listed().any(|entry| entry.intent.id == self.table.id && entry.is_live())
            && self.host.runtime.one_in(2)
    }

    async fn watch(&self) -> Result<(), Failure> {
        let names = self.objects.borrow().existing();
        for name in names {
            if let Ok(found) = self.host.client.get(&self.table.object(&name)).await
                && !self.is_busy.get()
            {
                self.objects.borrow_mut().handle_watched(&name, found)?;
            }
        }
        Ok(())
    }

    async fn follow(
        self: &Rc<Self>,
        instruction: Instruction<()>,
        copy: &mut Copy<()>,
        jobs: &mut Vec<(Job, Handle)>,
        finished: &Finished,
    ) -> Result<(), Failure> {
        let runtime = &self.host.runtime;
        match instruction {
            Instruction::AbortJobs => {
                jobs.clear();
                runtime.drop_ended();
                finished.take();
            }
            Instruction::Begin(copier, _) => {
                pause().await;
                let began = self.begin();
                pause().await;
                copy.handle_began(copier, began, runtime.now());
            }
            Instruction::InspectGeneration => {
                self.objects.borrow_mut().forget(&self.table.choices.bq_name);
                copy.handle_generation(self.drive_objects(|objects| objects.seen_generation()).await?);
            }
            Instruction::Reconcile => self.drive_objects(Objects::reconcile).await?,
            Instruction::Run(copier, assignment) => {
                let (target, finished, job) = (Rc::clone(self), Rc::clone(finished), assignment.job);
                let work = async move {
                    let ending = target.copy(&assignment).await;
                    finished.borrow_mut().push((copier, job, ending));
                };
                jobs.push((job, runtime.spawn(work)));
            }
            Instruction::HangUp => self.streams.hang_up(),
            Instruction::Dismiss(_) | Instruction::Keepalive => {}
        }
        Ok(())
    }

    /// `None` once it has been removed, and so its copiers have left.
    fn relation(&self) -> Option<usize> {
        let postgres = self.host.postgres.borrow();
        postgres
            .listed()
            .find(|entry| entry.intent.id == self.table.id && entry.is_live())
            .map(|entry| entry.relation)
    }

    fn begin(&self) -> Result<Began, Setback> {
        self.relation().ok_or(Setback::Interrupted)?;
        Ok(self.host.postgres.borrow().begin_copy(self.table.choices.mode))
    }

    /// A copier's answers.
    fn read(&self, scope: &Scope) -> Result<(Bytes, Reached), Setback> {
        let (postgres, runtime) = (self.host.postgres.borrow(), &self.host.runtime);
        let relation =
            self.relation().filter(|_| !runtime.strikes("copiers lost", 15)).ok_or(Setback::Interrupted)?;
        if runtime.strikes("snapshots lost", 40) {
            return Err(Setback::Void("Its snapshot was lost.".into()));
        }
        let Scope::Blocks { after, end, under, .. } = scope else { unreachable!("no table is polled") };
        let end_lsn = under.as_ref().map_or(postgres.end(), |export| export.snapshot.wal_end);
        let mut entries = EntryWriter::default();
        entries.note(0, &Note::Schema(postgres::schema())).expect("it is small");
        for (key, value) in postgres.rows(relation, postgres::number(end_lsn)) {
            let ctid = Ctid::new(key as u32, 1);
            if ctid > *after && ctid.block() < *end {
                postgres::write_row(&mut entries, (rows::Action::Insert, key, value), ctid.0);
            }
        }
        Ok((Bytes::copy_from_slice(entries.bytes()), Reached { end_lsn, highest: None }))
    }

    async fn copy(&self, assignment: &Assignment) -> Result<Result<(), Setback>, Failure> {
        let Some(Work::Range(mut range)) = assignment.open(&self.streams, self.host.runtime.now())? else {
            return Ok(Err(Setback::Interrupted));
        };
        self.drive(&mut range, RangeCopy::poll_open).await?;
        pause().await;
        let read = assignment.scope().map(|scope| self.read(&scope)).transpose();
        if let Ok(Some((entries, reached))) = &read {
            range.receive(entries.clone());
            self.drive(&mut range, RangeCopy::poll_read).await?.expect("no schema changes");
            self.drive(range.lanes(), Writer::poll_send).await?;
            assignment.handle_end(*reached);
        }
        self.drive(range.lanes(), |writer, now| writer.poll_finish(read.is_ok(), now)).await?;
        Ok(read.map(drop))
    }

    fn take_answer(&self, writer: &mut Writer<Client>) -> Result<(), Failure> {
        let now = self.host.runtime.now();
        let answer = writer
            .connections()
            .find_map(|(lane, line)| Some((lane, line.answers.borrow_mut().pop_front()?)));
        match answer {
            Some((lane, answer)) => writer.handle_answer(lane, answer, now),
            None => writer.handle_timeout(now),
        }
    }

    async fn drive<M: Writes<Client>, T>(
        &self,
        machine: &mut M,
        mut poll: impl FnMut(&mut M, crate::time::Time) -> delivery::Step<T>,
    ) -> Result<T, Failure> {
        loop {
            match poll(machine, self.host.runtime.now()) {
                Ok(result) => return Ok(result),
                Err(Pending::Failed(failure)) => return Err(failure),
                Err(Pending::Action(action)) => self.perform(machine.writer(), action).await?,
            }
        }
    }

    async fn perform(&self, writer: Option<&mut Writer<Client>>, action: Action) -> Result<(), Failure> {
        let (Host { runtime, client, .. }, table) = (&*self.host, &self.table);
        match (action, writer) {
            (Action::Store(ticket), _) => until(|| table.is_stored(ticket)).await,
            (Action::Reconcile, _) => self.drive_objects(Objects::reconcile).await?,
            (Action::RenewEpoch, _) => {
                let mut is_raised = false;
                self.objects.borrow_mut().forget(&table.choices.bq_name);
                self.drive_objects(|objects| objects.renew_epoch(&mut is_raised)).await?;
            }
            (Action::Retire(streams), _) => {
                runtime.count("idle streams retired");
                let ticket = table.unstored();
                until(|| ticket.is_none_or(|ticket| table.is_stored(ticket))).await;
                for stream in streams {
                    let _ = client.finalize(&stream).await;
                }
            }
            (Action::Await, Some(writer)) => {
                pause().await;
                self.take_answer(writer)?;
            }
            (Action::Plan(schema, upcoming), Some(writer)) => {
                writer.handle_plan(self.drive_objects(|objects| objects.plan(&schema, &upcoming)).await?);
            }
            (Action::Grow(share), Some(writer)) => writer.handle_growth(share.take_growth().await),
            (Action::Encode(encodings), Some(writer)) => {
                pause().await;
                encodings
                    .into_iter()
                    .try_for_each(|encoding| writer.handle_encoded(encoding.run(0), runtime.now()))?;
            }
            (Action::CreateStreams(name, count), Some(writer)) => {
                let mut streams = Vec::new();
                for _ in 0..count {
                    streams.push(client.create_stream(&name).await);
                }
                if streams.iter().any(Result::is_ok)
                    && let Ok(found) = client.get(&name).await
                {
                    until(|| !self.is_busy.get()).await;
                    self.objects.borrow_mut().handle_watched(&name.table, found)?;
                }
                streams
                    .into_iter()
                    .try_for_each(|stream| writer.handle_stream(&name, stream, runtime.now()))?;
            }
            (Action::Recover(recoveries), Some(writer)) => {
                for recovery in recoveries {
                    writer.handle_recovered(&recovery, client.finalize(&recovery.stream).await)?;
                }
            }
            (_, None) => unreachable!("a machine that needs a writer has one"),
        }
        Ok(())
    }

    async fn drive_objects<T>(
        &self,
        mut poll: impl FnMut(&mut Objects) -> objects::Step<T>,
    ) -> Result<T, Failure> {
        until(|| !self.is_busy.replace(true)).await;
        let (_turn, client) = (Turn(&self.is_busy), &self.host.client);
        loop {
            let step = poll(&mut self.objects.borrow_mut());
            let call = match step {
                Ok(result) => {
                    if self.objects.borrow_mut().take_views().is_some() {
                        views::report(&self.table, None);
                    }
                    return Ok(result);
                }
                Err(Pending::Failed(failure)) => return Err(failure),
                Err(Pending::Action(call)) => call,
            };
            let (written, read) = match &call {
                Call::Store(ticket) => {
                    until(|| self.table.is_stored(*ticket)).await;
                    continue;
                }
                Call::Get(name) => (Ok(()), Some((name, client.get(name).await?))),
                Call::Insert(name, object) => (client.insert(name, object).await, None),
                Call::Patch(name, patch) => (client.patch(name, patch).await, None),
                Call::Delete(name) => (Ok(client.delete(name).await?), Some((name, None))),
                Call::CreateDataset => continue,
                Call::GetPolicies(name) => {
                    self.objects.borrow_mut().handle_policies(name, Vec::new());
                    continue;
                }
                Call::GetGrants(name) => {
                    self.objects.borrow_mut().handle_grants(name, Default::default());
                    continue;
                }
                Call::GetDataset | Call::PutPolicy(..) | Call::DeletePolicy(..) | Call::SetGrants(..) => {
                    unreachable!("the model has no expiry, policy or grant")
                }
            };
            match read {
                Some((name, object)) => self.objects.borrow_mut().handle_read(name.clone(), object),
                None => self.objects.borrow_mut().handle_written(&call, written)?,
            }
        }
    }
}
