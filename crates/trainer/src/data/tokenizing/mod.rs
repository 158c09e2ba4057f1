//! Turns an example into tokens.
//!
//! Tokenizing takes a few hundred times a text's bytes, so a large example is first measured ([`size`]) and shortened
//! ([`shorten`]), both a piece at a time ([`pieces`]).

pub mod pieces;
mod shorten;
mod size;

use tightfit_planner::Message;

use super::Ranking;
use super::shapes::Example;
use crate::Tokenizer;
use crate::text::MarkedToken;
pub use shorten::{shorten_by_bytes, shorten_by_tokens};
pub use size::{TextSize, conversation_bytes, example_bytes, measure, measure_conversation};

/// An example as tokens.
pub struct TokenizedRow {
    pub tokens: Vec<MarkedToken>,
    /// How many tokens it had before it was cut. Of a pair, it is the longer side's.
    pub full_len: usize,
    pub ranking: Ranking,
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
        Example::Marked(example, is_desirable) => {
            let row = tokenize(tokenizer, example, cut_length, false)?;
            return Ok(TokenizedRow { ranking: Ranking::Marked(*is_desirable), ..row });
        }
        Example::Pair(sides) => {
            let chosen = tokenize(tokenizer, &sides[0], cut_length, false)?;
            let rejected = tokenize(tokenizer, &sides[1], cut_length, false)?;
            let full_len = chosen.full_len.max(rejected.full_len);
            return Ok(TokenizedRow { tokens: chosen.tokens, full_len, ranking: Ranking::Above(rejected.tokens) });
        }
    };
    let full_len = tokens.len();
    let excess = full_len.saturating_sub(cut_length.unwrap_or(usize::MAX));
    if excess == 0 {
        return Ok(TokenizedRow { tokens, full_len, ranking: Ranking::None });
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
    Ok(TokenizedRow { tokens, full_len, ranking: Ranking::None })
}
