//! Where models that are named by an id come from. The caller supplies the network.

use std::path::{Path, PathBuf};

use crate::Error;

/// A store of models, such as the Hugging Face hub.
pub trait Hub: Sync {
    /// Whether `name` has the form of a model's id.
    fn is_id(&self, name: &str) -> bool;

    /// Finds the commit of a branch, a tag or a commit, by default the main branch's, and fetches its `config.json`.
    ///
    /// # Errors
    /// If there is no such model or revision, or the hub cannot be reached.
    fn open(&self, id: &str, revision: Option<&str>) -> Result<Box<dyn Repository>, Error>;

    /// The folder of whatever files of that revision are on this machine. It takes no network.
    fn cached_folder(&self, id: &str, revision: Option<&str>) -> Option<PathBuf>;
}

/// One commit of one model, whose files are fetched as a job needs them.
pub trait Repository: Send + Sync {
    /// The model's id.
    fn id(&self) -> &str;

    /// The commit that all files come from.
    fn commit(&self) -> &str;

    /// The folder that fetched files appear in.
    fn folder(&self) -> &Path;

    /// Brings a file that the model must have into the folder.
    ///
    /// # Errors
    /// If the model lacks it, or it cannot be downloaded.
    fn fetch(&self, file: &str) -> Result<(), Error>;

    /// Brings a file into the folder if the model has it, and says whether it does.
    ///
    /// # Errors
    /// If it cannot be downloaded.
    fn fetch_if_present(&self, file: &str) -> Result<bool, Error>;

    /// The error for a needed file that [`fetch_if_present`](Self::fetch_if_present) did not find.
    fn missing(&self, file: &str) -> Error;
}
