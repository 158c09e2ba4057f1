//! A text file as consecutive windows of tokens.

use std::path::Path;

use super::builder::Builder;
use super::files::lines::Lines;
use super::files::{Request, failure, open_text};
use super::pieces::{self, Cut};
use crate::{Error, Place, Tokenizer};

/// Text that is tokenized at once.
const PIECE_BYTES: usize = 16 << 10;

pub(super) fn read(
    path: &Path,
    tokenizer: &Tokenizer,
    request: &Request,
    seq_len: usize,
    builder: &mut Builder<'_>,
) -> Result<(), Error> {
    let mut lines = Lines::new(open_text(path, request).map_err(failure(path))?, request);
    let mut place = Place::Line(1);
    let mut text = String::new();
    let mut repeated = 0;
    let mut ids = Vec::new();
    while builder.rows_wanted() > 0 {
        let cut = Cut::after(&text, PIECE_BYTES);
        if cut.is_none()
            && let Some((line, part)) = lines.next_part().map_err(failure(path))?
        {
            place = line;
            match part {
                Ok(part) => text.push_str(&part),
                Err(problem) => builder.skip(place, problem)?,
            }
            continue;
        }
        let is_last = cut.is_none();
        let Cut { last, end } = cut.unwrap_or(Cut::at_end_of(&text));
        let piece = pieces::encode(tokenizer, &text[..end], repeated);
        ids.extend(piece.map_err(|problem| Error::row(path, place, problem))?);
        text.drain(..last);
        repeated = end - last;

        // The last window may be short, but needs a token to predict.
        let shortest = if is_last { 2 } else { seq_len };
        while builder.rows_wanted() > 0 && ids.len() >= shortest {
            builder.add_window(ids.drain(..ids.len().min(seq_len)).map(|id| (id, true)).collect())?;
        }
        if is_last {
            break;
        }
    }
    Ok(())
}
