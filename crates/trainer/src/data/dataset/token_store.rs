//! All rows' tokens end to end. The latest are in memory, and the others in a temporary file that has no name.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use tightfit_store::Error as FileError;
use tightfit_store::internal::read_exact_at;

use crate::Error;

const MOST_TOKENS_IN_MEMORY: usize = 1 << 20;
/// How many tokens are read from the file at a time, into a buffer on the stack.
const TOKENS_PER_READ: usize = 1024;
const TOKEN_BYTES: u64 = size_of::<u32>() as u64;

#[derive(Debug)]
pub struct TokenStore {
    /// Where the file is made, once it is needed.
    folder: PathBuf,
    file: Option<File>,
    tokens_in_file: u64,
    /// The tokens that follow those in the file.
    in_memory: Vec<u32>,
}

impl TokenStore {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), file: None, tokens_in_file: 0, in_memory: Vec::new() }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The bytes that it holds on the heap.
    pub fn bytes(&self) -> usize {
        size_of::<u32>() * self.in_memory.capacity()
    }

    pub fn shrink_to_fit(&mut self) {
        self.in_memory.shrink_to_fit();
    }

    /// Adds a row, and returns the position of its first token. A row is wholly in memory or wholly in the file.
    pub fn append(&mut self, tokens: &[u32]) -> Result<u64, Error> {
        if self.in_memory.len() + tokens.len() > MOST_TOKENS_IN_MEMORY {
            self.move_to_file()?;
        }
        let start = self.tokens_in_file + self.in_memory.len() as u64;
        self.in_memory.extend(tokens);
        Ok(start)
    }

    fn move_to_file(&mut self) -> Result<(), Error> {
        let failed = FileError::writing(&self.folder);
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(&self.folder).map_err(failed)?),
        };
        file.seek(SeekFrom::Start(self.tokens_in_file * TOKEN_BYTES)).map_err(failed)?;
        file.write_all(bytemuck::cast_slice(&self.in_memory)).map_err(failed)?;
        self.tokens_in_file += self.in_memory.len() as u64;
        self.in_memory.clear();
        Ok(())
    }

    /// Runs `work` on the tokens at `positions`, which must lie in one row. It allocates nothing, as a training step
    /// calls it.
    pub fn with_tokens<T>(
        &self,
        positions: Range<u64>,
        work: impl FnOnce(&mut dyn Iterator<Item = u32>) -> T,
    ) -> Result<T, Error> {
        match &self.file {
            Some(file) if positions.start < self.tokens_in_file => {
                Ok(with_tokens_in_file(file, positions, work).map_err(FileError::reading(&self.folder))?)
            }
            _ => {
                let token_at = |position| self.in_memory[(position - self.tokens_in_file) as usize];
                Ok(work(&mut positions.map(token_at)))
            }
        }
    }
}

/// If a read fails, `work` sees the tokens end early, and its result is dropped in favour of the error.
fn with_tokens_in_file<T>(
    file: &File,
    positions: Range<u64>,
    work: impl FnOnce(&mut dyn Iterator<Item = u32>) -> T,
) -> std::io::Result<T> {
    let mut buffer = [0_u32; TOKENS_PER_READ];
    let mut last_read = Ok(());
    let mut tokens = positions.clone().enumerate().map_while(|(count, position)| {
        let offset = count % TOKENS_PER_READ;
        if offset == 0 {
            let len = TOKENS_PER_READ.min((positions.end - position) as usize);
            last_read = read_exact_at(file, bytemuck::cast_slice_mut(&mut buffer[..len]), position * TOKEN_BYTES);
        }
        if last_read.is_ok() { Some(buffer[offset]) } else { None }
    });
    let result = work(&mut tokens);
    last_read?;
    Ok(result)
}
