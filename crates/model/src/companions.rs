//! The tokenizer, chat template and generation settings that go with a model's weights.

use std::fs::File;
use std::path::{Path, PathBuf};

use tightfit_store::Error as FileError;
use tightfit_store::internal::AtomicFile;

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

/// The companion files that hold the tokenizer in other formats than `tokenizer.json`.
const OTHER_TOKENIZER_FORMATS: [&str; 3] = ["tokenizer.model", "vocab.json", "merges.txt"];

/// Copies of a model's [`COMPANION_FILES`]. Nothing appears in their folder until [`commit`](Self::commit).
#[derive(Debug)]
pub struct Companions {
    files: Vec<AtomicFile>,
    /// The folder's companion files that this model lacks. They are removed, as another model's template would be
    /// taken for this one's.
    stale: Vec<PathBuf>,
}

impl Checkpoint {
    /// Starts copies of its companion files in `folder`. `replacements` has the name and the text of files to write
    /// instead of its own.
    ///
    /// # Errors
    /// If a file cannot be read or written.
    #[doc(hidden)]
    pub fn companions(&self, folder: &Path, replacements: &[(&str, String)]) -> Result<Companions, Error> {
        let mut companions = Companions { files: Vec::new(), stale: Vec::new() };
        for (name, text) in replacements {
            companions.files.push(AtomicFile::with_text(&folder.join(name), text)?);
        }
        for name in COMPANION_FILES {
            if replacements.iter().any(|(replaced, _)| replaced == name) {
                continue;
            }
            let original = self.source.path().join(name);
            let destination = folder.join(name);
            if original.exists() {
                companions.files.push(start_copy(&original, &destination)?);
            } else if destination.exists() {
                companions.stale.push(destination);
            }
        }
        Ok(companions)
    }
}

fn start_copy(original: &Path, destination: &Path) -> Result<AtomicFile, FileError> {
    let mut reader = File::open(original).map_err(FileError::reading(original))?;
    let mut copy = AtomicFile::create(destination)?;
    std::io::copy(&mut reader, &mut copy).map_err(FileError::writing(destination))?;
    Ok(copy)
}

impl Companions {
    /// Leaves the folder's files of other tokenizer formats where they are. Beside a `tokenizer.json`, they change no
    /// prompt.
    pub fn keeping_other_formats(mut self) -> Self {
        self.stale.retain(|path| !OTHER_TOKENIZER_FORMATS.iter().any(|name| path.ends_with(name)));
        self
    }

    /// Removes the stale files, and puts the copies in place.
    ///
    /// # Errors
    /// If a file cannot be removed or written.
    pub fn commit(self) -> Result<(), Error> {
        for path in &self.stale {
            std::fs::remove_file(path).map_err(FileError::writing(path))?;
        }
        for file in self.files {
            file.commit()?;
        }
        Ok(())
    }
}
