//! Creating, changing and dropping datasets and tables, within BigQuery's rate limits.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value as Json, json};

use super::defaults;
use super::rates::Rates;
use super::routine::Routine;
use super::rows::Rows;
use super::table::Table;
use crate::control::Micros;
use crate::definition::{Definition, check_labels};
use crate::error::{ApiError, ApiResult, parse, require};
use crate::names::{self, TableId};

pub struct Dataset {
    pub resource: Json,
    pub location: String,
    pub tables: BTreeMap<String, Arc<Table>>,
    pub routines: BTreeMap<String, Arc<Routine>>,
}

/// A `patch` or an `update`.
pub struct Edit<'a> {
    pub body: &'a Json,
    pub replace: bool,
    pub if_match: Option<&'a str>,
}

impl Edit<'_> {
    pub fn check_etag(&self, etag: &str) -> ApiResult<()> {
        if self.if_match.is_some_and(|wanted| wanted != "*" && wanted.trim_matches('"') != etag) {
            return Err(ApiError::new(412, "conditionNotMet", "Precondition check failed."));
        }
        Ok(())
    }

    /// A patch replaces each field that it names, except that labels are merged and null removes one.
    fn apply(&self, mut resource: Json, etag: &str) -> ApiResult<Json> {
        self.check_etag(etag)?;
        if self.replace {
            return Ok(self.body.clone());
        }
        for (key, value) in self.body.as_object().into_iter().flatten() {
            match value {
                Json::Object(changes) if key == "labels" => {
                    let mut labels = resource[key].as_object().cloned().unwrap_or_default();
                    labels.extend(changes.clone());
                    labels.retain(|_, value| !value.is_null());
                    resource[key] = labels.into();
                }
                _ => resource[key] = value.clone(),
            }
        }
        Ok(resource)
    }
}

impl Rates {
    fn admit_table(&mut self, id: &TableId, definition: &Definition, now: Micros) -> ApiResult<()> {
        let most = if definition.is_partitioned() { 50 } else { 5 };
        self.admit("table update operations", format!("table {id}"), most, 10, now)
    }

    fn admit_dataset(&mut self, project: &str, name: &str, now: Micros) -> ApiResult<()> {
        self.admit("dataset metadata update operations", format!("dataset {project}:{name}"), 5, 10, now)
    }
}

#[derive(Default)]
pub struct Catalog {
    datasets: BTreeMap<(String, String), Dataset>,
    used_names: HashSet<TableId>,
    rates: Rates,
    /// Some table has had an expiry, so [`Self::expire`] may have work.
    pub has_expiry: bool,
}

fn dataset_resource(project: &str, name: &str, location: &str, body: &Json, now: Micros) -> ApiResult<Json> {
    check_labels(body)?;
    let mut resource = body.clone();
    resource["kind"] = json!("bigquery#dataset");
    resource["id"] = json!(format!("{project}:{name}"));
    resource["datasetReference"] = json!({"projectId": project, "datasetId": name});
    resource["location"] = json!(location);
    resource["etag"] = json!(format!("{now:x}"));
    resource["creationTime"] = json!((now / 1000).to_string());
    resource["lastModifiedTime"] = json!((now / 1000).to_string());
    Ok(resource)
}

impl Catalog {
    pub fn dataset(&self, project: &str, name: &str) -> ApiResult<&Dataset> {
        let found = self.datasets.get(&(project.to_owned(), name.to_owned()));
        found.ok_or_else(|| ApiError::not_found(format!("Dataset {project}:{name}")))
    }

    fn dataset_mut(&mut self, project: &str, name: &str) -> ApiResult<&mut Dataset> {
        let found = self.datasets.get_mut(&(project.to_owned(), name.to_owned()));
        found.ok_or_else(|| ApiError::not_found(format!("Dataset {project}:{name}")))
    }

    pub fn datasets(&self, project: &str) -> impl Iterator<Item = &Dataset> {
        self.datasets.iter().filter(move |((owner, _), _)| owner == project).map(|(_, dataset)| dataset)
    }

    pub fn insert_dataset(&mut self, project: &str, name: &str, body: &Json, now: Micros) -> ApiResult<Json> {
        names::check_dataset(name)?;
        if self.dataset(project, name).is_ok() {
            return Err(ApiError::duplicate(format!("Dataset {project}:{name}")));
        }
        let location =
            parse::<Option<&str>>(&body["location"])?.filter(|text| !text.is_empty()).unwrap_or("US");
        let location = if location.len() == 2 { location.to_uppercase() } else { location.to_lowercase() };
        let resource = dataset_resource(project, name, &location, body, now)?;
        self.rates.admit_dataset(project, name, now)?;
        let dataset = Dataset {
            resource: resource.clone(),
            location,
            tables: BTreeMap::new(),
            routines: BTreeMap::new(),
        };
        self.datasets.insert((project.to_owned(), name.to_owned()), dataset);
        Ok(resource)
    }

