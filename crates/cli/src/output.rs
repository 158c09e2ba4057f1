//! The folder or file that a command writes to.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tightfit_store::AtomicFile;

/// A folder that is known, before any work, to be ours and writable.
pub struct OutputFolder {
    path: PathBuf,
    is_new: bool,
    _lock: Option<File>,
    _temporary: Option<tempfile::TempDir>,
}

impl OutputFolder {
    pub fn claim(path: &Path, overwrite: bool) -> Result<Self> {
        let (is_new, name) = (!path.exists(), path.display());
        if !is_new && !path.is_dir() {
            bail!("{name} is a file, but --out must be a folder. Choose another");
        }
        fs::create_dir_all(path).with_context(|| format!("cannot create {name}"))?;
        // Not every system can lock a folder; there, only the check for emptiness protects it.
        let lock = File::open(path).ok();
        if let Some(Err(TryLockError::WouldBlock)) = lock.as_ref().map(File::try_lock) {
            bail!("another run is writing to {name}. Choose another --out");
        }
        AtomicFile::remove_leftovers(path);
        if !overwrite && fs::read_dir(path).with_context(|| format!("cannot read {name}"))?.next().is_some() {
            bail!("{name} already exists and is not empty. Choose another --out, or pass --overwrite");
        }
        let folder = Self { path: path.into(), is_new, _lock: lock, _temporary: None };
        AtomicFile::create(&path.join("a file"))?;
        Ok(folder)
    }

    /// A folder that goes, with all in it, when this does.
    pub fn temporary() -> Result<Self> {
        let parent = spill_folder();
        let folder = tempfile::tempdir_in(&parent).with_context(|| format!("cannot write in {}", parent.display()))?;
        Ok(Self { path: folder.path().into(), is_new: false, _lock: None, _temporary: Some(folder) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for OutputFolder {
    fn drop(&mut self) {
        if self.is_new {
            // Fails, as it should, once anything has been written.
            let _ = fs::remove_dir(&self.path);
        }
    }
}

/// Checks, before any work, that a file can be written and that nothing would be lost.
pub fn check_file(path: &Path, overwrite: bool) -> Result<()> {
    let name = path.display();
    if path.is_dir() {
        bail!("{name} is a folder, but --out must be a file. Choose another");
    } else if path.exists() && !overwrite {
        bail!("{name} already exists. Choose another --out, or pass --overwrite");
    }
    Ok(AtomicFile::create(path).map(drop)?)
}

/// Where streamed weights and a large corpus's tokens go. `/tmp` is often in memory, which would defeat the purpose.
pub fn spill_folder() -> PathBuf {
    let on_disk = Path::new("/var/tmp");
    if std::env::var_os("TMPDIR").is_none() && on_disk.is_dir() { on_disk.into() } else { std::env::temp_dir() }
}
