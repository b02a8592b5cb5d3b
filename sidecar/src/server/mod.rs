//! The process's two doors: the socket for Postgres's workers, and the port for metrics.

mod http;
mod listener;
mod scrape;
mod session;
mod standing;

pub use self::listener::run;
