//! What a change of options may do, and what it takes.
//!
//! The rule is that nothing hidden leaves in clear unless the call names it for that purpose.

use std::collections::BTreeMap;

use serde_json::{Map, Value as Json};

use crate::check::Shape;
use crate::expression::literal;
use crate::inherit::{Filter, Keys};
use crate::options::{ALL_ROWS, definitions};
use crate::pattern::{self, Patterns};
use crate::value::{self, Intervals, Value};
use crate::{Bound, Capture, Error, OldRows, Spec, Treatment, WriteMode};

/// The arguments of a call, or a table's entry in a document.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Once resolved, its `reveal` has only the table's present columns.
    pub given: Spec,
    pub reset: Vec<String>,
    pub old_rows: Option<OldRows>,
    /// The rest of `reveal`: patterns, and the names of columns that are gone.
    pub released: Vec<String>,
    /// The call itself gives `send_filtered_keys`. One that `given` has from a predecessor or a rule does not count.
    pub asks_for_keys: bool,
}

impl Request {
    /// Takes its arguments out of `fields`, and leaves the rest.
    pub fn take(fields: &mut Map<String, Json>, intervals: Intervals) -> Result<Self, Error> {
        let given = Spec::take(fields, intervals)?;
        let mut take = |name| fields.remove(name).filter(|json| !json.is_null());
        let old_rows =
            take("old_rows").map(|json| OldRows::parse("old_rows", value::text("old_rows", &json)?));
        let reset = take("reset").map_or(Ok(Vec::new()), |json| Vec::read("reset", &json, intervals))?;
        let reset: Vec<_> = reset.iter().map(|option| option.trim().to_lowercase()).collect();
        let (set, all) = (given.to_json(), definitions());
        let can_reset = |name: &str| {
            all.iter().any(|known| known.name == name && known.can_change) && !set.contains_key(name)
        };
        if let Some(option) = reset.iter().find(|option| !can_reset(option)) {
            return Err(Error::invalid(
                &format!("reset {}", literal(&format!("{option:.100}"))),
                "It names options that go back to their default, and that this call does not set.",
                "For example: reset => '{cluster_by, max_staleness}'",
            ));
        }
        let asks_for_keys = given.sends_filtered_keys();
        Ok(Self { given, reset, old_rows: old_rows.transpose()?, released: Vec::new(), asks_for_keys })
    }

    /// With each column's name as Postgres stores it.
    pub fn resolve(&self, shape: &Shape) -> Result<Self, Error> {
        let named = self.given.reveal.iter().flatten().cloned();
        let (columns, released) = named.partition(|name| shape.find(name).is_some());
        let given = shape
            .resolve(&Spec { reveal: self.given.reveal.as_ref().and(Some(columns)), ..self.given.clone() })?;
        if let Some(name) = given.exclude_columns.iter().flatten().find(|name| given.reveals(name)) {
            let detail = format!("Column \"{name}\" is both in reveal and in exclude_columns.");
            return Err(Error::invalid("reveal", detail, "Name it in one of them."));
        }
        Ok(Self { given, released, ..self.clone() })
    }

    /// Refuses a name in `reveal` that means nothing to the table.
    pub fn check_released(&self, before: &Bound, shape: &Shape) -> Result<(), Error> {
        let is_known = |name: &&String| {
            before.binding.columns.iter().any(|column| column.names.contains(name))
                || before
                    .spec
                    .options
                    .hide
                    .iter()
                    .any(|hide| hide.0.contains_key(&pattern::normal_form(name)))
        };
        self.released
            .iter()
            .find(|name| !is_known(name))
            .map_or(Ok(()), |name| Err(shape.lacks("reveal", name)))
    }

    pub fn resets(&self, option: &str) -> bool {
        self.reset.iter().any(|reset| reset == option)
    }

    /// Whether it ends the hiding of a column that is gone. See [`Bound::with`].
    pub fn forgets(&self, treatment: Treatment, name: &str) -> bool {
        self.resets(if treatment == Treatment::Exclude { "exclude_columns" } else { "mask" })
            || self.released.iter().any(|released| released == name)
    }

    fn releases(&self, pattern: &str) -> bool {
        let mut named = self.released.iter().chain(self.given.reveal.iter().flatten());
        self.resets("hide")
            || named
                .any(|name| [pattern::normal_form(name), pattern::exactly(name)].contains(&pattern.into()))
    }

