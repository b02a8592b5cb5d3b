//! Finds out where a lane stands after a stop that was not clean, and whether writing works again.

use bq_cdc_bigquery::{Client, Descriptor, ErrorKind, TableRef, quote_identifier};
use bq_cdc_protocol::message::{LaneState, Problem};
use bq_cdc_protocol::position::Position;
use bytes::Bytes;
use tokio::time::timeout;

use super::offsets::Lane;
use super::track;
use crate::failure::{Failure, persist};
use crate::layout::{SEQUENCE_NUMBER, SORT_KEYS};
use crate::server::Services;
use crate::table::Table;

/// Which of a history's rows belong to a track.
#[derive(Clone, Copy)]
pub enum Scope {
    /// The changes of this generation and all later ones.
    Changes { first_generation: u64 },
    /// A generation's copied rows from `first` on and before `end`.
    Copy { generation: u64, first: Position, end: Position },
}

impl Scope {
    /// Counts the lane's rows after its watermark.
    fn count(self, table: &TableRef, lane: &LaneState) -> String {
        let key = |index| format!("{}[OFFSET({index})]", quote_identifier(SORT_KEYS));
        let (generation_key, part_key) = (key(0), key(2));
        let after = lane.watermark.map(|watermark| watermark.to_string()).unwrap_or_default();
        let condition = match self {
            Scope::Changes { first_generation } => format!(
                "{generation_key} >= '{first_generation:016x}' AND NOT STARTS_WITH({part_key}, 'copy/') \
                 AND {SEQUENCE_NUMBER} > '{after}'"
            ),
            Scope::Copy { generation, first, end } => format!(
                "{generation_key} = '{generation:016x}' AND {part_key} >= 'copy/{first}' AND {part_key} < 'copy/{end}' \
                 AND {part_key} > 'copy/{after}'"
            ),
        };
        let position = match self {
            Scope::Changes { .. } => SEQUENCE_NUMBER.into(),
            Scope::Copy { .. } => format!("SUBSTR({part_key}, 6)"),
        };
        // IF, because only the track's own rows have a position there.
        let is_in_lane = track::condition(&position, lane);
        format!("SELECT COUNT(*) FROM {} WHERE IF({condition}, {is_in_lane}, FALSE)", table.quoted())
    }
}

/// Closes the lane's stream if it may hold more than the state says, and accounts for the excess.
pub async fn recover<R>(table: &Table, lane: &mut Lane<R>, scope: Scope) -> Result<(), Failure> {
    let Some(stream) = lane.unsettled_stream().map(str::to_owned) else { return Ok(()) };
    let (client, history) = (&table.services().client, table.public_table());
    let counted = match persist(|| client.finalize_stream(&stream)).await {
        Ok(row_count) => lane.handle_finalized(row_count),
        // It has expired, or was finalized before. Neither says that nothing was written.
        Err(error) if is_closed(&error.kind) => false,
        Err(error) => return Err(error.into()),
    };
    if !counted {
        lane.handle_found(ask(client, &history, scope.count(&history, lane.state())).await?);
    }
    let (how, skip) = (if counted { "Finalized" } else { "Asked the table about" }, lane.state().skip);
    table
        .journal
        .log("stream_recovered", format!("{how} {stream}: {skip} rows were stored but not recorded."));
    table.journal.put_lane(lane.state(), Default::default());
    // The count may be impossible to get a second time.
    table.journal.flush().await;
    Ok(())
}

fn is_closed(kind: &ErrorKind) -> bool {
    matches!(
        kind,
        ErrorKind::NotFound | ErrorKind::StreamFinalized | ErrorKind::Invalid | ErrorKind::AlreadyExists
    )
}

async fn ask(client: &Client, table: &TableRef, count: String) -> Result<u64, Failure> {
    let rows = persist(|| client.query(&table.project, &count)).await.map_err(|error| {
        let hint = "A stream could not be finalized, so its rows must be counted. That takes roles/bigquery.jobUser.";
        Problem::new(error, hint)
    })?;
    let number = rows.first().and_then(|row| row.first()?.as_ref()?.parse().ok());
    number.ok_or_else(|| {
        Problem::new(format!("counting the rows of {table} gave no number"), "The sidecar keeps trying.")
            .into()
    })
}

/// A write that failed, to try again on its own.
pub struct Probe {
    pub table: TableRef,
    /// `None` if it was the creation of a stream.
    pub append: Option<Append>,
}

/// Repeating it is safe: it has its offset or its sequence numbers, and recovery comes after it.
pub struct Append {
    pub stream: String,
    pub descriptor: Descriptor,
    pub offset: Option<u64>,
    pub rows: Bytes,
}

impl Probe {
    /// Fails only in ways that recovery and a replay would not mend.
    pub async fn run(&self, services: &Services) -> Result<(), Failure> {
        let Some(append) = &self.append else {
            return Ok(services.client.create_stream(&self.table).await.map(drop)?);
        };
        let mut appender = services.client.append(&append.stream, &append.descriptor);
        appender.send(append.offset, append.rows.clone());
        let answer = timeout(services.request_timeout, appender.next()).await;
        match answer.unwrap_or_else(|_| Err(super::sender::silence(&self.table, services))).flatten() {
            Ok(()) => Ok(()),
            Err(error) => match &error.kind {
                ErrorKind::OffsetTaken | ErrorKind::OffsetAhead | ErrorKind::RowsRefused(_) => Ok(()),
                kind if is_closed(kind) && append.offset.is_some() => Ok(()),
                _ => Err(error.into()),
            },
        }
    }
}
