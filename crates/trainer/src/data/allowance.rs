//! The memory that reading may take. Whatever is large asks here before it is allocated.

use std::cell::Cell;
use std::io;

use tightfit_planner::{Message, message};
use tightfit_store::Error as FileError;

use super::files::invalid;
use crate::{Error, Place};

/// The most bytes in one row, whatever the memory.
pub(super) const MOST_ROW_BYTES: usize = 16 << 20;
/// A row's bytes are held as a line, as fields, as turns and as messages.
pub(super) const ROW_COPIES: usize = 4;

/// What is missing for a step of reading.
#[derive(Debug, thiserror::Error)]
#[error("{problem}. {remedy}")]
pub(super) struct Shortage {
    problem: String,
    remedy: Message,
    missing_bytes: usize,
}

impl Shortage {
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
    /// If data was refused for want of memory, the least that [`Reading::spare_bytes`](crate::Reading::spare_bytes)
    /// must grow by.
    pub fn missing_bytes(&self) -> Option<usize> {
        let Self::File(FileError::Read { cause, .. }) = self else { return None };
        Some(cause.get_ref()?.downcast_ref::<Shortage>()?.missing_bytes)
    }

    /// If data was refused for want of memory, what the error displays, with the settings in its remedy kept apart.
    pub fn shortage_message(&self) -> Option<Message> {
        let Self::File(FileError::Read { path, cause }) = self else { return None };
        let Shortage { problem, remedy, .. } = cause.get_ref()?.downcast_ref()?;
        Some(message!("cannot read {}: {problem}. {}", path.display().to_string(), remedy.clone()))
    }
}

pub(super) struct Allowance {
    spare_bytes: Option<usize>,
    skips_large_rows: bool,
    /// What to do about a row that is too large.
    pub row_remedy: Message,
    /// What the reader of the present file holds, such as Parquet's pages.
    file_bytes: Cell<usize>,
    /// What that reader takes between rows only. A row may use it, but nothing that is kept.
    passing_bytes: Cell<usize>,
    /// What is kept of the rows so far.
    kept_bytes: Cell<usize>,
}

fn megabytes(bytes: usize) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

impl Allowance {
    pub fn new(spare_bytes: Option<usize>, skips_large_rows: bool, row_remedy: Message) -> Self {
        Self {
            spare_bytes,
            skips_large_rows,
            row_remedy,
            file_bytes: Cell::new(0),
            passing_bytes: Cell::new(0),
            kept_bytes: Cell::new(0),
        }
    }

    pub fn is_bounded(&self) -> bool {
        self.spare_bytes.is_some()
    }

    pub fn left(&self) -> usize {
        self.spare_bytes.unwrap_or(usize::MAX).saturating_sub(self.file_bytes.get() + self.kept_bytes.get())
    }

    /// Checks that there is room for `bytes`, which `what` is about to take.
    pub fn require(&self, bytes: usize, what: &str, remedy: &Message) -> Result<(), Shortage> {
        let left = self.left();
        if bytes <= left {
            return Ok(());
        }
        let problem = format!("{what} takes about {} of memory, and {} are left", megabytes(bytes), megabytes(left));
        Err(Shortage { problem, remedy: remedy.clone(), missing_bytes: bytes - left })
    }

    /// Sets aside `bytes` for the reader of the present file, in place of what it had.
    pub fn hold_for_file(&self, bytes: usize, what: &str, remedy: &'static str) -> Result<(), Shortage> {
        self.release_file();
        self.require(bytes, what, &remedy.into())?;
        self.file_bytes.set(bytes);
        Ok(())
    }

    /// Says that `bytes` of what the reader holds are free while a row is worked on.
    pub fn lend_to_rows(&self, bytes: usize) {
        self.file_bytes.set(self.file_bytes.get() - bytes);
        self.passing_bytes.set(self.passing_bytes.get() + bytes);
    }

    pub fn release_file(&self) {
        self.file_bytes.set(0);
        self.passing_bytes.set(0);
    }

    /// Sets aside `bytes` more, until reading is over.
    pub fn keep(&self, bytes: usize) -> Result<(), Shortage> {
        let needed = bytes + self.passing_bytes.get();
        self.require(needed, "keeping more rows", &"Use fewer rows at a time".into()).map_err(|shortage| Shortage {
            problem: format!("the rows so far take {}, which is all the memory left", megabytes(self.kept_bytes.get())),
            ..shortage
        })?;
        self.kept_bytes.set(self.kept_bytes.get() + bytes);
        Ok(())
    }

    /// The bytes of the longest row that may be held.
    pub fn most_row_bytes(&self) -> usize {
        MOST_ROW_BYTES.min(self.left() / ROW_COPIES)
    }

    /// Whether there is any use in finding the end of a row that has `bytes` so far.
    pub fn wants_rest_of_row(&self, bytes: usize) -> bool {
        self.skips_large_rows || bytes <= MOST_ROW_BYTES
    }

    /// Why a row of `bytes`, which are more than may be held, is skipped. An error, if such rows are not.
    pub fn oversized_row(&self, place: Place, bytes: usize) -> io::Result<Message> {
        const TOO_LONG: &str = "it is longer than 16 MiB";
        if bytes <= MOST_ROW_BYTES
            && let Err(shortage) = self.require(bytes * ROW_COPIES, "reading it", &self.row_remedy)
        {
            return self.row_without_room(place, shortage);
        }
        if self.skips_large_rows {
            return Ok(TOO_LONG.into());
        }
        Err(invalid(message!("{place}: {TOO_LONG}. {}", self.row_remedy.clone())))
    }

    /// Why a row that there is no memory for is skipped. An error, if such rows are not.
    pub fn row_without_room(&self, place: Place, shortage: Shortage) -> io::Result<Message> {
        if self.skips_large_rows {
            return Ok(shortage.problem.into());
        }
        Err(shortage.at(place).into())
    }
}
