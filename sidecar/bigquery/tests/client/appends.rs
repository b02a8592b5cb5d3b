use std::time::Instant;

use bq_cdc_bigquery::{Descriptor, ErrorKind, MAX_REQUEST_BYTES, Wire, WireField};
use futures_util::FutureExt;
use prost::Message;
use prost_types::field_descriptor_proto::{Label, Type};
use tonic::Code;

use crate::grpc_mock::google::append_rows_request::{ProtoData, Rows};
use crate::grpc_mock::google::storage_error::StorageErrorCode as Detail;
use crate::grpc_mock::{ack, as_status, google, in_band};
use crate::http_mock::Listener;
use crate::rig::{Rig, STREAM, appending, rows, soon, table, until};
use crate::tls::rig_certified_as;

fn data(request: &google::AppendRowsRequest) -> &ProtoData {
    let Some(Rows::ProtoRows(data)) = &request.rows else { panic!("no proto rows") };
    data
}

fn field(name: &str, wire: Wire, repeated: bool) -> WireField {
    WireField { name: name.into(), wire, repeated }
}

#[tokio::test]
async fn requests_flow_without_next_and_are_answered_in_order() {
    let rig = Rig::start().await;
    let mut appender = appending(&rig.client(), Some(0));
    appender.send(Some(1), rows(&[b"second", b""]));
    appender.send(Some(3), rows(&[b"fourth"]));

    let mut call = rig.grpc.appends.accept().await;
    assert_eq!(call.header("x-goog-request-params"), format!("write_stream={}", STREAM.replace('/', "%2F")));
    assert_eq!(call.header("x-goog-user-project"), "payer");
    assert_eq!((call.first.write_stream.as_str(), call.first.offset), (STREAM, Some(0)));
    assert!(data(&call.first).writer_schema.is_some());
    let second = soon(call.later.message()).await.unwrap().unwrap();
    assert_eq!(second.offset, Some(1));
    assert_eq!(data(&second).rows.as_ref().unwrap().serialized_rows, [&b"second"[..], b""]);
    assert!(data(&second).writer_schema.is_none());
    assert_eq!(soon(call.later.message()).await.unwrap().unwrap().offset, Some(3));

    assert!(appender.next().now_or_never().is_none(), "an abandoned wait must lose nothing");
    call.answer(ack(Some(0)));
    call.answer(in_band(Code::Internal, None, "oops"));
    call.answer(ack(Some(3)));
    drop(call);
    soon(appender.next()).await.unwrap().unwrap();
    assert_eq!(soon(appender.next()).await.unwrap().unwrap_err().kind, ErrorKind::Transient);
    soon(appender.next()).await.unwrap().unwrap();
    for _ in 0..2 {
        let end = soon(appender.next()).await.unwrap_err();
        assert_eq!(end.kind, ErrorKind::Transient);
        assert_eq!(end.message, format!("AppendRows {STREAM}: the server ended the call"));
        appender.send(Some(4), rows(&[b"too late"]));
    }
}

