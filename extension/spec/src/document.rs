//! The whole configuration as one JSON document, for `bq_cdc.apply_config`.

use serde_json::{Map, Value as Json};

use crate::change::Request;
use crate::expression::literal;
use crate::rule::{NamedColumns, Rule};
use crate::value::{self, Intervals, Value};
use crate::{Error, OldRows};

pub const TABLES: &str = "tables";
pub const SCHEMAS: &str = "schemas";
pub const LEFT_OUT: &str = "left_out";
const EXAMPLE: &str = "To see the form, run: SELECT jsonb_pretty(bq_cdc.export_config());";

pub struct Document {
    /// Each with its name as it was typed.
    pub tables: Vec<(String, Request)>,
    /// Each with its schema's name as it was typed.
    pub schemas: Vec<(String, RuleEntry)>,
    /// The tables that no rule may add.
    pub left_out: Vec<String>,
}

pub struct RuleEntry {
    pub rule: Rule,
    pub named: NamedColumns,
    /// It has the `old_rows`, and in `released` the patterns that the rule reveals.
    pub request: Request,
}

impl Document {
    pub fn read(json: Json, intervals: Intervals) -> Result<Self, Error> {
        let mut fields = object("the document", json)?;
        // A document that is empty by mistake would remove every table.
        let is_empty = fields.values().all(Json::is_null);
        let mut list = |key: &str| match fields.remove(key) {
            None | Some(Json::Null) => Ok(Vec::new()),
            Some(Json::Array(entries)) => Ok(entries),
            Some(_) => Err(Error::invalid(&format!("key \"{key}\""), "It must be a JSON array.", EXAMPLE)),
        };
        let (tables, schemas, left_out) = (list(TABLES)?, list(SCHEMAS)?, list(LEFT_OUT)?);
        refuse_rest(&fields, "the document")?;
        if is_empty {
            let hint = r#"To remove every table and rule, give {"tables": []}."#;
            return Err(Error::invalid("document", "It is empty.", hint));
        }
        let table = |json| {
            entry("table", json, |fields| {
                // What a document does not give is reset anyway, and reveals nothing by that.
                refuse_rest(&fields.remove_entry("reset").into_iter().collect(), "a table")?;
                Request::take(fields, intervals)
            })
        };
        let schema = |json| {
            entry("schema", json, |fields| {
                let reveal = fields.remove("reveal").filter(|json| !json.is_null());
                let released = reveal.map_or(Ok(Vec::new()), |json| Vec::read("reveal", &json, intervals))?;
                let (rule, named) = Rule::take(fields, intervals)?;
                Ok(RuleEntry {
                    rule,
                    named,
                    request: Request { released, ..Request::take(fields, intervals)? },
                })
            })
        };
        let name = |json: &Json| value::text(LEFT_OUT, json).map(String::from);
        let document = Self {
            tables: tables.into_iter().map(table).collect::<Result<_, _>>()?,
            schemas: schemas.into_iter().map(schema).collect::<Result<_, _>>()?,
            left_out: left_out.iter().map(name).collect::<Result<_, _>>()?,
        };
        let tables = document.tables.iter().map(|(name, request)| (name, request.old_rows));
        let mut all =
            tables.chain(document.schemas.iter().map(|(name, entry)| (name, entry.request.old_rows)));
        match all.find(|(_, old_rows)| *old_rows == Some(OldRows::Delete)) {
            Some((name, _)) => Err(Error::invalid(
                &format!("old_rows for {}", literal(name)),
                "apply_config never deletes data in BigQuery.",
                r#"Give "old_rows": "keep". To delete the old rows, first make the change with bq_cdc.alter_table."#,
            )),
            None => Ok(document),
        }
    }
}

/// Keys are keywords, so their letter case and the spaces around them do not matter.
fn object(what: &str, json: Json) -> Result<Map<String, Json>, Error> {
    let Json::Object(typed) = json else {
        return Err(Error::invalid(
            "document",
            format!("Where {what} belongs, it has no JSON object."),
            EXAMPLE,
        ));
    };
    let mut fields = Map::new();
    for (key, value) in typed {
        if fields.insert(key.trim().to_lowercase(), value).is_some() {
            let detail = format!("In {what}, the key \"{key:.100}\" is given in two spellings.");
            return Err(Error::invalid("document", detail, "Give each key once."));
        }
    }
    Ok(fields)
}

/// Reads an entry whose name is under the key `kind`. An error says which entry it is about.
fn entry<T>(
    kind: &str,
    json: Json,
    take: impl FnOnce(&mut Map<String, Json>) -> Result<T, Error>,
) -> Result<(String, T), Error> {
    let mut fields = object(&format!("a {kind}"), json)?;
    let Some(Json::String(name)) = fields.remove(kind) else {
        let detail = format!("Each of its {kind}s needs the key \"{kind}\", with the name in a string.");
        return Err(Error::invalid("document", detail, EXAMPLE));
    };
    let subject = format!("{kind} {}", literal(&format!("{name:.200}")));
    let taken = take(&mut fields).map_err(|error| within(&subject, error))?;
    refuse_rest(&fields, &subject)?;
    Ok((name, taken))
}

/// Has the message say which part of the document it is about.
pub fn within(subject: &str, error: Error) -> Error {
    Error { message: error.message.as_ref().map(|message| format!("{message}, in {subject}")), ..error }
}

fn refuse_rest(fields: &Map<String, Json>, subject: &str) -> Result<(), Error> {
    fields.keys().next().map_or(Ok(()), |key| {
        let detail = "A table takes the options of add_table, and a schema those of add_schema.";
        Err(Error::new(Error::INVALID_PARAMETER, detail, EXAMPLE)
            .saying(format!("unknown key \"{key:.100}\" in {subject}")))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::intervals;

    #[test]
    fn an_error_names_the_key_and_the_entry() {
        for (document, words) in [
            (json!({"table": []}), "unknown key \"table\" in the document"),
            (json!({"tables": [{"table": "t", "masks": {}}]}), "unknown key \"masks\" in table 't'"),
            (json!({"tables": [{"table": "t", "reset": ["mask"]}]}), "unknown key \"reset\""),
            (json!({"tables": [{"table": "t", "every": 5}]}), "invalid every, in table 't'"),
            (json!({"tables": [{"table": "t", "old_rows": "delete"}]}), "old_rows for 't'"),
            (json!({"schemas": [{"schema": "s", "bq_name": "x"}]}), "invalid bq_name, in schema 's'"),
            (json!({"tables": {"t": {}}}), "key \"tables\""),
            (json!({}), "invalid document"),
            (json!(null), "invalid document"),
        ] {
            let message = Document::read(document, &intervals).err().and_then(|error| error.message);
            assert!(message.as_ref().is_some_and(|message| message.contains(words)), "{message:?}");
        }
    }

    #[test]
    fn keys_may_have_any_letter_case() {
        let document =
            Document::read(json!({"Tables ": [{"TABLE": "t", "Exclude_Columns": ["a"]}]}), &intervals)
                .unwrap();
        assert_eq!(document.tables[0].1.given.exclude_columns, Some(vec!["a".into()]));
    }
}
