//! The regular expressions that PEFT matches modules' paths with.

/// A pattern for a whole path.
#[derive(Debug)]
pub(super) enum Pattern {
    /// Matched in linear time, and small enough for a config to have one for every module.
    Regular(regex_lite::Regex),
    /// With look-around or back-references, as Python has them.
    Backtracking(Box<fancy_regex::Regex>),
}

/// A pattern that was given up on, as it backtracks without end.
#[derive(Debug)]
pub(super) struct TooSlow {
    pub field: &'static str,
}

impl Pattern {
    /// `None` if it is not a regular expression.
    pub fn new(pattern: &str) -> Option<Self> {
        let whole = format!("^(?:{pattern})$");
        match regex_lite::Regex::new(&whole) {
            Ok(regex) => Some(Self::Regular(regex)),
            Err(_) => fancy_regex::Regex::new(&whole).ok().map(|regex| Self::Backtracking(regex.into())),
        }
    }

    /// `field` is the setting that it came from.
    pub fn matches(&self, module: &str, field: &'static str) -> Result<bool, TooSlow> {
        match self {
            Self::Regular(regex) => Ok(regex.is_match(module)),
            Self::Backtracking(regex) => regex.is_match(module).map_err(|_| TooSlow { field }),
        }
    }
}
