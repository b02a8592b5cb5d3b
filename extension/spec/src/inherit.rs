//! What a table takes over from its relatives, from its rules and from its schema. It only ever hides more.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::binding::{Column, Sighting, State};
use crate::pattern::{self, Patterns};
use crate::{Binding, Bound, Spec, Treatment, expression, hiding};

/// What one relative, one rule or the other tables of a schema hide, in the terms of the heir.
#[derive(Clone, Default)]
pub struct Inheritance {
    /// Where it comes from, for messages.
    pub from: String,
    /// If set, no other column is sent.
    pub listed: Option<Vec<String>>,
    /// See [`Bound::names_of_listed`].
    pub names_of_listed: Vec<String>,
    /// Each listed column that the heir generates from another as the relative did not, with that other. The
    /// list names the relative's column, and so is no reason to send this one if its origin is hidden.
    pub newly_generated: Vec<(String, String)>,
    pub hidden: BTreeMap<String, Treatment>,
    pub patterns: Patterns,
    pub filter: Option<Filter>,
}

#[derive(Clone, PartialEq)]
pub struct Filter {
    /// For display.
    pub text: String,
    /// For Postgres to read.
    pub spelled: String,
    /// The role that it runs as.
    pub author: u32,
    pub keys: Keys,
}

/// What a filter's source says of the keys of the rows that fail it. See [`Spec::send_filtered_keys`].
#[derive(Clone, Copy, PartialEq)]
pub enum Keys {
    Sent,
    /// A table has kept them.
    Kept,
    /// A rule or a call has not asked for them, which leaves a table with the same filter as it is.
    Unasked,
}

/// A column was renamed to `name` from `origin`, or generated from it.
#[derive(Deserialize)]
pub struct Derivation {
    pub name: String,
    pub origin: String,
    pub is_generated: bool,
}

impl Filter {
    /// A relative's filter. It follows the columns that only the heir has renamed.
    fn of(relative: &Bound, author: u32, heir: Option<&Binding>) -> Option<Self> {
        let (stored, text) = (relative.spec.filter.as_ref()?, relative.named().row_filter?);
        let is_renamed_from = |column: &&Column, name: &str| {
            let is_shared = relative
                .binding
                .find(column.name())
                .is_some_and(|own| own.every_name().any(|had| had == name));
            column.name() != name && column.names.iter().any(|had| had == name) && !is_shared
        };
        let before = relative.names(stored);
        let columns = || heir.into_iter().flat_map(Binding::present).map(|(_, column)| column);
        let renamed = |name| columns().find(|column| is_renamed_from(column, name)).map(Column::name);
        let names: Vec<_> = before.iter().map(|&name| renamed(name).unwrap_or(name)).collect();
        let spelled = expression::with_columns(&stored.expression, &names);
        let keys = if relative.spec.options.sends_filtered_keys() { Keys::Sent } else { Keys::Kept };
        Some(Self { text: if names == before { text } else { spelled.clone() }, spelled, author, keys })
    }
}

impl Inheritance {
    /// Of a table whose rows the heir may have: a predecessor, a parent or a child. `derivations` are those
    /// of the tables that the rows may have passed through.
    pub fn of_relative(
        from: String,
        relative: Bound,
        author: u32,
        heir: &Sighting,
        derivations: &[Derivation],
    ) -> Self {
        let (is_own, columns) = (relative.binding.relation == heir.relation, Binding::new(heir));
        let filter = Filter::of(&relative, author, (!is_own).then_some(&columns));
        let bound = if is_own { relative.clone() } else { relative.clone().rebind(heir) };
        let Spec { columns: listed, hide, mask, exclude_columns, .. } = bound.named();
        let mut hidden = mask.unwrap_or_default();
        hidden.extend(exclude_columns.into_iter().flatten().map(|name| (name, Treatment::Exclude)));
        let (names_of_listed, patterns) = (bound.names_of_listed(), hide.unwrap_or_default());
        let mut inheritance =
            Self { from, listed, names_of_listed, hidden, patterns, filter, ..Self::default() };
        // The table's own binding knows all that follows.
        if !is_own {
            inheritance.cover_missing_columns(&bound);
            inheritance.follow(&relative, derivations, &columns);
        }
        inheritance
    }

    /// The heir may yet gain a column that it lacks now.
    fn cover_missing_columns(&mut self, bound: &Bound) {
        for (id, column) in bound.binding.all().filter(|(_, column)| column.state != State::Present) {
            let treatment = bound.spec.options.named_treatment(&id);
            let is_free = |name: &&String| bound.binding.id_of(name).is_none();
            for name in column.names.iter().filter(is_free).filter(|_| treatment != Treatment::Clear) {
                self.patterns.add(pattern::exactly(name), treatment);
            }
        }
    }

