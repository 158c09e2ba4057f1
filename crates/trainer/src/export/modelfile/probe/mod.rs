//! Learns a chat template's [`ChatFormat`] by rendering sample conversations with it.
//!
//! The template's source is never read, so any template will do that writes its messages one after another.

mod samples;
mod separators;

use serde_json::Value;

use super::format::{
    Boundary, ChatFormat, EarlierThoughts, Part, RequestKind, SYSTEM, Separators, ToolFormat, ToolSupport, Transform,
};
use super::quoting::can_be_quoted;
use crate::Tokenizer;
use crate::text::{ChatMessage, JsonStyle, THOUGHT_END, THOUGHT_START};
use samples::{ONE_CALL, ONE_QUESTION, Sample, TWO_QUESTIONS, Turn, placeholder};
use separators::{allow_answer_first, put_system_first};

const NOT_SEQUENTIAL: &str = "its chat template does not write messages one after another, as Ollama's do";
const NOT_JSON: &str = "its chat template does not write tools and calls as JSON";

/// The format of the tokenizer's chat template. Fails with the reason if Ollama's templates cannot express it.
pub fn chat_format(tokenizer: &Tokenizer) -> Result<ChatFormat, String> {
    let start_token = tokenizer.start_text(true).unwrap_or_default();
    let prober = Prober { tokenizer, start_token, tools: samples::tools() };
    let takes_system = prober.render(ONE_QUESTION, RequestKind::WITH_SYSTEM).is_ok_and(|text| text.contains(SYSTEM));

    let mut separators = Separators::new();
    prober.learn_separators(&mut separators, RequestKind::PLAIN, None)?;
    if takes_system {
        prober.learn_separators(&mut separators, RequestKind::WITH_SYSTEM, None)?;
    } else {
        put_system_first(&mut separators);
    }
    let tools = match prober.learn_tools(&mut separators, takes_system) {
        Ok(format) => ToolSupport::Supported(format),
        Err(reason) if prober.takes_tools() => ToolSupport::Unsupported { reason },
        Err(_) => ToolSupport::NotInTemplate,
    };
    allow_answer_first(&mut separators);

    let mut system = Transform::Unchanged;
    if takes_system {
        system = prober.transform(ONE_QUESTION, RequestKind::WITH_SYSTEM, SYSTEM)?;
    }
    let answer_prefix = tokenizer.answer_prefix();
    Ok(ChatFormat {
        separators,
        system,
        user: prober.transform(TWO_QUESTIONS, RequestKind::PLAIN, &placeholder(2))?,
        answer: prober.transform(TWO_QUESTIONS, RequestKind::PLAIN, &placeholder(1))?,
        earlier_thoughts: prober.earlier_thoughts()?,
        always_thinks: answer_prefix.contains(THOUGHT_START) && answer_prefix.contains(THOUGHT_END),
        tools,
    })
}

struct Prober<'a> {
    tokenizer: &'a Tokenizer,
    /// It is taken off every prompt, as Ollama adds it itself.
    start_token: String,
    /// The list of tools for requests that have any.
    tools: Value,
}

