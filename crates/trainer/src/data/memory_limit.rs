//! The memory that reading may take. Whatever is large asks here before it is allocated.

use std::cell::Cell;
use std::io;

use tightfit_planner::Message;
use tightfit_planner::internal::message;
use tightfit_store::Error as FileError;

use super::files::invalid_content;
use crate::{Error, Place};

/// The most bytes in one row, however much memory there is.
const MOST_ROW_BYTES: usize = 16 << 20;
/// A row's bytes are held four times: as a line, as fields, as turns and as messages.
const ROW_COPIES: usize = 4;

/// A step of reading needs more memory than is left.
#[derive(Debug, thiserror::Error)]
#[error("{problem}. {remedy}")]
pub struct Shortage {
    problem: String,
    remedy: Message,
    missing_bytes: usize,
}

impl Shortage {
    /// Adds the place of the row that needed the memory.
    pub fn at(self, place: Place) -> Self {
        Self { problem: format!("{place}: {}", self.problem), ..self }
    }
}

impl From<Shortage> for io::Error {
    fn from(shortage: Shortage) -> Self {
        Self::new(io::ErrorKind::OutOfMemory, shortage)
    }
}

impl Error {
    /// If data was refused for lack of memory, the least that [`Reading::spare_bytes`](crate::Reading::spare_bytes)
    /// must grow by.
    pub fn missing_bytes(&self) -> Option<usize> {
        let Self::File(FileError::Read { cause, .. }) = self else { return None };
        let shortage: &Shortage = cause.get_ref()?.downcast_ref()?;
        Some(shortage.missing_bytes)
    }

    /// If data was refused for lack of memory, the error's text with the settings in its remedy kept apart.
    pub(crate) fn shortage_message(&self) -> Option<Message> {
        let Self::File(FileError::Read { path, cause }) = self else { return None };
        let Shortage { problem, remedy, .. } = cause.get_ref()?.downcast_ref()?;
        Some(message!("cannot read {}: {problem}. {}", path.display().to_string(), remedy.clone()))
    }
}

/// Keeps account of the memory that reading holds, and refuses what would exceed the limit.
///
/// A file's reader and the code that takes its rows share one, so the counts are cells.
pub struct MemoryLimit {
    /// The limit, if there is one.
    spare_bytes: Option<usize>,
    /// Whether a row that is too large is skipped, rather than an error.
    skips_large_rows: bool,
    /// What the user can do about a row that is too large.
    row_remedy: Message,
    /// What the reader of the current file holds, such as Parquet's pages.
    reader_bytes: Cell<usize>,
    /// What that reader takes only between rows. Work on a row may use this memory, but nothing may be kept in it.
    transient_bytes: Cell<usize>,
    /// What is kept of the rows so far.
    kept_bytes: Cell<usize>,
}

fn megabytes(bytes: usize) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

impl MemoryLimit {
    pub fn new(spare_bytes: Option<usize>, skips_large_rows: bool, row_remedy: Message) -> Self {
        Self {
            spare_bytes,
            skips_large_rows,
            row_remedy,
            reader_bytes: Cell::new(0),
            transient_bytes: Cell::new(0),
            kept_bytes: Cell::new(0),
        }
    }

    /// Whether there is a limit at all. Without one, a file need not be measured before it is read.
    pub fn is_bounded(&self) -> bool {
        self.spare_bytes.is_some()
    }

    pub fn bytes_left(&self) -> usize {
        let held_bytes = self.reader_bytes.get() + self.kept_bytes.get();
        self.spare_bytes.unwrap_or(usize::MAX).saturating_sub(held_bytes)
    }

    /// Checks that there is room for `bytes`, which `activity` is about to take. It sets nothing aside.
    pub fn require(&self, bytes: usize, activity: &str, remedy: &Message) -> Result<(), Shortage> {
        let left = self.bytes_left();
        if bytes <= left {
            return Ok(());
        }
        let problem =
            format!("{activity} takes about {} of memory, and {} are left", megabytes(bytes), megabytes(left));
        Err(Shortage { problem, remedy: remedy.clone(), missing_bytes: bytes - left })
    }

    /// Like [`require`](Self::require), with the usual remedy for a row that is too large.
    pub fn require_for_row(&self, bytes: usize, activity: &str) -> Result<(), Shortage> {
        self.require(bytes, activity, &self.row_remedy)
    }

    /// Sets aside `bytes` for the reader of the current file, in place of what it had.
    pub fn reserve_for_reader(&self, bytes: usize, activity: &str, remedy: &'static str) -> Result<(), Shortage> {
        self.release_reader();
        self.require(bytes, activity, &remedy.into())?;
        self.reader_bytes.set(bytes);
        Ok(())
    }

    /// Records that `bytes` of the reader's reservation are free while a row is worked on.
    pub fn mark_transient(&self, bytes: usize) {
        self.reader_bytes.set(self.reader_bytes.get() - bytes);
        self.transient_bytes.set(self.transient_bytes.get() + bytes);
    }

    /// Gives back all that the reader of the current file had.
    pub fn release_reader(&self) {
        self.reader_bytes.set(0);
        self.transient_bytes.set(0);
    }

    /// Sets aside `bytes` more, until reading is over.
    pub fn keep(&self, bytes: usize) -> Result<(), Shortage> {
        let needed = bytes + self.transient_bytes.get();
        let left = self.bytes_left();
        if needed > left {
            let kept = megabytes(self.kept_bytes.get());
            return Err(Shortage {
                problem: format!("the rows so far take {kept}, which is all the memory left"),
                remedy: "Use fewer rows at a time".into(),
                missing_bytes: needed - left,
            });
        }
        self.kept_bytes.set(self.kept_bytes.get() + bytes);
        Ok(())
    }

    /// The bytes of the longest row that may be held now.
    pub fn most_row_bytes(&self) -> usize {
        MOST_ROW_BYTES.min(self.bytes_left() / ROW_COPIES)
    }

    /// Whether to go on looking for the end of a row that has `bytes` so far. Its end matters if reading will go on
    /// after it, or if an error could say how much memory it needs.
    pub fn needs_end_of_row(&self, bytes: usize) -> bool {
        self.skips_large_rows || bytes <= MOST_ROW_BYTES
    }

    /// Deals with a row of `bytes`, which is more than may be held. Returns the reason for skipping it, or an error if
    /// such rows are not skipped.
    pub fn skip_oversized_row(&self, place: Place, bytes: usize) -> io::Result<Message> {
        const TOO_LONG: &str = "it is longer than 16 MiB";
        if bytes <= MOST_ROW_BYTES
            && let Err(shortage) = self.require_for_row(bytes * ROW_COPIES, "reading it")
        {
            return self.skip_row_without_room(place, shortage);
        }
        if self.skips_large_rows {
            return Ok(TOO_LONG.into());
        }
        Err(invalid_content(message!("{place}: {TOO_LONG}. {}", self.row_remedy.clone())))
    }

    /// Deals with a row that there is no memory for. Returns the reason for skipping it, or an error if such rows are
    /// not skipped.
    pub fn skip_row_without_room(&self, place: Place, shortage: Shortage) -> io::Result<Message> {
        if self.skips_large_rows {
            return Ok(shortage.problem.into());
        }
        Err(shortage.at(place).into())
    }
}
