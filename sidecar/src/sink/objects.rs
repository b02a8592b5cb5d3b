//! Makes the calls that [`Objects`] asks for.

use bq_cdc_core::failure::{Failure, Pending};
use bq_cdc_core::objects::{Call, Objects, Step};
use bq_cdc_protocol::intent::Destination;

use super::Sink;
use crate::support::retry::retry;

/// Runs one of the machine's methods until it has its result.
pub async fn drive<T>(
    sink: &Sink,
    objects: &mut Objects,
    mut poll: impl FnMut(&mut Objects) -> Step<T>,
) -> Result<T, Failure> {
    let (client, Destination { project, dataset, .. }) = (&sink.services.client, &sink.table.destination);
    loop {
        let call = match poll(objects) {
            Ok(result) => return Ok(result),
            Err(Pending::Failed(failure)) => return Err(failure),
            Err(Pending::Action(call)) => call,
        };
        match &call {
            Call::Store(ticket) => sink.table.until_stored(*ticket).await,
            Call::Get(name) => objects.handle_read(name.clone(), retry(|| client.get_table(name)).await?),
            Call::Insert(name, object) => {
                objects.handle_written(
                    &call,
                    sink.update(&name.table, || client.insert_table(name, object)).await,
                )?;
            }
            Call::Patch(name, patch) => {
                objects.handle_written(
                    &call,
                    sink.update(&name.table, || client.patch_table(name, patch)).await,
                )?;
            }
            Call::Delete(name) => {
                retry(|| client.delete_table(name)).await?;
                objects.handle_read(name.clone(), None);
            }
            Call::CreateDataset => sink.dataset.create(client).await?,
            Call::GetDataset => objects.handle_dataset(retry(|| client.get_dataset(project, dataset)).await?),
            Call::GetPolicies(name) => {
                objects.handle_policies(name, retry(|| client.row_policies(name)).await?)
            }
            Call::GetGrants(name) => objects.handle_grants(name, retry(|| client.get_grants(name)).await?),
            Call::PutPolicy(name, policy) => {
                objects.handle_written(&call, retry(|| client.put_row_policy(name, policy)).await)?;
            }
            Call::DeletePolicy(name, id) => {
                objects.handle_written(&call, retry(|| client.delete_row_policy(name, id)).await)?;
            }
            Call::SetGrants(name, grants) => {
                objects.handle_written(&call, retry(|| client.set_grants(name, grants)).await)?;
            }
        }
    }
}
