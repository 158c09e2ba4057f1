//! One model's folder in the Hugging Face cache.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tightfit_store::{AtomicFile, Error as FileError};

use super::setting;

pub(super) struct Cache {
    folder: PathBuf,
}

fn path_setting(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(setting(name)?);
    Some(path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest))).unwrap_or(path))
}

fn home() -> Option<PathBuf> {
    let caches = || path_setting("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path_setting("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub(super) fn token() -> Option<String> {
    let file = || path_setting("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
    let token = setting("HF_TOKEN").or_else(|| fs::read_to_string(file()?).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// Whether a commit or an ETag is safe to use as a file's name.
pub(super) fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}

impl Cache {
    pub fn new(id: &str) -> Result<Self> {
        let root = path_setting("HF_HUB_CACHE")
            .or_else(|| path_setting("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(home()?.join("hub")));
        let root = root.context("there is no home folder for the Hugging Face cache. Set HF_HOME")?;
        Ok(Self { folder: root.join(format!("models--{}", id.replace('/', "--"))) })
    }

    pub fn main_commit(&self) -> Option<String> {
        Some(fs::read_to_string(self.folder.join("refs/main")).ok()?.trim().to_owned()).filter(|commit| is_hash(commit))
    }

    pub fn set_main_commit(&self, commit: &str) -> Result<()> {
        let path = self.folder.join("refs/main");
        let mut file = AtomicFile::create(&path)?;
        file.write_all(commit.as_bytes()).map_err(FileError::writing(&path))?;
        Ok(file.commit()?)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub fn is_known_absent(&self, commit: &str, file: &str) -> bool {
        self.folder.join(".no_exist").join(commit).join(file).exists()
    }

    /// Saves asking again. A cache that cannot be written to works without it.
    pub fn note_absent(&self, commit: &str, file: &str) {
        let _ = AtomicFile::create(&self.folder.join(".no_exist").join(commit).join(file)).and_then(AtomicFile::commit);
    }

    /// Makes a blob appear in a snapshot: as a link or, where there are none, by moving it.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        let path = self.snapshot(commit).join(file);
        fs::create_dir_all(self.snapshot(commit)).map_err(FileError::writing(&path))?;
        #[cfg(unix)]
        let _ = std::os::unix::fs::symlink(format!("../../blobs/{etag}"), &path);
        if !path.exists() {
            fs::rename(self.blob(etag), &path).map_err(FileError::writing(&path))?;
        }
        Ok(())
    }
}
