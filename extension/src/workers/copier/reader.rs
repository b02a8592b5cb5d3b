//! A copier's work: taking a generation's snapshot, and reading ranges of the table under it.

use std::cell::Cell;
use std::time::{Duration, Instant};

use bq_cdc_protocol::intent::WriteMode;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::position::{Ctid, Lsn};
use bq_cdc_protocol::rows::{EntryWriter, Note};
use bq_cdc_protocol::scan::{Answer, Began, Export, Predecessor, Reached};
use bq_cdc_protocol::schema::{Leaf, ROW_NUMBER, has_altered};
use serde::Deserialize;

use crate::ipc::link::LinkError;
use crate::pg::relation::Lock;
use crate::pg::spi::{self, Access};
use crate::pg::transaction::{self, Reading, Transaction};
use crate::pg::{catalog, heap, process, settings, shared};
use crate::source::describe::Table;
use crate::source::refusal::Refusal;
use crate::source::scan::{Chunk, Cursor, Scan, Unreadable};
use crate::source::{filter, selection};
use crate::store::{SourceTable, Store};
use crate::workers::connection::Connection;

pub const SNAPSHOT_LOST: &str = "Its snapshot was lost.";
/// A shorter wait for the table's writers is no problem.
const PATIENCE: Duration = Duration::from_secs(1);

pub enum Stop {
    Void(&'static str),
    Refused(Refusal),
    /// It has waited for a lock, and another table needs a copier.
    MakeWay,
    Link(LinkError),
}

impl From<LinkError> for Stop {
    fn from(error: LinkError) -> Self {
        Self::Link(error)
    }
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

thread_local!(static IMPORTING: Cell<bool> = const { Cell::new(false) });

/// Whether the error being raised means that the copier which exported the snapshot has gone.
pub fn is_importing() -> bool {
    IMPORTING.get()
}

/// A history's snapshot.
struct Held {
    reading: Reading,
    name: String,
    is_exporter: bool,
}

/// An open transaction that has written to the table.
#[derive(Deserialize)]
struct Writer {
    xid: u32,
    /// `None` if it is prepared.
    pid: Option<i32>,
}

/// A table's options, kept as fresh as the last commit that changed any.
struct Latest {
    epoch: Option<u64>,
    table: SourceTable,
}

impl Latest {
    /// Needs a transaction, whose own snapshot does not matter.
    fn refresh(&mut self) -> Result<(), Refusal> {
        let epoch = shared::epoch(process::database());
        if self.epoch.replace(epoch) != Some(epoch) {
            // A lock on our own tables must not last as long as a history's snapshot.
            let mut tables: Vec<SourceTable> = spi::call_unlocked("_source_tables", &self.table.id);
            self.table = tables.pop().unwrap_or_else(|| process::exit());
        }
        filter::watch_copy(&self.table)
    }

    /// Also sees a commit that is visible and has yet to raise the epoch.
    fn read(&mut self) -> Result<(), Refusal> {
        self.epoch = None;
        self.refresh()
    }
}

pub struct Reader {
    store: Store,
    latest: Latest,
    held: Option<Held>,
    /// Those that were open when a generation was first asked for, and still are.
    writers: Option<Vec<Writer>>,
    /// When a generation was first asked for that has yet to begin.
    asked_at: Option<Instant>,
    scan: Scan,
    /// The one that `scan` last read for.
    generation: Option<u64>,
}

impl Reader {
    pub fn new(store: Store, table: SourceTable) -> Self {
        let scan = Scan::new(table.relation);
        Self {
            store,
            latest: Latest { epoch: None, table },
            held: None,
            writers: None,
            asked_at: None,
            scan,
            generation: None,
        }
    }

    /// The snapshot that this copier keeps alive for the others.
    pub fn export(&self) -> Option<String> {
        self.held.as_ref().filter(|held| held.is_exporter).map(|held| held.name.clone())
    }

