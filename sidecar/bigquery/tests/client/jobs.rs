use bq_cdc_bigquery::{ErrorKind, JobRef};
use serde_json::json;

use crate::http_mock::Reply;
use crate::rig::{Rig, refusal};

fn job() -> JobRef {
    JobRef { project: "p".into(), location: "EU".into(), id: "j_1".into() }
}

#[tokio::test]
async fn a_job_is_started_and_cancelled_under_its_own_name() {
    let rig = Rig::start().await;
    let client = rig.client();
    client.insert_job(&job(), "SELECT 1", &[("a", "b")]).await.unwrap();
    let sent = rig.rest.last().json();
    assert_eq!(sent["jobReference"], json!({ "projectId": "p", "location": "EU", "jobId": "j_1" }));
    assert_eq!(
        sent["configuration"],
        json!({ "labels": { "a": "b" }, "query": { "query": "SELECT 1", "useLegacySql": false } })
    );
    client.cancel_job(&job()).await.unwrap();
    assert_eq!(rig.rest.last().line, "POST /bigquery/v2/projects/p/jobs/j_1/cancel?location=EU");

    rig.rest.reply([refusal(409, "duplicate")]);
    assert_eq!(client.insert_job(&job(), "", &[]).await.unwrap_err().kind, ErrorKind::AlreadyExists);
}

#[tokio::test]
async fn a_job_is_missing_running_failed_or_done() {
    let rig = Rig::start().await;
    let client = rig.client();
    rig.rest.reply([
        refusal(404, "notFound"),
        Reply::Json(
            200,
            json!({ "status": { "state": "RUNNING" }, "configuration": { "labels": { "a": "b" } } }),
        ),
        Reply::Json(200, json!({ "status": { "state": "DONE", "errorResult": { "reason": "notFound" } } })),
        Reply::Json(
            200,
            json!({
                "status": { "state": "DONE", "errors": [{ "reason": "invalid" }] },
                "statistics": { "query": { "numDmlAffectedRows": "7" } },
            }),
        ),
        Reply::Json(200, json!({})),
    ]);
    let get = async || client.get_job(&job()).await;
    assert!(get().await.unwrap().is_none());
    let running = get().await.unwrap().unwrap();
    assert!(running.outcome.is_none() && running.labels["a"] == "b");
    // It is the job's table that is missing here, and not the job.
    assert_eq!(get().await.unwrap().unwrap().outcome.unwrap().unwrap_err().kind, ErrorKind::NotFound);
    assert_eq!(get().await.unwrap().unwrap().outcome.unwrap().unwrap(), Some(7));
    assert_eq!(get().await.unwrap_err().kind, ErrorKind::Transient);
    assert_eq!(rig.rest.last().line, "GET /bigquery/v2/projects/p/jobs/j_1?location=EU");
}
