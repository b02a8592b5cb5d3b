//! A table's options as they are stored, and the way from there to names and back.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::binding::{Column, ColumnId, Sighting, State};
use crate::takers::Basis;
use crate::{Binding, Spec, Treatment, expression, hiding};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bound {
    pub spec: Stored,
    pub binding: Binding,
}

/// `bq_cdc.sources.spec`. It holds nothing that is true on one server only.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stored {
    pub options: Spec<ColumnId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<Filter<ColumnId>>,
    /// Some of what it hides came from another table, so the call that added it says less than it has.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_inherited: bool,
    /// `None` if the binding is as the last call left it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub basis: Option<Basis>,
}

/// A row filter as Postgres has read it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Filter<C> {
    /// With names qualified, constants in a fixed style, and `$n` for the nth of `columns`.
    pub expression: String,
    pub columns: Vec<C>,
    /// The names of `columns` in the user's text. `None` if something else in it has been renamed.
    pub written_with: Option<Vec<String>>,
}

impl Bound {
    /// A table that has no options.
    pub fn new(sighting: &Sighting) -> Self {
        Self { spec: Stored::default(), binding: Binding::new(sighting) }
    }

    pub fn observe(self, sighting: &Sighting) -> Self {
        Self { binding: self.binding.observe(sighting), ..self }
    }

    pub fn rebind(self, target: &Sighting) -> Self {
        Self { binding: self.binding.rebind(target), ..self }
    }

    pub fn is_restricted(&self) -> bool {
        self.spec.options.hides_columns() || self.spec.filter.is_some()
    }

    /// Every name that a column in `columns` has had. A list from before a rename means that column by it,
    /// and so does not reveal another that has the name now.
    pub fn names_of_listed(&self) -> Vec<String> {
        self.binding
            .all()
            .filter(|(id, _)| self.spec.options.lists(id))
            .flat_map(|(_, column)| column.every_name().cloned())
            .collect()
    }

    /// Each present column that is not sent in clear.
    pub fn hidden(&self) -> BTreeMap<String, Treatment> {
        let treatments = hiding::treatments(&self.spec.options, &self.binding);
        let present =
            self.binding.present().map(|(id, column)| (column.name().into(), treatments[id as usize]));
        present.filter(|(_, treatment)| *treatment != Treatment::Clear).collect()
    }

