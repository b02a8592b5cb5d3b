//! Tells a server whether its stored state is still the newest, after a failover. No I/O.
//!
//! A *term* lasts while one server writes and waits for one list of standbys. Each new term is
//! stored, and then put in a label of the table, before any row goes out in it. So a label that is
//! ahead of the state was left by a server that no longer waited for this one, or that replaced it.

use bq_cdc_bigquery::Table as Object;
use serde::{Deserialize, Serialize};

const LABEL: &str = "bq_cdc_term";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Term {
    number: u64,
    /// See [`bq_cdc_protocol::message::Start::regime`].
    regime: String,
}

impl Term {
    pub fn is_behind(&self, object: Option<&Object>) -> bool {
        self.number < labelled(object)
    }

    pub fn is_under(&self, regime: &str) -> bool {
        self.regime == regime
    }

    /// The term to write in.
    pub fn next(&self, object: Option<&Object>, regime: &str) -> Self {
        Self {
            number: self.number.max(labelled(object)) + u64::from(!self.is_under(regime)),
            regime: regime.into(),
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
