//! The checks that only the sidecar can make. They change nothing in BigQuery.

use std::time::Duration;

use bq_cdc_bigquery::{Client, Error, ErrorKind, TableRef, quote_identifier};
use bq_cdc_protocol::check::{Finding, Request, Status};
use bq_cdc_protocol::message::Destination;
use tokio::time::timeout;

use crate::support::link::{Link, LinkError};
use crate::support::services::Services;

/// Someone is waiting at a prompt.
const CALL_LIMIT: Duration = Duration::from_secs(10);
const MAX_DATASETS: usize = 20;
/// The name of a table that is asked about and never made.
const PROBE: &str = "_bq_cdc_check";
const TABLE_PERMISSIONS: [&str; 5] = [
    "bigquery.tables.get",
    "bigquery.tables.getData",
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
    timeout(CALL_LIMIT, call).await.unwrap_or(Err(Error { kind: ErrorKind::Transient, message }))
}

/// `grant` is the fix if the call was denied.
fn failed(name: &str, error: Error, grant: String) -> Finding {
    let (name, fix) = match error.kind {
        ErrorKind::Credentials => (
            "credentials",
            "Give the sidecar a working --credentials-file, or mend the one it has. It rereads that by itself.".into(),
        ),
        ErrorKind::Denied => (name, grant),
        ErrorKind::Quota => (name, "Wait, or raise the project's BigQuery quota.".into()),
        ErrorKind::NotFound | ErrorKind::Invalid => {
            (name, "Check the project's ID, and that its BigQuery API is enabled. Then call bq_cdc.set_destination.".into())
        }
        _ => (name, NETWORK.into()),
    };
    Finding::error(name, error.message, fix)
}

fn grant(role: &str, on: &str) -> String {
    format!("Grant the sidecar's identity roles/bigquery.{role} on {on}.")
}

async fn examine(client: &Client, request: &Request) -> Vec<Finding> {
    if let Err(error) = briefly(client.probe_token()).await {
        return vec![failed("credentials", error, String::new())];
    }
    let mut findings = vec![Finding::ok("credentials", "they yield a token")];
    let Some(destination) = &request.destination else { return findings };
    let (project, table) = (&destination.project, PROBE.into());
    let probe = TableRef { project: project.clone(), dataset: destination.dataset.clone(), table };
    let (jobs, write_api) = tokio::join!(
        briefly(client.probe_statement(project, "SELECT 1")),
        briefly(client.probe_write_api(&probe))
    );
    let may_query = jobs.is_ok();
    findings.push(match jobs {
        Ok(()) => Finding::ok("jobs", "it may run queries"),
        Err(error) => failed("jobs", error, grant("jobUser", &format!("the project {project}"))),
    });
    findings.push(judge_write_api(write_api));
    for dataset in std::iter::once(&destination.dataset).chain(&request.other_datasets).take(MAX_DATASETS) {
        if !examine_dataset(client, destination, dataset, may_query, &mut findings).await {
            break;
        }
    }
    worst_of_each(findings)
}

fn judge_write_api(answer: Result<(), Error>) -> Finding {
    let enable = || "Run: gcloud services enable bigquerystorage.googleapis.com".into();
    match answer {
        // The table does not exist, and BigQuery says so in either way.
        Err(error)
            if !matches!(error.kind, ErrorKind::NotFound | ErrorKind::Denied)
                || error.message.contains("is disabled") =>
        {
            failed("write_api", error, enable())
        }
        _ => Finding::ok("write_api", "the Storage Write API answers"),
    }
}

/// False if BigQuery cannot be reached, so that asking about more would only take long.
async fn examine_dataset(
    client: &Client,
    Destination { project, location, .. }: &Destination,
    dataset: &str,
    may_query: bool,
    findings: &mut Vec<Finding>,
) -> bool {
    let name = format!("{project}.{dataset}");
    let found = match briefly(client.get_dataset(project, dataset)).await {
        Ok(found) => found,
        Err(error) => {
            let is_reachable = error.kind != ErrorKind::Transient;
            findings.push(failed("dataset", error, grant("dataEditor", &name)));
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
        (None, None) => Finding::ok("location", "US, BigQuery's default for a new dataset"),
    });
    findings.extend(match found {
        Some(_) => judge_permissions(client, project, dataset, may_query).await,
        None if may_query => {
            let create = format!("CREATE SCHEMA {}", quote_identifier(&name));
            let fix =
                format!("Create the dataset {name} yourself. Or: {}", grant("dataEditor", "the project"));
            Some(match briefly(client.probe_statement(project, &create)).await {
                Ok(()) => Finding::ok("permissions", "it may create the dataset"),
                Err(error) => failed("permissions", error, fix),
            })
        }
        None => None,
    });
    true
}

async fn judge_permissions(
    client: &Client,
    project: &str,
    dataset: &str,
    may_query: bool,
) -> Option<Finding> {
    let fix = || grant("dataEditor", &format!("{project}.{dataset}"));
    let create =
        format!("CREATE TABLE {} (id INT64)", quote_identifier(&format!("{project}.{dataset}.{PROBE}")));
    if may_query && let Err(error) = briefly(client.probe_statement(project, &create)).await {
        return Some(failed("permissions", error, fix()));
    }
    match briefly(client.probe_permissions(project, dataset, &TABLE_PERMISSIONS)).await {
        Err(error) => Some(failed("permissions", error, fix())),
        Ok(Some(missing)) if !missing.is_empty() => Some(Finding::error(
            "permissions",
            format!("in {dataset} it lacks {}", missing.join(", ")),
            fix(),
        )),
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
            _ => true,
        }
    };
    findings.iter().enumerate().filter(is_kept).map(|(_, finding)| finding.clone()).collect()
}
