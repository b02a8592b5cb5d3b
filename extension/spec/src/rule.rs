//! The rule of a followed schema: which tables it adds, and with which options.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use crate::check::Shape;
use crate::expression::literal;
use crate::options::definitions;
use crate::pattern::{self, Patterns};
use crate::value::{self, Intervals};
use crate::{Error, Spec, Treatment, WriteMode};

const MAX_LIST_CHARACTERS: usize = 2000;

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// LIKE patterns for the names of tables.
    pub include: Vec<String>,
    pub exclude: Vec<String>,
    pub modes: BTreeMap<String, WriteMode>,
    /// It has no `mask` and no `exclude_columns`: those become patterns of `hide`.
    pub options: Spec,
}

/// The names in a call's `mask` and `exclude_columns`, as they were typed. Each must be a column's.
pub struct NamedColumns(Vec<String>);

impl NamedColumns {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// One that is none of these columns, and that the rule which is replaced did not hide either.
    /// Without tables, nothing can be told.
    pub fn unknown(&self, columns: &[String], earlier: Option<&Rule>) -> Option<&str> {
        let hidden = earlier.and_then(|earlier| earlier.options.hide.as_ref());
        let is_known = |name: &str| {
            let exact = pattern::exactly(name);
            hidden.is_some_and(|hide| hide.0.contains_key(&exact))
                || columns.iter().any(|column| pattern::matches(&exact, column) == Some(true))
        };
        self.0.iter().map(String::as_str).find(|name| !columns.is_empty() && !is_known(name))
    }
}

