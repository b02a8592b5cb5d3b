//! Deletes the objects of a removed table, or takes those of another server over.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery::{Client, Error, TableRef};
use bq_cdc_core::failure::Failure;
use bq_cdc_core::freshness::store::{self, Row};
use bq_cdc_core::objects::Objects;
use bq_cdc_core::objects::errand::{Sweep, Treatment};
use bq_cdc_core::scheduler::{Scheduler, Table};
use bq_cdc_core::time::Backoff;
use bq_cdc_protocol::intent::{Destination, Errand, ErrandKind};
use tokio::time::sleep;

use crate::sink::{Dataset, Ledger, objects};
use crate::support::clock::postgres_micros;
use crate::support::retry::retry;
use crate::table::{Database, Task};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
/// Before looking again: whoever wrote there last may have had a creation on its way.
const AFTERMATH: Duration = Duration::from_secs(1);

struct Sweeper<'a> {
    client: &'a Client,
    scheduler: &'a Scheduler,
    dataset: Arc<Dataset>,
    sweep: Sweep<'a>,
    /// Objects with one of the table's names that are someone else's.
    spared: BTreeSet<String>,
}

/// Keeps trying, and returns once it is done or a user has given it up.
pub async fn run(database: Arc<Database>, errand: Errand) {
    tokio::select! {
        () = persist(&database, &errand) => database.scheduler.handle_done(errand.id),
        () = database.scheduler.until_withdrawn(errand.id) => {}
    }
}

async fn persist(database: &Database, errand: &Errand) {
    let scheduler = &database.scheduler;
    let place =
        Destination { project: errand.project.clone(), dataset: errand.dataset.clone(), location: None };
    let mut sweeper = Sweeper {
        client: &database.services.client,
        scheduler,
        dataset: database.datasets.get(&place),
        sweep: Sweep { errand, server: &scheduler.server().owner, has_heir: false },
        spared: BTreeSet::new(),
    };
    let (verb, participle, event) = match errand.kind {
        ErrandKind::Delete => ("delete the data of", "deleted", "data_dropped"),
        ErrandKind::Claim | ErrandKind::Adopt => ("take over", "taken over", "objects_taken"),
    };
    let (name, mut backoff, mut last_error) = (sweeper.sweep.object(&errand.bq_name), RETRIES, None);
    let mut attempt = async || {
        sweeper.sweep.has_heir = bequeath(database, errand).await?;
        sweeper.sweep_twice().await?;
        if errand.kind == ErrandKind::Delete && !sweeper.spared.contains(&errand.bq_name) {
            unlist(database, errand).await?;
        }
        Ok::<_, Failure>(())
    };
    while let Err(Failure { problem, is_denied, .. }) = attempt().await {
        // No table waits for a former place, and this identity could not delete what is there either.
        if errand.kind == ErrandKind::Claim && is_denied {
            let cause = problem.message;
            return scheduler
                .log("error", format!("{name} is not taken over, so drop_data will leave it: {cause}."));
        }
        let detail = format!("Cannot {verb} {name} yet: {}. {}", problem.message, problem.hint);
        if last_error.replace(problem.hint.clone()) != Some(problem.hint) {
            scheduler.log("error", detail);
        }
        sleep(backoff.delay()).await;
    }
    let spared: String =
        sweeper.spared.iter().map(|name| format!(" {name} is not this table's, and stays.")).collect();
    // It has no count, since an earlier session may have done a part.
    scheduler.log(event, format!("The objects of {name} were {participle}.{spared}"));
}

/// A table that waits for the deletion is to get what users have set on the objects. False if none waits.
async fn bequeath(database: &Database, errand: &Errand) -> Result<bool, Failure> {
    let is_waiting = |table: &Arc<Table>| {
        let TableRef { project, dataset, table: name } = table.public_table();
        errand.is_about(&project, &dataset, &name)
            && table.is_readable
            && !table.is_removed()
            && table.intent().departure.is_none()
    };
    while errand.kind == ErrandKind::Delete
        && let Some(heir) = database.scheduler.tables().into_iter().find(is_waiting)
        && let Some(Task { sink, .. }) = database.task(heir.id)
    {
        let mut known = Objects::new(&heir, Vec::new());
        tokio::select! {
            made = objects::drive(&sink, &mut known, Objects::make_bequests) => return made.map(|()| true),
            // Another may have taken its place.
            () = heir.until(|| heir.is_removed().then_some(())) => {}
        }
    }
    Ok(false)
}

/// Takes a table whose objects are gone out of `_bq_cdc_sync`.
async fn unlist(Database { services, .. }: &Database, errand: &Errand) -> Result<(), Failure> {
    let mut ledger = Ledger::new(&errand.project, &errand.dataset);
    let found = retry(|| services.client.get_table(&ledger.table)).await?;
    match found.is_some_and(|found| store::is_ours(&found)) {
        true => ledger.write(services, &Row::deleting(&errand.bq_name, postgres_micros())).await,
        false => Ok(()),
    }
}

impl Sweeper<'_> {
    async fn sweep_twice(&mut self) -> Result<(), Error> {
        self.sweep().await?;
        sleep(AFTERMATH).await;
        self.sweep().await
    }

    async fn sweep(&mut self) -> Result<(), Error> {
        let client = self.client;
        for (function, name) in self.sweep.functions() {
            let Some(routine) = retry(|| client.get_routine(&name)).await? else { continue };
            match &self.sweep.judge_function(function, &routine) {
                Treatment::Delete => retry(|| client.delete_routine(&name)).await?,
                Treatment::Relabel(ours) => {
                    self.scheduler.end_departures(self.sweep.errand).await;
                    retry(|| client.put_routine(&name, ours)).await?;
                }
                Treatment::Spare => drop(self.spared.insert(name.table)),
                Treatment::Nothing => {}
            }
        }
        let listed = self.dataset.list(client).await?;
        for name in self.sweep.names(listed.iter().map(String::as_str)) {
            let Some(object) = retry(|| client.get_table(&name)).await? else { continue };
            match &self.sweep.judge_object(&object) {
                Treatment::Delete => retry(|| client.delete_table(&name)).await?,
                Treatment::Relabel(patch) => {
                    self.scheduler.end_departures(self.sweep.errand).await;
                    retry(|| client.patch_table(&name, patch)).await?;
                }
                Treatment::Spare => drop(self.spared.insert(name.table)),
                Treatment::Nothing => {}
            }
        }
        Ok(())
    }
}
