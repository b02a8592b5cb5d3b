//! Keeps a history's views from giving a wrong answer to a reader whom a policy shows only some of its changes.
//!
//! A delete has no values but its key, and a TRUNCATE and a marker have none at all. So a reader who sees a marker
//! sees all that bears on their rows, if every policy either goes by the key alone or never picks out NULLs.

use bq_cdc_bigquery_types::{TableRef, quote_string};
use bq_cdc_protocol::message::Problem;

use crate::googlesql::predicate::Predicate;
use crate::layout::{CHANGE_TYPE, KEY};
use crate::state::TableState;
use crate::state::protections::Seen;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Screen {
    #[default]
    Open,
    /// The views fail for a reader who sees no marker, or whose keys are masked.
    Checked,
    /// No query can tell whom they would mislead, so they fail for all.
    Closed(Problem),
}

impl Screen {
    pub fn of(state: &TableState) -> Self {
        let seen = state.protections.as_ref().and_then(|protections| protections.rows.as_ref());
        let Some(seen) = seen else { return Self::Open };
        let Some(policies) = &seen.policies else {
            return Self::Closed(Problem::new(
                "it has row access policies that the sidecar may not read",
                "Give the sidecar's identity roles/bigquery.dataOwner on the dataset.",
            ));
        };
        let is_own = |seen: &Seen| seen.field.name.starts_with("_etl_");
        let is_in_deletes = |seen: &Seen| {
            seen.attnum.is_some_and(|attnum| state.keys().all(|key| key.is_empty() || key.contains(&attnum)))
        };
        let (mut goes_by_values, mut picks_nulls, mut filters) = (None, None, false);
        for policy in policies {
            let predicate = Predicate::new(&policy.predicate);
            let named: Vec<_> = seen.fields.iter().filter(|seen| predicate.names(&seen.field.name)).collect();
            filters |= !named.is_empty();
            if !named.iter().copied().all(is_in_deletes) {
                goes_by_values.get_or_insert(&policy.id);
            }
            if !named.is_empty() && (!predicate.is_strict() || named.into_iter().any(is_own)) {
                picks_nulls.get_or_insert(&policy.id);
            }
        }
        let hides_key = seen.fields.iter().any(|seen| seen.field.name == KEY && seen.field.is_protected());
        match goes_by_values.zip(picks_nulls) {
            Some((by_values, nulls)) => Self::Closed(Problem::new(
                format!(
                    "its row access policy {by_values} can hide an update of a row that it showed, and {nulls} may admit NULLs"
                ),
                "Let the policies test only key columns, or let none of them admit NULLs. The compacted table can have any.",
            )),
            None if filters || hides_key => Self::Checked,
            None => Self::Open,
        }
    }

    /// A FROM item and a message for [`crate::googlesql::gate`], if readers of this history have to be screened.
    pub(super) fn gate(&self, history: &TableRef, has_key: bool) -> Option<(String, String)> {
        let fails = |why: &str| quote_string(&format!("bq_cdc cannot show you {}: {why}", history.table));
        match self {
            Screen::Open => None,
            Screen::Closed(problem) => {
                Some(("UNNEST([FALSE]) AS _etl_whole".into(), fails(&problem.message)))
            }
            Screen::Checked => {
                let keys = format!(
                    " AND (LOGICAL_OR(REGEXP_CONTAINS(h.{KEY}, '^[0-9a-f/]*/$')) OR COUNTIF(h.{CHANGE_TYPE} = 'INSERT') = 0)"
                );
                let is_whole = format!(
                    "(SELECT LOGICAL_OR(h.{CHANGE_TYPE} = 'RESYNC'){} AS _etl_whole FROM {} AS h)",
                    if has_key { &keys } else { "" },
                    history.quoted()
                );
                Some((
                    is_whole,
                    fails("a policy hides some of its changes from you. Query its compacted table"),
                ))
            }
        }
    }
}
