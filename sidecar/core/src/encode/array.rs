//! An array's text output as JSON, which can hold NULL elements and several dimensions.

use bq_cdc_protocol::schema::Element;

use super::json;
use super::value::{Converted, Flag, Value, unpadded};
use super::wire::Capped;

/// `visit` sees the text of each element, or `None` for NULL.
pub fn convert<'a>(
    literal: &[u8],
    element: Element,
    delimiter: u8,
    out: &'a mut Vec<u8>,
    mut visit: impl FnMut(Option<&[u8]>),
) -> Converted<'a> {
    // Bounds are printed first, as in `[0:1]={a,b}`, if they do not start at one.
    let start = literal.iter().position(|&byte| byte == b'{').unwrap_or_default();
    let mut lost = (start > 0).then_some("array_bounds");
    let (mut rest, mut item) = (&literal[start..], Vec::new());
    while let Some(&first) = rest.first() {
        let punctuation =
            [(b'{', b'['), (b'}', b']'), (delimiter, b',')].into_iter().find(|&(from, _)| from == first);
        if let Some((_, to)) = punctuation {
            out.push(to);
            rest = &rest[1..];
            continue;
        }
        let quoted = read_item(&mut rest, delimiter, &mut item);
        let is_null = item == b"NULL" && !quoted;
        visit((!is_null).then_some(&item));
        match (element, item.as_slice()) {
            _ if is_null => out.extend_from_slice(b"null"),
            (Element::Bool, b"t") => out.extend_from_slice(b"true"),
            (Element::Bool, _) => out.extend_from_slice(b"false"),
            (Element::Number, [.., b'0'..=b'9']) => out.extend_from_slice(&item),
            (Element::Json, document) => {
                // It would read as a NULL element.
                lost = lost.or((document.trim_ascii() == b"null").then_some("json_null_element"));
                out.extend_from_slice(document);
            }
            (_, text) => {
                let text = if element == Element::Char { unpadded(text) } else { text };
                drop(serde_json::to_writer(Capped(out), &String::from_utf8_lossy(text)));
            }
        }
    }
    let mut rounded = Vec::new();
    match if element == Element::Json { json::check(out, &mut rounded) } else { Ok(false) } {
        Err(reason) => return (Value::Null, Flag::new(reason, literal)),
        Ok(true) => (*out, lost) = (rounded, Some("too_precise")),
        Ok(false) => {}
    }
    (Value::Text(out), lost.and_then(|reason| Flag::new(reason, literal)))
}

/// Moves one element from `rest` to `item`, and says whether it was quoted.
fn read_item(rest: &mut &[u8], delimiter: u8, item: &mut Vec<u8>) -> bool {
    item.clear();
    let Some(quoted) = rest.strip_prefix(b"\"") else {
        let length = rest.iter().take_while(|&&byte| byte != delimiter && byte != b'}').count();
        item.extend_from_slice(rest.split_off(..length).unwrap_or_default());
        return false;
    };
    let mut bytes = quoted.iter();
    while let Some(&byte) = bytes.next().filter(|&&byte| byte != b'"') {
        item.extend(if byte == b'\\' { bytes.next().copied() } else { Some(byte) });
    }
    *rest = bytes.as_slice();
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encode::value::tests::shown;

    fn read(literal: &str, element: Element) -> (String, Option<&'static str>) {
        let (text, flag) = shown(convert(literal.as_bytes(), element, b',', &mut Vec::new(), |_| ()));
        (text, flag.map(|(reason, _)| reason))
    }

    #[test]
    fn nulls_shapes_and_quoting_survive() {
        let text = read(r#"{x,NULL,"NULL","a,\"b\\",""}"#, Element::Text);
        assert_eq!(text, (r#"["x",null,"NULL","a,\"b\\",""]"#.into(), None));
        assert_eq!(
            read("{{5,NULL},{-Infinity,1e+20}}", Element::Number).0,
            r#"[[5,null],["-Infinity",1e+20]]"#
        );
        assert_eq!(read("{t,f}", Element::Bool).0, "[true,false]");
        assert_eq!(read("{}", Element::Text).0, "[]");
        assert_eq!(read(r#"{"{\"a\": 1}",2}"#, Element::Json).0, r#"[{"a": 1},2]"#);
    }

    #[test]
    fn what_json_cannot_say_is_flagged() {
        assert_eq!(read("[0:1]={1,2}", Element::Number), ("[1,2]".into(), Some("array_bounds")));
        assert_eq!(read(r#"{"null"}"#, Element::Json), ("[null]".into(), Some("json_null_element")));
        assert_eq!(read("{1e-400,2}", Element::Json), ("[0.0,2]".into(), Some("too_precise")));
    }
}
