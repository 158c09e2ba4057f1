//! The files that describe a tokenizer and its chat template, in a model's folder and in an adapter's.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tightfit_store::internal::read_json;

use super::Object;
use crate::Error;

pub const TOKENIZER_FILE: &str = "tokenizer.json";
pub const CONFIG_FILE: &str = "tokenizer_config.json";
pub const TEMPLATE_FILE: &str = "chat_template.jinja";
pub const GENERATION_FILE: &str = "generation_config.json";
const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
const ADDED_TOKENS_FILE: &str = "added_tokens.json";
const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";

/// The field of [`CONFIG_FILE`] that lists added tokens by their ids.
pub const ADDED_TOKENS_FIELD: &str = "added_tokens_decoder";

/// The files of a model's folder that [`Tokenizer::load`](super::Tokenizer::load) reads. Only the first is required.
pub const TEXT_FILES: &[&str] = &[
    TOKENIZER_FILE,
    CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    ADDED_TOKENS_FILE,
    TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
    GENERATION_FILE,
];

/// The text of the special token `name` in the settings, where it is a string or an object with a `content`.
pub fn token_text<'a>(config: &'a Object, name: &str) -> Option<&'a str> {
    let token = config.get(name)?;
    token.as_str().or_else(|| token.get("content")?.as_str())
}

/// Where files are looked for: first in the adapter's folder, and then in its base's.
#[derive(Clone, Copy)]
pub struct Folders<'a> {
    pub base: &'a Path,
    pub adapter: Option<&'a Path>,
}

impl Folders<'_> {
    /// The adapter's folder if it has the file, or else the base's.
    fn folder_with(&self, file: &str) -> &Path {
        match self.adapter {
            Some(adapter) if adapter.join(file).exists() => adapter,
            _ => self.base,
        }
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder_with(file).join(file)
    }

    /// The path of `tokenizer.json`, which must exist.
    pub fn tokenizer_file(&self) -> Result<PathBuf, Error> {
        let path = self.path(TOKENIZER_FILE);
        if !path.exists() {
            let advice = "it is missing. Load the tokenizer with transformers and call `save_pretrained` to make it";
            return Err(Error::content(&path, advice));
        }
        Ok(path)
    }

    /// The text of the adapter's tokenizer, if it is not a copy of the base's.
    pub fn adapter_tokenizer_text(&self) -> Result<Option<String>, Error> {
        if self.folder_with(TOKENIZER_FILE) == self.base {
            return Ok(None);
        }
        let of_adapter = read_text(&self.path(TOKENIZER_FILE))?;
        let of_base = read_text(&self.base.join(TOKENIZER_FILE))?;
        Ok(if of_adapter == of_base { None } else { of_adapter })
    }

    /// The tokenizer's settings, with what older layouts keep in other files.
    pub fn tokenizer_config(&self) -> Result<Object, Error> {
        let folder = self.folder_with(CONFIG_FILE);
        let mut config = read_object(&folder.join(CONFIG_FILE))?;
        let mut special_tokens = read_object(&folder.join(SPECIAL_TOKENS_FILE))?;
        // As in transformers, the older files have the last word only where the settings list no added tokens.
        if config.contains_key(ADDED_TOKENS_FIELD) {
            special_tokens.retain(|name, _| !config.contains_key(name));
        } else {
            let added = read_object(&folder.join(ADDED_TOKENS_FILE))?;
            let listed = added.into_iter().map(|(text, id)| (id.to_string(), json!(text)));
            config.insert(ADDED_TOKENS_FIELD.into(), listed.collect());
        }
        config.extend(special_tokens);
        Ok(config)
    }

    /// The model's `config.json`. A tokenizer can be loaded without it, so it is empty if it is missing or damaged.
    pub fn model_config(&self) -> Object {
        read_object(&self.base.join(tightfit_model::internal::CONFIG_FILE)).unwrap_or_default()
    }

    /// The settings for generation. Without their file, transformers takes the stop tokens from the model's config.
    pub fn generation_settings(&self) -> Result<Object, Error> {
        let path = self.path(GENERATION_FILE);
        if path.exists() {
            return Ok(read_json(&path)?);
        }
        Ok(self.model_config().into_iter().filter(|(field, _)| field.ends_with("_token_id")).collect())
    }

    /// The chat template's source and the file that has it, if there is one.
    pub fn template(&self) -> Result<Option<(String, PathBuf)>, Error> {
        for folder in self.adapter.into_iter().chain([self.base]) {
            let path = folder.join(TEMPLATE_FILE);
            if let Some(default) = read_text(&path)? {
                let for_tools = read_text(&folder.join(TOOL_TEMPLATE_FILE))?;
                return Ok(Some((combine_templates(&default, for_tools.as_deref()), path)));
            }
            let path = folder.join(CONFIG_FILE);
            if let Some(field) = read_object(&path)?.get("chat_template") {
                let problem = "`chat_template` must be a string, or a list with an entry named \"default\"";
                let source = configured_template(field).ok_or_else(|| Error::content(&path, problem))?;
                return Ok(Some((source, path)));
            }
        }
        Ok(None)
    }
}

/// A file's text, if the file exists.
fn read_text(path: &Path) -> Result<Option<String>, Error> {
    if !path.exists() {
        return Ok(None);
    }
    Ok(Some(std::fs::read_to_string(path).map_err(tightfit_store::Error::reading(path))?))
}

/// A JSON file's fields that are not null. A missing file has none.
fn read_object(path: &Path) -> Result<Object, Error> {
    let mut fields: Object = if path.exists() { read_json(path)? } else { Object::new() };
    fields.retain(|_, value| !value.is_null());
    Ok(fields)
}

/// The template in the settings' `chat_template`, which is a string or has several templates by name.
fn configured_template(field: &Value) -> Option<String> {
    let named = |name: &str| match field {
        Value::Array(entries) => entries.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
        _ => field.get(name)?.as_str(),
    };
    let default = field.as_str().or_else(|| named("default"))?;
    Some(combine_templates(default, named("tool_use")))
}

/// A model may have a second template for conversations with tools. This joins the two into one that chooses between
/// them as transformers does, so that programs which take a single template choose alike.
fn combine_templates(default: &str, for_tools: Option<&str>) -> String {
    let default = normalized(default);
    let Some(for_tools) = for_tools.map(normalized) else { return default };
    // Jinja drops a template's last newline, which would no longer be last.
    let default = default.strip_suffix('\n').unwrap_or(&default);
    let for_tools = for_tools.strip_suffix('\n').unwrap_or(&for_tools);
    format!("{{% if tools %}}\n{for_tools}{{% else %}}\n{default}{{% endif %}}")
}

/// A template's source without a byte-order mark, and with the line endings that Python's Jinja reads.
fn normalized(source: &str) -> String {
    source.trim_start_matches('\u{FEFF}').replace("\r\n", "\n")
}
