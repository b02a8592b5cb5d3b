//! Has the user's session read the source.

use std::sync::Arc;

use bq_cdc_core::verify::digest::Digester;
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::rows::{Entry, Reader};
use bq_cdc_protocol::schema::Schema;
use bq_cdc_protocol::verify::{Began, FromSource, Order};

use super::call::Stop;
use crate::sink::Sink;
use crate::support::link::Link;

const OUT_OF_TURN: FrameError = FrameError::Malformed("the answer is not to what was asked");

pub async fn begin(link: &mut Link) -> Result<Began, Stop> {
    link.send(&Order::Begin).await?;
    match link.receive().await?.0 {
        FromSource::Began(began) => Ok(*began),
        _ => Err(OUT_OF_TURN.into()),
    }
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
    link.send(&Order::Scan).await?;
    loop {
        let (entries, shared) = match link.receive().await? {
            (FromSource::Rows, entries) => (entries, Arc::clone(&shared)),
            (FromSource::Scanned, _) => return Ok(()),
            (FromSource::Void(reason), _) => return Err(Stop::Again(reason)),
            (FromSource::Began(_), _) => return Err(OUT_OF_TURN.into()),
        };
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
}
