//! One read of a source: the conversation with its copier, and what it means for the table's state.

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::{Began, Problem};
use bq_cdc_protocol::poll::{Description, FromReader, Mark, Read};
use bq_cdc_protocol::position::{Position, Snapshot};
use bytes::Bytes;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout;

use super::cursor::Cursor;
use super::rows::{Rows, with_key};
use super::sieve::{Known, Sieve};
use super::{is_current, polling};
use crate::failure::Failure;
use crate::lane::Intake;
use crate::link::{Link, LinkError};
use crate::table::copier::Copier;
use crate::table::state::Beginning;
use crate::table::target::Target;
use crate::table::{Table, TableState};

/// Describing a source waits for nothing.
const DESCRIPTION_LIMIT: Duration = Duration::from_secs(60);

/// Why a read did not finish.
pub enum Setback {
    /// Something that is likely to pass by itself.
    Obstacle(Problem),
    Fault(Problem),
}

impl From<Failure> for Setback {
    fn from(failure: Failure) -> Self {
        Self::Fault(failure.problem)
    }
}

impl Setback {
    /// For anything but the message that was expected.
    fn of(received: Result<(FromReader, Bytes), LinkError>) -> Self {
        let obstacle =
            |cause, hint| Self::Obstacle(Problem::new(format!("cannot read the source: {cause}"), hint));
        match received {
            Ok((FromReader::Failed(Problem { message, hint }), _)) => {
                Self::Fault(Problem::new(format!("cannot read the source: {message}"), hint))
            }
            Ok((FromReader::Busy, _)) => obstacle(
                "it is locked",
                "Look in pg_locks for an ACCESS EXCLUSIVE lock. bq_cdc keeps trying.",
            ),
            Ok((FromReader::Short, _)) => obstacle(
                "it gives fewer rows than it counts",
                "mysql_fdw stops without an error at a BLOB that is too large for it. \
                 Give that column to exclude_columns.",
            ),
            Err(LinkError::Closed | LinkError::Frame(FrameError::Truncated)) => obstacle(
                "its reads are cut short",
                "A read makes way for a statement that waits for its lock; bq_cdc.events says so. \
                 Refresh a materialized view CONCURRENTLY.",
            ),
            Err(LinkError::Frame(error)) => Failure::from(error).into(),
            Ok(_) => Failure::from(FrameError::Malformed("a copier answered out of turn")).into(),
        }
    }
}

pub struct Reader {
    table: Arc<Table>,
    copiers: UnboundedReceiver<Copier>,
    known: Known,
}

impl Reader {
    pub fn new(table: &Arc<Table>, copiers: UnboundedReceiver<Copier>) -> Self {
        Self { table: Arc::clone(table), copiers, known: Known::default() }
    }

    /// Has the recorder end the table's copier, which may be deep in a query and deaf to its socket.
    pub async fn dismiss(&mut self) {
        self.table.journal.want_copiers(0);
        self.table.journal.flush().await;
        while self.copiers.try_recv().is_ok() {}
    }

    pub async fn read(&mut self, target: &Target) -> Result<(), Setback> {
        let table = Arc::clone(&self.table);
        let resyncs = table.journal.state(|state| state.resyncs);
        let (mut link, source) = self.summon().await?;
        let look_back =
            polling(&table).map_or(0, |polling| polling.look_back_s.saturating_mul(1_000_000) as i64);
        let from = |cursor: &Cursor| cursor.from(source.scale?, look_back);

        let known = std::mem::take(&mut self.known);
        let is_increment = source.scale.is_some() && self.follow(&source);
        let (mut cursor, known) = match is_increment {
            true => (table.journal.state(|state| state.poll.cursor.clone()), known),
            false => Default::default(),
        };
        link.send(&Read { from: from(&cursor), is_increment })
            .await
            .map_err(|error| Setback::of(Err(error)))?;

        // A source that fails before its first row leaves BigQuery as it is.
        let mut intake = Intake::new(&table);
        let first = next(&mut intake, &mut link, &source).await?;
        let is_routine = source.scale.is_none() && table.journal.state(is_current);
        if !is_increment {
            self.begin(target, &source, is_routine).await?;
        }
        target.align().await?;
        let mut rows = Rows::open(&table, target, &source, is_increment, Sieve::new(known)).await?;
        let highest = relay(&mut intake, &mut link, first, &mut rows, &source).await?;
        table.journal.want_copiers(0);
        let (sieve, count) = rows.finish().await?;
        drop(intake);

        if !is_increment {
            table.journal.edit(TableState::complete_physical);
            target.align().await?;
            if !is_routine {
                table.journal.log("copy_complete", format!("{count} rows were copied."));
            }
        }
        let is_enough =
            source.scale.is_none_or(|scale| cursor.advance(scale, look_back, source.time, highest));
        if source.scale.is_some() {
            self.known = sieve.finish(from(&cursor));
        }
        table.journal.edit(|state| {
            if !is_increment {
                state.copied_rows = count;
                state.run.iter_mut().for_each(|run| run.copy = None);
            }
            let poll = &mut state.poll;
            (poll.cursor, poll.definition, poll.resyncs) = (cursor, source.definition, resyncs);
            poll.read_at = is_enough.then_some(source.time);
        });
        Ok(())
    }

