//! Why BigQuery has refused a row, without the row's values.
//!
//! Its messages quote values in no fixed form. So only the names of columns and the words below are kept.

use crate::Descriptor;

const WORDS: &str = "a after ahead allowed an and any are array at back be before between bignumeric bool boolean \
    bounds bytes can cannot column convert could date dates datetime days decimal digits double element empty encoding \
    exceeded exceeds expected failed field fields float64 for format found from future has in int64 integer interval \
    invalid is it its json key large length limit long many max maximum message min minimum missing must nested no not \
    null number numeric of on only or out outside overflow parse parsing partition partitioned partitioning partitions \
    past precision primary proto range required row scale schema size stream streaming string supported syntax table \
    than the this time timestamp to too type unexpected unknown unsupported utf8 valid value values while with within \
    year years";
const MAX_WORDS: usize = 60;

pub(crate) fn without_values(message: &str, descriptor: &Descriptor) -> String {
    // All from the first quote to the last may be one value.
    let (first, last) = (message.find(['"', '\'', '`', '{', '[']), message.rfind(['"', '\'', '`', '}', ']']));
    let unquoted = match (first, last) {
        (Some(first), Some(last)) if first < last => {
            format!("{} ? {}", &message[..first], &message[last + 1..])
        }
        (Some(first), _) => format!("{} ?", &message[..first]),
        _ => message.into(),
    };
    let columns = descriptor.names();
    let is_harmless = |word: &str| {
        let bare = word.trim_end_matches([':', ',', '.', ';']);
        WORDS
            .split(' ')
            .chain(columns.iter().map(String::as_str))
            .any(|known| known.eq_ignore_ascii_case(bare))
    };
    let words = unquoted.split_whitespace().take(MAX_WORDS);
    let mut kept: Vec<_> = words.map(|word| if is_harmless(word) { word } else { "..." }).collect();
    kept.dedup_by(|one, other| [*one, *other] == ["..."; 2]);
    kept.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Wire, WireField};

    #[test]
    fn values_go_whether_or_not_they_are_quoted() {
        let descriptor =
            Descriptor::new(&[WireField { name: "ssn".into(), wire: Wire::String, repeated: false }]);
        let clean = |message| without_values(message, &descriptor);
        assert_eq!(clean("Field ssn: Invalid date: 078-05-1120 Smith"), "Field ssn: Invalid date: ...");
        assert_eq!(clean(r#"Cannot parse "the key" is "valid" for ssn"#), "Cannot parse ... for ssn");
        assert_eq!(clean("Invalid JSON {a field"), "Invalid JSON ...");
    }
}
