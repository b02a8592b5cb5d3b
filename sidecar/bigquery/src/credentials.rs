//! Finds the identity's credentials and hands them to `google-cloud-auth`.
//!
//! That crate takes a file only from the environment, ignores `quota_project_id` in some kinds of
//! file, and quotes what it cannot parse. So the file is found and read here, for every source.

use std::env;
use std::path::{Path, PathBuf};

use google_cloud_auth::credentials::service_account;
use google_cloud_auth::credentials::{Builder, Credentials, impersonated, user_account};
use google_cloud_auth::credentials::{external_account, external_account_authorized_user};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::Value;

use crate::error::causes;
use crate::{Error, ErrorKind};

const MAX_CAUSE_CHARS: usize = 1000;

pub(crate) struct Identity {
    pub credentials: Credentials,
    pub origin: Origin,
    /// As IAM names it, if the file says.
    pub member: Option<String>,
}

/// Where credentials came from, and what of them must stay out of messages.
pub(crate) struct Origin {
    name: String,
    secrets: Vec<String>,
}

impl Origin {
    pub fn error(&self, cause: &str) -> Error {
        // A token endpoint's refusal is quoted, and it may echo the request or be a whole web page.
        let cause =
            self.secrets.iter().fold(cause.to_owned(), |text, secret| text.replace(secret, "[secret]"));
        let cause = cause.split_whitespace().collect::<Vec<_>>().join(" ");
        Error::new(ErrorKind::Credentials, format!("no token from {}: {cause:.MAX_CAUSE_CHARS$}", self.name))
    }
}

/// Does not wait for a token. The request for one may begin in the background.
pub(crate) fn load(explicit: Option<&Path>) -> Result<Identity, Error> {
    match explicit.map(Path::to_owned).or_else(default_file) {
        Some(path) => load_file(&path),
        None => {
            let name = "the metadata server (no credentials file was found)".to_owned();
            let origin = Origin { name, secrets: Vec::new() };
            let credentials = Builder::default().build().map_err(|error| origin.error(&causes(&error)))?;
            Ok(Identity { credentials, origin, member: None })
        }
    }
}

/// A file that is named but missing, or present but unreadable, must not lead to another identity.
fn default_file() -> Option<PathBuf> {
    if let Some(path) = env::var_os("GOOGLE_APPLICATION_CREDENTIALS") {
        return Some(path.into());
    }
    let path = Path::new(&env::var_os("HOME")?).join(".config/gcloud/application_default_credentials.json");
    path.try_exists().unwrap_or(true).then_some(path)
}

fn load_file(path: &Path) -> Result<Identity, Error> {
    let mut origin = Origin { name: format!("credentials file {}", path.display()), secrets: Vec::new() };
    let text = std::fs::read(path).map_err(|error| origin.error(&error.to_string()))?;
    let json: Value =
        serde_json::from_slice(&text).map_err(|error| origin.error(&format!("it is not JSON: {error}")))?;

    for part in [&json, &json["source_credentials"]] {
        let secrets = ["client_secret", "refresh_token"].into_iter().filter_map(|key| part[key].as_str());
        origin.secrets.extend(secrets.filter(|secret| !secret.is_empty()).map(str::to_owned));
        // The parser's own error shows the bad line, which is the whole key if its newlines were lost.
        if let Some(key) = part["private_key"].as_str()
            && PrivatePkcs8KeyDer::from_pem_slice(key.as_bytes()).is_err()
        {
            return Err(origin.error("its private_key is not a PKCS #8 key in PEM form"));
        }
    }
    let member = member(&json);
    let credentials = build(json).map_err(|cause| origin.error(&cause))?;
    Ok(Identity { credentials, origin, member })
}

/// It goes into commands for a shell, so anything but a plain address is passed over.
fn member(json: &Value) -> Option<String> {
    let impersonated = json["service_account_impersonation_url"].as_str();
    let impersonated = impersonated.and_then(|url| url.rsplit_once('/')?.1.split(':').next());
    let email = impersonated.or(json["client_email"].as_str()).or(json["account"].as_str())?;
    let kind = if email.ends_with(".gserviceaccount.com") { "serviceAccount" } else { "user" };
    let is_plain =
        email.contains('@') && email.chars().all(|c| c.is_ascii_alphanumeric() || "@.-_+".contains(c));
    is_plain.then(|| format!("{kind}:{email}"))
}

/// Scopes stay at their defaults: a refresh token cannot be traded for a scope it was not granted.
fn build(json: Value) -> Result<Credentials, String> {
    let quota_project = env::var("GOOGLE_CLOUD_QUOTA_PROJECT")
        .ok()
        .filter(|project| !project.is_empty())
        .or_else(|| json["quota_project_id"].as_str().map(str::to_owned));
    // The builders have the same methods but no common trait.
    macro_rules! build_as {
        ($kind:ident) => {
            match quota_project {
                Some(project) => $kind::Builder::new(json).with_quota_project_id(project).build(),
                None => $kind::Builder::new(json).build(),
            }
        };
    }
    let built = match json["type"].as_str() {
        Some("service_account") => build_as!(service_account),
        Some("authorized_user") => build_as!(user_account),
        Some("impersonated_service_account") => build_as!(impersonated),
        Some("external_account") => build_as!(external_account),
        Some("external_account_authorized_user") => build_as!(external_account_authorized_user),
        Some(other) => return Err(format!("its type {other:?} is not supported")),
        None => return Err("it has no \"type\"".to_owned()),
    };
    built.map_err(|error| causes(&error))
}
