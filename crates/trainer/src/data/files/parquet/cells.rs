//! Parquet's values, spelled as the user would have written them.

use half::f16;
use jiff::Timestamp;
use jiff::tz::Offset;
use parquet::basic::{LogicalType, TimeUnit};
use parquet::record::Field;
use parquet::schema::types::Type;

use crate::data::cell::{Cell, json_string};

const NOT_TEXT: &str = "has bytes that are not UTF-8 text";

/// A top-level field, whose type is `kind`.
pub(super) fn cell(field: Field, kind: &Type) -> Cell {
    match field {
        Field::Str(text) => Cell::Text(text),
        Field::Group(_) | Field::ListInternal(_) | Field::MapInternal(_) => {
            let mut writer = JsonWriter { json: String::new(), is_text: true };
            writer.write(&field, kind, 0);
            let JsonWriter { json, is_text } = writer;
            if is_text { Cell::Json(json) } else { Cell::Unusable { json, problem: NOT_TEXT } }
        }
        _ => scalar(&field, kind),
    }
}

fn scalar(field: &Field, kind: &Type) -> Cell {
    let logical = kind.get_basic_info().logical_type_ref();
    let is_utc = matches!(logical, Some(LogicalType::Timestamp(stamp)) if stamp.is_adjusted_to_u_t_c);
    let timestamp = |count: i64, nanoseconds_each: i128| match civil_time(i128::from(count) * nanoseconds_each) {
        Some(time) => Cell::Text(format!("{} {}{}", time.date(), time.time(), if is_utc { "+00:00" } else { "" })),
        None => Cell::Unusable { json: count.to_string(), problem: "has a time that is out of range" },
    };
    let time_of_day = |count: i64, nanoseconds_each: i128| {
        civil_time(i128::from(count) * nanoseconds_each).map_or(Cell::Null, |time| Cell::Text(time.time().to_string()))
    };
    match (field, logical) {
        (Field::Str(text), _) => Cell::Text(text.clone()),
        (Field::Bytes(bytes), Some(LogicalType::Uuid)) => Cell::Text(uuid(bytes.data())),
        (Field::Bytes(bytes), _) => match str::from_utf8(bytes.data()) {
            Ok(text) => Cell::Text(text.into()),
            Err(_) => Cell::Unusable { json: field.to_json_value().to_string(), problem: NOT_TEXT },
        },
        (Field::Float(number), _) => float(*number),
        (Field::Float16(number), _) => float(shortest(*number)),
        (Field::Decimal(_), _) => Cell::Json(field.to_string().trim_end_matches('.').into()),
        (Field::Date(_), _) => Cell::Text(field.to_string()),
        (Field::TimestampMillis(count), _) => timestamp(*count, 1_000_000),
        (Field::TimestampMicros(count), _) => timestamp(*count, 1_000),
        (Field::Long(count), Some(LogicalType::Timestamp(stamp))) => timestamp(*count, nanoseconds(&stamp.unit)),
        (Field::TimeMillis(count), _) => time_of_day((*count).into(), 1_000_000),
        (Field::TimeMicros(count), _) => time_of_day(*count, 1_000),
        (Field::Long(count), Some(LogicalType::Time(time))) => time_of_day(*count, nanoseconds(&time.unit)),
        _ => match field.to_json_value() {
            value if value.is_null() => Cell::Null,
            value => Cell::Json(value.to_string()),
        },
    }
}

fn nanoseconds(unit: &TimeUnit) -> i128 {
    match unit {
        TimeUnit::MILLIS => 1_000_000,
        TimeUnit::MICROS => 1_000,
        TimeUnit::NANOS => 1,
    }
}

fn civil_time(nanoseconds: i128) -> Option<jiff::civil::DateTime> {
    Timestamp::from_nanosecond(nanoseconds).ok().map(|time| Offset::UTC.to_datetime(time))
}

/// The fewest digits that give this `f32`. NaN is how pandas writes a missing number.
fn float(number: f32) -> Cell {
    serde_json::to_string(&number).ok().filter(|_| number.is_finite()).map_or(Cell::Null, Cell::Json)
}

/// The number with the fewest digits that rounds to `half`.
fn shortest(half: f16) -> f32 {
    let mut rounded = (0..5).filter_map(|decimals| format!("{:.decimals$e}", half.to_f32()).parse().ok());
    rounded.find(|number| f16::from_f32(*number) == half).unwrap_or(half.to_f32())
}

fn uuid(bytes: &[u8]) -> String {
    let byte = |(at, byte): (usize, &u8)| format!("{}{byte:02x}", if matches!(at, 4 | 6 | 8 | 10) { "-" } else { "" });
    bytes.iter().enumerate().map(byte).collect()
}

/// The type of a field's member `name` or, without a name, of a scalar. Lists and maps wrap it in groups of one.
fn inner_type<'a>(mut kind: &'a Type, name: Option<&str>) -> &'a Type {
    while kind.is_group() {
        let members = kind.get_fields();
        match (members.iter().find(|member| Some(member.name()) == name), members) {
            (Some(member), _) => return member,
            (None, [only]) => kind = only,
            (None, _) => break,
        }
    }
    kind
}

struct JsonWriter {
    json: String,
    is_text: bool,
}

impl JsonWriter {
    fn separate(&mut self) {
        if !self.json.ends_with(['[', '{']) {
            self.json.push(',');
        }
    }

    fn write_entry(&mut self, name: &str, value: &Field, kind: &Type, depth: usize) {
        self.separate();
        self.json.push_str(&json_string(name));
        self.json.push(':');
        self.write(value, kind, depth);
    }

    fn write(&mut self, field: &Field, kind: &Type, depth: usize) {
        match field {
            Field::ListInternal(list) => {
                self.json.push('[');
                for element in list.elements() {
                    self.separate();
                    self.write(element, kind, depth + 1);
                }
                self.json.push(']');
            }
            Field::Group(members) => {
                // Every struct of a column has every member, with null where the user wrote none. In a turn that
                // does no harm, and says that its `content` is empty rather than missing.
                let is_turn = depth == 1 && members.get_column_iter().any(|(name, _)| name == "role" || name == "from");
                self.json.push('{');
                for (name, value) in members.get_column_iter().filter(|(_, value)| is_turn || **value != Field::Null) {
                    self.write_entry(name, value, inner_type(kind, Some(name)), depth + 1);
                }
                self.json.push('}');
            }
            Field::MapInternal(map) => {
                self.json.push('{');
                for (key, value) in map.entries() {
                    let name = scalar(key, inner_type(kind, Some("key")));
                    self.write_entry(name.as_written(), value, inner_type(kind, Some("value")), depth + 1);
                }
                self.json.push('}');
            }
            _ => {
                let cell = scalar(field, inner_type(kind, None));
                self.is_text &= !matches!(cell, Cell::Unusable { .. });
                cell.write_json(&mut self.json);
            }
        }
    }
}
