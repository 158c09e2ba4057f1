//! A temporary file for tensors that do not stay in memory.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::Error;

/// Bytes in a temporary file. The file has no name, so nothing is left behind however the process ends.
#[derive(Debug)]
pub(super) struct SpillFile {
    folder: PathBuf,
    /// It is created by the first write, so that a run which spills nothing needs no folder.
    file: Option<File>,
    end: u64,
}

impl SpillFile {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), file: None, end: 0 }
    }

    /// The offset at which the next [`append`](Self::append) starts.
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let failed = |cause| Error::Spill { folder: self.folder.clone(), cause };
        let file = match &mut self.file {
            Some(file) => file,
            empty => empty.insert(tempfile::tempfile_in(&self.folder).map_err(failed)?),
        };
        file.write_all(bytes).map_err(failed)?;
        self.end += bytes.len() as u64;
        Ok(())
    }

    /// Fills `out` from `offset`. Several threads may do so at once.
    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        let result = match &self.file {
            Some(file) => tightfit_store::internal::read_exact_at(file, out, offset),
            None => Err(io::ErrorKind::UnexpectedEof.into()),
        };
        Ok(result.map_err(tightfit_store::Error::reading(&self.folder))?)
    }
}
