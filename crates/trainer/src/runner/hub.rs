//! Where models and data sets that are named by an id come from. The caller supplies the network.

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

    /// Like [`open`](Self::open), for a model that is published as GGUF files, and has no config. `choice` is the name of
    /// a file, or a quantization such as `Q4_K_M`. It also returns that file's name.
    ///
    /// # Errors
    /// As for [`open`](Self::open), and if no file or several match the choice. By default a hub has no such models.
    fn open_gguf(
        &self,
        id: &str,
        _revision: Option<&str>,
        choice: &str,
    ) -> Result<(Box<dyn Repository>, String), Error> {
        Err(Error::ModelSource(
            format!("this hub cannot look for {choice} in {id}. Name a file on this machine").into(),
        ))
    }

    /// Like [`open`](Self::open), for a data set, of which it fetches the list of files.
    ///
    /// # Errors
    /// As for [`open`](Self::open). By default a hub has no data sets.
    fn open_data(&self, id: &str, _revision: Option<&str>) -> Result<DataRepository, Error> {
        Err(Error::ModelSource(format!("there is no file {id}, and this hub has no data sets").into()))
    }

    /// The folder of whatever files of that revision are on this machine. It takes no network.
    fn cached_folder(&self, id: &str, revision: Option<&str>) -> Option<PathBuf>;
}

/// One commit of a data set.
pub struct DataRepository {
    /// What fetches its files.
    pub repository: Box<dyn Repository>,
    /// The paths of all of them.
    pub files: Vec<String>,
    /// The metadata at the top of its README, or null.
    pub card: serde_json::Value,
}

impl std::fmt::Debug for DataRepository {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DataRepository").field("files", &self.files).finish_non_exhaustive()
    }
}

/// One commit of one model or data set, whose files are fetched as a job needs them.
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

    /// Brings at least the header of a GGUF file to this machine, and returns its path. The headers of a model's parts must
    /// lie side by side, under the parts' own names. By default it fetches the whole file.
    ///
    /// # Errors
    /// As for [`fetch`](Self::fetch).
    fn fetch_gguf_header(&self, file: &str) -> Result<PathBuf, Error> {
        self.fetch(file).map(|()| self.folder().join(file))
    }

    /// The error for a needed file that [`fetch_if_present`](Self::fetch_if_present) did not find.
    fn missing(&self, file: &str) -> Error;
}