    /// Asks for a copier, and waits until one has described the source.
    async fn summon(&mut self) -> Result<(Link, Description), Setback> {
        self.table.journal.want_copiers(1);
        let Some(Copier { mut link, .. }) = self.copiers.recv().await else {
            return Err(Setback::of(Err(LinkError::Closed)));
        };
        match timeout(DESCRIPTION_LIMIT, link.receive()).await.unwrap_or(Err(LinkError::Closed)) {
            Ok((FromReader::Described(source), _)) => Ok((link, *source)),
            other => Err(Setback::of(other)),
        }
    }

    /// Takes up a renamed or dropped column and changed comments. False if the source needs a new generation.
    fn follow(&self, source: &Description) -> bool {
        let table = &self.table;
        let outcome = table.journal.edit(|state| {
            let Some(run) = state.sound_run().filter(|_| is_current(state)) else { return Ok(()) };
            if let Some(new) =
                source.schema.columns.iter().find(|new| run.schema.column(new.attnum).is_none())
            {
                // No cursor has moved for the values that it has in the rows that are there.
                return Err(format!("It gained the column \"{}\".", new.name));
            }
            let settled = Some((source.makeup.clone(), &[][..]));
            state.describe(&table.choices, Position::default(), &source.schema, settled)?;
            match state.poll.definition == source.definition {
                true => Ok(()),
                false => Err("Its definition changed, or it was truncated or rewritten.".into()),
            }
        });
        if let Err(reason) = outcome {
            table.recopy(&reason);
        }
        table.journal.state(is_current)
    }

    async fn begin(&self, target: &Target, source: &Description, is_routine: bool) -> Result<(), Failure> {
        let table = &self.table;
        let began = Began {
            snapshot: Snapshot { xmax: 0, running: Vec::new(), wal_end: source.wal_end, time: source.time },
            export: None,
            schema: with_key(&source.schema),
            makeup: source.makeup.clone(),
            leaves: Vec::new(),
            range_blocks: 1,
        };
        let at = Beginning { life: 0, seen: target.seen_generation().await?, delivered: source.wal_end };
        let generation = table.journal.edit(|state| state.begin(&table.choices, began, &at));
        if !is_routine {
            table.journal.log("copy_started", format!("Generation {generation} began."));
        }
        table.journal.flush().await;
        Ok(())
    }
}

enum Part {
    Rows(Bytes),
    End(Option<Mark>),
}

/// Cancel-safe.
async fn next(
    intake: &mut Intake<FromReader>,
    link: &mut Link,
    source: &Description,
) -> Result<Part, Setback> {
    let limit = Duration::from_secs(source.max_stall_s);
    match timeout(limit, intake.receive(link)).await {
        Ok(Ok((FromReader::Rows, entries))) => Ok(Part::Rows(entries)),
        Ok(Ok((FromReader::Done(highest), _))) => Ok(Part::End(highest)),
        Ok(other) => Err(Setback::of(other)),
        Err(_) => Err(Setback::Fault(Problem::new(
            format!("cannot read the source: it gave no rows for {} s", limit.as_secs()),
            "Check that a SELECT on it finishes. If it is only slow, raise bq_cdc.max_copy_stall.",
        ))),
    }
}

/// Sends the rest of the read's rows.
async fn relay(
    intake: &mut Intake<FromReader>,
    link: &mut Link,
    mut part: Part,
    rows: &mut Rows,
    source: &Description,
) -> Result<Option<Mark>, Setback> {
    loop {
        match part {
            Part::Rows(entries) => rows.take(&entries).await?,
            Part::End(highest) => {
                intake.send(&mut rows.writer, Some(&rows.plan)).await?;
                return Ok(highest);
            }
        }
        part = loop {
            let writer = &mut rows.writer;
            intake.send_if_room(writer, Some(&rows.plan)).await?;
            tokio::select! {
                biased;
                stepped = writer.step(), if writer.is_busy() => stepped?,
                part = next(intake, link, source), if intake.gathered() < writer.round_bytes() => break part?,
            }
        };
    }
}
