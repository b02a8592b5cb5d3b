//! What is sent of each column. This is the only place that decides it.
//!
//! A column is hidden by the strictest of these:
//!
//! 1. Its own mask or exclusion, or a list of `columns` that lacks it.
//! 2. Any name that it has had, if a column of kind 1 has had that name too, or a pattern matches it.
//! 3. Failing those, a hidden origin: it is left out, unless `columns` lists it.
//!
//! `reveal` lifts 2 and 3.

use std::collections::HashMap;

use crate::binding::ColumnId;
use crate::{Binding, Spec, Treatment};

impl<C: Ord + Clone> Spec<C> {
    /// By the options that name this very column.
    pub fn own_treatment(&self, column: &C) -> Treatment {
        match self.columns.as_ref().is_some_and(|listed| !listed.contains(column)) {
            true => Treatment::Exclude,
            false => self.named_treatment(column),
        }
    }

    /// Whether it has a list of `columns`, with this one in it.
    pub fn lists(&self, column: &C) -> bool {
        self.columns.as_ref().is_some_and(|listed| listed.contains(column))
    }

    /// By `exclude_columns` and `mask`.
    pub fn named_treatment(&self, column: &C) -> Treatment {
        match self.exclude_columns.as_ref().is_some_and(|excluded| excluded.contains(column)) {
            true => Treatment::Exclude,
            false => {
                self.mask.as_ref().and_then(|mask| mask.get(column).copied()).unwrap_or(Treatment::Clear)
            }
        }
    }

    /// Names the column so that it tells no more than this.
    pub fn hide_column(&mut self, column: &C, treatment: Treatment) {
        if treatment <= self.own_treatment(column) {
            return;
        }
        match (treatment, &mut self.columns) {
            (Treatment::Exclude, Some(listed)) => listed.retain(|other| other != column),
            (Treatment::Exclude, None) => self.exclude_columns.get_or_insert_default().push(column.clone()),
            _ => {
                self.mask.get_or_insert_default().insert(column.clone(), treatment);
            }
        }
    }

    pub fn pattern_treatment(&self, name: &str) -> Treatment {
        self.hide.as_ref().map_or(Treatment::Clear, |hide| hide.treatment(name))
    }
}

/// By id.
pub fn treatments(options: &Spec<ColumnId>, binding: &Binding) -> Vec<Treatment> {
    let mut by_name = HashMap::new();
    for (id, column) in binding.all() {
        let treatment = options.named_treatment(&id);
        for name in &column.names {
            let known = by_name.entry(name).or_insert(treatment);
            *known = treatment.max(*known);
        }
    }
    let mut found = Vec::new();
    for (id, column) in binding.all() {
        let names = column.names.iter().filter(|_| !options.reveals(&id));
        let by_names = names.map(|name| options.pattern_treatment(name).max(by_name[name]));
        found.push(by_names.fold(options.own_treatment(&id), Treatment::max));
    }
    // An origin can have origins of its own.
    loop {
        let is_hidden = |id: &ColumnId| found.get(*id as usize) != Some(&Treatment::Clear);
        let open = binding
            .all()
            .filter(|(id, _)| options.columns.is_none() && !is_hidden(id) && !options.reveals(id));
        let telltales: Vec<_> =
            open.filter(|(_, column)| column.origins.iter().any(is_hidden)).map(|(id, _)| id).collect();
        if telltales.is_empty() {
            return found;
        }
        telltales.into_iter().for_each(|id| found[id as usize] = Treatment::Exclude);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::binding::Sighting;
    use crate::testing::{bound, hidden, renamed, sighting};

    #[test]
    fn a_mask_stays_with_its_column_and_covers_each_that_takes_one_of_its_names() {
        let table = bound(&["id", "email"], json!({"mask": {"email": "sha256"}}));
        let later = table.observe(&sighting(&["id", "old", "email", "Email"]));
        assert_eq!(hidden(&later), json!({"old": "sha256", "email": "sha256"}));
    }

    #[test]
    fn a_column_that_a_pattern_hid_stays_hidden_under_another_name() {
        let table = bound(&["id"], json!({"hide": {"%token%": "exclude"}}));
        let changes = vec![renamed(1, 2, "API_Token", "x")];
        assert_eq!(
            hidden(&table.observe(&Sighting { changes, ..sighting(&["id", "x"]) })),
            json!({"x": "exclude"})
        );
    }

    #[test]
    fn a_column_that_is_generated_from_a_hidden_one_is_left_out_unless_it_is_named() {
        let names = ["id", "email", "lower"];
        let later = Sighting { generated: vec![(3, 2)], ..sighting(&names) };
        for (options, expected) in [
            (json!({"mask": {"email": "null"}}), json!({"email": "null", "lower": "exclude"})),
            (
                json!({"mask": {"email": "null", "lower": "sha256"}}),
                json!({"email": "null", "lower": "sha256"}),
            ),
            (json!({"mask": {"email": "null"}, "reveal": ["lower"]}), json!({"email": "null"})),
            (json!({"columns": ["id", "lower"]}), json!({"email": "exclude"})),
        ] {
            assert_eq!(hidden(&bound(&names, options).observe(&later)), expected);
        }
    }

    #[test]
    fn a_rebind_leaves_out_new_columns_only_if_a_hidden_one_is_lost() {
        let table = bound(&["id", "ssn", "note"], json!({"exclude_columns": ["ssn"]}));
        assert_eq!(
            hidden(&table.clone().rebind(&sighting(&["id", "tax", "note"]))),
            json!({"tax": "exclude"})
        );
        assert_eq!(hidden(&table.rebind(&sighting(&["remark", "ssn", "id"]))), json!({"ssn": "exclude"}));
    }
}
