//! Tokenizing a long text a piece at a time. Pieces end with a word, which no token crosses.

use super::tokens::Size;
use crate::Tokenizer;

/// Where a piece ends.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    /// Its last character, which the next piece starts with, as some tokenizers treat a text's start specially.
    pub last: usize,
    pub end: usize,
}

impl Cut {
    pub fn at_end_of(text: &str) -> Self {
        Self { last: text.len(), end: text.len() }
    }

    /// After the first word to end beyond `bytes`, if there is more text after that.
    pub fn after(text: &str, bytes: usize) -> Option<Self> {
        let start = text.ceil_char_boundary(bytes);
        let rest = &text[start..];
        let mut pairs = rest.char_indices().zip(rest.chars().skip(1));
        // A text with no words at all is cut anywhere, so that it is never tokenized whole.
        let ends = |((at, last), next): &((usize, char), char)| {
            last.is_alphanumeric() && matches!(next, ' ' | '\n' | '。' | '，') || *at > bytes
        };
        let ((at, last), _) = pairs.find(ends)?;
        Some(Self { last: start + at, end: start + at + last.len_utf8() })
    }
}

/// The ids of a piece, whose first `repeated` bytes were the end of the one before.
pub(super) fn encode(tokenizer: &Tokenizer, piece: &str, repeated: usize) -> Result<Vec<u32>, String> {
    let tokens = tokenizer.encode(piece)?.into_iter();
    Ok(tokens.filter(|&(_, end)| end > repeated).map(|(id, _)| id).collect())
}

/// The size of a text, or of its first pieces that have more than `enough` tokens.
pub(super) fn count(tokenizer: &Tokenizer, text: &str, enough: usize) -> Result<Size, String> {
    const PIECE_BYTES: usize = 1 << 10;
    let mut size = Size { bytes: 0, tokens: 0 };
    let mut start = 0;
    while size.bytes < text.len() && size.tokens <= enough {
        let rest = &text[start..];
        let cut = Cut::after(rest, PIECE_BYTES).unwrap_or(Cut::at_end_of(rest));
        size.tokens += encode(tokenizer, &rest[..cut.end], size.bytes - start)?.len();
        size.bytes = start + cut.end;
        start += cut.last;
    }
    Ok(size)
}
