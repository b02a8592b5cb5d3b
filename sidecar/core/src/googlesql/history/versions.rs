//! The past of a history's rows: `<name>_versions` and `<name>_as_of`.

use bq_cdc_protocol::types::Type;

use super::model::AS_OF_ARGUMENT;
use super::{Lineage, Model};
use crate::googlesql::comment;
use crate::layout::{self, EXACT, SEQUENCE_NUMBER};

const VALID_FROM: &str = "valid_from";
const VALID_TO: &str = "valid_to";
pub(super) const EARLIEST: &str = "TIMESTAMP '0001-01-01 00:00:00+00'";
pub(super) const LATEST: &str = "TIMESTAMP '9999-12-31 23:59:59.999999+00'";

impl Model {
    /// The query of `<name>_versions`.
    ///
    /// Each span has an opening and a closing *edge*. Where the same values close and open at one time, as in a new
    /// copy, both edges go. The nth that is left to open then pairs with the nth that is left to close, which
    /// also serves for identical rows. Values that only ever held for an instant keep one pair.
    pub fn versions_view(&self) -> String {
        let mut steps = self.all_spans(None);
        steps.push(format!(
            "edges AS (
  SELECT *, IF(opens, opened, IFNULL(valid_to, {LATEST})) AS moment, IF(opens, 1, -1) AS step
  FROM (SELECT *, IF(is_first, {EARLIEST}, valid_from) AS opened,
      {} AS digest
    FROM spans AS t WHERE NOT gone), UNNEST([TRUE, FALSE]) AS opens),
turns AS (
  SELECT * FROM edges WHERE TRUE
  QUALIFY ROW_NUMBER() OVER (PARTITION BY digest, moment, opens ORDER BY place)
    <= IF(LOGICAL_AND(opened IS NOT DISTINCT FROM valid_to) OVER w, 1, step * SUM(step) OVER w)
  WINDOW w AS (PARTITION BY digest, moment)),
paired AS (
  SELECT *, MAX(IF(opens, NULL, moment)) OVER (PARTITION BY digest, turn) AS closed
  FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY digest, opens ORDER BY moment, place) AS turn FROM turns))",
            self.digest()
        ));
        let own = [
            (VALID_FROM, Type::Timestamp, VALID_FROM.into()),
            (VALID_TO, Type::Timestamp, format!("NULLIF(closed, {LATEST})")),
            (SEQUENCE_NUMBER, Type::String, SEQUENCE_NUMBER.into()),
            (EXACT, Type::Json, EXACT.into()),
            ("_etl_is_current", Type::Bool, format!("closed = {LATEST}")),
            ("_etl_effective_from", Type::Timestamp, "opened".into()),
            ("_etl_effective_to", Type::Timestamp, "closed".into()),
        ];
        let items = Vec::from_iter(own.iter().map(|(name, _, value)| format!("{value} AS {name}")));
        let names = self.version_names();
        let query = self.finish(&steps, &names, &items.join(", "), "paired WHERE opens");
        let own = own.map(|(name, bq_type, _)| (name, bq_type));
        comment::write(&Lineage::of(self), &self.gated(query, &names, &own, None))
    }

    /// The body of `<name>_as_of`, which fails for a time that the history does not know.
    ///
    /// It does without `<name>_versions`, which has to read every column.
    pub fn as_of(&self) -> String {
        let from = format!(
            "spans\nWHERE NOT gone AND {VALID_FROM} <= {AS_OF_ARGUMENT} AND ({VALID_TO} IS NULL OR {VALID_TO} > {AS_OF_ARGUMENT})"
        );
        let query = self.finish(&self.all_spans(None), &self.names(), EXACT, &from);
        self.gated(
            query,
            &self.names(),
            &[(EXACT, Type::Json)],
            Some((self.knowledge(), "_etl_fault".into())),
        )
    }

    /// The columns' names in `<name>_versions`, where two are taken.
    pub fn version_names(&self) -> Vec<String> {
        let (names, own) = (self.names(), [VALID_FROM, VALID_TO].map(String::from));
        let name = |name: &String| match own.contains(&layout::folded(name)) {
            true => layout::free_name(name, names.iter()),
            false => name.clone(),
        };
        names.iter().map(name).collect()
    }
}
