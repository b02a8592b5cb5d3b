//! Runs a query job, and shows its results.

use serde_json::{Value as Json, json};

use super::data::Page;
use crate::control::{Effect, millis};
use crate::emulator::Emulator;
use crate::error::{ApiError, ApiResult, integer};
use crate::job::{Job, Outcome, add_figures};
use crate::sql::{self, Statement};
use crate::{schema, wire};

pub async fn run(job: &Job, emulator: &Emulator, statement: Statement) {
    let fired = emulator.faults.fire("job", job.sql(), |_| false).filter(|_| !job.is_dry_run());
    let work = async {
        match fired.as_ref().map(|fired| (&fired.effect, fired.clone())) {
            Some((Effect::Error(failure), _)) => return Err(failure.job_error()),
            Some((Effect::Hang {}, mut fired)) => {
                locate(job, emulator, &statement).await;
                fired.until_cleared().await;
            }
            Some((Effect::Delay { ms }, _)) => {
                locate(job, emulator, &statement).await;
                emulator.clock.sleep_until(job.started + millis(*ms)).await
            }
            _ => {}
        }
        sql::execute(emulator, &statement, &job.location).await
    };
    let outcome = tokio::select! {
        biased;
        error = stopped(job, emulator) => Err(error),
        outcome = work => outcome,
    };
    // The work is done, so it is too late to stop it.
    if let Some(mut fired) = fired.filter(|fired| matches!(fired.effect, Effect::StoreAndHang {})) {
        fired.until_cleared().await;
    }
    job.end(emulator.clock.now(), outcome);
}

/// Finds the location of a job that is held, since its submitter waits for that.
async fn locate(job: &Job, emulator: &Emulator, statement: &Statement) {
    if job.location.get().is_none() {
        let _ = sql::execute(emulator, &statement.dry_run(), &job.location).await;
        job.location.get_or_init(|| "US".to_owned());
    }
}

/// Ends when the job is to stop.
async fn stopped(job: &Job, emulator: &Emulator) -> ApiError {
    let limit = integer(&job.configuration["jobTimeoutMs"]).map(|limit| limit.saturating_mul(1000));
    let cause = tokio::select! {
        () = job.until_cancelled() => "User requested cancellation",
        () = emulator.clock.sleep_until(job.started.saturating_add(limit.unwrap_or(0))), if limit.is_some() => {
            "Job timed out"
        }
    };
    if emulator.settings().unstoppable_jobs {
        std::future::pending::<()>().await;
    }
    // Clients have recorded this status from the real service.
    ApiError::new(499, "stopped", format!("Job execution was cancelled: {cause}"))
}

pub fn results(job: &Job, kind: &str, page: &Page) -> ApiResult<Json> {
    let outcome = job.outcome();
    let mut answer = json!({"kind": kind, "jobReference": job.reference(), "jobComplete": outcome.is_some()});
    if let Some(outcome) = outcome {
        let outcome @ Outcome { fields, rows, .. } = outcome.as_ref().map_err(Clone::clone)?;
        add_figures(&mut answer, outcome);
        if !fields.is_empty() {
            answer["schema"] = json!({"fields": schema::to_json(fields)});
            let columns: Vec<_> = (0..fields.len()).collect();
            let total = wire::items(rows).count();
            tokio::task::block_in_place(|| {
                page.fill(&mut answer, fields, &columns, wire::items(rows), total)
            })?;
        }
    }
    Ok(answer)
}
