//! The BigQuery tables that hold a table's rows, and when one gives way to the next.
//!
//! A history has one for life. A mirror gets a new one with each generation and each TRUNCATE,
//! since BigQuery cannot empty a table that takes upserts. With `keep_detached`, an old one stays
//! as an *archive* for as long as it is the last to hold some partition's rows.

use bq_cdc_protocol::position::Position;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::kept;
use crate::layout::Layout;

/// The BigQuery table that rows are appended to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Physical {
    pub name: String,
    /// The TRUNCATE that it dates from. Earlier changes are not for it.
    pub since: Position,
    /// If it is missing while this is set, someone has deleted it.
    pub created: bool,
    /// True once its copy has finished, or at once for a table that a TRUNCATE made.
    pub complete: bool,
    /// With `keep_detached`, every partition that it has had rows of.
    pub leaves: Vec<u32>,
    /// As last set in BigQuery.
    pub max_staleness_s: Option<u64>,
    /// If it is partitioned by hour, the first and the last that it has been sent.
    pub hours: Option<(i64, i64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Archive {
    pub name: String,
    pub layout: Layout,
    /// The partitions that no later complete table has rows of.
    pub leaves: Vec<u32>,
    /// They are OIDs of another database, so none of them can come back.
    #[serde(default)]
    pub is_foreign: bool,
}

/// A mirror's earlier tables.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Predecessors {
    pub archives: Vec<Archive>,
    /// To delete once the view has left them.
    pub retired: Vec<String>,
    /// Those that were complete. A patch that moves the view to one may be on its way until the view has moved again.
    #[serde(default)]
    pub showable: Vec<String>,
    /// An archive may lack a tag or a policy of the present table, so the view must not show it.
    #[serde(default)]
    pub are_exposed: bool,
}

impl Physical {
    /// BigQuery loses rows that are sent to a table soon after its name is reused, so a mirror's names stand for
    /// a position. A replay comes to the same name, and a clone that is at the same position to another.
    pub fn mirror_name(
        bq_name: &str,
        generation: u64,
        owner: &str,
        lsn: u64,
        ordinal: Option<u64>,
    ) -> String {
        let ordinal = ordinal.map(|ordinal| format!("_{ordinal:x}")).unwrap_or_default();
        let tag = lsn ^ u64::from(xxh3_64(owner.as_bytes()) as u32);
        format!("{bq_name}__g{generation}_{tag:x}{ordinal}")
    }

    /// Whether [`Physical::mirror_name`] could have put this after the name.
    pub fn is_mirror_suffix(suffix: &str) -> bool {
        let numbers: Vec<_> =
            suffix.strip_prefix("__g").into_iter().flat_map(|rest| rest.split('_')).collect();
        matches!(numbers.len(), 2 | 3) && numbers.iter().all(|number| u64::from_str_radix(number, 16).is_ok())
    }
}

impl Predecessors {
    pub fn knows(&self, name: &str) -> bool {
        self.retired
            .iter()
            .chain(self.archives.iter().map(|archive| &archive.name))
            .any(|known| known == name)
    }

    /// The table is gone from BigQuery.
    pub fn forget(&mut self, name: &str) {
        self.archives.retain(|archive| archive.name != name);
        self.retired.retain(|retired| retired != name);
        self.showable.retain(|showable| showable != name);
    }

    /// Takes a table that has been replaced, with the layout that it was written in.
    pub fn add(&mut self, Physical { name, created, complete, leaves, .. }: Physical, layout: &Layout) {
        self.showable.extend(complete.then(|| name.clone()));
        match created && complete && !leaves.is_empty() {
            true => self.archives.push(Archive { name, layout: layout.clone(), leaves, is_foreign: false }),
            false => self.retired.push(name),
        }
    }

    /// A complete table now answers for these partitions.
    pub fn supersede(&mut self, leaves: &[u32]) {
        for archive in self.archives.iter_mut().filter(|archive| !archive.is_foreign) {
            archive.leaves = kept::without(&archive.leaves, leaves);
        }
        let spent = self.archives.extract_if(.., |archive| archive.leaves.is_empty());
        self.retired.extend(spent.map(|archive| archive.name));
    }
}
