//! What a query or an expression would run, found by walking its tree.

use std::ffi::c_void;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, Node, NodeTag, Oid};

use super::relation::Relation;
use super::{catalog, compat, text, types};

/// # Safety
/// The list is null or alive for `'a`.
pub(super) unsafe fn cells<'a>(list: *mut pg_sys::List) -> &'a [pg_sys::ListCell] {
    // SAFETY: a list has `length` cells, and an empty one is null.
    unsafe {
        list.as_ref().map_or(&[], |list| std::slice::from_raw_parts(list.elements, list.length as usize))
    }
}

/// # Safety
/// The list is null or holds pointers to `T`.
pub(super) unsafe fn items<T>(list: *mut pg_sys::List) -> Vec<*mut T> {
    // SAFETY: the caller's promise.
    unsafe { cells(list).iter().map(|cell| cell.ptr_value.cast()).collect() }
}

/// Visits every node, those of subqueries and range tables too. Postgres checks the depth of the stack.
///
/// # Safety
/// The tree is a query or an expression after analysis.
unsafe fn walk(tree: *mut Node, mut visit: &mut dyn FnMut(*mut Node)) {
    #[pg_guard]
    unsafe extern "C-unwind" fn step(node: *mut Node, visit: *mut c_void) -> bool {
        // SAFETY: `walk` gave Postgres this pointer to its visitor, and the tag says what a node is.
        unsafe {
            let Some(tag) = node.as_ref().map(|node| node.type_) else { return false };
            (*visit.cast::<&mut dyn FnMut(*mut Node)>())(node);
            let flags = pg_sys::QTW_EXAMINE_RTES_BEFORE as i32;
            match tag {
                NodeTag::T_RangeTblEntry => false,
                NodeTag::T_Query => pg_sys::query_tree_walker(node.cast(), Some(step), visit, flags),
                _ => pg_sys::expression_tree_walker(node, Some(step), visit),
            }
        }
    }
    // SAFETY: the caller's promise; the visitor outlives the call.
    unsafe { step(tree, (&raw mut visit).cast()) };
}

/// The attnums of the columns that an expression on one table reads.
///
/// # Safety
/// It has been analyzed.
pub(super) unsafe fn columns(expression: *mut Node) -> Vec<i16> {
    let mut attnums = Vec::new();
    // SAFETY: the caller's promise, and the tag says what a node is.
    unsafe {
        walk(expression, &mut |node| {
            if (*node).type_ == NodeTag::T_Var {
                attnums.push((*node.cast::<pg_sys::Var>()).varattno);
            }
        });
    }
    attnums
}

/// The roles that can put expressions into the query which run outside any function of theirs: the
/// owners of its views and aggregates, of the domains that it checks, and of functions with default arguments.
///
/// # Safety
/// The query has been rewritten, so its relations are locked.
pub(super) unsafe fn code_owners(query: *mut pg_sys::Query) -> Vec<u32> {
    let (mut owners, mut checked) = (Vec::new(), Vec::<Oid>::new());
    let owner_of = |function| catalog::function(function).map(|function| function.owner);
    // SAFETY: the tag says what each node is, and both lists of types hold OIDs.
    unsafe {
        let listed = |types| cells(types).iter().map(|cell| cell.oid_value);
        walk(query.cast(), &mut |node| match (*node).type_ {
            NodeTag::T_RangeTblEntry => {
                let oid = (*node.cast::<pg_sys::RangeTblEntry>()).relid.to_u32();
                match (oid != 0).then(|| Relation::open(oid)).flatten() {
                    Some(view) if view.kind() == b'v' => owners.push(view.owner()),
                    // A foreign table's values are checked as they are read, and a child may be one.
                    Some(table) if table.kind() == b'f' || table.may_have_children() => {
                        checked.extend(table.attributes().iter().map(|column| column.type_oid));
                    }
                    _ => {}
                }
            }
            NodeTag::T_FuncExpr => {
                let call = &*node.cast::<pg_sys::FuncExpr>();
                let function = catalog::function(call.funcid).filter(|function| function.has_defaults);
                owners.extend(function.map(|function| function.owner));
                checked.push(call.funcresulttype);
            }
            NodeTag::T_Aggref => owners.extend(owner_of((*node.cast::<pg_sys::Aggref>()).aggfnoid)),
            NodeTag::T_WindowFunc => owners.extend(owner_of((*node.cast::<pg_sys::WindowFunc>()).winfnoid)),
            NodeTag::T_RangeTblFunction => {
                checked.extend(listed((*node.cast::<pg_sys::RangeTblFunction>()).funccoltypes))
            }
            NodeTag::T_TableFunc => checked.extend(listed((*node.cast::<pg_sys::TableFunc>()).coltypes)),
            NodeTag::T_CoerceToDomain | NodeTag::T_CoerceViaIO => checked.push(pg_sys::exprType(node)),
            tag if compat::is_json_conversion(tag) => checked.push(pg_sys::exprType(node)),
            _ => {}
        });
    }
    owners.extend(types::domain_owners(checked));
    owners
}

