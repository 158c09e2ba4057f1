//! The regular expressions that PEFT matches modules' paths with.

/// A regular expression that must match a whole path.
#[derive(Debug)]
pub(super) enum Pattern {
    /// The usual kind, which is matched in linear time and is small enough for a config to have one for every module.
    Regular(regex_lite::Regex),
    /// A pattern with look-around or back-references, as Python has them.
    Backtracking(Box<fancy_regex::Regex>),
}

/// The error for a pattern that was given up on, as it backtracks without end.
#[derive(Debug)]
pub(super) struct TooSlow;

impl Pattern {
    /// Returns `None` if `pattern` is not a regular expression.
    pub fn new(pattern: &str) -> Option<Self> {
        let whole = format!("^(?:{pattern})$");
        if let Ok(regex) = regex_lite::Regex::new(&whole) {
            return Some(Self::Regular(regex));
        }
        let regex = fancy_regex::Regex::new(&whole).ok()?;
        Some(Self::Backtracking(Box::new(regex)))
    }

    pub fn matches(&self, module: &str) -> Result<bool, TooSlow> {
        match self {
            Self::Regular(regex) => Ok(regex.is_match(module)),
            Self::Backtracking(regex) => regex.is_match(module).map_err(|_| TooSlow),
        }
    }
}
