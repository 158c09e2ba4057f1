//! Finds an answer in a rendered conversation, for templates that write a turn differently once others follow it.
//!
//! Qwen3's template drops earlier thoughts, Mistral's moves the system prompt and the tools to the last question, and
//! Phi's ends the whole conversation with a token. With these, the text up to a turn is not the start of the whole
//! text, so an answer has to be searched for.

use std::ops::Range;

use serde_json::Value;

use super::thoughts::{find_thoughts, split_thoughts};
use super::{ChatMessage, Conversation, PLACEHOLDER, Tokenizer};

/// Stands in for the user's turn before an answer.
const QUESTION: &str = "\u{E001}";

/// What a template writes around an answer, as a conversation of one question and one answer shows it.
pub struct AnswerFrame<'a> {
    tokenizer: &'a Tokenizer,
    tools: Option<&'a Value>,
    /// All that comes between the question and the answer.
    before_answer: String,
    /// The end of `before_answer`, which opens the assistant's turn.
    header: String,
    /// What follows an answer only if it ends the conversation.
    closing: String,
    /// The token that ends an earlier answer, if a last answer ends in another way altogether, as in Olmo 3.
    earlier_stop: String,
}

impl<'a> AnswerFrame<'a> {
    /// It is `None` if the template does not write a question and its answer one after the other.
    pub fn probe(tokenizer: &'a Tokenizer, tools: Option<&'a Value>) -> Option<Self> {
        let render = |texts: &[&str], add_prompt| {
            after_question(tokenizer, &Conversation::alternating(None, texts).messages, tools, add_prompt)
        };
        let without_prompt = render(&[QUESTION], false)?;
        let with_prompt = render(&[QUESTION], true)?;
        let with_answer = render(&[QUESTION, PLACEHOLDER], false)?;
        let (before_placeholder, after_last_answer) = with_answer.split_once(PLACEHOLDER)?;

        // A generation prompt may go on past the header, into thoughts or other text that answers are written without.
        let header_start = common_prefix_len(&with_prompt, &without_prompt);
        let thoughts_start = find_thoughts(&with_prompt[header_start..]).map(|at| header_start + at);
        let header_end = thoughts_start.unwrap_or(with_prompt.len()).min(before_placeholder.len());
        let before_answer = with_prompt.get(..header_end)?;
        if !with_answer.starts_with(before_answer) {
            return None;
        }
        let header = before_answer.get(header_start..)?;

        // The closing starts at the first token after a last answer that does not also follow an earlier answer.
        let continued = render(&[QUESTION, PLACEHOLDER, "b"], true).unwrap_or_default();
        let after_earlier_answer = continued.split_once(PLACEHOLDER).map_or(after_last_answer, |(_, after)| after);
        let tokens = tokenizer.encode(after_last_answer).ok()?;
        let token_ends = tokens.iter().map(|token| token.end).chain([after_last_answer.len()]);
        let shared_ends = token_ends.filter(|&end| after_earlier_answer.starts_with(&after_last_answer[..end]));
        let closing = &after_last_answer[shared_ends.max().unwrap_or(0)..];
        let first_after = tokenizer.encode(after_earlier_answer).ok()?.into_iter().next();
        let own_stop = first_after
            .filter(|token| !closing.is_empty() && closing == after_last_answer && tokenizer.is_added(token.id));

        Some(Self {
            tokenizer,
            tools,
            before_answer: before_answer.into(),
            header: header.into(),
            closing: closing.into(),
            earlier_stop: own_stop.map_or("", |token| &after_earlier_answer[..token.end]).into(),
        })
    }

    /// What the template writes for `answer` if that ends a conversation.
    pub fn as_last_turn(&self, answer: &ChatMessage) -> Option<String> {
        let messages = [ChatMessage::new("user", QUESTION.into()), answer.clone()];
        let text = after_question(self.tokenizer, &messages, self.tools, false)?;
        text.strip_prefix(&self.before_answer).map(String::from)
    }

    /// The bytes of the first turn in `text`, from byte `from` on, that has `answer` with or without its thoughts.
    pub fn search(&self, text: &str, from: usize, answer: &ChatMessage) -> Option<Range<usize>> {
        let written = self.as_last_turn(answer)?;
        let (thoughts, body) = split_thoughts(written.strip_suffix(&self.closing).unwrap_or(&written));

        // A question may have the same text, so the body is looked for only after a header.
        let first_header_end = from + text[from..].find(&self.header)? + self.header.len();
        let body_start = first_header_end + text[first_header_end..].find(body)?;

        // The answer starts after the last header before its body and its thoughts.
        let before_body = &text[from..body_start];
        let before_thoughts = before_body.strip_suffix(thoughts).unwrap_or(before_body);
        let start = from + before_thoughts.rfind(&self.header)? + self.header.len();
        let body_end = body_start + body.len();
        let stop_len = if text[body_end..].starts_with(&self.earlier_stop) { self.earlier_stop.len() } else { 0 };
        Some(start..body_end + stop_len)
    }
}

/// What the template writes after the first of `messages`, which is [`QUESTION`]. What it writes before that may move
/// as turns are added, and so is of no use.
fn after_question(
    tokenizer: &Tokenizer,
    messages: &[ChatMessage],
    tools: Option<&Value>,
    add_prompt: bool,
) -> Option<String> {
    let text = tokenizer.render(messages, tools, add_prompt).ok()?;
    text.split_once(QUESTION).map(|(_, after)| after.into())
}

/// The bytes of the characters that both texts start with.
fn common_prefix_len(one: &str, other: &str) -> usize {
    one.chars().zip(other.chars()).take_while(|(a, b)| a == b).map(|(letter, _)| letter.len_utf8()).sum()
}
