//! The state of the whole emulator.

use parking_lot::Mutex;

use crate::billing::Merge;
use crate::evaluator::Evaluators;
use crate::job::Jobs;
use crate::{control, store};

/// Everything that the two servers share.
pub struct Emulator {
    pub clock: control::Clock,
    pub settings: Mutex<control::Settings>,
    pub faults: control::Faults,
    pub tokens: control::Tokens,
    pub permissions: control::Permissions,
    pub stats: Mutex<control::Stats>,
    pub catalog: Mutex<store::Catalog>,
    pub jobs: Jobs,
    pub merges: Mutex<Vec<Merge>>,
    pub evaluators: Evaluators,
}

impl Emulator {
    pub fn new(evaluators: Evaluators) -> Self {
        Self {
            clock: Default::default(),
            settings: Default::default(),
            faults: Default::default(),
            tokens: Default::default(),
            permissions: Default::default(),
            stats: Default::default(),
            catalog: Default::default(),
            jobs: Default::default(),
            merges: Default::default(),
            evaluators,
        }
    }

    pub fn settings(&self) -> control::Settings {
        self.settings.lock().clone()
    }

    /// The member that a call is from.
    pub fn authenticate(&self, headers: &axum::http::HeaderMap) -> Result<String, &'static str> {
        let header = headers.get("authorization").map(|value| value.to_str().unwrap_or_default());
        self.tokens.check(header, self.settings().require_token, self.clock.now())
    }
}
