//! Answers a call of `bq_cdc.compact`.

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::compact::{HEARTBEAT, Outcome, Reply, Request, Verdict};
use bq_cdc_protocol::message::{Phase, Problem};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, interval, sleep};

use crate::link::{Link, LinkError};
use crate::session::Session;
use crate::table::Table;

const POLL: Duration = Duration::from_millis(20);
/// How long a call waits for commits while none arrives.
const STALL_LIMIT: Duration = Duration::from_secs(60);
const SEE_TABLES: &str = "To see why, run: SELECT * FROM bq_cdc.tables;";

pub async fn serve(session: Arc<Session>, mut link: Link) -> Result<(), LinkError> {
    let (request, _) = link.receive::<Request>().await?;
    let one = async |id| (id, compact(&session, id, &request).await.unwrap_or_else(Outcome::from));
    let mut tables: FuturesUnordered<_> = request.tables.iter().copied().map(one).collect();
    let mut heartbeat = interval(HEARTBEAT);
    loop {
        let reply = tokio::select! {
            biased;
            // The caller asks the next session.
            () = session.ended() => return Ok(()),
            ended = tables.next() => match ended {
                Some(_) if !session.is_live() || *session.services.draining.borrow() => return Ok(()),
                Some((id, outcome)) => Reply::Ended(id, outcome),
                None => return Ok(()),
            },
            _ = heartbeat.tick() => Reply::Working,
        };
        link.send(&reply).await?;
    }
}

async fn compact(session: &Session, id: TableId, request: &Request) -> Result<Outcome, Problem> {
    let (table, lack) = await_commits(session, id, request).await?;
    let outcome = table.compactor.ask().await.ok_or_else(stopped)?;
    Ok(match lack.filter(|_| outcome.problem.is_none()) {
        Some(lack) => Outcome { verdict: Verdict::Partial, problem: Some(lack), ..outcome },
        None => outcome,
    })
}

fn stopped() -> Problem {
    Problem::new("the table is not being replicated", SEE_TABLES)
}

/// Waits until the history has the caller's commits, or gives the reason why it will not soon.
async fn await_commits(
    session: &Session,
    id: TableId,
    request: &Request,
) -> Result<(Arc<Table>, Option<Problem>), Problem> {
    let (started, mut moved) = (Instant::now(), (Instant::now(), session.router.reach(id)));
    loop {
        // In this order: DDL that calls for a new copy has done so before the table reaches past it.
        let (is_known, reach) = (session.router.has_applied(request.epoch), session.router.reach(id));
        if reach != moved.1 {
            moved = (Instant::now(), reach);
        }
        let is_stalled = moved.0.elapsed() > STALL_LIMIT;
        let Some(table) = session.table(id).filter(|_| is_known) else {
            if started.elapsed() > STALL_LIMIT {
                return Err(stopped());
            }
            sleep(POLL).await;
            continue;
        };
        super::check_running(&table)?;
        let (status, budget) = (table.journal.status(), session.services.compactions.budget);
        let is_streaming = status.phase == Phase::Streaming;
        let lack = match status.problem {
            _ if is_streaming && reach >= request.until => return Ok((table, None)),
            Some(Problem { message, hint }) => {
                Problem::new(format!("the history is behind: {message}"), hint)
            }
            None if is_streaming && is_stalled => {
                Problem::new(format!("the history got no further in {STALL_LIMIT:?}"), SEE_TABLES)
            }
            None if started.elapsed() > budget.max(STALL_LIMIT) => Problem::new(
                format!("the history has not caught up in {:.0?}", started.elapsed()),
                SEE_TABLES,
            ),
            None => {
                sleep(if is_streaming { POLL } else { 5 * POLL }).await;
                continue;
            }
        };
        return if is_streaming { Ok((table, Some(lack))) } else { Err(lack) };
    }
}
