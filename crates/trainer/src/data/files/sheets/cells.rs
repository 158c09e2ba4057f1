//! A spreadsheet's values, spelled as the user would have typed them.

use calamine::{Data, ExcelDateTime};
use jiff::SignedDuration;

use crate::data::cell::Cell;
use crate::data::json_text::json_string;

const SECONDS_A_DAY: f64 = 86_400.0;

/// `format` is the cell's number format, such as `0.00`.
pub fn to_cell(value: &Data, format: Option<&str>) -> Cell {
    match value {
        Data::Empty => Cell::Null,
        // Only a text of several lines keeps the spaces around it, as when the sheet is saved as CSV.
        Data::String(text) if text.trim().contains('\n') => Cell::Text(text.clone()),
        Data::String(text) => Cell::from_text(text.trim().into()),
        Data::Bool(flag) => Cell::Json(flag.to_string()),
        Data::Int(number) => Cell::Json(number.to_string()),
        Data::Float(number) if number.is_finite() => formatted(*number, format.unwrap_or_default()),
        Data::DateTime(time) => Cell::Text(excel_time(time)),
        Data::DateTimeIso(time) => Cell::Text(time.trim_end_matches("T00:00:00").replace('T', " ")),
        Data::DurationIso(text) => match text.parse::<SignedDuration>() {
            Ok(duration) => Cell::Text(clock(duration.as_secs_f64())),
            Err(_) => Cell::Text(text.clone()),
        },
        Data::Float(_) | Data::Error(_) => Cell::Unusable {
            json: json_string(&value.to_string()),
            problem: "is a spreadsheet's error, such as #N/A. Correct it, or remove the row",
        },
    }
}

/// A number's digits. Spreadsheets show 15, so that 0.1 + 0.2 is 0.3. A whole number keeps all, as it may be an id.
fn digits(number: f64) -> String {
    if number.fract() == 0.0 {
        return number.to_string();
    }
    format!("{number:.14e}").parse().unwrap_or(number).to_string()
}

/// Typing `50%`, `1.10` or `007` leaves a number and a format such as `0%`, `0.00` or `000`. This puts the sign and the
/// zeros back, and never rounds a digit away. Other formats are ignored.
fn formatted(number: f64, format: &str) -> Cell {
    let is_percentage = format.ends_with('%');
    let zeros = format.trim_end_matches('%');
    if zeros.is_empty() || !zeros.chars().all(|letter| matches!(letter, '0' | '.')) {
        return Cell::Json(digits(number));
    }
    let digits = digits(if is_percentage { 100.0 * number.abs() } else { number.abs() });
    let (whole, fraction) = split_at_point(&digits);
    let (whole_zeros, fraction_zeros) = split_at_point(zeros);

    let mut text = String::from(if number < 0.0 { "-" } else { "" });
    text += &"0".repeat(whole_zeros.len().saturating_sub(whole.len()));
    text += whole;
    if !fraction.is_empty() || !fraction_zeros.is_empty() {
        text += ".";
        text += fraction;
        text += &"0".repeat(fraction_zeros.len().saturating_sub(fraction.len()));
    }
    if is_percentage {
        text += "%";
    }
    // JSON's numbers have neither a percent sign nor leading zeros.
    let has_leading_zeros = whole_zeros.len() > whole.len();
    if is_percentage || has_leading_zeros { Cell::Text(text) } else { Cell::Json(text) }
}

/// The text before a decimal point, and the text after it.
fn split_at_point(text: &str) -> (&str, &str) {
    text.split_once('.').unwrap_or((text, ""))
}

/// A duration as hours, minutes and seconds, such as `10:30:00`.
fn clock(seconds: f64) -> String {
    let sign = if seconds < 0.0 { "-" } else { "" };
    let seconds = seconds.abs().round() as u64;
    format!("{sign}{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

/// A date, a date with its time, or a time alone. Excel counts in days, so a value below 1 has no date.
fn excel_time(time: &ExcelDateTime) -> String {
    if !time.is_datetime() || time.as_f64() < 1.0 {
        return clock(time.as_f64() * SECONDS_A_DAY);
    }
    let (year, month, day, hour, minute, second, _) = time.to_ymd_hms_milli();
    let date = format!("{year:04}-{month:02}-{day:02}");
    let is_midnight = hour == 0 && minute == 0 && second == 0;
    if is_midnight { date } else { format!("{date} {hour:02}:{minute:02}:{second:02}") }
}
