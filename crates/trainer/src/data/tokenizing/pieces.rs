//! Tokenizes a long text a piece at a time.
//!
//! A piece ends with the end of a word, which no token crosses. The next piece repeats its last character, because
//! some tokenizers treat the start of a text specially, and that character's tokens are then dropped.

use super::TextSize;
use crate::Tokenizer;

/// Where one piece ends and the next starts, as byte offsets. They overlap by one character.
#[derive(Clone, Copy)]
pub struct PieceBoundary {
    pub next_start: usize,
    pub end: usize,
}

impl PieceBoundary {
    /// The boundary of a last piece, which is the whole of `text`.
    pub fn at_end_of(text: &str) -> Self {
        Self { next_start: text.len(), end: text.len() }
    }

    /// The end of the first word that reaches beyond `bytes`, if more text follows it.
    pub fn after(text: &str, bytes: usize) -> Option<Self> {
        let start = text.ceil_char_boundary(bytes);
        let rest = &text[start..];
        for ((offset, letter), next) in rest.char_indices().zip(rest.chars().skip(1)) {
            let ends_word = letter.is_alphanumeric() && matches!(next, ' ' | '\n' | '。' | '，');
            // A text with no words at all is cut anywhere, so that it is never tokenized whole.
            if ends_word || offset > bytes {
                let next_start = start + offset;
                return Some(Self { next_start, end: next_start + letter.len_utf8() });
            }
        }
        None
    }
}

/// The ids of a piece's tokens, apart from those of its first `overlap` bytes, which ended the piece before.
pub fn encode(tokenizer: &Tokenizer, piece: &str, overlap: usize) -> Result<Vec<u32>, String> {
    let tokens = tokenizer.encode(piece)?;
    Ok(tokens.iter().filter(|token| token.end > overlap).map(|token| token.id).collect())
}

/// The size of a text or, if it has more than `most_tokens`, of its first pieces that do.
pub fn measure(tokenizer: &Tokenizer, text: &str, most_tokens: usize) -> Result<TextSize, String> {
    const PIECE_BYTES: usize = 1 << 10;
    let mut measured = TextSize { bytes: 0, tokens: 0 };
    let mut start = 0;
    while measured.bytes < text.len() && measured.tokens <= most_tokens {
        let rest = &text[start..];
        let boundary = PieceBoundary::after(rest, PIECE_BYTES).unwrap_or(PieceBoundary::at_end_of(rest));
        let overlap = measured.bytes - start;
        measured.tokens += encode(tokenizer, &rest[..boundary.end], overlap)?.len();
        measured.bytes = start + boundary.end;
        start += boundary.next_start;
    }
    Ok(measured)
}
