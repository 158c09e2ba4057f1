//! Parsers for the values of arguments. The library has those that files and Python need too.

use std::num::{NonZeroUsize, ParseIntError};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use tightfit_trainer::internal::Choice;

/// Reads one of an enum's names, which `--help` then lists.
pub fn choice<T: Choice + Send + Sync>() -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(T::names()).try_map(|name| T::from_name(&name))
}

pub fn parse_non_zero(text: &str) -> Result<usize, ParseIntError> {
    text.parse().map(NonZeroUsize::get)
}

pub fn parse_minutes(text: &str) -> Result<f64, &'static str> {
    match text.parse() {
        Ok(minutes) if minutes >= 0.0 => Ok(minutes),
        _ => Err("give a number of minutes, such as 10 or 0.5"),
    }
}
