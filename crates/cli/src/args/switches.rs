//! `--flag=true` and `--flag=false`, with which the command line overrides a flag in a `--config` file.

use std::ffi::OsString;

use clap::{Arg, ArgAction, Command};

/// A command line in which no flag has a value, as clap needs it.
pub struct PlainFlags {
    pub words: Vec<OsString>,
    /// The ids of the flags that were given as `--flag=false`. They are not among the words.
    pub turned_off: Vec<String>,
}

/// Makes `--flag=true` the bare flag, and takes `--flag=false` out, for the flags that `command` has.
pub fn plain_flags(words: Vec<OsString>, command: &Command) -> PlainFlags {
    let find = |name: &str| command.get_arguments().find(|argument| argument.get_long() == Some(name));
    let mut plain = PlainFlags { words: Vec::new(), turned_off: Vec::new() };
    let mut words = words.into_iter();
    while let Some(word) = words.next() {
        let option = word.to_str().and_then(|text| text.strip_prefix("--")).unwrap_or_default();
        let Some((name, value)) = option.split_once('=') else {
            // The value of an option such as `--system` stays as it is, even if it looks like a flag.
            let takes_any_text = find(option).is_some_and(Arg::is_allow_hyphen_values_set);
            plain.words.push(word);
            if takes_any_text && let Some(value) = words.next() {
                plain.words.push(value);
            }
            continue;
        };
        let flag = find(name).filter(|argument| matches!(argument.get_action(), ArgAction::SetTrue));
        match flag {
            Some(_) if value == "true" => plain.words.push(format!("--{name}").into()),
            Some(flag) if value == "false" => plain.turned_off.push(flag.get_id().to_string()),
            _ => plain.words.push(word),
        }
    }
    plain
}
