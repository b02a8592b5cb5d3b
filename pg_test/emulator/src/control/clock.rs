//! The emulator's time: it runs with real time, and a test can push it forward.

use std::time::{Duration, Instant, SystemTime};

use tokio::sync::watch;

/// Microseconds, since 1970 where a moment is meant.
pub type Micros = i64;

pub const SECOND: Micros = 1_000_000;

pub struct Clock {
    started: Instant,
    /// What the clock would have shown at `started`.
    origin: watch::Sender<Micros>,
}

impl Default for Clock {
    fn default() -> Self {
        let origin = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as Micros;
        Self { started: Instant::now(), origin: watch::Sender::new(origin) }
    }
}

impl Clock {
    pub fn now(&self) -> Micros {
        *self.origin.borrow() + self.started.elapsed().as_micros() as Micros
    }

    pub fn advance(&self, by: Micros) {
        self.origin.send_modify(|origin| *origin += by);
    }

    pub async fn sleep_until(&self, deadline: Micros) {
        let mut jumps = self.origin.subscribe();
        while let Ok(left @ 1..) = u64::try_from(deadline - self.now()) {
            let _ = tokio::time::timeout(Duration::from_micros(left), jumps.changed()).await;
        }
    }
}
