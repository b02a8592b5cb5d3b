use std::time::Duration;

use bq_cdc_bigquery::{ErrorKind, Field, Mode, Table, TableRef};
use serde_json::json;

use crate::http_mock::Reply;
use crate::rig::{Rig, refusal, table};

#[tokio::test]
async fn datasets_are_read_and_created() {
    let rig = Rig::start().await;
    let client = rig.client();
    assert_eq!(client.get_dataset("p", "d").await.unwrap().unwrap().location, "EU");
    assert_eq!(rig.rest.last().line, "GET /bigquery/v2/projects/p/datasets/d");

    client.insert_dataset("p", "d", Some("EU")).await.unwrap();
    assert_eq!(rig.rest.last().line, "POST /bigquery/v2/projects/p/datasets");
    let expected = json!({ "datasetReference": { "projectId": "p", "datasetId": "d" }, "location": "EU" });
    assert_eq!(rig.rest.last().json(), expected);
}

#[tokio::test]
async fn a_table_reads_back_as_it_was_created() {
    let rig = Rig::start().await;
    let client = rig.client();
    let body = Table {
        labels: [("owner".into(), "us".into())].into(),
        description: Some("Orders".into()),
        fields: vec![Field::new("id", "INT64", Mode::Required), Field::new("at", "DATE", Mode::Nullable)],
        primary_key: vec!["id".into()],
        clustering: vec!["id".into()],
        partitioning: Some(bq_cdc_bigquery::Partitioning::new("at", "DAY")),
        ..Table::default()
    };
    client.insert_table(&table(), &body).await.unwrap();
    let sent = rig.rest.last();
    assert_eq!(sent.line, "POST /bigquery/v2/projects/p/datasets/d/tables");
    let expected = json!({
        "tableReference": { "projectId": "p", "datasetId": "d", "tableId": "t" },
        "labels": { "owner": "us" },
        "description": "Orders",
        "schema": { "fields": [
            { "name": "id", "type": "INT64", "mode": "REQUIRED" },
            { "name": "at", "type": "DATE", "mode": "NULLABLE" },
        ] },
        "tableConstraints": { "primaryKey": { "columns": ["id"] } },
        "clustering": { "fields": ["id"] },
        "timePartitioning": { "type": "DAY", "field": "at" },
    });
    assert_eq!(sent.json(), expected);

    rig.rest.reply([Reply::Json(200, expected)]);
    assert_eq!(client.get_table(&table()).await.unwrap(), Some(body));
}

#[tokio::test]
async fn a_view_is_sent_as_googlesql_without_a_schema() {
    let rig = Rig::start().await;
    let fields = vec![Field::new("id", "INT64", Mode::Nullable)];
    let body = Table { view: Some("SELECT 1".into()), fields, ..Table::default() };
    rig.client().patch_table(&table(), &body).await.unwrap();
    assert_eq!(rig.rest.last().json(), json!({ "view": { "query": "SELECT 1", "useLegacySql": false } }));
    assert!(!rig.rest.last().headers.contains_key("if-match"));
}

#[tokio::test]
async fn adding_a_column_keeps_what_users_set_on_the_others() {
    let rig = Rig::start().await;
    let client = rig.client();
    let fields = json!([
        { "name": "a", "type": "INTEGER", "description": "mine", "policyTags": { "names": ["pii"] } },
        { "name": "b", "type": "RECORD", "mode": "", "fields": [{ "name": "c", "type": "FLOAT" }], "new": 1 },
    ]);
    rig.rest.reply([Reply::Json(200, json!({ "etag": "v1", "schema": { "fields": fields } }))]);
    let mut body = client.get_table(&table()).await.unwrap().unwrap();
    body.fields.push(Field::new("d", "boolean", Mode::Repeated));
    client.patch_table(&table(), &body).await.unwrap();

    let sent = rig.rest.last();
    assert_eq!(sent.line, "PATCH /bigquery/v2/projects/p/datasets/d/tables/t");
    assert_eq!(sent.header("if-match"), "v1");
    let fields = json!([
        { "name": "a", "type": "INT64", "mode": "NULLABLE",
          "description": "mine", "policyTags": { "names": ["pii"] } },
        { "name": "b", "type": "STRUCT", "mode": "NULLABLE",
          "fields": [{ "name": "c", "type": "FLOAT" }], "new": 1 },
        { "name": "d", "type": "BOOL", "mode": "REPEATED" },
    ]);
    assert_eq!(sent.json(), json!({ "schema": { "fields": fields } }));
}

