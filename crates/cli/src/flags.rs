//! The libraries name settings, and the command spells them as flags.

use tightfit_planner::{Message, Setting};
use tightfit_trainer::Error;

fn flag(setting: &Setting) -> String {
    let name = setting.name.replace('_', "-");
    match &setting.value {
        Some(value) => format!("--{name} {value}"),
        None => format!("--{name}"),
    }
}

/// The message as the command shows it.
pub fn spelled(message: &Message) -> String {
    message.spelled(flag)
}

/// An error as the command shows it.
pub fn error_text(error: &anyhow::Error) -> String {
    match error.downcast_ref::<Error>() {
        Some(error) => spelled(&error.message()),
        None => format!("{error:#}"),
    }
}
