//! The folder or file that a command writes to.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tightfit_store::AtomicFile;

use crate::inputs::{Inputs, model_files};

/// Only on Windows, which cannot lock a folder. It goes when the process does, however that ends.
const LOCK_FILE: &str = ".tightfit-lock";

#[cfg(not(windows))]
fn lock(folder: &Path) -> Result<File, TryLockError> {
    let file = File::open(folder).map_err(TryLockError::Error)?;
    file.try_lock().map(|()| file)
}

#[cfg(windows)]
fn lock(folder: &Path) -> Result<File, TryLockError> {
    use std::os::windows::fs::OpenOptionsExt;
    use windows_sys::Win32::Foundation::ERROR_SHARING_VIOLATION;
    use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_DELETE_ON_CLOSE;

    let mut options = File::options();
    options.write(true).create(true).share_mode(0).custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
    options.open(folder.join(LOCK_FILE)).map_err(|cause| {
        let is_held = cause.raw_os_error() == Some(ERROR_SHARING_VIOLATION as i32);
        if is_held { TryLockError::WouldBlock } else { TryLockError::Error(cause) }
    })
}

/// A folder that is known, before any work, to be ours and writable.
pub struct OutputFolder {
    path: PathBuf,
    is_new: bool,
    lock: Option<File>,
    _temporary: Option<tempfile::TempDir>,
}

impl OutputFolder {
    /// A folder for a model or an adapter.
    pub fn claim(path: &Path, overwrite: bool, inputs: &Inputs) -> Result<Self> {
        let mut files: Vec<PathBuf> = model_files().map(|name| path.join(name)).collect();
        // So that a refusal names a file that the user can see.
        files.sort_by_key(|file| !file.exists());
        files.iter().try_for_each(|file| inputs.protect(file))?;
        let (is_new, name) = (!path.exists(), path.display());
        if !is_new && !path.is_dir() {
            bail!("{name} is a file, but --out must be a folder. Choose another");
        }
        fs::create_dir_all(path).with_context(|| format!("cannot create {name}"))?;
        // Not every file system has locks; there, only the check for emptiness protects the folder.
        let lock = match lock(path) {
            Err(TryLockError::WouldBlock) => bail!("another run is writing to {name}. Choose another --out"),
            other => other.ok(),
        };
        let mut entries = fs::read_dir(path).with_context(|| format!("cannot read {name}"))?;
        let is_ours =
            |entry: &fs::DirEntry| entry.file_name() == LOCK_FILE || AtomicFile::is_unfinished(&entry.file_name());
        if !overwrite && !entries.all(|entry| entry.as_ref().is_ok_and(is_ours)) {
            bail!("{name} already exists and is not empty. Choose another --out, or pass --overwrite");
        }
        let folder = Self { path: path.into(), is_new, lock, _temporary: None };
        check_writable(&path.join("a file"))?;
        Ok(folder)
    }

    /// A folder that goes, with all in it, when this does.
    pub fn temporary() -> Result<Self> {
        let parent = spill_folder();
        let folder = tempfile::tempdir_in(&parent).with_context(|| format!("cannot write in {}", parent.display()))?;
        Ok(Self { path: folder.path().into(), is_new: false, lock: None, _temporary: Some(folder) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for OutputFolder {
    fn drop(&mut self) {
        if self.is_new {
            self.lock = None;
            // Fails, as it should, once anything has been written.
            let _ = fs::remove_dir(&self.path);
        }
    }
}

/// Checks, before any work, that a file can be written and that nothing would be lost.
pub fn check_file(path: &Path, overwrite: bool, inputs: &Inputs) -> Result<()> {
    inputs.protect(path)?;
    let name = path.display();
    if path.is_dir() {
        bail!("{name} is a folder, but --out must be a file. Choose another");
    } else if path.exists() && !overwrite {
        bail!("{name} already exists. Choose another --out, or pass --overwrite");
    }
    check_writable(path)
}

fn check_writable(path: &Path) -> Result<()> {
    AtomicFile::remove_leftovers_beside(path);
    Ok(AtomicFile::create(path).map(drop)?)
}

/// Where streamed weights and a large corpus's tokens go. `/tmp` is often in memory, which would defeat the purpose.
pub fn spill_folder() -> PathBuf {
    let on_disk = Path::new("/var/tmp");
    if std::env::var_os("TMPDIR").is_none() && on_disk.is_dir() { on_disk.into() } else { std::env::temp_dir() }
}
