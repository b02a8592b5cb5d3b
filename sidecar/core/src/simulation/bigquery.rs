//! A model of BigQuery: objects with labels and etags, committed streams, and a network on which requests can
//! outlive their senders. It notes who writes, and reads rows by their protobuf alone.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use bq_cdc_bigquery_types::{Error, ErrorKind, Table as Object, TableRef};
use bytes::Bytes;
use prost::Message;

use super::runtime::{Runtime, pause};
use crate::delivery::{Connection, Transport};
use crate::encode::Plan;

#[derive(Message)]
struct ProtoRows {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    rows: Vec<Bytes>,
}

#[derive(Clone, Message)]
pub struct HistoryRow {
    #[prost(int64, tag = "1")]
    pub key: i64,
    #[prost(int64, tag = "2")]
    pub value: i64,
    #[prost(string, tag = "3")]
    pub change: String,
    #[prost(string, repeated, tag = "5")]
    pub sort_keys: Vec<String>,
    #[prost(bool, tag = "8")]
    pub completes_copy: bool,
}

#[derive(Message)]
struct MirrorRow {
    #[prost(int64, tag = "1")]
    key: i64,
    #[prost(int64, tag = "2")]
    value: i64,
    #[prost(string, tag = "6")]
    change: String,
    #[prost(string, tag = "7")]
    sequence_number: String,
}

pub struct Stored {
    pub object: Object,
    /// Tells it from an earlier object of its name.
    serial: u64,
    /// By server, whether that has ever owned it.
    owners: [bool; 2],
    /// Each with the server that wrote it.
    pub history: Vec<(usize, HistoryRow)>,
    /// By key, the highest sequence number and the value that it left.
    pub mirror: BTreeMap<i64, (Vec<u64>, Option<i64>)>,
}

struct Stream {
    table: u64,
    rows: u64,
    is_finalized: bool,
}

pub type Answers = Rc<RefCell<VecDeque<Result<Result<(), Error>, Error>>>>;

struct Request {
    line: Line,
    offset: Option<u64>,
    rows: Bytes,
}

pub struct BigQuery {
    runtime: Rc<Runtime>,
    /// By dataset and name.
    pub objects: RefCell<BTreeMap<(String, String), Stored>>,
    streams: RefCell<Vec<Stream>>,
    network: RefCell<Vec<Request>>,
    serial: Cell<u64>,
    /// Appends to the table of this dataset and name get no answer.
    pub hanging: Cell<Option<(&'static str, &'static str)>>,
    /// By server, whether a user has told it to take over.
    pub may_take_over: [Cell<bool>; 2],
    /// The first rule that was broken.
    pub violation: RefCell<Option<String>>,
}

fn key(name: &TableRef) -> (String, String) {
    (name.dataset.clone(), name.table.clone())
}

fn error(kind: ErrorKind) -> Error {
    Error::new(kind, "from the model")
}

impl BigQuery {
    pub fn new(runtime: &Rc<Runtime>) -> Rc<Self> {
        Rc::new(Self {
            runtime: Rc::clone(runtime),
            objects: RefCell::default(),
            streams: RefCell::default(),
            network: RefCell::default(),
            serial: Cell::new(0),
            hanging: Cell::new(None),
            may_take_over: Default::default(),
            violation: RefCell::default(),
        })
    }

