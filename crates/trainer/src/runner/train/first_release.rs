//! Resuming a run that the first release began. Its checkpoint does not say all that going on needs.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::resuming::Inherited;
use super::run::RunState;
use crate::options::{TrainOptions, saved};
use crate::runner::inputs::is_same_file;
use crate::{Prompting, SavedRun};

/// That release's longest row, so that no character of a row that it read is split between two pieces.
const MOST_LINE_BYTES: u64 = 16 << 20;

/// Gives a run that the first release began the defaults of that release, so that its rows stay what they were.
pub fn migrate(checkpoint: &SavedRun, folder: &Path, state: &mut RunState, inherited: &mut Inherited) {
    if checkpoint.is_version_1() {
        // Later checkpoints of this run store both.
        state.has_first_defaults = true;
        inherited.prompting = Some(Prompting::of_first_release(start_time(folder)));
    }
    if state.has_first_defaults {
        inherited.seq_len = Some(checkpoint.job().seq_len);
        inherited.guesses_encoding = true;
        inherited.evaluates_training_rows = true;
    }
}

/// The encoding that the first release read its one file in, unless that was UTF-8 or a byte-order mark named it.
pub fn guess_encoding(files: &[PathBuf]) -> Option<&'static str> {
    let [file] = files else { return None };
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
    if is_ascii { None } else { Some("windows-1252") }
}

/// That release wrote its settings as a run started.
fn start_time(folder: &Path) -> Option<SystemTime> {
    modified(&folder.join(saved::FILE))
}

/// Whether the run in `folder` read this very file with these options, and the file has not been written to since.
pub fn has_same_source(folder: &Path, options: &TrainOptions, files: &[PathBuf]) -> bool {
    let Ok(then) = TrainOptions::from_file(folder.join(saved::FILE)) else { return false };
    let ([file], [old_file]) = (files, then.data.as_slice()) else { return false };
    is_same_file(old_file, file)
        && modified(file).is_some_and(|time| Some(time) <= start_time(folder))
        && then.reading == options.reading
        && then.eval_split == options.eval_split
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|metadata| metadata.modified()).ok()
}
