//! Tokens end to end: the latest in memory, and the others in a file that has no name.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use tightfit_store::{Error as FileError, read_exact_at};

use crate::Error;

const MOST_IN_MEMORY: usize = 1 << 20;
const TOKEN_BYTES: u64 = size_of::<u32>() as u64;

#[derive(Debug)]
pub(super) struct Store {
    folder: PathBuf,
    file: Option<File>,
    in_file: u64,
    latest: Vec<u32>,
}

impl Store {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), file: None, in_file: 0, latest: Vec::new() }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn bytes(&self) -> usize {
        size_of::<u32>() * self.latest.capacity()
    }

    pub fn shrink(&mut self) {
        self.latest.shrink_to_fit();
    }

    /// Adds a row, which stays in one piece, and returns its start.
    pub fn append(&mut self, tokens: &[u32]) -> Result<u64, Error> {
        if self.latest.len() + tokens.len() > MOST_IN_MEMORY {
            let failed = FileError::writing(&self.folder);
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(tempfile::tempfile_in(&self.folder).map_err(failed)?),
            };
            file.seek(SeekFrom::Start(self.in_file * TOKEN_BYTES)).map_err(failed)?;
            file.write_all(bytemuck::cast_slice(&self.latest)).map_err(failed)?;
            self.in_file += self.latest.len() as u64;
            self.latest.clear();
        }
        self.latest.extend(tokens);
        Ok(self.in_file + (self.latest.len() - tokens.len()) as u64)
    }

    /// Runs `work` on the tokens at `places`, which lie in one row, without allocating.
    pub fn with_tokens<T>(
        &self,
        places: Range<u64>,
        work: impl FnOnce(&mut dyn Iterator<Item = u32>) -> T,
    ) -> Result<T, Error> {
        const PIECE: usize = 1024;
        let Some(file) = self.file.as_ref().filter(|_| places.start < self.in_file) else {
            return Ok(work(&mut places.map(|place| self.latest[(place - self.in_file) as usize])));
        };
        let (mut piece, mut read) = ([0; PIECE], Ok(()));
        let result = work(&mut places.clone().enumerate().map_while(|(number, place)| {
            if number.is_multiple_of(PIECE) {
                let len = PIECE.min((places.end - place) as usize);
                read = read_exact_at(file, bytemuck::cast_slice_mut(&mut piece[..len]), place * TOKEN_BYTES);
            }
            read.is_ok().then_some(piece[number % PIECE])
        }));
        Ok(read.map(|()| result).map_err(FileError::reading(&self.folder))?)
    }
}
