//! From an example to its tokens, and the memory that this takes.

use serde_json::Value;
use tightfit_planner::Message;

use super::mapping::Example;
use super::pieces;
use crate::Tokenizer;
use crate::text::{ChatMessage, Conversation, Marked};

/// Bytes of a text that are enough for each token that is kept of it.
const BYTES_PER_TOKEN: usize = 128;
/// No text is shortened to fewer bytes without being measured.
const LEAST_BYTES_KEPT: usize = 64 << 10;
/// Tokens that are kept beyond a cut, so that those before it are as in the whole text.
const MARGIN_TOKENS: usize = 64;
/// A turn's marks in the template's text, and its values there, take the memory of about this much text.
const TURN_BYTES: usize = 32;
/// The tokenizer holds copies of a text, with 16 bytes of offsets for each byte, and records for each word and token.
const MEMORY_PER_BYTE: usize = 80;
const MEMORY_PER_TOKEN: usize = 420;

#[derive(Clone, Copy, Debug)]
pub(super) struct Size {
    pub bytes: usize,
    pub tokens: usize,
}

impl Size {
    /// For text that has not been measured, and so may have a token for each byte.
    pub fn at_most(bytes: usize) -> Self {
        Self { bytes, tokens: bytes }
    }

    pub fn tokenizing_bytes(self) -> usize {
        MEMORY_PER_BYTE * self.bytes + MEMORY_PER_TOKEN * self.tokens
    }
}

/// The tools and calls, which a template writes as JSON.
fn json_texts(conversation: &Conversation) -> impl Iterator<Item = String> {
    let in_turns = conversation.messages.iter().flat_map(|message| message.more.values());
    conversation.tools.iter().chain(in_turns).map(Value::to_string)
}

pub(super) fn text_bytes(example: &Example) -> usize {
    match example {
        Example::Document(text) => text.len(),
        Example::Chat(conversation) => conversation_bytes(conversation),
    }
}

pub(super) fn conversation_bytes(conversation: &Conversation) -> usize {
    let turns: usize = conversation.messages.iter().map(|message| TURN_BYTES + message.content.len()).sum();
    turns + json_texts(conversation).map(|text| text.len()).sum::<usize>()
}

/// The tokens that the chat template adds to a conversation of `turns`, judged from two short ones.
fn template_tokens(tokenizer: &Tokenizer, has_system: bool, turns: usize) -> Result<usize, Message> {
    const TEXT: &str = "a";
    let text_tokens = tokenizer.encode(TEXT)?.len();
    let added_to = |exchanges: usize| -> Result<usize, Message> {
        let roles = has_system.then_some("system").into_iter().chain(["user", "assistant"].repeat(exchanges));
        let messages: Vec<_> = roles.map(|role| ChatMessage::new(role, TEXT.into())).collect();
        let own_tokens = text_tokens * messages.len();
        Ok(tokenizer.encode_chat(&Conversation { messages, tools: None })?.len().saturating_sub(own_tokens))
    };
    let first_exchange = added_to(1)?;
    let later_turns = turns.saturating_sub(2 + usize::from(has_system));
    if later_turns == 0 {
        return Ok(first_exchange);
    }
    Ok(first_exchange + later_turns * added_to(2)?.saturating_sub(first_exchange) / 2)
}

/// An example's size, found a piece at a time and so in little memory. It may be off by a few tokens a turn. Counting
/// stops once there are more than `enough`.
pub(super) fn measure(tokenizer: &Tokenizer, example: &Example, enough: usize) -> Result<Size, Message> {
    match example {
        Example::Document(text) => {
            let added = tokenizer.encode_document("")?.len();
            Ok(Size { bytes: text.len(), tokens: added + pieces::count(tokenizer, text, enough)?.tokens })
        }
        Example::Chat(conversation) => measure_conversation(tokenizer, conversation, enough),
    }
}

pub(super) fn measure_conversation(
    tokenizer: &Tokenizer,
    conversation: &Conversation,
    enough: usize,
) -> Result<Size, Message> {
    let messages = &conversation.messages;
    let has_system = messages.first().is_some_and(|first| first.role == "system");
    let mut tokens = template_tokens(tokenizer, has_system, messages.len())?;
    let mut add = |text: &str| -> Result<(), Message> {
        if tokens <= enough {
            tokens += pieces::count(tokenizer, text, enough - tokens)?.tokens;
        }
        Ok(())
    };
    messages.iter().try_for_each(|message| add(&message.content))?;
    json_texts(conversation).try_for_each(|text| add(&text))?;
    Ok(Size { bytes: conversation_bytes(conversation), tokens })
}

fn truncate(text: &mut String, bytes: usize) {
    if bytes < text.len() {
        text.truncate(text.ceil_char_boundary(bytes));
        text.shrink_to_fit();
    }
}

/// Removes text that lies far beyond `seq_len` tokens with any tokenizer.
pub(super) fn shorten_texts(example: &mut Example, seq_len: usize) {
    let bytes = seq_len.saturating_mul(BYTES_PER_TOKEN).max(LEAST_BYTES_KEPT);
    match example {
        Example::Document(text) => truncate(text, bytes),
        Example::Chat(chat) => chat.messages.iter_mut().for_each(|message| truncate(&mut message.content, bytes)),
    }
}

/// Removes the text and the turns that lie beyond `seq_len` tokens with this tokenizer.
pub(super) fn shorten(tokenizer: &Tokenizer, example: &mut Example, seq_len: usize) -> Result<(), Message> {
    let wanted = seq_len.saturating_add(MARGIN_TOKENS);
    let shorten_text = |text: &mut String, tokens: usize| -> Result<usize, Message> {
        let start = pieces::count(tokenizer, text, tokens)?;
        truncate(text, start.bytes);
        Ok(start.tokens)
    };
    let messages = match example {
        Example::Document(text) => return shorten_text(text, wanted).map(drop),
        Example::Chat(conversation) => &mut conversation.messages,
    };
    let mut tokens = 0;
    let mut has_later_question = false;
    for turn in 0..messages.len() {
        // Templates write the last exchange in ways of their own, so one more is kept.
        has_later_question |= tokens > wanted && messages[turn].role == "user";
        // A label is kept whole, though the text before it is too long.
        let is_last = turn + 1 == messages.len();
        let room = if is_last { wanted } else { wanted.saturating_sub(tokens) };
        tokens += 1 + shorten_text(&mut messages[turn].content, room)?;
        if has_later_question && messages[turn].role == "assistant" {
            messages.truncate(turn + 1);
            break;
        }
    }
    Ok(())
}

/// A row's tokens, and how many it had before it was `cut`.
pub(super) fn encode(
    tokenizer: &Tokenizer,
    example: &Example,
    cut: Option<usize>,
    has_label: bool,
) -> Result<(Vec<Marked>, usize), Message> {
    let mut tokens = match example {
        Example::Document(text) => tokenizer.encode_document(text)?,
        Example::Chat(conversation) => tokenizer.encode_chat(conversation)?,
    };
    let len = tokens.len();
    let Some(seq_len) = cut.filter(|&seq_len| len > seq_len) else { return Ok((tokens, len)) };
    if let Example::Chat(conversation) = example
        && has_label
    {
        // The end of the text goes, so that the label stays. If no text would be left, the row goes.
        let text = tokenizer.last_question(conversation)?;
        let excess = len - seq_len;
        tokens.drain(if excess < text.len() { text.end - excess..text.end } else { 0..len });
    }
    tokens.truncate(seq_len);
    Ok((tokens, len))
}
