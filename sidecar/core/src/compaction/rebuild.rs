//! Makes a base table anew: beside the old one, with all that users have set on that, and then in its place.
//!
//! One job fills the *successor*, and a second drops the base table and renames the successor. That second job can
//! fail between its statements, and the successor is then the only copy. So it is labelled as filled beforehand, and
//! whoever finds a filled successor without a base table finishes the rename.

use bq_cdc_bigquery_types::{Grants, Table as Object};

use super::base_table;
use super::plan::{digest, handle};
use super::statements::{self, successor};
use crate::objects::ancestry::{Ancestry, Legacy};
use crate::objects::{Objects, Role, Step, definition};
use crate::scheduler::Table;
use crate::state::compaction::{Base, Claim, Event};

/// A successor that release 0.1.0 made has no such label, and is filled.
const FILL: &str = "bq_cdc_fill";
const DUE: &str = "due";
const DONE: &str = "done";

fn is_due(successor: &Object) -> bool {
    successor.labels.get(FILL).is_some_and(|fill| fill == DUE)
}

/// Makes an empty successor that is to hold `goal`.
pub fn prepare(table: &Table, objects: &mut Objects, goal: &Base, wanted: &Object) -> Step<()> {
    let name = successor(&base_table(table)).table;
    let shape = |table: &Object| {
        let fields: Vec<_> = table
            .fields
            .iter()
            .map(|field| (field.name.clone(), field.type_name.clone(), field.mode))
            .collect();
        (fields, table.partitioning.clone(), table.clustering.clone())
    };
    // One that serves is kept, since a user may have given it a policy that could not be carried over.
    if objects.get(&name)?.is_some_and(|left| !is_due(&left) || shape(&left) != shape(wanted)) {
        objects.delete(&name)?;
    }
    let mut wanted = wanted.clone();
    wanted.labels.insert(FILL.into(), DUE.into());
    inherit(table, objects, goal, wanted, "fill")?;
    let made = objects.get(&name)?.unwrap_or_default();
    Ok(definition::require_no_collation(&table.object(&name), &made)?)
}

/// Gives the successor what the base table has, or last had. The history's policies and tags stand in for that.
fn inherit(
    table: &Table,
    objects: &mut Objects,
    goal: &Base,
    mut wanted: Object,
    occasion: &str,
) -> Step<()> {
    let (base, new) = (base_table(table), goal.names());
    let heir = successor(&base).table;
    let legacy = match objects.legacy(&base.table, None, occasion)? {
        None => objects.bequest(&base.table, occasion)?,
        found => found,
    };
    let Some(legacy) = legacy else {
        protect_new_columns(table, objects, goal, &mut wanted, |_| true)?;
        if objects.restore(Role::Compacted, &heir, wanted.clone())? {
            return Ok(());
        }
        let Some(history) = objects.legacy(&table.choices.bq_name, None, occasion)? else {
            return objects.put(&heir, &wanted);
        };
        let fields = Object { fields: history.table.fields, ..Object::default() };
        let history = Legacy { table: fields, grants: Grants::default(), ..history };
        let ancestry =
            Ancestry::between(&history, &table.state(|state| state.layout.field_names()), &wanted, &new);
        return objects.pass_on(&history, &ancestry, &heir, wanted);
    };
    let known = table.state(|state| state.compaction.names.clone());
    let old =
        if known.is_empty() { objects.recall_attnums(Role::Compacted, &legacy.name) } else { known.clone() };
    let ancestry = Ancestry::between(&legacy, &old, &wanted, &new);
    protect_new_columns(table, objects, goal, &mut wanted, |name| ancestry.ancestors(name).next().is_none())?;
    if known.is_empty() {
        ancestry.check(&legacy.name, &legacy.table, &wanted)?;
    }
    objects.pass_on(&legacy, &ancestry, &heir, wanted)?;
    objects.remember(Role::Compacted, &legacy, &old);
    Ok(())
}

/// A column that the base table gains has the policy tag that it had there before, or else the one that it has in the history.
pub fn protect_new_columns(
    table: &Table,
    objects: &Objects,
    goal: &Base,
    wanted: &mut Object,
    is_new: impl Fn(&str) -> bool,
) -> Step<()> {
    objects.recall_tags(Role::Compacted, wanted, &is_new);
    let Some(history) = objects.get(&table.choices.bq_name)? else { return Ok(()) };
    let ancestry = Ancestry::of_columns(&table.state(|state| state.layout.field_names()), &goal.names());
    wanted
        .fields
        .iter_mut()
        .filter(|field| is_new(&field.name) && !field.is_protected())
        .for_each(|field| ancestry.protect(&history, field));
    Ok(())
}

/// Claims the job that puts a filled successor in the base table's place, if there is one, and gives its statements.
pub fn plan_swap(table: &Table, objects: &mut Objects, now_ms: u64) -> Step<Option<String>> {
    let (base, state) = (base_table(table), table.state(|state| state.compaction.clone()));
    let (name, exists) = (successor(&base).table, objects.get(&base.table)?.is_some());
    if exists && !state.is_aside {
        return Ok(None);
    }
    let Some(mut filled) = objects.get(&name)?.filter(|found| state.is_aside || !is_due(found)) else {
        if state.is_aside {
            handle(table, Event::Lost);
        }
        return Ok(None);
    };
    if let Some(goal) = state.base.as_ref().filter(|_| state.is_aside && (exists || is_due(&filled))) {
        inherit(table, objects, goal, filled.clone(), "swap")?;
    }
    filled.labels.insert(FILL.into(), DONE.into());
    objects.put(&name, &filled)?;
    let sql = statements::swap(&base, exists);
    table.edit(|now| {
        // Nothing is known of what an earlier state has left.
        if !state.is_aside {
            now.compaction.handle(Event::Lost);
        }
        now.compaction.claim = Some(Claim { digest: digest(&sql), started_ms: now_ms, ..Claim::default() });
    });
    Ok(Some(sql))
}

/// Comes after the swap, with `objects` told that the base table is new: a rename may give it its dataset's expiry.
pub fn finish(table: &Table, objects: &mut Objects) -> Step<()> {
    let base = base_table(table);
    table.caution(&successor(&base).table, Vec::new());
    objects.mend(&base.table)?;
    objects.delete_bequest(&base.table)
}
