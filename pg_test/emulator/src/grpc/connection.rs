//! The transport of one `AppendRows` call: reading, serving and answering as three stages.
//!
//! The reader runs ahead of the rest, so a client's pipelining shows in the statistics and the round trips
//! of a shaped connection overlap. The serving stage outlives the client: a request that has arrived can
//! still be stored after its sender has died, as it can in BigQuery.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::Stream;
use prost::Message;
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tokio::time::Instant;
use tonic::metadata::MetadataMap;
use tonic::{Code, Status, Streaming};

use super::api;
use super::append::{Request, Writer};
use super::routing::{routing, unrouted};
use crate::control::{Effect, Micros, SECOND};
use crate::emulator::Emulator;
use crate::write::{Refusal, RowErrors, StreamName};

pub const MAX_REQUEST_BYTES: usize = 20 << 20;
const IDLE_LIMIT: Micros = 600 * SECOND;
const READ_AHEAD: usize = 4096;

type Answer = Result<api::AppendRowsResponse, Status>;

/// A message and the moment at which the simulated network delivers it.
type Timed<T> = (Instant, T);

/// Lives as long as the client is connected.
struct Presence {
    emulator: Arc<Emulator>,
    identity: Arc<()>,
    unanswered: Arc<AtomicU64>,
}

impl Presence {
    fn new(emulator: Arc<Emulator>) -> Self {
        let mut stats = emulator.stats.lock();
        stats.count("connect");
        stats.open_connections += 1;
        stats.peak_connections = stats.peak_connections.max(stats.open_connections);
        drop(stats);
        Self { emulator, identity: Arc::default(), unanswered: Arc::default() }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        // First free the stream, so that a test which saw the count fall can connect to it again.
        self.identity = Arc::default();
        self.emulator.stats.lock().open_connections -= 1;
    }
}

pub async fn open(
    emulator: Arc<Emulator>,
    request: tonic::Request<Streaming<Request>>,
) -> Result<tonic::Response<impl Stream<Item = Answer>>, Status> {
    let presence = Presence::new(emulator.clone());
    let (metadata, _, mut incoming) = request.into_parts();
    // Returning sends the response headers, and BigQuery may hold those back until it has a request.
    let first = tokio::select! {
        first = receive(&mut incoming) => first,
        () = emulator.clock.sleep_until(emulator.clock.now() + IDLE_LIMIT) => return Err(idle()),
    };
    let first = first.ok_or_else(|| Status::invalid_argument("No request was sent."))??;
    check_routing(&metadata, &first.write_stream)?;
    block_in_place(|| admit(&emulator, &metadata, &first.write_stream))?;

    let (requests, arrivals) = mpsc::channel(READ_AHEAD);
    let (answers, departures) = mpsc::unbounded_channel();
    let writer = Writer::new(emulator.clone(), Arc::downgrade(&presence.identity));
    tokio::spawn(read(emulator.clone(), first, incoming, requests, presence.unanswered.clone()));
    tokio::spawn(serve(emulator, writer, arrivals, answers));
    let answers = futures_util::stream::unfold((departures, presence), |(mut departures, presence)| async {
        let (due, answer): Timed<Answer> = departures.recv().await?;
        wait_until(due).await;
        if answer.is_ok() {
            presence.unanswered.fetch_sub(1, Ordering::Relaxed);
        } else {
            // Lets the answers before it be flushed; tonic would drop those still in its buffer.
            tokio::task::yield_now().await;
        }
        Some((answer, (departures, presence)))
    });
    Ok(tonic::Response::new(answers))
}

/// Counts the connection, which is already among the open ones, against the quota of its table's location.
fn admit(emulator: &Emulator, metadata: &MetadataMap, stream: &str) -> Result<(), Status> {
    let table =
        StreamName::parse(stream).ok().and_then(|name| emulator.catalog.lock().table(&name.table).ok());
    let is_regional = table.is_some_and(|table| !["US", "EU"].contains(&table.location.as_str()));
    let most = emulator.settings().connection_quota.unwrap_or(if is_regional { 5000 } else { 20_000 });
    let mut stats = emulator.stats.lock();
    if stats.open_connections > most {
        stats.refused_connections += 1;
        return Err(Status::resource_exhausted(format!("Exceeds 'Concurrent connections' quota of {most}.")));
    }
    stats.compressed_connections +=
        u64::from(metadata.get("grpc-encoding").is_some_and(|name| name == "gzip"));
    Ok(())
}

fn idle() -> Status {
    Status::aborted("Closing the stream because it has been inactive for 600 seconds.")
}

