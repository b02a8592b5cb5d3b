//! A column that takes a name which an option lists gets that option.
//!
//! An option stays with its column through a rename. Once another column has the name, the table's layout, types,
//! key and cursor go to that one, and `columns` lists both. Masks and exclusions need nothing from here, since
//! [`crate::hiding`] applies them to every column that has one of their names.
//!
//! Nothing that is hidden may leave this way. So `columns` gains only a column that came after the last call and
//! owes nothing to a hidden one, and a row filter is never moved. Those are doubts, which only a call can settle.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::binding::{ColumnId, Sighting, State};
use crate::{Binding, Bound, Treatment, hiding};

/// The table as the last call saw it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Basis {
    /// The columns from this id on came later.
    known: ColumnId,
    /// By id, the name by which a column got its options. It answers for that one and each later one.
    names: Vec<Option<String>>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Unchanged,
    /// The options to store, and the names that have brought them to other columns.
    Follow(Box<Bound>, BTreeSet<String>),
    Doubt(Doubt),
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Doubt {
    pub option: &'static str,
    /// The name that has been taken.
    pub name: String,
}

struct Taking {
    option: &'static str,
    former: ColumnId,
    taker: ColumnId,
    name: String,
}

impl Basis {
    pub fn of(binding: &Binding) -> Self {
        let names = binding
            .columns
            .iter()
            .map(|column| (column.state == State::Present).then(|| column.name().into()));
        Self { known: binding.columns.len() as ColumnId, names: names.collect() }
    }

    pub(crate) fn answer_for(&mut self, id: ColumnId, name: &str) {
        self.names.resize(self.names.len().max(id as usize + 1), None);
        self.names[id as usize] = Some(name.into());
    }

    pub(crate) fn name(&self, id: ColumnId) -> Option<&str> {
        self.names.get(id as usize)?.as_deref()
    }

    /// The columns that have taken one of this one's names, those of the earliest name first.
    fn takings(&self, binding: &Binding, option: &'static str, former: ColumnId) -> Vec<Taking> {
        let Some(column) = binding.column(former) else { return Vec::new() };
        let names = column.names.iter().skip_while(|name| Some(name.as_str()) != self.name(former));
        let given_up = names.filter(|name| column.state != State::Present || *name != column.name());
        let taking = |name: &String| {
            let taker = binding.id_of(name).filter(|&taker| self.name(taker) != Some(name))?;
            Some(Taking { option, former, taker, name: name.clone() })
        };
        given_up.filter_map(taking).collect()
    }

    /// Whether a column that `columns` lacks may have what a call has seen and left out.
    fn may_be_secret(&self, binding: &Binding, treatments: &[Treatment], id: ColumnId) -> bool {
        let Some(column) = binding.column(id).filter(|_| id >= self.known) else { return true };
        let is_hidden = |other: &ColumnId| treatments.get(*other as usize) != Some(&Treatment::Clear);
        let former_names: Vec<_> = column.names.iter().filter(|name| *name != column.name()).collect();
        let mut earlier =
            binding.all().filter(|(other, found)| *other < self.known || found.state != State::Present);
        column.origins.iter().any(is_hidden)
            || earlier.any(|(other, found)| {
                is_hidden(&other) && found.names.iter().any(|name| former_names.contains(&name))
            })
    }

    /// Each name has been passed on, so the columns answer for their present ones from here on.
    fn after(mut self, binding: &Binding, takings: &[Taking]) -> Self {
        let present = Self::of(binding).names;
        self.names.resize(present.len(), None);
        for id in takings.iter().flat_map(|taking| [taking.former, taking.taker]) {
            self.names[id as usize].clone_from(&present[id as usize]);
        }
        self
    }
}

