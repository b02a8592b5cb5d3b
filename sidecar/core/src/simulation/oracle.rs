//! What BigQuery must hold, worked out from the model's WAL and the rows alone.

use std::collections::BTreeSet;

use bq_cdc_protocol::intent::WriteMode;
use bq_cdc_protocol::message::Phase;

use super::bigquery::{BigQuery, HistoryRow, Stored};
use super::postgres::{self, Entry, PLACES, Postgres, Rows};

fn public<T>(bigquery: &BigQuery, relation: usize, read: impl FnOnce(&Stored) -> T) -> Option<T> {
    let (dataset, name) = PLACES[relation];
    bigquery.objects.borrow().get(&(dataset.into(), name.into())).map(read)
}

/// Whether the object under the relation's name is another server's.
pub fn is_taken(bigquery: &BigQuery, postgres: &Postgres, relation: usize) -> bool {
    public(bigquery, relation, |stored| stored.object.labels["bq_cdc_owner"] != postgres.owner) == Some(true)
}

/// The rows that a query on the table's name gives.
pub fn shown(bigquery: &BigQuery, postgres: &Postgres, relation: usize) -> Option<Rows> {
    if postgres.modes[relation] == WriteMode::AppendOnly {
        return public(bigquery, relation, |stored| {
            replay(stored.history.iter().map(|(_, row)| row).collect())
        });
    }
    let (dataset, query) =
        (PLACES[relation].0, public(bigquery, relation, |view| view.object.view.clone())??);
    let objects = bigquery.objects.borrow();
    let (_, table) =
        objects.iter().find(|(name, _)| name.0 == dataset && query.contains(&format!("`{}` AS", name.1)))?;
    Some(table.mirror.iter().filter_map(|(&key, &(_, value))| Some((key, value?))).collect())
}

fn is_copied(row: &HistoryRow) -> bool {
    row.sort_keys[2].starts_with("copy/")
}

/// The last complete copy, and every change after it.
fn replay(mut history: Vec<&HistoryRow>) -> Rows {
    history.sort_by(|one, other| one.sort_keys.cmp(&other.sort_keys));
    let start = history.iter().rfind(|row| row.completes_copy).map_or("", |row| &row.sort_keys[0]);
    let counts =
        |row: &&&HistoryRow| row.sort_keys[0] == start || *row.sort_keys[0] > *start && !is_copied(row);
    let mut rows = Rows::new();
    for row in history.iter().filter(counts) {
        match row.change.as_str() {
            "TRUNCATE" => rows.clear(),
            "DELETE" => drop(rows.remove(&row.key)),
            "RESYNC" => {}
            _ => drop(rows.insert(row.key, row.value)),
        }
    }
    rows
}

/// For a server that has settled. `is_contested` is whether a server has ever been told to take over.
pub fn check(
    bigquery: &BigQuery,
    postgres: &Postgres,
    server: usize,
    is_contested: bool,
) -> Result<(), String> {
    for (place, entry) in postgres.entries.iter().enumerate() {
        let (relation, name) = (entry.relation, format!("table {} of server {server}", entry.intent.id));
        // After a takeover, the other server may have replaced or deleted what a removed table left.
        if is_taken(bigquery, postgres, relation) || is_contested && !entry.is_live() {
            continue;
        }
        let is_last = postgres.entries[place + 1..].iter().all(|later| later.relation != relation);
        if entry.is_live() && entry.is_streaming()
            || !entry.is_live()
                && is_last
                && entry.owed_from.is_some()
                && entry.status.phase == Phase::Streaming
        {
            let (found, wanted) = (
                shown(bigquery, postgres, relation),
                postgres.rows(relation, entry.until.unwrap_or(postgres.wal.len())),
            );
            if found.as_ref() != Some(&wanted) {
                return Err(format!("{name} lacks changes: it shows {found:?} for {wanted:?}"));
            }
        }
        if entry.intent.write_mode == WriteMode::AppendOnly {
            let checked = public(bigquery, relation, |stored| check_history(stored, postgres, server, entry));
            checked.unwrap_or(Ok(())).map_err(|fault| format!("{name} {fault}"))?;
        }
    }
    Ok(())
}

fn check_history(stored: &Stored, postgres: &Postgres, server: usize, entry: &Entry) -> Result<(), String> {
    let (mut copied, mut changes) = (BTreeSet::new(), BTreeSet::new());
    for (_, row) in stored.history.iter().filter(|(writer, _)| *writer == server) {
        let is_new = match is_copied(row) {
            true => copied.insert(&row.sort_keys),
            false => changes.insert(row.sort_keys[1].as_str()),
        };
        if !is_new {
            return Err(format!("has {:?} twice", row.sort_keys));
        }
    }
    let is_replicated = |commit: usize| {
        let has = |other: &Entry| {
            other.relation == entry.relation
                && other.from < commit
                && other.until.is_none_or(|until| commit < until)
        };
        postgres.entries.iter().any(has)
    };
    let owed = entry
        .owed_from
        .map_or(0..0, |from| postgres::number(from)..entry.until.unwrap_or(postgres.wal.len()));
    for (commit, all) in postgres.wal.iter().enumerate() {
        for (ordinal, _) in all.iter().enumerate().filter(|(_, change)| change.0 == entry.relation) {
            match changes.contains(format!("{:016x}/{ordinal:016x}", postgres::lsn(commit).0).as_str()) {
                false if owed.contains(&commit) => {
                    return Err(format!("lacks change {ordinal} of commit {commit}"));
                }
                true if !is_replicated(commit) => {
                    return Err(format!("has commit {commit}, when it was not replicated"));
                }
                _ => {}
            }
        }
    }
    Ok(())
}
