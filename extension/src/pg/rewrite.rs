//! Which columns get other values when `ALTER TABLE` rewrites a table.
//!
//! Only the statement can tell: the catalog keeps no `USING`, and the WAL has just the new rows. So
//! when the statement makes the heap that it will fill, it writes a [`Rewrite`] for that heap. A
//! statement with any part that is not known here writes none, and then every value is in doubt.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char};

use pgrx::pg_guard;
use pgrx::pg_sys::{self, AlterTableType as Command, NodeTag, Oid};

use super::catalog::{self, Column, When};
use super::{decoding, spi, tree, types};

/// What a rewrite does to the values of a column.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// They are the same numbers, with more zeros after the point.
    Padded = 0,
    Changed = 1,
}

pub struct Rewrite {
    /// The relation that takes the new rows.
    pub heap: u32,
    /// By attnum. Every other column keeps its values and their text.
    pub effects: Vec<(i16, Effect)>,
}

impl Rewrite {
    fn to_bytes(&self) -> Vec<u8> {
        let effect =
            |&(attnum, effect): &(i16, Effect)| attnum.to_le_bytes().into_iter().chain([effect as u8]);
        self.heap.to_le_bytes().into_iter().chain(self.effects.iter().flat_map(effect)).collect()
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (heap, rest) = bytes.split_first_chunk()?;
        let (effects, []) = rest.as_chunks() else { return None };
        let effect = |&[low, high, code]: &[u8; 3]| {
            let effect = if code == Effect::Padded as u8 { Effect::Padded } else { Effect::Changed };
            (i16::from_le_bytes([low, high]), effect)
        };
        (effects.len() <= pg_sys::MaxHeapAttributeNumber as usize)
            .then(|| Self { heap: u32::from_le_bytes(*heap), effects: effects.iter().map(effect).collect() })
    }
}

/// The `ALTER TABLE` that is running.
struct Statement {
    /// The columns that it adds, or fills by `USING`.
    computed: Vec<CString>,
    /// By relation and attnum, what its casts do so far.
    casts: Vec<(u32, i16, Effect)>,
}

thread_local! {
    static NEXT_HOOK: Cell<pg_sys::ProcessUtility_hook_type> = const { Cell::new(None) };
    /// `None` also while that statement runs another, as a function or an event trigger may.
    static RUNNING: RefCell<Option<Statement>> = const { RefCell::new(None) };
}

/// Puts the outer statement back, also after an error.
struct Outer(Option<Statement>);

impl Drop for Outer {
    fn drop(&mut self) {
        RUNNING.set(self.0.take());
    }
}

/// Call it once in a process.
pub(super) fn install() {
    // SAFETY: this process has one thread, and libraries are never unloaded.
    unsafe {
        NEXT_HOOK.set(pg_sys::ProcessUtility_hook);
        pg_sys::ProcessUtility_hook = Some(on_utility);
    }
}

// Without pgrx's boundary for errors, so that other statements run as if this hook were not there.
unsafe extern "C-unwind" {
    fn standard_ProcessUtility(
        planned: *mut pg_sys::PlannedStmt,
        text: *const c_char,
        is_read_only: bool,
        context: pg_sys::ProcessUtilityContext::Type,
        parameters: pg_sys::ParamListInfo,
        environment: *mut pg_sys::QueryEnvironment,
        receiver: *mut pg_sys::DestReceiver,
        completion: *mut pg_sys::QueryCompletion,
    );
}

unsafe extern "C-unwind" fn on_utility(
    planned: *mut pg_sys::PlannedStmt,
    text: *const c_char,
    is_read_only: bool,
    context: pg_sys::ProcessUtilityContext::Type,
    parameters: pg_sys::ParamListInfo,
    environment: *mut pg_sys::QueryEnvironment,
    receiver: *mut pg_sys::DestReceiver,
    completion: *mut pg_sys::QueryCompletion,
) {
    let next = NEXT_HOOK.get().unwrap_or(standard_ProcessUtility);
    // SAFETY: passes the arguments on unchanged, and reads the statement before that can alter it. An
    // error may jump over this frame, which has nothing to drop. `run_within` has its own boundaries.
    unsafe {
        let run =
            || next(planned, text, is_read_only, context, parameters, environment, receiver, completion);
        let node = (*planned).utilityStmt;
        if (*node).type_ == NodeTag::T_AlterTableStmt || RUNNING.with_borrow(Option::is_some) {
            run_within(node, &run);
        } else {
            run();
        }
    }
}

#[pg_guard]
#[expect(improper_ctypes_definitions, reason = "only Rust calls it")]
unsafe extern "C-unwind" fn run_within(node: *mut pg_sys::Node, run: &dyn Fn()) {
    // SAFETY: the node is the statement that `run` hands to Postgres.
    unsafe {
        let _outer = Outer(RUNNING.replace(read(node)));
        pg_sys::ffi::pg_guard_ffi_boundary(run);
    }
}