    /// Takes a generation's snapshot, and describes the table as that sees it.
    pub fn begin(&mut self, known: &Predecessor) -> Result<Answer, Stop> {
        const BUSY: Result<Answer, Stop> = Ok(Answer::Busy(None));
        self.held = None;
        if known.outlived_snapshot && heap::ages_snapshots() {
            let hint = "Set it to -1 and restart Postgres. Or raise it, restart, and call bq_cdc.resync.";
            return Ok(Answer::Failed(Problem::new(
                "its copy takes longer than old_snapshot_threshold",
                hint,
            )));
        }
        let is_late = self.asked_at.get_or_insert_with(Instant::now).elapsed() >= PATIENCE;
        let wait_for = |who: &str| {
            let problem =
                Problem::new(format!("its new copy waits for {who}"), "Let that transaction end, or end it.");
            Ok(Answer::Busy(is_late.then_some(problem)))
        };
        let SourceTable { relation: root, write_mode, .. } = self.latest.table;
        let writer = if known.fingerprints.is_empty() { None } else { self.earlier_writer() };
        transaction::run(|| self.latest.refresh())?;
        let transaction = Transaction::begin();
        let Some(root_lock) = Lock::attempt(root) else { return BUSY };
        catalog::refresh();
        let leaf_oids = catalog::leaf_oids(root);
        let locks: Option<Vec<_>> = leaf_oids.iter().map(|&leaf| Lock::attempt(leaf)).collect();
        let Some(locks) = locks else { return BUSY };

        let before = Table::open(root)?.info(&self.latest.table.options);
        if let Some(writer) = writer
            .filter(|_| known.have_changed || has_altered(&known.fingerprints, &before.type_fingerprints))
        {
            return wait_for(&format!(
                "{writer}, which wrote to it while one of its types or functions was changed"
            ));
        }
        // Their rows would be decoded as the table's, after a copy that lacks the partition.
        let parents = before.attachments.iter().map(|&(partition, _)| partition).chain([root]);
        if catalog::leaving(parents).into_iter().any(transaction::has_writers) {
            return wait_for("a transaction that wrote to a partition which is being detached");
        }
        let reading = transaction.snapshot();
        // From here on the locks must end before the transaction does.
        let locks = (root_lock, locks);
        // After the snapshot: if that lacks a change of the options, the decoder calls for another copy.
        self.latest.read()?;
        let options = &self.latest.table.options;
        catalog::refresh();
        let table = Table::open(root)?;
        let relation_info = table.info(options);
        if relation_info != before || relation_info.leaves != leaf_oids {
            // Attaching a partition or renaming a label does not conflict with our locks.
            return BUSY;
        }
        selection::check_options(&table, options)?;
        if write_mode == WriteMode::CurrentState {
            table.keys().key(options)?;
        } else if known.lacked_identity {
            table.keys().check_identity(options)?;
        }
        let schema = table.schema(options);
        // A numbered row has one key in a copy and another as a change, so it must not be in both.
        let needs_one_snapshot = write_mode == WriteMode::AppendOnly || schema.key.contains(&ROW_NUMBER);
        let began = Began {
            snapshot: reading.snapshot.clone(),
            export: needs_one_snapshot.then(|| reading.export()),
            schema,
            relation_info,
            leaves: table.extents(),
            range_blocks: settings::copy_range_blocks(),
            resyncs: self.latest.table.resyncs,
            polled: None,
        };
        drop((table, locks));
        (self.writers, self.asked_at) = (None, None);
        self.held = began.export.clone().map(|name| Held { reading, name, is_exporter: true });
        Ok(Answer::Began(Box::new(began)))
    }

    /// Whom to wait for if a type has changed. It does so under no lock on its tables, and the rows of
    /// their writers would be decoded with the old labels after the new copy.
    fn earlier_writer(&mut self) -> Option<String> {
        let writers = self.writers.get_or_insert_with(|| {
            self.store
                .call("_writers", Access::Read, &self.latest.table.relation)
                .unwrap_or_else(|| process::exit())
        });
        writers.retain(|writer| !transaction::has_finished(writer.xid));
        Some(
            writers
                .first()?
                .pid
                .map_or_else(|| "a prepared transaction".into(), |pid| format!("process {pid}")),
        )
    }

