//! The stored form of the values to which views give a type of BigQuery's own, flagged where that cannot hold them.
//!
//! [`crate::googlesql::native`] converts it.

use std::io::Write;

use bq_cdc_protocol::schema::{Element, Native};
use bq_cdc_protocol::types::Type;
use geozero::error::GeozeroError;
use geozero::wkb::Ewkb;
use geozero::wkt::WktWriter;
use geozero::{CoordDimensions, GeomProcessor, GeozeroGeometry};

use super::array;
use super::value::{Converted, Flag, Value};

const WGS84: i32 = 4326;
/// Reading a collection within a collection takes a stack frame.
const MAX_COLLECTION_DEPTH: usize = 32;

/// `text` is Postgres's.
pub fn convert<'a>(native: Native, text: &'a [u8], out: &'a mut Vec<u8>) -> Converted<'a> {
    let outcome = match native {
        Native::Array { element, delimiter, of } => return array(text, (element, delimiter), of, out),
        Native::Vector => return (Value::Text(text), None),
        Native::Interval => {
            interval(&String::from_utf8_lossy(text), out).ok_or("out_of_range").map(|()| None)
        }
        Native::Geography { .. } => geography(text, out),
    };
    match outcome {
        Ok(lost) => (Value::Text(out), lost.and_then(|reason| Flag::new(reason, text))),
        Err(reason) => (Value::Null, Flag::new(reason, text)),
    }
}

fn array<'a>(
    text: &[u8],
    (element, delimiter): (Element, u8),
    of: Type,
    out: &'a mut Vec<u8>,
) -> Converted<'a> {
    let mut lost = text.starts_with(b"{{").then_some("array_dimensions");
    let (value, flag) = array::convert(text, element, delimiter, out, |item| {
        lost = lost.or_else(|| item.map_or(Some("null_element"), |item| unfit(item, of)));
    });
    (value, flag.or_else(|| Flag::new(lost?, text)))
}

/// Why an element with this text has no equal of that type.
fn unfit(text: &[u8], of: Type) -> Option<&'static str> {
    let (whole, fraction) = match of {
        Type::Date | Type::DateTime | Type::Timestamp => {
            return (text.get(4) != Some(&b'-') || text.ends_with(b"BC")).then_some("out_of_range");
        }
        Type::Time => return text.starts_with(b"24").then_some("out_of_range"),
        Type::Numeric => (29, 9),
        Type::BigNumeric => (38, 38),
        _ => return None,
    };
    let text = String::from_utf8_lossy(text);
    let (before, after) =
        text.trim_start_matches('-').split_once('.').unwrap_or((text.trim_start_matches('-'), ""));
    if before.len() > whole || !before.bytes().all(|digit| digit.is_ascii_digit()) {
        return Some("out_of_range");
    }
    (after.trim_end_matches('0').len() > fraction).then_some("too_precise")
}

/// From `1 year 2 mons -3 days +04:05:06` to `1-2 -3 04:05:06`. `None` if it is infinite, or too long for BigQuery.
fn interval(text: &str, out: &mut Vec<u8>) -> Option<()> {
    let (mut words, mut months, mut days, mut time) = (text.split(' '), 0, 0, "0:0:0");
    while let Some(word) = words.next() {
        if word.contains(':') {
            time = word.trim_start_matches('+');
            continue;
        }
        let count: i64 = word.parse::<i32>().ok()?.into();
        match words.next()?.trim_end_matches('s') {
            "year" => months += 12 * count,
            "mon" => months += count,
            _ => days = count,
        }
    }
    let (hours, rest) = time.split_once(':')?;
    let is_whole_hour = rest.bytes().all(|byte| matches!(byte, b'0' | b':'));
    let hours = hours.parse::<i64>().ok()?.abs() + i64::from(!is_whole_hour);
    (months.abs() <= 120_000 && days.abs() <= 3_660_000 && hours <= 87_840_000).then_some(())?;
    let sign = if months < 0 { "-" } else { "" };
    write!(out, "{sign}{}-{} {days} {time}", months.abs() / 12, months.abs() % 12).ok()
}

/// What a shape has that its WKT in two dimensions does not show.
#[derive(Default)]
struct Survey {
    srid: Option<i32>,
    depth: usize,
    has_more_dimensions: bool,
    is_off_the_map: bool,
}

