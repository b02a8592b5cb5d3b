//! One schedule: a storm of calls and faults, then calm, and then the checks.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use bq_cdc_protocol::intent::WriteMode;
use bq_cdc_protocol::rows::Action;

use super::bigquery::{BigQuery, Client};
use super::oracle;
use super::postgres::{KEYS, PLACES, Postgres};
use super::runtime::{Coverage, Handle, Runtime, Sabotage};
use super::session::{self, Session};
use super::table::{Host, WATCH_EVERY};
use crate::lanes::Allowance;
use crate::scheduler::Budget;

/// Room for about a dozen rows.
const BUDGET_BYTES: usize = 4000;
const STORM_STEPS: usize = 700;
/// Long enough for the slowest retries.
const CALM_STEPS: usize = 30_000;

/// What a run of some thousand schedules must have met.
pub const EXPECTED: [&str; 16] = [
    "answers lost",
    "crashes",
    "drops of data",
    "evictions",
    "gaps",
    "hanging tables",
    "lane sets resized",
    "late appends shut out",
    "objects spared",
    "objects taken over",
    "probes",
    "removals",
    "replays",
    "rows skipped after a recovery",
    "tables that joined the decoder midway",
    "waits for memory",
];

struct Server {
    postgres: Rc<RefCell<Postgres>>,
    budget: Arc<Budget>,
    session: Option<(Rc<Session>, [Handle; 3])>,
}

struct World {
    runtime: Rc<Runtime>,
    bigquery: Rc<BigQuery>,
    servers: Vec<Server>,
    may_clone: bool,
    /// The server that was last told to take over.
    taker: Option<usize>,
    last_value: i64,
}

pub fn run(seed: u64, sabotage: Sabotage, coverage: &mut Coverage) -> Result<(), String> {
    let runtime = Runtime::new(seed, sabotage);
    let modes =
        PLACES.map(|_| if runtime.one_in(2) { WriteMode::CurrentState } else { WriteMode::AppendOnly });
    let (bigquery, may_clone) = (BigQuery::new(&runtime), runtime.one_in(3));
    let mut world = World { runtime, bigquery, servers: Vec::new(), may_clone, taker: None, last_value: 0 };
    world.add_server(Postgres::new(modes));
    let outcome = world.play();
    let budgets: Vec<_> = world.servers.drain(..).map(|server| server.budget).collect();
    world.runtime.drop_ended();
    for (what, times) in world.runtime.coverage.take() {
        *coverage.entry(what).or_default() += times;
    }
    // The requests that are left refer to BigQuery, which would keep it for ever.
    world.bigquery.forget_requests();
    outcome.and(if budgets.iter().all(|budget| budget.used() == 0) {
        Ok(())
    } else {
        Err("memory was not given back".into())
    })
}

impl World {
    fn play(&mut self) -> Result<(), String> {
        for relation in 0..2 + self.runtime.below(2) {
            self.commit(0, relation);
            self.servers[0].postgres.borrow_mut().add(relation);
        }
        self.restart(0);
        // Most storms begin once the tables stream.
        if !self.runtime.one_in(4) {
            self.settle()?;
        }
        self.runtime.is_faulty.set(true);
        for _ in 0..STORM_STEPS {
            self.disturb();
            self.step()?;
        }
        self.runtime.is_faulty.set(false);
        for server in &self.servers {
            (0..PLACES.len()).for_each(|relation| {
                server.postgres.borrow_mut().alter(relation, |intent| intent.paused = false)
            });
        }
        self.settle()?;
        if self.taker.is_some() {
            // Until its next look, a server does not know that the other has taken its objects and deleted them.
            let looked_at = self.runtime.now() + 2 * WATCH_EVERY;
            self.run_until("no time passes", || self.runtime.now() > looked_at)?;
            self.settle()?;
        }
        self.check()?;
        if self.runtime.one_in(4) && self.taker.is_none() {
            self.hang_one_table()?;
            self.settle()?;
            self.check()?;
        }
        Ok(())
    }

