//! The session's side of `bq_cdc.verify` and `bq_cdc.preview`: it reads the source as the sidecar
//! orders, and keeps the time.

mod connection;
mod heap;
mod source;

use std::time::{Duration, Instant};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::scan;
use bq_cdc_protocol::verify::{Order, Remedy, Request, Verdict};
use serde::{Deserialize, Serialize};

use self::connection::Connection;
use self::source::Source;
use crate::pg::display::Display;
use crate::pg::spi::{self, Access};
use crate::pg::{decoding, process, shared, text, transaction, wal};
use crate::source::refusal::Refusal;

const RECONNECT_PAUSES_MS: [u64; 4] = [20, 100, 500, 1000];

/// The arguments of the SQL function.
#[derive(Deserialize)]
pub struct Call {
    relation: u32,
    /// The role that gets to see the values.
    caller: u32,
    timeout_ms: u64,
    preview: Option<u32>,
    repair: bool,
    display: Display,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Verdict(Verdict),
    /// A JSON array.
    Rows(String),
    Refusal(Refusal),
}

/// What `bq_cdc._verify_subject` says of the table.
#[derive(Deserialize)]
struct Subject {
    id: TableId,
    resyncs: i64,
    paused: bool,
    is_polled: bool,
    /// The transaction that last changed its settings.
    xmin: u32,
    /// By this transaction.
    is_written: bool,
}

impl Subject {
    /// As it is now, however old the transaction's own snapshot is.
    fn find(relation: u32) -> Result<Self, Refusal> {
        let found: Option<Self> = spi::call("_verify_subject", Access::Read, &relation);
        found.ok_or_else(removed)
    }
}

fn removed() -> Refusal {
    refusal(Problem::new("it is no longer replicated as it was", "Run: SELECT * FROM bq_cdc.tables;"))
}

fn refusal(Problem { message, hint }: Problem) -> Refusal {
    let (first, rest) =
        message.split_at_checked(1).filter(|_| !message.starts_with("bq_")).unwrap_or(("", &message));
    let detail = format!("{}{}.", first.to_uppercase(), rest.trim_end_matches('.'));
    Refusal { sqlstate: "55000", detail: text::storable(&detail), hint: text::storable(&hint) }
}

pub fn call(call: &Call) -> Answer {
    persist(call).unwrap_or_else(Answer::Refusal)
}

/// A new slot, such as the first table's, ends every conversation with the sidecar.
fn persist(call: &Call) -> Result<Answer, Refusal> {
    let deadline = Instant::now() + Duration::from_millis(call.timeout_ms);
    let subject = Subject::find(call.relation)?;
    admit(&subject, call.preview.is_some())?;
    let mut pauses = RECONNECT_PAUSES_MS.into_iter().map(Duration::from_millis);
    loop {
        let mut connection = Connection::open(deadline)?;
        match (converse(call, &subject, &mut connection), pauses.next()) {
            (Err(_), Some(pause)) if connection.is_cut_off() => process::sleep(pause),
            (outcome, _) => return outcome,
        }
    }
}

fn converse(call: &Call, subject: &Subject, connection: &mut Connection) -> Result<Answer, Refusal> {
    source::readable(call, subject.id, connection)?;
    let Call { preview, repair, timeout_ms, .. } = *call;
    connection.send(&Request { table: subject.id, preview, repair, timeout_ms }, &[])?;
    let (mut source, mut rows) = (None, Vec::new());
    loop {
        match connection.receive()? {
            Order::Scan(scan::Order::Begin(_)) => {
                // Snapshots end in the reverse of their order.
                drop(source.take());
                let (opened, began) = Source::open(call, subject.id, connection)?;
                source = Some(opened);
                connection.send(&scan::Answer::Began(Box::new(began)), &[])?;
            }
            Order::Scan(_) => {
                let ending = source.as_mut().ok_or_else(removed)?.scan(connection)?;
                connection.send(&ending, &[])?;
            }
            Order::Waiting(awaited) => {
                // An idle decoder would take its time to say how far it has read.
                process::wake(shared::read(process::database()).decoder);
                connection.wait_for(awaited)?;
            }
            Order::Row(row) => rows.push(text::portable_json(row)),
            Order::Done(Some(verdict)) => {
                if let Some(Remedy::Rows(keys)) = &verdict.remedy {
                    decoding::log_differing(call.relation, keys);
                }
                return Ok(Answer::Verdict(Verdict {
                    differing_keys: text::portable_json(verdict.differing_keys),
                    ..verdict
                }));
            }
            Order::Done(None) => {
                // The table may have been given more columns meanwhile.
                source::readable(call, subject.id, connection)?;
                return Ok(Answer::Rows(format!("[{}]", rows.join(","))));
            }
            Order::Failed(problem) => return Err(refusal(problem)),
        }
    }
}

/// Refuses what could only end in the timeout, or in a false alarm.
fn admit(subject: &Subject, is_preview: bool) -> Result<(), Refusal> {
    let uncommitted = |detail: &str| {
        Err(Refusal { sqlstate: "25001", detail: detail.into(), hint: "Commit first.".into() })
    };
    if wal::in_recovery() {
        Err(refusal(Problem::new("this server is a standby", "Connect to the primary.")))
    } else if transaction::is_own(subject.xmin) {
        uncommitted("This transaction has changed how it is replicated, which the workers do not see yet.")
    } else if is_preview {
        Ok(())
    } else if subject.is_written {
        uncommitted("This transaction has written to it, and BigQuery gets only what is committed.")
    } else if subject.paused {
        Err(refusal(Problem::new(
            "it is paused, so BigQuery does not get its changes",
            "Call bq_cdc.resume.",
        )))
    } else {
        Ok(())
    }
}
