//! The libraries name settings, and the command spells them as flags.

use tightfit_planner::{Message, Setting};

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

/// An error and its causes, as the command shows them.
pub fn error_text(error: &anyhow::Error) -> String {
    let text = |cause: &(dyn std::error::Error + 'static)| {
        if let Some(error) = cause.downcast_ref::<tightfit_trainer::Error>() {
            spelled(&error.message())
        } else if let Some(error) = cause.downcast_ref::<tightfit_planner::Error>() {
            spelled(&error.message())
        } else {
            cause.to_string()
        }
    };
    error.chain().map(text).collect::<Vec<_>>().join(": ")
}
