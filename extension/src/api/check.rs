//! The part of `bq_cdc.check` that asks the sidecar.

use std::time::Duration;

use bq_cdc_protocol::check::{Finding, Request};
use bq_cdc_protocol::message::{Problem, Role};

use crate::ipc::client::Client;
use crate::pg::text;

const LIMIT: Duration = Duration::from_secs(60);
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn ask_sidecar(request: &Request) -> Vec<Finding> {
    let mut findings = converse(request)
        .unwrap_or_else(|problem| vec![Finding::error("sidecar", problem.message, problem.hint)]);
    // These quote Google, whose words need not exist in the database's encoding.
    for words in findings.iter_mut().flat_map(|finding| finding.fix.iter_mut().chain([&mut finding.detail])) {
        *words = text::storable(words);
    }
    findings
}

fn converse(request: &Request) -> Result<Vec<Finding>, Problem> {
    let mut client = Client::open(Role::Check, LIMIT)?;
    let version: String = client.ask(request)?;
    let mut findings: Vec<Finding> = client.receive()?.ok_or_else(|| {
        Problem::new(format!("the sidecar did not finish its checks in {LIMIT:?}"), "See the sidecar's log.")
    })?;
    findings.push(match version == VERSION {
        true => Finding::ok("sidecar", format!("it answers, and is version {version}")),
        false => Finding::warning(
            "sidecar",
            format!("the sidecar is version {version:.40}, and the extension {VERSION}"),
            "Install the same release of both, and restart the one that was older.",
        ),
    });
    Ok(findings)
}
