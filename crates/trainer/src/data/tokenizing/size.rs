//! How large an example is, and how much memory tokenizing it will take.

use serde_json::Value;
use tightfit_planner::Message;

use super::pieces;
use crate::Tokenizer;
use crate::data::shapes::Example;
use crate::text::Conversation;

/// What the template writes around a turn, with the turn's values in the template, takes the memory of about this many
/// bytes of text.
const TURN_BYTES: usize = 32;
/// The tokenizer holds several copies of a text, with 16 bytes of offsets for each byte.
const MEMORY_PER_BYTE: usize = 80;
/// It also holds records for each word and each token.
const MEMORY_PER_TOKEN: usize = 420;

/// A text's length in bytes and in tokens.
#[derive(Clone, Copy, Debug)]
pub struct TextSize {
    pub bytes: usize,
    pub tokens: usize,
}

impl TextSize {
    /// The bound for a text that has not been measured, and so may have a token for each byte.
    pub fn at_most(bytes: usize) -> Self {
        Self { bytes, tokens: bytes }
    }

    /// The memory that tokenizing such a text takes.
    pub fn tokenizing_bytes(self) -> usize {
        MEMORY_PER_BYTE * self.bytes + MEMORY_PER_TOKEN * self.tokens
    }
}

/// About how many bytes of text the tokenizer will be given for an example.
pub fn example_bytes(example: &Example) -> usize {
    match example {
        Example::Document(text) => text.len(),
        Example::Chat(conversation) => conversation_bytes(conversation),
        Example::Pair(sides) => sides.iter().map(example_bytes).sum(),
        Example::Marked(example, _) => example_bytes(example),
    }
}

/// About how many bytes of text the chat template writes for a conversation.
pub fn conversation_bytes(conversation: &Conversation) -> usize {
    let turn_bytes: usize = conversation.messages.iter().map(|message| TURN_BYTES + message.content.len()).sum();
    let json_bytes: usize = json_texts(conversation).map(|text| text.len()).sum();
    turn_bytes + json_bytes
}

/// The tools and calls, which a template writes as JSON.
fn json_texts(conversation: &Conversation) -> impl Iterator<Item = String> {
    let in_turns = conversation.messages.iter().flat_map(|message| message.other_fields.values());
    conversation.tools.iter().chain(in_turns).map(Value::to_string)
}

/// An example's size, found a piece at a time and so in little memory. It may be off by a few tokens a turn. Counting
/// stops once there are more than `most_tokens`.
pub fn measure(tokenizer: &Tokenizer, example: &Example, most_tokens: usize) -> Result<TextSize, Message> {
    match example {
        Example::Document(text) => {
            let start_and_stop = tokenizer.encode_document("")?.len();
            let own_tokens = pieces::measure(tokenizer, text, most_tokens)?.tokens;
            Ok(TextSize { bytes: text.len(), tokens: start_and_stop + own_tokens })
        }
        Example::Chat(conversation) => measure_conversation(tokenizer, conversation, most_tokens),
        // The sides are tokenized one after the other.
        Example::Pair(sides) => {
            let [chosen, rejected] =
                [measure(tokenizer, &sides[0], most_tokens)?, measure(tokenizer, &sides[1], most_tokens)?];
            Ok(TextSize { bytes: chosen.bytes + rejected.bytes, tokens: chosen.tokens.max(rejected.tokens) })
        }
        Example::Marked(example, _) => measure(tokenizer, example, most_tokens),
    }
}

/// Like [`measure`], for a conversation.
pub fn measure_conversation(
    tokenizer: &Tokenizer,
    conversation: &Conversation,
    most_tokens: usize,
) -> Result<TextSize, Message> {
    let messages = &conversation.messages;
    let has_system = messages.first().is_some_and(|first| first.role == "system");
    let mut tokens = template_tokens(tokenizer, has_system, messages.len())?;
    let mut count = |text: &str| -> Result<(), Message> {
        if tokens <= most_tokens {
            tokens += pieces::measure(tokenizer, text, most_tokens - tokens)?.tokens;
        }
        Ok(())
    };
    for message in messages {
        count(&message.content)?;
    }
    for text in json_texts(conversation) {
        count(&text)?;
    }
    Ok(TextSize { bytes: conversation_bytes(conversation), tokens })
}

/// How many tokens the chat template adds to a conversation of this many `turns`. It is extrapolated from two short
/// conversations, of one exchange and of two.
fn template_tokens(tokenizer: &Tokenizer, has_system: bool, turns: usize) -> Result<usize, Message> {
    const TEXT: &str = "a";
    let tokens_per_text = tokenizer.encode(TEXT)?.len();
    let system = if has_system { Some(TEXT) } else { None };
    let tokens_added_to = |texts: &[&str]| -> Result<usize, Message> {
        let conversation = Conversation::alternating(system, texts);
        let own_tokens = tokens_per_text * conversation.messages.len();
        Ok(tokenizer.encode_chat(&conversation)?.len().saturating_sub(own_tokens))
    };

    let first_exchange = tokens_added_to(&[TEXT; 2])?;
    let later_turns = turns.saturating_sub(2 + usize::from(has_system));
    if later_turns == 0 {
        return Ok(first_exchange);
    }
    let later_exchange = tokens_added_to(&[TEXT; 4])?.saturating_sub(first_exchange);
    Ok(first_exchange + later_turns * later_exchange / 2)
}
