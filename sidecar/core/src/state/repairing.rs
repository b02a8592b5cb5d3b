//! The transitions by which a table's state takes up a [repair](super::repairs), and gets through it.

use std::collections::BTreeMap;

use bq_cdc_protocol::intent::WriteMode;
use bq_cdc_protocol::message::LaneState;
use bq_cdc_protocol::position::{Commit, Position};
use bq_cdc_protocol::scan::Began;

use super::copy_plan::CopyPlan;
use super::drift;
use super::repairs::{Damage, Repair, Repairs, digest_of};
use super::table::{Run, TableState};
use crate::lanes::lane_set::LaneSetId;

impl Run {
    /// Whether a copy or a repair has yet to read the source.
    pub fn lacks_source_rows(&self, lanes: &BTreeMap<i64, LaneState>) -> bool {
        let being_read = usize::from(self.copy.as_ref().is_some_and(|copy| copy.anchor.is_some()));
        self.copy.as_ref().is_some_and(|copy| !copy.jobs(lanes).is_empty())
            || self.repairs.iter().skip(being_read).any(|repair| repair.damage.needs_source())
    }
}

impl TableState {
    /// The repair that is next, or under way.
    pub fn repair(&self) -> Option<&Repair> {
        self.sound_run()?.repairs.first()
    }

    fn with_repairs(&mut self, change: impl FnOnce(&mut Repairs)) {
        if let Some(run) = &mut self.run {
            change(&mut run.repairs);
        }
    }

    /// Calls for a repair at a change of the newest generation, or else at the end of its commit. Gives the
    /// reason if it takes another generation.
    pub fn call_for_repair(
        &mut self,
        commit: &Commit,
        ordinal: Option<u64>,
        damage: Damage,
    ) -> Result<(), String> {
        let Some(run) = self.run.as_mut().filter(|run| run.stale.is_none() && !damage.is_empty()) else {
            return Ok(());
        };
        // Without such a key, a row that is both read and streamed would count twice.
        if damage.needs_source() && !run.schema.has_stable_key()
            || !damage.left.is_empty() && !run.names_partitions
        {
            return Err(damage.describe());
        }
        run.repairs.add(commit, ordinal, damage)
    }

    /// A change is of a partition that the table did not have when it was last described. Either its commit attaches
    /// that, or it was written while the partition was being detached.
    pub fn doubt_partition(&mut self, commit: &Commit, ordinal: u64, leaf: u32) -> Result<(), String> {
        let at = Position::change(commit.lsn, ordinal, Position::OLD);
        match self.run.as_mut().filter(|run| run.stale.is_none() && run.described_at <= at) {
            Some(run) => run.repairs.add(commit, None, Damage { left: vec![leaf], ..Damage::default() }),
            None => Ok(()),
        }
    }

    /// The commit leaves the table with these partitions.
    pub fn trust_partitions(&mut self, commit: &Commit, leaves: &[u32]) {
        self.with_repairs(|repairs| repairs.spare(commit, leaves));
    }

    /// The first repair begins to take rows out, on new lanes. An earlier pass has taken out so many.
    pub fn begin_removal(&mut self, removed: u64) {
        let set = LaneSetId(self.next_set);
        self.next_set += 1;
        self.with_repairs(|repairs| repairs.remove_on(set, removed));
    }

    pub fn finish_removal(&mut self, removed: u64) {
        self.with_repairs(|repairs| repairs.finish_removing(removed));
    }

    /// A copier has a snapshot for the first repair. Gives the reason if the table needs a new generation instead.
    pub fn begin_reading(&mut self, mode: WriteMode, mut began: Began) -> Result<(), String> {
        let (Some(repair), Some(run)) = (self.repair(), &self.run) else { return Ok(()) };
        drift::check_schema(&run.schema, &began.schema)?;
        let Damage { came, keys, .. } = &repair.damage;
        began.leaves.retain(|leaf| !keys.is_empty() || came.contains(&leaf.oid));
        let mut copy = CopyPlan::new(&began, self.next_set);
        copy.anchor = Some(repair.anchor(LaneSetId(self.next_set)));
        copy.marker = (mode == WriteMode::AppendOnly && !came.is_empty()).then_some(0);
        self.next_set = copy.sets_end();
        // The snapshot may be ahead of the stream.
        self.layout.keep_key_widths(&run.schema, &began.schema);
        self.set_copy(Some(copy));
        Ok(())
    }

    /// The first repair needs another snapshot. The rows that it has written do no harm.
    pub fn abandon_reading(&mut self) {
        self.set_copy(None);
    }

    pub fn finish_repair(&mut self) {
        if let Some(repair) = self.repair().filter(|repair| !repair.damage.keys.is_empty()) {
            self.repaired_keys = digest_of(&repair.damage.keys);
        }
        self.whole_since = self.copy().map_or(self.whole_since, |copy| copy.snapshot.time);
        self.set_copy(None);
        self.with_repairs(Repairs::finish);
    }

    fn set_copy(&mut self, copy: Option<CopyPlan>) {
        if let Some(run) = &mut self.run {
            run.copy = copy;
        }
    }
}
