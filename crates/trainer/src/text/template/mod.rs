//! Chat templates, rendered as transformers renders them.

mod environment;
mod json;
mod standalone;

use jiff::civil::DateTime;
use minijinja::{Environment, ErrorKind, Value};
use regex_lite::Regex;
use serde_json::Value as Json;

use super::files::{CONFIG_FILE, Folders, token_text};
use super::{ChatMessage, Object, Prompting};
use crate::Error;
use environment::{DATE_FUNCTION, python_environment};
pub use json::JsonStyle;

/// The template for a model that has none of its own.
const PLAIN_FORMAT: &str = "\
    {% for message in messages %}\
    {{ message.role | capitalize }}:{{ '\\n' }}{{ message.content }}\
    {{ eos_token if message.role == 'assistant' else '\\n\\n' }}\
    {% endfor %}\
    {% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}";

/// The name of the one template in an environment.
const TEMPLATE_NAME: &str = "chat";
/// The variables that hold a conversation, and so cannot be options.
const RESERVED_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

// A unit of minijinja's fuel pays for one instruction or for 64 bytes of new values, so it bounds time and memory
// alike. A rendering gets fuel in proportion to its conversation.
const FUEL_AT_START: usize = 100_000;
/// The fuel for each message, and for each value in tools and calls.
const FUEL_PER_VALUE: usize = 1_000;
/// A text gets one more unit of fuel for this many of its bytes.
const BYTES_PER_FUEL: usize = 2;

#[derive(Debug)]
pub struct Template {
    environment: Environment<'static>,
    /// Whether it is [`PLAIN_FORMAT`], and not the model's own.
    pub is_plain: bool,
    source: String,
    /// The variables that the user has set.
    options: Object,
    /// What the template is told when it asks for the current date and time.
    date: DateTime,
    /// The system prompt for a conversation that has none.
    pub default_system: Option<String>,
    /// Whether a copy for another program keeps showing `date`.
    pub keeps_date: bool,
    /// Whether the date is an earlier run's, and not the clock's.
    pub has_given_date: bool,
}

impl Template {
    /// `adds_bos` is whether the tokenizer starts plain text with its start token.
    pub fn load(folders: Folders<'_>, config: &Object, adds_bos: bool, prompting: &Prompting) -> Result<Self, Error> {
        let found = match &prompting.chat_template {
            Some(source) => Some((source.clone(), "the given chat template".into())),
            None => folders.template()?,
        };
        let is_plain = found.is_none();
        let (source, path) = found.unwrap_or_else(|| {
            let start = if adds_bos { "{{ bos_token }}" } else { "" };
            (format!("{start}{PLAIN_FORMAT}"), folders.find(CONFIG_FILE).0)
        });
        if is_plain && token_text(config, "eos_token").is_none() {
            return Err(Error::content(&path, "it has neither a `chat_template` nor an `eos_token`. Add one of them"));
        }

        let date = prompting.local_date()?;
        let mut environment = python_environment(date);
        for name in config.keys().filter(|name| name.ends_with("_token")) {
            if let Some(text) = token_text(config, name) {
                environment.add_global(name.clone(), text);
            }
        }
        for (name, value) in &prompting.template_options {
            if RESERVED_VARIABLES.contains(&name.as_str()) || !mentions(&source, name) {
                let needed = "a setting that the model's chat template reads";
                return Err(Error::Setting { option: "template_option", value: format!("{name}={value}"), needed });
            }
            environment.add_global(name.clone(), json::to_value(value));
        }
        let invalid = |error| Error::content(&path, format!("its chat template is not valid: {error}"));
        environment.add_template_owned(TEMPLATE_NAME, without_generation_tags(&source)).map_err(invalid)?;
        Ok(Self {
            environment,
            is_plain,
            source,
            options: prompting.template_options.clone(),
            date,
            default_system: None,
            keeps_date: true,
            has_given_date: prompting.date.is_some(),
        })
    }

    /// The date that the template is told, if it ever asks for one.
    pub fn date(&self) -> Option<String> {
        if !self.mentions(DATE_FUNCTION) {
            return None;
        }
        Some(self.date.strftime("%Y-%m-%dT%H:%M:%S").to_string())
    }

