//! One batch of erasures: in the table's history, in its base table, and in the places that it has left.

use std::collections::HashSet;

use bq_cdc_bigquery::{Error, Rows, Table as Object, TableRef};
use bq_cdc_core::compaction::erasure::{self, Counts, Subject};
use bq_cdc_core::compaction::forgetting::Bounds;
use bq_cdc_core::compaction::{base_table, successor};
use bq_cdc_core::failure;
use bq_cdc_core::googlesql::history::{COMPACTED, Selection, VERSIONS};
use bq_cdc_core::objects::Objects;
use bq_cdc_core::objects::definition::{self, Owner};
use bq_cdc_protocol::erasure::{Erasure, Place};
use bq_cdc_protocol::intent::WriteMode;
use bq_cdc_protocol::message::Problem;

use super::round::{Round, compact, get};
use crate::sink::{Sink, objects};
use crate::support::clock::{postgres_micros, unix_ms};
use crate::support::retry::retry;

/// One job is enough, unless someone else has used its id.
const MAX_JOBS: usize = 3;

fn explain(error: Error) -> Problem {
    failure::explain(error, "The sidecar keeps trying.")
}

/// A history with what is to be taken out of it.
struct Target {
    subject: Subject,
    selections: Vec<Selection>,
    /// The base table of one that the table has left.
    base: Option<TableRef>,
}

struct Batch<'a> {
    sink: &'a Sink,
    bounds: Bounds,
    erasures: Vec<Erasure>,
    /// The columns that have values in a form which Postgres withholds.
    mixed: Vec<String>,
    deleted: u64,
    time_travel_hours: i64,
}

/// Adds those that it confirms to `done`. False if Postgres has yet to give some of the values in another form.
pub async fn run(sink: &Sink, all: &[Erasure], done: &mut HashSet<i64>) -> Result<bool, Problem> {
    let table = &sink.table;
    compact(sink).await?;
    let bounds = Bounds::of(table)?;
    // One that is refused does not hold up the others.
    let (mut erasures, mut refusal) = (Vec::new(), Ok(()));
    for erasure in all.iter().filter(|erasure| !done.contains(&erasure.id)) {
        match erasure::check_columns(&bounds, erasure) {
            Ok(()) => erasures.push(erasure.clone()),
            refused => refusal = refusal.and(refused),
        }
    }
    let Some((first, last)) = erasures.first().cloned().zip(erasures.last().cloned()) else {
        return refusal.map(|()| true);
    };
    let mut batch = Batch { sink, bounds, erasures, mixed: Vec::new(), deleted: 0, time_travel_hours: 0 };
    let rows = batch.run(&last.places).await?;
    if !batch.mixed.is_empty() {
        erasure::ask_for_other_forms(table, batch.mixed);
        return Ok(false);
    }
    table.log(
        "erased",
        format!(
            "Requests {} to {} are done, and took {} rows out of BigQuery.",
            first.id, last.id, batch.deleted
        ),
    );
    erasure::confirm(table, &batch.erasures, batch.time_travel_hours, (postgres_micros(), rows));
    done.extend(batch.erasures.iter().map(|erasure| erasure.id));
    refusal.map(|()| true)
}

