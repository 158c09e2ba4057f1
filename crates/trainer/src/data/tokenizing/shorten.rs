//! Removes the text that cutting a row would drop anyway, so that it is never tokenized. The tokens that are kept are
//! the same as those of the whole text.

use tightfit_planner::Message;

use super::pieces;
use crate::Tokenizer;
use crate::data::shapes::Example;

/// No tokenizer takes more bytes than this for a token, on average.
const MOST_BYTES_PER_TOKEN: usize = 128;
/// No text is shortened to fewer bytes than this without being measured.
const LEAST_BYTES_KEPT: usize = 64 << 10;
/// How many tokens are kept beyond the cut, so that those before it are as in the whole text.
const MARGIN_TOKENS: usize = 64;

/// Removes text that lies far beyond `seq_len` tokens with any tokenizer. It tokenizes nothing, and so is cheap.
pub fn shorten_by_bytes(example: &mut Example, seq_len: usize) {
    let bytes = seq_len.saturating_mul(MOST_BYTES_PER_TOKEN).max(LEAST_BYTES_KEPT);
    match example {
        Example::Document(text) => truncate(text, bytes),
        Example::Pair(sides) => sides.iter_mut().for_each(|side| shorten_by_bytes(side, seq_len)),
        Example::Marked(example, _) => shorten_by_bytes(example, seq_len),
        Example::Chat(conversation) => {
            for message in &mut conversation.messages {
                truncate(&mut message.content, bytes);
            }
        }
    }
}

/// Removes the text and the turns that lie beyond `seq_len` tokens with this tokenizer.
pub fn shorten_by_tokens(tokenizer: &Tokenizer, example: &mut Example, seq_len: usize) -> Result<(), Message> {
    let limit = seq_len.saturating_add(MARGIN_TOKENS);
    let messages = match example {
        Example::Document(text) => {
            truncate_to_tokens(tokenizer, text, limit)?;
            return Ok(());
        }
        Example::Chat(conversation) => &mut conversation.messages,
        Example::Pair(sides) => {
            return sides.iter_mut().try_for_each(|side| shorten_by_tokens(tokenizer, side, seq_len));
        }
        Example::Marked(example, _) => return shorten_by_tokens(tokenizer, example, seq_len),
    };

    // Templates write the last exchange in ways of their own, so one whole exchange beyond the limit is kept.
    let mut is_in_last_exchange = false;
    let mut tokens = 0;
    for turn in 0..messages.len() {
        if tokens > limit && messages[turn].role == "user" {
            is_in_last_exchange = true;
        }
        // The last turn may be a label, which stays whole though the text before it is too long.
        let is_last = turn + 1 == messages.len();
        let room = if is_last { limit } else { limit.saturating_sub(tokens) };
        // The template adds at least one token to each turn.
        tokens += 1 + truncate_to_tokens(tokenizer, &mut messages[turn].content, room)?;
        if is_in_last_exchange && messages[turn].is_assistant() {
            messages.truncate(turn + 1);
            break;
        }
    }
    Ok(())
}

/// Keeps the first pieces of `text` that have more than `tokens` tokens, and returns how many they have.
fn truncate_to_tokens(tokenizer: &Tokenizer, text: &mut String, tokens: usize) -> Result<usize, Message> {
    let kept = pieces::measure(tokenizer, text, tokens)?;
    truncate(text, kept.bytes);
    Ok(kept.tokens)
}

/// Keeps the characters that start within the first `bytes`, and frees the rest.
fn truncate(text: &mut String, bytes: usize) {
    if bytes < text.len() {
        text.truncate(text.ceil_char_boundary(bytes));
        text.shrink_to_fit();
    }
}
