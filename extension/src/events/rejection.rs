//! A rejected event as it is stored.

use bq_cdc_events::{Event, Key};
use serde::Serialize;

use crate::pg::text;

const MAX_REASON_CHARACTERS: usize = 1000;

/// A row of `bq_cdc.feed_rejections`.
#[derive(Serialize)]
pub struct Rejected<'a> {
    id: Option<i64>,
    event: String,
    reason: String,
    identity: Option<String>,
    published: Option<&'a str>,
    arrival: u64,
}

impl<'a> Rejected<'a> {
    pub fn new(id: Option<i64>, event: &'a Event, identity: Option<Key>, reason: &str) -> Self {
        Self {
            id,
            event: storable(event.text),
            reason: text::storable(&format!("{reason:.MAX_REASON_CHARACTERS$}")),
            identity: identity.map(const_hex::encode),
            published: event.published.as_deref(),
            arrival: event.arrival,
        }
    }
}

/// Text that any database can hold, and that means the same as JSON. What is no text is given in hex.
fn storable(event: &[u8]) -> String {
    match str::from_utf8(event).ok().filter(|event| !event.contains('\0')) {
        Some(event) => text::portable_json(event.into()),
        None => format!("\\x{}", const_hex::encode(event)),
    }
}
