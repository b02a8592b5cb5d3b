//! Which rows to write for the tables of one dataset.
//!
//! Tables that keep up have the same time, so they *follow* one row, the clock, and a tick writes only that.
//! The clock moves once every table that has fallen behind has a time of its own in BigQuery. Each session has
//! another clock, so the rows that an earlier one left stand still.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bq_cdc_protocol::TableId;

use super::reading::{Known, REMOVED, Reading};
use super::store::{Row, Value};
use crate::time::Time;

/// The clock waits for the tables that are this close to the first, since a row of their own costs more.
const NEAR_MICROS: i64 = 2_000_000;
/// Everything is written again this often, in case BigQuery has lost a row.
const REWRITE_EVERY: Duration = Duration::from_secs(3600);
/// How many times wait for a table's `max_staleness` to pass, at most.
const MAX_WAITING: u32 = 64;

/// A table's time, as it is written.
#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Own(Option<i64>),
    /// It had this when it began to.
    Follows(i64),
}

struct Entry {
    reading: Reading,
    /// What queries are certain to show. `None` if nothing is known in this session.
    shown: Option<Option<i64>>,
    /// Times that queries show once they are old enough, each with when it was read and what had been sent by then.
    waiting: VecDeque<(Time, i64, u64)>,
    /// What had been sent by the last that was.
    settled: Option<u64>,
    is_gone: bool,
    /// What BigQuery is to have, and whether it is certain to.
    state: (&'static str, bool),
    mark: Option<(Mark, bool)>,
}

impl Entry {
    fn take(&mut self, reading: Reading, now: Time) {
        let Reading { known, staleness, sent, .. } = reading;
        match known {
            Known::Nothing => {}
            Known::Void => (self.shown, self.waiting, self.settled) = (Some(None), VecDeque::new(), None),
            Known::Through(time) => match self.waiting.back_mut() {
                Some(last) if last.2 == sent => last.1 = time,
                Some(last) if now.since(last.0) < staleness / MAX_WAITING => {}
                _ => self.waiting.push_back((now, time, sent)),
            },
        }
        while let Some((_, time, sent)) = self
            .waiting
            .pop_front_if(|first| now.since(first.0) >= staleness || Some(first.2) == self.settled)
        {
            (self.shown, self.settled) = (self.shown.max(Some(Some(time))), Some(sent));
        }
        self.reading = reading;
    }

    fn time(&self) -> Option<i64> {
        self.shown.flatten()
    }
}

pub struct Roster {
    clock: String,
    /// The clock's time, and whether BigQuery is certain to have it.
    common: Option<(i64, bool)>,
    entries: BTreeMap<TableId, Entry>,
    /// Orders the rows of this session.
    sequence: i64,
    rewritten_at: Time,
}

impl Roster {
    /// No other roster has had the name `clock`.
    pub fn new(clock: String, now: Time) -> Self {
        Self { clock, common: None, entries: BTreeMap::new(), sequence: 0, rewritten_at: now }
    }

    /// Takes a reading of each table that the dataset has now.
    pub fn take(&mut self, readings: Vec<Reading>, now: Time) {
        self.entries.values_mut().for_each(|entry| entry.is_gone = true);
        for reading in readings {
            let new = || Entry {
                reading: reading.clone(),
                shown: None,
                waiting: VecDeque::new(),
                settled: None,
                is_gone: false,
                state: (reading.state, false),
                mark: None,
            };
            let entry = self.entries.entry(reading.id).or_insert_with(new);
            // Its rows may have lost to those of the table that had its name.
            if entry.reading.began_at != reading.began_at {
                (entry.state.1, entry.mark) = (false, entry.mark.map(|(mark, _)| (mark, false)));
            }
            entry.is_gone = false;
            entry.take(reading, now);
        }
        if now.since(self.rewritten_at) >= REWRITE_EVERY {
            self.rewritten_at = now;
            self.doubt();
        }
        let times = || self.entries.values().filter(|entry| !entry.is_gone).filter_map(Entry::time);
        let near = times().max().and_then(|first| times().filter(|&time| time >= first - NEAR_MICROS).min());
        if let Some(near) = near.filter(|&near| self.common.is_none_or(|(common, _)| common < near)) {
            self.common = Some((near, false));
        }
        let common = self.common.map(|(common, _)| common);
        for entry in self.entries.values_mut() {
            let state = if entry.is_gone { REMOVED } else { entry.reading.state };
            entry.state = (state, entry.state == (state, true));
            let Some(shown) = entry.shown else { continue };
            let follows =
                state == "streaming" && shown >= common && common >= Some(entry.reading.whole_since);
            let mark = match (entry.mark, shown) {
                (Some((Mark::Follows(since), _)), _) if follows => Mark::Follows(since),
                (_, Some(time)) if follows => Mark::Follows(time),
                _ => Mark::Own(shown),
            };
            entry.mark = Some((mark, entry.mark == Some((mark, true))));
        }
    }

