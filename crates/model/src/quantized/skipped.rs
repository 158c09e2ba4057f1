//! The modules that a quantized model's config says were left in floats.

use fancy_regex::Regex;
use serde_json::Value;

use super::CONFIG_FIELD;
use crate::Error;
use crate::config::Fields;

/// The name of the list for bitsandbytes, and its name for most other methods.
const LIST_FIELDS: [&str; 2] = ["llm_int8_skip_modules", "modules_to_not_convert"];

/// A config's list of skipped modules.
///
/// Versions of transformers differ in what an entry matches. A module counts as skipped if any of them would skip it,
/// so that a plan is never too low.
pub(crate) struct SkippedModules<'a> {
    /// Every entry, to be compared as a plain name.
    names: Vec<&'a str>,
    /// The entries that are regular expressions. Each matches from the start of a path to the end of one of its parts.
    patterns: Vec<Regex>,
}

impl<'a> SkippedModules<'a> {
    pub fn read(config: Fields<'a>) -> Result<Self, Error> {
        let mut skipped = Self { names: Vec::new(), patterns: Vec::new() };
        let Some(fields) = config.object(CONFIG_FIELD)? else { return Ok(skipped) };
        let lists = LIST_FIELDS.iter().filter_map(|field| fields.get(field)?.as_array());
        for entry in lists.flatten().filter_map(Value::as_str) {
            skipped.names.push(entry);
            let is_plain_name = entry.chars().all(|letter| letter.is_alphanumeric() || "_.".contains(letter));
            if !is_plain_name && let Ok(pattern) = Regex::new(&format!(r"^(?:{entry})(?:(?<=\.)|(?=\.|$))")) {
                skipped.patterns.push(pattern);
            }
        }
        Ok(skipped)
    }

    /// Whether the module with this path was left in floats.
    pub fn contains(&self, module: &str) -> bool {
        // Older multimodal checkpoints put the text model under `language_model.model`.
        let older_path = module.replacen("model.language_model.", "language_model.model.", 1);
        self.matches(module) || self.matches(&older_path)
    }

    fn matches(&self, path: &str) -> bool {
        self.names.iter().any(|name| is_named(path, name))
            || self.patterns.iter().any(|pattern| pattern.is_match(path).unwrap_or(true))
    }
}

/// Whether `name` ends the path, or ends the path of one of the modules that enclose it.
fn is_named(path: &str, name: &str) -> bool {
    let name = name.trim_end_matches('.');
    path.ends_with(name) || path.match_indices('.').any(|(end, _)| path[..end].ends_with(name))
}
