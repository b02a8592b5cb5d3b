//! The functions that SQL calls. They run in users' sessions, and most take and give JSON in `bytea`.

mod arrival;
mod check;
mod compact;
mod configure;
mod events;
mod reads;
mod types;
mod verify;
mod version;
mod wait;

use std::ffi::{CStr, CString};
use std::time::Duration;

use pgrx::{pg_extern, pg_sys};
use serde::de::DeserializeOwned;

use crate::pg::relation::{Lock, Relation};
use crate::pg::spi::{from_json, to_json};
use crate::pg::{hooks, language, lookup, private, secret};
use crate::source::refusal::Refusal;
use crate::source::{filter_names, rights};
use crate::store;
use crate::workers::health;

/// Reads an argument whose form, or whose answer, differs between releases.
fn request<T: DeserializeOwned>(json: &[u8]) -> T {
    version::require_same();
    from_json(json)
}

#[pg_extern]
fn live() -> Vec<u8> {
    to_json(&health::live())
}

#[pg_extern]
fn configure(call: &[u8]) -> Vec<u8> {
    to_json(&configure::run(request(call)))
}

#[pg_extern]
fn definitions() -> Vec<u8> {
    to_json(&bq_cdc_spec::options::definitions())
}

/// Why `options.added_by` may not read what the table sends.
#[pg_extern]
fn unreadable(relation: pg_sys::Oid, options: &[u8]) -> Vec<u8> {
    let (options, _lock) = (request(options), Lock::wait_for(relation.to_u32()));
    let root = Relation::open(relation.to_u32());
    to_json(&root.map_or(Some(Refusal::dropped()), |root| rights::check_reader(&root, &options).err()))
}

/// The SQL of release 0.1.0 calls this until it has been upgraded, and is told to be.
#[pg_extern]
fn inspect(_relation: pg_sys::Oid, call: &[u8]) -> Vec<u8> {
    to_json(&request::<serde_json::Value>(call))
}

#[pg_extern]
fn filter_text(filter: &[u8]) -> Vec<u8> {
    to_json(&filter_names::current_text(&from_json(filter)))
}

#[pg_extern]
fn caller() -> pg_sys::Oid {
    language::caller().into()
}

/// Not an `Oid`, since pgrx would make a NULL of zero.
#[pg_extern]
fn relation_in(name: &CStr) -> i64 {
    lookup::qualified_relation(name).into()
}

#[pg_extern]
fn role_in(name: &CStr) -> i64 {
    lookup::role(name).into()
}

#[pg_extern]
fn binding_in(text: &CStr) -> Vec<u8> {
    types::read_binding(text)
}

#[pg_extern]
fn binding_out(binding: &[u8]) -> CString {
    types::print_binding(binding)
}

#[pg_extern]
fn derived(table: &[u8]) -> Vec<u8> {
    to_json(&types::derived(&from_json(table)))
}

#[pg_extern]
fn shown(table: &[u8]) -> Vec<u8> {
    to_json(&types::shown(&from_json(table)))
}

#[pg_extern]
fn takers(table: &[u8]) -> Vec<u8> {
    to_json(&types::verdict(&from_json(table)))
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
fn private_in(text: &CStr) -> Vec<u8> {
    private::parse(text)
}

#[pg_extern]
fn private_out(value: &[u8]) -> CString {
    private::print(value)
}

#[pg_extern]
fn check(checks: &[u8]) -> Vec<u8> {
    to_json(&check::ask_sidecar(&request(checks)))
}

#[pg_extern]
fn wait(timeout_ms: i64) -> Vec<u8> {
    to_json(&wait::wait(Duration::from_millis(timeout_ms.unsigned_abs()), None))
}

#[pg_extern]
fn wait_for(timeout_ms: i64, relations: &[u8]) -> Vec<u8> {
    to_json(&wait::wait(Duration::from_millis(timeout_ms.unsigned_abs()), Some(from_json(relations))))
}

#[pg_extern]
fn synced() -> Vec<u8> {
    to_json(&store::synced::read())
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
fn stop_at_commit() {
    hooks::stop_at_commit();
}

#[pg_extern]
fn watch_drop() {
    hooks::install();
}

#[pg_extern]
fn warn_at_drop(undone: &[u8]) {
    hooks::install();
    hooks::warn_at_drop(from_json(undone));
}

/// The output function of a type of release 0.1.0, so that `pg_dump` works before its SQL is upgraded.
#[pg_extern]
fn anchor_out(anchor: i64) -> CString {
    lookup::column_name((anchor >> 16) as u32, anchor as i16)
}
