//! A text file as consecutive windows of tokens.

use std::path::Path;

use super::Builder;
use super::lines::Lines;
use crate::text::Marked;
use crate::{Error, Tokenizer};

/// Text that is tokenized at once.
const PIECE_BYTES: usize = 16 << 10;

/// Where the first word to end after a piece's length has its last character, and where it ends. No token crosses that.
fn word_end(text: &str) -> Option<(usize, usize)> {
    let start = text.ceil_char_boundary(PIECE_BYTES);
    let rest = &text[start..];
    let mut pairs = rest.char_indices().zip(rest.chars().skip(1));
    let ((at, last), _) =
        pairs.find(|((_, last), next)| last.is_alphanumeric() && matches!(next, ' ' | '\n' | '。' | '，'))?;
    Some((start + at, start + at + last.len_utf8()))
}

pub(super) fn read(path: &Path, tokenizer: &Tokenizer, builder: &mut Builder) -> Result<(), Error> {
    builder.report.mapping = "plain text, every token trained".into();
    let mut lines = Lines::open(path)?;
    // Each piece starts with the last character of the one before, as some tokenizers treat a text's start specially.
    let (mut text, mut context, mut window) = (String::new(), 0, Vec::<Marked>::new());
    while builder.rows_wanted() > 0 {
        let cut = word_end(&text);
        if cut.is_none()
            && let Some(line) = lines.next()?
        {
            text.push_str(&line);
            continue;
        }
        let (kept, end) = cut.unwrap_or((text.len(), text.len()));
        let tokens = tokenizer.encode(&text[..end]).map_err(|problem| lines.error(lines.number(), problem))?;
        window.extend(tokens.into_iter().filter(|&(_, end)| end > context).map(|(id, _)| (id, true)));
        text.drain(..kept);
        context = end - kept;
        while builder.rows_wanted() > 0 && window.len() >= if cut.is_some() { builder.seq_len } else { 2 } {
            builder.dataset.push_row(window.drain(..window.len().min(builder.seq_len)));
        }
        if cut.is_none() {
            break;
        }
    }
    Ok(())
}