/// Skips the timer when it can, since that rounds up to a millisecond.
async fn wait_until(due: Instant) {
    if due > Instant::now() {
        tokio::time::sleep_until(due).await;
    }
}

fn check_routing(metadata: &MetadataMap, stream: &str) -> Result<(), Status> {
    StreamName::parse(stream).map_err(|refusal| refusal.status(stream))?;
    let routed = routing(metadata, "write_stream").as_deref() == Some(stream);
    if routed { Ok(()) } else { Err(unrouted("write_stream", stream)) }
}

async fn receive(incoming: &mut Streaming<Request>) -> Option<Result<Request, Status>> {
    let message = incoming.message().await.map_err(|status| match status.code() {
        // These are tonic's codes for a message over the limit, before and after decompression.
        Code::OutOfRange | Code::ResourceExhausted => Status::invalid_argument(format!(
            "The request is larger than the limit of {MAX_REQUEST_BYTES} bytes."
        )),
        _ => status,
    });
    message.transpose()
}

async fn read(
    emulator: Arc<Emulator>,
    first: Request,
    mut incoming: Streaming<Request>,
    requests: mpsc::Sender<Timed<Result<Request, Status>>>,
    unanswered: Arc<AtomicU64>,
) {
    let mut next = Some(Ok(first));
    let mut arrival = Instant::now();
    while let Some(request) = next {
        arrival = arrival.max(Instant::now());
        if let Ok(request) = &request {
            if let Some(rate) = emulator.settings().connection_mb_per_s.filter(|rate| *rate > 0.0) {
                arrival +=
                    Duration::from_secs_f64((request.encoded_len() as f64 / (rate * 1e6)).min(86_400.0));
            }
            let waiting = unanswered.fetch_add(1, Ordering::Relaxed) + 1;
            let mut stats = emulator.stats.lock();
            stats.count("append");
            stats.peak_unanswered_requests = stats.peak_unanswered_requests.max(waiting);
        }
        if requests.send((arrival, request)).await.is_err() {
            return;
        }
        next = tokio::select! {
            next = receive(&mut incoming) => next,
            () = requests.closed() => None,
        };
    }
}

async fn serve(
    emulator: Arc<Emulator>,
    mut writer: Writer,
    mut arrivals: mpsc::Receiver<Timed<Result<Request, Status>>>,
    answers: mpsc::UnboundedSender<Timed<Answer>>,
) {
    wait_until(Instant::now() + Duration::from_millis(emulator.settings().first_answer_ms.into())).await;
    let mut last_active = emulator.clock.now();
    loop {
        let (arrival, request) = tokio::select! {
            biased;
            () = emulator.clock.sleep_until(last_active + IDLE_LIMIT) => (Instant::now(), Err(idle())),
            next = arrivals.recv() => match next {
                Some(next) => next,
                None => return,
            },
        };
        wait_until(arrival).await;
        let answer = match request {
            Ok(request) => answer(&emulator, &mut writer, &request).await,
            Err(status) => Err(status),
        };
        last_active = emulator.clock.now();
        let ends = answer.is_err();
        let due = Instant::now() + Duration::from_millis(emulator.settings().round_trip_ms.into());
        let _ = answers.send((due, answer));
        if ends {
            return;
        }
    }
}

async fn answer(emulator: &Emulator, writer: &mut Writer, request: &Request) -> Answer {
    let table = block_in_place(|| writer.direct(request))?;
    let fired = emulator.faults.fire("append", &table, |text| !request.rows_containing(text).is_empty());
    let mut append = |refused: RowErrors| block_in_place(|| writer.append(request, refused));
    let Some(mut fired) = fired else { return append(Vec::new()) };
    match &fired.effect {
        Effect::Error(failure) => Err(failure.status()),
        Effect::InBand(failure) => {
            let status = failure.status();
            Ok(writer.refuse(&Refusal::plain(status.code(), status.message())))
        }
        Effect::LoseAck(failure) => append(Vec::new()).and(Err(failure.status())),
        Effect::Hang {} => {
            fired.until_cleared().await;
            append(Vec::new())
        }
        Effect::StoreAndHang {} => {
            let answer = append(Vec::new());
            fired.until_cleared().await;
            answer
        }
        Effect::Delay { .. } => append(Vec::new()),
        Effect::RefuseRows { containing, message } => {
            let message = message.as_deref().unwrap_or("Injected fault");
            append(request.rows_containing(containing).into_iter().map(|row| (row, message.into())).collect())
        }
    }
}
