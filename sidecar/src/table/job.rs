//! One job of a copy or of a repair.

use bq_cdc_core::failure::Failure;
use bq_cdc_core::scan::{Assignment, RangeCopy, Receiver, Setback, Work};
use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;

use super::removal;
use super::scan::Scan;
use crate::sink::writer::drive;
use crate::sink::{Appends, Target};
use crate::support::clock::now;
use crate::support::link::Link;

/// `link` is the job's copier, if it takes one. `stop` is cancelled when the job should stop soon.
pub async fn run(
    target: &Target,
    assignment: &Assignment,
    link: Option<&mut Link>,
    stop: &CancellationToken,
) -> Result<Result<(), Setback>, Failure> {
    match assignment.open(&target.streams, now())? {
        None => Ok(Err(Setback::Interrupted)),
        Some(Work::Range(mut range)) => copy(target, assignment, &mut range, link, stop).await,
        Some(Work::CutShort(mut earlier)) => {
            drive(target, earlier.lanes(), |writer, _| writer.poll_recover()).await?;
            assignment.handle_closed(earlier.lanes().row_count());
            Ok(Ok(()))
        }
        Some(Work::Removal(mut removal)) => tokio::select! {
            removed = removal::run(target, &mut removal) => Ok(removed?.map(|rows| assignment.handle_removed(rows))),
            () = stop.cancelled() => Ok(Err(Setback::Interrupted)),
        },
    }
}

async fn copy(
    target: &Target,
    assignment: &Assignment,
    range: &mut RangeCopy<Appends>,
    link: Option<&mut Link>,
    stop: &CancellationToken,
) -> Result<Result<(), Setback>, Failure> {
    drive(target, range, RangeCopy::poll_open).await?;
    let mut scan = match assignment.scope().zip(link) {
        Some((scope, link)) => Some(Scan::open(target, link, scope).await),
        None => None,
    };
    let stopped = || stop.cancelled().map(|()| Setback::Interrupted);
    let ending = match &mut scan {
        None => Ok(()),
        Some(Err(_)) => Err(Setback::Interrupted),
        Some(Ok(scan)) => {
            scan.write(range, None, |_| {}, stopped).await?.map(|reached| assignment.handle_end(reached))
        }
    };
    drive(target, range.lanes(), |writer, now| writer.poll_finish(ending.is_ok(), now)).await?;
    Ok(ending)
}