    /// The options that the table has without those that are reset, or named in `reveal`.
    pub fn lifted(&self, mut kept: Spec) -> Spec {
        self.reset.iter().for_each(|option| kept.clear(option));
        for name in self.given.reveal.iter().flatten() {
            kept.exclude_columns.iter_mut().for_each(|excluded| excluded.retain(|other| other != name));
            kept.mask.iter_mut().for_each(|mask| mask.retain(|other, _| other != name));
            kept.columns.iter_mut().for_each(|listed| listed.push(name.clone()));
            kept.reveal.get_or_insert_default().push(name.clone());
        }
        // Revealing a column ends no pattern, which also covers the columns to come.
        let is_released =
            |pattern: &str| self.released.iter().any(|name| pattern::normal_form(name) == pattern);
        kept.hide.iter_mut().for_each(|hide| hide.0.retain(|pattern, _| !is_released(pattern)));
        kept
    }

    /// What `alter_table` makes of the options that the table has.
    pub fn applied_to(&self, kept: Spec) -> Spec {
        let was = kept.capture();
        let mut kept = self.lifted(kept);
        let capture = self.given.capture.unwrap_or(kept.capture());
        if capture != was {
            kept = kept.without_polling();
            kept.key.take_if(|_| capture == Capture::Wal);
        }
        Spec { reveal: None, ..self.given.clone() }.or(kept).tidy()
    }

    /// `send_filtered_keys` holds for the filter that it was given with. So a new one ends it, unless that has it
    /// too or this request gives it again.
    pub fn end_sending_keys(&self, new_filter: Option<&Filter>, wanted: &mut Spec) {
        wanted
            .send_filtered_keys
            .take_if(|_| new_filter.is_some_and(|new| new.keys != Keys::Sent) && !self.asks_for_keys);
    }

    /// Ends earlier reveals of the columns that `wanted` newly hides, unless this request reveals them again.
    pub fn end_reveals(&self, before: &Bound, wanted: &mut Spec) {
        let was = before.named();
        let hide = wanted.hide.as_ref().map(|hide| hide.stricter_than(was.hide.as_ref()));
        let mut new = Spec { hide, ..Spec::default() };
        for name in before.binding.present().map(|(_, column)| column.name().to_owned()) {
            if wanted.own_treatment(&name) > was.own_treatment(&name) {
                new.hide_column(&name, Treatment::Exclude);
            }
        }
        let hidden = before.with(&new, |_, _| true).hidden();
        let stays = |name: &String| self.given.reveals(name) || !hidden.contains_key(name);
        wanted.reveal.iter_mut().for_each(|revealed| revealed.retain(stays));
    }

    /// Refuses a change that reveals anything which the request does not name.
    pub fn check_reveals(&self, before: &Bound, after: &Bound, table: &str) -> Result<(), Error> {
        let (was, wanted) = (before.named(), after.named());
        let mut lifted = self.lifted(was.clone());
        if let Some(listed) = &mut lifted.columns {
            let known = before.names_of_listed();
            listed.extend(self.given.columns.iter().flatten().filter(|name| !known.contains(name)).cloned());
        }
        lifted.hide.iter_mut().for_each(|hide| hide.0.retain(|pattern, _| !self.releases(pattern)));
        let mut columns = before.with(&lifted, |treatment, name| self.forgets(treatment, name)).hidden();
        let hidden = after.hidden();
        columns.retain(|name, _| !hidden.contains_key(name));
        let mut patterns = lifted.hide.unwrap_or_default();
        patterns.0.retain(|pattern, _| wanted.hide.as_ref().is_none_or(|hide| !hide.0.contains_key(pattern)));

        if !columns.is_empty() || !patterns.0.is_empty() {
            let mut wanted = wanted;
            if let Some(mut listed) = lifted.columns.filter(|_| wanted.columns.is_none()) {
                // A document has omitted the list, which alter_table would keep.
                let excluded = wanted.exclude_columns.take().unwrap_or_default();
                listed.retain(|name| !excluded.contains(name));
                wanted.columns = Some(listed);
            }
            return Err(self.refuse_reveal(wanted, &columns, &patterns, table));
        }
        if was.filter().is_some() && wanted.row_filter.is_none() && !self.resets("row_filter") {
            return Err(Error::new(
                Error::NOT_IN_PREREQUISITE_STATE,
                "It has a row filter, and these options have none.",
                format!("Give its row_filter again, as bq_cdc.options shows it. To send every row, give the filter {ALL_ROWS}."),
            )
            .saying(format!("this would reveal the filtered rows of table \"{table}\"")));
        }
        Ok(())
    }

