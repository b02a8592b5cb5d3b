//! One table or view: its definitions over time, its streams and its rows.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value as Json, json};

use super::access::Access;
use super::rows::Rows;
use crate::control::Micros;
use crate::definition::{Definition, MAX_PARTITIONS};
use crate::error::{ApiError, ApiResult, require};
use crate::names::TableId;
use crate::value::time;
use crate::wire;
use crate::write::{Batch, Stream, Undecoded};

/// A table's rows at the moment when its changes were last applied.
pub struct Baseline {
    pub at: Micros,
    /// A list of encoded `Cells`.
    pub rows: Vec<u8>,
}

/// One life of a table or view. Creating the name again makes another `Table`.
///
/// Locks are taken in the order catalog, `streams`, `rows`. A read may hold `rows` for seconds, so the last
/// two are taken only where blocking is allowed.
pub struct Table {
    pub id: TableId,
    pub location: String,
    pub created: Micros,
    /// Whether a table of this name existed before.
    pub recreated: bool,
    /// Every definition it has had, oldest first, and when each was made.
    pub(super) history: Mutex<Vec<(Micros, Arc<Definition>)>>,
    /// An encoded interval.
    pub max_staleness: Mutex<Option<Vec<u8>>>,
    /// When the changes that have come are applied, and that is billed.
    pub merge_due: Mutex<Option<Micros>>,
    pub(super) baseline: Mutex<Option<Arc<Baseline>>>,
    pub access: Mutex<Access>,
    /// Those that the default stream has written to.
    pub(super) partitions: Mutex<HashSet<Option<i64>>>,
    pub streamed_rows: AtomicU64,
    pub streams: Mutex<HashMap<String, Stream>>,
    pub(super) rows: Mutex<Rows>,
}

impl Table {
    pub fn definition(&self) -> Arc<Definition> {
        self.definition_at(Micros::MAX)
    }

    /// The definition in force at that moment, or else the first.
    pub fn definition_at(&self, moment: Micros) -> Arc<Definition> {
        let history = self.history.lock();
        history[history.iter().rposition(|(since, _)| *since <= moment).unwrap_or(0)].1.clone()
    }

    fn modified(&self) -> Micros {
        self.history.lock().last().map_or(self.created, |(since, _)| *since)
    }

    pub(super) fn etag(&self) -> String {
        format!("{:x}.{}", self.created, self.history.lock().len())
    }

    /// Makes the batches visible, all at once.
    pub fn store(&self, batches: impl IntoIterator<Item = Batch>) {
        let mut rows = self.rows.lock();
        for batch in batches {
            self.streamed_rows.fetch_add(batch.count() as u64, Ordering::Relaxed);
            rows.push(batch);
        }
    }

    /// False if the batch would give the table too many partitions. One that is not decoded yet passes.
    pub fn admit_partitions(&self, batch: &Batch) -> bool {
        let definition = self.definition();
        let (Batch::Decoded { changes, .. }, true) = (batch, definition.is_partitioned()) else {
            return true;
        };
        let mut known = self.partitions.lock();
        let all = changes.iter().map(|change| definition.partition_of(&change.row));
        let new: HashSet<_> = all.filter(|partition| !known.contains(partition)).collect();
        let fits = known.len() + new.len() <= MAX_PARTITIONS;
        known.extend(new.into_iter().filter(|_| fits));
        fits
    }

    /// The current rows, with any deferred appends decoded.
    pub fn read(&self) -> ApiResult<MutexGuard<'_, Rows>> {
        let mut rows = self.rows.lock();
        rows.settle()
            .map_err(|cause| ApiError::invalid(format!("Table {} holds a bad row: {cause}", self.id)))?;
        Ok(rows)
    }

    pub fn mutations(&self) -> u64 {
        self.rows.lock().mutations
    }

    pub fn deferred(&self) -> Vec<Undecoded> {
        self.rows.lock().deferred()
    }

    pub fn take_deferred(&self) -> Vec<Undecoded> {
        self.rows.lock().take_deferred()
    }

    pub fn staleness(&self) -> Micros {
        self.max_staleness.lock().as_deref().map_or(0, time::interval_micros)
    }

    /// Does what a background job does, after which BigQuery need apply nothing for `max_staleness`.
    pub fn freeze(&self, now: Micros) -> ApiResult<()> {
        let current = self.read()?;
        require(!self.definition().key.is_empty(), || {
            format!("Table {} needs a key to serve stale rows", self.id)
        })?;
        let mut rows = Vec::new();
        current.iter().for_each(|row| wire::push_item(&mut rows, row));
        *self.baseline.lock() = Some(Arc::new(Baseline { at: now, rows }));
        Ok(())
    }

    /// When changes were last applied. Without `max_staleness`, that is as they arrive only if `is_eager`.
    pub fn applied_at(&self, now: Micros, is_eager: bool) -> Option<Micros> {
        if self.staleness() == 0 && !is_eager {
            return self.baseline.lock().as_ref().map(|baseline| baseline.at);
        }
        let baseline = self.baseline(now);
        // The watermark never goes back, also if the option is raised.
        self.baseline.lock().clone_from(&baseline);
        Some(baseline.map_or(now, |baseline| baseline.at))
    }

    /// What queries read, if not the current rows.
    pub fn baseline(&self, now: Micros) -> Option<Arc<Baseline>> {
        let staleness = self.staleness();
        self.baseline.lock().clone().filter(|baseline| now < baseline.at + staleness)
    }

    pub fn to_json(&self) -> Json {
        let definition = self.definition();
        let TableId { project, dataset, table } = &self.id;
        let mut json = Json::from(definition.resource.clone());
        json["kind"] = json!("bigquery#table");
        json["id"] = json!(self.id.to_string());
        json["tableReference"] = json!({"projectId": project, "datasetId": dataset, "tableId": table});
        json["type"] = json!(if definition.view.is_some() { "VIEW" } else { "TABLE" });
        json["etag"] = json!(self.etag());
        json["location"] = json!(self.location);
        json["creationTime"] = json!((self.created / 1000).to_string());
        json["lastModifiedTime"] = json!((self.modified() / 1000).to_string());
        // BigQuery leaves buffered rows out of this figure, and here every row is a streamed one.
        json["numRows"] = json!("0");
        if let rows @ 1.. = self.streamed_rows.load(Ordering::Relaxed) {
            json["streamingBuffer"] = json!({"estimatedRows": rows.to_string()});
        }
        json
    }
}
