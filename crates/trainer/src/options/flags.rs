//! Options as the command's flags, for a command that a user can paste.

use std::ffi::{OsStr, OsString};

use super::named::NamedOptions;
use crate::shell::shell_word;

/// The units in which a size may be written, the largest first.
const UNITS: [(&str, usize); 5] =
    [("GB", 1_000_000_000), ("GiB", 1 << 30), ("MB", 1_000_000), ("MiB", 1 << 20), ("B", 1)];

/// A flag for each option that differs from its default, with any value quoted for a POSIX shell.
pub fn changed_flags<T: NamedOptions>(mut options: T) -> Vec<String> {
    let mut flags = Vec::new();
    for (field, default) in options.named_fields().iter().zip(T::default().named_fields()) {
        let words = field.words();
        if words == default.words() {
            continue;
        }
        let name = field.name.replace('_', "-");
        let mut value = words.join(OsStr::new(","));
        if field.name.ends_with("budget") {
            value = with_unit(&value).unwrap_or(value);
        }
        if field.slot.is_flag() {
            flags.push(format!("--{name}"));
        } else if value.as_encoded_bytes().starts_with(b"-") {
            // On its own, the value would be taken for a flag.
            flags.push(format!("--{name}={}", shell_word(value)));
        } else {
            flags.push(format!("--{name} {}", shell_word(value)));
        }
    }
    flags
}

/// A number of bytes in the largest unit that loses none of them.
fn with_unit(bytes: &OsStr) -> Option<OsString> {
    let bytes: usize = bytes.to_str()?.parse().ok()?;
    let (unit, size) = UNITS.into_iter().find(|&(_, size)| bytes.is_multiple_of(size))?;
    Some(format!("{}{unit}", bytes / size).into())
}
