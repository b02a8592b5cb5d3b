//! The core's appends, on the client's connections.

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery::{Appender, ErrorKind};
use bq_cdc_core::delivery::{Connection, Transport};
use bq_cdc_core::encode::Plan;
use bytes::Bytes;

use crate::support::services::Services;

pub struct Appends(pub(super) Arc<Services>);

pub struct Line(pub(super) Appender);

impl Transport for Appends {
    type Connection = Line;

    fn connect(&self, plan: &Plan, stream: Option<&str>) -> Line {
        Line(match stream {
            Some(stream) => self.0.client.append(stream, &plan.descriptor),
            None => self.0.client.append_by_default(&plan.table, &plan.descriptor),
        })
    }

    fn timeout(&self) -> Duration {
        self.0.request_timeout
    }

    fn max_idle(&self) -> Duration {
        self.0.max_stream_idle
    }

    fn observe(&self, outcome: Result<Duration, &ErrorKind>) {
        match outcome {
            Ok(latency) => self.0.metrics.appended(latency),
            Err(kind) => self.0.metrics.append_failed(kind),
        }
    }
}

impl Connection for Line {
    fn is_shared(&self) -> bool {
        self.0.is_shared()
    }

    fn is_warm(&self) -> bool {
        self.0.is_warm()
    }

    fn send(&mut self, offset: Option<u64>, rows: Bytes) {
        self.0.send(offset, rows);
    }
}
