//! The modules that a quantized model's config says were left in floats.

use fancy_regex::Regex;
use serde_json::Value;

use super::CONFIG_FIELD;
use crate::Error;
use crate::config::Fields;

/// The list's name for bitsandbytes, and for most other methods.
const FIELDS: [&str; 2] = ["llm_int8_skip_modules", "modules_to_not_convert"];

/// Versions of transformers differ in what an entry matches. A module counts as skipped if any of them would skip it,
/// which keeps a plan from being under.
pub(crate) struct Skipped<'a> {
    names: Vec<&'a str>,
    /// The entries that are more than a name, which match from the start of a path to the end of one of its parts.
    expressions: Vec<Regex>,
}

impl<'a> Skipped<'a> {
    pub fn read(config: Fields<'a>) -> Result<Self, Error> {
        let fields = config.object(CONFIG_FIELD)?;
        let lists = FIELDS.iter().filter_map(|field| fields?.get(field)?.as_array());
        let names: Vec<_> = lists.flatten().filter_map(Value::as_str).collect();
        let is_name = |entry: &str| entry.chars().all(|letter| letter.is_alphanumeric() || "_.".contains(letter));
        let compile = |entry| Regex::new(&format!(r"^(?:{entry})(?:(?<=\.)|(?=\.|$))")).ok();
        let expressions = names.iter().filter(|entry| !is_name(entry)).filter_map(compile).collect();
        Ok(Self { names, expressions })
    }

    pub fn has(&self, module: &str) -> bool {
        // Older multimodal checkpoints put the text model under `language_model.model`.
        let older_path = module.replacen("model.language_model.", "language_model.model.", 1);
        [module, &older_path].into_iter().any(|path| {
            self.names.iter().any(|name| is_named(path, name))
                || self.expressions.iter().any(|expression| expression.is_match(path).unwrap_or(true))
        })
    }
}

/// Whether `name` ends the path, or ends one of the modules that enclose it.
fn is_named(path: &str, name: &str) -> bool {
    let name = name.trim_end_matches('.');
    path.ends_with(name) || path.match_indices('.').any(|(end, _)| path[..end].ends_with(name))
}