    /// The hint is the same call with the lists joined.
    fn refuse_reveal(
        &self,
        mut joined: Spec,
        columns: &BTreeMap<String, Treatment>,
        patterns: &Patterns,
        table: &str,
    ) -> Error {
        joined.hide.get_or_insert_default().extend(patterns);
        for (name, &treatment) in columns {
            if joined.pattern_treatment(name) < treatment {
                joined.hide_column(name, treatment);
            }
        }
        let Spec { columns: listed, exclude_columns, mask, hide, .. } = joined.tidy();
        let lists = Spec { columns: listed, exclude_columns, mask, hide, ..Spec::default() };
        let mut given = lists.or(self.given.clone());
        if given.columns.is_some() {
            given.exclude_columns.take_if(|excluded| !excluded.is_empty());
        }
        let again = Self { given, ..self.clone() };
        let names: Vec<_> =
            columns.keys().chain(patterns.0.keys()).map(|name| format!("\"{name}\"")).collect();
        Error::new(
            Error::NOT_IN_PREREQUISITE_STATE,
            format!(
                "A list that is given replaces the one before, so these would be hidden no longer: {}. \
                 To send them in clear, name them in reveal.",
                names.join(", ")
            ),
            format!("To keep them hidden, run: {}", again.alter_call(table)),
        )
        .saying(format!("this would reveal hidden columns of table \"{table}\""))
    }

    /// The statement that makes this request of a replicated table.
    pub fn alter_call(&self, table: &str) -> String {
        let mut given = Spec { write_mode: None, keep_detached: None, ..self.given.clone() };
        given.reveal.iter_mut().for_each(|names| names.extend(self.released.clone()));
        let reset: Vec<_> =
            self.reset.iter().filter(|option| !given.to_json().contains_key(*option)).cloned().collect();
        let mut call = given.call("alter_table", table);
        call.truncate(call.len() - ");".len());
        if !reset.is_empty() {
            call += &format!(", reset => '{{{}}}'", reset.join(", "));
        }
        if let Some(old_rows) = self.old_rows {
            call += &format!(", old_rows => '{}'", old_rows.name());
        }
        call + ");"
    }
}

/// How the options of one table differ in what they send.
#[derive(Debug, Default, PartialEq)]
pub struct Difference {
    /// The columns that tell more than before.
    pub revealed: Vec<String>,
    /// Some column tells less than before.
    pub hides_columns: bool,
    /// Nobody can tell whether it passes fewer rows.
    pub has_new_filter: bool,
    /// It has a new pattern, which may match a column that only BigQuery still has.
    pub has_new_pattern: bool,
}

impl Difference {
    pub fn hides_more(&self) -> bool {
        self.hides_columns || self.has_new_filter
    }

    pub fn new(before: &Bound, after: &Bound) -> Self {
        let (was, is) = (before.hidden(), after.hidden());
        let earlier = before.spec.options.hide.as_ref();
        Self {
            revealed: was
                .iter()
                .filter(|(name, how)| is.get(*name) < Some(how))
                .map(|(name, _)| name.clone())
                .collect(),
            hides_columns: is.iter().any(|(name, how)| was.get(name) < Some(how)),
            has_new_filter: after.spec.filter.is_some() && after.spelled_filter() != before.spelled_filter(),
            has_new_pattern: after
                .spec
                .options
                .hide
                .iter()
                .any(|hide| !hide.stricter_than(earlier).0.is_empty()),
        }
    }
}

