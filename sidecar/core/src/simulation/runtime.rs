//! A clock, chance, and tasks that run one action at a time in a seeded order.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;

use crate::time::Time;

/// How often each thing has happened, so that a fault which never strikes is noticed.
pub type Coverage = BTreeMap<&'static str, u64>;

/// A fault that is put back, to show that the run notices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    None,
    /// A table is not started while one of its name is being deleted in any dataset.
    SkipTheSameName,
    DiscardAtRemoval,
    ConfirmBeforeStoring,
    TakeOverAtResume,
    NeverShed,
}

/// Its task ends where it stands when this is dropped.
pub struct Handle(#[expect(dead_code, reason = "only its count matters")] Rc<()>);

type Task = (Weak<()>, Pin<Box<dyn Future<Output = ()>>>);

pub struct Runtime {
    pub sabotage: Sabotage,
    pub is_faulty: Cell<bool>,
    is_traced: bool,
    pub coverage: RefCell<Coverage>,
    now: Cell<Time>,
    rng: RefCell<Rng>,
    tasks: RefCell<Vec<Task>>,
}

impl Runtime {
    pub fn new(seed: u64, sabotage: Sabotage) -> Rc<Self> {
        // For the jitter of the product's delays.
        fastrand::seed(seed);
        Rc::new(Self {
            sabotage,
            is_faulty: Cell::new(false),
            is_traced: std::env::var_os("TRACE").is_some(),
            coverage: RefCell::default(),
            now: Cell::default(),
            rng: RefCell::new(Rng::with_seed(seed)),
            tasks: RefCell::default(),
        })
    }

    pub fn now(&self) -> Time {
        self.now.get()
    }

    pub fn below(&self, bound: usize) -> usize {
        self.rng.borrow_mut().usize(..bound)
    }

    pub fn one_in(&self, times: usize) -> bool {
        self.below(times) == 0
    }

    /// Whether this fault strikes now.
    pub fn strikes(&self, fault: &'static str, one_in: usize) -> bool {
        let strikes = self.is_faulty.get() && self.one_in(one_in);
        if strikes {
            self.count(fault);
        }
        strikes
    }

    pub fn trace(&self, what: std::fmt::Arguments) {
        if self.is_traced {
            println!("{:>7} {what}", self.now().since(Time::default()).as_millis());
        }
    }

    pub fn count(&self, what: &'static str) {
        self.trace(format_args!("{what}"));
        *self.coverage.borrow_mut().entry(what).or_default() += 1;
    }

    pub fn spawn(&self, work: impl Future<Output = ()> + 'static) -> Handle {
        let handle = Rc::new(());
        self.tasks.borrow_mut().push((Rc::downgrade(&handle), Box::pin(work)));
        Handle(handle)
    }

    /// Lets a little time pass, and one task take a few actions.
    pub fn step(&self) {
        self.now.set(self.now() + Duration::from_millis(15));
        self.drop_ended();
        let count = self.tasks.borrow().len();
        let Some(place) = (count > 0).then(|| self.below(count)) else { return };
        let (handle, mut task) = self.tasks.borrow_mut().swap_remove(place);
        let context = &mut Context::from_waker(Waker::noop());
        if (0..=self.below(4)).all(|_| task.as_mut().poll(context).is_pending()) {
            self.tasks.borrow_mut().push((handle, task));
        }
    }

    /// A task that is dropped can end others.
    pub fn drop_ended(&self) {
        let ended = || self.tasks.borrow().iter().position(|(handle, _)| handle.strong_count() == 0);
        while let Some(place) = ended() {
            let task = self.tasks.borrow_mut().swap_remove(place);
            drop(task);
        }
    }
}

/// Anything can happen here.
pub async fn pause() {
    let mut has_paused = false;
    std::future::poll_fn(|_| {
        if std::mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

pub async fn until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        pause().await;
    }
}
