//! Cuts a text file into consecutive windows of tokens, of which each is a row.

use tightfit_planner::Setting;
use tightfit_planner::internal::message;
use xxhash_rust::xxh3::xxh3_64;

use super::DatasetBuilder;
use crate::data::files::{Lines, open_text, read_error};
use crate::data::tokenizing::pieces::{self, PieceBoundary};
use crate::data::{Ranking, RowKind};
use crate::{Error, Place};

/// About how much text is tokenized at once.
const PIECE_BYTES: usize = 16 << 10;
/// The last window may be short, but it needs a token to predict and one to predict it from.
const SHORTEST_LAST_WINDOW: usize = 2;

/// Adds the windows of the builder's current file.
pub fn read(builder: &mut DatasetBuilder<'_>) -> Result<(), Error> {
    if let Some(objective) = builder.reading.objective.filter(|objective| !objective.is_supervised()) {
        let objective = Setting::with_value("objective", objective);
        return Err(Error::in_file(
            builder.path,
            message!("it is plain text, but {} needs rows that rank answers", objective),
        ));
    }
    builder.record_kind(RowKind::Text)?;
    builder.descriptions.insert("plain text, every token trained".into());
    let path = builder.path;
    let unreadable = |cause| read_error(path, cause);
    let mut lines = Lines::new(open_text(path, builder.context).map_err(unreadable)?, builder.context);

    // The text that is not tokenized yet. Its first `overlap` bytes are the end of the piece before.
    let mut text = String::new();
    let mut overlap = 0;
    // The tokens that are in no window yet.
    let mut ids = Vec::new();
    let mut place = Place::Line(1);
    while builder.rows_wanted() > 0 {
        let boundary = PieceBoundary::after(&text, PIECE_BYTES);
        if boundary.is_none()
            && let Some(part) = lines.next_part().map_err(unreadable)?
        {
            place = part.place;
            match part.text {
                Ok(more) => text.push_str(&more),
                Err(problem) => builder.skip_bad_row(place, problem)?,
            }
            continue;
        }

        let is_last_piece = boundary.is_none();
        let PieceBoundary { next_start, end } = boundary.unwrap_or(PieceBoundary::at_end_of(&text));
        let piece = pieces::encode(builder.tokenizer, &text[..end], overlap);
        ids.extend(piece.map_err(|problem| Error::row(path, place, problem))?);
        text.drain(..next_start);
        overlap = end - next_start;

        if is_last_piece {
            return add_windows(builder, &mut ids, SHORTEST_LAST_WINDOW);
        }
        add_windows(builder, &mut ids, builder.reading.seq_len)?;
    }
    Ok(())
}

/// Takes windows from the start of `ids`, for as long as at least `shortest` tokens are left.
fn add_windows(builder: &mut DatasetBuilder<'_>, ids: &mut Vec<u32>, shortest: usize) -> Result<(), Error> {
    while builder.rows_wanted() > 0 && ids.len() >= shortest {
        let len = ids.len().min(builder.reading.seq_len);
        let prompt_hash = xxh3_64(bytemuck::cast_slice(&ids[..len]));
        let window = ids.drain(..len).map(|id| (id, true)).collect();
        builder.rows_read += 1;
        builder.report.count_length(len);
        builder.push(builder.rows_read, window, Ranking::None, prompt_hash)?;
    }
    Ok(())
}
