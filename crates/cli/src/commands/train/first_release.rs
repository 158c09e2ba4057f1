//! What a checkpoint of the first release does not say of its data, and going on with it needs.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use toml::Table;

use crate::args::saved_config;
use crate::inputs::is_same_file;

/// The options, apart from the file and the length, that decided the first release's training rows.
const READING_OPTIONS: [&str; 9] = [
    "prompt-field",
    "prompt-template",
    "response-field",
    "system",
    "skip-bad-rows",
    "eval-split",
    "encoding",
    "special-tokens",
    "template-option",
];
/// That release's longest row, so that no character of a row that it read is split between two pieces.
const MOST_LINE_BYTES: u64 = 16 << 20;

/// The encoding that such a run read `file` in, unless that was UTF-8 or a byte-order mark said.
pub fn first_releases_encoding(file: &Path) -> Option<&'static str> {
    // A pipe cannot be read twice.
    if !file.is_file() {
        return None;
    }
    let mut reader = BufReader::new(File::open(file).ok()?);
    match reader.fill_buf().ok()? {
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] | [b'P', b'A', b'R', b'1', ..] => return None,
        [1..=255, 0, ..] => return Some("utf-16le"),
        [0, 1..=255, ..] => return Some("utf-16be"),
        _ => {}
    }
    let mut line = Vec::new();
    let mut is_ascii = true;
    while reader.by_ref().take(MOST_LINE_BYTES).read_until(b'\n', &mut line).ok()? > 0 {
        if line.utf8_chunks().any(|chunk| !chunk.valid().is_ascii()) {
            return None;
        }
        is_ascii &= line.is_ascii();
        line.clear();
    }
    (!is_ascii).then_some("windows-1252")
}

/// That release wrote its settings as a run started.
pub fn start_time(folder: &Path) -> Option<SystemTime> {
    modified(&folder.join(saved_config::FILE))
}

/// Whether the run in `folder` read this very file with these options, and the file has not been written to since.
pub fn has_same_source(folder: &Path, given: &Table, files: &[PathBuf]) -> bool {
    let ([file], Some(then)) = (files, saved_config::settings_in(folder)) else { return false };
    let old_file = then.get("data").and_then(|path| path.as_str()).map(|path| folder.join(path));
    old_file.is_some_and(|old_file| is_same_file(&old_file, file))
        && modified(file).is_some_and(|time| Some(time) <= start_time(folder))
        && READING_OPTIONS.iter().all(|&name| then.get(name) == given.get(name))
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|metadata| metadata.modified()).ok()
}
