//! Chat templates, rendered as transformers renders them.

use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value, context};
use regex_lite::Regex;
use serde_json::{Map, Value as Json};

use super::{CONFIG_FILE, Message, TEMPLATE_FILE, json};
use crate::Error;

/// For a model with no template of its own.
const PLAIN_FORMAT: &str = "\
    {% for message in messages %}\
    {{ message.role | capitalize }}:{{ '\\n' }}{{ message.content }}\
    {{ eos_token if message.role == 'assistant' else '\\n\\n' }}\
    {% endfor %}\
    {% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}";

#[derive(Debug)]
pub(super) struct Template {
    environment: Environment<'static>,
    pub is_plain: bool,
    /// As other tools should be given it.
    pub source: String,
}

/// A special token is a string, or an object with its text under `content`.
pub(super) fn token_text<'a>(config: &'a Map<String, Json>, name: &str) -> Option<&'a str> {
    let token = config.get(name)?;
    token.as_str().or_else(|| token.get("content")?.as_str())
}

fn configured_source(config: &Map<String, Json>, path: &Path) -> Result<Option<String>, Error> {
    let source = match config.get("chat_template") {
        None | Some(Json::Null) => return Ok(None),
        Some(Json::Array(named)) => {
            named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"])
        }
        Some(source) => Some(source),
    };
    let problem = "`chat_template` must be a string, or a list with an entry named \"default\"";
    Ok(Some(source.and_then(Json::as_str).ok_or_else(|| Error::content(path, problem))?.into()))
}

impl Template {
    /// `adds_bos` is whether the tokenizer starts plain text with its start token.
    pub fn load(folder: &Path, config: &Map<String, Json>, adds_bos: bool) -> Result<Self, Error> {
        let (mut path, mut environment) = (folder.join(TEMPLATE_FILE), environment());
        let source = if path.exists() {
            Some(std::fs::read_to_string(&path).map_err(tightfit_store::Error::reading(&path))?)
        } else {
            path = folder.join(CONFIG_FILE);
            configured_source(config, &path)?
        };
        let is_plain = source.is_none();
        for name in config.keys().filter(|name| name.ends_with("_token")) {
            if let Some(text) = token_text(config, name) {
                environment.add_global(name.clone(), text);
            }
        }
        if is_plain && token_text(config, "eos_token").is_none() {
            return Err(Error::content(&path, "it has neither a `chat_template` nor an `eos_token`. Add one of them"));
        }
        // Python's Jinja reads any line ending as a newline. The generation tags only mark text.
        let plain = || format!("{}{PLAIN_FORMAT}", if adds_bos { "{{ bos_token }}" } else { "" });
        let source = source.unwrap_or_else(plain).trim_start_matches('\u{FEFF}').replace("\r\n", "\n");
        let tag = |name| Regex::new(&format!(r"(\{{%[-+]?\s*){name}(\s*[-+]?%\}})")).expect("a fixed pattern");
        let source = tag("generation").replace_all(&source, "${1}if true${2}");
        let source = tag("endgeneration").replace_all(&source, "${1}endif${2}").into_owned();
        let invalid = |error| Error::content(&path, format!("its chat template is not valid: {error}"));
        environment.add_template_owned("chat", source.clone()).map_err(invalid)?;
        Ok(Self { environment, is_plain, source })
    }

    pub fn render(
        &self,
        messages: &[Message],
        tools: Option<&Json>,
        add_generation_prompt: bool,
    ) -> Result<String, String> {
        let message = |Message { role, content, more, .. }: &Message| {
            let more = more.iter().map(|(name, value)| (name.as_str(), json::to_value(value)));
            Value::from_pairs(
                [("role", Value::from(*role)), ("content", content.as_str().into())].into_iter().chain(more),
            )
        };
        let (messages, tools): (Value, _) =
            (messages.iter().map(message).collect(), json::to_value(tools.unwrap_or(&Json::Null)));
        let values = context! { messages, add_generation_prompt, tools, documents => () };
        let rendered = self.environment.get_template("chat").and_then(|template| template.render(values));
        rendered.map_err(|error| format!("the model's chat template refuses it: {error}"))
    }
}

fn environment() -> Environment<'static> {
    let failure = |detail: String| minijinja::Error::new(ErrorKind::InvalidOperation, detail);
    let mut environment = Environment::new();
    environment
        .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().expect("default delimiters"));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", move |message: String| Err::<(), _>(failure(message)));
    environment.add_filter("tojson", json::tojson);
    // One reading of the clock, so that every row, and every part of one, shows the same date.
    let now = jiff::Timestamp::now();
    environment.add_function("strftime_now", move |format: &str| {
        jiff::fmt::strtime::format(format, now).map_err(|error| failure(error.to_string()))
    });
    environment
}
