//! Dates and times. Postgres counts from 2000 and reaches millions of years; BigQuery counts from
//! 1970 and has the years 1 to 9999. A value beyond is clamped, so that it still sorts last or first.
//!
//! The calendar is computed here because the date crates stop far short of Postgres's range.

use std::io::Write;
use std::ops::RangeInclusive;

use bq_cdc_protocol::schema::Kind;

use super::value::{Converted, Flag, Value};
use crate::time::{MICROS_PER_DAY as DAY, POSTGRES_EPOCH_MICROS};

const DAYS_FROM_1970: i64 = POSTGRES_EPOCH_MICROS / DAY;
/// 0001-01-01 and 9999-12-31, counted from 2000.
const FIRST_DAY: i64 = -730_119;
const LAST_DAY: i64 = 2_921_939;
/// From today. BigQuery takes ten years back and one ahead, and this leaves room for a slow request.
const STREAMABLE_DAYS: RangeInclusive<i64> = -3650..=364;

#[inline]
pub fn since_1970(micros: i64) -> i64 {
    micros.saturating_add(POSTGRES_EPOCH_MICROS)
}

#[inline]
pub fn date<'a>(days: i32) -> Converted<'a> {
    let held = i64::from(days).clamp(FIRST_DAY, LAST_DAY);
    let flag = match days {
        _ if held == i64::from(days) => None,
        i32::MIN | i32::MAX => infinite(days < 0),
        _ => out_of_range(days.into(), None, ""),
    };
    (Value::Integer(held + DAYS_FROM_1970), flag)
}

pub fn time(micros: i64, text: &mut Vec<u8>) -> Converted<'_> {
    clock(micros.clamp(0, DAY - 1), text);
    (Value::Text(text), if micros < DAY { None } else { Flag::new("out_of_range", b"24:00:00") })
}

/// What Postgres prints after a timestamp of this kind.
#[inline]
pub fn zone(kind: Kind) -> &'static str {
    if kind == Kind::Timestamp { "" } else { "+00" }
}

pub fn datetime<'a>(micros: i64, zone: &str, text: &'a mut Vec<u8>) -> Converted<'a> {
    let (held, flag) = clamp(micros, zone);
    let (year, month, day) = civil(held.div_euclid(DAY));
    let [century, year, month, day] = [year / 100, year % 100, month, day].map(pair);
    text.extend_from_slice(&[
        century[0], century[1], year[0], year[1], b'-', month[0], month[1], b'-', day[0], day[1], b' ',
    ]);
    clock(held.rem_euclid(DAY), text);
    (Value::Text(text), flag)
}

#[inline]
pub fn timestamp<'a>(micros: i64, zone: &str) -> Converted<'a> {
    let (held, flag) = clamp(micros, zone);
    (Value::Integer(since_1970(held)), flag)
}

/// In microseconds since 1970, if BigQuery can hold it.
#[inline]
pub fn in_range(micros: i64) -> Option<i64> {
    (FIRST_DAY * DAY..(LAST_DAY + 1) * DAY).contains(&micros).then(|| since_1970(micros))
}

#[inline]
fn clamp(micros: i64, zone: &str) -> (i64, Option<Box<Flag>>) {
    let held = micros.clamp(FIRST_DAY * DAY, (LAST_DAY + 1) * DAY - 1);
    let flag = match micros {
        _ if held == micros => None,
        i64::MIN | i64::MAX => infinite(micros < 0),
        _ => out_of_range(micros.div_euclid(DAY), Some(micros.rem_euclid(DAY)), zone),
    };
    (held, flag)
}

/// Flags a value of a partitioning column for which BigQuery would refuse the whole row.
pub fn unstreamable(kind: Kind, cell: &[u8], now: i64) -> Option<Box<Flag>> {
    let (days, time, zone, is_infinite) = match kind {
        Kind::Date => {
            let days = i32::from_le_bytes(*cell.first_chunk()?);
            (days.into(), None, "", matches!(days, i32::MIN | i32::MAX))
        }
        _ => {
            let micros = i64::from_le_bytes(*cell.first_chunk()?);
            (
                micros.div_euclid(DAY),
                Some(micros.rem_euclid(DAY)),
                zone(kind),
                matches!(micros, i64::MIN | i64::MAX),
            )
        }
    };
    if STREAMABLE_DAYS.contains(&(days - now.div_euclid(DAY))) {
        return None;
    }
    let mut flag = if is_infinite { infinite(days < 0) } else { out_of_range(days, time, zone) }?;
    flag.reason = "outside_partitions";
    Some(flag)
}