/// Why a table that stays in its place must be copied again. `sends_other` is whether its rows or values differ.
pub fn reason_to_copy(before: &Spec<i16>, after: &Spec<i16>, sends_other: bool) -> Option<&'static str> {
    let reading = |spec: &Spec<i16>| (spec.capture(), spec.key.clone(), spec.cursor_column.clone());
    if reading(before) != reading(after) {
        Some("It is read in another way.")
    } else if sends_other {
        Some("It sends other rows or values.")
    } else if after.mode() == WriteMode::CurrentState && before.partition_by != after.partition_by {
        Some("BigQuery cannot partition an existing table anew.")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::binding::Sighting;
    use crate::testing::{bound, hidden, renamed, request, shape, sighting};

    const COLUMNS: [&str; 5] = ["id", "email", "ssn", "dob", "api_token"];

    fn alter(table: &Bound, arguments: Json) -> Result<Bound, Error> {
        let request = request(arguments).resolve(&shape(&COLUMNS))?;
        let mut wanted = request.applied_to(table.named());
        request.end_reveals(table, &mut wanted);
        let after = table.with(&wanted, |treatment, name| request.forgets(treatment, name));
        request.check_reveals(table, &after, "t").map(|()| after)
    }

    #[test]
    fn hiding_one_more_column_is_refused_with_the_joined_lists() {
        let table = bound(&COLUMNS, json!({"mask": {"email": "sha256"}, "exclude_columns": ["ssn"]}));
        let error = alter(&table, json!({"exclude_columns": ["dob"], "old_rows": "keep"})).unwrap_err();
        let call =
            r#"'t', exclude_columns => '{dob, ssn}', mask => '{"email":"sha256"}', old_rows => 'keep');"#;
        assert!(error.hint.ends_with(call), "{}", error.hint);
    }

    #[test]
    fn reveal_and_reset_name_what_is_to_leave_in_clear() {
        let table = bound(&COLUMNS, json!({"mask": {"email": "sha256"}, "exclude_columns": ["ssn"]}));
        for (arguments, expected) in [
            (json!({"reveal": ["SSN"]}), json!({"email": "sha256"})),
            (
                json!({"exclude_columns": ["dob"], "reveal": ["ssn"]}),
                json!({"email": "sha256", "dob": "exclude"}),
            ),
            (json!({"reset": [" Mask"]}), json!({"ssn": "exclude"})),
            (
                json!({"exclude_columns": [], "mask": {"email": "null", "ssn": "sha256"}}),
                json!({"email": "null", "ssn": "sha256"}),
            ),
        ] {
            assert_eq!(hidden(&alter(&table, arguments).unwrap()), expected);
        }
    }

    #[test]
    fn a_list_from_before_a_rename_does_not_reveal_the_column_that_has_the_name_now() {
        let changes = vec![renamed(1, 2, "email", "mail"), renamed(2, 3, "ssn", "email")];
        let now = Sighting { changes, ..sighting(&["id", "mail", "email"]) };
        let table = bound(&["id", "email", "ssn"], json!({"columns": ["id", "email"]})).observe(&now);
        let table = alter(&table, json!({"bq_name": "moved"})).unwrap();
        let error = alter(&table, json!({"columns": ["id", "email"]})).unwrap_err();
        assert!(error.detail.contains("no longer: \"email\""), "{}", error.detail);
        let revealed = alter(&table, json!({"columns": ["id", "email"], "reveal": ["email"]})).unwrap();
        assert_eq!(hidden(&revealed), json!({"mail": "exclude"}));
    }

    #[test]
    fn a_new_pattern_matches_former_names_too() {
        let now = Sighting { changes: vec![renamed(1, 2, "api_token", "key")], ..sighting(&["id", "key"]) };
        let table = alter(&Bound::new(&now), json!({"hide": {"%token%": "null"}})).unwrap();
        assert_eq!(hidden(&table), json!({"key": "null"}));
    }

    #[test]
    fn listing_a_column_reveals_it() {
        let table =
            alter(&bound(&COLUMNS, json!({"columns": ["id"]})), json!({"columns": ["id", "email", "dob"]}));
        assert_eq!(hidden(&table.unwrap()), json!({"ssn": "exclude", "api_token": "exclude"}));
    }

    #[test]
    fn a_pattern_is_kept_for_the_columns_to_come_until_it_is_named() {
        let table = bound(&COLUMNS, json!({"hide": {"%pin%": "exclude"}}));
        assert!(alter(&table, json!({"hide": {"ssn": "null"}})).unwrap_err().hint.contains("%pin%"));
        assert_eq!(alter(&table, json!({"reveal": ["%PIN%"]})).unwrap().named().hide, None);
    }

    #[test]
    fn a_reveal_lasts_until_the_column_is_hidden_anew() {
        let table = bound(&COLUMNS, json!({"hide": {"%token": "exclude"}}));
        let table = alter(&table, json!({"reveal": ["api_token"]})).unwrap();
        assert_eq!(hidden(&alter(&table, json!({"mask": {"dob": "null"}})).unwrap()), json!({"dob": "null"}));
        let again = alter(&table, json!({"hide": {"%token": "exclude", "api%": "null"}})).unwrap();
        assert_eq!(hidden(&again), json!({"api_token": "exclude"}));
    }

    #[test]
    fn a_difference_says_what_tells_more_and_whether_anything_tells_less() {
        let before = bound(&COLUMNS, json!({"mask": {"email": "sha256", "ssn": "null"}}));
        let weaker = Difference::new(&before, &bound(&COLUMNS, json!({"mask": {"ssn": "sha256"}})));
        assert_eq!((weaker.revealed.join(" "), weaker.hides_more()), ("email ssn".into(), false));
        assert!(
            Difference::new(&before, &bound(&COLUMNS, json!({"exclude_columns": ["email"]}))).hides_more()
        );
    }
}
