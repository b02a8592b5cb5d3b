//! Calls the extension's internal SQL functions, with JSON in and out.

use pgrx::pg_sys::{self, Datum};
use pgrx::{FromDatum, IntoDatum};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{text, transaction};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_else(|error| pgrx::error!("cannot encode bq_cdc's state: {error}"))
}

/// Reads what the extension's own SQL has put together.
pub fn from_json<T: DeserializeOwned>(json: &[u8]) -> T {
    serde_json::from_slice(json).unwrap_or_else(|error| pgrx::error!("cannot read bq_cdc's options: {error}"))
}

/// The OID of the extension, locked so that it stays until this transaction ends.
///
/// DROP EXTENSION takes this lock before those on the tables, so it cannot deadlock with us.
pub fn lock_extension() -> Option<u32> {
    loop {
        let oid = extension()?;
        // SAFETY: a lock inside a transaction, whose wait can be interrupted.
        unsafe {
            pg_sys::LockDatabaseObject(
                pg_sys::ExtensionRelationId,
                oid.into(),
                0,
                pg_sys::AccessShareLock as i32,
            );
            pg_sys::InvalidateCatalogSnapshot();
        }
        if extension() == Some(oid) {
            return Some(oid);
        }
    }
}

pub(super) fn extension() -> Option<u32> {
    // SAFETY: a catalog look-up that answers zero if there is none.
    Some(unsafe { pg_sys::get_extension_oid(c"bq_cdc".as_ptr(), true) }.to_u32()).filter(|&oid| oid != 0)
}

/// Calls `bq_cdc.<function>(jsonb)` under a fresh snapshot, whatever the isolation level.
pub fn call<T: DeserializeOwned>(function: &'static str, access: Access, argument: &impl Serialize) -> T {
    select(&format!("bq_cdc.{function}(bq_cdc._json($1))"), access, argument)
}

/// The version of the extension's SQL objects in this database. It needs none of them.
pub fn installed_version() -> Option<String> {
    let version = "SELECT pg_catalog.to_jsonb(extversion) FROM pg_catalog.pg_extension \
                   WHERE extname OPERATOR(pg_catalog.=) 'bq_cdc'";
    select(&format!("COALESCE(({version}), 'null')"), Access::Read, &())
}

fn select<T: DeserializeOwned>(expression: &str, access: Access, argument: &impl Serialize) -> T {
    let sql = text::c_string(&format!("SELECT pg_catalog.convert_to({expression}::pg_catalog.text, 'UTF8')"));
    let argument = to_json(argument);
    // SAFETY: one SPI call inside a transaction. The query gives one row with one bytea, which is
    // copied before SPI_finish frees it.
    let answer = unsafe {
        pg_sys::SPI_connect();
        pg_sys::PushActiveSnapshot(pg_sys::GetLatestSnapshot());
        let mut value = argument.into_datum().unwrap_or(Datum::null());
        let (mut kind, read_only) = (pg_sys::BYTEAOID, access == Access::Read);
        let status = pg_sys::SPI_execute_with_args(
            sql.as_ptr(),
            1,
            &mut kind,
            &mut value,
            std::ptr::null(),
            read_only,
            0,
        );
        if status != pg_sys::SPI_OK_SELECT as i32 || pg_sys::SPI_processed != 1 {
            pgrx::error!("{expression} failed with SPI status {status}");
        }
        let (table, mut is_null) = (*pg_sys::SPI_tuptable, false);
        let datum = pg_sys::SPI_getbinval(*table.vals, table.tupdesc, 1, &mut is_null);
        let answer = Vec::<u8>::from_datum(datum, is_null);
        pg_sys::PopActiveSnapshot();
        pg_sys::SPI_finish();
        answer
    };
    serde_json::from_slice(&answer.unwrap_or_else(|| pgrx::error!("{expression} is NULL")))
        .unwrap_or_else(|error| pgrx::error!("cannot read the answer of {expression}: {error}"))
}

/// Reads as [`call`] does, and gives up the locks that this takes before the transaction ends.
pub fn call_unlocked<T: DeserializeOwned>(function: &'static str, argument: &impl Serialize) -> T {
    transaction::undone(|| call(function, Access::Read, argument))
}
