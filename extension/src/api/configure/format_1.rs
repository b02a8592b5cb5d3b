//! Takes over what release 0.1.0 stored, after an upgrade or from one of its dumps.

use bq_cdc_spec::binding::Attribute;
use bq_cdc_spec::format_1::Row;
use bq_cdc_spec::inherit::Inheritance;
use bq_cdc_spec::{Bound, Error, Spec, Treatment};
use serde::Deserialize;
use serde_json::json;

use super::schema_names::SchemaNames;
use super::subject::Subject;
use crate::pg::{changes, lookup};
use crate::store::configuration::{self, Entry, Exposed, Exposure, Relatives};

#[derive(Deserialize)]
pub struct Old {
    row: Row,
    /// Set after an upgrade, when attnums are still what they were.
    relation: Option<u32>,
    schema: String,
    name: String,
    /// In a dump, the columns that the table had.
    columns: Vec<Attribute>,
}

pub fn convert(Old { row, relation, schema, name, columns }: Old) -> Bound {
    let sighting = changes::sighting(relation.unwrap_or_else(|| lookup::relation(&schema, &name)));
    let mut table = row.convert(if relation.is_some() { sighting.columns.clone() } else { columns });
    (table.binding.schema, table.binding.name) = (schema, name);
    match relation {
        Some(relation) => {
            table.binding.relation = relation;
            table.observe(&sighting)
        }
        None => table.rebind(&sighting),
    }
}

/// Has each converted table go on sending what it sent, and notes what of that would now be held back.
pub fn audit() -> Result<(), Error> {
    for relation in configuration::read::<Vec<u32>>("_unaudited", &()) {
        let (subject, relatives) = (Subject::open(relation)?, Relatives::of(relation));
        let Some(entry) = relatives.replicated() else { continue };
        let (mut table, mut found) = (subject.adopt(entry), Vec::new());
        let hidden = table.hidden();
        let is_telltale = |id, name: &str| {
            hidden.contains_key(name) && table.spec.options.own_treatment(&id) == Treatment::Clear
        };
        let generated = table
            .binding
            .present()
            .filter(|(id, column)| column.is_generated && is_telltale(*id, column.name()));
        // One that has a hidden column's name was hidden all along.
        let is_covered = |name: &String| {
            table.binding.all().any(|(id, other)| {
                table.spec.options.named_treatment(&id) != Treatment::Clear && other.names.contains(name)
            })
        };
        let generated: Vec<_> = generated
            .map(|(id, column)| (id, column.name().to_owned()))
            .filter(|(_, name)| !is_covered(name))
            .collect();
        for (id, name) in generated {
            table.spec.options.reveal.get_or_insert_default().push(id);
            found.push((name, Treatment::Exclude, "it is generated from a hidden one".to_owned()));
        }
        let inheritances = inheritances(&subject, &relatives, entry);
        for inheritance in &inheritances {
            let exposed = inheritance.exposed_by(&table).into_iter();
            found.extend(
                exposed.map(|(name, treatment)| {
                    (name, treatment, format!("it is hidden in {}", inheritance.from))
                }),
            );
        }
        let mut exposures = column_exposures(&subject, &table, found);
        let mut filtered =
            inheritances.iter().filter_map(|other| Some((&other.from, other.filter.as_ref()?)));
        if let Some((from, filter)) = filtered.next().filter(|_| table.spec.filter.is_none()) {
            let call = Spec { row_filter: Some(filter.text.clone()), ..Spec::default() }
                .call("alter_table", &subject.name);
            let hint = format!(
                "To go on sending every row, give it the row_filter true. To filter it too, run: {call}"
            );
            exposures.push(Exposure {
                subject: Exposed::Rows,
                problem: format!("every row is sent, though {from} has a row filter"),
                hint,
            });
        }
        if table.spec.options.sends_filtered_keys() {
            let call = Spec { send_filtered_keys: Some(false), ..Spec::default() }
                .call("alter_table", &subject.name);
            exposures.push(Exposure {
                subject: Exposed::Keys,
                problem: "the key of each filtered row is sent, in a delete".into(),
                hint: format!(
                    "To go on sending them, give alter_table send_filtered_keys => true. \
                     To leave those deletes to the reconciliation, run: {call}"
                ),
            });
        }
        if entry.rule.is_some() && configuration::read("_is_excluded_now", &relation) {
            let call = Spec::default().call("remove_table", &subject.name);
            let hint =
                format!("To go on sending it, call add_table with its options. To stop it, run: {call}");
            exposures.push(Exposure {
                subject: Exposed::Table,
                problem: "the table is sent, though a rule excludes it".into(),
                hint,
            });
        }
        configuration::write::<()>(
            "_store_audit",
            &json!({ "id": entry.id, "table": table, "exposures": exposures }),
        );
    }
    Ok(())
}

fn inheritances(subject: &Subject, relatives: &Relatives, entry: &Entry) -> Vec<Inheritance> {
    let restricted = relatives
        .predecessors
        .iter()
        .chain(&relatives.others)
        .filter(|other| other.options.table.is_restricted());
    let mut inheritances: Vec<_> = restricted.map(|other| subject.inherit_from(other, &[])).collect();
    if entry.rule.is_some() {
        inheritances.push(SchemaNames::default().inheritance(subject, &[subject.oid()]));
    }
    inheritances
}

/// Each hint hides all of them, so that it stays right after another has been run.
fn column_exposures(
    subject: &Subject,
    table: &Bound,
    mut found: Vec<(String, Treatment, String)>,
) -> Vec<Exposure> {
    let mut joined = table.named();
    found.iter().for_each(|(name, treatment, _)| joined.hide_column(name, *treatment));
    let Spec { columns, exclude_columns, mask, .. } = joined.tidy();
    let hide = Spec { columns, exclude_columns, mask, ..Spec::default() }.call("alter_table", &subject.name);
    found.sort();
    found.dedup_by(|one, other| one.0 == other.0);
    let exposure = |(name, _, why): (String, Treatment, String)| {
        Some(Exposure {
            subject: Exposed::Column(table.binding.id_of(&name)?),
            problem: format!("column \"{name}\" is sent in clear, though {why}"),
            hint: format!(
                "To go on sending it, name it in the reveal of alter_table. To hide it, run: {hide}"
            ),
        })
    };
    found.into_iter().filter_map(exposure).collect()
}
