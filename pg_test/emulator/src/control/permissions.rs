//! The caller's permissions: all of them, but for those that a test has denied.

use parking_lot::Mutex;
use serde::Deserialize;

use crate::error::{ApiError, ApiResult, require};

const KNOWN: [&str; 22] = [
    "bigquery.datasets.create",
    "bigquery.datasets.delete",
    "bigquery.datasets.get",
    "bigquery.datasets.update",
    "bigquery.jobs.create",
    "bigquery.jobs.list",
    "bigquery.jobs.listAll",
    "bigquery.routines.create",
    "bigquery.routines.delete",
    "bigquery.routines.get",
    "bigquery.routines.list",
    "bigquery.routines.update",
    "bigquery.tables.create",
    "bigquery.tables.delete",
    "bigquery.tables.export",
    "bigquery.tables.get",
    "bigquery.tables.getData",
    "bigquery.tables.getIamPolicy",
    "bigquery.tables.list",
    "bigquery.tables.setIamPolicy",
    "bigquery.tables.update",
    "bigquery.tables.updateData",
];

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Denial {
    denied: Vec<String>,
    /// Where they are denied, if not everywhere.
    dataset: Option<String>,
}

#[derive(Default)]
pub struct Permissions(Mutex<Denial>);

impl Permissions {
    pub fn set(&self, denial: Denial) -> ApiResult<()> {
        denial.denied.iter().try_for_each(|permission| Self::check_name(permission))?;
        *self.0.lock() = denial;
        Ok(())
    }

    pub fn check_name(permission: &str) -> ApiResult<()> {
        require(KNOWN.contains(&permission), || format!("Permission {permission} is not valid."))
    }

    /// The resource is `project`, `project.dataset` or `project.dataset.table`.
    pub fn check(&self, permission: &str, resource: &str) -> ApiResult<()> {
        let denial = self.0.lock();
        let applies = denial.dataset.is_none() || denial.dataset.as_deref() == resource.split('.').nth(1);
        if applies && denial.denied.iter().any(|denied| denied == permission) {
            let message =
                format!("Access Denied: Permission {permission} denied on {resource} (or it may not exist).");
            return Err(ApiError::new(403, "accessDenied", message));
        }
        Ok(())
    }

    /// What a REST method needs. A caller needs nothing to look up or cancel its own jobs.
    pub fn of_method(method: &str) -> Option<String> {
        let needed = match method.split_once('.')? {
            ("jobs", "insert" | "query") => "jobs.create".to_owned(),
            ("jobs", _) | ("datasets", "list") | (_, "testIamPermissions") => return None,
            ("tabledata", _) => "tables.getData".to_owned(),
            (resource, "insert") => format!("{resource}.create"),
            (resource, "patch") => format!("{resource}.update"),
            _ => method.to_owned(),
        };
        Some(format!("bigquery.{needed}"))
    }
}
