//! The conversation with a copier for one job of a copy.

use bq_cdc_core::failure::Failure;
use bq_cdc_core::scan::{Assignment, Ending, RangeCopy};
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::{FromCopier, Order};
use tokio_util::sync::CancellationToken;

use super::intake::Intake;
use crate::sink::writer::drive;
use crate::sink::{Appends, Target};
use crate::support::clock::now;
use crate::support::link::{Link, LinkError};

fn ending_of(error: LinkError) -> Ending {
    match error {
        LinkError::Closed | LinkError::Frame(FrameError::Truncated) => Ending::Interrupted,
        LinkError::Frame(error) => Ending::Failed(Failure::from(error).problem),
    }
}

pub async fn ask(link: &mut Link, order: &Order) -> Result<FromCopier, Ending> {
    link.send(order).await.map_err(ending_of)?;
    Ok(link.receive().await.map_err(ending_of)?.0)
}

/// `stop` is cancelled when the job should stop cleanly.
pub async fn run(
    target: &Target,
    assignment: &Assignment,
    link: &mut Link,
    stop: &CancellationToken,
) -> Result<Ending, Failure> {
    let Some(mut range) = assignment.open(&target.streams, now())? else {
        let Some(order) = assignment.order() else { return Ok(Ending::Done) };
        return Ok(tokio::select! {
            answer = ask(link, &order) => answer.map_or_else(|ending| ending, |last| assignment.handle_end(last)),
            () = stop.cancelled() => Ending::Interrupted,
        });
    };
    drive(target, &mut range, RangeCopy::poll_open).await?;
    let mut intake = Intake::new(target);
    let ending = match assignment.order() {
        Some(order) => match link.send(&order).await {
            Ok(()) => read(target, assignment, &mut range, &mut intake, link, stop).await?,
            Err(error) => ending_of(error),
        },
        None => Ending::Done,
    };
    intake.send(&mut range.writer).await?;
    let is_done = matches!(ending, Ending::Done);
    drive(target, &mut range.writer, |writer, now| writer.poll_finish(is_done, now)).await?;
    Ok(ending)
}

async fn read(
    target: &Target,
    assignment: &Assignment,
    range: &mut RangeCopy<Appends>,
    intake: &mut Intake<'_, FromCopier>,
    link: &mut Link,
    stop: &CancellationToken,
) -> Result<Ending, Failure> {
    loop {
        match intake.next(link, &mut range.writer, || stop.cancelled()).await? {
            Some(Ok((FromCopier::Rows, entries))) => range.receive(entries),
            Some(Ok((last, _))) => return Ok(assignment.handle_end(last)),
            Some(Err(error)) => return Ok(ending_of(error)),
            None => return Ok(Ending::Interrupted),
        }
        if let Err(reason) = drive(target, range, RangeCopy::poll_read).await? {
            return Ok(Ending::Void(reason));
        }
    }
}
