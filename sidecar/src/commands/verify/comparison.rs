//! One call of `bq_cdc.verify`.
//!
//! The table's changes are watched from before the source's snapshot until BigQuery has answered,
//! and BigQuery is asked once it has all that the snapshot has. So each of its rows must be as the
//! snapshot or a watched change has it. The source is read last, which keeps the watch short.
//!
//! A polled source has no stream, and maybe no snapshot. It is read first, and then polled, and the
//! polled rows are its changes. They lack deletes, so a difference counts once it has shown twice.

use std::pin::pin;
use std::sync::Arc;

use bq_cdc_core::verify::digest::{self, Digest};
use bq_cdc_core::verify::remedy;
use bq_cdc_core::verify::replica::Replica;
use bq_cdc_core::verify::sketch::{self, Sketch};
use bq_cdc_core::verify::tap::{Tap, Taps};
use bq_cdc_core::verify::window::{self, ALTERED, Difference, Window};
use bq_cdc_protocol::intent::WriteMode;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::scan::Began;
use bq_cdc_protocol::verify::Verdict;
use futures_util::future::maybe_done;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::call::{Asker, Stop, TICK, attend, failed, unreadable_answer};
use super::readiness::Edition;
use super::{naming, readiness, scan};
use crate::sink::{Sink, watermark};
use crate::support::link::Link;

/// Each can cost a query over the whole table.
const MAX_ATTEMPTS: usize = 6;
const MAX_KEYS: usize = 100;

struct Comparison<'a> {
    sink: &'a Sink,
    asker: Asker<'a>,
    taps: &'a Taps,
    link: &'a mut Link,
    is_polled: bool,
    repairs: bool,
    min_width: usize,
    /// A difference has been seen that `max_staleness` may explain.
    waits_for_apply: bool,
    /// The keys of a polled table that differed in an earlier attempt, in order.
    suspects: Option<Vec<u64>>,
}

/// BigQuery's rows less the source's.
struct Sums {
    sketch: Sketch,
    source_rows: i64,
    bigquery_rows: i64,
    /// The keys of the source's rows that have a value too large to be sent. Each row takes megabytes, so they are few.
    incomplete: Vec<u64>,
}

pub async fn run(asker: Asker<'_>, taps: &Taps, link: &mut Link, repairs: bool) -> Result<Verdict, Stop> {
    let (sink, is_polled) = (asker.sink, asker.sink.table.intent().polling.is_some());
    let mut comparison = Comparison {
        sink,
        asker,
        taps,
        link,
        is_polled,
        repairs,
        min_width: 0,
        waits_for_apply: false,
        suspects: None,
    };
    for _ in 1..MAX_ATTEMPTS {
        match comparison.attempt().await {
            Err(Stop::Again(reason)) => tracing::info!(?reason, "a comparison starts over"),
            outcome => return outcome,
        }
    }
    comparison.attempt().await
}

