//! Runs a query on a user's relation, and hands over its rows one by one, so that none is kept.

use std::ffi::{CStr, CString, c_int};
use std::ops::ControlFlow;
use std::panic::AssertUnwindSafe;

use pgrx::pg_sys::panic::CaughtError;
use pgrx::pg_sys::{self, Datum};
use pgrx::{PgSqlErrorCode, PgTryBuilder, pg_guard};

use super::memory::Context;
use super::relation::{Attribute, Relation};
use super::row::Tuple;
use super::{process, role, types};

/// What a query tells its reader, in this order.
pub enum Event<'a> {
    /// It is planned, and its rights are checked. No row has been read yet.
    Started,
    /// The first column unless it is NULL, and the others as a tuple of the relation.
    Row(Option<i64>, Option<Tuple<'a>>),
}

#[repr(C)]
struct Receiver<'a> {
    base: pg_sys::DestReceiver,
    relation: &'a Relation,
    columns: &'a [Attribute],
    /// For each of the relation's attnums. Those that are not selected stay NULL.
    values: Vec<Datum>,
    nulls: Vec<bool>,
    scratch: Context,
    visit: &'a mut dyn FnMut(Event) -> ControlFlow<()>,
}

/// Runs `sql`, which selects a bigint or a timestamp, and then these columns of the relation.
/// It has the role's rights and can write nothing, and a row that a policy would hide is an error.
/// The caller has locked the relation.
pub fn each_row(
    role: u32,
    relation: &Relation,
    columns: &[Attribute],
    sql: &str,
    visit: &mut dyn FnMut(Event) -> ControlFlow<()>,
) {
    let sql = CString::new(sql).unwrap_or_default();
    let mut receiver = Receiver {
        base: pg_sys::DestReceiver {
            receiveSlot: Some(receive),
            rStartup: Some(start),
            rShutdown: Some(ignore),
            rDestroy: Some(ignore),
            mydest: pg_sys::CommandDest::DestTuplestore,
        },
        relation,
        columns,
        values: vec![Datum::null(); relation.last_attnum() as usize],
        nulls: vec![true; relation.last_attnum() as usize],
        scratch: Context::new(),
        visit,
    };
    // SAFETY: one SPI call inside a transaction, which the receiver outlives. After an error, the
    // abort restores the flag.
    role::run_as(role, || unsafe {
        role::set(c"row_security", c"off");
        let was_read_only = pg_sys::XactReadOnly;
        pg_sys::XactReadOnly = true;
        pg_sys::SPI_connect();
        // SPI insists on an outer snapshot, though it takes a newer one for the query.
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        let sql = pg_sys::pg_any_to_server(
            sql.as_ptr(),
            sql.count_bytes() as c_int,
            pg_sys::pg_enc::PG_UTF8 as c_int,
        );
        // Not SPI's read-only mode, which would take its snapshot before its locks: a table that
        // was rewritten in between would look empty.
        let options = pg_sys::SPIExecuteOptions { dest: (&raw mut receiver).cast(), ..Default::default() };
        let status = pg_sys::SPI_execute_extended(sql, &options);
        if status < 0 {
            pgrx::error!("bq_cdc's query failed with SPI status {status}");
        }
        pg_sys::PopActiveSnapshot();
        pg_sys::SPI_finish();
        pg_sys::XactReadOnly = was_read_only;
    });
}

#[pg_guard]
unsafe extern "C-unwind" fn start(
    this: *mut pg_sys::DestReceiver,
    _operation: c_int,
    rows: pg_sys::TupleDesc,
) {
    // SAFETY: `each_row` gave Postgres this pointer to a `Receiver`. The descriptor outlives the query.
    unsafe {
        let Receiver { columns, visit, .. } = &mut *this.cast::<Receiver>();
        let types = (2..=(*rows).natts).map(|number| pg_sys::SPI_gettypeid(rows, number));
        if !types.eq(columns.iter().map(|column| column.type_oid)) {
            pgrx::error!("another relation has taken the source's name");
        }
        let _ = visit(Event::Started);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn receive(
    slot: *mut pg_sys::TupleTableSlot,
    this: *mut pg_sys::DestReceiver,
) -> bool {
    // SAFETY: as in `start`, which has checked the number and the types of the slot's values. They
    // live until the next row. The lock keeps the relation's descriptor as long as the two arrays.
    unsafe {
        let Receiver { relation, columns, values, nulls, scratch, visit, .. } = &mut *this.cast::<Receiver>();
        if (*slot).tts_nvalid as usize <= columns.len() {
            pg_sys::slot_getsomeattrs_int(slot, columns.len() as c_int + 1);
        }
        let (found, is_null) = ((*slot).tts_values, (*slot).tts_isnull);
        for (index, column) in (1..).zip(*columns) {
            let place = column.attnum as usize - 1;
            (values[place], nulls[place]) = (*found.add(index), *is_null.add(index));
        }
        scratch.scoped(|| {
            let tuple =
                pg_sys::heap_form_tuple(relation.descriptor(), values.as_mut_ptr(), nulls.as_mut_ptr());
            visit(Event::Row((!*is_null).then(|| (*found).value() as i64), Tuple::new(tuple))).is_continue()
        })
    }
}

unsafe extern "C-unwind" fn ignore(_this: *mut pg_sys::DestReceiver) {}

/// A constant of the attribute's type, a timestamp, for the time in microseconds since 2000.
pub fn time_literal(attribute: &Attribute, time: i64) -> String {
    let has_zone = types::base_type(attribute.type_oid, -1).0 == pg_sys::TIMESTAMPTZOID;
    // SAFETY: a built-in function that takes any number, and gives a C string or raises an error.
    let text = unsafe {
        let text = pgrx::direct_function_call_as_datum(pg_sys::timestamp_out, &[Some(Datum::from(time))]);
        CStr::from_ptr(text.unwrap_or(Datum::null()).cast_mut_ptr()).to_string_lossy()
    };
    if has_zone {
        format!("'{text}+00'::pg_catalog.timestamptz")
    } else {
        format!("'{text}'::pg_catalog.timestamp")
    }
}

/// Runs a worker's last piece of work. If that raises an error, `report` gets its code and message
/// and the worker ends. The error is not logged, since it can quote a row.
pub fn exiting_on_error<T>(work: impl FnOnce() -> T, report: impl FnOnce(PgSqlErrorCode, &str)) -> T {
    let work = AssertUnwindSafe(work);
    let outcome = PgTryBuilder::new(|| Ok({ work }.0()))
        .catch_others(|caught| {
            let (CaughtError::PostgresError(error)
            | CaughtError::ErrorReport(error)
            | CaughtError::RustPanic { ereport: error, .. }) = &caught;
            Err((error.sql_error_code(), error.message().to_owned()))
        })
        .execute();
    outcome.unwrap_or_else(|(code, message)| {
        // SAFETY: the error may have left one held, and `report` may take ours.
        unsafe { pg_sys::LWLockReleaseAll() };
        report(code, &message);
        process::exit()
    })
}
