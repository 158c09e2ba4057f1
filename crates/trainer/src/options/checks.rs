//! The errors for options that are missing or out of range.

use tightfit_planner::Setting;
use tightfit_planner::internal::message;

use crate::Error;

const MOST_THREADS: usize = 4096;

pub(super) fn missing(name: &'static str) -> Error {
    Error::Usage(message!("{} is required", Setting::named(name)))
}

pub(super) fn check_model(model: &str) -> Result<(), Error> {
    if model.is_empty() {
        return Err(Error::Usage("name a model".into()));
    }
    Ok(())
}

pub(super) fn check_not_zero(name: &'static str, count: Option<usize>) -> Result<(), Error> {
    if count == Some(0) {
        return Err(Error::Usage(message!("{} is 0, but must be at least 1", Setting::named(name))));
    }
    Ok(())
}

pub(super) fn check_threads(threads: Option<usize>) -> Result<(), Error> {
    match threads {
        Some(count) if !(1..=MOST_THREADS).contains(&count) => Err(Error::Usage(message!(
            "{} is {count}, but must be from 1 to {MOST_THREADS}",
            Setting::named("threads")
        ))),
        _ => Ok(()),
    }
}