    fn add_server(&mut self, postgres: Postgres) {
        self.servers.push(Server {
            postgres: Rc::new(RefCell::new(postgres)),
            budget: Budget::new(BUDGET_BYTES),
            session: None,
        });
    }

    /// What the old session had on the network stays there.
    fn restart(&mut self, number: usize) {
        self.runtime.trace(format_args!("server {number} starts a session"));
        let server = &mut self.servers[number];
        server.session = None;
        self.runtime.drop_ended();
        if !server.postgres.borrow().is_away {
            let lanes = [1, 1, 2, 3][self.runtime.below(4)];
            let host = Host {
                runtime: Rc::clone(&self.runtime),
                postgres: Rc::clone(&server.postgres),
                client: Client { bigquery: Rc::clone(&self.bigquery), server: number },
                lanes: Allowance::new(lanes..=lanes),
            };
            server.session = Some(session::start(host, &server.budget));
        }
    }

    fn step(&self) -> Result<(), String> {
        self.runtime.step();
        if self.runtime.one_in(2) {
            self.bigquery.serve();
        }
        self.bigquery.violation.take().map_or(Ok(()), Err)
    }

    /// Most of its changes are of this relation.
    fn commit(&mut self, server: usize, relation: usize) {
        let runtime = &self.runtime;
        let change = |_| {
            self.last_value += 1;
            let action = [Action::Insert, Action::Update, Action::Update, Action::Delete][runtime.below(4)];
            let row = (action, runtime.below(KEYS as usize) as i64, self.last_value);
            (
                if runtime.one_in(4) { runtime.below(PLACES.len()) } else { relation },
                (!runtime.one_in(60)).then_some(row),
            )
        };
        let changes = (0..=runtime.below(5)).map(change).collect();
        let wal = &mut self.servers[server].postgres.borrow_mut().wal;
        runtime.trace(format_args!("server {server} commits {}: {changes:?}", wal.len()));
        wal.push(changes);
    }

    fn disturb(&mut self) {
        let runtime = Rc::clone(&self.runtime);
        let (server, relation) = (runtime.below(self.servers.len()), runtime.below(PLACES.len()));
        match runtime.below(1000) {
            0..30 => self.commit(server, relation),
            30..34 => {
                runtime.count("crashes");
                self.restart(server);
            }
            34..42 => self.call(server, relation),
            42..47 if self.may_clone => self.clone_or_take_over(server, relation),
            47 if runtime.one_in(2) => {
                if let Some((session, _)) = &self.servers[server].session {
                    runtime.count("evictions");
                    session.scheduler.evict(self.servers[server].postgres.borrow().end());
                }
            }
            _ => {}
        }
    }

    fn call(&self, server: usize, relation: usize) {
        let (runtime, mut postgres) = (&self.runtime, self.servers[server].postgres.borrow_mut());
        if postgres.is_away {
            return;
        }
        let call = (postgres.live(relation).is_some(), runtime.below(9));
        runtime.trace(format_args!("server {server} makes the call {call:?} on relation {relation}"));
        match call {
            (false, _) => postgres.add(relation),
            (true, 0..3) => postgres.alter(relation, |intent| intent.paused = !intent.paused),
            (true, 3) => postgres.alter(relation, |intent| intent.resyncs += 1),
            (true, ending) => {
                runtime.count(if ending < 7 { "removals" } else { "drops of data" });
                postgres.remove(relation, runtime.sabotage);
                if ending >= 6 {
                    postgres.give_up(relation, ending >= 7);
                }
            }
        }
    }

