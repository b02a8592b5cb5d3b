//! One session of a sidecar with its database: the recorder, the decoder, the replayer and the errands.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use bq_cdc_bigquery_types::Error;
use bq_cdc_protocol::TableId;
use bq_cdc_protocol::intent::Errand;
use bq_cdc_protocol::message::Segment;
use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::rows::{EntryWriter, Note};
use bytes::Bytes;

use super::postgres::{self, Entry};
use super::runtime::{Handle, Sabotage, pause, until};
use super::table::{self, Host};
use crate::objects::errand::{Sweep, Treatment};
use crate::scheduler::{Budget, Command, Delay, Scheduler, Stream};

pub struct Session {
    host: Rc<Host>,
    pub scheduler: Scheduler,
    wants_replayer: Cell<bool>,
    /// There is no replayer to be had, so the decoder has to start again.
    must_rewind: Cell<bool>,
}

/// Dropping the handles is a crash.
pub fn start(host: Host, budget: &Arc<Budget>) -> (Rc<Session>, [Handle; 3]) {
    let (scheduler, commands) = Scheduler::start(host.postgres.borrow().start(host.runtime.sabotage), budget);
    let session = Rc::new(Session {
        host: Rc::new(host),
        scheduler,
        wants_replayer: Cell::new(false),
        must_rewind: Cell::new(false),
    });
    let runtime = &session.host.runtime;
    let handles = [
        runtime.spawn(Rc::clone(&session).record(commands)),
        runtime.spawn(Rc::clone(&session).run_decoders()),
        runtime.spawn(Rc::clone(&session).run_replayers()),
    ];
    (session, handles)
}

/// Where one decoder has come to.
struct Reading {
    stream: Stream,
    /// For a replayer.
    only: Option<Vec<TableId>>,
    commit: usize,
    ordinal: usize,
    announced: Option<(Vec<TableId>, Vec<TableId>)>,
    /// The tables whose schema it has sent.
    described: Vec<TableId>,
}

impl Session {
    async fn record(self: Rc<Self>, mut commands: Vec<Command>) {
        let (Host { runtime, postgres, client, .. }, scheduler) = (&*self.host, &self.scheduler);
        let mut tasks = BTreeMap::new();
        loop {
            for command in commands.drain(..) {
                match command {
                    Command::Start(table, feed) => drop(
                        tasks.insert(table.id, runtime.spawn(table::run(Rc::clone(&self.host), table, feed))),
                    ),
                    Command::Stop(id) => drop(tasks.remove(&id)),
                    Command::Run(errand) => {
                        drop(tasks.insert(errand.id, runtime.spawn(Rc::clone(&self).run_errand(errand))))
                    }
                }
            }
            runtime.drop_ended();
            pause().await;
            if !scheduler.has_applied(postgres.borrow().epoch) {
                commands = scheduler.apply(postgres.borrow().intent(runtime.sabotage));
            } else if scheduler.report_due(runtime.now()).is_some_and(|due| due <= runtime.now()) {
                let report = scheduler.take_report(runtime.now());
                self.wants_replayer.set(report.wants_replayer);
                if runtime.sabotage == Sabotage::ConfirmBeforeStoring {
                    scheduler.handle_stored(runtime.now());
                }
                // Now and then the commit takes long.
                for _ in 0..if runtime.strikes("slow commits", 30) { 30 } else { 1 } {
                    pause().await;
                }
                if let Err(fault) = postgres.borrow_mut().record(report, runtime) {
                    client.bigquery.violation.borrow_mut().get_or_insert(fault);
                }
                pause().await;
                scheduler.handle_stored(runtime.now());
            }
        }
    }

    async fn run_errand(self: Rc<Self>, errand: Errand) {
        let sweep = Sweep { errand: &errand, server: &self.scheduler.server().owner, has_heir: false };
        for _ in 0..2 {
            while self.sweep(&sweep).await.is_err() {}
        }
        self.scheduler.handle_done(errand.id);
    }

    async fn sweep(&self, sweep: &Sweep<'_>) -> Result<(), Error> {
        let client = &self.host.client;
        for name in sweep.names(client.list(&sweep.errand.dataset).await?.iter().map(String::as_str)) {
            match client.get(&name).await?.map(|object| sweep.judge_object(&object)) {
                Some(Treatment::Delete) => client.delete(&name).await?,
                Some(Treatment::Relabel(patch)) => {
                    self.scheduler.end_departures(sweep.errand).await;
                    client.patch(&name, &patch).await?;
                }
                Some(Treatment::Spare) => self.host.runtime.count("objects spared"),
                Some(Treatment::Nothing) | None => {}
            }
        }
        Ok(())
    }

    async fn run_decoders(self: Rc<Self>) {
        loop {
            pause().await;
            let start = self.host.postgres.borrow().confirmed;
            self.decode(Stream::Decoder, start, None, || self.must_rewind.take()).await;
        }
    }