/// What the columns of the sighted table mean for its stored options.
pub fn judge(stored: &Bound, sighting: &Sighting) -> Verdict {
    let basis = stored.spec.basis.clone().unwrap_or_else(|| Basis::of(&stored.binding));
    let mut table = stored.clone().observe(sighting);
    let (before, binding) = (&stored.spec.options, &table.binding);
    let mut takings = Vec::new();
    before.map_columns(|option, &id| {
        let count = match option {
            "exclude_columns" | "mask" | "reveal" => 0,
            "columns" => usize::MAX,
            _ => 1,
        };
        takings.extend(basis.takings(binding, option, id).into_iter().take(count));
        Some(id)
    });
    let filtered = stored.spec.filter.iter().flat_map(|filter| &filter.columns);
    takings.extend(filtered.flat_map(|&id| basis.takings(binding, "row_filter", id)));
    if takings.is_empty() {
        return Verdict::Unchanged;
    }

    let of = |option| takings.iter().filter(move |taking: &&Taking| taking.option == option);
    let mut options = before.map_columns(|option, &id| match of(option).find(|taking| taking.former == id) {
        _ if option == "columns" => Some(id),
        Some(taking) => Some(taking.taker),
        // What it had itself gives way to what comes with its new name.
        None => of(option).all(|taking| taking.taker != id).then_some(id),
    });
    options.columns.iter_mut().for_each(|listed| listed.extend(of("columns").map(|taking| taking.taker)));
    let options = options.tidy();

    let [was, is] = [before, &options].map(|options| hiding::treatments(options, binding));
    let could_reveal = |Taking { option, taker, .. }: &&Taking| match *option {
        "columns" => !before.lists(taker) && basis.may_be_secret(binding, &was, *taker),
        // The sidecar is told its highest value.
        "cursor_column" => is[*taker as usize] != Treatment::Clear,
        option => option == "row_filter",
    };
    if let Some(Taking { option, name, .. }) = takings.iter().find(could_reveal) {
        return Verdict::Doubt(Doubt { option, name: name.clone() });
    } else if options == before.clone().tidy() {
        return Verdict::Unchanged;
    }
    (table.spec.basis, table.spec.options) = (Some(basis.after(binding, &takings)), options);
    Verdict::Follow(Box::new(table), takings.into_iter().map(|taking| taking.name).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{bound, hidden, renamed, sighting, spec};

    fn followed(table: &Bound, now: &Sighting) -> Bound {
        let Verdict::Follow(table, _) = judge(table, now) else { panic!("{:?}", judge(table, now)) };
        assert_eq!(judge(&table, now), Verdict::Unchanged);
        *table
    }

    fn doubt(option: &'static str, name: &str) -> Verdict {
        Verdict::Doubt(Doubt { option, name: name.into() })
    }

    #[test]
    fn a_plain_rename_and_a_swap_of_two_listed_columns_change_nothing() {
        let table = bound(&["id", "a", "b"], json!({"columns": ["id", "a", "b"], "cluster_by": ["id"]}));
        assert_eq!(judge(&table, &sighting(&["key", "b", "a"])), Verdict::Unchanged);
    }

    #[test]
    fn a_list_gains_the_new_column_of_a_name_and_none_that_has_its_scratch_name_later() {
        let table = bound(&["id", "a", "ssn"], json!({"columns": ["id", "a"]}));
        let changes = vec![renamed(1, 4, "wider", "a")];
        let table = followed(&table, &Sighting { changes, ..sighting(&["id", "", "ssn", "a"]) });
        assert_eq!(hidden(&table), json!({"ssn": "exclude"}));
        assert_eq!(judge(&table, &sighting(&["id", "", "ssn", "a", "wider"])), Verdict::Unchanged);
    }

    #[test]
    fn the_layout_stays_with_its_names_through_a_swap_and_back() {
        let options = json!({"cluster_by": ["a"], "column_types": {"a": "STRING"}});
        let mut table = bound(&["a", "b"], options.clone());
        for names in [["b", "a"], ["a", "b"]] {
            table = followed(&table, &sighting(&names));
            assert_eq!(table.named(), spec(options.clone()));
        }
    }

    #[test]
    fn a_column_that_was_left_out_is_a_doubt_until_a_call() {
        let table = bound(&["id", "a", "ssn"], json!({"columns": ["id", "a"]}));
        let now = sighting(&["id", "", "a"]);
        assert_eq!(judge(&table, &now), doubt("columns", "a"));
        let table = table.observe(&now);
        assert_eq!(judge(&table.with(&table.named(), |_, _| false), &now), Verdict::Unchanged);
    }

    #[test]
    fn a_new_column_that_is_generated_from_a_hidden_one_is_a_doubt() {
        let table = bound(&["id", "a", "ssn"], json!({"columns": ["id", "a"]}));
        let now = Sighting { generated: vec![(4, 3)], ..sighting(&["id", "", "ssn", "a"]) };
        assert_eq!(judge(&table, &now), doubt("columns", "a"));
    }

    #[test]
    fn a_filter_and_a_hidden_cursor_are_doubts() {
        let mut table = bound(&["id", "n"], json!({"row_filter": "n > 1"}));
        table.set_filter("($1 > 1)".into(), &[2]);
        assert_eq!(judge(&table, &sighting(&["id", "m", "n"])), doubt("row_filter", "n"));
        let table = bound(&["at", "born"], json!({"cursor_column": "at", "exclude_columns": ["born"]}));
        assert_eq!(judge(&table, &sighting(&["", "at"])), doubt("cursor_column", "at"));
    }
}
