//! Models from the Hugging Face hub, kept in the cache that Python's tools use.

mod cache;
mod client;
mod download;

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use tightfit_model::CONFIG_FILE;

use cache::Cache;
use client::Client;

/// One commit of a model. A cached model is used as it is, with no look for a newer one.
pub struct Repository {
    id: String,
    commit: String,
    snapshot: PathBuf,
    cache: Cache,
    /// `None` when offline.
    client: Option<Client>,
}

fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

impl Repository {
    pub fn is_id(name: &str) -> bool {
        let is_part = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        name.split('/').count() <= 2 && name.split('/').all(is_part) && !name.ends_with(".json")
    }

    /// Settles the commit, and fetches its config.
    pub fn open(id: &str, revision: Option<&str>) -> Result<Self> {
        let offline =
            setting("HF_HUB_OFFLINE").is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let (cache, client) = (Cache::new(id)?, (!offline).then(Client::new));
        let commit = match (cache.main_commit(), &client) {
            (Some(commit), _) => commit,
            (None, None) => {
                bail!("{id} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set. Unset it, or name a folder")
            }
            (None, Some(client)) => {
                let unknown = || {
                    anyhow!("{id} is neither a folder here nor a model with a {CONFIG_FILE} on the hub. Check the name")
                };
                let commit = client.look_up(id, revision.unwrap_or("main"), CONFIG_FILE)?.ok_or_else(unknown)?.commit;
                cache.set_main_commit(&commit)?;
                commit
            }
        };
        let repository = Self { id: id.into(), snapshot: cache.snapshot(&commit), commit, cache, client };
        repository.fetch(CONFIG_FILE)?;
        Ok(repository)
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    /// The folder that fetched files appear in.
    pub fn snapshot(&self) -> &Path {
        &self.snapshot
    }

    pub fn missing(&self, file: &str) -> anyhow::Error {
        match self.client {
            Some(_) => anyhow!(
                "{} has no {file}. Choose a model that is published in transformers' safetensors layout",
                self.id
            ),
            None => {
                anyhow!("{file} of {} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set. Unset it", self.id)
            }
        }
    }

    pub fn fetch(&self, file: &str) -> Result<()> {
        if self.fetch_if_present(file)? { Ok(()) } else { Err(self.missing(file)) }
    }

    /// Whether the model has `file`, which is then in the snapshot.
    pub fn fetch_if_present(&self, file: &str) -> Result<bool> {
        if self.snapshot.join(file).exists() {
            return Ok(true);
        }
        let Some(client) = self.client.as_ref().filter(|_| !self.cache.is_known_absent(&self.commit, file)) else {
            return Ok(false);
        };
        let Some(remote) = client.look_up(&self.id, &self.commit, file)? else {
            self.cache.note_absent(&self.commit, file);
            return Ok(false);
        };
        let blob = self.cache.blob(&remote.etag);
        if !blob.exists() {
            let request = |start| client.get(&self.id, &self.commit, file, start);
            download::download(&format!("{file} of {}", self.id), &remote, &blob, &request)?;
        }
        self.cache.link(&self.commit, file, &remote.etag)?;
        Ok(true)
    }
}
