//! The checks that only the sidecar can make. They change nothing in BigQuery.

mod objects;

use std::time::Duration;

use bq_cdc_bigquery::{Client, Error, ErrorKind, TableRef, quote_identifier};
use bq_cdc_protocol::check::{Finding, Request, Status};
use bq_cdc_protocol::message::Problem;
use futures_util::future::join_all;
use tokio::time::timeout;

use crate::events;
use crate::support::link::{Link, LinkError};
use crate::support::services::Services;

/// Someone is waiting at a prompt.
const CALL_LIMIT: Duration = Duration::from_secs(10);
const MAX_DATASETS: usize = 20;
/// The name of a table that is asked about and never made.
const PROBE: &str = "_bq_cdc_check";
const TABLE_PERMISSIONS: [&str; 6] = [
    "bigquery.tables.get",
    "bigquery.tables.getData",
    "bigquery.tables.getIamPolicy",
    "bigquery.tables.update",
    "bigquery.tables.updateData",
    "bigquery.tables.delete",
];
const NETWORK: &str =
    "Check the sidecar's network, its --rest-endpoint and --write-endpoint, and BigQuery's status.";

pub async fn serve(services: &Services, mut link: Link) -> Result<(), LinkError> {
    let (request, _) = link.receive::<Request>().await?;
    link.send(&env!("CARGO_PKG_VERSION")).await?;
    tokio::select! {
        findings = examine(&services.client, &request) => link.send(&findings).await,
        // Nothing more is sent, so this is the caller hanging up.
        _ = link.receive::<()>() => Ok(()),
    }
}

async fn briefly<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let message = format!("Google gave no answer within {CALL_LIMIT:?}");
    timeout(CALL_LIMIT, call).await.unwrap_or(Err(Error::new(ErrorKind::Transient, message)))
}

fn failed(name: &str, error: Error) -> Finding {
    let (name, fix) = match error.kind {
        ErrorKind::Credentials => (
            "credentials",
            "Give the sidecar a working --credentials-file, or mend the one it has. It rereads that by itself.".into(),
        ),
        ErrorKind::Denied => (name, error.fix.unwrap_or_default()),
        ErrorKind::Quota => (name, "Wait, or raise the project's BigQuery quota.".into()),
        ErrorKind::NotFound | ErrorKind::Invalid => {
            (name, "Check the project's ID, and that its BigQuery API is enabled. Then call bq_cdc.set_destination.".into())
        }
        _ => (name, NETWORK.into()),
    };
    Finding::error(name, error.message, fix)
}

async fn examine(client: &Client, request: &Request) -> Vec<Finding> {
    if let Err(error) = briefly(client.probe_token()).await {
        return vec![failed("credentials", error)];
    }
    let mut findings = vec![Finding::ok("credentials", "they yield a token")];
    let Some(destination) = &request.destination else { return findings };
    let probe_in = |dataset: &String| TableRef {
        project: destination.project.clone(),
        dataset: dataset.clone(),
        table: PROBE.into(),
    };
    let look_at = async |dataset| {
        briefly(objects::examine(client, request, &probe_in(dataset))).await.unwrap_or_else(|error| {
            // Other checks give the cause as an error.
            vec![Finding { status: Status::Warning, name: "names".into(), ..failed("names", error) }]
        })
    };
    if let Some(table) = request.tables.first().filter(|_| request.is_plan) {
        return look_at(&table.dataset).await;
    }
    let probe = probe_in(&destination.dataset);
    let (jobs, write_api) = tokio::join!(
        briefly(client.probe_statement(&probe, "SELECT 1")),
        briefly(client.probe_write_api(&probe))
    );
    let may_query = jobs.is_ok();
    findings.push(match jobs {
        Ok(()) => Finding::ok("jobs", "it may run queries"),
        Err(error) => failed("jobs", error),
    });
    findings.push(judge_write_api(write_api));
    for dataset in std::iter::once(&destination.dataset).chain(&request.other_datasets).take(MAX_DATASETS) {
        if !examine_dataset(client, &probe_in(dataset), &destination.location, may_query, &mut findings).await
        {
            break;
        }
        findings.extend(look_at(dataset).await);
    }
    if request.other_datasets.len() >= MAX_DATASETS {
        let detail = format!("only the first {MAX_DATASETS} datasets were checked");
        findings.push(Finding::warning(
            "dataset",
            detail,
            "bq_cdc.problems shows what the others' tables lack.",
        ));
    }
    findings
        .extend(join_all(request.subscriptions.iter().map(|name| examine_subscription(client, name))).await);
    worst_of_each(findings)
}