#[tokio::test]
async fn the_descriptor_is_proto2_with_placeholders_that_collide_with_nothing() {
    let rig = Rig::start().await;
    let descriptor = Descriptor::new(&[
        field("größe", Wire::Double, false),
        field("COLUMN_1", Wire::Bool, false),
        field("1st", Wire::Int32, true),
        field("id", Wire::Int64, false),
        field("data", Wire::Bytes, true),
        field("_CHANGE_TYPE", Wire::String, false),
    ]);
    let mut appender = rig.client().append(&table().default_stream(), &descriptor);
    appender.send(None, rows(&[b""]));
    let request = rig.grpc.appends.accept().await.first;
    assert_eq!(request.write_stream, "projects/p/datasets/d/tables/t/streams/_default");
    assert_eq!(request.offset, None);
    let message = data(&request).writer_schema.as_ref().unwrap().proto_descriptor.as_ref().unwrap();
    let fields: Vec<_> = message
        .field
        .iter()
        .map(|f| (f.name(), f.number(), f.label(), f.r#type(), f.options.is_some()))
        .collect();
    let expected = [
        ("column_1x", 1, Label::Optional, Type::Double, true),
        ("COLUMN_1", 2, Label::Optional, Type::Bool, false),
        ("column_3", 3, Label::Repeated, Type::Int32, true),
        ("id", 4, Label::Optional, Type::Int64, false),
        ("data", 5, Label::Repeated, Type::Bytes, false),
        ("_CHANGE_TYPE", 6, Label::Optional, Type::String, false),
    ];
    assert_eq!(fields, expected);
}

/// Generated types drop the extension, so this looks at the bytes.
#[tokio::test]
async fn a_placeholder_carries_the_column_name_option() {
    let mut rig = Rig::start().await;
    let (bodies, mut received) = tokio::sync::mpsc::unbounded_channel();
    let listener = Listener::start(None, move |request| {
        bodies.send(request.into_body()).unwrap();
        std::future::pending()
    })
    .await;
    rig.settings.write_endpoint = listener.url;
    let mut appender = rig.client().append(STREAM, &Descriptor::new(&[field("a b", Wire::Bool, false)]));
    appender.send(None, rows(&[b""]));

    let mut body = soon(received.recv()).await.unwrap();
    let sent = soon(http_body_util::BodyExt::frame(&mut body)).await.unwrap().unwrap().into_data().unwrap();
    // Field 8 of 9 bytes, holding field 454943157 of 3 bytes.
    let mut option = vec![8 << 3 | 2, 9];
    prost::encoding::encode_varint(454_943_157 << 3 | 2, &mut option);
    option.extend(b"\x03a b");
    assert!(sent.windows(option.len()).any(|window| window == option), "{sent:?}");
}

#[tokio::test]
async fn refusals_are_classified_alike_in_band_and_as_a_status() {
    let rig = Rig::start().await;
    let client = rig.client();
    let extra_fields = "Input schema has more fields than BigQuery schema, extra fields: 'a'";
    for (code, detail, message, kind) in [
        (Code::AlreadyExists, Some(Detail::OffsetAlreadyExists), "", ErrorKind::OffsetTaken),
        (Code::AlreadyExists, None, "", ErrorKind::OffsetTaken),
        (Code::OutOfRange, Some(Detail::OffsetOutOfRange), "", ErrorKind::OffsetAhead),
        (Code::OutOfRange, None, "", ErrorKind::OffsetAhead),
        (Code::InvalidArgument, Some(Detail::StreamFinalized), "", ErrorKind::StreamFinalized),
        (Code::InvalidArgument, Some(Detail::SchemaMismatchExtraFields), "", ErrorKind::SchemaMismatch),
        (Code::InvalidArgument, None, extra_fields, ErrorKind::SchemaMismatch),
        (Code::InvalidArgument, Some(Detail::StreamNotFound), "", ErrorKind::NotFound),
        (Code::InvalidArgument, Some(Detail::TableNotFound), "", ErrorKind::NotFound),
        (Code::InvalidArgument, Some(Detail::KmsServiceError), "", ErrorKind::Transient),
        (Code::InvalidArgument, Some(Detail::KmsPermissionDenied), "", ErrorKind::Denied),
        (Code::InvalidArgument, Some(Detail::InvalidStreamType), "", ErrorKind::Invalid),
        (Code::Aborted, None, "", ErrorKind::Transient),
        (Code::Cancelled, None, "", ErrorKind::Transient),
        (Code::DeadlineExceeded, None, "", ErrorKind::Transient),
        (Code::Unavailable, None, "", ErrorKind::Transient),
        (Code::Unknown, None, "", ErrorKind::Transient),
        (Code::ResourceExhausted, None, "", ErrorKind::Quota),
        (Code::PermissionDenied, None, "", ErrorKind::Denied),
        (Code::NotFound, None, "", ErrorKind::NotFound),
        (Code::Unauthenticated, None, "", ErrorKind::Credentials),
    ] {
        let mut appender = appending(&client, Some(0));
        let call = rig.grpc.appends.accept().await;
        call.answer(in_band(code, detail, message));
        assert_eq!(soon(appender.next()).await.unwrap().unwrap_err().kind, kind, "{code:?} {detail:?}");
        call.fail(as_status(in_band(code, detail, message)));
        assert_eq!(soon(appender.next()).await.unwrap_err().kind, kind, "{code:?} {detail:?}");
    }
}

#[tokio::test]
async fn refused_rows_are_listed_without_their_values() {
    let rig = Rig::start().await;
    let mut appender = appending(&rig.client(), None);
    let mut answer = in_band(Code::InvalidArgument, None, "bad value 'private'");
    answer.row_errors =
        [4, 0, 4].map(|index| google::RowError { index, code: 1, message: "private".into() }).into();
    rig.grpc.appends.accept().await.answer(answer);
    let error = soon(appender.next()).await.unwrap().unwrap_err();
    assert_eq!(error.kind, ErrorKind::RowsRefused(vec![0, 4]));
    assert!(!error.message.contains("private"), "{error}");
}

#[tokio::test]
async fn an_answer_that_does_not_fit_ends_the_call() {
    let rig = Rig::start().await;
    let client = rig.client();
    for (answers, cause) in [
        (vec![ack(Some(8))], "offset 7 was sent and 8 acknowledged"),
        (vec![ack(None)], "none acknowledged"),
        (vec![google::AppendRowsResponse::default()], "neither"),
        (vec![ack(Some(7)), ack(Some(7))], "no request"),
    ] {
        let mut appender = appending(&client, Some(7));
        let call = rig.grpc.appends.accept().await;
        let fitting = answers.len() - 1;
        answers.into_iter().for_each(|answer| call.answer(answer));
        for _ in 0..fitting {
            soon(appender.next()).await.unwrap().unwrap();
        }
        let error = soon(appender.next()).await.unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn dropping_an_appender_discards_what_a_stalled_server_has_not_taken() {
    let rig = Rig::start().await;
    let client = rig.client();
    let mut appender = appending(&client, None);
    let large = rows(&[&vec![0; 4 << 20]]);
    (0..10).for_each(|_| appender.send(None, large.clone()));
    let mut stalled = rig.grpc.appends.accept().await;
    drop(appender);

    let _retry = appending(&client, None);
    let _open = rig.grpc.appends.accept().await;
    until(async || rig.grpc.listener.open_connections() == 1).await;
    assert!(!matches!(soon(stalled.later.message()).await, Ok(Some(_))));
}

#[tokio::test]
async fn the_limit_of_calls_on_a_connection_holds_up_nothing() {
    let rig = Rig::start().await;
    let client = rig.client();
    let mut open = Vec::new();
    for _ in 0..450 {
        open.push((appending(&client, None), rig.grpc.appends.accept().await));
    }
    let (count, ()) = tokio::join!(client.finalize_stream(STREAM), async {
        rig.grpc.finalizes.accept().await.answer(google::FinalizeWriteStreamResponse { row_count: 1 });
    });
    assert_eq!(count.unwrap(), 1);
    assert_eq!(rig.grpc.listener.open_connections(), 10);

    // Dropping one appender ends its call and spares the others on its connection.
    let (appender, mut call) = open.remove(0);
    drop(appender);
    assert!(!matches!(soon(call.later.message()).await, Ok(Some(_))));
    for (appender, call) in &mut open {
        call.answer(ack(None));
        soon(appender.next()).await.unwrap().unwrap();
    }
}

/// With `--nocapture`, shows the speed of client and mock together.
#[tokio::test(flavor = "multi_thread")]
async fn the_largest_request_and_a_long_pipeline_pass_over_tls() {
    let rig = rig_certified_as("127.0.0.1").await;
    let mut appender = appending(&rig.client(), None);
    let mut call = rig.grpc.appends.accept().await;
    let mut batches = vec![rows(&[&vec![7; 1 << 20]]); 500];
    batches.push(rows(&[&vec![7; MAX_REQUEST_BYTES - 5]]));

    let start = Instant::now();
    batches.iter().for_each(|batch| appender.send(None, batch.clone()));
    for batch in &batches {
        let request = soon(call.later.message()).await.unwrap().unwrap();
        assert_eq!(data(&request).rows.as_ref().unwrap().encoded_len(), batch.len());
        call.answer(ack(None));
        soon(appender.next()).await.unwrap().unwrap();
    }
    let megabytes = batches.iter().map(|batch| batch.len() as f64).sum::<f64>() / 1e6;
    println!("{:.0} MB/s", megabytes / start.elapsed().as_secs_f64());
}