    fn clone_or_take_over(&mut self, server: usize, relation: usize) {
        if self.servers.len() == 1 {
            let clone = self.servers[0].postgres.borrow().cloned();
            return self.add_server(clone);
        }
        let postgres = Rc::clone(&self.servers[server].postgres);
        let is_away = postgres.borrow().is_away;
        let takes_over = !is_away && self.runtime.one_in(2) || is_away && self.runtime.one_in(3);
        if is_away {
            postgres.borrow_mut().become_own_server();
        }
        if takes_over || is_away && self.runtime.sabotage == Sabotage::TakeOverAtResume {
            let is_wanted = |&wanted: &usize| {
                (is_away || wanted == relation) && postgres.borrow_mut().live(wanted).is_some()
            };
            for relation in (0..PLACES.len()).filter(is_wanted).collect::<Vec<_>>() {
                self.runtime.trace(format_args!("server {server} takes relation {relation} over"));
                postgres.borrow_mut().take_over(relation);
            }
        }
        if takes_over {
            self.bigquery.may_take_over[server].set(true);
            self.taker = Some(server);
        }
        if is_away {
            self.restart(server);
        }
    }

    /// Every table streams, or has stopped because another server has one of its objects.
    fn is_settled(&self, postgres: &Postgres) -> bool {
        let is_settled = |entry: &super::postgres::Entry| match entry.is_streaming() {
            true => !oracle::is_taken(&self.bigquery, postgres, entry.relation),
            false => {
                self.servers.len() > 1
                    && !entry.has_run
                    && entry.status.problem.as_ref().is_some_and(|it| it.hint.contains("take_over"))
            }
        };
        postgres.is_away
            || postgres.confirmed == postgres.end()
                && postgres.errands.is_empty()
                && postgres.listed().all(|entry| entry.is_live() && is_settled(entry))
    }

    fn run_until(&self, failure: &str, holds: impl Fn() -> bool) -> Result<(), String> {
        for step in 0..CALM_STEPS {
            if step % 16 == 0 && holds() {
                return Ok(());
            }
            self.step()?;
        }
        let describe = |server: &Server| {
            let postgres = server.postgres.borrow();
            let tables = postgres
                .listed()
                .map(|entry| format!("{:?}", (entry.intent.id, entry.relation, entry.until, &entry.status)));
            format!(
                "at {} of {}: {}",
                postgres.confirmed,
                postgres.end(),
                tables.collect::<Vec<_>>().join(", ")
            )
        };
        Err(format!("{failure}: {}", self.servers.iter().map(describe).collect::<Vec<_>>().join("; ")))
    }

    fn settle(&self) -> Result<(), String> {
        let has_settled = || {
            self.bigquery.is_quiet()
                && self.servers.iter().all(|server| self.is_settled(&server.postgres.borrow()))
        };
        self.run_until("it does not settle", has_settled)
    }

    fn check(&self) -> Result<(), String> {
        for (number, server) in self.servers.iter().enumerate().filter(|(_, server)| server.session.is_some())
        {
            oracle::check(&self.bigquery, &server.postgres.borrow(), number, self.taker.is_some())?;
        }
        Ok(())
    }

    /// One table gets more than the budget holds while its appends hang. The others must not wait for it.
    fn hang_one_table(&mut self) -> Result<(), String> {
        let postgres = Rc::clone(&self.servers[0].postgres);
        let streaming: Vec<_> = postgres
            .borrow()
            .listed()
            .filter(|entry| entry.is_streaming())
            .map(|entry| entry.relation)
            .collect();
        let [hanging, others @ ..] = &streaming[..] else { return Ok(()) };
        self.runtime.count("hanging tables");
        self.bigquery.hanging.set(Some(PLACES[*hanging]));
        (0..8).for_each(|_| self.commit(0, *hanging));
        others.iter().for_each(|&other| self.commit(0, other));
        let is_in_step = |&relation: &usize| {
            let postgres = postgres.borrow();
            oracle::shown(&self.bigquery, &postgres, relation)
                == Some(postgres.rows(relation, postgres.wal.len()))
        };
        let outcome = self.run_until("the other tables are held up", || others.iter().all(is_in_step));
        self.bigquery.hanging.set(None);
        outcome
    }
}