/// The hours since 2000 of a timestamp's cell. `None` for a date's.
pub fn hour(cell: &[u8]) -> Option<i64> {
    Some(i64::from_le_bytes(*cell.first_chunk()?).div_euclid(DAY / 24))
}

#[cold]
fn infinite(negative: bool) -> Option<Box<Flag>> {
    Flag::new("infinite", if negative { b"-infinity" } else { b"infinity" })
}

/// Flags the value with its text as Postgres prints it in ISO style and UTC.
#[cold]
fn out_of_range(days: i64, time: Option<i64>, zone: &str) -> Option<Box<Flag>> {
    let (year, month, day) = civil(days);
    let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
    let mut text = format!("{year:04}-{month:02}-{day:02}").into_bytes();
    if let Some(time) = time {
        text.push(b' ');
        clock(time, &mut text);
    }
    let _ = write!(text, "{zone}{era}");
    Flag::new("out_of_range", &text)
}

fn pair(value: i64) -> [u8; 2] {
    [b'0' + (value / 10) as u8, b'0' + (value % 10) as u8]
}

fn clock(micros: i64, text: &mut Vec<u8>) {
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    let [hour, minute, second] = [seconds / 3600, seconds / 60 % 60, seconds % 60].map(pair);
    text.extend_from_slice(&[hour[0], hour[1], b':', minute[0], minute[1], b':', second[0], second[1]]);
    if fraction != 0 {
        text.push(b'.');
        text.extend([fraction / 10_000, fraction / 100 % 100, fraction % 100].map(pair).as_flattened());
        while text.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

/// Year, month and day in the proleptic Gregorian calendar, where the year 0 is 1 BC.
fn civil(days: i64) -> (i64, i64, i64) {
    // Counted from 1 March 2000, a leap day is the last day of its year, and so is the extra one
    // of four years and of four centuries.
    let days = days - 60;
    let (cycles, days) = (days.div_euclid(146_097), days.rem_euclid(146_097));
    let centuries = (days / 36_524).min(3);
    let days = days - centuries * 36_524;
    let (quads, days) = (days / 1461, days % 1461);
    let years = (days / 365).min(3);
    let days = days - years * 365;
    // From March on, every five months have 153 days.
    let months = (5 * days + 2) / 153;
    let year = 2000 + cycles * 400 + centuries * 100 + quads * 4 + years + months / 10;
    (year, (months + 2) % 12 + 1, days - (153 * months + 2) / 5 + 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encode::value::tests::shown;

    #[test]
    fn the_calendar_counts_every_day_of_bigquerys_range() {
        let mut expected = (1, 1, 1);
        for days in FIRST_DAY..=LAST_DAY {
            assert_eq!(civil(days), expected);
            let (year, month, day) = expected;
            let leap = i64::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0));
            let length = [31, 28 + leap, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month as usize - 1];
            expected =
                if day < length { (year, month, day + 1) } else { (year + month / 12, month % 12 + 1, 1) };
        }
        assert_eq!(expected, (10_000, 1, 1));
    }

    #[test]
    fn values_beyond_the_range_are_clamped_and_keep_their_text() {
        let flagged = |text: &str| Some(("out_of_range", text.to_owned()));
        assert_eq!(shown(date(FIRST_DAY as i32 - 1)), ("-719162".into(), flagged("0001-12-31 BC")));
        assert_eq!(shown(date(i32::MAX)), ("2932896".into(), Some(("infinite", "infinity".into()))));
        let late = (LAST_DAY + 1) * DAY + 500_000;
        assert_eq!(
            shown(timestamp(late, "+00")),
            ("253402300799999999".into(), flagged("10000-01-01 00:00:00.5+00"))
        );
        assert_eq!(shown(datetime(-1, "", &mut Vec::new())), ("1999-12-31 23:59:59.999999".into(), None));
        assert_eq!(shown(time(DAY, &mut Vec::new())), ("23:59:59.999999".into(), flagged("24:00:00")));
    }
}
