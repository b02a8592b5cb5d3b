//! Dates, times and intervals: the forms a writer may send, their ranges, and their text.

use chrono::{Datelike, NaiveDate, NaiveTime, Timelike};

use super::{DateTime, Value};

const DAYS: std::ops::RangeInclusive<i64> = -719_162..=2_932_896;
const SECOND: i64 = 1_000_000;
const HOUR: i64 = 3600 * SECOND;
pub const DAY: i64 = 24 * HOUR;

pub fn date(days: i64) -> Option<Value> {
    DAYS.contains(&days).then_some(Value::Date(days as i32))
}

pub fn timestamp(micros: i64) -> Option<Value> {
    let (seconds, nanos) = (micros.div_euclid(SECOND), micros.rem_euclid(SECOND) as i32 * 1000);
    DAYS.contains(&micros.div_euclid(DAY))
        .then_some(Value::Timestamp(prost_types::Timestamp { seconds, nanos }))
}

/// From hour·2^32 + minute·2^26 + second·2^20 + microseconds.
pub fn time(packed: i64) -> Option<Value> {
    let (seconds, micros) = (packed >> 20, packed & 0xF_FFFF);
    let valid = (0..24).contains(&(seconds >> 12))
        && (seconds >> 6) & 63 < 60
        && seconds & 63 < 60
        && micros < SECOND;
    valid.then(|| Value::Time((seconds << 30) | (micros * 1000)))
}

/// From year·2^46 + month·2^42 + day·2^37 + a packed time.
pub fn datetime(packed: i64) -> Option<Value> {
    time(packed & ((1 << 37) - 1))?;
    date(civil_date(packed >> 20)?.to_epoch_days().into())?;
    Some(Value::DateTime(DateTime { seconds: packed >> 20, nanos: (packed & 0xF_FFFF) as i32 * 1000 }))
}

fn civil_date(seconds: i64) -> Option<NaiveDate> {
    let year = i32::try_from(seconds >> 26).ok()?;
    NaiveDate::from_ymd_opt(year, (seconds >> 22) as u32 & 15, (seconds >> 17) as u32 & 31)
}

fn read_date(text: &str) -> Option<NaiveDate> {
    text.get(..4).filter(|year| year.bytes().all(|byte| byte.is_ascii_digit()))?;
    NaiveDate::parse_from_str(text, "%Y-%m-%d").ok()
}

fn read_time(text: &str) -> Option<i64> {
    let time = NaiveTime::parse_from_str(text, "%H:%M:%S%.f").ok()?;
    let [hour, minute, second, nanos] =
        [time.hour(), time.minute(), time.second(), time.nanosecond()].map(i64::from);
    (nanos % 1000 == 0 && nanos < 1000 * SECOND)
        .then_some((hour << 32) | (minute << 26) | (second << 20) | (nanos / 1000))
}

pub fn parse_date(text: &str) -> Option<Value> {
    date(read_date(text)?.to_epoch_days().into())
}

pub fn parse_time(text: &str) -> Option<Value> {
    time(read_time(text)?)
}

pub fn parse_datetime(text: &str) -> Option<Value> {
    let (day, clock) = text.split_once([' ', 'T', 't']).unwrap_or((text, "00:00:00"));
    let day = read_date(day)?;
    let date = (i64::from(day.year()) << 9) | i64::from((day.month() << 5) | day.day());
    datetime((date << 37) | read_time(clock)?)
}

/// Microseconds since 1970 of a DATE, DATETIME or TIMESTAMP, taking civil times as UTC.
pub fn instant(value: &Value) -> Option<i64> {
    match value {
        Value::Date(days) => Some(i64::from(*days) * DAY),
        Value::Timestamp(at) => Some(at.seconds * SECOND + i64::from(at.nanos / 1000)),
        Value::DateTime(DateTime { seconds, nanos }) => {
            let clock = ((seconds >> 12) & 31) * 3600 + ((seconds >> 6) & 63) * 60 + (seconds & 63);
            Some(
                i64::from(civil_date(*seconds)?.to_epoch_days()) * DAY
                    + clock * SECOND
                    + i64::from(nanos / 1000),
            )
        }
        _ => None,
    }
}

pub fn date_text(days: i32) -> String {
    NaiveDate::from_epoch_days(days).unwrap_or_default().to_string()
}

pub fn time_text(seconds: i64, nanos: i64) -> String {
    let clock = format!("{:02}:{:02}:{:02}", (seconds >> 12) & 31, (seconds >> 6) & 63, seconds & 63);
    if nanos == 0 { clock } else { format!("{clock}.{:06}", nanos / 1000) }
}

pub fn datetime_text(value: DateTime) -> String {
    format!(
        "{}T{}",
        civil_date(value.seconds).unwrap_or_default(),
        time_text(value.seconds, value.nanos.into())
    )
}

