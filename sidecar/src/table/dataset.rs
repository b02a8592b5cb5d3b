//! The datasets that a session's tables go to.

use std::collections::HashMap;
use std::sync::Arc;

use bq_cdc_bigquery::{Client, ErrorKind, TableRef};
use bq_cdc_protocol::message::{Destination, Problem};
use tokio::sync::{Mutex, OnceCell};

use super::listing::Listing;
use crate::failure::{Failure, persist};

pub struct Dataset {
    pub(super) listing: Listing,
    destination: Destination,
    located: OnceCell<()>,
    creating: Mutex<()>,
    /// The destination's dataset. If no location is named, a new one is put beside it.
    home: String,
    /// Those that tables have in place of this one.
    others: parking_lot::Mutex<HashMap<String, Arc<Dataset>>>,
}

impl Dataset {
    pub fn new(destination: Destination) -> Self {
        let (home, (listing, located, creating, others)) = (destination.dataset.clone(), Default::default());
        Self { listing, destination, located, creating, home, others }
    }

    /// This one, unless a table names another in the same project.
    pub fn or_named(self: &Arc<Self>, name: Option<&str>) -> Arc<Self> {
        let Some(name) = name.filter(|&name| name != self.destination.dataset) else {
            return Arc::clone(self);
        };
        let destination = Destination { dataset: name.into(), ..self.destination.clone() };
        let other = || Arc::new(Self { home: self.home.clone(), ..Self::new(destination) });
        Arc::clone(self.others.lock().entry(name.into()).or_insert_with(other))
    }

    pub fn table(&self, name: &str) -> TableRef {
        TableRef {
            project: self.destination.project.clone(),
            dataset: self.destination.dataset.clone(),
            table: name.into(),
        }
    }

    /// A user who names a location relies on the data staying there.
    pub(super) async fn check_location(&self, client: &Client) -> Result<(), Failure> {
        let Destination { project, dataset, location: Some(wanted) } = &self.destination else {
            return Ok(());
        };
        let check = async || match persist(|| client.get_dataset(project, dataset)).await? {
            Some(found) if !found.location.eq_ignore_ascii_case(wanted) => Err(Failure::from(Problem::new(
                format!("the dataset {project}.{dataset} is in {}, not in {wanted}", found.location),
                "Call bq_cdc.set_destination with that location, or with another dataset.",
            ))),
            _ => Ok(()),
        };
        self.located.get_or_try_init(check).await.copied()
    }

    pub(super) async fn create(&self, client: &Client) -> Result<(), Failure> {
        let (_alone, Destination { project, dataset, location }) =
            (self.creating.lock().await, &self.destination);
        if persist(|| client.get_dataset(project, dataset)).await?.is_some() {
            return Ok(());
        }
        let location = match location {
            None if *dataset != self.home => {
                persist(|| client.get_dataset(project, &self.home)).await?.map(|home| home.location)
            }
            named => named.clone(),
        };
        match persist(|| client.insert_dataset(project, dataset, location.as_deref())).await {
            Err(error) if error.kind != ErrorKind::AlreadyExists => Err(error.into()),
            _ => Ok(()),
        }
    }
}
