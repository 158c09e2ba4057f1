//! The numbered lines of a text file.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use tightfit_store::Error as FileError;

use crate::Error;

const MAX_LINE_BYTES: usize = 16 << 20;

pub(super) struct Lines<'a> {
    path: &'a Path,
    reader: BufReader<File>,
    number: usize,
}

impl<'a> Lines<'a> {
    pub fn open(path: &'a Path) -> Result<Self, Error> {
        Ok(Self { path, reader: BufReader::new(File::open(path).map_err(FileError::reading(path))?), number: 0 })
    }

    pub fn error(&self, line: usize, problem: impl ToString) -> Error {
        Error::Row { path: self.path.into(), line, problem: problem.to_string() }
    }

    /// The number of the last line read.
    pub fn number(&self) -> usize {
        self.number
    }

    /// The next line, ending in `\n` if it had any line ending, and without a byte-order mark.
    pub fn next(&mut self) -> Result<Option<String>, Error> {
        let mut bytes = Vec::new();
        let limited = &mut self.reader.by_ref().take(MAX_LINE_BYTES as u64 + 1);
        if limited.read_until(b'\n', &mut bytes).map_err(FileError::reading(self.path))? == 0 {
            return Ok(None);
        }
        self.number += 1;
        if bytes.len() > MAX_LINE_BYTES {
            return Err(self.error(self.number, "it is longer than 16 MiB. Split it"));
        }
        if self.number == 1 && (bytes.starts_with(b"\xFF\xFE") || bytes.starts_with(b"\xFE\xFF") || bytes.contains(&0))
        {
            return Err(Error::content(self.path, "it is UTF-16 or binary. Save it as UTF-8 text"));
        }
        let mut line =
            String::from_utf8(bytes).map_err(|_| self.error(self.number, "it is not UTF-8. Save the file as UTF-8"))?;
        if line.ends_with("\r\n") {
            line.remove(line.len() - 2);
        }
        if line.starts_with('\u{FEFF}') {
            line.remove(0);
        }
        Ok(Some(line))
    }
}
