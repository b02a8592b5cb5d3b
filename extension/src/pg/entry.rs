//! The symbols that Postgres looks up in the library.

use pgrx::pg_sys::{self, Datum};
use pgrx::{pg_extern, pg_guard};

use super::{compat, hooks, process, pulse, shared};
use crate::{copier, decoder, functions, launcher, recorder, settings};

pgrx::pg_module_magic!();

#[pg_guard]
pub extern "C-unwind" fn _PG_init() {
    // SAFETY: plain flags, set before any library is loaded.
    if unsafe { !pg_sys::process_shared_preload_libraries_in_progress || pg_sys::IsBinaryUpgrade } {
        return;
    }
    settings::define();
    compat::reserve_setting_prefix(c"bq_cdc");
    shared::reserve();
    pulse::reserve();
    hooks::install();
    process::register_launcher();
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn bq_cdc_launcher(_argument: Datum) {
    launcher::run();
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn bq_cdc_recorder(database: Datum) {
    recorder::run(database.value() as u32);
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn bq_cdc_decoder(database: Datum) {
    decoder::run(database.value() as u32);
}

#[pg_guard]
#[unsafe(no_mangle)]
pub extern "C-unwind" fn bq_cdc_copier(database: Datum) {
    copier::run(database.value() as u32, process::assigned_table());
}

#[pg_extern]
fn live() -> Vec<u8> {
    super::spi::to_json(&crate::live::live())
}

#[pg_extern]
fn inspect(relation: pg_sys::Oid, request: &[u8]) -> Vec<u8> {
    super::spi::to_json(&functions::inspect(relation.to_u32(), &super::spi::from_json(request)))
}

#[pg_extern]
fn unreadable(relation: pg_sys::Oid, options: &[u8]) -> Vec<u8> {
    super::spi::to_json(&functions::unreadable(relation.to_u32(), &super::spi::from_json(options)))
}

#[pg_extern]
fn caller() -> pg_sys::Oid {
    super::role::caller()
}

#[pg_extern]
fn anchor_in(text: &std::ffi::CStr) -> i64 {
    super::anchor::parse(text)
}

#[pg_extern]
fn anchor_out(anchor: i64) -> std::ffi::CString {
    super::anchor::print(anchor)
}

#[pg_extern]
fn check(request: &[u8]) -> Vec<u8> {
    super::spi::to_json(&crate::check::ask_sidecar(&serde_json::from_slice(request).unwrap_or_default()))
}

#[pg_extern]
fn plan(columns: &[u8]) -> Vec<u8> {
    let columns: Vec<_> = serde_json::from_slice(columns).unwrap_or_default();
    super::spi::to_json(&crate::plan::columns(&columns, super::text::is_utf8()))
}

#[pg_extern]
fn wait(timeout_ms: i64) -> Vec<u8> {
    super::spi::to_json(&crate::wait::wait(std::time::Duration::from_millis(timeout_ms.unsigned_abs())))
}

#[pg_extern]
fn compact(tables: &[u8]) -> Vec<u8> {
    super::spi::to_json(&crate::compact::compact(serde_json::from_slice(tables).unwrap_or_default()))
}

#[pg_extern]
fn wake_at_commit() {
    hooks::wake_at_commit();
}

#[pg_extern]
fn verify(call: &[u8]) -> Vec<u8> {
    super::spi::to_json(&crate::verify::call(&serde_json::from_slice(call).unwrap_or_default()))
}
