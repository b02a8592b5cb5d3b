//! Stops a table whose options may no longer hide all that they should.

use bq_cdc_spec::Bound;
use bq_cdc_spec::inherit::Inheritance;

use super::describe::{NOT_IN_PREREQUISITE_STATE, Refusal};
use crate::pg::relation::Relation;
use crate::pg::{catalog, changes, text};
use crate::store::options::{self, Options};

/// For the rows of `leaf`, or of every partition if that is the table itself.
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
    if root.kind() != b'p' {
        return Ok(());
    }
    let holds_rows = |&part: &u32| match leaf.oid() == root.oid() {
        true => catalog::lineage(part).contains(&root.oid()),
        false => catalog::lineage(leaf.oid()).contains(&part),
    };
    for part in changes::attached(root.oid()).into_iter().filter(holds_rows) {
        let hides_more = match options.attached.iter().find(|(known, _)| *known == part) {
            Some((_, own)) => own.as_ref().is_some_and(|own| hides_more(own, root, options)),
            // These options are older than the partition, and the next try has newer ones.
            None => true,
        };
        if let Some(part) = Relation::open(part).filter(|_| hides_more) {
            let detail = format!(
                "{} became its partition, and hides columns or rows that it sends.",
                part.qualified_name()
            );
            return refuse(detail, "hide the same in the whole table");
        }
    }
    Ok(())
}

fn hides_more(part: &Bound, root: &Relation, options: &Options) -> bool {
    let sighting = changes::sighting(root.oid());
    let inheritance = Inheritance::of_relative(String::new(), options::observed(part), 0, &sighting);
    inheritance.filter.is_some() && options.table.spec.options.row_filter.is_none()
        || !inheritance.exposed_by(&options.table.clone().observe(&sighting)).is_empty()
}
