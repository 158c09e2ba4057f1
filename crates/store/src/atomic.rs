//! Files that appear whole or not at all.

use std::fs::{File, TryLockError};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use tempfile::NamedTempFile;

use crate::Error;

/// The start of every temporary name.
const TEMPORARY_PREFIX: &str = ".partial-tightfit-";

/// The temporary paths of this process's files, so that it can remove them when a signal ends it.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn lock_unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes a path from [`UNFINISHED`] when it is dropped.
#[derive(Debug)]
struct UnfinishedGuard(PathBuf);

impl Drop for UnfinishedGuard {
    fn drop(&mut self) {
        lock_unfinished().retain(|path| *path != self.0);
    }
}

/// Creates a file and locks it. The lock tells other processes that its writer is alive.
fn create_locked(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    // Other errors are ignored, as not every file system has locks.
    let is_locked_by_another = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    if is_locked_by_another || !path.exists() {
        // Another process took it for a leftover before it was locked. This error makes tempfile try a new name.
        return Err(io::ErrorKind::AlreadyExists.into());
    }
    Ok(file)
}

fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    }
}

/// A file that is written under a temporary name. It takes its place on [`commit`](Self::commit), and is removed if it
/// is dropped before that.
#[derive(Debug)]
pub struct AtomicFile {
    path: PathBuf,
    file: BufWriter<NamedTempFile>,
    _unfinished: UnfinishedGuard,
}

impl AtomicFile {
    /// Starts a file that will become `path`, and makes its folder if need be.
    ///
    /// # Errors
    /// If the folder or the file cannot be created.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let failed = Error::writing(path);
        let folder = folder_of(path);
        std::fs::create_dir_all(folder).map_err(failed)?;
        // The list is locked first, so that `abandon_all` cannot run between creating the file and listing it.
        let mut unfinished = lock_unfinished();
        // `make_in` gives the file the usual permissions, where tempfile's own files are private.
        let file = tempfile::Builder::new().prefix(TEMPORARY_PREFIX).make_in(folder, create_locked).map_err(failed)?;
        unfinished.push(file.path().into());
        let guard = UnfinishedGuard(file.path().into());
        Ok(Self { path: path.into(), file: BufWriter::new(file), _unfinished: guard })
    }

    /// Starts a file that holds `value` as indented JSON.
    ///
    /// # Errors
    /// If the value cannot be serialized, or the file cannot be written.
    pub fn with_json(path: &Path, value: &impl Serialize) -> Result<Self, Error> {
        let failed = Error::writing(path);
        let mut file = Self::create(path)?;
        serde_json::to_writer_pretty(&mut file, value).map_err(|error| failed(error.into()))?;
        file.write_all(b"\n").map_err(failed)?;
        file.flush().map_err(failed)?;
        Ok(file)
    }

    /// Starts a file that holds `text`.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn with_text(path: &Path, text: &str) -> Result<Self, Error> {
        let failed = Error::writing(path);
        let mut file = Self::create(path)?;
        file.write_all(text.as_bytes()).map_err(failed)?;
        file.flush().map_err(failed)?;
        Ok(file)
    }

    /// Syncs the file and renames it into place.
    ///
    /// # Errors
    /// If either fails. Any earlier file at the path is then left as it was.
    pub fn commit(self) -> Result<(), Error> {
        let failed = Error::writing(&self.path);
        let file = self.file.into_inner().map_err(|error| failed(error.into_error()))?;
        file.as_file().sync_all().map_err(failed)?;
        file.persist(&self.path).map_err(|error| failed(error.error))?;
        // Syncing the folder makes the rename durable. Some systems cannot do it, and the file is whole either way.
        if let Ok(folder) = File::open(folder_of(&self.path)) {
            let _ = folder.sync_all();
        }
        Ok(())
    }

    /// Removes the unfinished files that killed processes left beside `path`. One that is still being written stays.
    pub fn remove_leftovers_beside(path: &Path) {
        let Ok(entries) = std::fs::read_dir(folder_of(path)) else { return };
        for entry in entries.flatten() {
            // A file that can be locked has no living writer.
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
        name.to_string_lossy().starts_with(TEMPORARY_PREFIX)
    }

    /// Removes this process's unfinished files, and then calls `exit`, which should end the process. No other thread
    /// can start a file meanwhile.
    pub fn abandon_all(exit: impl FnOnce()) {
        let unfinished = lock_unfinished();
        for path in unfinished.iter() {
            let _ = std::fs::remove_file(path);
        }
        exit();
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
