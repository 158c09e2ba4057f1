//! Paths in an output folder's files. They are relative, so that the folder can be moved with its inputs, and shared.

use std::path::{Path, PathBuf};

/// The path from `folder` to `path`, with forward slashes.
///
/// There is none if `path` is a pipe or does not exist, if it is on another drive, or if the result is not UTF-8.
pub fn relative_path(path: &Path, folder: &Path) -> Option<String> {
    // `/dev/stdin` is a file when the shell redirects one, but only for this process.
    let is_descriptor = path.starts_with("/dev/fd") || path == Path::new("/dev/stdin");
    let is_file_or_folder = path.is_file() || path.is_dir();
    if is_descriptor || !is_file_or_folder {
        return None;
    }
    let relative = pathdiff::diff_paths(resolved(path)?, folder.canonicalize().ok()?)?;
    if !relative.is_relative() {
        return None;
    }
    let parts: Vec<&str> = relative.iter().map(|part| part.to_str()).collect::<Option<_>>()?;
    Some(if parts.is_empty() { ".".into() } else { parts.join("/") })
}

/// An absolute path with no links among its folders. A file keeps its own name even if it is a link, as its extension
/// says how it is read.
fn resolved(path: &Path) -> Option<PathBuf> {
    if path.is_dir() {
        return path.canonicalize().ok();
    }
    let absolute = std::path::absolute(path).ok()?;
    let parent = absolute.parent()?.canonicalize().ok()?;
    Some(parent.join(path.file_name()?))
}

/// The path that [`relative_path`] wrote into `folder`, without the detour through that folder if it leads to a file.
pub fn followed(relative: &str, folder: &Path) -> PathBuf {
    let joined = folder.join(relative);
    let Some(direct) = resolved(&joined).filter(|path| path.is_file()) else { return joined };
    let here = Path::new(".").canonicalize().unwrap_or_default();
    direct.strip_prefix(here).unwrap_or(&direct).to_owned()
}
