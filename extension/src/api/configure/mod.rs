//! The functions that change the configuration, or show what a change would do.
//!
//! The rules are in `bq_cdc_spec`. This gives them the catalog's facts, checks rights, and stores the result.

mod add;
mod alter;
mod document;
mod draft;
mod erase;
mod format_1;
mod old_rows;
mod plan;
mod remove;
mod rules;
mod schema_names;
mod session;
mod subject;
mod succession;
mod takers;
mod views;

use bq_cdc_spec::change::Request;
use bq_cdc_spec::check::Destination;
use bq_cdc_spec::{Error, rule};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json, json};

use self::session::{Notice, Session};
use self::subject::Subject;
use crate::store::configuration::seconds;

#[derive(Deserialize)]
pub struct Call {
    function: Function,
    /// The role whose rights count.
    caller: u32,
    arguments: Map<String, Json>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Function {
    AddTable,
    AlterTable,
    Plan,
    /// The facts for `bq_cdc.estimate`.
    Estimate,
    Erase,
    RemoveTable,
    AddSchema,
    /// The recorder's round over the rules.
    Follow,
    FollowTables,
    FollowColumns,
    /// Splits the `include` of `remove_schema`.
    Patterns,
    ExportConfig,
    ApplyConfig,
    CheckDestination,
    CheckNames,
    ConvertFormat1,
    AuditFormat1,
}

#[derive(Serialize)]
pub struct Answer {
    notices: Vec<Notice>,
    /// SQL raises it, which undoes whatever has been stored.
    error: Option<Error>,
    result: Json,
}

pub fn run(call: Call) -> Answer {
    let mut session = Session::new(call.caller);
    match dispatch(&mut session, call.function, call.arguments) {
        Ok(result) => Answer { notices: session.finish(), error: None, result },
        Err(error) => Answer { notices: Vec::new(), error: Some(error), result: Json::Null },
    }
}

fn dispatch(
    session: &mut Session,
    function: Function,
    mut arguments: Map<String, Json>,
) -> Result<Json, Error> {
    let arguments = &mut arguments;
    match function {
        Function::AddTable => {
            session.begin();
            on_table(arguments, |subject, request| {
                add::by_name(session, subject, request).map(|_| Json::Null)
            })
        }
        Function::AlterTable => {
            session.begin();
            on_table(arguments, |subject, request| {
                alter::by_name(session, subject, request).map(|_| Json::Null)
            })
        }
        Function::Plan => on_table(arguments, |subject, request| plan::plan(session, subject, request)),
        Function::Estimate => on_table(arguments, |subject, _| plan::estimate(session, subject)),
        Function::Erase => {
            let keys = arguments.remove("keys").unwrap_or_default();
            on_table(arguments, |subject, _| erase::request(session, subject, &keys))
        }
        Function::RemoveTable => remove::by_name(session, parse(arguments)).map(|()| Json::Null),
        Function::AddSchema => rules::add_schema(session, arguments),
        Function::Follow => Ok(json!(rules::follow(session, parse(arguments)))),
        Function::FollowTables => Ok(json!(succession::follow(session, parse(arguments)))),
        Function::FollowColumns => {
            takers::follow_soon(session, parse(arguments));
            Ok(Json::Null)
        }
        Function::Patterns => {
            Ok(json!(rule::patterns("include", arguments.get("include").unwrap_or(&Json::Null))?))
        }
        Function::ExportConfig => document::export(session),
        Function::ApplyConfig => document::apply(session, parse(arguments)),
        Function::CheckDestination => Ok(json!(parse::<Destination>(arguments).checked()?)),
        Function::CheckNames => draft::check_all_names().map(|()| Json::Null),
        Function::ConvertFormat1 => Ok(json!(format_1::convert(parse(arguments)))),
        Function::AuditFormat1 => format_1::audit().map(|()| Json::Null),
    }
}

/// For arguments that the extension's own SQL has put together.
fn parse<T: DeserializeOwned>(arguments: &mut Map<String, Json>) -> T {
    T::deserialize(Json::Object(std::mem::take(arguments)))
        .unwrap_or_else(|error| pgrx::error!("cannot read the arguments: {error}"))
}

fn on_table(
    arguments: &mut Map<String, Json>,
    work: impl FnOnce(&Subject, Request) -> Result<Json, Error>,
) -> Result<Json, Error> {
    let Some(relation) = arguments.get("relation").and_then(Json::as_u64) else {
        let error =
            Error::new(Error::INVALID_PARAMETER, "Its first argument is NULL.", "Give the name of a table.");
        return Err(error.saying("no table was given"));
    };
    let subject = Subject::open(relation as u32)?;
    let request = Request::take(arguments, &seconds)?;
    work(&subject, request).map_err(|error| error.about(&subject.name))
}
