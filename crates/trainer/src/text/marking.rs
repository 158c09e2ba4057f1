//! A conversation as a row to train on: the prompt that generation gives for its last answer, and then that answer.

use std::borrow::Cow;
use std::ops::Range;

use serde_json::Value;
use tightfit_planner::{Message, Setting, message};

use super::encoding::Placed;
use super::thoughts::{answer_after, split_thoughts};
use super::{ChatMessage, Conversation, MARK, Marked, SpecialTokens, THOUGHT_START, Tokenizer};

/// Answers up to this turn are found by rendering all that comes before them. For every answer of a long conversation
/// that would take quadratic time, so later ones are searched for.
const MOST_TURNS_TO_RENDER: usize = 32;

/// Stands in for the user's turn before an answer.
const QUESTION: &str = "\u{E001}";

/// A row as text.
pub(super) struct Layout {
    pub text: String,
    /// The bytes that generation feeds for the last trained answer.
    pub prompt_len: usize,
    /// The trained answers, in order.
    answers: Vec<Range<usize>>,
}

fn is_trained_answer(message: &ChatMessage) -> bool {
    message.role == "assistant" && message.is_trained
}

fn unmarkable(turn: usize) -> String {
    let turn = turn + 1;
    format!("the model's chat template rewrites earlier text when it adds turn {turn}, so that answer cannot be marked")
}

impl Tokenizer {
    /// Marks what the template adds for each trained assistant turn after its generation prompt.
    pub(crate) fn encode_chat(&self, conversation: &Conversation) -> Result<Vec<Marked>, Message> {
        let conversation = self.escaped(conversation);
        let layout = self.lay_out(&conversation)?;
        self.refuse_what_is_left_out(&conversation)?;
        let is_answer = |end: usize| {
            let next = layout.answers.partition_point(|answer| answer.end < end);
            layout.answers.get(next).is_some_and(|answer| answer.start < end)
        };
        let tokens = self.encode_layout(&layout, matches!(conversation, Cow::Owned(_)))?;
        Ok(tokens.into_iter().map(|(id, end)| (id, is_answer(end))).collect())
    }

    /// The tokens that lie wholly within the text of the turn before the last.
    pub(crate) fn last_question(&self, conversation: &Conversation) -> Result<Range<usize>, Message> {
        let hidden = || {
            message!(
                "it is too long, and the model's chat template hides where its text ends. Raise {}",
                Setting::named("seq_len")
            )
        };
        let conversation = self.escaped(conversation);
        let mut marked = conversation.messages[..conversation.messages.len().saturating_sub(1)].to_vec();
        marked.last_mut().ok_or_else(hidden)?.content = MARK.into();
        let prompt = self.render(&marked, conversation.tools.as_ref(), true)?;
        let (before, after) = prompt.split_once(MARK).filter(|(_, after)| !after.contains(MARK)).ok_or_else(hidden)?;

        let layout = self.lay_out(&conversation)?;
        let tokens = self.encode_layout(&layout, matches!(conversation, Cow::Owned(_)))?;
        let ending_by = |byte: usize| tokens.partition_point(|&(_, end)| end <= byte);
        Ok(ending_by(before.len()) + 1..ending_by(layout.prompt_len.saturating_sub(after.len())))
    }

    /// An answer can change the tokens just before it, as when it starts with a newline. The prompt is then tokenized
    /// apart from it, as in generation. With [`SpecialTokens::Control`] the row is one text, as it is to transformers.
    fn encode_layout(&self, layout: &Layout, has_escapes: bool) -> Result<Vec<Placed>, String> {
        let tokens = self.encode_rendered(&layout.text, has_escapes, None)?;
        if self.prompting.special_tokens == SpecialTokens::Control {
            return Ok(tokens);
        }
        // Nothing before an added token depends on what follows it.
        let last_added = tokens.iter().rposition(|&(id, end)| end <= layout.prompt_len && self.is_added(id));
        let first = last_added.unwrap_or(0);
        let start = tokens[..first].last().map_or(0, |&(_, end)| end);
        let alone = self.encode_rendered(&layout.text[start..layout.prompt_len], has_escapes, None)?;
        let ids = |tokens: &[Placed]| Vec::from_iter(tokens.iter().take(alone.len()).map(|&(id, _)| id));
        if ids(&tokens[first..]) == ids(&alone) {
            return Ok(tokens);
        }
        self.encode_rendered(&layout.text, has_escapes, Some(layout.prompt_len))
    }

    pub(super) fn lay_out(&self, conversation: &Conversation) -> Result<Layout, Message> {
        let Conversation { messages, tools } = conversation;
        let render = |messages: &[ChatMessage], add_prompt| self.render(messages, tools.as_ref(), add_prompt);
        let Some(last) = messages.iter().rposition(is_trained_answer) else {
            return Ok(Layout { text: render(messages, false)?, prompt_len: 0, answers: Vec::new() });
        };
        let prompt = render(&messages[..last], true)?;
        let prompt_len = prompt.len();

        // Turns that follow teach nothing. They stay only if the prompt and the answer are none the worse for them.
        let has_thoughts = !split_thoughts(&messages[last].content).0.is_empty()
            || messages[last].more.contains_key("reasoning_content");
        let whole = if last + 1 < messages.len() { Some(render(messages, false)?) } else { None };
        let through = render(&messages[..=last], false)?;
        let written = match through.strip_prefix(&prompt) {
            Some(written) => Some(written.to_owned()),
            None => Seams::find(self, tools.as_ref()).and_then(|seams| seams.lone_answer(&messages[last])),
        };
        let written = written.filter(|written| through.ends_with(written)).ok_or_else(|| unmarkable(last))?;
        let answer = answer_after(&prompt, &written, &messages[last])?;
        if let Some(text) = whole
            && text.strip_prefix(&prompt).is_some_and(|rest| !has_thoughts || rest.starts_with(&answer))
        {
            let answers = self.find_answers(&text, &messages[..=last], tools.as_ref())?;
            return Ok(Layout { text, prompt_len, answers });
        }

        let mut answers = self.find_answers(&prompt, &messages[..last], tools.as_ref())?;
        answers.push(prompt_len..prompt_len + answer.len());
        Ok(Layout { text: prompt + &answer, prompt_len, answers })
    }

