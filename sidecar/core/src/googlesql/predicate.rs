//! Finds the columns in the predicate of a row access policy, so that it can follow them to other names.

use std::ops::Range;

use crate::layout::folded;

pub struct Predicate<'a> {
    text: &'a str,
    /// Each word that may be a column, in its folded form.
    words: Vec<(Range<usize>, String)>,
    has_subquery: bool,
    /// Each word without quotes, likewise, and the text after it.
    keywords: Vec<(String, &'a str)>,
}

/// What may stand before a parenthesis, and gives NULL for NULL.
const STRICT_CALLS: [&str; 12] = [
    "and",
    "or",
    "not",
    "in",
    "between",
    "cast",
    "date",
    "lower",
    "upper",
    "session_user",
    "starts_with",
    "ends_with",
];

/// The length of the comment, string or quoted name that `text` begins with.
fn enclosed(text: &str) -> Option<usize> {
    const MARKS: [(&str, &str); 8] = [
        ("--", "\n"),
        ("#", "\n"),
        ("/*", "*/"),
        ("'''", "'''"),
        ("\"\"\"", "\"\"\""),
        ("'", "'"),
        ("\"", "\""),
        ("`", "`"),
    ];
    let (opening, closing) = MARKS.into_iter().find(|(opening, _)| text.starts_with(opening))?;
    let mut rest = text.char_indices().skip(opening.len());
    while let Some((at, character)) = rest.next() {
        if text[at..].starts_with(closing) {
            return Some(at + closing.len());
        } else if character == '\\' && opening == closing {
            rest.next();
        }
    }
    Some(text.len())
}

impl<'a> Predicate<'a> {
    pub fn new(text: &'a str) -> Self {
        let (mut predicate, mut start) =
            (Self { text, words: Vec::new(), has_subquery: false, keywords: Vec::new() }, 0);
        let is_in_word = |character: char| character.is_alphanumeric() || character == '_';
        while let Some(first) = text[start..].chars().next() {
            let rest = &text[start..];
            let word = is_in_word(first).then(|| rest.find(|c| !is_in_word(c)).unwrap_or(rest.len()));
            let end = start + enclosed(rest).or(word).unwrap_or(first.len_utf8());
            let token = &text[start..end];
            predicate.has_subquery |= token.eq_ignore_ascii_case("select");
            predicate.keywords.extend(word.map(|_| (folded(token), text[end..].trim_start())));
            // Neither a function, a typed literal nor a field of something else.
            let stands_alone = !text[end..].trim_start().starts_with(['(', '\'', '"'])
                && !text[..start].trim_end().ends_with('.');
            if (first == '`' || word.is_some()) && stands_alone {
                predicate.words.push((start..end, folded(token.trim_matches('`'))));
            }
            start = end;
        }
        predicate
    }

    pub fn names(&self, column: &str) -> bool {
        let column = folded(column);
        self.words.iter().any(|(_, word)| *word == column)
    }

    /// Whether it is certain to admit a row of NULLs only for a reader to whom it admits every row.
    pub fn is_strict(&self) -> bool {
        // As `ancestry::widen` writes it.
        let has_only_columns = |rest: &str| {
            let arguments = rest.split(')').next().unwrap_or_default().split(['(', ',']).map(str::trim);
            arguments.into_iter().all(|it| {
                it.is_empty() || it == "COALESCE" || enclosed(it) == Some(it.len()) && it.starts_with('`')
            })
        };
        self.keywords.iter().all(|(word, rest)| match word.as_str() {
            "is" | "case" => false,
            "not" => !self.has_subquery,
            "coalesce" => has_only_columns(rest),
            word => !rest.starts_with('(') || STRICT_CALLS.contains(&word),
        })
    }

    /// The predicate with other GoogleSQL in place of some columns. `None` if one of those words may also
    /// mean a column of a subquery's table.
    pub fn replacing(&self, replacements: &[(&str, String)]) -> Option<String> {
        let (mut text, mut start) = (String::new(), 0);
        for (place, word) in &self.words {
            if let Some((_, new)) = replacements.iter().find(|(column, _)| folded(column) == *word) {
                if self.has_subquery {
                    return None;
                }
                text.extend([&self.text[start..place.start], new]);
                start = place.end;
            }
        }
        Some(text + &self.text[start..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn renamed(text: &str) -> Option<String> {
        Predicate::new(text).replacing(&[("date", "b".into()), ("b", "date".into())])
    }

    #[test]
    fn a_predicate_that_may_pick_out_nulls_is_not_strict() {
        let is_strict = |text| Predicate::new(text).is_strict();
        for text in [
            "a = 'is' OR (lower(b) IN ('x', 'y') AND NOT c)",
            "COALESCE(`a`, COALESCE(`b`, `c`)) = SESSION_USER()",
            "a IN (SELECT x FROM other)",
        ] {
            assert!(is_strict(text), "{text}");
        }
        for text in [
            "a IS DISTINCT FROM 'x'",
            "COALESCE(`a`, 'x') = 'x'",
            "IFNULL(a, 1) = 1",
            "a NOT IN (SELECT x FROM other)",
            "CASE a WHEN 1 THEN FALSE ELSE TRUE END",
        ] {
            assert!(!is_strict(text), "{text}");
        }
    }

    #[test]
    fn only_columns_are_replaced() {
        assert_eq!(renamed("DATE = `b`").unwrap(), "b = date");
        for text in [
            r#"x = 'it\'s date' OR y = """ " date """ OR z = b'date'"#,
            "DATE(x) > DATE '2020-01-01' -- date\n OR /* b */ j.date = größe",
            "x IN (SELECT y FROM other)",
            "'unfinished date",
        ] {
            assert_eq!(renamed(text).unwrap(), text);
        }
        assert_eq!(renamed("date IN (SELECT date FROM other)"), None);
    }
}
