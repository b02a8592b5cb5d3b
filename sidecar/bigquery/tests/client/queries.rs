use std::time::Duration;

use bq_cdc_bigquery::{ErrorKind, TableRef};
use serde_json::{Value, json};

use crate::http_mock::Reply;
use crate::rig::{Rig, soon};

const LIMIT: Duration = Duration::from_secs(60);

fn about() -> TableRef {
    TableRef { project: "p".into(), dataset: "d".into(), table: "t".into() }
}

fn page(mut body: Value) -> Reply {
    body["jobReference"] = json!({ "projectId": "p", "jobId": "j", "location": "asia-east1" });
    Reply::Json(200, body)
}

#[tokio::test]
async fn a_query_is_polled_and_paged_in_its_location() {
    let rig = Rig::start().await;
    rig.rest.reply([
        page(json!({ "jobComplete": false })),
        Reply::Json(503, json!({})),
        page(json!({ "jobComplete": true, "rows": [{ "f": [{ "v": "1" }, { "v": null }] }], "pageToken": "a+=" })),
        page(json!({ "jobComplete": true, "rows": [{ "f": [{ "v": "2" }, { "v": "" }] }] })),
    ]);
    let rows = rig.client().query(&about(), "SELECT a, b FROM t", LIMIT).await.unwrap();
    assert_eq!(rows, [[Some("1".into()), None], [Some("2".into()), Some(String::new())]]);

    let seen = rig.rest.seen();
    assert_eq!(seen.len(), 4);
    assert_eq!(seen[0].line, "POST /bigquery/v2/projects/p/queries");
    assert_eq!(seen[0].json()["query"], "SELECT a, b FROM t");
    assert_eq!(seen[0].json()["useLegacySql"], false);
    let poll = "GET /bigquery/v2/projects/p/queries/j?location=asia-east1";
    let options = "timeoutMs=10000&formatOptions.useInt64Timestamp=true";
    assert_eq!(seen[2].line, format!("{poll}&{options}"));
    assert_eq!(seen[3].line, format!("{poll}&pageToken=a%2B%3D&{options}"));
}

#[tokio::test]
async fn the_job_decides_whether_listed_errors_are_a_failure() {
    let rig = Rig::start().await;
    let client = rig.client();
    let done = page(json!({ "jobComplete": true, "errors": [{ "reason": "invalid" }] }));
    rig.rest.reply([done.clone(), Reply::Json(200, json!({ "status": { "state": "DONE" } }))]);
    assert!(client.query(&about(), "DROP TABLE t", LIMIT).await.unwrap().is_empty());
    assert_eq!(rig.rest.last().line, "GET /bigquery/v2/projects/p/jobs/j?location=asia-east1");

    let failed = json!({ "status": { "state": "DONE", "errorResult": { "reason": "jobBackendError" } } });
    rig.rest.reply([done, Reply::Json(200, failed)]);
    assert_eq!(client.query(&about(), "DROP TABLE t", LIMIT).await.unwrap_err().kind, ErrorKind::Transient);
}

#[tokio::test]
async fn a_result_that_does_not_fit_is_refused_and_not_quoted() {
    let rig = Rig::start().await;
    let client = rig.client();
    for (rows, kind) in [
        (json!([{ "f": [{ "v": [{ "v": "private" }] }] }]), ErrorKind::Invalid),
        (json!(["private"]), ErrorKind::Transient),
    ] {
        rig.rest.reply([page(json!({ "jobComplete": true, "rows": rows }))]);
        let error = client.query(&about(), "SELECT a FROM t", LIMIT).await.unwrap_err();
        assert_eq!(error.kind, kind);
        assert!(!error.message.contains("private"), "{error}");
    }
}

#[tokio::test]
async fn a_job_that_never_ends_is_given_up() {
    let rig = Rig::start().await;
    rig.rest.reply([page(json!({ "jobComplete": false }))]);
    let error = soon(rig.client().query(&about(), "SELECT 1", Duration::from_secs(1))).await.unwrap_err();
    assert_eq!(error.kind, ErrorKind::Transient);
    assert_eq!(error.message, "jobs.query in project p: not done within 1s");
}