#[tokio::test]
async fn absence_is_not_a_failure_of_get_or_delete() {
    let rig = Rig::start().await;
    let client = rig.client();
    rig.rest.reply([Reply::Text(204, ""), refusal(404, "notFound")]);
    client.delete_table(&table()).await.unwrap();
    client.delete_table(&table()).await.unwrap();
    assert_eq!(client.get_table(&table()).await.unwrap(), None);
    assert_eq!(client.get_dataset("p", "d").await.unwrap(), None);
}

#[tokio::test]
async fn a_name_stays_one_segment_and_one_identifier() {
    let rig = Rig::start().await;
    let client = rig.client();
    let odd = TableRef { project: "a.test:p".into(), table: "é /?#%`".into(), ..table() };
    client.delete_table(&odd).await.unwrap();
    let expected = "DELETE /bigquery/v2/projects/a.test%3Ap/datasets/d/tables/%C3%A9%20%2F%3F%23%25%60";
    assert_eq!(rig.rest.last().line, expected);
    assert_eq!(odd.quoted(), r"`a.test:p`.`d`.`é /?#%\``");

    for name in ["", ".", ".."] {
        let error = client.delete_table(&TableRef { table: name.into(), ..table() }).await.unwrap_err();
        assert_eq!(error.kind, ErrorKind::Invalid);
    }
    assert_eq!(rig.rest.seen().len(), 1);
}

#[tokio::test]
async fn failures_are_classified_by_reason_then_status_and_never_retried() {
    let rig = Rig::start().await;
    let client = rig.client();
    let cases = [
        (refusal(500, "backendError"), ErrorKind::Transient),
        (refusal(403, "rateLimitExceeded"), ErrorKind::Transient),
        (refusal(400, "jobInternalError"), ErrorKind::Transient),
        (refusal(403, "quotaExceeded"), ErrorKind::Quota),
        (refusal(403, "accessDenied"), ErrorKind::Denied),
        (refusal(403, "unheardOf"), ErrorKind::Denied),
        (refusal(400, "invalid"), ErrorKind::Invalid),
        (refusal(404, "notFound"), ErrorKind::NotFound),
        (refusal(409, "duplicate"), ErrorKind::AlreadyExists),
        (refusal(412, "conditionNotMet"), ErrorKind::Stale),
        (Reply::Text(502, "<html>"), ErrorKind::Transient),
        (Reply::Text(429, ""), ErrorKind::Transient),
        (Reply::Text(200, "<html>"), ErrorKind::Transient),
        (Reply::Json(400, json!({ "error": "text" })), ErrorKind::Invalid),
        (refusal(401, "invalid"), ErrorKind::Credentials),
    ];
    for (earlier, (reply, kind)) in cases.into_iter().enumerate() {
        rig.rest.reply([reply]);
        let error = client.insert_table(&table(), &Table::default()).await.unwrap_err();
        assert_eq!(error.kind, kind, "{error}");
        assert_eq!(rig.rest.seen().len(), earlier + 1);
    }
    let error = client.get_table(&table()).await.unwrap_err();
    assert_eq!(error.to_string(), "tables.get p.d.t: HTTP 401 invalid: the cause");
}

#[tokio::test]
async fn silence_ends_at_the_timeout() {
    let mut rig = Rig::start().await;
    rig.settings.timeout = Duration::from_secs(2);
    rig.rest.reply([Reply::Never]);
    let error = rig.client().get_table(&table()).await.unwrap_err();
    assert_eq!(error.kind, ErrorKind::Transient);
    assert_eq!(error.message, "tables.get p.d.t: no answer within 2s");
}