impl Prober<'_> {
    fn render_messages(&self, messages: &[ChatMessage], request: RequestKind) -> Result<String, String> {
        let tools = if request.has_tools { Some(&self.tools) } else { None };
        let text = self.tokenizer.render(messages, tools, true)?;
        Ok(text.strip_prefix(&self.start_token).unwrap_or(&text).to_owned())
    }

    fn render(&self, turns: &[Turn], request: RequestKind) -> Result<String, String> {
        self.render_messages(&Sample::new(turns, request.has_system).messages, request)
    }

    /// Like [`render`](Self::render), with `text` in the message that has `placeholder`.
    fn render_replacing(
        &self,
        turns: &[Turn],
        request: RequestKind,
        placeholder: &str,
        text: &str,
    ) -> Result<String, String> {
        let mut messages = Sample::new(turns, request.has_system).messages;
        for message in &mut messages {
            if message.content == placeholder {
                message.content = text.into();
            }
        }
        self.render_messages(&messages, request)
    }

    /// Whether tools change the prompt at all.
    fn takes_tools(&self) -> bool {
        let with_tools = self.render(ONE_QUESTION, RequestKind::WITH_TOOLS);
        with_tools.is_ok() && with_tools != self.render(ONE_QUESTION, RequestKind::PLAIN)
    }

    /// What the template does to the text of the message that has `placeholder`. That shows on an awkward text, with
    /// spaces at its ends, quotes, newlines and both letter cases.
    fn transform(&self, turns: &[Turn], request: RequestKind, placeholder: &str) -> Result<Transform, String> {
        let awkward = format!(" \n{placeholder} \"Aa\"\n\nb\n ");
        let usual_prompt = self.render(turns, request)?;
        let awkward_prompt = self.render_replacing(turns, request, placeholder, &awkward)?;
        for transform in [Transform::Unchanged, Transform::Trimmed, Transform::AsJson] {
            if usual_prompt.replace(&transform.apply(placeholder), &transform.apply(&awkward)) == awkward_prompt {
                return Ok(transform);
            }
        }
        Err("its chat template changes a message's text in a way that Ollama's cannot".into())
    }

    fn earlier_thoughts(&self) -> Result<EarlierThoughts, String> {
        let answer = placeholder(1);
        let with_thoughts = format!("{THOUGHT_START}\nt\n{THOUGHT_END}\n\n{answer}");
        let prompt_with_thoughts = self.render_replacing(TWO_QUESTIONS, RequestKind::PLAIN, &answer, &with_thoughts)?;
        let usual_prompt = self.render(TWO_QUESTIONS, RequestKind::PLAIN)?;
        let candidates = [
            (EarlierThoughts::Dropped, format!("\n\n{answer}")),
            (EarlierThoughts::DroppedWithNewlines, answer.clone()),
            (EarlierThoughts::Kept, with_thoughts),
        ];
        for (handling, what_is_left) in candidates {
            if usual_prompt.replace(&answer, &what_is_left) == prompt_with_thoughts {
                return Ok(handling);
            }
        }
        Err("its chat template rewrites thoughts as Ollama's cannot".into())
    }

    /// Learns how tools are written, and adds the separators around calls and results. If that fails, `separators`
    /// stay as they were.
    fn learn_tools(&self, separators: &mut Separators, takes_system: bool) -> Result<ToolFormat, String> {
        let format = self.tool_format(separators)?;
        let mut extended = separators.clone();
        for request in [RequestKind::WITH_TOOLS, RequestKind::WITH_BOTH, RequestKind::PLAIN, RequestKind::WITH_SYSTEM] {
            if takes_system || !request.has_system {
                self.learn_separators(&mut extended, request, Some(&format))?;
            }
        }
        *separators = extended;
        Ok(format)
    }

    fn tool_format(&self, separators: &Separators) -> Result<ToolFormat, String> {
        let prompt = self.render(ONE_CALL, RequestKind::WITH_TOOLS)?;
        let tool_indent = indent_in(&prompt, &self.tools[0])?;
        let arguments_indent = indent_in(&prompt, &samples::arguments())?;
        let style = JsonStyle::indented(tool_indent);
        let first_tool = style.write(&self.tools[0]).ok_or(NOT_JSON)?;
        let second_tool = style.write(&self.tools[1]).ok_or(NOT_JSON)?;
        let between_tools = text_between(&prompt, &first_tool, &second_tool).ok_or(NOT_JSON)?.into();
        let call_tag = call_tag(&prompt, separators)?;
        let result = self.transform(ONE_CALL, RequestKind::WITH_TOOLS, &placeholder(2))?;
        Ok(ToolFormat { result, tool_indent, arguments_indent, between_tools, call_tag })
    }
}

/// The indent with which `prompt` has `value` as JSON.
fn indent_in(prompt: &str, value: &Value) -> Result<Option<usize>, String> {
    for indent in [None, Some(2), Some(4)] {
        if JsonStyle::indented(indent).write(value).is_some_and(|json| prompt.contains(&json)) {
            return Ok(indent);
        }
    }
    Err(NOT_JSON.into())
}

/// What a call starts with, such as `<tool_call>`, in the `prompt` of [`ONE_CALL`].
///
/// A call's turn opens as an answer's does. The tag is what comes after that and after any thoughts, up to the call's
/// JSON.
fn call_tag(prompt: &str, separators: &Separators) -> Result<String, String> {
    let before_name = text_between(prompt, &placeholder(0), &placeholder(1)).ok_or(NOT_SEQUENTIAL)?;
    let before_answer = separators.get(&Boundary { previous: Part::User, next: Part::Answer });
    let before_answer = before_answer.and_then(|texts| texts.values().next()).ok_or(NOT_SEQUENTIAL)?;
    let opening = before_name.strip_prefix(before_answer.trim_end()).ok_or(NOT_SEQUENTIAL)?;
    let after_thoughts = opening.rsplit_once(THOUGHT_END).map_or(opening, |(_, after)| after);
    let before_json = after_thoughts.split_once('{').map_or(after_thoughts, |(before, _)| before);
    match before_json.trim() {
        "" => Ok("{".into()),
        tag if can_be_quoted(tag) => Ok(tag.into()),
        _ => Err("Ollama could not tell the model's calls from its text".into()),
    }
}

/// The text after the first `start`, up to the first `end` that follows it.
fn text_between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    let (_, after_start) = text.split_once(start)?;
    let (between, _) = after_start.split_once(end)?;
    Some(between)
}