    pub fn edit_dataset(
        &mut self,
        project: &str,
        name: &str,
        edit: &Edit<'_>,
        now: Micros,
    ) -> ApiResult<Json> {
        let old = self.dataset(project, name)?;
        let body = edit.apply(old.resource.clone(), old.resource["etag"].as_str().unwrap_or_default())?;
        let stays = body["location"].as_str().is_none_or(|new| new.eq_ignore_ascii_case(&old.location));
        require(stays, || "Cannot change the location of a dataset".into())?;
        let mut resource = dataset_resource(project, name, &old.location, &body, now)?;
        resource["creationTime"] = old.resource["creationTime"].clone();
        self.rates.admit_dataset(project, name, now)?;
        self.dataset_mut(project, name)?.resource = resource.clone();
        Ok(resource)
    }

    pub fn delete_dataset(&mut self, project: &str, name: &str, with_contents: bool) -> ApiResult<()> {
        let dataset = self.dataset(project, name)?;
        if dataset.tables.len() + dataset.routines.len() > 0 && !with_contents {
            return Err(ApiError::new(
                400,
                "resourceInUse",
                format!("Dataset {project}:{name} is still in use"),
            ));
        }
        self.datasets.remove(&(project.to_owned(), name.to_owned()));
        Ok(())
    }

    pub fn table(&self, id: &TableId) -> ApiResult<Arc<Table>> {
        let found = self.dataset(&id.project, &id.dataset)?.tables.get(&id.table);
        found.cloned().ok_or_else(|| ApiError::not_found(format!("Table {id}")))
    }

    pub fn tables(&self) -> Vec<Arc<Table>> {
        self.datasets.values().flat_map(|dataset| dataset.tables.values().cloned()).collect()
    }

    /// The limit on the `tables.insert` method. The project stands in for the user.
    pub fn admit_insert(&mut self, project: &str, now: Micros) -> ApiResult<()> {
        self.rates.admit("tables.insert requests", format!("one user in project {project}"), 10, 1, now)
    }

    /// BigQuery has this limit on most methods, and here all have it.
    pub fn admit_request(&mut self, method: &str, token: &str, now: Micros) -> ApiResult<()> {
        self.rates.admit("API requests", format!("{method} by the user of {token}"), 100, 1, now)
    }

    pub fn admit_stream(&mut self, table: &Table, now: Micros) -> ApiResult<()> {
        let what = format!("{} in {}", table.id.project, table.location);
        self.rates.admit("CreateWriteStream requests", what, 10_000, 3600, now)
    }

    pub fn admit_dml(&mut self, id: &TableId, now: Micros) -> ApiResult<()> {
        let admitted = self.rates.admit("DML statements", format!("table {id}"), 25, 10, now);
        admitted.map_err(|error| ApiError::new(400, "jobRateLimitExceeded", error.message))
    }

