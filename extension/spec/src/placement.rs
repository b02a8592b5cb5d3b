//! Where a table lies in BigQuery, and the part of its options that the sidecar acts on.

use serde::{Deserialize, Serialize};

use crate::{Capture, Granularity, Spec, WriteMode};

/// Where a table lies in BigQuery, and how. For a history, all but `dataset` is about its compacted table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// In place of the destination's.
    pub dataset: Option<String>,
    pub partition: Option<Partition>,
    /// By attnum. If empty, as much of the key as BigQuery allows.
    pub cluster: Vec<i16>,
    pub max_staleness_s: Option<u64>,
    /// It is about the history's `_current` too.
    pub has_soft_deletes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    pub attnum: i16,
    pub granularity: Granularity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Polling {
    pub capture: Capture,
    pub every_s: u64,
    pub look_back_s: u64,
    /// `None` if every read is whole.
    pub reconcile_every_s: Option<u64>,
}

impl Spec<i16> {
    pub fn placement(&self) -> Placement {
        Placement {
            dataset: self.dataset.clone(),
            partition: self.partition_by.as_ref().map(|by| Partition {
                attnum: by.column,
                granularity: by.granularity.unwrap_or(Granularity::Day),
            }),
            cluster: self.cluster_by.iter().flatten().copied().collect(),
            max_staleness_s: self.max_staleness.map(|staleness| staleness.whole_seconds()),
            has_soft_deletes: self.has_soft_deletes(),
        }
    }

    pub fn polling(&self) -> Option<Polling> {
        Some(Polling {
            capture: self.capture?,
            every_s: self.every?.whole_seconds(),
            look_back_s: self.look_back.map_or(0, |look_back| look_back.whole_seconds()),
            reconcile_every_s: self.reconcile_every.map(|every| every.whole_seconds()),
        })
    }
}

/// A table's objects in BigQuery.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub project: String,
    pub dataset: String,
    pub bq_name: String,
    pub write_mode: WriteMode,
    /// The name of the source that their labels stand for.
    pub added_as: String,
    /// See [`Spec::keeps_rows`].
    pub keeps_rows: bool,
}

impl Place {
    /// The objects of an earlier place are labelled with the name that the table had then.
    pub fn keep_label(&mut self, mut earlier: impl Iterator<Item = Self>) {
        let is_here =
            |place: &Self| self.has_same_objects(&Self { added_as: self.added_as.clone(), ..place.clone() });
        if let Some(place) = earlier.find(is_here) {
            self.added_as = place.added_as;
        }
    }

    pub fn has_same_objects(&self, other: &Self) -> bool {
        (&self.project, &self.dataset, &self.bq_name, self.write_mode, &self.added_as)
            == (&other.project, &other.dataset, &other.bq_name, other.write_mode, &other.added_as)
    }
}

/// Whether a table of this mode and `bq_name`, or an object that comes with it, has `name` in BigQuery.
pub fn takes_name(mode: WriteMode, bq_name: &str, name: &str) -> bool {
    name.strip_prefix(bq_name).is_some_and(|suffix| match mode {
        WriteMode::AppendOnly => {
            ["", "_current", "_current__body", "_versions", "_as_of", "_compacted"].contains(&suffix)
        }
        WriteMode::CurrentState => {
            let is_numbered = |rest: &str| rest.starts_with(|c: char| c.is_ascii_digit());
            suffix.is_empty() || suffix.strip_prefix("__g").is_some_and(is_numbered)
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mode_has_names_of_its_own() {
        let taken =
            |mode| ["t", "t_current", "t__g0_1", "t__gx", "t_2"].map(|name| takes_name(mode, "t", name));
        assert_eq!(taken(WriteMode::AppendOnly), [true, true, false, false, false]);
        assert_eq!(taken(WriteMode::CurrentState), [true, false, true, false, false]);
    }
}
