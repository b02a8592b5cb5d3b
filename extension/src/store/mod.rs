//! The workers' access to the extension's tables. The SQL is in `sql/30_workers.sql`.

pub mod configuration;
pub mod options;
pub mod synced;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::erasure::Erasure;
use bq_cdc_protocol::intent::{Destination, Errand, Intent, TableIntent, WriteMode};
use bq_cdc_protocol::message::{Problem, Report, StoredTable};
use bq_cdc_protocol::poll::Polling;
use bq_cdc_protocol::position::Lsn;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::options::Filter;
pub use self::options::Options;
use crate::pg::spi::{self, Access};
use crate::pg::watchdog::Offence;
use crate::pg::{text, transaction, wal};

#[derive(Deserialize)]
pub struct Config {
    pub destination: Option<Destination>,
    /// The server that may write to the destination.
    pub home: Option<String>,
    /// See [`bq_cdc_protocol::message::Start::owner`].
    pub owner: Option<String>,
    pub slot: Option<SlotState>,
    pub tables: Vec<TableIntent>,
    pub errands: Vec<Errand>,
    pub erasures: Vec<Erasure>,
    /// A rule or a name waits for tables to come.
    pub awaits_tables: bool,
    /// Some Pub/Sub subscription is to be pulled, unless this is a copy of the database.
    pub has_subscriptions: bool,
}

impl Config {
    /// Whether this is a restored dump, a clone or a promoted standby that nobody has resumed.
    pub fn is_away(&self) -> bool {
        self.home.as_ref().is_some_and(|home| *home != wal::server_identity())
    }

    pub fn has_work(&self) -> bool {
        !self.tables.is_empty() || !self.errands.is_empty() || self.awaits_tables || self.has_subscriptions
    }

    pub fn intent(&self, epoch: u64) -> Intent {
        Intent {
            epoch,
            tables: self.tables.clone(),
            errands: self.errands.clone(),
            erasures: self.erasures.clone(),
        }
    }
}

#[derive(Clone, Deserialize)]
pub struct SlotState {
    pub incarnation: i64,
    /// The server that created the slot, or that has taken it over in a failover.
    pub home: String,
    /// The slots of the standbys that this server waits for.
    pub standbys: Vec<String>,
    pub confirmed: Lsn,
}

#[derive(Deserialize)]
pub struct SourceTable {
    pub id: TableId,
    pub relation: u32,
    pub write_mode: WriteMode,
    pub options: Options,
    pub polling: Option<Polling>,
    /// Oldest first.
    pub former: Vec<Former>,
    pub faults: Vec<FilterFault>,
    pub resyncs: i64,
    /// Where it was added, unless no replay can reach back that far.
    pub from: Option<Boundary>,
    /// Where it was removed, if it has been.
    pub until: Option<Boundary>,
}

/// The commit of a transaction that has changed the configuration.
#[derive(Clone, Copy, Deserialize)]
pub struct Boundary {
    pub xid: u32,
    /// A position between that transaction's first write and its commit.
    pub at: Lsn,
}

/// A filter that has ended a worker, and is not called again for the same rows.
#[derive(Clone, Deserialize)]
pub struct FilterFault {
    /// Its [`Filter::id`].
    pub filter: i32,
    pub offence: Offence,
    /// The commit and the ordinal of the first change that it is about. `None` if it is about copies.
    pub from: Option<(Lsn, u64)>,
    /// Where the user has given those changes up. Later ones get a new chance.
    pub until: Option<Lsn>,
}

/// The filter that a table had until its options changed.
#[derive(Clone, Deserialize)]
pub struct Former {
    pub filter: Option<Filter>,
    /// The partitions whose rows it never judged, since the table stopped at them.
    pub passes_over: Vec<u32>,
    /// The transaction that changed them.
    pub replaced_by: u32,
    /// A position between that transaction's first write and its commit.
    pub replaced_at: Lsn,
}

/// Set while this database's SQL objects are of another release than the library, which then uses none
/// of them. Releases that differ only in their last number work with each other's. Needs a transaction.
pub fn version_problem() -> Option<Problem> {
    let (installed, own) = (spi::installed_version()?, env!("CARGO_PKG_VERSION"));
    (!installed.split('.').take(2).eq(own.split('.').take(2))).then(|| {
        Problem::new(
            format!("bq_cdc's library is version {own}, and this database's SQL objects {installed}"),
            "The slot keeps the changes meanwhile. Run: ALTER EXTENSION bq_cdc UPDATE;",
        )
    })
}

/// One installation of the extension. Each call is a transaction, and answers `None` once that
/// installation has been dropped: a later one numbers its tables from one again.
#[derive(Clone, Copy)]
pub struct Store {
    extension: u32,
}

impl Store {
    pub fn open() -> Option<Self> {
        transaction::run(spi::lock_extension).map(|extension| Self { extension })
    }

    pub fn call<T: DeserializeOwned>(
        self,
        function: &'static str,
        access: Access,
        argument: &impl Serialize,
    ) -> Option<T> {
        self.within(|| spi::call(function, access, argument))
    }

    pub fn within<T>(self, work: impl FnOnce() -> T) -> Option<T> {
        transaction::run(|| (spi::lock_extension() == Some(self.extension)).then(work))
    }

    pub fn config(self) -> Option<Config> {
        self.call("_config", Access::Read, &())
    }

    pub fn source_tables(self) -> Option<Vec<SourceTable>> {
        self.call("_source_tables", Access::Read, &())
    }

    /// `None` also if the table has been removed.
    pub fn source_table(self, id: TableId) -> Option<SourceTable> {
        self.call::<Vec<SourceTable>>("_source_tables", Access::Read, &id)?.pop()
    }

    pub fn stored(self) -> Option<Vec<StoredTable>> {
        self.call("_stored", Access::Read, &())
    }

    pub fn record(self, mut report: Report) -> Option<()> {
        // These quote BigQuery, whose words need not exist in the database's encoding.
        for table in &mut report.tables {
            let problem = table.status.iter_mut().flat_map(|status| &mut status.problem);
            let texts = problem.flat_map(|problem| [&mut problem.message, &mut problem.hint]);
            for words in texts.chain(table.events.iter_mut().map(|event| &mut event.detail)) {
                *words = text::storable(words);
            }
        }
        report.events.iter_mut().for_each(|event| event.detail = text::storable(&event.detail));
        self.call("_record", Access::Write, &report)
    }

    pub fn log(self, event: &str, detail: &str) -> Option<()> {
        self.call("_log", Access::Write, &json!({ "event": event, "detail": detail }))
    }

    pub fn forget_removed(self) -> Option<()> {
        self.call("_forget_removed", Access::Write, &())
    }

    pub fn slot_created(self, home: &str, confirmed: Lsn) -> Option<()> {
        self.call("_slot_created", Access::Write, &json!({ "home": home, "confirmed": confirmed }))
    }

    pub fn set_standbys(self, standbys: &[String]) -> Option<()> {
        self.call("_set_standbys", Access::Write, &standbys)
    }

    pub fn failed_over(self, home: &str) -> Option<()> {
        self.call("_failed_over", Access::Write, &home)
    }

    /// `gap` says why changes are lost, if any are.
    pub fn slot_given_up(self, gap: Option<&str>) -> Option<()> {
        self.call("_slot_given_up", Access::Write, &gap)
    }
}
