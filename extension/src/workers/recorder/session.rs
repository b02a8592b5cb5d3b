//! The recorder's conversation with the sidecar.

use std::time::{Duration, Instant};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::intent::Intent;
use bq_cdc_protocol::message::{FromRecorder, Hello, Report, Role, Start, TableReport};
use bq_cdc_protocol::position::Lsn;

use super::standbys::Standbys;
use crate::ipc::link::{Link, LinkError};
use crate::pg::commits::Committing;
use crate::pg::{catalog, process, shared, slot, transaction, wal};
use crate::store::{Config, Store, synced};
use crate::workers::health;

/// The sidecar reports every second, so this much silence means that it hangs.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// The recorder has other duties, and waits no longer than this for the socket.
const SOCKET_LIMIT: Duration = Duration::from_secs(2);
const STANDING_EVERY: Duration = Duration::from_millis(400);
const MOMENT_EVERY: Duration = Duration::from_secs(1);

pub enum Ended {
    Link(LinkError),
    /// The extension is gone.
    Dropped,
}

impl From<LinkError> for Ended {
    fn from(error: LinkError) -> Self {
        Self::Link(error)
    }
}

pub struct Session {
    pub token: u64,
    pub delivered: Lsn,
    pub copiers_wanted: Vec<(TableId, usize)>,
    pub wants_replayer: bool,
    link: Link,
    told: Intent,
    evict: Option<Lsn>,
    established_at: Option<Instant>,
    heard_at: Instant,
    stored_at: Instant,
    told_standing_at: Option<Instant>,
    /// The last wait of a user that the sidecar was told of.
    told_awaited_at: i64,
    /// For the next moment, and when it was found.
    committing: (Option<Committing>, Instant),
}

fn briefly() -> impl FnMut() -> bool {
    let started = Instant::now();
    move || started.elapsed() < SOCKET_LIMIT
}

impl Session {
    pub fn open(store: Store, config: &Config, epoch: u64, standby_set: String) -> Result<Self, Ended> {
        let (mut link, intent) = (Link::connect(briefly())?, config.intent(epoch));
        let start = Start {
            database: transaction::run(catalog::database_name),
            destination: config.destination.clone(),
            slot_incarnation: config.slot.as_ref().map(|slot| slot.incarnation),
            confirmed: config.slot.as_ref().map(|slot| slot.confirmed).unwrap_or_default(),
            booted: shared::booted(),
            standby_set,
            owner: config.owner.clone().unwrap_or_default(),
            catalog: wal::lineage(),
            intent: intent.clone(),
            stored: store.stored().ok_or(Ended::Dropped)?,
        };
        let token = (process::now() as u64) << 22 | process::pid() as u64;
        link.send(&Hello { session: token, role: Role::Recorder(Box::new(start)) }, &[], briefly())?;
        Ok(Self {
            token,
            delivered: Lsn::default(),
            copiers_wanted: Vec::new(),
            wants_replayer: false,
            link,
            told: intent,
            evict: None,
            established_at: None,
            heard_at: Instant::now(),
            stored_at: Instant::now(),
            told_standing_at: None,
            told_awaited_at: 0,
            committing: (Some(Committing::now()), Instant::now()),
        })
    }

    /// Whether the sidecar has answered, so that other workers can join.
    pub fn is_established(&self) -> bool {
        self.established_at.is_some()
    }

    pub fn age(&self) -> Duration {
        self.established_at.map(|at| at.elapsed()).unwrap_or_default()
    }

    /// How long ago the sidecar last reported.
    pub fn silence(&self) -> Duration {
        self.heard_at.elapsed()
    }

    pub fn wait(&self, timeout: Duration) {
        self.link.wait(timeout);
    }

    pub fn evict(&mut self, before: Lsn) {
        self.evict = Some(before);
    }

