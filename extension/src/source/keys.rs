//! The key that BigQuery finds a table's rows by, and what a table without one cannot do.

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::schema::{ROW_NUMBER, TABLEOID};

use super::children;
use super::identity::{logs, logs_whole_rows, names};
use super::refusal::{NOT_IN_PREREQUISITE_STATE, Refusal};
use crate::pg::catalog;
use crate::pg::relation::{Attribute, Relation};
use crate::store::Options;

/// How the hint for a table without a usable key ends. Whoever knows all its options can add the call.
pub const OR_A_HISTORY: &str = "or keep the table's history instead.";

pub struct Keys<'a> {
    pub(super) root: &'a Relation,
    pub(super) leaves: &'a [Relation],
    pub(super) has_children: bool,
}

impl Keys<'_> {
    /// The key that BigQuery finds rows by. A polled source's may be empty.
    pub fn key(&self, options: &Options) -> Result<Vec<i16>, Refusal> {
        self.check_key_is_sent(options)?;
        match options.polled_key() {
            Some(key) if !self.has_children => Ok(key),
            // A source that is replaced as a whole needs none, and a child may repeat any.
            Some(key) if key.is_empty() || options.polled_cursor().is_none() => Ok(Vec::new()),
            Some(key) => Ok([key, vec![TABLEOID]].concat()),
            None if self.has_children => self.key_with_children(options),
            None => self.logged_key(),
        }
    }

    /// See [`children`].
    fn key_with_children(&self, options: &Options) -> Result<Vec<i16>, Refusal> {
        let mut key = self.logged_key()?;
        let key_names = names(&self.root.attributes(), &key);
        self.leaves.iter().try_for_each(|leaf| children::check_not_null(leaf, &key_names))?;
        key.push(TABLEOID);
        match self.keyless_children().first() {
            None => Ok(key),
            Some(_) if options.is_mirror() => Ok([key, vec![ROW_NUMBER]].concat()),
            Some(child) => Err(Refusal {
                sqlstate: NOT_IN_PREREQUISITE_STATE,
                detail: format!("Its child {} lacks its key.", child.qualified_name()),
                hint: format!("Run: {}", children::give_key(child, &key_names)),
            }),
        }
    }

    /// The names in the parent's own key, if it has children and a key.
    fn parents_key(&self) -> Option<Vec<String>> {
        let key = self.has_children.then(|| self.logged_key().ok())??;
        Some(names(&self.root.attributes(), &key))
    }

    /// Those that lack the key which their parent has.
    pub(super) fn keyless_children(&self) -> Vec<&Relation> {
        let Some(key) = self.parents_key() else { return Vec::new() };
        self.leaves
            .iter()
            .filter(|leaf| leaf.oid() != self.root.oid() && !children::has_key(leaf, &key))
            .collect()
    }

    /// The name of the first of those, and the statements that give it the key.
    fn keyless_child(&self) -> Option<(String, String)> {
        let child = *self.keyless_children().first()?;
        Some((child.qualified_name(), children::give_key(child, &self.parents_key()?)))
    }

    pub fn check_key_is_sent(&self, options: &Options) -> Result<(), Refusal> {
        if !options.table.spec.options.hides_columns() {
            return Ok(());
        }
        let key = options.polled_key().or_else(|| self.logged_key().ok()).unwrap_or_default();
        let treatments = options.treatments(self.root);
        let is_withheld = |a: &Attribute| key.contains(&a.attnum) && !treatments.of(a).is_read();
        self.root.attributes().into_iter().find(is_withheld).map_or(Ok(()), |Attribute { name, .. }| {
            Err(Refusal {
                sqlstate: NOT_IN_PREREQUISITE_STATE,
                detail: format!("Column \"{name}\" is part of its key, and so cannot be excluded or masked as null."),
                hint: "Mask it with \"sha256\", or name it in reveal. For a table that has been added, use bq_cdc.alter_table.".into(),
            })
        })
    }

    /// A unique key that is never NULL, never deferred, and logged with every delete and key change.
    /// It says nothing of inheritance children.
    fn logged_key(&self) -> Result<Vec<i16>, Refusal> {
        let attributes = self.root.attributes();
        let not_null = |attnum: &i16| attributes.iter().any(|a| a.attnum == *attnum && a.not_null);
        let indexes = catalog::unique_indexes(self.root.oid());
        let leaves = if self.has_children { std::slice::from_ref(self.root) } else { self.leaves };
        let mut first_uncovered = None;
        for index in indexes.iter().filter(|index| index.immediate && index.attnums.iter().all(not_null)) {
            let key = names(&attributes, &index.attnums);
            match leaves.iter().find(|leaf| !logs(leaf, &key)) {
                None => return Ok(index.attnums.clone()),
                Some(leaf) => {
                    first_uncovered = first_uncovered.or(Some((leaf.qualified_name(), index.primary)))
                }
            }
        }
        let (detail, hint) = match first_uncovered {
            Some((leaf, primary)) => (
                format!(
                    "The replica identity of {leaf} does not cover its key, so deletes would not say which row went."
                ),
                format!(
                    "Run: ALTER TABLE {leaf} REPLICA IDENTITY {};",
                    if primary { "DEFAULT" } else { "FULL" }
                ),
            ),
            None if indexes.iter().any(|index| index.primary) => (
                "The primary key is deferrable, so two rows can share a key within a transaction.".into(),
                format!("Make the key NOT DEFERRABLE, {OR_A_HISTORY}"),
            ),
            None => (
                "The table has no primary key, and current_state finds rows by their key.".into(),
                format!("Add a primary key, {OR_A_HISTORY}"),
            ),
        };
        Err(Refusal { sqlstate: NOT_IN_PREREQUISITE_STATE, detail, hint })
    }

    /// The name of a part whose updates and deletes a history could not apply.
    fn unidentified_leaf(&self, options: &Options) -> Option<String> {
        let leaf = self.leaves.iter().find(|leaf| !logs_whole_rows(leaf))?;
        self.key(options).is_err().then(|| leaf.qualified_name())
    }

    /// For a history that has had such a change.
    pub fn check_identity(&self, options: &Options) -> Result<(), Refusal> {
        let Some(leaf) = self.unidentified_leaf(options) else { return Ok(()) };
        if let Some((child, fix)) = self.keyless_child() {
            return Err(Refusal {
                sqlstate: NOT_IN_PREREQUISITE_STATE,
                detail: format!(
                    "Its child {child} lacks its key, so updates and deletes do not say which row they mean."
                ),
                hint: format!(
                    "If there will be no more of those, bq_cdc.resync copies it as it is. Otherwise run: {fix}"
                ),
            });
        }
        Err(Refusal {
            sqlstate: NOT_IN_PREREQUISITE_STATE,
            detail: format!(
                "It has no usable key, and the updates and deletes of {leaf} do not say which row they mean."
            ),
            hint: format!(
                "If there will be no more of those, bq_cdc.resync copies it as it is. Otherwise add a primary key, \
                 or run: ALTER TABLE {leaf} REPLICA IDENTITY FULL;"
            ),
        })
    }

    pub(super) fn warning(&self, options: &Options) -> Option<Problem> {
        let unidentified = self.unidentified_leaf(options);
        if let Some((child, fix)) =
            self.keyless_child().filter(|_| options.is_mirror() || unidentified.is_some())
        {
            let name = self.root.qualified_name();
            let effect = if options.is_mirror() {
                "in it will have the table copied again"
            } else {
                "will stop the table"
            };
            return Some(Problem::new(
                format!("{child} lacks the key of its parent {name}, so an update or a delete {effect}"),
                format!("Unless there are only inserts, run: {fix}"),
            ));
        }
        let leaf = unidentified?;
        Some(Problem::new(
            format!(
                "an update or a delete in {leaf} will stop the table, since it does not say which row it means"
            ),
            format!("Unless it only gets inserts, run: ALTER TABLE {leaf} REPLICA IDENTITY FULL;"),
        ))
    }
}
