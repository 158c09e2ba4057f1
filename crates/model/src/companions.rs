//! The tokenizer, chat template and generation settings that go with a model's weights.

use std::fs::File;
use std::path::{Path, PathBuf};

use tightfit_store::{AtomicFile, Error as FileError};

use crate::{Checkpoint, Error};

/// The files that go with a model's weights, and are copied with them where they exist.
pub const COMPANION_FILES: &[&str] = &[
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
];

/// Copies of a model's [`COMPANION_FILES`]. Nothing appears until [`commit`](Self::commit).
#[derive(Debug)]
pub struct Companions {
    files: Vec<AtomicFile>,
    /// Another model's template, left in the folder, would be taken for this one's.
    stale: Vec<PathBuf>,
}

impl Checkpoint {
    /// Starts copies of its companion files in `folder`, with the files that are `given` by their text in their place.
    ///
    /// # Errors
    /// If a file cannot be read or written.
    #[doc(hidden)]
    pub fn companions(&self, folder: &Path, given: &[(&str, String)]) -> Result<Companions, Error> {
        let mut companions = Companions { files: Vec::new(), stale: Vec::new() };
        for (name, text) in given {
            companions.files.push(AtomicFile::with_text(&folder.join(name), text)?);
        }
        for name in COMPANION_FILES.iter().filter(|name| given.iter().all(|(other, _)| other != *name)) {
            let original = self.files.folder.join(name);
            let path = folder.join(name);
            if original.exists() {
                let mut original = File::open(&original).map_err(FileError::reading(&original))?;
                let mut copy = AtomicFile::create(&path)?;
                std::io::copy(&mut original, &mut copy).map_err(FileError::writing(&path))?;
                companions.files.push(copy);
            } else if path.exists() {
                companions.stale.push(path);
            }
        }
        Ok(companions)
    }
}

impl Companions {
    /// Leaves the files of other tokenizer formats in the folder. Beside `tokenizer.json` they change no prompt.
    pub fn keeping_other_formats(mut self) -> Self {
        self.stale
            .retain(|path| !["tokenizer.model", "vocab.json", "merges.txt"].iter().any(|name| path.ends_with(name)));
        self
    }

    /// Puts the files in place.
    ///
    /// # Errors
    /// If one cannot be written.
    pub fn commit(self) -> Result<(), Error> {
        for path in &self.stale {
            std::fs::remove_file(path).map_err(FileError::writing(path))?;
        }
        Ok(self.files.into_iter().try_for_each(AtomicFile::commit)?)
    }
}
