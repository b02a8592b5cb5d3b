//! LIKE patterns for the names of columns, in which letter case does not matter.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use wildcard::WildcardBuilder;

use crate::expression::literal;
use crate::{Error, Treatment};

const MAX_PATTERNS: usize = 500;
const MAX_CHARACTERS: usize = 200;
/// These belong to other syntaxes. A pattern with one would match nothing, and so hide nothing.
const FOREIGN: [char; 7] = ['*', '?', ',', '|', '.', '^', '$'];

/// The option `hide`. Patterns are in lower case.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Patterns(pub BTreeMap<String, Treatment>);

/// The form in which a pattern is stored and compared.
pub fn normal_form(typed: &str) -> String {
    let trimmed = typed.trim();
    trimmed.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(trimmed).to_lowercase()
}

/// The pattern that matches this name, and as few others as can be.
pub fn exactly(name: &str) -> String {
    normal_form(name).replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_").replace(FOREIGN, "_")
}

/// `None` if the pattern is malformed.
pub(crate) fn matches(pattern: &str, name: &str) -> Option<bool> {
    let builder = WildcardBuilder::from_owned(pattern.chars().collect());
    let wildcard = builder.with_any_metasymbol('%').with_one_metasymbol('_').build().ok()?;
    Some(wildcard.is_match(&name.trim().to_lowercase().chars().collect::<Vec<_>>()))
}

impl Patterns {
    pub fn new(typed: impl IntoIterator<Item = (String, Treatment)>) -> Result<Self, Error> {
        let mut patterns = Self::default();
        for (typed, treatment) in typed {
            let pattern = normal_form(&typed);
            let fault = if !(1..=MAX_CHARACTERS).contains(&pattern.chars().count()) {
                format!("A pattern has 1 to {MAX_CHARACTERS} characters.")
            } else if patterns.0.len() >= MAX_PATTERNS {
                format!("It takes up to {MAX_PATTERNS} patterns.")
            } else if pattern.contains(FOREIGN) {
                "A key is one LIKE pattern for a column's own name, in which % stands for any text and _ for \
                 one character. To match any of * ? , | . ^ $ in a name, write _ for it."
                    .into()
            } else if matches(&pattern, "").is_none() {
                "A backslash can only escape %, _ or another backslash.".into()
            } else {
                patterns.add(pattern, treatment);
                continue;
            };
            let what = format!("pattern {} in hide", literal(&format!("{typed:.100}")));
            return Err(Error::invalid(&what, fault, r#"For example: hide => '{"%token%": "exclude"}'"#));
        }
        Ok(patterns)
    }

    /// The stricter treatment stays.
    pub fn add(&mut self, pattern: String, treatment: Treatment) {
        let kept = self.0.entry(pattern).or_insert(treatment);
        *kept = treatment.max(*kept);
    }

    pub fn extend(&mut self, other: &Self) {
        for (pattern, &treatment) in &other.0 {
            self.add(pattern.clone(), treatment);
        }
    }

    /// The strictest of those that match. A pattern that cannot be read hides everything.
    pub fn treatment(&self, name: &str) -> Treatment {
        let matching = self.0.iter().filter(|(pattern, _)| matches(pattern, name) != Some(false));
        matching.map(|(_, &treatment)| treatment).max().unwrap_or(Treatment::Clear)
    }

    /// Those that `earlier` lacks, or has with a treatment that tells more.
    pub fn stricter_than(&self, earlier: Option<&Self>) -> Self {
        let is_new = |(pattern, treatment): &(String, Treatment)| {
            earlier.and_then(|earlier| earlier.0.get(pattern)) < Some(treatment)
        };
        Self(self.0.clone().into_iter().filter(is_new).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Treatment::{Clear, Exclude, Sha256};

    fn patterns(typed: &[(&str, Treatment)]) -> Result<Patterns, Error> {
        Patterns::new(typed.iter().map(|&(pattern, treatment)| (pattern.into(), treatment)))
    }

    #[test]
    fn the_strictest_match_wins_in_any_letter_case() {
        let hide = patterns(&[(" %TOKEN% ", Sha256), ("api%", Exclude), ("\"Пароль\"", Exclude)]).unwrap();
        let found = ["Token", "API_token", "ПАРОЛЬ", "toke"].map(|name| hide.treatment(name));
        assert_eq!(found, [Sha256, Exclude, Exclude, Clear]);
    }

    #[test]
    fn an_exact_name_has_no_wildcards() {
        let hide = Patterns(BTreeMap::from([(exactly(r"a_%\"), Exclude)]));
        assert_eq!([r"A_%\", r"ab%\", r"a_x\"].map(|name| hide.treatment(name)), [Exclude, Clear, Clear]);
    }

    #[test]
    fn another_syntax_is_refused_since_it_would_match_nothing() {
        for typed in ["*token*", "ssn, email", "users.ssn", "^pin$", " ", r"a\", r"\d"] {
            assert!(patterns(&[(typed, Exclude)]).is_err(), "{typed}");
        }
    }
}
