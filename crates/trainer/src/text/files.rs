//! The files that describe a tokenizer and its chat template, in a model's folder and in an adapter's.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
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

/// The names and texts of some of those files.
pub type TextFiles = Vec<(&'static str, String)>;

/// Where files are looked for: first in the adapter's folder, and then in its base's.
#[derive(Clone, Copy)]
pub struct Folders<'a> {
    pub base: &'a Path,
    /// The base's files, if it is a GGUF file and so has no folder.
    pub embedded: &'a [(&'static str, String)],
    pub adapter: Option<&'a Path>,
}

impl<'a> Folders<'a> {
    /// The adapter's folder if it has the file, or else the base's.
    fn folder_with(&self, file: &str) -> &'a Path {
        match self.adapter {
            Some(adapter) if adapter.join(file).exists() => adapter,
            _ => self.base,
        }
    }

    /// The path that a file is known by, and its text if it is embedded in the base.
    fn find_in(&self, folder: &Path, file: &str) -> (PathBuf, Option<&'a str>) {
        match self.embedded.iter().find(|(name, _)| *name == file && folder == self.base) {
            Some((_, text)) => (folder.into(), Some(text)),
            None => (folder.join(file), None),
        }
    }

    pub fn find(&self, file: &str) -> (PathBuf, Option<&'a str>) {
        self.find_in(self.folder_with(file), file)
    }

    /// A file's text, if the file exists.
    fn text(&self, folder: &Path, file: &str) -> Result<Option<String>, Error> {
        match self.find_in(folder, file) {
            (_, Some(text)) => Ok(Some(text.into())),
            (path, None) if path.exists() => {
                Ok(Some(std::fs::read_to_string(&path).map_err(tightfit_store::Error::reading(&path))?))
            }
            _ => Ok(None),
        }
    }

    /// A JSON file's content, if the file exists.
    fn json<T: DeserializeOwned>(&self, folder: &Path, file: &str) -> Result<Option<T>, Error> {
        match self.find_in(folder, file) {
            (path, Some(text)) => serde_json::from_str(text)
                .map_err(|error| Error::content(&path, format!("its tokenizer is damaged: {error}"))),
            (path, None) if path.exists() => Ok(Some(read_json(&path)?)),
            _ => Ok(None),
        }
    }

    /// A JSON file's fields that are not null. A missing file has none.
    fn object(&self, folder: &Path, file: &str) -> Result<Object, Error> {
        let mut fields: Object = self.json(folder, file)?.unwrap_or_default();
        fields.retain(|_, value| !value.is_null());
        Ok(fields)
    }

    /// What `tokenizer.json` describes, which must exist.
    pub fn tokenizer(&self) -> Result<tokenizers::Tokenizer, Error> {
        let advice = "it is missing. Load the tokenizer with transformers and call `save_pretrained` to make it";
        let tokenizer = self.json(self.folder_with(TOKENIZER_FILE), TOKENIZER_FILE)?;
        tokenizer.ok_or_else(|| Error::content(&self.find(TOKENIZER_FILE).0, advice))
    }

    /// The text of `tokenizer.json`, unless copying that file from the base's folder would give it.
    pub fn own_tokenizer_text(&self) -> Result<Option<String>, Error> {
        let folder = self.folder_with(TOKENIZER_FILE);
        if !self.embedded.is_empty() {
            return self.text(folder, TOKENIZER_FILE);
        }
        if folder == self.base {
            return Ok(None);
        }
        let of_adapter = self.text(folder, TOKENIZER_FILE)?;
        Ok(if of_adapter == self.text(self.base, TOKENIZER_FILE)? { None } else { of_adapter })
    }

    /// The tokenizer's settings, with what older layouts keep in other files.
    pub fn tokenizer_config(&self) -> Result<Object, Error> {
        let folder = self.folder_with(CONFIG_FILE);
        let mut config = self.object(folder, CONFIG_FILE)?;
        let mut special_tokens = self.object(folder, SPECIAL_TOKENS_FILE)?;
        // As in transformers, the older files have the last word only where the settings list no added tokens.
        if config.contains_key(ADDED_TOKENS_FIELD) {
            special_tokens.retain(|name, _| !config.contains_key(name));
        } else {
            let added = self.object(folder, ADDED_TOKENS_FILE)?;
            let listed = added.into_iter().map(|(text, id)| (id.to_string(), json!(text)));
            config.insert(ADDED_TOKENS_FIELD.into(), listed.collect());
        }
        config.extend(special_tokens);
        Ok(config)
    }

    /// The model's `config.json`. A tokenizer can be loaded without it, so it is empty if it is missing or damaged.
    pub fn model_config(&self) -> Object {
        self.object(self.base, tightfit_model::internal::CONFIG_FILE).unwrap_or_default()
    }

    /// The settings for generation. Without their file, transformers takes the stop tokens from the model's config.
    pub fn generation_settings(&self) -> Result<Object, Error> {
        if let Some(settings) = self.json(self.folder_with(GENERATION_FILE), GENERATION_FILE)? {
            return Ok(settings);
        }
        let mut config = self.model_config();
        // A checkpoint with an image encoder may have them with its text model, or beside it.
        let mut settings =
            config.shift_remove("text_config").and_then(|text| text.as_object().cloned()).unwrap_or_default();
        settings.extend(config);
        Ok(settings.into_iter().filter(|(field, id)| field.ends_with("_token_id") && !id.is_null()).collect())
    }

    /// The text of each token that `tokenizer.json` adds to its vocabulary. There are none without that file.
    pub fn added_tokens(&self) -> Result<Vec<String>, Error> {
        #[derive(serde::Deserialize)]
        struct File {
            #[serde(default)]
            added_tokens: Vec<tokenizers::AddedToken>,
        }
        let file: Option<File> = self.json(self.folder_with(TOKENIZER_FILE), TOKENIZER_FILE)?;
        Ok(file.into_iter().flat_map(|file| file.added_tokens).map(|token| token.content).collect())
    }

    /// The chat template's source and the file that has it, if there is one.
    pub fn template(&self) -> Result<Option<(String, PathBuf)>, Error> {
        for folder in self.adapter.into_iter().chain([self.base]) {
            if let Some(default) = self.text(folder, TEMPLATE_FILE)? {
                let for_tools = self.text(folder, TOOL_TEMPLATE_FILE)?;
                return Ok(Some((combine_templates(&default, for_tools.as_deref()), folder.join(TEMPLATE_FILE))));
            }
            if let Some(field) = self.object(folder, CONFIG_FILE)?.get("chat_template") {
                let (path, _) = self.find_in(folder, CONFIG_FILE);
                let problem = "`chat_template` must be a string, or a list with an entry named \"default\"";
                let source = configured_template(field).ok_or_else(|| Error::content(&path, problem))?;
                return Ok(Some((source, path)));
            }
        }
        Ok(None)
    }
}

/// The template in the settings' `chat_template`, which is a string or has several templates by name.
pub fn configured_template(field: &Value) -> Option<String> {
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
pub fn normalized(source: &str) -> String {
    source.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n")
}