/// GoogleSQL's layout: microseconds, days, then the months' sign in bit 31 and their size from bit 13.
pub fn interval(months: i64, days: i64, micros: i64) -> Option<Value> {
    if months.abs() > 120_000 || days.abs() > 3_660_000 || micros.checked_abs()? > 87_840_000 * HOUR {
        return None;
    }
    let months = (u32::from(months < 0) << 31) | ((months.unsigned_abs() as u32) << 13);
    Some(Value::Interval(
        [&micros.to_le_bytes()[..], &(days as i32).to_le_bytes(), &months.to_le_bytes()].concat(),
    ))
}

/// Parses `[±]Y-M [±]D [±]H:M:S[.ffffff]`.
pub fn parse_interval(text: &str) -> Option<Value> {
    fn signed(text: &str) -> (i64, &str) {
        text.strip_prefix('-').map_or((1, text.strip_prefix('+').unwrap_or(text)), |rest| (-1, rest))
    }
    fn number(text: &str, most: i64) -> Option<i64> {
        text.parse().ok().filter(|n| *n <= most && text.bytes().all(|byte| byte.is_ascii_digit()))
    }
    let [(months_sign, months), (days_sign, days), (clock_sign, clock)] =
        text.split(' ').map(signed).collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let (years, months) = months.split_once('-')?;
    let (clock, fraction) = clock.split_once('.').unwrap_or((clock, "0"));
    let [hours, minutes, seconds] = clock.split(':').collect::<Vec<_>>()[..] else { return None };
    let micros = number(hours, 87_840_000)? * HOUR
        + (number(minutes, 59)? * 60 + number(seconds, 59)?) * SECOND
        + number(fraction, SECOND)? * 10_i64.pow(6_usize.checked_sub(fraction.len())? as u32);
    let months = number(years, 10_000)? * 12 + number(months, 11)?;
    interval(months_sign * months, days_sign * number(days, 3_660_000)?, clock_sign * micros)
}

/// Months, days and microseconds.
fn interval_parts(bytes: &[u8]) -> (i64, i64, i64) {
    let bits = bytes.try_into().map_or(0, u128::from_le_bytes);
    let months = (bits >> 109) as i64 & 0x3_FFFF;
    (if bits >> 127 == 1 { -months } else { months }, ((bits >> 64) as i32).into(), bits as i64)
}

/// The length of an interval, with 30 days to a month.
pub fn interval_micros(bytes: &[u8]) -> i64 {
    let (months, days, micros) = interval_parts(bytes);
    (months * 30 + days) * DAY + micros
}

pub fn interval_text(bytes: &[u8]) -> String {
    let (months, days, micros) = interval_parts(bytes);
    let sign = |negative| if negative { "-" } else { "" };
    let (seconds, fraction) = ((micros / SECOND).abs(), (micros % SECOND).abs());
    let fraction = match fraction {
        0 => String::new(),
        _ if fraction % 1000 == 0 => format!(".{:03}", fraction / 1000),
        _ => format!(".{fraction:06}"),
    };
    let clock =
        format!("{}{}:{}:{}{fraction}", sign(micros < 0), seconds / 3600, seconds / 60 % 60, seconds % 60);
    format!("{}{}-{} {days} {clock}", sign(months < 0), months.abs() / 12, months.abs() % 12)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::render;

    fn text(value: Option<Value>) -> String {
        render::text(&value.unwrap(), true)
    }

    #[test]
    fn packed_and_text_forms_agree() {
        assert_eq!(text(time(53_880_152_640)), "12:34:56.123456");
        assert_eq!(time(53_880_152_640), parse_time("12:34:56.123456"));
        assert_eq!(text(datetime(142_439_173_918_417_472)), "2024-02-29T12:34:56.123456");
        assert_eq!(datetime(142_439_173_918_417_472), parse_datetime("2024-02-29 12:34:56.123456"));
    }

    #[test]
    fn ranges_end_where_bigquery_ends_them() {
        assert_eq!(text(date(-719_162)), "0001-01-01");
        assert_eq!(text(parse_date("9999-12-31")), "9999-12-31");
        assert_eq!(text(timestamp(253_402_300_799_999_999)), "253402300799999999");
        let refused = [
            date(-719_163),
            date(2_932_897),
            timestamp(253_402_300_800_000_000),
            timestamp(i64::MIN),
            time(24 << 32),
            time(-1),
            datetime(1_700_000_000_000),
            parse_date("0000-12-31"),
            parse_time("24:00:00"),
            parse_time("23:59:60"),
            parse_datetime("2023-02-29 00:00:00"),
            parse_interval("10000-1 0 0:0:0"),
            parse_interval("1 day"),
        ];
        for (index, value) in refused.into_iter().enumerate() {
            assert_eq!(value, None, "case {index}");
        }
    }

    #[test]
    fn intervals_keep_three_signs() {
        for interval in ["0-0 0 0:10:0", "-1-2 3 -4:5:6.000789", "-0-1 -3660000 87840000:0:0"] {
            assert_eq!(text(parse_interval(interval)), interval);
        }
    }
}
