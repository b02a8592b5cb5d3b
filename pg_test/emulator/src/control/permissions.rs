//! What a caller may do: everything, unless a test has denied it or has given the service account roles.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde::Deserialize;

use super::tokens::SERVICE_ACCOUNT;
use crate::error::{ApiError, ApiResult, require};

const JOB_USER: &[&str] = &["bigquery.jobs.create"];
const DATA_EDITOR: &[&str] = &[
    "bigquery.datasets.create",
    "bigquery.datasets.get",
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
    "bigquery.tables.update",
    "bigquery.tables.updateData",
];
/// What it has beyond [`DATA_EDITOR`].
const DATA_OWNER: &[&str] = &[
    "bigquery.datasets.delete",
    "bigquery.datasets.update",
    "bigquery.rowAccessPolicies.create",
    "bigquery.rowAccessPolicies.delete",
    "bigquery.rowAccessPolicies.getIamPolicy",
    "bigquery.rowAccessPolicies.list",
    "bigquery.rowAccessPolicies.setIamPolicy",
    "bigquery.rowAccessPolicies.update",
    "bigquery.tables.setCategory",
    "bigquery.tables.setIamPolicy",
];
const RESOURCE_VIEWER: &[&str] = &["bigquery.jobs.list", "bigquery.jobs.listAll"];
const CATALOG_VIEWER: &[&str] = &["datacatalog.taxonomies.get"];
const OWNER: &str = "roles/bigquery.dataOwner";

/// A role may stand here twice.
const ROLES: [(&str, &[&str]); 6] = [
    ("roles/bigquery.jobUser", JOB_USER),
    ("roles/bigquery.dataEditor", DATA_EDITOR),
    (OWNER, DATA_EDITOR),
    (OWNER, DATA_OWNER),
    ("roles/bigquery.resourceViewer", RESOURCE_VIEWER),
    ("roles/datacatalog.viewer", CATALOG_VIEWER),
];

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Denial {
    denied: Vec<String>,
    /// Where they are denied, if not everywhere.
    dataset: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub role: String,
    /// Otherwise it is on the project.
    pub dataset: Option<String>,
}

/// Who reads the columns that have one policy tag.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TagAccess {
    tag: String,
    #[serde(default)]
    fine_grained_readers: Vec<String>,
    #[serde(default)]
    masked_readers: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sight {
    Clear,
    Masked,
    Denied,
}

#[derive(Default)]
pub struct Permissions {
    denial: Mutex<Denial>,
    /// The service account's. `None` stands for all.
    roles: Mutex<Option<Vec<Grant>>>,
    tags: Mutex<HashMap<String, TagAccess>>,
}

impl Grant {
    fn check(&self) -> ApiResult<()> {
        require(ROLES.iter().any(|(role, _)| *role == self.role), || {
            format!("Role {} is not valid.", self.role)
        })
    }

    fn gives(&self, permission: &str, dataset: Option<&str>) -> bool {
        ROLES.iter().any(|(role, has)| *role == self.role && has.contains(&permission))
            && (self.dataset.is_none()
                || self.dataset.as_deref() == dataset && permission != "bigquery.datasets.create")
    }
}

impl Permissions {
    pub fn set(&self, denial: Denial) -> ApiResult<()> {
        denial.denied.iter().try_for_each(|permission| Self::check_name(permission))?;
        *self.denial.lock() = denial;
        Ok(())
    }

    pub fn set_roles(&self, grants: Option<Vec<Grant>>) -> ApiResult<()> {
        grants.iter().flatten().try_for_each(Grant::check)?;
        *self.roles.lock() = grants;
        Ok(())
    }

    /// Only the service account's roles are kept, since everyone else has all.
    pub fn grant(&self, member: &str, grant: Grant) -> ApiResult<()> {
        grant.check()?;
        if let Some(roles) = self.roles.lock().as_mut().filter(|_| member == SERVICE_ACCOUNT) {
            roles.push(grant);
        }
        Ok(())
    }

    /// Whoever creates a dataset owns it.
    pub fn note_creator(&self, member: &str, dataset: &str) -> ApiResult<()> {
        self.grant(member, Grant { role: OWNER.into(), dataset: Some(dataset.into()) })
    }

    pub fn set_tag(&self, access: TagAccess) {
        self.tags.lock().insert(access.tag.clone(), access);
    }

    pub fn sight(&self, member: &str, tags: &[String]) -> Sight {
        let Some(tag) = tags.first() else { return Sight::Clear };
        match self.tags.lock().get(tag) {
            Some(access) if is_among(member, &access.fine_grained_readers) => Sight::Clear,
            Some(access) if is_among(member, &access.masked_readers) => Sight::Masked,
            _ => Sight::Denied,
        }
    }

    pub fn check_name(permission: &str) -> ApiResult<()> {
        let is_known = ROLES.iter().any(|(_, has)| has.contains(&permission));
        require(is_known, || format!("Permission {permission} is not valid."))
    }

    /// The resource is `project`, `project.dataset` or `project.dataset.table`.
    pub fn check(&self, member: &str, permission: &str, resource: &str) -> ApiResult<()> {
        let (denial, roles, dataset) = (self.denial.lock(), self.roles.lock(), resource.split('.').nth(1));
        let is_denied = (denial.dataset.is_none() || denial.dataset.as_deref() == dataset)
            && denial.denied.iter().any(|denied| denied == permission);
        let roles = roles.as_ref().filter(|_| member == SERVICE_ACCOUNT);
        if !is_denied && roles.is_none_or(|roles| roles.iter().any(|grant| grant.gives(permission, dataset)))
        {
            return Ok(());
        }
        Err(ApiError::denied(match dataset {
            None => format!("User does not have {permission} permission in project {resource}."),
            Some(_) => format!("Permission {permission} denied on {resource} (or it may not exist)."),
        }))
    }

    /// What a REST method needs. A caller needs nothing to look up or cancel its own jobs.
    pub fn of_method(method: &str) -> Vec<String> {
        let (resource, verb) = method.split_once('.').unwrap_or_default();
        let own = match verb {
            "insert" => format!("{resource}.create"),
            "patch" => format!("{resource}.update"),
            _ => method.to_owned(),
        };
        let needed = match (resource, verb) {
            ("jobs", "insert" | "query") => vec!["jobs.create"],
            ("jobs", _) | ("datasets", "list") | (_, "testIamPermissions") => vec![],
            ("tabledata", _) => vec!["tables.getData"],
            ("rowAccessPolicies", "insert" | "update") => {
                vec![&own, "rowAccessPolicies.setIamPolicy", "tables.getData"]
            }
            ("rowAccessPolicies", "delete") => vec![&own, "rowAccessPolicies.setIamPolicy"],
            _ => vec![own.as_str()],
        };
        needed.iter().map(|name| format!("bigquery.{name}")).collect()
    }
}

/// Whether a list of IAM's members takes this one in.
pub fn is_among(member: &str, members: &[String]) -> bool {
    let domain = member.rsplit_once('@').map(|(_, domain)| domain);
    members.iter().any(|listed| {
        [member, "allUsers", "allAuthenticatedUsers"].contains(&listed.as_str())
            || domain.is_some() && listed.strip_prefix("domain:") == domain
    })
}