    /// Hides each column of the heir that has had a hidden column's name, or has got its values from one.
    /// A rename that the relative has made too changes nothing.
    fn follow(&mut self, relative: &Bound, derivations: &[Derivation], heir: &Binding) {
        let mut tainted = relative.hidden();
        let taint = |tainted: &BTreeMap<String, Treatment>, name: &str, origin: &str| {
            let is_shared =
                relative.binding.find(name).is_some_and(|own| own.every_name().any(|had| had == origin));
            let by_pattern = relative.spec.options.pattern_treatment(origin);
            let treatment = tainted.get(origin).map_or(by_pattern, |&treatment| treatment.max(by_pattern));
            (treatment != Treatment::Clear && !is_shared).then_some(treatment)
        };
        let mut derived = BTreeMap::new();
        for Derivation { name, origin, is_generated } in derivations {
            if let Some(treatment) = taint(&tainted, name, origin).filter(|_| !relative.reveals(name)) {
                let treatment = if *is_generated { Treatment::Exclude } else { treatment };
                let known = tainted.entry(name.clone()).or_insert(treatment);
                *known = treatment.max(*known);
                derived.insert(name.clone(), *known);
            }
        }
        for (_, column) in heir.present() {
            let (name, former) = (column.name(), column.names.iter().filter(|&had| had != column.name()));
            let by_former = former.filter_map(|had| taint(&tainted, name, had));
            let strictest =
                by_former.chain(derived.get(name).copied()).chain(displaced(relative, heir, column)).max();
            if let Some(treatment) = strictest.filter(|&treatment| treatment > self.treatment(name)) {
                self.hidden.insert(name.to_owned(), treatment);
            }
        }
        for (_, column) in
            heir.present().filter(|(_, column)| self.listed.is_some() && !relative.reveals(column.name()))
        {
            let before = relative.binding.find(column.name()).into_iter().flat_map(|own| &own.origins);
            let known = before.filter_map(|&id| relative.binding.column(id)).flat_map(Column::every_name);
            let known: Vec<_> = known.collect();
            let origins = column.origins.iter().filter_map(|&id| heir.column(id));
            let new = origins.filter(|origin| known.iter().all(|had| !origin.names.contains(had)));
            self.newly_generated.extend(new.map(|origin| (column.name().into(), origin.name().into())));
        }
        // An origin can have origins of its own.
        while let Some(name) = self.telltale(|name| self.treatment(name)) {
            self.hidden.insert(name.to_owned(), Treatment::Exclude);
        }
    }

    /// One of [`Self::newly_generated`] that would give its origin away.
    fn telltale(&self, treatment: impl Fn(&str) -> Treatment) -> Option<&str> {
        let tells = |(name, origin): &&(String, String)| {
            treatment(origin) != Treatment::Clear && treatment(name) != Treatment::Exclude
        };
        self.newly_generated.iter().find(tells).map(|(name, _)| name.as_str())
    }

    /// For the origins that not the relative hides, but something else in the heir's final `spec`.
    pub fn hide_telltales(&self, spec: &mut Spec, given: &Spec, heir: &Sighting) {
        let mut open = self.clone();
        open.newly_generated.retain(|(name, _)| {
            !given.lists(name) && !spec.reveals(name) && given.named_treatment(name) == Treatment::Clear
        });
        while !open.newly_generated.is_empty() {
            let hidden = Bound::new(heir).with(spec, |_, _| false).hidden();
            let Some(name) = open.telltale(|name| hidden.get(name).copied().unwrap_or(Treatment::Clear))
            else {
                return;
            };
            let name = name.to_owned();
            spec.hide_column(&name, Treatment::Exclude);
            open.newly_generated.retain(|(other, _)| *other != name);
        }
    }

    /// Adds what the relative would hide in a partition of the heir. That may have generated or renamed
    /// columns which are plain ones in the heir.
    pub fn add_what_it_hides_in(&mut self, relative: Bound, partition: &Sighting) {
        let columns: Vec<_> = partition.columns.iter().map(|(_, name)| name.as_str()).collect();
        let mut options = Spec::default();
        Self::of_relative(String::new(), relative, 0, partition, &[]).pass_on(
            &mut options,
            &Spec::default(),
            &columns,
        );
        for (name, treatment) in Bound::new(partition).with(&options, |_, _| false).hidden() {
            if treatment > self.treatment(&name) {
                self.hidden.insert(name, treatment);
            }
        }
    }

    /// The columns that this hides and that the heir sends in clear without revealing it.
    pub fn exposed_by(&self, heir: &Bound) -> Vec<(String, Treatment)> {
        let hidden = heir.hidden();
        let clear = heir
            .binding
            .present()
            .filter(|(id, column)| !hidden.contains_key(column.name()) && !heir.spec.options.reveals(id));
        let treated = clear.map(|(_, column)| (column.name().to_owned(), self.treatment(column.name())));
        treated.filter(|(_, treatment)| *treatment != Treatment::Clear).collect()
    }

