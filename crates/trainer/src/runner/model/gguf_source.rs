//! Where a model in GGUF is: in a file, in Ollama's store, or on a hub.

use std::path::{Path, PathBuf};

use tightfit_model::internal::{GgufModel, gguf_parts, is_gguf};

use super::ollama;
use crate::Error;
use crate::runner::{Hub, Repository};

pub struct GgufSource {
    /// Where its file is, or will be once it is downloaded.
    pub path: PathBuf,
    /// The name that finds it from anywhere, unless that is its path.
    pub id: Option<String>,
    /// The hub's model that it belongs to, with the names of its parts there.
    pub remote: Option<(Box<dyn Repository>, Vec<String>)>,
}

/// The hub id and the choice of a file in `owner/repo:Q4_K_M`, `owner/repo:file.gguf` or `owner/repo/file.gguf`.
fn split_choice(name: &str) -> Option<(&str, &str)> {
    let (second_slash, _) = name.match_indices('/').nth(1).filter(|_| name.ends_with(".gguf")).unzip();
    let end = [name.find(':'), second_slash].into_iter().flatten().min()?;
    Some((&name[..end], &name[end + 1..])).filter(|(id, choice)| id.contains('/') && !choice.is_empty())
}

impl GgufSource {
    /// The model of this name, if that is the name of one in GGUF.
    pub fn resolve(name: &str, revision: Option<&str>, hub: Option<&dyn Hub>) -> Result<Option<Self>, Error> {
        let path = Path::new(name);
        if path.exists() {
            return Ok(is_gguf(path).then(|| Self { path: path.into(), id: None, remote: None }));
        }
        if let Some(in_ollama) = name.strip_prefix(ollama::PREFIX) {
            return Ok(Some(Self { path: ollama::find(in_ollama)?, id: Some(name.into()), remote: None }));
        }
        let on_hub = hub.zip(split_choice(name)).filter(|(hub, (id, _))| hub.is_id(id) && !Path::new(id).exists());
        let Some((hub, (id, choice))) = on_hub else {
            let is_missing_file = name.ends_with(".gguf");
            return if is_missing_file {
                Err(Error::ModelSource(format!("there is no file {name}").into()))
            } else {
                Ok(None)
            };
        };
        let (repository, file) = hub.open_gguf(id, revision, choice)?;
        let parts = gguf_parts(&file);
        Ok(Some(Self {
            path: repository.folder().join(&parts[0]),
            id: Some(name.into()),
            remote: Some((repository, parts)),
        }))
    }

    /// Whether its weights need no download.
    pub fn is_local(&self) -> bool {
        self.remote.is_none() || GgufModel::paths(&self.path).iter().all(|path| path.exists())
    }

    /// What a Modelfile calls it, wherever that lies.
    pub fn name_in_ollama(&self) -> String {
        match self.id.as_deref().and_then(|id| id.strip_prefix(ollama::PREFIX)) {
            Some(name) => name.into(),
            None => std::path::absolute(&self.path).unwrap_or(self.path.clone()).display().to_string(),
        }
    }

    /// Its files or, if those take a download, only their headers.
    pub fn headers(&self) -> Result<GgufModel, Error> {
        let mut path = self.path.clone();
        if let Some((repository, parts)) = self.remote.as_ref().filter(|_| !self.is_local()) {
            for part in parts {
                path = repository.fetch_gguf_header(part)?;
            }
        }
        Ok(GgufModel::open(&path)?)
    }

    pub fn fetch(&self) -> Result<(), Error> {
        let Some((repository, parts)) = &self.remote else { return Ok(()) };
        parts.iter().try_for_each(|part| repository.fetch(part))
    }
}
