//! What lasts for one call: who makes it, and what it has to say.

use bq_cdc_spec::placement::Place;
use bq_cdc_spec::{Error, Spec};
use serde::{Deserialize, Serialize};

use super::subject::LOCK_NOT_AVAILABLE;
use crate::pg::error::Raised;
use crate::pg::{hooks, transaction};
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

/// Why a table could not be added.
pub struct Failure {
    pub reason: String,
    pub hint: Option<String>,
    is_locked: bool,
}

impl Failure {
    /// It is tried again once the table's fingerprint differs from this, and so at once if it was locked.
    pub fn fingerprint<'a>(&self, present: &'a str) -> &'a str {
        if self.is_locked { "locked" } else { present }
    }
}

pub struct Session {
    pub caller: u32,
    pub destination: Destination,
    /// False in `apply_config`, and when the recorder applies a rule or follows a name.
    pub may_delete: bool,
    /// See [`Storing::is_unasked`].
    pub is_unasked: bool,
    pub notices: Vec<Notice>,
    pub effect: Effect,
}

impl Session {
    pub fn new(caller: u32) -> Self {
        let destination = configuration::read("_destination", &());
        Self {
            caller,
            destination,
            may_delete: true,
            is_unasked: false,
            notices: Vec::new(),
            effect: Effect::Nothing,
        }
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

    /// Undoes all of `work` if it fails in any way, so that one table stops no other.
    pub fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Failure> {
        let (notices, effect) = (self.notices.len(), self.effect);
        let failure = match transaction::keep_if_ok(|| work(self)) {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(Error { sqlstate, detail, hint, .. })) => {
                Failure { reason: detail, hint: Some(hint), is_locked: sqlstate == LOCK_NOT_AVAILABLE }
            }
            Err(Raised { message, detail, hint, .. }) => {
                let reason = detail.unwrap_or_else(|| format!("It failed: {message}."));
                Failure { reason, hint, is_locked: false }
            }
        };
        self.notices.truncate(notices);
        self.effect = effect;
        Err(failure)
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
