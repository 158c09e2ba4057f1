//! One model's or data set's folder in the Hugging Face cache.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tightfit_store::Error as FileError;
use tightfit_store::internal::AtomicFile;

use super::environment;

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// Whether a commit or an ETag is safe to use as a file's name.
pub(super) fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}

/// Whether `text` is that many hexadecimal digits, in lower case.
pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether a revision or a file's name, as a path, stays inside the folder that it is joined to.
pub(super) fn is_inner_path(name: &str) -> bool {
    let is_allowed = |c: char| !c.is_control() && !matches!(c, '\\' | ':');
    name.chars().all(is_allowed) && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

fn create_parent(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

impl Cache {
    pub fn new(id: &str) -> Result<Self> {
        let root =
            environment::cache_root().context("there is no home folder for the Hugging Face cache. Set HF_HOME")?;
        let (kind, id) = super::kind_and_name(id);
        let name = format!("{kind}s--{}", id.replace('/', "--"));
        Ok(Self { folder: root.join(&name), locks: root.join(".locks").join(&name) })
    }

    /// Whether anything of the model has been downloaded.
    pub fn has_model(&self) -> bool {
        self.folder.join("snapshots").is_dir()
    }

    /// The commit that `revision` is, or that it stood for when it was last looked up.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_hex(revision, 40) || (is_hash(revision) && self.snapshot(revision).is_dir()) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_hash(commit))
    }

    /// Records which commit a revision stands for. A cache that cannot be written to works without it.
    pub fn note_commit(&self, revision: &str, commit: &str) {
        if revision != commit {
            let _ =
                AtomicFile::with_text(&self.folder.join("refs").join(revision), commit).and_then(AtomicFile::commit);
        }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Where the header of a GGUF file is kept, which is all that a plan needs.
    pub fn header(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".headers").join(commit).join(file)
    }

    /// Where a commit's list of files is kept, without which it is not known whether a split is whole.
    pub fn listing(&self, commit: &str) -> PathBuf {
        self.folder.join(".listings").join(commit)
    }

    /// The names of a snapshot's files, to one folder down.
    pub fn files(&self, commit: &str) -> Vec<String> {
        let snapshot = self.snapshot(commit);
        let paths_in = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let paths = paths_in(&snapshot).flat_map(|path| paths_in(&path).chain([path]).collect::<Vec<_>>());
        let name = |path: PathBuf| Some(path.strip_prefix(&snapshot).ok()?.to_str()?.replace('\\', "/"));
        paths.filter(|path| path.is_file()).filter_map(name).collect()
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// Waits until no other process, Python's included, is fetching that blob. `None` where files cannot be locked.
    pub fn lock(&self, etag: &str) -> Option<File> {
        fs::create_dir_all(&self.locks).ok()?;
        let file = File::options().append(true).create(true).open(self.locks.join(format!("{etag}.lock"))).ok()?;
        file.lock().ok()?;
        Some(file)
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    pub fn is_known_absent(&self, commit: &str, file: &str) -> bool {
        self.absence_marker(commit, file).is_file()
    }

    /// Records that a commit lacks a file, so that neither we nor Python's tools ask for it again. A cache that cannot
    /// be written to works without that.
    pub fn note_absent(&self, commit: &str, file: &str) {
        let marker = self.absence_marker(commit, file);
        let _ = create_parent(&marker).and_then(|()| File::create(&marker));
    }

    /// Makes a blob appear in a snapshot: as a link or, where there are none, by moving it.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        let path = self.snapshot(commit).join(file);
        create_parent(&path).map_err(FileError::writing(&path))?;
        #[cfg(unix)]
        {
            // A link may be left from a blob that was deleted.
            if !path.exists() {
                let _ = fs::remove_file(&path);
            }
            let up = "../".repeat(2 + file.matches('/').count());
            let _ = std::os::unix::fs::symlink(format!("{up}blobs/{etag}"), &path);
        }
        if !path.exists() {
            fs::rename(self.blob(etag), &path).map_err(FileError::writing(&path))?;
        }
        let _ = fs::remove_file(self.absence_marker(commit, file));
        Ok(())
    }
}