impl GeomProcessor for Survey {
    fn dimensions(&self) -> CoordDimensions {
        CoordDimensions::xyzm()
    }

    fn srid(&mut self, srid: Option<i32>) -> Result<(), GeozeroError> {
        self.srid = self.srid.or(srid);
        Ok(())
    }

    fn xy(&mut self, x: f64, y: f64, _: usize) -> Result<(), GeozeroError> {
        self.is_off_the_map |= !(x.abs() <= 180.0 && y.abs() <= 90.0);
        Ok(())
    }

    fn coordinate(
        &mut self,
        x: f64,
        y: f64,
        z: Option<f64>,
        m: Option<f64>,
        _: Option<f64>,
        _: Option<u64>,
        index: usize,
    ) -> Result<(), GeozeroError> {
        self.has_more_dimensions |= z.or(m).is_some();
        self.xy(x, y, index)
    }

    fn empty_point(&mut self, _: usize) -> Result<(), GeozeroError> {
        Ok(())
    }

    fn geometrycollection_begin(&mut self, _: usize, _: usize) -> Result<(), GeozeroError> {
        self.depth += 1;
        if self.depth > MAX_COLLECTION_DEPTH { Err(GeozeroError::GeometryFormat) } else { Ok(()) }
    }

    fn geometrycollection_end(&mut self, _: usize) -> Result<(), GeozeroError> {
        self.depth -= 1;
        Ok(())
    }
}

/// From PostGIS's EWKB in hex to WKT. Gives the reason for a flag, as an error if there is no stand-in.
fn geography(hex: &[u8], out: &mut Vec<u8>) -> Result<Option<&'static str>, &'static str> {
    const UNSUPPORTED: &str = "unsupported_shape";
    let (shape, mut survey) = (Ewkb(const_hex::decode(hex).map_err(|_| UNSUPPORTED)?), Survey::default());
    shape.process_geom(&mut survey).map_err(|_| UNSUPPORTED)?;
    if survey.srid != Some(WGS84) {
        return Err("not_wgs84");
    } else if survey.is_off_the_map {
        return Err("out_of_range");
    }
    shape.process_geom(&mut WktWriter::new(&mut *out)).map_err(|_| UNSUPPORTED)?;
    let text = String::from_utf8_lossy(out);
    match ["CIRCULAR", "CURVE", "SURFACE", "TRIANGLE", "TIN(", "TIN "].iter().any(|kind| text.contains(kind))
    {
        true => Err(UNSUPPORTED),
        false => Ok(survey.has_more_dimensions.then_some(UNSUPPORTED)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encode::value::tests::shown;

    fn read(native: Native, text: &str) -> (String, Option<&'static str>) {
        let (value, flag) = shown(convert(native, text.as_bytes(), &mut Vec::new()));
        (value, flag.map(|(reason, _)| reason))
    }

    #[test]
    fn an_interval_keeps_its_three_parts() {
        for (text, expected) in [
            ("00:00:00", "0-0 0 00:00:00"),
            ("-1 years -2 mons +3 days -04:05:06.7", "-1-2 3 -04:05:06.7"),
            ("1 mon 1 day", "0-1 1 0:0:0"),
            ("-1 days +87840000:00:00", "0-0 -1 87840000:00:00"),
        ] {
            assert_eq!(read(Native::Interval, text), (expected.into(), None));
        }
        for text in ["infinity", "10000 years 1 mon", "3660001 days", "-87840000:00:00.1"] {
            assert_eq!(read(Native::Interval, text), ("NULL".into(), Some("out_of_range")));
        }
    }

    #[test]
    fn an_array_is_flagged_for_what_array_lacks() {
        let reason = |of, text| read(Native::Array { element: Element::Text, delimiter: b',', of }, text).1;
        assert_eq!(reason(Type::String, r#"{a,"NULL","{{"}"#), None);
        assert_eq!(reason(Type::String, "{a,NULL}"), Some("null_element"));
        assert_eq!(reason(Type::String, "{{a}}"), Some("array_dimensions"));
        assert_eq!(reason(Type::Date, "{2020-01-01,infinity}"), Some("out_of_range"));
        assert_eq!(reason(Type::Numeric, "{-1.5000000000}"), None);
        assert_eq!(reason(Type::Numeric, "{0.0000000001}"), Some("too_precise"));
        assert_eq!(reason(Type::BigNumeric, "{NaN}"), Some("out_of_range"));
    }
}
