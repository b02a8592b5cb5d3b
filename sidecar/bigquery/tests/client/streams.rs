use std::time::Duration;

use bq_cdc_bigquery::{ErrorKind, TableRef};
use tokio::net::TcpListener;
use tonic::Status;

use crate::grpc_mock::google;
use crate::rig::{Rig, STREAM, appending, soon, table, until};

#[tokio::test]
async fn a_committed_stream_is_created_and_finalized_with_routing_headers() {
    let rig = Rig::start().await;
    let client = rig.client();
    let table = TableRef { table: "é &t".into(), ..table() };
    let (name, ()) = tokio::join!(client.create_stream(&table), async {
        let call = rig.grpc.creates.accept().await;
        let route = "parent=projects%2Fp%2Fdatasets%2Fd%2Ftables%2F%C3%A9%20%26t";
        assert_eq!(call.header("x-goog-request-params"), route);
        assert_eq!(call.header("authorization"), "Bearer token-1");
        assert_eq!(call.header("x-goog-user-project"), "payer");
        assert_eq!(call.first.parent, "projects/p/datasets/d/tables/é &t");
        assert_eq!(call.first.write_stream.as_ref().unwrap().r#type(), google::write_stream::Type::Committed);
        call.answer(google::WriteStream { name: STREAM.into(), location: "eu".into(), ..Default::default() });
    });
    assert_eq!(name.unwrap(), STREAM);

    let (count, ()) = tokio::join!(client.finalize_stream(STREAM), async {
        let call = rig.grpc.finalizes.accept().await;
        assert_eq!(call.header("x-goog-request-params"), format!("name={}", STREAM.replace('/', "%2F")));
        assert_eq!(call.first.name, STREAM);
        call.answer(google::FinalizeWriteStreamResponse { row_count: 1 << 40 });
    });
    assert_eq!(count.unwrap(), 1 << 40);
}

#[tokio::test]
async fn a_refusal_names_the_call_the_object_and_the_cause() {
    let rig = Rig::start().await;
    let (client, table) = (rig.client(), table());
    let (name, ()) = tokio::join!(client.create_stream(&table), async {
        rig.grpc.creates.accept().await.fail(Status::permission_denied("or it may not exist"));
    });
    let error = name.unwrap_err();
    assert_eq!(error.kind, ErrorKind::Denied);
    assert_eq!(error.message, "CreateWriteStream p.d.t: PermissionDenied: or it may not exist");
}

#[tokio::test]
async fn silence_ends_at_the_timeout_and_its_connection_is_closed() {
    let mut rig = Rig::start().await;
    rig.settings.timeout = Duration::from_secs(2);
    let client = rig.client();
    let (count, _unanswered) = tokio::join!(client.finalize_stream(STREAM), rig.grpc.finalizes.accept());
    assert_eq!(count.unwrap_err().kind, ErrorKind::Transient);

    let (count, ()) = tokio::join!(client.finalize_stream(STREAM), async {
        rig.grpc.finalizes.accept().await.answer(google::FinalizeWriteStreamResponse { row_count: 0 });
    });
    assert_eq!(count.unwrap(), 0);
    until(async || rig.grpc.listener.open_connections() == 1).await;
}

#[tokio::test]
async fn a_server_that_hangs_up_is_a_transient_failure() {
    let mut rig = Rig::start().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    rig.settings.write_endpoint = format!("http://{}", listener.local_addr().unwrap());
    rig.settings.rest_endpoint = rig.settings.write_endpoint.clone();
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    let client = rig.client();
    assert_eq!(client.get_table(&table()).await.unwrap_err().kind, ErrorKind::Transient);
    assert_eq!(client.create_stream(&table()).await.unwrap_err().kind, ErrorKind::Transient);
    assert_eq!(soon(appending(&client, None).next()).await.unwrap_err().kind, ErrorKind::Transient);
}