    async fn run_replayers(self: Rc<Self>) {
        loop {
            until(|| self.wants_replayer.take()).await;
            if self.host.runtime.strikes("replays without a replayer", 6) {
                self.must_rewind.set(true);
            } else if let Some(replay) = self.scheduler.begin_replay() {
                self.host.runtime.count("replays");
                self.decode(Stream::Replayer, replay.start, Some(replay.tables), || {
                    self.scheduler.is_replay_over()
                })
                .await;
            }
        }
    }

    async fn decode(
        &self,
        stream: Stream,
        start: Lsn,
        only: Option<Vec<TableId>>,
        is_over: impl Fn() -> bool,
    ) {
        let (runtime, scheduler, mut delay) = (&self.host.runtime, &self.scheduler, Delay::new(stream));
        let mut reading = Reading {
            stream,
            only,
            commit: postgres::number(start),
            ordinal: 0,
            announced: None,
            described: Vec::new(),
        };
        let mut sent = None;
        'frames: while !is_over() && !runtime.strikes("decoders lost", 600) {
            let (epoch, end) = { (self.host.postgres.borrow().epoch, self.host.postgres.borrow().wal.len()) };
            if sent.replace((epoch, reading.commit)) == Some((epoch, end)) {
                let since = runtime.now();
                pause().await;
                delay.handle_idle(runtime.now().since(since));
                continue;
            }
            let segments = self.next_frame(&mut reading);
            pause().await;
            until(|| scheduler.has_applied(epoch)).await;
            for (segment, entries) in segments {
                while !scheduler.offer_segment(&mut delay, &segment, || entries.clone()).expect("it is small")
                {
                    let since = runtime.now();
                    pause().await;
                    runtime.count("waits for memory");
                    if is_over() {
                        break 'frames;
                    } else if runtime.sabotage != Sabotage::NeverShed {
                        scheduler.handle_waited(&mut delay, &segment, runtime.now().since(since));
                    }
                }
            }
            scheduler.handle_decoded(stream, postgres::lsn(reading.commit));
        }
        scheduler.handle_disconnected(stream);
    }

    /// A frame can end in the middle of a transaction. It ends before a change of the tables that are followed.
    fn next_frame(&self, reading: &mut Reading) -> Vec<(Segment, Bytes)> {
        let postgres = self.host.postgres.borrow();
        let is_wanted =
            |entry: &&Entry| reading.only.as_ref().is_none_or(|only| only.contains(&entry.intent.id));
        let is_over = |entry: &&Entry| entry.until.is_some_and(|until| until <= reading.commit);
        let (departed, rest): (Vec<_>, Vec<_>) = postgres.listed().filter(is_wanted).partition(is_over);
        let followed: Vec<_> = rest.into_iter().filter(|entry| entry.from < reading.commit).collect();
        let ids = |entries: &[&Entry]| entries.iter().map(|entry| entry.intent.id).collect::<Vec<_>>();
        let following = (ids(&followed), ids(&departed));
        if reading.announced.replace(following.clone()).as_ref() != Some(&following) {
            self.scheduler.handle_following(reading.stream, following.0, following.1);
        }
        let mut frame: BTreeMap<TableId, (Segment, EntryWriter)> = BTreeMap::new();
        for _ in 0..=self.host.runtime.below(6) {
            let Some(changes) = postgres.wal.get(reading.commit) else { break };
            let (commit, ordinal) = (postgres::commit(reading.commit), reading.ordinal as u64);
            let change = changes.get(reading.ordinal);
            reading.ordinal += 1;
            if reading.ordinal >= changes.len() {
                (reading.commit, reading.ordinal) = (reading.commit + 1, 0);
            }
            let Some(&(relation, change)) = change else { break };
            let Some(table) =
                followed.iter().find(|entry| entry.relation == relation).map(|entry| entry.intent.id)
            else {
                continue;
            };
            let (segment, entries) = frame.entry(table).or_default();
            if std::mem::replace(&mut segment.last_commit, commit.lsn) != commit.lsn {
                entries.begin(&commit);
            }
            if !reading.described.contains(&table) {
                reading.described.push(table);
                entries
                    .note(ordinal, &Note::Schema(segment.schema.insert(postgres::schema()).clone()))
                    .expect("it is small");
            }
            match change {
                Some(row) => postgres::write_row(entries, row, ordinal),
                None => entries.truncate(ordinal),
            }
            (segment.table, segment.bytes, segment.rows) =
                (table, entries.bytes().len() as u32, segment.rows + 1);
        }
        frame
            .into_values()
            .map(|(segment, entries)| (segment, Bytes::copy_from_slice(entries.bytes())))
            .collect()
    }
}