    /// Whether a table has begun to write to the dataset, which may not exist until then.
    pub fn has_begun(&self) -> bool {
        self.entries.values().any(|entry| entry.reading.began_at != 0)
    }

    /// Whether BigQuery has yet to learn that a table was removed.
    pub fn has_removal(&self) -> bool {
        self.entries.values().any(|entry| entry.state == (REMOVED, false))
    }

    /// The rows of the tables, and then that of the clock. Each list may be written only once those before it are.
    /// `clock_time` is this machine's, in microseconds since 2000.
    pub fn due(&mut self, clock_time: i64) -> [Vec<Row>; 2] {
        self.sequence = clock_time.max(self.sequence + 1);
        let mut rows = Vec::new();
        for Entry { reading, state, mark, .. } in self.entries.values() {
            let row =
                |value| Row { name: reading.name.clone(), value, order: (reading.began_at, self.sequence) };
            match state {
                (_, true) => {}
                (REMOVED, _) if reading.began_at == 0 => rows.push(row(Value::State(None))),
                (state, _) => rows.push(row(Value::State(Some(state)))),
            }
            rows.extend(mark.filter(|(_, is_written)| !is_written).map(|(mark, _)| match mark {
                Mark::Own(time) => row(Value::Time(time, None)),
                Mark::Follows(since) => row(Value::Time(Some(since), Some(self.clock.clone()))),
            }));
        }
        let clock = self.common.filter(|(_, is_written)| !is_written).map(|(time, _)| Row {
            name: self.clock.clone(),
            value: Value::Clock(time),
            order: (0, self.sequence),
        });
        [rows, Vec::from_iter(clock)]
    }

    /// All that was due is in BigQuery. Gives the times that the view has now.
    pub fn confirm(&mut self) -> Vec<(TableId, Option<i64>)> {
        let has_moved = self.common.is_some_and(|(_, is_written)| !is_written);
        self.common = self.common.map(|(time, _)| (time, true));
        self.entries.retain(|_, entry| !entry.is_gone);
        let mut times = Vec::new();
        for (&id, entry) in &mut self.entries {
            entry.state.1 = true;
            let Some((mark, is_written)) = &mut entry.mark else { continue };
            match (*mark, std::mem::replace(is_written, true)) {
                (Mark::Own(time), false) => times.push((id, time)),
                (Mark::Follows(since), was_written) if has_moved || !was_written => {
                    times.push((id, self.common.map(|(common, _)| common.max(since))));
                }
                _ => {}
            }
        }
        times
    }

    /// BigQuery may have any of the rows that were sent, or have lost them.
    pub fn doubt(&mut self) {
        self.common = self.common.map(|(time, _)| (time, false));
        for entry in self.entries.values_mut() {
            (entry.state.1, entry.mark) = (false, entry.mark.map(|(mark, _)| (mark, false)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000;

    fn reading(id: TableId, known: Known) -> Reading {
        let (name, staleness) = (id.to_string(), Duration::ZERO);
        Reading { id, name, began_at: 1, state: "streaming", known, whole_since: 0, staleness, sent: 0 }
    }

    /// How many rows it writes, and the times that it reports.
    fn tick(
        roster: &mut Roster,
        readings: Vec<Reading>,
        second: u64,
    ) -> (usize, Vec<(TableId, Option<i64>)>) {
        roster.take(readings, Time(Duration::from_secs(second)));
        (roster.due(0).concat().len(), roster.confirm())
    }

    #[test]
    fn a_thousand_tables_that_keep_up_take_one_row() {
        let mut roster = Roster::new("clock".into(), Time::default());
        let all = |time| Vec::from_iter((0..1000).map(|id| reading(id, Known::Through(time))));
        assert_eq!(tick(&mut roster, all(SECOND), 1).0, 2001);
        assert_eq!(tick(&mut roster, all(20 * SECOND), 20).0, 1);
        let mut readings = all(40 * SECOND);
        readings[0].known = Known::Nothing;
        let (rows, times) = tick(&mut roster, readings, 40);
        assert_eq!((rows, &times[..2]), (2, &[(0, Some(20 * SECOND)), (1, Some(40 * SECOND))][..]));
    }

    #[test]
    fn a_time_waits_for_max_staleness_unless_nothing_was_sent() {
        let mut roster = Roster::new("clock".into(), Time::default());
        let mut time = |second: u64, sent| {
            let known = Known::Through(second as i64 * SECOND);
            let stale = Reading { staleness: Duration::from_secs(60), sent, ..reading(0, known) };
            tick(&mut roster, vec![stale], second).1.first().and_then(|(_, time)| Some((*time)? / SECOND))
        };
        assert_eq!([time(1, 0), time(30, 1), time(61, 1), time(89, 1)], [None, None, Some(1), None]);
        assert_eq!([time(90, 1), time(100, 1), time(110, 2)], [Some(90), Some(100), None]);
    }
}
