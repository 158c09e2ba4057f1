//! A spreadsheet's values, spelled as the user would have typed them.

use calamine::{Data, ExcelDateTime};
use jiff::SignedDuration;

use crate::data::cell::{Cell, json_string};

const SECONDS_A_DAY: f64 = 86_400.0;

/// `format` is the cell's number format, such as `0.00`.
pub(super) fn cell(value: &Data, format: Option<&str>) -> Cell {
    match value {
        Data::Empty => Cell::Null,
        // As when the sheet is saved as CSV, where only a cell of several lines would get quotes.
        Data::String(text) if text.trim().contains('\n') => Cell::Text(text.clone()),
        Data::String(text) => Cell::from_text(text.trim().into()),
        Data::Bool(flag) => Cell::Json(flag.to_string()),
        Data::Int(number) => Cell::Json(number.to_string()),
        Data::Float(number) if number.is_finite() => formatted(*number, format.unwrap_or_default()),
        Data::DateTime(time) => Cell::Text(excel_time(time)),
        Data::DateTimeIso(time) => Cell::Text(time.trim_end_matches("T00:00:00").replace('T', " ")),
        Data::DurationIso(text) => {
            Cell::Text(text.parse().map_or_else(|_| text.clone(), |time: SignedDuration| clock(time.as_secs_f64())))
        }
        Data::Float(_) | Data::Error(_) => Cell::Unusable {
            json: json_string(&value.to_string()),
            problem: "is a spreadsheet's error, such as #N/A. Correct it, or remove the row",
        },
    }
}

/// Spreadsheets keep 15 digits, so that 0.1 + 0.2 is 0.3. A whole number may be an id with more.
fn digits(number: f64) -> String {
    if number.fract() == 0.0 {
        return number.to_string();
    }
    format!("{number:.14e}").parse().unwrap_or(number).to_string()
}

/// Typing `50%`, `1.10` or `007` leaves a number and a format such as `0%`, `0.00` or `000`. No digit is rounded away.
fn formatted(number: f64, format: &str) -> Cell {
    let is_percentage = format.ends_with('%');
    let zeros = format.trim_end_matches('%');
    if zeros.is_empty() || !zeros.chars().all(|letter| matches!(letter, '0' | '.')) {
        return Cell::Json(digits(number));
    }
    let split = |text| str::split_once(text, '.').unwrap_or((text, ""));
    let digits = digits(if is_percentage { 100.0 * number.abs() } else { number.abs() });
    let (whole, fraction) = split(&digits);
    let (whole_zeros, fraction_zeros) = split(zeros);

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
    // JSON has no such numbers.
    if is_percentage || whole_zeros.len() > whole.len() { Cell::Text(text) } else { Cell::Json(text) }
}

fn clock(seconds: f64) -> String {
    let sign = if seconds < 0.0 { "-" } else { "" };
    let seconds = seconds.abs().round() as u64;
    format!("{sign}{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

fn excel_time(time: &ExcelDateTime) -> String {
    if !time.is_datetime() || time.as_f64() < 1.0 {
        return clock(time.as_f64() * SECONDS_A_DAY);
    }
    let (year, month, day, hour, minute, second, _) = time.to_ymd_hms_milli();
    let date = format!("{year:04}-{month:02}-{day:02}");
    if (hour, minute, second) == (0, 0, 0) { date } else { format!("{date} {hour:02}:{minute:02}:{second:02}") }
}