    /// Whether the template may read the variable or call the function `name`.
    pub fn mentions(&self, name: &str) -> bool {
        mentions(&self.source, name)
    }

    /// The text for `messages`. With `add_prompt`, it ends by opening the assistant's turn.
    pub fn render(&self, messages: &[ChatMessage], tools: Option<&Json>, add_prompt: bool) -> Result<String, String> {
        self.render_with(messages, tools, add_prompt, None)
    }

    /// Like [`render`](Self::render), with one more variable, given by its name and its value.
    pub fn render_with(
        &self,
        messages: &[ChatMessage],
        tools: Option<&Json>,
        add_prompt: bool,
        variable: Option<(&str, &Json)>,
    ) -> Result<String, String> {
        let has_system = messages.iter().any(|message| message.role == "system");
        let default_system = match &self.default_system {
            Some(text) if !has_system => Some(ChatMessage::new("system", text.clone())),
            _ => None,
        };
        let messages: Vec<&ChatMessage> = default_system.iter().chain(messages).collect();

        let mut variables = vec![
            ("messages", messages.iter().copied().map(message_value).collect()),
            ("tools", tools.map_or(Value::from(()), json::to_value)),
            ("add_generation_prompt", add_prompt.into()),
        ];
        if let Some((name, value)) = variable {
            variables.push((name, json::to_value(value)));
        }

        // A copy of the environment is cheap, as it shares all but its fuel.
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(self.fuel_for(&messages, tools) as u64));
        let template = environment.get_template(TEMPLATE_NAME).map_err(rendering_problem)?;
        template.render(Value::from_pairs(variables)).map_err(rendering_problem)
    }

    fn fuel_for(&self, messages: &[&ChatMessage], tools: Option<&Json>) -> usize {
        let for_texts: usize = messages.iter().map(|message| fuel_for_text(&message.content)).sum();
        let in_messages = messages.iter().flat_map(|message| message.other_fields.values());
        let for_values: usize = in_messages.chain(tools).chain(self.options.values()).map(fuel_for_value).sum();
        FUEL_AT_START + for_texts + for_values
    }
}

fn rendering_problem(error: minijinja::Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => "the model's chat template takes far more time or memory than a conversation of this \
            size needs. Look for a runaway loop in the template"
            .into(),
        _ => format!("the model's chat template refuses it: {error}"),
    }
}

/// A message as the object that a template reads.
fn message_value(message: &ChatMessage) -> Value {
    let fields = [("role", Value::from(message.role)), ("content", Value::from(message.content.as_str()))];
    let other_fields = message.other_fields.iter().map(|(name, value)| (name.as_str(), json::to_value(value)));
    Value::from_pairs(fields.into_iter().chain(other_fields))
}

fn fuel_for_text(text: &str) -> usize {
    FUEL_PER_VALUE + text.len() / BYTES_PER_FUEL
}

fn fuel_for_value(value: &Json) -> usize {
    match value {
        Json::String(text) => fuel_for_text(text),
        Json::Array(items) => items.iter().map(fuel_for_value).sum(),
        Json::Object(fields) => fields.iter().map(|(name, value)| fuel_for_text(name) + fuel_for_value(value)).sum(),
        _ => FUEL_PER_VALUE,
    }
}

/// Whether `name` is a word of `source` that could be a variable.
fn mentions(source: &str, name: &str) -> bool {
    let mut words = source.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    name.starts_with(|first: char| !first.is_ascii_digit()) && words.any(|word| word == name)
}

/// Replaces `{% generation %}` and its end with an `if` that always holds. These tags only mark text for transformers,
/// and other engines do not know them.
fn without_generation_tags(source: &str) -> String {
    let tag = |name| Regex::new(&format!(r"(\{{%[-+]?\s*){name}(\s*[-+]?%\}})")).expect("a fixed pattern");
    let source = tag("generation").replace_all(source, "${1}if true${2}");
    tag("endgeneration").replace_all(&source, "${1}endif${2}").into_owned()
}
