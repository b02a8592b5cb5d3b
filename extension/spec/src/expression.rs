//! SQL text: quoting it, and reading an expression as Postgres prints it.

const OPERATOR_CHARACTERS: &str = "+-*/<>=~!@#%^&|`?";

/// A string constant that means the same under either value of `standard_conforming_strings`.
pub fn literal(text: &str) -> String {
    let prefix = if text.contains('\\') { "E" } else { "" };
    format!("{prefix}'{}'", text.replace('\'', "''").replace('\\', "\\\\"))
}

pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A stored filter as a user could write it, with the nth column in place of `$n`.
pub fn with_columns(expression: &str, columns: &[&str]) -> String {
    let (mut text, mut rest) = (String::new(), expression);
    while !rest.is_empty() {
        let digits = rest.strip_prefix('$').map_or(0, |number| prefix_length(number, |c| c.is_ascii_digit()));
        let (token, after) = rest.split_at(token_length(rest) + digits);
        let number = token.strip_prefix('$').and_then(|number| number.parse::<usize>().ok());
        match number.and_then(|number| columns.get(number.checked_sub(1)?)) {
            Some(column) => text += &identifier(column),
            None if token.starts_with('\'') && token.contains('\\') => {
                text += &format!("E{}", token.replace('\\', "\\\\"))
            }
            None => text += token,
        }
        rest = after;
    }
    text
}

/// Of the string constant, the name with its schema, or else the one character that the text starts with.
pub fn token_length(text: &str) -> usize {
    match (word_length(text), text.chars().next()) {
        (0, Some('\'')) => quoted_length(text, '\''),
        (0, first) => first.map_or(0, char::len_utf8),
        (schema, _) => text[schema..].strip_prefix('.').map_or(schema, |name| {
            schema + 1 + word_length(name).max(prefix_length(name, |c| OPERATOR_CHARACTERS.contains(c)))
        }),
    }
}

fn word_length(text: &str) -> usize {
    match text.starts_with('"') {
        true => quoted_length(text, '"'),
        false => prefix_length(text, |c| c.is_ascii_alphanumeric() || c == '_'),
    }
}

fn prefix_length(text: &str, belongs: impl Fn(char) -> bool) -> usize {
    text.find(|c| !belongs(c)).unwrap_or(text.len())
}

/// A quote inside is written twice, which reads as one quoted text after another.
fn quoted_length(text: &str, quote: char) -> usize {
    let mut length = 0;
    while let Some(inside) = text[length..].strip_prefix(quote) {
        length = inside.find(quote).map_or(text.len(), |end| length + end + 2);
    }
    length
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_parameters_become_columns() {
        let expression = r#"(($1 = '$2 \'::text) AND "s$1".f($2))"#;
        let expected = r#"(("a""b" = E'$2 \\'::text) AND "s$1".f("c"))"#;
        assert_eq!(with_columns(expression, &["a\"b", "c"]), expected);
    }
}
