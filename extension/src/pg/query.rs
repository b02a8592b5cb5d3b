//! Runs a query on a user's relation, and hands over its rows one by one, so that none is kept.

use std::ffi::{CStr, c_int};
use std::ops::ControlFlow;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum};
use pgrx::{PgSqlErrorCode, pg_guard};

use super::display::Display;
use super::error::{self, Raised};
use super::memory::Context;
use super::relation::{Attribute, Relation};
use super::row::Tuple;
use super::{compat, gate, role, text, tree, types};

/// What a query tells its reader, in this order.
pub enum Event<'a> {
    /// It is planned, and its rights are checked. No row has been read yet.
    Started,
    /// The first column unless it is NULL, and the rest as a tuple of the relation.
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
    display: &'a Display,
    scratch: Context,
    visit: &'a mut dyn FnMut(Event) -> ControlFlow<()>,
}

/// A query's error, and the role that it ran as if that is not its reader.
pub struct Failure {
    pub raised: Raised,
    pub ran_as: Option<u32>,
}

/// Runs `sql`, which selects a bigint or a timestamp, a `tableoid` or zero, and then these columns of the
/// relation. The caller has locked that. It is read with the rights and the user mapping of `reader`, and a row that
/// a policy would hide is an error. The code in it goes through the [`gate`], and
/// runs under `display`, but `visit` does not.
pub fn each_row(
    reader: u32,
    relation: &Relation,
    columns: &[Attribute],
    (sql, display): (&str, &Display),
    visit: &mut dyn FnMut(Event) -> ControlFlow<()>,
) -> Result<(), Failure> {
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
        display,
        scratch: Context::new(),
        visit,
    };
    let (plan, mut ran_as) = (Context::new(), reader);
    gate::forget_plans();
    // SAFETY: the steps of a simple query, on our own text, which is one SELECT and so is rewritten to
    // one query. The receiver outlives it, and the gate's rollback pops the snapshot.
    let run = || unsafe {
        gate::set(c"row_security", c"off");
        display.apply();
        let sql = text::to_server(sql);
        let query = compat::analyze_as(tree::items(pg_sys::pg_parse_query(sql))[0], sql, reader);
        let rewrite = || tree::items(pg_sys::QueryRewrite(pg_sys::copyObjectImpl(query.cast()).cast()))[0];
        ran_as = gate::lower_to(tree::code_owners(rewrite()));
        // Once more, since rewriting applies the policies of the current user.
        let query = rewrite();
        if ran_as != reader && tree::tests_current_role(query) {
            refuse_other_role(reader, ran_as);
        }
        let planned = pg_sys::pg_plan_query(query, sql, 0, null_mut());
        // After the locks: a table that was rewritten in between would look empty.
        pg_sys::PushActiveSnapshot(pg_sys::GetLatestSnapshot());
        let (snapshot, rows) = (pg_sys::GetActiveSnapshot(), (&raw mut receiver).cast());
        let running =
            pg_sys::CreateQueryDesc(planned, sql, snapshot, null_mut(), rows, null_mut(), null_mut(), 0);
        pg_sys::ExecutorStart(running, 0);
        compat::run_to_end(running);
        pg_sys::ExecutorFinish(running);
        pg_sys::ExecutorEnd(running);
        pg_sys::FreeQueryDesc(running);
    };
    let outcome = plan.scoped(|| gate::run(reader, run));
    outcome.map_err(|raised| Failure { raised, ran_as: Some(ran_as).filter(|&role| role != reader) })
}

/// The query would give other rows than its reader sees, and nothing would show that.
fn refuse_other_role(reader: u32, ran_as: u32) {
    let [reader, ran_as] = [reader, ran_as].map(|role| role::name(role).unwrap_or_else(|| "PUBLIC".into()));
    let message = format!(
        "it tests the current role, and would run as {ran_as} although {reader} added it; \
         name the role in the test, or have the owner of its views add it"
    );
    error::raise(PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED, &message, "", "");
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
        let types = (3..=(*rows).natts).map(|number| pg_sys::SPI_gettypeid(rows, number));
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
        let Receiver { relation, columns, values, nulls, display, scratch, visit, .. } =
            &mut *this.cast::<Receiver>();
        if ((*slot).tts_nvalid as usize) < columns.len() + 2 {
            pg_sys::slot_getsomeattrs_int(slot, columns.len() as c_int + 2);
        }
        let (found, is_null) = ((*slot).tts_values, (*slot).tts_isnull);
        for (index, column) in (2..).zip(*columns) {
            let place = column.attnum as usize - 1;
            (values[place], nulls[place]) = (*found.add(index), *is_null.add(index));
        }
        scratch.scoped(|| {
            let tuple =
                pg_sys::heap_form_tuple(relation.descriptor(), values.as_mut_ptr(), nulls.as_mut_ptr());
            (*tuple).t_tableOid = ((*found.add(1)).value() as u32).into();
            let row = Event::Row((!*is_null).then(|| (*found).value() as i64), Tuple::new(tuple));
            display.set_aside(|| visit(row)).is_continue()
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