impl Comparison<'_> {
    async fn attempt(&mut self) -> Result<Verdict, Stop> {
        let (sink, table) = (self.sink, &self.sink.table);
        // A table that is polled in full has a new generation for each read.
        let generation = if self.is_polled { None } else { Some(readiness::copied(sink, self.link).await?) };
        let tap = self.taps.open();
        let began = scan::begin(self.link).await?;
        let cut = (table.choices.mode == WriteMode::AppendOnly).then_some(began.snapshot.wal_end);
        let window = Arc::new(Mutex::new(Window::new(began.schema.clone(), began.snapshot.clone(), cut)));
        let width = sketch::width_for(began.leaves.iter().map(|leaf| u64::from(leaf.blocks)).sum())
            .max(self.min_width);
        let mut sums =
            Sums { sketch: Sketch::new(width), source_rows: 0, bigquery_rows: 0, incomplete: Vec::new() };

        // Polled rows without a key say nothing about each other.
        let tap = Some(tap).filter(|_| !self.is_polled || !began.schema.key.is_empty());
        let replica = watch(sink, tap, &window, self.add_replica(&began, generation, &mut sums)).await;
        // These come first, since they can be why the query failed.
        if let Some(reason) = window.lock().invalidation {
            return Err(Stop::Again(reason.into()));
        }
        generation.map_or(Ok(()), |generation| readiness::require_generation(table, generation))?;
        let replica = replica?;
        if !self.is_polled {
            self.subtract_source(&began, &mut sums).await?;
        }

        let (is_complete, mut findings, has_overflowed) = {
            let window = window.lock();
            window.counted().for_each(|(digest, count)| sums.sketch.add(digest, -count));
            let contents = sums.sketch.read();
            (
                contents.is_complete,
                window.judge(contents.rows, self.suspects.as_deref()),
                window.has_overflowed,
            )
        };
        let is_intact = findings.differences.iter().all(|found| found.1 == Difference::Incomplete);
        if if is_intact { !is_complete } else { has_overflowed } {
            (self.min_width, self.suspects) = ((width * 8).min(sketch::MAX_WIDTH), None);
            return Err(Stop::Again("Too many of its rows changed while BigQuery was being read.".into()));
        } else if !is_intact && !self.waits_for_apply && watermark::staleness(sink).is_some() {
            self.waits_for_apply = true;
            return Err(Stop::Again("BigQuery may not have applied its latest changes.".into()));
        } else if !is_intact && self.is_polled && self.suspects.is_none() {
            self.suspects = Some(findings.differences.iter().map(|&(key, _)| key).collect());
            return Err(Stop::Again("Rows that differ may have been deleted just now.".into()));
        }
        let mendable = findings.differences.iter().filter(|found| found.1 != Difference::Incomplete);
        let mendable = is_complete.then(|| mendable.map(|&(key, _)| key).collect());
        findings.add_incomplete(sums.incomplete);
        let sample = &findings.differences[..findings.differences.len().min(MAX_KEYS)];
        let differing_keys =
            naming::keys(self.asker, self.link, &began.schema, &replica, sample).await?.to_string();
        if is_intact {
            remedy::confirm(table);
        }
        Ok(Verdict {
            matches: findings.differences.is_empty(),
            remedy: (self.repairs && !is_intact).then(|| remedy::choose(table, mendable)),
            source_rows: sums.source_rows,
            bigquery_rows: sums.bigquery_rows - findings.surplus,
            set_aside: findings.set_aside,
            differing_rows: is_complete.then_some(findings.differing_rows),
            differing_keys,
        })
    }

    async fn subtract_source(&mut self, began: &Began, sums: &mut Sums) -> Result<(), Stop> {
        let subtract = |(digest, is_whole): (Digest, bool)| {
            sums.sketch.add(digest, -1);
            sums.incomplete.extend((!is_whole).then_some(digest.key));
            sums.source_rows += 1;
        };
        scan::rows(self.sink, self.link, &began.schema, |digester, image| digester.digest(image), subtract)
            .await
    }

    /// Has BigQuery sum its rows, once it has all that the source had when the check began.
    async fn add_replica(
        &mut self,
        began: &Began,
        generation: Option<Edition>,
        sums: &mut Sums,
    ) -> Result<Replica, Stop> {
        let (sink, table) = (self.sink, &self.sink.table);
        if let Some(generation) = generation {
            readiness::caught_up(sink, self.link, began, generation).await?;
        } else {
            self.subtract_source(began, sums).await?;
            readiness::polled(sink, self.link, began).await?;
        }
        if let Some(staleness) = watermark::staleness(sink).filter(|_| self.waits_for_apply) {
            let stale = Problem::new(
                "BigQuery to apply the latest changes, which may be all that differs",
                format!("Give a timeout longer than the table's max_staleness of {} s.", staleness.as_secs()),
            );
            attend(self.link, stale, watermark::applied(sink, staleness)).await?.map_err(failed)?;
        }
        let state = table.state(Clone::clone);
        let replica = Replica::of(table, &state, &began.relation_info.leaves, began.snapshot.wal_end)
            .filter(|_| state.run.as_ref().is_some_and(|run| window::is_alike(&run.schema, &began.schema)))
            .ok_or_else(|| Stop::Again(ALTERED.into()))?;
        let answer =
            self.asker.ask(self.link, &sums.sketch.query(&digest::query(&began.schema, &replica))).await?;
        sums.bigquery_rows = sums.sketch.add_answer(&answer).ok_or_else(unreadable_answer)?;
        Ok(replica)
    }
}

/// Runs `work`, and notes every change that passes the tap until it is done.
async fn watch<T>(
    sink: &Sink,
    tap: Option<Tap>,
    window: &Arc<Mutex<Window>>,
    work: impl Future<Output = T>,
) -> T {
    let Some(tap) = tap else { return work.await };
    let mut work = pin!(maybe_done(work));
    loop {
        tokio::select! {
            () = &mut work => {}
            () = sleep(TICK) => {}
        }
        let (done, caught, window) = (work.as_mut().take_output(), tap.take(), Arc::clone(window));
        sink.services.encoders.run(move || window.lock().note(&caught)).await;
        if let Some(done) = done {
            return done;
        }
    }
}
