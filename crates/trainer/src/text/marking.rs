//! Turns a conversation into a row to train on, with the assistant's tokens marked as targets.
//!
//! The row is the prompt that generation would give for the last trained answer, and then that answer. The model is
//! thus trained on the very tokens that it will later see.

use std::cell::LazyCell;
use std::ops::Range;

use serde_json::Value;
use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

use super::answer_frame::AnswerFrame;
use super::encoding::PlacedToken;
use super::thoughts::{answer_after, has_thoughts};
use super::{ChatMessage, Conversation, MarkedToken, PLACEHOLDER, SpecialTokens, Tokenizer};

/// An answer before this turn is found by rendering all that comes before it. Doing that for every answer of a long
/// conversation would take quadratic time, so later answers are searched for.
const MOST_TURNS_TO_RENDER: usize = 32;

/// A row as text, with the places of its answers as byte offsets.
pub struct RenderedRow {
    pub text: String,
    /// The length of the prompt for the last trained answer.
    pub prompt_len: usize,
    /// The trained answers, in order.
    answers: Vec<Range<usize>>,
}

impl RenderedRow {
    /// Whether a token that ends at this byte ends within a trained answer.
    fn is_target(&self, end: usize) -> bool {
        let next = self.answers.partition_point(|answer| answer.end < end);
        self.answers.get(next).is_some_and(|answer| answer.start < end)
    }
}

/// `turn` is counted from 0.
fn cannot_mark(turn: usize) -> String {
    let turn = turn + 1;
    format!("the model's chat template rewrites earlier text when it adds turn {turn}, so that answer cannot be marked")
}

impl Tokenizer {
    /// A conversation's tokens. The targets are what the template adds for each trained answer after its generation
    /// prompt, which includes the token that ends the turn.
    pub(crate) fn encode_chat(&self, conversation: &Conversation) -> Result<Vec<MarkedToken>, Message> {
        let escaped = self.escape(conversation);
        let conversation = escaped.as_ref().unwrap_or(conversation);
        let row = self.render_row(conversation)?;
        self.refuse_what_is_left_out(conversation)?;
        let tokens = self.encode_row(&row, escaped.is_some())?;
        Ok(tokens.into_iter().map(|token| (token.id, row.is_target(token.end))).collect())
    }

    /// Which of the tokens of [`encode_chat`](Self::encode_chat) lie wholly within the text of the last turn but one.
    pub(crate) fn last_question_tokens(&self, conversation: &Conversation) -> Result<Range<usize>, Message> {
        let not_found = || {
            message!(
                "it is too long, and the model's chat template hides where its text ends. Raise {}",
                Setting::named("seq_len")
            )
        };
        let escaped = self.escape(conversation);
        let conversation = escaped.as_ref().unwrap_or(conversation);

        // A placeholder for the question shows what the template writes before it and after it.
        let mut messages = conversation.messages.clone();
        messages.pop();
        messages.last_mut().ok_or_else(not_found)?.content = PLACEHOLDER.into();
        let prompt = self.render(&messages, conversation.tools.as_ref(), true)?;
        let (before, after) = prompt.split_once(PLACEHOLDER).ok_or_else(not_found)?;
        if after.contains(PLACEHOLDER) {
            return Err(not_found());
        }

        let row = self.render_row(conversation)?;
        let tokens = self.encode_row(&row, escaped.is_some())?;
        let tokens_ending_by = |byte: usize| tokens.partition_point(|token| token.end <= byte);
        // The token that reaches into the question may start before it, and so is left out.
        let start = tokens_ending_by(before.len()) + 1;
        let end = tokens_ending_by(row.prompt_len.saturating_sub(after.len()));
        Ok(start..end)
    }

    /// Tokenizes a row so that it starts with the tokens that its prompt has by itself.
    ///
    /// An answer can change the tokens just before it, as when it starts with a newline. The prompt is then tokenized
    /// apart from it. With [`SpecialTokens::Control`] the row is always one text, as it is to transformers.
    fn encode_row(&self, row: &RenderedRow, has_escapes: bool) -> Result<Vec<PlacedToken>, String> {
        let tokens = self.encode_rendered(&row.text, has_escapes, None)?;
        if self.prompting.special_tokens == SpecialTokens::Control {
            return Ok(tokens);
        }

        // Nothing before an added token depends on what follows it, so only the prompt's tail from there is compared.
        let last_added = tokens.iter().rposition(|token| token.end <= row.prompt_len && self.is_added(token.id));
        let (head, tail) = tokens.split_at(last_added.unwrap_or(0));
        let tail_start = head.last().map_or(0, |token| token.end);
        let tail_alone = self.encode_rendered(&row.text[tail_start..row.prompt_len], has_escapes, None)?;
        let ids_in_row = tail.iter().take(tail_alone.len()).map(|token| token.id);
        if ids_in_row.eq(tail_alone.iter().map(|token| token.id)) {
            return Ok(tokens);
        }
        self.encode_rendered(&row.text, has_escapes, Some(row.prompt_len))
    }