    /// Tells the sidecar what is new. `config` follows the tables' names as they were at `followed_at`.
    pub fn tell(&mut self, config: &Config, epoch: u64, followed_at: Option<i64>) -> Result<(), Ended> {
        if self.told.epoch != epoch
            || (&self.told.tables, &self.told.errands, &self.told.erasures)
                != (&config.tables, &config.errands, &config.erasures)
        {
            self.told = config.intent(epoch);
            self.link.send(&FromRecorder::Intent(self.told.clone()), &[], briefly())?;
        }
        if let Some(before) = self.evict.take() {
            self.link.send(&FromRecorder::Evict(before), &[], briefly())?;
        }
        if self.is_established() && self.told_standing_at.is_none_or(|at| at.elapsed() >= STANDING_EVERY) {
            self.told_standing_at = Some(Instant::now());
            self.link.send(&FromRecorder::Standing(health::standing()), &[], briefly())?;
        }
        if self.committing.0.is_none() && self.committing.1.elapsed() >= MOMENT_EVERY {
            self.committing = (Some(Committing::now()), Instant::now());
        }
        if self.is_established()
            && let Some(followed_at) = followed_at
            && let Some(moment) = self.committing.0.as_mut().and_then(|found| found.moment(followed_at))
        {
            self.committing.0 = None;
            self.link.send(&FromRecorder::Moment(moment), &[], briefly())?;
        }
        let awaited_at = shared::read(process::database()).awaited_at;
        if std::mem::replace(&mut self.told_awaited_at, awaited_at) != awaited_at {
            self.link.send(&FromRecorder::Hurry, &[], briefly())?;
        }
        Ok(())
    }

    /// Stores the sidecar's report, if one has come.
    pub fn hear(&mut self, store: Store, config: &mut Config, standbys: &mut Standbys) -> Result<(), Ended> {
        let Some(mut report) = self.link.receive::<Report>()? else {
            return if standbys.waited().is_some() {
                self.acknowledge(standbys.have_caught_up())
            } else if self.heard_at.elapsed() > SILENCE_LIMIT {
                Err(LinkError::Silent.into())
            } else {
                Ok(())
            };
        };
        let (delivered, copiers) = (report.delivered, std::mem::take(&mut report.copiers));
        self.wants_replayer = std::mem::take(&mut report.wants_replayer);
        if !report.synced.is_empty()
            && let Err(error) = synced::update(config, std::mem::take(&mut report.synced))
        {
            pgrx::log!("bq_cdc cannot store the times of bq_cdc.deliveries in pg_stat_tmp: {error}");
        }
        let moves_slot =
            config.slot.as_ref().is_some_and(|state| self.is_worth_a_commit(state.confirmed, delivered));
        let is_news = moves_slot || report != (Report { delivered, ..Default::default() });
        if is_news {
            let has_finished_work = !report.done.is_empty() || !report.departed.is_empty();
            let is_turn = report.tables.iter().any(TableReport::is_turn) || has_finished_work;
            store.record(report).ok_or(Ended::Dropped)?;
            if has_finished_work {
                shared::wake(process::database());
            }
            shared::update(process::database(), |entry| entry.turns += u64::from(is_turn));
            self.stored_at = Instant::now();
            config.slot.iter_mut().for_each(|state| state.confirmed = state.confirmed.max(delivered));
        }
        (self.delivered, self.copiers_wanted) = (delivered, copiers);
        self.established_at.get_or_insert_with(Instant::now);
        self.acknowledge(!is_news || standbys.have_caught_up())
    }

    /// Until the sidecar is told that its report is stored, it has nothing to say.
    fn acknowledge(&mut self, is_stored: bool) -> Result<(), Ended> {
        self.heard_at = Instant::now();
        if is_stored {
            self.link.send(&FromRecorder::Stored, &[], briefly())?;
        }
        Ok(())
    }

    /// Recording makes WAL, which is then delivered in turn. So progress with no rows in it is
    /// stored only when it is more than our own commit, or when the slot could free WAL by it.
    fn is_worth_a_commit(&self, confirmed: Lsn, delivered: Lsn) -> bool {
        const OWN_COMMIT_BYTES: u64 = 1024;
        let retained = || slot::inspect().map_or(0, |slot| delivered.since(slot.restart));
        match delivered.since(confirmed) {
            0 => false,
            1..OWN_COMMIT_BYTES => self.stored_at.elapsed() > Duration::from_secs(3) && retained() > 1 << 20,
            _ => self.stored_at.elapsed() > Duration::from_secs(1),
        }
    }
}
