//! A statement as it was submitted, and why it is run.

use serde_json::{Value as Json, json};

use crate::error::{ApiError, ApiResult, parse, require};

const MAX_QUERY_CHARACTERS: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Run,
    DryRun,
    /// A test's own statement, which no permission, quota or CDC stands in the way of.
    Tamper,
}

#[derive(Clone)]
pub struct Statement {
    /// The first message to the evaluator.
    pub(super) task: Json,
    pub(super) purpose: Purpose,
    /// Who runs it.
    pub(super) member: String,
}

impl Statement {
    pub fn from_configuration(
        project: &str,
        member: &str,
        query: &Json,
        purpose: Purpose,
    ) -> ApiResult<Self> {
        let sql = query["query"]
            .as_str()
            .ok_or_else(|| ApiError::invalid("Required parameter is missing: query"))?;
        require(sql.chars().count() <= MAX_QUERY_CHARACTERS, || "The query is too large.".into())?;
        if query["useLegacySql"] != false {
            return Err(ApiError::unsupported("legacy SQL, which is the default: set useLegacySql to false"));
        }
        for key in ["destinationTable", "tableDefinitions", "createSession"] {
            if !matches!(query[key], Json::Null | Json::Bool(false)) {
                return Err(ApiError::unsupported(key));
            }
        }
        let default = &query["defaultDataset"];
        let task = json!({
            "goal": if purpose == Purpose::DryRun { "analyze" } else { "run" },
            "sql": sql,
            "project": parse::<Option<&str>>(&default["projectId"])?.unwrap_or(project),
            "dataset": parse::<Option<&str>>(&default["datasetId"])?,
            "parameters": parse::<Option<Vec<Json>>>(&query["queryParameters"])?.unwrap_or_default(),
        });
        Ok(Self { task, purpose, member: member.to_owned() })
    }

    pub fn dry_run(&self) -> Self {
        let mut task = self.task.clone();
        task["goal"] = json!("analyze");
        Self { task, purpose: Purpose::DryRun, member: self.member.clone() }
    }
}
