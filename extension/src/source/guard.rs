//! Stops a table whose options may no longer hide all that they should.

use std::cell::LazyCell;

use bq_cdc_spec::Binding;
use bq_cdc_spec::inherit::Inheritance;

use super::refusal::{NOT_IN_PREREQUISITE_STATE, Refusal};
use crate::pg::relation::Relation;
use crate::pg::{catalog, changes, text};
use crate::store::options::{self, Attached, Options, Relative};

/// For the rows of `leaf`, or of every part if that is the table itself.
pub fn check(root: &Relation, leaf: &Relation, options: &Options) -> Result<(), Refusal> {
    let refuse = |detail: String, effect: &str| {
        let hint = format!(
            "To {effect}, run: SELECT bq_cdc.alter_table({});",
            text::literal(&root.qualified_name())
        );
        Err(Refusal { sqlstate: NOT_IN_PREREQUISITE_STATE, detail, hint })
    };
    if let Some(name) = options.table.unresolved() {
        let detail = format!("Its options name the column \"{name}\", which it lacked when it was restored.");
        return refuse(detail, "go on without the columns that its options do not know");
    }
    if root.kind() != b'p' && !root.may_have_children() && leaf.oid() == root.oid() {
        return Ok(());
    }
    let (lineage, role) = (
        LazyCell::new(|| catalog::lineage(leaf.oid())),
        if root.kind() == b'p' { "partition" } else { "child" },
    );
    let holds_rows = |&part: &u32| match leaf.oid() == root.oid() {
        true => catalog::lineage(part).contains(&root.oid()),
        false => lineage.contains(&part),
    };
    let events = changes::attached(root.oid());
    for part in events.iter().copied().filter(holds_rows) {
        let times = events.iter().filter(|&&other| other == part).count();
        // Options that are older than the part cannot tell, and the next try has newer ones.
        let known = options.attached.iter().find(|known| known.relation == part && known.times >= times);
        let hides_more = known.is_none_or(|known| {
            let own = LazyCell::new(|| options::observed(&options.table));
            inheritances(known, root)
                .iter()
                .any(|other| other.filters_otherwise(&own) || !other.exposed_by(&own).is_empty())
        });
        if let Some(part) = Relation::open(part).filter(|_| hides_more) {
            let detail = format!(
                "{} became its {role}, and hides columns, rows or keys that it sends.",
                part.qualified_name()
            );
            return refuse(detail, "hide the same in the whole table");
        }
        if let Some(part) = Relation::open(part).filter(|_| known.is_some_and(|known| known.is_left_out)) {
            let detail = format!("Its {role} {} has been excluded or removed.", part.qualified_name());
            return refuse(detail, "send that table's rows with its own");
        }
    }
    if !options.table.spec.options.hides_columns() {
        return Ok(());
    }
    let own = options::observed(&options.table);
    let parts = if leaf.oid() == root.oid() { catalog::leaf_oids(root.oid()) } else { vec![leaf.oid()] };
    let telltale = |part| {
        let columns = Binding::new(&changes::sighting(part));
        Some((own.telltale_in(&columns)?.to_owned(), Relation::open(part)?))
    };
    let Some((column, part)) = parts.into_iter().filter(|&part| part != root.oid()).find_map(telltale) else {
        return Ok(());
    };
    Err(Refusal {
        sqlstate: NOT_IN_PREREQUISITE_STATE,
        detail: format!("In its {role} {}, column \"{column}\" is generated from a hidden one.", part.qualified_name()),
        hint: "Hide that column too, or name it in reveal. For a table that has been added, use bq_cdc.alter_table.".into(),
    })
}

/// What a partition or a child would have the whole table hide.
pub fn inheritances(part: &Attached, root: &Relation) -> Vec<Inheritance> {
    let sighting = LazyCell::new(|| changes::sighting(root.oid()));
    let inheritance = |relative: &Relative| {
        let table = options::observed(&relative.table);
        let from = format!("table {}.{}", table.binding.schema, table.binding.name);
        let mut whole = Inheritance::of_relative(from, table.clone(), relative.filter_by, &sighting, &[]);
        whole.add_what_it_hides_in(table, &changes::sighting(part.relation));
        whole
    };
    part.unsettled.iter().map(inheritance).collect()
}
