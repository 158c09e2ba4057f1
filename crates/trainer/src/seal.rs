//! A mark in a generated file that tells whether the user has edited the file since.

use xxhash_rust::xxh3::xxh3_64;

/// A comment line that holds the hash of the text that it covers.
pub(crate) struct Seal {
    /// What opens a comment in the file's format.
    opening: &'static str,
    /// What closes that comment.
    closing: &'static str,
}

impl Seal {
    pub(crate) const MARKDOWN: Self = Self { opening: "<!-- ", closing: " -->" };
    pub(crate) const TOML: Self = Self { opening: "# ", closing: "" };

    /// The start of the line, up to the hash. It is what finds the line in a file.
    pub(crate) fn prefix(&self) -> String {
        format!("{}Once it is edited, tightfit leaves this file alone. It has the hash ", self.opening)
    }

    /// The whole line that seals `text`, with its newline.
    pub(crate) fn line(&self, text: &str) -> String {
        format!("{}{:016x}{}\n", self.prefix(), xxh3_64(text.as_bytes()), self.closing)
    }
}
