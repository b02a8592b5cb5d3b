//! The datasets that a session's tables go to.

use std::collections::HashMap;
use std::sync::Arc;

use bq_cdc_bigquery::{Client, Error, ErrorKind};
use bq_cdc_core::failure::Failure;
use bq_cdc_core::time::Time;
use bq_cdc_protocol::intent::Destination;
use bq_cdc_protocol::message::Problem;
use tokio::sync::{Mutex, OnceCell};

use super::listing::Listing;
use crate::support::clock::now;
use crate::support::retry::retry;

pub struct Datasets {
    /// The destination's dataset. If no location is named, a new one is put beside it.
    home: Option<String>,
    by_name: parking_lot::Mutex<HashMap<Destination, Arc<Dataset>>>,
}

pub struct Dataset {
    pub(super) listing: Listing,
    destination: Destination,
    home: Option<String>,
    located: OnceCell<()>,
    creating: Mutex<()>,
    /// The last listing of names, and when it began.
    names: Mutex<Option<(Time, Arc<[String]>)>>,
}

impl Datasets {
    pub fn new(home: Option<&Destination>) -> Self {
        Self { home: home.map(|home| home.dataset.clone()), by_name: parking_lot::Mutex::default() }
    }

    pub fn get(&self, destination: &Destination) -> Arc<Dataset> {
        let new = || Dataset {
            listing: Listing::default(),
            destination: destination.clone(),
            home: self.home.clone().filter(|home| *home != destination.dataset),
            located: OnceCell::new(),
            creating: Mutex::new(()),
            names: Mutex::default(),
        };
        Arc::clone(self.by_name.lock().entry(destination.clone()).or_insert_with(|| Arc::new(new())))
    }
}

impl Dataset {
    /// The names of its objects, from a listing that began after this call. Callers that wait together share one.
    pub async fn list(&self, client: &Client) -> Result<Arc<[String]>, Error> {
        let (asked_at, mut last) = (now(), self.names.lock().await);
        if let Some((_, names)) = last.as_ref().filter(|&&(began, _)| began > asked_at) {
            return Ok(Arc::clone(names));
        }
        let (began, Destination { project, dataset, .. }) = (now(), &self.destination);
        let names =
            retry(|| client.list_tables(project, dataset)).await?.into_iter().map(|(name, _)| name).collect();
        Ok(Arc::clone(&last.insert((began, names)).1))
    }

    /// A user who names a location relies on the data staying there.
    pub(super) async fn check_location(&self, client: &Client) -> Result<(), Failure> {
        let Destination { project, dataset, location: Some(wanted) } = &self.destination else {
            return Ok(());
        };
        let check = async || match retry(|| client.get_dataset(project, dataset)).await? {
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
        if retry(|| client.get_dataset(project, dataset)).await?.is_some() {
            return Ok(());
        }
        let location = match (location, &self.home) {
            (None, Some(home)) => {
                retry(|| client.get_dataset(project, home)).await?.map(|home| home.location)
            }
            (named, _) => named.clone(),
        };
        match retry(|| client.insert_dataset(project, dataset, location.as_deref())).await {
            Err(error) if error.kind != ErrorKind::AlreadyExists => Err(error.into()),
            _ => Ok(()),
        }
    }
}
