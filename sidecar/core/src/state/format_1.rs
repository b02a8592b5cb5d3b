//! Reads the state that release 0.1.0 stored.

use serde_json::{Value, json};

/// Leaves a document of any other format as it is.
pub fn upgrade(mut document: Value) -> Value {
    if document["format"] != 1 {
        return document;
    }
    document["format"] = json!(2);
    let newest = document["run"]["handovers"].as_array().and_then(|all| all.last()?[1]["time"].as_i64());
    document["began_at"] = json!(newest.unwrap_or_default());
    document["whole_since"] = document["began_at"].clone();
    let is_history = document["kinds"]["keyed"] == true || document["kinds"]["keyless"] == true;
    let Some(run) = document.get_mut("run").and_then(Value::as_object_mut).filter(|_| is_history) else {
        return document;
    };
    // It marked the last row of a history's copy, which a user may delete, and so ordered its ranges otherwise.
    if run.insert("copy".into(), Value::Null).is_some_and(|copy| !copy.is_null()) {
        run.insert("stale".into(), json!("Its snapshot was lost."));
    } else {
        document["unmarked_generation"] = document["generation"].clone();
    }
    document
}
