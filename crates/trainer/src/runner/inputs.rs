//! The files that a job reads, none of which its output may replace.

use std::path::{Path, PathBuf};

use tightfit_model::internal::{COMPANION_FILES, CONFIG_FILE, GgufModel, INDEX_FILE, WEIGHTS_FILE, shard_names};
use tightfit_planner::Setting;
use tightfit_planner::internal::message;

use crate::output::{ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE};
use crate::{Error, Record, SavedRun};

const ADAPTER_FILES: [&str; 2] = [ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE];

/// The names of the files that make up a model or an adapter.
pub fn model_files() -> impl Iterator<Item = &'static str> {
    let weights = [CONFIG_FILE, WEIGHTS_FILE, INDEX_FILE, Record::FILE, SavedRun::FILE];
    weights.into_iter().chain(ADAPTER_FILES).chain(COMPANION_FILES.iter().copied())
}

#[derive(Default)]
pub struct Inputs {
    paths: Vec<PathBuf>,
}

impl Inputs {
    pub fn with_files<'a>(mut self, paths: impl IntoIterator<Item = &'a PathBuf>) -> Self {
        self.paths.extend(paths.into_iter().cloned());
        self
    }

    /// Adds a model's or an adapter's files. Those that a folder lacks count too, as a new one would be read as part of it.
    pub fn with_model(mut self, folder: &Path) -> Self {
        if !folder.is_dir() {
            self.paths.extend(GgufModel::paths(folder));
            return self;
        }
        self.paths.extend(model_files().map(|name| folder.join(name)));
        let shards = shard_names(&folder.join(INDEX_FILE)).unwrap_or_default();
        self.paths.extend(shards.iter().map(|name| folder.join(name)));
        self
    }

    /// Fails if `output` is an input, by whatever path or link.
    pub fn protect(&self, output: &Path) -> Result<(), Error> {
        self.protect_named("out", output)
    }

    /// The same for an output that another `setting` names.
    pub fn protect_named(&self, setting: &'static str, output: &Path) -> Result<(), Error> {
        let Some(input) = self.paths.iter().find(|input| is_same_file(input, output)) else { return Ok(()) };
        let alias = if input == output { String::new() } else { format!(" as {}", input.display()) };
        let name = output.display();
        Err(Error::Output(message!(
            "the output would replace {name}, which is an input{alias}. Choose another {}",
            Setting::named(setting)
        )))
    }
}

pub fn is_same_file(one: &Path, other: &Path) -> bool {
    let Some(one) = location(one) else { return false };
    let Some(other) = location(other) else { return false };
    // Only regular files are opened to compare them, as opening a pipe would wait or take from it.
    one == other || one.is_file() && other.is_file() && same_file::is_same_file(one, other).unwrap_or(false)
}

/// Where a file is or would be, once any missing folders on its way are made.
fn location(path: &Path) -> Option<PathBuf> {
    soft_canonicalize::soft_canonicalize(path).ok()
}
