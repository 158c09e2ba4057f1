//! Where a model's files are: in a folder, in a config file alone, on a hub, or in GGUF.

use std::path::{Path, PathBuf};

use tightfit_model::internal::{COMPANION_FILES, CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, has_weights, shard_names};
use tightfit_model::{Architecture, Checkpoint};
use tightfit_planner::internal::message;

use super::GgufSource;
use crate::output::ADAPTER_CONFIG_FILE;
use crate::runner::memory::ProcessMemory;
use crate::runner::{Hub, Repository};
use crate::text::{Folders, TEXT_FILES, TextFiles};
use crate::{BaseModel, Error, Prompting, Tokenizer};

/// A hub's files are downloaded only when they are asked for.
pub enum ModelSource {
    Folder(PathBuf),
    Config(PathBuf),
    Hub(Box<dyn Repository>),
    Gguf(GgufSource),
}

impl ModelSource {
    pub fn resolve(name: &str, revision: Option<&str>, hub: Option<&dyn Hub>) -> Result<Self, Error> {
        if let Some(gguf) = GgufSource::resolve(name, revision, hub)? {
            return Ok(Self::Gguf(gguf));
        }
        let path = Path::new(name);
        if path.is_file() {
            return Ok(Self::Config(path.into()));
        }
        if path.is_dir() && path.join(CONFIG_FILE).exists() {
            return Ok(Self::Folder(path.into()));
        }
        if path.is_dir() {
            let hint = if path.join(ADAPTER_CONFIG_FILE).exists() {
                "It is an adapter: name its base model, or merge the two with tightfit export"
            } else {
                "Name a folder that transformers saved, a GGUF file, or a Hugging Face id"
            };
            return Err(Error::ModelSource(message!("{name} has no {CONFIG_FILE}. {hint}")));
        }
        match hub {
            Some(hub) if hub.is_id(name) => Ok(Self::Hub(hub.open(name, revision)?)),
            Some(_) => Err(Error::ModelSource(message!(
                "{name} does not exist, and is not a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct"
            ))),
            None => Err(Error::ModelSource(message!(
                "there is no folder {name}. To name a model by its id, give the runner a hub with `Runner::with_hub`"
            ))),
        }
    }

    /// The folder or the file of a model, if finding it takes no network.
    pub fn local_folder(name: &str, revision: Option<&str>, hub: Option<&dyn Hub>) -> Option<PathBuf> {
        if Path::new(name).exists() { Some(name.into()) } else { hub?.cached_folder(name, revision) }
    }

    /// The id, or a path that works from anywhere.
    pub fn name(&self) -> String {
        match self {
            Self::Hub(repository) => repository.id().into(),
            Self::Gguf(GgufSource { id: Some(id), .. }) => id.clone(),
            Self::Folder(path) | Self::Config(path) | Self::Gguf(GgufSource { path, .. }) => {
                std::path::absolute(path).unwrap_or(path.clone()).display().to_string()
            }
        }
    }

    /// Whether `name`, an id or a path, is this model.
    pub fn is_called(&self, name: &str) -> bool {
        if name == self.name() {
            return true;
        }
        let Ok(named) = Path::new(name).canonicalize() else { return false };
        self.path().is_ok_and(|folder| folder.canonicalize().is_ok_and(|folder| folder == named))
    }

    /// Its folder, or its GGUF file.
    pub fn path(&self) -> Result<&Path, Error> {
        match self {
            Self::Folder(path) | Self::Gguf(GgufSource { path, .. }) => Ok(path),
            Self::Hub(repository) => Ok(repository.folder()),
            Self::Config(path) => {
                let name = path.display();
                Err(Error::ModelSource(message!(
                    "{name} is a file, but not a GGUF one. Name the model's folder, or a Hugging Face id"
                )))
            }
        }
    }