/// Whether the query decides anything by the current role. A column that only shows the role does not count.
///
/// # Safety
/// It has been analyzed.
pub(super) unsafe fn tests_current_role(query: *mut pg_sys::Query) -> bool {
    use pg_sys::SQLValueFunctionOp::{SVFOP_CURRENT_ROLE, SVFOP_CURRENT_USER, SVFOP_USER};
    let (mut found, mut shown) = (false, std::ptr::null_mut());
    // SAFETY: the caller's promise, and the tag says what each node is.
    unsafe {
        walk(query.cast(), &mut |node| match (*node).type_ {
            NodeTag::T_TargetEntry => {
                shown = without_casts((*node.cast::<pg_sys::TargetEntry>()).expr.cast())
            }
            NodeTag::T_SQLValueFunction if node != shown => {
                let value = (*node.cast::<pg_sys::SQLValueFunction>()).op;
                found |= matches!(value, SVFOP_CURRENT_ROLE | SVFOP_CURRENT_USER | SVFOP_USER);
            }
            NodeTag::T_FuncExpr => {
                let call = &*node.cast::<pg_sys::FuncExpr>();
                found |= catalog::is_built_in(call.funcid)
                    && is_about_caller(
                        &text::string(pg_sys::get_func_name(call.funcid)),
                        cells(call.args).len(),
                    );
            }
            _ => {}
        });
    }
    found
}

/// Of a built-in function. With one more argument, these ask about the role that it names.
fn is_about_caller(name: &str, arguments: usize) -> bool {
    match name {
        "current_user" | "getpgusername" | "row_security_active" => true,
        "has_column_privilege" => arguments == 3,
        _ => {
            arguments == 2
                && (name == "pg_has_role" || name.starts_with("has_") && name.ends_with("_privilege"))
        }
    }
}

/// # Safety
/// The node is an expression after analysis.
unsafe fn without_casts(mut node: *mut Node) -> *mut Node {
    loop {
        // SAFETY: the tag says what the node is, and a cast's first argument is its value.
        node = unsafe {
            match (*node).type_ {
                NodeTag::T_CollateExpr => (*node.cast::<pg_sys::CollateExpr>()).arg.cast(),
                NodeTag::T_FuncExpr
                    if (*node.cast::<pg_sys::FuncExpr>()).funcformat
                        == pg_sys::CoercionForm::COERCE_EXPLICIT_CAST =>
                {
                    items((*node.cast::<pg_sys::FuncExpr>()).args)[0]
                }
                _ => return node,
            }
        };
    }
}

/// Whether the expression converts a value by a user's function that its text does not ask for.
///
/// # Safety
/// It has been analyzed.
pub(super) unsafe fn has_implicit_cast(expression: *mut Node) -> bool {
    let mut found = false;
    // SAFETY: the caller's promise, and the tag says what each node is.
    unsafe {
        walk(expression, &mut |node| {
            if (*node).type_ == NodeTag::T_FuncExpr {
                let call = &*node.cast::<pg_sys::FuncExpr>();
                found |= call.funcformat == pg_sys::CoercionForm::COERCE_IMPLICIT_CAST
                    && !catalog::is_built_in(call.funcid);
            }
        });
    }
    found
}