    /// A column that is sent in clear, and that a partition or a child with these columns makes from a hidden one
    /// as the table itself does not.
    pub fn telltale_in<'a>(&self, part: &'a Binding) -> Option<&'a str> {
        let mut derived =
            part.present().map(|(_, column)| column).filter(|column| !column.origins.is_empty()).peekable();
        derived.peek()?;
        let (options, treatments) =
            (&self.spec.options, hiding::treatments(&self.spec.options, &self.binding));
        let is_hidden = |name: &String| {
            let mut namesakes = self.binding.all().filter(|(_, own)| own.names.contains(name)).peekable();
            namesakes.peek().is_none() && options.pattern_treatment(name) != Treatment::Clear
                || namesakes.any(|(id, _)| treatments[id as usize] != Treatment::Clear)
        };
        let tells = |column: &&Column| {
            let Some(id) = self.binding.id_of(column.name()) else { return false };
            let shared =
                self.binding.columns[id as usize].origins.iter().filter_map(|&id| self.binding.column(id));
            let shared: Vec<_> = shared.map(Column::name).collect();
            let mut origins = column.origins.iter().filter_map(|&id| part.column(id));
            treatments[id as usize] == Treatment::Clear
                && !options.reveals(&id)
                && origins
                    .any(|origin| !shared.contains(&origin.name()) && origin.names.iter().any(is_hidden))
        };
        derived.find(tells).map(Column::name)
    }

    pub(crate) fn reveals(&self, name: &str) -> bool {
        self.binding.id_of(name).is_some_and(|id| self.spec.options.reveals(&id))
    }

    /// Zero is a column that the table never had.
    pub fn by_attnum(&self) -> Spec<i16> {
        self.spec.options.map_columns(|_, &id| Some(self.attnum(id)))
    }

    pub fn attnum(&self, id: ColumnId) -> i16 {
        self.binding.column(id).map_or(0, |column| column.attnum)
    }

    /// A column that a rebind did not find, and without which it is not known what to send.
    pub fn unresolved(&self) -> Option<&str> {
        let treatments = hiding::treatments(&self.spec.options, &self.binding);
        let mut lost = self.binding.all().filter(|(_, column)| column.state == State::Lost);
        let found =
            lost.find(|(id, _)| treatments[*id as usize] != Treatment::Clear || self.spec.options.lists(id));
        found.map(|(_, column)| column.name())
    }

    /// The row filter with its columns' present names, in a form that means the same in every session.
    pub fn spelled_filter(&self) -> Option<String> {
        self.spec
            .filter
            .as_ref()
            .map(|filter| expression::with_columns(&filter.expression, &self.names(filter)))
    }

    pub(crate) fn names(&self, filter: &Filter<ColumnId>) -> Vec<&str> {
        filter.columns.iter().map(|&id| self.binding.column(id).map_or("", |column| column.name())).collect()
    }

    /// The options under the columns' present names. What only the table's past hides is spelled out,
    /// so they hide the same on any table that has these columns.
    pub fn named(&self) -> Spec {
        let (options, binding) = (&self.spec.options, &self.binding);
        let name = |id: &ColumnId| binding.column(*id).filter(|column| column.state == State::Present);
        let mut spec = options.map_columns(|_, id| name(id).map(|column| column.name().to_owned()));
        // Part of a key is no key.
        spec.key.take_if(|key| Some(key.len()) != options.key.as_ref().map(Vec::len));

        let treatments = hiding::treatments(options, binding);
        for (id, column) in binding.present() {
            let (name, treatment) = (column.name().to_owned(), treatments[id as usize]);
            let is_hidden = |origin: &ColumnId| treatments.get(*origin as usize) != Some(&Treatment::Clear);
            let is_evident = treatment <= spec.pattern_treatment(&name)
                || column.is_generated && column.origins.iter().any(is_hidden);
            if !is_evident {
                spec.hide_column(&name, treatment);
            }
        }
        if let Some(filter) = &self.spec.filter
            && filter.written_with.as_ref().is_none_or(|written| *written != self.names(filter))
        {
            spec.row_filter = self.spelled_filter();
        }
        spec.tidy()
    }

    /// The same table with other options, which name present columns only. It keeps its filter.
    ///
    /// A hidden column that is gone stays hidden, unless `forgets` is true of its treatment and one of its
    /// names: changes that wait in the slot may have it, and another column may take its name.
    pub fn with(&self, spec: &Spec, forgets: impl Fn(Treatment, &str) -> bool) -> Self {
        let mut binding = self.binding.clone();
        let mut options = spec.map_columns(|_, name| binding.id_of(name));
        let treatments = hiding::treatments(&self.spec.options, &self.binding);
        for ((id, column), treatment) in (0..).zip(&mut binding.columns).zip(treatments) {
            let is_unlisted = self.spec.options.own_treatment(&id) != self.spec.options.named_treatment(&id);
            if column.state != State::Present {
                column.state = State::Dropped;
                let is_forgotten = column.names.iter().any(|name| forgets(treatment, name));
                match treatment {
                    _ if is_forgotten || is_unlisted && options.columns.is_some() => {}
                    Treatment::Clear => options.columns.iter_mut().for_each(|listed| listed.push(id)),
                    Treatment::Exclude => options.exclude_columns.get_or_insert_default().push(id),
                    masked => {
                        options.mask.get_or_insert_default().insert(id, masked);
                    }
                }
            } else if treatment == Treatment::Clear
                || is_unlisted && options.own_treatment(&id) == Treatment::Clear
            {
                // The former names of a column that is sent say nothing of what it holds, unless a pattern
                // matches them.
                let name = column.name().to_owned();
                let is_spent = |former: &mut String| {
                    *former != name && options.pattern_treatment(former) == Treatment::Clear
                };
                let spent: Vec<_> = column.names.extract_if(.., is_spent).collect();
                column.add_spent_names(spent);
            }
        }
        let filter = self.spec.filter.clone().filter(|_| spec.filter().is_some());
        let basis = Some(Basis::of(&binding));
        Self { spec: Stored { options: options.tidy(), filter, basis, ..self.spec }, binding }
    }

    /// Takes in the names that a relative's columns have had, since its own entry may be about to go.
    ///
    /// Those of a hidden column become a dropped column's, unless `forgets` is true of one of them: a backup
    /// may still have such a name, and a new column may take it. See [`Self::names_of_listed`] for the others.
    pub fn remember(&mut self, relative: &Self, forgets: impl Fn(Treatment, &str) -> bool) {
        let treatments = hiding::treatments(&relative.spec.options, &relative.binding);
        let known: HashSet<String> =
            self.binding.columns.iter().flat_map(|column| column.names.clone()).collect();
        for ((id, column), treatment) in relative.binding.all().zip(treatments) {
            let namesake = self.binding.id_of(column.name()).filter(|_| column.state == State::Present);
            let (options, next) = (&mut self.spec.options, self.binding.columns.len() as ColumnId);
            let dropped = |names| Column { names, state: State::Dropped, ..Column::default() };
            match (namesake, &mut options.columns) {
                (Some(own), _) => {
                    self.binding.columns[own as usize].add_spent_names(column.every_name().cloned())
                }
                (None, Some(listed)) if relative.spec.options.lists(&id) && treatment == Treatment::Clear => {
                    listed.push(next);
                    let spent_names = column.every_name().cloned().collect();
                    self.binding.columns.push(Column { spent_names, ..dropped(Vec::new()) });
                }
                _ => {}
            }
            let names: Vec<_> = column.names.iter().filter(|&name| !known.contains(name)).cloned().collect();
            let is_forgotten = column.names.iter().any(|name| forgets(treatment, name));
            if treatment != Treatment::Clear && !names.is_empty() && !is_forgotten {
                options.hide_column(&next, treatment);
                self.binding.columns.push(dropped(names));
            }
        }
    }

    /// Goes on listing the names in a predecessor's `columns` that this table lacks, for the columns that come later.
    pub fn await_listed(&mut self, predecessor: &Self) {
        let (Some(listed), Some(basis)) = (&mut self.spec.options.columns, &mut self.spec.basis) else {
            return;
        };
        let treatments = hiding::treatments(&predecessor.spec.options, &predecessor.binding);
        for ((id, column), treatment) in predecessor.binding.all().zip(treatments) {
            let answers = column.state == State::Present
                || predecessor.spec.basis.as_ref().is_some_and(|basis| basis.name(id).is_some());
            if answers
                && predecessor.spec.options.lists(&id)
                && treatment == Treatment::Clear
                && self.binding.columns.iter().all(|own| own.names.iter().all(|name| name != column.name()))
            {
                let (id, name) = (self.binding.columns.len() as ColumnId, column.name());
                listed.push(id);
                basis.answer_for(id, name);
                self.binding.columns.push(Column {
                    names: vec![name.into()],
                    state: State::Dropped,
                    ..Column::default()
                });
            }
        }
    }

    /// Sets the filter that Postgres has read from `row_filter`. Its columns are attnums.
    pub fn set_filter(&mut self, expression: String, attnums: &[i16]) {
        let find = |attnum: &i16| self.binding.present().find(|(_, column)| column.attnum == *attnum);
        let (columns, names) =
            attnums.iter().filter_map(find).map(|(id, column)| (id, column.name().to_owned())).unzip();
        self.spec.filter = Some(Filter { expression, columns, written_with: Some(names) });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::binding::Sighting;
    use crate::testing::{bound, hidden, renamed, sighting, spec};

    #[test]
    fn what_a_former_name_hides_is_spelled_out() {
        let changes = vec![renamed(1, 2, "pin", "x")];
        let table = bound(&["id"], json!({"hide": {"pin%": "null"}}));
        let named = table.observe(&Sighting { changes, ..sighting(&["id", "x", "pin2"]) }).named();
        assert_eq!(named, spec(json!({"hide": {"pin%": "null"}, "mask": {"x": "null"}})));
    }

    #[test]
    fn a_dropped_column_goes_on_covering_its_name_through_a_change_of_options() {
        let table =
            bound(&["id", "ssn"], json!({"exclude_columns": ["ssn"]})).observe(&sighting(&["id", ""]));
        assert_eq!(table.named(), spec(json!({})));
        let back = sighting(&["id", "", "ssn"]);
        assert_eq!(
            hidden(&table.with(&table.named(), |_, _| false).observe(&back)),
            json!({"ssn": "exclude"})
        );
        assert_eq!(hidden(&table.with(&table.named(), |_, name| name == "ssn").observe(&back)), json!({}));
    }

    #[test]
    fn a_filter_is_shown_as_written_until_one_of_its_columns_is_renamed() {
        let mut table = bound(&["id", "n"], json!({"row_filter": "n>1"}));
        table.set_filter("($1 > 1)".into(), &[2]);
        assert_eq!(table.named().filter(), Some("n>1"));
        assert_eq!(table.observe(&sighting(&["id", "m"])).named().filter(), Some("(\"m\" > 1)"));
    }

    #[test]
    fn only_a_lost_column_that_decides_what_is_sent_is_unresolved() {
        let table = bound(&["id", "ssn", "note"], json!({"exclude_columns": ["ssn"]}));
        assert_eq!(table.clone().rebind(&sighting(&["id", "ssn"])).unresolved(), None);
        let lacking = table.rebind(&sighting(&["id", "note"]));
        assert_eq!(lacking.unresolved(), Some("ssn"));
        assert_eq!(lacking.with(&lacking.named(), |_, _| false).unresolved(), None);
    }
}