    /// Whether it hides the column by more than a pattern that these options have too.
    pub fn hides_beyond(&self, options: &Spec, name: &str) -> bool {
        let patterns = if options.pattern_treatment(name) == Treatment::Clear {
            &self.patterns
        } else {
            &Patterns::default()
        };
        Self { patterns: patterns.clone(), ..self.clone() }.treatment(name) != Treatment::Clear
    }

    /// Whether it has a filter that is not the heir's, or keeps the keys of filtered rows that the heir sends.
    pub fn filters_otherwise(&self, heir: &Bound) -> bool {
        self.filter.as_ref().is_some_and(|filter| {
            Some(&filter.spelled) != heir.spelled_filter().as_ref()
                || filter.keys == Keys::Kept && heir.spec.options.sends_filtered_keys()
        })
    }

    fn treatment(&self, name: &str) -> Treatment {
        match self.listed.as_ref().is_some_and(|listed| listed.iter().all(|other| other != name)) {
            true => Treatment::Exclude,
            false => {
                self.patterns.treatment(name).max(self.hidden.get(name).copied().unwrap_or(Treatment::Clear))
            }
        }
    }

    /// Hides in `spec` what this hides, except for the columns that `given` reveals or masks itself.
    /// `columns` are the heir's. The filter is left to [`joined_filter`].
    pub fn pass_on(&self, spec: &mut Spec, given: &Spec, columns: &[&str]) {
        let is_named = |name: &String| given.reveals(name) || given.named_treatment(name) != Treatment::Clear;
        let names = || columns.iter().map(|&name| name.to_owned());
        if let Some(listed) = &self.listed {
            // Naming a column in `columns` is for the purpose of sending it.
            let is_sent = |name: &String| {
                let is_meant = given.columns.is_some() && !self.names_of_listed.contains(name);
                (listed.contains(name) || is_named(name) || is_meant)
                    && spec.own_treatment(name) != Treatment::Exclude
            };
            (spec.columns, spec.exclude_columns) = (Some(names().filter(is_sent).collect()), None);
        }
        for (name, &treatment) in self.hidden.iter().filter(|(name, _)| !is_named(name)) {
            spec.hide_column(name, treatment);
        }
        if !self.patterns.0.is_empty() {
            spec.hide.get_or_insert_default().extend(&self.patterns);
        }
    }
}

/// How the relative hides a column whose name another has taken there. The heir may have been made before
/// that rename, unless it shows the same one, and may have renamed the column since.
fn displaced(relative: &Bound, heir: &Binding, column: &Column) -> Option<Treatment> {
    let bearers = |table: &Binding, name| {
        table.columns.iter().filter(|other| other.every_name().any(|had| had == name)).count()
    };
    // If more of the heir's columns have had the name, its rename was another one.
    let is_shown = |had| column.names.contains(had) && bearers(heir, had) <= bearers(&relative.binding, had);
    let is_taken = |name: &&String| {
        let taker = relative.binding.find(name).filter(|_| !relative.reveals(name));
        let former: Vec<_> =
            taker.into_iter().flat_map(Column::every_name).filter(|had| had != name).collect();
        !former.is_empty() && !former.into_iter().any(is_shown)
    };
    let names: Vec<_> = column.names.iter().filter(is_taken).collect();
    names.first()?;
    let treatments = hiding::treatments(&relative.spec.options, &relative.binding);
    let has_had_one = |(other, _): &(&Column, Treatment)| other.names.iter().any(|had| names.contains(&had));
    relative.binding.columns.iter().zip(treatments).filter(has_had_one).map(|(_, treatment)| treatment).max()
}

/// The filter that passes only what each of these passes. `lesser` gives the role with the fewer rights.
pub fn joined_filter(inheritances: &[Inheritance], lesser: impl Fn(u32, u32) -> u32) -> Option<Filter> {
    let mut filters: Vec<&Filter> = Vec::new();
    let has = |known: &str, text: &str| known == text || known.contains(&format!("({text}\n)"));
    let all = || inheritances.iter().filter_map(|inheritance| inheritance.filter.as_ref());
    for filter in all() {
        if filters.iter().all(|known| !has(&known.text, &filter.text) && known.spelled != filter.spelled) {
            filters.push(filter);
        }
    }
    // A user's text can end in a comment.
    let join = |one: &str, other: &str| format!("({one}\n) AND ({other}\n)");
    let joined = filters.into_iter().cloned().reduce(|one, other| Filter {
        text: join(&one.text, &other.text),
        spelled: join(&one.spelled, &other.spelled),
        author: lesser(one.author, other.author),
        keys: if one.keys == Keys::Sent { other.keys } else { one.keys },
    })?;
    let is_kept = all().any(|filter| filter.keys == Keys::Kept);
    Some(Filter { keys: if is_kept { Keys::Kept } else { joined.keys }, ..joined })
}

