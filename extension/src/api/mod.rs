//! The functions that SQL calls. They run in users' sessions, and take and give JSON in `bytea`.

mod check;
mod compact;
mod inspect;
mod plan;
mod reads;
mod verify;
mod wait;

use std::ffi::{CStr, CString};
use std::time::Duration;

use pgrx::{PgSqlErrorCode, pg_extern, pg_sys};
use serde::de::DeserializeOwned;

use crate::pg::spi::{from_json, to_json};
use crate::pg::{column_reference, error, hooks, language, secret, text};
use crate::source::filter_names;
use crate::store;
use crate::workers::health;

/// Reads an argument whose form, or whose answer, differs between releases.
fn request<T: DeserializeOwned>(json: &[u8]) -> T {
    if let Some(problem) = store::version_problem() {
        let detail = "bq_cdc waits until they are of the same release.";
        error::raise(
            PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            &problem.message,
            detail,
            &problem.hint,
        );
    }
    from_json(json)
}

#[pg_extern]
fn live() -> Vec<u8> {
    to_json(&health::live())
}

#[pg_extern]
fn inspect(relation: pg_sys::Oid, options: &[u8]) -> Vec<u8> {
    to_json(&inspect::inspect(relation.to_u32(), &request(options)))
}

#[pg_extern]
fn unreadable(relation: pg_sys::Oid, options: &[u8]) -> Vec<u8> {
    to_json(&inspect::unreadable(relation.to_u32(), &request(options)))
}

#[pg_extern]
fn filter_text(filter: &[u8]) -> Vec<u8> {
    to_json(&filter_names::current_text(&from_json(filter)))
}

#[pg_extern]
fn caller() -> pg_sys::Oid {
    language::caller().into()
}

#[pg_extern]
fn anchor_in(text: &CStr) -> i64 {
    column_reference::parse(text)
}

#[pg_extern]
fn anchor_out(anchor: i64) -> CString {
    column_reference::print(anchor)
}

#[pg_extern]
fn secret_in(text: &CStr) -> Vec<u8> {
    secret::parse(text)
}

#[pg_extern]
fn secret_out(value: &[u8]) -> CString {
    secret::print(value)
}

#[pg_extern]
fn check(checks: &[u8]) -> Vec<u8> {
    to_json(&check::ask_sidecar(&from_json(checks)))
}

#[pg_extern]
fn plan(columns: &[u8]) -> Vec<u8> {
    to_json(&plan::columns(&request::<Vec<_>>(columns), text::is_utf8()))
}

#[pg_extern]
fn wait(timeout_ms: i64) -> Vec<u8> {
    to_json(&wait::wait(Duration::from_millis(timeout_ms.unsigned_abs())))
}

#[pg_extern]
fn compact(tables: &[u8]) -> Vec<u8> {
    to_json(&compact::compact(request(tables)))
}

#[pg_extern]
fn verify(call: &[u8]) -> Vec<u8> {
    to_json(&verify::call(&request(call)))
}

#[pg_extern]
fn wake_at_commit() {
    hooks::wake_at_commit();
}

#[pg_extern]
fn watch_drop() {
    hooks::install();
}
