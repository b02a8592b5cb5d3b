//! Deletes the objects of a removed table.
//!
//! Its state is gone, so they are found by their names and told by their labels. Postgres keeps the
//! request until this reports it done, and every step can be repeated.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery::Client;
use bq_cdc_protocol::intent::{Removal, WriteMode};
use bq_cdc_protocol::message::Destination;
use tokio::time::sleep;

use super::Dataset;
use super::definition::Owner;
use super::physical::Physical;
use crate::failure::{Failure, persist};
use crate::history::{self, COMPACTED, CURRENT, VERSIONS};
use crate::pace::Backoff;
use crate::session::Session;

const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
/// Before looking again: the table's task may have been stopped with a creation on its way.
const AFTERMATH: Duration = Duration::from_secs(1);

struct Sweeper<'a> {
    client: &'a Client,
    dataset: &'a Dataset,
    removal: &'a Removal,
    deleted: usize,
    /// Objects with one of the table's names that are someone else's.
    spared: BTreeSet<String>,
}

/// Keeps trying, and returns once they are gone.
pub async fn remove(session: Arc<Session>, removal: Removal) {
    let Removal { project, dataset, .. } = removal.clone();
    let (dataset, client) =
        (Dataset::new(Destination { project, dataset, location: None }), &session.services.client);
    let mut sweeper =
        Sweeper { client, dataset: &dataset, removal: &removal, deleted: 0, spared: BTreeSet::new() };
    let (name, mut backoff, mut last_error) = (dataset.table(&removal.bq_name), RETRIES, None);
    while let Err(Failure { problem, .. }) = sweeper.sweep_twice().await {
        let detail = format!("Cannot delete the data of {name} yet: {}. {}", problem.message, problem.hint);
        if last_error.replace(problem.hint.clone()) != Some(problem.hint) {
            session.journal.log("error", detail);
        }
        sleep(backoff.delay()).await;
    }
    let spared = sweeper.spared.iter().map(|name| format!(" {name} is not this table's, and stays."));
    let detail = format!("{} objects of {name} were deleted.{}", sweeper.deleted, spared.collect::<String>());
    session.journal.log("data_dropped", detail);
}

impl Sweeper<'_> {
    async fn sweep_twice(&mut self) -> Result<(), Failure> {
        self.sweep().await?;
        sleep(AFTERMATH).await;
        self.sweep().await
    }

    async fn sweep(&mut self) -> Result<(), Failure> {
        let Self { client, dataset, removal: Removal { bq_name, source, write_mode, .. }, .. } = *self;
        let owner = Owner { source, mode: *write_mode };
        if *write_mode == WriteMode::AppendOnly {
            let name = dataset.table(&history::function_name(bq_name));
            if let Some(routine) = persist(|| client.get_routine(&name)).await?
                && self.claims(&name.table, owner.check_routine(&name, &routine).is_ok())
            {
                persist(|| client.delete_routine(&name)).await?;
                self.deleted += 1;
            }
        }
        for name in self.names().await?.iter().map(|name| dataset.table(name)) {
            if let Some(object) = persist(|| client.get_table(&name)).await?
                && self.claims(&name.table, owner.check(&name, &object).is_ok())
            {
                persist(|| client.delete_table(&name)).await?;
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
        let (bq_name, place) = (&self.removal.bq_name, self.dataset.table(""));
        let (suffixes, is_numbered): (&[&str], fn(&str) -> bool) = match self.removal.write_mode {
            WriteMode::CurrentState => (&[""], Physical::is_mirror_suffix),
            WriteMode::AppendOnly => (&[VERSIONS, CURRENT, COMPACTED, ""], |suffix| {
                suffix.strip_prefix(COMPACTED).is_some_and(|rest| rest.starts_with("__"))
            }),
        };
        let listed = persist(|| self.client.list_tables(&place.project, &place.dataset)).await?;
        let names = listed.into_iter().map(|(name, _)| name);
        let numbered = names.filter(|name| name.strip_prefix(bq_name).is_some_and(is_numbered));
        Ok(suffixes.iter().map(|suffix| format!("{bq_name}{suffix}")).chain(numbered).collect())
    }
}