    pub fn refusals(&self) -> BTreeMap<&'static str, u64> {
        self.rates.refusals.clone()
    }

    pub fn insert_table(&mut self, id: &TableId, body: &Json, now: Micros) -> ApiResult<Arc<Table>> {
        self.put_table(id, self.define(id, body, now)?, Vec::new(), false, now)
    }

    /// A new table's definition, with what it takes from its dataset.
    pub fn define(&self, id: &TableId, body: &Json, now: Micros) -> ApiResult<Definition> {
        let (dataset, mut body) = (&self.dataset(&id.project, &id.dataset)?.resource, body.clone());
        defaults::inherit_collation(&mut body, dataset);
        defaults::inherit_expiry(&mut body, dataset, now);
        Definition::new(&body, None)
    }

    /// The definition of a table that is renamed, if that brings it under its dataset's expiry again.
    pub fn redefine(&self, table: &Table, inherits: bool) -> ApiResult<Definition> {
        let old = table.definition();
        let mut body = old.resource.clone().into();
        if inherits && !old.is_partitioned() {
            let dataset = self.dataset(&table.id.project, &table.id.dataset)?;
            defaults::inherit_expiry(&mut body, &dataset.resource, table.created);
        }
        Definition::new(&body, Some(&old))
    }

    /// Deletes the tables and the partitions whose time is up.
    pub fn expire(&mut self, now: Micros) {
        for dataset in self.datasets.values_mut() {
            dataset.tables.retain(|_, table| defaults::outlives(table, now));
        }
    }

    fn note_expiry(&mut self, definition: &Definition) {
        self.has_expiry |= definition.expires_ms().or(definition.partition_lifetime()).is_some();
    }

    /// Whether some dataset has authorized the view, or all views of its dataset.
    pub fn is_authorized(&self, view: &TableId) -> bool {
        let dataset = json!({"projectId": view.project, "datasetId": view.dataset});
        let table = json!({"projectId": view.project, "datasetId": view.dataset, "tableId": view.table});
        let mut entries =
            self.datasets.values().filter_map(|found| found.resource["access"].as_array()).flatten();
        entries.any(|entry| entry["view"] == table || entry["dataset"]["dataset"] == dataset)
    }

    fn end_authorizations(&mut self, id: &TableId) {
        let routine = json!({"projectId": id.project, "datasetId": id.dataset, "routineId": id.table});
        for dataset in self.datasets.values_mut() {
            if let Some(Json::Array(entries)) = dataset.resource.get_mut("access") {
                entries.retain(|entry| entry["routine"] != routine);
            }
        }
    }

    pub fn put_table(
        &mut self,
        id: &TableId,
        definition: Definition,
        first_rows: Vec<Box<[u8]>>,
        replace: bool,
        now: Micros,
    ) -> ApiResult<Arc<Table>> {
        names::check_table(&id.table)?;
        let location = self.dataset(&id.project, &id.dataset)?.location.clone();
        if !replace && self.table(id).is_ok() {
            return Err(ApiError::duplicate(format!("Table {id}")));
        }
        self.rates.admit_table(id, &definition, now)?;
        self.note_expiry(&definition);
        let mut rows = Rows::default();
        rows.mutate([], first_rows);
        let table = Arc::new(Table {
            id: id.clone(),
            location,
            created: now,
            recreated: !self.used_names.insert(id.clone()),
            history: Mutex::new(vec![(now, Arc::new(definition))]),
            max_staleness: Default::default(),
            merge_due: Default::default(),
            baseline: Default::default(),
            access: Default::default(),
            partitions: Default::default(),
            streamed_rows: Default::default(),
            streams: Default::default(),
            rows: Mutex::new(rows),
        });
        self.dataset_mut(&id.project, &id.dataset)?.tables.insert(id.table.clone(), table.clone());
        Ok(table)
    }

    pub fn edit_table(&mut self, id: &TableId, edit: &Edit<'_>, now: Micros) -> ApiResult<Arc<Table>> {
        let table = self.table(id)?;
        let old = table.definition();
        let new = Definition::new(&edit.apply(old.resource.clone().into(), &table.etag())?, Some(&old))?;
        self.rates.admit_table(id, &new, now)?;
        self.note_expiry(&new);
        table.history.lock().push((now, Arc::new(new)));
        Ok(table)
    }

    pub fn delete_table(&mut self, id: &TableId) -> ApiResult<Arc<Table>> {
        let removed = self.dataset_mut(&id.project, &id.dataset)?.tables.remove(&id.table);
        removed.ok_or_else(|| ApiError::not_found(format!("Table {id}")))
    }

    pub fn routine(&self, id: &TableId) -> ApiResult<Arc<Routine>> {
        let found = self.dataset(&id.project, &id.dataset)?.routines.get(&id.table);
        found.cloned().ok_or_else(|| ApiError::not_found(format!("Routine {id}")))
    }

    pub fn put_routine(
        &mut self,
        id: &TableId,
        mut routine: Routine,
        replace: bool,
    ) -> ApiResult<Arc<Routine>> {
        names::check_routine(&id.table)?;
        if let Ok(old) = self.routine(id) {
            if !replace {
                return Err(ApiError::duplicate(format!("Routine {id}")));
            }
            routine.created = old.created;
        }
        self.rates.admit("routine update operations", format!("routine {id}"), 5, 10, routine.modified)?;
        if replace {
            self.end_authorizations(id);
        }
        let routine = Arc::new(routine);
        self.dataset_mut(&id.project, &id.dataset)?.routines.insert(id.table.clone(), routine.clone());
        Ok(routine)
    }

    pub fn delete_routine(&mut self, id: &TableId) -> ApiResult<()> {
        self.routine(id)?;
        self.dataset_mut(&id.project, &id.dataset)?.routines.remove(&id.table);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::SECOND;

    #[test]
    fn requests_are_counted_by_method_and_user() {
        let mut catalog = Catalog::default();
        let mut admitted = |method, token, now| {
            (0..150).filter(|_| catalog.admit_request(method, token, now).is_ok()).count()
        };
        assert_eq!([admitted("tables.get", "a", 0), admitted("tables.get", "a", SECOND - 1)], [100, 0]);
        assert_eq!([admitted("tables.get", "b", 0), admitted("jobs.get", "a", 0)], [100, 100]);
        assert_eq!(admitted("tables.get", "a", SECOND), 100);
    }

    #[test]
    fn the_table_rate_limit_follows_the_name() {
        let mut catalog = Catalog::default();
        let id = TableId::new("p", "d", "t");
        catalog.insert_dataset("p", "d", &json!({}), 0).unwrap();
        for life in 0..5 {
            assert_eq!(catalog.insert_table(&id, &json!({}), 0).unwrap().recreated, life > 0);
            catalog.delete_table(&id).unwrap();
        }
        let refused = catalog.insert_table(&id, &json!({}), 10 * SECOND - 1).err().unwrap();
        assert_eq!((refused.http, refused.reason.as_str()), (403, "rateLimitExceeded"));
        assert!(catalog.insert_table(&id, &json!({}), 10 * SECOND).is_ok());
    }
}
