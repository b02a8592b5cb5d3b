//! Has the user's session read the source.

use std::sync::Arc;

use bq_cdc_core::scan::{Part, Setback};
use bq_cdc_core::verify::digest::Digester;
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::rows::{Entry, Reader};
use bq_cdc_protocol::scan::{self, Began, Predecessor, Scope};
use bq_cdc_protocol::schema::Schema;
use bq_cdc_protocol::verify::Order;

use super::call::Stop;
use crate::sink::Sink;
use crate::support::link::{Link, LinkError};
use crate::table;

impl From<Setback> for Stop {
    fn from(setback: Setback) -> Self {
        match setback {
            Setback::Void(reason) => Stop::Again(reason),
            Setback::Failed(problem) => Stop::Failed(problem),
            // The session waits for locks by itself.
            Setback::Interrupted | Setback::Busy(_) => Stop::Link(LinkError::Closed),
        }
    }
}

pub async fn begin(link: &mut Link) -> Result<Began, Stop> {
    Ok(table::scan::begin(link, &Order::Scan(scan::Order::Begin(Predecessor::default()))).await?)
}

/// Gives `take` what `read` makes of each of the snapshot's rows. `read` runs on an encoder thread.
pub async fn rows<T: Send + 'static>(
    sink: &Sink,
    link: &mut Link,
    schema: &Schema,
    read: impl Fn(&mut Digester, &[u8]) -> Result<T, FrameError> + Send + Sync + 'static,
    mut take: impl FnMut(T),
) -> Result<(), Stop> {
    let shared = Arc::new((schema.clone(), read));
    link.send(&Order::Scan(scan::Order::Read(Scope::Everything))).await?;
    while let Part::Rows(entries) = table::scan::next_part(link).await? {
        let shared = Arc::clone(&shared);
        let work = move || {
            let (schema, read) = &*shared;
            let (mut digester, mut reader, mut results) =
                (Digester::new(schema), Reader(&entries), Vec::new());
            while let Some(entry) = reader.entry()? {
                if let Entry::Row { new, .. } = entry {
                    results.push(read(&mut digester, new)?);
                }
            }
            Ok::<_, FrameError>(results)
        };
        sink.services.encoders.run(work).await?.into_iter().for_each(&mut take);
    }
    Ok(())
}
