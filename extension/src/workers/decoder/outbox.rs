//! Gathers the decoder's entries by table and sends them in bounded frames.

use std::time::{Duration, Instant};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::{FromDecoder, Replay, Role, Segment};
use bq_cdc_protocol::position::{Commit, Lsn};
use bq_cdc_protocol::rows::EntryWriter;
use bq_cdc_protocol::schema::Schema;
use rustc_hash::FxHashMap;

use crate::ipc::link::{Link, LinkError};
use crate::pg::{process, shared, slot};

/// A frame for one table fits the socket's buffer, so sending it seldom waits. Many tables get
/// larger frames, or each would have only a few rows in one.
const FRAME_BYTES: usize = 192 << 10;
const FRAME_BYTES_PER_TABLE: usize = 16 << 10;
const MAX_FRAME_BYTES: usize = 4 << 20;

/// Nothing wakes a worker when WAL is flushed, so it looks this often. Under a steady load each look
/// is also a request for each table, and more of them would cost the application its CPU.
const POLL: Duration = Duration::from_millis(40);

#[derive(Default)]
struct Pending {
    entries: EntryWriter,
    count: u32,
    /// The transaction of the last entry.
    commit: Lsn,
    schema: Option<Schema>,
}

pub struct Outbox {
    database: u32,
    session: u64,
    link: Link,
    tables: FxHashMap<TableId, Pending>,
    bytes: usize,
    /// Buffers to use again.
    spare: Vec<EntryWriter>,
    decoded: Lsn,
    announced: Lsn,
    sent_at: Instant,
}

/// Lets the slot follow the recorder, and says whether the session still stands.
fn keep_up(database: u32, session: u64, decoded: Lsn) -> bool {
    process::housekeeping();
    let entry = shared::read(database);
    slot::confirm(entry.confirmed.min(decoded));
    // A replayer's copy must not outlive a slot that has been given up.
    entry.session == session && (entry.replayer != process::pid() || slot::inspect().is_some())
}

/// The recorder reports a lost sidecar, and starts the next decoder.
fn or_exit<T>(outcome: Result<T, LinkError>) -> T {
    match outcome {
        Ok(value) => value,
        Err(error @ LinkError::Frame(_)) => {
            pgrx::ereport!(ERROR, pgrx::PgSqlErrorCode::ERRCODE_PROTOCOL_VIOLATION, error.to_string());
        }
        Err(_) => process::exit(),
    }
}

impl Outbox {
    pub fn open(database: u32, session: u64, role: Role) -> Self {
        let patient = || shared::read(database).session == session;
        let link = or_exit(Link::join(session, role, patient));
        let (tables, spare) = (FxHashMap::default(), Vec::new());
        Self {
            database,
            session,
            link,
            tables,
            bytes: 0,
            spare,
            decoded: Lsn(0),
            announced: Lsn(0),
            sent_at: Instant::now(),
        }
    }

    /// What a replayer is to send.
    pub fn receive_replay(&mut self) -> Replay {
        loop {
            if let Some(replay) = or_exit(self.link.receive()) {
                return replay;
            } else if shared::read(self.database).session != self.session {
                process::exit();
            }
            self.link.wait(POLL);
        }
    }

    /// The table's next entry has this schema.
    pub fn describe(&mut self, table: TableId, schema: &Schema) {
        self.tables.entry(table).or_default().schema = Some(schema.clone());
    }

    /// Every commit before this position has been added.
    #[inline]
    pub fn decoded(&mut self, position: Lsn) {
        self.decoded = position;
    }

    /// Adds an entry of `commit` for the table, or nothing if `write` fails. May wait for the sidecar.
    #[inline]
    pub fn add<E>(
        &mut self,
        table: TableId,
        commit: &Commit,
        write: impl FnOnce(&mut EntryWriter) -> Result<(), E>,
    ) -> Result<(), E> {
        let fresh = || Pending { entries: self.spare.pop().unwrap_or_default(), ..Default::default() };
        let pending = self.tables.entry(table).or_insert_with(fresh);
        let before = pending.entries.bytes().len();
        if pending.commit != commit.lsn {
            pending.entries.begin(commit);
        }
        write(&mut pending.entries).inspect_err(|_| pending.entries.rewind(before))?;
        (pending.commit, pending.count) = (commit.lsn, pending.count + 1);
        self.bytes += pending.entries.bytes().len() - before;
        if self.bytes >= (self.tables.len() * FRAME_BYTES_PER_TABLE).clamp(FRAME_BYTES, MAX_FRAME_BYTES) {
            self.flush();
        }
        Ok(())
    }

    /// Sends a message behind all the entries so far.
    pub fn announce(&mut self, message: &FromDecoder) {
        self.flush();
        let patient = || keep_up(self.database, self.session, self.decoded);
        or_exit(self.link.send(message, &[], patient));
    }

    /// For when there is more to decode: keeps rows from waiting long for a frame to fill.
    pub fn tick(&mut self) {
        if self.sent_at.elapsed() >= POLL {
            self.flush();
        }
    }

    /// For when there is nothing to decode: sends what there is, and sleeps a little.
    pub fn rest(&mut self) {
        self.pause(POLL);
    }

    pub fn pause(&mut self, duration: Duration) {
        self.flush();
        self.link.wait(duration);
        // The sidecar says nothing on this connection, so this only notices its end.
        or_exit(self.link.receive::<()>());
    }

    fn flush(&mut self) {
        if !keep_up(self.database, self.session, self.decoded) {
            process::exit();
        }
        // A write that failed has left a table without entries, and so without a last commit.
        self.tables.retain(|_, pending| pending.count > 0);
        if self.tables.is_empty() && self.decoded == self.announced {
            return;
        }
        let describe = |(&table, Pending { entries, count, commit, schema }): (_, &_)| Segment {
            table,
            bytes: entries.bytes().len() as u32,
            rows: *count,
            last_commit: *commit,
            schema: schema.clone(),
        };
        let (epoch, segments) =
            (shared::read(self.database).epoch, self.tables.iter().map(describe).collect());
        let parts: Vec<_> = self.tables.values().map(|pending| pending.entries.bytes()).collect();
        let patient = || keep_up(self.database, self.session, self.decoded);
        or_exit(self.link.send(
            &FromDecoder::Changes { decoded: self.decoded, epoch, segments },
            &parts,
            patient,
        ));
        for (_, Pending { mut entries, .. }) in self.tables.drain() {
            if self.spare.len() < 8 && entries.bytes().len() <= 2 * FRAME_BYTES {
                entries.clear();
                self.spare.push(entries);
            }
        }
        (self.bytes, self.announced, self.sent_at) = (0, self.decoded, Instant::now());
    }
}
