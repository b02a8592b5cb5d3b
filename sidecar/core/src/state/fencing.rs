//! Tells a server whether its stored state is still the newest, after a failover or the restore of a disk snapshot.
//!
//! A *fencing epoch* lasts while one server writes and waits for one set of standbys. Each new one is
//! stored, and then put in a label of the table, before any row goes out in it. So a label that is
//! ahead of the state was left by a server that no longer waited for this one, or that replaced it.
//! A mirror that takes changes also begins a new one from time to time. That is how a server which has been
//! set back learns that BigQuery has seen more of it than it remembers.
//!
//! So does a table that finds objects under its name. Writing the label changes their etag, which refuses
//! any patch that its predecessor still had on its way.

use bq_cdc_bigquery_types::Table as Object;
use serde::{Deserialize, Serialize};

const LABEL: &str = "bq_cdc_term";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FencingEpoch {
    number: u64,
    /// See [`bq_cdc_protocol::message::Start::standby_set`].
    #[serde(rename = "regime")]
    standbys: String,
}

impl FencingEpoch {
    pub fn is_behind(&self, object: Option<&Object>) -> bool {
        self.number < labelled(object)
    }

    pub fn is_under(&self, standbys: &str) -> bool {
        self.standbys == standbys
    }

    pub fn raise(&mut self) {
        self.number += 1;
    }

    /// The epoch to write in. `is_new` if the state has had no generation yet.
    pub fn next(&self, object: Option<&Object>, standbys: &str, is_new: bool) -> Self {
        let succeeds = is_new && self.number == 0 && object.is_some();
        Self {
            number: self.number.max(labelled(object)) + u64::from(succeeds || !self.is_under(standbys)),
            standbys: standbys.into(),
        }
    }

    /// The object as it should be, if its label is behind.
    pub fn stamp(&self, object: Option<Object>) -> Option<Object> {
        let mut object = object.filter(|object| labelled(Some(object)) < self.number)?;
        object.labels.insert(LABEL.into(), self.number.to_string());
        Some(object)
    }
}

fn labelled(object: Option<&Object>) -> u64 {
    object.and_then(|object| object.labels.get(LABEL)?.parse::<u32>().ok()).map_or(0, u64::from)
}