    fn next_serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }

    pub fn is_quiet(&self) -> bool {
        self.network.borrow().is_empty()
    }

    pub fn forget_requests(&self) {
        self.network.take();
    }

    /// A server that has just been replaced may not know it yet. One that never owned the object has no excuse.
    fn check_writer(&self, server: usize, stored: &Stored, name: &TableRef) {
        self.runtime
            .trace(format_args!("server {server} writes to {name}, labelled {:?}", stored.object.labels));
        if !stored.owners[server] {
            self.violation
                .borrow_mut()
                .get_or_insert(format!("server {server} wrote to {name}, which it does not own"));
        }
    }

    /// The oldest request of some connection arrives. In a storm, one whose sender is gone takes long.
    pub fn serve(&self) {
        let mut network = self.network.borrow_mut();
        let Some(chosen) = (!network.is_empty()).then(|| &network[self.runtime.below(network.len())].line)
        else {
            return;
        };
        let TableRef { dataset, table, .. } = &chosen.table;
        if self.hanging.get().is_some_and(|(held, name)| dataset == held && table.starts_with(name)) {
            return;
        }
        let is_its = |request: &&Request| Rc::ptr_eq(&request.line.answers, &chosen.answers);
        let is_orphaned = network.iter().filter(is_its).count() == Rc::strong_count(&chosen.answers);
        if is_orphaned && self.runtime.is_faulty.get() && !self.runtime.one_in(30) {
            return;
        }
        let place = network.iter().position(|request| is_its(&request));
        let request = network.remove(place.expect("it was just chosen"));
        let answer = match self.runtime.strikes("appends refused", 25) {
            true => Err(error(if self.runtime.one_in(2) { ErrorKind::Quota } else { ErrorKind::Denied })),
            false => self.append(&request),
        };
        let is_lost = self.runtime.strikes("answers lost", 20);
        request.line.answers.borrow_mut().push_back(if is_lost {
            Err(error(ErrorKind::Transient))
        } else {
            Ok(answer)
        });
    }

    fn append(&self, Request { line, offset, rows }: &Request) -> Result<(), Error> {
        let (mut objects, mut streams) = (self.objects.borrow_mut(), self.streams.borrow_mut());
        let stored = objects.get_mut(&key(&line.table)).ok_or(error(ErrorKind::NotFound))?;
        let rows = ProtoRows::decode(rows.clone()).expect("rows").rows;
        let Some(stream) = line.stream.map(|number| &mut streams[number]) else {
            self.check_writer(line.server, stored, &line.table);
            for row in rows.into_iter().map(|row| MirrorRow::decode(row).expect("a mirror's row")) {
                let sequence = row
                    .sequence_number
                    .split('/')
                    .map(|part| u64::from_str_radix(part, 16).expect("hex"))
                    .collect();
                let known = stored.mirror.entry(row.key).or_default();
                if sequence >= known.0 {
                    *known = (sequence, (row.change == "UPSERT").then_some(row.value));
                }
            }
            return Ok(());
        };
        match offset.expect("a committed stream has offsets").cmp(&stream.rows) {
            _ if stream.table != stored.serial => return Err(error(ErrorKind::NotFound)),
            _ if stream.is_finalized => {
                self.runtime.count("late appends shut out");
                return Err(error(ErrorKind::StreamFinalized));
            }
            std::cmp::Ordering::Less => return Err(error(ErrorKind::OffsetTaken)),
            std::cmp::Ordering::Greater => return Err(error(ErrorKind::OffsetAhead)),
            std::cmp::Ordering::Equal => stream.rows += rows.len() as u64,
        }
        self.check_writer(line.server, stored, &line.table);
        stored.history.extend(
            rows.into_iter().map(|row| (line.server, HistoryRow::decode(row).expect("a history's row"))),
        );
        Ok(())
    }
}

/// One server's way to BigQuery.
#[derive(Clone)]
pub struct Client {
    pub bigquery: Rc<BigQuery>,
    pub server: usize,
}

impl Client {
    /// A call can fail before or after it has taken effect.
    async fn call<T>(&self, effect: impl FnOnce(&BigQuery) -> Result<T, Error>) -> Result<T, Error> {
        let runtime = &self.bigquery.runtime;
        pause().await;
        if runtime.strikes("calls that failed", 120) {
            return Err(error(ErrorKind::Transient));
        }
        let answer = effect(&self.bigquery);
        pause().await;
        if runtime.strikes("calls without an answer", 120) {
            Err(error(ErrorKind::Transient))
        } else {
            answer
        }
    }

    pub async fn get(&self, name: &TableRef) -> Result<Option<Object>, Error> {
        self.call(|bigquery| {
            Ok(bigquery.objects.borrow().get(&key(name)).map(|stored| stored.object.clone()))
        })
        .await
    }

    pub async fn list(&self, dataset: &str) -> Result<Vec<String>, Error> {
        let names = |bigquery: &BigQuery| {
            Ok(bigquery
                .objects
                .borrow()
                .keys()
                .filter(|name| name.0 == dataset)
                .map(|name| name.1.clone())
                .collect())
        };
        self.call(names).await
    }

