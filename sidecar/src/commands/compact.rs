//! Answers a call of `bq_cdc.compact`.

use std::time::Duration;

use bq_cdc_core::compaction::check_running;
use bq_cdc_core::failure::SEE_TABLES;
use bq_cdc_core::scheduler::Table;
use bq_cdc_protocol::TableId;
use bq_cdc_protocol::compact::{HEARTBEAT, Outcome, Reply, Request, Verdict};
use bq_cdc_protocol::message::{Phase, Problem};
use bq_cdc_protocol::position::Lsn;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, interval, sleep, timeout};

use crate::support::link::{Link, LinkError};
use crate::table::Database;

/// How long a call waits for commits while none arrives.
const STALL_LIMIT: Duration = Duration::from_secs(60);

pub async fn serve(database: &Database, mut link: Link) -> Result<(), LinkError> {
    let (request, _) = link.receive::<Request>().await?;
    let one = async |id| (id, compact(database, id, &request).await.unwrap_or_else(Outcome::from));
    let mut tables: FuturesUnordered<_> = request.tables.iter().copied().map(one).collect();
    let mut heartbeat = interval(HEARTBEAT);
    loop {
        let reply = tokio::select! {
            biased;
            // The caller asks the next session.
            () = database.scheduler.until_ended() => return Ok(()),
            ended = tables.next() => match ended {
                Some(_) if database.scheduler.has_ended() || database.services.draining.is_cancelled() => return Ok(()),
                Some((id, outcome)) => Reply::Ended(id, outcome),
                None => return Ok(()),
            },
            _ = heartbeat.tick() => Reply::Working,
        };
        link.send(&reply).await?;
    }
}

async fn compact(database: &Database, id: TableId, request: &Request) -> Result<Outcome, Problem> {
    let taken_up = async {
        database.scheduler.until_applied(request.epoch).await;
        database.until_task(id).await
    };
    let task = timeout(STALL_LIMIT, taken_up).await.map_err(|_| stopped())?;
    let lack = await_commits(database, &task.sink.table, request.until).await?;
    let outcome = task.compact().await.ok_or_else(stopped)?;
    Ok(match lack.filter(|_| outcome.problem.is_none()) {
        Some(lack) => Outcome { verdict: Verdict::Partial, problem: Some(lack), ..outcome },
        None => outcome,
    })
}

fn stopped() -> Problem {
    Problem::new("the table is not being replicated", SEE_TABLES)
}

/// Waits until the history has the caller's commits, or gives the reason why it will not soon.
async fn await_commits(database: &Database, table: &Table, until: Lsn) -> Result<Option<Problem>, Problem> {
    let (started, mut moved) = (Instant::now(), (Instant::now(), table.acknowledged_lsn()));
    loop {
        // In this order: DDL that calls for a new copy has done so before the table is past it.
        let (changed, acknowledged) = (table.listen(), table.acknowledged_lsn());
        if acknowledged != moved.1 {
            moved = (Instant::now(), acknowledged);
        }
        database.scheduler.table(table.id).ok_or_else(stopped)?;
        check_running(table)?;
        let status = table.status();
        let is_streaming = status.phase == Phase::Streaming;
        let lack = match status.problem {
            _ if is_streaming && acknowledged >= until => return Ok(None),
            Some(Problem { message, hint }) => {
                Problem::new(format!("the history is behind: {message}"), hint)
            }
            None if is_streaming && moved.0.elapsed() > STALL_LIMIT => {
                Problem::new(format!("the history got no further in {STALL_LIMIT:?}"), SEE_TABLES)
            }
            None if started.elapsed() > database.services.job_timeout.max(STALL_LIMIT) => Problem::new(
                format!("the history has not caught up in {:.0?}", started.elapsed()),
                SEE_TABLES,
            ),
            None => {
                tokio::select! {
                    () = changed => {}
                    () = table.until_acknowledged(until), if is_streaming => {}
                    () = sleep(HEARTBEAT) => {}
                }
                continue;
            }
        };
        return if is_streaming { Ok(Some(lack)) } else { Err(lack) };
    }
}
