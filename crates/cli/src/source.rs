//! A model named on the command line: a folder, a config file or a hub id.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use tightfit_model::{
    Architecture, COMPANION_FILES, CONFIG_FILE, Checkpoint, INDEX_FILE, Outline, WEIGHTS_FILE, has_weights, shard_names,
};
use tightfit_trainer::{BaseModel, Prompting, TEXT_FILES, Tokenizer};

use crate::hub::Repository;
use crate::process::{self, Limits};

/// Files are downloaded only when they are asked for.
pub enum Source {
    Folder(PathBuf),
    Config(PathBuf),
    Hub(Box<Repository>),
}

/// Any model that can be planned. Only a hub id that is not built in takes the network, and then only for its config.
pub fn outline(name: &str, revision: Option<&str>) -> Result<Outline> {
    let path = Path::new(name);
    if path.is_dir() && has_weights(path) {
        return Ok(Outline::open(path)?);
    }
    if let Some(outline) = if path.exists() { None } else { Outline::parse(name)? } {
        return Ok(outline);
    }
    Ok(match Source::resolve(name, revision)? {
        Source::Config(path) if path.extension().is_some_and(|end| end == "safetensors") => {
            Outline::from_header(&path)?
        }
        Source::Config(path) => match tightfit_store::read_json::<Vec<[usize; 2]>>(&path) {
            Ok(shapes) => Outline::from_shapes(&shapes)?,
            Err(_) => Outline::read(&path)?,
        },
        source => Outline::open(source.folder()?)?,
    })
}

impl Source {
    pub fn resolve(name: &str, revision: Option<&str>) -> Result<Self> {
        let path = Path::new(name);
        if path.is_dir() {
            if !path.join(CONFIG_FILE).exists() {
                let hint = match path.join("adapter_config.json").exists() {
                    true => "It is an adapter: name its base model, or merge the two with tightfit export",
                    false => "Name a folder that transformers saved, or a Hugging Face id",
                };
                bail!("{name} has no {CONFIG_FILE}. {hint}");
            }
            Ok(Self::Folder(path.into()))
        } else if path.is_file() {
            Ok(Self::Config(path.into()))
        } else if Repository::is_id(name) {
            Ok(Self::Hub(Repository::open(name, revision)?.into()))
        } else {
            bail!("{name} does not exist, and is not a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct")
        }
    }

    /// The folder of a model, if finding it takes no network.
    pub fn folder_at_hand(name: &str, revision: Option<&str>) -> Option<PathBuf> {
        if Path::new(name).is_dir() { Some(name.into()) } else { Repository::cached_folder(name, revision) }
    }

    /// The id, or a path that works from anywhere.
    pub fn name(&self) -> String {
        match self {
            Self::Hub(repository) => repository.id().into(),
            Self::Folder(path) | Self::Config(path) => {
                std::path::absolute(path).unwrap_or(path.clone()).display().to_string()
            }
        }
    }

    /// Whether `name`, an id or a path, is this model.
    pub fn is_called(&self, name: &str) -> bool {
        let real = |path: &Path| path.canonicalize().ok();
        name == self.name()
            || self.folder().is_ok_and(|folder| real(folder).is_some() && real(folder) == real(name.as_ref()))
    }

    /// The commit of a hub id.
    pub fn commit(&self) -> Option<&str> {
        if let Self::Hub(repository) = self { Some(repository.commit()) } else { None }
    }

    pub fn folder(&self) -> Result<&Path> {
        match self {
            Self::Folder(path) => Ok(path),
            Self::Hub(repository) => Ok(repository.snapshot()),
            Self::Config(path) => bail!("{} is a file. Name the model's folder, or a Hugging Face id", path.display()),
        }
    }

    /// The model as far as is known without downloading weights. Weights at hand give each tensor's true type.
    pub fn architecture(&self) -> Result<Architecture> {
        if let Self::Config(path) = self {
            return Ok(Architecture::read(path)?);
        }
        match self.checkpoint_at_hand()? {
            Some(checkpoint) => Ok(checkpoint.architecture().clone()),
            None => Ok(Architecture::read(&self.folder()?.join(CONFIG_FILE))?),
        }
    }

    /// The checkpoint, if its weights need no download.
    pub fn checkpoint_at_hand(&self) -> Result<Option<Checkpoint>> {
        let folder = self.folder()?;
        Ok(has_weights(folder).then(|| Checkpoint::open(folder)).transpose()?)
    }

    /// Refuses, before it is loaded, one that `limits` have no room for.
    pub fn tokenizer(
        &self,
        architecture: &Architecture,
        adapter: Option<&Path>,
        prompting: &Prompting,
        limits: Limits<'_>,
    ) -> Result<Tokenizer> {
        self.fetch_if_present(TEXT_FILES)?;
        process::require_room_for_tokenizer(self.folder()?, architecture.as_ref(), limits)?;
        Ok(Tokenizer::load_with(self.folder()?, adapter, architecture.dimensions().vocabulary, prompting)?)
    }

    /// The checkpoint with every file that a copy of it should have.
    pub fn whole_checkpoint(&self) -> Result<Checkpoint> {
        self.fetch_if_present(COMPANION_FILES)?;
        self.checkpoint()
    }

    fn fetch_if_present(&self, files: &[&str]) -> Result<()> {
        let Self::Hub(repository) = self else { return Ok(()) };
        files.iter().try_for_each(|file| repository.fetch_if_present(file).map(drop))
    }

    /// The base of a run, whose user called it `name`.
    pub fn as_base(&self, name: &str) -> BaseModel {
        let folder = if let Self::Folder(path) = self { Some(path.clone()) } else { None };
        BaseModel { name: name.into(), folder, revision: self.commit().map(String::from), amended_files: Vec::new() }
    }

    pub fn checkpoint(&self) -> Result<Checkpoint> {
        if let Self::Hub(repository) = self {
            let index = repository.snapshot().join(INDEX_FILE);
            if index.exists() || !repository.fetch_if_present(WEIGHTS_FILE)? {
                if !repository.fetch_if_present(INDEX_FILE)? {
                    return Err(repository.missing(WEIGHTS_FILE));
                }
                shard_names(&index)?.iter().try_for_each(|shard| repository.fetch(shard))?;
            }
        }
        Ok(Checkpoint::open(self.folder()?)?)
    }
}
