//! One job of a copy, on one copier.

use bq_cdc_core::failure::Failure;
use bq_cdc_core::scan::{Assignment, Part, RangeCopy, Receiver, Setback};
use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;

use super::scan::Scan;
use crate::sink::Target;
use crate::sink::writer::drive;
use crate::support::clock::now;
use crate::support::link::Link;

/// `stop` is cancelled when the job should stop cleanly.
pub async fn run(
    target: &Target,
    assignment: &Assignment,
    link: &mut Link,
    stop: &CancellationToken,
) -> Result<Result<(), Setback>, Failure> {
    let stopped = || stop.cancelled().map(|()| Setback::Interrupted);
    let mut range = assignment.open(&target.streams, now())?;
    if let Some(range) = &mut range {
        drive(target, range, RangeCopy::poll_open).await?;
    }
    let mut scan = match assignment.scope() {
        Some(scope) => Some(Scan::open(target, link, scope).await),
        None => None,
    };
    let reached = match (&mut scan, &mut range) {
        (None, _) => Ok(None),
        (Some(Err(_)), _) => Err(Setback::Interrupted),
        (Some(Ok(scan)), Some(range)) => scan.write(range, None, |_| {}, stopped).await?.map(Some),
        (Some(Ok(scan)), None) => tokio::select! {
            part = scan.next() => part.and_then(|part| match part {
                Part::End(reached) => Ok(Some(reached)),
                Part::Rows(_) => Err(Setback::Interrupted),
            }),
            setback = stopped() => Err(setback),
        },
    };
    if let Ok(Some(reached)) = reached {
        assignment.handle_end(reached);
    }
    if let Some(range) = &mut range {
        let is_done = reached.is_ok();
        drive(target, range.lanes(), |writer, now| writer.poll_finish(is_done, now)).await?;
    }
    Ok(reached.map(drop))
}
