//! Turns an example into tokens.
//!
//! Tokenizing takes a few hundred times a text's bytes, so a large example is first measured ([`size`]) and shortened
//! ([`shorten`]), both a piece at a time ([`pieces`]).

pub mod pieces;
mod shorten;
mod size;

use tightfit_planner::Message;

use super::shapes::Example;
use crate::Tokenizer;
use crate::text::MarkedToken;
pub use shorten::{shorten_by_bytes, shorten_by_tokens};
pub use size::{TextSize, conversation_bytes, example_bytes, measure, measure_conversation};

/// An example as tokens.
pub struct TokenizedRow {
    pub tokens: Vec<MarkedToken>,
    /// How many tokens it had before it was cut.
    pub full_len: usize,
}

/// Tokenizes an example, and cuts it to `cut_length` tokens if that is given.
///
/// A row normally loses its end. One whose answer `is_label` loses the end of its prompt instead, so that the label
/// stays.
pub fn tokenize(
    tokenizer: &Tokenizer,
    example: &Example,
    cut_length: Option<usize>,
    is_label: bool,
) -> Result<TokenizedRow, Message> {
    let mut tokens = match example {
        Example::Document(text) => tokenizer.encode_document(text)?,
        Example::Chat(conversation) => tokenizer.encode_chat(conversation)?,
    };
    let full_len = tokens.len();
    let excess = full_len.saturating_sub(cut_length.unwrap_or(usize::MAX));
    if excess == 0 {
        return Ok(TokenizedRow { tokens, full_len });
    }

    match example {
        Example::Chat(conversation) if is_label => {
            let question = tokenizer.last_question_tokens(conversation)?;
            if excess < question.len() {
                tokens.drain(question.end - excess..question.end);
            } else {
                // None of the question would be left, so the row is dropped.
                tokens.clear();
            }
        }
        _ => tokens.truncate(full_len - excess),
    }
    Ok(TokenizedRow { tokens, full_len })
}