/// The names of the columns that the tables of a schema hide.
#[derive(Default)]
pub struct HiddenNames {
    /// In lower case.
    names: BTreeMap<String, Treatment>,
    /// They also cover the columns that came and went between two calls, which no binding has.
    patterns: Patterns,
}

impl HiddenNames {
    pub fn add(&mut self, table: &Bound) {
        if let Some(patterns) = &table.spec.options.hide {
            self.patterns.extend(patterns);
        }
        let treatments = hiding::treatments(&table.spec.options, &table.binding);
        for (column, treatment) in table.binding.columns.iter().zip(treatments) {
            for name in column.names.iter().filter(|_| treatment != Treatment::Clear) {
                let known = self.names.entry(name.to_lowercase()).or_insert(treatment);
                *known = treatment.max(*known);
            }
        }
    }

    /// For a table that may be a backup or a view of one of those. Its columns' former names count too.
    pub fn inheritance(&self, table: &Binding) -> Inheritance {
        let treatment = |column: &Column| {
            let by_name =
                column.names.iter().filter_map(|name| self.names.get(&name.to_lowercase()).copied());
            let by_pattern = column.names.iter().map(|name| self.patterns.treatment(name));
            by_name.chain(by_pattern).max().filter(|&treatment| treatment != Treatment::Clear)
        };
        let hidden =
            table.present().filter_map(|(_, column)| Some((column.name().into(), treatment(column)?)));
        Inheritance {
            from: "other tables of its schema".into(),
            hidden: hidden.collect(),
            ..Inheritance::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;
    use crate::testing::{bound, renamed, sighting, spec};

    fn inherited(relative: Json, heir: &[&str], given: Json) -> Spec {
        let relative = bound(&["id", "email", "ssn"], relative);
        let inheritance = Inheritance::of_relative(
            String::new(),
            relative,
            0,
            &Sighting { relation: 9, ..sighting(heir) },
            &[],
        );
        let mut options = spec(given.clone());
        inheritance.pass_on(&mut options, &spec(given), heir);
        options.tidy()
    }

    #[test]
    fn an_heir_hides_what_its_relative_hides_unless_the_call_names_it() {
        let relative = json!({"mask": {"email": "sha256"}, "exclude_columns": ["ssn"]});
        let columns = ["ssn", "id", "email"];
        assert_eq!(inherited(relative.clone(), &columns, json!({})), spec(relative.clone()));
        let given = json!({"reveal": ["email"], "mask": {"ssn": "sha256"}});
        assert_eq!(inherited(relative, &columns, given.clone()), spec(given));
    }

    #[test]
    fn a_list_of_columns_is_inherited_as_a_list() {
        let found = inherited(
            json!({"columns": ["id", "email"]}),
            &["id", "email", "ssn", "new"],
            json!({"exclude_columns": ["email"]}),
        );
        assert_eq!(found, spec(json!({"columns": ["id"]})));
    }

    #[test]
    fn a_hidden_column_that_the_heir_lacks_hides_its_name_and_every_unknown_column() {
        let found = inherited(json!({"exclude_columns": ["ssn"]}), &["id", "email", "tax"], json!({}));
        assert_eq!(found, spec(json!({"exclude_columns": ["tax"], "hide": {"ssn": "exclude"}})));
    }

    #[test]
    fn a_column_of_the_heir_that_has_had_a_hidden_name_is_hidden() {
        let changes = vec![
            renamed(1, 3, "ssn", "spare"),
            renamed(2, 2, "email", "ssn"),
            renamed(3, 3, "spare", "email"),
        ];
        let heir = Sighting { relation: 9, changes, ..sighting(&["id", "ssn", "email"]) };
        let relative = bound(&["id", "email", "ssn"], json!({"columns": ["id", "email"]}));
        let mut options = Spec::default();
        Inheritance::of_relative(String::new(), relative, 0, &heir, &[]).pass_on(
            &mut options,
            &Spec::default(),
            &["id", "ssn", "email"],
        );
        assert_eq!(options.tidy(), spec(json!({"columns": ["id"]})));
    }

    #[test]
    fn names_are_hidden_likewise_in_any_letter_case() {
        let mut names = HiddenNames::default();
        names.add(&bound(&["id", "ssn"], json!({"mask": {"ssn": "null"}})));
        assert_eq!(
            json!(names.inheritance(&Binding::new(&sighting(&["id", "SSN"]))).hidden),
            json!({"SSN": "null"})
        );
    }
}
