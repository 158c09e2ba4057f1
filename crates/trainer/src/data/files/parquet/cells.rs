//! Parquet's values, spelled as the user would have written them.

use half::f16;
use jiff::Timestamp;
use jiff::tz::Offset;
use parquet::basic::{LogicalType, TimeUnit};
use parquet::record::{Field, Row as Members};
use parquet::schema::types::Type;

use crate::data::cell::Cell;
use crate::data::json_text::json_string;
use crate::data::shapes::names::{SPEAKER, SPEECH};
use crate::data::shapes::turns::role_of;

const NOT_TEXT: &str = "has bytes that are not UTF-8 text";

/// The cell of a top-level field, whose type is `kind`. A list, a map or a struct becomes JSON.
pub fn to_cell(field: Field, kind: &Type) -> Cell {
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

/// The cell of a field that has no members. Its logical type says what a number or bytes stand for.
fn scalar(field: &Field, kind: &Type) -> Cell {
    let logical = kind.get_basic_info().logical_type_ref();
    let is_utc = matches!(logical, Some(LogicalType::Timestamp(stamp)) if stamp.is_adjusted_to_u_t_c);
    match (field, logical) {
        (Field::Str(text), _) => Cell::Text(text.clone()),
        (Field::Bytes(bytes), Some(LogicalType::Uuid)) => Cell::Text(uuid(bytes.data())),
        (Field::Bytes(bytes), _) => match str::from_utf8(bytes.data()) {
            Ok(text) => Cell::Text(text.into()),
            Err(_) => Cell::Unusable { json: field.to_json_value().to_string(), problem: NOT_TEXT },
        },
        (Field::Float(number), _) => float(*number),
        (Field::Float16(number), _) => float(shortest_decimal(*number)),
        (Field::Decimal(_), _) => Cell::Json(field.to_string().trim_end_matches('.').into()),
        (Field::Date(_), _) => Cell::Text(field.to_string()),
        (Field::TimestampMillis(count), _) => timestamp(*count, 1_000_000, is_utc),
        (Field::TimestampMicros(count), _) => timestamp(*count, 1_000, is_utc),
        (Field::Long(count), Some(LogicalType::Timestamp(stamp))) => {
            timestamp(*count, nanoseconds_in(&stamp.unit), is_utc)
        }
        (Field::TimeMillis(count), _) => time_of_day((*count).into(), 1_000_000),
        (Field::TimeMicros(count), _) => time_of_day(*count, 1_000),
        (Field::Long(count), Some(LogicalType::Time(time))) => time_of_day(*count, nanoseconds_in(&time.unit)),
        _ => match field.to_json_value() {
            value if value.is_null() => Cell::Null,
            value => Cell::Json(value.to_string()),
        },
    }
}

/// A moment that is `count` units after 1970 began.
fn timestamp(count: i64, unit_nanoseconds: i128, is_utc: bool) -> Cell {
    let Some(time) = civil_time(i128::from(count) * unit_nanoseconds) else {
        return Cell::Unusable { json: count.to_string(), problem: "has a time that is out of range" };
    };
    let offset = if is_utc { "+00:00" } else { "" };
    Cell::Text(format!("{} {}{offset}", time.date(), time.time()))
}

/// A time that is `count` units after midnight.
fn time_of_day(count: i64, unit_nanoseconds: i128) -> Cell {
    match civil_time(i128::from(count) * unit_nanoseconds) {
        Some(time) => Cell::Text(time.time().to_string()),
        None => Cell::Null,
    }
}

fn nanoseconds_in(unit: &TimeUnit) -> i128 {
    match unit {
        TimeUnit::MILLIS => 1_000_000,
        TimeUnit::MICROS => 1_000,
        TimeUnit::NANOS => 1,
    }
}

fn civil_time(nanoseconds: i128) -> Option<jiff::civil::DateTime> {
    Timestamp::from_nanosecond(nanoseconds).ok().map(|time| Offset::UTC.to_datetime(time))
}

/// The fewest digits that give this `f32`. NaN becomes null, as that is how pandas writes a missing number.
fn float(number: f32) -> Cell {
    if !number.is_finite() {
        return Cell::Null;
    }
    serde_json::to_string(&number).map_or(Cell::Null, Cell::Json)
}

/// The number with the fewest digits that rounds to `half`.
fn shortest_decimal(half: f16) -> f32 {
    let mut rounded = (0..5).filter_map(|decimals| format!("{:.decimals$e}", half.to_f32()).parse().ok());
    rounded.find(|number| f16::from_f32(*number) == half).unwrap_or(half.to_f32())
}

fn uuid(bytes: &[u8]) -> String {
    let mut text = String::new();
    for (at, byte) in bytes.iter().enumerate() {
        if matches!(at, 4 | 6 | 8 | 10) {
            text.push('-');
        }
        text += &format!("{byte:02x}");
    }
    text
}

/// The type of the member `name` of a field or, without a name, the type of the scalar in it. Lists and maps wrap
/// that type in groups that have one member.
fn inner_type<'a>(mut kind: &'a Type, name: Option<&str>) -> &'a Type {
    while kind.is_group() {
        let members = kind.get_fields();
        if let Some(member) = members.iter().find(|member| Some(member.name()) == name) {
            return member;
        }
        let [only] = members else { break };
        kind = only;
    }
    kind
}

/// Whether a struct is a turn of a conversation: it has a known speaker, and a member for what is said.
fn is_turn(members: &Members) -> bool {
    let has_speech = members.get_column_iter().any(|(name, _)| SPEECH.contains(&name.as_str()));
    let has_known_speaker = members.get_column_iter().any(|(name, value)| {
        SPEAKER.contains(&name.as_str()) && role_of(scalar_text(value).unwrap_or_default()).is_some()
    });
    has_speech && has_known_speaker
}

/// The text of a field that is a string, or bytes that spell one.
fn scalar_text(field: &Field) -> Option<&str> {
    match field {
        Field::Str(text) => Some(text),
        Field::Bytes(bytes) => str::from_utf8(bytes.data()).ok(),
        _ => None,
    }
}

/// Writes a nested field as JSON.
struct JsonWriter {
    json: String,
    /// Whether every value so far can be trained on.
    is_text: bool,
}

impl JsonWriter {
    /// Writes the comma before any item but the first.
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

    /// `depth` is how many lists, maps and structs are around the field.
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
                // Every struct of a column has every member, with null where the user wrote none, so nulls are left
                // out. A turn keeps them, as they say that its `content` is empty rather than missing.
                let keeps_nulls = depth == 1 && is_turn(members);
                self.json.push('{');
                for (name, value) in members.get_column_iter() {
                    if keeps_nulls || *value != Field::Null {
                        self.write_entry(name, value, inner_type(kind, Some(name)), depth + 1);
                    }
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
                if matches!(cell, Cell::Unusable { .. }) {
                    self.is_text = false;
                }
                cell.write_json(&mut self.json);
            }
        }
    }
}
