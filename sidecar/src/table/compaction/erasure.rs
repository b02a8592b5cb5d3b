//! One batch of erasures: in the table's history, in its base table, and in the places that it has left.

use bq_cdc_bigquery::{Error, Rows, Table as Object, TableRef};
use bq_cdc_core::compaction::erasure::{self, Counts, Subject};
use bq_cdc_core::compaction::forgetting::Bounds;
use bq_cdc_core::compaction::{base_table, successor};
use bq_cdc_core::failure;
use bq_cdc_core::googlesql::history::{COMPACTED, Selection, VERSIONS};
use bq_cdc_core::objects::Objects;
use bq_cdc_core::objects::definition::Owner;
use bq_cdc_protocol::erasure::{Erasure, Place};
use bq_cdc_protocol::message::{Problem, WriteMode};

use super::forgetting::{compact, get};
use super::round::Round;
use crate::sink::{Sink, objects};
use crate::support::clock::{postgres_micros, unix_ms};
use crate::support::retry::retry;

/// One job is enough, unless someone else has used its id.
const MAX_JOBS: usize = 3;

fn explain(error: Error) -> Problem {
    failure::explain(error, "The sidecar keeps trying.")
}

struct Batch<'a> {
    sink: &'a Sink,
    erasures: &'a [Erasure],
    /// The columns that have values in a form which Postgres withholds.
    mixed: Vec<String>,
    deleted: u64,
    time_travel_hours: i64,
}

/// False if Postgres has yet to give some of the values in another form.
pub async fn run(sink: &Sink, erasures: &[Erasure]) -> Result<bool, Problem> {
    let table = &sink.table;
    let mut batch = Batch { sink, erasures, mixed: Vec::new(), deleted: 0, time_travel_hours: 0 };
    compact(sink).await?;
    let bounds = Bounds::of(table)?;
    let rows = batch.erase_present(&bounds).await?;
    // Every request has the places that the table has left by now.
    for place in erasures.last().iter().flat_map(|erasure| &erasure.places) {
        batch.erase_former(place, &bounds).await?;
    }
    if !batch.mixed.is_empty() {
        erasure::ask_for_other_forms(table, batch.mixed);
        return Ok(false);
    }
    let Some((first, last)) = erasures.first().zip(erasures.last()) else { return Ok(true) };
    table.log(
        "erased",
        format!(
            "Requests {} to {} are done, and took {} rows out of BigQuery.",
            first.id, last.id, batch.deleted
        ),
    );
    erasure::confirm(table, erasures, batch.time_travel_hours, (postgres_micros(), rows));
    Ok(true)
}

