//! Suggestions for options that are spelled as other tools spell them.

use clap::error::{ContextKind, ContextValue, ErrorKind};
use tightfit_trainer::internal::our_name_for;

/// The error with the right suggestion, if it is about another tool's option.
pub fn with_our_name(mut error: clap::Error) -> clap::Error {
    if error.kind() == ErrorKind::UnknownArgument
        && let Some(ContextValue::String(given)) = error.get(ContextKind::InvalidArg)
        && let Some(ours) = our_name_for(given.trim_start_matches('-'))
    {
        let flag = format!("--{}", ours.replace('_', "-"));
        error.insert(ContextKind::SuggestedArg, ContextValue::String(flag));
        // These were written around the nearest spelling, which is often a different option altogether.
        error.remove(ContextKind::Suggested);
        error.remove(ContextKind::Usage);
    }
    error
}
