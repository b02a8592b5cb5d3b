//! The life of a token: sharing, refresh and recovery.

use std::time::{Duration, Instant};

use bq_cdc_bigquery::ErrorKind;
use futures_util::future::join_all;
use serde_json::json;
use tonic::Status;

use crate::http_mock::Reply;
use crate::rig::{Rig, appending, dataset, refusal, soon, token, until};

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_calls_on_both_apis_share_one_token_request() {
    let rig = Rig::start().await;
    let client = rig.client();
    let _appenders: Vec<_> = (0..20).map(|_| appending(&client.clone(), None)).collect();
    assert!(join_all((0..20).map(|_| client.get_dataset("p", "d"))).await.iter().all(Result::is_ok));
    for _ in 0..20 {
        assert_eq!(rig.grpc.appends.accept().await.header("authorization"), "Bearer token-1");
    }
    assert_eq!(rig.oauth.seen().len(), 1);
}

#[tokio::test]
async fn a_token_is_replaced_before_it_expires_without_a_failed_call() {
    let rig = Rig::start().await;
    // The refresh comes four minutes early, so here after a second.
    rig.oauth.reply([token("short", 241), token("long", 3600)]);
    let client = rig.client();
    until(async || rig.token_of(&client).await == "long").await;
    assert_eq!(rig.oauth.seen().len(), 2);
}

#[tokio::test]
async fn a_refusing_endpoint_is_asked_sparingly_until_it_relents() {
    for status in [400, 503] {
        let rig = Rig::start().await;
        rig.oauth.reply([Reply::Json(status, json!({ "error": "invalid_grant: refresh-secret" }))]);
        let start = Instant::now();
        let client = rig.client();
        until(async || {
            let error = client.get_dataset("p", "d").await.unwrap_err();
            assert_eq!(error.kind, ErrorKind::Credentials);
            assert!(error.message.contains("invalid_grant"), "{error}");
            assert!(!error.message.contains("refresh-secret"), "{error}");
            rig.oauth.seen().len() >= 3
        })
        .await;
        assert!(start.elapsed() >= Duration::from_secs(2));

        rig.oauth.reply([token("at-last", 3600)]);
        until(async || client.get_dataset("p", "d").await.is_ok()).await;
        assert_eq!(rig.last_token(), "at-last");
    }
}

#[tokio::test]
async fn a_silent_endpoint_times_out_and_is_asked_again() {
    let mut rig = Rig::start().await;
    rig.settings.timeout = Duration::from_secs(1);
    rig.oauth.reply([Reply::Never]);
    let client = rig.client();
    let error = soon(appending(&client, None).next()).await.unwrap_err();
    assert_eq!(error.kind, ErrorKind::Credentials);
    assert!(error.message.contains("no answer within 1s"), "{error}");

    rig.oauth.reply([token("awake", 3600)]);
    until(async || client.get_dataset("p", "d").await.is_ok()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn many_rejections_of_a_token_lead_to_one_new_token() {
    let rig = Rig::start().await;
    rig.rest.script(|request| match request.header("authorization") {
        "Bearer token-1" => refusal(401, "authError"),
        _ => dataset(),
    });
    let client = rig.client();
    join_all((0..20).map(|_| until(async || client.get_dataset("p", "d").await.is_ok()))).await;
    assert_eq!(rig.oauth.seen().len(), 2);
}

#[tokio::test]
async fn a_rejection_over_grpc_picks_up_a_rotated_file_even_after_a_gap() {
    let rig = Rig::start().await;
    let client = rig.client();
    let mut appender = appending(&client, None);
    std::fs::remove_file(rig.settings.credentials_file.as_ref().unwrap()).unwrap();
    rig.grpc.appends.accept().await.fail(Status::unauthenticated("revoked"));
    assert_eq!(soon(appender.next()).await.unwrap_err().kind, ErrorKind::Credentials);
    until(async || client.get_dataset("p", "d").await.is_err()).await;

    rig.set_credentials(&rig.user("rotated"));
    until(async || client.get_dataset("p", "d").await.is_ok()).await;
    assert_eq!(rig.oauth.last().json()["refresh_token"], "rotated");
    assert_eq!(rig.last_token(), "token-2");
}
