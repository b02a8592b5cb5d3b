//! Deletes the objects of a removed table.
//!
//! Its state is gone, so they are found by their names and told by their labels. Postgres keeps the
//! request until this reports it done, and every step can be repeated.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery::{Client, TableRef};
use bq_cdc_core::failure::Failure;
use bq_cdc_core::googlesql::history::{self, COMPACTED, CURRENT, VERSIONS};
use bq_cdc_core::objects::definition::Owner;
use bq_cdc_core::state::Physical;
use bq_cdc_core::time::Backoff;
use bq_cdc_protocol::intent::{Removal, WriteMode};
use tokio::time::sleep;

use crate::support::retry::retry;
use crate::table::Database;

const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
/// Before looking again: the table's task may have been stopped with a creation on its way.
const AFTERMATH: Duration = Duration::from_secs(1);

struct Sweeper<'a> {
    client: &'a Client,
    removal: &'a Removal,
    deleted: usize,
    /// Objects with one of the table's names that are someone else's.
    spared: BTreeSet<String>,
}

/// Keeps trying, and returns once they are gone.
pub async fn run(database: Arc<Database>, removal: Removal) {
    let mut sweeper =
        Sweeper { client: &database.services.client, removal: &removal, deleted: 0, spared: BTreeSet::new() };
    let (name, mut backoff, mut last_error) = (object(&removal, &removal.bq_name), RETRIES, None);
    while let Err(Failure { problem, .. }) = sweeper.sweep_twice().await {
        let detail = format!("Cannot delete the data of {name} yet: {}. {}", problem.message, problem.hint);
        if last_error.replace(problem.hint.clone()) != Some(problem.hint) {
            database.scheduler.log("error", detail);
        }
        sleep(backoff.delay()).await;
    }
    let spared = sweeper.spared.iter().map(|name| format!(" {name} is not this table's, and stays."));
    let detail = format!("{} objects of {name} were deleted.{}", sweeper.deleted, spared.collect::<String>());
    database.scheduler.log("data_dropped", detail);
    database.scheduler.handle_deleted(removal.id);
}

fn object(removal: &Removal, name: &str) -> TableRef {
    TableRef { project: removal.project.clone(), dataset: removal.dataset.clone(), table: name.into() }
}

impl Sweeper<'_> {
    async fn sweep_twice(&mut self) -> Result<(), Failure> {
        self.sweep().await?;
        sleep(AFTERMATH).await;
        self.sweep().await
    }

    async fn sweep(&mut self) -> Result<(), Failure> {
        let Self { client, removal: removal @ Removal { bq_name, source, write_mode, .. }, .. } = *self;
        let owner = Owner { source, mode: *write_mode };
        if *write_mode == WriteMode::AppendOnly {
            let name = object(removal, &history::function_name(bq_name));
            if let Some(routine) = retry(|| client.get_routine(&name)).await?
                && self.claims(&name.table, owner.check_routine(&name, &routine).is_ok())
            {
                retry(|| client.delete_routine(&name)).await?;
                self.deleted += 1;
            }
        }
        for name in self.names().await?.iter().map(|name| object(removal, name)) {
            if let Some(object) = retry(|| client.get_table(&name)).await?
                && self.claims(&name.table, owner.check(&name, &object).is_ok())
            {
                retry(|| client.delete_table(&name)).await?;
                self.deleted += 1;
            }
        }
        Ok(())
    }

    fn claims(&mut self, name: &str, is_ours: bool) -> bool {
        self.spared.extend((!is_ours).then(|| name.into()));
        is_ours
    }

    /// The names that the table's objects may have, views before what they read.
    async fn names(&self) -> Result<Vec<String>, Failure> {
        let (bq_name, place) = (&self.removal.bq_name, self.removal);
        let (suffixes, is_numbered): (&[&str], fn(&str) -> bool) = match self.removal.write_mode {
            WriteMode::CurrentState => (&[""], Physical::is_mirror_suffix),
            WriteMode::AppendOnly => (&[VERSIONS, CURRENT, COMPACTED, ""], |suffix| {
                suffix.strip_prefix(COMPACTED).is_some_and(|rest| rest.starts_with("__"))
            }),
        };
        let listed = retry(|| self.client.list_tables(&place.project, &place.dataset)).await?;
        let names = listed.into_iter().map(|(name, _)| name);
        let numbered = names.filter(|name| name.strip_prefix(bq_name).is_some_and(is_numbered));
        Ok(suffixes.iter().map(|suffix| format!("{bq_name}{suffix}")).chain(numbered).collect())
    }
}
