//! Files that appear whole or not at all, and JSON files.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use crate::Error;

/// A file written under a temporary name. It takes its place on [`commit`](Self::commit), and vanishes if dropped.
#[derive(Debug)]
pub struct AtomicFile {
    path: PathBuf,
    file: BufWriter<NamedTempFile>,
}

const PARTIAL: &str = ".partial-";

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl AtomicFile {
    /// Starts a file that will become `path`, making its folder if need be.
    pub fn create(path: &Path) -> Result<Self, Error> {
        std::fs::create_dir_all(folder_of(path)).map_err(Error::writing(path))?;
        // `make_in` keeps the usual permissions; tempfile's own files are private.
        let file = tempfile::Builder::new().prefix(PARTIAL).make_in(folder_of(path), |name| File::create_new(name));
        Ok(Self { path: path.into(), file: BufWriter::new(file.map_err(Error::writing(path))?) })
    }

    /// Removes what killed processes left unfinished in `folder`. No other may be writing there.
    pub fn remove_leftovers(folder: &Path) {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(PARTIAL))
            .for_each(|entry| _ = std::fs::remove_file(entry.path()));
    }

    /// Starts a file that holds `value` as indented JSON.
    pub fn with_json(path: &Path, value: &impl Serialize) -> Result<Self, Error> {
        let mut file = Self::create(path)?;
        let written = serde_json::to_writer_pretty(&mut file, value).map_err(io::Error::from);
        written.and_then(|()| file.write_all(b"\n")).and_then(|()| file.flush()).map_err(Error::writing(path))?;
        Ok(file)
    }

    /// Starts a file that holds `text`.
    pub fn with_text(path: &Path, text: &str) -> Result<Self, Error> {
        let mut file = Self::create(path)?;
        file.write_all(text.as_bytes()).and_then(|()| file.flush()).map_err(Error::writing(path))?;
        Ok(file)
    }

    /// Syncs the file and renames it into place.
    pub fn commit(self) -> Result<(), Error> {
        let failed = Error::writing(&self.path);
        let file = self.file.into_inner().map_err(|error| failed(error.into_error()))?;
        file.as_file().sync_all().map_err(failed)?;
        file.persist(&self.path).map_err(|error| failed(error.error))?;
        // Makes the rename durable. Some systems cannot sync a folder, and the file is whole either way.
        let _ = File::open(folder_of(&self.path)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for AtomicFile {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

/// Writes `value` as indented JSON, atomically.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), Error> {
    AtomicFile::with_json(path, value)?.commit()
}

/// Reads a JSON file, which may start with a byte-order mark.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let bytes = std::fs::read(path).map_err(Error::reading(path))?;
    serde_json::from_slice(bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&bytes)).map_err(|error| {
        let advice = if error.is_eof() { ". It is cut off: download or copy it again" } else { "" };
        Error::Malformed { path: path.into(), format: "the expected JSON", reason: format!("{error}{advice}") }
    })
}
