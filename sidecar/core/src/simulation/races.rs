//! Orders of events that fewer than one schedule in 100,000 comes upon, played by hand.

use std::sync::Arc;

use bq_cdc_protocol::intent::WriteMode;

use super::postgres::Postgres;
use super::runtime::Sabotage;
use crate::scan::{Copier, Copy, Instruction};
use crate::scheduler::{Budget, Scheduler, Table};
use crate::time::Time;

/// A history that is due for its first copy.
struct Scene {
    postgres: Postgres,
    scheduler: Scheduler,
    table: Arc<Table>,
}

impl Scene {
    fn new() -> Self {
        let mut postgres = Postgres::new([WriteMode::AppendOnly; 3]);
        postgres.add(0);
        let (scheduler, _) = Scheduler::start(postgres.start(Sabotage::None), &Budget::new(1 << 20));
        let table = scheduler.tables().remove(0);
        Self { postgres, scheduler, table }
    }

    fn attempt(&self) -> Copy<()> {
        let mut copy = Copy::new(&self.table, self.table.orders(), Time::default());
        copy.handle_following();
        copy.handle_copier(Copier { link: (), export: None });
        copy
    }

    fn take_over(&mut self) {
        self.postgres.take_over(0);
        self.scheduler.apply(self.postgres.intent(Sabotage::None));
    }

    fn snapshot(&self, copy: &mut Copy<()>) {
        let Some(Instruction::Begin(copier, _)) = copy.poll(Time::default()) else { panic!("no copy began") };
        let began = self.postgres.begin_copy(WriteMode::AppendOnly);
        copy.handle_began(copier, Ok(began), Time::default());
    }

    fn generation(&self) -> Option<u64> {
        self.table.state(|state| state.generation)
    }
}

#[test]
fn an_attempt_from_before_a_takeover_asks_for_no_snapshot() {
    let mut scene = Scene::new();
    let mut copy = scene.attempt();
    scene.take_over();
    assert!(copy.poll(Time::default()).is_none());
}

#[test]
fn a_generation_is_not_numbered_by_what_was_seen_before_a_takeover() {
    let mut scene = Scene::new();
    let mut copy = scene.attempt();
    scene.snapshot(&mut copy);
    scene.take_over();
    copy.handle_generation(None);
    assert_eq!(scene.generation(), None);

    let mut copy = scene.attempt();
    scene.snapshot(&mut copy);
    copy.handle_generation(Some(4));
    assert_eq!(scene.generation(), Some(5));
}
