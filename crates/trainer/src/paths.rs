//! Paths in an output folder's files. They are relative, so that the folder can be moved with its inputs, and shared.

use std::path::{Path, PathBuf};

/// A file keeps its own name even if it is a link, as its ending says how it is read.
fn resolved(path: &Path) -> Option<PathBuf> {
    if path.is_dir() {
        return path.canonicalize().ok();
    }
    let parent = std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?;
    Some(parent.join(path.file_name()?))
}

/// The way from `folder` to `path`, with forward slashes. There is none to a pipe, or to another drive.
pub fn relative_path(path: &Path, folder: &Path) -> Option<String> {
    // `/dev/stdin` is a file when the shell redirects one, but only for this process.
    if !(path.is_file() || path.is_dir()) || path.starts_with("/dev/fd") || path == Path::new("/dev/stdin") {
        return None;
    }
    let way = pathdiff::diff_paths(resolved(path)?, folder.canonicalize().ok()?).filter(|way| way.is_relative())?;
    let parts: Vec<&str> = way.iter().map(|part| part.to_str()).collect::<Option<_>>()?;
    Some(if parts.is_empty() { ".".into() } else { parts.join("/") })
}