    pub async fn insert(&self, name: &TableRef, object: &Object) -> Result<(), Error> {
        self.call(|bigquery| {
            let (mut objects, serial) = (bigquery.objects.borrow_mut(), bigquery.next_serial());
            if objects.contains_key(&key(name)) {
                return Err(error(ErrorKind::AlreadyExists));
            }
            let (object, owners) = (
                Object { etag: Some(serial.to_string()), ..object.clone() },
                [0, 1].map(|it| it == self.server),
            );
            bigquery.runtime.trace(format_args!("server {} creates {name}", self.server));
            objects.insert(
                key(name),
                Stored { object, serial, owners, history: Vec::new(), mirror: BTreeMap::new() },
            );
            Ok(())
        })
        .await
    }

    pub async fn patch(&self, name: &TableRef, patch: &Object) -> Result<(), Error> {
        self.call(|bigquery| {
            let mut objects = bigquery.objects.borrow_mut();
            let stored = objects.get_mut(&key(name)).ok_or(error(ErrorKind::NotFound))?;
            if patch.etag != stored.object.etag {
                return Err(error(ErrorKind::Stale));
            }
            if patch.labels.get("bq_cdc_owner") != stored.object.labels.get("bq_cdc_owner") {
                bigquery.runtime.count("objects taken over");
                stored.owners[self.server] |= bigquery.may_take_over[self.server].get();
            }
            bigquery.check_writer(self.server, stored, name);
            let object = &mut stored.object;
            (object.etag, object.labels) = (Some(bigquery.next_serial().to_string()), patch.labels.clone());
            object.view = patch.view.clone().or(object.view.take());
            if !patch.fields.is_empty() {
                object.fields.clone_from(&patch.fields);
            }
            Ok(())
        })
        .await
    }

    pub async fn delete(&self, name: &TableRef) -> Result<(), Error> {
        self.call(|bigquery| {
            if let Some(stored) = bigquery.objects.borrow_mut().remove(&key(name)) {
                bigquery.runtime.count("objects deleted");
                bigquery.check_writer(self.server, &stored, name);
            }
            Ok(())
        })
        .await
    }

    pub async fn create_stream(&self, name: &TableRef) -> Result<String, Error> {
        self.call(|bigquery| {
            let table = bigquery.objects.borrow().get(&key(name)).ok_or(error(ErrorKind::NotFound))?.serial;
            let mut streams = bigquery.streams.borrow_mut();
            streams.push(Stream { table, rows: 0, is_finalized: false });
            Ok((streams.len() - 1).to_string())
        })
        .await
    }

    pub async fn finalize(&self, stream: &str) -> Result<u64, Error> {
        self.call(|bigquery| {
            let stream = &mut bigquery.streams.borrow_mut()[stream.parse::<usize>().expect("a stream")];
            stream.is_finalized = true;
            Ok(stream.rows)
        })
        .await
    }

    pub fn open(&self, table: &TableRef, stream: Option<&str>) -> Line {
        let stream = stream.and_then(|name| name.parse().ok());
        Line {
            bigquery: Rc::clone(&self.bigquery),
            server: self.server,
            table: table.clone(),
            stream,
            answers: Answers::default(),
        }
    }
}

#[derive(Clone)]
pub struct Line {
    bigquery: Rc<BigQuery>,
    server: usize,
    table: TableRef,
    /// `None` for the default stream.
    stream: Option<usize>,
    pub answers: Answers,
}

impl Transport for Client {
    type Connection = Line;

    fn connect(&self, plan: &Plan, stream: Option<&str>) -> Line {
        self.open(&plan.table, stream)
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(if self.bigquery.hanging.get().is_some() { 3600 } else { 2 })
    }

    fn max_idle(&self) -> Duration {
        Duration::from_secs(5)
    }

    fn observe(&self, _: Result<Duration, &ErrorKind>) {}
}

impl Connection for Line {
    fn is_shared(&self) -> bool {
        false
    }

    fn is_warm(&self) -> bool {
        true
    }

    fn send(&mut self, offset: Option<u64>, rows: Bytes) {
        self.bigquery.network.borrow_mut().push(Request { line: self.clone(), offset, rows });
    }
}
