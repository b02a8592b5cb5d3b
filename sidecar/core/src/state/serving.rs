//! Which [`Shortcut`]s of `<name>_current` are right for a table's state.
//!
//! A few rows would make one wrong: one from before its first day, and one that lacks a value. So would a job that
//! replaces the base table. Those wait until [`TableState::are_shortcuts_right`].

use bq_cdc_protocol::position::Lsn;

use super::TableState;
use super::shortcut::{Shortcut, Shortcuts};

impl TableState {
    /// A row up to this commit, of this time, lacks a value that an earlier row has.
    pub fn note_lacking_values(&mut self, commit: Lsn, time: i64) {
        let known = &mut self.compaction.shortcuts.lacks_values;
        *known = (*known).max(self.generation.map(|generation| (generation, commit)));
        self.note_break(time);
    }

    /// Whether every row from this commit on has all its values.
    pub fn has_whole_rows(&self, generation: u64, since: Lsn) -> bool {
        self.plain_since.is_some() && self.compaction.shortcuts.lacks_values < Some((generation, since))
    }

    pub fn is_right(&self, shortcut: &Shortcut) -> bool {
        let (compaction, Shortcut { generation, since, day, .. }) = (&self.compaction, shortcut);
        let has_restarted = self.generation != Some(*generation)
            || compaction.backlog.commits.is_some_and(|commits| commits.truncated.is_some());
        let takes_in = |latest: &Shortcut| {
            latest.generation == *generation && *since <= latest.since && *day <= latest.day
        };
        compaction.base.as_ref().is_some_and(|base| base.generation == *generation)
            && !compaction.is_aside
            && compaction.shortcuts.latest.as_ref().is_some_and(takes_in)
            && self.has_whole_rows(*generation, *since)
            && (shortcut.follows_restarts || !has_restarted)
    }

    pub fn are_shortcuts_right(&self) -> bool {
        self.compaction.shortcuts.served.iter().all(|served| self.is_right(served))
    }

    /// The one to serve. One that is served stays, unless it reads more partitions.
    pub fn best_shortcut(&self) -> Option<&Shortcut> {
        let Shortcuts { latest, served, .. } = &self.compaction.shortcuts;
        let day = latest.as_ref()?.day;
        served.iter().chain(latest).find(|shortcut| shortcut.day == day && self.is_right(shortcut))
    }
}

#[cfg(test)]
mod tests {
    use bq_cdc_protocol::position::Commit;

    use super::*;
    use crate::state::backlog::Written;
    use crate::state::compaction::Base;
    use crate::time::MICROS_PER_DAY;

    fn shortcut(since: u64, day: i64) -> Shortcut {
        Shortcut { generation: 0, since: Lsn(since), day, shape: String::new(), follows_restarts: true }
    }

    fn serving() -> TableState {
        let mut state = TableState { generation: Some(0), plain_since: Some(0), ..TableState::default() };
        state.compaction.base = Some(Base { generation: 0, columns: Vec::new(), has_soft_deletes: false });
        state.compaction.shortcuts.served = vec![shortcut(100, 5)];
        state.compaction.shortcuts.latest = Some(shortcut(200, 5));
        state
    }

    #[test]
    fn a_served_shortcut_stays_until_a_later_day_can_be_skipped() {
        let mut state = serving();
        assert_eq!(state.best_shortcut(), Some(&shortcut(100, 5)));
        state.compaction.shortcuts.latest = Some(shortcut(300, 6));
        assert_eq!((state.best_shortcut(), state.are_shortcuts_right()), (Some(&shortcut(300, 6)), true));
    }

    #[test]
    fn only_a_late_commit_in_the_tail_widens_it() {
        for (lsn, best) in [(199, shortcut(100, 5)), (200, shortcut(200, 3))] {
            let (mut state, mut written) = (serving(), Written::default());
            written.add(0, &Commit { lsn: Lsn(lsn), xid: 0, time: 4 * MICROS_PER_DAY - 1 }, false);
            assert_eq!(state.compaction.shortcuts.misses(&written), best.day == 3);
            state.compaction.shortcuts.note(&written);
            assert_eq!((state.best_shortcut(), state.are_shortcuts_right()), (Some(&best), best.day == 5));
        }
    }

    #[test]
    fn no_tail_has_a_row_that_lacks_a_value() {
        for (lsn, since) in [(99, Some(100)), (100, Some(200)), (200, None)] {
            let mut state = serving();
            state.note_lacking_values(Lsn(lsn), 0);
            assert_eq!(state.best_shortcut().map(|best| best.since.0), since);
        }
    }
}
