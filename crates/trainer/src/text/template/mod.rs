//! Chat templates, rendered as transformers renders them.

mod standalone;

use jiff::civil::DateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value};
use regex_lite::Regex;
use serde_json::{Map, Value as Json};

use super::files::{CONFIG_FILE, Folders, token_text};
use super::{ChatMessage, Prompting, json};
use crate::Error;

/// For a model with no template of its own.
const PLAIN_FORMAT: &str = "\
    {% for message in messages %}\
    {{ message.role | capitalize }}:{{ '\\n' }}{{ message.content }}\
    {{ eos_token if message.role == 'assistant' else '\\n\\n' }}\
    {% endfor %}\
    {% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}";

const NAME: &str = "chat";
/// The function that tells a template the date.
const CLOCK: &str = "strftime_now";
/// The variables that hold a conversation, and so cannot be options.
const RESERVED: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

// A unit of minijinja's fuel pays for one instruction or for 64 bytes of new values, so it bounds time and memory
// alike. A rendering gets fuel in proportion to its conversation.
const FUEL_AT_START: usize = 100_000;
/// For each message, and each value in tools and calls.
const FUEL_PER_VALUE: usize = 1_000;
const BYTES_PER_FUEL: usize = 2;

#[derive(Debug)]
pub(super) struct Template {
    environment: Environment<'static>,
    pub is_plain: bool,
    source: String,
    options: Map<String, Json>,
    /// What the template takes for now.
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
    pub fn load(
        folders: Folders<'_>,
        config: &Map<String, Json>,
        adds_bos: bool,
        prompting: &Prompting,
    ) -> Result<Self, Error> {
        let found = folders.template()?;
        let is_plain = found.is_none();
        let (source, path) = found.unwrap_or_else(|| {
            let start = if adds_bos { "{{ bos_token }}" } else { "" };
            (format!("{start}{PLAIN_FORMAT}"), folders.path(CONFIG_FILE))
        });
        if is_plain && token_text(config, "eos_token").is_none() {
            return Err(Error::content(&path, "it has neither a `chat_template` nor an `eos_token`. Add one of them"));
        }

        let date = prompting.local_date()?;
        let mut environment = environment(date);
        for name in config.keys().filter(|name| name.ends_with("_token")) {
            if let Some(text) = token_text(config, name) {
                environment.add_global(name.clone(), text);
            }
        }
        for (name, value) in &prompting.template_options {
            if RESERVED.contains(&name.as_str()) || !mentions(&source, name) {
                let needed = "a setting that the model's chat template reads";
                return Err(Error::Setting { option: "template_option", value: format!("{name}={value}"), needed });
            }
            environment.add_global(name.clone(), json::to_value(value));
        }
        let invalid = |error| Error::content(&path, format!("its chat template is not valid: {error}"));
        environment.add_template_owned(NAME, without_generation_tags(&source)).map_err(invalid)?;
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

    /// The date that it is told, if it asks.
    pub fn date(&self) -> Option<String> {
        self.mentions(CLOCK).then(|| self.date.strftime("%Y-%m-%dT%H:%M:%S").to_string())
    }

    pub fn mentions(&self, name: &str) -> bool {
        mentions(&self.source, name)
    }

    pub fn render(&self, messages: &[ChatMessage], tools: Option<&Json>, add_prompt: bool) -> Result<String, String> {
        self.render_with(messages, tools, add_prompt, None)
    }

    /// The same with one more variable.
    pub fn render_with(
        &self,
        messages: &[ChatMessage],
        tools: Option<&Json>,
        add_prompt: bool,
        variable: Option<(&str, &Json)>,
    ) -> Result<String, String> {
        let mut system = self.default_system.clone().map(|text| ChatMessage::new("system", text));
        system.take_if(|_| messages.iter().any(|message| message.role == "system"));
        let messages = || system.iter().chain(messages);

        let mut variables = vec![
            ("messages", messages().map(message_value).collect()),
            ("tools", tools.map_or(Value::from(()), json::to_value)),
            ("add_generation_prompt", add_prompt.into()),
        ];
        variables.extend(variable.map(|(name, value)| (name, json::to_value(value))));
        let values = messages().flat_map(|message| message.more.values()).chain(tools).chain(self.options.values());
        let fuel = FUEL_AT_START
            + messages().map(|message| fuel_for_text(&message.content)).sum::<usize>()
            + values.map(fuel_for_value).sum::<usize>();

        // A copy shares all but its fuel.
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(fuel as u64));
        let rendered =
            environment.get_template(NAME).and_then(|template| template.render(Value::from_pairs(variables)));
        rendered.map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => "the model's chat template takes far more time or memory than a conversation of \
                this size needs. Look for a runaway loop in the template"
                .into(),
            _ => format!("the model's chat template refuses it: {error}"),
        })
    }
}

fn message_value(ChatMessage { role, content, more, .. }: &ChatMessage) -> Value {
    let more = more.iter().map(|(name, value)| (name.as_str(), json::to_value(value)));
    Value::from_pairs([("role", Value::from(*role)), ("content", content.as_str().into())].into_iter().chain(more))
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

/// These tags only mark text for transformers, and other engines do not know them.
fn without_generation_tags(source: &str) -> String {
    let tag = |name| Regex::new(&format!(r"(\{{%[-+]?\s*){name}(\s*[-+]?%\}})")).expect("a fixed pattern");
    let source = tag("generation").replace_all(source, "${1}if true${2}");
    tag("endgeneration").replace_all(&source, "${1}endif${2}").into_owned()
}

fn environment(date: DateTime) -> Environment<'static> {
    let failure = |detail: String| minijinja::Error::new(ErrorKind::InvalidOperation, detail);
    let mut environment = Environment::new();
    environment
        .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().expect("default delimiters"));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|out, state, value| match json::python_float(value) {
        Some(text) => minijinja::escape_formatter(out, state, &text.into()),
        None => minijinja::escape_formatter(out, state, value),
    });
    environment.add_global("documents", ());
    // Templates ask this of `tools`, and Python's `None` is not.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_filter("tojson", json::tojson);
    environment.add_function("raise_exception", move |message: String| Err::<(), _>(failure(message)));
    environment.add_function(CLOCK, move |format: &str| {
        jiff::fmt::strtime::format(format, date).map_err(|error| failure(error.to_string()))
    });
    environment
}
