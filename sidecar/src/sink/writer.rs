//! Carries out the [`Action`]s of the machines that write rows.

use std::sync::Arc;

use bq_cdc_bigquery::{Error, ErrorKind, TableRef};
use bq_cdc_core::delivery::{self, Action, Encoded, Encoding, Recovery, Step, Writes};
use bq_cdc_core::failure::{Failure, Pending, Probe, silence};
use bq_cdc_core::layout::{SEQUENCE_NUMBER, SORT_KEYS};
use bq_cdc_core::time::Time;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;

use super::{Appends, Sink, Target, views};
use crate::support::clock::{self, now};
use crate::support::retry::retry;
use crate::support::services::Services;

pub type Writer = delivery::Writer<Appends>;

/// Handing less to another thread would cost more than encoding it.
const INLINE_BYTES: usize = 32 << 10;

/// Runs one of the machine's methods until it has its result.
pub async fn drive<M: Writes<Appends>, T>(
    target: &Target,
    machine: &mut M,
    mut poll: impl FnMut(&mut M, Time) -> Step<T>,
) -> Result<T, Failure> {
    loop {
        match poll(machine, now()) {
            Ok(result) => return Ok(result),
            Err(Pending::Failed(failure)) => return Err(failure),
            Err(Pending::Action(action)) => {
                if let Err(failure) = perform(target, machine.writer(), action).await {
                    return Err(target.sink.explain(failure).await);
                }
            }
        }
    }
}

async fn perform(target: &Target, writer: Option<&mut Writer>, action: Action) -> Result<(), Failure> {
    let (services, table) = (&target.sink.services, &target.sink.table);
    match (action, writer) {
        (Action::Store(ticket), _) => table.until_stored(ticket).await,
        (Action::Reconcile, _) => target.reconcile().await?,
        (Action::RenewEpoch, _) => target.renew_epoch().await?,
        (Action::Retire(streams), _) => {
            table.flush().await;
            let services = Arc::clone(services);
            tokio::spawn(async move {
                join_all(streams.iter().map(|stream| services.client.finalize_stream(stream))).await
            });
        }
        (Action::Await, writer) => next_answer(writer).await?,
        (Action::Plan(schema, upcoming), Some(writer)) => {
            writer.handle_plan(target.plan(&schema, &upcoming).await?)
        }
        (Action::Grow(share), Some(writer)) => writer.handle_growth(share.take_growth().await),
        (Action::Encode(encodings), Some(writer)) => {
            for encoded in join_all(encodings.into_iter().map(|encoding| encode(services, encoding))).await {
                if writer.foresee(&encoded) {
                    target.sink.stored().await;
                }
                views::until_right(&target.sink).await;
                writer.handle_encoded(encoded, now())?;
            }
        }
        (Action::CreateStreams(name, count), Some(writer)) => {
            let streams = join_all((0..count).map(|_| create_stream(services, &name))).await;
            if streams.iter().any(Result::is_ok) {
                target.look_at(&name).await?;
            }
            for stream in streams {
                writer.handle_stream(&name, stream, now())?;
            }
        }
        (Action::Recover(recoveries), Some(writer)) => {
            let counts = join_all(recoveries.iter().map(|recovery| count(&target.sink, recovery))).await;
            let handle = |(recovery, rows)| writer.handle_recovered(recovery, rows);
            let outcomes: Vec<_> = recoveries.iter().zip(counts).map(handle).collect();
            outcomes.into_iter().collect::<Result<(), _>>()?;
        }
        (_, None) => {}
    }
    Ok(())
}

/// Takes in one answer, or the lack of one. It never ends with nothing in flight. Cancel-safe.
pub async fn next_answer(writer: Option<&mut Writer>) -> Result<(), Failure> {
    let Some((deadline, writer)) = writer.and_then(|writer| Some((writer.deadline()?, writer))) else {
        return std::future::pending().await;
    };
    let answer = {
        let answers = writer.connections().map(async |(lane, line)| (lane, line.0.next().await));
        let mut answers: FuturesUnordered<_> = answers.collect();
        tokio::select! {
            biased;
            Some(answer) = answers.next() => Some(answer),
            () = clock::sleep_until(Some(deadline)) => None,
        }
    };
    match answer {
        Some((lane, answer)) => writer.handle_answer(lane, answer, now()),
        None => writer.handle_timeout(now()),
    }
}

async fn encode(services: &Services, encoding: Encoding) -> Encoded {
    let now = clock::postgres_micros();
    match encoding.bytes() < INLINE_BYTES {
        true => encoding.run(now),
        false => services.encoders.run(move || encoding.run(now)).await,
    }
}

async fn create_stream(services: &Services, table: &TableRef) -> Result<String, Error> {
    let _turn = services.stream_creations.admit().await;
    retry(|| services.client.create_stream(table)).await
}

async fn count(sink: &Sink, recovery: &Recovery) -> Result<u64, Error> {
    let services = &sink.services;
    let Some(query) = &recovery.query else {
        return retry(|| services.client.finalize_stream(&recovery.stream)).await;
    };
    let rows = sink.read(query, &[SORT_KEYS, SEQUENCE_NUMBER], services.job_timeout).await?;
    let number = rows.first().and_then(|row| row.first()?.as_ref()?.parse().ok());
    let message = format!("counting the rows of {} gave no number", recovery.stream);
    number.ok_or(Error::new(ErrorKind::Transient, message))
}

pub async fn probe(sink: &Sink, probe: &Probe) -> Result<(), Failure> {
    match repeat(&sink.services, probe).await {
        Err(failure) => Err(sink.explain(Failure { probe: Some(Box::new(probe.clone())), ..failure }).await),
        Ok(()) => Ok(()),
    }
}

async fn repeat(services: &Services, probe: &Probe) -> Result<(), Failure> {
    let Some(append) = &probe.append else {
        return probe.judge(services.client.create_stream(&probe.table).await.map(drop));
    };
    let mut appender = services.client.append(&append.stream, &append.descriptor);
    appender.send(append.offset, append.rows.clone());
    let answer = timeout(services.request_timeout, appender.next()).await;
    probe.judge(answer.unwrap_or_else(|_| Err(silence(&probe.table, services.request_timeout))).flatten())
}