async fn examine_subscription(client: &Client, subscription: &str) -> Finding {
    match briefly(client.probe_subscription(subscription)).await {
        Ok(()) => Finding::ok("subscriptions", "it may pull them"),
        Err(error) => {
            let Problem { message, hint } = events::explain(error);
            Finding::error("subscriptions", message, hint)
        }
    }
}

fn judge_write_api(answer: Result<(), Error>) -> Finding {
    // The table does not exist, and BigQuery says so in either way.
    let is_missing = |error: &Error| {
        error.kind == ErrorKind::NotFound
            || error.kind == ErrorKind::Denied && error.message.contains("or it may not exist")
    };
    match answer {
        Err(error) if !is_missing(&error) => failed("write_api", error),
        _ => Finding::ok("write_api", "the Storage Write API answers"),
    }
}

/// False if BigQuery cannot be reached, so that asking about more would only take long.
async fn examine_dataset(
    client: &Client,
    probe @ TableRef { project, dataset, .. }: &TableRef,
    location: &Option<String>,
    may_query: bool,
    findings: &mut Vec<Finding>,
) -> bool {
    let name = format!("{project}.{dataset}");
    let found = match briefly(client.get_dataset(project, dataset)).await {
        Ok(found) => found,
        Err(error) => {
            let is_reachable = error.kind != ErrorKind::Transient;
            findings.push(failed("dataset", error));
            return is_reachable;
        }
    };
    let presence = if found.is_some() { "exists" } else { "will be created" };
    findings.push(Finding::ok("dataset", format!("{dataset} {presence}")));
    findings.push(match (&found, location) {
        (Some(found), Some(wanted)) if !found.location.eq_ignore_ascii_case(wanted) => Finding::error(
            "location",
            format!("the dataset {name} is in {}, not in {wanted}", found.location),
            format!(
                "Call bq_cdc.set_destination with location => '{}', or with another dataset.",
                found.location
            ),
        ),
        (Some(found), _) => Finding::ok("location", &found.location),
        (None, Some(wanted)) => Finding::ok("location", wanted),
        (None, None) => Finding::ok("location", "the project's default, or else US"),
    });
    findings.extend(match found {
        Some(_) => judge_permissions(client, probe, may_query).await,
        None if may_query => {
            let create = format!("CREATE SCHEMA {}", quote_identifier(&name));
            Some(match briefly(client.probe_statement(probe, &create)).await {
                Ok(()) => Finding::ok("permissions", "it may create the dataset"),
                Err(error) => failed("permissions", error),
            })
        }
        None => None,
    });
    true
}

async fn judge_permissions(client: &Client, probe: &TableRef, may_query: bool) -> Option<Finding> {
    let TableRef { project, dataset, .. } = probe;
    let create = format!("CREATE TABLE {} (id INT64)", probe.quoted());
    if may_query && let Err(error) = briefly(client.probe_statement(probe, &create)).await {
        return Some(failed("permissions", error));
    }
    match briefly(client.probe_permissions(project, dataset, &TABLE_PERMISSIONS)).await {
        Err(error) => Some(failed("permissions", error)),
        Ok(Some(missing)) if !missing.is_empty() => {
            let lack = Error::new(ErrorKind::Denied, format!("in {dataset} it lacks {}", missing.join(", ")));
            Some(failed("permissions", client.advise(lack, project, dataset)))
        }
        Ok(_) if !may_query => None,
        Ok(Some(_)) => Some(Finding::ok("permissions", "it may create, write and delete tables")),
        Ok(None) => Some(Finding::ok("permissions", "it may create tables; none to test writing on")),
    }
}

/// For each check, its distinct failures, or else its first success.
fn worst_of_each(findings: Vec<Finding>) -> Vec<Finding> {
    let is_kept = |&(index, finding): &(usize, &Finding)| {
        let mut alike = findings.iter().enumerate().filter(|(_, other)| other.name == finding.name);
        match finding.status {
            Status::Ok => alike.all(|(at, other)| other.status == Status::Ok && at >= index),
            _ if finding.name == "credentials" => {
                alike.all(|(at, other)| other.status == Status::Ok || at >= index)
            }
            _ => !findings[..index].contains(finding),
        }
    };
    findings.iter().enumerate().filter(is_kept).map(|(_, finding)| finding.clone()).collect()
}
