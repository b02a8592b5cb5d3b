//! Orders of events that fewer than one schedule in 100,000 comes upon, played by hand.

use std::sync::Arc;

use bq_cdc_bigquery_types::Table as Object;
use bq_cdc_protocol::intent::WriteMode;

use super::postgres::Postgres;
use super::runtime::Sabotage;
use crate::objects::Objects;
use crate::objects::definition::Owner;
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

    /// The table is removed during its first generation, and added again.
    fn with_departure() -> Self {
        let mut scene = Self::new();
        let mut copy = scene.attempt();
        scene.snapshot(&mut copy);
        copy.handle_generation(None);
        scene.postgres.remove(0, Sabotage::None);
        scene.postgres.add(0);
        scene.scheduler.apply(scene.postgres.intent(Sabotage::None));
        scene
    }

    /// The table finds its object with this server's name and this fencing epoch. Whether that pauses the database.
    fn pauses_at(&self, epoch: u32) -> bool {
        let mut labels = Owner::of(&self.table).labels(Some(0));
        labels.insert("bq_cdc_term".into(), epoch.to_string());
        let mut objects = Objects::new(&self.table, Vec::new());
        objects.handle_read(self.table.public_table(), Some(Object { labels, ..Object::default() }));
        drop(objects.inspect());
        self.scheduler.take_report(Time::default()).forked
    }

    fn has_run(&self) -> bool {
        self.table.state(|state| state.run.is_some())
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

#[test]
fn a_departure_ends_at_the_epoch_of_a_server_that_its_objects_were_taken_back_from() {
    let mut scene = Scene::with_departure();
    scene.take_over();
    assert!(!scene.pauses_at(1));
    assert!(!scene.has_run());
}

#[test]
fn a_departure_goes_on_after_a_takeover_if_no_other_server_has_written() {
    let mut scene = Scene::with_departure();
    scene.take_over();
    assert!(!scene.pauses_at(0));
    assert!(scene.has_run());
}

#[test]
fn a_departure_behind_its_own_server_pauses_the_database() {
    assert!(Scene::with_departure().pauses_at(1));
}
