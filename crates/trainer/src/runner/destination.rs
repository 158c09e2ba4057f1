//! The folder or file that a job writes to.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use tightfit_planner::Setting;
use tightfit_planner::internal::message;
use tightfit_store::internal::AtomicFile;

use super::inputs::{Inputs, model_files};
use crate::Error;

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
    /// Makes or takes a folder for a model or an adapter. It must be empty unless it `may_have_files`.
    pub fn claim(path: &Path, may_have_files: bool, inputs: &Inputs) -> Result<Self, Error> {
        let mut files: Vec<PathBuf> = model_files().map(|name| path.join(name)).collect();
        // Files that exist come first, so that a refusal names one that the user can see.
        files.sort_by_key(|file| !file.exists());
        for file in &files {
            inputs.protect(file)?;
        }

        let name = path.display();
        let out = Setting::named("out");
        let is_new = !path.exists();
        if !is_new && !path.is_dir() {
            return Err(Error::Output(message!("{name} is a file, but {} must be a folder. Choose another", out)));
        }
        fs::create_dir_all(path).map_err(|cause| Error::Output(message!("cannot create {name}: {cause}")))?;
        let lock = match lock(path) {
            Ok(lock) => Some(lock),
            Err(TryLockError::WouldBlock) => {
                return Err(Error::Output(message!("another run is writing to {name}. Choose another {}", out)));
            }
            // Not every file system has locks. There, only the check for emptiness protects the folder.
            Err(TryLockError::Error(_)) => None,
        };

        let mut entries = fs::read_dir(path).map_err(|cause| Error::Output(message!("cannot read {name}: {cause}")))?;
        let is_ours =
            |entry: &fs::DirEntry| entry.file_name() == LOCK_FILE || AtomicFile::is_unfinished(&entry.file_name());
        if !may_have_files && !entries.all(|entry| entry.as_ref().is_ok_and(is_ours)) {
            return Err(Error::Output(message!(
                "{name} already exists and is not empty. Choose another {}, or pass {}",
                out,
                Setting::named("overwrite")
            )));
        }
        // The value is made first, so that a new folder is removed again if the check fails.
        let folder = Self { path: path.into(), is_new, lock, _temporary: None };
        check_writable(&path.join("a file"))?;
        Ok(folder)
    }

    /// A folder that is removed, with all in it, when the value is dropped.
    pub fn temporary() -> Result<Self, Error> {
        let parent = spill_folder();
        let folder = tempfile::tempdir_in(&parent)
            .map_err(|cause| Error::Output(format!("cannot write in {}: {cause}", parent.display()).into()))?;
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
pub fn check_file(path: &Path, overwrite: bool, inputs: &Inputs) -> Result<(), Error> {
    check_file_named("out", path, overwrite, inputs)
}

/// The same for a file that another `setting` names.
pub fn check_file_named(setting: &'static str, path: &Path, overwrite: bool, inputs: &Inputs) -> Result<(), Error> {
    inputs.protect_named(setting, path)?;
    let name = path.display();
    let out = Setting::named(setting);
    if path.is_dir() {
        return Err(Error::Output(message!("{name} is a folder, but {} must be a file. Choose another", out)));
    }
    if path.exists() && !overwrite {
        let overwrite = Setting::named("overwrite");
        return Err(Error::Output(message!("{name} already exists. Choose another {}, or pass {}", out, overwrite)));
    }
    check_writable(path)
}

fn check_writable(path: &Path) -> Result<(), Error> {
    AtomicFile::remove_leftovers_beside(path);
    AtomicFile::create(path)?;
    Ok(())
}

/// Where streamed weights and a large corpus's tokens go. `/tmp` is often in memory, which would defeat the purpose.
pub fn spill_folder() -> PathBuf {
    let on_disk = Path::new("/var/tmp");
    if std::env::var_os("TMPDIR").is_none() && on_disk.is_dir() { on_disk.into() } else { std::env::temp_dir() }
}

/// Serializes a path even if it is not Unicode.
pub fn lossy_path<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}
