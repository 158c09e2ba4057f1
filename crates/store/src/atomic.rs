//! Files that appear whole or not at all.

use std::fs::{File, TryLockError};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use tempfile::NamedTempFile;

use crate::Error;

/// A file written under a temporary name. It takes its place on [`commit`](Self::commit), and vanishes if dropped.
#[derive(Debug)]
pub struct AtomicFile {
    path: PathBuf,
    file: BufWriter<NamedTempFile>,
    _listed: Listed,
}

const PARTIAL: &str = ".partial-tightfit-";

/// The temporary names of this process's files, so that it can remove them when a signal ends it.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An entry of [`UNFINISHED`].
#[derive(Debug)]
struct Listed(PathBuf);

impl Drop for Listed {
    fn drop(&mut self) {
        unfinished().retain(|path| *path != self.0);
    }
}

/// Creates a file and locks it. The lock tells other processes that its writer is alive.
fn create_locked(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    // Not every file system has locks.
    let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    if is_taken || !path.exists() {
        // Another process took it for a leftover before it was locked. This error asks for a new name.
        return Err(io::ErrorKind::AlreadyExists.into());
    }
    Ok(file)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl AtomicFile {
    /// Starts a file that will become `path`, making its folder if need be.
    pub fn create(path: &Path) -> Result<Self, Error> {
        std::fs::create_dir_all(folder_of(path)).map_err(Error::writing(path))?;
        let mut listed = unfinished();
        // `make_in` keeps the usual permissions; tempfile's own files are private.
        let file = tempfile::Builder::new().prefix(PARTIAL).make_in(folder_of(path), create_locked);
        let file = file.map_err(Error::writing(path))?;
        listed.push(file.path().into());
        Ok(Self { path: path.into(), _listed: Listed(file.path().into()), file: BufWriter::new(file) })
    }

    /// Removes what killed processes left unfinished beside `path`. A file that is still being written stays.
    pub fn remove_leftovers_beside(path: &Path) {
        for entry in std::fs::read_dir(folder_of(path)).into_iter().flatten().flatten() {
            if Self::is_unfinished(&entry.file_name())
                && let Ok(file) = File::options().write(true).open(entry.path())
                && file.try_lock().is_ok()
            {
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }

    /// Whether this is the temporary name of a file.
    pub fn is_unfinished(name: &std::ffi::OsStr) -> bool {
        name.to_string_lossy().starts_with(PARTIAL)
    }

    /// Removes this process's unfinished files, and calls `end`, which ends the process. No file is started meanwhile.
    pub fn abandon_all(end: impl FnOnce()) {
        let listed = unfinished();
        for path in listed.iter() {
            let _ = std::fs::remove_file(path);
        }
        end();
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