impl Batch<'_> {
    async fn query(&self, table: &TableRef, sql: &str) -> Result<Rows, Problem> {
        let services = &self.sink.services;
        retry(|| services.client.query(table, sql, services.job_timeout)).await.map_err(explain)
    }

    /// As [`Sink::read`], for any table.
    async fn read(&self, table: &TableRef, sql: &str) -> Result<Vec<Option<String>>, Problem> {
        self.sink.require_whole_of(table, &[]).await.map_err(explain)?;
        let row = self.query(table, sql).await?.pop().unwrap_or_default();
        self.sink.require_whole_of(table, &[]).await.map_err(explain).map(|()| row)
    }

    async fn note_dataset(&mut self, table: &TableRef) -> Result<(), Problem> {
        let found = retry(|| self.sink.services.client.get_dataset(&table.project, &table.dataset)).await;
        self.time_travel_hours =
            self.time_travel_hours.max(found.map_err(explain)?.unwrap_or_default().time_travel_hours());
        Ok(())
    }

    /// Nothing writes to a former place any more, so a statement there needs no claim. False if it has not run.
    async fn delete(&self, history: &TableRef, sql: &str, counts: &Counts) -> Result<bool, Problem> {
        if *history != self.sink.table.public_table() {
            return self.query(history, sql).await.map(|_| true);
        }
        erasure::claim(&self.sink.table, sql, counts, unix_ms());
        Round::new(self.sink).forget(sql).await
    }

    /// Deletes until a query finds nothing more. Gives the number of the history's rows.
    async fn erase(&mut self, subject: &Subject) -> Result<u64, Problem> {
        let (table, mut rows) = (&subject.table, 0);
        self.note_dataset(table).await?;
        'selections: for selection in subject.select(self.erasures)? {
            let erasing = subject.erasing(&selection);
            for jobs in 0..=MAX_JOBS {
                let counts = Counts::read(&self.read(table, &erasing.survey()).await?, &selection);
                let counts = counts.ok_or_else(|| {
                    Problem::new("BigQuery did not count the rows", "The sidecar keeps trying.")
                })?;
                rows = counts.rows;
                // With one form alone, a job could cut the link between a row's versions in the two.
                if counts.doomed == 0 || !counts.mixed.is_empty() {
                    self.mixed.extend(counts.mixed);
                    continue 'selections;
                } else if jobs < MAX_JOBS && self.delete(table, &erasing.job(), &counts).await? {
                    self.deleted += counts.doomed;
                }
            }
            return Err(Problem::new(
                format!("{table} still has some of the rows"),
                "Check that nobody else writes to it.",
            ));
        }
        Ok(rows)
    }

    async fn erase_present(&mut self, bounds: &Bounds) -> Result<u64, Problem> {
        let (sink, table) = (self.sink, &self.sink.table);
        let missing = || Problem::new(format!("{} is missing", table.public_table()), "It is made again.");
        let subject =
            Subject::present(table, bounds, get(sink, &table.public_table()).await?.ok_or_else(missing)?);
        let rows = self.erase(&subject).await?;
        if table.state(|state| state.compaction.base.is_none()) {
            compact(sink).await?;
        }
        // A rebuild that failed can have left it, with rows.
        let (name, mut known) = (successor(&base_table(table)).table, Objects::new(table, Vec::new()));
        objects::drive(sink, &mut known, |known| known.delete(&name))
            .await
            .map_err(|failure| failure.problem)?;
        Ok(rows)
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

    async fn erase_former(&mut self, place: &Place, bounds: &Bounds) -> Result<(), Problem> {
        let is_history = place.write_mode == WriteMode::AppendOnly;
        if let Some((name, object)) = self.find(place, if is_history { COMPACTED } else { "" }).await? {
            self.note_dataset(&name).await?;
            for selection in erasure::select_plain(self.erasures, &name, &object)? {
                self.erase_plain(&name, &selection, is_history).await?;
            }
        }
        if let Some((name, history)) = self.find(place, "").await?.filter(|_| is_history) {
            let versions = self.find(place, VERSIONS).await?.and_then(|(_, view)| view.view);
            let lost = || Problem::new("the table is being copied again", "It goes on after that.");
            let subject =
                Subject::former(name.clone(), bounds, history, versions.as_deref()).ok_or_else(lost)?;
            self.erase(&subject).await?;
        }
        Ok(())
    }

    /// A base table or, unless it `takes_dml`, a mirror's view.
    async fn erase_plain(
        &mut self,
        name: &TableRef,
        selection: &Selection,
        takes_dml: bool,
    ) -> Result<(), Problem> {
        if takes_dml {
            self.query(name, &format!("DELETE FROM {} AS h WHERE {}", name.quoted(), selection.condition))
                .await?;
        }
        let sql = selection.count(name);
        let row = match takes_dml {
            true => self.read(name, &sql).await?,
            false => self.query(name, &sql).await?.pop().unwrap_or_default(),
        };
        match Counts::read(&row, selection).filter(|counts| counts.doomed == 0) {
            Some(counts) => self.mixed.extend(counts.mixed),
            None => {
                let message = format!("{name}, where the table was written before, has some of the rows");
                return Err(Problem::new(
                    message,
                    "BigQuery allows no DELETE on a mirror. Delete it with the tables that it reads.",
                ));
            }
        }
        Ok(())
    }
}
