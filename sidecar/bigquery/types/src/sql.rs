//! Quoting for GoogleSQL.

/// Quotes one part of a name. Whatever `name` holds, the result is a single identifier.
pub fn quote_identifier(name: &str) -> String {
    quote(name, '`')
}

/// Makes a string literal whose value is `text`.
pub fn quote_string(text: &str) -> String {
    quote(text, '\'')
}

fn quote(text: &str, mark: char) -> String {
    let mut quoted = String::from(mark);
    for character in text.chars() {
        if character == mark || character == '\\' {
            quoted.extend(['\\', character]);
        } else if character.is_control() {
            // A raw line break would end the token.
            quoted.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            quoted.push(character);
        }
    }
    quoted.push(mark);
    quoted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_ends_a_quote_early() {
        assert_eq!(quote_identifier("größe 'x'"), "`größe 'x'`");
        assert_eq!(quote_identifier(r"a`; DROP TABLE b\"), r"`a\`; DROP TABLE b\\`");
        assert_eq!(quote_string(""), "''");
        assert_eq!(quote_string(r"''\' `"), r"'\'\'\\\' `'");
        assert_eq!(quote_string("a\r\n\0\u{85}"), r"'a\u000d\u000a\u0000\u0085'");
    }
}
