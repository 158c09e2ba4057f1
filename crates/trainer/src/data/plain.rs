//! A text file as consecutive windows of tokens.

use std::fs::File;
use std::path::Path;

use super::files::failure;
use super::files::lines::{Lines, decoded};
use super::reading::Builder;
use crate::text::Marked;
use crate::{Error, Place, Tokenizer};

/// Text that is tokenized at once.
const PIECE_BYTES: usize = 16 << 10;

/// Where the first word to end after a piece's length has its last character, and where it ends. No token crosses that.
fn word_end(text: &str) -> Option<(usize, usize)> {
    let start = text.ceil_char_boundary(PIECE_BYTES);
    let rest = &text[start..];
    let mut pairs = rest.char_indices().zip(rest.chars().skip(1));
    // A text with no words at all is cut anywhere, so that it is never tokenized whole.
    let ends = |((at, last), next): &((usize, char), char)| {
        last.is_alphanumeric() && matches!(next, ' ' | '\n' | '。' | '，') || *at > PIECE_BYTES
    };
    let ((at, last), _) = pairs.find(ends)?;
    Some((start + at, start + at + last.len_utf8()))
}

pub(super) fn read(path: &Path, tokenizer: &Tokenizer, builder: &mut Builder<'_>) -> Result<(), Error> {
    builder.report.mapping = "plain text, every token trained".into();
    let (reader, is_windows_1252) = File::open(path).and_then(decoded).map_err(failure(path))?;
    let (mut lines, mut place, seq_len) = (Lines::new(reader), Place::Line(1), builder.reading.seq_len);
    builder.report.is_windows_1252 = is_windows_1252;
    // Each piece starts with the last character of the one before, as some tokenizers treat a text's start specially.
    let (mut text, mut context, mut window) = (String::new(), 0, Vec::<Marked>::new());
    while builder.rows_wanted() > 0 {
        let cut = word_end(&text);
        if cut.is_none()
            && let Some(line) = lines.next().map_err(failure(path))?
        {
            place = Place::Line(line.number);
            match line.text {
                Ok(line) => {
                    builder.note_special_token(place, tokenizer.special_token_in(&line));
                    text.push_str(&line);
                }
                Err(problem) => builder.skip(place, problem.into())?,
            }
            continue;
        }
        let (kept, end) = cut.unwrap_or((text.len(), text.len()));
        let tokens =
            tokenizer.encode(&text[..end]).map_err(|problem| Error::Row { path: path.into(), place, problem })?;
        window.extend(tokens.into_iter().filter(|&(_, end)| end > context).map(|(id, _)| (id, true)));
        text.drain(..kept);
        context = end - kept;
        while builder.rows_wanted() > 0 && window.len() >= if cut.is_some() { seq_len } else { 2 } {
            let len = window.len().min(seq_len);
            builder.dataset.push_row(window.drain(..len))?;
            *builder.report.lengths.entry(len).or_default() += 1;
        }
        if cut.is_none() {
            break;
        }
    }
    Ok(())
}