    /// Renders a conversation for training, and finds its trained answers.
    pub(super) fn render_row(&self, conversation: &Conversation) -> Result<RenderedRow, Message> {
        let messages = &conversation.messages;
        let tools = conversation.tools.as_ref();
        let Some(last) = messages.iter().rposition(ChatMessage::is_trained_answer) else {
            return Ok(RenderedRow { text: self.render(messages, tools, false)?, prompt_len: 0, answers: Vec::new() });
        };
        let prompt = self.render(&messages[..last], tools, true)?;
        let prompt_len = prompt.len();
        let has_later_turns = last + 1 < messages.len();
        let with_later_turns = if has_later_turns { Some(self.render(messages, tools, false)?) } else { None };
        let written = self.written_for_last_turn(&messages[..=last], tools, &prompt)?;
        let answer = answer_after(&prompt, &written, &messages[last])?;

        // Later turns teach nothing. They stay only if they leave the prompt and the answer's thoughts as they are.
        if let Some(text) = with_later_turns
            && let Some(after_prompt) = text.strip_prefix(&prompt)
            && (!has_thoughts(&messages[last]) || after_prompt.starts_with(&answer))
        {
            let answers = self.find_answers(&text, &messages[..=last], tools)?;
            return Ok(RenderedRow { text, prompt_len, answers });
        }

        let mut answers = self.find_answers(&prompt, &messages[..last], tools)?;
        answers.push(prompt_len..prompt_len + answer.len());
        Ok(RenderedRow { text: prompt + &answer, prompt_len, answers })
    }

    /// What the template writes for the last of `messages`, which is the answer to `prompt`.
    fn written_for_last_turn(
        &self,
        messages: &[ChatMessage],
        tools: Option<&Value>,
        prompt: &str,
    ) -> Result<String, String> {
        let whole = self.render(messages, tools, false)?;
        if let Some(written) = whole.strip_prefix(prompt) {
            return Ok(written.into());
        }
        let last = messages.len() - 1;
        match AnswerFrame::probe(self, tools).and_then(|frame| frame.as_last_turn(&messages[last])) {
            Some(written) if whole.ends_with(&written) => Ok(written),
            _ => Err(cannot_mark(last)),
        }
    }

    /// Where the trained answers of `messages` stand in `text`, which may go on after those messages.
    fn find_answers(
        &self,
        text: &str,
        messages: &[ChatMessage],
        tools: Option<&Value>,
    ) -> Result<Vec<Range<usize>>, String> {
        let frame = LazyCell::new(|| AnswerFrame::probe(self, tools));
        let mut answers = Vec::new();
        let mut searched = 0;
        for (turn, message) in messages.iter().enumerate() {
            if !message.is_assistant() {
                continue;
            }
            let mut found = None;
            if turn < MOST_TURNS_TO_RENDER {
                found = self.find_by_rendering(text, &messages[..=turn], tools);
            }
            if found.is_none()
                && let Some(frame) = &*frame
            {
                found = frame.search(text, searched, message);
            }
            let answer = found.ok_or_else(|| cannot_mark(turn))?;
            searched = answer.end;
            if message.is_trained {
                answers.push(answer);
            }
        }
        Ok(answers)
    }

    /// Where the last of `messages` stands in `text`, if the template only ever appends to what it has written.
    fn find_by_rendering(&self, text: &str, messages: &[ChatMessage], tools: Option<&Value>) -> Option<Range<usize>> {
        let (_, earlier) = messages.split_last()?;
        let prompt = self.render(earlier, tools, true).ok()?;
        let with_answer = self.render(messages, tools, false).ok()?;
        if !with_answer.starts_with(&prompt) || !text.starts_with(&with_answer) {
            return None;
        }
        Some(prompt.len()..with_answer.len())
    }
}
