//! The client against mock servers on loopback. Nothing here contacts any other host.

// Clippy's allowance for tests does not reach their helpers.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod appends;
mod credentials;
mod grpc_mock;
mod http_mock;
mod jobs;
mod queries;
mod rest;
mod rig;
mod streams;
mod tls;
mod tokens;

/// The sidecar moves these between tasks. Passing is a matter of compiling.
const _: fn(bq_cdc_bigquery::Client, bq_cdc_bigquery::Appender) = |client, mut appender| {
    tokio::spawn(async move {
        let (table, body) = (rig::table(), bq_cdc_bigquery::Table::default());
        let _ = tokio::join!(
            client.get_dataset("p", "d"),
            client.insert_dataset("p", "d", None),
            client.get_table(&table),
            client.insert_table(&table, &body),
            client.patch_table(&table, &body),
            client.delete_table(&table),
            client.query(&table, "", std::time::Duration::ZERO),
            client.create_stream(&table),
            client.finalize_stream(""),
            appender.next(),
        );
    });
};