impl Batch<'_> {
    /// Gives the number of the present history's rows.
    async fn run(&mut self, places: &[Place]) -> Result<u64, Problem> {
        let (sink, table, mut rows) = (self.sink, &self.sink.table, 0);
        // The oldest first, since a later history tells which rows are meant there.
        for target in self.targets(places).await?.iter().rev() {
            self.note_dataset(&target.subject.table).await?;
            for selection in &target.selections {
                rows = self.erase(target, selection).await?;
            }
        }
        if table.state(|state| state.compaction.base.is_none()) {
            compact(sink).await?;
        }
        // A rebuild that failed can have left it, with rows.
        let (name, mut known) = (successor(&base_table(table)).table, Objects::new(table, Vec::new()));
        objects::drive(sink, &mut known, |known| known.delete(&name))
            .await
            .map_err(|failure| failure.problem)?;
        for place in places {
            self.check_plain(place).await?;
        }
        Ok(rows)
    }

    async fn query(&self, table: &TableRef, sql: &str) -> Result<Rows, Problem> {
        self.sink.query(table, sql, self.sink.services.job_timeout).await.map_err(explain)
    }

    /// As [`Sink::read`], for any table.
    async fn read(&self, table: &TableRef, sql: &str) -> Result<Rows, Problem> {
        self.read_through(table, std::slice::from_ref(table), sql).await
    }

    /// `stored` are the tables that the rows of `name` come from.
    async fn read_through(&self, name: &TableRef, stored: &[TableRef], sql: &str) -> Result<Rows, Problem> {
        let require_whole = async || {
            for table in stored {
                self.sink.require_whole_of(table, &[]).await.map_err(explain)?;
            }
            Ok::<_, Problem>(())
        };
        require_whole().await?;
        let rows = self.query(name, sql).await?;
        require_whole().await.map(|()| rows)
    }

    async fn note_dataset(&mut self, table: &TableRef) -> Result<(), Problem> {
        let found = retry(|| self.sink.services.client.get_dataset(&table.project, &table.dataset)).await;
        self.time_travel_hours =
            self.time_travel_hours.max(found.map_err(explain)?.unwrap_or_default().time_travel_hours());
        Ok(())
    }

    /// The object with this suffix, unless it is gone or has become someone else's.
    async fn find(&self, place: &Place, suffix: &str) -> Result<Option<(TableRef, Object)>, Problem> {
        let Place { project, dataset, bq_name, write_mode, source } = place;
        let name = TableRef {
            project: project.clone(),
            dataset: dataset.clone(),
            table: format!("{bq_name}{suffix}"),
        };
        let found = retry(|| self.sink.services.client.get_table(&name)).await.map_err(explain)?;
        let is_ours = |object: &Object| {
            Owner::of_object(object).is_some_and(|it| (it.source, it.mode) == (source, *write_mode))
        };
        let own = Owner { source, mode: *write_mode, ..Owner::of(&self.sink.table) };
        match found.filter(is_ours) {
            Some(object) if !own.owns(&object) => Err(Problem::new(
                format!("{name}, where the table was written before, belongs to another server"),
                "Delete it, or run: SELECT bq_cdc.take_over();",
            )),
            found => Ok(found.map(|object| (name, object))),
        }
    }

    /// The present history, and then those in the places that the table has left, the last first.
    async fn targets(&self, places: &[Place]) -> Result<Vec<Target>, Problem> {
        let (table, bounds) = (&self.sink.table, &self.bounds);
        let missing = || Problem::new(format!("{} is missing", table.public_table()), "It is made again.");
        let subject = Subject::present(
            table,
            bounds,
            get(self.sink, &table.public_table()).await?.ok_or_else(missing)?,
        );
        let selections = subject.select(bounds, &self.erasures)?;
        let (mut targets, mut ids) = (vec![Target { subject, selections, base: None }], Vec::new());
        for place in places.iter().rev().filter(|place| place.write_mode == WriteMode::AppendOnly) {
            let Some(((name, history), later)) = self.find(place, "").await?.zip(targets.last()) else {
                continue;
            };
            for selection in &later.selections {
                let roots =
                    self.read(&later.subject.table, &later.subject.erasing(selection).roots()).await?;
                ids.extend(roots.into_iter().flatten().flatten());
            }
            let versions = self.find(place, VERSIONS).await?.and_then(|(_, view)| view.view);
            let subject = Subject::former(name, bounds, history, versions.as_deref());
            let selections =
                Selection::inherited(&ids).chain(subject.select(bounds, &self.erasures)?).collect();
            targets.push(Target {
                subject,
                selections,
                base: self.find(place, COMPACTED).await?.map(|(name, _)| name),
            });
        }
        Ok(targets)
    }

    /// Deletes until a query finds nothing more. Gives the number of the history's rows.
    async fn erase(&mut self, target: &Target, selection: &Selection) -> Result<u64, Problem> {
        let (history, erasing, table) =
            (&target.subject.table, target.subject.erasing(selection), &self.sink.table);
        for jobs in 0..=MAX_JOBS {
            let counts = Counts::read(&self.read(history, &erasing.survey()).await?.concat(), selection)?;
            self.mixed.extend_from_slice(&counts.mixed);
            // With one form alone, a job could cut the link between a row's versions in the two.
            if counts.doomed == 0 || !self.mixed.is_empty() {
                return Ok(counts.rows);
            } else if jobs == MAX_JOBS {
                break;
            }
            counts.check(table)?;
            let sql = erasing.job();
            if *history == table.public_table() {
                erasure::claim(table, &sql, unix_ms());
                if !Round::new(self.sink).forget(&sql).await? {
                    continue;
                }
            } else {
                // Nothing writes there any more, so these need no claim.
                for sql in
                    target.base.iter().map(|base| erasing.job_on(base)).chain([sql]).collect::<Vec<_>>()
                {
                    self.query(history, &sql).await?;
                }
            }
            self.deleted += counts.doomed;
        }
        Err(Problem::new(
            format!("{history} still has some of the rows"),
            "Check that nobody else writes to it.",
        ))
    }

    /// A mirror takes no DML, and a base table may have outlived its history.
    async fn check_plain(&mut self, place: &Place) -> Result<(), Problem> {
        let found = match (place.write_mode, self.find(place, "").await?) {
            (WriteMode::CurrentState, view) => view,
            (WriteMode::AppendOnly, None) => self.find(place, COMPACTED).await?,
            (WriteMode::AppendOnly, Some(_)) => None,
        };
        let Some((name, object)) = found else { return Ok(()) };
        let stored = definition::stored_tables(&name, &object);
        for selection in erasure::select_plain(&self.bounds, &self.erasures, &object)? {
            let rows = self.read_through(&name, &stored, &selection.count(&name)).await?;
            let counts = Counts::read(&rows.concat(), &selection)?;
            self.mixed.extend(counts.mixed);
            if counts.doomed > 0 {
                let message = format!("{name}, where the table was written before, has some of the rows");
                return Err(Problem::new(
                    message,
                    "Delete it, and if it is a view the tables that it reads.",
                ));
            }
        }
        Ok(())
    }
}
