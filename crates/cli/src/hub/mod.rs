//! Models and data sets from the Hugging Face hub, kept in the cache that Python's tools use.

mod cache;
mod client;
mod download;
mod environment;
mod gguf;
mod proxy;
mod retry;
mod snapshot;
mod url;

use std::path::PathBuf;

use tightfit_planner::Setting;
use tightfit_planner::internal::message;
use tightfit_trainer::{DataRepository, Error, Hub, Repository};

use cache::Cache;
use snapshot::Snapshot;

const DEFAULT_REVISION: &str = "main";
/// What stands before a data set's id in its addresses. In this module it is a part of the id.
const DATA_SETS: &str = "datasets/";

/// `model` or `dataset`, and the id as a user writes it.
fn kind_and_name(id: &str) -> (&'static str, &str) {
    id.strip_prefix(DATA_SETS).filter(|name| name.contains('/')).map_or(("model", id), |name| ("dataset", name))
}

/// The Hugging Face hub, for [`Runner::with_hub`](tightfit_trainer::Runner::with_hub).
///
/// It shares the cache of Python's tools, and reads the same environment variables, such as `HF_TOKEN` and
/// `HF_HUB_OFFLINE`. It shows its downloads on stderr.
#[derive(Clone, Copy, Debug, Default)]
pub struct HuggingFaceHub;

impl Hub for HuggingFaceHub {
    fn is_id(&self, name: &str) -> bool {
        let is_part = |part: &str| {
            part.starts_with(|letter: char| letter.is_ascii_alphanumeric())
                && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        // In the cache, `--` stands for the slash.
        name.split('/').count() <= 2 && name.split('/').all(is_part) && !name.contains("--") && !name.ends_with(".json")
    }

    fn open(&self, id: &str, revision: Option<&str>) -> Result<Box<dyn Repository>, Error> {
        Ok(Box::new(Snapshot::open(id, checked_revision(revision)?).map_err(unavailable)?))
    }

    fn open_gguf(
        &self,
        id: &str,
        revision: Option<&str>,
        choice: &str,
    ) -> Result<(Box<dyn Repository>, String), Error> {
        let (snapshot, file) = Snapshot::open_gguf(id, checked_revision(revision)?, choice).map_err(unavailable)?;
        Ok((Box::new(snapshot), file))
    }

    fn open_data(&self, id: &str, revision: Option<&str>) -> Result<DataRepository, Error> {
        let opened = Snapshot::open_data(&format!("{DATA_SETS}{id}"), checked_revision(revision)?);
        opened.map_err(|cause| Error::ModelSource(format!("there is no file or folder {id}, and {cause:#}").into()))
    }

    fn cached_folder(&self, id: &str, revision: Option<&str>) -> Option<PathBuf> {
        let revision = revision.unwrap_or(DEFAULT_REVISION);
        if !self.is_id(id) || !cache::is_inner_path(revision) {
            return None;
        }
        let cache = Cache::new(id).ok()?;
        Some(cache.snapshot(&cache.commit_of(revision)?))
    }
}

fn checked_revision(revision: Option<&str>) -> Result<&str, Error> {
    let revision = revision.unwrap_or(DEFAULT_REVISION);
    if !cache::is_inner_path(revision) {
        let given = Setting::with_value("revision", format!("{revision:?}"));
        return Err(Error::Usage(message!("{} is not the name of a branch, a tag or a commit", given)));
    }
    Ok(revision)
}

/// The library's error for a model that could not be had.
fn unavailable(cause: anyhow::Error) -> Error {
    Error::ModelSource(format!("{cause:#}").into())
}
