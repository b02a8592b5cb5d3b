//! What lasts for one call: who makes it, and what it has to say.

use bq_cdc_spec::Spec;
use bq_cdc_spec::placement::Place;
use serde::{Deserialize, Serialize};

use crate::pg::hooks;
use crate::store::configuration::{self, Storing};

#[derive(Serialize)]
pub struct Notice {
    is_warning: bool,
    message: String,
    detail: Option<String>,
    hint: Option<String>,
}

impl Notice {
    pub fn new(message: String) -> Self {
        Self { is_warning: false, message, detail: None, hint: None }
    }

    pub fn warning(message: String) -> Self {
        Self { is_warning: true, ..Self::new(message) }
    }

    pub fn detail(self, detail: impl Into<String>) -> Self {
        Self { detail: Some(detail.into()), ..self }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}

/// The names are empty while there is no destination.
#[derive(Deserialize)]
pub struct Destination {
    pub project: String,
    pub dataset: String,
    /// This is a restored dump, a clone or a promoted standby that nobody has resumed.
    pub is_away: bool,
}

/// What the workers must be told at the commit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    Nothing,
    Changes,
    MaySendLess,
}

pub struct Session {
    pub caller: u32,
    pub destination: Destination,
    /// False in `apply_config`, and when the recorder applies a rule.
    pub may_delete: bool,
    pub notices: Vec<Notice>,
    pub effect: Effect,
}

impl Session {
    pub fn new(caller: u32) -> Self {
        let destination = configuration::read("_destination", &());
        Self { caller, destination, may_delete: true, notices: Vec::new(), effect: Effect::Nothing }
    }

    /// Waits for other changes of the configuration to end, so that what is checked from here on stays true.
    pub fn begin(&mut self) {
        configuration::write::<()>("_begin_change", &());
        self.destination = configuration::read("_destination", &());
    }

    pub fn finish(self) -> Vec<Notice> {
        match self.effect {
            Effect::Nothing => {}
            Effect::Changes => hooks::wake_at_commit(),
            Effect::MaySendLess => hooks::stop_at_commit(),
        }
        self.notices
    }

    pub fn say(&mut self, notice: Notice) {
        self.notices.push(notice);
    }

    pub fn cause(&mut self, effect: Effect) {
        self.effect = self.effect.max(effect);
    }

    /// Raises an error unless the server can replicate a table with these options.
    pub fn require_setup(&self, spec: &Spec) {
        configuration::write::<()>("_require_setup_for", &spec.is_polled());
    }

    /// Where a table with these options is written.
    pub fn place(&self, spec: &Spec, added_as: &str) -> Place {
        Place {
            project: self.destination.project.clone(),
            dataset: spec.dataset.clone().unwrap_or_else(|| self.destination.dataset.clone()),
            bq_name: spec.bq_name.clone().unwrap_or_default(),
            write_mode: spec.mode(),
            added_as: added_as.into(),
            keeps_rows: spec.keeps_rows(),
        }
    }

    /// The options without what only repeats the destination.
    pub fn portable(&self, mut spec: Spec) -> Spec {
        spec.dataset.take_if(|dataset| *dataset == self.destination.dataset);
        spec
    }

    pub fn store(&mut self, storing: &Storing) {
        configuration::write::<()>("_store_table", storing);
        let is_first = storing.id.is_none() && storing.filter_by == 0;
        self.cause(if is_first { Effect::Changes } else { Effect::MaySendLess });
    }
}

/// What became of one table, as `apply_config` shows it.
#[derive(Serialize)]
pub struct Outcome {
    pub table_name: String,
    pub action: &'static str,
    pub copied_again: bool,
    pub revealed: Vec<String>,
    pub detail: Option<String>,
}

impl Outcome {
    pub fn new(table_name: &str, action: &'static str) -> Self {
        Self {
            table_name: table_name.into(),
            action,
            copied_again: false,
            revealed: Vec::new(),
            detail: None,
        }
    }
}