/// `None` unless it is an `ALTER TABLE` all of whose parts are known.
///
/// # Safety
/// The node is a utility statement as the parser gives it.
unsafe fn read(node: *mut pg_sys::Node) -> Option<Statement> {
    // SAFETY: the tag says what the node is. Both commands that are looked into have a `ColumnDef` and a name.
    unsafe {
        let statement =
            ((*node).type_ == NodeTag::T_AlterTableStmt).then(|| &*node.cast::<pg_sys::AlterTableStmt>())?;
        let mut computed = Vec::new();
        for command in tree::items::<pg_sys::AlterTableCmd>(statement.cmds) {
            let definition = (*command).def.cast::<pg_sys::ColumnDef>();
            match (*command).subtype {
                Command::AT_AddColumn => computed.push(CStr::from_ptr((*definition).colname).into()),
                Command::AT_AlterColumnType => {
                    if !((*definition).raw_default.is_null() && (*definition).cooked_default.is_null()) {
                        computed.push(CStr::from_ptr((*command).name).into());
                    }
                }
                Command::AT_ColumnDefault
                | Command::AT_SetNotNull
                | Command::AT_DropNotNull
                | Command::AT_DropColumn
                | Command::AT_AddConstraint
                | Command::AT_DropConstraint
                | Command::AT_SetStatistics
                | Command::AT_SetTableSpace => {}
                _ => return None,
            }
        }
        Some(Statement { computed, casts: Vec::new() })
    }
}

/// A command has just altered the column, perhaps to another type.
pub(super) fn note_column(relation: u32, attnum: i16) {
    if attnum <= 0 || RUNNING.with_borrow(Option::is_none) {
        return;
    }
    let find = |when| catalog::columns(relation, when).into_iter().find(|column| column.attnum == attnum);
    let effect = match find(When::Then).zip(find(When::Midway)) {
        Some((before, after)) => cast_effect(before.declared, after.declared),
        None => Some(Effect::Changed),
    };
    RUNNING.with_borrow_mut(|running| {
        if let Some((statement, effect)) = running.as_mut().zip(effect) {
            statement.casts.push((relation, attnum, effect));
        }
    });
}

/// A command has just made the relation, perhaps as the new heap of another.
pub(super) fn note_relation(heap: u32) {
    let Some(computed) = RUNNING.with_borrow(|running| Some(running.as_ref()?.computed.clone())) else {
        return;
    };
    let Some(table) = catalog::replaced_by(heap).filter(|_| spi::extension().is_some()) else { return };
    // SAFETY: a name ends in a zero byte.
    let name = |column: &Column| unsafe { CStr::from_ptr(column.name.data.as_ptr()) }.to_owned();
    let columns = catalog::columns(table, When::Midway).into_iter();
    let mut effects: Vec<_> = columns
        .filter(|column| computed.contains(&name(column)))
        .map(|column| (column.attnum, Effect::Changed))
        .collect();
    RUNNING.with_borrow(|running| {
        let casts = running.iter().flat_map(|statement| &statement.casts);
        effects.extend(casts.filter(|cast| cast.0 == table).map(|&(_, attnum, effect)| (attnum, effect)));
    });
    decoding::log_rewrite(table, &Rewrite { heap, effects }.to_bytes());
}

/// `None` if Postgres's own cast between these types and modifiers keeps a value's text, or else fails.
fn cast_effect(before: (Oid, i32), after: (Oid, i32)) -> Option<Effect> {
    use pg_sys::{INT2ARRAYOID, INT2OID, INT4ARRAYOID, INT4OID, INT8ARRAYOID, INT8OID};
    use pg_sys::{NUMERICOID, TEXTOID, VARCHAROID};
    let [(from, old), (to, new)] = [before, after].map(|(oid, modifier)| types::base_type(oid, modifier));
    let is_kept = match (from, to) {
        _ if from == to && (old == new || new < 0) => true,
        (INT2OID | INT4OID | INT8OID, INT2OID | INT4OID | INT8OID) => true,
        (INT2ARRAYOID | INT4ARRAYOID | INT8ARRAYOID, INT2ARRAYOID | INT4ARRAYOID | INT8ARRAYOID) => true,
        // A shorter limit cuts off spaces without an error.
        (TEXTOID | VARCHAROID, TEXTOID | VARCHAROID) => new < 0 || (0..=new).contains(&old),
        (NUMERICOID, NUMERICOID) => match types::numeric_bounds(old).zip(types::numeric_bounds(new)) {
            Some(((_, was), (_, is))) if was < is => return Some(Effect::Padded),
            Some(((_, was), (_, is))) => was == is,
            None => false,
        },
        _ => false,
    };
    (!is_kept).then_some(Effect::Changed)
}