    /// Where the trained answers of `messages` stand in `text`, which goes on after them.
    fn find_answers(
        &self,
        text: &str,
        messages: &[ChatMessage],
        tools: Option<&Value>,
    ) -> Result<Vec<Range<usize>>, String> {
        let appended = |turn: usize| {
            let before = self.render(&messages[..turn], tools, true).ok()?;
            let through = self.render(&messages[..=turn], tools, false).ok()?;
            (through.starts_with(&before) && text.starts_with(&through)).then_some(before.len()..through.len())
        };
        let seams = std::cell::LazyCell::new(|| Seams::find(self, tools));
        let mut answers = Vec::new();
        let mut searched = 0;
        for (turn, message) in messages.iter().enumerate().filter(|(_, message)| message.role == "assistant") {
            let found = if turn < MOST_TURNS_TO_RENDER { appended(turn) } else { None };
            let found = found.or_else(|| seams.as_ref()?.search(text, searched, message));
            let answer = found.ok_or_else(|| unmarkable(turn))?;
            searched = answer.end;
            if message.is_trained {
                answers.push(answer);
            }
        }
        Ok(answers)
    }
}

/// What a template writes around an answer, as a conversation of one question shows it.
///
/// This serves templates that write a turn differently once others follow. Qwen3's drops the thoughts, Mistral's moves
/// the system prompt and the tools, and Phi's ends the whole conversation with a token.
struct Seams<'a> {
    tokenizer: &'a Tokenizer,
    tools: Option<&'a Value>,
    /// All that comes between the question and the answer.
    before: String,
    /// The end of that, which opens the assistant's turn.
    header: String,
    /// What follows an answer only if nothing else does.
    closing: String,
}

fn common_len(one: &str, other: &str) -> usize {
    one.chars().zip(other.chars()).take_while(|(a, b)| a == b).map(|(letter, _)| letter.len_utf8()).sum()
}

/// What the template writes after the first of `messages`, which is [`QUESTION`]. What it writes before may move.
fn after_question(
    tokenizer: &Tokenizer,
    messages: &[ChatMessage],
    tools: Option<&Value>,
    add_prompt: bool,
) -> Option<String> {
    let text = tokenizer.render(messages, tools, add_prompt).ok()?;
    text.split_once(QUESTION).map(|(_, after)| after.into())
}

impl<'a> Seams<'a> {
    fn find(tokenizer: &'a Tokenizer, tools: Option<&'a Value>) -> Option<Self> {
        let render = |turns: &[&str], add_prompt| {
            after_question(tokenizer, &Conversation::of(None, turns).messages, tools, add_prompt)
        };
        let prompt = render(&[QUESTION], true)?;
        let lone = render(&[QUESTION, MARK], false)?;
        let (before_mark, tail) = lone.split_once(MARK)?;

        // A generation prompt may go on past the header, into thoughts or other text that answers are written without.
        let header_start = common_len(&prompt, &render(&[QUESTION], false)?);
        let thoughts = prompt[header_start..].find(THOUGHT_START).map_or(prompt.len(), |at| header_start + at);
        let before = prompt.get(..thoughts.min(before_mark.len())).filter(|before| lone.starts_with(before))?;
        let header = before.get(header_start..)?.into();

        let history = render(&[QUESTION, MARK, "b"], true).unwrap_or_default();
        let after_mark = history.split_once(MARK).map_or(tail, |(_, after)| after);
        let ends = tokenizer.encode(tail).ok()?.into_iter().map(|(_, end)| end).chain([tail.len()]);
        let kept = ends.filter(|&end| after_mark.starts_with(&tail[..end])).max().unwrap_or(0);
        Some(Self { tokenizer, tools, before: before.into(), header, closing: tail[kept..].into() })
    }

    /// What the template writes for `answer` if it ends a conversation.
    fn lone_answer(&self, answer: &ChatMessage) -> Option<String> {
        let messages = [ChatMessage::new("user", QUESTION.into()), answer.clone()];
        let text = after_question(self.tokenizer, &messages, self.tools, false)?;
        text.strip_prefix(&self.before).map(String::from)
    }

    /// The first turn of `text` after byte `from` that has `answer`, with or without its thoughts.
    fn search(&self, text: &str, from: usize, answer: &ChatMessage) -> Option<Range<usize>> {
        let lone = self.lone_answer(answer)?;
        let (thoughts, body) = split_thoughts(lone.strip_suffix(&self.closing).unwrap_or(&lone));
        let after_header = from + text[from..].find(&self.header)? + self.header.len();
        let body_start = after_header + text[after_header..].find(body)?;
        let opening = &text[from..body_start];
        let start = from + opening.strip_suffix(thoughts).unwrap_or(opening).rfind(&self.header)? + self.header.len();
        Some(start..body_start + body.len())
    }
}