    /// Forgets what was learnt of the table for another generation.
    pub fn enter(&mut self, generation: u64) {
        if self.generation.replace(generation) != Some(generation) {
            self.scan.forget_schema();
        }
    }

    /// Sends the rows after `after` and before block `end`.
    pub fn copy(
        &mut self,
        leaf: Leaf,
        after: Ctid,
        end: u32,
        under: Option<&Export>,
        connection: &Connection,
    ) -> Result<Answer, Stop> {
        self.adopt(under)?;
        let (mut cursor, mut entries, mut sent_schema) =
            (Cursor { after, end }, EntryWriter::default(), None);
        loop {
            let end_lsn = self.chunk(leaf, connection, |chunk| {
                if sent_schema.as_ref() != Some(chunk.schema) {
                    let note = Note::Schema(sent_schema.insert(chunk.schema.clone()).clone());
                    entries.note(0, &note).unwrap_or_else(|error| pgrx::error!("{error}"));
                }
                chunk.write(&mut cursor, &mut entries)
            })?;
            connection.send(&Answer::Rows, entries.bytes())?;
            entries.clear();
            if cursor.is_done() {
                return Ok(Answer::Done(Reached { end_lsn, ..Reached::default() }));
            }
        }
    }

    /// Makes `under` the snapshot to read with; `None` means a fresh one for each chunk.
    fn adopt(&mut self, under: Option<&Export>) -> Result<(), Stop> {
        if self.held.as_ref().map(|held| &held.name) != under.map(|export| &export.name) {
            self.held = None;
            if let Some(export) = under {
                if !transaction::is_exported(&export.name) {
                    return Err(Stop::Void(SNAPSHOT_LOST));
                }
                IMPORTING.set(true);
                let mut reading = Transaction::begin().import(&export.name);
                IMPORTING.set(false);
                // It is as old as its original.
                (reading.snapshot.time, reading.snapshot.wal_end) =
                    (export.snapshot.time, export.snapshot.wal_end);
                self.held = Some(Held { reading, name: export.name.clone(), is_exporter: false });
            }
        }
        match self.held.as_ref().map(|held| &held.reading.snapshot).zip(under.map(|export| &export.snapshot))
        {
            Some((held, wanted)) if (held.xmax, &held.running) != (wanted.xmax, &wanted.running) => {
                Err(Stop::Void(SNAPSHOT_LOST))
            }
            _ => Ok(()),
        }
    }

    /// Runs `read` as soon as the leaf can be locked. Returns the end of the WAL that it could see.
    fn chunk(
        &mut self,
        leaf: Leaf,
        connection: &Connection,
        mut read: impl FnMut(Chunk) -> Result<(), Unreadable>,
    ) -> Result<Lsn, Stop> {
        let (since, keeps_snapshot) = (Instant::now(), self.export().is_some());
        loop {
            let fresh;
            let reading = match &self.held {
                Some(held) => &held.reading,
                None => {
                    fresh = Transaction::begin().snapshot();
                    &fresh
                }
            };
            self.latest.refresh()?;
            match self.scan.chunk(&self.latest.table.options, leaf, reading, &mut read) {
                Ok(()) => return Ok(reading.snapshot.wal_end),
                Err(Unreadable::Locked) if connection.must_make_way(since, keeps_snapshot) => {
                    return Err(Stop::MakeWay);
                }
                Err(Unreadable::Locked) => connection.pause()?,
                Err(Unreadable::Void(reason)) => return Err(Stop::Void(reason)),
                Err(Unreadable::Refused(refusal)) => return Err(Stop::Refused(refusal)),
            }
        }
    }
}