    /// The model as far as is known without downloading weights. Weights that are here give each tensor's true type.
    pub fn architecture(&self) -> Result<Architecture, Error> {
        if let Self::Config(path) = self {
            return Ok(Architecture::read(path)?);
        }
        match (self.local_checkpoint()?, self) {
            (Some(checkpoint), _) => Ok(checkpoint.architecture().clone()),
            (None, Self::Gguf(gguf)) => Ok(gguf.headers()?.architecture()?),
            (None, _) => Ok(Architecture::read(&self.path()?.join(CONFIG_FILE))?),
        }
    }

    /// Loads the tokenizer, unless there is no room for it.
    pub fn tokenizer(
        &self,
        architecture: &Architecture,
        adapter: Option<&Path>,
        prompting: &Prompting,
        memory: &ProcessMemory,
    ) -> Result<Tokenizer, Error> {
        let embedded = self.text_files()?;
        let folders = Folders { base: self.path()?, embedded: &embedded, adapter };
        memory.require_room_for_tokenizer(folders, architecture.as_ref())?;
        Tokenizer::load_from(folders, architecture.dimensions().vocabulary, prompting)
    }

    /// Fetches the files that describe its tokenizer. Those of a GGUF file lie in no folder, and are returned.
    pub fn text_files(&self) -> Result<TextFiles, Error> {
        self.fetch_if_present(TEXT_FILES)?;
        Ok(if let Self::Gguf(gguf) = self { gguf.headers()?.tokenizer_files()? } else { Vec::new() })
    }

    /// The checkpoint, if its weights need no download.
    pub fn local_checkpoint(&self) -> Result<Option<Checkpoint>, Error> {
        let path = self.path()?;
        let is_local = if let Self::Gguf(gguf) = self { gguf.is_local() } else { has_weights(path) };
        if is_local { Ok(Some(Checkpoint::open(path)?)) } else { Ok(None) }
    }

    /// The checkpoint, whose weights are downloaded if need be.
    pub fn checkpoint(&self) -> Result<Checkpoint, Error> {
        match self {
            Self::Hub(repository) => fetch_weights(repository.as_ref())?,
            Self::Gguf(gguf) => gguf.fetch()?,
            Self::Folder(_) | Self::Config(_) => {}
        }
        Ok(Checkpoint::open(self.path()?)?)
    }

    /// The checkpoint with every other file that a copy of it should have.
    pub fn whole_checkpoint(&self) -> Result<Checkpoint, Error> {
        self.fetch_if_present(COMPANION_FILES)?;
        self.checkpoint()
    }

    /// The model as the base of a run, whose user called it `name`.
    pub fn as_base(&self, name: &str) -> BaseModel {
        let mut base = BaseModel { name: name.into(), folder: None, revision: None, amended_files: Default::default() };
        match self {
            Self::Folder(path) | Self::Gguf(GgufSource { path, id: None, .. }) => base.folder = Some(path.clone()),
            Self::Hub(repository) | Self::Gguf(GgufSource { remote: Some((repository, _)), .. }) => {
                base.revision = Some(repository.commit().into());
            }
            Self::Config(_) | Self::Gguf(_) => {}
        }
        base
    }

    fn fetch_if_present(&self, files: &[&str]) -> Result<(), Error> {
        if let Self::Hub(repository) = self {
            for file in files {
                repository.fetch_if_present(file)?;
            }
        }
        Ok(())
    }
}

/// Fetches the one file of weights, or else the index and the shards that it lists.
fn fetch_weights(repository: &dyn Repository) -> Result<(), Error> {
    let index = repository.folder().join(INDEX_FILE);
    if !index.exists() && repository.fetch_if_present(WEIGHTS_FILE)? {
        return Ok(());
    }
    if !repository.fetch_if_present(INDEX_FILE)? {
        return Err(repository.missing(WEIGHTS_FILE));
    }
    for shard in shard_names(&index)? {
        repository.fetch(&shard)?;
    }
    Ok(())
}