impl Rule {
    /// Takes its arguments out of `fields`, and leaves the rest. The patterns may be lists or text.
    pub fn take(fields: &mut Map<String, Json>, intervals: Intervals) -> Result<(Self, NamedColumns), Error> {
        let given = |option: &str| fields.get(option).is_some_and(|json| !json.is_null());
        if let Some(option) = definitions().iter().find(|option| !option.suits_many && given(option.name)) {
            let detail = "It is about one table, so a schema's rule cannot have it.";
            return Err(Error::invalid(option.name, detail, "Give it to that table."));
        }
        let mut options = Spec::take(fields, intervals)?;
        let excluded =
            options.exclude_columns.take().into_iter().flatten().map(|name| (name, Treatment::Exclude));
        let named: Vec<_> = excluded.chain(options.mask.take().into_iter().flatten()).collect();
        let exact =
            Patterns::new(named.iter().map(|(name, treatment)| (pattern::exactly(name), *treatment)))?;
        options.hide.get_or_insert_default().extend(&exact);
        let named = NamedColumns(named.into_iter().map(|(name, _)| name).collect());
        options.write_mode = Some(options.mode());

        let mut take = |name| fields.remove(name).filter(|json| !json.is_null());
        let include = patterns("include", &take("include").unwrap_or(json!("%")))?;
        let exclude = patterns("exclude", &take("exclude").unwrap_or(json!([])))?;
        let typed = take("modes")
            .map_or(Ok(BTreeMap::<String, String>::new()), BTreeMap::deserialize)
            .map_err(|_| {
                let detail = "It must be a JSON object that gives patterns their write modes.";
                Error::invalid("modes", detail, r#"For example: modes => '{"%\\_log": "append_only"}'"#)
            })?;
        let mut modes = BTreeMap::new();
        for (list, mode) in typed {
            let mode = WriteMode::parse("write_mode", &mode)?;
            modes.extend(patterns("modes", &json!(list))?.into_iter().map(|pattern| (pattern, mode)));
        }
        Ok((Self { include, exclude, modes, options: options.tidy() }, named))
    }

    /// Adds to each exclusion that begins with the schema the same without it, which outlasts a rename of the schema.
    pub fn within(mut self, schema: &str) -> Self {
        let short: Vec<_> =
            self.exclude.iter().filter_map(|pattern| without_schema(pattern, schema)).collect();
        self.exclude = BTreeSet::from_iter(self.exclude.into_iter().chain(short)).into_iter().collect();
        self
    }

    /// Refuses options that no table could be added with.
    pub fn check(&self) -> Result<(), Error> {
        let used: BTreeSet<_> = self.modes.values().copied().chain([self.options.mode()]).collect();
        if let Some(by) = &self.options.partition_by {
            by.split(|_| false)?;
        }
        match used.len() {
            1 => self.options.check(),
            _ => used.into_iter().try_for_each(|mode| self.options.in_mode(mode).check()),
        }
    }

    /// The options for one table. Those that name columns apply as far as the table has them, except the
    /// cursor. Its filter and what it hides come as an [`crate::inherit::Inheritance`].
    pub fn options_for(&self, mode: WriteMode, shape: &Shape) -> Spec {
        let all = self.options.in_mode(mode);
        let split = all.partition_by.as_ref().and_then(|by| by.split(|name| shape.find(name).is_some()).ok());
        let mut spec = Spec { partition_by: split, ..all.clone() }
            .map_columns(|_, name| shape.find(name).map(String::from));
        spec.key.take_if(|key| Some(key.len()) != all.key.as_ref().map(Vec::len));
        spec.keep_detached.take_if(|_| !shape.is_partitioned);
        Spec { row_filter: None, hide: None, ..spec }.tidy()
    }

    /// A call that repeats a rule goes on hiding what it hid.
    pub fn keep_hiding(&mut self, earlier: &Self) {
        if let Some(hide) = &earlier.options.hide {
            let mut joined = hide.clone();
            joined.0.extend(self.options.hide.take().into_iter().flat_map(|given| given.0));
            self.options.hide = Some(joined);
        }
        self.options.row_filter =
            self.options.row_filter.take().or_else(|| earlier.options.row_filter.clone());
    }

    /// Refuses to follow an earlier rule unless it hides as much, or says that it does not.
    /// `released` are the patterns that a document names in `reveal`.
    pub fn check_reveals(&self, earlier: &Self, released: &[String]) -> Result<(), Error> {
        let is_kept =
            |pattern: &String| self.options.hide.as_ref().is_some_and(|hide| hide.0.contains_key(pattern));
        let is_released =
            |pattern: &String| released.iter().any(|typed| pattern::normal_form(typed) == *pattern);
        let mut patterns = earlier.options.hide.iter().flat_map(|hide| hide.0.keys());
        let (detail, hint) = match patterns.find(|pattern| !is_kept(pattern) && !is_released(pattern)) {
            Some(pattern) => (
                format!("A rule hides \"{pattern}\", and the rule that follows it does not."),
                "Keep the pattern in its hide, or name it in its reveal.",
            ),
            None if earlier.options.filter().is_some() && self.options.row_filter.is_none() => (
                "A rule has a row filter, and the rule that follows it has none.".into(),
                "Give it the row_filter again. To send every row, give it the filter true.",
            ),
            None => return Ok(()),
        };
        Err(Error::new(Error::NOT_IN_PREREQUISITE_STATE, detail, hint)
            .saying("this would reveal what a rule hides"))
    }

    /// As a document has it, without its schema.
    pub fn to_json(&self) -> Map<String, Json> {
        let mut fields = self.options.to_json();
        fields.insert("include".into(), json!(self.include));
        fields.extend((!self.exclude.is_empty()).then(|| ("exclude".into(), json!(self.exclude))));
        fields.extend((!self.modes.is_empty()).then(|| ("modes".into(), json!(self.modes))));
        fields
    }
}

/// In order, each once. In text, commas and line ends divide them.
pub fn patterns(argument: &str, json: &Json) -> Result<Vec<String>, Error> {
    let refuse = |list: &str| {
        Error::invalid(
            &format!("{argument} {}", literal(&format!("{list:.100}"))),
            format!(
                "It takes LIKE patterns for the tables' names, with commas between them, in up to \
                 {MAX_LIST_CHARACTERS} characters. A backslash escapes the next character."
            ),
            format!("For example: {argument} => 'order%, payments'"),
        )
    };
    let lists = match json {
        Json::Array(lists) => {
            lists.iter().map(|list| value::text(argument, list)).collect::<Result<_, _>>()?
        }
        _ => vec![value::text(argument, json)?],
    };
    let (list, mut pieces) = (lists.join(","), vec![String::new()]);
    // An array's text would be taken for patterns that match nothing, and exclude nothing.
    let is_array = ["{}", "[]"]
        .iter()
        .any(|ends| list.trim().starts_with(&ends[..1]) && list.trim().ends_with(&ends[1..]));
    if list.chars().count() > MAX_LIST_CHARACTERS || is_array {
        return Err(refuse(&list));
    }
    let mut characters = list.chars();
    while let (Some(character), Some(piece)) = (characters.next(), pieces.last_mut()) {
        match character {
            ',' | '\n' | '\r' => pieces.push(String::new()),
            '\\' => piece.extend([character, characters.next().ok_or_else(|| refuse(&list))?]),
            _ => piece.push(character),
        }
    }
    let trimmed = |piece: &String| match piece.trim() {
        // The space after the backslash belongs to the pattern.
        text if text.chars().rev().take_while(|&c| c == '\\').count() % 2 == 1 => format!("{text} "),
        text => text.to_owned(),
    };
    let patterns: BTreeSet<_> = pieces.iter().map(trimmed).filter(|piece| !piece.is_empty()).collect();
    match patterns.is_empty() && argument != "exclude" {
        true => Err(refuse(&list)),
        false => Ok(patterns.into_iter().collect()),
    }
}

fn without_schema(pattern: &str, schema: &str) -> Option<String> {
    let loose = |name: &str| name.replace('"', "").to_lowercase();
    let mut splits = pattern.match_indices('.').map(|(place, _)| (&pattern[..place], &pattern[place + 1..]));
    splits
        .find(|(first, rest)| loose(first) == loose(schema) && !rest.is_empty())
        .map(|(_, rest)| rest.into())
}

/// Refuses a pattern that matches no table, if it looks like another syntax than LIKE's.
pub fn check_unmatched(argument: &str, pattern: &str, schema: &str) -> Result<(), Error> {
    let own = without_schema(pattern, schema).filter(|_| argument == "exclude");
    let mut characters = own.as_deref().unwrap_or(pattern).chars();
    while let Some(character) = characters.next() {
        if character == '\\' {
            characters.next();
        } else if character.is_whitespace() || "*?;|.'`^$[]{}()\u{feff}\u{200b}".contains(character) {
            return Err(Error::invalid(
                &format!("{argument} {}", literal(pattern)),
                format!(
                    "It matches no table of schema {schema}, and the character {character:?} in it looks like another syntax."
                ),
                "Give LIKE patterns for the tables' own names, with commas between them: % stands for any text. \
                 If a name is to have that character, put a backslash before it.",
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{fields, intervals, shape, spec};

    fn rule(arguments: Json) -> Rule {
        Rule::take(&mut fields(arguments), &intervals).unwrap().0
    }

    #[test]
    fn lists_are_split_at_commas_and_line_ends() {
        assert_eq!(patterns("exclude", &json!(" b%,\r\n a\\,x\nc\\ ,b%")).unwrap(), ["a\\,x", "b%", "c\\ "]);
        for list in ["{a,b}", "[\"a\"]", "a\\"] {
            assert!(patterns("exclude", &json!(list)).is_err(), "{list}");
        }
    }

    #[test]
    fn another_syntax_that_matches_nothing_is_refused() {
        for pattern in ["secret*", "a b", "a;b", "other.secrets", "'secrets'"] {
            assert!(check_unmatched("exclude", pattern, "public").is_err(), "{pattern}");
        }
        for pattern in ["tmp%", "public.later", "a\\ b"] {
            assert_eq!(check_unmatched("exclude", pattern, "public"), Ok(()));
        }
    }

    #[test]
    fn options_apply_as_far_as_a_table_has_their_columns() {
        let rule = rule(json!({
            "cluster_by": ["tenant", "ID"], "partition_by": "month(at)", "keep_detached": true, "max_staleness": "60 s",
        }));
        let expected = json!({"write_mode": "append_only", "cluster_by": ["id"]});
        assert_eq!(rule.options_for(WriteMode::AppendOnly, &shape(&["id"])), spec(expected));
    }

    #[test]
    fn a_repeated_rule_goes_on_hiding_and_reads_back_the_same() {
        let mut again =
            rule(json!({"mask": {"e_mail": "null"}, "exclude": "tmp%", "modes": {"%log": "history"}}));
        again.keep_hiding(&rule(json!({"exclude_columns": ["SSN"], "row_filter": "id > 0"})));
        assert_eq!(json!(again.options.hide), json!({"e\\_mail": "null", "ssn": "exclude"}));
        assert_eq!(again.options.filter(), Some("id > 0"));
        assert_eq!(rule(json!(again.to_json())), again);
    }
}
