//! Roles: what one may read, and how the rights of two compare.

use pgrx::pg_sys::{self, Oid};

use super::relation::Relation;
use super::{compat, text};

/// No role has this OID, so it has only the rights of PUBLIC.
pub const NOBODY: u32 = 1;
/// The superuser that `initdb` made, as whom the workers run.
pub const BOOTSTRAP: u32 = 10;

pub fn current() -> u32 {
    // SAFETY: reads this process's state.
    unsafe { pg_sys::GetUserId().to_u32() }
}

/// A role with no right that either of the two lacks: one of them, if the other can act as it.
pub fn lesser(one: u32, other: u32) -> u32 {
    if one == NOBODY || compat::can_set_role(other, one) {
        one
    } else if compat::can_set_role(one, other) {
        other
    } else {
        NOBODY
    }
}

/// As it must be written in SQL. `None` if the role has been dropped.
pub fn name(role: u32) -> Option<String> {
    // SAFETY: a catalog look-up that answers a C string or null.
    let name = unsafe { text::string(pg_sys::GetUserNameFromId(role.into(), true)) };
    (!name.is_empty()).then(|| text::quote(&name))
}

pub fn is_superuser(role: u32) -> bool {
    // SAFETY: a catalog look-up that answers false for a role that does not exist.
    unsafe { pg_sys::superuser_arg(role.into()) }
}

/// Whether the first role has the privileges of the second. A superuser has those of any.
pub fn has_rights_of(member: u32, role: u32) -> bool {
    // SAFETY: catalog look-ups that answer false for a role that does not exist.
    unsafe { pg_sys::has_privs_of_role(member.into(), role.into()) }
}

pub fn may_use_schema(role: u32, relation: &Relation) -> bool {
    // SAFETY: a catalog look-up.
    compat::may_use_schema(role, unsafe { pg_sys::get_rel_namespace(relation.oid().into()) })
}

/// Whether the role may select the column, or with `None` the whole relation.
pub fn may_select(role: u32, relation: &Relation, attnum: Option<i16>) -> bool {
    let (relation, role, select) = (relation.oid().into(), role.into(), pg_sys::ACL_SELECT as _);
    // SAFETY: catalog look-ups on a relation that is open.
    let verdict = unsafe {
        match attnum {
            Some(attnum) => pg_sys::pg_attribute_aclcheck(relation, attnum, role, select),
            None => pg_sys::pg_class_aclcheck(relation, role, select),
        }
    };
    verdict == pg_sys::AclResult::ACLCHECK_OK
}

pub fn is_under_row_security(role: u32, relation: &Relation) -> bool {
    // SAFETY: catalog look-ups.
    let verdict = unsafe { pg_sys::check_enable_rls(relation.oid().into(), role.into(), true) };
    verdict == pg_sys::CheckEnableRlsResult::RLS_ENABLED as i32
}

/// Runs bq_cdc's own code as the role, as SECURITY DEFINER does. After an error, the abort switches back.
pub fn switch_to<T>(role: u32, work: impl FnOnce() -> T) -> T {
    let (user, context) = set_user(role.into(), pg_sys::SECURITY_LOCAL_USERID_CHANGE);
    let result = work();
    // SAFETY: puts back what was there.
    unsafe { pg_sys::SetUserIdAndSecContext(user, context) };
    result
}

/// Becomes the role, with no way for SQL to change that, until the subtransaction is rolled back.
pub(super) fn restrict_to(role: u32) {
    set_user(role.into(), pg_sys::SECURITY_LOCAL_USERID_CHANGE | pg_sys::SECURITY_RESTRICTED_OPERATION);
}

/// Returns the user and the restrictions that there were.
fn set_user(role: Oid, restrictions: u32) -> (Oid, i32) {
    let (mut user, mut context) = (Oid::INVALID, 0);
    // SAFETY: both only touch this process's state, which the end of a failed transaction restores.
    unsafe {
        pg_sys::GetUserIdAndSecContext(&mut user, &mut context);
        pg_sys::SetUserIdAndSecContext(role, context | restrictions as i32);
    }
    (user, context)
}
