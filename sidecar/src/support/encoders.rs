//! The encoder threads, which keep conversion off the threads that serve sockets.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crossbeam_channel::Sender;
use tokio::sync::oneshot;

type Job = Box<dyn FnOnce() + Send>;

pub struct Encoders {
    /// A lane waits for its job before it hands in another, which bounds the queue.
    jobs: Sender<Job>,
}

impl Encoders {
    pub fn start(threads: usize) -> io::Result<Self> {
        let (jobs, queue) = crossbeam_channel::unbounded::<Job>();
        for queue in std::iter::repeat_n(queue, threads) {
            std::thread::Builder::new()
                .name("encoder".into())
                .spawn(move || queue.iter().for_each(|job| job()))?;
        }
        Ok(Self { jobs })
    }

    /// A panic in `work` is the caller's, and does not cost the pool a thread.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (done, result) = oneshot::channel();
        let _ = self.jobs.send(Box::new(move || drop(done.send(catch_unwind(AssertUnwindSafe(work))))));
        result.await.unwrap_or_else(|lost| Err(Box::new(lost))).unwrap_or_else(|panic| resume_unwind(panic))
    }
}
